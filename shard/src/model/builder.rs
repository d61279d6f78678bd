//! What the parts of a decoder share while they load one rank's slice of their weights.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::Tensor;

use crate::config::{Config, NormPlacement};
use crate::ops::Linear;
use crate::split::Split;
use crate::weights::{Loader, Part};

#[derive(Clone, Copy)]
pub struct Builder<'a> {
    pub loader: &'a Loader<'a>,
    pub config: &'a Config,
    pub split: Split,
}

/// The weights of the norms around a mixer or a feed-forward part.
pub struct Norms {
    pub before: Tensor,
    pub after: Option<Tensor>,
}

impl Builder<'_> {
    /// The path of the first of `names` that has a weight. Each of them follows `prefix`.
    pub fn find(&self, prefix: &str, names: &[&str]) -> Result<String> {
        let mut paths = names.iter().map(|name| format!("{prefix}{name}"));
        paths.find(|path| self.loader.contains(&format!("{path}.weight"))).with_context(|| {
            let others = names[1..].iter().map(|name| format!(" or `{name}`"));
            format!("the weights lack `{prefix}{}.weight`{}", names[0], String::from_iter(others))
        })
    }

    pub fn norm(&self, path: &str, width: usize) -> Result<Tensor> {
        let mut weights = self.loader.values(&format!("{path}.weight"), width)?;
        if self.config.norms_add_one {
            weights.iter_mut().for_each(|weight| *weight += 1.0);
        }
        self.loader.ops.tensor(weights, &[width])
    }

    /// The weight of a norm that has none.
    pub fn ones(&self, width: usize) -> Result<Tensor> {
        self.loader.ops.tensor(vec![1.0; width], &[width])
    }

    /// Those of a layer's mixer, and those of its feed-forward part.
    pub fn layer_norms(&self, layer: &str) -> Result<[Norms; 2]> {
        let norm =
            |names: &[&str]| self.norm(&self.find(&format!("{layer}."), names)?, self.config.hidden_size);
        let before = norm(&["input_layernorm", "operator_norm"])?;
        let second = norm(&["post_attention_layernorm", "ffn_norm"])?;
        Ok(match self.config.norms {
            NormPlacement::Pre => [Norms { before, after: None }, Norms { before: second, after: None }],
            NormPlacement::Sandwich => {
                let last = Some(norm(&["post_feedforward_layernorm"])?);
                [
                    Norms { before, after: Some(second) },
                    Norms { before: norm(&["pre_feedforward_layernorm"])?, after: last },
                ]
            }
        })
    }

    /// A layer from this rank's share of some inputs back to the hidden size.
    pub fn output(&self, path: &str, inputs: (usize, Range<usize>), biased: bool) -> Result<Box<dyn Linear>> {
        self.loader.row_parallel(path, self.config.hidden_size, inputs, biased && self.split.rank == 0)
    }

    /// Where this rank's rows of several layers are, whether they are stored apart or as one named `fused`.
    pub fn parts<const N: usize>(
        &self,
        path: &str,
        fused: &str,
        layers: [(&str, (usize, Range<usize>)); N],
    ) -> [Part; N] {
        let is_fused = self.loader.contains(&format!("{path}.{fused}.weight"));
        let (total, mut end) = (layers.iter().map(|(_, (outputs, _))| outputs).sum(), 0);
        layers.map(|(name, (outputs, rows))| {
            if !is_fused {
                return Part { layer: format!("{path}.{name}"), outputs, rows };
            }
            end += outputs;
            Part { layer: format!("{path}.{fused}"), outputs: total, rows: shifted(&rows, end - outputs) }
        })
    }
}

pub fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

/// The values of some heads, each of `size`.
pub fn values_of(heads: &Range<usize>, size: usize) -> Range<usize> {
    heads.start * size..heads.end * size
}
