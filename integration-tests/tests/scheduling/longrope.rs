//! `tiny-phi3` takes its short factors up to 64 tokens, and its long ones beyond.

use serde_json::{Value, json};
use tengen_integration_tests::{Launch, Server, fixture};

use crate::baseline::{Baseline, NO_DRAFTS, all_at_once, cached_tokens, complete, completion, one_by_one};
use crate::{metric, tokens};

const MODEL: &str = "tiny-phi3";
const BORDER: usize = 64;

/// A greedy request whose every token is 70, so that its answer can be written into a prompt.
fn forced(prompt: &[u32], max_tokens: u32) -> Value {
    completion(json!(prompt), max_tokens, json!({"temperature": 0, "logit_bias": {"70": 100}}))
}

fn logprobs(server: &Server, body: &Value) -> Vec<f64> {
    serde_json::from_value(complete(server, body)["choices"][0]["logprobs"]["token_logprobs"].take()).unwrap()
}

#[test]
fn each_token_of_an_answer_that_crosses_the_border_is_that_of_a_fresh_prompt() {
    let prompt = tokens(1, 40);
    let server = Launch::model(fixture(MODEL)).start();
    let crossing = logprobs(&server, &forced(&prompt, 40));
    assert!(metric(&server, "tengen_draft_accepted_tokens_total") > 0);

    let cold = Launch::model(fixture(MODEL)).env("PREFIX_CACHING", "0").start();
    let fresh = |generated| logprobs(&cold, &forced(&[prompt.clone(), vec![70; generated]].concat(), 1))[0];
    assert_eq!(crossing, (0..40).map(fresh).collect::<Vec<_>>());

    // This one has no use for the long factors.
    let short = Launch::model(fixture(MODEL)).args([format!("--max-total-tokens={BORDER}")]).start();
    assert_eq!(crossing[..BORDER - 40], logprobs(&short, &forced(&prompt, BORDER as u32 - 40)));
}

#[test]
fn short_and_long_prompts_share_no_blocks() {
    let server = Launch::model(fixture(MODEL)).start();
    let cached = |length| cached_tokens(&complete(&server, &forced(&tokens(1, length), 1)));
    assert_eq!([64, 65, 60, 100].map(cached), [0, 0, 32, 64]);
}

#[test]
fn answers_that_cross_the_border_repeat() {
    let settings = json!({"temperature": 2, "seed": 1, "n": 2, "logit_bias": {"70": 100, "71": 100}});
    let body = |length| completion(json!(tokens(1, length)), 100, settings.clone());
    let model = fixture(MODEL);
    let baseline = Baseline::new(&model, [40, 63, 64, 65].map(body).into());

    let server = baseline.start(&[]);
    baseline.check("with drafts", &one_by_one(&server, &baseline.bodies));
    assert!(metric(&server, "tengen_draft_accepted_tokens_total") > 0);
    baseline.check_on_a_cache_hit(&server);
    let server = baseline.start(&[["--max-batch-prefill-tokens", "13"], NO_DRAFTS].concat());
    baseline.check("in chunks", &all_at_once(&server, &baseline.bodies));
    baseline.check_after_preemption("224");
}
