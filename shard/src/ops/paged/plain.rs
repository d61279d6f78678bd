//! The equivalent of flash attention's paged call, in ordinary candle operations and f32.

use std::ops::Range;

use anyhow::Result;
use candle_core::{DType, Tensor};
use candle_nn::ops::softmax_last_dim;
use tengen_proto::BLOCK_TOKENS;

use super::varlen::{Varlen, lengths, slot};
use super::{LayerPages, ZERO_BYTE};
use crate::ops::Attention;

/// The most values in one tile's scores, or in its copy of the keys.
pub const MAX_TILE_VALUES: usize = 1 << 26;

/// `index_select` turns this index into zeros. Padding must not read stale pages: they could hold
/// another sequence's NaN, which survives a weight of zero.
const PADDING: u32 = u32::MAX;

/// A step's queries, cut in order into tiles that each take one pair of matrix products.
pub struct Plain {
    tiles: Vec<Tile>,
    minus_infinity: Tensor,
}

/// Neighbouring runs with the same number of queries, such as all the rows that are decoding.
struct Tile {
    tokens: Range<usize>,
    /// For each run, KV head and key: its row in the pages, seen as `(rows, head_dim)`.
    sources: Tensor,
    /// `(runs, 1, 1, queries, keys)`: 1 where the query sees the key.
    visible: Tensor,
    /// For each run, how far its first query is past its first key.
    leads: Vec<usize>,
}

/// Consecutive queries of one sequence.
struct Run<'a> {
    queries: Range<usize>,
    keys: Range<usize>,
    causal: bool,
    blocks: &'a [u32],
}

impl Plain {
    pub fn new(
        varlen: &Varlen,
        window_left: Option<usize>,
        heads: usize,
        pages: &Tensor,
        max_values: usize,
    ) -> Result<Self> {
        let (_, _, kv_heads, head_dim) = pages.dims4()?;
        let first_key = |query: usize| window_left.map_or(0, |left| query.saturating_sub(left));
        let mut tiles: Vec<Vec<Run>> = Vec::new();
        let rows = lengths(&varlen.seqlens_q).zip(lengths(&varlen.seqlens_k)).zip(&varlen.both_ways);
        for (((query_count, key_count), both_ways), blocks) in
            rows.zip(varlen.block_table.chunks(varlen.table_width))
        {
            let max_queries = (max_values / (heads * key_count)).max(1);
            let (first, causal) = (both_ways.unwrap_or(key_count - query_count), both_ways.is_none());
            for start in (first..first + query_count).step_by(max_queries) {
                let end = (first + query_count).min(start + max_queries);
                let keys = first_key(start)..if causal { end } else { key_count };
                let run = Run { queries: start..end, keys, causal, blocks };
                let values_per_key = (heads * run.queries.len()).max(kv_heads * head_dim);
                let fits = |tile: &[Run]| {
                    (tile.len() + 1) * widest(tile).max(run.keys.len()) * values_per_key <= max_values
                };
                match tiles.last_mut() {
                    Some(tile) if tile[0].queries.len() == run.queries.len() && fits(tile) => tile.push(run),
                    _ => tiles.push(vec![run]),
                }
            }
        }

        let mut token = 0;
        let tile = |runs: &Vec<Run>| {
            let (queries, keys) = (runs[0].queries.len(), widest(runs));
            let mut sources = vec![PADDING; runs.len() * kv_heads * keys];
            let mut visible = vec![0u8; runs.len() * queries * keys];
            for (index, sources) in sources.chunks_mut(keys).enumerate() {
                let (run, head) = (&runs[index / kv_heads], index % kv_heads);
                for (source, key) in sources.iter_mut().zip(run.keys.clone()) {
                    *source = (slot(run.blocks, key) * kv_heads + head) as u32;
                }
            }
            for (index, visible) in visible.chunks_mut(keys).enumerate() {
                let run = &runs[index / queries];
                let query = run.queries.start + index % queries;
                let end = if run.causal { query + 1 } else { run.keys.end };
                visible[first_key(query) - run.keys.start..end - run.keys.start].fill(1);
            }
            let tokens = token..token + runs.len() * queries;
            token = tokens.end;
            let visible = Tensor::from_vec(visible, (runs.len(), 1, 1, queries, keys), pages.device())?;
            Ok(Tile {
                tokens,
                sources: Tensor::new(sources, pages.device())?,
                visible,
                leads: runs.iter().map(|run| run.queries.start - run.keys.start).collect(),
            })
        };
        let minus_infinity = Tensor::new(f32::NEG_INFINITY, pages.device())?;
        Ok(Self { tiles: tiles.iter().map(tile).collect::<Result<_>>()?, minus_infinity })
    }

