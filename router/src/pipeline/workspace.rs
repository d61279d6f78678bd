//! Bounds the memory in which bodies are parsed, rendered and tokenized. That is many times their own size.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::memory;

/// What a byte of a body and a JSON value may take, with all their copies.
const COPIES: usize = 7;
const VALUE_BYTES: usize = 512;
/// A body that needs no more than this never waits.
const FREE_BYTES: usize = 4 << 20;
/// Bodies that need up to half of the first pool use it. Larger ones use the second, or take all of it.
const POOL_BYTES: [usize; 2] = [128 << 20, 384 << 20];
/// The allocator would keep the memory of this many values.
const TRIM_VALUES: usize = 1 << 15;

pub struct Workspace([Arc<Semaphore>; 2]);

pub struct Room {
    permit: Option<OwnedSemaphorePermit>,
    values: usize,
}

/// What this many parsed values take beyond what any request may.
pub fn excess_bytes(values: usize) -> usize {
    (values * VALUE_BYTES).saturating_sub(FREE_BYTES)
}

impl Workspace {
    pub fn new() -> Self {
        Self(POOL_BYTES.map(|bytes| Arc::new(Semaphore::new(bytes))))
    }

    pub async fn room_for(&self, bytes: usize, values: usize) -> Room {
        let needed = bytes * COPIES + values * VALUE_BYTES;
        if needed <= FREE_BYTES {
            return Room { permit: None, values };
        }
        let pool = Arc::clone(&self.0[usize::from(needed > POOL_BYTES[0] / 2)]);
        Room { permit: pool.acquire_many_owned(needed.min(POOL_BYTES[1]) as u32).await.ok(), values }
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        if self.values >= TRIM_VALUES {
            memory::trim_and_drop(self.permit.take());
        }
    }
}
