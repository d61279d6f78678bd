//! TGI's own routes.

pub mod cloud;
pub mod dialect;
pub mod inspect;
mod reply;
mod request;

use axum::response::Response;
use serde_json::Value;

use self::dialect::DIALECT;
use self::reply::{GenerateResponse, StreamResponse, TokenEncoder};
use self::request::{GenerateRequest, Route};
use crate::error::Result;
use crate::pipeline::{Answer, RequestHandle};
use crate::{respond, streaming};

/// Continue a raw prompt, streamed if `stream` is set
#[utoipa::path(
    post, path = "/", tag = "TGI", request_body = GenerateRequest,
    responses((status = 200, description = "A list of one answer, or one event a token", content(
        (Vec<GenerateResponse> = "application/json"),
        (StreamResponse = "text/event-stream"),
    ))),
)]
pub async fn root(handle: RequestHandle, body: Value) -> Result<Response> {
    answer(handle, body, Route::Root).await
}

/// Continue a raw prompt
#[utoipa::path(
    post, path = "/generate", tag = "TGI", request_body = GenerateRequest,
    responses((status = 200, description = "The answer", body = GenerateResponse)),
)]
pub async fn generate(handle: RequestHandle, body: Value) -> Result<Response> {
    answer(handle, body, Route::Generate).await
}

/// Continue a raw prompt, token by token
#[utoipa::path(
    post, path = "/generate_stream", tag = "TGI", request_body = GenerateRequest,
    responses((status = 200, description = "One event a token", body = StreamResponse, content_type = "text/event-stream")),
)]
pub async fn generate_stream(handle: RequestHandle, body: Value) -> Result<Response> {
    answer(handle, body, Route::Stream).await
}

async fn answer(handle: RequestHandle, body: Value, route: Route) -> Result<Response> {
    let (request, wanted) = handle.read(move |pipeline| request::parse(body, route, pipeline)).await?;
    let run = handle.start(request).await?;
    if wanted.stream {
        return streaming::respond(&DIALECT, run, TokenEncoder::new(wanted)).await;
    }
    respond::collected(run, move |mut answers, run, out| {
        let losers = Answer::keep_best(&mut answers, 1);
        match (route, GenerateResponse::new(&answers[0], &losers, &wanted, run)) {
            (Route::Root, answer) => out.json([answer]),
            (_, answer) => out.json(answer),
        }
    })
    .await
}
