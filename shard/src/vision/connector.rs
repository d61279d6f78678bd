//! Turns the encoder's states of a picture's tiles into the features that the decoder reads.

use anyhow::Result;
use candle_core::Tensor;
use tengen_proto::{FeatureLayout, ImageChunk};

use super::config::{ConnectorConfig, VisionConfig};
use super::layers::{Block, Norm, Widths};
use crate::model::Compute;
use crate::ops::Linear;
use crate::split::Split;
use crate::weights::Loader;

/// Attention grows with the square of a tile's patches, so a chunk may not name just any size.
const MAX_PATCHES_PER_SIDE: usize = 128;

pub enum Connector {
    /// Idefics3's. It is a small part of a tile's work, so every rank does all of it.
    PixelShuffle { norm: Norm, factor: usize, projection: Box<dyn Linear> },
    /// LLaVA-NeXT's.
    Projector { mlp: Block, newline: Tensor },
}

impl Connector {
    /// `encoder` is what the encoder's weight names begin with, and `hidden` the decoder's width.
    pub fn load(
        loader: &Loader,
        config: &VisionConfig,
        encoder: &str,
        hidden: usize,
        split: Split,
    ) -> Result<Self> {
        let inputs = config.width * config.feature_layers.len();
        let root = if encoder.starts_with("model.") { "model." } else { "" };
        Ok(match config.connector {
            ConnectorConfig::PixelShuffle { factor } => {
                let projection = format!("{root}connector.modality_projection.proj");
                let norm = Norm::load(loader, &format!("{encoder}.post_layernorm"), config)?;
                let projection = loader.linear(&projection, hidden, inputs * factor * factor)?;
                Self::PixelShuffle { norm, factor, projection }
            }
            ConnectorConfig::Projector { activation, biased } => {
                let widths = Widths { inputs, middle: hidden, outputs: hidden, biased };
                let path = format!("{root}multi_modal_projector");
                Self::Projector {
                    mlp: Block::mlp(loader, &path, ["linear_1", "linear_2"], widths, activation, split)?,
                    newline: loader.tensor(&format!("{root}image_newline"), &[1, hidden])?,
                }
            }
        })
    }

    /// How tiles of `tile_size` pixels are laid out, if the model takes them.
    pub fn layout(&self, config: &VisionConfig, tile_size: usize) -> Option<FeatureLayout> {
        let side = tile_size / config.patch_size;
        match self {
            Self::PixelShuffle { factor, .. } => {
                let fits = (1..=MAX_PATCHES_PER_SIDE.max(config.side())).contains(&side);
                let per_tile = (side / factor).pow(2);
                (fits && side.is_multiple_of(*factor)).then_some(FeatureLayout::Tiles { per_tile })
            }
            Self::Projector { .. } => {
                (tile_size == config.image_size).then_some(FeatureLayout::Mosaic { side })
            }
        }
    }

    /// The features of one tile, from the state of its patches.
    pub fn project(&self, compute: &Compute, x: &Tensor) -> Result<Tensor> {
        match self {
            Self::PixelShuffle { norm, factor, projection } => {
                let (patches, width) = x.dims2()?;
                let side = patches.isqrt() / factor;
                let rows = norm.apply(&*compute.ops, x)?.reshape((side, *factor, side, factor * width))?;
                projection.apply(&rows.transpose(1, 2)?.reshape((side * side, factor * factor * width))?)
            }
            Self::Projector { mlp, .. } => mlp.apply(compute, x),
        }
    }

    /// The features of a whole picture, from those of its tiles.
    pub fn join(&self, chunk: &ImageChunk, mut tiles: Vec<Tensor>) -> Result<Tensor> {
        let Self::Projector { newline, .. } = self else { return Ok(Tensor::cat(&tiles, 0)?) };
        tiles.push(newline.clone());
        let order = mosaic_order(chunk, tiles[0].dim(0)?.isqrt());
        let order = Tensor::from_iter(order.into_iter().map(|index| index as u32), newline.device())?;
        Ok(Tensor::cat(&tiles, 0)?.index_select(&order, 0)?)
    }
}

/// Where each feature of a [`FeatureLayout::Mosaic`] is among the tiles' features, which a newline follows.
fn mosaic_order(chunk: &ImageChunk, side: usize) -> Vec<usize> {
    let (per_tile, (rows, columns)) = (side * side, chunk.unpadded(side));
    let newline = chunk.tiles() * per_tile;
    let mut order: Vec<usize> = (0..per_tile).collect();
    if chunk.tiles() == 1 {
        order.push(newline);
    }
    for row in rows {
        order.extend(columns.clone().map(|column| {
            let tile = 1 + row / side * chunk.grid_columns as usize + column / side;
            tile * per_tile + row % side * side + column % side
        }));
        order.push(newline);
    }
    order
}
