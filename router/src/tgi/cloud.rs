//! The routes that SageMaker and Vertex AI call.

use axum::response::Response;
use futures_util::future::try_join_all;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;

use super::request::{self, Route};
use crate::error::{Error, Result};
use crate::numbers::Integer;
use crate::openai::{self, chat_request};
use crate::pipeline::{Answer, CacheSalt, Input, Pipeline, Request, RequestHandle, at_most};
use crate::{json, respond};

/// SageMaker: the body of `POST /`, of a chat or of a completion
#[utoipa::path(
    post, path = "/invocations", tag = "TGI",
    request_body(content = Object, example = json!({"inputs": "Hello", "parameters": {"max_new_tokens": 8}})),
    responses((status = 200, description = "What that body's own route answers")),
)]
pub async fn invocations(handle: RequestHandle, body: Value) -> Result<Response> {
    match ["inputs", "messages", "prompt"].map(|key| !body[key].is_null()) {
        [true, ..] => super::root(handle, body).await,
        [_, true, _] => openai::chat(handle, body).await,
        [.., true] => openai::completions(handle, body).await,
        _ => Err(Error::invalid("", "the body needs one of `inputs`, `messages` and `prompt`")),
    }
}

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"instances": [{"inputs": "Hello", "parameters": {"max_new_tokens": 8}}]}))]
struct VertexRequest {
    /// Each is the body of `/generate` or of a chat.
    #[schema(value_type = Vec<Object>)]
    instances: Vec<Value>,
    /// Orders the caller's own requests: lower goes first. 0 by default.
    priority: Option<Integer>,
    /// Only requests with the same salt share cached prompts.
    cache_salt: Option<CacheSalt>,
}

#[derive(Serialize, ToSchema)]
struct VertexResponse {
    predictions: Vec<String>,
}

/// Vertex AI: several requests, and the text of each answer
#[utoipa::path(
    post, path = "/vertex", tag = "TGI", request_body = VertexRequest,
    responses((status = 200, description = "One text for each instance", body = VertexResponse)),
)]
pub async fn vertex(handle: RequestHandle, body: Value) -> Result<Response> {
    let instances = handle.read(|pipeline| read_instances(body, pipeline)).await?;
    let (mut runs, body_memory) = (Vec::new(), handle.body_memory());
    for (index, (request, prefix)) in instances.into_iter().enumerate() {
        runs.push((handle.start(request).await.map_err(within(index))?, prefix));
    }
    drop(body_memory);
    let predictions = runs.into_iter().map(|(mut run, prefix)| async move {
        let mut answers = run.collect().await?;
        Answer::keep_best(&mut answers, 1);
        Ok::<_, Error>(prefix + &answers[0].reply.text)
    });
    let predictions = try_join_all(predictions).await?;
    let items = predictions.iter().map(String::len).sum();
    respond::document(handle, items, VertexResponse { predictions }).await
}

fn within(index: usize) -> impl Fn(Error) -> Error {
    move |error| error.at(format_args!("instances[{index}]"))
}

/// Each request, with what its prediction begins with.
fn read_instances(body: Value, pipeline: &Pipeline) -> Result<Vec<(Request, String)>> {
    let VertexRequest { instances, priority, cache_salt } = json::read(body)?;
    at_most("instances", instances.len(), pipeline.options.max_client_batch_size.get(), "instances")?;
    if instances.is_empty() {
        return Err(Error::invalid("instances", "is empty; send at least one"));
    }
    let read = |instance: Value| {
        if instance["messages"].is_null() {
            let (request, wanted) = request::parse(instance, Route::Generate, pipeline)?;
            return Ok((request, wanted.prefix));
        }
        let parsed = chat_request::parse(instance, &pipeline.options)?;
        if parsed.settings.choices > 1 || !parsed.chat.conversation.tools.is_empty() {
            let reason = "a prediction is one text; use /v1/chat/completions for n or tools";
            return Err(Error::invalid("", reason));
        }
        Ok((Request { inputs: vec![Input::Chat(parsed.chat)], settings: parsed.settings }, String::new()))
    };
    let read = |(index, instance)| {
        let (mut request, prefix) = read(instance).map_err(within(index))?;
        request.settings.set_sharing(priority, cache_salt);
        Ok((request, prefix))
    };
    instances.into_iter().enumerate().map(read).collect()
}
