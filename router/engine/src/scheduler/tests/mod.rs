//! A bench that runs the scheduler against a fake shard and a fake clock. It audits the pools after
//! every step, and compares every event with what an uncached, unbatched model gives.

mod ahead;
mod behaviour;
mod fairness;
mod groups;
mod shard;
mod simulation;

use std::{
    collections::{BTreeMap, BTreeSet, HashMap},
    ops::{Range, RangeInclusive},
    sync::Arc,
    time::Duration,
};

use tengen_proto::{BLOCK_TOKENS, BlockId, Forward, ImageChunk, RowOutput, Sampling, Token};

use self::shard::{FakeShard, expected};
use super::{CallId, CallerId, Groups, Owner, Plan, Request, Scheduler, SequenceId, Settings, State, Update};
use crate::{Event, Image};

const ROOMY: Settings = Settings {
    blocks: 1024,
    slots: 64,
    max_prefill_tokens: 2048,
    prefix_caching: true,
    speculate: 0,
    cheap_tokens: 8,
    image_cache_bytes: 1000,
    image_token_bytes: 1,
    parameters: 135_000_000,
    vocab_size: shard::VOCABULARY,
    groups: Groups { window: 0, window_blocks: 0, states: 0, snapshots: 0, unit_bytes: [1; 3] },
    long_rope_after: None,
    plan_ahead: false,
    multimodal_rope: false,
    whole_span_tokens: 0,
};

const PIECE_TIME: Duration = Duration::from_millis(60);

/// A prompt that shares its beginning with all others of the same `theme`.
fn request(theme: u32, length: usize, max_tokens: usize) -> Request {
    let word =
        |position: u32| (position * position / 7 + theme * (position + 1) + theme / 24) % shard::VOCABULARY;
    let prompt = Arc::new((0..length as u32).map(word).collect());
    let (images, eos_ids, owner, salt) = Default::default();
    Request { prompt, images, max_tokens, eos_ids, score_prompt: false, owner, salt, preamble: 0, adapter: 0 }
}

fn owner(caller: u64, call: u64) -> Owner {
    Owner { caller: CallerId(caller), call: CallId(call), priority: 0 }
}

fn respell(request: &mut Request, position: usize, token: u32) {
    Arc::make_mut(&mut request.prompt)[position] = token;
}

/// Its features fill `positions`, but for one text token in the middle.
fn picture(pixel: u8, pieces: usize, positions: Range<usize>) -> Image {
    let middle = positions.start.midpoint(positions.end);
    let features = positions.len() as u32 - 1;
    let chunk = ImageChunk { pixels: vec![pixel; pieces].into(), features, ..ImageChunk::default() };
    Image { hash: [pixel; 32], chunk, spans: vec![positions.start..middle, middle + 1..positions.end] }
}

#[derive(Default)]
struct Reader {
    prompt: Arc<Vec<u32>>,
    /// `None` once they have come, or if they are not wanted.
    scores: Option<Vec<Token>>,
    expected: Vec<Token>,
    /// When each token came.
    times: Vec<Duration>,
    /// The step that brought each token.
    steps: Vec<usize>,
    cached_tokens: usize,
    outcome: Option<Result<(), String>>,
}

impl Reader {
    /// The prompt and its answer.
    fn transcript(&self) -> impl Iterator<Item = u32> {
        self.prompt.iter().copied().chain(self.expected.iter().map(|token| token.id))
    }

    fn longest_silence(&self) -> Duration {
        self.times.windows(2).map(|pair| pair[1] - pair[0]).max().unwrap()
    }
}

/// A pass that the shard has run, and whose answer is yet to be committed.
struct Pass {
    forward: Forward,
    ids: Vec<SequenceId>,
    outputs: Vec<RowOutput>,
}

struct Bench {
    scheduler: Scheduler,
    shard: FakeShard,
    readers: BTreeMap<SequenceId, Reader>,
    /// How many times slower the model is than SmolLM2-135M on two cores.
    slowness: f64,
    now: Duration,
    /// The tokens in each forward pass so far.
    passes: Vec<usize>,
    /// Constrained sequences whose mask is not ready.
    slow_masks: BTreeSet<SequenceId>,
    /// Sequences whose next row fails.
    failing: BTreeSet<SequenceId>,
    /// The pass that the last step planned ahead.
    ahead: Option<Pass>,
    /// Rows whose sequence had gone by the time of their answer.
    orphans: usize,
}

