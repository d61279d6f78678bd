//! Attention of a few query rows over one segment of one KV head.
//!
//! Segments lie at fixed positions and are merged in order, so a row's result is the same however
//! the work was cut.

use std::ops::Range;
use std::ptr;

use super::cache::{Page, rescale};
use super::{BLOCK_TOKENS, KvCache};
use crate::matmul::dense::{Line, Operands};
use crate::matmul::{PANEL, Prefetch, Sums, fits};
use crate::simd::{Simd, math};

/// Positions in a segment. A tile's scores for it fit the first-level cache.
pub(super) const SEGMENT: usize = 256;
const SEGMENT_PAGES: usize = SEGMENT / BLOCK_TOKENS;

/// A softmax-weighted sum that is not yet divided by its total weight.
pub(super) struct Partials {
    width: usize,
    /// For each row, the largest score, and the total of the weights relative to it.
    peaks: Vec<(f32, f32)>,
    values: Vec<f32>,
}

impl Partials {
    pub fn new(rows: usize, width: usize) -> Self {
        Self { width, peaks: vec![(f32::NEG_INFINITY, 0.0); rows], values: vec![0.0; rows * width] }
    }

    /// Folds `rows` rows of a later segment into the rows from `first`.
    #[inline(always)]
    pub fn merge(&mut self, first: usize, later: &Self, rows: usize) {
        let mine =
            self.values[first * self.width..].chunks_exact_mut(self.width).zip(&mut self.peaks[first..]);
        let theirs = later.values.chunks_exact(self.width).zip(&later.peaks[..rows]);
        for ((values, (peak, total)), (later_values, &(later_peak, later_total))) in mine.zip(theirs) {
            if later_total == 0.0 {
                continue;
            }
            let (old, new) = if later_peak > *peak {
                ((*peak - later_peak).exp(), 1.0)
            } else {
                (1.0, (later_peak - *peak).exp())
            };
            (*peak, *total) = (peak.max(later_peak), *total * old + later_total * new);
            values
                .iter_mut()
                .zip(later_values)
                .for_each(|(value, later)| *value = *value * old + later * new);
        }
    }

    #[inline(always)]
    pub fn finish(&self, row: usize, sink: Option<f32>, out: &mut [f32]) {
        let (peak, total) = self.peaks[row];
        let scale = sink.map_or(total, |sink| total + (sink - peak).exp()).recip();
        out.iter_mut().zip(&self.values[row * self.width..]).for_each(|(out, value)| *out = value * scale);
    }
}

/// One row's relative position bias.
pub(super) struct Bias<'a> {
    pub table: &'a [f32],
    /// The index for the segment's first key, which may lie outside the table.
    pub first: isize,
}

impl Bias<'_> {
    /// `scores` begin at key `origin` of the segment.
    #[inline(always)]
    fn add_to(&self, scores: &mut [f32], origin: usize) {
        let (table, first) = (self.table, self.first + origin as isize);
        let (before, rest) = scores.split_at_mut((-first).clamp(0, scores.len() as isize) as usize);
        let inside = &table[first.clamp(0, table.len() as isize) as usize..];
        let (within, after) = rest.split_at_mut(inside.len().min(rest.len()));
        before.iter_mut().for_each(|score| *score += table[0]);
        within.iter_mut().zip(inside).for_each(|(score, bias)| *score += bias);
        after.iter_mut().for_each(|score| *score += table[table.len() - 1]);
    }
}

/// The pages of one KV head of one sequence that a segment lies in. `L` is a line of the cache's element.
pub(super) struct Pages<'a, L> {
    cache: &'a KvCache,
    /// Counted from the segment's start. Those past the sequence's end are empty.
    pages: [Page<'a, L>; SEGMENT_PAGES],
    /// For each, the keys that are likely to be read a segment later: this head's, or the next one's.
    later_keys: [*const L; SEGMENT_PAGES],
}

impl<'a, L: Line> Pages<'a, L> {
    #[inline(always)]
    pub fn new(cache: &'a KvCache, blocks: &[u32], head: usize, segment: usize) -> Self {
        let blank = Page { keys: &[], values: &[], sizes: &[] };
        let mut own = Self { cache, pages: [blank; _], later_keys: [ptr::null(); _] };
        for (index, &block) in blocks[segment * SEGMENT_PAGES..].iter().take(SEGMENT_PAGES).enumerate() {
            own.pages[index] = cache.page(block, head);
            own.later_keys[index] = match blocks.get((segment + 1) * SEGMENT_PAGES + index) {
                Some(&block) => cache.page(block, head).keys.as_ptr(),
                None => cache.page::<L>(blocks[index], head).sizes.as_ptr_range().end.cast(),
            };
        }
        own
    }

