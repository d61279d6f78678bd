//! Adds LoRA updates to a product. Each row may take another update, and sums in the same order in any batch.

use std::array::from_fn;
use std::ops::Range;
use std::sync::PoisonError;

use super::dense::{I16, Operands};
use super::{PANEL, Prefetch, TILE_ROWS, even_pieces};
use crate::Kernels;
use crate::memory::{CACHE_LINE, OutOfMemory, Region};
use crate::output::SharedMut;
use crate::simd::{Simd, math, with_simd};

const TASK_ROWS: usize = 4 * TILE_ROWS;
/// How far ahead a tile prefetches, in lines.
const LOOKAHEAD: usize = 128;
/// A panel begins with a scale for each of its outputs, which take this many lines.
const SCALE_LINES: usize = 2;

/// `x · downᵀ · upᵀ`, for some of a layer's outputs.
pub struct LowRank {
    rank: usize,
    inputs: usize,
    outputs: Range<usize>,
    /// The panels of `down` and then those of `up`. Reading them is the cost, so a weight is an integer of 16
    /// bits, which loses far less than `f16` would.
    lines: Region,
}

impl Kernels {
    /// Updates that are packed one after another lie end to end, so a task prefetches for the next.
    /// `down` is `[rank, inputs]`, and `up` is `[outputs.len(), rank]`.
    pub fn pack_low_rank(
        &self,
        down: &[f32],
        up: &[f32],
        outputs: Range<usize>,
    ) -> Result<LowRank, OutOfMemory> {
        let rank = up.len() / outputs.len();
        assert!(
            rank * outputs.len() == up.len() && down.len().is_multiple_of(rank),
            "the factors do not fit"
        );
        let (inputs, mut lines) = (down.len() / rank, Vec::<I16>::new());
        for (factor, depth) in [(down, inputs), (up, rank)] {
            for panel in factor.chunks(PANEL * depth) {
                let row = |lane: usize| panel.get(lane * depth..(lane + 1) * depth).unwrap_or_default();
                let largest =
                    |lane| row(lane).iter().fold(0.0_f32, |largest, weight| weight.abs().max(largest));
                let scales: [f32; PANEL] = from_fn(|lane| largest(lane) / f32::from(i16::MAX));
                lines.extend(bytemuck::cast::<_, [I16; SCALE_LINES]>(scales));
                // A row of zeros gives NaN, which converts to 0.
                let level = |lane, input| {
                    row(lane).get(input).map_or(0, |weight: &f32| (weight / scales[lane]).round() as i16)
                };
                lines.extend((0..depth).map(|input| from_fn(|lane| level(lane, input))));
            }
        }
        let bytes: &[u8] = bytemuck::cast_slice(&lines);
        let mut lines = self.arena.lock().unwrap_or_else(PoisonError::into_inner).take(bytes.len())?;
        lines.bytes_mut()[..bytes.len()].copy_from_slice(bytes);
        Ok(LowRank { rank, inputs, outputs, lines })
    }
}

impl LowRank {
    /// # Safety
    /// No other task may have its outputs of these rows.
    #[inline(always)]
    unsafe fn add_tile<S: Simd, const ROWS: usize>(
        &self,
        s: S,
        (x, rows): (&[f32], &[usize]),
        (out, width): (&SharedMut<f32>, usize),
    ) {
        let panels = self.rank.div_ceil(PANEL);
        let (down, up) =
            bytemuck::cast_slice::<_, I16>(self.lines.bytes()).split_at(panels * (SCALE_LINES + self.inputs));
        let mut hidden = vec![[0.0; PANEL]; ROWS * panels];
        for (panel, lines) in down.chunks_exact(SCALE_LINES + self.inputs).enumerate() {
            for (row, [sums]) in product::<S, ROWS>(s, x, self.inputs, lines).into_iter().enumerate() {
                hidden[row * panels + panel] = s.unload(sums);
            }
        }
        for (first, lines) in
            self.outputs.clone().step_by(PANEL).zip(up.chunks_exact(SCALE_LINES + self.rank))
        {
            let sums = product::<S, ROWS>(s, hidden.as_flattened(), panels * PANEL, lines);
            for ([sums], row) in sums.into_iter().zip(rows) {
                let at = row * width + first;
                // SAFETY: the caller's promise.
                let out = unsafe { out.part(at..at + PANEL.min(self.outputs.end - first)) };
                let added = s.unload(s.add(math::load_padded(s, out, 0.0), sums));
                match <&mut [_; PANEL]>::try_from(&mut *out) {
                    Ok(whole) => *whole = added,
                    Err(_) => out.copy_from_slice(&added[..out.len()]),
                }
            }
        }
    }
}

