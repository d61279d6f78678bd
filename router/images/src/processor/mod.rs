//! Does what a model's processor does in transformers: resizes a picture, and writes its placeholders.

mod chunks;
mod family;
mod gemma3;
mod gemma4;
mod idefics;
mod llava;
mod qwen;
mod settings;

use image::RgbImage;
use tengen_model::{FileError, ModelFolder, VisionFamily};
use tengen_proto::ImageChunk;

use self::chunks::Resized;
use self::family::{Family, Tokens};
use crate::{Detail, ImageError};

/// One picture, ready for the prompt and the shards. Clones share the pixels.
#[derive(Clone, Debug)]
pub struct PreparedImage {
    /// BLAKE3 of all that the encoder reads, so the file's format and address do not matter.
    pub hash: [u8; 32],
    pub chunk: ImageChunk,
    /// The text that replaces [`Images::marker`](crate::Images::marker) in the prompt. It has a
    /// [feature token](crate::Images::feature_token) for each feature.
    pub expansion: String,
}

pub struct Processor {
    pub tokens: Tokens,
    family: Box<dyn Family>,
    /// For each channel, what turns a byte into the encoder's input.
    scale: [f32; 3],
    shift: [f32; 3],
}

impl Processor {
    /// `cap` is the operator's limit on the features of a picture.
    pub fn load(model: ModelFolder, cap: Option<u32>) -> Result<Option<Self>, FileError> {
        let Some(kind) = model.vision_family()? else { return Ok(None) };
        let (files, most) = (model.processor()?, cap.unwrap_or(u32::MAX));
        let family: Box<dyn Family> = match kind {
            VisionFamily::Idefics => Box::new(idefics::Idefics::new(&files, most)?),
            VisionFamily::LlavaNext => Box::new(llava::Llava::new(&files, most)?),
            VisionFamily::Qwen2_5 => Box::new(qwen::Qwen::new(&files, 14, cap)?),
            VisionFamily::Qwen3 | VisionFamily::Qwen3_5 => Box::new(qwen::Qwen::new(&files, 16, cap)?),
            VisionFamily::Gemma3 => Box::new(gemma3::Gemma3::new(&files, most)?),
            VisionFamily::Gemma4 => Box::new(gemma4::Gemma4::new(&files, most)?),
        };
        let fewest = family.fewest_features();
        if most < fewest {
            let reason = format!("it is {most}, and this model takes at least {fewest} tokens for an image");
            return Err(FileError::new("--max-image-tokens", reason));
        }
        let (scale, shift) = family.normalization(&files)?;
        Ok(Some(Self { tokens: family.tokens(&files), family, scale, shift }))
    }

    /// The most bytes that one picture takes after resizing.
    pub fn max_bytes(&self) -> usize {
        self.family.max_pixels().saturating_mul(3)
    }

    pub fn resize(&self, picture: &RgbImage, detail: Detail) -> Result<Resized, ImageError> {
        let (pixels, chunk) = self.family.resize(picture, detail)?;
        Ok((pixels, ImageChunk { scale: self.scale.to_vec(), shift: self.shift.to_vec(), ..chunk }))
    }

    pub fn expansion(&self, chunk: &ImageChunk) -> String {
        self.family.expansion(chunk, &self.tokens)
    }
}
