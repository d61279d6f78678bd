//! Reads and converts the numbers in a view of stored weights.

use std::borrow::Cow;

use candle_core::DType;
use half::{bf16, f16};
use tengen_kernels::{Element, Rows};

pub fn dtype(element: Element) -> DType {
    match element {
        Element::Bf16 => DType::BF16,
        Element::F16 => DType::F16,
        Element::F32 => DType::F32,
    }
}

fn lines<'a>(view: &Rows<'a>) -> impl Iterator<Item = &'a [u8]> + use<'a> {
    let size = view.element.size();
    let length = view.columns * size;
    view.bytes.chunks(view.stride * size).take(view.rows).map(move |line| &line[..length])
}

/// The view's bytes with no gaps between rows.
pub fn contiguous<'a>(view: &Rows<'a>) -> Cow<'a, [u8]> {
    if view.stride == view.columns {
        view.bytes.into()
    } else {
        lines(view).collect::<Vec<_>>().concat().into()
    }
}

pub fn values<'a>(view: &Rows<'a>) -> impl Iterator<Item = f32> + use<'a> {
    let element = view.element;
    let size = element.size();
    lines(view).flat_map(move |line| line.chunks_exact(size)).map(move |bytes| match element {
        Element::Bf16 => bf16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        Element::F16 => f16::from_le_bytes([bytes[0], bytes[1]]).to_f32(),
        Element::F32 => f32::from_le_bytes([bytes[0], bytes[1], bytes[2], bytes[3]]),
    })
}

/// The view's values as another type, with no gaps between rows.
pub fn convert(view: &Rows, target: Element) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(view.rows * view.columns * target.size());
    values(view).for_each(|value| match target {
        Element::Bf16 => bytes.extend(bf16::from_f32(value).to_le_bytes()),
        Element::F16 => bytes.extend(f16::from_f32(value).to_le_bytes()),
        Element::F32 => bytes.extend(value.to_le_bytes()),
    });
    bytes
}

/// The bytes of the view's transpose.
pub fn transposed(view: &Rows) -> Vec<u8> {
    // A strip of rows stays in the cache while its columns are read.
    const STRIP: usize = 32;
    let (size, lines) = (view.element.size(), Vec::from_iter(lines(view)));
    let mut bytes = vec![0; view.rows * view.columns * size];
    for (strip, lines) in lines.chunks(STRIP).enumerate() {
        for (column, target) in bytes.chunks_exact_mut(view.rows * size).enumerate() {
            let halves = target[strip * STRIP * size..].as_chunks_mut::<2>().0;
            let sources = lines.iter().flat_map(|line| line[column * size..][..size].as_chunks::<2>().0);
            halves.iter_mut().zip(sources).for_each(|(half, source)| *half = *source);
        }
    }
    bytes
}
