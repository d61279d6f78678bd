//! Checks all of a `Forward` before any of it is run.

use std::borrow::Cow;
use std::collections::HashSet;
use std::iter;

use anyhow::{Context, Error, Result, ensure};
use tengen_proto::{BLOCK_TOKENS, BlockCopy, Forward, Row, SlotId, WarmupRequest, first_window_block};

use crate::config::Config;
use crate::sampling::{Sampler, check_ids};
use crate::sizing::{self, Counts};

/// What the model and `Warmup` allow.
pub struct Limits {
    blocks: usize,
    window_blocks: usize,
    /// The window, if rows name the window group's blocks apart.
    pub window: Option<usize>,
    slots: u32,
    step_tokens: usize,
    vocab_size: usize,
    /// Ids from this one up are never sampled.
    pub id_limit: usize,
    /// The most tokens of one sequence.
    pub longest: usize,
}

impl Limits {
    pub fn new(config: &Config, request: &WarmupRequest, counts: Counts, window: Option<usize>) -> Self {
        Self {
            blocks: counts.blocks,
            window_blocks: if request.cache_groups { counts.window_blocks } else { 0 },
            window: window.filter(|_| request.cache_groups),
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
        check_copies("copies", &forward.copies, self.blocks)?;
        check_copies("window_copies", &forward.window_copies, self.window_blocks)?;
        let tokens: usize = forward.rows.iter().map(|row| row.token_ids.len()).sum();
        let max = self.step_tokens;
        ensure!(tokens <= max, "{tokens} tokens are more than max_step_tokens, {max}");

        let (mut slots, mut written, mut samplers) = (HashSet::new(), HashSet::new(), Vec::new());
        let mut written_in_window = HashSet::new();
        for (index, row) in forward.rows.iter().enumerate() {
            let mut check = || -> Result<()> {
                self.check_row(row)?;
                ensure!(slots.insert(row.slot), "slot {} has two rows", row.slot);
                for block in &blocks_of(row)[row.start as usize / BLOCK_TOKENS..] {
                    ensure!(written.insert(block), "block {block} is written twice");
                }
                if let Some(window) = self.window {
                    let table = self.check_window(row, window)?;
                    for block in &table
                        [row.start as usize / BLOCK_TOKENS - first_window_block(row.start as usize, window)..]
                    {
                        ensure!(written_in_window.insert(block), "window block {block} is written twice");
                    }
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
        check_blocks(&row.blocks, self.blocks)?;
        check_ids(row.token_ids.iter().chain(&row.score_ids), self.vocab_size).map_err(Error::msg)?;
        ensure!(row.samples as usize <= count, "it asks for {} samples from {count} tokens", row.samples);
        ensure!(scores <= count, "it asks for {scores} scores from {count} tokens");
        ensure!(!row.masked || row.samples == 1, "a masked row takes one sample, not {}", row.samples);
        for span in &row.images {
            let end = span.offset as usize + span.length as usize;
            let fits = span.length > 0 && end <= count;
            ensure!(fits, "an image span is empty or ends past the row's {count} tokens");
        }
        let in_order = row.images.is_sorted_by(|first, second| first.offset + first.length <= second.offset);
        ensure!(in_order, "its image spans overlap or are out of order");
        ensure!(row.rope_lag <= row.start, "its rope_lag is above its start");
        Ok(())
    }

    /// Gives the window blocks that the row reaches.
    fn check_window<'a>(&self, row: &'a Row, window: usize) -> Result<&'a [u32]> {
        check_blocks(&row.window_blocks, self.window_blocks).context("window_blocks")?;
        let (needed, listed) =
            (blocks_of(row).len() - first_window_block(row.start as usize, window), row.window_blocks.len());
        row.window_blocks
            .get(..needed)
            .with_context(|| format!("it lists {listed} window blocks of {needed}"))
    }

    /// The window group's blocks of a checked row, from position 0. One of its own stands in for those passed.
    pub fn window_table<'a>(&self, row: &'a Row) -> Cow<'a, [u32]> {
        let Some(window) = self.window else { return blocks_of(row).into() };
        let passed = iter::repeat_n(row.window_blocks[0], first_window_block(row.start as usize, window));
        passed.chain(row.window_blocks.iter().copied()).collect()
    }
}

fn check_copies(field: &str, copies: &[BlockCopy], count: usize) -> Result<()> {
    for (index, &BlockCopy { source, target }) in copies.iter().enumerate() {
        check_blocks(&[source, target], count).with_context(|| format!("{field}[{index}]"))?;
        ensure!(source != target, "{field}[{index}]: block {source} is copied onto itself");
    }
    Ok(())
}

fn check_blocks(blocks: &[u32], count: usize) -> Result<()> {
    for block in blocks {
        ensure!((*block as usize) < count, "block {block} is outside the cache of {count}");
    }
    Ok(())
}

/// The blocks that a checked row reaches. It may list more.
pub fn blocks_of(row: &Row) -> &[u32] {
    &row.blocks[..(row.start as usize + row.token_ids.len()).div_ceil(BLOCK_TOKENS)]
}
