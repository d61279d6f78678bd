//! The part of a layer that takes each token alone: an MLP, experts, or both.

use anyhow::{Result, bail};
use candle_core::Tensor;

use super::builder::Builder;
use super::experts::Experts;
use super::mlp;
use super::step::Context;
use crate::config::{FeedForwardConfig, NormPlacement};
use crate::ops::{Linear, Mlp, Residual};

/// Where a layer keeps the MLP that every token passes.
const MLPS: [&str; 5] = ["mlp", "feed_forward", "shared_mlp", "mlp.shared_expert", "mlp.shared_experts"];

pub enum FeedForward {
    Dense(Mlp),
    Routed(Experts),
    /// Experts, and one that all tokens share, perhaps through a gate.
    Shared {
        experts: Experts,
        mlp: Mlp,
        gate: Option<Box<dyn Linear>>,
    },
    /// Gemma's form of that, in which each branch has its own norms.
    Branches {
        experts: Experts,
        mlp: Mlp,
        norms: BranchNorms,
    },
}

pub struct BranchNorms {
    before_router: Tensor,
    before_experts: Tensor,
    after_experts: Tensor,
    after_mlp: Tensor,
}

impl FeedForward {
    pub fn load(builder: Builder, layer: &str, config: FeedForwardConfig) -> Result<Self> {
        let (loader, hidden) = (builder.loader, builder.config.hidden_size);
        let name = |name: &str| format!("{layer}.{name}");
        let mlp = config
            .mlp_width
            .map(|width| mlp::load(builder, &MLPS.map(name), width, builder.config.mlp_bias))
            .transpose()?;
        let branches = mlp.is_some() && builder.config.norms == NormPlacement::Sandwich;
        let experts = config.routing.map(|routing| {
            let scales = branches.then(|| loader.values(&name("router.per_expert_scale"), routing.experts));
            Experts::load(builder, layer, routing, config.clamp, scales.transpose()?)
        });
        Ok(match (mlp, experts.transpose()?) {
            (Some(mlp), Some(experts)) if branches => {
                let norms = BranchNorms {
                    before_router: (loader.tensor(&name("router.scale"), &[hidden])?
                        / (hidden as f64).sqrt())?,
                    before_experts: builder.norm(&name("pre_feedforward_layernorm_2"), hidden)?,
                    after_experts: builder.norm(&name("post_feedforward_layernorm_2"), hidden)?,
                    after_mlp: builder.norm(&name("post_feedforward_layernorm_1"), hidden)?,
                };
                Self::Branches { experts, mlp, norms }
            }
            (Some(mlp), Some(experts)) => {
                let gate =
                    config.gated_mlp.then(|| loader.linear(&name("mlp.shared_expert_gate"), 1, hidden));
                Self::Shared { experts, mlp, gate: gate.transpose()? }
            }
            (Some(mlp), None) => Self::Dense(mlp),
            (None, Some(experts)) => Self::Routed(experts),
            (None, None) => bail!("`{layer}` has neither an MLP nor experts"),
        })
    }

    /// What to add to the residual, summed over the ranks.
    pub fn apply(&self, context: Context, Residual { sum: x, normed: input }: &Residual) -> Result<Tensor> {
        let (ops, sum) = (context.ops, |part| context.collective.all_reduce(part));
        match self {
            Self::Dense(mlp) => sum(mlp.apply(ops, input)?),
            Self::Routed(experts) => sum(experts.apply(context, input, input)?),
            Self::Shared { experts, mlp, gate } => {
                let mut shared = mlp.apply(ops, input)?;
                if let Some(gate) = gate {
                    shared = ops.sigmoid_gated(&shared, &gate.apply(input)?)?;
                }
                sum(ops.add(&experts.apply(context, input, input)?, &shared)?)
            }
            Self::Branches { experts, mlp, norms } => {
                let dense = context.normed(&sum(mlp.apply(ops, input)?)?, &norms.after_mlp)?;
                let routed = context.normed(x, &norms.before_router)?;
                let sparse =
                    sum(experts.apply(context, &routed, &context.normed(x, &norms.before_experts)?)?)?;
                ops.add(&dense, &context.normed(&sparse, &norms.after_experts)?)
            }
        }
    }
}
