//! The inner loops for weights with integer levels.
//!
//! A few rows read the levels straight from the panels. For more, each chunk of a panel is unpacked once into
//! the first-level cache, and all rows pass over it. A group's dot product is exact, so both give the same bits.

use std::array::from_fn;
use std::cell::RefCell;
use std::ops::Range;

use super::chunked::{Pass, Vector};
use super::format::Offsets;
use super::inputs::{Group, Inputs};
use super::panel::{CHUNK, Line};
use super::unpack::{Factors, Levels, Panels};
use super::{PANEL, Prefetch, Product, Sums, TASK_PANELS, TILE_ROWS, Target, even_pieces, fits};
use crate::memory::CACHE_LINE;
use crate::simd::Simd;

/// The most rows for which unpacking into memory does not pay.
pub(super) const DIRECT_ROWS: usize = 1;

/// Repeats `$body` for each index below `$count`, which is at most 16, so that every shift is a constant.
macro_rules! unrolled {
    ($index:ident < $count:expr, $body:block) => {
        unrolled!($index < $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    ($index:ident < $count:expr, $body:block, $($value:literal)*) => {$(
        if const { $value < $count } {
            let $index: usize = $value;
            $body
        }
    )*};
}

/// Adds one group's products to a tile. `levels` gives those of a panel for a word of the inputs.
#[inline(always)]
fn add_group<S: Simd, const ROWS: usize, const PANELS: usize, const WORDS: usize, const BYTES: bool>(
    s: S,
    sums: &mut [[Vector; PANELS]; ROWS],
    inputs: [&Group<WORDS, BYTES>; ROWS],
    levels: impl Fn(usize, usize) -> S::Ints,
    (factors, has_offsets): ([&[[f32; PANEL]; 2]; PANELS], bool),
) {
    let mut dots = [[s.splat_int(0); PANELS]; ROWS];
    for row in 0..ROWS {
        dots[row] = [s.splat_int(inputs[row].start); PANELS];
    }
    unrolled!(word < WORDS, {
        let mut weights = [s.splat_int(0); PANELS];
        for (panel, weights) in weights.iter_mut().enumerate() {
            *weights = levels(panel, word);
        }
        for (dots, inputs) in dots.iter_mut().zip(inputs) {
            let x = s.splat_int(inputs.words[word]);
            for (dots, weights) in dots.iter_mut().zip(weights) {
                *dots = if BYTES { s.dot_quads(weights, x, *dots) } else { s.dot_pairs(weights, x, *dots) };
            }
        }
    });
    // A branch for each sum would cost registers.
    if has_offsets {
        add_dots::<S, _, _, _, _, true>(s, sums, dots, inputs, factors)
    } else {
        add_dots::<S, _, _, _, _, false>(s, sums, dots, inputs, factors)
    }
}

#[inline(always)]
fn add_dots<
    S: Simd,
    const ROWS: usize,
    const PANELS: usize,
    const WORDS: usize,
    const BYTES: bool,
    const OFFSETS: bool,
>(
    s: S,
    sums: &mut [[Vector; PANELS]; ROWS],
    dots: [[S::Ints; PANELS]; ROWS],
    inputs: [&Group<WORDS, BYTES>; ROWS],
    factors: [&[[f32; PANEL]; 2]; PANELS],
) {
    for (panel, [scales, offsets]) in factors.into_iter().enumerate() {
        let (scales, offsets) = (s.load(scales), s.load(offsets));
        for row in 0..ROWS {
            let (dots, Vector(held)) = (dots[row][panel], &mut sums[row][panel]);
            let dots = s.to_floats(if BYTES { s.join_quads(dots) } else { dots });
            let mut sum = s.mul_add(dots, s.mul(scales, s.splat(inputs[row].scale)), s.load(held));
            if OFFSETS {
                sum = s.mul_add(offsets, s.splat(inputs[row].sum), sum);
            }
            *held = s.unload(sum);
        }
    }
}

pub(super) struct Quantized<'a, L, const BITS: usize, const WORDS: usize, const BYTES: bool> {
    pub panels: Panels<'a>,
    pub inputs: Inputs<WORDS, BYTES>,
    pub levels: L,
}

impl<L: Levels<BITS>, const BITS: usize, const WORDS: usize, const BYTES: bool>
    Quantized<'_, L, BITS, WORDS, BYTES>
{
    const STRIPS: usize = Group::<WORDS, BYTES>::STRIPS;
    const STRIP_WORDS: usize = Group::<WORDS, BYTES>::STRIP_WORDS;
    const IN_CHUNK: usize = Group::<WORDS, BYTES>::IN_CHUNK;

    /// What a word of a group's inputs multiplies.
    #[inline(always)]
    fn levels<S: Simd>(&self, s: S, strips: &[[Line; BITS]], word: usize) -> S::Ints {
        let (strip, word) = (&strips[word / Self::STRIP_WORDS], word % Self::STRIP_WORDS);
        if BYTES { self.levels.quad(s, strip, word) } else { self.levels.pair(s, strip, word) }
    }

    fn has_offsets(&self) -> bool {
        self.panels.layout.format.offsets != Offsets::Symmetric
    }

    /// Multiplies any number of rows.
    ///
    /// # Safety
    /// No other task may have these rows of these panels.
    pub unsafe fn task<S: Simd>(&self, s: S, target: Target, rows: Range<usize>, panels: Range<usize>) {
        let (task, chunks) = ((rows.clone(), panels), (self.panels.map.chunks, self.panels.map.stride));
        // SAFETY: the caller's promise.
        UNPACKED.with_borrow_mut(|unpacked| unsafe {
            if const { fits::<S>(TILE_ROWS, TASK_PANELS) } {
                target.by_chunks::<S, TASK_PANELS>(s, task, chunks, |pass| {
                    self.add::<S, TASK_PANELS>(s, target, &rows, pass, unpacked)
                })
            } else {
                target.by_chunks::<S, 1>(s, task, chunks, |pass| {
                    self.add::<S, 1>(s, target, &rows, pass, unpacked)
                })
            }
        })
    }

    fn add<S: Simd, const PANELS: usize>(
        &self,
        s: S,
        target: Target,
        rows: &Range<usize>,
        Pass { chunk, panels, sums, next }: Pass,
        unpacked: &mut [Unpacked; TASK_PANELS],
    ) {
        let (map, tiles) = (self.panels.map, even_pieces(0..rows.len(), TILE_ROWS));
        let slots = &map.slots[chunk * Self::IN_CHUNK..map.slots.len().min((chunk + 1) * Self::IN_CHUNK)];
        // If the panels run out, the tile's other sums are made from stale levels, and never read.
        for (panel, unpacked) in panels.zip(&mut *unpacked) {
            self.unpack(s, target.section.panels(panel..panel + 1), chunk, slots, unpacked);
        }
        // The tiles fetch what comes next between them.
        let fetched_lines =
            map.stride.max(map.bytes / map.chunks).div_ceil(CACHE_LINE * Self::IN_CHUNK * tiles.len());
        for (index, tile) in tiles.enumerate() {
            let from = next.wrapping_add(index * Self::IN_CHUNK * fetched_lines * CACHE_LINE);
            let block = Block {
                unpacked,
                inputs: self.inputs.of(chunk, rows.start + tile.start, tile.len()),
                groups: slots.len(),
                has_offsets: self.has_offsets(),
                prefetch: Prefetch { from, apart: map.bytes, step: CACHE_LINE },
                fetched_lines,
            };
            block.add::<S, PANELS>(s, &mut sums[tile.start * PANELS..tile.end * PANELS]);
        }
    }

    #[inline(always)]
    fn unpack<S: Simd>(&self, s: S, panel: &[u8], chunk: usize, slots: &[u32], unpacked: &mut Unpacked) {
        let strips = self.panels.open(s, panel, chunk, slots, &mut unpacked.factors).as_chunks::<BITS>().0;
        s.enable(
            #[inline(always)]
            || {
                for (strips, out) in
                    strips.chunks_exact(Self::STRIPS).zip(unpacked.levels.as_chunks_mut::<WORDS>().0)
                {
                    unrolled!(word < WORDS, { out[word] = s.unload_ints(self.levels(s, strips, word)) });
                }
            },
        )
    }
}

impl<L: Levels<BITS>, const BITS: usize, const WORDS: usize, const BYTES: bool> Product
    for Quantized<'_, L, BITS, WORDS, BYTES>
{
    const TALLEST: usize = DIRECT_ROWS;

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        s: S,
        row: usize,
        panels: &[u8],
        prefetch: Prefetch,
    ) -> Sums<S, ROWS, PANELS> {
        let (map, prefetch) = (self.panels.map, self.panels.prefetcher(s, prefetch));
        let (mut sums, mut factors) =
            ([[[Vector([0.0; PANEL])]; ROWS]; PANELS], [Factors::default(); PANELS]);
        for (chunk, slots) in map.slots.chunks(Self::IN_CHUNK).enumerate() {
            let (inputs, mut codes) = (self.inputs.of(chunk, row, ROWS), [&[][..]; PANELS]);
            for (panel, (codes, factors)) in codes.iter_mut().zip(&mut factors).enumerate() {
                let lines = self.panels.open(s, &panels[panel * map.bytes..], chunk, slots, factors);
                *codes = &lines.as_chunks::<BITS>().0[..slots.len() * Self::STRIPS];
            }
            for group in 0..slots.len().min(Self::IN_CHUNK) {
                let inputs = from_fn(|row| &inputs[row * Self::IN_CHUNK + group]);
                for panel in 0..PANELS {
                    let (strips, first) = (
                        &codes[panel][group * Self::STRIPS..][..Self::STRIPS],
                        chunk * CHUNK + group * Self::STRIPS,
                    );
                    add_group(
                        s,
                        &mut sums[panel],
                        inputs,
                        #[inline(always)]
                        |_, word| {
                            if word % (Self::STRIP_WORDS / 4) == 0 {
                                let quad = word / (Self::STRIP_WORDS / 4);
                                prefetch(panel, first + quad / 4, quad % 4);
                            }
                            self.levels(s, strips, word)
                        },
                        ([&factors[panel].0[group]], self.has_offsets()),
                    );
                }
            }
        }
        from_fn(|row| from_fn(|panel| s.load(&sums[panel][row][0].0)))
    }
}

