//! Spends one step's budget: on decoding sequences, then on prompts, and on drafts if there is no prompt.

use std::mem;

use tengen_proto::{Forward, ImageSpan, Row, SlotId};

use super::sequence::Sequence;
use super::state::State;
use super::{Plan, Scheduler, Update};

impl Scheduler {
    pub(super) fn plan_forward(&mut self) -> Option<Plan> {
        let mut forward = Forward::default();
        for index in self.streams() {
            self.grant(index, 1, &mut forward);
        }
        let streams = self.sequences.iter().filter(|sequence| sequence.planned > 0);
        let decode_units = streams.map(|sequence| self.costs.units(sequence.computed, 1)).sum();
        self.grant_prompts(decode_units, &mut forward);

        self.steps += 1;
        let mut planned = self.select(|sequence| sequence.planned > 0);
        if self.settings.groups.is_recurrent() {
            planned.retain(|&index| {
                let has_state = self.own_state(index, &mut forward.state_copies);
                if !has_state {
                    self.preempt(index);
                }
                has_state
            });
        }
        if planned.is_empty() {
            return None;
        }
        let mut draft_budget = match planned.iter().all(|&index| self.sequences[index].is_decoding()) {
            true => self.settings.cheap_tokens.saturating_sub(planned.len()),
            false => 0,
        };
        let mut rows = Vec::with_capacity(planned.len());
        for &index in &planned {
            let draft = self.draft(index, draft_budget, &mut forward);
            draft_budget -= draft.len();
            rows.push(self.row(index, draft));
        }
        let ids = planned.iter().map(|&index| self.sequences[index].id).collect();
        let state_trims = self.trim_snapshots(&rows);
        Some(Plan::Forward(Forward { rows, state_trims, ..forward }, ids))
    }

    /// How much of its gap one row can take, which ends before an image that is not encoded yet.
    pub(super) fn computable(&self, sequence: &Sequence) -> usize {
        let end = self.row_limit(sequence);
        let mut runs = sequence.request.feature_runs(sequence.computed..end);
        let missing = runs.find(|run| !self.images.is_encoded(&run.image.hash));
        let longest = self.settings.groups.longest_row().max(self.settings.whole_span_tokens);
        (missing.map_or(end, |run| run.positions.start) - sequence.computed).min(longest)
    }

    /// Adds as many of `wanted` tokens to a sequence's row as there are blocks for, and as cut no span.
    pub(super) fn grant(&mut self, index: usize, wanted: usize, forward: &mut Forward) -> usize {
        let sequence = &self.sequences[index];
        // An earlier grant may have preempted it.
        if wanted == 0 || !sequence.is_active() {
            return 0;
        }
        let start = sequence.computed + sequence.planned;
        let end = self.before_span(index, start + wanted).max(start);
        if end == start {
            return 0;
        }
        let reserved = self.reserve(index, end, forward);
        let granted = self.before_span(index, reserved).max(start) - start;
        self.sequences[index].planned += granted;
        granted
    }

    /// `end`, or the start of the span that it would cut.
    fn before_span(&self, index: usize, end: usize) -> usize {
        self.settings.span_across(&self.sequences[index].request, end).map_or(end, |span| span.start)
    }

    /// The longest draft that a sequence can take, within `room`.
    pub(super) fn longest_draft(&self, index: usize, room: usize) -> usize {
        let sequence = &self.sequences[index];
        let tokens_left = sequence.request.max_tokens - sequence.generated();
        let mut most = if sequence.constrained { 0 } else { room.min(tokens_left.saturating_sub(1)) };
        if let Some(longest) = self.settings.long_rope_after.filter(|_| !sequence.long_rope) {
            // A draft beyond that would be checked with the wrong factors.
            most = most.min(longest.saturating_sub(sequence.tokens.len()));
        }
        most
    }

    fn draft(&mut self, index: usize, room: usize, forward: &mut Forward) -> Vec<u32> {
        let (most, sequence) = (self.longest_draft(index, room), &mut self.sequences[index]);
        let mut draft = match &sequence.proposal[..] {
            [] => sequence.drafter.draft(&sequence.tokens, most.min(self.settings.speculate)),
            proposal => proposal[..most.min(proposal.len())].to_vec(),
        };
        if draft.is_empty() {
            return draft;
        }
        let start = sequence.tokens.len();
        draft.truncate(self.reserve_available(index, start + draft.len(), forward).0 - start);
        draft
    }

    fn row(&mut self, index: usize, draft: Vec<u32>) -> Row {
        let Sequence { computed, planned, .. } = self.sequences[index];
        let positions = computed..computed + planned + draft.len();
        let tentative = self.tentative(index, positions.clone(), draft.len()) as u32;
        let sequence = &mut self.sequences[index];
        // Only a sequence with a slot is granted tokens.
        let slot = sequence.state.slot().unwrap_or(SlotId(0));
        sequence.last_step = self.steps;
        let start = sequence.computed;
        let end = start + mem::take(&mut sequence.planned);
        let samples = if end == sequence.tokens.len() { 1 + draft.len() as u32 } else { 0 };
        let prompt = &sequence.request.prompt;
        let score_ids = match &sequence.scores {
            Some(scores) if end > scores.len() => prompt[start + 1..prompt.len().min(end + 1)].to_vec(),
            _ => Vec::new(),
        };
        let images = sequence.request.feature_runs(start..end).filter_map(|run| {
            Some(ImageSpan {
                image_slot: self.images.read(&run.image.hash)?.0,
                offset: (run.positions.start - start) as u32,
                first_feature: run.first_feature as u32,
                length: run.positions.len() as u32,
            })
        });
        let admitted = mem::replace(&mut sequence.state, State::Running(slot)) != State::Running(slot);
        self.updates.extend(admitted.then_some((sequence.id, Update::Started)));
        let blocks = &sequence.blocks[..positions.end.div_ceil(tengen_proto::BLOCK_TOKENS)];
        Row {
            slot: slot.0,
            token_ids: [&sequence.tokens[start..end], &draft].concat(),
            start: start as u32,
            blocks: blocks.iter().map(|block| block.0).collect(),
            samples,
            score_ids,
            images: images.collect(),
            admission: admitted.then(|| sequence.admission()),
            masked: sequence.constrained && samples > 0,
            window_blocks: sequence.window.row(positions),
            state: sequence.recurrent.map_or(0, |state| state.0),
            tentative,
            long_rope: self.settings.long_rope_after.map(|_| sequence.long_rope),
            follows_sample: false,
            rope_lag: self.settings.rope_lag(&sequence.request, start),
            adapter: sequence.request.adapter,
        }
    }
}
