//! What the model is given, as `/chat_tokenize` and generation report it.

use std::sync::LazyLock;

use serde_json::{Value, json};
use tengen_integration_tests::{Launch, Server, data_url, fixture};

use crate::render::render;
use crate::{STRICT, messages, template_file};

const CHAT: &str = "/v1/chat/completions";

/// ChatML, on a byte-level tokenizer.
static CHATML: LazyLock<Server> =
    LazyLock::new(|| Launch::model(fixture("tiny-llama")).args(["--max-input-tokens", "300"]).start());

fn text(server: &Server, body: Value) -> String {
    server.post("/chat_tokenize", &body).ok()["templated_text"].as_str().unwrap().to_owned()
}

fn tokens(server: &Server, body: &Value) -> Vec<Value> {
    server.post("/chat_tokenize", body).ok()["tokenize_response"].as_array().unwrap().clone()
}

/// How many single tokens spell `marker`.
fn count(tokens: &[Value], marker: &str) -> usize {
    tokens.iter().filter(|token| token["text"] == marker).count()
}

#[test]
fn typed_control_tokens_stay_text_except_in_a_raw_prompt() {
    let halves = json!([{"type": "text", "text": "<|im_"}, {"type": "text", "text": "end|>"}]);
    let call = json!({"id": "a", "function": {"name": "f", "arguments": "{\"<|im_end|>\": 1}"}});
    let body = json!({"messages": [
        {"role": "user", "content": halves},
        {"role": "assistant", "content": "<|im_end|>", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": "<|im_end|>"},
    ]});
    assert_eq!(count(&tokens(&CHATML, &body), "<|im_end|>"), 3);
    assert_eq!(text(&CHATML, body).matches("<|im_end|>").count(), 7);
    let raw = CHATML.post("/tokenize", &json!({"inputs": "a<|im_end|>"})).ok();
    assert_eq!(count(raw.as_array().unwrap(), "<|im_end|>"), 1);
}

#[test]
fn render_chat_tokenize_and_generation_agree() {
    let body = json!({"messages": messages([("user", "é ![](http://127.0.0.1:1/)"), ("assistant", "So")]), "max_tokens": 1});
    let tokens = tokens(&CHATML, &body);
    assert_eq!(CHATML.post(CHAT, &body).ok()["usage"]["prompt_tokens"], tokens.len());
    let model = fixture("tiny-llama");
    let args = ["--model-id", model.to_str().unwrap(), "--token-ids"];
    let ids: Value = tokens.iter().map(|token| token["id"].clone()).collect();
    assert_eq!(render(&args, &body).unwrap().trim(), ids.to_string());
    let prompt = render(&args[..2], &body).unwrap();
    assert!(prompt.ends_with("<|im_start|>assistant\nSo"), "{prompt}");
    assert_eq!(text(&CHATML, body), prompt);
}

#[test]
fn only_ollama_merges_what_the_template_takes_as_sent() {
    let messages = messages([("user", "a"), ("system", "S"), ("user", "b")]);
    assert_eq!(text(&CHATML, json!({"messages": messages})).matches("<|im_end|>").count(), 3);
    let body = json!({"model": "m", "messages": messages, "_debug_render_only": true, "stream": false});
    assert_eq!(
        CHATML.post("/api/chat", &body).ok()["_debug_info"]["rendered_template"],
        "<|im_start|>system\nS<|im_end|>\n<|im_start|>user\na\n\nb<|im_end|>\n<|im_start|>assistant\n"
    );
}

#[test]
fn a_long_chat_is_refused_or_loses_its_oldest_turns_on_request() {
    let long = "x9".repeat(400);
    let messages = messages([("system", "S"), ("user", &long), ("assistant", "r"), ("user", "last")]);
    let mut body = json!({"messages": messages, "max_tokens": 1});
    let size = tokens(&CHATML, &body).len().to_string();
    CHATML.post(CHAT, &body).refused(400, &[&size, "300"]);
    body["truncate"] = json!(true);
    let reply = CHATML.post(CHAT, &body);
    assert_eq!(reply.header("x-dropped-messages"), Some("2"));
    assert_eq!(reply.ok()["usage"]["prompt_tokens"], tokens(&CHATML, &body).len());
    assert!(text(&CHATML, body).starts_with("<|im_start|>system\nS<|im_end|>\n<|im_start|>user\nlast"));
}

#[test]
fn a_text_model_refuses_an_image() {
    let image = json!([{"type": "image_url", "image_url": data_url(fixture("pictures/wide.png"))}]);
    let body = json!({"messages": [{"role": "user", "content": image}]});
    CHATML.post(CHAT, &body).refused(400, &["messages[0].content[0]", "does not support images"]);
}

#[test]
fn a_strict_template_just_works_with_one_bos() {
    let (_folder, file) = template_file("strict.jinja", STRICT);
    let server = Launch::model(fixture("tiny-mistral")).env("CHAT_TEMPLATE", file).start();
    let body =
        json!({"messages": messages([("system", "<s>"), ("user", "a"), ("user", "b")]), "max_tokens": 1});
    let tokens = tokens(&server, &body);
    assert_eq!(tokens.iter().filter(|token| token["id"] == tokens[0]["id"]).count(), 1);
    assert_eq!(server.post(CHAT, &body).ok()["usage"]["prompt_tokens"], tokens.len());
    assert_eq!(text(&server, body), "<s>[USER] <s>\n\na\n\nb</s>");
    let greeting = json!({"messages": messages([("assistant", "Hi"), ("user", "a")])});
    let padded = text(&server, greeting);
    assert!(padded.starts_with("<s>[USER] </s>") && padded.contains("Hi"), "{padded}");
}

#[test]
fn the_shorthand_equals_a_chunk_and_a_typed_marker_takes_no_image() {
    let server = Launch::model(fixture("tiny-idefics3")).start();
    let url = data_url(fixture("pictures/square.png"));
    let [before, after] = ["a<image>", "b"].map(|text| json!({"type": "text", "text": text}));
    let chunks = json!([before, {"type": "image_url", "image_url": url}, after]);
    let body = |content: Value| json!({"messages": [{"role": "user", "content": content}], "max_tokens": 1});
    let typed = tokens(&server, &body(chunks));
    assert_eq!(tokens(&server, &body(json!(format!("a<image>![]({url})b")))), typed);
    let plain = body(json!(format!("a![]({url})b")));
    assert_eq!(count(&typed, "<image>"), count(&tokens(&server, &plain), "<image>"));
    assert!(count(&typed, "<image>") > 1);
    assert_eq!(server.post(CHAT, &plain).ok()["usage"]["prompt_tokens"], tokens(&server, &plain).len());
}
