//! Sends one streamed chat request, and notes when each piece of text arrives.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use reqwest::{Method, RequestBuilder};
use serde::Serialize;
use serde_json::{Value, json};

use crate::options::{Options, Requests, Target};

const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const QUOTED_CHARACTERS: usize = 300;

#[derive(Clone, Copy)]
pub enum Length {
    AtMost(usize),
    /// Holds only if the server honours `ignore_eos`.
    Exactly(usize),
}

pub type Outcomes = Vec<Result<Exchange>>;

/// The reply to one request, and its timing.
#[derive(Default)]
pub struct Exchange {
    /// How long after the request each piece came. A reply with no text counts as one piece at its end.
    pieces: Vec<Duration>,
    pub text: String,
    pub output_tokens: u64,
    usage: Value,
    finished: bool,
}

impl Exchange {
    pub fn first_token(&self) -> Duration {
        self.pieces[0]
    }

    pub fn gaps(&self) -> impl Iterator<Item = Duration> {
        self.pieces.array_windows().map(|[earlier, later]| *later - *earlier)
    }

    pub fn prompt_tokens(&self) -> Option<u64> {
        self.usage["prompt_tokens"].as_u64()
    }

    pub fn cached_tokens(&self) -> Option<u64> {
        self.usage["prompt_tokens_details"]["cached_tokens"].as_u64()
    }

    fn read(&mut self, line: &str, elapsed: Duration) -> Result<()> {
        let Some(data) = line.strip_prefix("data:").map(str::trim).filter(|data| !data.is_empty()) else {
            return Ok(());
        };
        if data == "[DONE]" {
            self.finished = true;
            return Ok(());
        }
        let mut event: Value =
            serde_json::from_str(data).with_context(|| format!("bad event {}", quote(data)))?;
        ensure!(event["error"].is_null(), "the stream ended with {}", quote(&event["error"].to_string()));
        let (choice, delta) = (&event["choices"][0], &event["choices"][0]["delta"]);
        let text = |field: &str| delta[field].as_str().unwrap_or_default();
        if ["content", "reasoning_content", "reasoning"].iter().any(|field| !text(field).is_empty()) {
            self.pieces.push(elapsed);
            self.text += text("content");
        }
        self.finished |= choice["finish_reason"].is_string();
        if event["usage"].is_object() {
            self.usage = event["usage"].take();
        }
        Ok(())
    }
}

#[derive(Clone, Serialize)]
pub struct Server {
    pub name: String,
    url: String,
    model: String,
    #[serde(skip)]
    http: reqwest::Client,
    #[serde(skip)]
    requests: Requests,
}

impl Server {
    /// Finds the model, and has it answer once, so that no round pays for loading it.
    pub async fn connect(target: &Target, options: &Options) -> Result<Self> {
        #[expect(deprecated, reason = "ring builds with only a C compiler")]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let requests = options.requests.clone();
        let timeout = Duration::from_secs(requests.timeout.into());
        let mut http = reqwest::Client::builder().connect_timeout(CONNECT_TIMEOUT).timeout(timeout);
        if target.base.starts_with("http://") {
            // Plain HTTP must work on a machine with no certificates, and a proxy would be measured too.
            http = http.tls_certs_only([]).no_proxy();
        }
        let (name, url) = (target.name.clone(), target.base.clone());
        let mut server = Self { name, url, model: String::new(), http: http.build()?, requests };
        server.model = match &target.model {
            Some(model) => model.clone(),
            None => server.first_model().await.unwrap_or_else(|| "tgi".into()),
        };
        let hello = server.chat(&[json!({"role": "user", "content": "Hello."})], Length::AtMost(4)).await;
        hello.with_context(|| format!("{} does not answer at {}", server.name, server.url))?;
        Ok(server)
    }

    pub async fn chat(&self, messages: &[Value], length: Length) -> Result<Exchange> {
        self.watch_chat(messages, length, |_| {}).await
    }

    /// Calls `on_piece` with the number of pieces so far.
    pub async fn watch_chat(
        &self,
        messages: &[Value],
        length: Length,
        mut on_piece: impl FnMut(usize),
    ) -> Result<Exchange> {
        let request = self.request(Method::POST, "chat/completions").json(&self.body(messages, length));
        let sent = Instant::now();
        let mut response = request.send().await.map_err(reqwest::Error::without_url)?;
        let status = response.status();
        if !status.is_success() {
            bail!("{status}: {}", quote(&response.text().await.unwrap_or_default()));
        }
        let (mut reply, mut unread) = (Exchange::default(), Vec::new());
        while let Some(bytes) = response.chunk().await.context("the stream was cut")? {
            let elapsed = sent.elapsed();
            unread.extend_from_slice(&bytes);
            let whole = unread.iter().rposition(|&byte| byte == b'\n').map_or(0, |newline| newline + 1);
            for line in String::from_utf8_lossy(&unread[..whole]).lines() {
                reply.read(line, elapsed)?;
            }
            unread.drain(..whole);
            on_piece(reply.pieces.len());
        }
        reply.read(&String::from_utf8_lossy(&unread), sent.elapsed())?;
        ensure!(reply.finished, "the reply is not a finished stream of server-sent events");
        reply.output_tokens = reply.usage["completion_tokens"].as_u64().unwrap_or(reply.pieces.len() as u64);
        if reply.pieces.is_empty() {
            reply.pieces.push(sent.elapsed());
        }
        Ok(reply)
    }

    fn body(&self, messages: &[Value], length: Length) -> Value {
        let (Length::AtMost(max_tokens) | Length::Exactly(max_tokens)) = length;
        let mut body = json!({
            "model": self.model,
            "messages": messages,
            "max_tokens": max_tokens,
            "temperature": self.requests.temperature,
            "stream": true,
            "stream_options": {"include_usage": true},
        });
        if let Some(top_p) = self.requests.top_p {
            body["top_p"] = top_p.into();
        }
        if self.requests.temperature > 0.0 {
            // The warm pass of a conversation must get the same replies as the cold one.
            body["seed"] = 1.into();
        }
        if self.requests.ignore_eos && matches!(length, Length::Exactly(_)) {
            body["ignore_eos"] = true.into();
        }
        body
    }

    async fn first_model(&self) -> Option<String> {
        let models: Value = self.request(Method::GET, "models").send().await.ok()?.json().await.ok()?;
        Some(models["data"][0]["id"].as_str()?.into())
    }

    fn request(&self, method: Method, path: &str) -> RequestBuilder {
        let request = self.http.request(method, format!("{}/{path}", self.url));
        match &self.requests.api_key {
            Some(key) => request.bearer_auth(key),
            None => request,
        }
    }
}

fn quote(text: &str) -> String {
    text.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(QUOTED_CHARACTERS).collect()
}
