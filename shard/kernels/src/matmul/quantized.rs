//! The inner loops for quantized weights.
//!
//! For integer levels, inputs become 16-bit integers with a scale for each group. That loses next to
//! nothing, even beside an outlier, and a CPU multiplies them twice as fast as `f32`.

use std::array::from_fn;
use std::borrow::Cow;
use std::ops::Range;

use bytemuck::{Pod, Zeroable, cast_slice, pod_read_unaligned};

use super::format::{Format, Layout, Offsets, STRIP};
use super::panel::{CHUNK, LOW_BITS, Line, PanelMap, field};
use super::{Element, PANEL, Prefetch, Product, Sums};
use crate::Kernels;
use crate::memory::CACHE_LINE;
use crate::simd::{FP8_GAIN, Simd, math, with_simd};

const PAIRS: usize = STRIP / 2;

/// Reads the levels of a strip, which has `BITS` lines.
pub(super) trait Levels<const BITS: usize>: Sync {
    /// For each output a pair of integers: those of inputs `4 * quad` and the next, or of the `second` two.
    fn pair<S: Simd>(&self, s: S, strip: &[Line; BITS], quad: usize, second: bool) -> S::Ints;
}

pub(super) struct Integers;

/// A plane's fields for four inputs, a byte for each. Both pairs need this, and the compiler does it once.
#[inline(always)]
fn plane<S: Simd>(s: S, lines: &[Line], width: usize, quad: usize) -> S::Ints {
    let (line, shift) = field(width, 2 * quad);
    s.fields(&lines[line], shift as i32, width as i32, ((1 << width) - 1) * 0x101)
}

impl<const BITS: usize> Levels<BITS> for Integers {
    #[inline(always)]
    fn pair<S: Simd>(&self, s: S, strip: &[Line; BITS], quad: usize, second: bool) -> S::Ints {
        match BITS {
            8 => s.widen_i8(bytemuck::cast_ref(&strip[2 * quad + usize::from(second)])),
            LOW_BITS => s.fields(&strip[quad], 8 * i32::from(second), LOW_BITS as i32, 15),
            _ => {
                let high = plane(s, &strip[LOW_BITS..], BITS - LOW_BITS, quad);
                s.widen_bytes(s.join_nibbles(plane(s, strip, LOW_BITS, quad), high), second)
            }
        }
    }
}

impl Levels<LOW_BITS> for [i8; 16] {
    #[inline(always)]
    fn pair<S: Simd>(&self, s: S, strip: &[Line; LOW_BITS], quad: usize, second: bool) -> S::Ints {
        s.widen_bytes(s.look_up(self, plane(s, strip, LOW_BITS, quad)), second)
    }
}

/// One strip of one row's inputs.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub(super) struct Inputs {
    /// Two `i16` each.
    pairs: [i32; PAIRS],
    /// Both are the whole group's. They are NaN if one of its inputs is.
    scale: f32,
    sum: f32,
}

#[inline(always)]
fn quantize_group<S: Simd>(s: S, x: &[[f32; STRIP]], out: &mut [Inputs]) {
    let (mut largest, mut plain, mut rounded) =
        (s.splat(f32::MIN_POSITIVE * 65536.0), s.splat(0.0), s.splat(0.0));
    for vector in x {
        largest = s.max(math::abs(s, s.load(vector)), largest);
        plain = s.add(plain, s.load(vector));
    }
    let largest = math::max_lane(s, largest);
    let factor = s.splat(f32::from(i16::MAX) / largest);
    for (out, vector) in out.iter_mut().zip(x) {
        let values = s.round(s.mul(s.load(vector), factor));
        rounded = s.add(rounded, s.to_floats(values));
        out.pairs = bytemuck::cast(s.unload_ints(values).map(|value| value as i16));
    }
    let [plain, rounded, ..] = s.totals([plain, rounded, plain, rounded]);
    let scale = if plain.is_nan() { plain } else { largest / f32::from(i16::MAX) };
    (out[0].scale, out[0].sum) = (scale, rounded * scale);
}

