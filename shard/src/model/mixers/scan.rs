//! Gated DeltaNet and Mamba-2: a convolution, a scan, and a gated norm.
//!
//! In a DeltaNet's terms, Mamba's `C`, `B` and `x` are queries, keys and values, and its groups are key heads.

use std::ops::Range;

use anyhow::{Context as _, Result};
use candle_core::Tensor;

use super::{Loaded, Mixer, convolution};
use crate::config::{RecurrentConfig, ScanConfig};
use crate::layout::Place;
use crate::model::builder::{Builder, shifted, values_of};
use crate::model::step::{Context, Step};
use crate::ops::{Activation, Convolution, Linear, NormPart, Rule, Scan, ScanShape};
use crate::split::Heads;
use crate::weights::{Loader, Region, Slice};

struct ScanMixer {
    layer: usize,
    projections: Projections,
    convolution: Convolution,
    scan: Scan,
    norm: Norm,
}

struct Projections {
    /// Gives rows of `queries | keys | values`.
    qkv: Box<dyn Linear>,
    /// Gives rows of `steps | rates`. It is never quantized, since a decay compounds its errors.
    gates: Box<dyn Linear>,
    output_gate: Box<dyn Linear>,
}

enum Norm {
    /// DeltaNet norms each head with this weight, and then gates it.
    Heads(Tensor),
    /// Mamba gates first, and then norms each group of heads.
    Groups { weight: Tensor, span: GroupSpan },
}

enum GroupSpan {
    /// The rank has whole groups, each as wide as these ones.
    Whole(Tensor),
    /// Ranks outnumber the groups, and this one has part of one.
    Part(NormPart),
}

/// One rank's part of a layer.
struct Share<'a> {
    loader: &'a Loader<'a>,
    path: String,
    hidden: usize,
    shape: ScanShape,
    heads: Heads,
}

pub fn load(
    builder: Builder,
    layer: &str,
    config: RecurrentConfig,
    ScanConfig { rule, shape }: ScanConfig,
    place: Place,
) -> Result<Loaded> {
    let Builder { loader, split, .. } = builder;
    let path = format!("{layer}.{}", if rule == Rule::Delta { "linear_attn" } else { "mamba" });
    let heads = split.heads(shape.value_heads, shape.key_heads);
    let share = Share { loader, path, hidden: builder.config.hidden_size, shape, heads };
    let (width, values) = share.values();

    let by_head = |name| -> Result<Tensor> {
        let all = loader.values(&share.name(name), shape.value_heads)?;
        Ok(Tensor::new(&all[share.heads.query.clone()], loader.ops.device())?)
    };
    let step_bias = by_head("dt_bias")?;
    let (projections, skip, norm) = if rule == Rule::Delta {
        let norm = Norm::Heads(loader.tensor(&share.name("norm.weight"), &[shape.value_dim])?);
        (share.delta_net()?, step_bias.zeros_like()?, norm)
    } else {
        let weight =
            loader.tensor(&share.name("norm.weight"), &[width])?.narrow(0, values.start, values.len())?;
        let (groups, width) = (shape.key_heads, width / shape.key_heads);
        let span = match split.world_size > groups {
            true => GroupSpan::Part(NormPart { group: share.heads.kv.start, groups, width }),
            false => GroupSpan::Whole(builder.ones(width)?),
        };
        (share.mamba(rule, config.projection_bias)?, by_head("D")?, Norm::Groups { weight, span })
    };
    let activation = Some(builder.config.activation);
    let mixer = ScanMixer {
        layer: place.layer,
        projections,
        convolution: convolution::weights(
            builder,
            &share.name("conv1d"),
            config,
            &share.channels(rule),
            activation,
        )?,
        scan: Scan { rule, log_decay: by_head("A_log")?.exp()?.neg()?, step_bias, skip },
        norm,
    };
    Ok((Box::new(mixer), builder.output(&share.name("out_proj"), (width, values), config.projection_bias)?))
}

impl<'a> Share<'a> {
    fn name(&self, name: &str) -> String {
        format!("{}.{name}", self.path)
    }

    /// How many values all heads have, and which are this rank's.
    fn values(&self) -> (usize, Range<usize>) {
        (self.shape.value_heads * self.shape.value_dim, values_of(&self.heads.query, self.shape.value_dim))
    }

    /// Where this rank's queries, keys and values are among the stored channels.
    fn channels(&self, rule: Rule) -> [Range<usize>; 3] {
        let (key_width, keys) =
            (self.shape.key_heads * self.shape.key_dim, values_of(&self.heads.kv, self.shape.key_dim));
        match (rule, self.values()) {
            (Rule::Delta, (_, values)) => {
                [keys.clone(), shifted(&keys, key_width), shifted(&values, 2 * key_width)]
            }
            (Rule::Mamba { .. }, (width, values)) => {
                [shifted(&keys, width + key_width), shifted(&keys, width), values]
            }
        }
    }

    fn rows(
        &self,
        loader: &Loader<'a>,
        layer: &str,
        outputs: usize,
        biased: bool,
        rows: &[Range<usize>],
    ) -> Result<Box<dyn Linear>> {
        let pick = |all: Slice<'a>| rows.iter().map(|rows| all.rows(rows.clone())).collect();
        loader.picked(&self.name(layer), (outputs, self.hidden), biased, pick)
    }

