//! What the layers of one step share.

use anyhow::Result;
use candle_core::Tensor;

use super::batch::Run;
use super::builder::Norms;
use super::caches::Caches;
use super::states::Recurrence;
use crate::collective::Collective;
use crate::config::{Config, Rope};
use crate::ops::{Ops, Pass, Rotary, Sequence};

/// What the decoder computes with.
pub struct Compute {
    pub ops: Box<dyn Ops>,
    pub collective: Collective,
}

/// What any part of a layer needs.
#[derive(Clone, Copy)]
pub struct Context<'a> {
    pub ops: &'a dyn Ops,
    pub collective: &'a Collective,
    pub config: &'a Config,
}

impl Context<'_> {
    pub fn normed(&self, x: &Tensor, weight: &Tensor) -> Result<Tensor> {
        self.ops.rms_norm(x, weight, self.config.norm_eps)
    }

    /// Adds what a mixer or a feed-forward part gave, already summed over the ranks, to the residual `x`.
    pub fn add(&self, x: &Tensor, mut sum: Tensor, norms: &Norms) -> Result<Tensor> {
        if let Some(weight) = &norms.after {
            sum = self.normed(&sum, weight)?;
        }
        match self.config.residual_scale {
            Some(scale) => self.ops.add_scaled(x, &sum, scale as f32),
            None => self.ops.add(x, &sum),
        }
    }
}

/// What a mixer needs besides.
pub struct Step<'a> {
    /// By pool.
    pub passes: Vec<Box<dyn Pass + 'a>>,
    pub recurrence: Option<Recurrence<'a>>,
    /// By rope.
    pub positions: Vec<Positions>,
}

pub struct Positions {
    pub rotary: Rotary,
    /// `[tokens, 1]`, unless they are all 1.
    pub query_scales: Option<Tensor>,
}

/// Runs, as the full group and the window group see them.
pub struct Tables<'a> {
    runs: &'a [Run<'a>],
    sequences: [Vec<Sequence<'a>>; 2],
}

impl<'a> Tables<'a> {
    pub fn new(runs: &'a [Run<'a>]) -> Self {
        let sequences = [false, true].map(|windowed| {
            let blocks = |run: &Run<'a>| if windowed { run.window_blocks } else { run.blocks };
            runs.iter().map(|run| Sequence { start: run.start, len: run.len, blocks: blocks(run) }).collect()
        });
        Self { runs, sequences }
    }
}

impl<'a> Step<'a> {
    /// For layers that have attention.
    pub fn attending(context: Context, caches: &'a mut Caches, tables: &'a Tables<'a>) -> Result<Self> {
        Self::new(context, caches, tables, false)
    }

    /// For any layers, all recurrent ones among them.
    pub fn advancing(context: Context, caches: &'a mut Caches, tables: &'a Tables<'a>) -> Result<Self> {
        Self::new(context, caches, tables, true)
    }

    fn new(context: Context, caches: &'a mut Caches, tables: &'a Tables<'a>, advances: bool) -> Result<Self> {
        let passes = caches
            .pools
            .iter_mut()
            .map(|(pool, cache)| cache.begin(&tables.sequences[usize::from(pool.windowed)]));
        let positions =
            context.config.ropes.iter().map(|rope| Positions::new(context.ops, rope, tables.runs));
        Ok(Self {
            passes: passes.collect::<Result<_>>()?,
            positions: positions.collect::<Result<_>>()?,
            recurrence: caches.states.as_mut().filter(|_| advances).map(|states| states.begin(tables.runs)),
        })
    }
}

impl Positions {
    /// Computed for each step, as a table for a long context would outweigh a small model.
    fn new(ops: &dyn Ops, rope: &Rope, runs: &[Run]) -> Result<Self> {
        let tokens = runs
            .iter()
            .flat_map(|run| (run.start..run.start + run.len).map(|position| (position, run.long_rope)));
        let angles = tokens.clone().flat_map(|(position, long)| {
            rope.frequencies(long).iter().map(move |frequency| position as f32 * frequency)
        });
        let factor = rope.attention_factor;
        let (sin, cos) = angles.map(f32::sin_cos).map(|(sin, cos)| (sin * factor, cos * factor)).unzip();
        let scales: Vec<_> = tokens.map(|(position, _)| rope.query_scale(position)).collect();
        let shape = [scales.len(), rope.frequencies(false).len()];
        let scaled = scales.iter().any(|scale| *scale != 1.0);
        Ok(Self {
            rotary: Rotary { cos: ops.tensor(cos, &shape)?, sin: ops.tensor(sin, &shape)? },
            query_scales: scaled.then(|| ops.tensor(scales, &[shape[0], 1])).transpose()?,
        })
    }
}
