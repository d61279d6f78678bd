//! Prompts that are scored use the prefix cache, and get the same bits from it.

use serde_json::{Value, json};
use tengen_integration_tests::fixture;

use crate::baseline::{Baseline, all_at_once, cached_tokens, completion, one_by_one};
use crate::tokens;

on_each_kind_of_layer!(endings_share_their_context);

fn scored(context: u32, ending: u32, top: u32) -> Value {
    let prompt = [tokens(0, context), tokens(ending, 9)].concat();
    completion(json!(prompt), ending % 2, json!({"temperature": 0, "echo": true, "logprobs": top}))
}

#[test]
fn endings_share_their_context_on_a_plain_model() {
    endings_share_their_context("tiny-llama");
}

fn endings_share_their_context(model: &str) {
    // A recurrent state's snapshot stands a block before the end.
    let shared = if ["tiny-llama", "tiny-gemma4"].contains(&model) { 192 } else { 160 };
    let model = fixture(model);
    let baseline = Baseline::new(&model, (1..=4).map(|ending| scored(200, ending, 3)).collect());
    for ask in [one_by_one, all_at_once] {
        let answers = ask(&baseline.start(&[]), &baseline.bodies);
        baseline.check("with a cache", &answers);
        assert_eq!(answers.iter().map(cached_tokens).sum::<u64>(), 3 * shared);
    }
}

#[test]
fn a_block_is_skipped_only_if_it_has_the_scores_that_are_wanted() {
    let unscored = completion(json!(tokens(0, 200)), 2, json!({"temperature": 0}));
    let (bodies, expected): (_, Vec<_>) = [
        (unscored, 0),
        (scored(200, 1, 2), 0),
        (scored(200, 2, 5), 0),
        (scored(200, 3, 1), 192),
        // The block's last score is of the token after it, which is another one here.
        (scored(192, 4, 1), 160),
    ]
    .into_iter()
    .unzip();
    let model = fixture("tiny-llama");
    let baseline = Baseline::new(&model, bodies);
    let answers = one_by_one(&baseline.start(&[]), &baseline.bodies);
    baseline.check("with a cache", &answers);
    assert_eq!(Vec::from_iter(answers.iter().map(cached_tokens)), expected);
}
