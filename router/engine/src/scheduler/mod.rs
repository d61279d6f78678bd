//! Decides what each step computes. Does no I/O and has no clock: `plan`, then commit the answer.
//!
//! There are no prefill and decode phases. Every sequence has a gap of tokens that are not computed
//! yet, and a step spends its budget on those gaps.

mod admit;
mod ahead;
mod blocks;
mod commit;
mod costs;
mod draft;
mod encode;
mod forward;
mod groups;
mod hits;
mod images;
mod ledger;
mod meetings;
mod preempt;
mod prompts;
mod proposals;
mod recurrent;
mod scores;
mod sequence;
mod shares;
mod state;
mod streams;
#[cfg(test)]
mod tests;
mod window;

use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use tengen_proto::{Encode, Forward, Sampling, SlotId, StateTrim, Token};

use self::blocks::{BlockPool, BlockUsage};
use self::costs::StepCosts;
pub use self::groups::Groups;
use self::groups::Pool;
use self::images::{ImageHash, ImagePool};
use self::ledger::Ledger;
pub use self::ledger::{CallId, CallerId, Owner};
pub use self::proposals::{Wish, Wishes};
use self::sequence::Sequence;
pub use self::sequence::{Request, SequenceId};
use self::state::{State, Tail};
use crate::{Event, Image};

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub blocks: usize,
    pub slots: u32,
    pub max_prefill_tokens: usize,
    pub prefix_caching: bool,
    /// The longest draft that is looked up in the context.
    pub speculate: usize,
    /// The most decode and draft tokens in a step. Past this, a draft costs as much as it can save.
    pub cheap_tokens: usize,
    pub image_cache_bytes: usize,
    pub image_token_bytes: usize,
    /// The model's parameter count.
    pub parameters: u64,
    pub vocab_size: u32,
    pub groups: Groups,
    /// A sequence of more tokens than this takes longrope's long factors.
    pub long_rope_after: Option<usize>,
    /// Whether the shards take a pass that follows one which is still running.
    pub plan_ahead: bool,
    /// Whether an image takes fewer rotary positions than tokens.
    pub multimodal_rope: bool,
    /// The longest span of an image, if spans attend both ways and so are never cut. Otherwise 0.
    pub whole_span_tokens: usize,
}

impl Settings {
    /// The span that a row could not begin or end at `border`, as it would be cut.
    fn span_across(&self, request: &Request, border: usize) -> Option<Range<usize>> {
        let images = if self.whole_span_tokens > 0 { &request.images[..] } else { &[] };
        images
            .iter()
            .flat_map(|image| &image.spans)
            .find(|span| span.start < border && border < span.end)
            .cloned()
    }

    /// For a row from `start`. See `Row::rope_lag`.
    fn rope_lag(&self, request: &Request, start: usize) -> u32 {
        let is_past =
            |image: &&Image| self.multimodal_rope && image.spans.last().is_some_and(|span| span.end <= start);
        let grids = request.images.iter().filter(is_past).filter_map(|image| image.chunk.patches);
        grids.map(|grid| grid.rope_lag() as u32).sum()
    }

    fn is_long(&self, tokens: usize) -> bool {
        self.long_rope_after.is_some_and(|most| tokens > most)
    }
}

/// One step.
pub enum Plan {
    /// A pass, and the sequence behind each of its rows.
    Forward(Forward, Vec<SequenceId>),
    Encode(Encode, ImageHash),
}

/// Something that has happened to a sequence.
#[derive(Debug, PartialEq)]
pub enum Update {
    /// The step just planned does work for it. May come more than once.
    Started,
    Event {
        event: Event,
        cached_tokens: usize,
    },
    /// The logprobs of its prompt.
    Scores {
        scores: Arc<Vec<Token>>,
        cached_tokens: usize,
    },
    /// It has been removed, either finished or failed with this reason.
    Ended(Result<(), String>),
}

/// Totals since the start.
#[derive(Clone, Copy, Debug, Default)]
pub struct Counts {
    pub prompt_tokens: u64,
    pub cached_tokens: u64,
    pub preemptions: u64,
    pub late_masks: u64,
    pub drafted_tokens: u64,
    pub accepted_tokens: u64,
    pub encoded_images: u64,
    pub steps_planned_ahead: u64,
}

/// What the scheduler holds at present.
pub struct Load {
    /// Sequences that wait for their first step since arrival or preemption.
    pub queued: usize,
    pub running: usize,
    /// The tokens that the running sequences may grow to.
    pub running_max_tokens: usize,
    pub blocks: BlockUsage,
    pub window_blocks: BlockUsage,
    /// The cached ones are snapshots.
    pub states: BlockUsage,
    /// Of the blocks and states that sequences hold.
    pub used_bytes: usize,
    /// Of those that have ever been held, and so take memory.
    pub touched_bytes: usize,
    pub image_bytes: usize,
}

