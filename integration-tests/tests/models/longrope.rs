//! longrope's short and long factors. tiny-phi3 changes from one to the other past 64 tokens.

use serde_json::json;
use tengen_integration_tests::{
    Launch, fixture,
    reference::{self, Case, TEXT_TOLERANCE},
};

use crate::recorded;

const REFERENCE: &str = "tiny-phi3/reference.jsonl";

/// One that stays short, one whose answer crosses the border, and one whose prompt is long.
fn cases() -> [Case; 3] {
    let cases: [Case; 3] = reference::load(fixture(REFERENCE)).try_into().unwrap();
    assert!(cases[1].prompt_tokens < 64 && cases[1].prompt_tokens + cases[1].max_tokens > 66);
    cases
}

#[test]
fn a_low_token_limit_gives_the_same_short_answers() {
    let server = Launch::model(fixture("tiny-phi3")).args(["--max-total-tokens", "64"]).start();
    cases()[0].check(&server, TEXT_TOLERANCE);
}

#[test]
fn short_and_long_sequences_share_no_cached_blocks() {
    let server = Launch::model(fixture("tiny-phi3")).start();
    let [_, crossing, long] = cases();

    // This leaves the start of the long prompt in the cache, rotated by the short factors.
    let start = recorded(fixture(REFERENCE))[2]["prompt_ids"].as_array().unwrap()[..56].to_vec();
    server.post("/v1/completions", &json!({"prompt": start, "max_tokens": 1})).ok();
    long.check(&server, TEXT_TOLERANCE);

    // The first answer ends with its prompt rotated by the long factors, and the second must start without.
    crossing.check(&server, TEXT_TOLERANCE);
    crossing.check(&server, TEXT_TOLERANCE);
}
