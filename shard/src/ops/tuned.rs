//! The operations on our own CPU kernels, which read and write f32 tensors in place.

use std::rc::Rc;

use anyhow::{Result, ensure};
use candle_core::{D, DType, Device, Tensor};
use tengen_kernels::{self as kernels, ActivationBits, Kernels, KvElement, KvLayout, PackedMatrix};
use tengen_proto::BlockId;

use super::host::{read, read_all, read_optional, write};
use super::states::tuned::TunedStates;
use super::{
    Activation, AdapterRows, Attention, Bias, CHEAP_TOKENS_ON_CPU, Capabilities, Clamp, Gate, KvCache,
    KvKind, KvShape, Linear, LowRank, Ops, Pass, Rotary, Sequence, StateShape, States, Tokens, Update,
    Weights,
};
use crate::options::KvCacheType;

pub struct Tuned {
    kernels: Rc<Kernels>,
    bits: ActivationBits,
    cache_type: KvCacheType,
}

impl Tuned {
    #[cfg(test)]
    pub fn new(threads: usize) -> Self {
        Self::with_kernels(Kernels::new(threads), ActivationBits::Sixteen, KvCacheType::Auto)
    }

    pub fn with_kernels(kernels: Kernels, bits: ActivationBits, cache_type: KvCacheType) -> Self {
        Self { kernels: Rc::new(kernels), bits, cache_type }
    }

    fn cache_of(&self, cache_type: KvCacheType, shape: KvShape) -> Result<Box<dyn KvCache>> {
        let element = match cache_type {
            KvCacheType::Auto if shape.kind == KvKind::Sharp => KvElement::I16,
            KvCacheType::Auto => KvElement::F16,
            KvCacheType::Int8 => KvElement::I8,
            KvCacheType::Float32 => KvElement::F32,
        };
        let KvShape { kv_heads, head_dim, kind, .. } = shape;
        let layout = KvLayout { kv_heads, head_dim, element, latent: kind == KvKind::Latent };
        let layer = |_| kernels::KvCache::with_layout(shape.blocks, layout);
        let layers = (0..shape.layers).map(layer).collect::<Result<_, _>>()?;
        Ok(Box::new(Cache { kernels: self.kernels.clone(), layers, shape }))
    }
}

fn rms_norm(kernels: &Kernels, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
    shaped(read([x, weight], |[x, weight]| kernels.rms_norm(x, weight, eps))?, x, weight.elem_count())
}

/// `values` in the shape of `input`, except that its rows are `width` long.
fn shaped(values: Vec<f32>, input: &Tensor, width: usize) -> Result<Tensor> {
    let mut shape = input.dims().to_vec();
    shape.pop();
    shape.push(width);
    Ok(Tensor::from_vec(values, shape, &Device::Cpu)?)
}

fn pairwise(x: &Tensor, y: &Tensor, combine: impl Fn(f32, f32) -> f32) -> Result<Tensor> {
    let values = read([x, y], |[x, y]| x.iter().zip(y).map(|(x, y)| combine(*x, *y)).collect())?;
    shaped(values, x, x.dim(D::Minus1)?)
}

impl Ops for Tuned {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: format!("tuned ({})", self.kernels.isa().name()),
            keeps_weight_type: true,
            kv_dtype: match self.cache_type {
                KvCacheType::Auto => DType::F16,
                KvCacheType::Int8 => DType::U8,
                KvCacheType::Float32 => DType::F32,
            },
            max_blocks: |_, _| u32::MAX as usize,
            cuda_kernels: false,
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

    fn linear(&self, parts: &[Weights], bias: Bias) -> Result<Box<dyn Linear>> {
        Ok(Box::new(Packed {
            kernels: self.kernels.clone(),
            bits: self.bits,
            matrix: self.kernels.pack_weights(parts)?,
            bias,
        }))
    }

    fn low_rank(&self, updates: &[Vec<Update>], _: usize) -> Result<Box<dyn LowRank>> {
        let pack =
            |update: &Update| self.kernels.pack_low_rank(&update.down, &update.up, update.outputs.clone());
        let by_adapter =
            updates.iter().map(|updates| updates.iter().map(pack).collect()).collect::<Result<_, _>>()?;
        Ok(Box::new(PackedUpdates { kernels: self.kernels.clone(), by_adapter }))
    }

