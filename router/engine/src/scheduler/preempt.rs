//! Finds blocks for the sequences that run, and takes slots and blocks from those that must yield.

use tengen_proto::{BLOCK_TOKENS, BlockCopy};

use super::Scheduler;
use super::draft::Drafter;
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
        let victim = stalled.then(|| self.shares().last_resort()).flatten();
        victim.inspect(|victim| self.preempt(victim.index)).is_some()
    }

    fn youngest(&self, eligible: impl Fn(usize, &Sequence) -> bool) -> Option<usize> {
        let mut sequences = self.sequences.iter().enumerate();
        sequences.rposition(|(index, sequence)| sequence.holds_anything() && eligible(index, sequence))
    }

    /// Finds blocks for positions up to `end`, preempting for them if need be. Returns how far they reach.
    pub(super) fn reserve(&mut self, index: usize, end: usize, copies: &mut Vec<BlockCopy>) -> usize {
        loop {
            let reach = self.reserve_available(index, end, copies);
            let Some(victim) = (reach < end).then(|| self.victim_of_growth(index)).flatten() else {
                return reach;
            };
            self.preempt(victim);
        }
    }

    fn victim_of_growth(&self, index: usize) -> Option<usize> {
        let owner = self.sequences[index].owner();
        // Its blocks count as promised already.
        let claim = Claim { owner, resource: Resource::Blocks, amount: 0, growing: true };
        let younger = |other, s: &Sequence| s.owner().call == owner.call && other > index && s.planned == 0;
        self.youngest(|_, s| s.state.is_paused())
            .or_else(|| Some(self.shares().victim(claim)?.index))
            .or_else(|| self.youngest(younger))
            .or_else(|| self.youngest(|_, s| s.state.slot().is_none()))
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
