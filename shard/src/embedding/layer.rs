//! One layer of a text encoder, and the names that each family gives its weights.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::Tensor;

use super::config::{EncoderConfig, Family};
use crate::model::{Compute, shifted, values_of};
use crate::ops::{Activation, Attention, Gate, Linear, Norm, Pass, normed};
use crate::split::Split;
use crate::weights::{Loader, Part};

struct Names {
    layers: &'static str,
    /// One layer for all three, or one for each.
    qkv: &'static [&'static str],
    output: &'static str,
    up: &'static str,
    down: &'static str,
    norms: [&'static str; 2],
}

const BERT: Names = Names {
    layers: "encoder.layer",
    qkv: &["attention.self.query", "attention.self.key", "attention.self.value"],
    output: "attention.output.dense",
    up: "intermediate.dense",
    down: "output.dense",
    norms: ["attention.output.LayerNorm", "output.LayerNorm"],
};
const MPNET: Names = Names {
    qkv: &["attention.attn.q", "attention.attn.k", "attention.attn.v"],
    output: "attention.attn.o",
    norms: ["attention.LayerNorm", "output.LayerNorm"],
    ..BERT
};
const MODERN_BERT: Names = Names {
    layers: "layers",
    qkv: &["attn.Wqkv"],
    output: "attn.Wo",
    up: "mlp.Wi",
    down: "mlp.Wo",
    norms: ["attn_norm", "mlp_norm"],
};

/// An encoder's checkpoint, as one rank loads it.
#[derive(Clone, Copy)]
pub struct Builder<'a> {
    pub loader: &'a Loader<'a>,
    pub config: &'a EncoderConfig,
    pub split: Split,
    /// What the names of its weights begin with, apart from a classifier's.
    pub prefix: &'static str,
}

impl<'a> Builder<'a> {
    pub fn new(loader: &'a Loader<'a>, config: &'a EncoderConfig, split: Split) -> Result<Self> {
        let words = Self::words_of(config);
        let holds = |prefix: &&str| loader.contains(&format!("{prefix}{words}.weight"));
        let prefix = ["", "bert.", "roberta.", "mpnet.", "model."].into_iter().find(holds);
        Ok(Self {
            loader,
            config,
            split,
            prefix: prefix.with_context(|| format!("the weights lack `{words}.weight`"))?,
        })
    }

    pub fn words_of(config: &EncoderConfig) -> &'static str {
        if config.family == Family::ModernBert {
            "embeddings.tok_embeddings"
        } else {
            "embeddings.word_embeddings"
        }
    }

    pub fn name(&self, name: &str) -> String {
        format!("{}{name}", self.prefix)
    }

    pub fn norm(&self, path: &str) -> Result<Norm> {
        let (loader, width) = (self.loader, self.config.hidden_size);
        // Checkpoints that came from TensorFlow have its names.
        let names =
            if loader.contains(&format!("{path}.gamma")) { ["gamma", "beta"] } else { ["weight", "bias"] };
        let [weight, bias] = names.map(|name| format!("{path}.{name}"));
        let bias = if loader.contains(&bias) { loader.values(&bias, width)? } else { vec![0.0; width] };
        let bias = Some(loader.ops.tensor(bias, &[width])?);
        Ok(Norm { weight: loader.tensor(&weight, &[width])?, bias, eps: self.config.norm_eps })
    }

    /// This rank's share of each of `count` equal layers, which are stored apart or under one name.
    fn fan_out(
        &self,
        layers: &[String],
        count: usize,
        (outputs, own): (usize, Range<usize>),
    ) -> Result<Box<dyn Linear>> {
        let part = |nth: usize| match layers {
            [fused] => {
                Part { layer: fused.clone(), outputs: count * outputs, rows: shifted(&own, nth * outputs) }
            }
            apart => Part { layer: apart[nth].clone(), outputs, rows: own.clone() },
        };
        let biased = self.loader.contains(&format!("{}.bias", layers[0]));
        self.loader.column_parallel(&Vec::from_iter((0..count).map(part)), self.config.hidden_size, biased)
    }

    fn reduction(&self, layer: &str, inputs: (usize, Range<usize>)) -> Result<Box<dyn Linear>> {
        let adds_bias = self.split.rank == 0 && self.loader.contains(&format!("{layer}.bias"));
        self.loader.row_parallel(layer, self.config.hidden_size, inputs, adds_bias)
    }
}

pub struct Layer {
    qkv: Box<dyn Linear>,
    output: Box<dyn Linear>,
    up: Box<dyn Linear>,
    gated: bool,
    activation: Activation,
    down: Box<dyn Linear>,
    /// Of attention's input and of the MLP's, and then of the sum after each.
    before: [Option<Norm>; 2],
    after: [Option<Norm>; 2],
}

impl Layer {
    pub fn load(builder: Builder, index: usize) -> Result<Self> {
        let Builder { config, split, .. } = builder;
        let (names, is_modern) = match config.family {
            Family::Bert | Family::Roberta => (BERT, false),
            Family::Mpnet => (MPNET, false),
            Family::ModernBert => (MODERN_BERT, true),
        };
        let name = |name: &&str| builder.name(&format!("{}.{index}.{name}", names.layers));
        let heads = (
            config.hidden_size,
            values_of(&split.heads(config.heads, config.heads).query, config.head_dim()),
        );
        let middle = (config.mlp_width, split.share(config.mlp_width));
        // ModernBERT's first layer reads the embeddings, which are normed already.
        let first = (!is_modern || index > 0).then(|| builder.norm(&name(&names.norms[0]))).transpose()?;
        let norms = [first, Some(builder.norm(&name(&names.norms[1]))?)];
        let (before, after) = if is_modern { (norms, [None, None]) } else { ([None, None], norms) };
        Ok(Self {
            qkv: builder.fan_out(&Vec::from_iter(names.qkv.iter().map(name)), 3, heads.clone())?,
            output: builder.reduction(&name(&names.output), heads)?,
            up: builder.fan_out(&[name(&names.up)], 1 + usize::from(is_modern), middle.clone())?,
            gated: is_modern,
            activation: config.activation,
            down: builder.reduction(&name(&names.down), middle)?,
            before,
            after,
        })
    }

    pub fn apply(
        &self,
        compute: &Compute,
        pass: &mut dyn Pass,
        attention: &Attention,
        x: Tensor,
    ) -> Result<Tensor> {
        let ops = &*compute.ops;
        let input = |part: usize, x: &Tensor| normed(ops, self.before[part].as_ref(), x.clone());
        let add = |part: usize, x: &Tensor, y| {
            normed(ops, self.after[part].as_ref(), ops.add(x, &compute.collective.all_reduce(y)?)?)
        };
        let mixed = pass.attend(0, &self.qkv.apply(&input(0, &x)?)?, attention)?;
        let x = add(0, &x, self.output.apply(&mixed)?)?;
        let middle = match self.gated {
            true => ops.gated(&*self.up, &input(1, &x)?, Gate::Plain(self.activation))?,
            false => ops.activate(&self.up.apply(&input(1, &x)?)?, self.activation)?,
        };
        add(1, &x, self.down.apply(&middle)?)
    }
}
