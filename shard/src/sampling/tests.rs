//! The sampler against plain, sorted forms of its filters.

use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use tengen_proto::LogitBias;

use super::*;

fn sampler(sampling: Sampling, history: &[u32], prompt_length: u32, vocab_size: usize) -> Sampler {
    let admission = Admission { sampling: Some(sampling), history: history.to_vec(), prompt_length };
    Sampler::admit(&admission, vocab_size, vocab_size).unwrap()
}

/// Every token that can be drawn, with its logprob, likeliest first.
fn drawable(sampling: Sampling, history: &[u32], prompt_length: u32, logits: &[f32]) -> Vec<(u32, f32)> {
    let sampling = Sampling { logprobs: Logprobs::Sampled.into(), top_logprobs: u32::MAX, ..sampling };
    let token = sampler(sampling, history, prompt_length, logits.len()).sample(logits, 0, None).unwrap();
    assert!(token.top.iter().any(|top| (top.id, top.logprob) == (token.id, token.logprob)));
    token.top.iter().map(|top| (top.id, top.logprob)).collect()
}

fn plain_filters(sampling: &Sampling, logits: &[f32]) -> Vec<(u32, f64)> {
    fn normalise(tokens: &mut [(u32, f64)]) {
        let total: f64 = tokens.iter().map(|token| token.1).sum();
        tokens.iter_mut().for_each(|token| token.1 /= total);
    }
    fn keep_share(tokens: &mut Vec<(u32, f64)>, share: f32) {
        let enough =
            (1..tokens.len()).find(|&n| tokens[..n].iter().map(|t| t.1).sum::<f64>() >= f64::from(share));
        tokens.truncate(enough.unwrap_or(tokens.len()));
        normalise(tokens);
    }
    let mut tokens: Vec<_> =
        (0..).zip(logits).map(|(id, l)| (id, f64::from(l / sampling.temperature).exp())).collect();
    tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
    tokens.truncate(if sampling.top_k > 0 { sampling.top_k as usize } else { usize::MAX });
    normalise(&mut tokens);
    if sampling.top_p > 0.0 {
        keep_share(&mut tokens, sampling.top_p);
    }
    let floor = tokens[0].1 * f64::from(sampling.min_p);
    tokens.retain(|token| token.1 >= floor);
    normalise(&mut tokens);
    if sampling.typical_p > 0.0 {
        let entropy: f64 = tokens.iter().map(|token| -token.1 * token.1.ln()).sum();
        tokens.sort_by(|a, b| (a.1.ln() + entropy).abs().total_cmp(&(b.1.ln() + entropy).abs()));
        keep_share(&mut tokens, sampling.typical_p);
        tokens.sort_by(|a, b| b.1.total_cmp(&a.1));
    }
    tokens
}

#[test]
fn filters_match_their_sorted_forms() {
    let mut rng = StdRng::seed_from_u64(1);
    for _ in 0..300 {
        let logits: Vec<f32> = (0..rng.random_range(1..600)).map(|_| rng.random_range(-5.0..5.0)).collect();
        let mut sometimes = |high: f32| if rng.random_bool(0.5) { rng.random_range(0.0..high) } else { 0.0 };
        let sampling = Sampling {
            temperature: 0.5 + sometimes(2.0),
            top_k: sometimes(100.0) as u32,
            top_p: sometimes(0.99),
            min_p: sometimes(0.3),
            typical_p: sometimes(0.99),
            ..Sampling::default()
        };
        let (got, expected) =
            (drawable(sampling.clone(), &[], 0, &logits), plain_filters(&sampling, &logits));
        assert_eq!(got.len(), expected.len(), "{sampling:?}");
        for (id, chance) in expected {
            let logprob = got.iter().find(|token| token.0 == id).unwrap().1;
            assert!((f64::from(logprob) - chance.ln()).abs() < 1e-4, "{sampling:?}");
        }
    }
}

#[test]
fn draws_follow_the_softmax_over_positions_and_over_seeds() {
    let mut logits = vec![f32::NEG_INFINITY; 700];
    let chances = [(3, 0.5f32), (255, 0.25), (256, 0.15), (699, 0.1)];
    chances.iter().for_each(|&(id, chance)| logits[id] = chance.ln());
    for draw in [|n: u32| (7, n), |n: u32| (n, 7)] {
        let mut counts = vec![0; logits.len()];
        for (seed, position) in (0..4000).map(draw) {
            let sampling = Sampling { temperature: 1.0, seed: seed.into(), ..Sampling::default() };
            counts[sampler(sampling, &[], 0, 700).sample(&logits, position, None).unwrap().id as usize] += 1;
        }
        assert_eq!(chances.iter().map(|&(id, _)| counts[id]).sum::<i32>(), 4000);
        assert!(chances.iter().all(|&(id, chance)| (counts[id] as f32 / 4000.0 - chance).abs() < 0.025));
    }
}

