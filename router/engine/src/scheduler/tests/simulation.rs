//! Random traffic on small caches, for thousands of steps.

use std::{collections::BTreeMap, time::Duration};

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tengen_proto::{BLOCK_TOKENS, Sampling};

use super::{
    Bench, ROOMY, owner, picture, request, respell,
    shard::{BROKEN_PICTURE, FakeShard, POISON, VOCABULARY},
};
use crate::scheduler::{CallId, Counts, Groups, Owner, Request, SequenceId, Settings, ledger::STARVATION};

const SEEDS: u64 = 48;
const STEPS: usize = 1500;

fn settings(rng: &mut StdRng) -> Settings {
    let mut one_of = |values: &[usize]| *values.choose(rng).unwrap();
    Settings {
        blocks: one_of(&[3, 6, 12, 40]),
        slots: one_of(&[1, 3, 16, 16]) as u32,
        max_prefill_tokens: one_of(&[5, 32, 77, 2048]),
        prefix_caching: one_of(&[0, 1, 1, 1]) == 1,
        speculate: one_of(&[0, 2, 7]),
        image_cache_bytes: one_of(&[45, 70, 200]),
        ..ROOMY
    }
}

/// Window layers, recurrent layers or both, often with the least room that a shard may offer.
fn hybrid_settings(rng: &mut StdRng) -> Settings {
    let settings = Settings { blocks: *[6, 12, 40, 100].choose(rng).unwrap(), ..settings(rng) };
    let mut one_of = |values: &[usize]| *values.choose(rng).unwrap();
    let (window, recurrent) = [(true, false), (false, true), (true, true)][one_of(&[0, 1, 1, 2])];
    let mut groups = Groups::default();
    if window {
        groups.window = one_of(&[1, 8, 32, 33, 70, 300]);
        groups.window_blocks = groups.window_blocks_for(1).min(settings.blocks) + one_of(&[0, 2, 9, 40]);
    }
    if recurrent {
        (groups.states, groups.snapshots) = (one_of(&[1, 2, 5, 16]), one_of(&[0, 1, 3, 20, 20]));
    }
    let long_rope_after = Some(one_of(&[0, 0, 33, 64, 150])).filter(|&tokens| tokens > 0);
    Settings { groups, long_rope_after, ..settings }
}

/// Begins a prompt with the latest finished chat, answer included.
fn continue_last_chat(bench: &Bench, request: &mut Request) {
    let Some(chat) = bench.readers.values().rfind(|reader| reader.outcome == Some(Ok(()))) else { return };
    for (position, token) in (0..request.prompt.len()).zip(chat.transcript()) {
        respell(request, position, token % VOCABULARY);
    }
}

/// Returns the ids of a new job's choices, and whether it is bound to fail.
fn submit(bench: &mut Bench, rng: &mut StdRng, owner: Owner) -> (Vec<SequenceId>, bool) {
    let room = (bench.scheduler.settings.blocks * BLOCK_TOKENS).min(260);
    let length = if rng.random_bool(0.2) { 32 + rng.random_range(0..3) } else { rng.random_range(1..room) };
    let mut request = request(rng.random_range(0..3), length, rng.random_range(0..=(room - length).min(90)));
    if rng.random_bool(0.2) {
        continue_last_chat(bench, &mut request);
    } else if rng.random_bool(0.5) {
        respell(&mut request, rng.random_range(0..length), 1);
    }
    request.preamble = [0, 70, 130][length % 3].min(request.prompt.len());
    request.eos_ids.extend(rng.random_bool(0.3).then_some(7));
    request.score_prompt = rng.random_bool(0.2);
    (request.owner, request.salt) = (owner, [rng.random_bool(0.1).into(); 32]);

    let (mut start, mut doomed) = (rng.random_range(0..3) * 20, false);
    while rng.random_bool(0.4) {
        let pixel = if rng.random_bool(0.03) { BROKEN_PICTURE } else { rng.random_range(1..=6) };
        let end = start + 4 + 7 * usize::from(pixel);
        if end + bench.scheduler.settings.whole_span_tokens.min(1) > length {
            break;
        }
        request.images.push(picture(pixel, 2 + usize::from(pixel), start..end));
        doomed |= pixel == BROKEN_PICTURE;
        start = end + rng.random_range(0..2);
    }
    if rng.random_bool(0.03) {
        respell(&mut request, length - 1, POISON);
        doomed = true;
    }

    let count = if rng.random_bool(0.25) { rng.random_range(2..6) } else { 1 };
    // One mask keeps the whole batch from being planned ahead.
    let constrained = if bench.scheduler.settings.plan_ahead { 0.04 } else { 0.2 };
    let choice = |_| {
        let (seed, presence_penalty) = (rng.random_range(0..3), f32::from(rng.random_bool(0.3)));
        (Sampling { seed, presence_penalty, ..Sampling::default() }, rng.random_bool(constrained))
    };
    let first = bench.add_choices(request, (0..count).map(choice).collect());
    ((first.0..first.0 + count).map(SequenceId).collect(), doomed)
}

/// A quarter of the runs have one call, and the others a few callers whose calls have one or more jobs.
fn next_owner(last: Owner, seed: u64, rng: &mut StdRng) -> Owner {
    if seed.is_multiple_of(4) || rng.random_bool(0.2) {
        return last;
    }
    let priority = if rng.random_bool(0.2) { rng.random_range(-1..=1) } else { 0 };
    Owner { priority, ..owner(rng.random_range(0..seed % 4), last.call.0 + 1) }
}

/// Checks that every call that wants steps keeps getting further.
#[derive(Default)]
struct StarvationAudit(BTreeMap<CallId, ((usize, usize), Duration)>);

