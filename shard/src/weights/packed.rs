//! Unpacks a quantized layer of safetensors: codes, scales and zero points, each a tensor of its own.

use std::ops::Range;

use anyhow::{Context, Result, ensure};
use memmap2::Mmap;
use tengen_kernels::{CodedRow, Codes, Element, Format, Offsets};

use super::array::Array;
use super::coded::{Encoding, Unpack};
use super::mxfp4;
use super::safetensors::Tensor;

/// The nibble that each of a word's eight outputs has in AWQ.
const AWQ_NIBBLES: [usize; 8] = [0, 4, 1, 5, 2, 6, 3, 7];

/// How codes lie, and with them the scales.
#[derive(Clone, Copy)]
pub enum Packing {
    /// Each row is a stream of bits in so many `bytes`. Within each `height` rows, `block_rows` share their scales.
    Rows {
        bytes: usize,
        height: usize,
        block_rows: usize,
    },
    /// Each row is a stream of bits, down a column of words.
    Gptq,
    Awq,
}

#[derive(Clone, Copy)]
pub enum Zeros {
    /// Signed, and laid out as the scales are.
    Bytes,
    /// For each span, a stream of bits down a column of words.
    Columns,
    /// For each span, a stream of bits. The first version of the format stores them less one.
    Gptq {
        less_one: bool,
    },
    Awq,
}

pub struct Packed {
    codes: Array,
    pub scales: Tensor,
    pub zeros: Option<(Array, Zeros)>,
    /// Each column's span, with act-order.
    pub order: Option<Tensor>,
    packing: Packing,
    pub kind: Codes,
    pub bits: usize,
    /// Whether the codes are what the kernels take already. Otherwise they count up from the lowest level.
    pub signed: bool,
    pub rows: usize,
    pub columns: usize,
    /// The columns in a span.
    span: usize,
}

impl Packed {
    pub fn new(
        codes: Tensor,
        scales: Tensor,
        packing: Packing,
        (kind, bits): (Codes, usize),
        [rows, columns]: [usize; 2],
        span: usize,
    ) -> Result<Self> {
        ensure!(scales.element().is_some() || scales.is_exponents(), "its scales are {:?}", scales.dtype);
        let signed = matches!(kind, Codes::Table(_));
        Ok(Self {
            codes: codes.array,
            scales,
            zeros: None,
            order: None,
            packing,
            kind,
            bits,
            signed,
            rows,
            columns,
            span,
        })
    }

    pub fn spans(&self) -> usize {
        self.columns.div_ceil(self.span)
    }
}

impl Encoding for Packed {
    fn open(&self, rows: Range<usize>) -> Result<Box<dyn Unpack>> {
        let in_order = || Ok((0..self.columns).map(|column| column / self.span).collect());
        let order: Vec<usize> =
            self.order.as_ref().map_or_else(in_order, Tensor::integers).context("its g_idx")?;
        ensure!(
            order.iter().all(|span| *span < self.spans()),
            "its g_idx names a group that it does not have"
        );
        let (codes, scales) = match self.packing {
            Packing::Rows { bytes, .. } => {
                (self.codes.map(rows.start * bytes..rows.end * bytes)?, self.scales.array.map(0..0)?)
            }
            Packing::Gptq | Packing::Awq => (self.codes.map_all()?, self.scales.array.map_all()?),
        };
        // The code of zero, were there no zero points.
        let middle = if self.signed { 0 } else { 1 << (self.bits - 1) };
        let format = Format {
            codes: self.kind,
            offsets: if self.zeros.is_some() { Offsets::ZeroPoints } else { Offsets::Symmetric },
            group: if self.kind == Codes::Int4 && self.span % 32 == 16 { 16 } else { 32 },
            scales: self.scales.element().unwrap_or(Element::Bf16),
            stepped: false,
        };
        Ok(Box::new(Open {
            codes,
            scales,
            zeros: self
                .zeros
                .as_ref()
                .map(|(array, kind)| array.map_all().map(|bytes| (bytes, *kind)))
                .transpose()?,
            element: self.scales.element(),
            order,
            format,
            packing: self.packing,
            bits: self.bits,
            middle,
            rows: self.rows,
            spans: self.spans(),
        }))
    }
}

struct Open {
    codes: Mmap,
    scales: Mmap,
    zeros: Option<(Mmap, Zeros)>,
    /// That of the scales, unless they are E8M0 exponents.
    element: Option<Element>,
    order: Vec<usize>,
    format: Format,
    packing: Packing,
    bits: usize,
    middle: i32,
    rows: usize,
    spans: usize,
}