pub struct Scheduler {
    settings: Settings,
    /// Queued and running alike, oldest first.
    sequences: Vec<Sequence>,
    free_slots: Vec<SlotId>,
    blocks: BlockPool,
    window_blocks: BlockPool,
    states: BlockPool,
    /// Snapshots that can still resume past their border.
    untrimmed: Vec<StateTrim>,
    images: ImagePool,
    costs: StepCosts,
    ledger: Ledger,
    /// How many passes have been planned.
    steps: u64,
    just_encoded: bool,
    encode_steps: u64,
    updates: Vec<(SequenceId, Update)>,
    counts: Counts,
}

impl Scheduler {
    pub fn new(mut settings: Settings) -> Self {
        let Groups { window_blocks, states, snapshots, .. } = settings.groups;
        if settings.groups.is_recurrent() {
            settings.slots = settings.slots.min(states as u32);
            settings.prefix_caching &= snapshots > 0;
        }
        Self {
            settings,
            sequences: Vec::new(),
            free_slots: (0..settings.slots).rev().map(SlotId).collect(),
            blocks: BlockPool::new(settings.blocks),
            window_blocks: BlockPool::new(window_blocks),
            states: BlockPool::with_bounded_cache(states + snapshots, snapshots),
            untrimmed: Vec::new(),
            images: ImagePool::new(settings.image_cache_bytes),
            costs: StepCosts::new(settings.parameters),
            ledger: Ledger::default(),
            steps: 0,
            just_encoded: false,
            encode_steps: 0,
            updates: Vec::new(),
            counts: Counts::default(),
        }
    }

    /// Queues a sequence for each choice: its sampling, and whether it is constrained. The request
    /// must have a prompt and fit the empty caches.
    pub fn add(&mut self, first: SequenceId, request: Request, choices: Vec<(Sampling, bool)>) {
        let request = Arc::new(request);
        let ids = (first.0..).map(SequenceId);
        if request.max_tokens == 0 && !(request.score_prompt && request.prompt.len() > 1) {
            for id in ids.take(choices.len()) {
                let no_scores = Update::Scores { scores: Arc::default(), cached_tokens: 0 };
                self.updates.extend(request.score_prompt.then_some((id, no_scores)));
                self.updates.push((id, Update::Ended(Ok(()))));
            }
            return;
        }
        self.counts.prompt_tokens += request.prompt.len() as u64;
        self.ledger.open(request.owner, choices.len());
        let sibling = |(id, (sampling, constrained))| {
            Sequence::new(id, request.clone(), sampling, constrained, &self.settings)
        };
        let place = self.sequences.partition_point(|sequence| sequence.id < first);
        self.sequences.splice(place..place, ids.zip(choices).map(sibling));
        if let Some(leader) = self.index(first) {
            self.sequences[leader].state = State::Waiting(Tail::Own);
        }
    }

    pub fn cancel(&mut self, id: SequenceId) {
        if let Some(index) = self.index(id) {
            self.remove(index);
        }
    }

    /// A paused sequence gets no steps, and is the first to lose its blocks and its slot.
    pub fn set_paused(&mut self, id: SequenceId, paused: bool) {
        let Some(index) = self.index(id) else { return };
        let state = &mut self.sequences[index].state;
        *state = match (*state, paused) {
            (State::Running(slot), true) => State::Paused(slot),
            (State::Paused(slot), false) => State::Running(slot),
            (State::Admitted(..) | State::Waiting(_) | State::Masking(_), true) => {
                self.free_slots.extend(state.slot());
                State::Suspended(state.tail())
            }
            (State::Suspended(tail), false) => State::Waiting(tail),
            (unchanged, _) => unchanged,
        };
    }

    /// Throws away what the pass about to be committed samples for a row, whose mask came too late.
    ///
    /// The shard has counted that sample in its penalties, so the sequence's next row is an admission.
    pub fn sit_out(&mut self, id: SequenceId) {
        let Some(index) = self.index(id) else { return };
        self.counts.late_masks += 1;
        let state = self.sequences[index].state;
        self.sequences[index].state = state.slot().map_or(state, State::Masking);
        if state.is_paused() {
            self.set_paused(id, true);
        }
    }

    pub fn masks_ready(&mut self, ids: Vec<SequenceId>) {
        for id in ids {
            if let Some(index) = self.index(id)
                && let State::Masking(slot) = self.sequences[index].state
            {
                self.sequences[index].state = State::Admitted(slot, Tail::Own);
            }
        }
    }

