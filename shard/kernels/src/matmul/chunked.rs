//! Takes many rows through a task's panels one chunk of the inputs at a time, so that both stay in the caches
//! however wide the matrix is. Sums wait in memory between chunks, which changes none of their bits.

use std::cell::RefCell;
use std::ops::Range;

use super::{PANEL, TILE_ROWS, Target};
use crate::simd::Simd;

/// Enough rows that reading and unpacking their weights costs about a hundredth of the time.
pub(super) const CHUNKED_TASK_ROWS: usize = 22 * TILE_ROWS;

/// A panel's sums for one row.
#[derive(Clone, Copy, bytemuck::Pod, bytemuck::Zeroable)]
#[repr(C, align(64))]
pub(super) struct Vector(pub [f32; PANEL]);

thread_local! {
    static SUMS: RefCell<Vec<Vector>> = const { RefCell::new(Vec::new()) };
}

/// All of a task's rows by one chunk of a few panels.
pub(super) struct Pass<'a> {
    pub chunk: usize,
    /// Fewer than a tile has, if the task's panels run out.
    pub panels: Range<usize>,
    /// By row, and then by panel of the tile.
    pub sums: &'a mut [Vector],
    /// What to prefetch for the first panel: its next chunk, or else the next task's first.
    pub next: *const u8,
}

impl Target<'_> {
    /// Calls `add` for each of `chunks`, which start `chunk_bytes` apart, and each `PANELS` panels. Writes the sums.
    ///
    /// # Safety
    /// No other task may have these rows of these panels.
    #[inline(always)]
    pub(super) unsafe fn by_chunks<S: Simd, const PANELS: usize>(
        &self,
        s: S,
        (rows, panels): (Range<usize>, Range<usize>),
        (chunks, chunk_bytes): (usize, usize),
        mut add: impl FnMut(Pass),
    ) {
        let mut sums = SUMS.take();
        sums.resize(rows.len() * panels.len().next_multiple_of(PANELS), Vector([0.0; PANEL]));
        for chunk in 0..chunks {
            let ahead = if chunk + 1 < chunks {
                (chunk + 1) * chunk_bytes
            } else {
                panels.len() * self.section.panel_bytes
            };
            for (first, sums) in
                panels.clone().step_by(PANELS).zip(sums.chunks_exact_mut(rows.len() * PANELS))
            {
                let next = self.section.panels(first..first).as_ptr().wrapping_add(ahead);
                add(Pass { chunk, panels: first..panels.end.min(first + PANELS), sums, next });
            }
        }
        s.enable(
            #[inline(always)]
            || {
                for (index, row) in rows.clone().enumerate() {
                    for (nth, panel) in panels.clone().enumerate() {
                        let sums = &sums[(nth / PANELS * rows.len() + index) * PANELS + nth % PANELS];
                        // SAFETY: the caller's promise.
                        unsafe { self.write(s, row, panel, s.load(&sums.0)) };
                    }
                }
            },
        );
        sums.clear();
        SUMS.set(sums);
    }
}
