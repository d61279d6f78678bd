//! Compares what requests get in some situation with what they get alone.

use std::{path::Path, thread};

use serde_json::{Value, json};
use tengen_integration_tests::{Launch, Server, with};

use crate::{RUNNING, metric, tokens, wait_for_metric};

pub const NO_DRAFTS: [&str; 2] = ["--speculate", "0"];

pub fn completion(prompt: Value, max_tokens: u32, settings: Value) -> Value {
    with(json!({"prompt": prompt, "max_tokens": max_tokens, "ignore_eos": true, "logprobs": 3}), settings)
}

pub fn complete(server: &Server, body: &Value) -> Value {
    server.post("/v1/completions", body).ok()
}

pub fn one_by_one(server: &Server, bodies: &[Value]) -> Vec<Value> {
    bodies.iter().map(|body| complete(server, body)).collect()
}

pub fn all_at_once(server: &Server, bodies: &[Value]) -> Vec<Value> {
    thread::scope(|scope| {
        let clients: Vec<_> = bodies.iter().map(|body| scope.spawn(|| complete(server, body))).collect();
        clients.into_iter().map(|client| client.join().unwrap()).collect()
    })
}

pub fn cached_tokens(answer: &Value) -> u64 {
    answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
}

/// Requests, and what they get alone from a server with no cache and no drafts.
pub struct Baseline<'a> {
    model: &'a Path,
    pub bodies: Vec<Value>,
    answers: Vec<Value>,
}

impl<'a> Baseline<'a> {
    pub fn new(model: &'a Path, bodies: Vec<Value>) -> Self {
        let server = Launch::model(model).args(NO_DRAFTS).env("PREFIX_CACHING", "0").start();
        let answers = one_by_one(&server, &bodies);
        assert!(answers.iter().all(|answer| answer["choices"][0]["logprobs"]["token_logprobs"][1].is_f64()));
        assert_eq!(metric(&server, "tengen_prefix_cache_hit_tokens_total"), 0);
        assert_eq!(metric(&server, "tengen_draft_tokens_total"), 0);
        Self { model, bodies, answers }
    }

    pub fn start(&self, flags: &[&str]) -> Server {
        Launch::model(self.model).args(flags).start()
    }

    #[track_caller]
    pub fn check(&self, situation: &str, answers: &[Value]) {
        for (index, expected) in self.answers.iter().enumerate() {
            assert_eq!(answers[index]["choices"], expected["choices"], "{situation}: {}", self.bodies[index]);
        }
    }

    pub fn check_among_16_others(&self, server: &Server) {
        let prompts: Vec<_> = (0..16).map(|theme| tokens(100 + theme, 1 + theme)).collect();
        let settings = json!({"temperature": 1, "top_p": 0.9, "logprobs": null, "stream": true});
        let others = server.stream("/v1/completions", &completion(json!(prompts), 8000, settings));
        wait_for_metric(server, RUNNING, 16);
        self.check("among 16 others", &all_at_once(server, &self.bodies));
        assert_eq!(metric(server, RUNNING), 16);
        drop(others);
        wait_for_metric(server, RUNNING, 0);
    }

    pub fn check_on_a_cache_hit(&self, server: &Server) {
        let answers = one_by_one(server, &self.bodies);
        assert!(cached_tokens(&answers[0]) >= 32);
        self.check("on a cache hit", &answers);
    }

    pub fn check_after_preemption(&self, cache_tokens: &str) {
        let server = self.start(&["--max-batch-total-tokens", cache_tokens]);
        self.check("after preemption", &all_at_once(&server, &self.bodies));
        assert!(metric(&server, "tengen_preemptions_total") > 0);
        assert_eq!(metric(&server, "tengen_kv_blocks_used"), 0);
    }
}
