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
mod states;
mod step;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use candle_core::Tensor;

pub use self::batch::{Batch, ImageRun, Run};
pub use self::builder::{shifted, values_of};
pub use self::caches::Caches;
use self::embeddings::{LayerEmbeddings, Table};
use self::layer::Layer;
pub use self::states::RecurrentStates;
pub use self::step::Compute;
use self::step::{Context, Step, Tables};
use crate::config::{AttentionConfig, Config, MixerConfig};
use crate::layout::Layout;
use crate::ops::{Ops, Residual, Selection, Tokens};

/// One rank's part of the decoder.
pub struct Decoder {
    pub config: Config,
    pub layout: Layout,
    /// How the embeddings are stored in the checkpoint, unless they are quantized.
    pub stored: Option<candle_core::DType>,
    embeddings: Table,
    layer_embeddings: Option<LayerEmbeddings>,
    layers: Vec<Layer>,
    norm: Tensor,
    /// `None` where the embeddings serve as the head.
    head: Option<Table>,
    /// `None` without adapters.
    pub selection: Option<Rc<Selection>>,
}

impl Decoder {
    /// The ids whose embeddings and logits are this rank's.
    pub fn vocabulary(&self) -> &Range<usize> {
        &self.embeddings.ids
    }

    /// Adds the batch to the caches. Gives the final states of the wanted tokens, if there are any.
    pub fn forward(&self, compute: &Compute, caches: &mut Caches, batch: &Batch) -> Result<Option<Tensor>> {
        let context = Context { ops: &*compute.ops, collective: &compute.collective, config: &self.config };
        let tables = Tables::new(&self.config, &batch.runs);
        let (tokens, mut step) = self.begin(context.ops, caches, batch, &tables)?;
        let sum = self.embed(context, &tokens, batch)?;
        let inputs = self.layer_embeddings.as_ref().map(|table| table.inputs(context, &tokens, &sum));
        let inputs = inputs.transpose()?;
        let mut x = Residual { normed: context.normed(&sum, self.layers[0].input_norm())?, sum };
        let levels = batch.images().map(|(_, features)| features.dims()[1] / self.config.hidden_size).max();
        let deep = (levels.unwrap_or(1) - 1).min(self.layers.len());
        for layer in 0..deep {
            x = self.run(context, &mut step, layer..layer + 1, x, inputs.as_ref())?;
            self.add_deep_features(context, layer, &x, batch)?;
        }

        let device = x.sum.device().clone();
        let wanted = || Tensor::new(&batch.wanted[..], &device);
        let last = self.last_writer();
        if batch.wants_all() || last < deep {
            let all = self.run(context, &mut step, deep..self.layers.len(), x, inputs.as_ref())?.normed;
            let select =
                || if batch.wants_all() { Ok(all) } else { all.contiguous()?.index_select(&wanted()?, 0) };
            return Ok((!batch.wanted.is_empty()).then(select).transpose()?);
        }

        let x = self.run(context, &mut step, deep..last, x, inputs.as_ref())?;
        let mixed = self.layers[last].mix(context, &mut step, &x)?;
        drop(step);
        // The caches are complete, so only the wanted tokens need the rest.
        if batch.wanted.is_empty() {
            return Ok(None);
        }
        self.select_adapters(context.ops, batch, &batch.wanted);
        let wanted = wanted()?;
        let select = |all: Tensor| all.contiguous()?.index_select(&wanted, 0);
        let (inputs, next) = (inputs.map(select).transpose()?, self.norm_after(last));
        let mut x =
            self.layers[last].finish(context, &select(x.sum)?, &select(mixed)?, inputs.as_ref(), next)?;
        if last + 1 < self.layers.len() {
            let runs = batch.wanted_runs();
            let tables = Tables::new(&self.config, &runs);
            let mut step = Step::attending(caches, &tables)?;
            x = self.run(context, &mut step, last + 1..self.layers.len(), x, inputs.as_ref())?;
        }
        Ok(Some(x.normed))
    }

