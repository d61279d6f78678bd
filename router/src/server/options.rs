//! The flags of the HTTP server.

use std::convert::Infallible;
use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Duration;

use axum::http::HeaderValue;

/// Where the server listens, whom it answers, and how it stops.
#[derive(clap::Args, Clone, Debug)]
#[command(next_help_heading = "Server")]
pub struct ServerOptions {
    /// Address to listen on; `::` is all of IPv6 and IPv4
    #[arg(long, env, value_name = "HOST", default_value = "127.0.0.1")]
    pub hostname: String,

    /// Port to listen on; 0 takes a free one
    #[arg(long, short, env, default_value_t = 3000)]
    pub port: u16,

    #[command(flatten)]
    pub api_key: Option<KeyOptions>,

    /// Web origin that may call the server, or `*`; repeatable
    #[arg(long, env, value_name = "ORIGIN", value_delimiter = ',', value_parser = origin)]
    pub cors_allow_origin: Vec<HeaderValue>,

    /// Largest request body
    #[arg(long, env, value_name = "BYTES", default_value = "64000000")]
    pub payload_limit: NonZeroUsize,

    /// Open connections before further ones get 429
    #[arg(long, env, value_name = "N", default_value = "4096")]
    pub max_connections: NonZeroUsize,

    /// Hang up on a client that stops sending or reading
    #[arg(long, env, value_name = "SECONDS", value_parser = positive_seconds, default_value = "30")]
    pub client_timeout: Duration,

    /// Keep taking requests for this long after SIGTERM
    #[arg(long, env, value_name = "SECONDS", value_parser = seconds, default_value = "1")]
    pub drain_delay: Duration,

    /// Time for open requests to finish after SIGTERM
    #[arg(long, short, env, value_name = "SECONDS", value_parser = seconds, default_value = "90")]
    pub graceful_termination_timeout: Duration,

    /// OTLP/gRPC collector to send traces to
    #[arg(long, env, value_name = "URL", help_heading = "Observing")]
    pub otlp_endpoint: Option<String>,

    /// Service name in traces
    #[arg(long, env, value_name = "NAME", help_heading = "Observing")]
    #[arg(default_value = "text-generation-inference.router")]
    pub otlp_service_name: String,
}

/// Where the keys come from. With neither flag, requests need none.
#[derive(clap::Args, Clone, Debug)]
pub struct KeyOptions {
    /// Bearer token for every route but the probes and /metrics; repeatable, and each is a caller
    #[arg(long, env, value_name = "KEY", hide_env_values = true, allow_hyphen_values = true)]
    #[arg(value_parser = ApiKey::parse)]
    pub(super) api_key: Vec<ApiKey>,

    /// File of `name:key` lines, which is read again when it changes
    #[arg(long, env, value_name = "PATH")]
    pub(super) api_keys_file: Option<PathBuf>,
}

/// A secret that `Debug` does not show.
#[derive(Clone)]
pub struct ApiKey(pub(super) String);

impl ApiKey {
    /// Never fails, because clap would print the value. Secret files tend to end in a newline.
    fn parse(text: &str) -> Result<Self, Infallible> {
        Ok(Self(text.trim().into()))
    }
}

impl fmt::Debug for ApiKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("ApiKey(..)")
    }
}

fn origin(text: &str) -> Result<HeaderValue, &'static str> {
    let text = text.trim().trim_end_matches('/').to_ascii_lowercase();
    let is_origin = text.split_once("://").is_some_and(|(_, host)| !host.contains(['/', '*', ' ']));
    let value = HeaderValue::from_str(&text).ok().filter(|_| is_origin || text == "*");
    value.ok_or("expected `*` or an origin such as https://app.example.com")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.trim().parse().ok().filter(|seconds| (0.0..=1e9).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected a number of seconds")
}

pub(crate) fn positive_seconds(text: &str) -> Result<Duration, &'static str> {
    seconds(text).ok().filter(|time| !time.is_zero()).ok_or("expected a positive number of seconds")
}
