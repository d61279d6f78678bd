//! The inner loop for weights that are floating-point numbers. Attention uses it too.

use std::marker::PhantomData;

use super::{PANEL, Prefetch, Product, Sums};
use crate::memory::CACHE_LINE;
use crate::simd::Simd;

/// The weights of a panel's 16 outputs for one input.
pub(crate) trait Line: bytemuck::Pod + Sync {
    fn widen<S: Simd>(&self, s: S) -> S::Floats;
}

/// Word `i` holds output `i` in its low half and output `i + 8` in its high half.
pub(crate) type Bf16 = [u32; PANEL / 2];
pub(crate) type F16 = [u16; PANEL];
pub(crate) type F32 = [f32; PANEL];
pub(crate) type I16 = [i16; PANEL];
pub(crate) type I8 = [i8; PANEL];

impl Line for Bf16 {
    #[inline(always)]
    fn widen<S: Simd>(&self, s: S) -> S::Floats {
        s.widen_bf16(self)
    }
}

impl Line for F16 {
    #[inline(always)]
    fn widen<S: Simd>(&self, s: S) -> S::Floats {
        s.widen_f16(self)
    }
}

impl Line for I16 {
    #[inline(always)]
    fn widen<S: Simd>(&self, s: S) -> S::Floats {
        s.to_floats(s.widen_i16(self))
    }
}

impl Line for I8 {
    #[inline(always)]
    fn widen<S: Simd>(&self, s: S) -> S::Floats {
        s.widen_steps(self)
    }
}

impl Line for F32 {
    #[inline(always)]
    fn widen<S: Simd>(&self, s: S) -> S::Floats {
        s.load(self)
    }
}

/// The operands of a tile: rows of `x` that start `stride` apart, and panels that lie end to end.
pub(crate) struct Operands<'a, L> {
    pub x: &'a [f32],
    pub stride: usize,
    pub panels: &'a [L],
}

impl<L: Line> Operands<'_, L> {
    /// Adds the products to `sums`, input by input.
    #[inline(always)]
    pub fn accumulate<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        s: S,
        sums: &mut Sums<S, ROWS, PANELS>,
        prefetch: Prefetch,
    ) {
        let depth = self.panels.len() / PANELS;
        assert!((ROWS - 1) * self.stride + depth <= self.x.len());
        let mut ahead = prefetch.from;
        for quad in 0..depth / 4 {
            for _ in 0..4 * size_of::<L>() / CACHE_LINE {
                (0..PANELS).for_each(|panel| s.prefetch(ahead.wrapping_add(panel * prefetch.apart)));
                ahead = ahead.wrapping_add(prefetch.step);
            }
            // SAFETY: these inputs are below `depth`, which the assertion covers.
            unsafe {
                self.step(s, sums, depth, 4 * quad);
                self.step(s, sums, depth, 4 * quad + 1);
                self.step(s, sums, depth, 4 * quad + 2);
                self.step(s, sums, depth, 4 * quad + 3);
            }
        }
        for input in depth / 4 * 4..depth {
            // SAFETY: as above.
            unsafe { self.step(s, sums, depth, input) };
        }
    }

    /// # Safety
    /// `input` is below `depth`, and all rows and panels have that many inputs.
    #[inline(always)]
    unsafe fn step<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        s: S,
        sums: &mut Sums<S, ROWS, PANELS>,
        depth: usize,
        input: usize,
    ) {
        let mut weights = [s.splat(0.0); PANELS];
        for (panel, weights) in weights.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            *weights = unsafe { self.panels.get_unchecked(panel * depth + input) }.widen(s);
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            // SAFETY: the caller's promise.
            let x = s.splat(unsafe { *self.x.get_unchecked(row * self.stride + input) });
            for (sum, weights) in sums.iter_mut().zip(weights) {
                *sum = s.in_order(s.mul_add(x, weights, *sum));
            }
        }
    }
}

pub(super) struct Dense<'a, L> {
    x: &'a [f32],
    depth: usize,
    line: PhantomData<L>,
}

impl<'a, L> Dense<'a, L> {
    pub fn new(x: &'a [f32], depth: usize) -> Self {
        Self { x, depth, line: PhantomData }
    }
}

impl<L: Line> Product for Dense<'_, L> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        s: S,
        row: usize,
        panels: &[u8],
        prefetch: Prefetch,
    ) -> Sums<S, ROWS, PANELS> {
        let mut sums = [[s.splat(0.0); PANELS]; ROWS];
        let panels = bytemuck::cast_slice::<u8, L>(panels);
        Operands { x: &self.x[row * self.depth..], stride: self.depth, panels }
            .accumulate(s, &mut sums, prefetch);
        sums
    }
}
