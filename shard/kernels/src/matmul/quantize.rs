//! Quantizes floating-point weights, searching for each group's scale.

use half::{bf16, f16};

use super::format::{Coded, CodedRow, Codes, Format, Layout, Offsets};
use super::{Element, Rows};
use crate::simd::{Isa, LANES, Simd, math, with_simd};

const LARGEST_STEP: f32 = 127.0;
/// How many levels the search lets a group's extremes lie past the ends of the grid, or short of them.
const OVERHANGS: [f32; 9] = [0.0, -0.2, 0.2, -0.4, 0.4, -0.6, 0.6, -0.8, 0.9];
/// The same for the lowest and the highest weight, where groups have offsets.
const OVERHANG_PAIRS: [(f32, f32); 9] = [
    (0.0, 0.0),
    (0.0, 0.35),
    (0.35, 0.0),
    (0.35, 0.35),
    (0.0, -0.3),
    (-0.3, 0.0),
    (-0.3, 0.35),
    (0.35, -0.3),
    (-0.3, -0.3),
];

impl Format {
    /// 8.5 bits a weight.
    pub const Q8: Self = Self {
        codes: Codes::Int8,
        offsets: Offsets::Symmetric,
        group: 32,
        scales: Element::F16,
        stepped: false,
    };

    /// A format for [`Quantizer`] to search in. Steps cost a quarter of a bit a weight, and offsets as much again.
    pub const fn searched(codes: Codes, offsets: Offsets) -> Self {
        Self { codes, offsets, group: 32, scales: Element::Bf16, stepped: true }
    }
}

/// Floating-point weights that are quantized as they are read.
pub struct Quantizer<'a> {
    weights: Rows<'a>,
    layout: Layout,
    isa: Isa,
}

impl<'a> Quantizer<'a> {
    /// `format` is [`Format::Q8`], or a [`Format::searched`] of 4 to 6 bits with no zero points.
    pub fn new(weights: Rows<'a>, format: Format) -> Self {
        // A vector holds one weight of each group in a span.
        let layout = Layout::regular(format, weights.columns, if format.stepped { LANES } else { 1 });
        Self { weights, layout, isa: Isa::detect() }
    }
}

impl Coded for Quantizer<'_> {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn rows(&self) -> usize {
        self.weights.rows
    }

    fn read(&self, first: usize, rows: &mut [CodedRow]) {
        let (format, group) = (self.layout.format, self.layout.format.group);
        let mut values = vec![0.0; self.layout.depth().next_multiple_of(LANES * group)];
        for (index, row) in (first..).zip(rows) {
            self.weights.read_row(index, &mut values);
            with_simd!(self.isa, |s| match format.stepped {
                true => search_row(s, format, &values, row),
                false => round_row(s, &values, row),
            });
        }
    }
}

/// With 8 bits, a search would gain nothing that shows.
#[inline(always)]
fn round_row<S: Simd>(s: S, values: &[f32], row: &mut CodedRow) {
    let groups = bytemuck::cast_slice::<_, [[f32; LANES]; 2]>(values).iter().zip(&mut row.scales);
    for ((vectors, [scale, _]), codes) in groups.zip(row.codes.as_chunks_mut::<{ 2 * LANES }>().0) {
        let largest = s.max(math::abs(s, s.load(&vectors[0])), math::abs(s, s.load(&vectors[1])));
        *scale = f16::from_f32(math::max_lane(s, largest) / 127.0).to_f32();
        for (codes, vector) in codes.as_chunks_mut::<LANES>().0.iter_mut().zip(vectors) {
            let level = s.div(s.load(vector), s.splat(scale.max(f32::MIN_POSITIVE)));
            let level = s.round(s.min(s.max(level, s.splat(-127.0)), s.splat(127.0)));
            *codes = s.unload_ints(level).map(|level| level as u8);
        }
    }
}

#[inline(always)]
fn search_row<S: Simd>(s: S, format: Format, values: &[f32], row: &mut CodedRow) {
    let (group, symmetric) = (format.group, format.offsets == Offsets::Symmetric);
    let lowest = if symmetric { -f32::from(format.codes.centre()) } else { 0.0 };
    let highest = lowest + ((1 << format.codes.bits()) - 1) as f32;
    let spans = values.chunks(LANES * group).zip(row.codes.chunks_mut(LANES * group));
    for ((values, codes), (steps, numbers)) in spans.zip(row.steps.chunks_mut(LANES).zip(&mut row.scales)) {
        let mut weights = [[0.0; LANES]; 32];
        for (lane, values) in values.chunks_exact(group).enumerate().take(LANES) {
            weights.iter_mut().zip(values).for_each(|(weights, value)| weights[lane] = *value);
        }
        let span = Span { s, weights: &weights[..group], lowest, highest, symmetric };
        let best = span.search();
        let (scale, scale_steps) = in_steps(s, best.scale);
        // The middle of the grid stays where it was.
        let rounded = s.mul(scale_steps, s.splat(scale));
        let shift = s.mul(s.sub(best.scale, rounded), s.splat(if symmetric { 0.0 } else { highest / 2.0 }));
        let (offset, offset_steps) = in_steps(s, s.add(best.offset, shift));
        let grid = Grid { scale: rounded, offset: s.mul(offset_steps, s.splat(offset)) };

        *numbers = [scale, offset];
        for (steps, found) in
            steps.iter_mut().zip(s.unload(scale_steps).into_iter().zip(s.unload(offset_steps)))
        {
            *steps = [found.0 as i8, found.1 as i8];
        }
        let inverse = span.inverse(grid);
        for (input, weights) in span.weights.iter().enumerate() {
            let levels = s.unload_ints(s.round(s.sub(span.level(inverse, weights), s.splat(lowest))));
            codes.chunks_exact_mut(group).zip(levels).for_each(|(codes, level)| codes[input] = level as u8);
        }
    }
}

