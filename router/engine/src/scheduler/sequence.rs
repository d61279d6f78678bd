//! One choice's tokens, and how far they have been computed.

use std::ops::Range;
use std::sync::Arc;

use tengen_proto::{Admission, BLOCK_TOKENS, BlockId, Sampling, Token};

use super::Settings;
use super::blocks::{BlockHash, BlockPool};
use super::draft::Drafter;
use super::groups::Pool;
use super::ledger::Owner;
use super::scores::BlockScores;
use super::state::{State, Tail};
use super::window::Window;
use crate::Image;

/// Window blocks stay cached for prompts that part from a known one within this many tokens of its end.
const KEPT_PROMPT_END: usize = 384;

/// Counts up in order of arrival. The choices of one job have consecutive ids.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct SequenceId(pub u64);

/// What the choices of a job have in common.
pub struct Request {
    pub prompt: Arc<Vec<u32>>,
    pub images: Vec<Image>,
    pub max_tokens: usize,
    pub eos_ids: Vec<u32>,
    pub score_prompt: bool,
    pub owner: Owner,
    /// The root of the chain of block hashes.
    pub salt: BlockHash,
    /// How many of the prompt's first tokens other prompts are likely to begin with.
    pub preamble: usize,
    /// As in `Row`. The salt covers it.
    pub adapter: u32,
}

/// Consecutive positions that take consecutive features of one image.
pub struct FeatureRun<'a> {
    pub image: &'a Image,
    pub positions: Range<usize>,
    pub first_feature: usize,
}

impl Request {
    /// The runs that fall within `range`, cut to it, in order.
    pub fn feature_runs(&self, range: Range<usize>) -> impl Iterator<Item = FeatureRun<'_>> {
        let Range { start, end } = range;
        let images = if start < self.prompt.len() { &self.images[..] } else { &[] };
        images.iter().flat_map(move |image| {
            let mut features = 0;
            image.spans.iter().filter_map(move |span| {
                let positions = span.start.max(start)..span.end.min(end);
                let first_feature = features + (positions.start - span.start);
                features += span.len();
                (!positions.is_empty()).then_some(FeatureRun { image, positions, first_feature })
            })
        })
    }
}

pub struct Sequence {
    pub id: SequenceId,
    pub request: Arc<Request>,
    pub sampling: Sampling,
    pub constrained: bool,
    /// The prompt, then the output. Siblings that have no output yet share one copy.
    pub tokens: Arc<Vec<u32>>,
    /// How many of `tokens` are in `blocks`. The rest is the gap that steps close.
    pub computed: usize,
    pub blocks: Vec<BlockId>,
    pub window: Window,
    /// Its state in the recurrent layers, which can resume at `computed`.
    pub recurrent: Option<BlockId>,
    /// The state that its running row leaves at a border, if the row planned ahead has taken a copy.
    pub border_state: Option<BlockId>,
    /// The snapshot at the latest border of its answer.
    pub rolling_snapshot: Option<BlockHash>,
    /// Where it leaves the prefix whose full blocks were cached. Others are likely to leave it there too.
    pub fork: usize,
    /// Whether it found no window there. Then the place is no turn's end, and prompts really part at it.
    pub missed_fork: bool,
    /// The next border at which another prompt waits for a snapshot of it.
    pub awaited_at: Option<usize>,
    /// Whether its cache is computed with longrope's long factors.
    pub long_rope: bool,
    pub state: State,
    /// How many other sequences were admitted while this one was first in the queue.
    pub passed: u32,
    /// The step at which it last got a slot, and its length then.
    pub admitted: (u64, usize),
    /// The last step in which it had a row.
    pub last_step: u64,
    /// Tokens of the gap that the step being planned will compute.
    pub planned: usize,
    /// The prompt's scores so far, until they are complete.
    pub scores: Option<Vec<Token>>,
    /// The most that `computed` has been; 0 until its first step or cache hit.
    pub reached: usize,
    pub cached_tokens: usize,
    pub drafter: Drafter,
    /// What a draft model expects to follow `tokens`.
    pub proposal: Vec<u32>,
    hashes: Vec<BlockHash>,
}