/// A row of inputs in the order of the codes, with zeros for padding.
fn arranged<'a>(layout: &Layout, x: &'a [f32]) -> Cow<'a, [f32]> {
    let input = |at: usize| x.get(at).copied().unwrap_or(0.0);
    match &layout.inputs {
        None if x.len() == layout.depth() => x.into(),
        None => (0..layout.depth()).map(input).collect(),
        Some(inputs) => inputs.iter().map(|at| input(*at as usize)).collect(),
    }
}

impl Kernels {
    pub(super) fn quantize_inputs(&self, x: &[f32], layout: &Layout) -> Vec<Inputs> {
        let (columns, strips) = (layout.columns, layout.format.group / STRIP);
        self.pool.fill_rows(x.len() / columns, layout.depth() / STRIP, |row, out: &mut [Inputs]| {
            let x = arranged(layout, &x[row * columns..][..columns]);
            with_simd!(self.isa, |s| {
                for (x, out) in x.as_chunks().0.chunks_exact(strips).zip(out.chunks_exact_mut(strips)) {
                    quantize_group(s, x, out);
                }
            })
        })
    }

    pub(super) fn arrange_inputs(&self, x: &[f32], layout: &Layout) -> Vec<f32> {
        let columns = layout.columns;
        self.pool.fill_rows(x.len() / columns, layout.depth(), |row, out| {
            out.copy_from_slice(&arranged(layout, &x[row * columns..][..columns]))
        })
    }
}

/// What a tile needs to know of its panels.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    pub layout: &'a Layout,
    pub map: &'a PanelMap,
}

/// The scales and the offsets of each group in a chunk.
type Factors<S> = [[<S as Simd>::Floats; 2]; CHUNK];

impl Panels<'_> {
    /// Gives what fetches a panel's share of the bytes to come, a quarter of a strip at a time: a burst of
    /// requests would be dropped.
    #[inline(always)]
    fn prefetcher<S: Simd>(self, s: S, prefetch: Prefetch) -> impl Fn(usize, usize, usize) {
        let stride = (prefetch.step * self.map.bytes).div_ceil(CACHE_LINE * self.layout.depth() / STRIP);
        // A chunk's scales are all read at its start, so it keeps that much further ahead.
        let from = prefetch.from.wrapping_add(self.map.whole[1]);
        #[inline(always)]
        move |panel, strip, quad| {
            s.prefetch(from.wrapping_add(panel * prefetch.apart + strip * stride + quad * (stride / 4)))
        }
    }

    /// Widens the factors of a chunk whose groups have these `slots`, outside the inner loop. Gives its codes.
    #[inline(always)]
    fn open<'b, S: Simd>(
        self,
        s: S,
        panel: &'b [u8],
        chunk: usize,
        slots: &[u32],
        factors: &mut Factors<S>,
    ) -> &'b [Line] {
        let (format, [steps, numbers, codes]) = (self.layout.format, self.map.chunk(chunk));
        let chunk = (cast_slice(&panel[steps]), &panel[numbers], slots);
        // All tiles share this function, in which the commonest formats have loops without branches.
        s.enable(
            #[inline(always)]
            || match format {
                Format { scales: Element::F16, offsets: Offsets::Symmetric, stepped: false, .. } => {
                    widen_factors(s, format, chunk, factors)
                }
                Format { scales: Element::F16, offsets: Offsets::Symmetric, stepped: true, .. } => {
                    widen_factors(s, format, chunk, factors)
                }
                Format { offsets: Offsets::Stored, stepped: true, .. } => {
                    widen_factors(s, format, chunk, factors)
                }
                _ => widen_factors(s, format, chunk, factors),
            },
        );
        cast_slice(&panel[codes])
    }
}

/// Line `index` of a chunk's numbers.
#[inline(always)]
fn widen_numbers<S: Simd>(s: S, element: Element, bytes: &[u8], index: usize) -> S::Floats {
    match element {
        Element::Bf16 => s.widen_bf16(&pod_read_unaligned(&bytes[32 * index..][..32])),
        Element::F16 => s.widen_f16(&pod_read_unaligned(&bytes[32 * index..][..32])),
        Element::F32 => s.load(&pod_read_unaligned(&bytes[64 * index..][..64])),
    }
}

