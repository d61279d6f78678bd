//! Decides who may hold slots and blocks: admission, cache hits and preemption.

use tengen_proto::{BLOCK_TOKENS, BlockCopy};

use super::Scheduler;
use super::sequence::Sequence;
use super::state::{State, Tail};

/// How many younger sequences may be admitted while the head of the queue does not fit.
pub const MOST_PASSES: u32 = 8;
/// How many queued sequences that do not fit are skipped before admission stops.
const LOOKAHEAD: usize = 32;

impl Scheduler {
    /// Gives slots to the queued sequences whose known tokens fit, oldest first.
    pub(super) fn admit(&mut self) {
        let mut blocked: Vec<usize> = Vec::new();
        for index in self.select(|s| matches!(s.state, State::Waiting(_))) {
            match blocked.first() {
                None => while !self.fits(index) && self.preempt_idle() {},
                Some(&head) if self.sequences[head].passed >= MOST_PASSES => break,
                Some(_) if self.free_slots.is_empty() || blocked.len() > LOOKAHEAD => break,
                Some(_) => {}
            }
            let fits = self.fits(index);
            let Some(slot) = self.free_slots.pop_if(|_| fits) else {
                blocked.push(index);
                continue;
            };
            let sequence = &mut self.sequences[index];
            (sequence.state, sequence.passed) = (State::Admitted(slot, sequence.state.tail()), 0);
            self.take_cache_hits(index);
            if let Some(&head) = blocked.first() {
                self.sequences[head].passed += 1;
            }
        }
    }

    fn fits(&mut self, index: usize) -> bool {
        if self.free_slots.is_empty() {
            return false;
        }
        let active = || self.sequences.iter().filter(|sequence| sequence.is_active());
        let promised: usize = active().map(|sequence| sequence.blocks_short_of(sequence.goal())).sum();
        // Without some room to grow, a newcomer would be preempted at once.
        let headroom = active().count().div_ceil(2);
        let sequence = &mut self.sequences[index];
        let hits = sequence.cache_hits(&self.blocks);
        let held_by_others = hits.iter().filter(|&&block| self.blocks.holders(block) > 0).count();
        let needed = sequence.blocks_short_of(sequence.goal()).saturating_sub(held_by_others);
        needed + promised + headroom <= self.blocks.available()
    }

    /// Makes room for the head of the queue by preempting a sequence that is getting no steps.
    fn preempt_idle(&mut self) -> bool {
        let all_idle = !self.sequences.iter().any(Sequence::is_active);
        self.preempt_youngest(|_, _| all_idle)
    }

    /// Preempts the youngest paused sequence, or else the youngest that `eligible` allows.
    fn preempt_youngest(&mut self, eligible: impl Fn(usize, &Sequence) -> bool) -> bool {
        let victim = (self.sequences.iter().enumerate())
            .filter(|&(index, s)| s.holds_anything() && (s.state.is_paused() || eligible(index, s)))
            .max_by_key(|&(index, s)| (s.state.is_paused(), index))
            .map(|(index, _)| index);
        victim.inspect(|&victim| self.preempt(victim)).is_some()
    }

    /// Skips the blocks that the cache holds, which others may have filled since the last step.
    pub(super) fn take_cache_hits(&mut self, index: usize) {
        let sequence = &mut self.sequences[index];
        let hits = sequence.cache_hits(&self.blocks);
        if hits.is_empty() {
            return;
        }
        let hits: Vec<_> = hits.into_iter().map(|block| self.blocks.share(block)).collect();
        sequence.release_blocks(sequence.computed / BLOCK_TOKENS, &mut self.blocks);
        sequence.blocks.extend(hits);
        sequence.computed = sequence.blocks.len() * BLOCK_TOKENS;
        // Finding its own blocks again after a preemption is not a hit.
        let saved = sequence.computed.min(sequence.request.prompt.len()).saturating_sub(sequence.reached);
        sequence.reached = sequence.reached.max(sequence.computed);
        sequence.cached_tokens += saved;
        self.counts.cached_tokens += saved as u64;
    }

    /// Finds blocks for positions up to `end`, preempting for them if need be. Returns how far they reach.
    pub(super) fn reserve(&mut self, index: usize, end: usize, copies: &mut Vec<BlockCopy>) -> usize {
        loop {
            let reach = self.reserve_available(index, end, copies);
            let yields = |other, s: &Sequence| s.planned == 0 && (other > index || s.state.slot().is_none());
            if reach == end || !self.preempt_youngest(yields) {
                return reach;
            }
        }
    }

    /// Takes only blocks that no sequence holds, so it preempts nothing. Returns how far they reach.
    pub(super) fn reserve_available(
        &mut self,
        index: usize,
        end: usize,
        copies: &mut Vec<BlockCopy>,
    ) -> usize {
        let sequence = &mut self.sequences[index];
        while sequence.blocks_short_of(end) > 0 {
            let Some(target) = self.blocks.allocate() else {
                let room = sequence.blocks.len() * BLOCK_TOKENS;
                return if sequence.state.tail() == Tail::Borrowed { sequence.computed } else { room };
            };
            if let Some(source) = sequence.blocks.pop_if(|_| sequence.state.own_tail() == Tail::Borrowed) {
                copies.push(BlockCopy { source: source.0, target: target.0 });
                self.blocks.release(source);
            }
            sequence.blocks.push(target);
        }
        end
    }
}
