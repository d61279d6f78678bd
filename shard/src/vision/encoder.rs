//! The one encoder, for every family, device and shard count. It runs a picture piece by piece.

use std::collections::HashMap;
use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::Tensor;
use tengen_proto::{BLOCK_TOKENS, ImageChunk};

use super::config::{Input, VisionConfig};
use super::connector::Connector;
use super::embeddings::Embeddings;
use super::layer::Layer;
use super::parts::Builder;
use super::patches::Patches;
use super::pieces::{self, Piece, Stage};
use crate::model::Compute;
use crate::ops::{Axis, KvCache, KvShape, Ops, Position, Rotary, Sequence};

pub struct Encoder {
    pub config: VisionConfig,
    embeddings: Embeddings,
    layers: Vec<Layer>,
    connectors: Vec<Connector>,
    /// The feature that ends each row of a mosaic.
    newline: Option<Tensor>,
    cache_shape: KvShape,
    /// Of the rope, for each pair of a head.
    frequencies: Vec<f32>,
    axes: Vec<Axis>,
}

/// A picture on its way through.
pub struct Progress {
    pub chunk: ImageChunk,
    patches: Patches,
    /// Those of each tile.
    pieces: Vec<Piece>,
    done: usize,
    /// One layer's keys and values, and the blocks that it has.
    cache: Box<dyn KvCache>,
    blocks: Vec<u32>,
    /// The current tile's latest state and those that connectors read, by the number of layers before them.
    states: HashMap<usize, Tensor>,
    /// What the current stage has given so far.
    outputs: Vec<Tensor>,
    /// For each connector, the features of each tile.
    features: Vec<Vec<Tensor>>,
}

impl Progress {
    pub fn pieces_left(&self) -> usize {
        self.patches.tiles * self.pieces.len() - self.done
    }
}

impl Encoder {
    /// `hidden` is the decoder's width.
    pub fn load(builder: Builder, hidden: usize) -> Result<Self> {
        let Builder { loader, config, split, .. } = builder;
        let connectors =
            config.connectors.iter().map(|connector| Connector::load(builder, connector, hidden));
        let newline = || loader.tensor(&builder.name("/image_newline"), &[1, hidden]);
        let pairs = config.layer.head_dim / 4;
        let (frequencies, axes) = (config.layer.rope.iter())
            .flat_map(|rope| [Axis::Row, Axis::Column].map(|axis| (rope.theta, axis)))
            .flat_map(|(theta, axis)| {
                (0..pairs).map(move |pair| (theta.powf(pair as f32 / pairs as f32).recip(), axis))
            })
            .unzip();
        Ok(Self {
            config: config.clone(),
            embeddings: Embeddings::load(builder)?,
            layers: (0..config.depth()).map(|index| Layer::load(builder, index)).collect::<Result<_>>()?,
            connectors: connectors.collect::<Result<_>>()?,
            newline: matches!(config.input, Input::Mosaic(_)).then(newline).transpose()?,
            cache_shape: config.cache_shape(split),
            frequencies,
            axes,
        })
    }

    fn tokens(&self, patches: &Patches) -> usize {
        patches.places.len() + usize::from(self.embeddings.class_token.is_some())
    }

    /// `work` is the operations of a piece.
    pub fn begin(&self, ops: &dyn Ops, chunk: ImageChunk, patches: Patches, work: u64) -> Result<Progress> {
        let tokens = self.tokens(&patches);
        let in_windows: usize =
            patches.windows.iter().map(|window| window.len().div_ceil(BLOCK_TOKENS)).sum();
        let blocks = in_windows.max(tokens.div_ceil(BLOCK_TOKENS));
        Ok(Progress {
            chunk,
            pieces: pieces::plan(&self.config, &patches, tokens, work),
            patches,
            done: 0,
            cache: ops.scratch_cache(KvShape { blocks, ..self.cache_shape })?,
            blocks: (0..blocks as u32).collect(),
            states: HashMap::new(),
            outputs: Vec::new(),
            features: vec![Vec::new(); self.connectors.len()],
        })
    }