    /// Attends with one row of `queries` for each range in `visible`, which count from the segment's start.
    /// Some may be empty.
    #[inline(always)]
    pub fn attend<S: Simd, const ROWS: usize>(
        &self,
        s: S,
        queries: &[f32],
        (visible, biases): (&[Range<usize>], &[Bias]),
        scores: &mut [f32],
        out: &mut Partials,
    ) {
        let seen = visible.iter().filter(|range| !range.is_empty());
        let first = seen.clone().map(|range| range.start / BLOCK_TOKENS).min().unwrap_or(0);
        let end = seen.map(|range| range.end.div_ceil(BLOCK_TOKENS)).max().unwrap_or(0);
        let origin = first * BLOCK_TOKENS;

        // To keep memory busy, scoring prefetches the values, and summing them prefetches the next keys.
        if const { fits::<S>(ROWS, 2) } {
            self.score::<S, ROWS, 2>(s, queries, first..end, scores);
        } else {
            self.score::<S, ROWS, 1>(s, queries, first..end, scores);
        }

        let parts = self.cache.layout.element.parts().unwrap_or(1.0);
        let sizes = || self.pages[first..end].iter().map_while(|page| page.sizes.first());
        let mut biases = biases.iter();
        for ((scores, range), peak) in scores.chunks_exact_mut(SEGMENT).zip(visible).zip(&mut out.peaks) {
            let scores = &mut scores[..(end - first) * BLOCK_TOKENS];
            for (scores, [keys, _]) in scores.chunks_exact_mut(BLOCK_TOKENS).zip(sizes()) {
                rescale(s, scores, keys, parts);
            }
            if let Some(bias) = biases.next() {
                bias.add_to(scores, origin);
            }
            *peak = match range.is_empty() {
                true => (f32::NEG_INFINITY, 0.0),
                false => softmax(s, scores, range.start - origin..range.end - origin),
            };
            for (weights, [_, values]) in scores.chunks_exact_mut(BLOCK_TOKENS).zip(sizes()) {
                rescale(s, weights, values, parts);
            }
        }

        if self.cache.layout.latent {
            return s.enable(
                #[inline(always)]
                || self.mix_keys::<S, ROWS>(s, scores, first..end, out),
            );
        }
        let mut panel = 0;
        while let left @ 1.. = out.width / PANEL - panel {
            panel += match left {
                4.. if const { fits::<S>(ROWS, 4) } => {
                    self.mix::<S, ROWS, 4>(s, scores, first..end, panel, out)
                }
                2.. if const { fits::<S>(ROWS, 2) } => {
                    self.mix::<S, ROWS, 2>(s, scores, first..end, panel, out)
                }
                _ => self.mix::<S, ROWS, 1>(s, scores, first..end, panel, out),
            };
        }
    }

