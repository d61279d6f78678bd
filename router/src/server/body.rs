//! Reads request bodies, within bounds on each one's size and pace and on the memory of all.

use std::ops::RangeInclusive;
use std::sync::Arc;
use std::time::Duration;

use axum::body::{Body, Bytes, HttpBody};
use futures_util::StreamExt;
use tokio::sync::{Mutex, OwnedMutexGuard, OwnedSemaphorePermit, Semaphore};
use tokio::time::{Instant, timeout, timeout_at};

use super::ServerOptions;
use crate::error::{Error, Kind, Result};

/// The pool holds this many of the largest bodies.
const POOL_BODIES: usize = 3;
const POOL_BYTES: RangeInclusive<usize> = 32_000_000..=1_000_000_000;
/// What a body may take without drawing on the pool, so that large ones never hold up small ones.
const FREE_BYTES: usize = 64 << 10;
/// Roughly what a JSON value takes once it is parsed, however short its text.
const VALUE_BYTES: usize = 100;
const MIN_BYTES_PER_SECOND: f64 = 16_000.0;
const DISCARD_TIME: Duration = Duration::from_secs(10);

pub struct Bodies {
    limit: usize,
    client_timeout: Duration,
    /// A body takes permits as its bytes arrive, so a slow sender cannot reserve what it has not sent.
    pool: Arc<Semaphore>,
    /// Half-read bodies could fill the pool and wait for each other. One at a time may go past the pool.
    overflow: Arc<Mutex<()>>,
}

/// A body's share of memory, to keep for as long as it or its parsed form is around.
#[derive(Default)]
pub struct BodyShare {
    permits: Option<OwnedSemaphorePermit>,
    overflow: Option<OwnedMutexGuard<()>>,
}

impl Bodies {
    pub fn new(options: &ServerOptions) -> Self {
        crate::memory::map_large_blocks();
        let limit = options.payload_limit.get();
        let pool =
            Semaphore::new(limit.saturating_mul(POOL_BODIES).clamp(*POOL_BYTES.start(), *POOL_BYTES.end()));
        Self { limit, client_timeout: options.client_timeout, pool: pool.into(), overflow: Arc::default() }
    }

    pub fn check_size(&self, bytes: usize) -> Result<()> {
        if bytes <= self.limit {
            return Ok(());
        }
        let reason = format!("the body is over the limit of {} bytes (--payload-limit)", self.limit);
        Err(Error::new(Kind::TooLarge, reason))
    }

    pub async fn read(&self, body: &mut Body) -> Result<(Bytes, BodyShare)> {
        let too_slow = |_| Error::new(Kind::Timeout, "the body arrived too slowly (--client-timeout)");
        let mut chunks = http_body_util::BodyDataStream::new(body);
        let (mut bytes, mut values, mut share) = (Vec::new(), 0, BodyShare::default());
        let mut deadline = Instant::now() + self.client_timeout;
        while let Some(chunk) = timeout_at(deadline, chunks.next()).await.map_err(too_slow)? {
            let chunk =
                chunk.map_err(|error| Error::new(Kind::Invalid, format!("the body broke off: {error}")))?;
            let size = bytes.len() + chunk.len();
            self.check_size(size)?;
            values += chunk.iter().filter(|byte| matches!(byte, b',' | b'[' | b'{')).count();
            let arrived = Instant::now();
            self.grow(&mut share, size + (values * VALUE_BYTES).min(self.limit)).await?;
            bytes.extend_from_slice(&chunk);
            if size > FREE_BYTES {
                // Other connections have tokens to send.
                tokio::task::yield_now().await;
            }

            // Each chunk extends the deadline, and waiting for memory is not the client's fault.
            let extension = Duration::from_secs_f64(chunk.len() as f64 / MIN_BYTES_PER_SECOND);
            deadline = (deadline + extension + arrived.elapsed()).min(Instant::now() + self.client_timeout);
        }
        Ok((bytes.into(), share))
    }

    async fn grow(&self, share: &mut BodyShare, total: usize) -> Result<()> {
        let missing = total
            .saturating_sub(FREE_BYTES + share.permits.as_ref().map_or(0, OwnedSemaphorePermit::num_permits));
        if missing == 0 || share.overflow.is_some() {
            return Ok(());
        }
        let permits = Arc::clone(&self.pool).acquire_many_owned(u32::try_from(missing).unwrap_or(u32::MAX));
        tokio::select! {
            biased;
            Ok(more) = permits => match &mut share.permits {
                Some(permits) => permits.merge(more),
                None => share.permits = Some(more),
            },
            overflow = timeout(self.client_timeout, Arc::clone(&self.overflow).lock_owned()) => {
                let full = |_| Error::new(Kind::Overloaded, "too many large requests are open; try again");
                share.overflow = Some(overflow.map_err(full)?);
            }
        }
        Ok(())
    }
}

/// Reads away the rest of a refused body. Closing on unread bytes would reset the connection, and
/// the client would see that in place of the refusal.
pub fn discard(body: Body, refusal: Error) -> Error {
    if !body.is_end_stream() {
        let mut chunks = body.into_data_stream();
        tokio::spawn(timeout(DISCARD_TIME, async move { while let Some(Ok(_)) = chunks.next().await {} }));
    }
    refusal
}
