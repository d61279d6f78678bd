//! Reads the sizes and the normalization in a processor's settings.

use std::array;
use std::num::NonZeroU16;

use serde::Deserialize;
use tengen_model::{FileError, ProcessorFiles};
use tengen_proto::PatchGrid;

/// The mean and the deviation of each channel.
type Colours = ([f64; 3], [f64; 3]);
/// For each channel, what a byte is multiplied by and what is then added.
pub type Normalization = ([f32; 3], [f32; 3]);

pub const HALF_COLOURS: Colours = ([0.5; 3], [0.5; 3]);
pub const CLIP_COLOURS: Colours = ([0.48145466, 0.4578275, 0.40821073], [0.26862954, 0.26130258, 0.27577711]);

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

/// The side of the tower's tiles. The settings in `names` must agree with it.
pub fn tile_size(files: &ProcessorFiles, default: u32, names: &[&str]) -> Result<u32, FileError> {
    let tile = length(files, "vision_config.image_size", default)?;
    for name in names {
        if files.setting::<Size>(name)?.is_some_and(|size| size.sides() != (tile, tile)) {
            return Err(files.invalid(format!("{name} must be the vision encoder's image_size, {tile}")));
        }
    }
    Ok(tile)
}

/// The tower's patch size and merge, in a grid that is still empty. `merge` is that field's name and its default.
pub fn patch_unit(
    files: &ProcessorFiles,
    default_patch: u32,
    merge: (&str, u32),
) -> Result<PatchGrid, FileError> {
    let patch_size = length(files, "vision_config.patch_size", default_patch)?;
    let merge = length(files, &format!("vision_config.{}", merge.0), merge.1)?;
    Ok(PatchGrid { patch_size, merge, ..PatchGrid::default() })
}

/// Rescaling and normalizing, folded into one step. Without `defaults`, it normalizes only if the files say so.
pub fn normalization(files: &ProcessorFiles, defaults: Option<Colours>) -> Result<Normalization, FileError> {
    const UNCHANGED: Colours = ([0.0; 3], [1.0; 3]);
    let (mean, deviation) = defaults.unwrap_or(UNCHANGED);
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
    let (mean, deviation) = match files.setting("do_normalize")?.unwrap_or(defaults.is_some()) {
        false => UNCHANGED,
        true => (channels("image_mean", mean)?, channels("image_std", deviation)?),
    };
    if deviation.contains(&0.0) {
        return Err(files.invalid("image_std must not be 0"));
    }
    let shift = array::from_fn(|channel| (-mean[channel] / deviation[channel]) as f32);
    Ok((deviation.map(|deviation| (factor / deviation) as f32), shift))
}
