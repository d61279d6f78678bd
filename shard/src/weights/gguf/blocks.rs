//! Unpacks GGUF's blocks of quantized weights.

use std::ops::Range;

use anyhow::Result;
use half::f16;
use memmap2::Mmap;
use tengen_kernels::{CodedRow, Codes, Element, Format, Offsets};
use tengen_model::TensorType::{self, *};

use crate::weights::array::Array;
use crate::weights::coded::{Encoding, Unpack};
use crate::weights::mxfp4;

const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

pub struct Blocks<Bytes> {
    pub bytes: Bytes,
    pub kind: TensorType,
    pub columns: usize,
}

impl<Bytes> Blocks<Bytes> {
    fn row_bytes(&self) -> usize {
        let (weights, bytes) = self.kind.block();
        self.columns / weights * bytes
    }
}

impl Encoding for Blocks<Array> {
    fn open(&self, rows: Range<usize>) -> Result<Box<dyn Unpack>> {
        let bytes = self.bytes.map(rows.start * self.row_bytes()..rows.end * self.row_bytes())?;
        Ok(Box::new(Blocks { bytes, kind: self.kind, columns: self.columns }))
    }
}

impl Unpack for Blocks<Mmap> {
    fn format(&self) -> Format {
        let codes = match self.kind {
            MXFP4 => return mxfp4::FORMAT,
            Q4_0 | Q4_1 | Q2_K | Q3_K | Q4_K => Codes::Int4,
            Q5_0 | Q5_1 | Q5_K => Codes::Int5,
            Q6_K => Codes::Int6,
            IQ4_NL | IQ4_XS => Codes::Table(IQ4_LEVELS),
            Q8_0 | F32 | F16 | BF16 => Codes::Int8,
        };
        let has_offsets = matches!(self.kind, Q4_1 | Q5_1 | Q2_K | Q4_K | Q5_K);
        Format {
            codes,
            offsets: if has_offsets { Offsets::Stored } else { Offsets::Symmetric },
            group: if matches!(self.kind, Q2_K | Q3_K | Q6_K) { 16 } else { 32 },
            scales: Element::F16,
            stepped: self.kind.block().0 > 32,
        }
    }

    fn size(&self) -> (usize, usize) {
        (self.columns, self.span_of(self.columns))
    }

    fn span_of(&self, column: usize) -> usize {
        column / self.kind.block().0
    }

    fn read(&self, rows: &[usize], out: &mut [CodedRow]) {
        let ((weights, bytes), group) = (self.kind.block(), self.format().group);
        for (row, CodedRow { codes, steps, scales }) in rows.iter().zip(out) {
            let blocks = self.bytes[row * self.row_bytes()..][..self.row_bytes()].chunks_exact(bytes);
            let parts = codes.chunks_exact_mut(weights).zip(steps.chunks_exact_mut(weights / group));
            for ((block, scales), (codes, steps)) in blocks.zip(scales).zip(parts) {
                *scales = unpack(self.kind, block, codes, steps);
            }
        }
    }
}

/// Each `RUN` bytes hold `8 / WIDTH` runs of as many codes, the first run in the lowest bits. Their fields
/// go to bit `to` of the codes, which a field at bit 0 overwrites.
#[inline(always)]
fn spread<const RUN: usize, const WIDTH: usize>(bytes: &[u8], codes: &mut [u8], to: usize) {
    let runs = codes.as_chunks_mut::<RUN>().0.chunks_exact_mut(8 / WIDTH);
    for (bytes, runs) in bytes.as_chunks::<RUN>().0.iter().zip(runs) {
        for (nth, run) in runs.iter_mut().enumerate() {
            for (code, byte) in run.iter_mut().zip(bytes) {
                *code = if to == 0 { 0 } else { *code } | (byte >> (nth * WIDTH) & ((1 << WIDTH) - 1)) << to;
            }
        }
    }
}

/// Gives the block's scale and offset.
fn unpack(kind: TensorType, block: &[u8], codes: &mut [u8], steps: &mut [[i8; 2]]) -> [f32; 2] {
    let half = |at: usize| f16::from_le_bytes([block[at], block[at + 1]]).to_f32();
    match kind {
        F32 | F16 | BF16 | Q8_0 => {
            codes.copy_from_slice(&block[2..]);
            [half(0), 0.0]
        }
        Q4_0 | Q4_1 | Q5_0 | Q5_1 | IQ4_NL | MXFP4 => {
            let (head, nibbles) = block.split_at(block.len() - 16);
            spread::<16, 4>(nibbles, codes, 0);
            if matches!(kind, Q5_0 | Q5_1) {
                spread::<1, 1>(&head[head.len() - 4..], codes, 4);
            }
            match kind {
                MXFP4 => [mxfp4::scale(block[0]), 0.0],
                Q4_1 | Q5_1 => [half(0), half(2)],
                _ => [half(0), 0.0],
            }
        }
        Q2_K => {
            spread::<32, 2>(&block[16..80], codes, 0);
            steps
                .iter_mut()
                .zip(block)
                .for_each(|(steps, byte)| *steps = [byte & 15, byte >> 4].map(u8::cast_signed));
            [half(80), -half(82)]
        }
        Q3_K => {
            spread::<32, 2>(&block[32..96], codes, 0);
            spread::<32, 1>(&block[..32], codes, 2);
            // Zero is 4 among three bits, and 8 among four.
            codes.iter_mut().for_each(|code| *code += 4);
            let mut sizes = [0; 16];
            spread::<8, 4>(&block[96..104], &mut sizes, 0);
            spread::<4, 2>(&block[104..108], &mut sizes, 4);
            steps.iter_mut().zip(sizes).for_each(|(steps, size)| steps[0] = size as i8 - 32);
            [half(108), 0.0]
        }
        Q4_K | Q5_K => {
            spread::<32, 4>(&block[block.len() - 128..], codes, 0);
            if kind == Q5_K {
                spread::<32, 1>(&block[16..48], codes, 4);
            }
            // Six bits each. The last four groups' top bits lie above the first four's.
            for group in 0..4 {
                let [scale, offset, low] = [4, 8, 12].map(|first| block[first + group]);
                steps[group] = [scale & 63, offset & 63].map(u8::cast_signed);
                steps[group + 4] =
                    [low & 15 | scale >> 6 << 4, low >> 4 | offset >> 6 << 4].map(u8::cast_signed);
            }
            [half(0), -half(2)]
        }
        Q6_K => {
            spread::<64, 4>(&block[..128], codes, 0);
            spread::<32, 2>(&block[128..192], codes, 4);
            steps.iter_mut().zip(&block[192..]).for_each(|(steps, size)| steps[0] = *size as i8);
            [half(208), 0.0]
        }
        IQ4_XS => {
            spread::<16, 4>(&block[8..], codes, 0);
            let mut sizes = [0; 8];
            spread::<1, 4>(&block[4..8], &mut sizes, 0);
            spread::<1, 2>(&block[2..4], &mut sizes, 4);
            steps.iter_mut().zip(sizes).for_each(|(steps, size)| steps[0] = size as i8 - 32);
            [half(0), 0.0]
        }
    }
}
