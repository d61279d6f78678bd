//! The norms and matrices that towers and connectors are built from, each split over the ranks.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use super::config::{NormKind, VisionConfig};
use crate::model::Compute;
use crate::ops::{Activation, Gate, Linear, Norm, Ops};
use crate::split::Split;
use crate::weights::{Loader, Part};

/// A checkpoint's tower, as one rank loads it.
#[derive(Clone, Copy)]
pub struct Builder<'a> {
    pub loader: &'a Loader<'a>,
    pub config: &'a VisionConfig,
    pub split: Split,
    /// What the names of its weights begin with.
    pub tower: &'static str,
}

impl Builder<'_> {
    /// The whole of a name from the config.
    pub fn name(&self, name: &str) -> String {
        match name.strip_prefix('/') {
            Some(beside) if self.tower.starts_with("model.") => format!("model.{beside}"),
            Some(beside) => beside.into(),
            None => format!("{}.{name}", self.tower),
        }
    }

    pub fn norm(&self, kind: NormKind, name: &str, width: usize) -> Result<Norm> {
        let values = |part| self.loader.values(&format!("{}.{part}", self.name(name)), width);
        let weight = match kind {
            NormKind::Layer | NormKind::Rms => values("weight")?,
            NormKind::RmsPlusOne => values("weight")?.into_iter().map(|weight| 1.0 + weight).collect(),
            NormKind::RmsUnweighted => vec![1.0; width],
        };
        let tensor = |values| self.loader.ops.tensor(values, &[width]);
        let bias = (kind == NormKind::Layer).then(|| tensor(values("bias")?)).transpose()?;
        Ok(Norm { weight: tensor(weight)?, bias, eps: self.config.layer.norm_eps })
    }
}

/// How a group of matrices is stored.
#[derive(Clone, Copy)]
pub struct Storage {
    pub suffix: &'static str,
    pub biased: bool,
    pub clipped: bool,
}

/// A matrix, and the bounds that Gemma 4 holds its inputs and its outputs to.
struct Matrix {
    linear: Box<dyn Linear>,
    bounds: Option<[[f32; 2]; 2]>,
}

impl Matrix {
    fn new(loader: &Loader, linear: Box<dyn Linear>, layer: &str, storage: Storage) -> Result<Self> {
        let bound = |name| anyhow::Ok(loader.values(&format!("{layer}.{name}"), 1)?[0]);
        let bounds = || {
            anyhow::Ok([
                [bound("input_min")?, bound("input_max")?],
                [bound("output_min")?, bound("output_max")?],
            ])
        };
        Ok(Self { linear, bounds: storage.clipped.then(bounds).transpose()? })
    }

    /// `sum` joins the ranks' results, before they are bounded.
    fn apply(&self, ops: &dyn Ops, x: &Tensor, sum: impl FnOnce(Tensor) -> Result<Tensor>) -> Result<Tensor> {
        let Some([input, output]) = self.bounds else { return sum(self.linear.apply(x)?) };
        ops.clamp(&sum(self.linear.apply(&ops.clamp(x, input)?)?)?, output)
    }
}

/// Layers with one input, of whose outputs this rank computes some. They are one matrix unless they have bounds.
pub struct Fanout(Vec<Matrix>);

impl Fanout {
    pub fn load(loader: &Loader, parts: &[Part], inputs: usize, storage: Storage) -> Result<Self> {
        let matrix = |parts: &[Part]| {
            let stored = |part: &Part| Part {
                layer: part.layer.clone() + storage.suffix,
                rows: part.rows.clone(),
                ..*part
            };
            let linear =
                loader.column_parallel(&Vec::from_iter(parts.iter().map(stored)), inputs, storage.biased)?;
            Matrix::new(loader, linear, &parts[0].layer, storage)
        };
        parts
            .chunk_by(|a, b| !storage.clipped || a.layer == b.layer)
            .map(matrix)
            .collect::<Result<_>>()
            .map(Self)
    }

    fn each(&self, ops: &dyn Ops, x: &Tensor) -> Result<Vec<Tensor>> {
        self.0.iter().map(|matrix| matrix.apply(ops, x, Ok)).collect()
    }

    /// Their outputs side by side.
    pub fn apply(&self, ops: &dyn Ops, x: &Tensor) -> Result<Tensor> {
        match &self.each(ops, x)?[..] {
            [only] => Ok(only.clone()),
            several => ops.concatenate(several),
        }
    }

    fn gated(&self, ops: &dyn Ops, x: &Tensor, activation: Activation) -> Result<Tensor> {
        if let [both] = &self.0[..] {
            return ops.gated(&*both.linear, x, Gate::Plain(activation));
        }
        let halves = self.each(ops, x)?;
        ops.activate_times(&halves[0], activation, &halves[1])
    }
}

/// A layer of whose inputs this rank has some.
pub struct Reduction {
    matrix: Matrix,
    sharded: bool,
}

impl Reduction {
    pub fn load(
        loader: &Loader,
        layer: &str,
        (outputs, inputs): (usize, (usize, Range<usize>)),
        storage: Storage,
        split: Split,
    ) -> Result<Self> {
        let (stored, adds_bias) = (format!("{layer}{}", storage.suffix), storage.biased && split.rank == 0);
        let linear = loader.row_parallel(&stored, outputs, inputs, adds_bias)?;
        Ok(Self { matrix: Matrix::new(loader, linear, layer, storage)?, sharded: split.world_size > 1 })
    }

    pub fn apply(&self, Compute { ops, collective }: &Compute, x: &Tensor) -> Result<Tensor> {
        self.matrix.apply(&**ops, x, |x| if self.sharded { collective.all_reduce(x) } else { Ok(x) })
    }
}

pub struct Mlp {
    up: Fanout,
    gated: bool,
    activation: Activation,
    down: Reduction,
}

impl Mlp {
    /// With two layers in `up`, the first is a gate.
    pub fn load(
        builder: Builder,
        (up, down): (&[String], &str),
        [inputs, middle, outputs]: [usize; 3],
        activation: Activation,
        storage: Storage,
    ) -> Result<Self> {
        let (loader, split) = (builder.loader, builder.split.or_whole(middle));
        let part =
            |name: &String| Part { layer: builder.name(name), outputs: middle, rows: split.share(middle) };
        let shape = (outputs, (middle, split.share(middle)));
        Ok(Self {
            up: Fanout::load(loader, &Vec::from_iter(up.iter().map(part)), inputs, storage)?,
            gated: up.len() == 2,
            activation,
            down: Reduction::load(loader, &builder.name(down), shape, storage, split)?,
        })
    }

    pub fn apply(&self, compute: &Compute, x: &Tensor) -> Result<Tensor> {
        let ops = &*compute.ops;
        let middle = match self.gated {
            true => self.up.gated(ops, x, self.activation)?,
            false => ops.activate(&self.up.apply(ops, x)?, self.activation)?,
        };
        self.down.apply(compute, &middle)
    }
}
