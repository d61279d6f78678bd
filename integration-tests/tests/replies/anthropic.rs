//! Anthropic's Messages API.

use reqwest::Method;
use serde_json::{Value, json};
use tengen_integration_tests::{Launch, Reply, fixture, with};

use crate::puppet::{Puppet, hermes_call, request, types};

const MESSAGES: &str = "/v1/messages?beta=true";
const THOUGHT: &str = "<think>Let me see.</think>";

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text, "cache_control": {"type": "ephemeral"}})
}

fn usage(usage: &Value) -> [u64; 2] {
    let [rest, cached] =
        ["input_tokens", "cache_read_input_tokens"].map(|count| usage[count].as_u64().unwrap());
    [rest + cached, cached]
}

#[test]
fn events_come_in_order_and_the_blocks_go_back_as_one_turn() {
    let call = hermes_call("look", r#"{"a": 1}"#);
    let server = Puppet::start(Some("thinking"), &[THOUGHT, "Wait.", &call]);
    let tools = json!([{"type": "web_search_20250305", "name": "web_search"}, {"name": "look", "input_schema": {"type": "object"}}]);
    let request =
        server.saying(&[THOUGHT, "Wait.", &call], json!({"tools": tools, "thinking": {"type": "adaptive"}}));
    let reply = server.post(MESSAGES, &request);
    assert_eq!(reply.header("x-omitted-tools"), Some("web_search"));
    let whole = reply.ok();
    assert_eq!(
        (&*types(whole["content"].as_array().unwrap(), ""), &whole["stop_reason"]),
        ("thinking text tool_use", &json!("tool_use"))
    );

    let events = server.named_events(MESSAGES, &request);
    assert_eq!(
        types(&events, "content_block_"),
        "message_start start delta delta stop start delta stop start delta stop message_delta message_stop"
    );
    let deltas = json!([
        {"type": "thinking_delta", "thinking": "Let me see."},
        {"type": "signature_delta", "signature": whole["content"][0]["signature"]},
        {"type": "text_delta", "text": "Wait."},
        {"type": "input_json_delta", "partial_json": r#"{"a": 1}"#},
        {"stop_reason": "tool_use", "stop_sequence": null},
    ]);
    assert_eq!(events.iter().filter_map(|event| event.get("delta").cloned()).collect::<Value>(), deltas);
    let [tokens, cached] = usage(&events[0]["message"]["usage"]);
    assert!(
        cached > 0
            && [tokens, cached] == usage(&events[11]["usage"])
            && events[11]["usage"]["output_tokens"] == 4
    );
    assert_eq!(
        server.post("/v1/messages/count_tokens", &with(request, json!({"max_tokens": null}))).ok(),
        json!({"input_tokens": tokens})
    );

    let id = &whole["content"][2]["id"];
    let calls = json!([{"id": id, "function": {"name": "look", "arguments": {"a": 1}}}]);
    let chat = json!({
        "tools": [{"type": "function", "function": {"name": "look", "parameters": {"type": "object"}}}],
        "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Go\n\nIt is late."},
            {"role": "assistant", "reasoning_content": "Let me see.", "content": "Wait.", "tool_calls": calls},
            {"role": "tool", "tool_call_id": id, "content": "Done"},
            {"role": "tool", "tool_call_id": "b", "content": ""},
            {"role": "user", "content": "Notes\nMore. Thanks"},
        ],
    });
    let results = json!([
        {"type": "tool_result", "tool_use_id": id, "content": [text("Do"), text("ne")]},
        {"type": "tool_result", "tool_use_id": "b", "is_error": true},
        {"type": "document", "title": "Notes", "source": {"type": "text", "media_type": "text/plain", "data": "More."}},
        text(" Thanks"),
    ]);
    let messages = json!([
        {"role": "user", "content": "Go"},
        {"role": "system", "content": [text("It is late.")]},
        {"role": "assistant", "content": whole["content"]},
        {"role": "user", "content": results},
    ]);
    let system = json!([text("x-anthropic-billing-header: cch=1f;"), text("Be "), text("brief.")]);
    server.check_same_prompt(
        chat,
        MESSAGES,
        json!({"system": system, "messages": messages, "tools": tools}),
        usage,
    );
}

#[test]
fn each_ending_has_its_reason() {
    let server = Puppet::start(Some("thinking"), &["One", "Two", "Three"]);
    let ending = |fields| {
        let reply = server.post(MESSAGES, &server.saying(&["One", "Two", "Three"], fields)).ok();
        json!([reply["content"][0]["text"], reply["stop_reason"], reply["stop_sequence"]])
    };
    assert_eq!(ending(json!({"max_tokens": 32_000})), json!(["OneTwoThree", "end_turn", null]));
    assert_eq!(ending(json!({"stop_sequences": ["x", "wo"]})), json!(["OneT", "stop_sequence", "wo"]));
    assert_eq!(ending(json!({"max_tokens": 1})), json!(["One", "max_tokens", null]));
    let nearly_full = json!([{"role": "user", "content": "z".repeat(8171)}]);
    assert_eq!(
        ending(json!({"messages": nearly_full, "max_tokens": 32_000}))[1],
        "model_context_window_exceeded"
    );

    let tokens =
        |fields| server.post("/v1/messages/count_tokens", &request(fields)).ok()["input_tokens"].as_u64();
    assert_eq!(
        tokens(json!({"thinking": {"type": "disabled"}})),
        tokens(json!({})).map(|tokens| tokens + 15)
    );
    let begun = json!({"messages": [{"role": "user", "content": "Go"}, {"role": "assistant", "content": [text("So")]}]});
    assert_eq!(tokens(begun), tokens(json!({})).map(|tokens| tokens + 2));
}

