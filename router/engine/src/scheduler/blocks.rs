//! Lends out KV blocks and remembers what they hold. Knows nothing of requests, tensors or ranks.
//!
//! A recurrent state is lent as a block too, and is named by the last block that it has read.

use std::collections::{BTreeMap, HashMap};

use tengen_proto::BlockId;

use super::scores::BlockScores;

/// Names a full block's contents: its tokens and images, and everything before them.
pub type BlockHash = [u8; 32];

#[derive(Default)]
struct Block {
    holders: u32,
    hash: Option<BlockHash>,
    scores: Option<BlockScores>,
    /// Whether some holder has expected a prefix hit on it. If not, it is cached only as a spare.
    kept: bool,
    /// Whether several prompts go on from it, so that none may make it a spare.
    pinned: bool,
    /// Its key in `evictable` or `spare`, while it is there.
    released_at: u64,
}

/// How many blocks are in each state.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct BlockUsage {
    /// Held by a sequence.
    pub used: usize,
    /// Held by none, and kept for a prefix hit.
    pub cached: usize,
    pub free: usize,
}

#[derive(Default)]
pub struct BlockPool {
    capacity: usize,
    /// Every block that has ever been allocated. The others take no memory in the shards yet.
    touched: Vec<Block>,
    freed: Vec<BlockId>,
    by_hash: HashMap<BlockHash, BlockId>,
    /// Cached blocks, least recently released first.
    evictable: BTreeMap<u64, BlockId>,
    /// Likewise for those that were only passed.
    spare: BTreeMap<u64, BlockId>,
    /// Beyond this many, spare blocks are reused before untouched ones.
    most_spare: usize,
    most_cached: usize,
    releases: u64,
}

