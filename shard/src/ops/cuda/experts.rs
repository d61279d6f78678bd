//! Experts that are routed, sorted and run with no trip to the host: `experts.cu`.

use std::rc::Rc;

use anyhow::{Result, ensure};
use candle_core::{DType, Tensor};
use tengen_cuda::{Gpu, Kernel, Strided};

use super::matmul::{Stack, Tiling};
use super::rowwise::{WARP, by_packs};
use crate::ops::{Experts, Gate, Mlp, Ops, Router, Routing};

/// The sort has a thread for each.
const MAX_EXPERTS: usize = 1024;

pub struct RoutedOnGpu {
    gpu: Rc<Gpu>,
    routing: Routing,
    bias: Option<Tensor>,
    scales: Option<Tensor>,
    gate_up: Stack,
    gate: Gate,
    down: Stack,
}

impl RoutedOnGpu {
    pub fn new(gpu: &Rc<Gpu>, Router { routing, bias, scales }: Router, mlps: Vec<Mlp>) -> Result<Self> {
        let groups = routing.groups.map_or(1, |groups| routing.experts / groups.size);
        ensure!(
            routing.experts <= MAX_EXPERTS && routing.chosen <= WARP && groups <= WARP,
            "it takes at most {MAX_EXPERTS} experts in {WARP} groups, and {WARP} for each token"
        );
        let (gate, upload) = (mlps[0].gate, |values: Vec<f32>| Tensor::new(values, gpu.device()));
        let (gate_up, down) = mlps.into_iter().map(|mlp| (mlp.gate_up, mlp.down)).unzip();
        Ok(Self {
            gpu: gpu.clone(),
            routing,
            bias: routing.groups.map(|_| upload(bias)).transpose()?,
            scales: scales.map(upload).transpose()?,
            gate_up: Stack::new(gpu, gate_up)?,
            gate,
            down: Stack::new(gpu, down)?,
        })
    }

    /// Each token's experts, and their weights.
    fn route(&self, scores: &Tensor) -> Result<[Tensor; 2]> {
        const TOKENS_IN_BLOCK: usize = 4;
        let (Routing { experts, chosen, normalized, groups, .. }, tokens) = (self.routing, scores.dim(0)?);
        let choices =
            [self.gpu.tensor(tokens * chosen, DType::U32)?, self.gpu.tensor(tokens * chosen, DType::F32)?];
        let (sizes, scale) =
            groups.map_or(([0, 0], 1.0), |groups| ([groups.size, groups.chosen], groups.scale));
        let (grid, threads) = ([tokens.div_ceil(TOKENS_IN_BLOCK), 1], TOKENS_IN_BLOCK * WARP);
        self.gpu.launch(
            Kernel { name: "route", dtype: scores.dtype(), grid, threads },
            &[
                &Strided::of(scores)?,
                &self.bias,
                &self.scales,
                &choices,
                &[tokens, experts, chosen],
                &normalized,
                &sizes,
                &scale,
            ],
        )?;
        Ok(choices)
    }
}

impl Experts for RoutedOnGpu {
    fn apply(&self, _: &dyn Ops, scores: &Tensor, x: &Tensor) -> Result<Tensor> {
        let (gpu, Routing { experts, chosen, .. }, (tokens, width)) = (&*self.gpu, self.routing, x.dims2()?);
        let ([choices, weights], rows, dtype) = (self.route(scores)?, tokens * chosen, x.dtype());

        // The grid allows for any routing: each expert that is chosen may leave one tile part empty.
        let even = Tiling::even(rows, experts);
        let tiles = rows.min(experts + rows / even.tile_rows);
        let sorted = [gpu.tensor(3 * tiles, DType::U32)?, gpu.tensor(rows, DType::U32)?];
        let sort =
            Kernel { name: "sort_choices", dtype, grid: [1, 1], threads: experts.next_multiple_of(WARP) };
        gpu.launch(sort, &[&choices, &sorted, &[rows, even.tile_rows, tiles]])?;

        let tiling = Tiling { tiles, group: chosen, sorted: Some(&sorted), choices: Some(&choices), ..even };
        let inner = self.gate_up.multiply(x, Some(self.gate), tiling)?;
        let outputs = self.down.multiply(&inner, None, Tiling { group: 1, ..tiling })?;
        let out = gpu.tensor((tokens, width), dtype)?;
        let matrices = [Strided::of(&outputs)?, Strided::of(&out)?];
        gpu.launch(
            by_packs("combine", dtype, tokens, width),
            &[&matrices, &weights, &[tokens, width, chosen]],
        )?;
        Ok(out)
    }
}
