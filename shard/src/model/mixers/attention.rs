//! Attention over cached keys and values.

use anyhow::Result;
use candle_core::Tensor;
use candle_nn::ops::sigmoid;

use super::{Loaded, Mixer};
use crate::config::AttentionConfig;
use crate::layout::Place;
use crate::model::builder::{Builder, values_of};
use crate::model::step::{Context, Step};
use crate::ops::{Attention, Linear, QkNorm};
use crate::split::Heads;
use crate::weights::Part;

struct SelfAttention {
    config: AttentionConfig,
    place: Place,
    heads: Heads,
    /// Gives rows of `queries | keys | values`, or as much of that as the layer has weights for.
    qkv: Box<dyn Linear>,
    qk_norm: Option<QkNorm>,
    value_norm: Option<Tensor>,
    gate: Option<Box<dyn Linear>>,
    sinks: Option<Tensor>,
}

pub fn load(builder: Builder, path: &str, config: AttentionConfig, place: Place) -> Result<Loaded> {
    let Builder { loader, split, .. } = builder;
    let AttentionConfig { head_dim, qkv_bias, .. } = config;
    let (hidden, heads) = (builder.config.hidden_size, split.heads(config.heads, config.kv_heads));
    let queries = (config.heads * head_dim, values_of(&heads.query, head_dim));
    let keys = (config.kv_heads * head_dim, values_of(&heads.kv, head_dim));
    let qkv = [("q_proj", queries.clone()), ("k_proj", keys.clone()), ("v_proj", keys)];
    let mut parts = Vec::from(builder.parts(path, "qkv_proj", qkv));

    let stores = config.shared_with.is_none();
    if !stores {
        parts.truncate(1);
        // Published checkpoints have these, though no one runs them.
        ["k_", "v_"].iter().for_each(|name| loader.checkpoint.pass_over(&format!("{path}.{name}")));
    } else if config.keys_as_values {
        parts.truncate(2);
    }
    // Each head of a gated layer's projection is its query and then its gate.
    let halves = |half: usize| {
        let rows = heads.query.clone().map(move |head| (2 * head + half) * head_dim);
        let layer = format!("{path}.q_proj");
        rows.map(move |row| Part { layer: layer.clone(), outputs: 2 * queries.0, rows: row..row + head_dim })
    };
    if config.gated {
        parts.splice(..1, halves(0));
    }
    let gate = || loader.column_parallel(&Vec::from_iter(halves(1)), hidden, qkv_bias);

    let find = |names: [&str; 2]| builder.find(&format!("{path}."), &names);
    let norm = |names| builder.norm(&find(names)?, head_dim);
    let qk_norm = || -> Result<QkNorm> {
        let key = if stores { norm(["k_norm", "k_layernorm"]) } else { builder.ones(head_dim) };
        Ok(QkNorm { query: norm(["q_norm", "q_layernorm"])?, key: key?, eps: builder.config.norm_eps })
    };
    let sinks = || {
        let all = loader.values(&format!("{path}.sinks"), config.heads)?;
        loader.ops.tensor(all[heads.query.clone()].to_vec(), &[heads.query.len()])
    };
    let attention = SelfAttention {
        config,
        place,
        qkv: loader.column_parallel(&parts, hidden, qkv_bias)?,
        qk_norm: config.qk_norm.then(qk_norm).transpose()?,
        value_norm: (config.value_norm && stores).then(|| builder.ones(head_dim)).transpose()?,
        gate: config.gated.then(gate).transpose()?,
        sinks: config.sinks.then(sinks).transpose()?,
        heads,
    };
    let output = builder.output(&find(["o_proj", "out_proj"])?, queries, config.output_bias)?;
    Ok((Box::new(attention), output))
}

impl Mixer for SelfAttention {
    fn mix(&self, context: Context, step: &mut Step, x: &Tensor) -> Result<Tensor> {
        let Self { config, place, .. } = *self;
        let positions = config.rope.map(|rope| &step.positions[rope]);
        let (queries, keys) =
            (self.heads.query.len() * config.head_dim, self.heads.kv.len() * config.head_dim);
        let mut qkv = self.qkv.apply(x)?;
        if let Some(ones) = &self.value_norm {
            // Where the keys serve as values, they are the last part.
            let values = qkv.narrow(1, qkv.dim(1)? - keys, keys)?;
            let values = context.ops.rms_norm_heads(&values, ones, context.config.norm_eps)?;
            qkv = Tensor::cat(&[qkv.narrow(1, 0, queries + keys)?.contiguous()?, values], 1)?;
        }
        if let Some(scales) = positions.and_then(|positions| positions.query_scales.as_ref()) {
            let scaled = qkv.narrow(1, 0, queries)?.broadcast_mul(scales)?;
            qkv = Tensor::cat(&[scaled, qkv.narrow(1, queries, 2 * keys)?.contiguous()?], 1)?;
        }
        let attention = Attention {
            heads: self.heads.query.len(),
            scale: config.scale,
            window: config.window,
            rotary: positions.map(|positions| &positions.rotary),
            qk_norm: self.qk_norm.as_ref(),
            sinks: self.sinks.as_ref(),
            queries_only: config.shared_with.is_some(),
        };
        let mixed = step.passes[place.pool].attend(place.layer, &qkv, &attention)?;
        match &self.gate {
            Some(gate) => context.ops.multiply(&mixed, &sigmoid(&gate.apply(x)?)?),
            None => Ok(mixed),
        }
    }
}
