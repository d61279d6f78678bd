//! Chats find their earlier turns and system prompts in the cache, whatever the model's layers keep.

use serde_json::{Value, json};
use tengen_integration_tests::{Launch, Server, fixture};

use crate::baseline::{NO_DRAFTS, cached_tokens, complete, completion};
use crate::{metric, tokens};

const MOST_RECOMPUTED: u64 = 64;

on_each_kind_of_layer!(
    a_second_turn_recomputes_little_of_the_first_prompt,
    a_third_chat_recomputes_little_of_a_system_prompt,
    a_prompt_that_repeats_an_answer_finds_it_cached
);

/// A server with default flags, and one that caches nothing to check its answers.
struct Servers {
    warm: Server,
    cold: Server,
}

impl Servers {
    fn start(model: &str) -> Self {
        let launch = || Launch::model(fixture(model));
        Self { warm: launch().start(), cold: launch().args(NO_DRAFTS).env("PREFIX_CACHING", "0").start() }
    }

    #[track_caller]
    fn ask(&self, path: &str, body: &Value) -> Value {
        let [warm, cold] = [&self.warm, &self.cold].map(|server| server.post(path, body).ok());
        assert_eq!(warm["choices"], cold["choices"]);
        warm
    }

    #[track_caller]
    fn chat(&self, turns: &[(&str, &str)]) -> Value {
        let messages: Vec<_> =
            turns.iter().map(|(role, content)| json!({"role": role, "content": content})).collect();
        let body = json!({
            "messages": messages, "max_tokens": 80, "ignore_eos": true, "temperature": 0, "logprobs": true
        });
        self.ask("/v1/chat/completions", &body)
    }
}

fn text(subject: &str, sentences: usize) -> String {
    (0..sentences).map(|number| format!("The {subject} counted {number} ships. ")).collect()
}

fn prompt_tokens(answer: &Value) -> u64 {
    answer["usage"]["prompt_tokens"].as_u64().unwrap()
}

fn a_second_turn_recomputes_little_of_the_first_prompt(model: &str) {
    let (servers, question) = (Servers::start(model), text("keeper", 150));
    let first = prompt_tokens(&servers.chat(&[("user", &question)]));
    assert!(first >= 2000, "{first}");
    // The answer is not the one that was generated, as when a template drops the reasoning.
    let second = servers.chat(&[("user", &question), ("assistant", "Yes."), ("user", "And then?")]);
    let cached = cached_tokens(&second);
    println!("{model}: {cached} of {first} tokens were cached");
    assert!(cached + MOST_RECOMPUTED >= first, "{cached} of {first}");
}

fn a_third_chat_recomputes_little_of_a_system_prompt(model: &str) {
    let (servers, system) = (Servers::start(model), tokens(1, 2000));
    let cached = [2, 3, 4].map(|theme| {
        let prompt = json!([system.clone(), tokens(theme, 500)].concat());
        cached_tokens(&servers.ask("/v1/completions", &completion(prompt, 8, json!({"temperature": 0}))))
    });
    println!("{model}: {cached:?} of 2000 tokens were cached");
    assert!(cached[2] + MOST_RECOMPUTED >= 2000, "{cached:?}");
}

#[test]
fn a_system_prompt_is_found_though_the_chats_that_had_it_asked_the_same() {
    for model in ["tiny-qwen3-5", "tiny-granite-hybrid"] {
        let (servers, system) = (Servers::start(model), text("keeper", 100));
        let chat = |question: &str| servers.chat(&[("system", &system), ("user", question)]);
        let [_, _, third] =
            [text("pilot", 20), text("pilot", 20), "?".into()].map(|question| chat(&question));
        let short = servers.chat(&[("system", "."), ("user", "?")]);
        let (cached, system_tokens) = (cached_tokens(&third), prompt_tokens(&third) - prompt_tokens(&short));
        assert!(cached + MOST_RECOMPUTED >= system_tokens, "{cached} of {system_tokens}");
    }
}

fn a_prompt_that_repeats_an_answer_finds_it_cached(model: &str) {
    let (servers, mut prompt) = (Servers::start(model), tokens(1, 100));
    // The answer is one token over and over, so drafts carry it across the last border.
    let forced = json!({"temperature": 0, "logit_bias": {"70": 100}});
    servers.ask("/v1/completions", &completion(json!(prompt), 100, forced));
    assert!(metric(&servers.warm, "tengen_draft_accepted_tokens_total") > 0);
    prompt.extend([vec![70; 100], tokens(2, 20)].concat());
    let next = servers.ask("/v1/completions", &completion(json!(prompt), 8, json!({"temperature": 0})));
    assert_eq!(cached_tokens(&next), 192);
}

#[test]
fn the_oldest_snapshot_goes_when_there_are_too_many() {
    for (snapshots, expected) in [(0, [0, 0]), (2, [160, 0]), (3, [160, 160])] {
        let server =
            Launch::model(fixture("tiny-qwen3-5")).args([format!("--max-snapshots={snapshots}")]).start();
        let ask =
            |theme| cached_tokens(&complete(&server, &completion(json!(tokens(theme, 200)), 1, json!({}))));
        assert_eq!([1, 2, 3].map(ask), [0; 3]);
        assert_eq!(metric(&server, "tengen_states_cached"), snapshots);
        assert_eq!([3, 1].map(ask), expected);
        assert_eq!(metric(&server, "tengen_states_used"), 0);
    }
}
