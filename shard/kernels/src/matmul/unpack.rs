//! Reads a quantized panel's levels, scales and offsets into vectors.

use bytemuck::{cast_slice, pod_read_unaligned};

use super::format::{Format, Layout, Offsets, STRIP};
use super::panel::{CHUNK, LOW_BITS, Line, PanelMap, field};
use super::{Element, PANEL, Prefetch};
use crate::memory::CACHE_LINE;
use crate::simd::Simd;

/// Reads the levels of a strip, which has `BITS` lines.
pub(super) trait Levels<const BITS: usize>: Sync {
    /// For each output four bytes: the levels of inputs `4 * quad` and on, with the middle two swapped.
    /// Not for codes of 8 bits.
    fn quad<S: Simd>(&self, s: S, strip: &[Line; BITS], quad: usize) -> S::Ints;

    /// For each output two `i16`: the levels of inputs `2 * pair` and the next. Two pairs need one quad, and
    /// the compiler reads it once.
    #[inline(always)]
    fn pair<S: Simd>(&self, s: S, strip: &[Line; BITS], pair: usize) -> S::Ints {
        s.widen_bytes(self.quad(s, strip, pair / 2), pair % 2 == 1)
    }
}

pub(super) struct Integers;

/// A plane's fields for four inputs, a byte for each.
#[inline(always)]
fn plane<S: Simd>(s: S, lines: &[Line], width: usize, quad: usize) -> S::Ints {
    let (line, shift) = field(width, 2 * quad);
    s.fields(&lines[line], shift as i32, width as i32, ((1 << width) - 1) * 0x101)
}

impl<const BITS: usize> Levels<BITS> for Integers {
    #[inline(always)]
    fn quad<S: Simd>(&self, s: S, strip: &[Line; BITS], quad: usize) -> S::Ints {
        match BITS {
            LOW_BITS => plane(s, strip, LOW_BITS, quad),
            _ => s.join_nibbles(
                plane(s, strip, LOW_BITS, quad),
                plane(s, &strip[LOW_BITS..], BITS - LOW_BITS, quad),
            ),
        }
    }

    #[inline(always)]
    fn pair<S: Simd>(&self, s: S, strip: &[Line; BITS], pair: usize) -> S::Ints {
        match BITS {
            8 => s.widen_i8(bytemuck::cast_ref(&strip[pair])),
            LOW_BITS => s.fields(&strip[pair / 2], 8 * (pair % 2) as i32, LOW_BITS as i32, 15),
            _ => s.widen_bytes(self.quad(s, strip, pair / 2), pair % 2 == 1),
        }
    }
}

impl Levels<LOW_BITS> for [i8; 16] {
    #[inline(always)]
    fn quad<S: Simd>(&self, s: S, strip: &[Line; LOW_BITS], quad: usize) -> S::Ints {
        s.look_up(self, plane(s, strip, LOW_BITS, quad))
    }
}

/// What a tile needs to know of its panels.
#[derive(Clone, Copy)]
pub(super) struct Panels<'a> {
    pub layout: &'a Layout,
    pub map: &'a PanelMap,
}

/// For each group in a chunk, its scales, and the weights that the middle level stands for.
#[derive(Clone, Copy, Default)]
#[repr(align(64))]
pub(super) struct Factors(pub [[[f32; PANEL]; 2]; CHUNK]);

impl Panels<'_> {
    /// Gives what fetches a panel's share of the bytes to come, a quarter of a strip at a time: a burst of
    /// requests would be dropped.
    #[inline(always)]
    pub fn prefetcher<S: Simd>(self, s: S, prefetch: Prefetch) -> impl Fn(usize, usize, usize) {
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
    pub fn open<'b, S: Simd>(
        self,
        s: S,
        panel: &'b [u8],
        chunk: usize,
        slots: &[u32],
        factors: &mut Factors,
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
pub(super) fn widen_numbers<S: Simd>(s: S, element: Element, bytes: &[u8], index: usize) -> S::Floats {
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
    factors: &mut Factors,
) {
    let (Format { offsets, stepped, scales, .. }, lines) = (format, format.lines());
    let (centre, mut span, mut last) = (s.splat(format.codes.centre().into()), [s.splat(0.0); 2], u32::MAX);
    for (group, (&slot, factors)) in slots.iter().zip(&mut factors.0).enumerate() {
        if !stepped || slot != last {
            (span[0], last) = (widen_numbers(s, scales, numbers, slot as usize * lines), slot);
            if offsets != Offsets::Symmetric {
                span[1] = widen_numbers(s, scales, numbers, slot as usize * lines + 1);
            }
        }
        let [mut scale, mut second] = span;
        if stepped {
            scale = s.mul(scale, s.widen_steps(&steps[group * lines]));
            if offsets == Offsets::Stored {
                second = s.mul(second, s.widen_steps(&steps[group * lines + 1]));
            }
        }
        factors[0] = s.unload(scale);
        match offsets {
            Offsets::Symmetric => {}
            Offsets::ZeroPoints => factors[1] = s.unload(s.mul(scale, s.sub(centre, second))),
            Offsets::Stored => factors[1] = s.unload(s.mul_add(scale, centre, second)),
        }
    }
}
