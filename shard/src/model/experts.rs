//! A mixture of experts, in each of the layouts that checkpoints have.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use super::builder::{Builder, shifted, values_of};
use super::mlp;
use super::step::Context;
use crate::ops::{self, Clamp, Gate, Linear, Mlp, Router, Routing};
use crate::weights::Region;

/// Where a layer keeps its router.
const ROUTERS: [&str; 6] = [
    "mlp.gate",
    "mlp.router",
    "block_sparse_moe.gate",
    "block_sparse_moe.router",
    "block_sparse_moe.router.layer",
    "router.proj",
];
/// Where it keeps its experts, numbered or stacked.
const EXPERTS: [&str; 3] = ["mlp.experts", "block_sparse_moe.experts", "experts"];
/// Granite's names for the two stacks.
const GRANITE_STACKS: [&str; 2] =
    ["block_sparse_moe.input_linear.weight", "block_sparse_moe.output_linear.weight"];

/// Every rank has a slice of every expert, and the whole router.
pub struct Experts {
    router: Box<dyn Linear>,
    experts: Box<dyn ops::Experts>,
}

/// The layout that has all of a layer's experts in two tensors.
struct Stacks<'a> {
    builder: Builder<'a>,
    routing: Routing,
    gate: Gate,
    gate_up: String,
    down: String,
}

impl Experts {
    /// `scales` multiply each expert's weight.
    pub fn load(
        builder: Builder,
        layer: &str,
        routing: Routing,
        clamp: Option<Clamp>,
        scales: Option<Vec<f32>>,
    ) -> Result<Self> {
        let (loader, router) = (builder.loader, builder.find(&format!("{layer}."), &ROUTERS)?);
        let names =
            EXPERTS.map(|path| ["gate_up_proj", "down_proj"].map(|name| format!("{layer}.{path}.{name}")));
        let mut names = names.into_iter().chain([GRANITE_STACKS.map(|name| format!("{layer}.{name}"))]);
        let stacks = names.find(|stacks| stacks.iter().any(|name| loader.contains(name)));
        let gate = clamp.map_or(Gate::Plain(builder.config.activation), Gate::Clamped);
        // An adapter may have its experts stacked where the checkpoint has them apart, or the other way round.
        let stored = Builder { loader: &loader.unadapted(), ..builder };
        let stacks = stacks.map(|[gate_up, down]| Stacks { builder: stored, routing, gate, gate_up, down });
        let expert = |index| match (&stacks, clamp) {
            (Some(stacks), None) => stacks.expert(index),
            (Some(stacks), Some(_)) => stacks.interleaved_expert(index),
            (None, _) => {
                let paths = EXPERTS.map(|path| format!("{layer}.{path}.{index}"));
                Ok(Mlp {
                    gate,
                    ..mlp::load(stored, &paths, routing.width, builder.config.mlp_bias || clamp.is_some())?
                })
            }
        };
        let choice_bias = |_| loader.values(&format!("{router}.e_score_correction_bias"), routing.experts);
        let bias = routing.groups.map(choice_bias).transpose()?.unwrap_or_default();
        // gpt-oss's router has a bias, as its experts do.
        let biased = clamp.is_some() || loader.contains(&format!("{router}.bias"));
        let shape = (routing.experts, builder.config.hidden_size);
        let router = loader.unquantized().whole(&router, shape, biased)?;
        let adapted =
            |index| adapt(builder, &format!("{layer}.experts.{index}"), routing.width, expert(index)?);
        let mlps = (0..routing.experts).map(adapted).collect::<Result<_>>()?;
        Ok(Self { router, experts: loader.ops.experts(Router { routing, bias, scales }, mlps)? })
    }

    /// The router sees `routed`, and the experts `x`.
    pub fn apply(&self, context: Context, routed: &Tensor, x: &Tensor) -> Result<Tensor> {
        self.experts.apply(context.ops, &self.router.apply_unrounded(routed)?, x)
    }
}

