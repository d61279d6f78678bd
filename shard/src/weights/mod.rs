//! Loads slices of a checkpoint into the form that the operations want. Knows no model.

mod array;
mod checkpoint;
mod coded;
mod gguf;
mod lora;
mod mxfp4;
mod packed;
mod quantized;
mod safetensors;
mod slice;
#[cfg(test)]
mod tests;

use std::cell::Cell;
use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;
use tengen_kernels::{Element, Format, Quantizer, Rows, Weights};
use tengen_model::ModelFolder;

pub use self::checkpoint::Checkpoint;
pub use self::lora::{Adapters, Region};
use self::slice::Read;
pub use self::slice::Slice;
use crate::budget::Budget;
use crate::config::{Config, Prequantized, supported};
use crate::elements;
use crate::ops::{Bias, Linear, Ops};

/// Reads the headers of a model's files.
pub fn open(model: ModelFolder, config: &Config) -> Result<Checkpoint> {
    if model.is_gguf() {
        return Ok(model.with_gguf(|gguf| gguf::open(&gguf, config))?);
    }
    open_safetensors(model, config.prequantized.as_ref())
}

pub fn open_safetensors(model: ModelFolder, prequantized: Option<&Prequantized>) -> Result<Checkpoint> {
    let tensors = safetensors::tensors(&model.weights(&supported())?)?;
    quantized::checkpoint(tensors, &prequantized.cloned().unwrap_or_default())
}

/// Some rows of a stored layer that has `outputs` in all.
pub struct Part {
    pub layer: String,
    pub outputs: usize,
    pub rows: Range<usize>,
}

#[derive(Clone, Copy)]
pub struct Loader<'a> {
    pub checkpoint: &'a Checkpoint,
    pub ops: &'a dyn Ops,
    /// What matrices are converted to, if anything.
    pub element: Option<Element>,
    /// How floats are quantized, if they are.
    pub budget: Option<Budget>,
    /// Counts the bytes of the matrices that are loaded.
    pub held: &'a Cell<u64>,
    pub adapters: Option<&'a Adapters>,
}

impl<'a> Loader<'a> {
    /// It holds weights as they are stored, and has no adapters.
    pub fn new(checkpoint: &'a Checkpoint, ops: &'a dyn Ops, held: &'a Cell<u64>) -> Self {
        Self { checkpoint, ops, element: None, budget: None, held, adapters: None }
    }

    /// For layers that may be stored in other shapes than adapters know. Pass them to [`Self::adapt`].
    pub fn unadapted(&self) -> Self {
        Self { adapters: None, ..*self }
    }

    /// Adds the adapters' changes to a layer whose matrix is `regions`, stacked.
    pub fn adapt(
        &self,
        base: Box<dyn Linear>,
        regions: impl IntoIterator<Item = Region>,
    ) -> Result<Box<dyn Linear>> {
        match self.adapters {
            Some(adapters) => adapters.adapt(self.ops, base, &Vec::from_iter(regions)),
            None => Ok(base),
        }
    }

    /// For small matrices on which much depends.
    pub fn unquantized(&self) -> Self {
        Self { budget: None, ..*self }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.checkpoint.contains(name)
    }

    pub fn values(&self, name: &str, count: usize) -> Result<Vec<f32>> {
        self.checkpoint.values(name, count)
    }

    /// A small tensor, in the type of activations.
    pub fn tensor(&self, name: &str, shape: &[usize]) -> Result<Tensor> {
        self.ops.tensor(self.values(name, shape.iter().product())?, shape)
    }

    /// A whole layer, never quantized, with its bias if it has one.
    pub fn linear(&self, layer: &str, outputs: usize, inputs: usize) -> Result<Box<dyn Linear>> {
        let biased = self.contains(&format!("{layer}.bias"));
        self.unquantized().whole(layer, (outputs, inputs), biased)
    }

    /// A layer of which every rank has all.
    pub fn whole(
        &self,
        layer: &str,
        (outputs, inputs): (usize, usize),
        biased: bool,
    ) -> Result<Box<dyn Linear>> {
        self.row_parallel(layer, outputs, (inputs, 0..inputs), biased)
    }

    /// A layer of which this rank computes some outputs: those of `parts`, stacked.
    pub fn column_parallel(&self, parts: &[Part], inputs: usize, biased: bool) -> Result<Box<dyn Linear>> {
        self.stack(inputs, biased, |suffix, columns| {
            let slice = |Part { layer, outputs, rows }: &Part| {
                Ok(self
                    .checkpoint
                    .matrix(&format!("{layer}.{suffix}"), *outputs, columns)?
                    .rows(rows.clone()))
            };
            parts.iter().map(slice).collect()
        })
    }

