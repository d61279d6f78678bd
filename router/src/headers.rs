//! The headers of a generated answer: TGI's account of the work, and what the prompt lost.

use std::fmt::Display;

use axum::http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

use crate::pipeline::Run;

pub const OMITTED_TOOLS: &str = "x-omitted-tools";
/// Proxies allow as little as 4 KiB for all headers.
const MAX_LIST_BYTES: usize = 1024;
const IN_LIST: &AsciiSet = &CONTROLS.add(b'%').add(b',');

/// Those that are known before the first token.
pub fn opening(run: &Run) -> HeaderMap {
    let mut headers = HeaderMap::new();
    let characters: usize = run.prompts.iter().map(|prompt| prompt.characters).sum();
    let dropped: usize = run.prompts.iter().map(|prompt| prompt.dropped).sum();
    set(&mut headers, "x-compute-type", &run.handle.pipeline().compute_type);
    set(&mut headers, "x-compute-characters", characters);
    set_losses(&mut headers, dropped, run.prompts.iter().map(|prompt| prompt.omitted).sum());
    set_list(&mut headers, "x-unenforced-keywords", &run.unenforced);
    set_list(&mut headers, OMITTED_TOOLS, &run.omitted_tools);
    headers
}

/// All of them, for a run that has finished.
pub fn closing(run: &Run) -> HeaderMap {
    let mut headers = opening(run);
    let (usage, total) = (&run.usage, run.handle.elapsed());
    set(&mut headers, "x-compute-time", total.as_secs_f64());
    set(&mut headers, "x-total-time", total.as_millis());
    set(&mut headers, "x-validation-time", usage.validation.as_millis());
    set(&mut headers, "x-queue-time", usage.queue.as_millis());
    set(&mut headers, "x-inference-time", usage.inference().as_millis());
    set(&mut headers, "x-time-per-token", usage.time_per_token().as_millis());
    set(&mut headers, "x-prompt-tokens", usage.prompt_tokens);
    set(&mut headers, "x-generated-tokens", usage.generated_tokens);
    headers
}

/// What was sent and is not in the prompt, if anything.
pub fn set_losses(headers: &mut HeaderMap, dropped_messages: usize, omitted_parts: usize) {
    for (name, count) in [("x-dropped-messages", dropped_messages), ("x-omitted-parts", omitted_parts)] {
        if count > 0 {
            set(headers, name, count);
        }
    }
}

/// The items hold a client's text.
pub fn set_list(headers: &mut HeaderMap, name: &'static str, items: &[String]) {
    let (mut shown, mut bytes) = (Vec::new(), 0);
    for item in items.iter().map(|item| utf8_percent_encode(item, IN_LIST).to_string()) {
        bytes += item.len() + ", ".len();
        if bytes > MAX_LIST_BYTES {
            shown.push(format!("and {} more", items.len() - shown.len()));
            break;
        }
        shown.push(item);
    }
    if !shown.is_empty() {
        set(headers, name, shown.join(", "));
    }
}

fn set(headers: &mut HeaderMap, name: &'static str, value: impl Display) {
    if let Ok(value) = HeaderValue::try_from(value.to_string()) {
        headers.insert(HeaderName::from_static(name), value);
    }
}
