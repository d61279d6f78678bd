//! Gives slots to the sequences that wait.

use std::borrow::Cow;
use std::collections::{BTreeMap, HashMap, VecDeque};

use tengen_proto::BlockId;

use super::Scheduler;
use super::groups::Pool;
use super::ledger::CallId;
use super::shares::{Claim, Holder, Resource, Shares};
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
    window_commitments: Commitments,
    /// Whether a paused sequence holds a slot or blocks.
    has_paused: bool,
    /// Whether one more sequence could keep its recurrent state while it waits for a slot.
    can_park: bool,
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

/// What a waiting sequence would take from a pool.
struct Need {
    pool: Pool,
    blocks: usize,
    /// The cached blocks that it would share with their present holders.
    shared: Vec<BlockId>,
}

/// A waiting sequence whose turn in the queue has come.
#[derive(Clone, Copy)]
struct Candidate {
    index: usize,
    /// The first in line, if that did not fit.
    head: Option<usize>,
    /// Only the first of a call may have others preempted.
    leads_call: bool,
}

/// The sequences that must yield to a candidate.
struct Victims {
    unseated: Option<usize>,
    preempted: Vec<Holder>,
}

impl Scheduler {
    pub(super) fn admit(&mut self) {
        self.walk_queue(Self::try_admit);
    }

    /// Whether `admit` would seat or preempt a sequence, given that some are running. It changes nothing.
    pub(super) fn would_admit(&mut self) -> bool {
        let mut found = false;
        self.walk_queue(|scheduler, candidate, room| {
            found = found || scheduler.could_admit(candidate, room);
            false
        });
        found
    }

