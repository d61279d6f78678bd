//! The inner loop for group-wise integer weights.
//!
//! Inputs become 16-bit integers, with a scale for each group. That loses next to nothing, even
//! beside an outlier, and a CPU multiplies them twice as fast as `f32`.

use std::array::from_fn;
use std::marker::PhantomData;

use bytemuck::{Pod, Zeroable};

use super::dense::{F16, Line};
use super::{PANEL, Prefetch, Product, Sums};
use crate::Kernels;
use crate::memory::CACHE_LINE;
use crate::simd::{LANES, Simd, math, with_simd};

/// Inputs that share a scale.
pub(super) const GROUP: usize = 32;

/// The weights of a panel's 16 outputs for one group of inputs.
pub(super) trait Block: Pod + Sync {
    /// For inputs `4 * quad + 2 * SECOND` and the next: a pair of integers for each output.
    fn pair<S: Simd, const SECOND: bool>(&self, s: S, quad: usize) -> S::Ints;
    fn scales(&self) -> &F16;
    fn offsets(&self) -> Option<&F16>;
}

/// A weight is `value * scale`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Q8 {
    pub scales: F16,
    /// By pair of inputs, then output, then input of the pair.
    pub values: [[i8; 2 * PANEL]; GROUP / 2],
}

/// A weight is `value * scale + offset`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Q4 {
    pub scales: F16,
    pub offsets: F16,
    /// By four inputs, then output of a half, then input of a pair. From its low end, a word holds
    /// the first pair's two halves of the panel, and then the second pair's.
    pub values: [[u16; PANEL]; GROUP / 4],
}

impl Block for Q8 {
    #[inline(always)]
    fn pair<S: Simd, const SECOND: bool>(&self, s: S, quad: usize) -> S::Ints {
        s.widen_i8(&self.values[2 * quad + usize::from(SECOND)])
    }

    #[inline(always)]
    fn scales(&self) -> &F16 {
        &self.scales
    }

    #[inline(always)]
    fn offsets(&self) -> Option<&F16> {
        None
    }
}

impl Block for Q4 {
    #[inline(always)]
    fn pair<S: Simd, const SECOND: bool>(&self, s: S, quad: usize) -> S::Ints {
        let words = &self.values[quad];
        if SECOND { s.nibbles::<8>(words) } else { s.nibbles::<0>(words) }
    }

    #[inline(always)]
    fn scales(&self) -> &F16 {
        &self.scales
    }

    #[inline(always)]
    fn offsets(&self) -> Option<&F16> {
        Some(&self.offsets)
    }
}

/// One group of one row's inputs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
struct Inputs {
    /// Two `i16` each.
    pairs: [i32; GROUP / 2],
    scale: f32,
    /// Of the inputs as they were. It is NaN if one of them is, and so is `scale`.
    sum: f32,
}

impl Inputs {
    #[inline(always)]
    fn new<S: Simd>(s: S, x: &[f32; GROUP]) -> Self {
        let vectors: &[[f32; LANES]; GROUP / LANES] = bytemuck::cast_ref(x);
        let (mut largest, mut sums) = (s.splat(f32::MIN_POSITIVE * 65536.0), s.splat(0.0));
        for vector in vectors {
            largest = s.max(math::abs(s, s.load(vector)), largest);
            sums = s.add(sums, s.load(vector));
        }
        let (largest, sum) = (math::max_lane(s, largest), math::sum_lanes(s, sums));
        let factor = s.splat(f32::from(i16::MAX) / largest);
        let mut values = [[0; LANES]; GROUP / LANES];
        for (values, vector) in values.iter_mut().zip(vectors) {
            *values = s.unload_ints(s.round(s.mul(s.load(vector), factor))).map(|value| value as i16);
        }
        let scale = if sum.is_nan() { sum } else { largest / f32::from(i16::MAX) };
        Self { pairs: bytemuck::cast(values), scale, sum }
    }
}

