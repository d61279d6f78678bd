//! Lays a checkpoint's weights out in panels.

use std::ops::Range;
use std::sync::PoisonError;

use bytemuck::{cast_slice, cast_slice_mut};
use half::{bf16, f16};

use super::PANEL;
use super::quantize::{Group, Quantize};
use super::quantized::{GROUP, Q4, Q8};
use crate::memory::Region;
use crate::simd::{Simd, with_simd};
use crate::{Kernels, OutOfMemory};

/// A checkpoint's number type, little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Element {
    Bf16,
    F16,
    F32,
}

impl Element {
    pub fn size(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }

    #[inline(always)]
    fn read(self, bytes: &[u8], index: usize) -> f32 {
        match self {
            Self::Bf16 => f32::from_bits(u32::from(u16::from_le_bytes(bytes.as_chunks().0[index])) << 16),
            Self::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Quantization {
    /// The checkpoint's own numbers.
    #[default]
    None,
    /// 8.5 bits a weight: a scale for each 32 inputs.
    Q8,
    /// 5 bits a weight: a scale and an offset for each 32 inputs.
    Q4,
}

/// A row-major `[outputs, inputs]` weight, or a rectangle of one. `bytes` may have any alignment.
#[derive(Clone, Copy)]
pub struct Rows<'a> {
    pub bytes: &'a [u8],
    pub element: Element,
    pub rows: usize,
    pub columns: usize,
    /// Elements from one row's start to the next.
    pub stride: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Format {
    Bf16,
    F16,
    F32,
    Q8,
    Q4,
}

impl Format {
    fn panel_bytes(self, columns: usize) -> usize {
        match self {
            Self::Bf16 | Self::F16 => 2 * PANEL * columns,
            Self::F32 => 4 * PANEL * columns,
            Self::Q8 => size_of::<Q8>() * columns.div_ceil(GROUP),
            Self::Q4 => size_of::<Q4>() * columns.div_ceil(GROUP),
        }
    }
}

/// Where an output's `bf16` lies among the 16 of one input.
const fn bf16_place(output: usize) -> usize {
    2 * (output % (PANEL / 2)) + output / (PANEL / 2)
}

/// A weight as `Kernels::linear` reads it.
pub struct PackedMatrix {
    region: Region,
    pub(super) format: Format,
    rows: usize,
    columns: usize,
}

impl PackedMatrix {
    /// The number of outputs.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// The number of inputs.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The bytes that it occupies.
    pub fn size(&self) -> usize {
        self.region.bytes().len()
    }

    #[inline(always)]
    pub(super) fn panel_bytes(&self) -> usize {
        self.format.panel_bytes(self.columns)
    }

    #[inline(always)]
    pub(super) fn panels(&self, panels: Range<usize>) -> &[u8] {
        &self.region.bytes()[panels.start * self.panel_bytes()..panels.end * self.panel_bytes()]
    }

    /// One row as `f32`, so that tied embeddings need no second copy.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows && out.len() == self.columns);
        let (panel, output) = (self.panels(row / PANEL..row / PANEL + 1), row % PANEL);
        for (input, out) in out.iter_mut().enumerate() {
            *out = match self.format {
                Format::Bf16 => cast_slice::<_, bf16>(panel)[input * PANEL + bf16_place(output)].to_f32(),
                Format::F16 => cast_slice::<_, f16>(panel)[input * PANEL + output].to_f32(),
                Format::F32 => cast_slice::<_, f32>(panel)[input * PANEL + output],
                Format::Q8 => cast_slice::<_, Q8>(panel)[input / GROUP].weight(output, input % GROUP),
                Format::Q4 => cast_slice::<_, Q4>(panel)[input / GROUP].weight(output, input % GROUP),
            };
        }
    }
}

/// One output's weights in the checkpoint.
type Source<'a> = (&'a [u8], Element);

/// Transposes 16-bit rows into a panel. `place` gives each output's place among the 16 of an input.
fn copy_halves(sources: &[Source], panel: &mut [u8], place: impl Fn(usize) -> usize) {
    // A strip of the panel stays in the first-level cache while all the rows pass over it.
    const STRIP: usize = 256;
    for (strip, lines) in cast_slice_mut::<_, [[u8; 2]; PANEL]>(panel).chunks_mut(STRIP).enumerate() {
        for (output, (bytes, _)) in sources.iter().enumerate() {
            let place = place(output) % PANEL;
            for (line, weight) in lines.iter_mut().zip(&bytes.as_chunks().0[strip * STRIP..]) {
                line[place] = *weight;
            }
        }
    }
}

fn copy_floats(sources: &[Source], panel: &mut [u8]) {
    for (input, line) in cast_slice_mut::<_, [f32; PANEL]>(panel).iter_mut().enumerate() {
        for (weight, (bytes, element)) in line.iter_mut().zip(sources) {
            *weight = element.read(bytes, input);
        }
    }
}

#[inline(always)]
fn quantize<S: Simd, B: Quantize>(s: S, sources: &[Source], columns: usize, panel: &mut [u8]) {
    for (index, block) in cast_slice_mut::<_, B>(panel).iter_mut().enumerate() {
        let mut group: Group = [[0.0; PANEL]; GROUP];
        for (output, (bytes, element)) in sources.iter().enumerate() {
            for (input, line) in (index * GROUP..columns).zip(&mut group) {
                line[output] = element.read(bytes, input);
            }
        }
        *block = B::quantize(s, &group);
    }
}

impl Kernels {
    /// Packs `parts`, one below the other, as one matrix. Parts of different types become `f32`.
    pub fn pack(&self, parts: &[Rows], quantization: Quantization) -> Result<PackedMatrix, OutOfMemory> {
        let columns = parts.first().map_or(0, |part| part.columns);
        assert!(columns > 0 && parts.iter().all(|part| part.columns == columns), "the parts differ in width");
        let all = |element| parts.iter().all(|part| part.element == element);
        let format = match quantization {
            Quantization::Q8 => Format::Q8,
            Quantization::Q4 => Format::Q4,
            Quantization::None if all(Element::Bf16) => Format::Bf16,
            Quantization::None if all(Element::F16) => Format::F16,
            Quantization::None => Format::F32,
        };
        let sources: Vec<Source> = (parts.iter())
            .flat_map(|&Rows { bytes, element, rows, stride, .. }| {
                (0..rows).map(move |row| {
                    (&bytes[row * stride * element.size()..][..columns * element.size()], element)
                })
            })
            .collect();

        let panel_bytes = format.panel_bytes(columns);
        let size = sources.len().div_ceil(PANEL) * panel_bytes;
        let mut region = self.arena.lock().unwrap_or_else(PoisonError::into_inner).take(size)?;
        self.pool.for_chunks(&mut region.bytes_mut()[..size], panel_bytes, |index, panel| {
            let sources = &sources[index * PANEL..sources.len().min((index + 1) * PANEL)];
            match format {
                Format::Bf16 => copy_halves(sources, panel, bf16_place),
                Format::F16 => copy_halves(sources, panel, |output| output),
                Format::F32 => copy_floats(sources, panel),
                Format::Q8 => with_simd!(self.isa, |s| quantize::<_, Q8>(s, sources, columns, panel)),
                Format::Q4 => with_simd!(self.isa, |s| quantize::<_, Q4>(s, sources, columns, panel)),
            }
        });
        Ok(PackedMatrix { region, format, rows: sources.len(), columns })
    }
}