    fn kv_cache(&self, shape: KvShape) -> Result<Box<dyn KvCache>> {
        self.cache_of(self.cache_type, shape)
    }

    fn scratch_cache(&self, shape: KvShape) -> Result<Box<dyn KvCache>> {
        self.cache_of(
            if self.cache_type == KvCacheType::Int8 { KvCacheType::Auto } else { self.cache_type },
            shape,
        )
    }

    fn states(&self, shape: StateShape, count: usize) -> Result<Box<dyn States>> {
        Ok(Box::new(TunedStates::new(self.kernels.clone(), shape, count)?))
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        pairwise(x, y, |x, y| x + y)
    }

    fn add_scaled(&self, x: &Tensor, y: &Tensor, scale: f32) -> Result<Tensor> {
        pairwise(x, y, |x, y| x + y * scale)
    }

    fn multiply(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        pairwise(x, y, |x, y| x * y)
    }

    fn clamp(&self, x: &Tensor, [low, high]: [f32; 2]) -> Result<Tensor> {
        pairwise(x, x, |x, _| x.max(low).min(high))
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
        rms_norm(&self.kernels, x, weight, eps)
    }

    fn layer_norm(&self, x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
        let normed =
            read([x, weight, bias], |[x, weight, bias]| self.kernels.layer_norm(x, weight, bias, eps))?;
        shaped(normed, x, weight.elem_count())
    }

    fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        shaped(read([x], |[x]| self.kernels.activate(x, activation))?, x, x.dim(D::Minus1)?)
    }

    fn gated(&self, gate_up: &dyn Linear, x: &Tensor, gate: Gate) -> Result<Tensor> {
        let x = gate_up.apply(x)?;
        let width = x.dim(D::Minus1)? / 2;
        let gated = read([&x], |[x]| match gate {
            Gate::Plain(activation) => self.kernels.gated(x, width, activation),
            Gate::Clamped(Clamp { slope, limit }) => self.kernels.gated_clamped(x, width, slope, limit),
        })?;
        shaped(gated, &x, width)
    }

    fn weighted_sums(&self, parts: &[Tensor], terms: &[(f32, u32)], each: usize) -> Result<Tensor> {
        let width = parts[0].dim(1)?;
        let sums = read_all(parts, |parts| {
            let rows: Vec<_> = parts.iter().flat_map(|part| part.chunks_exact(width)).collect();
            let terms: Vec<_> = terms.iter().map(|&(weight, row)| (rows[row as usize], weight)).collect();
            self.kernels.weighted_sums(&terms, each, width)
        })?;
        Ok(Tensor::from_vec(sums, ((), width), &Device::Cpu)?)
    }

    fn each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.kernels.map(count, task);
    }
}

struct Packed {
    kernels: Rc<Kernels>,
    bits: ActivationBits,
    matrix: PackedMatrix,
    bias: Bias,
}

impl Packed {
    fn apply_in(&self, bits: ActivationBits, x: &Tensor) -> Result<Tensor> {
        let output = read([x], |[x]| self.kernels.linear_in(bits, x, &self.matrix, self.bias.as_deref()))?;
        shaped(output, x, self.matrix.rows())
    }
}

impl Linear for Packed {
    fn size(&self) -> usize {
        self.matrix.size()
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.apply_in(self.bits, x)
    }

    fn apply_precisely(&self, x: &Tensor) -> Result<Tensor> {
        self.apply_in(ActivationBits::Sixteen, x)
    }

    fn lookup(&self, tokens: &Tokens, first: usize) -> Result<Tensor> {
        let width = self.matrix.columns();
        let mut values = vec![0.0; tokens.ids.len() * width];
        for (row, target) in tokens.rows(first, self.matrix.rows()).zip(values.chunks_exact_mut(width)) {
            if let Some(row) = row {
                self.matrix.read_row(row, target);
            }
        }
        Ok(Tensor::from_vec(values, ((), width), &Device::Cpu)?)
    }
}

struct PackedUpdates {
    kernels: Rc<Kernels>,
    by_adapter: Vec<Vec<kernels::LowRank>>,
}

