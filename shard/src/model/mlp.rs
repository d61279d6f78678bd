//! A gated MLP, of which each rank has a slice.

use anyhow::Result;
use candle_core::Tensor;

use super::builder::Builder;
use super::step::Context;
use crate::config::Clamp;
use crate::ops::Linear;

/// The names of the layers: gate and up as one, gate, up and down.
const NAMES: [[&str; 4]; 3] = [
    ["gate_up_proj", "gate_proj", "up_proj", "down_proj"],
    ["gate_up_proj", "w1", "w3", "w2"],
    ["input_linear", "gate_proj", "up_proj", "output_linear"],
];

pub struct Mlp {
    pub gate_up: Box<dyn Linear>,
    pub down: Box<dyn Linear>,
    pub clamp: Option<Clamp>,
}

impl Mlp {
    /// From the first of `paths` that has one.
    pub fn load(builder: Builder, paths: &[String], width: usize) -> Result<Self> {
        let Builder { loader, config, split } = builder;
        // Failing a whole layout, the most complete one gives the error that names the right tensor.
        let layouts = paths.iter().flat_map(|path| NAMES.map(|names| (path, names)));
        let stored = |(path, names): &(&String, [&str; 4])| {
            names.iter().filter(|name| loader.contains(&format!("{path}.{name}.weight"))).count()
        };
        let (path, [fused, gate, up, down]) =
            layouts.rev().max_by_key(stored).unwrap_or((&paths[0], NAMES[0]));
        let share = (width, split.share(width));
        let gate_up = builder.parts(path, fused, [(gate, share.clone()), (up, share.clone())]);
        Ok(Self {
            gate_up: loader.column_parallel(&gate_up, config.hidden_size, config.mlp_bias)?,
            down: builder.output(&format!("{path}.{down}"), share, config.mlp_bias)?,
            clamp: None,
        })
    }

    pub fn apply(&self, Context { ops, config, .. }: Context, x: &Tensor) -> Result<Tensor> {
        let gate_up = self.gate_up.apply(x)?;
        self.down.apply(&match self.clamp {
            Some(Clamp { slope, limit }) => ops.gated_clamped(&gate_up, slope, limit)?,
            None => ops.gated(&gate_up, config.activation)?,
        })
    }
}
