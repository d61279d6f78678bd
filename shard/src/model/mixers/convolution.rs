//! LFM2's short convolution, between two gates.

use std::ops::Range;

use anyhow::{Context as _, Result};
use candle_core::Tensor;

use super::{Loaded, Mixer};
use crate::config::RecurrentConfig;
use crate::layout::Place;
use crate::model::builder::{Builder, shifted};
use crate::model::step::{Context, Step};
use crate::ops::{Activation, Convolution, Linear};

struct ShortConvolution {
    layer: usize,
    /// Gives rows of `input gate | output gate | values`.
    input: Box<dyn Linear>,
    convolution: Convolution,
}

pub fn load(builder: Builder, path: &str, config: RecurrentConfig, place: Place) -> Result<Loaded> {
    let RecurrentConfig { channels, projection_bias, .. } = config;
    let own = builder.split.share(channels);
    let input = builder.loader.picked(
        &format!("{path}.in_proj"),
        (3 * channels, channels),
        projection_bias,
        |all| (0..3).map(|part| all.rows(shifted(&own, part * channels))).collect(),
    )?;
    let convolution = weights(builder, &format!("{path}.conv"), config, std::slice::from_ref(&own), None)?;
    let output = builder.output(&format!("{path}.out_proj"), (channels, own), projection_bias)?;
    Ok((Box::new(ShortConvolution { layer: place.layer, input, convolution }), output))
}

/// The convolution of the stored channels in `own`, in that order.
pub fn weights(
    builder: Builder,
    path: &str,
    RecurrentConfig { channels, taps, convolution_bias, .. }: RecurrentConfig,
    own: &[Range<usize>],
    activation: Option<Activation>,
) -> Result<Convolution> {
    let (loader, own) = (builder.loader, || own.iter().cloned().flatten());
    let stored = loader.checkpoint.matrix(&format!("{path}.weight"), channels, taps)?.values()?;
    let weights =
        (0..taps).flat_map(|tap| own().map(move |channel| channel * taps + tap)).map(|at| stored[at]);
    let bias = convolution_bias.then(|| loader.values(&format!("{path}.bias"), channels)).transpose()?;
    let bias = own().map(|channel| bias.as_ref().map_or(0.0, |bias| bias[channel]));
    Ok(Convolution {
        weights: Tensor::from_iter(weights, loader.ops.device())?.reshape((taps, ()))?,
        bias: Tensor::from_iter(bias, loader.ops.device())?,
        activation,
    })
}

impl Mixer for ShortConvolution {
    fn mix(&self, Context { ops, .. }: Context, step: &mut Step, x: &Tensor) -> Result<Tensor> {
        let parts = self.input.apply(x)?.chunk(3, 1)?;
        let recurrence = step.recurrence.as_mut().context("the step has no recurrent states")?;
        let convolved =
            recurrence.advance(self.layer, &ops.multiply(&parts[0], &parts[2])?, &self.convolution, None)?;
        ops.multiply(&parts[1], &convolved)
    }
}