#[test]
fn penalties_and_bias_move_the_logits() {
    // The prompt is 0 1, and the output 1 2 2. Token 3 is never seen, so it marks the zero.
    let check = |sampling: Sampling, expected: [f32; 3]| {
        let mut logprobs = drawable(sampling, &[0, 1, 1, 2, 2], 2, &[2.0, -1.0, 1.0, 0.0]);
        logprobs.sort_by_key(|token| token.0);
        for (token, expected) in logprobs.iter().zip(expected) {
            assert!((token.1 - logprobs[3].1 - expected).abs() < 1e-5, "{logprobs:?}");
        }
    };
    let off = Sampling::default;
    check(Sampling { repetition_penalty: 2.0, ..off() }, [1.0, -2.0, 0.5]);
    check(Sampling { frequency_penalty: 0.5, ..off() }, [2.0, -1.5, 0.0]);
    check(Sampling { presence_penalty: 0.5, ..off() }, [2.0, -1.5, 0.5]);
    check(Sampling { frequency_share_penalty: 1.0, ..off() }, [1.8, -1.4, 0.6]);
    check(Sampling { frequency_penalty: 0.5, penalty_window: 4, ..off() }, [2.0, -2.0, 0.0]);
    check(Sampling { repetition_penalty: 2.0, penalty_window: 2, ..off() }, [2.0, -1.0, 0.5]);
    check(Sampling { logit_bias: vec![LogitBias { token_id: 1, bias: 4.0 }], ..off() }, [2.0, 3.0, 1.0]);
}

#[test]
fn a_readmitted_sequence_goes_on_as_it_would_have() {
    let sampling = Sampling {
        temperature: 1.0,
        frequency_penalty: 0.3,
        repetition_penalty: 1.2,
        seed: 5,
        ..Sampling::default()
    };
    let logits: Vec<f32> = (0..20).map(|id| (id as f32).sin()).collect();
    let mut history = vec![1, 2];
    let mut running = sampler(sampling.clone(), &history, 2, 20);
    for position in 2..60 {
        let token = running.sample(&logits, position, None).unwrap();
        assert_eq!(
            sampler(sampling.clone(), &history, 2, 20).sample(&logits, position, None),
            Ok(token.clone())
        );
        history.push(token.id);
    }
}

#[test]
fn masks_and_padding_limit_the_choice_but_not_the_models_logprobs() {
    let sampling = Sampling { logprobs: Logprobs::Model.into(), top_logprobs: 1, ..Sampling::default() };
    let mut sampler =
        Sampler::admit(&Admission { sampling: Some(sampling), ..Admission::default() }, 4, 3).unwrap();
    let logits = [0.1f32, 0.2, 0.3, 0.4].map(f32::ln);
    assert_eq!(sampler.sample(&logits, 0, None).unwrap().id, 2);
    let token = sampler.sample(&logits, 0, Some(&[0b1001])).unwrap();
    assert_eq!((token.id, token.top[0].id), (0, 2));
    assert!((token.logprob - logits[0]).abs() < 1e-5);
    assert!(sampler.sample(&logits, 0, Some(&[])).unwrap_err().contains("no token"));
}

#[test]
fn extreme_settings_still_choose_a_token() {
    let hot = Sampling { temperature: 1.0, ..Sampling::default() };
    for sampling in [
        Sampling { temperature: 1e-45, ..hot.clone() },
        Sampling { temperature: f32::MAX, top_k: 1, ..hot.clone() },
        Sampling { top_p: 1e-45, ..hot.clone() },
        Sampling { min_p: 1.0, ..hot.clone() },
        Sampling { repetition_penalty: 1e-45, ..hot.clone() },
    ] {
        assert_eq!(sampler(sampling, &[1], 1, 3).sample(&[1.0, 3.0, 2.0], 0, None).unwrap().id, 1);
    }
}

#[test]
fn bad_settings_and_bad_logits_are_errors() {
    let refusal =
        |sampling, history| Sampler::admit(&Admission { sampling, history, prompt_length: 0 }, 4, 4).err();
    assert!(
        refusal(Some(Sampling { top_p: f32::NAN, ..Sampling::default() }), vec![]).unwrap().contains("top_p")
    );
    assert!(refusal(None, vec![4]).unwrap().contains("token 4"));
    for bad in [f32::NAN, f32::INFINITY] {
        assert!(sampler(Sampling::default(), &[], 0, 2).sample(&[0.0, bad], 0, None).is_err());
    }
}
