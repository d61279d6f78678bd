//! The operations in candle's own terms. GPUs run these, and CPUs can.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use candle_nn::{ops, rotary_emb};
use tengen_proto::BlockId;

use super::paged::{PagedStep, Pages};
use super::{
    Activation, Attention, Bias, CHEAP_TOKENS_ON_CPU, Capabilities, KvCache, KvShape, Linear, Ops, Pass,
    Quantization, Rotary, Rows, Sequence,
};
use crate::elements;

pub struct Portable {
    pub device: Device,
    pub dtype: DType,
    /// For work on the host, such as sampling.
    pub threads: usize,
}

impl Ops for Portable {
    fn capabilities(&self) -> Capabilities {
        let (cheap_step_tokens, default_draft_tokens) =
            if self.device.is_cpu() { (CHEAP_TOKENS_ON_CPU, CHEAP_TOKENS_ON_CPU - 1) } else { (64, 0) };
        Capabilities {
            name: "portable".into(),
            keeps_weight_type: false,
            kv_dtype: self.dtype,
            max_blocks: Pages::max_blocks,
            device_argmax: true,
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

    fn linear(&self, parts: &[Rows], bias: Bias, quantization: Quantization) -> Result<Box<dyn Linear>> {
        ensure!(matches!(quantization, Quantization::None), "the portable operations cannot quantize");
        let upload = |part: &Rows| {
            let (bytes, stored) = (elements::contiguous(part), elements::dtype(part.element));
            Tensor::from_raw_buffer(&bytes, stored, &[part.rows, part.columns], &self.device)?
                .to_dtype(self.dtype)
        };
        let weight = Tensor::cat(&parts.iter().map(upload).collect::<Result<Vec<_>, _>>()?, 0)?;
        let bias = bias.map(|values| self.tensor(values, &[weight.dim(0)?])).transpose()?;
        Ok(Box::new(Dense { weight, bias }))
    }

    fn kv_cache(&self, shape: KvShape) -> Result<Box<dyn KvCache>> {
        Ok(Box::new(Pages::new(shape, self.dtype, &self.device)?))
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
        Ok(ops::rms_norm(&x.contiguous()?, weight, eps)?)
    }

    fn layer_norm(&self, x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
        Ok(ops::layer_norm(&x.contiguous()?, weight, bias, eps)?)
    }

    fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        Ok(match activation {
            Activation::Silu => x.silu()?,
            Activation::Gelu => x.gelu_erf()?,
            Activation::GeluTanh => x.gelu()?,
            Activation::QuickGelu => (x * ops::sigmoid(&(x * 1.702)?)?)?,
            Activation::Relu => x.relu()?,
        })
    }

    fn gated(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        let width = x.dim(D::Minus1)? / 2;
        let gate = self.activate(&x.narrow(D::Minus1, 0, width)?, activation)?;
        Ok((gate * x.narrow(D::Minus1, width, width)?)?)
    }

    fn attend_dense(&self, qkv: &Tensor, heads: usize, scale: f32) -> Result<Tensor> {
        let tokens = qkv.dims2()?.0;
        // In f32, since 16-bit scores lose too much before the softmax.
        let parts =
            qkv.to_dtype(DType::F32)?.reshape((tokens, 3, heads, ()))?.permute((1, 2, 0, 3))?.contiguous()?;
        let scores = (parts.get(0)? * f64::from(scale))?.matmul(&parts.get(1)?.t()?)?;
        let mixed = ops::softmax_last_dim(&scores)?.matmul(&parts.get(2)?)?;
        Ok(mixed.transpose(0, 1)?.reshape((tokens, ()))?.to_dtype(self.dtype)?)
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

struct Dense {
    weight: Tensor,
    bias: Option<Tensor>,
}

impl Linear for Dense {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let product = x.contiguous()?.matmul(&self.weight.t()?)?;
        Ok(match &self.bias {
            Some(bias) => product.broadcast_add(bias)?,
            None => product,
        })
    }

    fn lookup(&self, rows: &[Option<u32>]) -> Result<Tensor> {
        // candle selects zeros for the largest index.
        let indices =
            Tensor::from_iter(rows.iter().map(|row| row.unwrap_or(u32::MAX)), self.weight.device())?;
        Ok(self.weight.index_select(&indices, 0)?)
    }
}

impl KvCache for Pages {
    fn copy_block(&mut self, source: BlockId, target: BlockId) -> Result<()> {
        self.copy(source.0, target.0)
    }

    fn begin<'a>(&'a mut self, sequences: &'a [Sequence<'a>]) -> Result<Box<dyn Pass + 'a>> {
        Ok(Box::new(self.step(sequences)?))
    }
}

impl Pass for PagedStep<'_> {
    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: &Attention) -> Result<Tensor> {
        let (tokens, heads) = (qkv.dims2()?.0, attention.heads);
        let KvShape { kv_heads, head_dim, .. } = self.pages.shape;
        let qkv = qkv.reshape((tokens, heads + 2 * kv_heads, head_dim))?;
        let part = |first, count| qkv.narrow(1, first, count)?.contiguous();
        let (mut queries, mut keys) = (part(0, heads)?, part(heads, kv_heads)?);
        if let Some(norm) = attention.qk_norm {
            queries = ops::rms_norm(&queries, &norm.query, norm.eps)?;
            keys = ops::rms_norm(&keys, &norm.key, norm.eps)?;
        }
        self.write(layer, &rotate(&keys, attention.rotary)?, &part(heads + kv_heads, kv_heads)?)?;
        let queries = rotate(&queries, attention.rotary)?;
        let mixed = self.attend_stored(layer, &queries, attention.scale, attention.window)?;
        Ok(mixed.reshape((tokens, heads * head_dim))?)
    }
}

/// Rotates as much of each head of `[tokens, heads, head_dim]` as there are angles for.
fn rotate(x: &Tensor, Rotary { cos, sin }: &Rotary) -> Result<Tensor> {
    let (width, head_dim) = (2 * cos.dim(1)?, x.dim(2)?);
    let rotated =
        rotary_emb::rope_thd(&x.narrow(2, 0, width)?.contiguous()?.unsqueeze(0)?, cos, sin)?.squeeze(0)?;
    if width == head_dim {
        return Ok(rotated);
    }
    Ok(Tensor::cat(&[rotated, x.narrow(2, width, head_dim - width)?], 2)?.contiguous()?)
}
