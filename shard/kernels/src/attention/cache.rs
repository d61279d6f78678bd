//! One layer's keys and values, as `f16` in blocks.
//!
//! Each head of a block is a page, laid out as panels for the matmul's inner loop: its keys by 16
//! tokens, and then its values by 16 dimensions.

use bytemuck::{cast_slice, cast_slice_mut};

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
}

impl Layout {
    /// The head size in whole panels.
    pub fn padded_dim(self) -> usize {
        self.head_dim.next_multiple_of(PANEL)
    }

    fn key_lines(self) -> usize {
        self.head_dim * BLOCK_TOKENS / PANEL
    }

    fn page_lines(self) -> usize {
        self.key_lines() + self.padded_dim() * BLOCK_TOKENS / PANEL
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
        let (keys, values) =
            block[head * self.page_lines()..][..self.page_lines()].split_at_mut(self.key_lines());
        let keys = &mut keys[offset / PANEL * self.head_dim..][..self.head_dim];
        for (lines, key) in keys.chunks_mut(LANES).zip(key.chunks(LANES)) {
            for (line, bits) in lines.iter_mut().zip(narrow(s, key)) {
                line[offset % PANEL] = bits;
            }
        }
        for (panel, value) in value.chunks(PANEL).enumerate() {
            values[panel * BLOCK_TOKENS + offset] = narrow(s, value);
        }
    }
}

/// Always finite. Attention gives unused places a weight of zero, and whatever another sequence
/// left there must not turn that product into NaN.
#[inline(always)]
fn narrow<S: Simd>(s: S, values: &[f32]) -> [u16; LANES] {
    const LARGEST: f32 = 65504.0;
    let values = math::load_padded(s, values, 0.0);
    s.narrow_f16(s.min(s.max(values, s.splat(-LARGEST)), s.splat(LARGEST)))
}

impl KvCache {
    /// Reserves address space. Memory is taken as blocks are first written.
    pub fn new(blocks: usize, kv_heads: usize, head_dim: usize) -> Result<Self, OutOfMemory> {
        assert!(kv_heads > 0 && head_dim > 0);
        let region = Region::staggered(blocks.saturating_mul(Self::block_bytes(kv_heads, head_dim)))?;
        Ok(Self { region, layout: Layout { kv_heads, head_dim } })
    }

    pub fn block_bytes(kv_heads: usize, head_dim: usize) -> usize {
        Layout { kv_heads, head_dim }.block_lines() * size_of::<F16>()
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
}
