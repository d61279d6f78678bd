//! The bytes of a panel of quantized weights, which CPUs and GPUs both read.
//!
//! A panel is read as one stream. So it is cut into *chunks* of 256 inputs, each with its groups' steps, then
//! the numbers of the spans that it touches, and then its codes.
//!
//! Each strip of 16 inputs is a few *lines* of 16 words of 16 bits.
//! - Codes of 8 bits take a line for each pair of inputs, with a word for each output.
//! - Narrower codes have their low four bits in one *plane* of lines, and any others in a second plane.
//!   Outputs `i` and `i + 8` share words `2 * i` (even inputs) and `2 * i + 1` (odd ones): see [`field`].

use std::array::from_fn;
use std::ops::Range;

use half::{bf16, f16};

use super::format::{Coded, CodedRow, Layout, STRIP};
use super::{Element, PANEL};

/// Where an output's `bf16` lies among the 16 of one input.
pub(super) const fn bf16_place(output: usize) -> usize {
    2 * (output % (PANEL / 2)) + output / (PANEL / 2)
}

pub(super) type Line = [u16; PANEL];
const HALF: usize = PANEL / 2;
/// The bits of a code in the first plane, and so that plane's lines.
pub(super) const LOW_BITS: usize = 4;

/// Strips in a chunk.
pub(super) const CHUNK: usize = 16;

/// Where things are in each panel of a layout, in bytes.
#[derive(Clone, Debug)]
pub struct PanelMap {
    /// For each group, the place of its span among those of its chunk.
    pub slots: Vec<u32>,
    /// From one chunk's start to the next.
    pub stride: usize,
    /// Where a chunk's numbers begin, and its codes. The last chunk may be shorter, and has its own.
    pub whole: [usize; 2],
    pub last: [usize; 2],
    pub chunks: usize,
    pub bytes: usize,
}

impl PanelMap {
    pub fn of(layout: &Layout) -> Self {
        let (format, line) = (layout.format, layout.format.lines() * PANEL);
        let chunks = layout.spans.chunks(CHUNK * STRIP / format.group);
        let slots = Vec::from_iter(chunks.clone().flat_map(|spans| spans.iter().map(|span| span - spans[0])));
        // Also gives the chunk's end. Numbers and codes are loaded 32 bytes at a time.
        let places = |slots: &[u32], groups: usize| {
            let numbers = (usize::from(format.stepped) * groups * line).next_multiple_of(32);
            let codes = numbers
                + slots.iter().max().map_or(0, |last| *last as usize + 1) * line * format.scales.size();
            ([numbers, codes], codes + groups * format.group * PANEL * format.codes.bits() / 8)
        };
        let (in_chunk, before_last) = (CHUNK * STRIP / format.group, chunks.len().saturating_sub(1));
        let (earlier, rest) = slots.split_at(before_last * in_chunk);
        let ((whole, stride), (last, end)) = (places(earlier, in_chunk), places(rest, rest.len()));
        Self { stride, whole, last, chunks: chunks.len(), bytes: before_last * stride + end, slots }
    }

    /// A chunk's steps, its numbers and its codes.
    #[inline(always)]
    pub(super) fn chunk(&self, index: usize) -> [Range<usize>; 3] {
        let start = index * self.stride;
        let ([numbers, codes], end) =
            if index + 1 < self.chunks { (self.whole, start + self.stride) } else { (self.last, self.bytes) };
        [start..start + numbers, start + numbers..start + codes, start + codes..end]
    }
}

/// In a plane that has `width` bits of each code: the line of a strip's pair of inputs, and the bit at
/// which the first half of the outputs have it. The second half's follows.
#[inline(always)]
pub(super) const fn field(width: usize, pair: usize) -> (usize, usize) {
    let (quad, in_line) = (pair / 2, LOW_BITS / width);
    (quad / in_line, 8 * (pair % 2) + 2 * width * (quad % in_line))
}

/// Writes panel `index` of the matrix that `parts` make, one below the other. They share a layout.
pub fn pack_panel(parts: &[&dyn Coded], map: &PanelMap, index: usize, panel: &mut [u8]) {
    let layout = parts[0].layout();
    let (mut rows, mut first) = (vec![layout.blank_row(); PANEL], 0);
    for part in parts {
        let (start, end) = (first.max(index * PANEL), (first + part.rows()).min((index + 1) * PANEL));
        if start < end {
            part.read(start - first, &mut rows[start - index * PANEL..end - index * PANEL]);
        }
        first += part.rows();
    }

    let (format, in_chunk) = (layout.format, CHUNK * STRIP / layout.format.group);
    for (chunk, spans) in layout.spans.chunks(in_chunk).enumerate() {
        let [steps, numbers, codes] = map.chunk(chunk);
        for (output, row) in rows.iter().enumerate() {
            for line in 0..format.lines() {
                for (slot, span) in
                    row.scales[spans[0] as usize..=spans[spans.len() - 1] as usize].iter().enumerate()
                {
                    let at = &mut panel[numbers.start + number_place(layout, slot, line, output)..];
                    match format.scales {
                        Element::Bf16 => at[..2].copy_from_slice(&bf16::from_f32(span[line]).to_le_bytes()),
                        Element::F16 => at[..2].copy_from_slice(&f16::from_f32(span[line]).to_le_bytes()),
                        Element::F32 => at[..4].copy_from_slice(&span[line].to_le_bytes()),
                    }
                }
                for (group, own) in row.steps[chunk * in_chunk..][..spans.len()]
                    .iter()
                    .enumerate()
                    .take_while(|_| format.stepped)
                {
                    panel[steps.start + (group * format.lines() + line) * PANEL + output] = own[line] as u8;
                }
            }
        }
        let (strips, codes) =
            (from_fn(|row| &rows[row].codes.as_chunks().0[chunk * CHUNK..]), &mut panel[codes]);
        match format.codes.bits() {
            4 => write_planes::<4>(strips, codes),
            5 => write_planes::<5>(strips, codes),
            6 => write_planes::<6>(strips, codes),
            _ => write_bytes(strips, codes),
        }
    }
}

