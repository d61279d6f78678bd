//! The models that tengen serves, against transformers, and those that it refuses.

mod checkpoints;
mod families;
mod gguf;
mod gguf_aliases;
mod longrope;
mod precision;
mod quantized;
mod references;

use std::{path::Path, thread};

use serde_json::{Value, json};
use tengen_integration_tests::{
    Client, Launch,
    reference::{Case, mean, prompt_errors, recorded},
};

#[track_caller]
fn check_refused(folder: &Path, flags: &[&str], words: &[&str]) {
    Launch::model(folder).args(flags).refused(words);
}

/// The same bits alone, and among others with a cached prefix.
fn check_invariance(server: &Client, case: &Case) {
    let ask = |request: &Value| server.post("/v1/chat/completions", request).ok();
    let request = case.request();
    let alone = ask(&request);
    let again = thread::scope(|scope| {
        for words in 1..5 {
            let messages = json!([{"role": "user", "content": "the old bridge ".repeat(words * words)}]);
            scope.spawn(move || ask(&json!({"messages": messages, "max_tokens": 24, "ignore_eos": true})));
        }
        ask(&request)
    });
    assert!(again["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap() >= 64, "{again}");
    assert_eq!(again["choices"], alone["choices"], "{}", case.model);
}
