//! A shard whose answers depend on all that it finds in its KV cache and image slots, and the
//! same model computed with no cache at all.
//!
//! Its window blocks and recurrent states hold a digest of the whole sequence up to each position. So a row
//! that resumes from a recycled block, or from the wrong state, is caught at once.

use std::collections::{HashMap, HashSet};

use tengen_proto::{
    Admission, BLOCK_TOKENS, Encode, Encoded, Forward, MAX_TENTATIVE_TOKENS, Row, RowOutput, Sampling, Token,
    first_window_block,
};

use crate::scheduler::{Request, Settings};

pub const VOCABULARY: u32 = 24;
/// A row that holds this token fails.
pub const POISON: u32 = VOCABULARY;
/// An image whose pixels have this value cannot be encoded.
pub const BROKEN_PICTURE: u8 = 0;

fn mix(state: u64, value: u64) -> u64 {
    let mixed = (state.rotate_left(23) ^ value).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    mixed ^ mixed >> 29
}

fn feature(picture: u8, index: usize) -> u64 {
    mix(picture.into(), index as u64)
}

/// Mostly counts on from the last token, so that drafts are often right and sometimes wrong.
fn sample(state: u64, last: u32, sampling: &Sampling, history: &[u32]) -> Token {
    let penalty = if sampling.presence_penalty == 0.0 { 0 } else { history.iter().sum::<u32>() };
    let draw = mix(mix(state, sampling.seed), penalty.into());
    let id = if draw.is_multiple_of(7) { (draw >> 32) as u32 } else { last + 1 };
    score(draw, id % VOCABULARY)
}

fn score(state: u64, id: u32) -> Token {
    Token { id, logprob: -((mix(state, id.into()) >> 41) as f32), top: Vec::new() }
}

/// The scores and tokens that a choice must get.
pub fn expected(request: &Request, sampling: &Sampling, settings: &Settings) -> (Vec<Token>, Vec<Token>) {
    let mut inputs: Vec<u64> = request.prompt.iter().map(|&id| id.into()).collect();
    for image in &request.images {
        for (index, position) in image.spans.iter().cloned().flatten().enumerate() {
            inputs[position] = feature(image.chunk.pixels[0], index);
        }
    }
    let (mut state, mut scores, mut tokens) =
        (settings.is_long(inputs.len()).into(), Vec::new(), Vec::<Token>::new());
    for (position, &input) in inputs.iter().enumerate() {
        state = mix(state, mix(state, input));
        let next = request.prompt.get(position + 1).filter(|_| request.score_prompt);
        scores.extend(next.map(|&id| score(state, id)));
    }
    let mut history = request.prompt.to_vec();
    while tokens.len() < request.max_tokens && tokens.last().is_none_or(|t| !request.eos_ids.contains(&t.id))
    {
        let token = sample(state, history[history.len() - 1], sampling, &history);
        state = mix(state, mix(state, token.id.into()));
        inputs.push(token.id.into());
        if settings.long_rope_after == Some(inputs.len() - 1) {
            state = inputs.iter().fold(1, |state, &input| mix(state, mix(state, input)));
        }
        history.push(token.id);
        tokens.push(token);
    }
    (scores, tokens)
}

struct Picture {
    pixel: u8,
    features: usize,
    pieces_left: u32,
}

pub struct FakeShard {
    settings: Settings,
    pub blocks: HashMap<u32, [u64; BLOCK_TOKENS]>,
    pub window_blocks: HashMap<u32, [u64; BLOCK_TOKENS]>,
    /// The digest at each position where a state can resume.
    pub states: HashMap<u32, HashMap<usize, u64>>,
    slots: HashMap<u32, Admission>,
    /// The last token that each slot sampled in the latest pass.
    sampled: HashMap<u32, u32>,
    pictures: HashMap<u32, Picture>,
    pub window_copies: usize,
    pub state_copies: usize,
    pub state_trims: usize,
    /// Rows that took back tentative tokens.
    pub rewinds: usize,
}

