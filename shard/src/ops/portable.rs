//! The operations in candle's own terms. They run on any device, and the CUDA kernels are held against them.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Context, Result};
use candle_core::{D, DType, Device, Tensor};
use candle_nn::{ops, rotary_emb};
use tengen_proto::BlockId;

use super::attention::RotaryTables;
use super::lora::Factors;
use super::paged::{Pages, Reads, Writes};
use super::states::portable::PortableStates;
use super::{
    Activation, Attention, Bias, CHEAP_TOKENS_ON_CPU, CHEAP_TOKENS_ON_GPU, Capabilities, Clamp, Gate,
    KvCache, KvKind, KvShape, Linear, LowRank, Ops, Pass, Rotary, Sequence, StateShape, States, Tokens,
    Update, Weights,
};
use crate::elements;

#[derive(Clone)]
pub struct Portable {
    pub device: Device,
    pub dtype: DType,
    /// For work on the host, such as sampling.
    pub threads: usize,
    /// Whether flash attention may be called, in a build that has it.
    pub flash: bool,
    /// Whether the KV cache has 8 bits, and not the type of activations.
    pub byte_cache: bool,
}

impl Portable {
    pub fn new(device: Device, dtype: DType, threads: usize) -> Self {
        Self { device, dtype, threads, flash: false, byte_cache: false }
    }

    pub(super) fn pages(&self, shape: KvShape) -> Result<Pages> {
        Pages::new(shape, self.capabilities().kv_dtype, &self.device, self.flash)
    }

    /// Quantized weights become floats.
    pub(super) fn dense(&self, parts: &[Weights], bias: Bias) -> Result<Dense> {
        const TASK_ROWS: usize = 256;
        let upload = |part: &Weights| match *part {
            Weights::Floats(part) => {
                let (bytes, stored) = (elements::contiguous(&part), elements::dtype(part.element));
                Tensor::from_raw_buffer(&bytes, stored, &[part.rows, part.columns], &self.device)?
                    .to_dtype(self.dtype)
            }
            Weights::Coded(part) => {
                let task = |task: usize| {
                    elements::dequantized(part, task * TASK_ROWS..part.rows().min((task + 1) * TASK_ROWS))
                };
                let values = (self as &dyn Ops).map(part.rows().div_ceil(TASK_ROWS), task).concat();
                Tensor::from_vec(values, (part.rows(), ()), &self.device)?.to_dtype(self.dtype)
            }
        };
        let weight = Tensor::cat(&parts.iter().map(upload).collect::<Result<Vec<_>, _>>()?, 0)?;
        let bias = bias.map(|values| self.tensor(values, &[weight.dim(0)?])).transpose()?;
        Ok(Dense { weight, bias })
    }
}

impl Ops for Portable {
    fn capabilities(&self) -> Capabilities {
        let (cheap_step_tokens, default_draft_tokens) = if self.device.is_cpu() {
            (CHEAP_TOKENS_ON_CPU, CHEAP_TOKENS_ON_CPU - 1)
        } else {
            (CHEAP_TOKENS_ON_GPU, 0)
        };
        Capabilities {
            name: "portable".into(),
            keeps_weight_type: false,
            kv_dtype: if self.byte_cache { DType::U8 } else { self.dtype },
            max_blocks: Pages::max_blocks,
            cuda_kernels: false,
            cheap_step_tokens,
            default_draft_tokens,
        }
    }

    fn device(&self) -> &Device {
        &self.device
    }

    fn dtype(&self) -> DType {
        self.dtype
    }

    fn linear(&self, parts: &[Weights], bias: Bias) -> Result<Box<dyn Linear>> {
        Ok(Box::new(self.dense(parts, bias)?))
    }

    fn low_rank(&self, updates: &[Vec<Update>], outputs: usize) -> Result<Box<dyn LowRank>> {
        Ok(Box::new(Factors::new(self, updates, outputs)?))
    }

    fn kv_cache(&self, shape: KvShape) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(self.pages(shape)?))
    }

    fn scratch_cache(&self, shape: KvShape) -> Result<Box<dyn KvCache>> {
        Self { byte_cache: false, ..self.clone() }.kv_cache(shape)
    }

    fn states(&self, shape: StateShape, count: usize) -> Result<Box<dyn States>> {
        Ok(Box::new(PortableStates::new(shape, count, activate)))
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
        Ok(ops::rms_norm(&x.contiguous()?, weight, eps)?)
    }

    fn layer_norm(&self, x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
        Ok(ops::layer_norm(&x.contiguous()?, weight, bias, eps)?)
    }

    fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        activate(x, activation)
    }

    fn gated(&self, gate_up: &dyn Linear, x: &Tensor, gate: Gate) -> Result<Tensor> {
        let halves = gate_up.apply(x)?.chunk(2, D::Minus1)?;
        match gate {
            Gate::Plain(activation) => self.activate_times(&halves[0], activation, &halves[1]),
            Gate::Clamped(Clamp { slope, limit }) => {
                let (gate, up) = (halves[0].minimum(limit)?, halves[1].clamp(-limit, limit)?);
                Ok(((&gate * ops::sigmoid(&(&gate * f64::from(slope))?)?)? * (up + 1.0)?)?)
            }
        }
    }

    fn weighted_sums(&self, parts: &[Tensor], terms: &[(f32, u32)], each: usize) -> Result<Tensor> {
        let (weights, rows): (Vec<_>, Vec<_>) = terms.iter().copied().unzip();
        let rows = Tensor::cat(parts, 0)?.index_select(&Tensor::new(rows, &self.device)?, 0)?;
        let weighted = rows.broadcast_mul(&self.tensor(weights, &[terms.len(), 1])?)?;
        let weighted = weighted.reshape((terms.len() / each, each, ()))?;
        let nth = |term: usize| weighted.narrow(1, term, 1)?.squeeze(1);
        Ok((1..each).try_fold(nth(0)?, |sum, term| sum + nth(term)?)?)
    }

    fn each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        let next = AtomicUsize::new(0);
        let claim = || Some(next.fetch_add(1, Ordering::Relaxed)).filter(|index| *index < count);
        let work = || std::iter::from_fn(claim).for_each(task);
        thread::scope(|scope| {
            // A thread costs about as much to start as a row does to sample.
            for _ in 1..self.threads.min(count.div_ceil(4)) {
                scope.spawn(work);
            }
            work();
        });
    }
}