/// A unit that `bf16` holds, and the whole number of it that is nearest to each value.
#[inline(always)]
fn in_steps<S: Simd>(s: S, values: S::Floats) -> (f32, S::Floats) {
    let unit = bf16::from_f32(math::max_lane(s, math::abs(s, values)) / LARGEST_STEP).to_f32();
    let steps = s.div(values, s.splat(unit.max(f32::MIN_POSITIVE)));
    (unit, s.to_floats(s.round(s.min(s.max(steps, s.splat(-LARGEST_STEP)), s.splat(LARGEST_STEP)))))
}

/// For each group, `weight = level * scale + offset`.
#[derive(Clone, Copy)]
struct Grid<S: Simd> {
    scale: S::Floats,
    offset: S::Floats,
}

/// The groups of a span, one in each lane, and the levels that they may take.
struct Span<'a, S> {
    s: S,
    weights: &'a [[f32; LANES]],
    lowest: f32,
    highest: f32,
    symmetric: bool,
}

impl<S: Simd> Span<'_, S> {
    /// Tries several grids, refits each, and keeps the one with the least squared error.
    #[inline(always)]
    fn search(&self) -> Grid<S> {
        let (s, zero) = (self.s, self.s.splat(0.0));
        let (mut least, mut most, mut total) = (s.load(&self.weights[0]), s.load(&self.weights[0]), zero);
        for weights in self.weights {
            let value = s.load(weights);
            (least, most, total) = (s.min(least, value), s.max(most, value), s.add(total, value));
        }
        // A symmetric grid reaches one level further below zero, so the largest weight goes there.
        let extreme = s.if_less(s.sub(zero, least), most, most, least);
        let (mut best, mut best_fit) = (Grid::<S> { scale: zero, offset: zero }, s.splat(-1.0));
        for trial in 0..=OVERHANGS.len() {
            let grid = match (OVERHANGS.get(trial), OVERHANG_PAIRS.get(trial)) {
                (Some(past), _) if self.symmetric => {
                    Grid { scale: s.div(extreme, s.splat(self.lowest - past)), offset: zero }
                }
                (_, Some((below, above))) => {
                    let scale = s.div(s.sub(most, least), s.splat(self.highest + below + above));
                    Grid { scale, offset: s.mul_add(scale, s.splat(*below), least) }
                }
                _ => best,
            };
            let (grid, fit) = self.refit(grid, total);
            best.scale = s.if_less(best_fit, fit, grid.scale, best.scale);
            best.offset = s.if_less(best_fit, fit, grid.offset, best.offset);
            best_fit = s.max(fit, best_fit);
        }
        best
    }

    /// The grid that maps weights to levels.
    #[inline(always)]
    fn inverse(&self, Grid { scale, offset }: Grid<S>) -> Grid<S> {
        let (s, zero) = (self.s, self.s.splat(0.0));
        let scale =
            s.if_less(s.splat(f32::MIN_POSITIVE), math::abs(s, scale), s.div(s.splat(1.0), scale), zero);
        Grid { scale, offset: s.sub(zero, s.mul(offset, scale)) }
    }

    #[inline(always)]
    fn level(&self, inverse: Grid<S>, weights: &[f32; LANES]) -> S::Floats {
        let s = self.s;
        let level = s.mul_add(s.load(weights), inverse.scale, inverse.offset);
        s.to_floats(s.round(s.min(s.max(level, s.splat(self.lowest)), s.splat(self.highest))))
    }

    /// Least squares, keeping each weight at its level in `grid`. Also gives how much of the weights' sum of
    /// squares the result explains, apart from their mean's share.
    #[inline(always)]
    fn refit(&self, grid: Grid<S>, total: S::Floats) -> (Grid<S>, S::Floats) {
        let (s, inverse) = (self.s, self.inverse(grid));
        let [mut levels, mut squares, mut products] = [s.splat(0.0); 3];
        for weights in self.weights {
            let level = self.level(inverse, weights);
            (levels, squares) = (s.add(levels, level), s.mul_add(level, level, squares));
            products = s.mul_add(level, s.load(weights), products);
        }
        let share = s.splat(if self.symmetric { 0.0 } else { (self.weights.len() as f32).recip() });
        let mean_level = s.mul(levels, share);
        let spread = s.sub(squares, s.mul(mean_level, levels));
        let covariance = s.sub(products, s.mul(mean_level, total));
        let scale = s.if_less(s.splat(0.25), spread, s.div(covariance, spread), s.splat(0.0));
        let offset = s.sub(s.mul(total, share), s.mul(scale, mean_level));
        (Grid { scale, offset }, s.mul(scale, covariance))
    }
}