    /// Does what `forward` does before its first operation, for a step that a graph will replay.
    pub fn stage(&self, ops: &dyn Ops, caches: &mut Caches, batch: &Batch) -> Result<()> {
        self.begin(ops, caches, batch, &Tables::new(&self.config, &batch.runs)).map(drop)
    }

    fn begin<'a>(
        &self,
        ops: &dyn Ops,
        caches: &'a mut Caches,
        batch: &'a Batch,
        tables: &'a Tables<'a>,
    ) -> Result<(Tokens<'a>, Step<'a>)> {
        self.selection.iter().for_each(|selection| selection.set(ops, batch.adapters()));
        Ok((ops.tokens(&batch.tokens), Step::advancing(caches, tables)?))
    }

    /// Tells adapted layers that their rows are now these of the batch's tokens.
    pub fn select_adapters(&self, ops: &dyn Ops, batch: &Batch, tokens: &[u32]) {
        if let Some(selection) = &self.selection {
            let all = batch.adapters();
            selection.set(ops, tokens.iter().map(|token| all[*token as usize]).collect());
        }
    }

    fn run(
        &self,
        context: Context,
        step: &mut Step,
        mut layers: Range<usize>,
        x: Residual,
        inputs: Option<&Tensor>,
    ) -> Result<Residual> {
        layers.try_fold(x, |x, index| {
            let layer = &self.layers[index];
            layer.finish(context, &x.sum, &layer.mix(context, step, &x)?, inputs, self.norm_after(index))
        })
    }

    fn norm_after(&self, layer: usize) -> &Tensor {
        self.layers.get(layer + 1).map_or(&self.norm, Layer::input_norm)
    }

    /// The logits of this rank's part of the vocabulary.
    pub fn logits(&self, ops: &dyn Ops, states: &Tensor) -> Result<Tensor> {
        // A state has far fewer values to scale than its logits.
        let scaled = self.config.logit_scale.map(|scale| ops.scale(states, scale)).transpose()?;
        let logits = self
            .head
            .as_ref()
            .unwrap_or(&self.embeddings)
            .rows
            .apply_precisely(scaled.as_ref().unwrap_or(states))?;
        Ok(self.config.logit_cap.map(|cap| ops.soft_cap(&logits, cap)).transpose()?.unwrap_or(logits))
    }

    /// The last layer that writes to a cache. Any after it read earlier layers' keys and values.
    fn last_writer(&self) -> usize {
        let reads =
            |mixer| matches!(mixer, MixerConfig::Attention(AttentionConfig { shared_with: Some(_), .. }));
        self.config.layers.iter().rposition(|layer| !reads(layer.mixer)).unwrap_or(0)
    }

    fn embed(&self, context: Context, tokens: &Tokens, batch: &Batch) -> Result<Tensor> {
        let mut x = self.embeddings.lookup(context, tokens)?;
        if let Some(scale) = self.config.embedding_scale {
            x = context.ops.scale(&x, scale)?;
        }
        for (first, features) in batch.images() {
            x.slice_set(&features.narrow(1, 0, self.config.hidden_size)?.contiguous()?, 0, first)?;
        }
        Ok(x)
    }

    /// DeepStack: adds the features that an image has for `layer` to that layer's output.
    fn add_deep_features(&self, context: Context, layer: usize, x: &Residual, batch: &Batch) -> Result<()> {
        let hidden = self.config.hidden_size;
        for (first, features) in batch.images() {
            let rows = x.sum.narrow(0, first, features.dim(0)?)?;
            let sum = context.ops.add(&rows, &features.narrow(1, (layer + 1) * hidden, hidden)?)?;
            x.normed.slice_set(&context.normed(&sum, self.norm_after(layer))?, 0, first)?;
            x.sum.slice_set(&sum, 0, first)?;
        }
        Ok(())
    }
}