impl StarvationAudit {
    fn check(&mut self, bench: &Bench) {
        let mut calls = BTreeMap::<CallId, (usize, usize, bool)>::new();
        for sequence in &bench.scheduler.sequences {
            let (sequences, progress, wanting) = calls.entry(sequence.owner().call).or_default();
            *sequences += 1;
            *progress += sequence.reached + sequence.tokens.len();
            *wanting |= sequence.wants_step();
        }
        self.0.retain(|call, _| calls.get(call).is_some_and(|&(.., wanting)| wanting));
        for (call, (sequences, progress, _)) in calls {
            let (seen, since) = self.0.entry(call).or_insert(((sequences, progress), bench.now));
            if *seen != (sequences, progress) {
                (*seen, *since) = ((sequences, progress), bench.now);
            }
            assert!(bench.now - *since < 2 * STARVATION, "{call:?} starves");
        }
    }
}

fn simulate(seed: u64, settings: impl Fn(&mut StdRng) -> Settings) -> Bench {
    let mut rng = StdRng::seed_from_u64(seed);
    let mut bench = Bench::new(settings(&mut rng));
    let (mut must_succeed, mut owner, mut audit) = (Vec::new(), Owner::default(), StarvationAudit::default());
    for _ in 0..STEPS {
        while bench.scheduler.sequences.len() < 24 && rng.random_bool(0.08) {
            owner = next_owner(owner, seed, &mut rng);
            let (ids, doomed) = submit(&mut bench, &mut rng, owner);
            must_succeed.extend(ids.into_iter().filter(|_| !doomed));
        }
        if let Some(sequence) = bench.scheduler.sequences.choose(&mut rng) {
            let (id, paused) = (sequence.id, sequence.state.is_paused());
            if rng.random_bool(0.02) {
                bench.scheduler.cancel(id);
                must_succeed.retain(|&other| other != id);
            } else if sequence.generated() > 0 && rng.random_bool(0.01) {
                bench.failing.insert(id);
                must_succeed.retain(|&other| other != id);
            } else if sequence.generated() > 0 && rng.random_bool(0.2) {
                bench.scheduler.set_paused(id, !paused);
            } else if sequence.constrained {
                bench.slow_masks.insert(id);
            }
        }
        if rng.random_bool(0.1) {
            bench.finish_masks();
        }
        bench.step();
        audit.check(&bench);
    }
    bench.finish_masks();
    bench.readers.keys().for_each(|&id| bench.scheduler.set_paused(id, false));
    bench.finish_all();
    assert_eq!(bench.scheduler.load().blocks.used, 0);
    assert_eq!((bench.scheduler.load().window_blocks.used, bench.scheduler.load().states.used), (0, 0));
    for id in must_succeed {
        assert_eq!(bench.readers[&id].outcome, Some(Ok(())), "{id:?}");
    }
    bench
}

#[test]
fn random_traffic_gets_the_answers_of_a_cold_run() {
    check(settings);
}

#[test]
fn so_it_does_with_windows_recurrent_states_and_longrope() {
    let runs = check(hybrid_settings);
    let total = |count: fn(&FakeShard) -> usize| runs.iter().map(|run| count(&run.shard)).sum::<usize>();
    assert!(total(|shard| shard.window_copies) > 100);
    assert!(total(|shard| shard.state_copies) > 100);
    assert!(total(|shard| shard.state_trims) > 100);
    assert!(total(|shard| shard.rewinds) > 100);
}

#[test]
fn and_with_images_that_are_never_cut() {
    check(|rng| {
        let settings = Settings { whole_span_tokens: 23, ..settings(rng) };
        let mut groups = Groups { window: *[0, 8, 33, 70].choose(rng).unwrap(), ..Groups::default() };
        if groups.has_window() {
            let least = groups.window_blocks_for(settings.whole_span_tokens).min(settings.blocks);
            groups.window_blocks = least + [0, 2, 40].choose(rng).unwrap();
        }
        Settings { groups, ..settings }
    });
}

#[test]
fn and_when_steps_are_planned_ahead() {
    for settings in [settings, hybrid_settings] {
        let runs = check(|rng| {
            let settings = Settings { plan_ahead: true, ..settings(rng) };
            Settings { speculate: if rng.random_bool(0.85) { 0 } else { settings.speculate }, ..settings }
        });
        let total = |count: fn(&Bench) -> usize| runs.iter().map(count).sum::<usize>();
        assert!(total(|run| run.scheduler.counts().steps_planned_ahead as usize) > 10_000);
        assert!(total(|run| run.orphans) > 100);
    }
}

fn check(settings: impl Fn(&mut StdRng) -> Settings + Copy) -> Vec<Bench> {
    let seeds = std::env::var("SIMULATION_SEEDS").map_or(SEEDS, |seeds| seeds.parse().unwrap());
    let runs: Vec<_> =
        (0..seeds).inspect(|seed| println!("seed {seed}")).map(|seed| simulate(seed, settings)).collect();
    let total =
        |count: fn(&Counts) -> u64| runs.iter().map(|run| count(&run.scheduler.counts())).sum::<u64>();
    // A simulation that never met the hard cases would prove nothing.
    assert!(total(|counts| counts.preemptions) > 100);
    assert!(total(|counts| counts.late_masks) > 100);
    assert!(total(|counts| counts.cached_tokens) > 1000);
    assert!(total(|counts| counts.encoded_images) > 100);
    assert!(total(|counts| counts.accepted_tokens) > 100);
    assert!(total(|counts| counts.drafted_tokens - counts.accepted_tokens) > 100);
    runs
}
