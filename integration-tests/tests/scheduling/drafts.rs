//! A draft model makes no difference to an answer.

use serde_json::json;
use tengen_integration_tests::{Launch, Server, fixture, process};

use crate::baseline::{Baseline, all_at_once, complete, completion, one_by_one};
use crate::{metric, tokens};

const DRAFTED: &str = "tengen_draft_tokens_total";
const ACCEPTED: &str = "tengen_draft_accepted_tokens_total";

on_each_kind_of_layer!(a_model_that_drafts_for_itself_is_always_right);

/// A fixed length, since a tiny model's drafts would never pay.
fn drafting(model: &str, draft: &str) -> Launch {
    Launch::model(fixture(model))
        .args(["--speculate=0", "--draft-tokens=3"])
        .env("DRAFT_MODEL", fixture(draft))
}

fn bodies() -> Vec<serde_json::Value> {
    let settings = [
        json!({"temperature": 0}),
        json!({"temperature": 0.9, "seed": 1, "top_p": 0.8, "echo": true}),
        json!({"temperature": 2, "seed": 2, "logit_bias": {"70": 100, "71": 100}, "frequency_penalty": 0.1, "n": 2}),
        json!({"temperature": 1, "seed": 3, "repetition_penalty": 1.3}),
        json!({"temperature": 1, "seed": 4, "response_format": {"type": "regex", "value": "[a-z]{70}"}}),
    ];
    let body =
        |(index, settings): (u32, _)| completion(json!(tokens(index / 2, 70 + 30 * index)), 90, settings);
    (0..).zip(settings).map(body).collect()
}

/// Any fault in the draft model's cache, states or sampling would show as a miss.
fn a_model_that_drafts_for_itself_is_always_right(model: &str) {
    let folder = fixture(model);
    let baseline = Baseline::new(&folder, bodies());
    let server = drafting(model, model).args(["--draft-cache-tokens=512"]).start();
    baseline.check("one by one", &one_by_one(&server, &baseline.bodies));
    baseline.check("all at once", &all_at_once(&server, &baseline.bodies));
    assert!(metric(&server, DRAFTED) > 250, "{}", metric(&server, DRAFTED));
    assert_eq!(metric(&server, ACCEPTED), metric(&server, DRAFTED));
}

#[test]
fn wrong_drafts_change_nothing() {
    // Qwen2's head has more rows than the others'.
    for (model, draft) in [("tiny-qwen2", "tiny-lfm2"), ("tiny-granite-hybrid", "tiny-qwen2")] {
        let folder = fixture(model);
        let baseline = Baseline::new(&folder, bodies());
        let server = drafting(model, draft).args(["--max-batch-total-tokens=320"]).start();
        baseline.check("one by one", &one_by_one(&server, &baseline.bodies));
        baseline.check("all at once", &all_at_once(&server, &baseline.bodies));
        assert!((1..metric(&server, DRAFTED)).contains(&metric(&server, ACCEPTED)));
    }
}

#[test]
fn a_sharded_and_quantized_model_takes_drafts() {
    let flags = ["--num-shard=2", "--quantize=q8", "--kv-cache-dtype=fp8"];
    let answers = |server: &Server| {
        Vec::from_iter(one_by_one(server, &bodies()).iter().map(|answer| answer["choices"].clone()))
    };
    let server = drafting("tiny-llama", "tiny-llama").args(flags).start();
    assert_eq!(answers(&server), answers(&Launch::model(fixture("tiny-llama")).args(flags).start()));
    assert!(2 * metric(&server, ACCEPTED) > metric(&server, DRAFTED));
}

#[test]
fn a_crowd_leaves_the_draft_model_idle() {
    let server = drafting("tiny-llama", "tiny-llama").start();
    // Choices arrive together. Of several prompts, one may run alone for a step, and get a draft.
    complete(&server, &completion(json!(tokens(0, 20)), 60, json!({"temperature": 1, "seed": 1, "n": 16})));
    assert_eq!(metric(&server, DRAFTED), 0);
    assert_eq!(server.metric("tengen_batch_draft_duration_count").unwrap_or(0.0), 0.0);
}

#[test]
fn a_model_that_cannot_draft_is_refused() {
    let log = drafting("tiny-llama", "tiny-gemma3-text").fails();
    assert!(log.contains("--draft-model") && log.contains("the same tokenizer"), "{log}");
    let log = Launch::model(fixture("tiny-llama")).args(["--draft-model=./no-such-model"]).fails();
    assert!(log.contains("--draft-model") && log.contains("neither a folder"), "{log}");
}

#[test]
fn the_draft_model_s_death_is_named() {
    let server = drafting("tiny-llama", "tiny-qwen2").start();
    let is_draft = |pid: &u32| process::arguments(*pid).iter().any(|word| word.ends_with("tiny-qwen2"));
    process::signal(server.pids().into_iter().find(is_draft).unwrap(), libc::SIGKILL);
    assert!(!server.wait().success());
    assert!(server.log().contains("the draft model was killed"), "{}", server.log());
}
