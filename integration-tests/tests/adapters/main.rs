//! LoRA adapters: their answers against PEFT's, how requests choose them, and those that are refused.

mod answers;
mod choosing;
mod refusals;

use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use tengen_integration_tests::{Client, Launch, fixture, reference, with};

const CHAT: &str = "/v1/chat/completions";
/// Those for `tiny-llama`.
const LLAMA: [&str; 3] = ["llama-attention", "llama-patterns", "llama-head"];

fn adapter(name: &str) -> PathBuf {
    fixture("adapters").join(name)
}

fn cases(name: &str) -> Vec<reference::Case> {
    reference::load(adapter(name).join("reference.jsonl"))
}

/// Serves the fixtures of these names.
fn launch(base: impl AsRef<Path>, names: &[&str]) -> Launch {
    let entries = Vec::from_iter(names.iter().map(|name| format!("{name}={}", adapter(name).display())));
    Launch::model(base.as_ref()).args(["--lora-adapters", &entries.join(",")])
}

#[track_caller]
fn ask(server: &Client, case: &reference::Case, model: &str) -> Value {
    server.post(CHAT, &with(case.request(), json!({"model": model}))).ok()
}
