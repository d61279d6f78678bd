//! Turns floating-point weights into quantized blocks, and single weights back.

use bytemuck::Zeroable;

use super::dense::F16;
use super::quantized::{GROUP, Q4, Q8};
use crate::simd::{LANES, Simd, math};

/// One group of a panel's weights: by input, then output.
pub(super) type Group = [[f32; LANES]; GROUP];

/// Each round refits the scale and offset to the levels that the last one chose.
const Q4_ROUNDS: usize = 3;

pub(super) trait Quantize: bytemuck::Pod {
    fn quantize<S: Simd>(s: S, weights: &Group) -> Self;
    fn weight(&self, output: usize, input: usize) -> f32;
}

fn f16_at(line: &F16, output: usize) -> f32 {
    half::f16::from_bits(line[output]).to_f32()
}

/// Maps the integer levels from `lowest` to `highest` to weights: `level * scale + offset`.
#[derive(Clone, Copy)]
struct Grid<S: Simd> {
    scale: S::Floats,
    offset: S::Floats,
    lowest: f32,
    highest: f32,
}

impl<S: Simd> Grid<S> {
    #[inline(always)]
    fn nearest(&self, s: S, weights: &[f32; LANES]) -> S::Ints {
        let level = s.div(s.sub(s.load(weights), self.offset), s.max(self.scale, s.splat(f32::MIN_POSITIVE)));
        s.round(s.min(s.max(level, s.splat(self.lowest)), s.splat(self.highest)))
    }

    /// Least squares, keeping each weight at its present level.
    #[inline(always)]
    fn refit(&mut self, s: S, weights: &Group) {
        let [mut levels, mut squares, mut values, mut products] = [s.splat(0.0); 4];
        for weights in weights {
            let (level, value) = (s.to_floats(self.nearest(s, weights)), s.load(weights));
            (levels, squares) = (s.add(levels, level), s.mul_add(level, level, squares));
            (values, products) = (s.add(values, value), s.mul_add(level, value, products));
        }
        let count = s.splat(GROUP as f32);
        let spread = s.sub(s.mul(count, squares), s.mul(levels, levels));
        let slope = s.div(s.sub(s.mul(count, products), s.mul(levels, values)), spread);
        self.scale = s.if_less(s.splat(0.5), spread, slope, self.scale);
        self.offset = s.div(s.sub(values, s.mul(self.scale, levels)), count);
    }

    /// Rounds the scale and offset to what a block can store, so that levels are chosen against that.
    #[inline(always)]
    fn store(&mut self, s: S) -> [F16; 2] {
        let stored = [s.narrow_f16(self.scale), s.narrow_f16(self.offset)];
        (self.scale, self.offset) = (s.widen_f16(&stored[0]), s.widen_f16(&stored[1]));
        stored
    }
}

impl Quantize for Q8 {
    #[inline(always)]
    fn quantize<S: Simd>(s: S, weights: &Group) -> Self {
        let mut block = Self::zeroed();
        let mut largest = s.splat(0.0);
        for weights in weights {
            largest = s.max(largest, math::abs(s, s.load(weights)));
        }
        let scale = s.div(largest, s.splat(127.0));
        let mut grid = Grid::<S> { scale, offset: s.splat(0.0), lowest: -127.0, highest: 127.0 };
        [block.scales, _] = grid.store(s);
        for (input, weights) in weights.iter().enumerate() {
            for (output, level) in s.unload_ints(grid.nearest(s, weights)).into_iter().enumerate() {
                block.values[input / 2][2 * output + input % 2] = level as i8;
            }
        }
        block
    }

    fn weight(&self, output: usize, input: usize) -> f32 {
        f32::from(self.values[input / 2][2 * output + input % 2]) * f16_at(&self.scales, output)
    }
}

/// Which word of its four inputs holds a weight, and from which bit.
#[inline(always)]
fn nibble_place(output: usize, input: usize) -> (usize, usize) {
    const HALF: usize = LANES / 2;
    (2 * (output % HALF) + input % 2, 8 * (input / 2 % 2) + 4 * (output / HALF))
}

impl Quantize for Q4 {
    #[inline(always)]
    fn quantize<S: Simd>(s: S, weights: &Group) -> Self {
        let mut block = Self::zeroed();
        let (mut least, mut most) = (s.load(&weights[0]), s.load(&weights[0]));
        for weights in weights {
            (least, most) = (s.min(least, s.load(weights)), s.max(most, s.load(weights)));
        }
        let scale = s.div(s.sub(most, least), s.splat(15.0));
        let mut grid = Grid::<S> { scale, offset: least, lowest: 0.0, highest: 15.0 };
        for _ in 0..Q4_ROUNDS {
            grid.refit(s, weights);
        }
        [block.scales, block.offsets] = grid.store(s);
        for (input, weights) in weights.iter().enumerate() {
            for (output, level) in s.unload_ints(grid.nearest(s, weights)).into_iter().enumerate() {
                let (word, shift) = nibble_place(output, input);
                block.values[input / 4][word] |= (level as u16) << shift;
            }
        }
        block
    }

    fn weight(&self, output: usize, input: usize) -> f32 {
        let (word, shift) = nibble_place(output, input);
        let level = self.values[input / 4][word] >> shift & 15;
        f32::from(level) * f16_at(&self.scales, output) + f16_at(&self.offsets, output)
    }
}
