//! Norms and activations, row by row.

use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

use crate::Kernels;
use crate::simd::{Simd, math, with_simd};

/// `activate` has no rows, so it cuts its input into pieces of this size.
const PIECE: usize = 1024;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Activation {
    Silu,
    Gelu,
    GeluTanh,
    QuickGelu,
    Relu,
}

impl Activation {
    #[inline(always)]
    fn of<S: Simd>(self, s: S, x: S::Floats) -> S::Floats {
        let (zero, one) = (s.splat(0.0), s.splat(1.0));
        // Three of them are `x * sigmoid(slope * x)`.
        let slope = match self {
            Self::Silu => one,
            Self::QuickGelu => s.splat(1.702),
            Self::GeluTanh => {
                let linear = 2.0 * FRAC_2_SQRT_PI * FRAC_1_SQRT_2;
                s.mul_add(s.mul(x, x), s.splat(0.044715 * linear), s.splat(linear))
            }
            Self::Gelu => return s.mul(x, normal_cdf(s, x)),
            Self::Relu => return s.max(zero, x),
        };
        s.div(x, s.add(one, math::exp(s, s.sub(zero, s.mul(slope, x)))))
    }

    #[inline(always)]
    pub(crate) fn apply<S: Simd>(self, s: S, x: &[f32], out: &mut [f32]) {
        math::map(
            s,
            x,
            out,
            #[inline(always)]
            |x| self.of(s, x),
        );
    }
}

/// By formula 7.1.26 of Abramowitz and Stegun, within 2e-7.
#[inline(always)]
fn normal_cdf<S: Simd>(s: S, x: S::Floats) -> S::Floats {
    const COEFFICIENTS: [f32; 6] = [1.061_405_4, -1.453_152, 1.421_413_7, -0.284_496_74, 0.254_829_6, 0.0];
    let one = s.splat(1.0);
    let t = s.div(one, s.mul_add(math::abs(s, x), s.splat(0.327_591_1 * FRAC_1_SQRT_2), one));
    let bell = math::exp(s, s.mul(s.mul(x, x), s.splat(-0.5)));
    let tail = s.mul(s.mul(math::polynomial(s, t, COEFFICIENTS), bell), s.splat(0.5));
    s.if_less(x, s.splat(0.0), tail, s.sub(one, tail))
}

/// One over the root mean square of `x - centre`.
#[inline(always)]
pub(crate) fn inverse_rms<S: Simd>(s: S, x: &[f32], centre: f32, eps: f32) -> f32 {
    let squares = math::sum_of(
        s,
        x,
        centre,
        #[inline(always)]
        |x| {
            let offset = s.sub(x, s.splat(centre));
            s.mul(offset, offset)
        },
    );
    (squares / x.len() as f32 + eps).sqrt().recip()
}

impl Kernels {
    /// Fills a row of `width` values from each row of `x`.
    fn map_rows(
        &self,
        x: &[f32],
        x_width: usize,
        width: usize,
        f: impl Fn(&[f32], &mut [f32]) + Sync,
    ) -> Vec<f32> {
        assert!(x_width > 0 && x.len().is_multiple_of(x_width), "the input is not whole rows");
        self.pool.fill_rows(x.len() / x_width, width, |row, out| f(&x[row * x_width..][..x_width], out))
    }

    /// Normalises rows as wide as `weight`.
    pub fn rms_norm(&self, x: &[f32], weight: &[f32], eps: f32) -> Vec<f32> {
        self.map_rows(x, weight.len(), weight.len(), |x, out| {
            with_simd!(self.isa, |s| {
                let scale = inverse_rms(s, x, 0.0, eps);
                for ((out, x), weight) in out.iter_mut().zip(x).zip(weight) {
                    *out = x * scale * weight;
                }
            })
        })
    }

    /// Centres and normalises rows as wide as `weight`.
    pub fn layer_norm(&self, x: &[f32], weight: &[f32], bias: &[f32], eps: f32) -> Vec<f32> {
        assert_eq!(weight.len(), bias.len());
        self.map_rows(x, weight.len(), weight.len(), |x, out| {
            with_simd!(self.isa, |s| {
                let mean = math::sum_of(s, x, 0.0, |x| x) / x.len() as f32;
                let scale = inverse_rms(s, x, mean, eps);
                for (((out, x), weight), bias) in out.iter_mut().zip(x).zip(weight).zip(bias) {
                    *out = (x - mean) * scale * weight + bias;
                }
            })
        })
    }

    pub fn activate(&self, x: &[f32], activation: Activation) -> Vec<f32> {
        let mut out = self.pool.fill_rows(x.len().div_ceil(PIECE), PIECE, |piece, out| {
            let x = &x[piece * PIECE..x.len().min((piece + 1) * PIECE)];
            with_simd!(self.isa, |s| activation.apply(s, x, &mut out[..x.len()]))
        });
        out.truncate(x.len());
        out
    }

    /// `activation(gate) * up`, for rows that hold `width` values of each.
    pub fn gated(&self, x: &[f32], width: usize, activation: Activation) -> Vec<f32> {
        self.map_rows(x, 2 * width, width, |x, out| {
            let (gate, up) = x.split_at(width);
            with_simd!(self.isa, |s| {
                activation.apply(s, gate, out);
                for (out, up) in out.iter_mut().zip(up) {
                    *out *= up;
                }
            })
        })
    }

    /// gpt-oss's form of [`Self::gated`]: `gate * sigmoid(slope * gate) * (up + 1)`, with both held to `limit`.
    pub fn gated_clamped(&self, x: &[f32], width: usize, slope: f32, limit: f32) -> Vec<f32> {
        self.map_rows(x, 2 * width, width, |x, out| {
            let (gate, up) = x.split_at(width);
            with_simd!(self.isa, |s| {
                math::map(
                    s,
                    gate,
                    out,
                    #[inline(always)]
                    |gate| {
                        let gate = s.min(s.splat(limit), gate);
                        s.div(gate, s.add(s.splat(1.0), math::exp(s, s.mul(gate, s.splat(-slope)))))
                    },
                );
                for (out, up) in out.iter_mut().zip(up) {
                    *out *= up.clamp(-limit, limit) + 1.0;
                }
            })
        })
    }

    /// A row for each `each` of `terms`: the sum of their rows by their weights, in order.
    pub fn weighted_sums(&self, terms: &[(&[f32], f32)], each: usize, width: usize) -> Vec<f32> {
        assert!(terms.len().is_multiple_of(each) && terms.iter().all(|(row, _)| row.len() == width));
        self.pool.fill_rows(terms.len() / each, width, |index, out: &mut [f32]| {
            for (row, weight) in &terms[index * each..][..each] {
                out.iter_mut().zip(*row).for_each(|(out, x)| *out += x * weight);
            }
        })
    }
}
