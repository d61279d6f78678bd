//! Prepares activations for quantized weights. For integer levels they become integers too, with a scale for
//! each group of the weights.

use std::array::from_fn;
use std::borrow::Cow;
use std::mem::MaybeUninit;

use bytemuck::{cast, cast_slice_mut};

use super::format::{Layout, STRIP};
use super::panel::CHUNK;
use crate::Kernels;
use crate::output::{SharedMut, TASK_ELEMENTS, written_by};
use crate::simd::{LANES, Simd, math, with_simd};

/// How finely activations are rounded where they meet integer weights.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ActivationBits {
    /// Twice as fast, for integers of 4 or 5 bits, and of 6 in groups of 16. Others still take 16 bits.
    Eight,
    /// Loses next to nothing, even beside an outlier.
    Sixteen,
}

/// One row's inputs to one group of weights. A word holds four of them if `BYTES`, and otherwise two.
#[derive(Clone, Copy)]
#[repr(C)]
pub(super) struct Group<const WORDS: usize, const BYTES: bool> {
    pub words: [i32; WORDS],
    /// What a dot product starts from, so that levels count from the middle one.
    pub start: i32,
    /// Both are NaN if one of the inputs is.
    pub scale: f32,
    pub sum: f32,
}

impl<const WORDS: usize, const BYTES: bool> Group<WORDS, BYTES> {
    pub const STRIP_WORDS: usize = if BYTES { STRIP / 4 } else { STRIP / 2 };
    pub const STRIPS: usize = WORDS / Self::STRIP_WORDS;
    pub const IN_CHUNK: usize = CHUNK / Self::STRIPS;
    const ZERO: Self = Self { words: [0; WORDS], start: 0, scale: 0.0, sum: 0.0 };

    #[inline(always)]
    fn round<S: Simd>(s: S, x: &[[f32; STRIP]], centre: i32) -> Self {
        let most = if BYTES { f32::from(i8::MAX) } else { f32::from(i16::MAX) };
        let (x, mut group) = (&x[..Self::STRIPS], Self::ZERO);
        let (mut largest, mut plain, mut rounded) =
            (s.splat(f32::MIN_POSITIVE * 65536.0), s.splat(0.0), s.splat(0.0));
        for vector in x {
            largest = s.max(math::abs(s, s.load(vector)), largest);
            plain = s.add(plain, s.load(vector));
        }
        let largest = math::max_lane(s, largest);
        let factor = s.splat(most / largest);
        for (words, vector) in group.words.chunks_exact_mut(Self::STRIP_WORDS).zip(x) {
            let values = s.round(s.mul(s.load(vector), factor));
            rounded = s.add(rounded, s.to_floats(values));
            let halves = s.unload_ints(values).map(|value| value as i16);
            if BYTES {
                // In the order of the levels in a quad.
                let bytes: [i8; STRIP] = from_fn(|at| halves[at & !3 | [0, 2, 1, 3][at & 3]] as i8);
                cast_slice_mut(words).copy_from_slice(&bytes);
            } else {
                cast_slice_mut(words).copy_from_slice(&halves);
            }
        }
        let odd = s.mul(rounded, s.load(&from_fn::<_, LANES, _>(|lane| (lane % 2) as f32)));
        let [plain, total, odd, _] = s.totals([plain, rounded, odd, odd]);
        group.scale = if plain.is_nan() { plain } else { largest / most };
        group.sum = total * group.scale;
        let [total, odd] = [total, odd].map(|sum| (sum as i32).wrapping_mul(-centre));
        group.start = match BYTES && S::SPLITS_QUADS {
            true => cast([total.wrapping_sub(odd) as i16, odd as i16]),
            false => total,
        };
        group
    }
}

/// Laid out by chunk, then row, then group, so that the inputs to one chunk of weights lie together.
pub(super) struct Inputs<const WORDS: usize, const BYTES: bool> {
    groups: Vec<Group<WORDS, BYTES>>,
    rows: usize,
}

impl<const WORDS: usize, const BYTES: bool> Inputs<WORDS, BYTES> {
    /// The groups of `count` rows from `row`.
    #[inline(always)]
    pub fn of(&self, chunk: usize, row: usize, count: usize) -> &[Group<WORDS, BYTES>] {
        let in_chunk = Group::<WORDS, BYTES>::IN_CHUNK;
        &self.groups[(chunk * self.rows + row) * in_chunk..][..count * in_chunk]
    }
}

/// A row of inputs in the order of the codes, with zeros for padding.
fn arranged<'a>(layout: &Layout, x: &'a [f32]) -> Cow<'a, [f32]> {
    let input = |at: usize| x.get(at).copied().unwrap_or(0.0);
    match &layout.inputs {
        None if x.len() == layout.depth() => x.into(),
        None => (0..layout.depth()).map(input).collect(),
        Some(inputs) => inputs.iter().map(|at| input(*at as usize)).collect(),
    }
}

impl Kernels {
    pub(super) fn round_inputs<const WORDS: usize, const BYTES: bool>(
        &self,
        x: &[f32],
        layout: &Layout,
    ) -> Inputs<WORDS, BYTES> {
        let (columns, centre) = (layout.columns, layout.format.codes.centre().into());
        let (strips, in_chunk) = (Group::<WORDS, BYTES>::STRIPS, Group::<WORDS, BYTES>::IN_CHUNK);
        let (rows, task_rows) = (x.len() / columns, TASK_ELEMENTS.div_ceil(columns));
        let round_row = |row: usize, out: &SharedMut<MaybeUninit<Group<WORDS, BYTES>>>| {
            let x = arranged(layout, &x[row * columns..][..columns]);
            with_simd!(self.isa, |s| for (chunk, x) in x.as_chunks().0.chunks(CHUNK).enumerate() {
                let first = (chunk * rows + row) * in_chunk;
                // SAFETY: a row belongs to one task.
                let (out, rest) = unsafe { out.part(first..first + in_chunk) }.split_at_mut(x.len() / strips);
                for (out, x) in out.iter_mut().zip(x.chunks_exact(strips)) {
                    out.write(Group::round(s, x, centre));
                }
                rest.fill(MaybeUninit::new(Group::ZERO));
            })
        };
        let write = |out: &SharedMut<_>| {
            self.pool.run(rows.div_ceil(task_rows), &|task| {
                (task * task_rows..rows.min((task + 1) * task_rows)).for_each(|row| round_row(row, out))
            })
        };
        let len = layout.spans.len().next_multiple_of(in_chunk) * rows;
        // SAFETY: the tasks cover every row, and fill each of its chunks.
        Inputs { groups: unsafe { written_by(len, write) }, rows }
    }

    pub(super) fn arrange_inputs(&self, x: &[f32], layout: &Layout) -> Vec<f32> {
        let columns = layout.columns;
        self.pool.fill_rows(x.len() / columns, layout.depth(), |row, out| {
            out.copy_from_slice(&arranged(layout, &x[row * columns..][..columns]))
        })
    }
}
