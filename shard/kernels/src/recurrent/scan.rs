//! Gated DeltaNet and Mamba-2. A head's state is a matrix from keys to values, which each token decays,
//! writes to with its key, and reads with its query.
//!
//! The matrix's columns never meet, so it is held as panels of 16, each of which stays in the first-level
//! cache while all the tokens pass over it.

use super::states::{Span, States};
use crate::output::SharedMut;
use crate::simd::{LANES, Simd, math, with_simd};
use crate::{Kernels, OutOfMemory};

/// Sums in flight, to hide the latency of a product.
const CHAINS: usize = 4;
/// A smaller decay counts as none left, which keeps slow subnormals out of the products.
const LEAST_DECAY: f32 = 1e-20;

type Line = [f32; LANES];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanShape {
    /// Each serves the same number of value heads.
    pub key_heads: usize,
    pub value_heads: usize,
    pub key_dim: usize,
    pub value_dim: usize,
}

impl ScanShape {
    /// Of a row of `queries | keys | values`.
    pub fn channels(self) -> usize {
        2 * self.key_heads * self.key_dim + self.value_heads * self.value_dim
    }

    fn padded_key_dim(self) -> usize {
        self.key_dim.next_multiple_of(CHAINS)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Rule {
    /// Queries and keys have unit length, and a token moves its key's value part of the way to its own.
    Delta,
    /// A token adds its value, times its step, which is held within these bounds.
    Mamba { min_step: f32, max_step: f32 },
}

impl Rule {
    /// What a token gives each value head: its step and, under the delta rule, its rate.
    pub fn gates(self) -> usize {
        if self == Self::Delta { 2 } else { 1 }
    }
}

/// Each slice has a value for each value head.
#[derive(Clone, Copy)]
pub struct Scan<'a> {
    pub rule: Rule,
    /// The logarithm of the decay over a step of 1.
    pub log_decay: &'a [f32],
    pub step_bias: &'a [f32],
    /// How much of a token's value goes straight to its output.
    pub skip: &'a [f32],
}

pub struct ScanStates {
    states: States,
    shape: ScanShape,
}

impl ScanStates {
    pub fn new(count: usize, shape: ScanShape) -> Result<Self, OutOfMemory> {
        assert!(shape.key_dim > 0 && shape.value_dim > 0 && shape.value_heads > 0);
        assert!(shape.value_heads.is_multiple_of(shape.key_heads), "the heads do not form equal groups");
        let head = shape.padded_key_dim() * shape.value_dim.next_multiple_of(LANES);
        Ok(Self { states: States::new(count, shape.value_heads, head)?, shape })
    }

    pub fn copy(&mut self, from: usize, to: usize) {
        self.states.copy(from, to);
    }
}

/// What one token does to one head.
struct Update<'a> {
    query: &'a [f32],
    key: &'a [f32],
    decay: f32,
    rate: f32,
}

impl Scan<'_> {
    /// A head's decay and rate, from a token's gates.
    fn decay_and_rate(&self, gates: &[f32], head: usize) -> (f32, f32) {
        let raw = gates[head] + self.step_bias[head];
        let step = if raw > 20.0 { raw } else { raw.exp().ln_1p() };
        let (step, rate) = match self.rule {
            Rule::Delta => (step, (1.0 + (-gates[self.skip.len() + head]).exp()).recip()),
            Rule::Mamba { min_step, max_step } => [step.max(min_step).min(max_step); 2].into(),
        };
        let decay = (self.log_decay[head] * step).exp();
        (if decay < LEAST_DECAY { 0.0 } else { decay }, rate)
    }
}

#[inline(always)]
fn total<S: Simd>(s: S, [a, b, c, d]: [S::Floats; CHAINS]) -> S::Floats {
    s.add(s.add(a, b), s.add(c, d))
}

#[inline(always)]
fn set_length<S: Simd>(s: S, vector: &mut [f32], length: f32) {
    let squares = math::sum_of(
        s,
        vector,
        0.0,
        #[inline(always)]
        |x| s.mul(x, x),
    );
    let scale = length / (squares + 1e-6).sqrt();
    vector.iter_mut().for_each(|x| *x *= scale);
}

