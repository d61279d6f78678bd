//! A short causal convolution of each channel, whose state is the inputs before a span.

use super::states::{Span, States};
use crate::output::SharedMut;
use crate::simd::with_simd;
use crate::{Activation, Kernels, OutOfMemory};

/// Channels in a task.
const STRIP: usize = 256;

pub struct ConvolutionStates {
    states: States,
    channels: usize,
    taps: usize,
}

#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    /// A row of channels for each tap, the oldest input's first.
    pub weights: &'a [f32],
    pub bias: &'a [f32],
    pub activation: Option<Activation>,
}

impl ConvolutionStates {
    pub fn new(count: usize, channels: usize, taps: usize) -> Result<Self, OutOfMemory> {
        assert!(channels > 0 && taps > 0);
        Ok(Self { states: States::new(count, channels.div_ceil(STRIP), (taps - 1) * STRIP)?, channels, taps })
    }

    pub fn copy(&mut self, from: usize, to: usize) {
        self.states.copy(from, to);
    }
}

impl Kernels {
    /// Convolves rows of channels, span after span.
    pub fn convolve(
        &self,
        x: &[f32],
        states: &mut ConvolutionStates,
        spans: &[Span],
        convolution: &Convolution,
    ) -> Vec<f32> {
        let (channels, history) = (states.channels, states.taps - 1);
        let Convolution { weights, bias, activation } = *convolution;
        assert_eq!(x.len(), spans.iter().map(|span| span.len).sum::<usize>() * channels);
        assert!(weights.len() == states.taps * channels && bias.len() == channels);
        let mut convolved = vec![0.0; x.len()];
        let out = SharedMut::new(&mut convolved);
        states.states.for_parts(&self.pool, spans, |span, first, strip, state| {
            let (start, width) = (strip * STRIP, STRIP.min(channels - strip * STRIP));
            let at = |token: usize| (first + token) * channels + start;
            let mut sums = [0.0; STRIP];
            let sums = &mut sums[..width];
            with_simd!(self.isa, |s| {
                for token in 0..span.len {
                    sums.copy_from_slice(&bias[start..][..width]);
                    for (place, weights) in (token..).zip(weights.chunks_exact(channels)) {
                        let input = match place.checked_sub(history) {
                            Some(token) => &x[at(token)..],
                            None => &state[place * STRIP..],
                        };
                        for ((sum, input), weight) in sums.iter_mut().zip(input).zip(&weights[start..]) {
                            *sum += input * weight;
                        }
                    }
                    // SAFETY: a strip of a token belongs to one task.
                    let out = unsafe { out.part(at(token)..at(token) + width) };
                    match activation {
                        Some(activation) => activation.apply(s, sums, out),
                        None => out.copy_from_slice(sums),
                    }
                }
            });
            for (kept, place) in (0..history).zip(span.committed..) {
                match place.checked_sub(history) {
                    Some(token) => state[kept * STRIP..][..width].copy_from_slice(&x[at(token)..][..width]),
                    None => state.copy_within(place * STRIP..(place + 1) * STRIP, kept * STRIP),
                }
            }
        });
        convolved
    }
}