impl Bench {
    fn new(settings: Settings) -> Self {
        let (scheduler, shard) = (Scheduler::new(settings), FakeShard::new(settings));
        Self {
            scheduler,
            shard,
            readers: BTreeMap::new(),
            slowness: 1.0,
            now: Duration::ZERO,
            passes: Vec::new(),
            slow_masks: BTreeSet::new(),
            failing: BTreeSet::new(),
            ahead: None,
            orphans: 0,
        }
    }

    fn add(&mut self, request: Request) -> SequenceId {
        self.add_choices(request, vec![(Sampling::default(), false)])
    }

    fn add_choices(&mut self, request: Request, choices: Vec<(Sampling, bool)>) -> SequenceId {
        let first = SequenceId(self.readers.len() as u64);
        for (id, (sampling, _)) in (first.0..).zip(&choices) {
            let (scores, expected) = expected(&request, sampling, &self.scheduler.settings);
            let (prompt, scores) = (request.prompt.clone(), request.score_prompt.then_some(scores));
            self.readers.insert(SequenceId(id), Reader { prompt, scores, expected, ..Reader::default() });
        }
        self.scheduler.add(first, request, choices);
        first
    }

    /// Returns whether there was anything to do.
    fn step(&mut self) -> bool {
        let worked = match self.ahead.take() {
            Some(pass) => {
                self.finish_pass(pass);
                true
            }
            None => self.plan_and_run(),
        };
        self.audit();
        for (id, update) in self.scheduler.take_updates() {
            self.read(id, update);
        }
        worked
    }

    fn plan_and_run(&mut self) -> bool {
        let kept_out = self.kept_out();
        let plan = self.scheduler.plan();
        assert!(kept_out.iter().all(|&index| self.scheduler.sequences[index].state.slot().is_none()));
        self.audit();
        match plan {
            Some(Plan::Forward(forward, ids)) => {
                let pass = self.launch(forward, ids);
                self.finish_pass(pass);
            }
            Some(Plan::Encode(encode, hash)) => {
                let (answer, elapsed) = (self.shard.encode(&encode), PIECE_TIME * encode.pieces);
                self.now += elapsed;
                self.scheduler.commit_encode(&hash, encode.pieces, &answer, elapsed);
            }
            None => {
                let sequences = &self.scheduler.sequences;
                let masking = sequences.iter().any(|s| matches!(s.state, State::Masking(_)));
                assert!(
                    masking || sequences.iter().all(|s| s.state.is_paused() || s.state == State::Following),
                    "deadlock"
                );
                return false;
            }
        }
        true
    }

    /// The waiting sequences, if the check that planning ahead relies on says that none can be admitted.
    fn kept_out(&mut self) -> Vec<usize> {
        let scheduler = &mut self.scheduler;
        let is_closed = scheduler.sequences.iter().any(|s| s.is_seated()) && !scheduler.would_admit();
        scheduler.select(|s| is_closed && matches!(s.state, State::Waiting(_)))
    }

    fn launch(&mut self, forward: Forward, ids: Vec<SequenceId>) -> Pass {
        self.audit_writes(&forward, 1..=1);
        let outputs = self.shard.forward(&forward);
        self.audit_snapshots();
        Pass { forward, ids, outputs }
    }

    fn finish_pass(&mut self, Pass { forward, ids, mut outputs }: Pass) {
        if let Some((forward, ids)) = self.scheduler.plan_ahead(&forward, &ids) {
            self.ahead = Some(self.launch(forward, ids));
            self.audit();
        }
        let elapsed = self.time(&forward);
        self.now += elapsed;
        self.passes.push(forward.rows.iter().map(|row| row.token_ids.len()).sum());
        for ((&id, row), output) in ids.iter().zip(&forward.rows).zip(&mut outputs) {
            self.orphans += usize::from(self.scheduler.index(id).is_none());
            if self.failing.remove(&id) {
                output.error = "failed".into();
            } else if row.masked && self.slow_masks.contains(&id) {
                self.scheduler.sit_out(id);
            }
        }
        self.scheduler.commit_forward(&forward, &ids, outputs, elapsed);
        assert!(self.scheduler.sequences.iter().all(|sequence| sequence.border_state.is_none()));
        if let Some(ahead) = &self.ahead {
            self.audit_writes(&ahead.forward, 0..=1);
        }
    }

    fn finish_masks(&mut self) {
        self.scheduler.masks_ready(std::mem::take(&mut self.slow_masks).into_iter().collect());
    }

