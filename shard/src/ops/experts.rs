//! Experts that the host routes. Each runs once a step, on its own tokens only.

use anyhow::Result;
use candle_core::Tensor;

use super::{Adapted, Experts, Mlp, Ops, Router};

pub struct RoutedOnHost {
    pub router: Router,
    pub mlps: Vec<Mlp>,
}

impl Experts for RoutedOnHost {
    fn apply(&self, ops: &dyn Ops, scores: &Tensor, x: &Tensor) -> Result<Tensor> {
        let scores = scores.to_vec2()?;
        let (tokens, chosen) = (scores.len(), self.router.routing.chosen);
        let choices = Vec::from_iter(scores.iter().flat_map(|scores| self.router.choose(scores)));
        let mut by_expert: Vec<usize> = (0..choices.len()).collect();
        by_expert.sort_by_key(|choice| choices[*choice].0);

        let sources = Tensor::from_iter(by_expert.iter().map(|choice| (choice / chosen) as u32), x.device())?;
        let (mut outputs, mut done) = (Vec::new(), 0);
        for group in by_expert.chunk_by(|a, b| choices[*a].0 == choices[*b].0) {
            let own = || x.index_select(&sources.narrow(0, done, group.len())?, 0);
            let inputs = if group.len() == tokens { x.clone() } else { own()? };
            let mlp = &self.mlps[choices[group[0]].0];
            let run = || mlp.apply(ops, &inputs);
            outputs.push(match Adapted::of(&*mlp.gate_up).or(Adapted::of(&*mlp.down)) {
                Some(layer) => layer.selection.narrowed(group.iter().map(|choice| choice / chosen), run)?,
                None => run()?,
            });
            done += group.len();
        }

        // Each token sums its experts best first, in any batch.
        let mut terms = vec![(0.0, 0); choices.len()];
        for (row, choice) in by_expert.into_iter().enumerate() {
            terms[choice] = (choices[choice].1, row as u32);
        }
        ops.weighted_sums(&outputs, &terms, chosen)
    }
}