    pub fn attend(&self, queries: &Tensor, pages: &LayerPages, attention: &Attention) -> Result<Tensor> {
        let scaled = (queries.to_dtype(DType::F32)? * f64::from(attention.scale))?;
        let mixed = self.tiles.iter().map(|tile| self.attend_tile(tile, &scaled, pages, attention));
        Ok(Tensor::cat(&mixed.collect::<Result<Vec<_>>>()?, 0)?.to_dtype(queries.dtype())?)
    }

    fn attend_tile(
        &self,
        tile: &Tile,
        queries: &Tensor,
        pages: &LayerPages,
        attention: &Attention,
    ) -> Result<Tensor> {
        let (runs, _, _, count, keys) = tile.visible.dims5()?;
        let (_, heads, head_dim) = queries.dims3()?;
        let (blocks, _, kv_heads, _) = pages.keys.dims4()?;
        let group = heads / kv_heads;
        let select = |pages: &Tensor| {
            let rows = pages.reshape((blocks * BLOCK_TOKENS * kv_heads, ()))?;
            rows.index_select(&tile.sources, 0)?.to_dtype(DType::F32)?.reshape((runs * kv_heads, keys, ()))
        };
        let fetch = |stored: &Tensor, nth: usize| match &pages.steps {
            Some(steps) => (select(stored)? - ZERO_BYTE)?.broadcast_mul(&select(&steps[nth])?),
            None => select(stored),
        };
        // The query heads that share a KV head become rows of one matrix, so no key is repeated.
        let queries = queries
            .narrow(0, tile.tokens.start, tile.tokens.len())?
            .reshape((runs, count, heads, head_dim))?
            .transpose(1, 2)?
            .reshape((runs * kv_heads, group * count, head_dim))?;
        let shape = (runs, kv_heads, group, count, keys);
        let mut scores = queries.matmul(&fetch(&pages.keys, 0)?.t()?)?.reshape(shape)?;
        if let Some(cap) = attention.soft_cap.map(f64::from) {
            scores = ((scores / cap)?.tanh()? * cap)?;
        }
        if let Some(bias) = attention.bias {
            let reach = bias.dim(1)? / 2;
            let positions = tile.leads.iter().flat_map(|lead| *lead..lead + count);
            let index = |position| {
                (0..keys).map(move |key| (key + reach).saturating_sub(position).min(2 * reach) as u32)
            };
            let added =
                bias.index_select(&Tensor::from_iter(positions.flat_map(index), bias.device())?, 1)?;
            scores =
                (scores + added.reshape((heads, runs, count, keys))?.transpose(0, 1)?.reshape(shape)?)?;
        }
        let visible = tile.visible.broadcast_as(shape)?;
        let scores = visible.where_cond(&scores, &self.minus_infinity.broadcast_as(shape)?)?;
        let weights = match attention.sinks {
            None => softmax_last_dim(&scores)?,
            Some(sinks) => {
                let sinks = sinks.to_dtype(DType::F32)?.reshape((1, kv_heads, group, 1, 1))?;
                let sinks = sinks.broadcast_as((runs, kv_heads, group, count, 1))?.contiguous()?;
                softmax_last_dim(&Tensor::cat(&[scores, sinks], 4)?.contiguous()?)?.narrow(4, 0, keys)?
            }
        };
        let weights = weights.reshape((runs * kv_heads, (), keys))?;
        let mixed = weights.matmul(&fetch(&pages.values, 1)?)?.reshape((runs, heads, count, head_dim))?;
        Ok(mixed.transpose(1, 2)?.reshape((runs * count, heads, head_dim))?)
    }
}

fn widest(runs: &[Run]) -> usize {
    runs.iter().map(|run| run.keys.len()).max().unwrap_or(0)
}
