//! The OpenAPI document, made from the wire types, and the page that shows it.

use std::sync::LazyLock;

use axum::http::header;
use axum::response::{Html, IntoResponse};
use utoipa::OpenApi;
use utoipa::openapi::path::{HttpMethod, OperationBuilder};
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};
use utoipa::openapi::{Content, Ref, Response, ResponseBuilder};

use crate::dialects::dialect_of;
use crate::{anthropic, cohere, ollama, openai, responses, tei, tgi};

#[derive(OpenApi)]
#[openapi(
    info(title = "tengen", description = "Chat, embeddings and reranking, behind the APIs of OpenAI, Anthropic, TGI, Ollama, TEI and Cohere."),
    security((), ("api_key" = [])),
    components(schemas(openai::dialect::OpenAiError, anthropic::dialect::AnthropicError, tgi::dialect::TgiError, ollama::dialect::OllamaError)),
    paths(
        openai::chat,
        openai::completions,
        responses::create,
        anthropic::messages,
        anthropic::count_tokens,
        openai::embeddings::embeddings,
        openai::models,
        openai::model,
        tgi::root,
        tgi::generate,
        tgi::generate_stream,
        tgi::inspect::tokenize,
        tgi::inspect::chat_tokenize,
        tgi::inspect::info,
        tgi::cloud::invocations,
        tgi::cloud::vertex,
        ollama::chat,
        ollama::generate,
        ollama::embed::embed,
        ollama::embed::embeddings,
        ollama::catalog::tags,
        ollama::catalog::loaded,
        ollama::catalog::show,
        ollama::catalog::version,
        tei::embed,
        tei::rerank,
        cohere::rerank,
        cohere::rerank_v2,
    )
)]
struct Api;

/// The server answers these itself, before any route.
const PROBES: [(&str, &str, Option<&str>); 4] = [
    ("health", "Readiness", Some("Loading, draining or failed")),
    ("ping", "Readiness, for SageMaker", Some("Loading, draining or failed")),
    ("live", "Liveness", Some("A shard has died or hangs")),
    ("metrics", "Prometheus metrics", None),
];

static DOCUMENT: LazyLock<String> = LazyLock::new(|| {
    let mut api = Api::openapi();
    for (path, item) in &mut api.paths.paths {
        let Some(operation) = &mut item.post else { continue };
        let body = Content::new(Some(Ref::from_schema_name(dialect_of(path).error_schema)));
        let refusal = ResponseBuilder::new().description("The request is refused");
        operation.responses.responses.insert("4XX".into(), refusal.content("application/json", body).into());
    }
    for (name, summary, unhealthy) in PROBES {
        let mut probe =
            OperationBuilder::new().tag("Operations").operation_id(Some(name)).summary(Some(summary));
        probe = probe.response("200", Response::new("All is well"));
        if let Some(cause) = unhealthy {
            probe = probe.response("503", Response::new(cause));
        }
        api.paths.add_path_operation(format!("/{name}"), vec![HttpMethod::Get], probe);
    }
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    api.components.get_or_insert_default().add_security_scheme("api_key", bearer);
    api.to_json().unwrap_or_default()
});

pub async fn document() -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], DOCUMENT.as_str())
}

/// The page holds the document and all its own code, so it needs no other request.
pub async fn page() -> Html<String> {
    Html(include_str!("docs.html").replace("DOCUMENT", &DOCUMENT.replace('<', "\\u003c")))
}
