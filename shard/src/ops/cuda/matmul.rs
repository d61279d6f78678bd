//! Linear layers: `matmul.cu` while reading the weights is the cost, and cuBLAS above that.

use std::any::Any;
use std::ops::Range;
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Tensor};
use tengen_cuda::{Argument, Buffer, Gpu, Kernel, Strided};
use tengen_kernels::{PANEL, SectionParts};

use super::Cuda;
use super::low_rank::StackedUpdates;
use super::panels::Panels;
use super::rowwise::{self, Function, PACK, Pointwise, WARP};
use crate::ops::{Adapted, Bias, ByHead, Gate, Linear, Ops, Tokens, Weights};

/// The most rows for our own kernel. Each 8 of them cost half as many loads again as the weights do.
const FEW_ROWS: usize = 16;
/// The same for quantized weights, which cuBLAS can take only once they have been written out and read again.
const FEW_ROWS_FOR_PANELS: usize = 64;
/// The weights that are widened at a time. They should stay in the second-level cache.
const TILE_WEIGHTS: usize = if cfg!(test) { 4096 } else { 1 << 24 };
const WARPS: usize = 8;
/// The inputs that a warp has in flight.
const ROUND: usize = 256;

pub struct Matrix {
    gpu: Rc<Gpu>,
    inputs: usize,
    /// Those of activations.
    dtype: DType,
    sections: Vec<Section>,
}

/// Neighbouring outputs whose weights are held alike.
struct Section {
    outputs: Range<usize>,
    held: Held,
    bias: Option<Tensor>,
}

enum Held {
    Floats(Tensor),
    Panels(Box<Panels>),
}

impl Matrix {
    pub fn new(cuda: &Cuda, parts: &[Weights], bias: Bias) -> Result<Self> {
        let mut matrix = Self { gpu: cuda.gpu.clone(), inputs: 0, dtype: cuda.dtype(), sections: Vec::new() };
        for parts in SectionParts::all(parts) {
            let (first, (rows, inputs)) = (matrix.height(), parts.size());
            let outputs = first..first + rows;
            let bias =
                bias.as_ref().map(|bias| cuda.tensor(bias[outputs.clone()].to_vec(), &[rows])).transpose()?;
            let held = match parts {
                SectionParts::Floats(parts) => {
                    let parts = Vec::from_iter(parts.into_iter().map(Weights::Floats));
                    Held::Floats(cuda.portable.dense(&parts, None)?.weight)
                }
                SectionParts::Coded(parts) => {
                    Held::Panels(Box::new(Panels::upload(cuda, &parts, bias.clone())?))
                }
            };
            matrix.inputs = inputs;
            matrix.sections.push(Section { outputs, held, bias });
        }
        Ok(matrix)
    }

    /// Of an adapted layer, the base.
    pub fn of(linear: &dyn Linear) -> Result<&Self> {
        let linear = Adapted::of(linear).map_or(linear, |adapted| &*adapted.base);
        (linear as &dyn Any).downcast_ref().context("the layer was loaded by another back end")
    }

    fn height(&self) -> usize {
        self.sections.last().map_or(0, |section| section.outputs.end)
    }

    pub fn multiply(&self, x: &Tensor, gate: Option<Gate>) -> Result<Tensor> {
        let (gpu, rows) = (&*self.gpu, x.dim(0)?);
        // Only the vision tower has any other.
        let x = &if x.stride()[1] == 1 { x.clone() } else { x.contiguous()? };
        let most = |section: &Section| if section.is_floats() { FEW_ROWS } else { FEW_ROWS_FOR_PANELS };
        if self.sections.iter().all(|section| rows <= most(section)) {
            return self.product(x, gate, Tiling { crowded: false, ..Tiling::even(rows, 1) }, &[], x.dtype());
        }
        let whole = gpu.tensor((rows, self.height()), x.dtype())?;
        for Section { outputs, held, bias } in &self.sections {
            let out = whole.narrow(1, outputs.start, outputs.len())?;
            match held {
                Held::Floats(weight) => gpu.gemm(x, weight, &out)?,
                Held::Panels(panels) => {
                    let height =
                        (TILE_WEIGHTS / self.inputs).max(1).next_multiple_of(PANEL).min(outputs.len());
                    let room = gpu.tensor((height, self.inputs), x.dtype())?;
                    for first in (0..outputs.len()).step_by(height) {
                        let count = height.min(outputs.len() - first);
                        let tile = room.narrow(0, 0, count)?;
                        panels.widen(gpu, &tile, None, first)?;
                        gpu.gemm(x, &tile, &out.narrow(1, first, count)?)?;
                    }
                }
            }
            if let Some(bias) = bias {
                Pointwise { adds: true, ..Pointwise::of(&out, Some(&bias.broadcast_as(out.shape())?)) }
                    .write_to(gpu, &out)?;
            }
        }
        self.gated(whole, gate)
    }

