//! Anthropic's Messages API.

mod content;
pub mod dialect;
mod reply;
mod request;

use axum::http::HeaderMap;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use serde_json::Value;
use utoipa::ToSchema;

use self::dialect::DIALECT;
use self::reply::{Message, MessageEncoder, MessageEvent, MessageHeader};
use self::request::{MessagesRequest, ParsedMessages};
use crate::blocks::Blocks;
use crate::error::Result;
use crate::pipeline::{Input, Purpose, Request, RequestHandle};
use crate::{headers, respond, streaming};

/// Answer a conversation
#[utoipa::path(
    post, path = "/v1/messages", tag = "Anthropic", request_body = MessagesRequest,
    responses((status = 200, description = "The answer, or with `stream` its events", content(
        (Message = "application/json"),
        (MessageEvent = "text/event-stream"),
    ))),
)]
pub async fn messages(handle: RequestHandle, body: Value) -> Result<Response> {
    let ParsedMessages { chat, settings, delivery, tools, omitted_blocks } =
        handle.read(|pipeline| request::parse(body, Purpose::Generate, &pipeline.options)).await?;
    let header = MessageHeader::new(delivery.model, settings.length);
    let started = handle.start(Request { inputs: vec![Input::Chat(chat)], settings }).await;
    let mut run = started.map_err(|error| tools.locate(error))?;
    run.omitted_tools = tools.omitted;
    run.prompts.iter_mut().for_each(|prompt| prompt.omitted += omitted_blocks);
    if delivery.stream {
        return streaming::respond(&DIALECT, run, MessageEncoder::new(header)).await;
    }
    Blocks::default().respond(run, move |blocks, run, out| out.json(header.message(blocks, run))).await
}

#[derive(Serialize, ToSchema)]
struct TokenCount {
    input_tokens: usize,
}

/// Count the tokens of a conversation
#[utoipa::path(
    post, path = "/v1/messages/count_tokens", tag = "Anthropic", request_body = MessagesRequest,
    responses((status = 200, description = "The size of the prompt that it would run", body = TokenCount)),
)]
pub async fn count_tokens(handle: RequestHandle, body: Value) -> Result<Response> {
    let ParsedMessages { chat, settings, tools, omitted_blocks, .. } =
        handle.read(|pipeline| request::parse(body, Purpose::Inspect, &pipeline.options)).await?;
    let prompt = handle.inspect(Input::Chat(chat), settings).await.map_err(|error| tools.locate(error))?;
    let mut losses = HeaderMap::new();
    headers::set_losses(&mut losses, prompt.dropped, prompt.omitted + omitted_blocks);
    headers::set_list(&mut losses, headers::OMITTED_TOOLS, &tools.omitted);
    Ok((losses, respond::json(TokenCount { input_tokens: prompt.tokens.len() })).into_response())
}
