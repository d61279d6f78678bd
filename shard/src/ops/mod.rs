//! The few fused operations that models are written over. Knows no model.
//!
//! Activations are `[tokens, width]` tensors. `tuned` runs our CPU kernels on them, and `cuda` our GPU kernels.
//! `portable` uses candle's own operations, on any device.
//!
//! A GPU records a decode step as a graph, which holds only these operations. So on that path a model may ask
//! candle itself for nothing but views.

mod attention;
pub mod cuda;
mod experts;
pub mod host;
mod lora;
mod norm;
pub mod paged;
pub mod portable;
mod routing;
mod states;
pub mod tuned;

use std::any::Any;
use std::sync::OnceLock;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use tengen_cuda::Input;
pub use tengen_kernels::{Activation, Rule, ScanShape, Span, Weights};

pub use self::attention::{Attention, Axis, KvCache, KvKind, KvShape, Pass, Position, Rotary, Sequence};
use self::experts::RoutedOnHost;
pub use self::lora::{Adapted, AdapterRows, LowRank, Selection, Update};
pub use self::norm::{Norm, normed};
pub use self::routing::{Groups, Router, Routing};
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
    /// Whether its steps can be recorded as graphs, and sampled on the device.
    pub cuda_kernels: bool,
    /// See `InfoResponse` for these two.
    pub cheap_step_tokens: u32,
    pub default_draft_tokens: u32,
}

/// A step is bound by reading the weights up to this many tokens.
const CHEAP_TOKENS_ON_CPU: u32 = 8;
pub const CHEAP_TOKENS_ON_GPU: u32 = 64;

/// One value for each output of a layer, if it has a bias.
pub type Bias = Option<Vec<f32>>;

pub trait Ops {
    fn capabilities(&self) -> Capabilities;

    fn device(&self) -> &Device;

    /// The type of activations.
    fn dtype(&self) -> DType;

    /// Stacks `parts`, each `[outputs, inputs]`, into one layer.
    fn linear(&self, parts: &[Weights], bias: Bias) -> Result<Box<dyn Linear>>;

    /// Holds each adapter's updates of a layer that has so many `outputs`.
    fn low_rank(&self, updates: &[Vec<Update>], outputs: usize) -> Result<Box<dyn LowRank>>;

    /// One matrix for each head.
    fn by_head(&self, linears: Vec<Box<dyn Linear>>) -> Result<Box<dyn ByHead>> {
        Ok(Box::new(linears))
    }

    fn experts(&self, router: Router, mlps: Vec<Mlp>) -> Result<Box<dyn Experts>> {
        Ok(Box::new(RoutedOnHost { router, mlps }))
    }

    fn kv_cache(&self, shape: KvShape) -> Result<Box<dyn KvCache>>;

    /// A cache that lasts while one picture is encoded. It has 16 bits or more, whatever the decoder's has.
    fn scratch_cache(&self, shape: KvShape) -> Result<Box<dyn KvCache>>;

    fn states(&self, shape: StateShape, count: usize) -> Result<Box<dyn States>>;

    fn tokens<'a>(&self, ids: &'a [u32]) -> Tokens<'a> {
        Tokens { ids, staged: None }
    }

    /// Drops what earlier work staged on the device.
    fn begin_piece(&self) {}

    /// From here on, tensors made before the last layer are not used, except those from before the first.
    fn begin_layer(&self) {}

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

    fn scale(&self, x: &Tensor, factor: f64) -> Result<Tensor> {
        Ok((x * factor)?)
    }

    fn clamp(&self, x: &Tensor, [low, high]: [f32; 2]) -> Result<Tensor> {
        Ok(x.clamp(low, high)?)
    }

    /// `cap * tanh(x / cap)`.
    fn soft_cap(&self, x: &Tensor, cap: f64) -> Result<Tensor> {
        Ok(((x / cap)?.tanh()? * cap)?)
    }

    /// `x * sigmoid(gate)`. The gate is as wide as `x`, or has one value for each row.
    fn sigmoid_gated(&self, x: &Tensor, gate: &Tensor) -> Result<Tensor> {
        self.multiply(x, &candle_nn::ops::sigmoid(gate)?.broadcast_as(x.shape())?)
    }

    /// The parts side by side.
    fn concatenate(&self, parts: &[Tensor]) -> Result<Tensor> {
        Ok(Tensor::cat(&parts.iter().map(Tensor::contiguous).collect::<Result<Vec<_>, _>>()?, 1)?)
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor>;

    /// Adds `y` to the residual `x`, and norms the sum.
    fn add_norm(&self, x: &Tensor, y: &Tensor, how: &AddNorm) -> Result<Residual> {
        let y = how.y_weight.map_or_else(|| Ok(y.clone()), |weight| self.rms_norm(y, weight, how.eps))?;
        let sum = how.scale.map_or_else(|| self.add(x, &y), |scale| self.add_scaled(x, &y, scale))?;
        let sum = how.gain.map(|gain| self.scale(&sum, gain.into())).transpose()?.unwrap_or(sum);
        Ok(Residual { normed: self.rms_norm(&sum, how.weight, how.eps)?, sum })
    }

    /// `[tokens, groups]` in f32: each row's sum of squares in its group's column, and zeros in the others.
    fn sum_squares(&self, x: &Tensor, NormPart { group, groups, .. }: NormPart) -> Result<Tensor> {
        Ok(x.to_dtype(DType::F32)?.sqr()?.sum_keepdim(1)?.pad_with_zeros(1, group, groups - 1 - group)?)
    }

    /// Norms `x` by those squares, once they are summed over the ranks.
    fn norm_by_squares(&self, x: &Tensor, squares: &Tensor, part: NormPart, eps: f32) -> Result<Tensor> {
        let root =
            squares.narrow(1, part.group, 1)?.affine((part.width as f64).recip(), eps.into())?.sqrt()?;
        Ok(x.to_dtype(DType::F32)?.broadcast_div(&root)?.to_dtype(x.dtype())?)
    }

    fn layer_norm(&self, x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor>;

    fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor>;

    /// `activation(gate) * y`.
    fn activate_times(&self, gate: &Tensor, activation: Activation, y: &Tensor) -> Result<Tensor> {
        self.multiply(&self.activate(gate, activation)?, y)
    }

    /// Applies a layer that gives rows of `gate | up`, and joins the two.
    fn gated(&self, gate_up: &dyn Linear, x: &Tensor, gate: Gate) -> Result<Tensor>;

    /// A row for each `each` of `terms`, which is their sum in order. A term is a weight, and the index of
    /// a row among those of all `parts`.
    fn weighted_sums(&self, parts: &[Tensor], terms: &[(f32, u32)], each: usize) -> Result<Tensor>;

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

/// A step's token ids.
pub struct Tokens<'a> {
    ids: &'a [u32],
    /// Where a GPU has them.
    staged: Option<Input>,
}

impl Tokens<'_> {
    /// Their rows in a table of `count` ids from `first`.
    fn rows(&self, first: usize, count: usize) -> impl Iterator<Item = Option<usize>> {
        self.ids.iter().map(move |id| (*id as usize).checked_sub(first).filter(|row| *row < count))
    }
}

