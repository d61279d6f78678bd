//! The operations on our own CPU kernels, which read and write f32 tensors in place.

use std::rc::Rc;

use anyhow::Result;
use candle_core::{D, DType, Device, Tensor};
use tengen_kernels::{self as kernels, Isa, Kernels, PackedMatrix};
use tengen_proto::BlockId;

use super::host::read;
use super::{
    Activation, Attention, Bias, CHEAP_TOKENS_ON_CPU, Capabilities, KvCache, KvShape, Linear, Ops, Pass,
    Quantization, Rows, Sequence,
};

pub struct Tuned(Rc<Kernels>);

impl Tuned {
    pub fn new(threads: usize) -> Self {
        Self(Rc::new(Kernels::new(threads)))
    }
}

/// `values` in the shape of `input`, except that its rows are `width` long.
fn shaped(values: Vec<f32>, input: &Tensor, width: usize) -> Result<Tensor> {
    let mut shape = input.dims().to_vec();
    shape.pop();
    shape.push(width);
    Ok(Tensor::from_vec(values, shape, &Device::Cpu)?)
}

impl Ops for Tuned {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: format!("tuned ({})", Isa::detect().name()),
            keeps_weight_type: true,
            kv_dtype: DType::F16,
            max_blocks: |_, _| u32::MAX as usize,
            device_argmax: false,
            cheap_step_tokens: CHEAP_TOKENS_ON_CPU,
            default_draft_tokens: CHEAP_TOKENS_ON_CPU - 1,
        }
    }

    fn device(&self) -> &Device {
        &Device::Cpu
    }

    fn dtype(&self) -> DType {
        DType::F32
    }

    fn linear(&self, parts: &[Rows], bias: Bias, quantization: Quantization) -> Result<Box<dyn Linear>> {
        Ok(Box::new(Packed { kernels: self.0.clone(), matrix: self.0.pack(parts, quantization)?, bias }))
    }

    fn kv_cache(&self, shape: KvShape) -> Result<Box<dyn KvCache>> {
        let layer = |_| kernels::KvCache::new(shape.blocks, shape.kv_heads, shape.head_dim);
        let layers = (0..shape.layers).map(layer).collect::<Result<_, _>>()?;
        Ok(Box::new(Cache { kernels: self.0.clone(), layers, head_dim: shape.head_dim }))
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        shaped(read([x, y], |[x, y]| x.iter().zip(y).map(|(x, y)| x + y).collect())?, x, x.dim(D::Minus1)?)
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
        shaped(read([x, weight], |[x, weight]| self.0.rms_norm(x, weight, eps))?, x, weight.elem_count())
    }

    fn layer_norm(&self, x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
        let normed = read([x, weight, bias], |[x, weight, bias]| self.0.layer_norm(x, weight, bias, eps))?;
        shaped(normed, x, weight.elem_count())
    }

    fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        shaped(read([x], |[x]| self.0.activate(x, activation))?, x, x.dim(D::Minus1)?)
    }

    fn gated(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        let width = x.dim(D::Minus1)? / 2;
        shaped(read([x], |[x]| self.0.gated(x, width, activation))?, x, width)
    }

    fn attend_dense(&self, qkv: &Tensor, heads: usize, scale: f32) -> Result<Tensor> {
        let width = qkv.dims2()?.1 / 3;
        shaped(read([qkv], |[qkv]| self.0.attend_dense(qkv, heads, width / heads, scale))??, qkv, width)
    }

    fn each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.0.map(count, task);
    }
}

struct Packed {
    kernels: Rc<Kernels>,
    matrix: PackedMatrix,
    bias: Bias,
}

impl Linear for Packed {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        let output = read([x], |[x]| self.kernels.linear(x, &self.matrix, self.bias.as_deref()))?;
        shaped(output, x, self.matrix.rows())
    }

    fn lookup(&self, rows: &[Option<u32>]) -> Result<Tensor> {
        let width = self.matrix.columns();
        let mut values = vec![0.0; rows.len() * width];
        for (row, target) in rows.iter().zip(values.chunks_exact_mut(width)) {
            if let Some(row) = row {
                self.matrix.read_row(*row as usize, target);
            }
        }
        Ok(Tensor::from_vec(values, (rows.len(), width), &Device::Cpu)?)
    }
}

struct Cache {
    kernels: Rc<Kernels>,
    layers: Vec<kernels::KvCache>,
    head_dim: usize,
}

impl KvCache for Cache {
    fn copy_block(&mut self, source: BlockId, target: BlockId) -> Result<()> {
        self.layers.iter_mut().for_each(|layer| layer.copy_block(source.0 as usize, target.0 as usize));
        Ok(())
    }

    fn begin<'a>(&'a mut self, sequences: &'a [Sequence<'a>]) -> Result<Box<dyn Pass + 'a>> {
        Ok(Box::new(Step { cache: self, sequences }))
    }
}

struct Step<'a> {
    cache: &'a mut Cache,
    sequences: &'a [Sequence<'a>],
}

impl Pass for Step<'_> {
    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: &Attention) -> Result<Tensor> {
        let &Attention { heads, scale, window, rotary, qk_norm } = attention;
        let Cache { kernels, layers, head_dim } = self.cache;
        let mut attend = |qk_norm: Option<kernels::QkNorm>| {
            read([qkv, &rotary.cos, &rotary.sin], |[qkv, cos, sin]| {
                let rotary = kernels::Rotary { cos, sin };
                let attention = kernels::Attention { heads, scale, window, rotary, qk_norm };
                kernels.attend(qkv, &mut layers[layer], self.sequences, &attention)
            })
        };
        let mixed = match qk_norm {
            None => attend(None)?,
            Some(norm) => read([&norm.query, &norm.key], |[query, key]| {
                attend(Some(kernels::QkNorm { query, key, eps: norm.eps }))
            })??,
        };
        shaped(mixed, qkv, heads * *head_dim)
    }
}
