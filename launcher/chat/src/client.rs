//! Talks to a server's OpenAI routes.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use reqwest::{Method, RequestBuilder, StatusCode, Url};
use serde_json::Value;
use tokio::runtime::Runtime;

/// How long a server may take to accept a connection, and to name its model.
const TIMEOUT: Duration = Duration::from_secs(20);

pub(crate) struct Client {
    runtime: Runtime,
    http: reqwest::Client,
    base: String,
    api_key: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Closed,
    /// By Ctrl-C.
    Interrupted,
}

impl Client {
    /// `url` may lack its scheme, and may end in `/v1`.
    pub fn new(url: &str, api_key: Option<String>) -> Result<Self> {
        let full = if url.contains("://") { url.to_owned() } else { format!("http://{url}") };
        let base = full.trim_end_matches('/').trim_end_matches("/chat/completions").trim_end_matches("/v1");
        let parsed = Url::parse(base).ok().filter(|url| ["http", "https"].contains(&url.scheme()));
        let parsed = parsed.with_context(|| format!("--url {url:?} is not an http or https address"))?;

        // The runtime does not run while the user types, so idle connections are not kept.
        let mut http = reqwest::Client::builder().connect_timeout(TIMEOUT).pool_max_idle_per_host(0);
        if matches!(parsed.host_str(), Some("127.0.0.1" | "localhost" | "[::1]")) {
            http = http.no_proxy();
        }
        // Secret files tend to end in a newline.
        let api_key = api_key.map(|key| key.trim().to_owned()).filter(|key| !key.is_empty());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        Ok(Self { runtime, http: http.build()?, base: base.into(), api_key })
    }

    /// The name of the first model that the server lists.
    pub fn model(&self) -> Result<String> {
        self.runtime.block_on(async {
            let response = self.send(self.request(Method::GET, "models").timeout(TIMEOUT)).await?;
            let models: Value = response.json().await.unwrap_or_default();
            Ok(models["data"][0]["id"].as_str().unwrap_or("tengen").to_owned())
        })
    }

    /// Gives each chunk of the answer to `on_chunk`. Ctrl-C hangs up, which cancels the request.
    pub fn stream(&self, request: &Value, on_chunk: impl FnMut(&Value)) -> Result<Ending> {
        self.runtime.block_on(async {
            tokio::select! {
                biased;
                signal = tokio::signal::ctrl_c() => Ok(signal.map(|()| Ending::Interrupted)?),
                outcome = self.read_stream(request, on_chunk) => outcome.map(|()| Ending::Closed),
            }
        })
    }

    async fn read_stream(&self, request: &Value, mut on_chunk: impl FnMut(&Value)) -> Result<()> {
        let mut response = self.send(self.request(Method::POST, "chat/completions").json(request)).await?;
        let status = response.status();
        if !status.is_success() {
            let body = response.text().await.unwrap_or_default();
            let reason = serde_json::from_str(&body).ok().and_then(|body| error_message(&body));
            let reason = reason.unwrap_or_else(|| body.chars().take(300).collect());
            bail!("the server answered {status}: {reason}");
        }

        let mut pending = Vec::new();
        while let Some(bytes) = response.chunk().await.context("the connection broke")? {
            pending.extend_from_slice(&bytes);
            let whole = pending.iter().rposition(|byte| *byte == b'\n').map_or(0, |last| last + 1);
            for line in pending[..whole].split(|byte| *byte == b'\n') {
                let Some(data) = line.strip_prefix(b"data:").map(<[u8]>::trim_ascii) else { continue };
                if data == b"[DONE]" {
                    return Ok(());
                }
                let chunk = serde_json::from_slice(data).context("the server's stream is not JSON")?;
                if let Some(reason) = error_message(&chunk) {
                    bail!("the server failed: {reason}");
                }
                on_chunk(&chunk);
            }
            pending.drain(..whole);
        }
        Ok(())
    }

    fn request(&self, method: Method, route: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}/v1/{route}", self.base));
        match &self.api_key {
            Some(key) => request.bearer_auth(key),
            None => request,
        }
    }

    async fn send(&self, request: RequestBuilder) -> Result<reqwest::Response> {
        let response = request.send().await.map_err(|error| {
            let cause = anyhow::Error::from(error).root_cause().to_string();
            anyhow!("no answer from {} ({cause}); start a server, or give --url or --model-id", self.base)
        })?;
        if response.status() == StatusCode::UNAUTHORIZED {
            bail!("the server at {} answered 401: give its API key with --api-key or API_KEY", self.base);
        }
        Ok(response)
    }
}

/// The message of an error body, in OpenAI's form or TGI's.
fn error_message(body: &Value) -> Option<String> {
    let error = body.get("error").filter(|error| !error.is_null())?;
    Some(error["message"].as_str().or(error.as_str()).map_or_else(|| error.to_string(), str::to_owned))
}
