//! Lends out image slots within a bound on their bytes, and remembers what they hold.

use std::collections::{HashMap, HashSet};

use tengen_proto::ImageSlotId;

pub type ImageHash = [u8; 32];
type ImageSet = HashSet<ImageHash>;

struct Entry {
    slot: ImageSlotId,
    bytes: usize,
    encoded: bool,
    used_at: u64,
}

pub struct ImagePool {
    capacity: usize,
    entries: HashMap<ImageHash, Entry>,
    freed: Vec<ImageSlotId>,
    /// Slots that the shards have yet to be told to drop.
    stale: Vec<ImageSlotId>,
    uses: u64,
}

impl ImagePool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, entries: HashMap::new(), freed: Vec::new(), stale: Vec::new(), uses: 0 }
    }

    pub fn bytes(&self) -> usize {
        self.entries.values().map(|entry| entry.bytes).sum()
    }

    /// The image's slot, whether or not it is fully encoded.
    pub fn slot(&self, hash: &ImageHash) -> Option<ImageSlotId> {
        self.entries.get(hash).map(|entry| entry.slot)
    }

    pub fn is_encoded(&self, hash: &ImageHash) -> bool {
        self.entries.get(hash).is_some_and(|entry| entry.encoded)
    }

    /// The slot of an image that is about to be read, which makes it the last to be evicted.
    pub fn read(&mut self, hash: &ImageHash) -> Option<ImageSlotId> {
        let entry = self.entries.get_mut(hash)?;
        self.uses += 1;
        entry.used_at = self.uses;
        Some(entry.slot)
    }

    pub fn mark_encoded(&mut self, hash: &ImageHash) {
        self.read(hash);
        if let Some(entry) = self.entries.get_mut(hash) {
            entry.encoded = true;
        }
    }

    /// Finds a slot for a new image, unless that would mean evicting one in `keep`.
    pub fn insert(&mut self, hash: ImageHash, bytes: usize, keep: &ImageSet) -> Option<ImageSlotId> {
        let kept: usize = keep.iter().filter_map(|hash| self.entries.get(hash)).map(|e| e.bytes).sum();
        if kept + bytes > self.capacity {
            return None;
        }
        let mut spare: Vec<_> = (self.entries.iter().filter(|(hash, _)| !keep.contains(*hash)))
            .map(|(hash, entry)| (entry.encoded, entry.used_at, entry.slot, *hash))
            .collect();
        spare.sort_unstable();
        let mut total = self.bytes() + bytes;
        for (encoded, _, _, hash) in spare {
            // A half-encoded image is always evicted, since the shards hold its pixels too.
            if !encoded || total > self.capacity {
                total -= self.remove(&hash);
            }
        }
        let slot = self.freed.pop().unwrap_or(ImageSlotId(self.entries.len() as u32));
        self.entries.insert(hash, Entry { slot, bytes, encoded: false, used_at: 0 });
        Some(slot)
    }

    /// Forgets an image, and returns the bytes that this frees.
    pub fn remove(&mut self, hash: &ImageHash) -> usize {
        let Some(entry) = self.entries.remove(hash) else { return 0 };
        self.freed.push(entry.slot);
        self.stale.push(entry.slot);
        entry.bytes
    }

    pub fn take_stale(&mut self) -> Vec<ImageSlotId> {
        std::mem::take(&mut self.stale)
    }

    /// Checks the bound, and that every slot is in exactly one place.
    #[cfg(test)]
    pub fn audit(&self) {
        assert!(self.bytes() <= self.capacity);
        let mut slots: Vec<_> =
            self.entries.values().map(|e| e.slot).chain(self.freed.clone()).map(|slot| slot.0).collect();
        slots.sort_unstable();
        assert!(slots.iter().copied().eq(0..slots.len() as u32), "{slots:?}");
    }
}
