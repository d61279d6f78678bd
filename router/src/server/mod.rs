//! Keeps the HTTP server through its life: loading, ready, then draining or failed. Knows no dialect.

mod access;
mod body;
mod connections;
mod gate;
mod key_file;
mod keys;
mod listen;
mod metrics;
mod options;
mod record;
mod socket;
mod traces;

use std::io;
use std::time::{Duration, Instant};

use anyhow::anyhow;
use axum::Router;
use tengen_engine::Engine;
use tokio::net::TcpListener;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::time::{sleep, timeout};

pub(crate) use self::body::BodyShare;
use self::connections::Connections;
use self::gate::{Gate, Phase};
pub use self::listen::listen;
pub use self::options::ServerOptions;
pub(crate) use self::options::positive_seconds;
pub use self::record::{Generated, RequestRecord};
use crate::dialect::Dialects;
pub use crate::serve;

/// After a failure, the time in which open requests get their errors and `/live` shows it.
const FAILURE_TIME: Duration = Duration::from_secs(1);
/// For finished responses to leave their sockets.
const FLUSH_TIME: Duration = Duration::from_secs(5);
/// For errors to do the same.
const ERROR_FLUSH_TIME: Duration = Duration::from_millis(500);

/// What is served once the model has loaded.
pub struct Application {
    pub routes: Router,
    pub engine: Engine,
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
}

/// Fails if the server could not start with these keys.
pub fn check_keys(options: &ServerOptions) -> anyhow::Result<()> {
    options.api_key.iter().try_for_each(|keys| keys::Keys::load(keys).map(drop))
}

/// Answers probes while `start` loads the model, then serves it until a signal or a failure.
pub(crate) async fn serve_dialects(
    options: &ServerOptions,
    dialects: Dialects,
    start: impl Future<Output = anyhow::Result<Application>>,
) -> anyhow::Result<()> {
    let started = Instant::now();
    let mut signals = Signals::new()?;
    let listeners = listen(options)?;
    let on_loopback = listeners
        .iter()
        .all(|listener| listener.local_addr().is_ok_and(|address| address.ip().is_loopback()));
    let gate = Gate::new(options, dialects, on_loopback)?;
    let connections = Connections::new(options, gate.routes());
    let url = listen::local_url(listeners[0].local_addr()?);
    for listener in listeners {
        tracing::info!("Listening on http://{}", listener.local_addr()?);
        tokio::spawn(connections.clone().accept(TcpListener::from_std(listener)?));
    }

    let outcome = async {
        let application = tokio::select! {
            application = start => application?,
            _ = signals.next() => return Ok(()),
        };
        gate.metrics.set_limits(application.max_input_tokens, application.max_total_tokens)?;
        gate.open(&application);
        announce(options, &url, started.elapsed());
        tokio::select! {
            biased;
            cause = application.engine.failed() => {
                sleep(FAILURE_TIME).await;
                Err(anyhow!(cause))
            }
            () = stop_when_told(options, &gate, &application, &connections, &mut signals) => Ok(()),
        }
    };
    let outcome = outcome.await;

    // Requests that still wait for the model, or for their error to be sent, get their answer.
    gate.phase.send_replace(match &outcome {
        Ok(()) => Phase::Draining,
        Err(cause) => Phase::Failed(cause.to_string()),
    });
    let _ = timeout(ERROR_FLUSH_TIME, connections.close()).await;
    if let Some(traces) = &gate.traces {
        traces.flush().await;
    }
    outcome
}

fn announce(options: &ServerOptions, url: &str, took: Duration) {
    let key = if options.api_key.is_some() { r#" -H "Authorization: Bearer $API_KEY""# } else { "" };
    let body = r#"{"messages":[{"role":"user","content":"Hello!"}],"max_tokens":64}"#;
    tracing::info!("Ready at {url} after {:.2} s", took.as_secs_f64());
    tracing::info!(
        "Try: curl {url}/v1/chat/completions{key} -H 'Content-Type: application/json' -d '{body}'"
    );
}

/// Waits for a signal, then drains until the deadline or a second signal.
async fn stop_when_told(
    options: &ServerOptions,
    gate: &Gate,
    application: &Application,
    connections: &Connections,
    signals: &mut Signals,
) {
    // Ctrl-C comes from a person at a terminal, with no load balancer to wait for.
    let delay =
        if signals.next().await == SignalKind::terminate() { options.drain_delay } else { Duration::ZERO };
    gate.phase.send_replace(Phase::Leaving(application.routes.clone()));
    tracing::info!("Draining {} open requests; a second signal stops at once", gate.requests.len());
    let drain = async {
        sleep(delay).await;
        gate.phase.send_replace(Phase::Draining);
        gate.requests.close();
        gate.requests.wait().await;
        let _ = timeout(FLUSH_TIME, connections.close()).await;
    };
    tokio::select! {
        _ = timeout(options.graceful_termination_timeout, drain) => {}
        _ = signals.next() => {}
    }
    if !gate.requests.is_empty() {
        tracing::warn!("Ending {} open requests early", gate.requests.len());
        application.engine.stop("the server is shutting down");
    }
}

/// The signals that ask a process to stop.
pub struct Signals {
    terminate: Signal,
    interrupt: Signal,
}

impl Signals {
    pub fn new() -> io::Result<Self> {
        Ok(Self { terminate: signal(SignalKind::terminate())?, interrupt: signal(SignalKind::interrupt())? })
    }

    pub async fn next(&mut self) -> SignalKind {
        tokio::select! {
            _ = self.terminate.recv() => SignalKind::terminate(),
            _ = self.interrupt.recv() => SignalKind::interrupt(),
        }
    }
}