#[test]
fn a_forced_call_and_a_format_fit_their_schemas() {
    let server = Puppet::start(Some("hermes"), &[]);
    let schema = json!({"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]});
    let tools = json!([{"name": "f", "input_schema": schema}]);
    for choice in
        [json!({"type": "tool", "name": "f"}), json!({"type": "any", "disable_parallel_tool_use": true})]
    {
        let reply = server.post(MESSAGES, &request(json!({"tools": tools, "tool_choice": choice}))).ok();
        assert!(reply["content"][0]["input"] == json!({"a": 1}) && reply["content"][1].is_null(), "{reply}");
    }
    let format =
        json!({"output_config": {"effort": "high", "format": {"type": "json_schema", "schema": schema}}});
    let reply = server.post(MESSAGES, &request(format)).ok();
    assert_eq!(
        serde_json::from_str::<Value>(reply["content"][0]["text"].as_str().unwrap()).unwrap(),
        json!({"a": 1})
    );
}

#[test]
fn errors_and_keys_are_anthropics() {
    let server = Launch::model(fixture("tiny-llama")).args(["--api-key", "right"]).start();
    let post = |headers: &[(&str, &str)], fields| {
        let post =
            server.request(Method::POST, MESSAGES).json(&request(with(json!({"max_tokens": 1}), fields)));
        Reply::of(headers.iter().fold(post, |post, (name, value)| post.header(*name, *value)))
    };
    let key = ("x-api-key", "right");
    for headers in [
        &[key][..],
        &[("authorization", "Bearer right")],
        &[("x-api-key", "dummy"), ("authorization", "Bearer right")],
    ] {
        post(headers, json!({"thinking": {"type": "enabled", "budget_tokens": 1024}})).ok();
    }
    post(&[], json!({})).refused(401, &["authentication_error", "x-api-key"]);
    post(&[("x-api-key", "wrong")], json!({})).refused(401, &["authentication_error", "wrong"]);

    let saying = |content: Value| json!({"messages": [{"role": "user", "content": content}]});
    let unique = json!({"name": "f", "strict": true, "input_schema": {"uniqueItems": true}});
    let hosted = json!({"type": "web_search_20250305", "name": "web_search"});
    for (fields, start) in [
        (saying(json!("word ".repeat(9000))), "prompt is too long: "),
        (json!({"max_tokens": null}), "max_tokens: is missing"),
        (json!({"messages": [], "system": "a"}), "messages: is empty"),
        (saying(json!([{"type": "txt"}])), "messages[0].content[0].type: expected one of"),
        (
            saying(json!([{"type": "tool_result", "tool_use_id": "a", "content": [{"type": "text"}]}])),
            "messages[0].content[0].content[0].text: is missing",
        ),
        (
            saying(json!([{"type": "tool_use", "id": "a", "name": "f", "input": {}}])),
            "messages[0].content[0]: tool_use",
        ),
        (
            saying(json!([{"type": "document", "source": {"type": "base64", "data": ""}}])),
            "messages[0].content[0].source: PDFs",
        ),
        (json!({"stop_sequences": vec!["a"; 17]}), "stop_sequences: has 17"),
        (json!({"tools": [hosted, unique]}), "tools[1].input_schema: `uniqueItems`"),
        (json!({"tools": [hosted], "tool_choice": {"type": "tool", "name": "web_search"}}), "tool_choice: "),
    ] {
        let reply = post(&[key], fields);
        let body = reply.json();
        assert_eq!(
            (reply.status, json!([body["type"], body["error"]["type"]])),
            (400, json!(["error", "invalid_request_error"]))
        );
        assert!(body["error"]["message"].as_str().unwrap().starts_with(start), "{body}");
        assert!(reply.header("request-id").is_some());
    }
}

#[test]
fn an_input_is_exact_or_does_not_look_whole() {
    let huge = hermes_call("f", r#"{"n": 12345678901234567890123}"#);
    let broken = hermes_call("f", &format!(r#"{{"text": "{}"bare" quotes"}}"#, "x".repeat(1100)));
    let server = Puppet::start(Some("hermes"), &[&huge, &broken]);
    let tools = json!({"tools": [{"name": "f", "input_schema": {"type": "object"}}]});
    let reply = |call: &str| server.post(MESSAGES, &server.saying(&[call], tools.clone()));
    reply(&huge).refused(200, &["12345678901234567890123"]);
    let reply = reply(&broken).ok();
    let input = reply["content"][0]["input"].as_object().unwrap();
    assert!(input.keys().eq(["arguments"]) && reply["stop_reason"] == "end_turn", "{reply}");
}

#[test]
fn the_work_of_hosted_tools_is_left_out_of_a_history_and_counted() {
    let server = Puppet::start(Some("hermes"), &[]);
    let blocks = json!([
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": []},
        text("Found."),
    ]);
    let user = json!({"role": "user", "content": "Go"});
    let messages = json!([user, {"role": "assistant", "content": blocks}, user]);
    let reply = server.post(MESSAGES, &request(json!({"messages": messages, "max_tokens": 1})));
    assert_eq!((reply.status, reply.header("x-omitted-parts")), (200, Some("2")));

    let tools = json!([{"type": "function", "name": "f"}]);
    let time = json!({"type": "current_time_reminder", "id": "a", "current_time": "2026-01-01T00:00:00Z"});
    let input = json!([{"type": "additional_tools", "tools": tools}, time, user]);
    let reply =
        server.post("/v1/responses", &json!({"input": input, "tools": tools, "max_output_tokens": 1}));
    assert_eq!((reply.status, reply.header("x-omitted-parts")), (200, Some("1")));
}
