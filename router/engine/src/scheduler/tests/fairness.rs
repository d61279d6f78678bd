//! How callers and calls share slots, blocks and steps.

use std::time::Duration;

use rand::{RngExt, SeedableRng, rngs::StdRng, seq::IndexedRandom};
use tengen_proto::{BLOCK_TOKENS, Sampling};

use super::{Bench, ROOMY, owner, picture, request};
use crate::scheduler::{
    Owner, Request, SequenceId, Settings,
    ledger::{STARVATION, TURN_STEPS},
};

const TURN: usize = TURN_STEPS as usize;

#[derive(Clone, Copy, Debug)]
struct Shape {
    prompts: u32,
    choices: usize,
    length: usize,
    max_tokens: usize,
}

const CHAT: Shape = Shape { prompts: 1, choices: 1, length: 30, max_tokens: 12 };
const ENDLESS: Shape = Shape { max_tokens: 5000, ..CHAT };

impl Bench {
    /// Returns the call's sequences.
    fn call(&mut self, owner: Owner, shape: Shape) -> Vec<SequenceId> {
        let first = self.readers.len() as u64;
        for prompt in 0..shape.prompts {
            let request = Request { owner, ..request(first as u32 + prompt, shape.length, shape.max_tokens) };
            let seeded = |seed| (Sampling { seed, ..Sampling::default() }, false);
            self.add_choices(request, (0..shape.choices as u64).map(seeded).collect());
        }
        (first..self.readers.len() as u64).map(SequenceId).collect()
    }

    fn run(&mut self, steps: usize) {
        (0..steps).for_each(|_| _ = self.step());
    }

    fn tokens(&self, ids: &[SequenceId]) -> usize {
        ids.iter().map(|id| self.readers[id].times.len()).sum()
    }

    /// The tokens that each group of sequences gets in the next steps.
    fn gains<const N: usize>(&mut self, groups: [&[SequenceId]; N], steps: usize) -> [usize; N] {
        let before = groups.map(|ids| self.tokens(ids));
        self.run(steps);
        std::array::from_fn(|group| self.tokens(groups[group]) - before[group])
    }

    fn is_done(&self, ids: &[SequenceId]) -> bool {
        ids.iter().all(|id| self.readers[id].outcome == Some(Ok(())))
    }
}

#[track_caller]
fn assert_close(a: usize, b: usize) {
    assert!(a.abs_diff(b) * 4 < a.max(b), "{a} and {b}");
}

/// The bench checks every token of the hogs against a cold run.
#[test]
fn behind_any_hogs_a_chat_starts_within_a_few_steps_and_flows() {
    for seed in 0..60 {
        let mut rng = StdRng::seed_from_u64(seed);
        let (blocks, slots) =
            (*[16, 40, 256].choose(&mut rng).unwrap(), *[1, 4, 64].choose(&mut rng).unwrap());
        let settings = Settings { blocks, slots, prefix_caching: rng.random_bool(0.7), ..ROOMY };
        let room = (blocks * BLOCK_TOKENS).min(1280);
        let shapes = [
            Shape { choices: 32, max_tokens: 200, ..CHAT },
            Shape { prompts: 32, max_tokens: 100, ..CHAT },
            Shape { max_tokens: room - 30, ..CHAT },
            Shape { choices: 8, length: room - 60, max_tokens: 60, ..CHAT },
        ];
        let mut bench = Bench::new(settings);
        let (hogs, shape) = (rng.random_range(1..=3), *shapes.choose(&mut rng).unwrap());
        let hog_ids: Vec<_> = (0..hogs).flat_map(|call| bench.call(owner(0, call), shape)).collect();
        for call in hogs..hogs + 6 {
            bench.run(rng.random_range(2..150));
            let (chat, arrival) =
                (bench.call(owner(rng.random_range(0..2), call), CHAT)[0], bench.passes.len());
            let steps = &bench.finish(chat).steps;
            let (first, last) = (steps[0] - arrival, steps[steps.len() - 1] - arrival);
            // A real arrival also waits for the step in flight.
            assert!(
                first <= 4 && last < first + CHAT.max_tokens,
                "seed {seed}: {first}, {last}, {settings:?}, {shape:?}"
            );
        }
        bench.finish_all();
        assert!(bench.is_done(&hog_ids));
    }
}

#[test]
fn a_call_that_is_alone_takes_every_slot() {
    let mut bench = Bench::new(ROOMY);
    let hog = bench.call(owner(0, 0), Shape { choices: 128, max_tokens: 100, ..CHAT });
    bench.run(5);
    assert_eq!(bench.gains([&hog], 10), [640]);
}

