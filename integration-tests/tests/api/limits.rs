//! How long prompts and answers may be, and how much else a request may hold.

use std::fs;

use serde_json::{Value, json};
use tengen_integration_tests::{Launch, copy_model, fixture};

use crate::{CHAT, COMPLETIONS, TINY, bad_request, chat, count, list, text, tiny, with};

#[test]
fn with_no_limit_an_answer_runs_to_the_end_of_the_context() {
    for limit in [Value::Null, json!(1_000_000)] {
        let server = if limit.is_null() { &*TINY } else { &tiny(&["--max-total-tokens", "1100"]) };
        let total = &server.get("/info").ok()["max_total_tokens"];
        for (path, body) in [(CHAT, chat("Hi", json!({}))), (COMPLETIONS, json!({"prompt": "Hi"}))] {
            let answer =
                server.post(path, &with(body, json!({"max_tokens": limit, "ignore_eos": true}))).ok();
            assert_eq!(
                (&answer["usage"]["total_tokens"], &answer["choices"][0]["finish_reason"]),
                (total, &json!("length"))
            );
        }
    }
    let reply = TINY.post("/generate", &json!({"inputs": "Hi", "parameters": {"ignore_eos": true}}));
    let tokens = ["x-prompt-tokens", "x-generated-tokens"]
        .map(|name| reply.header(name).unwrap().parse::<usize>().unwrap());
    assert_eq!(tokens[0] + tokens[1], 256);
}

#[test]
fn every_end_of_sequence_id_that_the_model_names_ends_an_answer() {
    let id =
        |text| list(&TINY.post("/tokenize", &json!({"inputs": text})).ok()).last().unwrap()["id"].clone();
    let model = copy_model(fixture("tiny-llama"));
    let path = |name| model.path().join(name);
    let config = serde_json::from_slice(&fs::read(path("config.json")).unwrap()).unwrap();
    fs::write(path("config.json"), with(config, json!({"eos_token_id": id("x")})).to_string()).unwrap();
    fs::write(path("generation_config.json"), json!({"eos_token_id": [id("y"), id("z")]}).to_string())
        .unwrap();

    let server = Launch::model(model.path()).start();
    for (token, generated) in [("x", 1), ("y", 1), ("z", 1), ("<|im_end|>", 1), ("w", 12)] {
        let answer = server.post(CHAT, &chat("Hi", json!({"logit_bias": {id(token).to_string(): 100}}))).ok();
        assert_eq!(answer["usage"]["completion_tokens"], generated, "{token}");
    }
}

#[test]
fn max_completion_tokens_is_max_tokens() {
    let ask = |more| TINY.post(CHAT, &with(chat("Hi", json!({"ignore_eos": true})), more)).ok();
    let older = ask(json!({"max_tokens": 5}));
    assert_eq!(older["usage"]["completion_tokens"], 5);
    assert_eq!(ask(json!({"max_tokens": null, "max_completion_tokens": 5}))["choices"], older["choices"]);
    assert_eq!(ask(json!({"max_tokens": 9, "max_completion_tokens": 5.0}))["choices"], older["choices"]);
    TINY.post(CHAT, &chat("Hi", json!({"max_completion_tokens": 250})))
        .refused(400, &["max_completion_tokens", "256"]);
}

#[test]
fn a_long_prompt_is_refused_on_every_route_with_its_size_and_the_limit() {
    let long = "word ".repeat(300);
    let raw = list(&TINY.post("/tokenize", &json!({"inputs": long})).ok()).len();
    let templated =
        list(&TINY.post("/chat_tokenize", &chat(&long, json!({}))).ok()["tokenize_response"]).len();
    for (path, body, size) in [
        (CHAT, chat(&long, json!({})), templated),
        (CHAT, chat(&long, json!({"truncate": true})), templated),
        (COMPLETIONS, json!({"prompt": long}), raw),
        (COMPLETIONS, json!({"prompt": vec![7; 256]}), 256),
        ("/", json!({"inputs": long}), raw),
        ("/generate", json!({"inputs": long}), raw),
        ("/generate_stream", json!({"inputs": long}), raw),
        ("/invocations", chat(&long, json!({})), templated),
        ("/vertex", json!({"instances": [{"inputs": long}]}), raw),
        ("/api/chat", chat(&long, json!({})), templated),
        ("/api/generate", json!({"prompt": long}), templated),
        ("/api/generate", json!({"prompt": long, "raw": true}), raw),
    ] {
        TINY.post(path, &body).refused(bad_request(path), &[&format!("{size} tokens"), "255"]);
    }
    assert_eq!(TINY.post(CHAT, &chat(&long, json!({}))).json()["error"]["code"], "context_length_exceeded");
    assert_eq!(
        TINY.post(COMPLETIONS, &json!({"prompt": vec![7; 255]})).ok()["usage"]["completion_tokens"],
        1
    );
}

