//! Loads slices of a checkpoint into the form that the operations want. Knows no model.
//!
//! A slice is mapped only while it is being read, so the files never stay resident.

mod checkpoint;

use std::fs::File;
use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::Tensor;
use memmap2::{Mmap, MmapOptions};
use tengen_kernels::Element;

pub use self::checkpoint::Checkpoint;
use crate::elements;
use crate::ops::{Bias, Linear, Ops, Quantization, Rows};

/// A rectangle of a stored matrix, not yet read.
#[derive(Clone, Copy)]
pub struct Slice<'a> {
    file: &'a File,
    offset: u64,
    pub element: Element,
    rows: usize,
    columns: usize,
    stride: usize,
}

impl Slice<'_> {
    pub fn rows(self, range: Range<usize>) -> Self {
        Self { offset: self.offset + self.bytes(range.start * self.stride) as u64, rows: range.len(), ..self }
    }

    pub fn columns(self, range: Range<usize>) -> Self {
        Self { offset: self.offset + self.bytes(range.start) as u64, columns: range.len(), ..self }
    }

    /// The even rows, and the odd ones.
    pub fn alternate_rows(self) -> [Self; 2] {
        [0, 1].map(|first| Self { stride: 2 * self.stride, ..self.rows(first..first + self.rows / 2) })
    }

    pub fn values(self) -> Result<Vec<f32>> {
        Ok(elements::values(&self.view(&self.map()?)).collect())
    }

    pub fn same_values(self, other: Self) -> Result<bool> {
        let (ours, theirs) = (self.map()?, other.map()?);
        let same_bytes =
            elements::contiguous(&self.view(&ours)) == elements::contiguous(&other.view(&theirs));
        Ok(self.element == other.element && same_bytes)
    }

    fn bytes(self, count: usize) -> usize {
        count * self.element.size()
    }

    fn map(self) -> Result<Mmap> {
        let length = self.bytes(self.rows.saturating_sub(1) * self.stride + self.columns);
        // SAFETY: the range was checked against the file's size, and any bytes are valid weights. A file
        // that is cut while it is being loaded ends the process, which is all that an error would do.
        let mapped = unsafe { MmapOptions::new().offset(self.offset).len(length).populate().map(self.file) };
        mapped.context("cannot map the weights")
    }

    fn view(self, bytes: &[u8]) -> Rows<'_> {
        Rows { bytes, element: self.element, rows: self.rows, columns: self.columns, stride: self.stride }
    }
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
    pub quantization: Quantization,
}

impl<'a> Loader<'a> {
    /// For small matrices on which much depends.
    pub fn unquantized(&self) -> Self {
        Self { quantization: Quantization::None, ..*self }
    }

    pub fn contains(&self, name: &str) -> bool {
        self.checkpoint.contains(name)
    }

    pub fn values(&self, name: &str, count: usize) -> Result<Vec<f32>> {
        self.checkpoint.matrix(name, 1, count)?.values()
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
        let maps = parts.iter().map(|part| part.map()).collect::<Result<Vec<_>>>()?;
        self.pack_views(parts.iter().zip(&maps).map(|(part, map)| part.view(map)).collect(), bias)
    }

    /// A layer that is stored as `[inputs, outputs]`. Its outputs are those of `interleaved` layers, taking
    /// turns, and these are stacked.
    pub fn pack_transposed(&self, slice: Slice, interleaved: usize, bias: Bias) -> Result<Box<dyn Linear>> {
        let bytes = elements::transposed(&slice.view(&slice.map()?));
        let (element, rows, columns) = (slice.element, slice.columns / interleaved, slice.rows);
        let view = |first: usize| Rows {
            bytes: &bytes[slice.bytes(first * columns)..],
            element,
            rows,
            columns,
            stride: interleaved * columns,
        };
        self.pack_views((0..interleaved).map(view).collect(), bias)
    }

    fn pack_views(&self, views: Vec<Rows>, bias: Bias) -> Result<Box<dyn Linear>> {
        let Some(element) = self.element.filter(|wanted| views.iter().any(|part| part.element != *wanted))
        else {
            return self.ops.linear(&views, bias, self.quantization);
        };
        let converted: Vec<_> = views.iter().map(|view| elements::convert(view, element)).collect();
        let views = views.iter().zip(&converted).map(|(view, bytes)| Rows {
            bytes,
            element,
            stride: view.columns,
            ..*view
        });
        self.ops.linear(&Vec::from_iter(views), bias, self.quantization)
    }
}
