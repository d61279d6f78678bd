//! Multiplies many rows by `f16` weights, on CPUs where widening them takes time from multiplying. Each chunk of a
//! task's panels is widened once, into the first-level cache.

use std::cell::RefCell;
use std::ops::Range;

use super::chunked::{Pass, Vector};
use super::dense::{F16, F32, Line, Operands};
use super::{PANEL, Prefetch, TASK_PANELS, TILE_ROWS, Target, even_pieces, fits};
use crate::simd::Simd;

/// With fewer rows, widening in registers is as fast.
pub(super) const MIN_ROWS: usize = 8 * TILE_ROWS;
/// Inputs in a chunk, for a tile of one panel and for one of four: 16 and 24 KiB of weights.
const NARROW_INPUTS: usize = 256;
const WIDE_INPUTS: usize = 96;
const CHUNK_LINES: usize = TASK_PANELS * WIDE_INPUTS;

thread_local! {
    static WIDENED: RefCell<Box<[Vector; CHUNK_LINES]>> = RefCell::new(Box::new([Vector([0.0; PANEL]); _]));
}

/// # Safety
/// No other task may have these rows of these panels.
pub(super) unsafe fn task<S: Simd>(s: S, x: &[f32], target: Target, task: (Range<usize>, Range<usize>)) {
    // SAFETY: the caller's promise.
    WIDENED.with_borrow_mut(|widened| unsafe {
        if const { fits::<S>(TILE_ROWS, TASK_PANELS) } {
            chunks::<S, TASK_PANELS>(s, x, target, task, widened)
        } else {
            chunks::<S, 1>(s, x, target, task, widened)
        }
    })
}

/// # Safety
/// As for [`task`].
unsafe fn chunks<S: Simd, const PANELS: usize>(
    s: S,
    x: &[f32],
    target: Target,
    task: (Range<usize>, Range<usize>),
    widened: &mut [Vector; CHUNK_LINES],
) {
    let (rows, columns, inputs) =
        (task.0.clone(), target.columns, if PANELS == 1 { NARROW_INPUTS } else { WIDE_INPUTS });
    let tiles = even_pieces(0..rows.len(), TILE_ROWS);
    // The tiles fetch what comes next between them.
    let step = size_of::<F16>().div_ceil(tiles.len());
    let add = |Pass { chunk, panels, sums, next }: Pass| {
        let (first, depth) = (chunk * inputs, inputs.min(columns - chunk * inputs));
        // If the panels run out, the tile's other sums are made from stale weights, and never read.
        for (panel, widened) in panels.zip(widened.chunks_exact_mut(depth)) {
            let lines = &bytemuck::cast_slice::<_, F16>(target.section.panels(panel..panel + 1))[first..];
            s.enable(
                #[inline(always)]
                || {
                    for (Vector(wide), line) in widened.iter_mut().zip(lines) {
                        *wide = s.unload(line.widen(s));
                    }
                },
            );
        }
        let panels = bytemuck::cast_slice(&widened[..PANELS * depth]);
        for (index, tile) in tiles.clone().enumerate() {
            let operands =
                Operands { x: &x[(rows.start + tile.start) * columns + first..], stride: columns, panels };
            let prefetch = Prefetch {
                from: next.wrapping_add(index * inputs * step),
                apart: target.section.panel_bytes,
                step,
            };
            add_tile::<S, PANELS>(s, &operands, &mut sums[tile.start * PANELS..tile.end * PANELS], prefetch);
        }
    };
    // SAFETY: the caller's promise.
    unsafe {
        target.by_chunks::<S, PANELS>(s, task, (columns.div_ceil(inputs), inputs * size_of::<F16>()), add)
    }
}

#[inline(always)]
fn add_tile<S: Simd, const PANELS: usize>(
    s: S,
    operands: &Operands<F32>,
    held: &mut [Vector],
    prefetch: Prefetch,
) {
    macro_rules! tile_of_height {
        ($($rows:literal)*) => {
            match held.len() / PANELS {
                $($rows => s.enable(#[inline(always)] || tile::<S, $rows, PANELS>(s, operands, held, prefetch)),)*
                _ => unreachable!("the tile is too high"),
            }
        };
    }
    tile_of_height!(1 2 3 4 5 6)
}

#[inline(always)]
fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
    s: S,
    operands: &Operands<F32>,
    held: &mut [Vector],
    prefetch: Prefetch,
) {
    let (held, mut sums) = (&mut held[..ROWS * PANELS], [[s.splat(0.0); PANELS]; ROWS]);
    for (sum, Vector(held)) in sums.as_flattened_mut().iter_mut().zip(&*held) {
        *sum = s.load(held);
    }
    operands.accumulate(s, &mut sums, prefetch);
    for (sum, Vector(held)) in sums.as_flattened().iter().zip(held) {
        *held = s.unload(*sum);
    }
}
