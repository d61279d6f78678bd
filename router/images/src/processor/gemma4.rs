//! Gemma 4's pictures keep their shape, and shrink or grow to fill a budget of tokens.
//!
//! Sizes are worked out in f64 and in transformers' order of operations, which decides their rounding.

use image::RgbImage;
use tengen_model::{FileError, ProcessorFiles};
use tengen_proto::{ImageChunk, PatchGrid};

use super::chunks::{self, Resized, feature_side};
use super::family::{Family, Tokens};
use super::settings::{Normalization, normalization, patch_unit};
use crate::resample::Filter;
use crate::{Detail, ImageError};

/// Those that it was trained with.
const BUDGETS: [u32; 5] = [70, 140, 280, 560, 1120];

pub struct Gemma4 {
    unit: PatchGrid,
    usual_budget: u32,
    cap: u32,
    filter: Filter,
    frame: [String; 2],
}

impl Gemma4 {
    pub fn new(files: &ProcessorFiles, cap: u32) -> Result<Self, FileError> {
        let usual_budget = files.setting("max_soft_tokens")?.unwrap_or(280);
        if !BUDGETS.contains(&usual_budget) {
            return Err(files.invalid(format!("max_soft_tokens must be one of {BUDGETS:?}")));
        }
        Ok(Self {
            unit: patch_unit(files, 16, ("pooling_kernel_size", 3))?,
            usual_budget,
            cap: BUDGETS.into_iter().rfind(|budget| *budget <= cap).unwrap_or(cap),
            filter: files.setting("resample")?.unwrap_or(Filter::Bicubic),
            frame: [files.token("boi_token", "<|image>"), files.token("eoi_token", "<image|>")],
        })
    }
}

impl Family for Gemma4 {
    fn tokens(&self, files: &ProcessorFiles) -> Tokens {
        Tokens::plain(files.token("image_token", "<|image|>"))
    }

    /// The tower itself stretches what the processor gives from 0..1 to -1..1.
    fn normalization(&self, files: &ProcessorFiles) -> Result<Normalization, FileError> {
        let (scale, shift) = normalization(files, None)?;
        Ok((scale.map(|scale| 2.0 * scale), shift.map(|shift| 2.0 * shift - 1.0)))
    }

    fn max_pixels(&self) -> usize {
        (f64::from(self.cap) * feature_side(self.unit).powi(2)) as usize
    }

    fn resize(&self, picture: &RgbImage, detail: Detail) -> Result<Resized, ImageError> {
        let budget = self.cap.min(match detail {
            Detail::Low => BUDGETS[0],
            Detail::Auto => self.usual_budget,
            Detail::High => u32::MAX,
        });
        let (width, height) = picture.dimensions();
        let factor = (f64::from(budget) * feature_side(self.unit).powi(2)
            / (f64::from(width) * f64::from(height)))
        .sqrt();
        let grid = match [width, height]
            .map(|length| (factor * f64::from(length) / feature_side(self.unit)) as u32)
        {
            [_, 0] if width >= height => ((width / height).min(budget), 1),
            [0, _] | [_, 0] => (1, (height / width).min(budget)),
            [columns, rows] => (columns, rows),
        };
        Ok(chunks::patches(picture, grid, self.unit, self.filter))
    }

    fn expansion(&self, chunk: &ImageChunk, tokens: &Tokens) -> String {
        format!("{}{}{}", self.frame[0], tokens.feature.repeat(chunk.features as usize), self.frame[1])
    }
}
