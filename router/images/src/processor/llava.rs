//! The tiles of LLaVA-NeXT: an overview, then the picture centred on the grid that suits it best.
//!
//! Sizes are worked out in f64 and in transformers' order of operations, which decides their rounding.

use std::cmp::Reverse;

use image::{RgbImage, imageops};
use tengen_model::{FileError, ProcessorFiles};
use tengen_proto::{FeatureLayout, ImageChunk};

use super::chunks::{Resized, Tiles};
use super::family::Family;
use super::settings::{CLIP_COLOURS, Normalization, Size, length, normalization, tile_size};
use crate::resample::{Filter, resize};
use crate::{Detail, ImageError};

const DEFAULT_GRIDS: [(u32, u32); 5] = [(336, 672), (672, 336), (672, 672), (1008, 336), (336, 1008)];

pub struct Llava {
    tile: u32,
    /// Patches along a tile's side.
    side: usize,
    /// The heights and widths to choose from, in pixels.
    grids: Vec<(u32, u32)>,
    cap: usize,
    filter: Filter,
}

impl Llava {
    pub fn new(files: &ProcessorFiles, cap: u32) -> Result<Self, FileError> {
        // Older processor files have no patch size, so the encoder's own config decides.
        let (default_tile, default_patch) = match files.config::<serde_json::Value>("vision_config")? {
            None => (336, 14),
            Some(tower) if tower["model_type"] == "siglip_vision_model" => (224, 16),
            Some(_) => (224, 32),
        };
        let tile = tile_size(files, default_tile, &["size", "crop_size"])?;
        let side = (tile / length(files, "vision_config.patch_size", default_patch)?) as usize;
        let listed: Option<Vec<Size>> =
            files.setting("image_grid_pinpoints")?.or(files.config("image_grid_pinpoints")?);
        let grids =
            listed.map_or(DEFAULT_GRIDS.to_vec(), |sizes| sizes.into_iter().map(Size::sides).collect());
        let whole = |(height, width): &(u32, u32)| height.is_multiple_of(tile) && width.is_multiple_of(tile);
        if grids.is_empty() || !grids.iter().all(whole) {
            return Err(files.invalid(format!("image_grid_pinpoints must list multiples of {tile}")));
        }
        Ok(Self {
            tile,
            side,
            grids,
            cap: cap as usize,
            filter: files.setting("resample")?.unwrap_or(Filter::Bicubic),
        })
    }

    /// The first of the smallest grids among those that keep the most of the picture's pixels.
    fn best_grid(&self, picture: &RgbImage) -> Option<(u32, u32)> {
        let area = |width: u32, height: u32| u64::from(width) * u64::from(height);
        let fits_cap = |&(height, width): &(u32, u32)| {
            let (grid_rows, grid_columns, (width, height)) =
                (height / self.tile, width / self.tile, picture.dimensions());
            let chunk = ImageChunk { grid_rows, grid_columns, height, width, ..ImageChunk::default() };
            FeatureLayout::Mosaic { side: self.side }.count(&chunk) <= self.cap
        };
        self.grids.iter().copied().filter(fits_cap).min_by_key(|&(height, width)| {
            let (across, down) = scales(picture, (height, width));
            let scaled = |length: u32| (f64::from(length) * across.min(down)) as u32;
            let kept = area(scaled(picture.width()), scaled(picture.height()));
            (Reverse(kept.min(area(picture.width(), picture.height()))), area(width, height))
        })
    }
}

impl Family for Llava {
    fn normalization(&self, files: &ProcessorFiles) -> Result<Normalization, FileError> {
        normalization(files, Some(CLIP_COLOURS))
    }

    fn fewest_features(&self) -> u32 {
        (self.side * self.side + 1) as u32
    }

    fn max_pixels(&self) -> usize {
        let grid = self.grids.iter().map(|&(height, width)| height as usize * width as usize).max();
        grid.unwrap_or(0) + (self.tile as usize).pow(2)
    }

    fn resize(&self, picture: &RgbImage, detail: Detail) -> Result<Resized, ImageError> {
        let mut tiles = Tiles::new(self.tile, FeatureLayout::Mosaic { side: self.side });
        tiles.push(&resize(picture, (self.tile, self.tile), self.filter));
        if detail != Detail::Low
            && let Some((height, width)) = self.best_grid(picture)
        {
            let (across, down) = scales(picture, (height, width));
            let scaled = |length: u32, scale: f64| (f64::from(length) * scale).ceil() as u32;
            let size = if across < down {
                (width, scaled(picture.height(), across).min(height))
            } else {
                (scaled(picture.width(), down).min(width), height)
            };
            let mut canvas = RgbImage::new(width, height);
            let (left, top) = ((width - size.0) / 2, (height - size.1) / 2);
            imageops::replace(&mut canvas, &*resize(picture, size, self.filter), left.into(), top.into());
            tiles.push_grid(&canvas);
        }
        Ok(tiles.finish(picture))
    }
}

/// The factors that would make the picture fill a grid's width, and its height.
fn scales(picture: &RgbImage, (height, width): (u32, u32)) -> (f64, f64) {
    (f64::from(width) / f64::from(picture.width()), f64::from(height) / f64::from(picture.height()))
}
