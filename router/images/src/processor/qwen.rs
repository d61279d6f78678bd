//! Qwen's pictures keep their size to the nearest feature, unless that is outside a range of areas.
//!
//! Sizes are worked out in f64 and in transformers' order of operations, which decides their rounding.

use image::RgbImage;
use serde::Deserialize;
use tengen_model::{FileError, ProcessorFiles};
use tengen_proto::PatchGrid;

use super::chunks::{self, Resized, feature_side};
use super::family::{Family, Tokens};
use super::settings::{CLIP_COLOURS, Normalization, normalization, patch_unit};
use crate::resample::Filter;
use crate::{Detail, ImageError};

/// The published files allow 16,384 tokens, which take minutes on a CPU. This many hold a Full HD screen.
const DEFAULT_CAP: u32 = 2048;
/// Low detail is this many tokens, or a quarter of the files' limit if that is less.
const LOW_TOKENS: u32 = 256;
const MAX_ASPECT: u32 = 200;

pub struct Qwen {
    unit: PatchGrid,
    min_pixels: f64,
    max_pixels: f64,
    cap: u32,
    filter: Filter,
}

/// Despite their names, these are areas.
#[derive(Default, Deserialize)]
struct Areas {
    shortest_edge: Option<f64>,
    longest_edge: Option<f64>,
    min_pixels: Option<f64>,
    max_pixels: Option<f64>,
}

impl Qwen {
    pub fn new(files: &ProcessorFiles, default_patch: u32, cap: Option<u32>) -> Result<Self, FileError> {
        let size: Areas = files.setting("size")?.unwrap_or_default();
        // An area of 0 means no limit below, and gives one feature above.
        let area = |name, in_size: Option<f64>, default: u32| {
            Ok::<_, FileError>(files.setting(name)?.or(in_size).unwrap_or(default.into()).max(1.0))
        };
        Ok(Self {
            unit: patch_unit(files, default_patch, ("spatial_merge_size", 2))?,
            min_pixels: area("min_pixels", size.shortest_edge.or(size.min_pixels), 56 * 56)?,
            max_pixels: area("max_pixels", size.longest_edge.or(size.max_pixels), 28 * 28 * 1280)?,
            cap: cap.unwrap_or(DEFAULT_CAP),
            filter: files.setting("resample")?.unwrap_or(Filter::Bicubic),
        })
    }

    /// In pixels.
    fn budget(&self, detail: Detail) -> f64 {
        let pixels = |tokens: u32| f64::from(tokens) * feature_side(self.unit).powi(2);
        let own = if detail == Detail::Low {
            pixels(LOW_TOKENS).min(self.max_pixels / 4.0)
        } else {
            self.max_pixels
        };
        own.min(pixels(self.cap))
    }

    /// The columns and rows of features.
    fn grid(&self, picture: &RgbImage, detail: Detail) -> (u32, u32) {
        let (sides, side, most) = (
            [picture.width(), picture.height()].map(f64::from),
            feature_side(self.unit),
            self.budget(detail),
        );
        let (area, least) = (sides[0] * sides[1], self.min_pixels.min(most));
        let mut counts = sides.map(|length| (length / side).round_ties_even());
        let rounded_area = counts[0] * counts[1] * side * side;
        if rounded_area > most {
            counts = sides.map(|length| (length / (area / most).sqrt() / side).floor().max(1.0));
        } else if rounded_area < least {
            counts = sides.map(|length| (length * (least / area).sqrt() / side).ceil());
        }
        // Rounding up can pass the budget, as it does in transformers, but never the cap.
        let [columns, rows] = counts.map(|count| count as u32);
        let shorter = columns.min(rows).min(self.cap.isqrt());
        let longer = columns.max(rows).min(self.cap / shorter);
        if columns >= rows { (longer, shorter) } else { (shorter, longer) }
    }
}

impl Family for Qwen {
    fn tokens(&self, files: &ProcessorFiles) -> Tokens {
        let frame = [("vision_start_token", "<|vision_start|>"), ("vision_end_token", "<|vision_end|>")];
        let plain = Tokens::plain(files.token("image_token", "<|image_pad|>"));
        Tokens { frame: frame.map(|(name, default)| files.token(name, default)), ..plain }
    }

    fn normalization(&self, files: &ProcessorFiles) -> Result<Normalization, FileError> {
        normalization(files, Some(CLIP_COLOURS))
    }

    fn max_pixels(&self) -> usize {
        self.budget(Detail::High) as usize
    }

    fn resize(&self, picture: &RgbImage, detail: Detail) -> Result<Resized, ImageError> {
        let (width, height) = picture.dimensions();
        if width.max(height) > MAX_ASPECT * width.min(height) {
            return Err(ImageError::TooThin { width, height, max: MAX_ASPECT });
        }
        Ok(chunks::patches(picture, self.grid(picture, detail), self.unit, self.filter))
    }
}
