//! Recognises the quantized layers among safetensors, by the tensors that each is made of.
//!
//! Going by the tensors needs no reading of the configs' lists of what was left out, and follows
//! checkpoints whose layers differ in their bits.

use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use safetensors::Dtype;
use tengen_kernels::Codes;

use super::checkpoint::{Checkpoint, Source, Stored};
use super::mxfp4;
use super::packed::{Packed, Packing, Zeros};
use super::safetensors::Tensor;
use crate::config::Prequantized;

/// Scales of activations and of the KV cache, which are never quantized here, and sizes that are known anyway.
const UNNEEDED: [&str; 14] = [
    "input_scale",
    "input_scale_ub",
    "input_zero_point",
    "activation_scale",
    "output_scale",
    "output_zero_point",
    "q_scale",
    "k_scale",
    "v_scale",
    "kv_scale",
    "prob_scale",
    "k_zero_point",
    "v_zero_point",
    "weight_shape",
];

struct Layers<'a> {
    tensors: HashMap<String, Tensor>,
    declared: &'a Prequantized,
    checkpoint: Checkpoint,
}

pub fn checkpoint(tensors: HashMap<String, Tensor>, declared: &Prequantized) -> Result<Checkpoint> {
    let mut names = Vec::from_iter(tensors.keys().cloned());
    names.sort_unstable();
    let mut layers = Layers { tensors, declared, checkpoint: Checkpoint::default() };
    for name in &names {
        layers
            .recognise(name)
            .with_context(|| format!("`{name}` is not quantized in a way that is supported"))?;
    }
    let Layers { tensors, mut checkpoint, .. } = layers;
    let is_unneeded = |name: &str| {
        UNNEEDED.iter().any(|end| name.strip_suffix(end).is_some_and(|rest| rest.ends_with(['.', '_'])))
    };
    for (name, tensor) in tensors.into_iter().filter(|(name, _)| !is_unneeded(name)) {
        checkpoint.insert(name, tensor.stored());
    }
    Ok(checkpoint)
}

fn matrix(tensor: &Tensor, dtype: Dtype) -> Result<[usize; 2]> {
    ensure!(tensor.dtype == dtype, "a tensor of it is {:?} and not {dtype:?}", tensor.dtype);
    let sizes = <[usize; 2]>::try_from(&tensor.shape[..]).ok().filter(|sizes| !sizes.contains(&0));
    sizes.with_context(|| format!("a tensor of it has the shape {:?}", tensor.shape))
}

fn integer_codes(bits: usize) -> Result<Codes> {
    Ok(match bits {
        2..=4 => Codes::Int4,
        5 => Codes::Int5,
        6 => Codes::Int6,
        7 | 8 => Codes::Int8,
        _ => bail!("its weights have {bits} bits"),
    })
}