impl BlockPool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, most_cached: capacity, ..Self::default() }
    }

    /// A pool that caches at most `most_cached` blocks, and lets spare ones have half of that room.
    pub fn with_bounded_cache(capacity: usize, most_cached: usize) -> Self {
        Self { capacity, most_cached, most_spare: most_cached / 2, ..Self::default() }
    }

    pub fn capacity(&self) -> usize {
        self.capacity
    }

    /// How many blocks take memory in the shards.
    pub fn touched(&self) -> usize {
        self.touched.len()
    }

    pub fn usage(&self) -> BlockUsage {
        let free = self.capacity - self.touched.len() + self.freed.len();
        let cached = self.evictable.len() + self.spare.len();
        BlockUsage { used: self.capacity - free - cached, cached, free }
    }

    /// How many times `allocate` would succeed.
    pub fn available(&self) -> usize {
        self.capacity - self.usage().used
    }

    /// Takes a freed block before an untouched one, which would cost the shards new memory.
    pub fn allocate(&mut self) -> Option<BlockId> {
        let id = self
            .freed
            .pop()
            .or_else(|| self.evict_excess())
            .or_else(|| self.touch())
            .or_else(|| self.evict())?;
        *self.block(id) = Block { holders: 1, ..Block::default() };
        Some(id)
    }

    pub fn find(&self, hash: &BlockHash) -> Option<BlockId> {
        self.by_hash.get(hash).copied()
    }

    pub fn holders(&self, id: BlockId) -> u32 {
        self.touched[id.0 as usize].holders
    }

    pub fn is_published(&self, id: BlockId) -> bool {
        self.touched[id.0 as usize].hash.is_some()
    }

    pub fn scores(&self, id: BlockId) -> Option<&BlockScores> {
        self.touched[id.0 as usize].scores.as_ref()
    }

    /// They last until the block is allocated again.
    pub fn keep_scores(&mut self, id: BlockId, scores: BlockScores) {
        self.block(id).scores = Some(scores);
    }

    /// Adds a holder to a block that is held or cached.
    pub fn share(&mut self, id: BlockId) -> BlockId {
        let block = &mut self.touched[id.0 as usize];
        if block.holders == 0 {
            let list = if block.kept { &mut self.evictable } else { &mut self.spare };
            list.remove(&block.released_at);
        }
        block.holders += 1;
        id
    }

    /// Holds the block with this hash, if there is one.
    pub fn take(&mut self, hash: &BlockHash) -> Option<BlockId> {
        self.find(hash).map(|id| self.share(id))
    }

    pub fn release(&mut self, id: BlockId) {
        self.block(id).kept = true;
        self.pass(id);
    }

    /// Releases a block that this holder expects no prefix hit on.
    pub fn pass(&mut self, id: BlockId) {
        let block = &mut self.touched[id.0 as usize];
        block.holders -= 1;
        if block.holders > 0 {
            return;
        }
        if block.hash.is_none() {
            return self.freed.push(id);
        }
        self.releases += 1;
        block.released_at = self.releases;
        let list = if block.kept { &mut self.evictable } else { &mut self.spare };
        list.insert(self.releases, id);
        if self.usage().cached > self.most_cached {
            let evicted = self.evict_excess().or_else(|| self.evict());
            self.freed.extend(evicted);
        }
    }

    /// Treats the block with this hash as just used, and as more than a spare.
    pub fn keep(&mut self, hash: &BlockHash) {
        if let Some(id) = self.take(hash) {
            self.release(id);
        }
    }

    pub fn pin(&mut self, id: BlockId) {
        self.block(id).pinned = true;
    }

    /// Makes a spare of the block with this hash, unless it is pinned.
    pub fn demote(&mut self, hash: &BlockHash) {
        if let Some(id) = self.find(hash).filter(|&id| self.block(id).kept && !self.block(id).pinned) {
            self.share(id);
            self.block(id).kept = false;
            self.pass(id);
        }
    }

    /// Forgets the block with this hash, if it is only a spare.
    pub fn discard(&mut self, hash: &BlockHash) {
        if let Some(id) = self.find(hash).filter(|&id| !self.block(id).kept) {
            self.share(id);
            self.withdraw(id);
            self.pass(id);
        }
    }

    /// Forgets what a block holds. It must be in neither list of cached blocks.
    pub fn withdraw(&mut self, id: BlockId) -> BlockId {
        self.block(id).kept = false;
        if let Some(hash) = self.block(id).hash.take() {
            self.by_hash.remove(&hash);
        }
        id
    }

    /// Records what a block now holds. Returns the block to hold instead, if another had it first.
    pub fn publish(&mut self, id: BlockId, hash: BlockHash) -> BlockId {
        if let Some(duplicate) = self.find(&hash) {
            self.share(duplicate);
            self.release(id);
            return duplicate;
        }
        self.by_hash.insert(hash, id);
        self.block(id).hash = Some(hash);
        id
    }

    fn touch(&mut self) -> Option<BlockId> {
        (self.touched.len() < self.capacity).then(|| {
            self.touched.push(Block::default());
            BlockId(self.touched.len() as u32 - 1)
        })
    }

    fn evict_excess(&mut self) -> Option<BlockId> {
        let (_, id) = (self.spare.len() > self.most_spare).then(|| self.spare.pop_first())??;
        Some(self.withdraw(id))
    }

    fn evict(&mut self) -> Option<BlockId> {
        let (_, id) = self.evictable.pop_first().or_else(|| self.spare.pop_first())?;
        Some(self.withdraw(id))
    }

    fn block(&mut self, id: BlockId) -> &mut Block {
        &mut self.touched[id.0 as usize]
    }

    /// Checks the pool's counts against the blocks that sequences hold.
    #[cfg(test)]
    pub fn audit(&self, holders: &HashMap<BlockId, u32>) {
        assert_eq!(self.usage().used, holders.len());
        assert!(self.usage().cached <= self.most_cached);
        for (id, block) in (0..).map(BlockId).zip(&self.touched) {
            assert_eq!(block.holders, holders.get(&id).copied().unwrap_or(0), "{id:?}");
            let idle = block.holders == 0;
            assert_eq!(self.freed.contains(&id), idle && block.hash.is_none(), "{id:?}");
            let list = if block.kept { &self.evictable } else { &self.spare };
            assert_eq!(list.get(&block.released_at) == Some(&id), idle && block.hash.is_some());
            assert!(block.hash.is_none_or(|hash| self.find(&hash) == Some(id)), "{id:?}");
        }
        assert_eq!(self.by_hash.len(), self.touched.iter().filter(|block| block.hash.is_some()).count());
    }
}
