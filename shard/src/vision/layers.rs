//! The layers that encoders and connectors are built from, each split over the ranks.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use super::config::VisionConfig;
use crate::model::Compute;
use crate::ops::{Activation, Linear, Ops, Quantization};
use crate::split::Split;
use crate::weights::Loader;

const WHOLE: Split = Split { rank: 0, world_size: 1 };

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
    /// False where the middle is too small to share, and every rank computes all of it.
    shared: bool,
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
        let split = if config.heads < split.world_size { WHOLE } else { split };
        let (heads, head_dim) = (split.heads(config.heads, config.heads).query, config.width / config.heads);
        let middle = Middle::Attention { heads: heads.len(), scale: (head_dim as f32).sqrt().recip() };
        let widths =
            Widths { inputs: config.width, middle: config.width, outputs: config.width, biased: true };
        let share =
            Share { loader, path, widths, split, range: heads.start * head_dim..heads.end * head_dim };
        share.block(&["q_proj", "k_proj", "v_proj"], middle, "out_proj")
    }

    pub fn mlp(
        loader: &Loader,
        (path, [first, second]): (&str, [&str; 2]),
        widths: Widths,
        activation: Activation,
        split: Split,
    ) -> Result<Self> {
        let split = if widths.middle < split.world_size { WHOLE } else { split };
        let share = Share { loader, path, range: split.share(widths.middle), widths, split };
        share.block(&[first], Middle::Activation(activation), second)
    }

    pub fn apply(&self, Compute { ops, collective }: &Compute, x: &Tensor) -> Result<Tensor> {
        let x = self.first.apply(x)?;
        let x = match self.middle {
            Middle::Attention { heads, scale } => ops.attend_dense(&x, heads, scale)?,
            Middle::Activation(activation) => ops.activate(&x, activation)?,
        };
        let x = self.second.apply(&x)?;
        if self.shared { collective.all_reduce(x) } else { Ok(x) }
    }
}

/// One rank's `range` of a block's middle.
struct Share<'a> {
    loader: &'a Loader<'a>,
    path: &'a str,
    widths: Widths,
    split: Split,
    range: Range<usize>,
}

impl Share<'_> {
    fn block(self, firsts: &[&str], middle: Middle, second: &str) -> Result<Block> {
        let Self { loader, path, widths, split, range } = self;
        let matrix =
            |name: &str, rows, columns| loader.checkpoint.matrix(&format!("{path}.{name}"), rows, columns);
        let (mut weights, mut biases) = (Vec::new(), Vec::new());
        for name in firsts {
            weights
                .push(matrix(&format!("{name}.weight"), widths.middle, widths.inputs)?.rows(range.clone()));
            if widths.biased {
                biases
                    .extend(matrix(&format!("{name}.bias"), widths.middle, 1)?.rows(range.clone()).values()?);
            }
        }
        let columns = matrix(&format!("{second}.weight"), widths.outputs, widths.middle)?.columns(range);
        // The ranks' results are summed, so only one adds this bias.
        let bias = || loader.values(&format!("{path}.{second}.bias"), widths.outputs);
        let bias = (widths.biased && split.rank == 0).then(bias).transpose()?;
        Ok(Block {
            first: loader.pack(&weights, widths.biased.then_some(biases), Quantization::None)?,
            middle,
            second: loader.pack(&[columns], bias, Quantization::None)?,
            shared: split.world_size > 1,
        })
    }
}