/// One chunk of a panel.
#[derive(Clone, Copy)]
#[repr(C)]
struct Unpacked {
    factors: Factors,
    /// For each word of the inputs.
    levels: [[i32; PANEL]; 8 * CHUNK],
}

thread_local! {
    static UNPACKED: RefCell<Box<[Unpacked; TASK_PANELS]>> =
        RefCell::new(Box::new([Unpacked { factors: Factors::default(), levels: [[0; PANEL]; _] }; _]));
}

/// One tile's work on one chunk. It is the same for every format.
struct Block<'a, const WORDS: usize, const BYTES: bool> {
    unpacked: &'a [Unpacked; TASK_PANELS],
    inputs: &'a [Group<WORDS, BYTES>],
    groups: usize,
    has_offsets: bool,
    prefetch: Prefetch,
    /// For each group and panel.
    fetched_lines: usize,
}

impl<const WORDS: usize, const BYTES: bool> Block<'_, WORDS, BYTES> {
    #[inline(always)]
    fn add<S: Simd, const PANELS: usize>(&self, s: S, sums: &mut [Vector]) {
        macro_rules! tile_of_height {
            ($($rows:literal)*) => {
                match sums.len() / PANELS {
                    $($rows => s.enable(#[inline(always)] || self.tile::<S, $rows, PANELS>(s, sums)),)*
                    _ => unreachable!("the tile is too high"),
                }
            };
        }
        tile_of_height!(1 2 3 4 5 6)
    }

    #[inline(always)]
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(&self, s: S, sums: &mut [Vector]) {
        let in_chunk = Group::<WORDS, BYTES>::IN_CHUNK;
        let (inputs, mut ahead) = (&self.inputs[..ROWS * in_chunk], self.prefetch.from);
        // They stay in memory, since the dot products may take every register.
        let sums = &mut sums.as_chunks_mut::<PANELS>().0.as_chunks_mut::<ROWS>().0[0];
        for group in 0..self.groups.min(in_chunk) {
            for _ in 0..self.fetched_lines {
                (0..PANELS).for_each(|panel| s.prefetch(ahead.wrapping_add(panel * self.prefetch.apart)));
                ahead = ahead.wrapping_add(CACHE_LINE);
            }
            add_group(
                s,
                sums,
                from_fn(|row| &inputs[row * in_chunk + group]),
                #[inline(always)]
                |panel, word| s.load_ints(&self.unpacked[panel].levels[group * WORDS + word]),
                (from_fn(|panel| &self.unpacked[panel].factors.0[group]), self.has_offsets),
            );
        }
    }
}
