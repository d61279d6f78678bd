//! A mixture of experts, each of which runs once a step, on its own tokens only.

use anyhow::Result;
use candle_core::{DType, Tensor};

use super::Mlp;
use crate::config::Routing;
use crate::ops::{Activation, Linear, Ops};

/// Every rank has a slice of every expert, and the whole router.
pub struct Experts {
    pub(super) routing: Routing,
    pub(super) router: Box<dyn Linear>,
    pub(super) experts: Vec<Mlp>,
}

impl Experts {
    pub fn apply(&self, ops: &dyn Ops, x: &Tensor, activation: Activation) -> Result<Tensor> {
        let scores = self.router.apply(x)?.to_dtype(DType::F32)?.to_vec2()?;
        let (tokens, chosen) = (scores.len(), self.routing.chosen);
        let choices: Vec<_> = scores.iter().flat_map(|scores| choose(scores, self.routing)).collect();
        let mut by_expert: Vec<usize> = (0..choices.len()).collect();
        by_expert.sort_by_key(|choice| choices[*choice].0);

        let sources =
            Tensor::from_iter(by_expert.iter().map(|choice| (choice / chosen) as u32), ops.device())?;
        let inputs = x.index_select(&sources, 0)?;
        let (mut outputs, mut done) = (Vec::new(), 0);
        for group in by_expert.chunk_by(|a, b| choices[*a].0 == choices[*b].0) {
            let expert = &self.experts[choices[group[0]].0];
            outputs.push(expert.apply(ops, &inputs.narrow(0, done, group.len())?, activation)?);
            done += group.len();
        }

        // Laid out as [chosen, tokens], so that each token sums its experts best first, in any batch.
        let (mut places, mut weights) = (vec![0; choices.len()], vec![0.0; choices.len()]);
        for (place, choice) in by_expert.into_iter().enumerate() {
            let target = choice % chosen * tokens + choice / chosen;
            (places[target], weights[target]) = (place as u32, choices[choice].1);
        }
        let outputs = Tensor::cat(&outputs, 0)?.index_select(&Tensor::new(places, ops.device())?, 0)?;
        let weighted = outputs.broadcast_mul(&ops.tensor(weights, &[choices.len(), 1])?)?;
        let nth = |rank: usize| weighted.narrow(0, rank * tokens, tokens);
        Ok((1..chosen).try_fold(nth(0)?, |sum, rank| sum + nth(rank)?)?)
    }
}

/// One token's experts and their weights, best first.
fn choose(scores: &[f32], routing: Routing) -> Vec<(usize, f32)> {
    let mut ranked: Vec<_> = scores.iter().copied().enumerate().collect();
    let better = |a: &(usize, f32), b: &(usize, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    ranked.select_nth_unstable_by(routing.chosen - 1, better);
    ranked[..routing.chosen].sort_unstable_by(better);
    let best = ranked[0].1;
    let among = if routing.normalized { routing.chosen } else { ranked.len() };
    let total: f32 = ranked[..among].iter().map(|(_, score)| (score - best).exp()).sum();
    ranked[..routing.chosen].iter().map(|(expert, score)| (*expert, (score - best).exp() / total)).collect()
}
