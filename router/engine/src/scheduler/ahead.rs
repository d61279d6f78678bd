//! Plans the next pass while one runs, when all that it lacks is the tokens that the running one samples.
//!
//! It admits and preempts nobody, so a sequence with a row in flight can only pause or end. Shards run
//! passes in order, so whatever an ended sequence gives back is safe to use in any pass planned later.

use tengen_proto::{BLOCK_TOKENS, Forward, Row};

use super::Scheduler;
use super::sequence::{Sequence, SequenceId};

impl Scheduler {
    /// Continues each row of `running` by one token, if nothing else wants the next step. `running` must be
    /// the only pass that is not committed, and `ids` the sequences behind its rows.
    pub fn plan_ahead(
        &mut self,
        running: &Forward,
        ids: &[SequenceId],
    ) -> Option<(Forward, Vec<SequenceId>)> {
        // Drafts are looked up from the latest token, which is not known yet.
        if !self.settings.plan_ahead || self.settings.speculate > 0 || !self.is_steady(running, ids) {
            return None;
        }
        let going_on = self.select(|sequence| sequence.is_active() && self.goes_on(sequence));
        if going_on.is_empty() || self.would_admit() {
            return None;
        }

        let mut forward = Forward::default();
        let mut at_border = Vec::new();
        for &index in &going_on {
            let start = self.sequences[index].tokens.len();
            // If the blocks run out, those taken so far wait for the same rows in the next `plan`.
            if self.reserve_available(index, start + 1, &mut forward).1.is_some() {
                return None;
            }
            at_border.extend(self.rolls_at(&self.sequences[index], start).then_some(index));
        }
        if at_border.len() > self.states.available() {
            return None;
        }
        forward.state_copies = at_border.into_iter().filter_map(|index| self.fork_state(index)).collect();

        self.steps += 1;
        self.counts.steps_planned_ahead += 1;
        forward.rows = going_on.iter().map(|&index| self.following_row(index)).collect();
        forward.state_trims = self.trim_snapshots(&forward.rows);
        Some((forward, going_on.iter().map(|&index| self.sequences[index].id).collect()))
    }

    /// Whether every active sequence is a stream that has a row in `running`, and is due another.
    fn is_steady(&self, running: &Forward, ids: &[SequenceId]) -> bool {
        let active = || self.sequences.iter().filter(|sequence| sequence.is_active());
        running.rows.iter().all(|row| row.token_ids.len() == 1 && row.samples == 1 && !row.masked)
            && active().all(|sequence| ids.binary_search(&sequence.id).is_ok())
            && self.streams().len() == active().count()
    }

    /// Whether the token that is being sampled will leave it a stream, unless that token ends it early.
    fn goes_on(&self, sequence: &Sequence) -> bool {
        sequence.generated() + 1 < sequence.request.max_tokens
            && sequence.long_rope == self.settings.is_long(sequence.tokens.len() + 1)
    }

    fn following_row(&mut self, index: usize) -> Row {
        let sequence = &mut self.sequences[index];
        sequence.last_step = self.steps;
        let start = sequence.tokens.len();
        Row {
            slot: sequence.state.slot().map_or(0, |slot| slot.0),
            token_ids: vec![0],
            follows_sample: true,
            start: start as u32,
            blocks: sequence.blocks[..=start / BLOCK_TOKENS].iter().map(|block| block.0).collect(),
            samples: 1,
            window_blocks: sequence.window.row(start..start + 1),
            state: sequence.recurrent.map_or(0, |state| state.0),
            long_rope: self.settings.long_rope_after.map(|_| sequence.long_rope),
            rope_lag: self.settings.rope_lag(&sequence.request, start),
            adapter: sequence.request.adapter,
            ..Row::default()
        }
    }
}