#[test]
fn slots_are_split_between_callers_and_then_between_calls() {
    let mut bench = Bench::new(Settings { slots: 16, ..ROOMY });
    let hog = Shape { choices: 40, max_tokens: 200, ..CHAT };
    let [a, b] = [0, 1].map(|call| bench.call(owner(0, call), hog));
    bench.run(20);
    let other = bench.call(owner(1, 2), hog);
    bench.run(5);
    assert_eq!(bench.gains([&a, &b, &other], 10), [40, 40, 80]);
}

#[test]
fn blocks_are_split_between_callers_however_many_calls_each_has() {
    let mut bench = Bench::new(Settings { blocks: 64, ..ROOMY });
    let job = Shape { length: 100, max_tokens: 60, ..CHAT };
    let many: Vec<_> = (0..100).flat_map(|call| bench.call(owner(0, call), job)).collect();
    bench.run(30);
    let one = bench.call(owner(1, 100), Shape { prompts: 100, ..job });
    let [many, one] = bench.gains([&many, &one], 400);
    assert_close(many, one);
}

#[test]
fn the_budget_for_prompts_is_split_between_callers() {
    let mut bench = Bench::new(ROOMY);
    let document = Shape { length: 1000, max_tokens: 1, ..CHAT };
    let many: Vec<_> = (0..12).flat_map(|call| bench.call(owner(0, call), document)).collect();
    let few = bench.call(owner(1, 12), Shape { prompts: 4, ..document });
    bench.run_until(|bench| bench.is_done(&few));
    assert!((3..=5).contains(&bench.tokens(&many)), "{}", bench.tokens(&many));
}

#[test]
fn a_wide_call_does_not_make_the_steps_of_a_stream_long() {
    for caller in [0, 1] {
        let mut bench = Bench::new(Settings { slots: 256, blocks: 4096, ..ROOMY });
        let hog = bench.call(owner(0, 0), Shape { choices: 250, max_tokens: 60, ..CHAT });
        bench.run(8);
        let chat = bench.call(owner(caller, 1), CHAT)[0];
        assert!(bench.finish(chat).longest_silence() < Duration::from_millis(150));
        let lengths = || hog.iter().map(|id| bench.readers[id].times.len());
        assert!(lengths().max().unwrap() - lengths().min().unwrap() <= 5, "its choices take turns");
    }
}

#[test]
fn calls_that_do_not_fit_together_take_turns() {
    let long = Shape { length: 300, max_tokens: 1700, ..CHAT };
    for (settings, shape, caller) in [
        (Settings { slots: 1, ..ROOMY }, ENDLESS, 0),
        (Settings { slots: 1, prefix_caching: false, ..ROOMY }, ENDLESS, 1),
        (Settings { blocks: 64, ..ROOMY }, long, 0),
        (Settings { blocks: 64, prefix_caching: false, ..ROOMY }, long, 1),
    ] {
        let mut bench = Bench::new(settings);
        let (a, b) = (bench.call(owner(0, 0), shape), bench.call(owner(caller, 1), shape));
        bench.run_until(|bench| bench.is_done(&a) || bench.is_done(&b));
        assert!(bench.tokens(&a).min(bench.tokens(&b)) > shape.max_tokens * 2 / 5, "{settings:?}");
        bench.finish_all();
        let computed: usize = bench.passes.iter().sum();
        assert!(computed < 2 * 2 * (shape.length + shape.max_tokens), "{computed} tokens, {settings:?}");
    }
}

#[test]
fn endless_chats_cannot_starve_a_job_that_needs_the_whole_server() {
    let big = Shape { length: 400, max_tokens: 112, ..CHAT };
    for settings in [Settings { blocks: 16, ..ROOMY }, Settings { slots: 1, ..ROOMY }] {
        for (prefix_caching, caller, priority) in [(true, 0, 0), (false, 0, 0), (true, 1, 0), (false, 0, -1)]
        {
            let mut bench = Bench::new(Settings { prefix_caching, ..settings });
            let job = bench.call(owner(0, 0), big);
            for call in 1.. {
                while bench.scheduler.sequences.len() > 5 {
                    bench.step();
                }
                if bench.is_done(&job) {
                    break;
                }
                bench.call(Owner { priority, ..owner(caller, call) }, CHAT);
                assert!(bench.now < 3 * STARVATION, "{settings:?} {prefix_caching} {caller} {priority}");
            }
        }
    }
}