impl Sequence {
    pub fn new(
        id: SequenceId,
        request: Arc<Request>,
        sampling: Sampling,
        constrained: bool,
        settings: &Settings,
    ) -> Self {
        Self {
            id,
            sampling,
            constrained,
            tokens: request.prompt.clone(),
            computed: 0,
            blocks: Vec::new(),
            window: Window::new(settings),
            recurrent: None,
            border_state: None,
            rolling_snapshot: None,
            fork: 0,
            missed_fork: false,
            awaited_at: None,
            long_rope: settings.is_long(request.prompt.len()),
            state: State::Following,
            passed: 0,
            admitted: (0, 0),
            last_step: 0,
            planned: 0,
            scores: request.score_prompt.then(Vec::new),
            reached: 0,
            cached_tokens: 0,
            drafter: Drafter::default(),
            proposal: Vec::new(),
            hashes: Vec::new(),
            request,
        }
    }

    pub fn owner(&self) -> Owner {
        self.request.owner
    }

    pub fn generated(&self) -> usize {
        self.tokens.len() - self.request.prompt.len()
    }

    /// The position to compute up to. A request that only scores needs no logits for its last token.
    pub fn goal(&self) -> usize {
        self.tokens.len() - usize::from(self.request.max_tokens == 0)
    }

    pub fn gap(&self) -> usize {
        self.goal() - self.computed
    }

    pub fn is_active(&self) -> bool {
        matches!(self.state, State::Admitted(..) | State::Running(_))
    }

    /// Whether it has a slot and a reader.
    pub fn is_seated(&self) -> bool {
        self.state.slot().is_some() && !self.state.is_paused()
    }

    /// Whether it could use a step, if it had the room.
    pub fn wants_step(&self) -> bool {
        self.is_active() || matches!(self.state, State::Waiting(_))
    }

    /// Whether it is past its prefill, and yields a token with every step.
    pub fn is_decoding(&self) -> bool {
        self.is_active() && self.generated() > 0 && self.gap() == 1
    }

    pub fn holds_anything(&self) -> bool {
        self.state.slot().is_some() || !self.blocks.is_empty()
    }

    pub fn held(&self, pool: Pool) -> &[BlockId] {
        match pool {
            Pool::Full => &self.blocks,
            Pool::Window => &self.window.blocks,
        }
    }

    /// The blocks to allocate before it can compute up to its goal.
    pub fn blocks_short(&self, pool: Pool) -> usize {
        let copy = usize::from(self.state.tail() == Tail::Borrowed && !self.held(pool).is_empty());
        copy + match pool {
            Pool::Full => self.goal().div_ceil(BLOCK_TOKENS).saturating_sub(self.blocks.len()),
            Pool::Window => self.window.short_of(self.goal()),
        }
    }

    /// The blocks that its admission counted on, and that it has yet to take.
    pub fn promised_blocks(&self, pool: Pool) -> usize {
        if self.is_active() { self.blocks_short(pool) } else { 0 }
    }

