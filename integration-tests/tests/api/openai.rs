//! `/v1/chat/completions`, unstreamed, and `/v1/models`.

use serde_json::json;

use crate::{CHAT, REAL, TINY, chat, content, count, forced, list, text, tiny, with};

#[test]
fn a_chat_is_answered_in_openais_shape_with_tgis_headers() {
    let reply = REAL.post(CHAT, &chat("What is the capital of France?", json!({"model": "gpt-4o"})));
    let answer = reply.ok();
    assert!(content(&answer).contains("Paris"), "{answer}");
    assert!(text(&answer["id"]).starts_with("chatcmpl-"));
    assert_eq!((&answer["object"], &answer["model"]), (&json!("chat.completion"), &json!("gpt-4o")));
    let choice = &answer["choices"][0];
    assert_eq!((&choice["message"]["role"], &choice["finish_reason"]), (&json!("assistant"), &json!("stop")));

    let [prompt, completion, total] =
        ["prompt_tokens", "completion_tokens", "total_tokens"].map(|key| count(&answer["usage"][key]));
    assert_eq!(prompt + completion, total);
    assert_eq!(reply.header("x-prompt-tokens"), Some(&*prompt.to_string()));
    assert_eq!(reply.header("x-generated-tokens"), Some(&*completion.to_string()));
}

#[test]
fn a_last_assistant_message_is_continued_and_only_the_new_text_returns() {
    let question = json!({"role": "user", "content": "What is the capital of France?"});
    let whole = REAL.post(CHAT, &chat("", json!({"messages": [question]}))).ok();
    let begun = json!({"role": "assistant", "content": "The capital"});
    let rest = REAL.post(CHAT, &chat("", json!({"messages": [question, begun]}))).ok();
    assert_eq!(format!("The capital{}", content(&rest)), content(&whole));
}

#[test]
fn tool_prompt_ends_the_last_message_when_tools_are_offered() {
    let tools = json!([{"type": "function", "function": {"name": "f"}}]);
    for (choice, added) in [("auto", true), ("none", false)] {
        let body = chat("Hi", json!({"tools": tools, "tool_choice": choice, "tool_prompt": "Call one."}));
        let prompt = TINY.post("/chat_tokenize", &body).ok();
        assert_eq!(text(&prompt["templated_text"]).contains("Hi\n---\nCall one."), added, "{prompt}");
    }
}

#[test]
fn every_choice_is_returned_and_a_seed_repeats_them() {
    let ask = |n: usize| {
        TINY.post(CHAT, &chat("Hi", json!({"temperature": 1.5, "seed": -7, "n": n, "ignore_eos": true}))).ok()
    };
    let (three, again, one) = (ask(3), ask(3), ask(1));
    let choices = list(&three["choices"]);
    assert_eq!(choices.iter().map(|choice| count(&choice["index"])).collect::<Vec<_>>(), [0, 1, 2]);
    assert!(choices[0]["message"] != choices[1]["message"] && choices[1]["message"] != choices[2]["message"]);
    assert_eq!(three["choices"], again["choices"]);
    assert_eq!(choices[0], one["choices"][0]);
    assert_eq!(three["usage"]["prompt_tokens"], one["usage"]["prompt_tokens"]);
    assert_eq!(three["usage"]["completion_tokens"], 36);
}

#[test]
fn a_repeated_prompt_reports_its_cached_tokens() {
    let body = chat(&"A prompt of its own. ".repeat(6), json!({"n": 2}));
    let cached = || {
        let usage = &TINY.post(CHAT, &body).ok()["usage"];
        (count(&usage["prompt_tokens_details"]["cached_tokens"]), count(&usage["prompt_tokens"]))
    };
    let ((cold, _), (warm, prompt)) = (cached(), cached());
    assert!(cold < warm && warm <= prompt, "{cold}, then {warm} of {prompt}");
}

#[test]
fn logprobs_spell_the_answer_and_ignore_the_temperature() {
    let ask = |more| {
        REAL.post(CHAT, &with(chat("Name a fruit.", json!({"logprobs": true, "top_logprobs": 3})), more)).ok()
    };
    let (greedy, warm) = (ask(json!({})), ask(json!({"temperature": 1.7, "top_k": 1})));
    assert_eq!(greedy["choices"], warm["choices"]);

    let tokens = list(&greedy["choices"][0]["logprobs"]["content"]);
    let bytes: Vec<u8> =
        tokens.iter().flat_map(|token| list(&token["bytes"])).map(|byte| count(byte) as u8).collect();
    assert_eq!(bytes, content(&greedy).as_bytes());
    for token in tokens {
        assert_eq!(list(&token["top_logprobs"]).len(), 3);
        assert_eq!(token["top_logprobs"][0]["logprob"], token["logprob"]);
    }
}