/// Field `index` of a stream of bits, whose bytes `byte` gives.
#[inline(always)]
fn field(byte: impl Fn(usize) -> u8, index: usize, bits: usize) -> u8 {
    let (at, shift) = (index * bits / 8, index * bits % 8);
    let next = if shift + bits > 8 { byte(at + 1) } else { 0 };
    (u16::from_le_bytes([byte(at), next]) >> shift & ((1 << bits) - 1)) as u8
}

fn unpack(stream: &[u8], bits: usize, codes: &mut [u8]) {
    match bits {
        8 => codes.copy_from_slice(&stream[..codes.len()]),
        4 if codes.len().is_multiple_of(2) => codes
            .as_chunks_mut()
            .0
            .iter_mut()
            .zip(stream)
            .for_each(|(pair, byte)| *pair = [byte & 15, byte >> 4]),
        _ => (0..).zip(codes).for_each(|(index, code)| *code = field(|at| stream[at], index, bits)),
    }
}

fn awq_field(words: &[u8], output: usize) -> u8 {
    field(|at| words[at], output / 8 * 8 + AWQ_NIBBLES[output % 8], 4)
}

impl Open {
    /// For the transposed formats, all rows go down the file together, since neighbours share cache lines.
    fn read_codes(&self, rows: &[usize], out: &mut [CodedRow]) {
        match self.packing {
            Packing::Rows { bytes, .. } => {
                let streams = rows.iter().map(|row| &self.codes[row * bytes..][..bytes]);
                streams.zip(out).for_each(|(stream, out)| unpack(stream, self.bits, &mut out.codes));
            }
            Packing::Gptq => {
                let lines = self.codes.as_chunks::<4>().0.chunks_exact(self.rows);
                let mut streams = vec![Vec::with_capacity(lines.len()); rows.len()];
                lines.for_each(|line| {
                    streams.iter_mut().zip(rows).for_each(|(stream, row)| stream.push(line[*row]))
                });
                streams
                    .iter()
                    .zip(out)
                    .for_each(|(stream, out)| unpack(stream.as_flattened(), self.bits, &mut out.codes));
            }
            Packing::Awq => {
                for (column, line) in self.codes.chunks_exact(self.rows / 2).enumerate() {
                    out.iter_mut().zip(rows).for_each(|(out, row)| out.codes[column] = awq_field(line, *row));
                }
            }
        }
    }

    /// Where a row's scale for a span is.
    fn place(&self, row: usize, span: usize) -> usize {
        match self.packing {
            Packing::Rows { height, block_rows, .. } => {
                (row / height * height.div_ceil(block_rows) + row % height / block_rows) * self.spans + span
            }
            Packing::Gptq | Packing::Awq => span * self.rows + row,
        }
    }

    fn scale(&self, place: usize) -> f32 {
        match (self.element, self.format.codes) {
            (Some(element), _) => element.read(&self.scales, place),
            (None, Codes::Table(_)) => mxfp4::scale(self.scales[place]),
            (None, _) => 2.0 * mxfp4::scale(self.scales[place]),
        }
    }

    /// The stored code that stands for zero.
    fn zero(&self, (bytes, kind): &(Mmap, Zeros), row: usize, span: usize) -> i32 {
        let line = || &bytes[span * (bytes.len() / self.spans)..];
        match *kind {
            Zeros::Bytes => i32::from(bytes[self.place(row, span)] as i8) + self.middle,
            Zeros::Columns => {
                field(|at| bytes[4 * (at / 4 * self.spans + span) + at % 4], row, self.bits).into()
            }
            Zeros::Gptq { less_one } => {
                (i32::from(field(|at| line()[at], row, self.bits)) + i32::from(less_one)) % (1 << self.bits)
            }
            Zeros::Awq => awq_field(line(), row).into(),
        }
    }
}

impl Unpack for Open {
    fn format(&self) -> Format {
        self.format
    }

    fn size(&self) -> (usize, usize) {
        (self.order.len(), self.spans)
    }

    fn span_of(&self, column: usize) -> usize {
        self.order[column]
    }

    fn read(&self, rows: &[usize], out: &mut [CodedRow]) {
        self.read_codes(rows, out);
        let shift = i32::from(self.format.codes.centre()) - self.middle;
        for (&row, out) in rows.iter().zip(out) {
            out.codes.iter_mut().for_each(|code| *code = code.wrapping_add(shift as u8));
            for (span, numbers) in out.scales.iter_mut().enumerate() {
                let zero = self.zeros.as_ref().map_or(0, |zeros| self.zero(zeros, row, span) + shift);
                *numbers = [self.scale(self.place(row, span)), zero as f32];
            }
        }
    }
}
