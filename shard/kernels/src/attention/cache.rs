//! One layer's keys and values, in blocks.
//!
//! Each head of a block is a page, laid out as panels for the matmul's inner loop: its keys by 16
//! tokens, and then its values by 16 dimensions. A latent cache has only keys, which are its values too.
//! A cache of integers ends each page with the sizes of its tokens' keys, and then those of their values.

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use half::f16;

use crate::OutOfMemory;
use crate::matmul::PANEL;
use crate::matmul::dense::F16;
use crate::memory::{CACHE_LINE, Region};
use crate::simd::{LANES, Simd, math};

pub const BLOCK_TOKENS: usize = 32;

pub struct KvCache {
    region: Region,
    pub(super) layout: KvLayout,
}

/// What a cache holds for each token.
#[derive(Clone, Copy, Debug)]
pub struct KvLayout {
    pub kv_heads: usize,
    pub head_dim: usize,
    pub element: KvElement,
    /// Whether it has keys and no values.
    pub latent: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KvElement {
    F32,
    F16,
    /// In parts of the size of its key or value. Its errors are an eighth of `f16`'s, unless a few dimensions
    /// dwarf the others.
    I16,
    /// Likewise in parts.
    I8,
}

/// The largest `f16`.
const LARGEST: f32 = 65504.0;
const PAGE_PANELS: usize = BLOCK_TOKENS / PANEL;

impl KvElement {
    #[inline(always)]
    fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::I16 => 2,
            Self::I8 => 1,
        }
    }

    /// How many parts a size has, for integers.
    #[inline(always)]
    pub(super) fn parts(self) -> Option<f32> {
        match self {
            Self::F32 | Self::F16 => None,
            Self::I16 => Some(i16::MAX.into()),
            Self::I8 => Some(i8::MAX.into()),
        }
    }
}

impl KvLayout {
    fn plain(kv_heads: usize, head_dim: usize) -> Self {
        Self { kv_heads, head_dim, element: KvElement::F16, latent: false }
    }

    /// The head size in whole panels.
    #[inline(always)]
    pub(super) fn padded_dim(self) -> usize {
        self.head_dim.next_multiple_of(PANEL)
    }

    #[inline(always)]
    fn key_bytes(self) -> usize {
        self.head_dim * BLOCK_TOKENS * self.element.size()
    }

    #[inline(always)]
    fn value_bytes(self) -> usize {
        if self.latent { 0 } else { self.padded_dim() * BLOCK_TOKENS * self.element.size() }
    }

    #[inline(always)]
    fn page_bytes(self) -> usize {
        self.key_bytes() + self.value_bytes() + self.element.parts().map_or(0, |_| size_of::<Sizes>())
    }

    pub(super) fn block_bytes(self) -> usize {
        self.kv_heads * self.page_bytes()
    }

    /// Writes one head of the token at `offset` in `block`.
    ///
    /// Every number is finite. Attention gives unused places a weight of zero, and whatever another sequence
    /// left there must not turn that product into NaN.
    #[inline(always)]
    pub(super) fn write<S: Simd>(
        self,
        s: S,
        block: &mut [u8],
        head: usize,
        offset: usize,
        key: &[f32],
        value: &[f32],
    ) {
        // A key touches every line of its panel, and the next head's are seldom in any cache.
        let panel = self.key_bytes() / PAGE_PANELS;
        let next = block.as_ptr().wrapping_add((head + 1) * self.page_bytes() + offset / PANEL * panel);
        (0..panel).step_by(CACHE_LINE).for_each(|at| s.prefetch(next.wrapping_add(at)));
        let page = &mut block[head * self.page_bytes()..][..self.page_bytes()];
        let (page, sizes) = page.split_at_mut(self.key_bytes() + self.value_bytes());
        let mut scales = [1.0; 2];
        if let Some(parts) = self.element.parts() {
            let key_size = size(s, key);
            let both = [key_size, if self.latent { key_size } else { size(s, value) }];
            let sizes = cast_slice_mut(sizes);
            (sizes[offset], sizes[BLOCK_TOKENS + offset]) = both.into();
            scales = both.map(|size| parts / size.to_f32());
        }
        let largest = if self.element == KvElement::F32 { f32::MAX } else { LARGEST };
        let token = Token { offset, key, value, scales, limit: self.element.parts().unwrap_or(largest) };
        match self.element {
            KvElement::F32 => token.write(
                s,
                page,
                #[inline(always)]
                |x| s.unload(x),
            ),
            KvElement::F16 => token.write(
                s,
                page,
                #[inline(always)]
                |x| s.narrow_f16(x),
            ),
            KvElement::I16 => token.write(
                s,
                page,
                #[inline(always)]
                |x| s.unload_ints(s.round(x)).map(|x| x as i16),
            ),
            KvElement::I8 => token.write(
                s,
                page,
                #[inline(always)]
                |x| s.unload_ints(s.round(x)).map(|x| x as i8),
            ),
        }
    }
}

