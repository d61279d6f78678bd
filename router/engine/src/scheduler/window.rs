//! The blocks that one sequence holds in the window layers. They slide along with it.

use std::ops::Range;

use tengen_proto::{BLOCK_TOKENS, BlockId, first_window_block};

use super::Settings;
use super::blocks::BlockPool;

/// On a model without window layers it stays empty, and never lacks a block.
pub struct Window {
    size: usize,
    /// The blocks that its longest row needs.
    peak: usize,
    /// The index, in the sequence, of `blocks[0]`.
    first: usize,
    pub blocks: Vec<BlockId>,
}

impl Window {
    pub fn new(Settings { groups, max_prefill_tokens, whole_span_tokens, .. }: &Settings) -> Self {
        let peak =
            groups.window_blocks_for(groups.longest_row().min(*max_prefill_tokens).max(*whole_span_tokens));
        Self { size: groups.window, peak: peak.min(groups.window_blocks), first: 0, blocks: Vec::new() }
    }

    /// The indexes of the blocks that a sequence needs to resume at the last border up to `position`.
    pub fn before(&self, position: usize) -> Range<usize> {
        let block = position / BLOCK_TOKENS;
        first_window_block(block * BLOCK_TOKENS, self.size).min(block)..block
    }

    /// Those that it needs to resume anywhere in the `margin` before `position`.
    pub fn around(&self, position: usize, margin: usize) -> Range<usize> {
        self.before(position.saturating_sub(margin)).start..position / BLOCK_TOKENS
    }

    /// The most further blocks that it holds at once on its way to `goal`.
    pub fn short_of(&self, goal: usize) -> usize {
        (goal.div_ceil(BLOCK_TOKENS) - self.first).min(self.peak).saturating_sub(self.blocks.len())
    }

    /// Takes blocks for positions up to `end`, while the pool has any. Returns how far they reach.
    pub fn grow(&mut self, end: usize, pool: &mut BlockPool) -> usize {
        while self.size > 0 && self.reach() < end {
            let Some(block) = pool.allocate() else { return self.reach() };
            self.blocks.push(block);
        }
        end
    }

    /// What a row over these positions lists.
    pub fn row(&self, positions: Range<usize>) -> Vec<u32> {
        let indexes = first_window_block(positions.start, self.size)..positions.end.div_ceil(BLOCK_TOKENS);
        self.held(indexes).map(|block| block.0).collect()
    }

    pub fn block_mut(&mut self, index: usize) -> Option<&mut BlockId> {
        self.blocks.get_mut(index.checked_sub(self.first)?)
    }

    /// The window of a sibling that goes on at `position`.
    pub fn share(&self, position: usize, pool: &mut BlockPool) -> Self {
        let first = self.before(position).start;
        let blocks = self.held(first..position.div_ceil(BLOCK_TOKENS)).map(|block| pool.share(block));
        Self { first, blocks: blocks.collect(), ..*self }
    }

    /// Gives back the blocks that `position` has left behind. Those outside `kept` are the first to be reused.
    pub fn slide(&mut self, position: usize, kept: &[Range<usize>], pool: &mut BlockPool) {
        let first = self.before(position).start;
        let passed = first.saturating_sub(self.first).min(self.blocks.len());
        for (index, block) in (self.first..).zip(self.blocks.drain(..passed)) {
            match kept.iter().any(|range| range.contains(&index)) {
                true => pool.release(block),
                false => pool.pass(block),
            }
        }
        self.first = first;
    }

    /// Moves to a border, whose window is in `blocks`. They are held already.
    pub fn jump(&mut self, border: usize, blocks: Vec<BlockId>, kept: &[Range<usize>], pool: &mut BlockPool) {
        self.slide(border, kept, pool);
        std::mem::replace(&mut self.blocks, blocks).into_iter().for_each(|block| pool.pass(block));
    }

    /// Gives back all blocks, and keeps them cached for whoever goes on from here.
    pub fn release(&mut self, pool: &mut BlockPool) {
        self.blocks.drain(..).rev().for_each(|block| pool.release(block));
        self.first = 0;
    }

    fn reach(&self) -> usize {
        (self.first + self.blocks.len()) * BLOCK_TOKENS
    }

    fn held(&self, indexes: Range<usize>) -> impl Iterator<Item = BlockId> {
        self.blocks.iter().copied().skip(indexes.start.saturating_sub(self.first)).take(indexes.len())
    }
}
