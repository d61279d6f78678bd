//! How a picture's tiles or patches become a number of features. Router and shard both count with this.

use std::ops::Range;

use crate::{ImageChunk, PatchGrid};

/// How a model strings the features of its tiles together.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum FeatureLayout {
    /// Idefics3 and Gemma 3: tile after tile, each with this many features.
    Tiles { per_tile: usize },
    /// LLaVA-NeXT: the overview's `side` x `side` features, then the rows of the whole grid without
    /// its padding, each ended by a newline feature. An overview alone is ended by one newline.
    Mosaic { side: usize },
}

impl FeatureLayout {
    /// The number of features of a chunk, from its grid and its size before resizing.
    pub fn count(self, chunk: &ImageChunk) -> usize {
        match self {
            Self::Tiles { per_tile } => chunk.tiles() * per_tile,
            Self::Mosaic { side } if chunk.tiles() == 1 => side * side + 1,
            Self::Mosaic { side } => {
                let (rows, columns) = chunk.unpadded(side);
                side * side + rows.len() * (columns.len() + 1)
            }
        }
    }
}

impl PatchGrid {
    /// The rows and columns of its features.
    pub fn merged(&self) -> (usize, usize) {
        let merge = self.merge.max(1);
        ((self.rows / merge) as usize, (self.columns / merge) as usize)
    }

    pub fn features(&self) -> usize {
        self.merged().0 * self.merged().1
    }

    /// With M-RoPE, how many fewer positions than tokens the picture takes.
    pub fn rope_lag(&self) -> usize {
        self.features().saturating_sub(self.merged().0.max(self.merged().1))
    }
}

impl ImageChunk {
    /// The number of tiles, with the overview.
    pub fn tiles(&self) -> usize {
        self.grid_rows as usize * self.grid_columns as usize + 1
    }

    /// The rows and columns of the grid's patches, `side` to a tile, that show picture and not padding.
    pub fn unpadded(&self, side: usize) -> (Range<usize>, Range<usize>) {
        let (rows, columns) = (self.grid_rows as usize * side, self.grid_columns as usize * side);
        let (height, width) = (self.height.max(1) as usize, self.width.max(1) as usize);
        let centred = |all: usize, shown: usize| (all - shown) / 2..all - (all - shown) / 2;
        if width * rows > height * columns {
            (centred(rows, height * columns / width), 0..columns)
        } else {
            (0..rows, centred(columns, width * rows / height))
        }
    }
}
