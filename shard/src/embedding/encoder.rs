//! The one text encoder, for every family, device and shard count. A piece of a long text is one layer.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use tengen_proto::{BLOCK_TOKENS, Text};

use super::backbone::{Backbone, Sink, Sizes, blocks_of, drain};
use super::config::{EncoderConfig, Family};
use super::layer::{Builder, Layer};
use crate::elements;
use crate::model::Compute;
use crate::ops::{Attention, KvCache, KvShape, Linear, Norm, Ops, Position, Rotary, Sequence, normed};

/// In a layer with a window, each so many tokens read only as far as the last of them sees.
const WINDOW_RUN: usize = 3 * BLOCK_TOKENS;
/// A score that takes no weight. It is finite, so that a stretch of nothing else gives no NaN.
const HIDDEN: f32 = -1e30;
/// MPNet sorts distances into this many buckets, of which the outer ones begin before `FAR`.
const BUCKETS: usize = 32;
const FAR: usize = 128;

pub struct Encoder {
    /// How the embeddings are stored in the checkpoint.
    pub stored: Option<DType>,
    /// Every rank has all of these tables.
    words: Box<dyn Linear>,
    positions: Option<Box<dyn Linear>>,
    segments: Option<Box<dyn Linear>>,
    first_norm: Norm,
    /// Each with the index of its kind.
    layers: Vec<(usize, Layer)>,
    last_norm: Option<Norm>,
    /// The layers without a window, and then any with one.
    kinds: Vec<Kind>,
    padding: Option<u32>,
    last_segment: u32,
    blocks: Vec<u32>,
    /// The state of the text that runs in pieces.
    unfinished: Option<Tensor>,
}

/// What layers of one kind share.
struct Kind {
    shape: KvShape,
    /// One layer's keys and values.
    cache: Option<Box<dyn KvCache>>,
    bias: Option<Tensor>,
    /// Empty without a rope.
    frequencies: Vec<f32>,
}

impl Encoder {
    pub fn load(builder: Builder) -> Result<Self> {
        let Builder { loader, config, .. } = builder;
        let table = |name: &str, rows| loader.linear(&builder.name(name), rows, config.hidden_size);
        let (words, is_modern) = (Builder::words_of(config), config.family == Family::ModernBert);
        let stored = loader.checkpoint.matrix(
            &builder.name(&format!("{words}.weight")),
            config.vocab_size,
            config.hidden_size,
        )?;
        let layer =
            |(index, windowed): (usize, &bool)| Ok((usize::from(*windowed), Layer::load(builder, index)?));
        let kinds = [false].into_iter().chain(config.windowed.contains(&true).then_some(true));
        Ok(Self {
            stored: stored.element().map(elements::dtype),
            words: table(words, config.vocab_size)?,
            positions: (!is_modern)
                .then(|| table("embeddings.position_embeddings", config.positions))
                .transpose()?,
            segments: (config.segments > 0)
                .then(|| table("embeddings.token_type_embeddings", config.segments))
                .transpose()?,
            first_norm: builder.norm(&builder.name(if is_modern {
                "embeddings.norm"
            } else {
                "embeddings.LayerNorm"
            }))?,
            layers: config.windowed.iter().enumerate().map(layer).collect::<Result<_>>()?,
            last_norm: is_modern.then(|| builder.norm(&builder.name("final_norm"))).transpose()?,
            kinds: kinds.map(|windowed| Kind::load(builder, windowed)).collect::<Result<_>>()?,
            padding: config.padding,
            last_segment: config.segments.saturating_sub(1) as u32,
            blocks: Vec::new(),
            unfinished: None,
        })
    }

    fn embed(&self, ops: &dyn Ops, texts: &[Text]) -> Result<Tensor> {
        let (mut ids, mut positions, mut segments) = (Vec::new(), Vec::new(), Vec::new());
        for text in texts {
            let mut next = self.padding.map_or(0, |id| id + 1);
            for (index, &id) in text.token_ids.iter().enumerate() {
                let is_padding = self.padding == Some(id);
                ids.push(id);
                positions.push(if is_padding { id } else { next });
                segments.push(text.type_ids.get(index).map_or(0, |segment| self.last_segment.min(*segment)));
                next += u32::from(!is_padding);
            }
        }
        let mut x = self.words.lookup(&ops.tokens(&ids), 0)?;
        for (table, rows) in [(&self.segments, segments), (&self.positions, positions)] {
            if let Some(table) = table {
                x = ops.add(&x, &table.lookup(&ops.tokens(&rows), 0)?)?;
            }
        }
        self.first_norm.apply(ops, &x)
    }

    fn run_layers(
        &mut self,
        compute: &Compute,
        texts: &[Text],
        layers: Range<usize>,
        mut x: Tensor,
    ) -> Result<Tensor> {
        let blocks = blocks_of(texts, &self.blocks);
        let sequences = Vec::from_iter(self.kinds.iter().map(|kind| kind.sequences(texts, &blocks)));
        let mut parts =
            Vec::from_iter(self.kinds.iter_mut().map(|Kind { shape, cache, bias, frequencies }| {
                let attention = Attention {
                    scale: (shape.head_dim as f32).sqrt().recip(),
                    rope: (!frequencies.is_empty()).then_some(0),
                    bias: bias.as_ref(),
                    ..Attention::default()
                };
                (cache, attention, Vec::from_iter(attention.rope.map(|_| rotary(frequencies, texts))))
            }));
        let mut passes = Vec::new();
        for ((cache, attention, ropes), sequences) in parts.iter_mut().zip(&sequences) {
            passes.push((cache.as_mut().context("there is no cache")?.begin(sequences, ropes)?, *attention));
        }
        for (kind, layer) in &self.layers[layers] {
            let (pass, attention) = &mut passes[*kind];
            x = layer.apply(compute, &mut **pass, attention, x)?;
        }
        Ok(x)
    }

