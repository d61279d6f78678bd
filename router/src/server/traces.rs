//! Sends a span for each request to an OpenTelemetry collector.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context as _, ensure};
use axum::http::HeaderMap;
use opentelemetry::Context;
use opentelemetry::propagation::TextMapPropagator;
use opentelemetry::trace::{SpanBuilder, SpanKind, TracerProvider};
use opentelemetry_otlp::{SpanExporter, WithExportConfig};
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::propagation::TraceContextPropagator;
use opentelemetry_sdk::trace::{SdkTracer, SdkTracerProvider, Span};

use super::ServerOptions;

const FLUSH_TIME: Duration = Duration::from_secs(1);

pub struct Traces {
    provider: SdkTracerProvider,
    tracer: SdkTracer,
}

impl Traces {
    /// Connects only when there is something to send, so a missing collector holds nothing up.
    pub fn new(options: &ServerOptions) -> anyhow::Result<Option<Self>> {
        let Some(endpoint) = &options.otlp_endpoint else { return Ok(None) };
        let url = if endpoint.contains("://") { endpoint.clone() } else { format!("http://{endpoint}") };
        ensure!(
            url.starts_with("http://"),
            "--otlp-endpoint must be a collector's plain http:// gRPC address"
        );
        let exporter =
            SpanExporter::builder().with_tonic().with_endpoint(url).build().context("--otlp-endpoint")?;
        let resource = Resource::builder().with_service_name(options.otlp_service_name.clone()).build();
        let provider =
            SdkTracerProvider::builder().with_resource(resource).with_batch_exporter(exporter).build();
        Ok(Some(Self { tracer: provider.tracer("tengen"), provider }))
    }

    /// Continues the trace that `traceparent` names, or starts one.
    pub fn start(&self, name: String, headers: &HeaderMap) -> Span {
        let header = |name: &str| Some((name.to_owned(), headers.get(name)?.to_str().ok()?.to_owned()));
        let carrier: HashMap<_, _> = ["traceparent", "tracestate"].into_iter().filter_map(header).collect();
        let parent = TraceContextPropagator::new().extract_with_context(&Context::new(), &carrier);
        SpanBuilder::from_name(name).with_kind(SpanKind::Server).start_with_context(&self.tracer, &parent)
    }

    pub async fn flush(&self) {
        let provider = self.provider.clone();
        let flushed = tokio::task::spawn_blocking(move || provider.shutdown_with_timeout(FLUSH_TIME)).await;
        if let Ok(Err(error)) = flushed {
            tracing::warn!("The last traces were not sent: {error}");
        }
    }
}