    pub fn next_features(&self) -> Option<FeatureRun<'_>> {
        self.request.feature_runs(self.computed..self.goal()).next()
    }

    /// The bytes of pixels in the images that it has yet to read.
    pub fn pixels_left(&self) -> usize {
        let is_ahead = |image: &&Image| image.spans.last().is_some_and(|span| span.end > self.computed);
        self.request.images.iter().filter(is_ahead).map(|image| image.chunk.pixels.len()).sum()
    }

    /// The indexes of the blocks that it lacks and could take from the cache. One token is always left to compute.
    pub fn reusable_blocks(&self) -> Range<usize> {
        self.computed / BLOCK_TOKENS..(self.goal() - 1) / BLOCK_TOKENS
    }

    /// Whether it wants scores from the positions of block `index` that it does not have.
    fn lacks_scores(&self, index: usize) -> bool {
        self.scores.as_ref().is_some_and(|scores| scores.len() < (index + 1) * BLOCK_TOKENS)
    }

    /// Those of block `index`, if it has them all.
    pub fn block_scores(&self, index: usize) -> Option<BlockScores> {
        let scores = self.scores.as_ref()?.get(index * BLOCK_TOKENS..(index + 1) * BLOCK_TOKENS)?;
        Some(BlockScores { scores: scores.into(), top: self.sampling.top_logprobs })
    }

    /// Takes the scores that it lacks from the cached blocks that it holds.
    pub fn take_scores(&mut self, pool: &BlockPool) {
        let Some(scores) = &mut self.scores else { return };
        let (first, known) = (scores.len() / BLOCK_TOKENS, scores.len() % BLOCK_TOKENS);
        let kept = self.blocks.iter().skip(first).filter_map(|&block| pool.scores(block));
        scores.extend(kept.flat_map(|kept| kept.with_top(self.sampling.top_logprobs)).skip(known));
    }

    /// The hash of a block that `tokens` fills.
    pub fn hash(&mut self, index: usize) -> BlockHash {
        while self.hashes.len() <= index {
            let range = self.hashes.len() * BLOCK_TOKENS..(self.hashes.len() + 1) * BLOCK_TOKENS;
            let mut hasher = blake3::Hasher::new();
            hasher.update(self.hashes.last().unwrap_or(&self.request.salt));
            if self.long_rope && self.hashes.is_empty() {
                hasher.update(b"long rope");
            }
            for token in &self.tokens[range.clone()] {
                hasher.update(&token.to_le_bytes());
            }
            for run in self.request.feature_runs(range) {
                hasher.update(&run.image.hash);
                for number in [run.positions.start, run.positions.end, run.first_feature] {
                    hasher.update(&(number as u64).to_le_bytes());
                }
            }
            self.hashes.push(hasher.finalize().into());
        }
        self.hashes[index]
    }

    /// The cached blocks that continue what it has computed, and have the scores that it wants.
    pub fn cache_hits(&mut self, pool: &BlockPool) -> Vec<BlockId> {
        let reusable = self.reusable_blocks();
        let hit = |index| {
            let block = pool.find(&self.hash(index))?;
            let next = self.request.prompt.get((index + 1) * BLOCK_TOKENS).copied();
            (!self.lacks_scores(index) || pool.scores(block)?.serve(next, self.sampling.top_logprobs))
                .then_some(block)
        };
        reusable.map_while(hit).collect()
    }

    /// Gives back all blocks from index `keep` on, last first, so that a prefix is evicted last.
    pub fn release_blocks(&mut self, keep: usize, pool: &mut BlockPool) {
        self.blocks.drain(keep..).rev().for_each(|block| pool.release(block));
        self.computed = self.computed.min(keep * BLOCK_TOKENS);
        self.state.own_tail();
    }

    /// The indexes of the window blocks that later requests are likely to resume with.
    pub fn kept_windows(&self) -> [Range<usize>; 2] {
        [
            self.window.around(self.request.prompt.len(), KEPT_PROMPT_END),
            self.window.around(self.fork, BLOCK_TOKENS),
        ]
    }

    /// It must hold no blocks, as they would have the short factors.
    pub fn switch_to_long_rope(&mut self) {
        self.long_rope = true;
        self.hashes.clear();
    }

    pub fn admission(&self) -> Admission {
        let Sampling {
            repetition_penalty, frequency_penalty, presence_penalty, frequency_share_penalty, ..
        } = self.sampling;
        let penalties = [repetition_penalty, frequency_penalty, presence_penalty, frequency_share_penalty];
        let mut admission = Admission { sampling: Some(self.sampling.clone()), ..Admission::default() };
        if penalties != [0.0; 4] {
            admission.history = self.tokens.to_vec();
            admission.prompt_length = self.request.prompt.len() as u32;
        }
        admission
    }
}