    /// The next step, if there is any work. All earlier steps must have been committed, and this one must be
    /// before any sequence is added or cancelled.
    pub fn plan(&mut self) -> Option<Plan> {
        self.admit();
        for index in 0..self.sequences.len() {
            if self.sequences[index].is_active() {
                self.take_cache_hits(index);
            }
        }
        // Images and text take turns.
        let encode = if mem::take(&mut self.just_encoded) { None } else { self.plan_encode(false) };
        let mut plan = encode.or_else(|| self.plan_forward()).or_else(|| self.plan_encode(true));
        while plan.is_none() && self.break_deadlock() {
            plan = self.plan_forward();
        }
        plan
    }

    pub fn take_updates(&mut self) -> Vec<(SequenceId, Update)> {
        mem::take(&mut self.updates)
    }

    pub fn counts(&self) -> Counts {
        self.counts
    }

    pub fn load(&self) -> Load {
        let is_running =
            |s: &&Sequence| matches!(s.state, State::Running(_) | State::Masking(_) | State::Paused(_));
        let running = || self.sequences.iter().filter(is_running);
        let pools = [&self.blocks, &self.window_blocks, &self.states];
        let bytes = |count: fn(&BlockPool) -> usize| {
            pools
                .into_iter()
                .zip(self.settings.groups.unit_bytes)
                .map(|(pool, unit)| count(pool) * unit)
                .sum()
        };
        Load {
            queued: self.sequences.len() - running().count(),
            running: running().count(),
            running_max_tokens: running().map(|s| s.request.prompt.len() + s.request.max_tokens).sum(),
            blocks: self.blocks.usage(),
            window_blocks: self.window_blocks.usage(),
            states: self.states.usage(),
            used_bytes: bytes(|pool| pool.usage().used),
            touched_bytes: bytes(BlockPool::touched),
            image_bytes: self.images.bytes(),
        }
    }

    fn index(&self, id: SequenceId) -> Option<usize> {
        self.sequences.binary_search_by_key(&id, |sequence| sequence.id).ok()
    }

    /// The indexes of the sequences that pass a test, oldest first.
    fn select(&self, test: impl Fn(&Sequence) -> bool) -> Vec<usize> {
        (0..self.sequences.len()).filter(|&index| test(&self.sequences[index])).collect()
    }

    fn pool(&self, pool: Pool) -> &BlockPool {
        match pool {
            Pool::Full => &self.blocks,
            Pool::Window => &self.window_blocks,
        }
    }

    /// Whether siblings wait for this sequence to compute their prompt.
    fn is_followed(&self, index: usize) -> bool {
        self.sequences.get(index + 1).is_some_and(|next| next.state == State::Following)
    }

    /// Takes back all that a sequence has computed.
    fn release_cache(&mut self, index: usize) {
        let sequence = &mut self.sequences[index];
        sequence.release_blocks(0, &mut self.blocks);
        sequence.window.release(&mut self.window_blocks);
        if let Some(hash) = sequence.rolling_snapshot.take() {
            self.states.keep(&hash);
        }
        for state in [sequence.border_state.take(), sequence.recurrent.take()].into_iter().flatten() {
            self.states.pass(state);
        }
    }

    /// Takes back a sequence's slot and blocks. It keeps its tokens and its place in the queue.
    fn release(&mut self, index: usize) {
        self.release_cache(index);
        let sequence = &mut self.sequences[index];
        self.free_slots.extend(sequence.state.slot());
        sequence.state =
            if sequence.state.is_paused() { State::Suspended(Tail::Own) } else { State::Waiting(Tail::Own) };
    }

    /// Ends a step's accounts.
    fn settle(&mut self, elapsed: Duration) {
        self.ledger.settle(self.sequences.iter().filter(|s| s.wants_step()).map(Sequence::owner), elapsed);
    }

    fn remove(&mut self, index: usize) {
        let followed = self.sequences[index].state == State::Following;
        self.release(index);
        let gone = self.sequences.remove(index);
        self.ledger.close(gone.owner());
        // The next sibling takes over the prompt, unless an earlier one is computing it.
        if let Some(next_sibling) = self.sequences.get_mut(index)
            && Arc::ptr_eq(&next_sibling.request, &gone.request)
            && next_sibling.state == State::Following
            && !followed
        {
            next_sibling.state = State::Waiting(Tail::Own);
        }
    }

    fn end(&mut self, index: usize, outcome: Result<(), String>) {
        self.updates.push((self.sequences[index].id, Update::Ended(outcome)));
        self.remove(index);
    }
}
