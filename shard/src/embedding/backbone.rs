//! What turns texts into a state for each token: an encoder, or a decoder.

use anyhow::Result;
use candle_core::{DType, Tensor};
use tengen_proto::{BLOCK_TOKENS, Text};

use crate::model::Compute;

/// Takes the index of a text, a position in it, and that token's final state.
pub type Sink<'a> = &'a mut dyn FnMut(usize, usize, &[f32]);

/// What a step may hold, and the longest text.
#[derive(Clone, Copy)]
pub struct Sizes {
    pub step_tokens: usize,
    pub step_texts: usize,
    pub longest: usize,
}

impl Sizes {
    /// Each text begins a block of its own.
    pub fn step_blocks(self) -> usize {
        self.step_tokens / BLOCK_TOKENS + self.step_texts
    }

    pub fn longest_blocks(self) -> usize {
        self.longest.div_ceil(BLOCK_TOKENS)
    }
}

pub trait Backbone {
    fn make_caches(&mut self, compute: &Compute, sizes: Sizes) -> Result<()>;

    /// Runs texts that fit one step.
    fn run(&mut self, compute: &Compute, texts: &[Text], sink: Sink) -> Result<()>;

    /// Runs the piece of a long text that has this `index`, and says whether it was the last.
    fn run_piece(&mut self, compute: &Compute, text: &Text, index: usize, sink: Sink) -> Result<bool>;
}

/// The blocks of each text, out of `blocks`.
pub fn blocks_of<'a>(texts: &[Text], mut blocks: &'a [u32]) -> Vec<&'a [u32]> {
    texts.iter().filter_map(|text| blocks.split_off(..text.token_ids.len().div_ceil(BLOCK_TOKENS))).collect()
}

/// Hands over each row of `states`. `places` has its text and its position.
pub fn drain(states: &Tensor, places: impl Iterator<Item = (usize, usize)>, sink: Sink) -> Result<()> {
    let values = states.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?;
    places
        .zip(values.chunks_exact(states.dim(1)?))
        .for_each(|((text, position), state)| sink(text, position, state));
    Ok(())
}
