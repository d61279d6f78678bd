//! The three HTTP dialects, their streams and their limits, through the real server.

mod bodies;
mod completions;
mod limits;
mod ollama;
mod openai;
mod openapi;
mod streams;
mod tgi;

use std::sync::LazyLock;

use serde_json::{Value, json};
use tengen_integration_tests::{Launch, SMOLLM2, Server, fixture, hub_model, with};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";

/// A real model, for answers that make sense.
static REAL: LazyLock<Server> = LazyLock::new(|| Launch::model(hub_model(SMOLLM2)).start());

/// A random model, for everything else.
static TINY: LazyLock<Server> = LazyLock::new(|| tiny(&["--max-total-tokens", "256"]));

fn tiny(flags: &[&str]) -> Server {
    Launch::model(fixture("tiny-llama")).args(flags).start()
}

/// A short greedy chat.
fn chat(text: &str, more: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": text}], "temperature": 0, "max_tokens": 12}), more)
}

fn list(value: &Value) -> &Vec<Value> {
    value.as_array().unwrap_or_else(|| panic!("{value} is not a list"))
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not a string"))
}

fn count(value: &Value) -> usize {
    value.as_u64().unwrap_or_else(|| panic!("{value} is not a count")) as usize
}

/// The strings at `pointer` in each of `values`, joined.
fn joined(values: &[Value], pointer: &str) -> String {
    values.iter().filter_map(|value| value.pointer(pointer)?.as_str()).collect()
}

fn content(answer: &Value) -> &str {
    text(&answer["choices"][0]["message"]["content"])
}

/// A response format that makes the model say exactly `words`.
fn forced(words: &str) -> Value {
    json!({"type": "regex", "value": regex::escape(words)})
}

/// The status that a bad request gets on `path`.
fn bad_request(path: &str) -> u16 {
    if path.starts_with("/v1/") || path.starts_with("/api/") { 400 } else { 422 }
}