    pub fn gated(&self, out: Tensor, gate: Option<Gate>) -> Result<Tensor> {
        let Some(gate) = gate else { return Ok(out) };
        let halves = out.chunk(2, 1)?;
        Pointwise { function: gate.into(), ..Pointwise::of(&halves[0], Some(&halves[1])) }.run(&self.gpu)
    }

    /// With a stack's table for each section, this matrix only gives the shape of those in it.
    fn product(
        &self,
        x: &Tensor,
        gate: Option<Gate>,
        tiling: Tiling,
        tables: &[Tensor],
        dtype: DType,
    ) -> Result<Tensor> {
        ensure!(x.dim(1)? == self.inputs, "{:?} does not fit a matrix of {} inputs", x.shape(), self.inputs);
        if let ([section], Some(_)) = (&self.sections[..], gate)
            && section.is_floats()
        {
            let out = self.gpu.tensor((tiling.rows, self.height() / 2), dtype)?;
            section.launch(&self.gpu, [x, &out], gate, tiling, tables.first())?;
            return Ok(out);
        }
        let whole = self.gpu.tensor((tiling.rows, self.height()), dtype)?;
        for (index, section) in self.sections.iter().enumerate() {
            let out = whole.narrow(1, section.outputs.start, section.outputs.len())?;
            section.launch(&self.gpu, [x, &out], None, tiling, tables.get(index))?;
        }
        self.gated(whole, gate)
    }
}

impl Section {
    fn is_floats(&self) -> bool {
        matches!(self.held, Held::Floats(_))
    }

    fn launch(
        &self,
        gpu: &Gpu,
        [x, out]: [&Tensor; 2],
        gate: Option<Gate>,
        tiling: Tiling,
        stack: Option<&Tensor>,
    ) -> Result<()> {
        let (inputs, matrices) = (x.dim(1)?, [Strided::of(x)?, Strided::of(out)?]);
        let aligned = matrices[0].is_aligned() && inputs.is_multiple_of(PACK);
        let (names, matrix): (_, &dyn Argument) = match &self.held {
            Held::Floats(weight) => (
                if aligned {
                    ["matmul_8", "matmul_32"]
                } else {
                    ["matmul_8_unaligned", "matmul_32_unaligned"]
                },
                &[Some(weight), self.bias.as_ref()],
            ),
            Held::Panels(panels) => (["matmul_8_panels", "matmul_32_panels"], &panels.fields),
        };
        // With many rows there are blocks enough, and warps that share their inputs read them once.
        let splits = if tiling.crowded { 1 } else { (inputs / ROUND).next_power_of_two().min(WARPS) };
        let strips = self.outputs.len().div_ceil(16);
        let in_block = strips.min(WARPS / splits);
        let (name, grid) =
            (names[usize::from(tiling.tile_rows > 8)], [tiling.tiles, strips.div_ceil(in_block)]);
        gpu.launch(
            Kernel { name, dtype: x.dtype(), grid, threads: in_block * splits * WARP },
            &[
                &matrices,
                matrix,
                &stack,
                &tiling.sorted.map_or([None; 2], |sorted| sorted.each_ref().map(Some)),
                &[tiling.rows, tiling.group, inputs, out.dim(1)?, splits],
                &[gate.is_some(), out.dtype() == DType::F32],
                &gate.map_or(Function::Identity, Function::from),
            ],
        )
    }

    /// Its entry in a stack's table.
    fn words(&self) -> Result<Vec<u32>> {
        Ok(match &self.held {
            Held::Floats(weight) => {
                let bias = self.bias.as_ref().map(Buffer::of).transpose()?.unwrap_or_default();
                [Buffer::of(weight)?.as_words(), bias.as_words()].concat()
            }
            Held::Panels(panels) => panels.fields.into(),
        })
    }
}

