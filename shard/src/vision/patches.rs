//! Checks a chunk against the config, and works out in which order the encoder reads its patches.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use tengen_proto::{FeatureLayout, ImageChunk, PatchGrid};

use super::config::{Input, PixelOrder, Positions, VisionConfig};

/// Attention grows with the square of a tile's patches, so a chunk may not name just any size.
const MAX_PATCHES_PER_SIDE: usize = 128;
/// Of a whole picture. It is 16 times what Qwen's processors allow.
const MAX_PATCHES: usize = 1 << 20;

/// The patches of each tile of a chunk. A whole picture counts as one tile.
pub struct Patches {
    pub tiles: usize,
    pub rows: usize,
    pub columns: usize,
    /// The width and the area of a tile, in pixels. Patches need not fill it.
    stride: usize,
    area: usize,
    /// The row and column of each: window by window, and within a window feature by feature.
    pub places: Vec<[usize; 2]>,
    /// As ranges of `places`.
    pub windows: Vec<Range<usize>>,
}

impl Patches {
    /// Depends on the chunk and the config alone, so that all ranks refuse or none does.
    pub fn of(chunk: &ImageChunk, config: &VisionConfig) -> Result<Self> {
        let (tiles, [height, width], count) = match (chunk.patches, config.input) {
            (Some(grid), Input::Patches) => (1, check_grid(grid, config)?, grid.features()),
            (None, Input::Patches) => bail!("this model takes a grid of patches, and not tiles"),
            (Some(_), _) => bail!("this model takes tiles, and not a grid of patches"),
            (None, _) => (chunk.tiles(), [chunk.tile_size as usize; 2], 0),
        };
        let layout = chunk.patches.is_none().then(|| tile_layout(chunk, config)).transpose()?;
        let (bytes, features) = (chunk.pixels.len(), chunk.features);
        let is_whole = tiles.checked_mul(3 * height * width) == Some(bytes);
        ensure!(is_whole, "{bytes} bytes of pixels are not {tiles} times {width} x {height} pixels");
        let valid = |values: &[f32]| values.len() == 3 && values.iter().all(|value| value.is_finite());
        ensure!(valid(&chunk.scale) && valid(&chunk.shift), "scale and shift must each be 3 finite numbers");
        let count = layout.map_or(count, |layout| layout.count(chunk));
        ensure!(
            count == features as usize,
            "the router expects {features} features, but the image has {count}"
        );
        Ok(Self::new(tiles, [height, width], config))
    }

    pub fn new(tiles: usize, [height, width]: [usize; 2], config: &VisionConfig) -> Self {
        let (rows, columns, merge) = (height / config.patch_size, width / config.patch_size, config.merge);
        let side = config.windows.as_ref().map_or(rows.max(columns), |windows| windows.side * merge);
        let (mut places, mut windows) = (Vec::with_capacity(rows * columns), Vec::new());
        for [top, left] in corners(0..rows, 0..columns, side) {
            let first = places.len();
            for [top, left] in corners(top..rows.min(top + side), left..columns.min(left + side), merge) {
                places.extend(corners(top..top + merge, left..left + merge, 1));
            }
            windows.push(first..places.len());
        }
        Self { tiles, rows, columns, stride: width, area: height * width, places, windows }
    }

    /// For each feature, row by row, its place among those that the encoder gives.
    pub fn feature_order(&self, merge: usize) -> Vec<usize> {
        let mut order = Vec::from_iter(0..self.places.len() / merge.pow(2));
        order.sort_unstable_by_key(|feature| self.places[feature * merge.pow(2)]);
        order
    }

    /// The normalized pixels of some patches of a tile.
    pub fn values(
        &self,
        chunk: &ImageChunk,
        tile: usize,
        patches: Range<usize>,
        config: &VisionConfig,
    ) -> Vec<f32> {
        let (pixels, size) = (&chunk.pixels.as_chunks::<3>().0[tile * self.area..], config.patch_size);
        let value = |pixel: &[u8; 3], channel: usize| {
            f32::from(pixel[channel]) * chunk.scale[channel] + chunk.shift[channel]
        };
        let mut values = Vec::with_capacity(patches.len() * config.patch_values());
        for [row, column] in &self.places[patches] {
            let lines = pixels[(row * self.stride + column) * size..].chunks(self.stride).take(size);
            let pixels = lines.flat_map(|line| &line[..size]);
            let PixelOrder::Planes { frames } = config.pixel_order else {
                pixels.for_each(|pixel| values.extend([0, 1, 2].map(|channel| value(pixel, channel))));
                continue;
            };
            for channel in 0..3 {
                let first = values.len();
                pixels.clone().for_each(|pixel| values.push(value(pixel, channel)));
                (1..frames).for_each(|_| values.extend_from_within(first..first + size * size));
            }
        }
        values
    }
}

/// The top left corners of the squares that cover an area, row by row.
fn corners(rows: Range<usize>, columns: Range<usize>, side: usize) -> impl Iterator<Item = [usize; 2]> {
    rows.step_by(side).flat_map(move |row| columns.clone().step_by(side).map(move |column| [row, column]))
}

/// Gives its height and width in pixels.
fn check_grid(grid: PatchGrid, config: &VisionConfig) -> Result<[usize; 2]> {
    let (sides, VisionConfig { patch_size, merge, .. }) =
        ([grid.rows as usize, grid.columns as usize], config);
    let agrees = (grid.patch_size as usize, grid.merge as usize) == (*patch_size, *merge);
    ensure!(agrees, "this model takes patches of {patch_size} pixels, and merges {merge} a side");
    let longest = if let Positions::PerAxis { length } = config.positions { length } else { MAX_PATCHES };
    let fits = sides.iter().all(|side| (1..=longest).contains(side) && side.is_multiple_of(*merge));
    ensure!(
        fits && sides[0] * sides[1] <= MAX_PATCHES,
        "this model takes no grid of {} x {} patches",
        sides[1],
        sides[0]
    );
    Ok(sides.map(|side| side * patch_size))
}

fn tile_layout(chunk: &ImageChunk, config: &VisionConfig) -> Result<FeatureLayout> {
    let (size, merge) = (chunk.tile_size as usize, config.merge);
    let side = size / config.patch_size;
    let tiles = FeatureLayout::Tiles { per_tile: (side / merge).pow(2) };
    let layout = match (config.input, config.positions) {
        (Input::AnyTiles, Positions::Nearest { side: trained, .. }) => {
            ((1..=MAX_PATCHES_PER_SIDE.max(trained)).contains(&side) && side.is_multiple_of(merge))
                .then_some(tiles)
        }
        (Input::Tiles(own), _) if own == size => Some(tiles),
        (Input::Mosaic(own), _) if own == size => Some(FeatureLayout::Mosaic { side }),
        _ => None,
    };
    let layout = layout.with_context(|| format!("this model does not take tiles of {size} pixels"))?;
    let has_area = (chunk.grid_rows == 0) == (chunk.grid_columns == 0) && chunk.height > 0 && chunk.width > 0;
    ensure!(has_area, "the image or its grid has a side of 0");
    Ok(layout)
}
