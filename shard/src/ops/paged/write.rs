//! Scatters a step's keys or values into their pages.

use anyhow::Result;
use candle_core::{Device, Tensor};
use tengen_proto::BLOCK_TOKENS;

use super::varlen::slot;
use crate::ops::Sequence;

/// candle's CUDA scatter goes through its rows one after another, so a prompt's whole blocks move
/// as one row each, and only the rest token by token.
pub struct Scatters(Vec<Scatter>);

struct Scatter {
    /// Which of the step's tokens move, unless all do.
    sources: Option<Tensor>,
    /// `(rows, values in a row)`, with each row's target repeated along it.
    targets: Tensor,
}

impl Scatters {
    /// `width` is the number of values that one token stores.
    pub fn new(sequences: &[Sequence], width: usize, device: &Device) -> Result<Self> {
        let mut blocks = (Vec::new(), Vec::new());
        let mut singles = (Vec::new(), Vec::new());
        let mut token = 0;
        for sequence in sequences {
            let (mut position, end) = (sequence.start, sequence.start + sequence.len);
            while position < end {
                let whole = position.is_multiple_of(BLOCK_TOKENS) && end - position >= BLOCK_TOKENS;
                let ((sources, targets), run) =
                    if whole { (&mut blocks, BLOCK_TOKENS) } else { (&mut singles, 1) };
                sources.extend(token..token + run as u32);
                targets.push((slot(sequence.blocks, position) / run) as u32);
                token += run as u32;
                position += run;
            }
        }
        let scatter = |(sources, targets): (Vec<u32>, Vec<u32>)| {
            let shape = (targets.len(), sources.len() / targets.len() * width);
            let some = sources.len() < token as usize;
            Ok(Scatter {
                sources: some.then(|| Tensor::new(sources, device)).transpose()?,
                targets: Tensor::new(targets, device)?.unsqueeze(1)?.broadcast_as(shape)?.contiguous()?,
            })
        };
        let used = [blocks, singles].into_iter().filter(|(sources, _)| !sources.is_empty());
        Ok(Self(used.map(scatter).collect::<Result<_>>()?))
    }

    pub fn apply(&self, pages: &Tensor, tokens: &Tensor) -> Result<()> {
        let tokens = tokens.contiguous()?;
        for Scatter { sources, targets } in &self.0 {
            let rows = match sources {
                Some(sources) => tokens.index_select(sources, 0)?,
                None => tokens.clone(),
            };
            // Reshaping a contiguous tensor shares its storage, so this writes the pages.
            pages.reshape(((), targets.dim(1)?))?.scatter_set(targets, &rows.reshape(targets.shape())?, 0)?;
        }
        Ok(())
    }
}