impl Update<'_> {
    /// Writes `value` to a panel, and reads the panel with the query.
    #[inline(always)]
    fn apply<S: Simd>(&self, s: S, rule: Rule, panel: &mut [Line], mut value: S::Floats) -> S::Floats {
        let lines = panel.as_chunks_mut::<CHAINS>().0;
        let (keys, queries) = (self.key.as_chunks::<CHAINS>().0, self.query.as_chunks::<CHAINS>().0);
        if rule == Rule::Delta {
            let mut held = [s.splat(0.0); CHAINS];
            for (lines, keys) in lines.iter().zip(keys) {
                for chain in 0..CHAINS {
                    held[chain] = s.mul_add(s.load(&lines[chain]), s.splat(keys[chain]), held[chain]);
                }
            }
            value = s.mul_add(total(s, held), s.splat(-self.decay), value);
        }
        let (change, decay) = (s.mul(value, s.splat(self.rate)), s.splat(self.decay));
        let mut read = [s.splat(0.0); CHAINS];
        for ((lines, keys), queries) in lines.iter_mut().zip(keys).zip(queries) {
            for chain in 0..CHAINS {
                let line = s.mul_add(change, s.splat(keys[chain]), s.mul(s.load(&lines[chain]), decay));
                lines[chain] = s.unload(line);
                read[chain] = s.mul_add(line, s.splat(queries[chain]), read[chain]);
            }
        }
        total(s, read)
    }
}

impl Kernels {
    /// From rows of `queries | keys | values` and rows of `steps | rates`, to rows of value heads.
    pub fn scan(
        &self,
        qkv: &[f32],
        gates: &[f32],
        states: &mut ScanStates,
        spans: &[Span],
        scan: &Scan,
    ) -> Vec<f32> {
        let shape @ ScanShape { key_heads, value_heads, key_dim, value_dim } = states.shape;
        let (width, gate_width) = (shape.channels(), scan.rule.gates() * value_heads);
        let (tokens, padded) = (spans.iter().map(|span| span.len).sum::<usize>(), shape.padded_key_dim());
        assert!(qkv.len() == tokens * width && gates.len() == tokens * gate_width);
        assert!([scan.log_decay, scan.step_bias, scan.skip].iter().all(|each| each.len() == value_heads));
        let mut scanned = vec![0.0; tokens * value_heads * value_dim];
        let out = SharedMut::new(&mut scanned);
        states.states.for_parts(&self.pool, spans, |span, first, head, state| {
            let key_head = head / (value_heads / key_heads);
            let rows = qkv[first * width..].chunks_exact(width);
            let gates = gates[first * gate_width..].chunks_exact(gate_width);
            // Gathered, since every panel reads them, and a row apart they would evict each other.
            let (mut vectors, mut updates) = (vec![0.0; span.len * 2 * padded], Vec::with_capacity(span.len));
            with_simd!(self.isa, |s| {
                for ((row, gates), pair) in rows.clone().zip(gates).zip(vectors.chunks_exact_mut(2 * padded))
                {
                    let (query, key) = pair.split_at_mut(padded);
                    query[..key_dim].copy_from_slice(&row[key_head * key_dim..][..key_dim]);
                    key[..key_dim].copy_from_slice(&row[(key_heads + key_head) * key_dim..][..key_dim]);
                    if scan.rule == Rule::Delta {
                        set_length(s, query, (key_dim as f32).sqrt().recip());
                        set_length(s, key, 1.0);
                    }
                    let (decay, rate) = scan.decay_and_rate(gates, head);
                    updates.push(Update { query, key, decay, rate });
                }
                let (mut kept, skip) = (Vec::new(), s.splat(scan.skip[head]));
                for (index, panel) in state.as_chunks_mut().0.chunks_exact_mut(padded).enumerate() {
                    let column = head * value_dim + index * LANES;
                    let lanes = LANES.min(value_dim - index * LANES);
                    for (token, (update, row)) in updates.iter().zip(rows.clone()).enumerate() {
                        if token == span.committed {
                            kept.clear();
                            kept.extend_from_slice(panel);
                        }
                        let value = &row[2 * key_heads * key_dim + column..][..lanes];
                        s.prefetch(value.as_ptr().wrapping_add(2 * width).cast());
                        let value = math::load_padded(s, value, 0.0);
                        let read = s.mul_add(value, skip, update.apply(s, scan.rule, panel, value));
                        let at = (first + token) * value_heads * value_dim + column;
                        // SAFETY: a head of a token belongs to one task.
                        unsafe { out.part(at..at + lanes) }.copy_from_slice(&s.unload(read)[..lanes]);
                    }
                    if span.committed < span.len {
                        panel.copy_from_slice(&kept);
                    }
                }
            })
        });
        scanned
    }
}