#[inline(always)]
fn widen_factors<S: Simd>(
    s: S,
    format: Format,
    (steps, numbers, slots): (&[[i8; PANEL]], &[u8], &[u32]),
    factors: &mut Factors<S>,
) {
    let (Format { offsets, stepped, scales, .. }, lines) = (format, format.lines());
    let (centre, mut span, mut last) =
        (s.splat(-f32::from(format.codes.centre())), [s.splat(0.0); 2], u32::MAX);
    for (group, (&slot, factors)) in slots.iter().zip(factors).enumerate() {
        if !stepped || slot != last {
            let line = slot as usize * lines;
            (span[0], last) = (widen_numbers(s, scales, numbers, line), slot);
            span[1] = match offsets {
                Offsets::Symmetric => s.mul(span[0], centre),
                Offsets::ZeroPoints => {
                    s.mul(span[0], s.sub(s.splat(0.0), widen_numbers(s, scales, numbers, line + 1)))
                }
                Offsets::Stored => widen_numbers(s, scales, numbers, line + 1),
            };
        }
        *factors = span;
        if stepped {
            let [first, second] = [&steps[group * lines], &steps[group * lines + lines - 1]];
            *factors = [s.mul(span[0], s.widen_steps(first)), s.mul(span[1], s.widen_steps(second))];
        }
    }
}

/// A group has `STRIPS` strips.
pub(super) struct Quantized<'a, L, const BITS: usize, const STRIPS: usize> {
    pub panels: Panels<'a>,
    pub inputs: Vec<Inputs>,
    pub levels: L,
}

impl<L: Levels<BITS>, const BITS: usize, const STRIPS: usize> Quantized<'_, L, BITS, STRIPS> {
    #[inline(always)]
    fn add_quad<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        s: S,
        dots: &mut [[S::Ints; PANELS]; ROWS],
        (inputs, strips): (&[&Inputs; ROWS], &[&[Line; BITS]; PANELS]),
        fetch: impl Fn(usize, usize),
        quad: usize,
    ) {
        for (panel, strip) in strips.iter().enumerate() {
            fetch(panel, quad);
            for second in [false, true] {
                let weights = self.levels.pair(s, strip, quad, second);
                for (dots, inputs) in dots.iter_mut().zip(inputs) {
                    let x = s.splat_int(inputs.pairs[2 * quad + usize::from(second)]);
                    dots[panel] = s.dot_pairs(x, weights, dots[panel]);
                }
            }
        }
    }
}

