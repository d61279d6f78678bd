//! The parts of layers through which a token sees earlier ones.

mod attention;
mod convolution;
mod latent;
mod scan;

use anyhow::Result;
use candle_core::Tensor;

use super::builder::Builder;
use super::step::{Context, Step};
use crate::config::MixerConfig;
use crate::layout::Place;
use crate::ops::Linear;

pub trait Mixer {
    /// From normed states to this rank's inputs of the output projection. It brings the cache up to date.
    fn mix(&self, context: Context, step: &mut Step, x: &Tensor) -> Result<Tensor>;
}

/// A mixer and its output projection.
type Loaded = (Box<dyn Mixer>, Box<dyn Linear>);

pub fn load(builder: Builder, layer: &str, config: MixerConfig, place: Place) -> Result<Loaded> {
    match config {
        MixerConfig::Attention(config) => {
            attention::load(builder, &format!("{layer}.self_attn"), config, place)
        }
        MixerConfig::Latent(config) => latent::load(builder, &format!("{layer}.self_attn"), config, place),
        MixerConfig::Recurrent(config) => match config.scan {
            Some(scan) => scan::load(builder, layer, config, scan, place),
            None => convolution::load(builder, &format!("{layer}.conv"), config, place),
        },
    }
}