    pub fn run_piece(&self, compute: &Compute, progress: &mut Progress) -> Result<()> {
        let Progress { chunk, patches, pieces, done, cache, blocks, states, outputs, features } = progress;
        let (ops, tile, Piece { stage, rows, ends_stage }) =
            (&*compute.ops, *done / pieces.len(), &pieces[*done % pieces.len()]);
        let state = |depth| {
            anyhow::Ok(states.get(&depth).context("a state is missing")?.narrow(0, rows.start, rows.len())?)
        };
        ops.begin_piece();
        match *stage {
            Stage::Embed => {
                let values = patches.values(chunk, tile, rows.clone(), &self.config);
                let values = ops.tensor(values, &[rows.len(), self.config.patch_values()])?;
                outputs.push(self.embeddings.apply(ops, &values, patches, &patches.places[rows.clone()])?);
            }
            Stage::Store(layer) | Stage::Finish(layer) => {
                let (sequences, ropes) =
                    (self.sequences(patches, layer, rows, blocks), self.ropes(patches, rows));
                let mut pass = cache.begin(&sequences, &ropes)?;
                match stage {
                    Stage::Store(_) => self.layers[layer].store(ops, &mut *pass, &state(layer)?)?,
                    _ => outputs.push(self.layers[layer].finish(compute, &mut *pass, &state(layer)?)?),
                }
            }
            Stage::Connect(index) => {
                let read = self.config.connectors[index].states.iter().map(|depth| state(*depth));
                let x = ops.concatenate(&read.collect::<Result<Vec<_>>>()?)?;
                outputs.push(self.connectors[index].apply(compute, x)?);
            }
        }
        *done += 1;

        let mut joined =
            |last: Option<Tensor>| Tensor::cat(&Vec::from_iter(outputs.drain(..).chain(last)), 0);
        match *stage {
            _ if !ends_stage => {}
            Stage::Embed => _ = states.insert(0, joined(self.embeddings.class_token.clone())?),
            Stage::Store(_) => {}
            Stage::Finish(layer) => {
                states.retain(|depth, _| {
                    self.config.connectors.iter().any(|connector| connector.states.contains(depth))
                });
                states.insert(layer + 1, joined(None)?);
            }
            Stage::Connect(index) => features[index].push(joined(None)?),
        }
        Ok(())
    }

    /// What some rows see in a layer: each its own window, or else the whole tile.
    fn sequences<'a>(
        &self,
        patches: &Patches,
        layer: usize,
        rows: &Range<usize>,
        mut blocks: &'a [u32],
    ) -> Vec<Sequence<'a>> {
        let whole = 0..self.tokens(patches);
        let windows =
            if self.config.has_windows(layer) { &patches.windows } else { std::slice::from_ref(&whole) };
        let sequence = |window: &Range<usize>| {
            let own = blocks.split_off(..window.len().div_ceil(BLOCK_TOKENS))?;
            let shared = rows.start.max(window.start)..rows.end.min(window.end);
            let (start, len) = (shared.start - window.start, shared.len());
            (len > 0).then_some(Sequence { start, len, reach: window.len(), blocks: own })
        };
        windows.iter().filter_map(sequence).collect()
    }

    fn ropes(&self, patches: &Patches, rows: &Range<usize>) -> Vec<Rotary<'_>> {
        let position = |&offsets| Position { position: 0, offsets, long: false, query_scale: 1.0 };
        let positions = || patches.places[rows.clone()].iter().map(position).collect();
        Vec::from_iter(
            self.config.layer.rope.map(|_| Rotary::new([&self.frequencies; 2], &self.axes, 1.0, positions())),
        )
    }

    /// The features of a picture that has no pieces left, with each connector's side by side.
    pub fn features(&self, Progress { chunk, patches, features, .. }: &Progress) -> Result<Tensor> {
        let of_connector =
            |tiles: &Vec<Tensor>| Tensor::cat(&Vec::from_iter(tiles.iter().chain(&self.newline)), 0);
        let all = Tensor::cat(&features.iter().map(of_connector).collect::<Result<Vec<_>, _>>()?, 1)?
            .contiguous()?;
        let order = match self.config.input {
            Input::AnyTiles | Input::Tiles(_) => return Ok(all),
            Input::Mosaic(_) => mosaic_order(chunk, patches.rows),
            Input::Patches => patches.feature_order(self.config.merge),
        };
        Ok(all.index_select(
            &Tensor::from_iter(order.into_iter().map(|index| index as u32), all.device())?,
            0,
        )?)
    }
}

/// Where each feature of a mosaic is among the tiles' features, which a newline follows.
fn mosaic_order(chunk: &ImageChunk, side: usize) -> Vec<usize> {
    let (per_tile, (rows, columns)) = (side * side, chunk.unpadded(side));
    let newline = chunk.tiles() * per_tile;
    let mut order: Vec<usize> = (0..per_tile).collect();
    if chunk.tiles() == 1 {
        order.push(newline);
    }
    for row in rows {
        order.extend(columns.clone().map(|column| {
            let tile = 1 + row / side * chunk.grid_columns as usize + column / side;
            tile * per_tile + row % side * side + column % side
        }));
        order.push(newline);
    }
    order
}
