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
use futures_util::future::select_all;
use tengen_engine::{Engine, FailureCause};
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

/// Likewise, for any number of models.
pub(crate) struct Loaded {
    pub routes: Router,
    /// One for each model. The server ends when any fails.
    pub failure_causes: Vec<FailureCause>,
    pub max_input_tokens: usize,
    pub max_total_tokens: usize,
    /// A path and a body to try first.
    pub example: [&'static str; 2],
}

pub(crate) const CHAT_EXAMPLE: [&str; 2] =
    ["/v1/chat/completions", r#"{"messages":[{"role":"user","content":"Hello!"}],"max_tokens":64}"#];

impl From<Application> for Loaded {
    fn from(Application { routes, engine, max_input_tokens, max_total_tokens }: Application) -> Self {
        let failure_causes = vec![engine.failure_cause()];
        Self { routes, failure_causes, max_input_tokens, max_total_tokens, example: CHAT_EXAMPLE }
    }
}

impl Loaded {
    /// Ends every open request with `reason`.
    fn stop(&self, reason: &str) {
        self.failure_causes.iter().for_each(|cause| cause.set(reason.into()));
    }
}

/// Fails if the server could not start with these keys.
pub fn check_keys(options: &ServerOptions) -> anyhow::Result<()> {
    options.api_key.iter().try_for_each(|keys| keys::Keys::load(keys).map(drop))
}

/// Answers probes while `start` loads the model, then serves it until a signal or a failure.
pub(crate) async fn serve_dialects(
    options: &ServerOptions,
    dialects: Dialects,
    start: impl Future<Output = anyhow::Result<Loaded>>,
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
        announce(options, &url, started.elapsed(), application.example);
        let failures = application.failure_causes.iter().map(|cause| Box::pin(cause.wait()));
        tokio::select! {
            biased;
            (cause, ..) = select_all(failures) => {
                application.stop(&cause);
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

fn announce(options: &ServerOptions, url: &str, took: Duration, [path, body]: [&str; 2]) {
    let key = if options.api_key.is_some() { r#" -H "Authorization: Bearer $API_KEY""# } else { "" };

    tracing::info!("Ready at {url} after {:.2} s", took.as_secs_f64());
    tracing::info!("Try: curl {url}{path}{key} -H 'Content-Type: application/json' -d '{body}'");
}

/// Waits for a signal, then drains until the deadline or a second signal.
async fn stop_when_told(
    options: &ServerOptions,
    gate: &Gate,
    application: &Loaded,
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
        application.stop("the server is shutting down");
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
