//! Reads and converts the numbers in a view of stored weights.

use std::borrow::Cow;
use std::ops::Range;

use candle_core::DType;
use half::{bf16, f16};
use tengen_kernels::{Coded, Element, PANEL, Rows};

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
        view.bytes[..view.rows * view.columns * view.element.size()].into()
    } else {
        lines(view).collect::<Vec<_>>().concat().into()
    }
}

pub fn values<'a>(view: &Rows<'a>) -> impl Iterator<Item = f32> + use<'a> {
    let element = view.element;
    lines(view)
        .flat_map(move |line| line.chunks_exact(element.size()))
        .map(move |bytes| element.read(bytes, 0))
}

pub fn view_of(values: &[f32], columns: usize) -> Rows<'_> {
    Rows {
        bytes: bytemuck::cast_slice(values),
        element: Element::F32,
        rows: values.len() / columns,
        columns,
        stride: columns,
    }
}

pub fn dequantized(coded: &dyn Coded, rows: Range<usize>) -> Vec<f32> {
    let layout = coded.layout();
    let (mut values, mut read) = (vec![0.0; rows.len() * layout.columns], vec![layout.blank_row(); PANEL]);
    for (first, values) in rows.step_by(PANEL).zip(values.chunks_mut(PANEL * layout.columns)) {
        coded.read(first, &mut read[..values.len() / layout.columns]);
        values.chunks_mut(layout.columns).zip(&read).for_each(|(values, row)| layout.dequantize(row, values));
    }
    values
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
