//! How adapters are named, listed and chosen.

use std::fs;

use serde_json::{Value, json};
use tengen_integration_tests::{Launch, copy_model, edit_json, fixture, reference::TEXT_TOLERANCE, with};

use crate::{CHAT, LLAMA, adapter, ask, cases, launch};

#[test]
fn every_dialect_chooses_an_adapter_and_none_falls_back_to_the_base() {
    let server = launch(fixture("tiny-llama"), &LLAMA).args(["--served-model-name=base"]).start();
    let case = cases("llama-patterns").remove(0);
    let (messages, most) = (&case.messages, case.max_tokens);
    let prompt = server.post("/chat_tokenize", &json!({"messages": messages})).ok()["templated_text"].take();
    let options = json!({"temperature": 0, "num_predict": most, "repeat_penalty": 1});
    let routes = [
        (CHAT, case.request(), "/choices/0/message/content"),
        (
            "/v1/completions",
            json!({"prompt": prompt, "max_tokens": most, "temperature": 0}),
            "/choices/0/text",
        ),
        (
            "/v1/messages",
            json!({"messages": messages, "max_tokens": most, "temperature": 0}),
            "/content/0/text",
        ),
        (
            "/v1/responses",
            json!({"input": messages, "max_output_tokens": most, "temperature": 0}),
            "/output/0/content/0/text",
        ),
        ("/api/chat", json!({"messages": messages, "stream": false, "options": options}), "/message/content"),
    ];
    for (path, body, pointer) in routes {
        let post = |choice: Value| server.post(path, &with(body.clone(), choice));
        let text = |choice| post(choice).ok().pointer(pointer).unwrap().as_str().unwrap().trim().to_owned();
        for choice in [
            json!({"model": "llama-patterns"}),
            json!({"model": "llama-patterns:latest"}),
            json!({"model": "tgi", "adapter_id": "llama-patterns"}),
        ] {
            assert_eq!(text(choice), case.text.trim(), "{path}");
        }
        assert_ne!(text(json!({"model": "base"})), case.text.trim(), "{path}");
        post(json!({"adapter_id": "typo"})).refused(400, &["adapter_id", "typo", "llama-head"]);
        post(json!({"model": "llama-head", "adapter_id": "llama-patterns"}))
            .refused(400, &["adapter_id", "llama-head"]);
    }
    let generate = |id| {
        server.post(
            "/generate",
            &json!({"inputs": prompt, "parameters": {"max_new_tokens": most, "adapter_id": id}}),
        )
    };
    assert_eq!(generate("llama-patterns").ok()["generated_text"].as_str().unwrap().trim(), case.text.trim());
    generate("base").refused(422, &["parameters.adapter_id"]);
    let beside = |choice| {
        server.post(
            "/generate",
            &with(json!({"inputs": prompt, "parameters": {"max_new_tokens": most}}), choice),
        )
    };
    assert_eq!(beside(json!({"model": "llama-patterns"})).ok(), generate("llama-patterns").ok());
    beside(json!({"adapter_id": "typo"})).refused(422, &["adapter_id", "typo"]);

    let listed = |path, list: &str, field: &str| {
        Vec::from_iter(
            server.get(path).ok()[list].as_array().unwrap().iter().map(|entry| entry[field].clone()),
        )
    };
    let names = [&["base"][..], &LLAMA].concat();
    assert_eq!(listed("/v1/models", "data", "id"), names);
    assert_eq!(listed("/api/tags", "models", "name"), names);
    assert_eq!(server.get("/v1/models/llama-head").ok()["parent"], "base");
    assert_eq!(
        server.post("/api/show", &json!({"model": "llama-head"})).ok()["details"]["parent_model"],
        "base"
    );
}

#[test]
fn an_adapter_as_the_model_is_served_on_its_base_with_its_own_template() {
    let own = copy_model(adapter("llama-patterns"));
    edit_json(&own, "adapter_config.json", |config| {
        config["base_model_name_or_path"] = json!(fixture("tiny-llama"))
    });
    let server = launch(own.path(), &["llama-head"]).args(["--num-shard=2"]).start();
    for (name, asked) in [("llama-patterns", "any"), ("llama-head", "llama-head")] {
        let case = cases(name).remove(0);
        case.compare(&ask(&server, &case, asked), TEXT_TOLERANCE);
    }
    assert_eq!(server.get("/v1/models").ok()["data"].as_array().unwrap().len(), 2);

    fs::write(own.path().join("chat_template.jinja"), "Own: {{ messages[0].content }}").unwrap();
    let body = json!({"messages": [{"role": "user", "content": "Hi"}]});
    assert_eq!(
        Launch::model(own.path()).start().post("/chat_tokenize", &body).ok()["templated_text"],
        "Own: Hi"
    );
    let beside = Launch::model(fixture("tiny-llama"))
        .env("LORA_ADAPTERS", format!(" own = {} ,", own.path().display()));
    beside.start().wait_for_log("The adapter own has a chat template of its own");
}