#[test]
fn each_sampling_field_reaches_the_model() {
    let ask = |more| {
        let body = chat("Hi", json!({"max_tokens": 60, "ignore_eos": true, "seed": 1}));
        content(&TINY.post(CHAT, &with(body, more)).ok()).to_owned()
    };
    let greedy = ask(json!({}));
    for narrow in
        [json!({"top_p": 0}), json!({"top_k": 1}), json!({"min_p": 1}), json!({"temperature": 1e-30})]
    {
        assert_eq!(ask(with(json!({"temperature": 2}), narrow.clone())), greedy, "{narrow}");
    }
    for neutral in [
        json!({"top_p": 1}),
        json!({"top_k": -1}),
        json!({"presence_penalty": 0}),
        json!({"repetition_penalty": 1}),
    ] {
        assert_eq!(
            ask(with(json!({"temperature": 1}), neutral.clone())),
            ask(json!({"temperature": 1})),
            "{neutral}"
        );
    }
    for penalty in [
        json!({"frequency_penalty": -2}),
        json!({"presence_penalty": -2}),
        json!({"repetition_penalty": 0.1}),
    ] {
        assert_ne!(ask(penalty.clone()), greedy, "{penalty}");
    }
    let letter = TINY.post("/tokenize", &json!({"inputs": "z"})).ok();
    let id = list(&letter).last().unwrap()["id"].to_string();
    assert_eq!(ask(json!({"logit_bias": {id: 100}})), "z".repeat(60));
}

#[test]
fn every_spelling_of_a_schema_is_enforced() {
    let schema = json!({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"], "additionalProperties": false});
    for format in [
        json!({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}),
        json!({"type": "json_object", "value": schema}),
        json!({"type": "json", "value": schema.to_string()}),
        json!({"type": "json_schema", "value": {"name": "x", "schema": schema}}),
    ] {
        let answer = TINY.post(CHAT, &chat("Hi", json!({"response_format": format, "max_tokens": 200}))).ok();
        assert_eq!(serde_json::from_str(content(&answer)).ok(), Some(json!({"a": 1})), "{format}: {answer}");
    }
    assert_eq!(
        content(
            &TINY.post(CHAT, &chat("Hi", json!({"response_format": forced("a.b"), "ignore_eos": true}))).ok()
        ),
        "a.b"
    );
}

#[test]
fn every_spelling_of_a_forced_call_gets_it() {
    let function = |name| json!({"name": name, "parameters": {"type": "object", "properties": {}}});
    let tools = ["first", "second"].map(|name| json!({"type": "function", "function": function(name)}));
    let second = json!({"type": "function", "function": {"name": "second"}});
    let allowed = json!({"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [second]}});
    let body = chat("Hi", json!({"max_tokens": 100, "parallel_tool_calls": false}));
    for choice in [json!("second"), second, allowed] {
        let answer =
            REAL.post(CHAT, &with(body.clone(), json!({"tools": tools, "tool_choice": choice}))).ok();
        let message = &answer["choices"][0]["message"];
        assert_eq!(message["tool_calls"][0]["function"]["name"], "second", "{answer}");
        assert!(message["content"].is_null());
    }

    let deprecated =
        json!({"functions": [function("first"), function("second")], "function_call": {"name": "second"}});
    let answer = REAL.post(CHAT, &with(body, deprecated)).ok();
    assert_eq!(answer["choices"][0]["message"]["function_call"]["name"], "second", "{answer}");
    assert_eq!(answer["choices"][0]["finish_reason"], "function_call");
}

#[test]
fn a_forced_call_is_whole_or_says_that_it_is_not() {
    let server = tiny(&[]);
    let schema = json!({"properties": {"a": {"const": "xyz"}}, "required": ["a"]});
    let ask = |key: &str, more| {
        let tools = json!([{"type": "function", "function": {"name": "f", key: schema}}]);
        let body = json!({"tools": tools, "tool_choice": "f", "max_tokens": 200});
        server.post(CHAT, &chat("Hi", with(body, more))).ok()["choices"][0].take()
    };
    for choice in [ask("arguments", json!({})), ask("parameters", json!({"stop": ["xy", "\n"]}))] {
        let arguments = text(&choice["message"]["tool_calls"][0]["function"]["arguments"]);
        assert_eq!(serde_json::from_str(arguments).ok(), Some(json!({"a": "xyz"})), "{choice}");
        assert_eq!(choice["finish_reason"], "tool_calls");
    }
    let cut = ask("parameters", json!({"max_tokens": 4}));
    assert_eq!((text(&cut["message"]["content"]), text(&cut["finish_reason"])), ("", "length"));

    let tools =
        json!([{"type": "function", "function": {"name": "f", "parameters": schema, "strict": true}}]);
    let either =
        json!({"tools": tools, "tool_choice": "auto", "response_format": forced("never"), "stop": "xy"});
    let opener = server.post("/tokenize", &json!({"inputs": "<"})).ok()[0]["id"].to_string();
    let chosen =
        ask("parameters", with(either, json!({"logit_bias": {opener: 100}, "parallel_tool_calls": false})));
    assert_eq!(chosen["finish_reason"], "tool_calls", "{chosen}");
}

#[test]
fn the_one_model_is_listed_and_found_under_any_name() {
    let models = TINY.get("/v1/models").ok();
    assert_eq!(list(&models["data"]).len(), 1);
    assert_eq!(models["data"][0]["id"], TINY.get("/info").ok()["model_id"]);
    assert_eq!(TINY.get("/v1/models/some/other").ok(), models["data"][0]);
}
