//! Packs resized pixels into the two forms of a chunk: square tiles, or one grid of patches.

use image::RgbImage;
use tengen_proto::{FeatureLayout, ImageChunk, PatchGrid};

use crate::resample::{Filter, resize};

/// Pixels, and the chunk that describes them.
pub type Resized = (Vec<u8>, ImageChunk);

/// Square tiles, in the order that the model reads them.
pub struct Tiles {
    size: u32,
    layout: FeatureLayout,
    pixels: Vec<u8>,
    rows: u32,
    columns: u32,
}

impl Tiles {
    pub fn new(size: u32, layout: FeatureLayout) -> Self {
        Self { size, layout, pixels: Vec::new(), rows: 0, columns: 0 }
    }

    /// For a grid whose tiles are pushed one by one.
    pub fn set_grid(&mut self, rows: u32, columns: u32) {
        (self.rows, self.columns) = (rows, columns);
    }

    pub fn push(&mut self, tile: &RgbImage) {
        self.pixels.reserve_exact(tile.len());
        self.pixels.extend_from_slice(tile);
    }

    /// Cuts up a picture whose sides are multiples of the tile's.
    pub fn push_grid(&mut self, picture: &RgbImage) {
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

    pub fn finish(self, picture: &RgbImage) -> Resized {
        let (width, height) = picture.dimensions();
        let (tile_size, grid_rows, grid_columns) = (self.size, self.rows, self.columns);
        let mut chunk =
            ImageChunk { tile_size, grid_rows, grid_columns, height, width, ..ImageChunk::default() };
        chunk.features = self.layout.count(&chunk) as u32;
        (self.pixels, chunk)
    }
}

/// The pixels along one side of a feature.
pub fn feature_side(unit: PatchGrid) -> f64 {
    (unit.patch_size * unit.merge).into()
}

/// The whole picture, stretched to these numbers of columns and rows of features.
pub fn patches(picture: &RgbImage, (columns, rows): (u32, u32), unit: PatchGrid, filter: Filter) -> Resized {
    let grid = PatchGrid { rows: rows * unit.merge, columns: columns * unit.merge, ..unit };
    let resized = resize(picture, (grid.columns * grid.patch_size, grid.rows * grid.patch_size), filter);
    let (width, height) = picture.dimensions();
    let chunk =
        ImageChunk { patches: Some(grid), features: rows * columns, height, width, ..ImageChunk::default() };
    (resized.into_owned().into_raw(), chunk)
}
