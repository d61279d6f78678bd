//! A server that many people share: nobody starves, and no request costs more than it should.
//!
//! With `FULL_SIZE=1` the costly inputs take their long forms, which expect an idle machine.

mod costs;
mod hogs;
mod keys;
mod names;
mod salts;
mod stepper;
mod turns;

use std::env;

use reqwest::Method;
use serde_json::{Value, json};
use tengen_integration_tests::{Client, Launch, Reply, costly::Size, fixture, wait_for_metric, with};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
/// Counts the prompts that the engine has been given.
const SUBMITTED: &str = "tgi_request_input_length_count";

fn size() -> Size {
    if env::var_os("FULL_SIZE").is_some() { Size::Full } else { Size::Short }
}

fn tiny() -> Launch {
    Launch::model(fixture("tiny-llama"))
}

/// A greedy chat of one token, with `fields` added.
fn chat(fields: Value) -> Value {
    with(json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1, "temperature": 0}), fields)
}

fn post_as(server: &Client, key: &str, path: &str, body: &Value) -> Reply {
    Reply::of(server.request(Method::POST, path).bearer_auth(key).json(body))
}

fn metric(server: &Client, series: &str) -> usize {
    server.metric(series).unwrap_or(0.0) as usize
}

/// Makes a test of each named input.
macro_rules! for_each_input {
    ($test:ident: $($input:ident),+) => {
        $(#[test]
        fn $input() {
            $test(&tengen_integration_tests::costly::$input(crate::size()));
        })+
    };
}
use for_each_input;