#[test]
fn truncation_is_asked_for_and_reported() {
    let mut messages = vec![json!({"role": "system", "content": "Keep me."})];
    for turn in 0..30 {
        messages.push(json!({"role": "user", "content": format!("Question {turn}")}));
        messages.push(json!({"role": "assistant", "content": format!("Answer {turn}")}));
    }
    messages.push(json!({"role": "user", "content": "Last"}));
    let body = json!({"messages": messages, "max_tokens": 20, "ignore_eos": true});
    TINY.post(CHAT, &body).refused(400, &["255"]);

    let body = with(body, json!({"truncate": true}));
    let (counted, answered) = (TINY.post("/chat_tokenize", &body), TINY.post(CHAT, &body));
    let dropped: usize = answered.header("x-dropped-messages").unwrap().parse().unwrap();
    let (prompt, usage) = (counted.ok(), &answered.ok()["usage"]);
    let rendered = text(&prompt["templated_text"]);
    assert!(rendered.contains("Keep me.") && rendered.contains("Last"));
    assert_eq!(
        [rendered.matches("Question").count(), rendered.matches("Answer").count()],
        [30 - dropped / 2; 2]
    );
    assert_eq!(count(&usage["prompt_tokens"]), list(&prompt["tokenize_response"]).len());
    assert_eq!(usage["completion_tokens"], 20, "the answer needs room too");
    let streamed = TINY.post(CHAT, &with(body, json!({"stream": true})));
    assert_eq!(streamed.header("x-dropped-messages"), counted.header("x-dropped-messages"));
}

#[test]
fn each_size_limit_is_refused_by_name() {
    let tool = |index, description: &str| json!({"type": "function", "function": {"name": format!("f{index}"), "description": description}});
    let huge = "x".repeat(1 << 20);
    let nested = (0..100).fold(json!(1), |inner, _| json!([inner]));
    for (more, words) in [
        (json!({"messages": vec![json!({"role": "user", "content": ""}); 32_769]}), ["messages", "32768"]),
        (json!({"tools": (0..513).map(|index| tool(index, "")).collect::<Vec<_>>()}), ["tools", "512"]),
        (json!({"tools": [tool(0, &huge)]}), ["tools", "1048576"]),
        (
            json!({"response_format": {"type": "json", "value": {"const": huge}}}),
            ["response_format", "schema"],
        ),
        (json!({"model": "m".repeat(1025)}), ["model", "1024"]),
        (
            json!({"logit_bias": (0..4097).map(|id| (id.to_string(), 1)).collect::<Value>()}),
            ["logit_bias", "4096"],
        ),
        (json!({"n": 129}), ["n:", "128"]),
        (json!({"stop": vec!["x"; 17]}), ["stop", "16"]),
        (json!({"stop": ["x", "y".repeat(1025)]}), ["stop[1]", "1024"]),
        (json!({"logprobs": true, "top_logprobs": 21}), ["top_logprobs", "20"]),
        (json!({"metadata": nested}), ["nested", "100"]),
        (json!({"metadata": vec![0; 1 << 20]}), ["values", "1048576"]),
    ] {
        TINY.post(CHAT, &chat("Hi", more)).refused(400, &words);
    }
    TINY.post(COMPLETIONS, &json!({"prompt": vec!["Hi"; 65]})).refused(400, &["prompt", "64"]);
    TINY.post(COMPLETIONS, &json!({"prompt": vec!["Hi"; 64], "n": 17})).refused(400, &["n:", "1024"]);
    let scored = json!({"prompt": vec![vec![7; 250]; 8], "n": 128, "echo": true, "logprobs": 20});
    TINY.post(COMPLETIONS, &scored).refused(400, &["logprobs", "4194304"]);
}

#[test]
fn the_operator_sets_the_limits() {
    let server = tiny(&[
        "--max-input-length=40",
        "--max-stop-sequences=1",
        "--max-top-n-tokens=2",
        "--max-best-of=2",
        "--max-client-batch-size=2",
        "--disable-grammar-support",
    ]);
    assert_eq!(server.get("/info").ok()["max_input_tokens"], 40);
    server.post(COMPLETIONS, &json!({"prompt": vec![7; 41]})).refused(400, &["41", "40"]);
    server.post(COMPLETIONS, &json!({"prompt": ["a", "b", "c"]})).refused(400, &["limit is 2"]);
    for (parameters, words) in [
        (json!({"stop": ["a", "b"]}), ["parameters.stop", "limit is 1"]),
        (json!({"top_n_tokens": 3}), ["parameters.top_n_tokens", "at most 2"]),
        (json!({"best_of": 3, "do_sample": true}), ["parameters.best_of", "at most 2"]),
        (
            json!({"grammar": {"type": "regex", "value": "a"}}),
            ["parameters.grammar", "--disable-grammar-support"],
        ),
    ] {
        server.post("/generate", &json!({"inputs": "Hi", "parameters": parameters})).refused(422, &words);
    }
}
