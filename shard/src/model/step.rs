//! What the layers of one step share.

use anyhow::Result;
use candle_core::Tensor;

use super::batch::Run;
use super::caches::Caches;
use super::states::Recurrence;
use crate::collective::Collective;
use crate::config::{Config, ImageAttention, Rope};
use crate::ops::{AddNorm, Ops, Pass, Position, Rotary, Sequence};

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

    /// How what a mixer or a feed-forward part gave is added to the residual, and then normed with `weight`.
    pub fn adding<'a>(&self, y_weight: Option<&'a Tensor>, weight: &'a Tensor) -> AddNorm<'a> {
        let scale = self.config.residual_scale.map(|scale| scale as f32);
        AddNorm { y_weight, scale, gain: None, weight, eps: self.config.norm_eps }
    }
}

/// What a mixer needs besides.
pub struct Step<'a> {
    /// By pool.
    pub passes: Vec<Box<dyn Pass + 'a>>,
    pub recurrence: Option<Recurrence<'a>>,
}

/// Runs, as the full group, the window group and each rope see them.
pub struct Tables<'a> {
    runs: &'a [Run<'a>],
    sequences: [Vec<Sequence<'a>>; 2],
    ropes: Vec<Rotary<'a>>,
}

impl<'a> Tables<'a> {
    pub fn new(config: &'a Config, runs: &'a [Run<'a>]) -> Self {
        let sequences = [false, true].map(|windowed| {
            let blocks = |run: &Run<'a>| if windowed { run.window_blocks } else { run.blocks };
            match (config.image_attention, windowed) {
                (ImageAttention::AllLayers, _) | (ImageAttention::WindowLayers, true) => {
                    runs.iter().flat_map(|run| run.split_at_images(blocks(run))).collect()
                }
                _ => runs.iter().map(|run| Sequence::causal(run.start, run.len, blocks(run))).collect(),
            }
        });
        Self { runs, sequences, ropes: config.ropes.iter().map(|rope| rotary(rope, runs)).collect() }
    }
}

fn rotary<'a>(rope: &'a Rope, runs: &[Run]) -> Rotary<'a> {
    let positions = runs.iter().flat_map(|run| {
        let at = |index| {
            let (position, offsets) = if rope.axes.is_empty() { (index, [0; 2]) } else { run.place(index) };
            Position { position, offsets, long: run.long_rope, query_scale: rope.query_scale(position) }
        };
        (run.start..run.start + run.len).map(at)
    });
    Rotary::new(
        [false, true].map(|long| rope.frequencies(long)),
        &rope.axes,
        rope.attention_factor,
        positions.collect(),
    )
}

impl<'a> Step<'a> {
    /// For layers that have attention.
    pub fn attending(caches: &'a mut Caches, tables: &'a Tables<'a>) -> Result<Self> {
        Self::new(caches, tables, false)
    }

    /// For any layers, all recurrent ones among them.
    pub fn advancing(caches: &'a mut Caches, tables: &'a Tables<'a>) -> Result<Self> {
        Self::new(caches, tables, true)
    }

    fn new(caches: &'a mut Caches, tables: &'a Tables<'a>, advances: bool) -> Result<Self> {
        let passes = caches
            .pools
            .iter_mut()
            .map(|(windowed, cache)| cache.begin(&tables.sequences[usize::from(*windowed)], &tables.ropes));
        Ok(Self {
            passes: passes.collect::<Result<_>>()?,
            recurrence: caches.states.as_mut().filter(|_| advances).map(|states| states.begin(tables.runs)),
        })
    }
}
