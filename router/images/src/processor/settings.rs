//! Reads the sizes and the normalization in a processor's settings.

use std::array;
use std::num::NonZeroU16;

use serde::Deserialize;
use tengen_model::{FileError, ProcessorFiles};

/// A length in pixels. It cannot be 0, so it can be divided by.
pub type Length = NonZeroU16;

/// The ways in which processor files write a size.
#[derive(Clone, Copy, Deserialize)]
#[serde(untagged, expecting = "expected a number, longest_edge, shortest_edge, or height and width")]
pub enum Size {
    Square(Length),
    Pair(Length, Length),
    Exact { height: Length, width: Length },
    Shortest { shortest_edge: Length },
    Longest { longest_edge: Length },
}

impl Size {
    /// The height and the width, taking an edge as the side of a square.
    pub fn sides(self) -> (u32, u32) {
        let (height, width) = match self {
            Self::Pair(height, width) | Self::Exact { height, width } => (height, width),
            Self::Square(side)
            | Self::Shortest { shortest_edge: side }
            | Self::Longest { longest_edge: side } => (side, side),
        };
        (height.get().into(), width.get().into())
    }
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected one number or three")]
enum Channels {
    Same(f64),
    Each([f64; 3]),
}

/// A field of config.json that must be above 0.
pub fn length(files: &ProcessorFiles, path: &str, default: u32) -> Result<u32, FileError> {
    Ok(files.config::<Size>(path)?.map_or(default, |size| size.sides().0))
}

/// Rescaling and normalizing, folded into one scale and one shift for each channel.
pub fn normalization(
    files: &ProcessorFiles,
    mean: [f64; 3],
    deviation: [f64; 3],
) -> Result<([f32; 3], [f32; 3]), FileError> {
    let channels = |name, default| {
        files.setting(name).map(|value| match value {
            None => default,
            Some(Channels::Same(value)) => [value; 3],
            Some(Channels::Each(values)) => values,
        })
    };
    let factor = match files.setting("do_rescale")? {
        Some(false) => 1.0,
        _ => files.setting("rescale_factor")?.unwrap_or(1.0 / 255.0),
    };
    let (mean, deviation) = match files.setting("do_normalize")? {
        Some(false) => ([0.0; 3], [1.0; 3]),
        _ => (channels("image_mean", mean)?, channels("image_std", deviation)?),
    };
    if deviation.contains(&0.0) {
        return Err(files.invalid("image_std must not be 0"));
    }
    let shift = array::from_fn(|channel| (-mean[channel] / deviation[channel]) as f32);
    Ok((deviation.map(|deviation| (factor / deviation) as f32), shift))
}
