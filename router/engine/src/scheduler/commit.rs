//! Takes in the answer to a forward pass.

use std::sync::Arc;
use std::time::Duration;

use tengen_proto::{BLOCK_TOKENS, Forward, Row, RowOutput, Token};

use super::scores::BlockScores;
use super::state::{State, Tail};
use super::{Scheduler, SequenceId, Update};
use crate::{Event, Finish};

impl Scheduler {
    /// `outputs` has one entry for each row.
    pub fn commit_forward(
        &mut self,
        forward: &Forward,
        ids: &[SequenceId],
        outputs: Vec<RowOutput>,
        elapsed: Duration,
    ) {
        let (mut tokens, mut units) = (0, 0.0);
        for ((row, &id), output) in forward.rows.iter().zip(ids).zip(outputs) {
            tokens += row.token_ids.len();
            units += self.costs.units(row.start as usize, row.token_ids.len());
            let Some(index) = self.index(id) else { continue };
            match check(row, &output) {
                Ok(()) => self.commit_row(index, row, output),
                Err(reason) => self.end(index, Err(reason)),
            }
        }
        self.costs.observe_forward(tokens, units, elapsed);
        self.settle(elapsed);
    }

    fn commit_row(&mut self, index: usize, row: &Row, mut output: RowOutput) {
        let start = row.start as usize;
        let drafted = row.samples.saturating_sub(1) as usize;
        let sequence = &mut self.sequences[index];
        sequence.computed = start + row.token_ids.len() - drafted;
        if matches!(sequence.state, State::Masking(_) | State::Suspended(_)) {
            // It sat out, and will compute its last token again.
            sequence.computed -= 1;
            output.tokens.clear();
        }
        if sequence.computed > sequence.reached || !output.tokens.is_empty() {
            self.ledger.serve(sequence.owner(), !output.tokens.is_empty());
        }
        if drafted > 0 {
            let accepted = output.tokens.len() - 1;
            if sequence.proposal.is_empty() {
                sequence.drafter.record_accepted(accepted);
            }
            self.counts.drafted_tokens += drafted as u64;
            self.counts.accepted_tokens += accepted as u64;
        }
        if let Some(scores) = &mut sequence.scores {
            // After a preemption, a row may cover positions that are scored already.
            let known = scores.len() - start;
            scores.extend(output.scores.into_iter().skip(known));
        }
        let filled = start / BLOCK_TOKENS..sequence.computed / BLOCK_TOKENS;
        let block_scores = filled.map_while(|block| sequence.block_scores(block)).collect();
        let mut finished = false;
        if sequence.generated() == 0 && sequence.computed + 1 >= sequence.request.prompt.len() {
            finished = sequence.request.max_tokens == 0;
            self.share_prompt(index);
        }
        for token in output.tokens {
            finished = finished || self.append(index, token);
        }
        self.publish(index, start, block_scores);
        self.snapshot(index, row);
        self.slide_window(index);
        let sequence = &self.sequences[index];
        if finished {
            self.end(index, Ok(()));
        } else if !sequence.long_rope && self.settings.is_long(sequence.tokens.len()) {
            self.release_cache(index);
            self.sequences[index].switch_to_long_rope();
        }
    }

    /// Hands a computed prompt's scores to its readers, and its blocks to the siblings that wait for them.
    /// Each sibling computes the last token itself, for logits of its own to sample from.
    fn share_prompt(&mut self, index: usize) {
        let (earlier, later) = self.sequences.split_at_mut(index + 1);
        let leader = &mut earlier[index];
        let scores = leader.scores.take().map(Arc::new);
        let (id, cached_tokens) = (leader.id, leader.cached_tokens);
        let report = |id| Some((id, Update::Scores { scores: scores.clone()?, cached_tokens }));
        self.updates.extend(report(id));

        let shared = leader.request.prompt.len() - 1;
        let blocks = &leader.blocks[..shared.div_ceil(BLOCK_TOKENS)];
        let tail = if shared.is_multiple_of(BLOCK_TOKENS) { Tail::Own } else { Tail::Borrowed };
        let mut woken = 0;
        for sibling in later
            .iter_mut()
            .take_while(|s| s.state == State::Following && Arc::ptr_eq(&s.request, &leader.request))
        {
            sibling.state = State::Waiting(tail);
            sibling.scores = None;
            sibling.blocks = blocks.iter().map(|&block| self.blocks.share(block)).collect();
            sibling.window = leader.window.share(shared, &mut self.window_blocks);
            sibling.recurrent = leader.recurrent.filter(|_| shared > 0).map(|state| self.states.share(state));
            sibling.computed = shared;
            sibling.reached = shared;
            sibling.cached_tokens = cached_tokens;
            self.updates.extend(report(sibling.id));
            woken += 1;
        }
        if leader.request.max_tokens == 0 {
            (0..woken).for_each(|_| self.end(index + 1, Ok(())));
        }
    }

    /// Returns whether the token is the sequence's last.
    fn append(&mut self, index: usize, token: Token) -> bool {
        let sequence = &mut self.sequences[index];
        sequence.computed = sequence.tokens.len();
        Arc::make_mut(&mut sequence.tokens).push(token.id);
        sequence.proposal.clear();
        let finish = if sequence.request.eos_ids.contains(&token.id) {
            Some(Finish::Eos)
        } else {
            (sequence.generated() == sequence.request.max_tokens).then_some(Finish::Length)
        };
        let event = Event::Token { token, finish };
        self.updates.push((sequence.id, Update::Event { event, cached_tokens: sequence.cached_tokens }));
        finish.is_some()
    }

    /// Offers the blocks that a row from `start` has filled to the prefix cache, with the scores of the first ones.
    fn publish(&mut self, index: usize, start: usize, scores: Vec<BlockScores>) {
        let sequence = &mut self.sequences[index];
        sequence.reached = sequence.reached.max(sequence.computed);
        if self.settings.prefix_caching {
            for block in start / BLOCK_TOKENS..sequence.computed / BLOCK_TOKENS {
                let hash = sequence.hash(block);
                sequence.blocks[block] = self.blocks.publish(sequence.blocks[block], hash);
                if let Some(id) = sequence.window.block_mut(block) {
                    *id = self.window_blocks.publish(*id, hash);
                }
            }
            for (&block, scores) in sequence.blocks[start / BLOCK_TOKENS..].iter().zip(scores) {
                self.blocks.keep_scores(block, scores);
            }
        }
    }

    fn slide_window(&mut self, index: usize) {
        if self.settings.groups.has_window() {
            let sequence = &mut self.sequences[index];
            let kept = sequence.kept_windows();
            for block in kept[1].clone().filter(|_| sequence.missed_fork) {
                sequence.window.block_mut(block).into_iter().for_each(|id| self.window_blocks.pin(*id));
            }
            sequence.window.slide(sequence.computed, &kept, &mut self.window_blocks);
        }
    }
}

fn check(row: &Row, output: &RowOutput) -> Result<(), String> {
    let samples = row.samples as usize;
    if !output.error.is_empty() {
        Err(output.error.clone())
    } else if !(samples.min(1)..=samples).contains(&output.tokens.len())
        || output.scores.len() != row.score_ids.len()
    {
        Err("the shard's answer does not match the request".into())
    } else {
        Ok(())
    }
}
