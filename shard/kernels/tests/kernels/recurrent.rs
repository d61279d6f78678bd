//! The convolution and the scans against plain loops, and against themselves however a sequence is cut.

use proptest::prelude::*;
use rand::{SeedableRng, rngs::StdRng};
use tengen_kernels::{Convolution, ConvolutionStates, Rule, Scan, ScanShape, ScanStates, Span};

use super::*;

/// Runs `len` tokens in pieces beside another sequence. Each piece ends with tokens that it does not commit.
/// `step` takes the tokens' indices and the spans, and gives rows of `width`.
fn in_pieces(
    rng: &mut StdRng,
    len: usize,
    width: usize,
    mut step: impl FnMut(&[usize], &[Span]) -> Vec<f32>,
) -> Vec<f32> {
    let (mut out, mut done) = (Vec::new(), 0);
    while done < len {
        let committed = (len - done).min([0, 1, 2, 5, 17][rng.random_range(0..5)]);
        let wrong = rng.random_range(usize::from(committed == 0)..3);
        let tokens =
            Vec::from_iter([0].into_iter().chain(done..done + committed).chain((0..wrong).map(|_| len / 2)));
        let other = Span { state: 0, fresh: false, len: 1, committed: 1 };
        let own = Span { state: 1, fresh: done == 0, len: committed + wrong, committed };
        out.extend(&step(&tokens, &[other, own])[width..][..committed * width]);
        done += committed;
    }
    out
}

fn rows(all: &[f32], width: usize, tokens: &[usize]) -> Vec<f32> {
    tokens.iter().flat_map(|token| &all[token * width..][..width]).copied().collect()
}

fn plain_scan(shape: ScanShape, scan: &Scan, qkv: &[f32], gates: &[f32]) -> Vec<f64> {
    let ScanShape { key_heads, value_heads, key_dim, value_dim } = shape;
    let mut states = vec![vec![vec![0.0; key_dim]; value_dim]; value_heads];
    let dot = |a: &[f64], b: &[f64]| a.iter().zip(b).map(|(a, b)| a * b).sum::<f64>();
    let mut out = Vec::new();
    for (row, gates) in qkv.chunks(shape.channels()).zip(gates.chunks(scan.rule.gates() * value_heads)) {
        for (head, state) in states.iter_mut().enumerate() {
            let [mut query, mut key] = [0, key_heads].map(|first| {
                let vector = &row[(first + head * key_heads / value_heads) * key_dim..][..key_dim];
                Vec::from_iter(vector.iter().map(|x| f64::from(*x)))
            });
            let mut step = f64::from(gates[head] + scan.step_bias[head]).exp().ln_1p();
            let rate = if let Rule::Mamba { min_step, max_step } = scan.rule {
                step = step.clamp(min_step.into(), max_step.into());
                step
            } else {
                for (vector, divisor) in [(&mut query, key_dim as f64), (&mut key, 1.0)] {
                    let length = ((dot(vector, vector) + 1e-6) * divisor).sqrt();
                    vector.iter_mut().for_each(|x| *x /= length);
                }
                1.0 / (1.0 + f64::from(-gates[value_heads + head]).exp())
            };
            for (column, value) in state.iter_mut().zip(&row[2 * key_heads * key_dim + head * value_dim..]) {
                column.iter_mut().for_each(|x| *x *= (step * f64::from(scan.log_decay[head])).exp());
                let held = if scan.rule == Rule::Delta { dot(column, &key) } else { 0.0 };
                column
                    .iter_mut()
                    .zip(&key)
                    .for_each(|(x, key)| *x += key * rate * (f64::from(*value) - held));
                out.push(dot(column, &query) + f64::from(scan.skip[head] * value));
            }
        }
    }
    out
}

proptest! {
    #![proptest_config(cases(30))]

    #[test]
    fn a_convolution_matches_the_plain_form_however_it_is_cut(
        channels in prop_oneof![1..40usize, 250..530usize], taps in 1..6usize, len in 1..50usize, seed: u64,
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let [x, weights, bias] = [len, taps, 1].map(|rows| random(rng, rows * channels, 1.0));
        let convolution = Convolution { weights: &weights, bias: &bias, activation: None };
        let plain = |at: usize| {
            let (token, channel) = (at / channels, at % channels);
            let term = |back: usize| f64::from(x[at - back * channels] * weights[(taps - 1 - back) * channels + channel]);
            (0..taps.min(token + 1)).map(term).sum::<f64>() + f64::from(bias[channel])
        };
        on_each_set(|alone, threaded| {
            let states = &mut ConvolutionStates::new(2, channels, taps).unwrap();
            let whole = alone.convolve(&x, states, &[Span { state: 1, fresh: true, len, committed: len }], &convolution);
            assert_close(&whole, &Vec::from_iter((0..x.len()).map(plain)), 1e-5);
            let cut = in_pieces(rng, len, channels, |tokens, spans| {
                threaded.convolve(&rows(&x, channels, tokens), states, spans, &convolution)
            });
            assert_same_bits(&whole, &cut);
            whole
        });
    }

    #[test]
    fn a_scan_matches_the_plain_form_however_it_is_cut(
        (key_heads, group, key_dim, value_dim) in (1..3usize, 1..4usize, 1..70usize, 1..140usize),
        (delta, len, seed) in (any::<bool>(), 1..50usize, any::<u64>()),
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (heads, rule) = (key_heads * group, if delta { Rule::Delta } else { Rule::Mamba { min_step: 0.3, max_step: 1.2 } });
        let shape = ScanShape { key_heads, value_heads: heads, key_dim, value_dim };
        let (width, gate_width) = (shape.channels(), rule.gates() * heads);
        let [qkv, gates, step_bias, skip] = [len * width, len * gate_width, heads, heads].map(|len| random(rng, len, 1.0));
        let log_decay = Vec::from_iter(random(rng, heads, 4.0).iter().map(|x| -x.exp()));
        let scan = Scan { rule, log_decay: &log_decay, step_bias: &step_bias, skip: &skip };
        let expected = plain_scan(shape, &scan, &qkv, &gates);
        on_each_set(|alone, threaded| {
            let states = &mut ScanStates::new(2, shape).unwrap();
            let whole = alone.scan(&qkv, &gates, states, &[Span { state: 1, fresh: true, len, committed: len }], &scan);
            assert_close(&whole, &expected, 1e-4);
            let cut = in_pieces(rng, len, heads * value_dim, |tokens, spans| {
                threaded.scan(&rows(&qkv, width, tokens), &rows(&gates, gate_width, tokens), states, spans, &scan)
            });
            assert_same_bits(&whole, &cut);
            whole
        });
    }
}