/// Each output's codes, from the start of a chunk.
type Strips<'a> = [&'a [[u8; STRIP]]; PANEL];

fn number_place(layout: &Layout, slot: usize, line: usize, output: usize) -> usize {
    let scales = layout.format.scales;
    let place = if scales == Element::Bf16 { bf16_place(output) } else { output };
    ((slot * layout.format.lines() + line) * PANEL + place) * scales.size()
}

fn write_bytes(rows: Strips, codes: &mut [u8]) {
    for (strip, lines) in bytemuck::cast_slice_mut::<_, [[[u8; 2]; PANEL]; 8]>(codes).iter_mut().enumerate() {
        for (output, row) in rows.iter().enumerate() {
            for (line, pair) in lines.iter_mut().zip(row[strip].as_chunks().0) {
                line[output] = *pair;
            }
        }
    }
}

/// Works on four inputs at once, a byte for each.
fn write_planes<const BITS: usize>(rows: Strips, codes: &mut [u8]) {
    const BYTES: u32 = 0x0101_0101;
    let width = BITS - LOW_BITS;
    let lines = bytemuck::cast_slice_mut::<_, [[u8; 4]; HALF]>(codes);
    for (strip, lines) in lines.as_chunks_mut::<BITS>().0.iter_mut().enumerate() {
        for output in 0..HALF {
            let [top, bottom] =
                [output, output + HALF].map(|row| bytemuck::cast::<_, [u32; 4]>(rows[row][strip]));
            let mut words = [0; BITS];
            for (quad, (top, bottom)) in top.into_iter().zip(bottom).enumerate() {
                words[quad] = top & (15 * BYTES) | (bottom & (15 * BYTES)) << LOW_BITS;
                if width > 0 {
                    let (line, shift) = field(width, 2 * quad);
                    let high = |codes: u32| codes >> LOW_BITS & (((1 << width) - 1) * BYTES);
                    words[LOW_BITS + line] |= (high(top) | high(bottom) << width) << shift;
                }
            }
            for (line, word) in lines.iter_mut().zip(words) {
                let [first, second, third, fourth] = word.to_le_bytes();
                line[output] = [first, third, second, fourth];
            }
        }
    }
}

/// One output's part of a panel.
pub(super) fn read_row(layout: &Layout, map: &PanelMap, panel: &[u8], output: usize) -> CodedRow {
    let (format, in_chunk, mut row) =
        (layout.format, CHUNK * STRIP / layout.format.group, layout.blank_row());
    for (group, (&span, &slot)) in layout.spans.iter().zip(&map.slots).enumerate() {
        let [steps, numbers, _] = map.chunk(group / in_chunk).map(|bytes| &panel[bytes]);
        for line in 0..format.lines() {
            row.scales[span as usize][line] =
                format.scales.read(&numbers[number_place(layout, slot as usize, line, output)..], 0);
            if format.stepped {
                row.steps[group][line] =
                    steps[(group % in_chunk * format.lines() + line) * PANEL + output] as i8;
            }
        }
    }
    let bits = format.codes.bits();
    let strips = (0..map.chunks)
        .flat_map(|chunk| bytemuck::cast_slice::<_, Line>(&panel[map.chunk(chunk)[2].clone()]).chunks(bits));
    for (codes, lines) in row.codes.chunks_mut(STRIP).zip(strips) {
        for (input, code) in codes.iter_mut().enumerate() {
            let plane = |lines: &[Line], width: usize| {
                let (line, shift) = field(width, input / 2);
                let word = lines[line][2 * (output % HALF) + input % 2];
                (word >> (shift + output / HALF * width) & ((1 << width) - 1)) as u8
            };
            *code = match bits {
                8 => lines[input / 2][output].to_le_bytes()[input % 2],
                LOW_BITS => plane(lines, LOW_BITS),
                _ => plane(lines, LOW_BITS) | plane(&lines[LOW_BITS..], bits - LOW_BITS) << LOW_BITS,
            };
        }
    }
    row
}
