//! Reading OpenAI's messages.

use serde_json::{Value, json};
use tengen_prompt::{Chunk, Content, Detail, Role, arguments_from_text, messages_from_json};

use crate::{assert_refused, conversation};

#[test]
fn errors_give_the_path_and_the_fix() {
    let user =
        |content: Value| json!([{"role": "user", "content": "a"}, {"role": "user", "content": content}]);
    let calling = |arguments: Value| json!([{"role": "assistant", "function_call": {"name": "f", "arguments": arguments}}]);
    for (messages, words) in [
        (json!(null), "messages: is missing"),
        (json!([]), "messages: is empty"),
        (json!(["hi"]), "messages[0]: expected a message"),
        (json!([{"content": "a"}]), "messages[0].role: is missing"),
        (
            json!([{"role": "bot"}]),
            "messages[0].role: unknown role \"bot\"; expected one of system, developer",
        ),
        (user(json!(5)), "messages[1].content: expected a string or a list of chunks, found a number"),
        (user(json!([{"type": "text"}])), "messages[1].content[0].text: is missing"),
        (
            user(json!([{"type": "txt"}])),
            "unknown chunk type \"txt\"; expected one of text, image_url, refusal",
        ),
        (user(json!([{"type": "input_audio"}])), "messages[1].content[0].type: audio input"),
        (user(json!([{"type": "file"}])), "file input is not supported"),
        (
            user(json!([{"type": "image_url", "image_url": {}}])),
            "messages[1].content[0].image_url.url: is missing",
        ),
        (user(json!([{"type": "image_url", "image_url": {"url": "a", "detail": 1}}])), "image_url.detail"),
        (json!([{"role": "user", "images": ["AA=="]}]), "messages[0].images: is not supported"),
        // serde would take a list for a struct, and a number for a tag.
        (json!([["user", "a"]]), "messages[0]: expected a message"),
        (user(json!([["text", "a"]])), "messages[1].content[0]: expected a chunk"),
        (
            user(json!([{"type": 0, "text": "a"}])),
            "content[0].type: expected one of text, image_url, refusal, thinking, found a number",
        ),
        (
            user(json!([{"text": 1, "type": "text"}])),
            "messages[1].content[0].text: expected a string, found a number",
        ),
        (
            user(json!([{"type": "image_url", "image_url": ""}])),
            "content[0].image_url: is empty; expected an address",
        ),
        (
            json!([{"role": "assistant", "tool_calls": [{"function": {}}]}]),
            "messages[0].tool_calls[0].function.name: is missing; expected the function's name",
        ),
        (calling(json!([1])), "messages[0].function_call.arguments: expected a JSON object"),
        (json!([{"role": "user", "contents": "Hi"}]), "messages[0].content: is missing"),
        (json!([{"role": "tool", "tool_call_id": "a", "output": "1"}]), "messages[0].content: is missing"),
        (json!([{"role": "assistant", "text": "Hi"}]), "messages[0].content: is missing"),
        (user(json!([{"type": "thinking", "thinking": "a"}])), "messages[1].content: only an assistant"),
    ] {
        assert_refused(messages_from_json(messages), words);
    }
}

#[test]
fn what_clients_really_send_is_accepted() {
    let messages = conversation(json!([
        {"role": "DEVELOPER", "content": [], "name": null, "tool_calls": []},
        {"role": "user", "content": [{"type": "image_url", "image_url": "a", "detail": "LOW", "cache": 1}]},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "No"}], "refusal": null},
        {"role": "assistant", "refusal": "Never", "tool_calls": [{"function": {"name": "f", "arguments": ""}}]},
    ]))
    .messages;
    assert_eq!((messages[0].role, &messages[0].content), (Role::System, &Content::default()));
    let image = messages[1].content.images().next().unwrap();
    assert_eq!((image.source.as_str(), image.detail), ("a", Detail::Low));
    assert_eq!(messages[2].content, Content::Chunks(vec![Chunk::Text("No".into())]));
    assert_eq!(
        (messages[3].content.text().as_str(), messages[3].tool_calls[0].arguments.len()),
        ("Never", 0)
    );
}

#[test]
fn a_thinking_chunk_is_reasoning_and_a_custom_call_has_one_argument() {
    let custom = json!({"id": "a", "type": "custom", "custom": {"name": "patch", "input": "+ x"}});
    for chunk in [
        json!({"type": "thinking", "thinking": "So.", "signature": "x"}),
        json!({"type": "thinking", "thinking": [{"type": "text", "text": "So."}]}),
        json!({"type": "reasoning", "text": "So."}),
    ] {
        let content =
            json!([chunk, {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Yes"}]);
        let message =
            &conversation(json!([{"role": "assistant", "content": content, "tool_calls": [custom]}]))
                .messages[0];
        assert_eq!((message.reasoning.as_deref(), &*message.content.text()), (Some("So."), "Yes"));
        assert_eq!(
            (&*message.tool_calls[0].name, &message.tool_calls[0].arguments["input"]),
            ("patch", &json!("+ x"))
        );
    }
}

#[test]
fn any_text_of_arguments_is_read() {
    for (text, expected) in [
        (r#"{"text": "This is"#, json!({"text": "This is"})),
        (r#"{"a": [1, {"b": tr"#, json!({"a": [1, {"b": true}]})),
        (r#"{"a": 1, "ke"#, json!({"a": 1, "ke": null})),
        (r#"{"a": "x\ud83d"}"#, json!({"a": "x\u{fffd}"})),
        (r#"{"a": "\\ud83d"}"#, json!({"a": "\\ud83d"})),
        ("[1]", json!({"arguments": [1]})),
        ("{a: 1}", json!({"arguments": "{a: 1}"})),
        ("null", json!({})),
    ] {
        assert_eq!(Value::from(arguments_from_text(text)), expected, "{text}");
    }
    let whole =
        r#"{"first": "é\n\\\"}\u00e9\ud83d\ude00", "b" : [-1.5e+3, null, false, {}, [ ]] , "c": {"d": 0}}"#;
    for (end, _) in whole.char_indices().skip(8) {
        assert!(arguments_from_text(&whole[..end]).contains_key("first"), "{}", &whole[..end]);
    }
}
