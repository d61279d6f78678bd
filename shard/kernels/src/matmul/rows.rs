//! Floats as they lie in a checkpoint.

use half::f16;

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
    pub fn read(self, bytes: &[u8], index: usize) -> f32 {
        match self {
            Self::Bf16 => f32::from_bits(u32::from(u16::from_le_bytes(bytes.as_chunks().0[index])) << 16),
            Self::F16 => f16::from_le_bytes(bytes.as_chunks().0[index]).to_f32(),
            Self::F32 => f32::from_le_bytes(bytes.as_chunks().0[index]),
        }
    }
}

/// One output's weights in the checkpoint.
pub(super) type Source<'a> = (&'a [u8], Element);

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

impl<'a> Rows<'a> {
    pub(super) fn row(&self, row: usize) -> Source<'a> {
        let size = self.element.size();
        (&self.bytes[row * self.stride * size..][..self.columns * size], self.element)
    }

    /// Fills the start of `out`.
    pub(super) fn read_row(&self, row: usize, out: &mut [f32]) {
        let ((bytes, element), out) = (self.row(row), &mut out[..self.columns]);
        match element {
            Element::Bf16 => (out.iter_mut().zip(bytes.as_chunks::<2>().0))
                .for_each(|(out, bytes)| *out = Element::Bf16.read(bytes, 0)),
            _ => out.iter_mut().enumerate().for_each(|(input, out)| *out = element.read(bytes, input)),
        }
    }
}