    /// The rows that `pick` takes from a stored layer, stacked.
    pub fn picked(
        &self,
        layer: &str,
        (outputs, inputs): (usize, usize),
        biased: bool,
        pick: impl Fn(Slice<'a>) -> Vec<Slice<'a>>,
    ) -> Result<Box<dyn Linear>> {
        self.stack(inputs, biased, |suffix, columns| {
            self.checkpoint.matrix(&format!("{layer}.{suffix}"), outputs, columns).map(&pick)
        })
    }

    /// `rows` gives the slices of the weight or of the bias, from its suffix and its width.
    fn stack(
        &self,
        inputs: usize,
        biased: bool,
        rows: impl Fn(&str, usize) -> Result<Vec<Slice<'a>>>,
    ) -> Result<Box<dyn Linear>> {
        let bias = || rows("bias", 1)?.into_iter().map(Slice::values).collect::<Result<Vec<_>>>();
        self.pack(&rows("weight", inputs)?, biased.then(bias).transpose()?.map(|parts| parts.concat()))
    }

    /// A layer of which this rank reads some inputs. The ranks' results are summed, so only one adds the bias.
    pub fn row_parallel(
        &self,
        layer: &str,
        outputs: usize,
        (inputs, columns): (usize, Range<usize>),
        adds_bias: bool,
    ) -> Result<Box<dyn Linear>> {
        let weights = self.checkpoint.matrix(&format!("{layer}.weight"), outputs, inputs)?.columns(columns);
        let bias = adds_bias.then(|| self.values(&format!("{layer}.bias"), outputs)).transpose()?;
        self.pack(&[weights], bias)
    }

    /// Stacks slices of equal width into one layer.
    pub fn pack(&self, parts: &[Slice], bias: Bias) -> Result<Box<dyn Linear>> {
        let reads = parts.iter().map(|part| part.read()).collect::<Result<Vec<_>>>()?;
        let weights =
            parts.iter().zip(&reads).map(|(part, read)| (read.weights(), self.format(part, part.width)));
        let linear = self.pack_weights(weights.collect(), bias)?;
        parts.iter().zip(&reads).try_for_each(|(part, read)| read.check(part.name))?;
        self.adapt(linear, parts.iter().map(|part| part.region()))
    }

    /// Stacks layers that are stored as `[inputs, outputs]`. The outputs of each are those of `interleaved`
    /// layers, taking turns, and these are stacked too.
    pub fn pack_transposed(
        &self,
        slices: &[Slice],
        interleaved: usize,
        bias: Bias,
    ) -> Result<Box<dyn Linear>> {
        let transposes = slices.iter().map(|slice| slice.transposed()).collect::<Result<Vec<_>>>()?;
        let parts = slices.iter().zip(&transposes).flat_map(|(slice, (bytes, all))| {
            (0..interleaved).map(|first| {
                let bytes = &bytes[first * all.columns * all.element.size()..];
                let view =
                    Rows { bytes, rows: all.rows / interleaved, stride: interleaved * all.columns, ..*all };
                (Weights::Floats(view), self.format(slice, slice.height()))
            })
        });
        self.pack_weights(parts.collect(), bias)
    }

    fn format(&self, slice: &Slice, inputs: usize) -> Option<Format> {
        self.budget.map(|budget| budget.format(slice.role, inputs))
    }

    /// Floats are quantized if they come with a format, and otherwise converted if they must be.
    fn pack_weights(&self, parts: Vec<(Weights, Option<Format>)>, bias: Bias) -> Result<Box<dyn Linear>> {
        enum Form<'a> {
            Same(Weights<'a>),
            Quantized(Quantizer<'a>),
            Converted(Read),
        }
        let parts = Vec::from_iter(parts.into_iter().map(|part| match (part, self.element) {
            ((Weights::Floats(view), Some(format)), _) => Form::Quantized(Quantizer::new(view, format)),
            ((Weights::Floats(view), None), Some(element)) if element != view.element => Form::Converted(
                Read::copied(elements::convert(&view, element), element, view.rows, view.columns),
            ),
            ((weights, _), _) => Form::Same(weights),
        }));
        let weights = parts.iter().map(|part| match part {
            Form::Same(weights) => *weights,
            Form::Quantized(quantizer) => Weights::Coded(quantizer),
            Form::Converted(read) => read.weights(),
        });
        let linear = self.ops.linear(&Vec::from_iter(weights), bias)?;
        self.held.update(|held| held + linear.size() as u64);
        Ok(linear)
    }
}