pub(super) struct Quantized<B> {
    inputs: Vec<Inputs>,
    groups: usize,
    block: PhantomData<B>,
}

impl Kernels {
    pub(super) fn quantize_inputs<B>(&self, x: &[f32], depth: usize) -> Quantized<B> {
        let groups = depth.div_ceil(GROUP);
        let inputs = self.pool.fill_rows(x.len() / depth, groups, |row, out: &mut [Inputs]| {
            let (whole, tail) = x[row * depth..][..depth].as_chunks();
            let mut padded = [0.0; GROUP];
            padded[..tail.len()].copy_from_slice(tail);
            with_simd!(self.isa, |s| {
                for (group, out) in out.iter_mut().enumerate() {
                    *out = Inputs::new(s, whole.get(group).unwrap_or(&padded));
                }
            })
        });
        Quantized { inputs, groups, block: PhantomData }
    }
}

/// Adds to `dots` the products of a pair of inputs: the one that [`Block::pair`] names.
#[inline(always)]
fn add_pair<S: Simd, const SECOND: bool, const ROWS: usize, const PANELS: usize>(
    s: S,
    dots: &mut [[S::Ints; PANELS]; ROWS],
    inputs: &[&Inputs; ROWS],
    blocks: &[&impl Block; PANELS],
    quad: usize,
) {
    let mut weights = [s.splat_int(0); PANELS];
    for (weights, block) in weights.iter_mut().zip(blocks) {
        *weights = block.pair::<S, SECOND>(s, quad);
    }
    for (dots, inputs) in dots.iter_mut().zip(inputs) {
        let x = s.splat_int(inputs.pairs[2 * quad + usize::from(SECOND)]);
        for (dot, weights) in dots.iter_mut().zip(weights) {
            *dot = s.dot_pairs(x, weights, *dot);
        }
    }
}

impl<B: Block> Product for Quantized<B> {
    /// Each output needs two registers: its sum, and its group's dot product.
    const WIDEST: usize = 2;

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        s: S,
        row: usize,
        panels: &[u8],
        prefetch: Prefetch,
    ) -> Sums<S, ROWS, PANELS> {
        let groups = self.groups;
        let panels = bytemuck::cast_slice::<u8, B>(panels);
        let panels: [&[B]; PANELS] = from_fn(|at| &panels[at * groups..][..groups]);
        let rows: [&[Inputs]; ROWS] = from_fn(|at| &self.inputs[(row + at) * groups..][..groups]);
        let mut sums = [[s.splat(0.0); PANELS]; ROWS];
        let stride = prefetch.step * size_of::<B>() / CACHE_LINE;
        for group in 0..groups {
            let inputs: [&Inputs; ROWS] = from_fn(|at| &rows[at][group]);
            let blocks: [&B; PANELS] = from_fn(|at| &panels[at][group]);
            let mut dots = [[s.splat_int(0); PANELS]; ROWS];
            for quad in 0..GROUP / 4 {
                let ahead = prefetch.from.wrapping_add(group * stride + quad * stride.div_ceil(GROUP / 4));
                (0..PANELS).for_each(|panel| s.prefetch(ahead.wrapping_add(panel * prefetch.apart)));
                add_pair::<S, false, ROWS, PANELS>(s, &mut dots, &inputs, &blocks, quad);
                add_pair::<S, true, ROWS, PANELS>(s, &mut dots, &inputs, &blocks, quad);
            }
            for (panel, block) in blocks.iter().enumerate() {
                let scales = block.scales().widen(s);
                for ((sums, dots), inputs) in sums.iter_mut().zip(&dots).zip(inputs) {
                    let sum = &mut sums[panel];
                    *sum = s.mul_add(s.to_floats(dots[panel]), s.mul(scales, s.splat(inputs.scale)), *sum);
                    if let Some(offsets) = block.offsets() {
                        *sum = s.mul_add(offsets.widen(s), s.splat(inputs.sum), *sum);
                    }
                }
            }
        }
        sums
    }
}
