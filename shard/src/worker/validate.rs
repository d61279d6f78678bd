//! Checks all of a `Forward` before any of it is run.

use std::collections::HashSet;

use anyhow::{Context, Error, Result, ensure};
use tengen_proto::{BLOCK_TOKENS, BlockCopy, Forward, Row, SlotId, WarmupRequest};

use crate::config::Config;
use crate::sampling::{Sampler, check_ids};
use crate::sizing;

/// What the model and `Warmup` allow.
pub struct Limits {
    blocks: usize,
    slots: u32,
    step_tokens: usize,
    vocab_size: usize,
    /// Ids from this one up are never sampled.
    pub id_limit: usize,
    /// The most tokens of one sequence.
    pub longest: usize,
}

impl Limits {
    pub fn new(config: &Config, request: &WarmupRequest, blocks: usize) -> Self {
        Self {
            blocks,
            slots: request.slots,
            step_tokens: request.max_step_tokens as usize,
            vocab_size: config.vocab_size,
            id_limit: match request.tokenizer_vocab_size as usize {
                0 => config.vocab_size,
                known => known.min(config.vocab_size),
            },
            longest: sizing::longest_sequence(config, request),
        }
    }

    /// Gives the samplers of the slots that the pass admits. `admitted` says whether a slot has one already.
    pub fn check(
        &self,
        forward: &Forward,
        admitted: impl Fn(SlotId) -> bool,
    ) -> Result<Vec<(SlotId, Sampler)>> {
        for (index, &BlockCopy { source, target }) in forward.copies.iter().enumerate() {
            self.check_blocks(&[source, target]).with_context(|| format!("copies[{index}]"))?;
            ensure!(source != target, "copies[{index}]: block {source} is copied onto itself");
        }
        let tokens: usize = forward.rows.iter().map(|row| row.token_ids.len()).sum();
        let max = self.step_tokens;
        ensure!(tokens <= max, "{tokens} tokens are more than max_step_tokens, {max}");

        let (mut slots, mut written, mut samplers) = (HashSet::new(), HashSet::new(), Vec::new());
        for (index, row) in forward.rows.iter().enumerate() {
            let mut check = || -> Result<()> {
                self.check_row(row)?;
                ensure!(slots.insert(row.slot), "slot {} has two rows", row.slot);
                for block in &blocks_of(row)[row.start as usize / BLOCK_TOKENS..] {
                    ensure!(written.insert(block), "block {block} is written twice");
                }
                if let Some(admission) = &row.admission {
                    let sampler = Sampler::admit(admission, self.vocab_size, self.id_limit);
                    samplers.push((SlotId(row.slot), sampler.map_err(Error::msg).context("admission")?));
                } else if row.samples > 0 || !row.score_ids.is_empty() {
                    ensure!(admitted(SlotId(row.slot)), "slot {} has had no admission", row.slot);
                }
                Ok(())
            };
            check().with_context(|| format!("rows[{index}]"))?;
        }
        Ok(samplers)
    }

    fn check_row(&self, row: &Row) -> Result<()> {
        let (count, scores, blocks) = (row.token_ids.len(), row.score_ids.len(), row.blocks.len());
        let end = row.start as usize + count;
        ensure!(row.slot < self.slots, "slot {} is not below {}", row.slot, self.slots);
        ensure!(count > 0, "it has no tokens");
        ensure!(end <= self.longest, "it ends at position {end}, past the limit of {}", self.longest);
        ensure!(end <= blocks * BLOCK_TOKENS, "{blocks} blocks cannot hold {end} tokens");
        self.check_blocks(&row.blocks)?;
        check_ids(row.token_ids.iter().chain(&row.score_ids), self.vocab_size).map_err(Error::msg)?;
        ensure!(row.samples as usize <= count, "it asks for {} samples from {count} tokens", row.samples);
        ensure!(scores <= count, "it asks for {scores} scores from {count} tokens");
        ensure!(!row.masked || row.samples == 1, "a masked row takes one sample, not {}", row.samples);
        for span in &row.images {
            let end = span.offset as usize + span.length as usize;
            let fits = span.length > 0 && end <= count;
            ensure!(fits, "an image span is empty or ends past the row's {count} tokens");
        }
        Ok(())
    }

    fn check_blocks(&self, blocks: &[u32]) -> Result<()> {
        for block in blocks {
            ensure!((*block as usize) < self.blocks, "block {block} is outside the cache of {}", self.blocks);
        }
        Ok(())
    }
}

/// The blocks that a checked row reaches. It may list more.
pub fn blocks_of(row: &Row) -> &[u32] {
    &row.blocks[..(row.start as usize + row.token_ids.len()).div_ceil(BLOCK_TOKENS)]
}
