//! One layer's keys and values, in 16 bits each, in blocks.
//!
//! Each head of a block is a page, laid out as panels for the matmul's inner loop: its keys by 16
//! tokens, and then its values by 16 dimensions. A latent cache has only keys, which are its values too.
//! A scaled one ends each page with the sizes of its tokens' keys, and then those of their values.

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;

use crate::OutOfMemory;
use crate::matmul::PANEL;
use crate::matmul::dense::F16;
use crate::memory::Region;
use crate::simd::{LANES, Simd, math};

pub const BLOCK_TOKENS: usize = 32;

pub struct KvCache {
    region: Region,
    pub(super) layout: Layout,
}

#[derive(Clone, Copy)]
pub(super) struct Layout {
    pub kv_heads: usize,
    pub head_dim: usize,
    pub format: Format,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Format {
    F16,
    /// `f16` keys, and no values.
    Latent,
    /// Integers, in parts of the size of their key or value.
    Scaled,
}

/// How many parts that is.
const PARTS: f32 = i16::MAX as f32;
/// The largest `f16`.
const LARGEST: f32 = 65504.0;
const PAGE_PANELS: usize = BLOCK_TOKENS / PANEL;

impl Layout {
    /// The head size in whole panels.
    pub fn padded_dim(self) -> usize {
        self.head_dim.next_multiple_of(PANEL)
    }

    fn key_lines(self) -> usize {
        self.head_dim * BLOCK_TOKENS / PANEL
    }

    fn value_lines(self) -> usize {
        if self.format == Format::Latent { 0 } else { self.padded_dim() * PAGE_PANELS }
    }

    fn page_lines(self) -> usize {
        self.key_lines()
            + self.value_lines()
            + if self.format == Format::Scaled { 2 * PAGE_PANELS } else { 0 }
    }

    pub fn block_lines(self) -> usize {
        self.kv_heads * self.page_lines()
    }

    /// Writes one head of the token at `offset` in `block`.
    #[inline(always)]
    pub fn write<S: Simd>(
        self,
        s: S,
        block: &mut [F16],
        head: usize,
        offset: usize,
        key: &[f32],
        value: &[f32],
    ) {
        let page = &mut block[head * self.page_lines()..][..self.page_lines()];
        let (keys, rest) = page.split_at_mut(self.key_lines());
        let (values, sizes) = rest.split_at_mut(self.value_lines());
        let [mut key_scale, mut value_scale] = [None; 2];
        if self.format == Format::Scaled {
            let (key_size, value_size) = (size(s, key), size(s, value));
            let sizes = sizes.as_flattened_mut();
            (sizes[offset], sizes[BLOCK_TOKENS + offset]) = (key_size.to_bits(), value_size.to_bits());
            (key_scale, value_scale) = (Some(PARTS / key_size.to_f32()), Some(PARTS / value_size.to_f32()));
        }
        let keys = &mut keys[offset / PANEL * self.head_dim..][..self.head_dim];
        for (lines, key) in keys.chunks_mut(LANES).zip(key.chunks(LANES)) {
            for (line, bits) in lines.iter_mut().zip(narrow(s, key, key_scale)) {
                line[offset % PANEL] = bits;
            }
        }
        for (panel, value) in value.chunks(PANEL).enumerate() {
            values[panel * BLOCK_TOKENS + offset] = narrow(s, value, value_scale);
        }
    }
}

/// A positive `f16` just above every magnitude in `values`, if there is one.
#[inline(always)]
fn size<S: Simd>(s: S, values: &[f32]) -> f16 {
    let mut largest = s.splat(0.0);
    for values in values.chunks(LANES) {
        let values = math::load_padded(s, values, 0.0);
        largest = s.max(s.max(values, s.sub(s.splat(0.0), values)), largest);
    }
    f16::from_f32((math::max_lane(s, largest) * 1.001).clamp(f16::MIN_POSITIVE.to_f32(), LARGEST))
}

/// Always finite. Attention gives unused places a weight of zero, and whatever another sequence
/// left there must not turn that product into NaN.
#[inline(always)]
fn narrow<S: Simd>(s: S, values: &[f32], scale: Option<f32>) -> [u16; LANES] {
    let values = math::load_padded(s, values, 0.0);
    let Some(scale) = scale else {
        return s.narrow_f16(s.min(s.max(values, s.splat(-LARGEST)), s.splat(LARGEST)));
    };
    let parts = s.min(s.max(s.mul(values, s.splat(scale)), s.splat(-PARTS)), s.splat(PARTS));
    s.unload_ints(s.round(parts)).map(|parts| parts as u16)
}

/// Multiplies the scores or weights of a page's tokens by the steps that `sizes` imply.
#[inline(always)]
pub(super) fn rescale<S: Simd>(s: S, x: &mut [f32], sizes: &[F16]) {
    for (x, sizes) in x.as_chunks_mut().0.iter_mut().zip(sizes) {
        *x = s.unload(s.mul(s.load(x), s.mul(s.widen_f16(sizes), s.splat(PARTS.recip()))));
    }
}

impl KvCache {
    /// Reserves address space. Memory is taken as blocks are first written.
    pub fn new(blocks: usize, kv_heads: usize, head_dim: usize) -> Result<Self, OutOfMemory> {
        Self::with_layout(blocks, Layout { kv_heads, head_dim, format: Format::F16 })
    }

    /// A cache of one head, whose keys serve as its values.
    pub fn latent(blocks: usize, head_dim: usize) -> Result<Self, OutOfMemory> {
        Self::with_layout(blocks, Layout { kv_heads: 1, head_dim, format: Format::Latent })
    }

    /// A cache of integers with a scale for each key and value. Its errors are an eighth of `f16`'s, unless
    /// a few dimensions dwarf the others.
    pub fn scaled(blocks: usize, kv_heads: usize, head_dim: usize) -> Result<Self, OutOfMemory> {
        Self::with_layout(blocks, Layout { kv_heads, head_dim, format: Format::Scaled })
    }

    fn with_layout(blocks: usize, layout: Layout) -> Result<Self, OutOfMemory> {
        assert!(layout.kv_heads > 0 && layout.head_dim > 0);
        let region = Region::staggered(blocks.saturating_mul(layout.block_lines() * size_of::<F16>()))?;
        Ok(Self { region, layout })
    }

    pub fn block_bytes(kv_heads: usize, head_dim: usize) -> usize {
        Layout { kv_heads, head_dim, format: Format::F16 }.block_lines() * size_of::<F16>()
    }

    pub fn copy_block(&mut self, from: usize, to: usize) {
        let lines = self.layout.block_lines();
        self.lines_mut().copy_within(from * lines..(from + 1) * lines, to * lines);
    }

    pub(super) fn lines_mut(&mut self) -> &mut [F16] {
        cast_slice_mut(self.region.bytes_mut())
    }

    /// The keys and the values of one head of a block.
    #[inline(always)]
    pub(super) fn page(&self, block: u32, head: usize) -> (&[F16], &[F16]) {
        let lines = self.layout.page_lines();
        let page = block as usize * self.layout.kv_heads + head;
        cast_slice(self.region.bytes())[page * lines..][..lines].split_at(self.layout.key_lines())
    }

    /// The sizes of the keys and of the values in a page of a scaled cache.
    #[inline(always)]
    pub(super) fn sizes(&self, block: u32, head: usize) -> (&[F16], &[F16]) {
        self.page(block, head).1[self.layout.value_lines()..].split_at(PAGE_PANELS)
    }
}