impl Linear for Matrix {
    fn size(&self) -> usize {
        let tensors = self.sections.iter().map(|section| match &section.held {
            Held::Floats(weight) => weight,
            Held::Panels(panels) => &panels.words,
        });
        tensors.map(|tensor| tensor.elem_count() * tensor.dtype().size_in_bytes()).sum()
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.multiply(x, None)
    }

    fn apply_unrounded(&self, x: &Tensor) -> Result<Tensor> {
        self.product(x, None, Tiling::even(x.dim(0)?, 1), &[], DType::F32)
    }

    fn lookup(&self, tokens: &Tokens, first: usize) -> Result<Tensor> {
        let ids = tokens.staged.context("no tokens were staged")?;
        ensure!(self.sections.len() == 1, "a table of embeddings must be held in one form");
        match &self.sections[0].held {
            Held::Floats(weight) => rowwise::lookup(&self.gpu, weight, ids, first),
            Held::Panels(panels) => {
                let out = self.gpu.tensor((ids.words(), self.inputs), self.dtype)?;
                panels.widen(&self.gpu, &out, Some(ids), first)?;
                Ok(out)
            }
        }
    }
}

/// How the rows of a product are cut into tiles, each of which takes one matrix.
#[derive(Clone, Copy)]
pub struct Tiling<'a> {
    pub rows: usize,
    /// See `MatmulParams`.
    pub group: usize,
    pub tile_rows: usize,
    pub tiles: usize,
    pub crowded: bool,
    /// The experts' tiles and the order of their rows.
    pub sorted: Option<&'a [Tensor; 2]>,
    /// The expert of each row.
    pub choices: Option<&'a Tensor>,
}

impl Tiling<'_> {
    /// The rows take turns with `matrices`.
    pub fn even(rows: usize, matrices: usize) -> Self {
        let each = rows.div_ceil(matrices);
        let tile_rows = if each <= 8 { 8 } else { 32 };
        let tiles = each.div_ceil(tile_rows) * matrices;
        Self {
            rows,
            group: matrices,
            tile_rows,
            tiles,
            crowded: each > FEW_ROWS,
            sorted: None,
            choices: None,
        }
    }
}

/// Matrices of one shape, which a kernel finds through a table.
pub struct Stack {
    linears: Vec<Box<dyn Linear>>,
    /// One for each section.
    tables: Vec<Tensor>,
    updates: Option<StackedUpdates>,
}

impl Stack {
    pub fn new(gpu: &Gpu, linears: Vec<Box<dyn Linear>>) -> Result<Self> {
        let shape = |matrix: &Matrix| {
            Vec::from_iter(
                matrix.sections.iter().map(|section| (section.outputs.clone(), section.is_floats())),
            )
        };
        let first = shape(Matrix::of(&*linears[0])?);
        let mut tables = vec![Vec::new(); first.len()];
        for linear in &linears {
            let matrix = Matrix::of(&**linear)?;
            ensure!(
                shape(matrix) == first,
                "only some of a layer's experts are quantized, which on a GPU needs --disable-custom-kernels"
            );
            for (table, section) in tables.iter_mut().zip(&matrix.sections) {
                table.extend(section.words()?);
            }
        }
        let tables = tables.into_iter().map(|words| Tensor::new(words, gpu.device()));
        Ok(Self {
            tables: tables.collect::<Result<_, _>>()?,
            updates: StackedUpdates::of(gpu, &linears)?,
            linears,
        })
    }

    pub fn multiply(&self, x: &Tensor, gate: Option<Gate>, tiling: Tiling) -> Result<Tensor> {
        let first = Matrix::of(&*self.linears[0])?;
        let product = |gate| first.product(x, gate, tiling, &self.tables, x.dtype());
        let Some(updates) = &self.updates else { return product(gate) };
        let out = product(None)?;
        updates.add(&first.gpu, x, &out, tiling.choices)?;
        first.gated(out, gate)
    }
}

impl ByHead for Stack {
    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.multiply(x, None, Tiling::even(x.dim(0)?, self.linears.len()))
    }
}
