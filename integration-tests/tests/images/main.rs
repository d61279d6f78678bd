//! Pictures, through the real server and tiny vision models.

mod budgets;
mod caching;
mod exactness;
mod fetching;
mod messages;
mod references;

use std::{io::Cursor, sync::LazyLock};

use base64::{Engine, prelude::BASE64_STANDARD};
use image::{ImageFormat, Rgb, RgbImage};
use serde_json::{Value, json};
use tengen_integration_tests::{Client, Launch, Server, data_url, fixture};

const CHAT: &str = "/v1/chat/completions";

/// A checkpoint for each of Qwen's and Gemma's towers and decoders.
const TOWERS: [&str; 8] = [
    "tiny-qwen2-5-vl",
    "tiny-qwen3-vl",
    "tiny-qwen3-vl-moe",
    "tiny-qwen3-5-vl",
    "tiny-qwen3-5-moe-vl",
    "tiny-gemma3-vl",
    "tiny-gemma4-vl",
    "tiny-gemma4-vl-bidirectional",
];

/// With every flag at its default.
static SERVER: LazyLock<Server> = LazyLock::new(|| idefics().start());

fn idefics() -> Launch {
    Launch::model(fixture("tiny-idefics3"))
}

/// `wide`, `tall` or `square`, as a data URL.
fn picture(name: &str) -> String {
    data_url(fixture(&format!("pictures/{name}.png")))
}

/// A picture that differs for each `seed`.
fn drawn(seed: u8, width: u32, height: u32) -> RgbImage {
    RgbImage::from_fn(width, height, |x, y| Rgb([seed.wrapping_mul(67), (x * 9) as u8, (y * 5) as u8]))
}

fn file(picture: &RgbImage, format: ImageFormat) -> Vec<u8> {
    let mut file = Cursor::new(Vec::new());
    picture.write_to(&mut file, format).unwrap();
    file.into_inner()
}

/// Declared as PNG, whatever it is.
fn inline(file: &[u8]) -> String {
    format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file))
}

fn text(text: &str) -> Value {
    json!({"type": "text", "text": text})
}

fn image(url: &str) -> Value {
    json!({"type": "image_url", "image_url": {"url": url}})
}

fn chat(content: Value) -> Value {
    json!({"messages": [{"role": "user", "content": content}], "max_tokens": 6, "temperature": 0, "logprobs": true})
}

fn question(url: &str) -> Value {
    chat(json!([text("Whats in this image?"), image(url)]))
}

/// The prompt's size, the text and every logprob: equal only if the model saw the same.
#[track_caller]
fn answer(server: &Client, body: &Value) -> (Value, Value) {
    let reply = server.post(CHAT, body).ok();
    assert!(reply["choices"][0]["logprobs"]["content"][0]["logprob"].is_number(), "{reply}");
    (reply["usage"]["prompt_tokens"].clone(), reply["choices"].clone())
}
