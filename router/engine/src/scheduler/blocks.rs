//! Lends out KV blocks and remembers what they hold. Knows nothing of requests, tensors or ranks.

use std::collections::{BTreeMap, HashMap};

use tengen_proto::BlockId;

/// Names a full block's contents: its tokens and images, and everything before them.
pub type BlockHash = [u8; 32];

#[derive(Default)]
struct Block {
    holders: u32,
    hash: Option<BlockHash>,
    /// Its key in `evictable`, while it is there.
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
    releases: u64,
}

impl BlockPool {
    pub fn new(capacity: usize) -> Self {
        Self { capacity, ..Self::default() }
    }

    pub fn usage(&self) -> BlockUsage {
        let free = self.capacity - self.touched.len() + self.freed.len();
        let cached = self.evictable.len();
        BlockUsage { used: self.capacity - free - cached, cached, free }
    }

    /// How many times `allocate` would succeed.
    pub fn available(&self) -> usize {
        self.capacity - self.usage().used
    }

    /// Takes a freed block before an untouched one, which would cost the shards new memory.
    pub fn allocate(&mut self) -> Option<BlockId> {
        let id = self.freed.pop().or_else(|| self.touch()).or_else(|| self.evict())?;
        self.block(id).holders = 1;
        Some(id)
    }

    pub fn find(&self, hash: &BlockHash) -> Option<BlockId> {
        self.by_hash.get(hash).copied()
    }

    pub fn holders(&self, id: BlockId) -> u32 {
        self.touched[id.0 as usize].holders
    }

    /// Adds a holder to a block that is held or cached.
    pub fn share(&mut self, id: BlockId) -> BlockId {
        let block = &mut self.touched[id.0 as usize];
        if block.holders == 0 {
            self.evictable.remove(&block.released_at);
        }
        block.holders += 1;
        id
    }

    pub fn release(&mut self, id: BlockId) {
        let block = &mut self.touched[id.0 as usize];
        block.holders -= 1;
        if block.holders > 0 {
            return;
        }
        if block.hash.is_some() {
            self.releases += 1;
            block.released_at = self.releases;
            self.evictable.insert(self.releases, id);
        } else {
            self.freed.push(id);
        }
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

    fn evict(&mut self) -> Option<BlockId> {
        let (_, id) = self.evictable.pop_first()?;
        if let Some(hash) = self.block(id).hash.take() {
            self.by_hash.remove(&hash);
        }
        Some(id)
    }

    fn block(&mut self, id: BlockId) -> &mut Block {
        &mut self.touched[id.0 as usize]
    }

    /// Checks the pool's counts against the blocks that sequences hold.
    #[cfg(test)]
    pub fn audit(&self, holders: &HashMap<BlockId, u32>) {
        assert_eq!(self.usage().used, holders.len());
        for (id, block) in (0..).map(BlockId).zip(&self.touched) {
            assert_eq!(block.holders, holders.get(&id).copied().unwrap_or(0), "{id:?}");
            let idle = block.holders == 0;
            assert_eq!(self.freed.contains(&id), idle && block.hash.is_none(), "{id:?}");
            assert_eq!(self.evictable.get(&block.released_at) == Some(&id), idle && block.hash.is_some());
            assert!(block.hash.is_none_or(|hash| self.find(&hash) == Some(id)), "{id:?}");
        }
        assert_eq!(self.by_hash.len(), self.touched.iter().filter(|block| block.hash.is_some()).count());
    }
}