    fn run_until(&mut self, done: impl Fn(&Self) -> bool) {
        for _ in 0..100_000 {
            if done(self) {
                return;
            }
            self.step();
        }
        panic!("no end in sight");
    }

    fn finish(&mut self, id: SequenceId) -> &Reader {
        self.run_until(|bench| bench.readers[&id].outcome.is_some());
        &self.readers[&id]
    }

    fn finish_all(&mut self) {
        self.run_until(|bench| bench.scheduler.sequences.is_empty());
        self.step();
    }

    /// Attention is dearer here than the scheduler assumes.
    fn time(&self, forward: &Forward) -> Duration {
        let positions = forward.rows.iter().flat_map(|row| (row.start..).take(row.token_ids.len()));
        let milliseconds = 8.0 + positions.map(|position| 1.8 + f64::from(position) / 800.0).sum::<f64>();
        Duration::from_secs_f64(self.slowness * milliseconds / 1000.0)
    }

    fn read(&mut self, id: SequenceId, update: Update) {
        let reader = self.readers.get_mut(&id).unwrap();
        assert_eq!(reader.outcome, None, "{update:?} after the end");
        match update {
            Update::Started => {}
            Update::Scores { scores, .. } => assert_eq!(Some(scores), reader.scores.take().map(Arc::new)),
            Update::Event { event: Event::Scores(_), .. } => panic!("scores are shared"),
            Update::Event { event: Event::Token { token, finish }, cached_tokens } => {
                assert_eq!(reader.scores, None);
                assert_eq!(token, reader.expected[reader.times.len()], "{id:?}");
                reader.times.push(self.now);
                reader.steps.push(self.passes.len());
                reader.cached_tokens = cached_tokens;
                assert_eq!(finish.is_some(), reader.times.len() == reader.expected.len());
            }
            Update::Ended(outcome) => {
                assert!(
                    outcome.is_err()
                        || reader.scores.is_none() && reader.times.len() == reader.expected.len()
                );
                reader.outcome = Some(outcome);
            }
        }
    }

    /// No row may change what the prefix cache offers, or a state that others hold.
    fn audit_writes(&self, forward: &Forward, holders: RangeInclusive<u32>) {
        let Scheduler { blocks, window_blocks, states, settings, .. } = &self.scheduler;
        for row in &forward.rows {
            let written = row.blocks.len() - row.start as usize / BLOCK_TOKENS;
            for (pool, ids) in [(blocks, &row.blocks), (window_blocks, &row.window_blocks)] {
                assert!(ids.iter().rev().take(written).all(|&id| !pool.is_published(BlockId(id))));
            }
            let state = BlockId(row.state);
            assert!(
                !settings.groups.is_recurrent()
                    || holders.contains(&states.holders(state)) && !states.is_published(state)
            );
        }
    }

    /// A snapshot that nobody holds must keep no inputs past its border.
    fn audit_snapshots(&self) {
        let states = &self.scheduler.states;
        for (&id, resumable) in &self.shard.states {
            if states.is_published(BlockId(id)) && states.holders(BlockId(id)) == 0 {
                assert_eq!(resumable.keys().max().unwrap() % BLOCK_TOKENS, 0, "state {id} is not trimmed");
            }
        }
    }

    fn audit(&self) {
        let Scheduler { sequences, free_slots, blocks, window_blocks, states, images, settings, .. } =
            &self.scheduler;
        let [mut holders, mut window_holders, mut state_holders] = [(); 3].map(|()| HashMap::new());
        for sequence in sequences {
            sequence.blocks.iter().for_each(|&block| *holders.entry(block).or_default() += 1);
            sequence.window.blocks.iter().for_each(|&block| *window_holders.entry(block).or_default() += 1);
            for &state in sequence.recurrent.iter().chain(&sequence.border_state) {
                *state_holders.entry(state).or_default() += 1;
            }
            assert!(sequence.computed <= sequence.blocks.len() * BLOCK_TOKENS);
            assert!(sequence.gap() > 0 && sequence.planned == 0);
        }
        blocks.audit(&holders);
        window_blocks.audit(&window_holders);
        states.audit(&state_holders);
        images.audit();
        let mut slots: Vec<_> = sequences
            .iter()
            .filter_map(|s| s.state.slot())
            .chain(free_slots.clone())
            .map(|slot| slot.0)
            .collect();
        slots.sort_unstable();
        assert!(slots.into_iter().eq(0..settings.slots));
    }
}
