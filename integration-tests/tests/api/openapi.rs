//! The OpenAPI document, against the server that it describes.

use regex::Regex;
use tengen_integration_tests::fixture;

use crate::{TINY, text, tiny};

#[test]
fn every_documented_operation_answers_its_own_example() {
    let [embedder, reranker] =
        ["bert", "bert-reranker"].map(|name| fixture("retrieval").join(name).display().to_string());
    let server = tiny(&["--embedding-model", &embedder, "--rerank-model", &reranker]);
    let api = server.get("/api-doc/openapi.json").ok();
    let paths = api["paths"].as_object().unwrap();
    assert_eq!(paths.len(), 32);
    for (path, methods) in paths {
        let reply = match methods.pointer("/post/requestBody/content/application~1json") {
            Some(body) => {
                let schema = || api.pointer(&text(&body["schema"]["$ref"])[1..]).unwrap();
                server.post(path, body.get("example").unwrap_or_else(|| &schema()["example"]))
            }
            None => server.get(path),
        };
        assert_eq!(reply.status, 200, "{path}: {}", reply.text);
    }
}

#[test]
fn every_reference_resolves_and_messages_are_described() {
    let reply = TINY.get("/api-doc/openapi.json");
    let api = reply.ok();
    for reference in Regex::new(r##""#(/components/[^"]+)""##).unwrap().captures_iter(&reply.text) {
        assert!(api.pointer(&reference[1]).is_some(), "{}", &reference[1]);
    }
    let chat = &api["components"]["schemas"]["ChatRequest"]["allOf"][1];
    assert_eq!(chat["required"], serde_json::json!(["messages"]));
    for (field, word) in
        [("messages", "image_url"), ("tools", "parameters"), ("tool_choice", "allowed_tools")]
    {
        assert!(chat["properties"][field].to_string().contains(word), "{field}");
    }
}

#[test]
fn the_schema_has_each_type_of_chunk() {
    let api = TINY.get("/api-doc/openapi.json").ok();
    let messages =
        api["components"]["schemas"]["ChatRequest"]["allOf"][1]["properties"]["messages"].to_string();
    for tag in ["text", "image_url", "refusal"] {
        assert!(messages.contains(&format!(r#""enum":["{tag}"]"#)), "{messages}");
    }
}

#[test]
fn the_docs_page_needs_no_network() {
    let page = TINY.get("/docs");
    assert!(page.header("content-type").unwrap().starts_with("text/html"));
    assert!(page.text.contains("/v1/chat/completions"));
    assert!(!Regex::new(r"src=|@import|https?://").unwrap().is_match(&page.text));
}
