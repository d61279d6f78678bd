//! Runs a request's CPU work off the async threads, a bounded number of jobs at a time.

use std::sync::Arc;

use tokio::sync::Semaphore;

use crate::error::{Error, Result};

/// Bodies above this take turns among themselves, so that a chat never waits behind them.
const LARGE_BODY_BYTES: usize = 128 << 10;

pub struct Workers {
    small: Arc<Semaphore>,
    large: Arc<Semaphore>,
}

impl Workers {
    pub fn new(count: usize) -> Self {
        let permits = || Arc::new(Semaphore::new(count.min(Semaphore::MAX_PERMITS)));
        Self { small: permits(), large: permits() }
    }

    pub async fn run<T: Send + 'static>(
        &self,
        body_bytes: usize,
        work: impl FnOnce() -> Result<T> + Send + 'static,
    ) -> Result<T> {
        let permits = if body_bytes > LARGE_BODY_BYTES { &self.large } else { &self.small };
        let permit = Arc::clone(permits).acquire_owned().await;
        // The work keeps the permit, since it runs on even if the client hangs up.
        off_thread(move || (work(), permit).0).await
    }
}

/// A panic in `work` fails its own request and no other.
pub async fn off_thread<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.unwrap_or_else(|_| Err(Error::bug()))
}
