//! Turns a tower's states of patches into the features that the decoder reads.

use anyhow::Result;
use candle_core::{DType, Device, Tensor};

use super::config::{ConnectorConfig, Projection};
use super::parts::{Builder, Mlp, Storage};
use crate::model::Compute;
use crate::ops::{Linear, Norm, normed};

pub struct Connector {
    patch_norm: Option<Norm>,
    /// The patches of a feature.
    group: usize,
    pooling_gain: Option<f32>,
    /// What is subtracted and what then multiplies, in float32: the two nearly cancel.
    standard: Option<[Tensor; 2]>,
    feature_norm: Option<Norm>,
    projector: Projector,
}

enum Projector {
    /// It is a small part of a picture's work, so every rank does all of it.
    Linear(Box<dyn Linear>),
    Mlp(Mlp),
}

impl Connector {
    /// `hidden` is the decoder's width.
    pub fn load(builder: Builder, config: &ConnectorConfig, hidden: usize) -> Result<Self> {
        let (loader, group) = (builder.loader, builder.config.merge.pow(2));
        let patch_width = builder.config.layer.width * config.states.len();
        let width = patch_width * if config.pooling_gain.is_some() { 1 } else { group };
        let projector = match &config.projection {
            Projection::Linear(name) => {
                Projector::Linear(loader.linear(&builder.name(name), hidden, width)?)
            }
            Projection::Transposed(name) => {
                let stored = loader.checkpoint.matrix(&builder.name(name), width, hidden)?;
                Projector::Linear(loader.pack_transposed(&[stored], 1, None)?)
            }
            Projection::Mlp { layers: [up, down], keeps_width, activation, biased } => {
                let widths = [width, if *keeps_width { width } else { hidden }, hidden];
                let storage = Storage { suffix: "", biased: *biased, clipped: false };
                Projector::Mlp(Mlp::load(
                    builder,
                    (std::slice::from_ref(up), down),
                    widths,
                    *activation,
                    storage,
                )?)
            }
        };
        let norm = |norm: &Option<(_, String)>, width| {
            norm.as_ref().map(|(kind, name)| builder.norm(*kind, name, width)).transpose()
        };
        let floats = |name, device: &Device| {
            anyhow::Ok(Tensor::new(loader.values(&builder.name(name), width)?, device)?)
        };
        let standard = || {
            anyhow::Ok([floats("std_bias", loader.ops.device())?, floats("std_scale", loader.ops.device())?])
        };
        Ok(Self {
            patch_norm: norm(&config.patch_norm, patch_width)?,
            group,
            pooling_gain: config.pooling_gain,
            standard: config.standardized.then(standard).transpose()?,
            feature_norm: norm(&config.feature_norm, width)?,
            projector,
        })
    }

    /// `x` has the patches of whole features, one feature after another.
    pub fn apply(&self, compute: &Compute, x: Tensor) -> Result<Tensor> {
        let (ops, patches) = (&*compute.ops, x.dim(0)?);
        let x = normed(ops, self.patch_norm.as_ref(), x)?;
        let mut x = match self.pooling_gain {
            Some(gain) => {
                let terms =
                    Vec::from_iter((0..patches as u32).map(|patch| (gain / self.group as f32, patch)));
                ops.weighted_sums(&[x], &terms, self.group)?
            }
            None => x.reshape((patches / self.group, ()))?,
        };
        if let Some([bias, scale]) = &self.standard {
            x = x.to_dtype(DType::F32)?.broadcast_sub(bias)?.broadcast_mul(scale)?.to_dtype(ops.dtype())?;
        }
        let x = normed(ops, self.feature_norm.as_ref(), x)?;
        match &self.projector {
            Projector::Linear(linear) => linear.apply(&x),
            Projector::Mlp(mlp) => mlp.apply(compute, &x),
        }
    }
}