impl<L: Levels<BITS>, const BITS: usize, const STRIPS: usize> Product for Quantized<'_, L, BITS, STRIPS> {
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
        let (Panels { layout: Layout { format, .. }, map }, prefetch) =
            (self.panels, self.panels.prefetcher(s, prefetch));
        let (inputs, has_offsets) = (
            self.inputs.as_chunks::<STRIPS>().0,
            format.offsets != Offsets::Symmetric || format.codes.centre() > 0,
        );
        let (mut sums, mut factors) = ([[s.splat(0.0); PANELS]; ROWS], [[[s.splat(0.0); 2]; CHUNK]; PANELS]);
        for (chunk, slots) in map.slots.chunks(CHUNK / STRIPS).enumerate() {
            let (first, mut codes) = (chunk * (CHUNK / STRIPS), [&[][..]; PANELS]);
            for (panel, (codes, factors)) in codes.iter_mut().zip(&mut factors).enumerate() {
                let lines = self.panels.open(s, &panels[panel * map.bytes..], chunk, slots, factors);
                *codes = &lines.as_chunks::<BITS>().0.as_chunks::<STRIPS>().0[..slots.len()];
            }
            let rows: [_; ROWS] =
                from_fn(|at| &inputs[(row + at) * map.slots.len() + first..][..slots.len()]);
            for group in 0..slots.len() {
                let mut dots = [[s.splat_int(0); PANELS]; ROWS];
                for strip in 0..STRIPS {
                    let operands =
                        (&from_fn(|at| &rows[at][group][strip]), &from_fn(|at| &codes[at][group][strip]));
                    let fetch = |panel, quad| prefetch(panel, STRIPS * (first + group) + strip, quad);
                    // Written out, so that every shift is a constant.
                    self.add_quad(s, &mut dots, operands, fetch, 0);
                    self.add_quad(s, &mut dots, operands, fetch, 1);
                    self.add_quad(s, &mut dots, operands, fetch, 2);
                    self.add_quad(s, &mut dots, operands, fetch, 3);
                }
                for (panel, factors) in factors.iter().enumerate() {
                    let [scales, offsets] = factors[group];
                    for ((sums, dots), row) in sums.iter_mut().zip(&dots).zip(rows) {
                        let (sum, inputs) = (&mut sums[panel], &row[group][0]);
                        *sum =
                            s.mul_add(s.to_floats(dots[panel]), s.mul(scales, s.splat(inputs.scale)), *sum);
                        if has_offsets {
                            *sum = s.mul_add(offsets, s.splat(inputs.sum), *sum);
                        }
                    }
                }
            }
        }
        sums
    }
}

/// FP8's levels span too many powers of two for integers, so they are widened to `f32`.
pub(super) struct Fp8<'a> {
    pub panels: Panels<'a>,
    pub inputs: Vec<f32>,
}

impl Product for Fp8<'_> {
    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        s: S,
        row: usize,
        panels: &[u8],
        prefetch: Prefetch,
    ) -> Sums<S, ROWS, PANELS> {
        let (map, prefetch) = (self.panels.map, self.panels.prefetcher(s, prefetch));
        let inputs = self.inputs.as_chunks::<STRIP>().0;
        let mut sums = [[s.splat(0.0); PANELS]; ROWS];
        for (chunk, slots) in map.slots.chunks(CHUNK / 2).enumerate() {
            let ([_, numbers, codes], strips) = (map.chunk(chunk), 2 * slots.len());
            let part = |panel: usize, bytes: &Range<usize>| &panels[panel * map.bytes..][bytes.clone()];
            let codes: [_; PANELS] =
                from_fn(|at| &cast_slice::<_, Line>(part(at, &codes)).as_chunks::<PAIRS>().0[..strips]);
            let rows: [_; ROWS] =
                from_fn(|at| &inputs[(row + at) * 2 * map.slots.len() + chunk * CHUNK..][..strips]);
            let mut start = 0;
            for groups in slots.chunk_by(|a, b| a == b) {
                let (mut dots, end) = ([[s.splat(0.0); PANELS]; ROWS], start + 2 * groups.len());
                for strip in start..end {
                    let x: [_; ROWS] = from_fn(|at| &rows[at][strip]);
                    let lines: [_; PANELS] = from_fn(|at| &codes[at][strip]);
                    for pair in 0..PAIRS {
                        for (panel, lines) in lines.iter().enumerate() {
                            prefetch(panel, chunk * CHUNK + strip, pair / 2);
                            for second in 0..2 {
                                let weights = s.widen_fp8(&lines[pair], second == 1);
                                for (dots, x) in dots.iter_mut().zip(x) {
                                    dots[panel] =
                                        s.mul_add(s.splat(x[2 * pair + second]), weights, dots[panel]);
                                }
                            }
                        }
                    }
                }
                for panel in 0..PANELS {
                    let scales = s.mul(
                        widen_numbers(
                            s,
                            self.panels.layout.format.scales,
                            part(panel, &numbers),
                            groups[0] as usize,
                        ),
                        s.splat(FP8_GAIN),
                    );
                    for (sums, dots) in sums.iter_mut().zip(&dots) {
                        sums[panel] = s.mul_add(dots[panel], scales, sums[panel]);
                    }
                }
                start = end;
            }
        }
        sums
    }
}