    /// Calls take turns by their shares, and each call's sequences come oldest first.
    fn walk_queue(&mut self, mut admit: impl FnMut(&mut Self, Candidate, &mut Room) -> bool) {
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
            if !admit(self, Candidate { index, head, leads_call }, &mut room) {
                blocked.push((call, index));
            } else if let Some(head) = head {
                self.sequences[head].passed += 1;
            }
        }
    }

    fn may_pass_head(
        &self,
        Candidate { index, head, leads_call }: Candidate,
        need: &Need,
        room: &Room,
    ) -> bool {
        head.is_none_or(|head| self.sequences[head].passed < MOST_PASSES)
            || leads_call && room.shares.is_within_share(self.sequences[index].owner(), need.blocks)
    }

    fn could_admit(&mut self, candidate: Candidate, room: &Room) -> bool {
        let (index, need) = (candidate.index, self.need(candidate.index));
        let others_yield = || room.has_paused || self.find_victims(index, &need, room).is_some();
        self.may_pass_head(candidate, &need, room)
            && (self.fits(index, &need, room) || candidate.leads_call && others_yield())
    }

    fn try_admit(&mut self, candidate: Candidate, room: &mut Room) -> bool {
        let Candidate { index, head, leads_call } = candidate;
        let (owner, mut need) = (self.sequences[index].owner(), self.need(index));
        if !self.may_pass_head(candidate, &need, room) {
            return false;
        }
        while !self.fits(index, &need, room) {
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
        for (pool, commitments) in
            [(Pool::Full, &mut room.commitments), (Pool::Window, &mut room.window_commitments)]
        {
            commitments.seated += 1;
            commitments.promised_blocks += self.sequences[index].promised_blocks(pool);
        }
        true
    }

    fn room(&self) -> Room {
        let [commitments, window_commitments] = [Pool::Full, Pool::Window].map(|pool| {
            let seated = self.sequences.iter().filter(|sequence| sequence.is_seated());
            let promised_blocks = seated.clone().map(|sequence| sequence.promised_blocks(pool)).sum();
            Commitments { seated: seated.count(), promised_blocks }
        });
        let has_paused = self.sequences.iter().any(|s| s.state.is_paused() && s.holds_anything());
        Room {
            shares: self.shares(Pool::Full),
            commitments,
            window_commitments,
            has_paused,
            can_park: self.can_park(),
        }
    }

    fn need(&mut self, index: usize) -> Need {
        let (mut shared, _) = self.cache_hits(index);
        shared.retain(|&block| self.blocks.holders(block) > 0);
        let blocks = self.sequences[index].blocks_short(Pool::Full).saturating_sub(shared.len());
        Need { pool: Pool::Full, blocks, shared }
    }

    /// What it needs of the window blocks, if they are short. Shared ones count, as it soon slides past them.
    fn unmet_window_need(&self, index: usize, room: &Room) -> Option<Need> {
        let blocks = self.sequences[index].blocks_short(Pool::Window);
        let is_short = blocks + room.window_commitments.blocks() > self.window_blocks.available();
        (self.settings.groups.has_window() && is_short).then(|| Need {
            pool: Pool::Window,
            blocks,
            shared: Vec::new(),
        })
    }

    fn fits(&self, index: usize, need: &Need, room: &Room) -> bool {
        !self.free_slots.is_empty()
            && need.blocks + room.commitments.blocks() <= self.blocks.available()
            && self.unmet_window_need(index, room).is_none()
    }

    /// Preempts sequences of other calls for this one, but only if those that must yield free enough.
    fn make_way(&mut self, index: usize, need: &Need, room: &Room) -> bool {
        let Some(victims) = self.find_victims(index, need, room) else { return false };
        victims.unseated.into_iter().for_each(|index| self.unseat(index));
        victims.preempted.into_iter().for_each(|victim| self.preempt(victim.index));
        true
    }

    fn find_victims(&self, index: usize, need: &Need, room: &Room) -> Option<Victims> {
        let (owner, mut shares) = (self.sequences[index].owner(), Cow::Borrowed(&room.shares));
        let next = self.sequences[index].next_features();
        let needs_encoder = next.is_some_and(|run| !self.images.is_encoded(&run.image.hash));
        let claim = Claim { owner, resource: Resource::Blocks, amount: 0, growing: false, needs_encoder };
        let mut victims = self.victims(claim, need, &mut shares, room.commitments)?;
        if let Some(need) = self.unmet_window_need(index, room) {
            let mut shares = Cow::Owned(self.shares(Pool::Window));
            victims.extend(self.victims(claim, &need, &mut shares, room.window_commitments)?);
            victims.sort_by_key(|victim| victim.index);
            victims.dedup_by_key(|victim| victim.index);
        }
        let mut unseated = None;
        if self.free_slots.is_empty() && !victims.iter().any(|victim| victim.seated) {
            let brings_state = self.sequences[index].recurrent.is_some_and(|id| self.states.holders(id) == 1);
            let resource = if room.can_park || brings_state { Resource::Slots } else { Resource::States };
            let victim = shares.victim(Claim { resource, amount: 1, ..claim })?;
            match resource {
                Resource::Slots => unseated = Some(victim.index),
                _ => victims.push(victim),
            }
        }
        Some(Victims { unseated, preempted: victims })
    }

    /// The sequences that must yield to meet a need, if that is enough. They are taken out of `shares`.
    fn victims(
        &self,
        claim: Claim,
        need: &Need,
        shares: &mut Cow<Shares>,
        mut commitments: Commitments,
    ) -> Option<Vec<Holder>> {
        let claim = Claim { amount: need.blocks, ..claim };
        let pool = self.pool(need.pool);
        let (mut available, mut victims, mut releases) = (pool.available(), Vec::new(), HashMap::new());
        while need.blocks + commitments.blocks() > available {
            let victim = shares.victim(claim)?;
            let sequence = &self.sequences[victim.index];
            let freed = sequence.held(need.pool).iter().filter(|&&block| {
                let released = releases.entry(block).or_insert(0);
                *released += 1;
                *released == pool.holders(block)
            });
            let (freed, promised): (Vec<_>, _) = (freed.collect(), sequence.promised_blocks(need.pool));
            available += freed.iter().filter(|block| !need.shared.contains(block)).count();
            commitments.seated -= usize::from(victim.seated);
            commitments.promised_blocks -= promised;
            shares.to_mut().remove(sequence.owner(), victim, freed.len() + promised);
            victims.push(victim);
        }
        Some(victims)
    }
}