impl Layers<'_> {
    fn take(&mut self, name: &str) -> Result<Tensor> {
        self.tensors.remove(name).with_context(|| format!("the weights lack `{name}`"))
    }

    fn insert(&mut self, name: String, packed: Packed) {
        let shape = vec![packed.rows, packed.columns];
        self.checkpoint.insert(name, Stored::new(Source::Coded(Rc::new(packed)), shape));
    }

    fn recognise(&mut self, name: &str) -> Result<()> {
        let scale = ["_scale_inv", "_scale"].map(|end| format!("{name}{end}"));
        let scale = scale.into_iter().find(|scale| self.tensors.contains_key(scale));
        let is_bytes =
            |tensor: &Tensor| matches!(tensor.dtype, Dtype::I8 | Dtype::F8_E4M3) && tensor.shape.len() > 1;
        if let Some(layer) = name.strip_suffix(".qweight") {
            let packed = self.awq_or_gptq(layer)?;
            self.insert(format!("{layer}.weight"), packed);
        } else if let Some(weight) = name.strip_suffix("_packed") {
            let packed = self.compressed(weight)?;
            self.insert(weight.into(), packed);
        } else if let Some(stack) = name.strip_suffix("_blocks").filter(|stack| stack.ends_with("_proj")) {
            self.gpt_oss(stack)?;
        } else if let Some(scale) = scale.filter(|_| self.tensors.get(name).is_some_and(is_bytes)) {
            let packed = self.bytes(name, &scale)?;
            self.insert(name.into(), packed);
        }
        Ok(())
    }

    /// The size of the pieces of which `count` cover `total`. Only the config can tell a last one that is short.
    fn piece(&self, total: usize, count: usize) -> Result<usize> {
        ensure!((1..=total).contains(&count), "it has {count} scales for {total} weights");
        let declared = self.declared.group_sizes.iter().copied().find(|size| total.div_ceil(*size) == count);
        let even = total.is_multiple_of(count).then_some(total / count);
        declared
            .filter(|_| count < total)
            .or(even)
            .with_context(|| format!("its {count} scales do not divide {total} weights"))
    }

    /// Codes in rows, with a scale for the tensor, for each row, group or block. The rows may be several experts'.
    fn by_rows(
        &self,
        codes: Tensor,
        scales: Tensor,
        (kind, bits): (Codes, usize),
        columns: usize,
    ) -> Result<Packed> {
        let (height, stacked) = (codes.shape[codes.shape.len() - 2], &codes.shape[..codes.shape.len() - 2]);
        let (matrices, count) = (stacked.iter().product::<usize>(), scales.shape.iter().product::<usize>());
        ensure!(
            height > 0 && matrices > 0 && count > 0 && count.is_multiple_of(matrices),
            "its scales have the shape {:?}",
            scales.shape
        );
        let spans =
            scales.shape.last().copied().filter(|_| scales.shape.len() == codes.shape.len()).unwrap_or(1);
        let block = [self.piece(height, count / matrices / spans)?, self.piece(columns, spans)?];
        ensure!((count / matrices).is_multiple_of(spans), "its scales have the shape {:?}", scales.shape);
        let packing =
            Packing::Rows { bytes: codes.array.bytes / (matrices * height), height, block_rows: block[0] };
        Packed::new(codes, scales, packing, (kind, bits), [matrices * height, columns], block[1])
    }

    /// FP8, and the weights of W8A8.
    fn bytes(&mut self, name: &str, scale: &str) -> Result<Packed> {
        let (codes, scales) = (self.take(name)?, self.take(scale)?);
        let (kind, columns) = (
            if codes.dtype == Dtype::I8 { Codes::Int8 } else { Codes::Fp8 },
            codes.shape[codes.shape.len() - 1],
        );
        let mut packed = self.by_rows(codes, scales, (kind, 8), columns)?;
        packed.signed = true;
        self.with_extras(name, packed)
    }

    /// compressed-tensors' packed integers, and its MXFP4.
    fn compressed(&mut self, weight: &str) -> Result<Packed> {
        let (codes, scales) =
            (self.take(&format!("{weight}_packed"))?, self.take(&format!("{weight}_scale"))?);
        if codes.dtype == Dtype::U8 {
            ensure!(scales.is_exponents(), "it is NVFP4");
            let columns = 2 * matrix(&codes, Dtype::U8)?[1];
            return self.by_rows(codes, scales, (mxfp4::FORMAT.codes, 4), columns);
        }
        let [_, words] = matrix(&codes, Dtype::I32)?;
        let columns =
            self.take(&format!("{weight}_shape"))?.integers()?.pop().context("its shape is empty")?;
        let bits = self.declared.widths.iter().copied().chain([4, 8]);
        let bits = bits.filter(|bits| columns.saturating_mul(*bits).div_ceil(32) == words).max();
        let bits = bits.with_context(|| format!("{words} words cannot hold its rows of {columns}"))?;
        let packed = self.by_rows(codes, scales, (integer_codes(bits)?, bits), columns)?;
        self.with_extras(weight, packed)
    }

    /// Adds compressed-tensors' zero points and act-order.
    fn with_extras(&mut self, weight: &str, mut packed: Packed) -> Result<Packed> {
        let zeros =
            self.tensors.remove(&format!("{weight}_zero_point")).filter(|_| packed.kind != Codes::Fp8);
        if let Some(zeros) = zeros {
            let (kind, bytes) = match zeros.dtype {
                Dtype::I8 => (Zeros::Bytes, packed.scales.shape.iter().product()),
                _ => (Zeros::Columns, 4 * (packed.rows * packed.bits).div_ceil(32) * packed.spans()),
            };
            ensure!(zeros.array.bytes == bytes, "its zero points have the shape {:?}", zeros.shape);
            packed.zeros = Some((zeros.array, kind));
        }
        self.with_order(&format!("{weight}_g_idx"), packed)
    }

    fn with_order(&mut self, name: &str, mut packed: Packed) -> Result<Packed> {
        if let Some(order) = self.tensors.remove(name).filter(|order| order.array.bytes > 0) {
            ensure!(order.shape == [packed.columns], "its g_idx has the shape {:?}", order.shape);
            packed.order = Some(order);
        }
        Ok(packed)
    }

    /// Both store `[inputs, outputs]`. GPTQ packs neighbouring inputs into a word, and AWQ outputs.
    fn awq_or_gptq(&mut self, layer: &str) -> Result<Packed> {
        let name = |end: &str| format!("{layer}.{end}");
        let (codes, scales, zeros) =
            (self.take(&name("qweight"))?, self.take(&name("scales"))?, self.take(&name("qzeros"))?);
        let ([height, words], [spans, rows]) = (matrix(&codes, Dtype::I32)?, matrix(&scales, scales.dtype)?);
        let [zero_rows, zero_words] = matrix(&zeros, Dtype::I32)?;
        let (bits, is_awq) = (zero_words * 32 / rows, words != rows);
        let kind = integer_codes(bits)?;
        ensure!(
            zero_rows == spans && (!is_awq || bits == 4 && words * 8 == rows),
            "its shapes are {:?}, {:?} and {:?}",
            codes.shape,
            scales.shape,
            zeros.shape
        );
        let (packing, columns, zeros_kind) = match is_awq {
            true => (Packing::Awq, height, Zeros::Awq),
            false => {
                (Packing::Gptq, height * 32 / bits, Zeros::Gptq { less_one: !self.declared.exact_zeros })
            }
        };
        let mut packed =
            Packed::new(codes, scales, packing, (kind, bits), [rows, columns], self.piece(columns, spans)?)?;
        packed.zeros = Some((zeros.array, zeros_kind));
        // AutoGPTQ gives a bias of zeros to each layer that had none.
        if let Some(bias) = self.tensors.get(&name("bias")).filter(|_| !is_awq)
            && bias.array.map_all()?.iter().all(|byte| *byte == 0)
        {
            let bias = self.take(&name("bias"))?;
            self.checkpoint.insert(name("bias"), bias.stored().passed_over());
        }
        self.with_order(&name("g_idx"), packed)
    }

    /// MXFP4 stacks of `[experts, outputs, groups, 16]`, in which gate and up outputs take turns.
    fn gpt_oss(&mut self, stack: &str) -> Result<()> {
        let (mut codes, scales) =
            (self.take(&format!("{stack}_blocks"))?, self.take(&format!("{stack}_scales"))?);
        let (&[experts, outputs, groups, 16], Dtype::U8) = (&codes.shape[..], codes.dtype) else {
            bail!("it is {:?} of {:?}", codes.shape, codes.dtype)
        };
        ensure!(scales.is_exponents() && scales.shape == codes.shape[..3], "its scales do not fit it");
        ensure!(experts <= u16::MAX.into(), "it has {experts} experts");
        codes.shape = vec![experts, outputs, 16 * groups];
        let packed = self.by_rows(codes, scales, (mxfp4::FORMAT.codes, 4), 32 * groups)?;
        let weights = Stored::new(Source::Coded(Rc::new(packed)), vec![experts * outputs, 32 * groups]);
        let bias = self.take(&format!("{stack}_bias"))?.stored().flattened()?;
        let (path, kind) = stack.rsplit_once('.').context("it is in no layer")?;
        let kinds = if kind == "gate_up_proj" { vec!["gate_proj", "up_proj"] } else { vec![kind] };
        for (turn, kind) in kinds.iter().enumerate() {
            for (ending, stored) in [("weight", &weights), ("bias", &bias)] {
                for (expert, own) in stored.unstacked(experts, (turn, kinds.len()))?.enumerate() {
                    self.checkpoint.insert(format!("{path}.{expert}.{kind}.{ending}"), own);
                }
            }
        }
        Ok(())
    }
}