    fn finish(&self, ops: &dyn Ops, texts: &[Text], x: Tensor, sink: Sink) -> Result<()> {
        let places = texts
            .iter()
            .enumerate()
            .flat_map(|(index, text)| (0..text.token_ids.len()).map(move |position| (index, position)));
        drain(&normed(ops, self.last_norm.as_ref(), x)?, places, sink)
    }
}

impl Backbone for Encoder {
    fn make_caches(&mut self, compute: &Compute, sizes: Sizes) -> Result<()> {
        let blocks = sizes.step_blocks().max(sizes.longest_blocks());
        self.blocks = (0..blocks as u32).collect();
        for kind in &mut self.kinds {
            kind.cache = Some(compute.ops.scratch_cache(KvShape { blocks, ..kind.shape })?);
        }
        Ok(())
    }

    fn run(&mut self, compute: &Compute, texts: &[Text], sink: Sink) -> Result<()> {
        let x = self.run_layers(compute, texts, 0..self.layers.len(), self.embed(&*compute.ops, texts)?)?;
        self.finish(&*compute.ops, texts, x, sink)
    }

    fn run_piece(&mut self, compute: &Compute, text: &Text, index: usize, sink: Sink) -> Result<bool> {
        let texts = std::slice::from_ref(text);
        let x = self
            .unfinished
            .take()
            .filter(|_| index > 0)
            .map_or_else(|| self.embed(&*compute.ops, texts), Ok)?;
        let x = self.run_layers(compute, texts, index..index + 1, x)?;
        if index + 1 < self.layers.len() {
            self.unfinished = Some(x);
            return Ok(false);
        }
        self.finish(&*compute.ops, texts, x, sink).map(|()| true)
    }
}

fn rotary<'a>(frequencies: &'a [f32], texts: &[Text]) -> Rotary<'a> {
    let at = |position| Position { position, offsets: [0; 2], long: false, query_scale: 1.0 };
    Rotary::new(
        [frequencies; 2],
        &[],
        1.0,
        texts.iter().flat_map(|text| 0..text.token_ids.len()).map(at).collect(),
    )
}

impl Kind {
    fn load(builder: Builder, windowed: bool) -> Result<Self> {
        let Builder { loader, config, split, .. } = builder;
        let shape = config.cache_shape(split, windowed);
        let bias = match config.family {
            Family::Mpnet => Some(relative_bias(builder)?),
            // The cache's window hides earlier keys, and this hides later ones.
            _ if windowed => Some(window_bias(config).repeat(shape.heads)),
            _ => None,
        };
        let bias = bias
            .map(|values| Tensor::from_vec(values, (shape.heads, ()), loader.ops.device()))
            .transpose()?;
        let pairs = shape.head_dim / 2;
        let of_theta =
            |theta: f32| (0..pairs).map(move |pair| theta.powf(pair as f32 / pairs as f32).recip());
        let frequencies = config
            .rope_thetas
            .into_iter()
            .flat_map(|thetas| of_theta(thetas[usize::from(windowed)]))
            .collect();
        Ok(Self { shape, cache: None, bias, frequencies })
    }

    fn sequences<'a>(&self, texts: &[Text], blocks: &[&'a [u32]]) -> Vec<Sequence<'a>> {
        let mut sequences = Vec::new();
        for (text, &blocks) in texts.iter().zip(blocks) {
            let end = text.token_ids.len();
            let (run, ahead) = self.shape.window.map_or((end, 0), |window| (WINDOW_RUN, window - 1));
            let from = |start: usize| Sequence {
                start,
                len: run.min(end - start),
                reach: end.min(start + run + ahead),
                blocks,
            };
            sequences.extend((0..end).step_by(run).map(from));
        }
        sequences
    }
}

fn window_bias(config: &EncoderConfig) -> Vec<f32> {
    [vec![0.0; 2 * config.window_reach + 2], vec![HIDDEN]].concat()
}

/// For each of this rank's heads, the score of each distance from `-FAR` to `FAR`.
fn relative_bias(builder: Builder) -> Result<Vec<f32>> {
    const EXACT: usize = BUCKETS / 4;
    let heads = builder.config.heads;
    let table =
        builder.loader.values(&builder.name("encoder.relative_attention_bias.weight"), BUCKETS * heads)?;
    let bucket = |index: usize| {
        let distance = index.abs_diff(FAR);
        // Beyond `EXACT`, each bucket begins at the square root of 2 times the distance of the one before.
        let nth = if distance < EXACT {
            distance
        } else {
            EXACT + (distance * distance / (EXACT * EXACT)).ilog2() as usize
        };
        nth.min(BUCKETS / 2 - 1) + if index > FAR { BUCKETS / 2 } else { 0 }
    };
    let own = builder.split.heads(heads, heads).query;
    Ok(own
        .flat_map(|head| (0..=2 * FAR).map(move |index| bucket(index) * heads + head))
        .map(|at| table[at])
        .collect())
}
