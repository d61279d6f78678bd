//! `--served-model-name` and `--strict-model-names`.

use serde_json::{Value, json};
use tengen_integration_tests::{Reply, Server};

use crate::{CHAT, COMPLETIONS, chat, tiny};

const NAMES: [&str; 2] = ["team/chat", "gpt-4o"];

/// Every route that takes a model's name.
fn ask_for(server: &Server, model: &str) -> Vec<Reply> {
    let options = json!({"num_predict": 1});
    let body = chat(json!({"model": model, "prompt": "Go", "stream": false, "options": options}));
    let posts = [CHAT, COMPLETIONS, "/api/chat", "/api/generate", "/api/show", "/chat_tokenize"];
    let posts = posts.into_iter().map(|path| server.post(path, &body));
    posts.chain([server.get(&format!("/v1/models/{model}"))]).collect()
}

fn listed(list: &Value, field: &str) -> Vec<Value> {
    list.as_array().unwrap().iter().map(|model| model[field].clone()).collect()
}

#[test]
fn the_names_are_listed_and_any_other_still_reaches_the_model() {
    let server = tiny().args(["--served-model-name"]).args(NAMES).start();
    assert_eq!(listed(&server.get("/v1/models").ok()["data"], "id"), NAMES);
    assert_eq!(listed(&server.get("/api/tags").ok()["models"], "name"), NAMES);
    assert_eq!(server.post(CHAT, &chat(json!({}))).ok()["model"], NAMES[0]);
    assert_eq!(server.post(CHAT, &chat(json!({"model": NAMES[1]}))).ok()["model"], NAMES[1]);
    ask_for(&server, "other").iter().for_each(|reply| drop(reply.ok()));
}

#[test]
fn with_strict_names_any_other_gets_404() {
    let server = tiny().env("SERVED_MODEL_NAME", NAMES.join(",")).args(["--strict-model-names"]).start();
    for name in [NAMES[0], NAMES[1], "gpt-4o:latest"] {
        ask_for(&server, name).iter().for_each(|reply| drop(reply.ok()));
    }
    ask_for(&server, "other").iter().for_each(|reply| reply.refused(404, &["other", NAMES[0]]));
    server.post(CHAT, &chat(json!({"model": "other", "stream": true}))).refused(404, &["model_not_found"]);
    server.post(CHAT, &chat(json!({}))).ok();
}
