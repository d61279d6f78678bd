//! The one decoder, for every family, device and shard count. Knows nothing of requests or sampling.

mod experts;
mod load;

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use self::experts::Experts;
use crate::collective::Collective;
use crate::config::{Config, Rope};
use crate::ops::{Activation, Attention, KvCache, KvShape, Linear, Ops, QkNorm, Rotary, Sequence};
use crate::split::Heads;

/// One rank's part of the decoder.
pub struct Decoder {
    pub config: Config,
    /// How the matrices are stored in the checkpoint.
    pub stored: candle_core::DType,
    heads: Heads,
    /// The ids whose embeddings and logits are this rank's.
    pub vocabulary: Range<usize>,
    embeddings: Box<dyn Linear>,
    layers: Vec<Layer>,
    norm: Tensor,
    /// `None` where the embeddings serve as the head.
    head: Option<Box<dyn Linear>>,
}

struct Layer {
    attention_norms: Norms,
    qkv: Box<dyn Linear>,
    qk_norm: Option<QkNorm>,
    output: Box<dyn Linear>,
    mlp_norms: Norms,
    feed_forward: FeedForward,
}

/// The weights of the norms around attention or an MLP.
struct Norms {
    before: Tensor,
    after: Option<Tensor>,
}

enum FeedForward {
    Dense(Mlp),
    Routed(Experts),
}

struct Mlp {
    gate_up: Box<dyn Linear>,
    down: Box<dyn Linear>,
}

/// What the decoder computes with.
pub struct Compute {
    pub ops: Box<dyn Ops>,
    pub collective: Collective,
}

/// The tokens of one step, sequence after sequence.
#[derive(Default)]
pub struct Batch<'a> {
    pub tokens: Vec<u32>,
    pub sequences: Vec<Sequence<'a>>,
    /// Features that take the place of the embeddings from an index of `tokens` on.
    pub images: Vec<(usize, Tensor)>,
    /// The indices of `tokens` whose final states are wanted, in the order to return them.
    pub wanted: Vec<u32>,
    /// The server's limit on a sequence's length, from which longrope chooses its factors.
    pub longest: usize,
}

impl Decoder {
    pub fn kv_shape(&self, blocks: usize) -> KvShape {
        let (layers, kv_heads) = (self.layers.len(), self.heads.kv.len());
        KvShape { layers, blocks, kv_heads, head_dim: self.config.head_dim }
    }

    /// Adds the batch to the cache. Gives the final states of the wanted tokens, if there are any.
    pub fn forward(
        &self,
        compute: &Compute,
        cache: &mut dyn KvCache,
        batch: &Batch,
    ) -> Result<Option<Tensor>> {
        let (ops, config) = (&*compute.ops, &self.config);
        let rotaries =
            config.ropes.iter().map(|rope| rotary(ops, rope, batch)).collect::<Result<Vec<_>>>()?;
        let mut pass = cache.begin(&batch.sequences)?;
        let normed = |x: &Tensor, weight: &Tensor| ops.rms_norm(x, weight, config.norm_eps);
        let add = |x: Tensor, part: Tensor, norms: &Norms| -> Result<Tensor> {
            let sum = compute.collective.all_reduce(part)?;
            ops.add(&x, &if let Some(weight) = &norms.after { normed(&sum, weight)? } else { sum })
        };

        let mut x = self.embed(compute, batch)?;
        for (index, (layer, settings)) in self.layers.iter().zip(&config.layers).enumerate() {
            let attention = Attention {
                heads: self.heads.query.len(),
                scale: config.attention_scale,
                window: settings.window,
                rotary: &rotaries[settings.rope],
                qk_norm: layer.qk_norm.as_ref(),
            };
            let qkv = layer.qkv.apply(&normed(&x, &layer.attention_norms.before)?)?;
            let mut mixed = pass.attend(index, &qkv, &attention)?;
            // Once the last keys and values are stored, only the wanted tokens need the rest of the layer.
            if index + 1 == self.layers.len() {
                if batch.wanted.is_empty() {
                    return Ok(None);
                }
                let wanted = Tensor::new(batch.wanted.as_slice(), ops.device())?;
                (x, mixed) = (x.index_select(&wanted, 0)?, mixed.contiguous()?.index_select(&wanted, 0)?);
            }
            x = add(x, layer.output.apply(&mixed)?, &layer.attention_norms)?;

            let input = normed(&x, &layer.mlp_norms.before)?;
            let part = match &layer.feed_forward {
                FeedForward::Dense(mlp) => mlp.apply(ops, &input, config.activation)?,
                FeedForward::Routed(experts) => experts.apply(ops, &input, config.activation)?,
            };
            x = add(x, part, &layer.mlp_norms)?;
        }
        normed(&x, &self.norm).map(Some)
    }

    /// The logits of this rank's part of the vocabulary.
    pub fn logits(&self, states: &Tensor) -> Result<Tensor> {
        let logits = self.head.as_ref().unwrap_or(&self.embeddings).apply(states)?;
        Ok(match self.config.logit_cap {
            Some(cap) => ((logits / cap)?.tanh()? * cap)?,
            None => logits,
        })
    }

    fn embed(&self, compute: &Compute, batch: &Batch) -> Result<Tensor> {
        let own =
            |id: &u32| self.vocabulary.contains(&(*id as usize)).then(|| id - self.vocabulary.start as u32);
        let rows: Vec<_> = batch.tokens.iter().map(own).collect();
        let mut x = compute.collective.all_reduce(self.embeddings.lookup(&rows)?)?;
        if let Some(scale) = self.config.embedding_scale {
            x = (x * scale)?;
        }
        for (first, features) in &batch.images {
            x.slice_set(&features.contiguous()?, 0, *first)?;
        }
        Ok(x)
    }
}

impl Mlp {
    fn apply(&self, ops: &dyn Ops, x: &Tensor, activation: Activation) -> Result<Tensor> {
        self.down.apply(&ops.gated(&self.gate_up.apply(x)?, activation)?)
    }
}

/// Computed for each step, as a table for a long context would outweigh a small model.
fn rotary(ops: &dyn Ops, rope: &Rope, batch: &Batch) -> Result<Rotary> {
    let frequencies = rope.frequencies(batch.longest);
    let positions = batch.sequences.iter().flat_map(|sequence| sequence.start..sequence.start + sequence.len);
    let angles =
        positions.flat_map(|position| frequencies.iter().map(move |frequency| position as f32 * frequency));
    let factor = rope.attention_factor;
    let (sin, cos) = angles.map(f32::sin_cos).map(|(sin, cos)| (sin * factor, cos * factor)).unzip();
    let shape = [batch.tokens.len(), frequencies.len()];
    Ok(Rotary { cos: ops.tensor(cos, &shape)?, sin: ops.tensor(sin, &shape)? })
}
