//! The one decoder, for every family, device and shard count. Knows nothing of requests or sampling.

mod batch;
mod builder;
mod caches;
mod embeddings;
mod experts;
mod feed_forward;
mod layer;
mod load;
mod mixers;
mod mlp;
mod routing;
mod states;
mod step;
#[cfg(test)]
mod tests;

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

pub use self::batch::{Batch, Run};
pub use self::caches::Caches;
use self::embeddings::{LayerEmbeddings, Table};
use self::layer::Layer;
pub use self::states::RecurrentStates;
pub use self::step::Compute;
use self::step::{Context, Step, Tables};
use crate::config::{AttentionConfig, Config, MixerConfig};
use crate::layout::Layout;

/// One rank's part of the decoder.
pub struct Decoder {
    pub config: Config,
    pub layout: Layout,
    /// How the matrices are stored in the checkpoint.
    pub stored: candle_core::DType,
    embeddings: Table,
    layer_embeddings: Option<LayerEmbeddings>,
    layers: Vec<Layer>,
    norm: Tensor,
    /// `None` where the embeddings serve as the head.
    head: Option<Table>,
}

impl Decoder {
    /// The ids whose embeddings and logits are this rank's.
    pub fn vocabulary(&self) -> &Range<usize> {
        &self.embeddings.ids
    }

    /// Adds the batch to the caches. Gives the final states of the wanted tokens, if there are any.
    pub fn forward(&self, compute: &Compute, caches: &mut Caches, batch: &Batch) -> Result<Option<Tensor>> {
        let context = Context { ops: &*compute.ops, collective: &compute.collective, config: &self.config };
        let mut x = self.embed(context, batch)?;
        let inputs = self.layer_embeddings.as_ref().map(|table| table.inputs(context, &batch.tokens, &x));
        let inputs = inputs.transpose()?;

        let (last, tables) = (self.last_writer(), Tables::new(&batch.runs));
        let mut step = Step::advancing(context, caches, &tables)?;
        for layer in &self.layers[..last] {
            x = layer.finish(context, &x, &layer.mix(context, &mut step, &x)?, inputs.as_ref())?;
        }
        let mixed = self.layers[last].mix(context, &mut step, &x)?;
        drop(step);

        // The caches are complete, so only the wanted tokens need the rest.
        if batch.wanted.is_empty() {
            return Ok(None);
        }
        let wanted = Tensor::new(batch.wanted.as_slice(), x.device())?;
        let select = |all: Tensor| all.contiguous()?.index_select(&wanted, 0);
        let inputs = inputs.map(select).transpose()?;
        x = self.layers[last].finish(context, &select(x)?, &select(mixed)?, inputs.as_ref())?;
        if last + 1 < self.layers.len() {
            let runs = batch.wanted_runs();
            let tables = Tables::new(&runs);
            let mut step = Step::attending(context, caches, &tables)?;
            for layer in &self.layers[last + 1..] {
                x = layer.finish(context, &x, &layer.mix(context, &mut step, &x)?, inputs.as_ref())?;
            }
        }
        context.normed(&x, &self.norm).map(Some)
    }

    /// The logits of this rank's part of the vocabulary.
    pub fn logits(&self, states: &Tensor) -> Result<Tensor> {
        // A state has far fewer values to scale than its logits.
        let scaled = self.config.logit_scale.map(|scale| states * scale).transpose()?;
        let logits =
            self.head.as_ref().unwrap_or(&self.embeddings).rows.apply(scaled.as_ref().unwrap_or(states))?;
        Ok(match self.config.logit_cap {
            Some(cap) => ((logits / cap)?.tanh()? * cap)?,
            None => logits,
        })
    }

    /// The last layer that writes to a cache. Any after it read earlier layers' keys and values.
    fn last_writer(&self) -> usize {
        let reads =
            |mixer| matches!(mixer, MixerConfig::Attention(AttentionConfig { shared_with: Some(_), .. }));
        self.config.layers.iter().rposition(|layer| !reads(layer.mixer)).unwrap_or(0)
    }

    fn embed(&self, context: Context, batch: &Batch) -> Result<Tensor> {
        let mut x = self.embeddings.lookup(context, &batch.tokens)?;
        if let Some(scale) = self.config.embedding_scale {
            x = (x * scale)?;
        }
        for (first, features) in &batch.images {
            x.slice_set(&features.contiguous()?, 0, *first)?;
        }
        Ok(x)
    }
}
