//! Bodies as clients really send them, and errors that name what is wrong.

use reqwest::Method;
use serde_json::{Value, json};
use tengen_integration_tests::Reply;

use crate::{CHAT, COMPLETIONS, TINY, bad_request, chat, text, with};

fn post_bytes(path: &str, body: impl Into<Vec<u8>>) -> Reply {
    let form = "application/x-www-form-urlencoded";
    Reply::of(TINY.request(Method::POST, path).header("content-type", form).body(body.into()))
}

#[test]
fn any_content_type_a_bom_nulls_and_unknown_fields_are_accepted() {
    let plain = chat("Hi", json!({}));
    let api = TINY.get("/api-doc/openapi.json").ok();
    let schemas = &api["components"]["schemas"];
    let fields = [&schemas["SamplingFields"], &schemas["ChatRequest"]["allOf"][1]];
    let names = fields.into_iter().flat_map(|schema| schema["properties"].as_object().unwrap().keys());
    let nulls: Value = names.map(|name| (name.clone(), Value::Null)).collect();
    let padded = with(
        with(nulls, json!({"user": "me", "store": false, "modalities": ["text"], "new": {}})),
        plain.clone(),
    );
    let answer = post_bytes(CHAT, format!("\u{feff}{padded:#}\r\n")).ok();
    assert_eq!(answer["choices"], TINY.post(CHAT, &plain).ok()["choices"]);
}

#[test]
fn a_body_that_is_no_json_object_is_refused_in_each_dialects_shape() {
    let bodies: [(&[u8], _); 5] = [
        (b"", "no body"),
        (b"{\"prompt\": \"Hi\",}", "line 1 column"),
        (b"[]", "JSON object"),
        (b"{\"prompt\": \"caf\xe9\"}", "UTF-8"),
        (b"{\"temperature\": NaN}", "not valid JSON"),
    ];
    for (body, word) in bodies {
        for (path, message) in [(CHAT, "/error/message"), ("/generate", "/error"), ("/api/chat", "/error")] {
            let reply = post_bytes(path, body);
            assert_eq!(reply.status, bad_request(path));
            assert!(text(reply.json().pointer(message).unwrap()).contains(word), "{}", reply.text);
        }
    }
}

#[test]
fn a_bad_value_is_named_by_its_path() {
    let format = |format| json!({"response_format": format});
    for (more, field, word) in [
        (json!({"messages": null}), "messages", "missing"),
        (
            json!({"messages": [{"role": "user", "content": [{"type": "text"}]}]}),
            "messages[0].content[0].text",
            "missing",
        ),
        (json!({"temperature": -1}), "temperature", "from 0"),
        (json!({"temperature": 1e39}), "temperature", "1e39"),
        (json!({"temperature": "hot"}), "temperature", "expected a number"),
        (json!({"top_p": 1.5}), "top_p", "0 to 1"),
        (json!({"frequency_penalty": 1e39}), "frequency_penalty", "-2 to 2"),
        (json!({"repetition_penalty": 1e-50}), "repetition_penalty", "1e-50"),
        (json!({"logit_bias": {"5": 1e39}}), "logit_bias.5", "-100 to 100"),
        (json!({"logit_bias": {"word": 1}}), "logit_bias", "token ids"),
        (json!({"logit_bias": {"99999999": 1}}), "logit_bias", "not a token id"),
        (json!({"max_tokens": 0}), "max_tokens", "at least 1"),
        (json!({"max_tokens": 1.5}), "max_tokens", "whole number"),
        (json!({"n": -1}), "n", "at least 1"),
        (json!({"seed": 1e30}), "seed", "64 bits"),
        (json!({"stop": 7}), "stop", "a string or a list"),
        (json!({"stop": ["a", 7]}), "stop[1]", "a string"),
        (json!({"stream": "yes"}), "stream", "true or false"),
        (json!({"stream_options": {"include_usage": 1}}), "stream_options.include_usage", "true or false"),
        (json!({"top_logprobs": 2}), "top_logprobs", "logprobs"),
        (json!({"modalities": ["audio"]}), "modalities", "not supported"),
        (json!({"reasoning_effort": "lots"}), "reasoning_effort", "medium"),
        (json!({"reasoning_effort": "high"}), "reasoning_effort", "does not support thinking"),
        (json!({"chat_template": "{{ 1 }}"}), "chat_template", "--chat-template"),
        (json!({"documents": [{"text": "a"}]}), "documents", "chat_template_kwargs"),
        (json!({"guided_choice": ["a"]}), "guided_choice", "response_format"),
        (format(json!({"type": "text", "value": {}})), "response_format.type", "no schema"),
        (format(json!({"type": "json_object", "properties": {}})), "response_format.properties", "belongs"),
        (
            format(json!({"type": "json_schema", "json_schema": {"type": "array"}})),
            "response_format.json_schema",
            "around",
        ),
        (json!({"tool_choice": 3}), "tool_choice", "required"),
        (json!({"tool_choice": {"function": {"name": 3}}}), "tool_choice.function.name", "a string"),
        (format(json!({"type": "yaml"})), "response_format.type", "json_schema"),
        (format(json!({"type": "json_schema"})), "response_format.json_schema", "missing"),
        (
            format(json!({"type": "json_schema", "json_schema": {"properties": {}}})),
            "response_format.json_schema",
            "around",
        ),
    ] {
        let reply = TINY.post(CHAT, &chat("Hi", more));
        reply.refused(400, &[word]);
        let body = reply.json();
        assert_eq!((text(&body["error"]["param"]), text(&body["error_type"])), (field, "validation"));
        assert!(text(&body["error"]["message"]).starts_with(field) && !reply.text.contains("untagged"));
    }
    for (body, words) in [
        (json!({}), ["prompt", "missing"]),
        (json!({"prompt": ""}), ["prompt", "empty"]),
        (json!({"prompt": [[1], []]}), ["prompt[1]", "empty"]),
        (json!({"prompt": [1, "a"]}), ["prompt[1]", "token id"]),
        (json!({"prompt": [99_999_999]}), ["prompt", "not a token id"]),
        (json!({"prompt": "a", "suffix": "b"}), ["suffix", "not supported"]),
        (json!({"prompt": "a", "grammar": "root ::= \"a\""}), ["grammar", "response_format"]),
        (json!({"prompt": "a", "n": 3, "best_of": 2}), ["best_of", "at least n"]),
        (json!({"prompt": "a", "best_of": 2, "stream": true}), ["best_of", "streamed"]),
    ] {
        TINY.post(COMPLETIONS, &body).refused(400, &words);
    }
}

#[test]
fn a_wrong_path_or_method_gets_a_json_hint() {
    TINY.post("/chat/completions", &json!({})).refused(404, &[r#"{"error""#, "/v1"]);
    TINY.post("/api/pull", &json!({})).refused(404, &[r#"{"error""#, "/docs"]);
    TINY.get(CHAT).refused(405, &[r#"{"error""#, "POST"]);
}
