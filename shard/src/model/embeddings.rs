//! Embedding tables, of which each rank holds some rows, and Gemma's inputs to each layer.

use std::f64::consts::FRAC_1_SQRT_2;
use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use super::builder::Builder;
use super::step::Context;
use crate::config::LayerEmbeddingsConfig;
use crate::ops::{Linear, Tokens};
use crate::weights::Slice;

pub struct Table {
    /// The ids whose rows are this rank's.
    pub ids: Range<usize>,
    pub rows: Box<dyn Linear>,
}

impl Table {
    /// This rank's rows of the `whole` table of `count` ids.
    pub fn load(Builder { loader, split, .. }: Builder, whole: Slice, count: usize) -> Result<Self> {
        let ids = split.share(count);
        Ok(Self { rows: loader.pack(&[whole.rows(ids.clone())], None)?, ids })
    }

    pub fn lookup(&self, context: Context, tokens: &Tokens) -> Result<Tensor> {
        context.collective.all_reduce(self.rows.lookup(tokens, self.ids.start)?)
    }
}

/// Gives each layer an input of its own, from a second table and from the token's embedding.
pub struct LayerEmbeddings {
    table: Table,
    projection: Box<dyn Linear>,
    norm: Tensor,
}

/// How one layer takes that input in. It is small, so every rank has all of it.
pub struct LayerInput {
    columns: Range<usize>,
    gate: Box<dyn Linear>,
    projection: Box<dyn Linear>,
    /// The weight that its result is normed with.
    pub norm: Tensor,
}

impl LayerEmbeddings {
    pub fn load(
        builder: Builder,
        prefix: &str,
        LayerEmbeddingsConfig { vocab_size, width, .. }: LayerEmbeddingsConfig,
    ) -> Result<Self> {
        let Builder { loader, config, .. } = builder;
        let columns = config.layers.len() * width;
        let table = loader.checkpoint.matrix(
            &format!("{prefix}embed_tokens_per_layer.weight"),
            vocab_size,
            columns,
        )?;
        Ok(Self {
            table: Table::load(builder, table, vocab_size)?,
            projection: loader.whole(
                &format!("{prefix}per_layer_model_projection"),
                (columns, config.hidden_size),
                false,
            )?,
            norm: builder.norm(&format!("{prefix}per_layer_projection_norm"), width)?,
        })
    }

    /// All layers' inputs, side by side, for `tokens` and their embeddings `x`.
    pub fn inputs(&self, context: Context, tokens: &Tokens, x: &Tensor) -> Result<Tensor> {
        let Context { ops, config, .. } = context;
        let projected = ops.scale(&self.projection.apply(x)?, (config.hidden_size as f64).sqrt().recip())?;
        let projected = ops.rms_norm_heads(&projected, &self.norm, config.norm_eps)?;
        let scale = (self.norm.elem_count() as f32).sqrt();
        ops.scale(&ops.add_scaled(&projected, &self.table.lookup(context, tokens)?, scale)?, FRAC_1_SQRT_2)
    }
}

impl LayerInput {
    pub fn load(builder: Builder, layer: &str, index: usize, width: usize) -> Result<Self> {
        let (loader, hidden) = (builder.loader, builder.config.hidden_size);
        Ok(Self {
            columns: index * width..(index + 1) * width,
            gate: loader.whole(&format!("{layer}.per_layer_input_gate"), (width, hidden), false)?,
            projection: loader.whole(&format!("{layer}.per_layer_projection"), (hidden, width), false)?,
            norm: builder.norm(&format!("{layer}.post_per_layer_input_norm"), hidden)?,
        })
    }

    /// What this layer's part of `inputs` adds to the residual `x`.
    pub fn apply(&self, Context { ops, config, .. }: Context, x: &Tensor, inputs: &Tensor) -> Result<Tensor> {
        let own = inputs.narrow(1, self.columns.start, self.columns.len())?;
        self.projection.apply(&ops.activate_times(&self.gate.apply(x)?, config.activation, &own)?)
    }
}
