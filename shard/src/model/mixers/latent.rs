//! Latent attention, which caches one compressed vector and one rotated key for each token.
//!
//! Keys and values are never expanded. Each head's key matrix is applied to its query instead, and its
//! value matrix to what it reads, so that all heads attend to the cache as to one KV head.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use super::{Loaded, Mixer};
use crate::config::LatentConfig;
use crate::layout::Place;
use crate::model::builder::{Builder, shifted, values_of};
use crate::model::step::{Context, Step};
use crate::ops::{Attention, ByHead, Linear};
use crate::weights::{Loader, Region, Slice};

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
    /// From the plain part of each query head to the compressed space.
    keys: Box<dyn ByHead>,
    /// From the compressed space to each head's value.
    values: Box<dyn ByHead>,
}

/// From rows of `plain | rotated` to `rotated | plain`, with the two halves of each rotated pair apart.
fn rotated_first(rows: Slice<'_>, plain: usize, config: LatentConfig) -> Vec<Slice<'_>> {
    let rotated = rows.rows(plain..plain + config.rotated_dim);
    let mut parts = if config.interleaved { rotated.alternate_rows().to_vec() } else { vec![rotated] };
    parts.push(rows.rows(0..plain));
    parts
}

/// The key matrix of each of the `own` heads, and the value matrix of each.
fn expansions(
    loader: &Loader,
    path: &str,
    config: LatentConfig,
    own: Range<usize>,
) -> Result<[Vec<Box<dyn Linear>>; 2]> {
    let LatentConfig { heads, kv_rank, plain_dim, value_dim, .. } = config;
    let stack = |layer: &str, rows: usize, columns| {
        loader.checkpoint.matrix(&format!("{path}.{layer}.weight"), heads * rows, columns)
    };
    let each = |pack: &dyn Fn(Range<usize>) -> Result<Box<dyn Linear>>, size: usize| {
        own.clone().map(|head| pack(head * size..(head + 1) * size)).collect::<Result<Vec<_>>>()
    };
    // GGUF has the two apart, and the keys' already transposed.
    if loader.contains(&format!("{path}.k_b_proj.weight")) {
        let (keys, values) = (stack("k_b_proj", kv_rank, plain_dim)?, stack("v_b_proj", value_dim, kv_rank)?);
        return Ok([
            each(&|rows| loader.pack(&[keys.rows(rows)], None), kv_rank)?,
            each(&|rows| loader.pack(&[values.rows(rows)], None), value_dim)?,
        ]);
    }
    let size = plain_dim + value_dim;
    let both = stack("kv_b_proj", size, kv_rank)?;
    Ok([
        each(&|rows| loader.pack_transposed(&[both.rows(rows).rows(0..plain_dim)], 1, None), size)?,
        each(&|rows| loader.pack(&[both.rows(rows).rows(plain_dim..size)], None), size)?,
    ])
}

/// Likewise, with what adapters add to the one layer that transformers has for both.
fn adapted(
    loader: &Loader,
    path: &str,
    config: LatentConfig,
    own: Range<usize>,
) -> Result<[Vec<Box<dyn Linear>>; 2]> {
    let [keys, values] = expansions(&loader.unquantized().unadapted(), path, config, own.clone())?;
    let Some(adapters) = loader.adapters else { return Ok([keys, values]) };
    let LatentConfig { heads, kv_rank, plain_dim, value_dim, .. } = config;
    let (layer, size) = (format!("{path}.kv_b_proj"), plain_dim + value_dim);
    let region =
        |head, rows| Region::new(&layer, (heads * size, kv_rank), shifted(&rows, head * size), 0..kv_rank);
    let key = |(head, base)| adapters.adapt_transposed(loader.ops, base, &region(head, 0..plain_dim));
    let value = |(head, base)| loader.adapt(base, [region(head, plain_dim..size)]);
    Ok([
        own.clone().zip(keys).map(key).collect::<Result<_>>()?,
        own.zip(values).map(value).collect::<Result<_>>()?,
    ])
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
    let [keys, values] = adapted(loader, path, config, own.clone())?;
    let attention = LatentAttention {
        config,
        place,
        query_compression: query_rank.map(query_compression).transpose()?,
        queries,
        compression,
        norm: builder.norm(&name("kv_a_layernorm"), kv_rank)?,
        keys: loader.ops.by_head(keys)?,
        values: loader.ops.by_head(values)?,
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
        let (tokens, queries) = (x.dim(0)?, queries.reshape(((), rotated_dim + plain_dim))?);
        let absorbed = self.keys.apply(&queries.narrow(1, rotated_dim, plain_dim)?)?;
        let queries = ops.concatenate(&[queries.narrow(1, 0, rotated_dim)?, absorbed])?;
        let compressed = self.compression.apply(x)?;
        let qk = ops.concatenate(&[
            queries.reshape((tokens, ()))?,
            compressed.narrow(1, 0, rotated_dim)?,
            ops.rms_norm(&compressed.narrow(1, rotated_dim, kv_rank)?, &self.norm, NORM_EPS)?,
        ])?;

        let attention = Attention { scale, rope: Some(rope), ..Attention::default() };
        let mixed = step.passes[self.place.pool].attend(self.place.layer, &qk, &attention)?;
        let mixed = mixed.reshape(((), rotated_dim + kv_rank))?.narrow(1, rotated_dim, kv_rank)?;
        Ok(self.values.apply(&mixed)?.reshape((tokens, ()))?)
    }
}