impl FakeShard {
    pub fn new(settings: Settings) -> Self {
        let (blocks, window_blocks, states, slots, sampled, pictures) = Default::default();
        let [window_copies, state_copies, state_trims, rewinds] = [0; 4];
        Self {
            settings,
            blocks,
            window_blocks,
            states,
            slots,
            sampled,
            pictures,
            window_copies,
            state_copies,
            state_trims,
            rewinds,
        }
    }

    pub fn forward(&mut self, forward: &Forward) -> Vec<RowOutput> {
        self.window_copies += forward.window_copies.len();
        self.state_copies += forward.state_copies.len();
        self.state_trims += forward.state_trims.len();
        for copy in &forward.copies {
            self.blocks.insert(copy.target, self.blocks[&copy.source]);
        }
        for copy in &forward.window_copies {
            self.window_blocks.insert(copy.target, self.window_blocks[&copy.source]);
        }
        for copy in &forward.state_copies {
            self.states.insert(copy.target, self.states[&copy.source].clone());
        }
        for trim in &forward.state_trims {
            let (state, position) = (self.states.get_mut(&trim.state).unwrap(), trim.position as usize);
            assert!(state.contains_key(&position), "the state cannot be trimmed to {position}");
            state.retain(|&resumable, _| resumable <= position);
        }
        let (mut slots, mut written) = (HashSet::new(), HashSet::new());
        for row in &forward.rows {
            assert!(row.slot < self.settings.slots && slots.insert(row.slot));
            assert_eq!(row.blocks.len(), (row.start as usize + row.token_ids.len()).div_ceil(BLOCK_TOKENS));
            assert!(row.blocks.iter().all(|&block| (block as usize) < self.settings.blocks));
            assert!(
                row.blocks[row.start as usize / BLOCK_TOKENS..].iter().all(|&block| written.insert(block))
            );
            assert!(!row.token_ids.is_empty() && (!row.masked || row.samples == 1));
        }
        let (mut states, mut written) = (HashSet::new(), HashSet::new());
        for row in &forward.rows {
            assert!(!self.settings.groups.is_recurrent() || states.insert(row.state));
            let blocks = row.blocks.len() - row.start as usize / BLOCK_TOKENS;
            assert!(row.window_blocks.iter().rev().take(blocks).all(|&block| written.insert(block)));
        }
        let sampled = std::mem::take(&mut self.sampled);
        let run = |mut row: Row| {
            if row.follows_sample {
                assert!(self.settings.plan_ahead && row.admission.is_none());
                row.token_ids[0] = sampled[&row.slot];
            }
            self.row(&row)
        };
        forward.rows.iter().cloned().map(run).collect()
    }

    /// `digests` has the digest before each position of the sequence, and after its last.
    fn window_layers(&mut self, row: &Row, digests: &[u64]) {
        let (start, groups) = (row.start as usize, self.settings.groups);
        if !groups.has_window() {
            return assert!(row.window_blocks.is_empty());
        }
        let first = first_window_block(start, groups.window);
        assert_eq!(first + row.window_blocks.len(), row.blocks.len());
        assert!(row.window_blocks.iter().all(|&block| (block as usize) < groups.window_blocks));
        for position in (start + 1).saturating_sub(groups.window)..digests.len() - 1 {
            let block =
                self.window_blocks.entry(row.window_blocks[position / BLOCK_TOKENS - first]).or_default();
            let cell = &mut block[position % BLOCK_TOKENS];
            if position >= start {
                *cell = digests[position + 1];
            }
            assert_eq!(*cell, digests[position + 1], "the window is wrong at {position}");
        }
    }

