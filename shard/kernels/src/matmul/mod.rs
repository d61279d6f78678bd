//! Multiplies activations by packed weights.
//!
//! A matrix is packed once into panels of 16 outputs. Each output sums over its inputs in order,
//! whatever the shape of the tile that computes it, and that is what makes the product batch-invariant.

mod chunked;
pub(crate) mod dense;
mod format;
mod fp8;
mod inputs;
mod low_rank;
mod pack;
mod panel;
mod quantize;
mod quantized;
mod rows;
mod unpack;
mod widened;

use std::mem::MaybeUninit;
use std::ops::Range;

pub use format::{Coded, CodedRow, Codes, Format, Layout, Offsets, PADDING};
pub use inputs::ActivationBits;
pub use low_rank::LowRank;
pub use pack::{PackedMatrix, Quantization, SectionParts, Weights};
pub use panel::{PanelMap, pack_panel};
pub use quantize::Quantizer;
pub use rows::{Element, Rows};

use self::chunked::CHUNKED_TASK_ROWS;
use self::dense::Dense;
use self::fp8::Fp8;
use self::pack::{Kind, Section};
use self::quantized::{DIRECT_ROWS, Quantized};
use self::unpack::{Integers, Levels, Panels};
use crate::Kernels;
use crate::memory::CACHE_LINE;
use crate::output::{SharedMut, written_by};
use crate::simd::{LANES, Simd, math, with_simd};

/// Outputs in a panel: one vector.
pub const PANEL: usize = LANES;
/// Rows in a tile. Their sums fill most of the registers: for one panel with AVX2, and four with AVX-512.
pub(crate) const TILE_ROWS: usize = 6;
/// Panels in a task, and in the widest tile.
const TASK_PANELS: usize = 4;
/// A task's inputs should stay in the second-level cache while its panels pass over them.
const TASK_INPUT_BYTES: usize = 256 << 10;
/// With fewer rows in a task, reading the weights once more would cost more than the cache saves.
const MIN_TASK_ROWS: usize = 8 * TILE_ROWS;

/// How far ahead a lone tile prefetches its panel, in bytes. Tiles of several panels need much less.
const LOOKAHEAD: usize = 4096;

/// The sums of `ROWS` rows by `PANELS` panels.
pub(crate) type Sums<S, const ROWS: usize, const PANELS: usize> = [[<S as Simd>::Floats; PANELS]; ROWS];

/// Whether a tile's sums and weights fit the registers. The widest tile that fits has the most sums in flight.
pub(crate) const fn fits<S: Simd>(rows: usize, panels: usize) -> bool {
    rows * panels + if rows == 1 { 1 } else { panels } < S::REGISTERS
}

/// What a tile prefetches: a cache line for each one that it reads.
#[derive(Clone, Copy)]
pub(crate) struct Prefetch {
    from: *const u8,
    /// From one panel's address to the next panel's.
    apart: usize,
    /// How far the addresses move for each cache line of a panel.
    step: usize,
}

impl Prefetch {
    /// One run from `from`, `1 / parts` as long as the tile's `panels` together.
    pub fn run(from: *const u8, panels: usize, parts: usize) -> Self {
        let apart = CACHE_LINE.div_ceil(parts);
        Self { from, apart, step: panels * apart }
    }
}

/// Activations and a weight format, ready to be multiplied one tile at a time.
trait Product: Sync {
    /// The most rows that it is ever given in a tile.
    const TALLEST: usize = TILE_ROWS;

    /// The rows from `row` by the panels that `panels` holds.
    fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        s: S,
        row: usize,
        panels: &[u8],
        prefetch: Prefetch,
    ) -> Sums<S, ROWS, PANELS>;
}

/// Cuts `rows` into the fewest pieces of at most `most`, as even as they can be.
pub(crate) fn even_pieces(
    rows: Range<usize>,
    most: usize,
) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let count = rows.len().div_ceil(most);
    let (size, longer) = (rows.len() / count.max(1), rows.len() % count.max(1));
    let edge = move |piece: usize| rows.start + piece * size + piece.min(longer);
    (0..count).map(move |piece| edge(piece)..edge(piece + 1))
}

/// The outputs of one section, in rows that are `width` long.
#[derive(Clone, Copy)]
struct Target<'a> {
    section: &'a Section,
    bias: Option<&'a [f32]>,
    out: &'a SharedMut<'a, MaybeUninit<f32>>,
    rows: usize,
    width: usize,
    columns: usize,
}

impl Target<'_> {
    /// Writes a panel's outputs for one row, each with its bias.
    ///
    /// # Safety
    /// No other task may have this row of this panel.
    #[inline(always)]
    unsafe fn write<S: Simd>(&self, s: S, row: usize, panel: usize, mut sums: S::Floats) {
        let first = self.section.rows.start + panel * PANEL;
        if let Some(bias) = self.bias {
            sums = s.add(sums, math::load_padded(s, &bias[first..], 0.0));
        }
        let at = row * self.width + first;
        // SAFETY: the caller's promise.
        let out = unsafe { self.out.part(at..at + PANEL.min(self.section.rows.end - first)) };
        match <&mut [_; PANEL]>::try_from(&mut *out) {
            Ok(whole) => _ = whole.write_copy_of_slice(&s.unload(sums)),
            Err(_) => _ = out.write_copy_of_slice(&s.unload(sums)[..out.len()]),
        }
    }
}

