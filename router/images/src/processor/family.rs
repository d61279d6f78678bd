//! What each model's processor decides.

use image::RgbImage;
use tengen_model::{FileError, ProcessorFiles};
use tengen_proto::ImageChunk;

use super::chunks::Resized;
use super::settings::Normalization;
use crate::{Detail, ImageError};

pub trait Family: Send + Sync {
    fn tokens(&self, files: &ProcessorFiles) -> Tokens {
        Tokens::plain(files.token("image_token", "<image>"))
    }

    fn normalization(&self, files: &ProcessorFiles) -> Result<Normalization, FileError>;

    /// No cap can bring a picture below this.
    fn fewest_features(&self) -> u32 {
        1
    }

    /// Of one picture, after resizing.
    fn max_pixels(&self) -> usize;

    fn resize(&self, picture: &RgbImage, detail: Detail) -> Result<Resized, ImageError>;

    fn expansion(&self, chunk: &ImageChunk, tokens: &Tokens) -> String {
        tokens.feature.repeat(chunk.features as usize)
    }
}

pub struct Tokens {
    /// What a template writes for an image.
    pub marker: String,
    pub feature: String,
    /// What it writes before and after the marker.
    pub frame: [String; 2],
}

impl Tokens {
    pub fn plain(marker: String) -> Self {
        Self { feature: marker.clone(), marker, frame: Default::default() }
    }
}