    /// Multiplies `queries` by the keys of `pages`.
    #[inline(always)]
    fn score<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        s: S,
        queries: &[f32],
        pages: Range<usize>,
        scores: &mut [f32],
    ) {
        let dim = self.cache.layout.head_dim;
        for index in pages.clone() {
            let Page { keys, values, sizes } = self.pages[index];
            if let [[keys, values]] = sizes {
                s.prefetch(keys.as_ptr().cast());
                s.prefetch(values.as_ptr().cast());
            }
            for panel in (0..BLOCK_TOKENS / PANEL).step_by(PANELS) {
                let mut sums = [[s.splat(0.0); PANELS]; ROWS];
                let prefetch = Prefetch::run(values.as_ptr().wrapping_add(panel * dim).cast(), PANELS, 1);
                let panels = &keys[panel * dim..][..PANELS * dim];
                Operands { x: queries, stride: dim, panels }.accumulate(s, &mut sums, prefetch);
                store(s, &sums, &mut scores[(index - pages.start) * BLOCK_TOKENS + panel * PANEL..], SEGMENT);
            }
        }
    }

    /// Sums the values of `pages` by `weights`, for the dimensions of the panels from `panel`.
    /// Returns how many panels that was.
    #[inline(always)]
    fn mix<S: Simd, const ROWS: usize, const PANELS: usize>(
        &self,
        s: S,
        weights: &[f32],
        pages: Range<usize>,
        panel: usize,
        out: &mut Partials,
    ) -> usize {
        let mut sums = [[s.splat(0.0); PANELS]; ROWS];
        for index in pages.clone() {
            let panels = &self.pages[index].values[panel * BLOCK_TOKENS..][..PANELS * BLOCK_TOKENS];
            let next = self.later_keys[index].wrapping_add(panel * BLOCK_TOKENS);
            let x = &weights[(index - pages.start) * BLOCK_TOKENS..];
            Operands { x, stride: SEGMENT, panels }.accumulate(
                s,
                &mut sums,
                Prefetch::run(next.cast(), PANELS, 1),
            );
        }
        store(s, &sums, &mut out.values[panel * PANEL..], out.width);
        PANELS
    }

    /// Sums the keys of `pages` by `weights`. Their lanes are tokens, so each sum ends by adding its lanes.
    #[inline(always)]
    fn mix_keys<S: Simd, const ROWS: usize>(
        &self,
        s: S,
        weights: &[f32],
        pages: Range<usize>,
        out: &mut Partials,
    ) {
        let dim = self.cache.layout.head_dim;
        let mut panels: [&[L]; SEGMENT / PANEL] = [&[]; _];
        for (pair, index) in panels.as_chunks_mut().0.iter_mut().zip(pages.clone()) {
            *pair = <[_; 2]>::from(self.pages[index].keys.split_at(dim));
        }
        let panels = &panels[..pages.len() * BLOCK_TOKENS / PANEL];
        for first in (0..dim).step_by(4) {
            let mut sums = [[s.splat(0.0); 4]; ROWS];
            if fits::<S>(ROWS, 4) && first + 4 <= dim {
                sums = mix_lanes(s, weights, panels, first);
            } else {
                for offset in 0..4.min(dim - first) {
                    let column = mix_lanes::<S, ROWS, 1>(s, weights, panels, first + offset);
                    sums.iter_mut().zip(column).for_each(|(sums, [sum])| sums[offset] = sum);
                }
            }
            for (row, sums) in sums.into_iter().enumerate() {
                out.values[row * out.width + first..][..4].copy_from_slice(&s.totals(sums));
            }
        }
    }
}

/// Weighs `DIMS` dimensions of the keys, from `first`, and sums them lane by lane.
#[inline(always)]
fn mix_lanes<S: Simd, const ROWS: usize, const DIMS: usize>(
    s: S,
    weights: &[f32],
    panels: &[&[impl Line]],
    first: usize,
) -> Sums<S, ROWS, DIMS> {
    let weights = &weights.as_chunks::<PANEL>().0[..ROWS * SEGMENT / PANEL];
    let mut sums = [[s.splat(0.0); DIMS]; ROWS];
    for (index, panel) in (0..SEGMENT / PANEL).zip(panels) {
        let mut keys = [s.splat(0.0); DIMS];
        for (key, line) in keys.iter_mut().zip(&panel[first..first + DIMS]) {
            *key = line.widen(s);
        }
        for (row, sums) in sums.iter_mut().enumerate() {
            let weights = s.load(&weights[row * SEGMENT / PANEL + index]);
            for (sum, key) in sums.iter_mut().zip(keys) {
                *sum = s.mul_add(weights, key, *sum);
            }
        }
    }
    sums
}

#[inline(always)]
fn store<S: Simd, const ROWS: usize, const PANELS: usize>(
    s: S,
    sums: &Sums<S, ROWS, PANELS>,
    out: &mut [f32],
    stride: usize,
) {
    for (row, sums) in sums.iter().enumerate() {
        let out = out[row * stride..][..PANELS * PANEL].as_chunks_mut().0;
        for (out, sum) in out.iter_mut().zip(sums) {
            *out = s.unload(*sum);
        }
    }
}

/// Turns the `visible` scores into weights and the others into zeros. Returns the peak and the total.
#[inline(always)]
fn softmax<S: Simd>(s: S, scores: &mut [f32], visible: Range<usize>) -> (f32, f32) {
    scores[..visible.start].fill(f32::NEG_INFINITY);
    scores[visible.end..].fill(f32::NEG_INFINITY);
    let peak = math::maximum(s, scores);
    // One running sum, so that the zeros around a row's positions cannot change its order.
    let mut total = s.splat(0.0);
    for scores in scores.as_chunks_mut().0 {
        let weights = math::exp(s, s.sub(s.load(scores), s.splat(peak)));
        total = s.add(total, weights);
        *scores = s.unload(weights);
    }
    (peak, math::sum_lanes(s, total))
}
