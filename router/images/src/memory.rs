//! Bounds the memory of downloads and tiles, and keeps recent tiles in what is left of it.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use bytes::Bytes;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::{ImageError, PreparedImage};

/// Tiles kept for follow-up questions, which send their pictures again.
const CACHE_BYTES: usize = 128 << 20;

/// A hash of a picture's file and the detail that it was tiled at.
pub type FileKey = blake3::Hash;

pub struct Memory {
    free: Arc<Semaphore>,
    /// Least recently used first.
    recent: Mutex<VecDeque<(FileKey, PreparedImage)>>,
}

/// Bytes that count against the bound until they are dropped.
#[derive(Default)]
pub struct Counted {
    bytes: Vec<u8>,
    permit: Option<OwnedSemaphorePermit>,
}

impl AsRef<[u8]> for Counted {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Memory {
    pub fn new(bytes: usize) -> Self {
        let free = Arc::new(Semaphore::new(bytes.min(Semaphore::MAX_PERMITS)));
        Self { free, recent: Mutex::default() }
    }

    pub fn append(&self, buffer: &mut Counted, more: &[u8]) -> Result<(), ImageError> {
        let permit = self.reserve(more.len())?;
        match &mut buffer.permit {
            Some(held) => held.merge(permit),
            None => buffer.permit = Some(permit),
        }
        buffer.bytes.extend_from_slice(more);
        Ok(())
    }

    pub fn hold(&self, bytes: Vec<u8>) -> Result<Bytes, ImageError> {
        let permit = Some(self.reserve(bytes.len())?);
        Ok(Bytes::from_owner(Counted { bytes, permit }))
    }

    pub fn recall(&self, key: FileKey) -> Option<PreparedImage> {
        let mut recent = self.recent();
        let place = recent.iter().position(|(other, _)| *other == key)?;
        let (_, image) = recent.remove(place)?;
        recent.push_back((key, image.clone()));
        Some(image)
    }

    pub fn remember(&self, key: FileKey, image: PreparedImage) {
        let mut recent = self.recent();
        recent.retain(|(other, _)| *other != key);
        recent.push_back((key, image));
        let mut total: usize = recent.iter().map(|(_, image)| image.chunk.pixels.len()).sum();
        while total > CACHE_BYTES
            && let Some((_, oldest)) = recent.pop_front()
        {
            total -= oldest.chunk.pixels.len();
        }
    }

    /// Never waits, since requests that each hold some of their pictures could deadlock.
    fn reserve(&self, bytes: usize) -> Result<OwnedSemaphorePermit, ImageError> {
        let bytes = u32::try_from(bytes).map_err(|_| ImageError::Busy)?;
        loop {
            if let Ok(permit) = self.free.clone().try_acquire_many_owned(bytes) {
                return Ok(permit);
            }
            self.recent().pop_front().ok_or(ImageError::Busy)?;
        }
    }

    fn recent(&self) -> MutexGuard<'_, VecDeque<(FileKey, PreparedImage)>> {
        self.recent.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[cfg(test)]
mod tests {
    use tengen_proto::ImageChunk;

    use super::*;

    fn remember(memory: &Memory, name: &str, bytes: usize) -> FileKey {
        let chunk = ImageChunk { pixels: memory.hold(vec![0; bytes]).unwrap(), ..ImageChunk::default() };
        let key = blake3::hash(name.as_bytes());
        memory.remember(key, PreparedImage { hash: [0; 32], chunk, expansion: String::new() });
        key
    }

    #[test]
    fn the_cache_gives_way_and_requests_do_not() {
        let memory = Memory::new(100);
        let key = remember(&memory, "a", 60);
        let held = memory.hold(vec![0; 70]).unwrap();
        assert!(memory.recall(key).is_none());
        assert!(matches!(memory.append(&mut Counted::default(), &[0; 31]), Err(ImageError::Busy)));
        drop(held);
        assert!(memory.hold(vec![0; 100]).is_ok());
    }

    #[test]
    fn the_least_recently_used_tiles_go_first() {
        let memory = Memory::new(usize::MAX);
        let [first, second] = ["a", "b"].map(|name| remember(&memory, name, CACHE_BYTES / 2));
        assert!(memory.recall(first).is_some());
        remember(&memory, "c", 1);
        assert!(memory.recall(first).is_some() && memory.recall(second).is_none());
    }
}
