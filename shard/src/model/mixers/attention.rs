//! Attention over cached keys and values.

use anyhow::Result;
use candle_core::Tensor;

use super::{Loaded, Mixer};
use crate::config::AttentionConfig;
use crate::layout::Place;
use crate::model::builder::{Builder, values_of};
use crate::model::step::{Context, Step};
use crate::ops::{Attention, Linear};
use crate::weights::{Part, Region};

struct SelfAttention {
    config: AttentionConfig,
    place: Place,
    /// Gives rows of `queries | keys | values`, or as much of that as the layer has weights for.
    qkv: Box<dyn Linear>,
    qk_norm: Option<[Tensor; 2]>,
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
    let projected = (queries.0 * (1 + usize::from(config.gated)), queries.1.clone());
    let qkv = [("q_proj", projected), ("k_proj", keys.clone()), ("v_proj", keys)];
    let sizes = qkv.each_ref().map(|(name, (outputs, _))| (*name, *outputs));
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
    let (layer, outputs) = (&parts[0].layer.clone(), parts[0].outputs);
    let halves = |half: usize| {
        let rows = heads.query.clone().map(move |head| (2 * head + half) * head_dim);
        rows.map(move |row| Part { layer: layer.clone(), outputs, rows: row..row + head_dim })
    };
    if config.gated {
        parts.splice(..1, halves(0));
    }
    let project = |parts: &[Part]| {
        let linear = loader.column_parallel(parts, hidden, qkv_bias)?;
        loader.adapt(linear, parts.iter().filter_map(|part| unfused(part, sizes, hidden)))
    };
    let gate = || project(&Vec::from_iter(halves(1)));

    let find = |names: [&str; 2]| builder.find(&format!("{path}."), &names);
    let norm = |names| builder.norm(&find(names)?, head_dim);
    let qk_norm = || -> Result<_> {
        let key = if stores { norm(["k_norm", "k_layernorm"]) } else { builder.ones(head_dim) };
        Ok([norm(["q_norm", "q_layernorm"])?, key?])
    };
    let sinks = || {
        let all = loader.values(&format!("{path}.sinks"), config.heads)?;
        loader.ops.tensor(all[heads.query.clone()].to_vec(), &[heads.query.len()])
    };
    let attention = SelfAttention {
        config,
        place,
        qkv: project(&parts)?,
        qk_norm: config.qk_norm.then(qk_norm).transpose()?,
        value_norm: (config.value_norm && stores).then(|| builder.ones(head_dim)).transpose()?,
        gate: config.gated.then(gate).transpose()?,
        sinks: config.sinks.then(sinks).transpose()?,
    };
    let output = builder.output(&find(["o_proj", "out_proj"])?, queries, config.output_bias)?;
    Ok((Box::new(attention), output))
}

/// A GGUF may fuse the layers that transformers, and so an adapter, has apart. `sizes` are their names and outputs.
fn unfused(Part { layer, rows, .. }: &Part, sizes: [(&str, usize); 3], inputs: usize) -> Option<Region> {
    let (path, mut first) = (layer.strip_suffix("qkv_proj")?, rows.start);
    for (name, outputs) in sizes {
        if first < outputs {
            return Some(Region::new(
                &format!("{path}{name}"),
                (outputs, inputs),
                first..first + rows.len(),
                0..inputs,
            ));
        }
        first -= outputs;
    }
    None
}

impl Mixer for SelfAttention {
    fn mix(&self, context: Context, step: &mut Step, x: &Tensor) -> Result<Tensor> {
        let Self { config, place, .. } = *self;
        let attention = Attention {
            scale: config.scale,
            soft_cap: None,
            rope: config.rope,
            qk_norm: self.qk_norm.as_ref(),
            value_norm: self.value_norm.as_ref(),
            eps: context.config.norm_eps,
            sinks: self.sinks.as_ref(),
            bias: None,
            queries_only: config.shared_with.is_some(),
        };
        let mixed = step.passes[place.pool].attend(place.layer, &self.qkv.apply(x)?, &attention)?;
        match &self.gate {
            Some(gate) => context.ops.sigmoid_gated(&mixed, &gate.apply(x)?),
            None => Ok(mixed),
        }
    }
}
