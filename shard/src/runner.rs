//! What the gRPC server asks of a loaded model, whether that generates or embeds.

use std::fmt::Display;
use std::time::Duration;

use tengen_proto::{InfoResponse, StepRequest, StepResponse, WarmupRequest, WarmupResponse};

/// The router calls `Warmup` once all ranks have loaded, so they join within moments.
pub const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

pub trait Runner {
    fn info(&self) -> InfoResponse;

    /// Starts afresh: what an earlier router left behind is dropped.
    fn warm_up(&mut self, request: &WarmupRequest) -> Result<WarmupResponse, Fault>;

    fn step(&mut self, request: StepRequest, next: Next) -> Result<StepResponse, Fault>;
}

/// Why an RPC ends without its answer.
pub enum Fault {
    /// The request was refused, and none of it was run.
    Malformed(String),
    /// There has been no `Warmup`.
    NotWarmedUp,
    Stream(tonic::Status),
    Failed(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

pub fn malformed(reason: impl Display) -> Fault {
    Fault::Malformed(format!("{reason:#}"))
}

/// Waits for the stream's next request.
pub type Next<'a> = &'a mut dyn FnMut() -> Result<Option<StepRequest>, Fault>;
