//! The few fused operations that models are written over. Knows no model.
//!
//! Activations are `[tokens, width]` tensors. `tuned` runs our CPU kernels on them; `portable` uses
//! candle's own operations, on any device.

pub mod host;
pub mod paged;
pub mod portable;
mod states;
pub mod tuned;

use std::sync::OnceLock;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
pub use tengen_kernels::{Activation, Quantization, Rows, Rule, ScanShape, Sequence, Span};
use tengen_proto::BlockId;

pub use self::states::{Convolution, Scan, StateShape, States};

/// What a back end can do, so that nothing else has to know which one it is.
pub struct Capabilities {
    /// For the log.
    pub name: String,
    /// Whether matrices stay in the checkpoint's type, and not that of activations.
    pub keeps_weight_type: bool,
    pub kv_dtype: DType,
    /// The most blocks that a cache can have, given its KV heads and their size.
    pub max_blocks: fn(usize, usize) -> usize,
    /// Whether a greedy step should pick its tokens on the device, and not hand over the logits.
    pub device_argmax: bool,
    /// See `InfoResponse` for these two.
    pub cheap_step_tokens: u32,
    pub default_draft_tokens: u32,
}

/// On a CPU, a step is bound by reading the weights up to this many tokens.
const CHEAP_TOKENS_ON_CPU: u32 = 8;

/// One value for each output of a layer, if it has a bias.
pub type Bias = Option<Vec<f32>>;

pub trait Ops {
    fn capabilities(&self) -> Capabilities;

    fn device(&self) -> &Device;

    /// The type of activations.
    fn dtype(&self) -> DType;

    /// Stacks `parts`, each `[outputs, inputs]`, into one layer.
    fn linear(&self, parts: &[Rows], bias: Bias, quantization: Quantization) -> Result<Box<dyn Linear>>;

    fn kv_cache(&self, shape: KvShape) -> Result<Box<dyn KvCache>>;

    fn states(&self, shape: StateShape, count: usize) -> Result<Box<dyn States>>;

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        Ok((x + y)?)
    }

    /// `x + y * scale`.
    fn add_scaled(&self, x: &Tensor, y: &Tensor, scale: f32) -> Result<Tensor> {
        Ok((x + (y * f64::from(scale))?)?)
    }

    fn multiply(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        Ok((x * y)?)
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor>;

    fn layer_norm(&self, x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor>;

    fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor>;

    /// `activation(gate) * up`, from rows of `gate | up`.
    fn gated(&self, x: &Tensor, activation: Activation) -> Result<Tensor>;

    /// `gate * sigmoid(slope * gate) * (up + 1)`, from rows of `gate | up` that are first held to `limit`.
    fn gated_clamped(&self, x: &Tensor, slope: f32, limit: f32) -> Result<Tensor>;

    /// A row for each `each` of `terms`, which is their sum in order. A term is a weight, and the index of
    /// a row among those of all `parts`.
    fn weighted_sums(&self, parts: &[Tensor], terms: &[(f32, u32)], each: usize) -> Result<Tensor>;

    /// Lets every token attend to every other, from rows of `query | key | value`.
    fn attend_dense(&self, qkv: &Tensor, heads: usize, scale: f32) -> Result<Tensor>;

    /// Runs `task` for each index below `count`, on as many threads as there are.
    fn each(&self, count: usize, task: &(dyn Fn(usize) + Sync));

    /// Moves host values to the device, as activations.
    fn tensor(&self, values: Vec<f32>, shape: &[usize]) -> Result<Tensor> {
        Ok(Tensor::from_vec(values, shape, self.device())?.to_dtype(self.dtype())?)
    }
}

impl dyn Ops + '_ {
    /// Norms each stretch of a row that is as wide as `weight`.
    pub fn rms_norm_heads(&self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
        Ok(self.rms_norm(&x.reshape(((), weight.elem_count()))?, weight, eps)?.reshape(x.shape())?)
    }

    /// The results of `task` for each index below `count`, computed in parallel.
    pub fn map<T: Send + Sync>(&self, count: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let results: Vec<_> = (0..count).map(|_| OnceLock::new()).collect();
        self.each(count, &|index| {
            results[index].get_or_init(|| task(index));
        });
        results.into_iter().filter_map(OnceLock::into_inner).collect()
    }
}

/// A weight matrix and its bias, in a back end's own layout.
pub trait Linear {
    /// From `[tokens, inputs]` to `[tokens, outputs]`.
    fn apply(&self, x: &Tensor) -> Result<Tensor>;

    /// Reads the matrix as an embedding table. `None` gives a row of zeros.
    fn lookup(&self, rows: &[Option<u32>]) -> Result<Tensor>;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KvShape {
    pub layers: usize,
    pub blocks: usize,
    pub kv_heads: usize,
    pub head_dim: usize,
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

/// The paged keys and values of layers that have one shape.
pub trait KvCache {
    fn copy_block(&mut self, source: BlockId, target: BlockId) -> Result<()>;

    /// Prepares, once, what all layers of a step share.
    fn begin<'a>(&'a mut self, sequences: &'a [Sequence<'a>]) -> Result<Box<dyn Pass + 'a>>;
}

/// One step's use of a [`KvCache`].
pub trait Pass {
    /// Norms and rotates rows of `queries | keys | values`, stores the keys and values, and attends.
    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: &Attention) -> Result<Tensor>;
}

pub struct Attention<'a> {
    pub heads: usize,
    pub scale: f32,
    /// How many positions a token sees, its own included.
    pub window: Option<usize>,
    pub rotary: Option<&'a Rotary>,
    pub qk_norm: Option<&'a QkNorm>,
    /// For each head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<&'a Tensor>,
    /// Rows hold only queries, since another layer has stored the keys and values.
    pub queries_only: bool,
}

/// The rotation of each token of a step: `[tokens, rotated width / 2]`.
pub struct Rotary {
    pub cos: Tensor,
    pub sin: Tensor,
}

/// RMS norms of each query and key head.
pub struct QkNorm {
    pub query: Tensor,
    pub key: Tensor,
    pub eps: f32,
}
