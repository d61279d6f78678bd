//! The models and adapters served, described as Ollama describes its library.

use std::sync::Arc;

use axum::Json;
use axum::body::Bytes;
use axum::extract::State;
use axum::response::Response;
use serde::Serialize;
use serde_json::{Map, Value};
use tengen_model::Task;
use utoipa::ToSchema;

use super::dialect::DIALECT;
use crate::catalog::{Catalog, Facts, Listing};
use crate::error::Result;
use crate::pipeline::at_most;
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
    parent_model: String,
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

fn details(Listing { parent, facts, .. }: &Listing) -> ModelDetails {
    let shard = &facts.shard;
    let parameters = shard.parameters as f64;
    ModelDetails {
        parent_model: parent.clone().unwrap_or_default(),
        format: if facts.model.is_gguf { "gguf" } else { "safetensors" },
        family: shard.model_type.clone(),
        families: vec![shard.model_type.clone()],
        parameter_size: match parameters {
            1e9.. => format!("{:.1}B", parameters / 1e9),
            1e6.. => format!("{:.2}M", parameters / 1e6),
            _ => format!("{:.0}K", parameters / 1e3),
        },
        quantization_level: shard.dtype.replace("float", "f").to_uppercase(),
        context_length: facts.max_total_tokens,
    }
}

/// A model that generates always has tools: a template that knows none gets them in its system text.
fn capabilities(facts: &Facts) -> Vec<&'static str> {
    let own = match facts.task {
        Task::Generate => &["completion", "tools"][..],
        Task::Embed => &["embedding"],
        Task::Rerank => &["rerank"],
    };
    let optional = [("vision", facts.sees), ("thinking", facts.thinks), ("insert", facts.inserts)];
    own.iter().copied().chain(optional.into_iter().filter_map(|(name, held)| held.then_some(name))).collect()
}

/// List the models and adapters, under each of their names
#[utoipa::path(get, path = "/api/tags", tag = "Ollama", responses((status = 200, description = "The list", body = Library)))]
pub async fn tags(State(catalog): State<Arc<Catalog>>) -> Json<Library> {
    let entry = |listing: &Listing| {
        let (name, facts @ Facts { model, .. }) = (&listing.name, &*listing.facts);
        // Clients take equal digests for one model under two names.
        let digest =
            listing.parent.as_ref().map(|_| blake3::hash(format!("{} {name}", model.digest).as_bytes()));
        Entry {
            name: name.clone(),
            model: name.clone(),
            modified_at: model.modified.to_string(),
            expires_at: NEVER,
            size: model.size,
            size_vram: if facts.shard.weights_on_gpu { model.size } else { 0 },
            digest: digest.map_or_else(|| model.digest.clone(), |digest| digest.to_string()),
            context_length: facts.max_total_tokens,
            details: details(listing),
            capabilities: capabilities(facts),
        }
    };
    Json(Library { models: catalog.listings.iter().map(entry).collect() })
}

/// List the loaded models, which are the same
#[utoipa::path(get, path = "/api/ps", tag = "Ollama", responses((status = 200, description = "The list", body = Library)))]
pub async fn loaded(catalog: State<Arc<Catalog>>) -> Json<Library> {
    tags(catalog).await
}

/// Describe a model
#[utoipa::path(
    post, path = "/api/show", tag = "Ollama", request_body(content = Object, example = json!({"model": "any"})),
    responses((status = 200, description = "The model served", body = Description)),
)]
pub async fn show(State(catalog): State<Arc<Catalog>>, body: Bytes) -> Response {
    let names = &catalog.options.names;
    let asked = asked_name(body).and_then(|name| names.echo(name.as_deref()));
    // Unless names are strict, any body gets a model.
    let asked = asked.or_else(|error| if names.is_strict() { Err(error) } else { Ok(String::new()) });
    match asked.and_then(|name| catalog.find(&name)) {
        Ok(listing) => respond::json(describe(listing)),
        Err(error) => DIALECT.refuse(&error),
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

fn describe(listing: &Listing) -> Description {
    let facts @ Facts { model, shard, .. } = &*listing.facts;
    let mut model_info = Map::new();
    model_info.insert("general.architecture".into(), shard.model_type.as_str().into());
    model_info.insert("general.basename".into(), model.id.rsplit('/').find(|name| !name.is_empty()).into());
    model_info.insert("general.parameter_count".into(), shard.parameters.into());
    let vector = shard.embedding.filter(|_| facts.task == Task::Embed);
    let sizes = [
        ("context_length", Some(facts.max_total_tokens as u64)),
        ("embedding_length", vector.map(|vector| vector.dimensions.into()).or(model.hidden_size)),
        ("block_count", model.layers),
        ("vocab_size", Some(shard.vocab_size.into())),
    ];
    let key = |name| format!("{}.{name}", shard.model_type);
    model_info.extend(sizes.into_iter().filter_map(|(name, size)| Some((key(name), size?.into()))));
    Description {
        template: facts.template.clone(),
        modified_at: model.modified.to_string(),
        details: details(listing),
        model_info,
        capabilities: capabilities(facts),
    }
}

/// The versions
#[utoipa::path(get, path = "/api/version", tag = "Ollama", responses((status = 200, description = "Both", body = Version)))]
pub async fn version() -> Json<Version> {
    Json(Version { version: API_VERSION, tengen: env!("CARGO_PKG_VERSION") })
}
