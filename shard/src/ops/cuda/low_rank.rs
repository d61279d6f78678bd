//! LoRA updates: `low_rank.cu` for few rows and for stacks of matrices, and cuBLAS for many rows.

use std::any::Any;
use std::rc::Rc;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use tengen_cuda::{Argument, Buffer, Gpu, Input, Kernel, Strided};

use super::rowwise::WARP;
use crate::ops::lora::Factors;
use crate::ops::{Adapted, AdapterRows, Linear, LowRank, Selection};

/// The kernels read a row's factors anew for each row, which above this many costs more than cuBLAS's launches.
const FEW_ROWS: usize = 256;
/// The size of the kernels' `Factors`.
const ENTRY_WORDS: usize = 10;

/// Where the kernels find the factors of each matrix and adapter. Its owner keeps those alive.
struct Table {
    words: Tensor,
    /// The adapters, and the base model.
    width: usize,
    largest_rank: usize,
}

impl Table {
    fn new(gpu: &Gpu, matrices: &[Option<&Factors>]) -> Result<Self> {
        let width = 1 + matrices.iter().flatten().map(|factors| factors.0.len()).max().unwrap_or(0);
        let (mut words, mut largest_rank) = (vec![[0; ENTRY_WORDS]; matrices.len() * width], 0);
        for (entries, factors) in words.chunks_exact_mut(width).zip(matrices) {
            for (entry, pair) in entries[1..].iter_mut().zip(factors.iter().flat_map(|factors| &factors.0)) {
                let Some([down, up]) = pair else { continue };
                let rank = down.dim(0)?;
                entry.copy_from_slice(
                    &[&Buffer::of(down)?.as_words()[..], &Buffer::of(up)?.as_words(), &[rank as u32, 0]]
                        .concat(),
                );
                largest_rank = largest_rank.max(rank);
            }
        }
        Ok(Self { words: Tensor::new(words.as_flattened(), gpu.device())?, width, largest_rank })
    }

    fn add(
        &self,
        gpu: &Gpu,
        [x, out]: [&Tensor; 2],
        adapters: Input,
        choices: Option<&Tensor>,
    ) -> Result<()> {
        const DOWN_WARPS: usize = 4;
        let ((rows, outputs), dtype) = (out.dims2()?, x.dtype());
        let hidden = gpu.tensor((rows, self.largest_rank), DType::F32)?;
        let arguments: &[&dyn Argument] = &[
            &[Strided::of(x)?, Strided::of(out)?, Strided::of(&hidden)?],
            &self.words,
            &adapters,
            &choices,
            &[rows / adapters.words(), rows / x.dim(0)?, self.width, x.dim(1)?, outputs],
            &(out.dtype() == DType::F32),
        ];
        let grid = [rows, self.largest_rank.div_ceil(DOWN_WARPS)];
        gpu.launch(Kernel { name: "low_rank_down", dtype, grid, threads: DOWN_WARPS * WARP }, arguments)?;
        let threads = outputs.next_multiple_of(WARP).min(256);
        gpu.launch(
            Kernel { name: "low_rank_up", dtype, grid: [rows, outputs.div_ceil(threads)], threads },
            arguments,
        )
    }
}

/// Those of one matrix.
pub struct Updates {
    gpu: Rc<Gpu>,
    factors: Factors,
    table: Table,
}

impl Updates {
    pub fn new(gpu: &Rc<Gpu>, factors: Factors) -> Result<Self> {
        Ok(Self { gpu: gpu.clone(), table: Table::new(gpu, &[Some(&factors)])?, factors })
    }
}

impl LowRank for Updates {
    fn add(&self, x: &Tensor, out: Tensor, rows: &AdapterRows) -> Result<Tensor> {
        let is_graph = self.gpu.bucket().is_some();
        match rows.staged {
            Some(adapters) if is_graph || adapters.words() <= FEW_ROWS && !rows.is_base() => {
                self.table.add(&self.gpu, [x, &out], adapters, None).map(|()| out)
            }
            _ => self.factors.add(x, out, rows),
        }
    }
}

/// Those of a stack of matrices.
pub struct StackedUpdates {
    table: Table,
    selection: Rc<Selection>,
}

impl StackedUpdates {
    /// `None` if no adapter changes any of them.
    pub fn of(gpu: &Gpu, linears: &[Box<dyn Linear>]) -> Result<Option<Self>> {
        let layers = Vec::from_iter(linears.iter().map(|linear| Adapted::of(&**linear)));
        let Some(first) = layers.iter().flatten().next() else { return Ok(None) };
        let factors = layers
            .iter()
            .map(|layer| Some(&(&*(*layer)?.updates as &dyn Any).downcast_ref::<Updates>()?.factors));
        Ok(Some(Self {
            table: Table::new(gpu, &Vec::from_iter(factors))?,
            selection: first.selection.clone(),
        }))
    }

    /// Adds to `out` in place. Without `choices`, a token's rows take the matrices in order.
    pub fn add(&self, gpu: &Gpu, x: &Tensor, out: &Tensor, choices: Option<&Tensor>) -> Result<()> {
        let adapters = self.selection.rows().staged.context("no adapters were staged")?;
        self.table.add(gpu, [x, out], adapters, choices)
    }
}
