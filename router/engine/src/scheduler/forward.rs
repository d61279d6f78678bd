//! Spends one step's budget: on decoding sequences, then on prompts, and on drafts if there is no prompt.

use std::collections::HashSet;
use std::mem;

use tengen_proto::{BlockCopy, Forward, ImageSpan, Row, SlotId};

use super::costs::{Budget, Target};
use super::sequence::Sequence;
use super::state::State;
use super::{Plan, Scheduler, Update};

/// The oldest prompt gets the budget divided by this, and the shortest prompts get the rest.
const OLDEST_SHARE: usize = 4;
/// Each scored token takes a whole row of logits in the shard.
const MAX_SCORED_TOKENS: usize = 128;

impl Scheduler {
    pub(super) fn plan_forward(&mut self) -> Option<Plan> {
        let mut copies = Vec::new();
        let (mut decoding, mut decode_units) = (0, 0.0);
        for index in self.select(Sequence::is_decoding) {
            if self.grant(index, 1, &mut copies) == 1 {
                decoding += 1;
                decode_units += self.costs.units(self.sequences[index].computed, 1);
            }
        }
        self.grant_prompts(decode_units, &mut copies);

        let planned = self.select(|sequence| sequence.planned > 0);
        let mut draft_budget = match planned.len() == decoding {
            true => self.settings.cheap_tokens.saturating_sub(decoding),
            false => 0,
        };
        let mut rows = Vec::with_capacity(planned.len());
        for &index in &planned {
            let draft = self.draft(index, draft_budget, &mut copies);
            draft_budget -= draft.len();
            rows.push(self.row(index, draft));
        }
        let ids = planned.iter().map(|&index| self.sequences[index].id).collect();
        (!rows.is_empty()).then_some(Plan::Forward(Forward { copies, rows }, ids))
    }

    fn grant_prompts(&mut self, decode_units: f64, copies: &mut Vec<BlockCopy>) {
        let mut prompts = self.select(|s| s.is_active() && !s.is_decoding() && self.computable(s) > 0);
        let Some(&oldest) = prompts.first() else { return };
        prompts.sort_by_key(|&index| self.sequences[index].gap());

        let budget_for = |target| self.costs.budget(target, decode_units, self.settings.max_prefill_tokens);
        let shortest = &self.sequences[prompts[0]];
        let interactive = budget_for(Target::INTERACTIVE);
        let token_awaited = decode_units > 0.0 || shortest.gap() <= interactive.tokens(shortest.computed);
        let mut budget = if token_awaited { interactive } else { budget_for(Target::THROUGHPUT) };

        let mut filling = HashSet::new();
        let turns = prompts.into_iter().map(|index| (index, 1));
        for (index, share) in [(oldest, OLDEST_SHARE)].into_iter().chain(turns) {
            let sequence = &mut self.sequences[index];
            // If another row fills its next block, it takes that from the cache in the next step.
            let next_block = sequence.reusable_blocks().next().filter(|_| self.settings.prefix_caching);
            let next_hash = next_block.map(|block| sequence.hash(block));
            if sequence.planned == 0 && next_hash.is_some_and(|hash| filling.contains(&hash)) {
                continue;
            }
            if self.grant_share(index, &mut budget, share, copies) > 0 {
                filling.extend(next_hash);
            }
        }
    }

    fn grant_share(
        &mut self,
        index: usize,
        budget: &mut Budget,
        share: usize,
        copies: &mut Vec<BlockCopy>,
    ) -> usize {
        let sequence = &self.sequences[index];
        let start = sequence.computed + sequence.planned;
        let wanted = budget.tokens(start).div_ceil(share).min(self.computable(sequence) - sequence.planned);
        let granted = self.grant(index, wanted, copies);
        budget.spend(start, granted);
        granted
    }

    /// How much of its gap one row can take, which ends before an image that is not encoded yet.
    fn computable(&self, sequence: &Sequence) -> usize {
        let mut runs = sequence.request.feature_runs(sequence.computed..sequence.goal());
        let missing = runs.find(|run| !self.images.is_encoded(&run.image.hash));
        let tokens = missing.map_or(sequence.gap(), |run| run.positions.start - sequence.computed);
        if sequence.scores.is_some() { tokens.min(MAX_SCORED_TOKENS) } else { tokens }
    }

    /// Adds as many of `wanted` tokens to a sequence's row as there are blocks for.
    fn grant(&mut self, index: usize, wanted: usize, copies: &mut Vec<BlockCopy>) -> usize {
        let sequence = &self.sequences[index];
        // An earlier grant may have preempted it.
        if wanted == 0 || !sequence.is_active() {
            return 0;
        }
        let start = sequence.computed + sequence.planned;
        let granted = self.reserve(index, start + wanted, copies) - start;
        self.sequences[index].planned += granted;
        granted
    }

    fn draft(&mut self, index: usize, room: usize, copies: &mut Vec<BlockCopy>) -> Vec<u32> {
        let sequence = &mut self.sequences[index];
        let tokens_left = sequence.request.max_tokens - sequence.generated();
        let most = room.min(self.settings.speculate).min(tokens_left.saturating_sub(1));
        if most == 0 || sequence.constrained {
            return Vec::new();
        }
        let mut draft = sequence.drafter.draft(&sequence.tokens, most);
        let start = sequence.tokens.len();
        draft.truncate(self.reserve_available(index, start + draft.len(), copies) - start);
        draft
    }

    fn row(&mut self, index: usize, draft: Vec<u32>) -> Row {
        let sequence = &mut self.sequences[index];
        // Only a sequence with a slot is granted tokens.
        let slot = sequence.state.slot().unwrap_or(SlotId(0));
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
        let blocks = &sequence.blocks[..(end + draft.len()).div_ceil(tengen_proto::BLOCK_TOKENS)];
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
        }
    }
}
