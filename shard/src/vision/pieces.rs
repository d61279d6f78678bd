//! Cuts the work on one tile into pieces of about one size. The cuts depend on the tile and the config alone.

use std::ops::Range;

use super::config::VisionConfig;
use super::patches::Patches;

/// The operations of a piece. On 2 cores it takes some tens of milliseconds, and about as long on a GPU.
pub const CPU_WORK: u64 = 6_000_000_000;
pub const GPU_WORK: u64 = 1_000_000_000_000;
/// Whole blocks of keys, and whole tiles of the CPU's products.
const ROW_GRAIN: usize = 96;
/// Bounds the memory of a piece.
const MAX_ROWS: usize = 48 * ROW_GRAIN;

/// Every row goes through a stage before any goes through the next.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Stage {
    Embed,
    /// A layer's keys and values.
    Store(usize),
    /// The rest of a layer.
    Finish(usize),
    Connect(usize),
}

pub struct Piece {
    pub stage: Stage,
    pub rows: Range<usize>,
    pub ends_stage: bool,
}

/// `tokens` counts a class token too, which comes after the patches.
pub fn plan(config: &VisionConfig, patches: &Patches, tokens: usize, work: u64) -> Vec<Piece> {
    let (width, group, count) = (config.layer.width as u64, config.merge.pow(2), patches.places.len());
    let layers = (0..config.depth()).flat_map(|layer| [Stage::Store(layer), Stage::Finish(layer)]);
    let stages =
        [Stage::Embed].into_iter().chain(layers).chain((0..config.connectors.len()).map(Stage::Connect));
    let pieces = |stage| {
        let (rows, grain, products_per_row) = match stage {
            Stage::Embed => (count, ROW_GRAIN, width * config.patch_values() as u64),
            Stage::Store(_) => (tokens, ROW_GRAIN, 2 * width * width),
            Stage::Finish(layer) => {
                let keys = if config.has_windows(layer) { patches.windows[0].len() } else { tokens };
                (tokens, ROW_GRAIN, config.layer_parameters() - 2 * width * width + 2 * keys as u64 * width)
            }
            Stage::Connect(_) => (count, ROW_GRAIN * group, 2 * width * width * group as u64),
        };
        let most = ((work / (2 * products_per_row)) as usize).clamp(1, MAX_ROWS);
        let size = rows.div_ceil(rows.div_ceil(most)).next_multiple_of(grain);
        (0..rows).step_by(size).map(move |first| Piece {
            stage,
            rows: first..rows.min(first + size),
            ends_stage: first + size >= rows,
        })
    };
    stages.flat_map(pieces).collect()
}
