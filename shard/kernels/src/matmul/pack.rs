//! Lays a checkpoint's weights out in panels.

use std::ops::Range;
use std::sync::PoisonError;

use bytemuck::cast_slice_mut;

use super::PANEL;
use super::format::{Coded, Codes, Format, Layout, Offsets};
use super::panel::{self, PanelMap, bf16_place, pack_panel};
use super::quantize::Quantizer;
use super::rows::{Element, Rows, Source};
use crate::memory::Region;
use crate::{Kernels, OutOfMemory};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Quantization {
    /// The checkpoint's own numbers.
    #[default]
    None,
    /// 8.5 bits a weight: a scale for each 32 inputs.
    Q8,
    /// 4.6 bits a weight: a scale and an offset for each 32 inputs.
    Q4,
}

/// Some outputs of a matrix.
#[derive(Clone, Copy)]
pub enum Weights<'a> {
    Floats(Rows<'a>),
    Coded(&'a dyn Coded),
}

/// Neighbouring parts of a matrix that can share panels.
pub enum SectionParts<'a> {
    Floats(Vec<Rows<'a>>),
    Coded(Vec<&'a dyn Coded>),
}

impl<'a> SectionParts<'a> {
    pub fn all(parts: &[Weights<'a>]) -> Vec<Self> {
        let mut sections = Vec::new();
        for part in parts {
            match (sections.last_mut(), *part) {
                (Some(Self::Floats(held)), Weights::Floats(rows)) => held.push(rows),
                (Some(Self::Coded(held)), Weights::Coded(coded)) if held[0].layout() == coded.layout() => {
                    held.push(coded)
                }
                (_, Weights::Floats(rows)) => sections.push(Self::Floats(vec![rows])),
                (_, Weights::Coded(coded)) => sections.push(Self::Coded(vec![coded])),
            }
        }
        sections
    }

    /// Their outputs together, and their inputs.
    pub fn size(&self) -> (usize, usize) {
        match self {
            Self::Floats(parts) => (parts.iter().map(|part| part.rows).sum(), parts[0].columns),
            Self::Coded(parts) => (parts.iter().map(|part| part.rows()).sum(), parts[0].layout().columns),
        }
    }
}

pub(super) enum Kind {
    Floats(Element),
    Coded(Layout, PanelMap),
}

/// The panels of one [`SectionParts`].
pub(super) struct Section {
    region: Region,
    pub kind: Kind,
    /// Its outputs among the matrix's.
    pub rows: Range<usize>,
    pub panel_bytes: usize,
}

impl Section {
    #[inline(always)]
    pub fn panels(&self, panels: Range<usize>) -> &[u8] {
        &self.region.bytes()[panels.start * self.panel_bytes..panels.end * self.panel_bytes]
    }
}

/// A weight as `Kernels::linear` reads it.
pub struct PackedMatrix {
    pub(super) sections: Vec<Section>,
    columns: usize,
}

impl PackedMatrix {
    /// The number of outputs.
    pub fn rows(&self) -> usize {
        self.sections.last().map_or(0, |section| section.rows.end)
    }

    /// The number of inputs.
    pub fn columns(&self) -> usize {
        self.columns
    }

    /// The bytes that it occupies.
    pub fn size(&self) -> usize {
        self.sections.iter().map(|section| section.region.bytes().len()).sum()
    }

    /// One row as `f32`, so that tied embeddings need no second copy.
    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        assert!(row < self.rows() && out.len() == self.columns);
        let section = &self.sections[self.sections.partition_point(|section| section.rows.end <= row)];
        let row = row - section.rows.start;
        let (panel, output) = (section.panels(row / PANEL..row / PANEL + 1), row % PANEL);
        match &section.kind {
            Kind::Coded(layout, map) => layout.dequantize(&panel::read_row(layout, map, panel, output), out),
            &Kind::Floats(element) => {
                let place = if element == Element::Bf16 { bf16_place(output) } else { output };
                (0..).zip(out).for_each(|(input, out)| *out = element.read(panel, input * PANEL + place));
            }
        }
    }
}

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

impl Kernels {
    /// Packs `parts`, one below the other, as one matrix. Parts of different types become `f32`.
    pub fn pack(&self, parts: &[Rows], quantization: Quantization) -> Result<PackedMatrix, OutOfMemory> {
        let format = match quantization {
            Quantization::None => {
                return self.pack_weights(&Vec::from_iter(parts.iter().copied().map(Weights::Floats)));
            }
            Quantization::Q8 => Format::Q8,
            Quantization::Q4 => Format::searched(Codes::Int4, Offsets::Stored),
        };
        let parts = Vec::from_iter(parts.iter().map(|part| Quantizer::new(*part, format)));
        self.pack_weights(&Vec::from_iter(parts.iter().map(|part| Weights::Coded(part))))
    }

    /// Likewise, for parts that may be quantized, each in its own way.
    pub fn pack_weights(&self, parts: &[Weights]) -> Result<PackedMatrix, OutOfMemory> {
        let width = |part: &Weights| match part {
            Weights::Floats(rows) => rows.columns,
            Weights::Coded(coded) => coded.layout().columns,
        };
        let mut matrix = PackedMatrix { sections: Vec::new(), columns: parts.first().map_or(0, width) };
        let columns = matrix.columns;
        assert!(columns > 0 && parts.iter().all(|part| width(part) == columns), "the parts differ in width");
        for parts in SectionParts::all(parts) {
            let rows = matrix.rows()..matrix.rows() + parts.size().0;
            matrix.sections.push(match parts {
                SectionParts::Floats(parts) => self.pack_floats(&parts, rows)?,
                SectionParts::Coded(parts) => {
                    let (layout, map) = (parts[0].layout(), PanelMap::of(parts[0].layout()));
                    let write = |index, panel: &mut [u8]| pack_panel(&parts, &map, index, panel);
                    self.section(Kind::Coded(layout.clone(), map.clone()), rows, map.bytes, write)?
                }
            });
        }
        Ok(matrix)
    }

    fn pack_floats(&self, parts: &[Rows], rows: Range<usize>) -> Result<Section, OutOfMemory> {
        let alike = parts.iter().all(|part| part.element == parts[0].element);
        let element = if alike { parts[0].element } else { Element::F32 };
        let sources = Vec::from_iter(parts.iter().flat_map(|part| (0..part.rows).map(|row| part.row(row))));
        let panel_bytes = element.size() * PANEL * parts[0].columns;
        self.section(Kind::Floats(element), rows, panel_bytes, |index, panel| {
            let sources = &sources[index * PANEL..sources.len().min((index + 1) * PANEL)];
            match element {
                Element::Bf16 => copy_halves(sources, panel, bf16_place),
                Element::F16 => copy_halves(sources, panel, |output| output),
                Element::F32 => copy_floats(sources, panel),
            }
        })
    }

    fn section(
        &self,
        kind: Kind,
        rows: Range<usize>,
        panel_bytes: usize,
        write: impl Fn(usize, &mut [u8]) + Sync,
    ) -> Result<Section, OutOfMemory> {
        let size = rows.len().div_ceil(PANEL) * panel_bytes;
        let mut region = self.arena.lock().unwrap_or_else(PoisonError::into_inner).take(size)?;
        self.pool.for_chunks(&mut region.bytes_mut()[..size], panel_bytes, write);
        Ok(Section { region, kind, rows, panel_bytes })
    }
}