/// `sum = (x + norm(y, y_weight) * scale) * gain`, which is then normed with `weight`.
pub struct AddNorm<'a> {
    pub y_weight: Option<&'a Tensor>,
    pub scale: Option<f32>,
    pub gain: Option<f32>,
    pub weight: &'a Tensor,
    pub eps: f32,
}

/// The residual stream, and the same normed for the part that comes next.
pub struct Residual {
    pub sum: Tensor,
    pub normed: Tensor,
}

/// Says that a rank's rows are part of one of several groups, each `width` long and normed as a whole.
#[derive(Clone, Copy)]
pub struct NormPart {
    pub group: usize,
    pub groups: usize,
    pub width: usize,
}

/// How an MLP joins its two halves.
#[derive(Clone, Copy)]
pub enum Gate {
    /// `activation(gate) * up`.
    Plain(Activation),
    Clamped(Clamp),
}

/// gpt-oss's SwiGLU: `gate * sigmoid(slope * gate) * (up + 1)`, with both first held to `limit`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Clamp {
    pub slope: f32,
    pub limit: f32,
}

/// A weight matrix and its bias, in a back end's own layout.
pub trait Linear: Any {
    /// The bytes that its matrix takes.
    fn size(&self) -> usize;

    /// From `[tokens, inputs]` to `[tokens, outputs]`.
    fn apply(&self, x: &Tensor) -> Result<Tensor>;

    /// Likewise, but never rounds `x` to 8 bits. It is for the head, whose errors no later layer averages out.
    fn apply_precisely(&self, x: &Tensor) -> Result<Tensor> {
        self.apply(x)
    }

    /// Likewise, but gives float32. A router's scores lie so close that rounding them changes its choices.
    fn apply_unrounded(&self, x: &Tensor) -> Result<Tensor> {
        Ok(self.apply_precisely(x)?.to_dtype(DType::F32)?)
    }

    /// Reads the matrix as the embeddings of the ids from `first`. Other ids give rows of zeros.
    fn lookup(&self, tokens: &Tokens, first: usize) -> Result<Tensor>;
}

pub trait ByHead {
    /// From `[tokens * heads, inputs]` to `[tokens * heads, outputs]`.
    fn apply(&self, x: &Tensor) -> Result<Tensor>;
}

impl ByHead for Vec<Box<dyn Linear>> {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let (rows, inputs) = x.dims2()?;
        let x = x.reshape((rows / self.len(), ()))?;
        let heads = self
            .iter()
            .enumerate()
            .map(|(head, linear)| linear.apply(&x.narrow(1, head * inputs, inputs)?));
        Ok(Tensor::cat(&heads.collect::<Result<Vec<_>>>()?, 1)?.reshape((rows, ()))?)
    }
}

pub struct Mlp {
    pub gate_up: Box<dyn Linear>,
    pub gate: Gate,
    pub down: Box<dyn Linear>,
}

impl Mlp {
    pub fn apply(&self, ops: &dyn Ops, x: &Tensor) -> Result<Tensor> {
        self.down.apply(&ops.gated(&*self.gate_up, x, self.gate)?)
    }
}

pub trait Experts {
    /// The weighted sum of the experts that each token's `scores` choose. Those are float32.
    fn apply(&self, ops: &dyn Ops, scores: &Tensor, x: &Tensor) -> Result<Tensor>;
}
