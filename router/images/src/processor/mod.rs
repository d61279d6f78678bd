//! Does what a model's processor does in transformers: tiles a picture, and writes its placeholders.

mod idefics;
mod llava;
mod settings;

use image::RgbImage;
use tengen_model::{FileError, ModelFolder};
use tengen_proto::{FeatureLayout, ImageChunk};

use self::idefics::Idefics;
use self::llava::Llava;
use crate::Detail;

/// One picture, ready for the prompt and the shards. Clones share the pixels.
#[derive(Clone, Debug)]
pub struct PreparedImage {
    /// BLAKE3 of all that the encoder reads, so the file's format and address do not matter.
    pub hash: [u8; 32],
    pub chunk: ImageChunk,
    /// The text that replaces [`Images::marker`](crate::Images::marker) in the prompt. It has a marker for each feature.
    pub expansion: String,
}

pub struct Processor {
    pub marker: String,
    family: Family,
    /// For each channel, what turns a byte into the encoder's input.
    scale: [f32; 3],
    shift: [f32; 3],
}

enum Family {
    Idefics(Idefics),
    Llava(Llava),
}

/// Square tiles, in the order that the model reads them.
struct Tiles {
    size: u32,
    layout: FeatureLayout,
    pixels: Vec<u8>,
    rows: u32,
    columns: u32,
}

impl Tiles {
    fn new(size: u32, layout: FeatureLayout) -> Self {
        Self { size, layout, pixels: Vec::new(), rows: 0, columns: 0 }
    }

    fn push_overview(&mut self, overview: &RgbImage) {
        self.pixels.reserve_exact(overview.len());
        self.pixels.extend_from_slice(overview);
    }

    /// Cuts up a picture whose sides are multiples of the tile's.
    fn push_grid(&mut self, picture: &RgbImage) {
        (self.rows, self.columns) = (picture.height() / self.size, picture.width() / self.size);
        let (row_bytes, tile_row_bytes) = (picture.width() as usize * 3, self.size as usize * 3);
        self.pixels.reserve_exact(picture.len());
        for band in picture.chunks_exact(row_bytes * self.size as usize) {
            for left in (0..row_bytes).step_by(tile_row_bytes) {
                for row in band.chunks_exact(row_bytes) {
                    self.pixels.extend_from_slice(&row[left..left + tile_row_bytes]);
                }
            }
        }
    }
}

impl Processor {
    pub fn load(model: ModelFolder) -> Result<Option<Self>, FileError> {
        let is_llava = match model.model_type()?.as_deref() {
            Some("idefics3" | "smolvlm") => false,
            Some("llava_next") => true,
            _ => return Ok(None),
        };
        let files = model.processor()?;
        let (family, mean, deviation) = if is_llava {
            (Family::Llava(Llava::new(&files)?), llava::MEAN, llava::DEVIATION)
        } else {
            (Family::Idefics(Idefics::new(&files)?), idefics::MEAN, idefics::DEVIATION)
        };
        let (scale, shift) = settings::normalization(&files, mean, deviation)?;
        Ok(Some(Self { marker: files.token("image_token", "<image>"), family, scale, shift }))
    }

    /// Whether a picture at this detail gets a grid of tiles beside its overview.
    pub fn splits(&self, detail: Detail) -> bool {
        match (detail, &self.family) {
            (Detail::Auto, Family::Idefics(idefics)) => idefics.splits,
            _ => detail != Detail::Low,
        }
    }

    /// The most bytes that the tiles of one picture take.
    pub fn max_bytes(&self) -> usize {
        3 * match &self.family {
            Family::Idefics(idefics) => idefics.max_pixels(),
            Family::Llava(llava) => llava.max_pixels(),
        }
    }

    /// Gives the pixels of the tiles, and the chunk that describes them.
    pub fn tile(&self, picture: &RgbImage, split: bool) -> (Vec<u8>, ImageChunk) {
        let tiles = match &self.family {
            Family::Idefics(idefics) => idefics.tile(picture, split),
            Family::Llava(llava) => llava.tile(picture, split),
        };
        let mut chunk = ImageChunk {
            tile_size: tiles.size,
            grid_rows: tiles.rows,
            grid_columns: tiles.columns,
            height: picture.height(),
            width: picture.width(),
            scale: self.scale.to_vec(),
            shift: self.shift.to_vec(),
            ..ImageChunk::default()
        };
        chunk.features = tiles.layout.count(&chunk) as u32;
        (tiles.pixels, chunk)
    }

    pub fn expansion(&self, chunk: &ImageChunk) -> String {
        match &self.family {
            Family::Idefics(idefics) => idefics.expansion(chunk, &self.marker),
            Family::Llava(_) => self.marker.repeat(chunk.features as usize),
        }
    }
}
