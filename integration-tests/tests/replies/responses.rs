//! OpenAI's Responses API.

use serde_json::{Value, json};
use tengen_integration_tests::with;

use crate::puppet::{Puppet, hermes_call, tool, types};

const RESPONSES: &str = "/v1/responses";
const THOUGHT: &str = "<think>Let me see.</think>";

fn function(name: &str) -> Value {
    json!({"type": "function", "name": name, "parameters": {"type": "object"}})
}

fn usage(usage: &Value) -> [u64; 2] {
    [&usage["input_tokens"], &usage["input_tokens_details"]["cached_tokens"]]
        .map(|count| count.as_u64().unwrap())
}

fn without_ids(output: &Value) -> Vec<Value> {
    output
        .as_array()
        .unwrap()
        .iter()
        .map(|item| with(item.clone(), json!({"id": null, "call_id": null})))
        .collect()
}

#[test]
fn events_come_in_order_and_the_items_go_back_as_one_turn() {
    let call = hermes_call("look", r#"{"a": 1}"#);
    let server = Puppet::start(Some("thinking"), &[THOUGHT, "Wait.", &call]);
    let fields = json!({"input": "Go", "tools": [function("look")], "store": true, "include": ["reasoning.encrypted_content"]});
    let request = server.saying(&[THOUGHT, "Wait.", &call], fields);
    let events = server.named_events(RESPONSES, &request);
    assert_eq!(
        types(&events, "response."),
        "created in_progress \
         output_item.added content_part.added reasoning_text.delta reasoning_text.done content_part.done output_item.done \
         output_item.added content_part.added output_text.delta output_text.done content_part.done output_item.done \
         output_item.added function_call_arguments.delta function_call_arguments.done output_item.done completed"
    );
    let (whole, last) = (server.post(RESPONSES, &request).ok(), &events.last().unwrap()["response"]);
    assert_eq!(without_ids(&whole["output"]), without_ids(&last["output"]));
    for (number, event) in events.iter().enumerate() {
        assert_eq!(event["sequence_number"], number);
        if let Some(item) = event["output_index"].as_u64().map(|index| &last["output"][index as usize]) {
            assert_eq!(event.get("item_id").unwrap_or(&event["item"]["id"]), &item["id"]);
            assert!(event["type"] != "response.output_item.done" || event["item"] == *item, "{event}");
        }
    }
    let counts =
        [&whole["usage"]["output_tokens"], &whole["usage"]["output_tokens_details"]["reasoning_tokens"]];
    assert_eq!(
        (json!(counts), &whole["status"], &whole["store"]),
        (json!([4, 1]), &json!("completed"), &json!(false))
    );

    let [thought, text, call] = [0, 1, 2].map(|index| &whole["output"][index]);
    let id = &call["call_id"];
    let calls = json!([{"id": id, "function": {"name": "look", "arguments": {"a": 1}}}]);
    let chat = json!({"tools": [tool("look", json!({"type": "object"}))], "messages": [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Go"},
        {"role": "assistant", "reasoning_content": "Let me see.", "content": "Wait.", "tool_calls": calls},
        {"role": "tool", "tool_call_id": id, "content": "Done"},
    ]});
    let only_sealed = with(thought.clone(), json!({"content": null}));
    let only_summary =
        json!({"type": "reasoning", "summary": [{"type": "summary_text", "text": "Let me see."}]});
    for thought in [thought, &only_sealed, &only_summary] {
        let input = json!([
            {"type": "message", "id": "a", "role": "developer", "content": [{"type": "input_text", "text": "Be brief."}]},
            {"role": "user", "content": [{"type": "input_text", "text": "Go"}]},
            thought, {"type": "web_search_call", "id": "ws"}, text, call,
            {"type": "function_call_output", "call_id": id, "output": [{"type": "input_text", "text": "Done"}]},
        ]);
        server.check_same_prompt(
            chat.clone(),
            RESPONSES,
            json!({"input": input, "tools": [function("look")]}),
            usage,
        );
    }
}

#[test]
fn a_length_limit_makes_it_incomplete_and_logprobs_come_on_request() {
    let server = Puppet::start(Some("thinking"), &["One", "Two"]);
    let fields =
        json!({"input": "Go", "max_output_tokens": 1, "top_logprobs": 2, "reasoning": {"summary": "auto"}});
    let request = server.saying(&["One", "Two"], fields);
    let (whole, events) = (server.post(RESPONSES, &request).ok(), server.named_events(RESPONSES, &request));
    assert_eq!(events.last().unwrap()["type"], "response.incomplete");
    assert_eq!([&whole["status"], &whole["output"][0]["status"]], ["incomplete"; 2]);
    assert_eq!(whole["incomplete_details"]["reason"], "max_output_tokens");
    let logprobs = &whole["output"][0]["content"][0]["logprobs"];
    assert!(
        logprobs[0]["token"] == "One"
            && logprobs[0]["top_logprobs"][1].is_object()
            && events[4]["logprobs"] == *logprobs
    );
}

#[test]
fn namespaces_custom_tools_and_hosted_tools() {
    let lines = [("mail__send", "{}"), ("read", "{}"), ("patch", r#"{"input": "+ \"x\"\n"}"#)]
        .map(|(name, arguments)| hermes_call(name, arguments));
    let lines = lines.each_ref().map(String::as_str);
    let server = Puppet::start(Some("thinking"), &lines);
    let tools = json!([
        {"type": "namespace", "name": "mail", "tools": [function("send"), function("read")]},
        {"type": "web_search"},
        {"type": "namespace", "name": "chat", "tools": [function("send")]},
        {"type": "custom", "name": "patch"},
    ]);
    let request = server.saying(&lines, json!({"input": "Go", "tools": tools}));
    let reply = server.post(RESPONSES, &request);
    assert_eq!(reply.header("x-omitted-tools"), Some("web_search"));
    let output = reply.ok()["output"].take();
    let called = output
        .as_array()
        .unwrap()
        .iter()
        .map(|item| json!([item["type"], item["namespace"], item["name"], item["input"]]));
    let expected = json!([
        ["function_call", "mail", "send", null],
        ["function_call", "mail", "read", null],
        ["custom_tool_call", null, "patch", "+ \"x\"\n"],
    ]);
    assert_eq!(called.collect::<Value>(), expected);
    let events = server.named_events(RESPONSES, &request);
    assert!(
        types(&events, "response.")
            .ends_with("custom_tool_call_input.delta custom_tool_call_input.done output_item.done completed")
    );

    let input = json!({"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]});
    let mut offered =
        Vec::from(["mail__send", "read", "chat__send"].map(|name| tool(name, json!({"type": "object"}))));
    offered.push(tool("patch", input));
    let chat = json!({"tools": offered, "messages": [{"role": "assistant", "content": lines.concat()}]});
    server.check_same_prompt(chat, RESPONSES, json!({"input": output, "tools": tools}), usage);

    let forcing = |choice| {
        server.post(RESPONSES, &with(request.clone(), json!({"tool_choice": choice, "max_tokens": 60})))
    };
    let forced = forcing(json!({"type": "function", "name": "send", "namespace": "chat"})).ok();
    assert_eq!(forced["output"][0]["namespace"], "chat", "{forced}");
    forcing(json!({"type": "web_search"})).refused(400, &["tool_choice", "hosted"]);
}

#[test]
fn a_refusal_names_the_field_as_it_was_sent() {
    let server = Puppet::start(None, &[]);
    let unique =
        json!({"type": "function", "name": "f", "strict": true, "parameters": {"uniqueItems": true}});
    let part = |part: Value| json!({"input": [{"role": "user", "content": [part]}]});
    for (fields, param, words) in [
        (json!({"previous_response_id": "resp_1"}), "previous_response_id", "send all the items"),
        (json!({"conversation": {"id": "conv_1"}}), "conversation", "send all the items"),
        (json!({"background": true}), "background", "send all the items"),
        (json!({"input": [{"type": "item_reference", "id": "a"}]}), "input[0]", "send all the items"),
        (json!({"input": []}), "input", "is empty"),
        (json!({"input": "word ".repeat(9000)}), "input", "context_length_exceeded"),
        (json!({"input": [{"role": "user", "contents": "Hi"}]}), "input[0].content", "is missing"),
        (json!({"input": [{"type": "note"}]}), "input[0].type", "function_call"),
        (part(json!({"type": "input_text", "text": 1})), "input[0].content[0].text", "expected a string"),
        (
            part(json!({"type": "input_image", "image_url": "data:,"})),
            "input[0].content[0]",
            "does not support images",
        ),
        (part(json!({"type": "input_file", "file_id": "a"})), "input[0].content[0]", "file input"),
        (json!({"max_output_tokens": 0}), "max_output_tokens", "at least 1"),
        (json!({"tools": [{"type": "function"}]}), "tools[0].name", "is missing"),
        (
            json!({"tools": [{"type": "mcp"}, {"type": "namespace", "name": "n", "tools": [unique]}]}),
            "tools[1].tools[0].parameters",
            "uniqueItems",
        ),
        (
            json!({"text": {"format": {"type": "json_schema", "schema": {"type": "str"}}}}),
            "text.format.schema",
            "`type`",
        ),
    ] {
        let reply = server.post(RESPONSES, &with(json!({"input": "Go", "stream": true}), fields));
        reply.refused(400, &[words]);
        assert_eq!(reply.json()["error"]["param"], param);
    }
    // Agents send these to any model.
    let usual =
        json!({"input": "Go", "reasoning": {"effort": "high"}, "background": false, "prompt_cache_key": "a"});
    server.post(RESPONSES, &with(usual, json!({"max_output_tokens": 1}))).ok();
}
