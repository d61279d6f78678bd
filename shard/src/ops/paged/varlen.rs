//! A step's sequences, in the terms of flash attention's variable-length paged call.

use tengen_proto::BLOCK_TOKENS;

use crate::ops::Sequence;

/// A causal sequence's queries line up with the end of its keys: the last query sees the last key.
#[derive(Debug, PartialEq)]
pub struct Varlen {
    /// Cumulative counts from 0, so one longer than the batch.
    pub seqlens_q: Vec<u32>,
    /// Likewise, counting the tokens already cached and those of this step.
    pub seqlens_k: Vec<u32>,
    /// A row of `table_width` blocks for each sequence. The padding is never read.
    pub block_table: Vec<u32>,
    pub table_width: usize,
    /// For each sequence that sees all its keys, the position of its first query.
    pub both_ways: Vec<Option<usize>>,
}

impl Varlen {
    pub fn new(sequences: &[Sequence]) -> Self {
        let blocks = |sequence: &Sequence| sequence.end().div_ceil(BLOCK_TOKENS);
        let table_width = sequences.iter().map(blocks).max().unwrap_or(0);
        let both_ways =
            sequences.iter().map(|sequence| (sequence.reach > 0).then_some(sequence.start)).collect();
        let mut varlen =
            Self { seqlens_q: vec![0], seqlens_k: vec![0], block_table: Vec::new(), table_width, both_ways };
        for (row, sequence) in sequences.iter().enumerate() {
            varlen.seqlens_q.push(varlen.seqlens_q[row] + sequence.len as u32);
            varlen.seqlens_k.push(varlen.seqlens_k[row] + sequence.end() as u32);
            varlen.block_table.extend(&sequence.blocks[..blocks(sequence)]);
            varlen.block_table.resize((row + 1) * table_width, 0);
        }
        varlen
    }
}

/// The counts that were summed into `cumulative`.
pub fn lengths(cumulative: &[u32]) -> impl Iterator<Item = usize> {
    cumulative.array_windows().map(|[start, end]| (end - start) as usize)
}

/// A model's window counts the token itself, and flash attention's only the tokens before it.
pub fn window_left(window: Option<usize>) -> Option<usize> {
    window.map(|window| window.saturating_sub(1))
}

/// Where a position is kept, counted in tokens from the start of the pages.
pub fn slot(blocks: &[u32], position: usize) -> usize {
    blocks[position / BLOCK_TOKENS] as usize * BLOCK_TOKENS + position % BLOCK_TOKENS
}
