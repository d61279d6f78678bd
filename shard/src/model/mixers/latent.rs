//! Latent attention, which caches one compressed vector and one rotated key for each token.
//!
//! Keys and values are never expanded. Each head's key matrix is applied to its query instead, and its
//! value matrix to what it reads, so that all heads attend to the cache as to one KV head.

use anyhow::Result;
use candle_core::Tensor;

use super::{Loaded, Mixer};
use crate::config::LatentConfig;
use crate::layout::Place;
use crate::model::builder::{Builder, values_of};
use crate::model::step::{Context, Step};
use crate::ops::{Attention, Linear};
use crate::weights::Slice;

/// transformers does not give these two norms the config's value.
const NORM_EPS: f32 = 1e-6;

struct LatentAttention {
    config: LatentConfig,
    place: Place,
    query_compression: Option<(Box<dyn Linear>, Tensor)>,
    /// Gives `rotated | plain` for each head.
    queries: Box<dyn Linear>,
    /// Gives `rotated key | compressed vector`.
    compression: Box<dyn Linear>,
    norm: Tensor,
    heads: Vec<Head>,
}

struct Head {
    /// From the plain part of a query to the compressed space.
    key: Box<dyn Linear>,
    /// From the compressed space to a value.
    value: Box<dyn Linear>,
}

/// From rows of `plain | rotated` to `rotated | plain`, with the two halves of each rotated pair apart.
fn rotated_first(rows: Slice<'_>, plain: usize, config: LatentConfig) -> Vec<Slice<'_>> {
    let rotated = rows.rows(plain..plain + config.rotated_dim);
    let mut parts = if config.interleaved { rotated.alternate_rows().to_vec() } else { vec![rotated] };
    parts.push(rows.rows(0..plain));
    parts
}

pub fn load(builder: Builder, path: &str, config: LatentConfig, place: Place) -> Result<Loaded> {
    let LatentConfig { heads, query_rank, kv_rank, plain_dim, rotated_dim, value_dim, biased, .. } = config;
    let (loader, hidden) = (builder.loader, builder.config.hidden_size);
    let (own, name) = (builder.split.heads(heads, 1).query, |name: &str| format!("{path}.{name}"));

    let query_compression = |rank| -> Result<_> {
        let linear = loader.whole(&name("q_a_proj"), (rank, hidden), biased)?;
        Ok((linear, builder.norm(&name("q_a_layernorm"), rank)?))
    };
    let (query_layer, query_dim) =
        (if query_rank.is_some() { "q_b_proj" } else { "q_proj" }, plain_dim + rotated_dim);
    let queries = loader.picked(
        &name(query_layer),
        (heads * query_dim, query_rank.unwrap_or(hidden)),
        false,
        |all| {
            let of_head =
                |head| rotated_first(all.rows(values_of(&(head..head + 1), query_dim)), plain_dim, config);
            own.clone().flat_map(of_head).collect()
        },
    )?;
    let compression =
        loader.picked(&name("kv_a_proj_with_mqa"), (kv_rank + rotated_dim, hidden), biased, |all| {
            rotated_first(all, kv_rank, config)
        })?;
    let expansion =
        loader.checkpoint.matrix(&name("kv_b_proj.weight"), heads * (plain_dim + value_dim), kv_rank)?;
    let head = |head: usize| {
        let first_value = head * (plain_dim + value_dim) + plain_dim;
        let (key, value) = (first_value - plain_dim..first_value, first_value..first_value + value_dim);
        Ok(Head {
            key: loader.unquantized().pack_transposed(expansion.rows(key), 1, None)?,
            value: loader.unquantized().pack(&[expansion.rows(value)], None)?,
        })
    };
    let attention = LatentAttention {
        config,
        place,
        query_compression: query_rank.map(query_compression).transpose()?,
        queries,
        compression,
        norm: builder.norm(&name("kv_a_layernorm"), kv_rank)?,
        heads: own.clone().map(head).collect::<Result<_>>()?,
    };
    let output = builder.output(&name("o_proj"), (heads * value_dim, values_of(&own, value_dim)), biased)?;
    Ok((Box::new(attention), output))
}

impl Mixer for LatentAttention {
    fn mix(&self, Context { ops, .. }: Context, step: &mut Step, x: &Tensor) -> Result<Tensor> {
        let LatentConfig { kv_rank, plain_dim, rotated_dim, scale, rope, .. } = self.config;
        let queries = match &self.query_compression {
            Some((linear, norm)) => {
                self.queries.apply(&ops.rms_norm(&linear.apply(x)?, norm, NORM_EPS)?)?
            }
            None => self.queries.apply(x)?,
        };
        let mut parts = Vec::new();
        for (index, head) in self.heads.iter().enumerate() {
            let first = index * (rotated_dim + plain_dim);
            parts.push(queries.narrow(1, first, rotated_dim)?.contiguous()?);
            parts.push(head.key.apply(&queries.narrow(1, first + rotated_dim, plain_dim)?)?);
        }
        let compressed = self.compression.apply(x)?;
        parts.push(compressed.narrow(1, 0, rotated_dim)?.contiguous()?);
        parts.push(ops.rms_norm(&compressed.narrow(1, rotated_dim, kv_rank)?, &self.norm, NORM_EPS)?);

        let attention = Attention {
            heads: self.heads.len(),
            scale,
            window: None,
            rotary: Some(&step.positions[rope].rotary),
            qk_norm: None,
            sinks: None,
            queries_only: false,
        };
        let mixed =
            step.passes[self.place.pool].attend(self.place.layer, &Tensor::cat(&parts, 1)?, &attention)?;
        let value = |(index, head): (usize, &Head)| {
            head.value.apply(&mixed.narrow(1, index * (rotated_dim + kv_rank) + rotated_dim, kv_rank)?)
        };
        Ok(Tensor::cat(&self.heads.iter().enumerate().map(value).collect::<Result<Vec<_>>>()?, 1)?)
    }
}
