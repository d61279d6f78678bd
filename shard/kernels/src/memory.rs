//! Memory for weights and KV blocks: zeroed, on huge pages, and resident only once touched.

use std::slice;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use memmap2::{MmapOptions, MmapRaw};

const HUGE_PAGE: usize = 2 << 20;
pub(crate) const CACHE_LINE: usize = 64;
const ARENA_CHUNK: usize = 256 << 20;

#[derive(Debug, thiserror::Error)]
#[error("could not reserve {bytes} bytes of memory: {source}")]
pub struct OutOfMemory {
    bytes: usize,
    source: std::io::Error,
}

/// Bytes that nothing else points to, aligned to a cache line.
pub(crate) struct Region {
    map: Arc<MmapRaw>,
    offset: usize,
    len: usize,
}

impl Region {
    pub fn new(len: usize) -> Result<Self, OutOfMemory> {
        let map = MmapOptions::new().len(len.saturating_add(HUGE_PAGE)).no_reserve_swap().map_anon();
        let map = MmapRaw::from(map.map_err(|source| OutOfMemory { bytes: len, source })?);
        // Streaming from small pages misses the TLB every 4 KiB. A refusal only costs speed.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        let offset = map.as_ptr().align_offset(HUGE_PAGE);
        Ok(Self { map: Arc::new(map), offset, len })
    }

    /// Like `new`, but each starts at another place in its first huge page. Regions that fill in
    /// step, as the layers of a cache do, then take their page faults at different times.
    pub fn staggered(len: usize) -> Result<Self, OutOfMemory> {
        // Close to the golden section of a huge page, which spreads any number of regions evenly.
        const STRIDE: usize = 317 << 12;
        static MADE: AtomicUsize = AtomicUsize::new(0);
        let skipped = MADE.fetch_add(STRIDE, Ordering::Relaxed) % HUGE_PAGE;
        let mut region = Self::new(len.saturating_add(skipped))?;
        region.split_front(skipped);
        Ok(region)
    }

    fn split_front(&mut self, len: usize) -> Self {
        let front = Self { map: Arc::clone(&self.map), offset: self.offset, len };
        self.len = self.len.checked_sub(len).expect("the region is large enough");
        self.offset += len;
        front
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the range lies inside the mapping, and regions never overlap.
        unsafe { slice::from_raw_parts(self.map.as_ptr().add(self.offset), self.len) }
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: as in `bytes`, and this borrow of the region is the only one.
        unsafe { slice::from_raw_parts_mut(self.map.as_mut_ptr().add(self.offset), self.len) }
    }
}

/// Lays regions end to end, so that small matrices share huge pages.
#[derive(Default)]
pub(crate) struct Arena {
    rest: Option<Region>,
}

impl Arena {
    pub fn take(&mut self, len: usize) -> Result<Region, OutOfMemory> {
        let len = len.next_multiple_of(CACHE_LINE);
        let mut rest = match self.rest.take() {
            Some(rest) if rest.len >= len => rest,
            _ => Region::new(len.max(ARENA_CHUNK))?,
        };
        let region = rest.split_front(len);
        self.rest = Some(rest);
        Ok(region)
    }
}

/// By default glibc hands large buffers back when they are freed, and every operation of a step
/// then faults its output in again.
pub(crate) fn keep_freed_buffers() {
    #[cfg(all(target_os = "linux", target_env = "gnu"))]
    // SAFETY: `mallopt` takes the allocator's lock, and these settings change only its policy.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 32 << 20);
        libc::mallopt(libc::M_TRIM_THRESHOLD, 128 << 20);
    }
}