struct Job<'a, P> {
    product: &'a P,
    target: Target<'a>,
    /// How many runs of memory a thread reads side by side.
    streams: usize,
}

impl<P: Product> Job<'_, P> {
    /// # Safety
    /// No other task may have these rows of these panels.
    unsafe fn task<S: Simd>(&self, s: S, rows: Range<usize>, panels: Range<usize>) {
        let height = rows.len().min(TILE_ROWS);
        // A task of one tile is memory-bound, and a task of several is compute-bound.
        let widest = if rows.len() <= TILE_ROWS { self.streams } else { TASK_PANELS };
        let fit = |width| panels.len().is_multiple_of(width) && width <= widest && fits::<S>(height, width);
        // SAFETY: the caller's promise.
        unsafe {
            if fit(TASK_PANELS) {
                self.tiles::<S, TASK_PANELS>(s, rows, panels);
            } else if fit(2) {
                self.tiles::<S, 2>(s, rows, panels);
            } else {
                self.tiles::<S, 1>(s, rows, panels);
            }
        }
    }

    /// Covers a task with tiles of `PANELS` panels, which must fit the registers.
    ///
    /// # Safety
    /// No other task may have these rows of these panels, whose count is a multiple of `PANELS`.
    unsafe fn tiles<S: Simd, const PANELS: usize>(&self, s: S, rows: Range<usize>, panels: Range<usize>) {
        let (tiles, bytes) = (even_pieces(rows, TILE_ROWS), self.target.section.panel_bytes);
        let share = PANELS * bytes / tiles.len();
        for panel in panels.step_by(PANELS) {
            let start = self.target.section.panels(panel..panel).as_ptr();
            for (index, tile) in tiles.clone().enumerate() {
                let prefetch = match tiles.len() {
                    1 => Prefetch {
                        from: start.wrapping_add(LOOKAHEAD / (PANELS * PANELS)),
                        apart: bytes,
                        step: CACHE_LINE,
                    },
                    // Several tiles fetch the next panels between them, so memory and arithmetic overlap.
                    parts => Prefetch::run(start.wrapping_add(PANELS * bytes + index * share), PANELS, parts),
                };
                macro_rules! tile_of_height {
                    ($($rows:literal)*) => {
                        match tile.len() {
                            // SAFETY: the tile lies inside the task's rows and panels.
                            $($rows if const { $rows <= P::TALLEST && fits::<S>($rows, PANELS) } => unsafe {
                                self.tile::<S, $rows, PANELS>(s, tile.start, panel, prefetch)
                            },)*
                            _ => unreachable!("the tile does not fit the registers"),
                        }
                    };
                }
                tile_of_height!(1 2 3 4 5 6);
            }
        }
    }

    /// # Safety
    /// No other task may have these rows of these panels.
    #[inline(always)]
    unsafe fn tile<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        s: S,
        row: usize,
        panel: usize,
        prefetch: Prefetch,
    ) {
        let panels = self.target.section.panels(panel..panel + PANELS);
        // Nothing else shares a function with the inner loop, which needs every register.
        let sums = s.enable(
            #[inline(always)]
            || self.product.tile::<S, ROWS, PANELS>(s, row, panels, prefetch),
        );
        s.enable(
            #[inline(always)]
            || {
                for (row, sums) in (row..).zip(&sums) {
                    for (panel, &sums) in (panel..).zip(sums) {
                        // SAFETY: the caller's promise.
                        unsafe { self.target.write(s, row, panel, sums) };
                    }
                }
            },
        )
    }
}

impl Kernels {
    /// `x · matrixᵀ + bias`, for rows of `x` that hold `matrix.columns()` values each.
    pub fn linear(&self, x: &[f32], matrix: &PackedMatrix, bias: Option<&[f32]>) -> Vec<f32> {
        self.linear_in(ActivationBits::Sixteen, x, matrix, bias)
    }

    /// Likewise, with a choice of how `x` is rounded where weights are integers.
    pub fn linear_in(
        &self,
        bits: ActivationBits,
        x: &[f32],
        matrix: &PackedMatrix,
        bias: Option<&[f32]>,
    ) -> Vec<f32> {
        let (columns, width) = (matrix.columns(), matrix.rows());
        assert!(x.len().is_multiple_of(columns), "the input is not whole rows");
        assert!(bias.is_none_or(|bias| bias.len() == width), "the bias has the wrong length");
        let rows = x.len() / columns;
        let write = |out: &SharedMut<MaybeUninit<f32>>| {
            for section in &matrix.sections {
                self.multiply_section(bits, x, Target { section, bias, out, rows, width, columns });
            }
        };
        // SAFETY: the sections cover every output, and each one's tasks every row of its panels.
        unsafe { written_by(rows * width, write) }
    }

