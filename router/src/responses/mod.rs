//! OpenAI's Responses API, without its stored history.

mod events;
mod items;
mod reply;
mod request;
mod sealed;
mod tools;

use axum::response::Response;
use serde_json::Value;

use self::events::{ResponseEncoder, ResponseEvent};
pub use self::items::NO_HISTORY;
use self::reply::ResponseObject;
use self::request::{ParsedResponses, ResponsesRequest};
use crate::blocks::Blocks;
use crate::dialect::{Dialect, SERVER_SENT_EVENTS};
use crate::error::Result;
use crate::pipeline::{Input, Request, RequestHandle};
use crate::{openai, streaming};

pub const DIALECT: Dialect = Dialect { framing: SERVER_SENT_EVENTS, ..openai::dialect::DIALECT };

/// Answer a list of items
#[utoipa::path(
    post, path = "/v1/responses", tag = "OpenAI", operation_id = "responses", request_body = ResponsesRequest,
    responses((status = 200, description = "The answer, or with `stream` its events", content(
        (ResponseObject = "application/json"),
        (ResponseEvent = "text/event-stream"),
    ))),
)]
pub async fn create(handle: RequestHandle, body: Value) -> Result<Response> {
    let ParsedResponses { chat, settings, header, offer, unenforced, omitted_items } =
        handle.read(|pipeline| request::parse(body, &pipeline.options)).await?;
    let (streamed, blocks) = (settings.streamed, Blocks::with_logprobs(header.wants_logprobs));
    let started = handle.start(Request { inputs: vec![Input::Chat(chat)], settings }).await;
    let mut run = started.map_err(|error| offer.locate(error).renamed("messages", "input"))?;
    run.omitted_tools = offer.omitted;
    run.unenforced.extend(unenforced);
    run.prompts.iter_mut().for_each(|prompt| prompt.omitted += omitted_items);
    if streamed {
        return streaming::respond(&DIALECT, run, ResponseEncoder::new(header, blocks)).await;
    }
    blocks.respond(run, move |blocks, run, out| out.json(header.response(blocks, None, run))).await
}