    fn delta_net(&self) -> Result<Projections> {
        let (loader, (width, values)) = (self.loader, self.values());
        let (outputs, grouped) = self.grouped_rows();
        let apart = [
            ("in_proj_qkv", self.shape.channels(), self.channels(Rule::Delta).into()),
            ("in_proj_z", width, vec![values]),
        ];
        let project = |nth: usize| {
            if loader.contains(&self.name("in_proj_qkvz.weight")) {
                return self.rows(loader, "in_proj_qkvz", outputs, false, &grouped[nth]);
            }
            // A GGUF has them apart even where transformers, and so an adapter, has them grouped.
            let region = |rows: &Range<_>| {
                Region::new(&self.name("in_proj_qkvz"), (outputs, self.hidden), rows.clone(), 0..self.hidden)
            };
            let (layer, outputs, rows): &(_, _, Vec<_>) = &apart[nth];
            loader.adapt(self.rows(loader, layer, *outputs, false, rows)?, grouped[nth].iter().map(region))
        };
        let (qkv, output_gate) = (project(0)?, project(1)?);
        Ok(Projections { qkv, gates: self.delta_gates()?, output_gate })
    }

    /// `size` rows for each of this rank's value heads, from `offset` in each key head's `stride` rows.
    fn by_value_head(&self, stride: usize, offset: usize, size: usize) -> impl Iterator<Item = Range<usize>> {
        let group = self.shape.value_heads / self.shape.key_heads;
        self.heads
            .query
            .clone()
            .map(move |head| shifted(&(0..size), head / group * stride + offset + head % group * size))
    }

    /// Qwen3-Next stores `query | key | values | output gates` for each key head in turn. Gives that layer's
    /// outputs, and this rank's rows of the first three and of the last.
    fn grouped_rows(&self) -> (usize, [Vec<Range<usize>>; 2]) {
        let ScanShape { key_heads, value_heads, key_dim, value_dim } = self.shape;
        let group = value_heads / key_heads;
        let stride = 2 * (key_dim + group * value_dim);
        let keys = |nth: usize| {
            self.heads.kv.clone().map(move |head| shifted(&(0..key_dim), head * stride + nth * key_dim))
        };
        let values =
            |nth: usize| self.by_value_head(stride, 2 * key_dim + nth * group * value_dim, value_dim);
        (key_heads * stride, [keys(0).chain(keys(1)).chain(values(0)).collect(), values(1).collect()])
    }

    fn delta_gates(&self) -> Result<Box<dyn Linear>> {
        let (loader, heads) = (self.loader.unquantized(), self.shape.value_heads);
        // Qwen3-Next stores `rates | steps` for each key head in turn.
        if loader.contains(&self.name("in_proj_ba.weight")) {
            let group = heads / self.shape.key_heads;
            let rows = [group, 0].into_iter().flat_map(|offset| self.by_value_head(2 * group, offset, 1));
            return self.rows(&loader, "in_proj_ba", 2 * heads, false, &Vec::from_iter(rows));
        }
        let gate = |name| -> Result<Slice> {
            Ok(loader.checkpoint.matrix(&self.name(name), heads, self.hidden)?.rows(self.heads.query.clone()))
        };
        loader.pack(&[gate("in_proj_a.weight")?, gate("in_proj_b.weight")?], None)
    }

    /// Mamba stores `output gates | channels | steps`.
    fn mamba(&self, rule: Rule, biased: bool) -> Result<Projections> {
        let (loader, (width, values)) = (self.loader, self.values());
        let first_step = width + self.shape.channels();
        let rows = |loader, rows: &[_]| {
            self.rows(loader, "in_proj", first_step + self.shape.value_heads, biased, rows)
        };
        let unquantized = loader.unquantized();
        Ok(Projections {
            qkv: rows(loader, &self.channels(rule).map(|channels| shifted(&channels, width)))?,
            gates: rows(&unquantized, &[shifted(&self.heads.query, first_step)])?,
            output_gate: rows(loader, &[values])?,
        })
    }
}

impl Mixer for ScanMixer {
    fn mix(&self, context: Context, step: &mut Step, x: &Tensor) -> Result<Tensor> {
        let (ops, eps) = (context.ops, context.config.norm_eps);
        let Projections { qkv, gates, output_gate } = &self.projections;
        let recurrence = step.recurrence.as_mut().context("the step has no recurrent states")?;
        let scanned = recurrence.advance(
            self.layer,
            &qkv.apply(x)?,
            &self.convolution,
            Some((&self.scan, &gates.apply(x)?)),
        )?;
        let gate = output_gate.apply(x)?;
        let gated = |x: &Tensor| ops.activate_times(&gate, Activation::Silu, x);
        match &self.norm {
            Norm::Heads(weight) => gated(&ops.rms_norm_heads(&scanned, weight, eps)?),
            Norm::Groups { weight, span } => {
                let normed = span.normed(context, &gated(&scanned)?)?;
                ops.multiply(&normed, &weight.broadcast_as(normed.shape())?)
            }
        }
    }
}

impl GroupSpan {
    fn normed(&self, Context { ops, collective, config }: Context, x: &Tensor) -> Result<Tensor> {
        match *self {
            Self::Whole(ref ones) => ops.rms_norm_heads(x, ones, config.norm_eps),
            Self::Part(part) => {
                let squares = collective.all_reduce(ops.sum_squares(x, part)?)?;
                ops.norm_by_squares(x, &squares, part, config.norm_eps)
            }
        }
    }
}
