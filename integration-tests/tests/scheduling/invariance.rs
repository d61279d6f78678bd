//! A greedy or seeded request gets the same text and logprobs, to the bit, whatever else goes on.

use serde_json::json;
use tengen_integration_tests::{Launch, SMOLLM2, fixture, hub_model};

use crate::baseline::{Baseline, NO_DRAFTS, all_at_once, cached_tokens, completion, one_by_one};
use crate::{metric, tokens};

on_each_kind_of_layer!(every_kind_of_request_repeats, a_used_cache_gives_cold_answers);

#[test]
fn every_kind_of_request_repeats_on_a_tiny_model() {
    check_every_kind_of_request("tiny-llama", 63);
}

fn every_kind_of_request_repeats(model: &str) {
    // Long enough to leave a snapshot.
    check_every_kind_of_request(model, 95);
}

fn check_every_kind_of_request(model: &str, shortest: u32) {
    // With two tokens to choose from, the output repeats itself, and drafts are both right and wrong.
    let narrow = json!({"70": 100, "71": 100});
    let settings = [
        json!({"temperature": 0}),
        json!({"temperature": 0, "logit_bias": narrow}),
        json!({"temperature": 0.9, "seed": 1, "top_p": 0.8, "top_k": 40}),
        json!({"temperature": 2, "seed": 2, "logit_bias": narrow, "frequency_penalty": 0.1, "n": 3}),
        json!({"temperature": 1, "seed": 3, "repetition_penalty": 1.3, "presence_penalty": 0.5}),
        json!({"temperature": 0, "echo": true}),
        json!({"temperature": 1, "seed": 4, "n": 2, "response_format": {"type": "regex", "value": "[a-z]{70}"}}),
    ];
    let body =
        |(index, settings): (u32, _)| completion(json!(tokens(index / 2, shortest + index)), 150, settings);
    let model = fixture(model);
    let baseline = Baseline::new(&model, (0..).zip(settings).map(body).collect());

    let server = baseline.start(&NO_DRAFTS);
    baseline.check_among_16_others(&server);
    baseline.check_on_a_cache_hit(&server);

    for flags in
        [["--max-batch-prefill-tokens", "1"], ["--max-batch-prefill-tokens", "13"], ["--threads", "3"]]
    {
        let server = baseline.start(&[flags, NO_DRAFTS].concat());
        baseline.check(&flags.join(" "), &all_at_once(&server, &baseline.bodies));
    }
    baseline.check_after_preemption("288");

    for flags in [&[][..], &["--speculate", "2"], &["--speculate", "32"]] {
        let server = baseline.start(flags);
        baseline.check("with drafts", &one_by_one(&server, &baseline.bodies));
        let accepted = metric(&server, "tengen_draft_accepted_tokens_total");
        assert!(0 < accepted && accepted < metric(&server, "tengen_draft_tokens_total"));
    }
}

#[test]
fn greedy_and_seeded_requests_repeat_on_a_real_model() {
    let prompt = json!("Sing on: one potato, two potato, three potato, four. ".repeat(3) + "Sing on: one");
    let bodies = vec![
        completion(prompt.clone(), 54, json!({"temperature": 0})),
        completion(prompt, 54, json!({"temperature": 1.2, "seed": 7, "top_p": 0.95})),
    ];
    let model = hub_model(SMOLLM2);
    let baseline = Baseline::new(&model, bodies);

    let server = baseline.start(&["--threads", "2", "--max-batch-prefill-tokens", "27"]);
    baseline.check_among_16_others(&server);
    baseline.check_on_a_cache_hit(&server);
    assert!(metric(&server, "tengen_draft_accepted_tokens_total") > 0);
    baseline.check_after_preemption("128");
}

#[test]
fn a_cache_that_has_seen_evictions_and_cancellations_gives_cold_answers() {
    a_used_cache_gives_cold_answers("tiny-llama");
}

fn a_used_cache_gives_cold_answers(model: &str) {
    let body = |length: u32| completion(json!(tokens(length % 3, length)), 8, json!({"temperature": 0}));
    let model = fixture(model);
    let baseline = Baseline::new(&model, [200, 64, 97, 96, 33, 161].map(body).into());
    let server = baseline.start(&["--max-batch-total-tokens", "512", "--max-snapshots", "6"]);
    for round in 0..12 {
        let prompt = json!(tokens(round % 5, 30 + 17 * round));
        let endless = completion(prompt, 250, json!({"stream": true, "n": 2}));
        let abandoned = server.stream("/v1/completions", &endless);
        assert_eq!(abandoned.take(round as usize / 2).count(), round as usize / 2);
        baseline.check(&format!("round {round}"), &all_at_once(&server, &baseline.bodies));
    }
    assert!(metric(&server, "tengen_prefix_cache_hit_tokens_total") > 0);
}

#[test]
fn requests_that_arrive_together_compute_their_common_prefix_once() {
    let server = Launch::model(fixture("tiny-llama")).start();
    let body = |theme| completion(json!([tokens(0, 640), tokens(theme, 9)].concat()), 2, json!({"n": 2}));
    let answers = all_at_once(&server, &(1..=8).map(body).collect::<Vec<_>>());
    assert_eq!(answers.iter().map(cached_tokens).sum::<u64>(), 7 * 640);
    assert_eq!(metric(&server, "tengen_prompt_tokens_total"), 8 * 649);
}