fn adapt(Builder { loader, config, split }: Builder, path: &str, width: usize, mlp: Mlp) -> Result<Mlp> {
    let (hidden, share) = (config.hidden_size, split.share(width));
    let halves = ["gate_proj", "up_proj"]
        .map(|name| Region::new(&format!("{path}.{name}"), (width, hidden), share.clone(), 0..hidden));
    let down = Region::new(&format!("{path}.down_proj"), (hidden, width), 0..hidden, share);
    Ok(Mlp { gate_up: loader.adapt(mlp.gate_up, halves)?, down: loader.adapt(mlp.down, [down])?, ..mlp })
}

impl Stacks<'_> {
    fn expert(&self, index: usize) -> Result<Mlp> {
        let (hidden, width) = (self.builder.config.hidden_size, self.routing.width);
        let share = self.builder.split.share(width);
        let halves = [share.clone(), shifted(&share, width)];
        Ok(Mlp {
            gate_up: self.matrix(&self.gate_up, index, (2 * width, &halves), (hidden, 0..hidden))?,
            down: self.matrix(
                &self.down,
                index,
                (hidden, std::slice::from_ref(&(0..hidden))),
                (width, share),
            )?,
            gate: self.gate,
        })
    }

    /// Some of the outputs and inputs of one expert. Qwen3-VL's stacks are transposed, which their shape shows.
    fn matrix(
        &self,
        stack: &str,
        index: usize,
        (outputs, rows): (usize, &[Range<usize>]),
        (inputs, columns): (usize, Range<usize>),
    ) -> Result<Box<dyn Linear>> {
        let (loader, experts) = (self.builder.loader, self.routing.experts);
        if inputs != outputs && loader.checkpoint.has_shape(stack, &[experts, inputs, outputs]) {
            let own = loader
                .checkpoint
                .matrix(stack, experts * inputs, outputs)?
                .rows(shifted(&columns, index * inputs));
            return loader.pack_transposed(
                &Vec::from_iter(rows.iter().map(|rows| own.columns(rows.clone()))),
                1,
                None,
            );
        }
        let own = loader.checkpoint.matrix(stack, experts * outputs, inputs)?.columns(columns);
        loader.pack(&Vec::from_iter(rows.iter().map(|rows| own.rows(shifted(rows, index * outputs)))), None)
    }

    /// gpt-oss stores its experts transposed and with biases, and its gate and up outputs take turns.
    fn interleaved_expert(&self, index: usize) -> Result<Mlp> {
        let (Builder { loader, config, split }, Routing { experts, width, .. }) =
            (self.builder, self.routing);
        let (checkpoint, hidden, share) = (loader.checkpoint, config.hidden_size, split.share(width));
        let bias = |stack: &str, outputs| -> Result<Vec<f32>> {
            checkpoint.matrix(&format!("{stack}_bias"), experts, outputs)?.rows(index..index + 1).values()
        };
        let pairs = bias(&self.gate_up, 2 * width)?;
        let gate_up_bias = (0..2).flat_map(|half| share.clone().map(move |output| 2 * output + half));
        let gate_up = checkpoint.matrix(&self.gate_up, experts * hidden, 2 * width)?;
        let gate_up = gate_up.rows(index * hidden..(index + 1) * hidden).columns(values_of(&share, 2));
        let down =
            checkpoint.matrix(&self.down, experts * width, hidden)?.rows(shifted(&share, index * width));
        let down_bias = (split.rank == 0).then(|| bias(&self.down, hidden)).transpose()?;
        Ok(Mlp {
            gate_up: loader.pack_transposed(
                &[gate_up],
                2,
                Some(gate_up_bias.map(|at| pairs[at]).collect()),
            )?,
            down: loader.pack_transposed(&[down], 1, down_bias)?,
            gate: self.gate,
        })
    }
}
