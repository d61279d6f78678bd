//! The layers that encoders and connectors are built from, each split over the ranks.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use super::config::VisionConfig;
use crate::model::Compute;
use crate::ops::{Activation, Linear, Ops};
use crate::split::Split;
use crate::weights::{Loader, Part};

const REPLICATED: Split = Split { rank: 0, world_size: 1 };

pub struct Norm {
    weight: Tensor,
    bias: Tensor,
    eps: f32,
}

impl Norm {
    pub fn load(loader: &Loader, path: &str, config: &VisionConfig) -> Result<Self> {
        let part = |name| loader.tensor(&format!("{path}.{name}"), &[config.width]);
        Ok(Self { weight: part("weight")?, bias: part("bias")?, eps: config.norm_eps })
    }

    pub fn apply(&self, ops: &dyn Ops, x: &Tensor) -> Result<Tensor> {
        ops.layer_norm(x, &self.weight, &self.bias, self.eps)
    }
}

/// Two linear layers with attention or an activation between them. A rank holds a share of the middle.
pub struct Block {
    first: Box<dyn Linear>,
    middle: Middle,
    second: Box<dyn Linear>,
    /// False where the middle is too small to split, and every rank computes all of it.
    sharded: bool,
}

enum Middle {
    Attention { heads: usize, scale: f32 },
    Activation(Activation),
}

/// The widths that go into, through and out of a block.
pub struct Widths {
    pub inputs: usize,
    pub middle: usize,
    pub outputs: usize,
    pub biased: bool,
}

impl Block {
    pub fn attention(loader: &Loader, path: &str, config: &VisionConfig, split: Split) -> Result<Self> {
        let split = if config.heads < split.world_size { REPLICATED } else { split };
        let (heads, head_dim) = (split.heads(config.heads, config.heads).query, config.width / config.heads);
        let middle = Middle::Attention { heads: heads.len(), scale: (head_dim as f32).sqrt().recip() };
        let widths =
            Widths { inputs: config.width, middle: config.width, outputs: config.width, biased: true };
        let range = heads.start * head_dim..heads.end * head_dim;
        Self::load(loader, path, (&["q_proj", "k_proj", "v_proj"], "out_proj"), widths, middle, split, range)
    }

    pub fn mlp(
        loader: &Loader,
        path: &str,
        [first, second]: [&str; 2],
        widths: Widths,
        activation: Activation,
        split: Split,
    ) -> Result<Self> {
        let split = if widths.middle < split.world_size { REPLICATED } else { split };
        let range = split.share(widths.middle);
        Self::load(loader, path, (&[first], second), widths, Middle::Activation(activation), split, range)
    }

    /// Loads this rank's `range` of the middle.
    fn load(
        loader: &Loader,
        path: &str,
        (firsts, second): (&[&str], &str),
        Widths { inputs, middle: width, outputs, biased }: Widths,
        middle: Middle,
        split: Split,
        range: Range<usize>,
    ) -> Result<Self> {
        let part = |name| Part { layer: format!("{path}.{name}"), outputs: width, rows: range.clone() };
        let firsts: Vec<_> = firsts.iter().map(part).collect();
        let (second, adds_bias) = (format!("{path}.{second}"), biased && split.rank == 0);
        Ok(Self {
            first: loader.column_parallel(&firsts, inputs, biased)?,
            middle,
            second: loader.row_parallel(&second, outputs, (width, range), adds_bias)?,
            sharded: split.world_size > 1,
        })
    }

    pub fn apply(&self, Compute { ops, collective }: &Compute, x: &Tensor) -> Result<Tensor> {
        let x = self.first.apply(x)?;
        let x = match self.middle {
            Middle::Attention { heads, scale } => ops.attend_dense(&x, heads, scale)?,
            Middle::Activation(activation) => ops.activate(&x, activation)?,
        };
        let x = self.second.apply(&x)?;
        if self.sharded { collective.all_reduce(x) } else { Ok(x) }
    }
}
