//! The models that tengen serves, against transformers, and those that it refuses.

mod checkpoints;
mod families;
mod gguf;
mod gguf_aliases;
mod longrope;
mod precision;
mod quantized;
mod references;

use std::{fs, path::Path, thread};

use serde_json::{Value, json};
use tengen_integration_tests::{Client, Launch, reference::Case};

/// The cases of a reference file as they are written, with the fields that only these tests read.
fn recorded(file: &Path) -> Vec<Value> {
    fs::read_to_string(file).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// How far the server's logprob of each prompt token is from the recorded one.
fn prompt_errors(server: &Client, case: &Value) -> Vec<f64> {
    let request = json!({"prompt": case["prompt_ids"], "max_tokens": 0, "echo": true, "logprobs": 0});
    let answer = server.post("/v1/completions", &request).ok();
    let ours = &answer["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap()[1..];
    let theirs = case["prompt_logprobs"].as_array().unwrap();
    assert_eq!(ours.len(), theirs.len());
    ours.iter()
        .zip(theirs)
        .map(|(ours, theirs)| (ours.as_f64().unwrap() - theirs.as_f64().unwrap()).abs())
        .collect()
}

fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}

#[track_caller]
fn check_refused(folder: &Path, flags: &[&str], words: &[&str]) {
    let log = Launch::model(folder).args(flags).fails();
    assert!(
        log.lines().any(|line| words.iter().all(|word| line.contains(word))),
        "{words:?} are not in:\n{log}"
    );
    assert!(!log.contains("panicked") && !log.contains("backtrace"), "{log}");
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
