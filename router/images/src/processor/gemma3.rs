//! Gemma 3 sees a picture stretched to one square. At high detail, crops along its longer side follow
//! ("pan and scan").

use image::{RgbImage, imageops};
use tengen_model::{FileError, ProcessorFiles};
use tengen_proto::{FeatureLayout, ImageChunk};

use super::chunks::{Resized, Tiles};
use super::family::{Family, Tokens};
use super::settings::{HALF_COLOURS, Normalization, length, normalization, tile_size};
use crate::resample::{Filter, resize};
use crate::{Detail, ImageError};

const MIN_CROP_SIDE: u32 = 256;
const MAX_CROPS: u32 = 4;
/// A picture that is nearer to a square than this has no crops.
const MIN_ASPECT: f64 = 1.2;

pub struct Gemma3 {
    tile: u32,
    features_per_tile: u32,
    max_crops: u32,
    filter: Filter,
    end_token: String,
}

impl Gemma3 {
    pub fn new(files: &ProcessorFiles, cap: u32) -> Result<Self, FileError> {
        let features_per_tile = length(files, "mm_tokens_per_image", 256)?;
        Ok(Self {
            tile: tile_size(files, 224, &["size"])?,
            features_per_tile,
            max_crops: MAX_CROPS.min((cap / features_per_tile).saturating_sub(1)),
            filter: files.setting("resample")?.unwrap_or(Filter::Bilinear),
            end_token: files.token("eoi_token", "<end_of_image>"),
        })
    }

    fn crop_count(&self, longer: u32, shorter: u32) -> Option<u32> {
        let aspect = f64::from(longer) / f64::from(shorter);
        let count = ((aspect + 0.5) as u32).min(longer / MIN_CROP_SIDE).max(2).min(self.max_crops);
        (aspect >= MIN_ASPECT && count > 1 && longer.div_ceil(count).min(shorter) >= MIN_CROP_SIDE)
            .then_some(count)
    }
}

impl Family for Gemma3 {
    fn tokens(&self, files: &ProcessorFiles) -> Tokens {
        let feature = files.token("image_token", "<image_soft_token>");
        Tokens { feature, ..Tokens::plain(files.token("boi_token", "<start_of_image>")) }
    }

    fn normalization(&self, files: &ProcessorFiles) -> Result<Normalization, FileError> {
        normalization(files, Some(HALF_COLOURS))
    }

    fn fewest_features(&self) -> u32 {
        self.features_per_tile
    }

    fn max_pixels(&self) -> usize {
        (1 + self.max_crops as usize) * (self.tile as usize).pow(2)
    }

    fn resize(&self, picture: &RgbImage, detail: Detail) -> Result<Resized, ImageError> {
        let mut tiles =
            Tiles::new(self.tile, FeatureLayout::Tiles { per_tile: self.features_per_tile as usize });
        tiles.push(&resize(picture, (self.tile, self.tile), self.filter));
        let (width, height) = picture.dimensions();
        if let Some(count) =
            self.crop_count(width.max(height), width.min(height)).filter(|_| detail == Detail::High)
        {
            let (columns, rows) = if width >= height { (count, 1) } else { (1, count) };
            let (width, height) = (width.div_ceil(columns), height.div_ceil(rows));
            for index in 0..count {
                let crop = imageops::crop_imm(
                    picture,
                    index % columns * width,
                    index / columns * height,
                    width,
                    height,
                );
                tiles.push(&resize(&crop.to_image(), (self.tile, self.tile), self.filter));
            }
            tiles.set_grid(rows, columns);
        }
        Ok(tiles.finish(picture))
    }

    fn expansion(&self, chunk: &ImageChunk, tokens: &Tokens) -> String {
        let features = tokens.feature.repeat(self.features_per_tile as usize);
        let tile = format!("\n\n{}{features}{}\n\n", tokens.marker, self.end_token);
        if chunk.tiles() == 1 {
            return tile;
        }
        // The model was trained on these words.
        let crops = vec![tile.as_str(); chunk.tiles() - 1].join(" ");
        format!("Here is the original image {tile} and here are some crops to help you see better {crops}")
    }
}
