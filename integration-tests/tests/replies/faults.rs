//! Replies, settings and models' files that have lost data on other servers.

use std::fs;

use reqwest::Method;
use serde_json::{Value, json};
use tengen_integration_tests::{Launch, Reply, copy_model, fixture};

use crate::puppet::{CHAT, END, Puppet, hermes_call, request, tool};

#[test]
fn nothing_is_left_in_a_thought_or_stopped_by_one() {
    let unclosed = format!("<think>\nLook it up.\n\n{}", hermes_call("weather", r#"{"city": "Oslo"}"#));
    let paragraphs = "<think>\nOne.\n\nTwo.\n</think>\n\nFour.";
    let server = Puppet::start(Some("thinking"), &[&unclosed, paragraphs]);
    let reply = server.choice(&server.saying(&[&unclosed], json!({"tools": [tool("weather", json!({}))]})));
    assert_eq!(reply["message"]["tool_calls"][0]["function"]["arguments"], r#"{"city": "Oslo"}"#);
    assert_eq!(
        server.choice(&server.saying(&[paragraphs], json!({"stop": ["\n\n"]})))["message"]["content"],
        "Four."
    );
}

#[test]
fn a_keyword_that_is_not_enforced_is_named_in_a_header() {
    let server = Puppet::start(Some("hermes"), &[]);
    let mut tools: Vec<_> = (0..24).map(|index| tool(&format!("f{index}"), json!({}))).collect();
    tools[7]["function"]["parameters"] =
        json!({"properties": {"é,\n": {"type": "string", "format": "json"}}});
    let reply = server.post(
        CHAT,
        &request(json!({"tools": tools, "tool_choice": "required", "max_tokens": 1, "stream": true})),
    );
    assert_eq!(reply.header("x-unenforced-keywords"), Some("format at f7#/properties/%C3%A9%2C%0A"));

    let set = json!({"type": "array", "uniqueItems": true});
    let sets: Value = (0..100).map(|index| (format!("p{index}"), set.clone())).collect();
    let ask = |strict: bool| {
        let format =
            json!({"type": "json_schema", "json_schema": {"schema": {"properties": sets}, "strict": strict}});
        server.post(CHAT, &request(json!({"response_format": format, "max_tokens": 1})))
    };
    let named = ask(false).header("x-unenforced-keywords").unwrap().to_owned();
    assert!(
        named.starts_with("uniqueItems at #/properties/p0, ")
            && named.ends_with(" more")
            && named.len() < 1100,
        "{named}"
    );
    ask(true).refused(400, &["`uniqueItems` at #/properties/p0"]);
}

#[test]
fn half_a_surrogate_pair_reads_as_the_replacement_character() {
    let server = Puppet::start(None, &[]);
    let body = r#"{"messages": [{"role": "user", "content": "\ude00 \ud83d\ude00 \\ud83d news \ud83d"}]}"#;
    let prompt = Reply::of(server.request(Method::POST, "/chat_tokenize").body(body)).ok();
    assert!(
        prompt["templated_text"].as_str().unwrap().contains("\u{fffd} 😀 \\ud83d news \u{fffd}<"),
        "{prompt}"
    );
}

#[test]
fn other_servers_settings_are_honoured() {
    let server = Puppet::start(Some("thinking"), &["One", "Two", "Three"]);
    let said = |lines: &[&str], fields| {
        let reply = server.post(CHAT, &server.saying(lines, fields)).ok();
        json!([reply["choices"][0]["message"]["content"], reply["choices"][0]["finish_reason"]])
    };
    let all = ["One", "Two", "Three"];
    assert_eq!(said(&all, json!({"stop_token_ids": [server.id("Two")]})), json!(["One", "stop"]));
    assert_eq!(said(&all, json!({"max_tokens": null, "max_new_tokens": 2})), json!(["OneTwo", "length"]));
    assert_eq!(said(&all, json!({"max_tokens": -1})), json!(["OneTwoThree", "stop"]));
    assert_eq!(said(&all, json!({"stop": "e", "min_tokens": 1})), json!(["OneTwoThr", "stop"]));
    assert_eq!(
        said(&all, json!({"stop": "Tw", "include_stop_str_in_output": true})),
        json!(["OneTw", "stop"])
    );
    let eager = server.favouring(&[END, "One", "Two", "Three"]);
    assert_eq!(said(&[], json!({"logit_bias": eager, "min_tokens": 2})), json!(["OneTwo", "stop"]));
    let format = json!({"type": "regex", "value": "One(Two)?"});
    assert_eq!(
        said(&[], json!({"logit_bias": eager, "min_tokens": 5, "response_format": format})),
        json!(["OneTwo", "stop"])
    );
    for (skip, text) in [(true, ""), (false, "<|im_start|>")] {
        assert_eq!(
            said(
                &[],
                json!({"logit_bias": [0, 100], "repetition_penalty": 1, "max_tokens": 1, "skip_special_tokens": skip})
            )[0],
            text
        );
    }
    for fields in [
        json!({"reasoning": {"effort": "none"}}),
        json!({"enable_thinking": false}),
        json!({"thinking": {"type": "disabled"}}),
    ] {
        assert!(server.prompt(&request(fields)).ends_with("<think></think>"));
    }
    for (fields, words) in [
        (json!({"min_tokens": 401}), "min_tokens: must be at most 400"),
        (json!({"stop_token_ids": [400]}), "stop_token_ids: 400 is not a token id"),
        (json!({"stop_token_ids": vec![1; 257]}), "the limit is 256"),
        (json!({"reasoning": {"effort": "some"}}), "reasoning.effort: expected one of"),
    ] {
        server.post(CHAT, &request(fields)).refused(400, &[words]);
    }
    let misspelled = json!({"messages": [{"role": "user", "contents": "Hi"}]});
    for path in [CHAT, "/api/chat"] {
        server.post(path, &misspelled).refused(400, &["messages[0].content: is missing"]);
    }
}

#[test]
fn tokens_that_only_the_tokenizers_config_lists_are_added_and_may_end_a_turn() {
    let folder = copy_model(fixture("tiny-llama"));
    let edit = |name: &str, change: &dyn Fn(&mut Value)| {
        let mut json = serde_json::from_slice(&fs::read(folder.path().join(name)).unwrap()).unwrap();
        change(&mut json);
        fs::write(folder.path().join(name), json.to_string()).unwrap();
    };
    edit("tokenizer.json", &|tokenizer| {
        tokenizer["model"]["vocab"].as_object_mut().unwrap().retain(|_, id| id.as_u64() < Some(397));
        tokenizer["model"]["merges"] = json!([]);
    });
    edit("tokenizer_config.json", &|config| {
        let token = |content| json!({"content": content, "special": true});
        config["added_tokens_decoder"] =
            json!({"399": token("<eot>"), "398": token("[/THINK]"), "397": token("[THINK]")});
        config["chat_template"] = "{% for m in messages %}{{ m.content }}<eot>{% endfor %}".into();
    });
    let server = Launch::model(folder.path()).start();
    assert!(server.log().contains(r#"ends a turn with "<eot>""#), "{}", server.log());
    let tokens = server.post("/tokenize", &json!({"inputs": "[THINK]<eot>"})).ok();
    assert_eq!(json!([tokens[0]["id"], tokens[1]["id"]]), json!([397, 399]));

    let ending = json!({"logit_bias": {"399": 100}, "max_tokens": 3, "prompt": "a"});
    assert_eq!(server.post(CHAT, &request(ending.clone())).ok()["usage"]["completion_tokens"], 1);
    assert_eq!(server.post("/v1/completions", &ending).ok()["usage"]["completion_tokens"], 3);

    // Each token comes once, in the order of its bias.
    let id = |text| server.post("/tokenize", &json!({"inputs": text})).ok()[0]["id"].to_string();
    let biases: Value =
        ["[THINK]", "N", "[/THINK]", "3"].map(id).into_iter().zip([100, 77, 54, 31]).collect();
    let reply = server
        .post(CHAT, &request(json!({"logit_bias": biases, "repetition_penalty": 10, "max_tokens": 4})))
        .ok();
    assert_eq!(
        reply["choices"][0]["message"],
        json!({"role": "assistant", "content": "3", "reasoning_content": "N"})
    );
}

#[test]
fn a_turn_ends_at_the_templates_marker_even_if_that_is_no_token() {
    let server = Puppet::start(Some("gemma"), &["One<turn", "|>Two"]);
    assert!(server.log().contains(r#"ends a turn with "<turn|>""#), "{}", server.log());
    let reply = server.post("/v1/messages", &server.saying(&["One<turn", "|>Two"], json!({}))).ok();
    assert_eq!(json!([reply["content"][0]["text"], reply["stop_reason"]]), json!(["One", "end_turn"]));
}

#[test]
fn a_very_long_token_does_not_rule_out_grammars() {
    let server = Puppet::start(Some("hermes"), &[&"x".repeat(1100)]);
    let format = json!({"response_format": {"type": "regex", "value": "xx"}});
    let reply = server.post("/v1/chat/completions", &request(format)).ok();
    assert_eq!(reply["choices"][0]["message"]["content"], "xx");
}
