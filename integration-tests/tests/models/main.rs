//! The models that tengen serves, against transformers, and those that it refuses.

mod checkpoints;
mod families;
mod longrope;
mod references;

use std::{fs, path::Path};

use serde_json::{Value, json};
use tengen_integration_tests::Client;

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
