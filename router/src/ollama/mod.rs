//! Ollama's routes.

pub mod catalog;
pub mod dialect;
pub mod embed;
mod message;
mod options;
mod reply;
mod request;

use axum::http::HeaderMap;
use axum::response::Response;
use serde_json::Value;

use self::dialect::DIALECT;
use self::reply::{Lines, OllamaResponse, ReplyOptions};
use self::request::{OllamaChatRequest, OllamaGenerateRequest, Task};
use crate::error::Result;
use crate::pipeline::{Request, RequestHandle};
use crate::{respond, streaming};

/// Answer a conversation
#[utoipa::path(
    post, path = "/api/chat", tag = "Ollama", operation_id = "ollama_chat", request_body = OllamaChatRequest,
    responses((status = 200, description = "One line for each piece, or one object if `stream` is false", content(
        (OllamaResponse = "application/x-ndjson"),
        (OllamaResponse = "application/json"),
    ))),
)]
pub async fn chat(handle: RequestHandle, body: Value) -> Result<Response> {
    let (task, wanted) = handle.read(|pipeline| request::parse_chat(body, pipeline)).await?;
    answer(handle, task, wanted).await
}

/// Answer one prompt
#[utoipa::path(
    post, path = "/api/generate", tag = "Ollama", operation_id = "ollama_generate", request_body = OllamaGenerateRequest,
    responses((status = 200, description = "One line for each piece, or one object if `stream` is false", content(
        (OllamaResponse = "application/x-ndjson"),
        (OllamaResponse = "application/json"),
    ))),
)]
pub async fn generate(handle: RequestHandle, body: Value) -> Result<Response> {
    let (task, wanted) = handle.read(|pipeline| request::parse_generate(body, pipeline)).await?;
    answer(handle, task, wanted).await.map_err(|mut error| {
        // The messages were made from the prompt, and the client knows nothing of them.
        if error.field.as_deref() == Some("messages") {
            error.field = Some("prompt".into());
        }
        error
    })
}

async fn answer(handle: RequestHandle, task: Task, wanted: ReplyOptions) -> Result<Response> {
    let run = match task {
        Task::Nothing(reason) => return Ok(respond::json(wanted.nothing(reason))),
        Task::Render(input, settings) => {
            let prompt = handle.inspect(input, settings).await?;
            handle.charge(prompt.text.len())?;
            let write = move |out: &mut respond::Writer| {
                let _holds_the_memory = handle;
                out.json(wanted.rendered(prompt));
            };
            return respond::written(HeaderMap::new(), 1, write).await;
        }
        Task::Generate(input, settings) => handle.start(Request { inputs: vec![input], settings }).await?,
    };
    if wanted.stream {
        return streaming::respond(&DIALECT, run, Lines::new(wanted)).await;
    }
    respond::collected(run, |mut answers, run, out| {
        out.json(Lines::new(wanted).whole(answers.swap_remove(0), run))
    })
    .await
}
