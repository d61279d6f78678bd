//! A mixture of experts, each of which runs once a step, on its own tokens only.

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::builder::{Builder, shifted, values_of};
use super::mlp::Mlp;
use super::routing::choose;
use super::step::Context;
use crate::config::{Clamp, Routing};
use crate::ops::Linear;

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
    routing: Routing,
    router: Box<dyn Linear>,
    choice_bias: Vec<f32>,
    /// Multiply each expert's weight.
    pub scales: Option<Vec<f32>>,
    experts: Vec<Mlp>,
}

/// The layout that has all of a layer's experts in two tensors.
struct Stacks<'a> {
    builder: Builder<'a>,
    routing: Routing,
    gate_up: String,
    down: String,
}

impl Experts {
    pub fn load(builder: Builder, layer: &str, routing: Routing, clamp: Option<Clamp>) -> Result<Self> {
        let (loader, router) = (builder.loader, builder.find(&format!("{layer}."), &ROUTERS)?);
        let names =
            EXPERTS.map(|path| ["gate_up_proj", "down_proj"].map(|name| format!("{layer}.{path}.{name}")));
        let mut names = names.into_iter().chain([GRANITE_STACKS.map(|name| format!("{layer}.{name}"))]);
        let stacks = names.find(|stacks| stacks.iter().any(|name| loader.contains(name)));
        let stacks = stacks.map(|[gate_up, down]| Stacks { builder, routing, gate_up, down });
        let expert = |index| match (&stacks, clamp) {
            (Some(stacks), None) => stacks.expert(index),
            (Some(stacks), Some(_)) => Ok(Mlp { clamp, ..stacks.interleaved_expert(index)? }),
            (None, _) => {
                let paths = EXPERTS.map(|path| format!("{layer}.{path}.{index}"));
                Ok(Mlp { clamp, ..Mlp::load(builder, &paths, routing.width)? })
            }
        };
        let choice_bias = |_| loader.values(&format!("{router}.e_score_correction_bias"), routing.experts);
        // gpt-oss's router has a bias, as its experts do.
        let biased = clamp.is_some() || loader.contains(&format!("{router}.bias"));
        let shape = (routing.experts, builder.config.hidden_size);
        Ok(Self {
            routing,
            router: loader.unquantized().whole(&router, shape, biased)?,
            choice_bias: routing.groups.map(choice_bias).transpose()?.unwrap_or_default(),
            scales: None,
            experts: (0..routing.experts).map(expert).collect::<Result<_>>()?,
        })
    }

    /// The router sees `routed`, and the experts `x`.
    pub fn apply(&self, context: Context, routed: &Tensor, x: &Tensor) -> Result<Tensor> {
        let scores = self.router.apply(routed)?.to_dtype(DType::F32)?.to_vec2()?;
        let (tokens, chosen) = (scores.len(), self.routing.chosen);
        let choices =
            Vec::from_iter(scores.iter().flat_map(|scores| choose(scores, self.routing, &self.choice_bias)));
        let mut by_expert: Vec<usize> = (0..choices.len()).collect();
        by_expert.sort_by_key(|choice| choices[*choice].0);

        let sources = Tensor::from_iter(by_expert.iter().map(|choice| (choice / chosen) as u32), x.device())?;
        let (mut outputs, mut done) = (Vec::new(), 0);
        for group in by_expert.chunk_by(|a, b| choices[*a].0 == choices[*b].0) {
            let own = || x.index_select(&sources.narrow(0, done, group.len())?, 0);
            let inputs = if group.len() == tokens { x.clone() } else { own()? };
            outputs.push(self.experts[choices[group[0]].0].apply(context, &inputs)?);
            done += group.len();
        }

        // Each token sums its experts best first, in any batch.
        let mut terms = vec![(0.0, 0); choices.len()];
        for (row, choice) in by_expert.into_iter().enumerate() {
            let (expert, weight) = choices[choice];
            terms[choice] =
                (self.scales.as_ref().map_or(weight, |scales| weight * scales[expert]), row as u32);
        }
        context.ops.weighted_sums(&outputs, &terms, chosen)
    }
}

impl Stacks<'_> {
    fn expert(&self, index: usize) -> Result<Mlp> {
        let (Builder { loader, config, split }, Routing { experts, width, .. }) =
            (self.builder, self.routing);
        let (hidden, share) = (config.hidden_size, split.share(width));
        let gate_up = loader.checkpoint.matrix(&self.gate_up, experts * 2 * width, hidden)?;
        let gate_up = [0, 1].map(|half| gate_up.rows(shifted(&share, (2 * index + half) * width)));
        let down = loader.checkpoint.matrix(&self.down, experts * hidden, width)?;
        let down = down.rows(index * hidden..(index + 1) * hidden).columns(share);
        Ok(Mlp { gate_up: loader.pack(&gate_up, None)?, down: loader.pack(&[down], None)?, clamp: None })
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
            gate_up: loader.pack_transposed(gate_up, 2, Some(gate_up_bias.map(|at| pairs[at]).collect()))?,
            down: loader.pack_transposed(down, 1, down_bias)?,
            clamp: None,
        })
    }
}
