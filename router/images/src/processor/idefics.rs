//! The tiles and placeholders of Idefics3 and SmolVLM: a stretched grid, then an overview.
//!
//! Sizes are worked out in f64 and in transformers' order of operations, which decides their rounding.

use std::borrow::Cow;

use image::RgbImage;
use tengen_model::{FileError, ProcessorFiles};
use tengen_proto::{FeatureLayout, ImageChunk};

use super::chunks::{Resized, Tiles};
use super::family::{Family, Tokens};
use super::settings::{HALF_COLOURS, Normalization, Size, length, normalization};
use crate::resample::{Filter, resize};
use crate::{Detail, ImageError};

const DEFAULT_TILE: u32 = 364;

/// No picture is tiled at more than this, whatever the files say.
const LONGEST_EDGE: u32 = 4096;

pub struct Idefics {
    /// Whether the model's files ask for a grid.
    splits: bool,
    /// Beside the overview.
    max_tiles: u32,
    first_resize: FirstResize,
    tile: u32,
    filter: Filter,
    features_per_tile: usize,
    boundary_token: String,
    overview_token: String,
}

enum FirstResize {
    Skipped,
    LongestEdge(u32),
    Exact { width: u32, height: u32 },
}

impl Idefics {
    pub fn new(files: &ProcessorFiles, cap: u32) -> Result<Self, FileError> {
        let tile = files.setting::<Size>("max_image_size")?.map_or(DEFAULT_TILE, |size| size.sides().0);
        let first_resize = match files.setting("size")? {
            _ if files.setting("do_resize")? == Some(false) => FirstResize::Skipped,
            None => FirstResize::LongestEdge(4 * DEFAULT_TILE),
            Some(Size::Longest { longest_edge }) => FirstResize::LongestEdge(longest_edge.get().into()),
            Some(size) => FirstResize::Exact { width: size.sides().1, height: size.sides().0 },
        };
        // The processor's own `image_seq_len` is either this number or wrong, and older files omit it.
        let patches = tile / length(files, "vision_config.patch_size", 32)?;
        let shuffle = length(files, "scale_factor", 2)?;
        if patches == 0 || !patches.is_multiple_of(shuffle) {
            return Err(files.invalid(format!(
                "max_image_size {tile} is {patches} patches, which scale_factor {shuffle} does not divide"
            )));
        }
        Ok(Self {
            splits: files.setting("do_image_splitting")?.unwrap_or(true),
            max_tiles: (cap / (patches / shuffle).pow(2)).saturating_sub(1),
            first_resize,
            tile,
            filter: files.setting("resample")?.unwrap_or(Filter::Lanczos),
            features_per_tile: ((patches / shuffle) as usize).pow(2),
            boundary_token: files.token("fake_image_token", "<fake_token_around_image>"),
            overview_token: files.token("global_image_token", "<global-img>"),
        })
    }

    fn first_size(&self, size: (u32, u32)) -> (u32, u32) {
        let (width, height) = match self.first_resize {
            FirstResize::Exact { width, height } => return (width, height),
            FirstResize::LongestEdge(edge) => with_longest_edge(size, edge, 2),
            FirstResize::Skipped => size,
        };
        match width.max(height) > LONGEST_EDGE {
            true => with_longest_edge((width, height), LONGEST_EDGE, 1),
            false => (width, height),
        }
    }

    /// The largest grid within the cap, or else one tile.
    fn grid_size(&self, (width, height): (u32, u32)) -> (u32, u32) {
        let mut grids = (1..=width.max(height).div_ceil(self.tile)).map(|tiles| {
            let (width, height) = with_longest_edge((width, height), tiles * self.tile, 1);
            (width.div_ceil(self.tile), height.div_ceil(self.tile))
        });
        let (columns, rows) =
            grids.rfind(|(columns, rows)| columns * rows <= self.max_tiles).unwrap_or((1, 1));
        (columns * self.tile, rows * self.tile)
    }
}

impl Family for Idefics {
    fn normalization(&self, files: &ProcessorFiles) -> Result<Normalization, FileError> {
        normalization(files, Some(HALF_COLOURS))
    }

    fn fewest_features(&self) -> u32 {
        self.features_per_tile as u32
    }

    fn max_pixels(&self) -> usize {
        let edge = match self.first_resize {
            FirstResize::Skipped => LONGEST_EDGE,
            FirstResize::LongestEdge(edge) => edge.min(LONGEST_EDGE),
            FirstResize::Exact { width, height } => width.max(height),
        };
        (edge.next_multiple_of(self.tile) as usize).pow(2) + (self.tile as usize).pow(2)
    }

    fn resize(&self, picture: &RgbImage, detail: Detail) -> Result<Resized, ImageError> {
        let split = if detail == Detail::Auto { self.splits } else { detail == Detail::High };
        let resized = resize(picture, self.first_size(picture.dimensions()), self.filter);
        let whole = match split {
            true => resize(&resized, self.grid_size(resized.dimensions()), self.filter),
            false => Cow::Borrowed(&*resized),
        };
        let mut tiles = Tiles::new(self.tile, FeatureLayout::Tiles { per_tile: self.features_per_tile });
        if split && whole.dimensions() != (self.tile, self.tile) {
            tiles.push_grid(&whole);
        }
        tiles.push(&resize(&whole, (self.tile, self.tile), self.filter));
        Ok(tiles.finish(picture))
    }

    fn expansion(&self, chunk: &ImageChunk, tokens: &Tokens) -> String {
        let (boundary, features) = (&self.boundary_token, tokens.feature.repeat(self.features_per_tile));
        let mut text = String::new();
        for row in 1..=chunk.grid_rows {
            for column in 1..=chunk.grid_columns {
                text += &format!("{boundary}<row_{row}_col_{column}>{features}");
            }
            text += if row == chunk.grid_rows { "\n\n" } else { "\n" };
        }
        text + &format!("{boundary}{}{features}{boundary}", self.overview_token)
    }
}

/// Scales a width and a height so that the longer is `edge` and the other a multiple of `step`.
fn with_longest_edge((width, height): (u32, u32), edge: u32, step: u32) -> (u32, u32) {
    let aspect = f64::from(width) / f64::from(height);
    let shorter = |exact: f64| (exact as u32).next_multiple_of(step).max(1);
    if width >= height {
        (edge, shorter(f64::from(edge) / aspect))
    } else {
        (shorter(f64::from(edge) * aspect), edge)
    }
}
