//! The one model served, described as Ollama describes its library.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::response::Response;
use serde::Serialize;
use serde_json::{Map, Value};
use utoipa::ToSchema;

use super::dialect::DIALECT;
use crate::error::Result;
use crate::pipeline::{Pipeline, at_most};
use crate::{json, respond};

/// Clients turn features on by Ollama's version, so they are given a recent one.
const API_VERSION: &str = "0.13.0";
/// Such a body is parsed on an async thread.
const MAX_SHOW_BYTES: usize = 16 << 10;
/// The model is never unloaded.
const NEVER: &str = "2318-01-01T00:00:00Z";

#[derive(Serialize, ToSchema)]
pub struct Library {
    models: Vec<Entry>,
}

#[derive(Serialize, ToSchema)]
struct Entry {
    name: String,
    model: String,
    modified_at: String,
    expires_at: &'static str,
    /// Bytes of weights on disk.
    size: u64,
    size_vram: u64,
    digest: String,
    context_length: usize,
    details: ModelDetails,
    capabilities: Vec<&'static str>,
}

#[derive(Serialize, ToSchema)]
struct ModelDetails {
    parent_model: &'static str,
    format: &'static str,
    family: String,
    families: Vec<String>,
    parameter_size: String,
    quantization_level: String,
    context_length: usize,
}

#[derive(Serialize, ToSchema)]
pub struct Description {
    template: String,
    modified_at: String,
    details: ModelDetails,
    /// Under GGUF's keys, such as `general.architecture`.
    #[schema(value_type = Object)]
    model_info: Map<String, Value>,
    capabilities: Vec<&'static str>,
}

#[derive(Serialize, ToSchema)]
pub struct Version {
    /// An Ollama release, for clients that turn features on by it.
    version: &'static str,
    tengen: &'static str,
}

fn details(pipeline: &Pipeline) -> ModelDetails {
    let shard = pipeline.engine.info();
    let parameters = shard.parameters as f64;
    ModelDetails {
        parent_model: "",
        format: if pipeline.model.is_gguf { "gguf" } else { "safetensors" },
        family: shard.model_type.clone(),
        families: vec![shard.model_type.clone()],
        parameter_size: match parameters {
            1e9.. => format!("{:.1}B", parameters / 1e9),
            1e6.. => format!("{:.2}M", parameters / 1e6),
            _ => format!("{:.0}K", parameters / 1e3),
        },
        quantization_level: shard.dtype.replace("float", "f").to_uppercase(),
        context_length: pipeline.max_total_tokens,
    }
}

/// Tools are always among them: a template that knows none gets them in its system text.
fn capabilities(pipeline: &Pipeline) -> Vec<&'static str> {
    let template = pipeline.renderer().capabilities();
    let optional =
        [("vision", pipeline.has_vision()), ("thinking", template.thinking), ("insert", template.insert)];
    let held = optional.into_iter().filter_map(|(name, held)| held.then_some(name));
    ["completion", "tools"].into_iter().chain(held).collect()
}

/// List the one model served, under each of its names
#[utoipa::path(get, path = "/api/tags", tag = "Ollama", responses((status = 200, description = "The list", body = Library)))]
pub async fn tags(State(pipeline): State<Arc<Pipeline>>) -> Json<Library> {
    let model = &pipeline.model;
    let entry = |name: &String| Entry {
        name: name.clone(),
        model: name.clone(),
        modified_at: model.modified.to_string(),
        expires_at: NEVER,
        size: model.size,
        size_vram: if pipeline.engine.info().weights_on_gpu { model.size } else { 0 },
        digest: model.digest.clone(),
        context_length: pipeline.max_total_tokens,
        details: details(&pipeline),
        capabilities: capabilities(&pipeline),
    };
    Json(Library { models: pipeline.options.names.all().iter().map(entry).collect() })
}

/// List the loaded model, which is the same
#[utoipa::path(get, path = "/api/ps", tag = "Ollama", responses((status = 200, description = "The list", body = Library)))]
pub async fn loaded(pipeline: State<Arc<Pipeline>>) -> Json<Library> {
    tags(pipeline).await
}

/// Describe the model
#[utoipa::path(
    post, path = "/api/show", tag = "Ollama", request_body(content = Object, example = json!({"model": "any"})),
    responses((status = 200, description = "The model served", body = Description)),
)]
pub async fn show(State(pipeline): State<Arc<Pipeline>>, body: Bytes) -> Response {
    let names = &pipeline.options.names;
    match names.is_strict().then(|| names.echo(asked_name(body)?.as_deref())) {
        Some(Err(error)) => DIALECT.refuse(&error),
        _ => respond::json(describe(&pipeline)),
    }
}

/// Older clients call the field `name`.
fn asked_name(body: Bytes) -> Result<Option<String>> {
    at_most("", body.len(), MAX_SHOW_BYTES, "bytes")?;
    let mut body = json::parse(&body)?;
    json::fold_keys(&mut body);
    let field = if body["model"].as_str().is_none_or(str::is_empty) && body["name"].is_string() {
        "name"
    } else {
        "model"
    };
    json::read(&body[field]).map_err(|error| error.at(field))
}

fn describe(pipeline: &Pipeline) -> Description {
    let (model, shard) = (&pipeline.model, pipeline.engine.info());
    let mut model_info = Map::new();
    model_info.insert("general.architecture".into(), shard.model_type.as_str().into());
    model_info.insert("general.basename".into(), model.id.rsplit('/').find(|name| !name.is_empty()).into());
    model_info.insert("general.parameter_count".into(), shard.parameters.into());
    let sizes = [
        ("context_length", Some(pipeline.max_total_tokens as u64)),
        ("embedding_length", model.hidden_size),
        ("block_count", model.layers),
        ("vocab_size", Some(shard.vocab_size.into())),
    ];
    let key = |name| format!("{}.{name}", shard.model_type);
    model_info.extend(sizes.into_iter().filter_map(|(name, size)| Some((key(name), size?.into()))));
    Description {
        template: pipeline.renderer().source(false).into(),
        modified_at: model.modified.to_string(),
        details: details(pipeline),
        model_info,
        capabilities: capabilities(pipeline),
    }
}

/// The versions
#[utoipa::path(get, path = "/api/version", tag = "Ollama", responses((status = 200, description = "Both", body = Version)))]
pub async fn version() -> Json<Version> {
    Json(Version { version: API_VERSION, tengen: env!("CARGO_PKG_VERSION") })
}
