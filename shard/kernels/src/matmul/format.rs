//! The few forms in which quantized weights are held. No file format is known here.
//!
//! A weight is `level(code) * scale + offset`. A row's inputs are cut into *groups* of 16 or 32, and
//! neighbouring groups form a *span*. A span has a scale, which each group may multiply by a small *step*.

use std::ops::Range;

use half::f16;

use super::rows::Element;
use crate::simd::{FP8_GAIN, fp8_as_f16};

/// Inputs whose codes lie together in a panel. A group is one strip or two.
pub(super) const STRIP: usize = 16;
/// In [`Layout::inputs`], a place that only fills a group.
pub const PADDING: u32 = u32::MAX;

/// How a code gives a level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Codes {
    Int4,
    Int5,
    Int6,
    /// Signed, unlike the narrower ones.
    Int8,
    /// Four bits that choose a level.
    Table([i8; 16]),
    /// E4M3.
    Fp8,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Offsets {
    /// The level at [`Codes::centre`] stands for zero.
    Symmetric,
    /// Each span names the level that stands for zero.
    ZeroPoints,
    /// Each span has an offset, and with steps each group multiplies it by one.
    Stored,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Format {
    pub codes: Codes,
    pub offsets: Offsets,
    /// 32, or for integers of 4 or 6 bits also 16.
    pub group: usize,
    /// The type that holds a span's numbers.
    pub scales: Element,
    /// Whether groups have steps. FP8 has neither steps nor offsets.
    pub stepped: bool,
}

/// What all rows of a matrix share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Layout {
    pub format: Format,
    /// The number of inputs.
    pub columns: usize,
    /// The span of each group. They count up from 0.
    pub spans: Vec<u32>,
    /// The input that each code multiplies, unless they are in order. Each is named once.
    pub inputs: Option<Vec<u32>>,
}

/// One output's weights, with a byte for each code.
#[derive(Clone, Debug, Default)]
pub struct CodedRow {
    pub codes: Vec<u8>,
    /// For each group, the step of its scale and that of its offset.
    pub steps: Vec<[i8; 2]>,
    /// For each span, its scale, and its zero point or offset.
    pub scales: Vec<[f32; 2]>,
}

/// Quantized weights, ready to be packed.
pub trait Coded: Sync {
    fn layout(&self) -> &Layout;

    fn rows(&self) -> usize;

    /// Fills in the rows from `first`, which come from [`Layout::blank_row`].
    fn read(&self, first: usize, rows: &mut [CodedRow]);
}

impl Codes {
    pub const fn bits(self) -> usize {
        match self {
            Self::Int4 | Self::Table(_) => 4,
            Self::Int5 => 5,
            Self::Int6 => 6,
            Self::Int8 | Self::Fp8 => 8,
        }
    }

    /// The middle level.
    pub const fn centre(self) -> u8 {
        match self {
            Self::Int4 | Self::Int5 | Self::Int6 => 1 << (self.bits() - 1),
            _ => 0,
        }
    }

    pub fn level(self, code: u8) -> f32 {
        match self {
            Self::Int4 | Self::Int5 | Self::Int6 => code.into(),
            Self::Int8 => (code as i8).into(),
            Self::Table(levels) => levels[usize::from(code & 15)].into(),
            Self::Fp8 => f16::from_bits(fp8_as_f16(code)).to_f32() * FP8_GAIN,
        }
    }
}

impl Format {
    /// How many numbers a span has for each output, and as many steps a group.
    #[inline(always)]
    pub fn lines(self) -> usize {
        if self.offsets == Offsets::Symmetric { 1 } else { 2 }
    }
}

impl Layout {
    /// For inputs in order, with `span` groups in each span.
    pub fn regular(format: Format, columns: usize, span: usize) -> Self {
        let spans = (0..columns.div_ceil(format.group)).map(|group| (group / span) as u32).collect();
        Self { format, columns, spans, inputs: None }
    }

    /// The codes in a row, padding included.
    pub fn depth(&self) -> usize {
        self.spans.len() * self.format.group
    }

    fn span_count(&self) -> usize {
        self.spans.last().map_or(0, |last| *last as usize + 1)
    }

    pub fn blank_row(&self) -> CodedRow {
        CodedRow {
            codes: vec![0; self.depth()],
            steps: vec![[1; 2]; self.spans.len()],
            scales: vec![[0.0; 2]; self.span_count()],
        }
    }

    pub(super) fn places(&self, group: usize) -> Range<usize> {
        group * self.format.group..(group + 1) * self.format.group
    }

    /// A row's weights, in the order of the inputs.
    pub fn dequantize(&self, row: &CodedRow, out: &mut [f32]) {
        let Format { codes, offsets, .. } = self.format;
        for (group, (&span, &[step, offset_step])) in self.spans.iter().zip(&row.steps).enumerate() {
            let [scale, second] = row.scales[span as usize];
            let (zero, offset) = match offsets {
                Offsets::Symmetric => (codes.centre().into(), 0.0),
                Offsets::ZeroPoints => (second, 0.0),
                Offsets::Stored => (0.0, second * f32::from(offset_step)),
            };
            for place in self.places(group) {
                let input = self.inputs.as_ref().map_or(place, |inputs| inputs[place] as usize);
                if let Some(weight) = out.get_mut(input) {
                    *weight = (codes.level(row.codes[place]) - zero) * (scale * f32::from(step)) + offset;
                }
            }
        }
    }
}