#[test]
fn a_queue_of_equal_calls_costs_little_recomputing() {
    let mut bench = Bench::new(Settings { blocks: 100, ..ROOMY });
    let job = Shape { length: 300, max_tokens: 100, ..CHAT };
    for call in 0..200 {
        bench.run_until(|bench| bench.scheduler.sequences.len() < 30);
        bench.call(owner(0, call), job);
    }
    bench.finish_all();
    let computed: usize = bench.passes.iter().sum();
    assert!(computed < 200 * 400 * 115 / 100, "{computed}");
}

#[test]
fn priority_orders_a_callers_own_calls_and_nobody_elses() {
    let mut bench = Bench::new(Settings { slots: 1, ..ROOMY });
    let job = Shape { max_tokens: 3 * TURN, ..CHAT };
    let calls = [(0, 5), (1, -2), (2, 3)].map(|(call, priority)| {
        bench.run(2);
        bench.call(Owner { priority, ..owner(0, call) }, job)[0]
    });
    bench.run(10);
    let (other, arrival) = (bench.call(Owner { priority: 100, ..owner(1, 3) }, CHAT)[0], bench.passes.len());
    assert_eq!(bench.finish(other).steps[0], arrival + 1);
    bench.finish_all();
    let [last, first, second] = calls.map(|id| &bench.readers[&id].steps);
    assert!(first.last() < second.first() && second.last() < last.get(3));
}

#[test]
fn a_row_without_its_mask_sits_out_and_loses_nothing() {
    let mut bench = Bench::new(ROOMY);
    let penalized = Sampling { presence_penalty: 1.0, ..Sampling::default() };
    let slow = bench.add_choices(request(1, 64, 20), vec![(penalized, true)]);
    let stream = bench.call(owner(0, 1), ENDLESS);
    bench.run(3);
    while !bench.is_done(&[slow]) {
        bench.slow_masks.insert(slow);
        assert_eq!(bench.gains([&[slow], &stream], 3), [0, 3]);
        bench.finish_masks();
        assert_eq!(bench.gains([&[slow], &stream], 1), [1, 1]);
    }
}

#[test]
fn one_picture_passes_a_call_with_many() {
    let mut bench = Bench::new(ROOMY);
    let mut add = |call, pixel| {
        let images = vec![picture(pixel, 20, 10..50)];
        bench.add(Request { images, owner: owner(0, call), ..request(1, 60, 1) })
    };
    let many: Vec<_> = (1..=10).map(|pixel| add(0, pixel)).collect();
    let one = add(1, 11);
    bench.finish(one);
    assert!(bench.tokens(&many) <= 2);
}

#[test]
fn calls_that_outnumber_the_slots_or_the_blocks_all_get_their_pictures_encoded() {
    for (slots, blocks, image_cache_bytes) in
        [(1, 64, 1000), (1, 64, 40), (2, 64, 40), (2, 64, 1000), (8, 3, 40)]
    {
        let mut bench = Bench::new(Settings { slots, blocks, image_cache_bytes, ..ROOMY });
        let pictures = [1, 2, 3, 4].map(|pixel| {
            let images = vec![picture(pixel, 900, 10..50)];
            bench.add(Request {
                images,
                owner: owner(u64::from(pixel % 2), pixel.into()),
                ..request(1, 60, 2)
            })
        });
        (0..20).for_each(|_| _ = bench.step());
        // Text still gets in at once.
        let (chat, asked) = (bench.add(Request { owner: owner(9, 9), ..request(2, 20, 3) }), bench.now);
        assert!(bench.finish(chat).times[0] - asked < Duration::from_secs(2));
        assert!((0..2000).any(|_| !bench.step()), "{slots} slots and {image_cache_bytes} bytes never finish");
        assert_eq!(bench.tokens(&pictures), 8);
        // With room for one picture, that which made way for the chat may be evicted.
        assert!(bench.scheduler.counts().encoded_images <= 4 + u64::from(image_cache_bytes == 40));
    }
}

#[test]
fn a_salt_separates_the_cache() {
    let mut bench = Bench::new(ROOMY);
    let cached = [0, 1, 1, 2, 0].map(|salt| {
        let id = bench.add(Request { salt: [salt; 32], ..request(1, 70, 1) });
        bench.finish(id).cached_tokens
    });
    assert_eq!(cached, [0, 0, 64, 0, 64]);
}
