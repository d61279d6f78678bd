//! Encodes pictures into the image slots, in pieces that can be paused between. Knows no decoder.
//!
//! A piece takes some rows of one tile through one stage. Pictures are never batched, so their features have
//! the same bits however their pieces are spread out.

mod config;
mod connector;
mod embeddings;
mod encoder;
mod layer;
mod parts;
mod patches;
mod pieces;
#[cfg(test)]
mod tests;

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};
use candle_core::Tensor;
use tengen_model::{ModelFolder, VisionFamily};
use tengen_proto::{Encode, Encoded, ImageChunk, ImageSlotId, ImageSpan, PatchGrid};

pub use self::config::VisionConfig;
use self::config::{Input, Positions};
use self::encoder::{Encoder, Progress};
use self::parts::Builder;
use self::patches::Patches;
use crate::model::{Compute, ImageRun};
use crate::split::Split;
use crate::weights::{Checkpoint, Loader};

pub const TOWER_FAULT: &str = "cannot load the vision tower (--text-only leaves it out)";

/// The most tokens that Gemma 4 was trained to give a picture.
const LONGEST_GRID_SPAN: usize = 1120;
/// A GPU keeps room to encode pictures of this many patches together.
const RESERVED_PATCHES: u64 = 1 << 15;

pub struct Vision {
    encoder: Encoder,
    /// The operations of a piece.
    piece_work: u64,
    slots: HashMap<ImageSlotId, SlotState>,
}

enum SlotState {
    Encoding(Box<Progress>),
    Ready(Tensor, Option<PatchGrid>),
}

impl VisionConfig {
    /// `None` for a text-only model, and for one that is published without its processor or its tower.
    pub fn of_model(folder: ModelFolder, checkpoint: &Checkpoint, split: Split) -> Result<Option<Self>> {
        let json = folder.config()?;
        let Some(family) = VisionFamily::of(&json) else { return Ok(None) };
        let lacking = if folder.vision_family().context(TOWER_FAULT)?.is_none() {
            "image settings in preprocessor_config.json or processor_config.json"
        } else {
            match Self::parse(&json).context(TOWER_FAULT)? {
                Some(config) if family.is_optional() && config.find_in(checkpoint).is_none() => {
                    "weights for its tower"
                }
                config => return Ok(config),
            }
        };
        if split.rank == 0 {
            tracing::info!("The model has no {lacking}, so it is served for text alone");
        }
        Ok(None)
    }

    /// What the names of the tower's weights begin with, if the checkpoint has them.
    fn find_in(&self, checkpoint: &Checkpoint) -> Option<&'static str> {
        let found = |tower: &&str| checkpoint.contains(&format!("{tower}.{}.weight", self.names.patches));
        self.names.towers.iter().copied().find(found)
    }
}

impl Vision {
    /// `hidden` is the decoder's width.
    pub fn load(
        loader: &Loader,
        config: &VisionConfig,
        hidden: usize,
        split: Split,
        on_gpu: bool,
    ) -> Result<Self> {
        let tower = config.find_in(loader.checkpoint).context("the weights lack the vision encoder")?;
        let encoder = Encoder::load(Builder { loader, config, split, tower }, hidden)?;
        let piece_work = if on_gpu { pieces::GPU_WORK } else { pieces::CPU_WORK };
        Ok(Self { encoder, piece_work, slots: HashMap::new() })
    }

    /// How many times the decoder's width a feature has.
    pub fn levels(&self) -> usize {
        self.encoder.config.connectors.len()
    }

    /// The most consecutive tokens that a picture of Gemma's takes.
    pub fn longest_span(&self) -> usize {
        let config = &self.encoder.config;
        match config.input {
            Input::Tiles(size) => (size / config.patch_size / config.merge).pow(2),
            _ => LONGEST_GRID_SPAN,
        }
    }

    /// The values that pictures hold between their pieces: states, keys and values.
    pub fn working_values(&self) -> u64 {
        RESERVED_PATCHES * self.encoder.config.layer.width as u64 * (4 + self.levels() as u64)
    }

    /// What a span of a row from position `start` names, or why it is malformed.
    pub fn run_of(&self, span: &ImageSpan, start: usize) -> Result<ImageRun> {
        let (slot, first, length) = (span.image_slot, span.first_feature as usize, span.length as usize);
        let Some(SlotState::Ready(features, grid)) = self.slots.get(&ImageSlotId(slot)) else {
            bail!("image slot {slot} holds no encoded image");
        };
        let (count, start) = (features.dim(0)?, start + span.offset as usize);
        ensure!(first + length <= count, "a span ends past the {count} features of image slot {slot}");
        let features = features.narrow(0, first, length)?;
        Ok(ImageRun { positions: start..start + length, first_feature: first, grid: *grid, features })
    }

    /// Encodes one blank tile, or a small picture, so that all that it calls is loaded.
    pub fn warm_up(&self, compute: &Compute) -> Result<()> {
        let config = &self.encoder.config;
        let side = config.patch_size
            * match config.positions {
                Positions::Nearest { side, .. } => side.next_multiple_of(config.merge),
                _ => config.merge,
            };
        let (pixels, scale, shift) = (vec![0; 3 * side * side].into(), vec![1.0; 3], vec![0.0; 3]);
        let chunk = ImageChunk { pixels, scale, shift, ..ImageChunk::default() };
        let patches = Patches::new(1, [side; 2], config);
        let mut progress = self.encoder.begin(&*compute.ops, chunk, patches, self.piece_work)?;
        (0..progress.pieces_left()).try_for_each(|_| self.encoder.run_piece(compute, &mut progress))
    }

    /// Empties every slot.
    pub fn clear(&mut self) {
        self.slots.clear();
    }

    /// Why a request is malformed, if it is. A bad picture is not: it fails alone, in [`Self::encode`].
    pub fn check(&self, request: &Encode) -> Result<()> {
        let slot = request.image_slot;
        let held = self.slots.contains_key(&ImageSlotId(slot)) && !request.release.contains(&slot);
        ensure!(request.image.is_some() || held, "image slot {slot} holds no image");
        Ok(())
    }

    /// Runs a checked request. An error here is the device's or another rank's.
    pub fn encode(&mut self, compute: &Compute, request: Encode) -> Result<Encoded> {
        for slot in &request.release {
            self.slots.remove(&ImageSlotId(*slot));
        }
        if let Some(chunk) = request.image {
            self.slots.remove(&ImageSlotId(request.image_slot));
            let progress = match Patches::of(&chunk, &self.encoder.config) {
                Ok(patches) => self.encoder.begin(&*compute.ops, chunk, patches, self.piece_work)?,
                Err(error) => return Ok(Encoded { pieces_left: 0, error: error.to_string() }),
            };
            self.slots.insert(ImageSlotId(request.image_slot), SlotState::Encoding(progress.into()));
        }

        let slot = self.slots.get_mut(&ImageSlotId(request.image_slot)).context("the image slot is empty")?;
        let SlotState::Encoding(progress) = slot else { return Ok(Encoded::default()) };
        for _ in 0..progress.pieces_left().min(request.pieces as usize) {
            self.encoder.run_piece(compute, progress)?;
        }
        let pieces_left = u32::try_from(progress.pieces_left())?;
        if pieces_left == 0 {
            *slot = SlotState::Ready(self.encoder.features(progress)?, progress.chunk.patches);
        }
        Ok(Encoded { pieces_left, error: String::new() })
    }
}