impl LowRank for PackedUpdates {
    fn add(&self, x: &Tensor, out: Tensor, rows: &AdapterRows) -> Result<Tensor> {
        let (groups, width) = (rows.groups(x.dim(0)?), out.dim(1)?);
        let groups =
            Vec::from_iter(groups.iter().map(|(adapter, rows)| (&self.by_adapter[*adapter][..], &rows[..])));
        read([x], |[x]| write(&out, |out| self.kernels.add_low_rank(x, out, width, &groups)))??;
        Ok(out)
    }
}

struct Cache {
    kernels: Rc<Kernels>,
    layers: Vec<kernels::KvCache>,
    shape: KvShape,
}

impl KvCache for Cache {
    fn copy_block(&mut self, source: BlockId, target: BlockId) -> Result<()> {
        self.layers.iter_mut().for_each(|layer| layer.copy_block(source.0 as usize, target.0 as usize));
        Ok(())
    }

    fn begin<'a>(&'a mut self, sequences: &'a [Sequence], ropes: &'a [Rotary]) -> Result<Box<dyn Pass + 'a>> {
        let split =
            |&Sequence { start, len, reach, blocks }| (kernels::Sequence { start, len, blocks }, reach);
        let (sequences, reaches) = sequences.iter().map(split).unzip();
        Ok(Box::new(Step { cache: self, sequences, reaches, ropes }))
    }
}

struct Step<'a> {
    cache: &'a mut Cache,
    sequences: Vec<kernels::Sequence<'a>>,
    reaches: Vec<usize>,
    ropes: &'a [Rotary<'a>],
}

impl Step<'_> {
    /// Calls a kernel on rows that begin with `heads` queries.
    fn call<T>(
        &mut self,
        (layer, heads): (usize, usize),
        rows: &Tensor,
        attention: &Attention,
        kernel: impl FnOnce(&Kernels, Arguments) -> T,
    ) -> Result<T> {
        let &Attention { scale, rope, qk_norm, eps, sinks, bias, queries_only, .. } = attention;
        ensure!(attention.soft_cap.is_none(), "the CPU kernels cannot cap attention's scores");
        let Cache { kernels, layers, shape } = self.cache;
        let tables = rope.map(|rope| self.ropes[rope].tables(&Device::Cpu, DType::F32)).transpose()?;
        let norm = |x: &Tensor, weight: &Tensor| rms_norm(kernels, x, weight, eps);
        let rows = attention.complete(rows, KvShape { heads, ..*shape }, tables, norm)?;
        let (angles, norms) =
            (tables.map(|t| (&t.cos, &t.sin)).unzip(), qk_norm.map(|[query, key]| (query, key)).unzip());
        let tensors = [Some(&rows), angles.0, angles.1, norms.0, norms.1, sinks, bias];
        read_optional(tensors, |[rows, cos, sin, query, key, sink_scores, bias]| {
            let (rotary, qk_norm) =
                (kernels::Rotary { cos, sin }, qk_norm.map(|_| kernels::QkNorm { query, key, eps }));
            let arguments = Arguments {
                rows,
                cache: &mut layers[layer],
                sequences: &self.sequences,
                reaches: &self.reaches,
                attention: kernels::Attention { heads, scale, window: shape.window, rotary, qk_norm },
                variant: kernels::Variant { sinks: sinks.map(|_| sink_scores), queries_only },
                bias,
            };
            kernel(kernels, arguments)
        })
    }
}

struct Arguments<'a> {
    rows: &'a [f32],
    cache: &'a mut kernels::KvCache,
    sequences: &'a [kernels::Sequence<'a>],
    reaches: &'a [usize],
    attention: kernels::Attention<'a>,
    variant: kernels::Variant<'a>,
    bias: &'a [f32],
}

impl Pass for Step<'_> {
    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: &Attention) -> Result<Tensor> {
        let KvShape { heads, head_dim, .. } = self.cache.shape;
        let mixed = self.call((layer, heads), qkv, attention, |kernels, given| {
            let Arguments { rows, cache, sequences, reaches, attention, variant, bias } = given;
            kernels.attend_biased(rows, cache, sequences, reaches, &attention, (variant, bias))
        })?;
        shaped(mixed, qkv, heads * head_dim)
    }

    fn store(&mut self, layer: usize, kv: &Tensor, attention: &Attention) -> Result<()> {
        self.call((layer, 0), kv, attention, |kernels, given| {
            kernels.write_cache(given.rows, given.cache, given.sequences, &given.attention)
        })
    }
}