#[inline(always)]
fn product<S: Simd, const ROWS: usize>(
    s: S,
    x: &[f32],
    stride: usize,
    panel: &[I16],
) -> [[S::Floats; 1]; ROWS] {
    let ((scales, panels), mut sums) = (panel.split_at(SCALE_LINES), [[s.splat(0.0)]; ROWS]);
    s.prefetch(scales.as_ptr().wrapping_add(LOOKAHEAD).cast());
    let prefetch = Prefetch::run(panels.as_ptr().wrapping_add(LOOKAHEAD).cast(), 1, 1);
    Operands { x, stride, panels }.accumulate(s, &mut sums, prefetch);
    let scales = s.load(&bytemuck::cast([scales[0], scales[1]]));
    for [sums] in &mut sums {
        *sums = s.mul(*sums, scales);
    }
    sums
}

impl Kernels {
    /// Adds to `out`, whose rows are `width` long, each group's updates of its rows of `x`. No row may be in
    /// two groups, and a group's updates must be in the order of their outputs, with none in common.
    pub fn add_low_rank(&self, x: &[f32], out: &mut [f32], width: usize, groups: &[(&[LowRank], &[usize])]) {
        let (mut taken, mut tasks) = (vec![false; out.len() / width], Vec::new());
        for &(updates, rows) in groups {
            assert!(
                rows.iter().all(|&row| !std::mem::replace(&mut taken[row], true)),
                "a row is taken twice"
            );
            let edges = updates.iter().flat_map(|update| [update.outputs.start, update.outputs.end]);
            assert!(edges.chain([width]).is_sorted(), "the updates overlap");
            for update in updates {
                assert_eq!(x.len(), taken.len() * update.inputs, "the input has the wrong size");
                tasks.extend(even_pieces(0..rows.len(), TASK_ROWS).map(|piece| (update, &rows[piece])));
            }
        }
        let out = (&SharedMut::new(out), width);
        self.pool.run(tasks.len(), &|index| {
            let (update, rows) = tasks[index];
            with_simd!(self.isa, |s| update
                .lines
                .bytes()
                .iter()
                .take(LOOKAHEAD * size_of::<I16>())
                .step_by(CACHE_LINE)
                .for_each(|byte| s.prefetch(byte)));
            for tile in even_pieces(0..rows.len(), TILE_ROWS) {
                let rows = &rows[tile];
                let mut own = Vec::with_capacity(rows.len() * update.inputs);
                rows.iter().for_each(|row| own.extend_from_slice(&x[row * update.inputs..][..update.inputs]));
                macro_rules! tile_of_height {
                    ($($rows:literal)*) => {
                        match rows.len() {
                            // SAFETY: by the assertions above, tasks differ in their rows or in their outputs.
                            $($rows => with_simd!(self.isa, |s| unsafe {
                                update.add_tile::<_, $rows>(s, (&own, rows), out)
                            }),)*
                            _ => unreachable!("the tile is too high"),
                        }
                    };
                }
                tile_of_height!(1 2 3 4 5 6);
            }
        });
    }
}
