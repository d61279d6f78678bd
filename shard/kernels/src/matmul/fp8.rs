//! The inner loop for FP8 weights.

use std::array::from_fn;
use std::ops::Range;

use bytemuck::cast_slice;

use super::format::STRIP;
use super::panel::{CHUNK, Line};
use super::unpack::{Panels, widen_numbers};
use super::{Prefetch, Product, Sums};
use crate::simd::{FP8_GAIN, Simd};

const PAIRS: usize = STRIP / 2;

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