/// Those of a page's keys, and those of its values.
pub(super) type Sizes = [[F16; PAGE_PANELS]; 2];

/// One head of a token, on its way into a page.
struct Token<'a> {
    offset: usize,
    key: &'a [f32],
    value: &'a [f32],
    scales: [f32; 2],
    limit: f32,
}

impl Token<'_> {
    #[inline(always)]
    fn write<S: Simd, T: Pod>(&self, s: S, page: &mut [u8], narrow: impl Fn(S::Floats) -> [T; PANEL]) {
        let Self { offset, key, value, scales, .. } = *self;
        let (keys, values) =
            cast_slice_mut::<_, T>(page).as_chunks_mut().0.split_at_mut(PAGE_PANELS * key.len());
        for (lines, key) in
            keys[offset / PANEL * key.len()..][..key.len()].chunks_mut(LANES).zip(key.chunks(LANES))
        {
            for (line, number) in lines.iter_mut().zip(narrow(self.scaled(s, key, scales[0]))) {
                line[offset % PANEL] = number;
            }
        }
        for (panel, value) in value.chunks(PANEL).enumerate() {
            values[panel * BLOCK_TOKENS + offset] = narrow(self.scaled(s, value, scales[1]));
        }
    }

    #[inline(always)]
    fn scaled<S: Simd>(&self, s: S, values: &[f32], scale: f32) -> S::Floats {
        let scaled = s.mul(math::load_padded(s, values, 0.0), s.splat(scale));
        s.min(s.max(scaled, s.splat(-self.limit)), s.splat(self.limit))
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

/// Multiplies the scores or weights of a page's tokens by the steps that `sizes` imply.
#[inline(always)]
pub(super) fn rescale<S: Simd>(s: S, x: &mut [f32], sizes: &[F16; PAGE_PANELS], parts: f32) {
    for (x, sizes) in x.as_chunks_mut().0.iter_mut().zip(sizes) {
        *x = s.unload(s.mul(s.load(x), s.mul(s.widen_f16(sizes), s.splat(parts.recip()))));
    }
}

impl KvCache {
    /// A cache of `f16`.
    pub fn new(blocks: usize, kv_heads: usize, head_dim: usize) -> Result<Self, OutOfMemory> {
        Self::with_layout(blocks, KvLayout::plain(kv_heads, head_dim))
    }

    /// Likewise of one head, whose keys serve as its values.
    pub fn latent(blocks: usize, head_dim: usize) -> Result<Self, OutOfMemory> {
        Self::with_layout(blocks, KvLayout { latent: true, ..KvLayout::plain(1, head_dim) })
    }

    /// A cache of [`KvElement::I16`].
    pub fn scaled(blocks: usize, kv_heads: usize, head_dim: usize) -> Result<Self, OutOfMemory> {
        Self::with_layout(blocks, KvLayout { element: KvElement::I16, ..KvLayout::plain(kv_heads, head_dim) })
    }

    /// Reserves address space. Memory is taken as blocks are first written.
    pub fn with_layout(blocks: usize, layout: KvLayout) -> Result<Self, OutOfMemory> {
        assert!(layout.kv_heads > 0 && layout.head_dim > 0);
        Ok(Self { region: Region::staggered(blocks.saturating_mul(layout.block_bytes()))?, layout })
    }

    /// Of a cache of `f16`.
    pub fn block_bytes(kv_heads: usize, head_dim: usize) -> usize {
        KvLayout::plain(kv_heads, head_dim).block_bytes()
    }

    pub fn copy_block(&mut self, from: usize, to: usize) {
        let bytes = self.layout.block_bytes();
        self.bytes_mut().copy_within(from * bytes..(from + 1) * bytes, to * bytes);
    }

    pub(super) fn bytes_mut(&mut self) -> &mut [u8] {
        self.region.bytes_mut()
    }

    /// One head of a block.
    #[inline(always)]
    pub(super) fn page<L: Pod>(&self, block: u32, head: usize) -> Page<'_, L> {
        let bytes = self.layout.page_bytes();
        let page = &self.region.bytes()[(block as usize * self.layout.kv_heads + head) * bytes..][..bytes];
        let (keys, rest) = page.split_at(self.layout.key_bytes());
        let (values, sizes) = rest.split_at(self.layout.value_bytes());
        Page { keys: cast_slice(keys), values: cast_slice(values), sizes: cast_slice(sizes) }
    }
}

/// In lines of the cache's element.
#[derive(Clone, Copy)]
pub(super) struct Page<'a, L> {
    pub keys: &'a [L],
    pub values: &'a [L],
    /// One, in a cache of integers.
    pub sizes: &'a [Sizes],
}
