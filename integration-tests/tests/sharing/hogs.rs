//! Behind a hog, a short chat starts within a few steps and gets a token in each. The hog's answer stays the same.

use std::{sync::mpsc, thread, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng};
use reqwest::Method;
use serde_json::json;
use sha2::{Digest, Sha256};
use tengen_integration_tests::{Client, Events, PATIENCE, Reply, costly::Input};

use crate::{CHAT, SUBMITTED, chat, for_each_input, metric, post_as, stepper::Stepper, wait_for_metric};

/// The step that is running when the chat arrives counts as one.
const FIRST_TOKEN_STEPS: usize = 5;
const CHAT_TOKENS: usize = 4;
/// Chats come at the start, and this many times later.
const LATER_CHATS: usize = 4;

for_each_input!(chats_pass: wide_calls, cache_filler, many_prompts, grammar_for_many_prompts, slow_masks,
    generated_logprobs, echoed_logprobs);

/// A hash of the texts and logprobs.
fn answer(server: &Client, path: &str, body: &str) -> Vec<u8> {
    let reply = Reply::of(server.request(Method::POST, path).timeout(20 * PATIENCE).body(body.to_owned()));
    assert_eq!(reply.status, 200, "{}", reply.text);
    let (start, end) = (reply.text.find(r#""choices":"#).unwrap(), reply.text.rfind(r#""usage":"#).unwrap());
    Sha256::digest(&reply.text[start..end]).to_vec()
}

/// Gives the steps that its first token took at most.
pub fn pass_with_a_chat(server: &Stepper, key: &str) -> usize {
    // Every token is then one event with text.
    let letter = post_as(server, key, "/tokenize", &json!({"inputs": "a"})).ok()[0]["id"].to_string();
    let request = chat(json!({"max_tokens": CHAT_TOKENS, "logit_bias": {letter: 100}, "stream": true}));
    let submitted = metric(server, SUBMITTED);
    let events = Events::of(server.request(Method::POST, CHAT).bearer_auth(key).json(&request));
    wait_for_metric(server, SUBMITTED, submitted + 1);

    let (sender, tokens) = mpsc::channel();
    let letters = events.filter(|event| event["choices"][0]["delta"]["content"] == "a");
    let reader = thread::spawn(move || letters.for_each(|_| sender.send(()).unwrap()));
    let comes_in_one_step = |patience| {
        server.run(1, || reader.is_finished());
        tokens.recv_timeout(patience).is_ok()
    };
    let patience = |step| if step == FIRST_TOKEN_STEPS { PATIENCE / 4 } else { Duration::from_millis(50) };
    let first = (1..=FIRST_TOKEN_STEPS).find(|&step| comes_in_one_step(patience(step)));
    let first = first.expect("the chat's first token is late");
    assert!((1..CHAT_TOKENS).all(|_| comes_in_one_step(PATIENCE / 4)), "the chat has missed a step");
    first
}

fn chats_pass(input: &Input) {
    let (model, bodies) = ((input.model)(), input.bodies(0..input.calls));
    let server = Stepper::start(model.path(), input.flags());
    let alone: Vec<_> = bodies.iter().map(|body| answer(&server, input.path, body)).collect();
    let stride = server.steps() / input.calls / LATER_CHATS;

    server.hold();
    thread::scope(|scope| {
        let _released = server.released_on_drop();
        let hogs: Vec<_> =
            bodies.iter().map(|body| scope.spawn(|| answer(&server, input.path, body))).collect();
        wait_for_metric(&server, SUBMITTED, 2 * input.calls * input.prompts);
        let is_over = || hogs.iter().all(|hog| hog.is_finished());
        let (mut random, mut waits) = (StdRng::seed_from_u64(14), vec![pass_with_a_chat(&server, "")]);
        for _ in 0..LATER_CHATS {
            server.run(random.random_range(0..=stride), is_over);
            waits.extend((!is_over()).then(|| pass_with_a_chat(&server, "")));
        }
        server.release();
        let shared: Vec<_> = hogs.into_iter().map(|hog| hog.join().unwrap()).collect();
        assert!(shared == alone, "the hog's answer has changed");
        println!("{}: first tokens within {waits:?} steps; the hog has the same bits as alone", input.name);
    });
}
