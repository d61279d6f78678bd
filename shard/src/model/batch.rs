//! The tokens of one step, and where each sequence keeps its state.

use std::ops::Range;

use candle_core::Tensor;
use tengen_proto::PatchGrid;

use crate::ops::Sequence;

#[derive(Default)]
pub struct Batch<'a> {
    /// Run after run.
    pub tokens: Vec<u32>,
    pub runs: Vec<Run<'a>>,
    /// The indices of `tokens` whose final states are wanted, in the order to return them.
    pub wanted: Vec<u32>,
}

/// `len` consecutive tokens of one sequence, from position `start`.
#[derive(Clone, Copy, Default)]
pub struct Run<'a> {
    pub start: usize,
    pub len: usize,
    /// The blocks of positions 0 to the last of these tokens.
    pub blocks: &'a [u32],
    /// Likewise for the layers with a window. Those that it has passed may be any.
    pub window_blocks: &'a [u32],
    pub state: usize,
    /// Whether that state is cleared first, as it always is at position 0.
    pub clears_state: bool,
    /// How many of the last tokens may be taken back.
    pub tentative: usize,
    pub long_rope: bool,
    /// The stretches of its row that an image's features take, in order.
    pub images: &'a [ImageRun],
    /// With M-RoPE, by how much the images before its row have put rotary positions behind.
    pub rope_lag: usize,
    /// From 1. With 0, it takes the base model.
    pub adapter: u32,
}

pub struct ImageRun {
    /// In the sequence.
    pub positions: Range<usize>,
    pub first_feature: usize,
    /// Unless the image came as tiles.
    pub grid: Option<PatchGrid>,
    /// A row for each position: what replaces its embedding, and then what is added after each of the first layers.
    pub features: Tensor,
}

impl<'a> Run<'a> {
    /// With M-RoPE, the rotary position of a token, and its row and column in its picture.
    pub fn place(&self, position: usize) -> (usize, [usize; 2]) {
        let mut lag = self.rope_lag;
        for image in self.images.iter().take_while(|image| image.positions.start <= position) {
            let Some(grid) = image.grid else { continue };
            if position < image.positions.end {
                let (feature, columns) =
                    (image.first_feature + position - image.positions.start, grid.merged().1);
                return (position.saturating_sub(lag + feature), [feature / columns, feature % columns]);
            }
            lag += grid.rope_lag();
        }
        (position.saturating_sub(lag), [0; 2])
    }

    /// Cuts it where its images begin and end, which then attend both ways.
    pub fn split_at_images(&self, blocks: &'a [u32]) -> Vec<Sequence<'a>> {
        let (mut sequences, mut start, end) = (Vec::new(), self.start, self.start + self.len);
        let images = self.images.iter().map(|image| &image.positions);
        for (until, reach) in
            images.flat_map(|span| [(span.start, 0), (span.end, span.end)]).chain([(end, 0)])
        {
            let len = until.min(end).saturating_sub(start);
            sequences.extend((len > 0).then_some(Sequence { start, len, reach, blocks }));
            start += len;
        }
        sequences
    }
}

impl<'a> Batch<'a> {
    pub fn wants_all(&self) -> bool {
        self.wanted.iter().copied().eq(0..self.tokens.len() as u32)
    }

    /// The adapter of each token.
    pub fn adapters(&self) -> Vec<u32> {
        self.runs.iter().flat_map(|run| std::iter::repeat_n(run.adapter, run.len)).collect()
    }

    /// The features of each image run, and the index in `tokens` of its first.
    pub fn images(&self) -> impl Iterator<Item = (usize, &'a Tensor)> {
        self.runs.iter().zip(self.firsts()).flat_map(|(run, first)| {
            run.images.iter().map(move |image| (first + image.positions.start - run.start, &image.features))
        })
    }

    /// The index in `tokens` of each run's first.
    fn firsts(&self) -> impl Iterator<Item = usize> {
        self.runs.iter().scan(0, |end, run| Some(std::mem::replace(end, *end + run.len)))
    }

    /// The wanted tokens, as runs of their own.
    pub fn wanted_runs(&self) -> Vec<Run<'a>> {
        let firsts: Vec<_> = self.firsts().collect();
        let owner = |token: u32| firsts.partition_point(|first| *first <= token as usize) - 1;
        let stretches = self.wanted.chunk_by(|a, b| a + 1 == *b && owner(*a) == owner(*b));
        let run = |tokens: &[u32]| {
            let owner = owner(tokens[0]);
            let start = self.runs[owner].start + tokens[0] as usize - firsts[owner];
            Run { start, len: tokens.len(), ..self.runs[owner] }
        };
        stretches.map(run).collect()
    }
}