    fn recurrent_layers(&mut self, row: &Row, digests: &[u64]) {
        let (start, tentative, groups) = (row.start as usize, row.tentative as usize, self.settings.groups);
        if !groups.is_recurrent() {
            return assert_eq!((row.state, tentative), (0, 0));
        }
        assert!((row.state as usize) < groups.states + groups.snapshots);
        assert!(tentative <= row.token_ids.len().min(MAX_TENTATIVE_TOKENS));
        let state = self.states.entry(row.state).or_default();
        assert!(
            start == 0 || state.get(&start) == Some(&digests[start]),
            "the state cannot resume at {start}"
        );
        self.rewinds += usize::from(start > 0 && state.contains_key(&(start + 1)));
        *state = digests.iter().copied().enumerate().skip(digests.len() - 1 - tentative).collect();
    }

    fn row(&mut self, row: &Row) -> RowOutput {
        let mut inputs: Vec<u64> = row.token_ids.iter().map(|&id| id.into()).collect();
        for span in &row.images {
            let picture = &self.pictures[&span.image_slot];
            assert!(
                picture.pieces_left == 0 && (span.first_feature + span.length) as usize <= picture.features
            );
            let borders = [0, picture.features.div_ceil(2), picture.features].map(|border| border as u32);
            let is_whole = borders
                .array_windows()
                .any(|pair| *pair == [span.first_feature, span.first_feature + span.length]);
            assert!(is_whole || self.settings.whole_span_tokens == 0, "{span:?} is cut");
            for nth in 0..span.length as usize {
                inputs[span.offset as usize + nth] =
                    feature(picture.pixel, span.first_feature as usize + nth);
            }
        }
        let start = row.start as usize;
        let earlier = row.blocks.iter().flat_map(|block| self.blocks.get(block).into_iter().flatten());
        assert_eq!(row.long_rope.is_some(), self.settings.long_rope_after.is_some());
        let mut state = u64::from(row.long_rope());
        let mut digests = vec![state];
        for &cell in earlier.take(start) {
            state = mix(state, cell);
            digests.push(state);
        }
        for (position, input) in (start..).zip(inputs) {
            let cell = mix(state, input);
            self.blocks.entry(row.blocks[position / BLOCK_TOKENS]).or_default()[position % BLOCK_TOKENS] =
                cell;
            state = mix(state, cell);
            digests.push(state);
        }
        self.window_layers(row, &digests);
        self.recurrent_layers(row, &digests);
        let states = &digests[start + 1..];

        self.slots.extend(row.admission.clone().map(|admission| (row.slot, admission)));
        let Admission { sampling, history, .. } = self.slots.get_mut(&row.slot).unwrap();
        let scores = row.score_ids.iter().enumerate().map(|(nth, &id)| score(states[nth], id)).collect();
        let mut output = RowOutput { scores, ..RowOutput::default() };
        for (place, &state) in states.iter().enumerate().skip(states.len() - row.samples as usize) {
            let token = sample(state, row.token_ids[place], sampling.as_ref().unwrap(), history);
            let agrees = row.token_ids.get(place + 1) == Some(&token.id);
            history.push(token.id);
            self.sampled.insert(row.slot, token.id);
            output.tokens.push(token);
            if !agrees {
                break;
            }
        }
        if row.token_ids.contains(&POISON) {
            output.error = "poisoned".into();
        }
        output
    }

    /// An image takes a piece for each of its pixels.
    pub fn encode(&mut self, encode: &Encode) -> Encoded {
        encode.release.iter().for_each(|slot| _ = self.pictures.remove(slot));
        if let Some(chunk) = &encode.image {
            let (features, pieces_left) = (chunk.features as usize, chunk.pixels.len() as u32);
            self.pictures
                .insert(encode.image_slot, Picture { pixel: chunk.pixels[0], features, pieces_left });
        }
        let features: usize = self.pictures.values().map(|picture| picture.features).sum();
        assert!(features * self.settings.image_token_bytes <= self.settings.image_cache_bytes);

        let picture = self.pictures.get_mut(&encode.image_slot).unwrap();
        assert!(encode.pieces > 0 && picture.pieces_left > 0);
        picture.pieces_left = picture.pieces_left.saturating_sub(encode.pieces);
        let error = if picture.pixel == BROKEN_PICTURE { "broken".into() } else { String::new() };
        Encoded { pieces_left: picture.pieces_left, error }
    }
}
