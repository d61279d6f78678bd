//! Finds blocks for the sequences that run, and takes slots and blocks from those that must yield.

use tengen_proto::{BLOCK_TOKENS, BlockCopy, Forward};

use super::Scheduler;
use super::draft::Drafter;
use super::groups::Pool;
use super::sequence::Sequence;
use super::shares::{Claim, Resource};
use super::state::{State, Tail};

impl Scheduler {
    /// It keeps its tokens, and is recomputed later.
    pub(super) fn preempt(&mut self, index: usize) {
        self.counts.preemptions += 1;
        self.release(index);
        let sequence = &mut self.sequences[index];
        (sequence.planned, sequence.drafter) = (0, Drafter::default());
    }

    /// Takes only its slot, so it has nothing to recompute.
    pub(super) fn unseat(&mut self, index: usize) {
        self.counts.preemptions += 1;
        let sequence = &mut self.sequences[index];
        self.free_slots.extend(sequence.state.slot());
        (sequence.state, sequence.drafter) = (State::Waiting(sequence.state.tail()), Drafter::default());
    }

    /// Preempts the youngest paused sequence, or else, if nothing runs, the youngest that holds blocks.
    pub(super) fn preempt_idle(&mut self, all_idle: bool) -> bool {
        let victim = self.youngest(|_, s| s.state.is_paused()).or_else(|| self.youngest(|_, _| all_idle));
        victim.inspect(|&victim| self.preempt(victim)).is_some()
    }

    /// Preempts a sequence if some could run, and none has the blocks.
    pub(super) fn break_deadlock(&mut self) -> bool {
        let stalled = self.sequences.iter().any(|s| s.is_active() && self.computable(s) > 0);
        let victim = stalled.then(|| self.shares(Pool::Full).last_resort()).flatten();
        victim.inspect(|victim| self.preempt(victim.index)).is_some()
    }

    fn youngest(&self, eligible: impl Fn(usize, &Sequence) -> bool) -> Option<usize> {
        let mut sequences = self.sequences.iter().enumerate();
        sequences.rposition(|(index, sequence)| sequence.holds_anything() && eligible(index, sequence))
    }

    /// Finds blocks for positions up to `end`, preempting for them if need be. Returns how far they reach.
    pub(super) fn reserve(&mut self, index: usize, end: usize, forward: &mut Forward) -> usize {
        loop {
            let (reach, exhausted) = self.reserve_available(index, end, forward);
            let Some(victim) = exhausted.and_then(|pool| self.victim_of_growth(index, pool)) else {
                return reach;
            };
            self.preempt(victim);
        }
    }

    fn victim_of_growth(&self, index: usize, pool: Pool) -> Option<usize> {
        let owner = self.sequences[index].owner();
        // Its blocks count as promised already.
        let claim =
            Claim { owner, resource: Resource::Blocks, amount: 0, growing: true, needs_encoder: false };
        let younger = |other, s: &Sequence| s.owner().call == owner.call && other > index && s.planned == 0;
        self.youngest(|_, s| s.state.is_paused())
            .or_else(|| Some(self.shares(pool).victim(claim)?.index))
            .or_else(|| self.youngest(younger))
            .or_else(|| self.youngest(|_, s| s.state.slot().is_none()))
    }

    /// Takes only blocks that no sequence holds, so it preempts nothing. Returns how far they reach, and
    /// which pool has run out if that is short of `end`.
    pub(super) fn reserve_available(
        &mut self,
        index: usize,
        end: usize,
        forward: &mut Forward,
    ) -> (usize, Option<Pool>) {
        if let Some(exhausted) = self.copy_tail(index, forward) {
            return (self.sequences[index].computed, Some(exhausted));
        }
        let sequence = &mut self.sequences[index];
        let missing = end.div_ceil(BLOCK_TOKENS).saturating_sub(sequence.blocks.len());
        sequence.blocks.extend((0..missing).map_while(|_| self.blocks.allocate()));
        let full_reach = end.min(sequence.blocks.len() * BLOCK_TOKENS);
        match sequence.window.grow(full_reach, &mut self.window_blocks) {
            reach if reach < full_reach => (reach, Some(Pool::Window)),
            reach => (reach, (reach < end).then_some(Pool::Full)),
        }
    }

    /// Copies a borrowed last block in every pool, or else in none, and returns the pool that has run out.
    fn copy_tail(&mut self, index: usize, forward: &mut Forward) -> Option<Pool> {
        if self.sequences[index].state.tail() == Tail::Own {
            return None;
        }
        let lacks =
            |&pool: &Pool| !self.sequences[index].held(pool).is_empty() && self.pool(pool).available() == 0;
        if let Some(exhausted) = [Pool::Full, Pool::Window].into_iter().find(lacks) {
            return Some(exhausted);
        }
        let sequence = &mut self.sequences[index];
        sequence.state.own_tail();
        for (blocks, pool, copies) in [
            (&mut sequence.blocks, &mut self.blocks, &mut forward.copies),
            (&mut sequence.window.blocks, &mut self.window_blocks, &mut forward.window_copies),
        ] {
            if let Some(tail) = blocks.last_mut()
                && let Some(target) = pool.allocate()
            {
                copies.push(BlockCopy { source: tail.0, target: target.0 });
                pool.release(std::mem::replace(tail, target));
            }
        }
        None
    }
}
