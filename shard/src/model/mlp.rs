//! Loads a rank's slice of a gated MLP.

use anyhow::Result;

use super::builder::Builder;
use crate::ops::{Gate, Mlp};

/// The names of the layers: gate and up as one, gate, up and down.
const NAMES: [[&str; 4]; 3] = [
    ["gate_up_proj", "gate_proj", "up_proj", "down_proj"],
    ["gate_up_proj", "w1", "w3", "w2"],
    ["input_linear", "gate_proj", "up_proj", "output_linear"],
];

/// From the first of `paths` that has one.
pub fn load(builder: Builder, paths: &[String], width: usize, biased: bool) -> Result<Mlp> {
    let Builder { loader, config, split } = builder;
    // Failing a whole layout, the most complete one gives the error that names the right tensor.
    let layouts = paths.iter().flat_map(|path| NAMES.map(|names| (path, names)));
    let stored = |(path, names): &(&String, [&str; 4])| {
        names.iter().filter(|name| loader.contains(&format!("{path}.{name}.weight"))).count()
    };
    let (path, [fused, gate, up, down]) = layouts.rev().max_by_key(stored).unwrap_or((&paths[0], NAMES[0]));
    let share = (width, split.share(width));
    let gate_up = builder.parts(path, fused, [(gate, share.clone()), (up, share.clone())]);
    Ok(Mlp {
        gate_up: loader.column_parallel(&gate_up, config.hidden_size, biased)?,
        down: builder.output(&format!("{path}.{down}"), share, biased)?,
        gate: Gate::Plain(config.activation),
    })
}
