//! Answers that must be JSON, or match a regular expression.

use std::sync::LazyLock;

use serde_json::{Value, json};
use tengen_integration_tests::{Launch, fixture};

use crate::puppet::{CHAT, Puppet, request};

static SERVER: LazyLock<Puppet> = LazyLock::new(|| Puppet::start(None, &[]));

fn with_schema(schema: Value) -> Value {
    request(
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}),
    )
}

/// The text of an answer that must have ended by itself.
#[track_caller]
fn finished(choice: &Value) -> &str {
    assert_eq!(choice["finish_reason"], "stop", "{choice}");
    choice["message"]["content"].as_str().unwrap()
}

fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text:?}"))
}

fn flags(names: &[&str]) -> Value {
    let properties: Value = names.iter().map(|name| (*name, json!({"type": "boolean"}))).collect();
    json!({"type": "object", "properties": properties, "required": names})
}

#[test]
fn a_schema_that_cannot_be_enforced_is_refused_with_its_keyword_and_place() {
    for (property, expected, only_if_strict) in [
        (json!({"type": "array", "uniqueItems": true}), "`uniqueItems` at #/properties/a", true),
        (json!({"oneOf": (0..300).map(|n| json!({"const": n})).collect::<Vec<_>>()}), "256 branches", true),
        (json!({"type": "text"}), "`type` at #/properties/a", false),
        (json!({"type": "string", "pattern": "(?<=a)b"}), "`pattern` at #/properties/a", true),
        (json!({"$ref": "#/$defs/missing"}), "`$ref` at #/properties/a", false),
    ] {
        let schema = json!({"type": "object", "properties": {"a": property}});
        for stream in [false, true] {
            let mut chat = with_schema(schema.clone());
            (chat["stream"], chat["response_format"]["json_schema"]["strict"]) = (stream.into(), true.into());
            SERVER.post(CHAT, &chat).refused(400, &["response_format", expected]);
        }
        let ollama = json!({"model": "m", "prompt": "Go", "format": schema, "options": {"num_predict": 1}});
        let tgi = json!({"inputs": "Go", "parameters": {"grammar": {"type": "json", "value": schema}, "max_new_tokens": 1}});
        for (path, body, status, field) in
            [("/api/generate", ollama, 400, "format"), ("/generate", tgi, 422, "grammar")]
        {
            let reply = SERVER.post(path, &body);
            match only_if_strict {
                true => {
                    assert!(reply.header("x-unenforced-keywords").unwrap().ends_with(" at #/properties/a"))
                }
                false => reply.refused(status, &[field, expected]),
            }
        }
    }
}

#[test]
fn a_model_that_favours_whitespace_still_finishes() {
    for whitespace in [&["Ġ"][..], &["Ċ"], &["Ġ", "Ċ", "ĉ"]] {
        let mut chat = with_schema(flags(&["a", "b"]));
        chat["logit_bias"] = SERVER.favouring(whitespace);
        assert!(parse(finished(&SERVER.choice(&chat)))["b"].is_boolean());
    }
}

#[test]
fn properties_come_in_the_order_listed_in_every_dialect() {
    let names = ["zebra", "apple", "mango"];
    let schema = flags(&names);
    let ollama = json!({"model": "m", "prompt": "Go", "format": schema, "stream": false});
    let tgi = json!({"inputs": "Go", "parameters": {"grammar": {"type": "json", "value": schema}}});
    for text in [
        SERVER.choice(&with_schema(schema.clone()))["message"]["content"].take(),
        SERVER.post("/api/generate", &ollama).ok()["response"].take(),
        SERVER.post("/generate", &tgi).ok()["generated_text"].take(),
    ] {
        assert!(parse(text.as_str().unwrap()).as_object().unwrap().keys().eq(names), "{text}");
    }
}

#[test]
fn unanchored_patterns_and_huge_bounds_are_accepted() {
    let properties = json!({
        "word": {"type": "string", "pattern": "x", "maxLength": 1_000_000_000},
        "list": {"type": "array", "maxItems": 1_000_000_000, "items": {"type": "null"}},
    });
    let mut chat = with_schema(json!({"properties": properties, "required": ["word", "list"]}));
    chat["logit_bias"] = SERVER.favouring(&["\"", "x", "]"]);
    assert_eq!(parse(finished(&SERVER.choice(&chat))), json!({"word": "x", "list": []}));
}

#[test]
fn each_choice_follows_the_grammar_on_its_own_with_either_kind_of_tokenizer() {
    let pattern = "(yes|no), [0-9]{3} [éa天]{2}";
    let whole = regex::Regex::new(&format!("^{pattern}$")).unwrap();
    let chat = request(
        json!({"response_format": {"type": "regex", "value": pattern}, "n": 8, "temperature": 1.5, "seed": 1}),
    );
    let sentencepiece = Launch::model(fixture("tiny-mistral")).start();
    for answer in [SERVER.post(CHAT, &chat).ok(), sentencepiece.post(CHAT, &chat).ok()] {
        let texts: Vec<&str> = answer["choices"].as_array().unwrap().iter().map(finished).collect();
        assert!(texts.len() == 8 && texts.iter().all(|text| whole.is_match(text)), "{texts:?}");
        assert!(texts.iter().any(|text| *text != texts[0]), "{texts:?}");
    }
}
