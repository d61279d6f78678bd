//! The KV cache and attention over it, as models see them.

use std::cell::OnceCell;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use tengen_proto::BlockId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    pub layers: usize,
    pub blocks: usize,
    pub heads: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
    /// How many positions a token sees, its own included.
    pub window: Option<usize>,
    pub kind: KvKind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvKind {
    Plain,
    /// The keys of its one head serve as its values, and rows have none of their own.
    Latent,
    /// Its scores are large, and magnify rounding. A back end should hold it as precisely as it can.
    Sharp,
}

impl KvKind {
    pub fn for_scale(scale: f32, head_dim: usize) -> Self {
        /// Attention is sharp if its scale is this many times the usual one. Gemma 4's is 8 times and more.
        const SHARP_SCALE: f32 = 2.0;
        if scale * (head_dim as f32).sqrt() >= SHARP_SCALE { Self::Sharp } else { Self::Plain }
    }
}

/// `len` consecutive tokens of a step, from position `start` of their sequence.
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub start: usize,
    pub len: usize,
    /// Each of them sees all positions below this, later ones too. It is 0 for causal attention, or else
    /// at least `start + len`.
    pub reach: usize,
    /// The blocks of positions 0 to [`Self::end`].
    pub blocks: &'a [u32],
}

impl<'a> Sequence<'a> {
    pub fn causal(start: usize, len: usize, blocks: &'a [u32]) -> Self {
        Self { start, len, reach: 0, blocks }
    }

    /// The end of the positions that it reads.
    pub fn end(&self) -> usize {
        self.reach.max(self.start + self.len)
    }
}

/// The paged keys and values of layers that have one shape.
pub trait KvCache {
    fn copy_block(&mut self, source: BlockId, target: BlockId) -> Result<()>;

    /// Prepares, once, what all layers of a step share.
    fn begin<'a>(&'a mut self, sequences: &'a [Sequence], ropes: &'a [Rotary]) -> Result<Box<dyn Pass + 'a>>;
}

/// One step's use of a [`KvCache`].
pub trait Pass {
    /// Norms and rotates rows of `queries | keys | values`, stores the keys and values, and attends.
    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: &Attention) -> Result<Tensor>;

    /// Only norms, rotates and stores, from rows of `keys | values`.
    fn store(&mut self, layer: usize, kv: &Tensor, attention: &Attention) -> Result<()>;
}

#[derive(Clone, Copy, Default)]
pub struct Attention<'a> {
    pub scale: f32,
    /// Scores become `cap * tanh(score / cap)`.
    pub soft_cap: Option<f32>,
    /// An index into the step's ropes.
    pub rope: Option<usize>,
    /// The weights of RMS norms of each query head and each key head.
    pub qk_norm: Option<&'a [Tensor; 2]>,
    /// Likewise for values. With it, a row may lack values, which are then made from its keys.
    pub value_norm: Option<&'a Tensor>,
    pub eps: f32,
    /// For each head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<&'a Tensor>,
    /// `[heads, 2 * reach + 1]` in f32: what is added to a score, by how far its key is past its query. Keys
    /// that are farther either way take the values at the ends.
    pub bias: Option<&'a Tensor>,
    /// Rows hold only queries, since another layer has stored the keys and values.
    pub queries_only: bool,
}

impl Attention<'_> {
    /// Whether flash attention can compute it.
    pub fn suits_flash(&self) -> bool {
        self.sinks.is_none() && self.bias.is_none()
    }

    /// Norms the values and scales the queries, for back ends that do not fuse these.
    pub(super) fn complete(
        &self,
        qkv: &Tensor,
        KvShape { heads, kv_heads, head_dim, .. }: KvShape,
        tables: Option<&RotaryTables>,
        rms_norm: impl FnOnce(&Tensor, &Tensor) -> Result<Tensor>,
    ) -> Result<Tensor> {
        let (queries, keys, mut qkv) = (heads * head_dim, kv_heads * head_dim, qkv.clone());
        if let Some(weight) = self.value_norm.filter(|_| !self.queries_only) {
            let values = qkv.narrow(1, qkv.dim(1)? - keys, keys)?.reshape(((), head_dim))?;
            let values = rms_norm(&values, weight)?.reshape(((), keys))?;
            qkv = Tensor::cat(&[qkv.narrow(1, 0, queries + keys)?.contiguous()?, values], 1)?;
        }
        if let Some(scales) = tables.and_then(|tables| tables.query_scales.as_ref()) {
            let scaled = qkv.narrow(1, 0, queries)?.broadcast_mul(scales)?;
            qkv = Tensor::cat(&[scaled, qkv.narrow(1, queries, 2 * keys)?.contiguous()?], 1)?;
        }
        Ok(qkv)
    }
}

/// How one rope rotates each token of a step.
pub struct Rotary<'a> {
    /// Radians for each position, for each rotated pair: the usual ones, and longrope's long ones.
    pub frequencies: [&'a [f32]; 2],
    /// For each pair, which of a token's `offsets` moves its position. Without them, none does.
    pub axes: &'a [Axis],
    /// Multiplies the cosines and sines.
    pub factor: f32,
    pub positions: Vec<Position>,
    tables: OnceCell<RotaryTables>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    Time,
    Row,
    Column,
}

#[derive(Clone, Copy)]
pub struct Position {
    pub position: usize,
    /// In a picture, the row and the column.
    pub offsets: [usize; 2],
    pub long: bool,
    pub query_scale: f32,
}

impl Position {
    fn along(&self, axis: Option<&Axis>) -> usize {
        match axis {
            None | Some(Axis::Time) => self.position,
            Some(Axis::Row) => self.position + self.offsets[0],
            Some(Axis::Column) => self.position + self.offsets[1],
        }
    }
}

pub(super) struct RotaryTables {
    /// `[tokens, pairs]`.
    pub cos: Tensor,
    pub sin: Tensor,
    /// `[tokens, 1]`, unless they are all 1.
    query_scales: Option<Tensor>,
}

impl<'a> Rotary<'a> {
    pub fn new(frequencies: [&'a [f32]; 2], axes: &'a [Axis], factor: f32, positions: Vec<Position>) -> Self {
        Self { frequencies, axes, factor, positions, tables: OnceCell::new() }
    }

    /// Computed for each step, as a table for a long context would outweigh a small model.
    pub(super) fn tables(&self, device: &Device, dtype: DType) -> Result<&RotaryTables> {
        if let Some(tables) = self.tables.get() {
            return Ok(tables);
        }
        let angles = self.positions.iter().flat_map(|at| {
            let pairs = self.frequencies[usize::from(at.long)].iter().enumerate();
            pairs.map(|(pair, frequency)| at.along(self.axes.get(pair)) as f32 * frequency)
        });
        let (sin, cos) =
            angles.map(f32::sin_cos).map(|(sin, cos)| (sin * self.factor, cos * self.factor)).unzip();
        let scales: Vec<_> = self.positions.iter().map(|at| at.query_scale).collect();
        let scaled = scales.iter().any(|scale| *scale != 1.0);
        let tensor =
            |values: Vec<f32>| Tensor::from_vec(values, (self.positions.len(), ()), device)?.to_dtype(dtype);
        let query_scales = scaled.then(|| tensor(scales)).transpose()?;
        let tables = RotaryTables { cos: tensor(cos)?, sin: tensor(sin)?, query_scales };
        Ok(self.tables.get_or_init(|| tables))
    }
}