    fn multiply_section(&self, bits: ActivationBits, x: &[f32], target: Target) {
        let panels = match &target.section.kind {
            Kind::Floats(Element::Bf16) => return self.multiply_floats::<dense::Bf16>(x, target),
            Kind::Floats(Element::F16) if target.rows >= widened::MIN_ROWS && !self.isa.is_amd() => {
                return self.multiply_widened(x, target);
            }
            Kind::Floats(Element::F16) => return self.multiply_floats::<dense::F16>(x, target),
            Kind::Floats(Element::F32) => return self.multiply_floats::<dense::F32>(x, target),
            Kind::Coded(layout, map) => Panels { layout, map },
        };
        let bytes = bits == ActivationBits::Eight;
        // With 8 bits, a wider group's dot product would not fit the 16 bits that AVX2 sums it in.
        match (panels.layout.format.codes, panels.layout.format.group) {
            (Codes::Int4, 16) if bytes => self.multiply_levels::<4, 4, true>(x, panels, Integers, target),
            (Codes::Int6, 16) if bytes => self.multiply_levels::<6, 4, true>(x, panels, Integers, target),
            (Codes::Int4, 32) if bytes => self.multiply_levels::<4, 8, true>(x, panels, Integers, target),
            (Codes::Int5, 32) if bytes => self.multiply_levels::<5, 8, true>(x, panels, Integers, target),
            (Codes::Int4, 16) => self.multiply_levels::<4, 8, false>(x, panels, Integers, target),
            (Codes::Int6, 16) => self.multiply_levels::<6, 8, false>(x, panels, Integers, target),
            (Codes::Int4, 32) => self.multiply_levels::<4, 16, false>(x, panels, Integers, target),
            (Codes::Int5, 32) => self.multiply_levels::<5, 16, false>(x, panels, Integers, target),
            (Codes::Int6, 32) => self.multiply_levels::<6, 16, false>(x, panels, Integers, target),
            (Codes::Int8, 32) => self.multiply_levels::<8, 16, false>(x, panels, Integers, target),
            (Codes::Table(table), 32) => self.multiply_levels::<4, 16, false>(x, panels, table, target),
            (Codes::Fp8, 32) => {
                self.multiply(&Fp8 { panels, inputs: self.arrange_inputs(x, panels.layout) }, target)
            }
            (codes, group) => panic!("{codes:?} has no groups of {group}"),
        }
    }

    fn multiply_floats<L: dense::Line>(&self, x: &[f32], target: Target) {
        self.multiply(&Dense::<L>::new(x, target.columns), target)
    }

    fn multiply_widened(&self, x: &[f32], target: Target) {
        self.for_tasks(target, CHUNKED_TASK_ROWS, &|rows, panels| {
            // SAFETY: each task has its own rows or its own panels.
            with_simd!(self.isa, |s| unsafe { widened::task(s, x, target, (rows, panels)) })
        });
    }

    fn multiply_levels<const BITS: usize, const WORDS: usize, const BYTES: bool>(
        &self,
        x: &[f32],
        panels: Panels,
        levels: impl Levels<BITS>,
        target: Target,
    ) {
        let inputs = self.round_inputs::<WORDS, BYTES>(x, panels.layout);
        let product = Quantized::<_, BITS, WORDS, BYTES> { panels, inputs, levels };
        if target.rows <= DIRECT_ROWS {
            return self.multiply(&product, target);
        }
        self.for_tasks(target, CHUNKED_TASK_ROWS, &|rows, panels| {
            // SAFETY: each task has its own rows or its own panels.
            with_simd!(self.isa, |s| unsafe { product.task(s, target, rows, panels) })
        });
    }

    fn multiply(&self, product: &impl Product, target: Target) {
        let job = Job { product, target, streams: self.isa.streams() };
        let cached_rows = TASK_INPUT_BYTES / size_of::<f32>() / target.columns / TILE_ROWS * TILE_ROWS;
        self.for_tasks(target, cached_rows.max(MIN_TASK_ROWS), &|rows, panels| {
            // SAFETY: each task has its own rows or its own panels.
            with_simd!(self.isa, |s| unsafe { job.task(s, rows, panels) })
        });
    }

    /// Cuts a product into blocks of rows and of panels.
    fn for_tasks(
        &self,
        target: Target,
        most_rows: usize,
        task: &(dyn Fn(Range<usize>, Range<usize>) + Sync),
    ) {
        let (rows, panels) = (target.rows, target.section.rows.len().div_ceil(PANEL));
        let block_rows = rows.div_ceil(rows.div_ceil(most_rows).max(1)).next_multiple_of(TILE_ROWS).max(1);
        let groups = panels.div_ceil(TASK_PANELS);
        self.pool.run(rows.div_ceil(block_rows) * groups, &|index| {
            let (row, panel) = (index / groups * block_rows, index % groups * TASK_PANELS);
            task(row..rows.min(row + block_rows), panel..panels.min(panel + TASK_PANELS))
        });
    }
}
