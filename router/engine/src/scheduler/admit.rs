//! Gives slots to the sequences that wait, and lets them skip what the cache holds.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, VecDeque};

use tengen_proto::{BLOCK_TOKENS, BlockId};

use super::Scheduler;
use super::ledger::CallId;
use super::sequence::Sequence;
use super::shares::{Claim, Resource, Shares};
use super::state::State;

/// How many sequences may be admitted while the head of the queue does not fit. After that, only those of
/// other calls that stay within their share.
pub const MOST_PASSES: u32 = 8;
/// How many queued sequences that do not fit are skipped before only the first of each call is tried.
const LOOKAHEAD: usize = 32;

/// What admission keeps track of as it goes.
struct Room {
    shares: Shares,
    commitments: Commitments,
    /// Whether a paused sequence holds a slot or blocks.
    has_paused: bool,
}

#[derive(Clone, Copy, Default)]
struct Commitments {
    seated: usize,
    promised_blocks: usize,
}

impl Commitments {
    /// Without some room for all to grow, a newcomer would be preempted at once.
    fn blocks(self) -> usize {
        self.promised_blocks + self.seated.div_ceil(2)
    }
}

/// What a waiting sequence would take from the pool.
struct Need {
    blocks: usize,
    /// The cached blocks that it would share with their present holders.
    shared: Vec<BlockId>,
}

impl Scheduler {
    /// Calls take turns by their shares, and each call's sequences come oldest first.
    pub(super) fn admit(&mut self) {
        let mut queues: BTreeMap<CallId, VecDeque<usize>> = BTreeMap::new();
        for index in self.select(|s| matches!(s.state, State::Waiting(_))) {
            queues.entry(self.sequences[index].owner().call).or_default().push_back(index);
        }
        if queues.is_empty() {
            return;
        }
        let mut room = self.room();
        let mut blocked: Vec<(CallId, usize)> = Vec::new();
        while let Some(call) = room.shares.first_in_line(queues.keys().copied()) {
            let leads_call = blocked.iter().all(|&(other, _)| other != call);
            let worth_trying = leads_call || (!self.free_slots.is_empty() && blocked.len() <= LOOKAHEAD);
            let Some(index) = queues.get_mut(&call).filter(|_| worth_trying).and_then(VecDeque::pop_front)
            else {
                queues.remove(&call);
                continue;
            };
            let head = blocked.first().map(|&(_, head)| head);
            if !self.try_admit(index, head, leads_call, &mut room) {
                blocked.push((call, index));
            } else if let Some(head) = head {
                self.sequences[head].passed += 1;
            }
        }
    }

    /// `head` is the first in line, if that did not fit. Only the first of a call may have others preempted.
    fn try_admit(&mut self, index: usize, head: Option<usize>, leads_call: bool, room: &mut Room) -> bool {
        let (owner, mut need) = (self.sequences[index].owner(), self.need(index));
        let head_waits = head.is_some_and(|head| self.sequences[head].passed >= MOST_PASSES);
        if head_waits && !(leads_call && room.shares.is_within_share(owner, need.blocks)) {
            return false;
        }
        while !self.fits(&need, room) {
            let all_idle = head.is_none() && room.commitments.seated == 0;
            let preempted_idle = leads_call && (room.has_paused || all_idle) && self.preempt_idle(all_idle);
            if !(preempted_idle || leads_call && self.make_way(index, &need, room)) {
                return false;
            }
            (*room, need) = (self.room(), self.need(index));
        }
        let Some(slot) = self.free_slots.pop() else { return false };
        let sequence = &mut self.sequences[index];
        (sequence.state, sequence.passed) = (State::Admitted(slot, sequence.state.tail()), 0);
        sequence.admitted = (self.steps, sequence.tokens.len());
        self.take_cache_hits(index);
        room.shares.add(owner, 1, need.blocks as f64);
        room.commitments.seated += 1;
        room.commitments.promised_blocks += self.sequences[index].promised_blocks();
        true
    }

    fn room(&self) -> Room {
        let seated = || self.sequences.iter().filter(|sequence| sequence.is_seated());
        let promised_blocks = seated().map(Sequence::promised_blocks).sum();
        let has_paused = self.sequences.iter().any(|s| s.state.is_paused() && s.holds_anything());
        let commitments = Commitments { seated: seated().count(), promised_blocks };
        Room { shares: self.shares(), commitments, has_paused }
    }

    fn need(&mut self, index: usize) -> Need {
        let sequence = &mut self.sequences[index];
        let mut shared = sequence.cache_hits(&self.blocks);
        shared.retain(|&block| self.blocks.holders(block) > 0);
        Need { blocks: sequence.blocks_short_of(sequence.goal()).saturating_sub(shared.len()), shared }
    }

    fn fits(&self, need: &Need, room: &Room) -> bool {
        !self.free_slots.is_empty() && need.blocks + room.commitments.blocks() <= self.blocks.available()
    }

    /// Preempts sequences of other calls for this one, but only if those that must yield free enough.
    fn make_way(&mut self, index: usize, need: &Need, room: &Room) -> bool {
        let owner = self.sequences[index].owner();
        let claim = |resource, amount| Claim { owner, resource, amount, growing: false };
        let (mut shares, mut commitments) = (Cow::Borrowed(&room.shares), room.commitments);
        let (mut available, mut has_slot) = (self.blocks.available(), !self.free_slots.is_empty());
        let (mut victims, mut releases) = (Vec::new(), HashMap::new());
        while need.blocks + commitments.blocks() > available {
            let Some(victim) = shares.victim(claim(Resource::Blocks, need.blocks)) else { return false };
            let sequence = &self.sequences[victim.index];
            let freed = sequence.blocks.iter().filter(|&&block| {
                let released = releases.entry(block).or_insert(0);
                *released += 1;
                *released == self.blocks.holders(block)
            });
            let freed: Vec<_> = freed.collect();
            available += freed.iter().filter(|block| !need.shared.contains(block)).count();
            commitments.seated -= usize::from(victim.seated);
            commitments.promised_blocks -= sequence.promised_blocks();
            has_slot |= victim.seated;
            shares.to_mut().remove(sequence.owner(), victim, freed.len() + sequence.promised_blocks());
            victims.push(victim.index);
        }
        if !has_slot {
            let Some(victim) = shares.victim(claim(Resource::Slots, 1)) else { return false };
            self.unseat(victim.index);
        }
        victims.into_iter().for_each(|victim| self.preempt(victim));
        true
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
}
