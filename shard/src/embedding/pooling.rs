//! Joins the states of a text's tokens into one vector, token by token and so in one order.

use tengen_model::Pooling;
use tengen_proto::Text;

pub struct Pooled {
    /// The positions that count.
    first: usize,
    end: usize,
    parts: Vec<(Pooling, Vec<f32>)>,
}

impl Pooled {
    pub fn new(modes: &[Pooling], width: usize, text: &Text) -> Self {
        let neutral = |mode| if mode == Pooling::Max { f32::NEG_INFINITY } else { 0.0 };
        let parts = modes.iter().map(|&mode| (mode, vec![neutral(mode); width])).collect();
        Self { first: text.unpooled as usize, end: text.token_ids.len(), parts }
    }

    pub fn add(&mut self, position: usize, state: &[f32]) {
        for (mode, pooled) in self.parts.iter_mut().filter(|_| position >= self.first) {
            let mut add =
                |weight: f32| pooled.iter_mut().zip(state).for_each(|(sum, value)| *sum += value * weight);
            match mode {
                Pooling::Cls if position == self.first => add(1.0),
                Pooling::LastToken if position + 1 == self.end => add(1.0),
                Pooling::Cls | Pooling::LastToken => {}
                Pooling::Mean | Pooling::MeanSqrtLen => add(1.0),
                Pooling::WeightedMean => add(position as f32 + 1.0),
                Pooling::Max => {
                    pooled.iter_mut().zip(state).for_each(|(most, value)| *most = most.max(*value))
                }
            }
        }
    }

    pub fn finish(self) -> impl Iterator<Item = f32> {
        let count = (self.end - self.first) as f32;
        self.parts.into_iter().flat_map(move |(mode, pooled)| {
            let divisor = match mode {
                Pooling::Mean => count,
                Pooling::MeanSqrtLen => count.sqrt(),
                Pooling::WeightedMean => count * (self.first + self.end + 1) as f32 / 2.0,
                Pooling::Cls | Pooling::LastToken | Pooling::Max => 1.0,
            };
            pooled.into_iter().map(move |value| value / divisor)
        })
    }
}
