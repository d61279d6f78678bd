//! A decoder as an embedding model. A piece of a long text is a step's worth of its tokens.

use anyhow::{Context, Result};
use tengen_proto::Text;

use super::backbone::{Backbone, Sink, Sizes, blocks_of, drain};
use crate::model::{Batch, Caches, Compute, Decoder, Run};
use crate::sizing::Counts;

pub struct Causal {
    decoder: Decoder,
    /// Whether the pooling reads only the last token.
    last_only: bool,
    /// The text that runs in pieces has the first blocks and the first state, and each step has the others.
    caches: Option<Caches>,
    blocks: [Vec<u32>; 2],
    piece_tokens: usize,
}

impl Causal {
    pub fn new(decoder: Decoder, last_only: bool) -> Self {
        Self { decoder, last_only, caches: None, blocks: Default::default(), piece_tokens: 0 }
    }
}

/// Runs a stretch of each text, as its entry in `runs` places it.
fn forward(
    (decoder, last_only): (&Decoder, bool),
    compute: &Compute,
    caches: &mut Option<Caches>,
    (texts, runs): (&[Text], Vec<Run>),
    sink: Sink,
) -> Result<()> {
    let (mut batch, mut places) = (Batch::default(), Vec::new());
    for (index, (Text { token_ids, .. }, run)) in texts.iter().zip(runs).enumerate() {
        for position in run.start..run.start + run.len {
            if !last_only || position + 1 == token_ids.len() {
                batch.wanted.push(batch.tokens.len() as u32);
                places.push((index, position));
            }
            batch.tokens.push(token_ids[position]);
        }
        let long_rope = decoder.config.long_rope_after().is_some_and(|length| token_ids.len() > length);
        batch.runs.push(Run { window_blocks: run.blocks, long_rope, ..run });
    }
    let states = decoder.forward(compute, caches.as_mut().context("there is no cache")?, &batch)?;
    states.map_or(Ok(()), |states| drain(&states, places.into_iter(), sink))
}

impl Backbone for Causal {
    fn make_caches(&mut self, compute: &Compute, sizes: Sizes) -> Result<()> {
        let (first, blocks) = (sizes.longest_blocks(), sizes.longest_blocks() + sizes.step_blocks());
        let counts = Counts { blocks, window_blocks: blocks, states: 1 + sizes.step_texts, snapshots: 0 };
        self.caches = None;
        self.caches = Some(Caches::new(&*compute.ops, &self.decoder.layout, counts)?);
        self.blocks = [0..first, first..blocks].map(|ids| ids.map(|id| id as u32).collect());
        self.piece_tokens = sizes.step_tokens;
        Ok(())
    }

    fn run(&mut self, compute: &Compute, texts: &[Text], sink: Sink) -> Result<()> {
        let placed = texts.iter().zip(blocks_of(texts, &self.blocks[1])).zip(1..);
        let runs = placed.map(|((text, blocks), state)| Run {
            len: text.token_ids.len(),
            blocks,
            state,
            ..Run::default()
        });
        forward((&self.decoder, self.last_only), compute, &mut self.caches, (texts, runs.collect()), sink)
    }

    fn run_piece(&mut self, compute: &Compute, text: &Text, index: usize, sink: Sink) -> Result<bool> {
        let (start, length) = (index * self.piece_tokens, text.token_ids.len());
        let end = length.min(start + self.piece_tokens);
        let blocks = &self.blocks[0][..end.div_ceil(tengen_proto::BLOCK_TOKENS)];
        let runs = vec![Run { start, len: end - start, blocks, ..Run::default() }];
        forward(
            (&self.decoder, self.last_only),
            compute,
            &mut self.caches,
            (std::slice::from_ref(text), runs),
            sink,
        )?;
        Ok(end == length)
    }
}