fn activate(x: &Tensor, activation: Activation) -> Result<Tensor> {
    Ok(match activation {
        Activation::Silu => x.silu()?,
        Activation::Gelu => x.gelu_erf()?,
        Activation::GeluTanh => x.gelu()?,
        Activation::QuickGelu => (x * ops::sigmoid(&(x * 1.702)?)?)?,
        Activation::Relu => x.relu()?,
    })
}

pub(super) struct Dense {
    pub weight: Tensor,
    pub bias: Option<Tensor>,
}

impl Linear for Dense {
    fn size(&self) -> usize {
        self.weight.elem_count() * self.weight.dtype().size_in_bytes()
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let product = x.contiguous()?.matmul(&self.weight.t()?)?;
        Ok(match &self.bias {
            Some(bias) => product.broadcast_add(bias)?,
            None => product,
        })
    }

    fn lookup(&self, tokens: &Tokens, first: usize) -> Result<Tensor> {
        // candle selects zeros for the largest index.
        let rows = tokens.rows(first, self.weight.dim(0)?).map(|row| row.map_or(u32::MAX, |row| row as u32));
        let indices = Tensor::from_iter(rows, self.weight.device())?;
        Ok(self.weight.index_select(&indices, 0)?)
    }
}

impl KvCache for Pages {
    fn copy_block(&mut self, source: BlockId, target: BlockId) -> Result<()> {
        self.copy(source.0, target.0)
    }

    fn begin<'a>(&'a mut self, sequences: &'a [Sequence], ropes: &'a [Rotary]) -> Result<Box<dyn Pass + 'a>> {
        Ok(Box::new(Step {
            shape: self.shape,
            writes: self.writes(sequences)?,
            reads: self.reads(sequences)?,
            ropes,
        }))
    }
}

struct Step<'a> {
    shape: KvShape,
    writes: Writes<'a>,
    reads: Reads<'a>,
    ropes: &'a [Rotary<'a>],
}

impl Step<'_> {
    /// Stores what follows the `heads` queries of each row, and gives those, `[tokens, heads, head_dim]`.
    fn prepare(
        &self,
        layer: usize,
        heads: usize,
        rows: &Tensor,
        attention: &Attention,
    ) -> Result<Option<Tensor>> {
        let (tokens, shape) = (rows.dims2()?.0, KvShape { heads, ..self.shape });
        let KvShape { kv_heads, head_dim, kind, .. } = shape;
        let tables =
            attention.rope.map(|rope| self.ropes[rope].tables(rows.device(), rows.dtype())).transpose()?;
        let norm = |x: &Tensor, weight: &Tensor| Ok(ops::rms_norm(&x.contiguous()?, weight, attention.eps)?);
        let rows = attention.complete(rows, shape, tables, norm)?.reshape((tokens, (), head_dim))?;
        let part = |first, count| rows.narrow(1, first, count)?.contiguous();
        let prepare = |x: Tensor, nth: usize| -> Result<Tensor> {
            let x = attention.qk_norm.map(|weights| norm(&x, &weights[nth])).transpose()?.unwrap_or(x);
            Ok(tables.map(|tables| rotate(&x, tables)).transpose()?.unwrap_or(x))
        };
        if !attention.queries_only {
            let values = (kind != KvKind::Latent).then(|| part(heads + kv_heads, kv_heads)).transpose()?;
            self.writes.write(layer, &prepare(part(heads, kv_heads)?, 1)?, values.as_ref())?;
        }
        (heads > 0).then(|| prepare(part(0, heads)?, 0)).transpose()
    }
}

impl Pass for Step<'_> {
    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: &Attention) -> Result<Tensor> {
        let queries = self.prepare(layer, self.shape.heads, qkv, attention)?.context("there are no heads")?;
        Ok(self.reads.attend(layer, &queries, attention)?.flatten_from(1)?)
    }

    fn store(&mut self, layer: usize, kv: &Tensor, attention: &Attention) -> Result<()> {
        self.prepare(layer, 0, kv, attention).map(drop)
    }
}

/// Rotates as much of each head of `[tokens, heads, head_dim]` as there are angles for.
fn rotate(x: &Tensor, RotaryTables { cos, sin, .. }: &RotaryTables) -> Result<Tensor> {
    let (width, head_dim) = (2 * cos.dim(1)?, x.dim(2)?);
    let rotated =
        rotary_emb::rope_thd(&x.narrow(2, 0, width)?.contiguous()?.unsqueeze(0)?, cos, sin)?.squeeze(0)?;
    if width == head_dim {
        return Ok(rotated);
    }
    Ok(Tensor::cat(&[rotated, x.narrow(2, width, head_dim - width)?], 2)?.contiguous()?)
}
