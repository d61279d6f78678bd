//! SigLIP and CLIP: the transformers that read one tile. They know nothing of the other tiles.

use anyhow::{Context, Result};
use candle_core::Tensor;
use tengen_proto::ImageChunk;

use super::config::{Tower, VisionConfig};
use super::layers::{Block, Norm, Widths};
use crate::model::Compute;
use crate::ops::{Linear, Ops};
use crate::split::Split;
use crate::weights::Loader;

/// Where checkpoints keep the encoder: Idefics3's, then LLaVA-NeXT's from the oldest layout to the newest.
const PREFIXES: [&str; 5] = [
    "model.vision_model",
    "vision_tower.vision_model",
    "model.vision_tower.vision_model",
    "vision_tower",
    "model.vision_tower",
];

pub struct Encoder {
    /// The name that its weights begin with.
    pub prefix: &'static str,
    patches: Box<dyn Linear>,
    positions: Tensor,
    /// CLIP's class token with its position added, and the norm before its first layer.
    class: Option<(Tensor, Norm)>,
    /// Each layer's attention, then its MLP.
    sublayers: Vec<(Norm, Block)>,
    patch_size: usize,
    side: usize,
}

impl Encoder {
    pub fn load(loader: &Loader, config: &VisionConfig, split: Split) -> Result<Self> {
        let found = |prefix: &&str| loader.contains(&format!("{prefix}.embeddings.patch_embedding.weight"));
        let prefix = PREFIXES.into_iter().find(found).context("the weights lack the vision encoder")?;
        let (width, side) = (config.width, config.side());
        let norm = |name: &str| Norm::load(loader, &format!("{prefix}.{name}"), config);

        let extra = usize::from(config.tower == Tower::Clip);
        let positions = format!("{prefix}.embeddings.position_embedding.weight");
        let positions = loader.tensor(&positions, &[extra + side * side, width])?;
        let class = || -> Result<_> {
            let token = loader.tensor(&format!("{prefix}.embeddings.class_embedding"), &[1, width])?;
            // The name is misspelt in every CLIP checkpoint.
            Ok(((token + positions.narrow(0, 0, 1)?)?, norm("pre_layrnorm")?))
        };

        let mut sublayers = Vec::new();
        for index in 0..config.depth() {
            let layer = format!("encoder.layers.{index}");
            let attention = Block::attention(loader, &format!("{prefix}.{layer}.self_attn"), config, split)?;
            sublayers.push((norm(&format!("{layer}.layer_norm1"))?, attention));
            let widths = Widths { inputs: width, middle: config.mlp_width, outputs: width, biased: true };
            let path = format!("{prefix}.{layer}.mlp");
            let mlp = Block::mlp(loader, &path, ["fc1", "fc2"], widths, config.activation, split)?;
            sublayers.push((norm(&format!("{layer}.layer_norm2"))?, mlp));
        }
        let patches = format!("{prefix}.embeddings.patch_embedding");
        Ok(Self {
            prefix,
            patches: loader.linear(&patches, width, 3 * config.patch_size.pow(2))?,
            class: (config.tower == Tower::Clip).then(class).transpose()?,
            positions: positions.narrow(0, extra, side * side)?,
            sublayers,
            patch_size: config.patch_size,
            side,
        })
    }

    /// The state of one of a chunk's tiles before the first layer.
    pub fn embed(&self, ops: &dyn Ops, chunk: &ImageChunk, tile: usize) -> Result<Tensor> {
        let side = chunk.tile_size as usize / self.patch_size;
        let values = patch_values(chunk, tile, self.patch_size);
        let x = self.patches.apply(&ops.tensor(values, &[side * side, 3 * self.patch_size.pow(2)])?)?;
        // Idefics3 takes tiles of any size, and gives each patch the nearest position before it.
        let place = |at: usize| at * self.side / side;
        let places = (0..side * side).map(|at| (place(at / side) * self.side + place(at % side)) as u32);
        let x = (x + self.positions.index_select(&Tensor::from_iter(places, ops.device())?, 0)?)?;
        match &self.class {
            Some((token, norm)) => norm.apply(ops, &Tensor::cat(&[token, &x], 0)?),
            None => Ok(x),
        }
    }

    /// Runs the attention of layer `sublayer / 2` if `sublayer` is even, and its MLP if not.
    pub fn advance(&self, compute: &Compute, sublayer: usize, x: Tensor) -> Result<Tensor> {
        let Some((norm, block)) = self.sublayers.get(sublayer) else { return Ok(x) };
        Ok((block.apply(compute, &norm.apply(&*compute.ops, &x)?)? + x)?)
    }

    /// A state without its class token.
    pub fn patches_of(&self, x: &Tensor) -> Result<Tensor> {
        let extra = usize::from(self.class.is_some());
        Ok(x.narrow(0, extra, x.dim(0)? - extra)?)
    }
}

/// A tile's normalized pixels, patch by patch, in the order of a convolution's weights.
fn patch_values(chunk: &ImageChunk, tile: usize, patch_size: usize) -> Vec<f32> {
    let size = chunk.tile_size as usize;
    let pixels = &chunk.pixels.as_chunks::<3>().0[tile * size * size..];
    let side = size / patch_size;
    let mut values = Vec::with_capacity(3 * size * size);
    for patch in 0..side * side {
        let corner = (patch / side * size + patch % side) * patch_size;
        for (channel, (scale, shift)) in chunk.scale.iter().zip(&chunk.shift).enumerate() {
            for row in pixels[corner..].chunks(size).take(patch_size) {
                values
                    .extend(row[..patch_size].iter().map(|pixel| f32::from(pixel[channel]) * scale + shift));
            }
        }
    }
    values
}
