//! One layer: a mixer, and then a feed-forward part.

use anyhow::Result;
use candle_core::Tensor;

use super::builder::{Builder, Norms};
use super::embeddings::LayerInput;
use super::feed_forward::FeedForward;
use super::mixers::{self, Mixer};
use super::step::{Context, Step};
use crate::layout::Place;
use crate::ops::Linear;

pub struct Layer {
    mixer_norms: Norms,
    mixer: Box<dyn Mixer>,
    output: Box<dyn Linear>,
    feed_forward_norms: Norms,
    feed_forward: FeedForward,
    input: Option<LayerInput>,
    scale: Option<f32>,
}

impl Layer {
    pub fn load(builder: Builder, path: &str, index: usize, place: Place) -> Result<Self> {
        let (config, own) = (builder.config, builder.config.layers[index]);
        let [mixer_norms, feed_forward_norms] = builder.layer_norms(path)?;
        let (mixer, output) = mixers::load(builder, path, own.mixer, place)?;
        let feed_forward = FeedForward::load(builder, path, own.feed_forward)?;
        let input = config.layer_embeddings.map(|table| LayerInput::load(builder, path, index, table.width));
        let scale = config.scaled_layers.then(|| builder.loader.values(&format!("{path}.layer_scalar"), 1));
        let (input, scale) = (input.transpose()?, scale.transpose()?.map(|values| values[0]));
        Ok(Self { mixer_norms, mixer, output, feed_forward_norms, feed_forward, input, scale })
    }

    /// The part of the layer that reads and writes the caches.
    pub fn mix(&self, context: Context, step: &mut Step, x: &Tensor) -> Result<Tensor> {
        self.mixer.mix(context, step, &context.normed(x, &self.mixer_norms.before)?)
    }

    /// The rest, which takes each token alone. `inputs` are those of the per-layer embeddings.
    pub fn finish(
        &self,
        context: Context,
        x: &Tensor,
        mixed: &Tensor,
        inputs: Option<&Tensor>,
    ) -> Result<Tensor> {
        let x =
            context.add(x, context.collective.all_reduce(self.output.apply(mixed)?)?, &self.mixer_norms)?;
        let norms = &self.feed_forward_norms;
        let mut x = context.add(&x, self.feed_forward.apply(context, &x, &norms.before)?, norms)?;
        if let Some((input, inputs)) = self.input.as_ref().zip(inputs) {
            x = input.add(context, &x, inputs)?;
        }
        Ok(if let Some(scale) = self.scale { (x * f64::from(scale))? } else { x })
    }
}
