//! What the scheduler promises on models with window layers, recurrent layers or longrope.

use std::sync::Arc;

use tengen_proto::{BLOCK_TOKENS, Sampling};

use super::{Bench, ROOMY, owner, request};
use crate::scheduler::{Groups, Request, Settings};

const WINDOW: Groups = Groups { window: 512, window_blocks: 1024, unit_bytes: [1, 5, 0], ..ROOMY.groups };
const RECURRENT: Groups = Groups { states: 64, snapshots: 8, ..ROOMY.groups };
const BOTH: Groups = Groups { states: 64, snapshots: 8, ..WINDOW };

fn bench(groups: Groups) -> Bench {
    Bench::new(Settings { groups, ..ROOMY })
}

/// `beginning`, and then `length` tokens of a theme.
fn continued(beginning: &[u32], theme: u32, length: usize, max_tokens: usize) -> Request {
    let prompt = Arc::new([beginning, &request(theme, length + 1, 0).prompt[1..]].concat());
    Request { prompt, ..request(0, 0, max_tokens) }
}

/// Returns the tokens that came from the cache, and the prompt with its answer.
fn ask(bench: &mut Bench, request: Request) -> (usize, Vec<u32>) {
    let id = bench.add(request);
    let reader = bench.finish(id);
    (reader.cached_tokens, reader.transcript().collect())
}

fn computed(bench: &Bench) -> usize {
    bench.passes.iter().sum()
}

#[test]
fn a_second_turn_recomputes_at_most_64_tokens_of_the_first_prompt() {
    for groups in [WINDOW, RECURRENT, BOTH] {
        for length in [1984, 2000, 2015] {
            let mut bench = Bench::new(Settings { groups, speculate: 7, ..ROOMY });
            let (_, chat) = ask(&mut bench, request(1, length, 700));
            let (cached, _) = ask(&mut bench, continued(&chat[..length - 20], 2, 200, 1));
            assert!(length - cached <= 64, "with its last tokens rewritten: {cached} of {length}");
            let (cached, _) = ask(&mut bench, continued(&chat, 3, 200, 1));
            assert!(chat.len() - cached <= BLOCK_TOKENS, "with its answer: {cached} of {}", chat.len());
        }
    }
}

#[test]
fn so_does_a_chat_with_a_system_prompt_that_two_others_have_had() {
    let system = request(1, 2000, 0).prompt;
    for groups in [WINDOW, RECURRENT, BOTH] {
        for (head_start, question) in
            [0, 1, 4, 9, 1000].into_iter().flat_map(|steps| [(steps, 9), (steps, 900)])
        {
            let mut bench = bench(groups);
            bench.add(continued(&system, 2, question, 40));
            (0..head_start).for_each(|_| _ = bench.step());
            bench.add(continued(&system, 3, question, 40));
            bench.finish_all();
            let (cached, _) = ask(&mut bench, continued(&system, 4, question, 1));
            assert!(system.len() - cached <= 64, "{cached} with {groups:?}, {head_start}, {question}");
        }
    }
}

#[test]
fn a_preamble_has_a_snapshot_though_chats_agree_beyond_it() {
    let (mut bench, system) = (bench(RECURRENT), request(1, 2000, 0).prompt);
    let cached = [2, 2, 3]
        .map(|theme| ask(&mut bench, Request { preamble: 2000, ..continued(&system, theme, 500, 1) }).0);
    assert_eq!(cached, [0, 2464, 1952]);
}

/// Adds `turns` turns to a chat, each of which must find the one before.
fn go_on(bench: &mut Bench, mut chat: Vec<u32>, preamble: usize, turns: u32, length: usize) {
    for theme in 0..turns {
        let (cached, longer) =
            ask(bench, Request { preamble, ..continued(&chat, 10 + theme, length - 10, 10) });
        assert!(theme == 0 || chat.len() - cached <= BLOCK_TOKENS, "{cached} of {}", chat.len());
        chat = longer;
    }
}

#[test]
fn a_chat_gives_back_the_windows_of_its_earlier_turns() {
    for (turns, length) in [(160, 100), (40, 400), (16, 1000), (4, 4000)] {
        let mut bench = bench(WINDOW);
        go_on(&mut bench, Vec::new(), 0, turns, length);
        let touched = bench.scheduler.load().touched_bytes;
        assert!(touched <= 6 * 16_000 / BLOCK_TOKENS / 4, "{touched} in turns of {length}");
    }
}

#[test]
fn but_not_those_at_which_other_chats_begin() {
    let system = request(1, 2000, 0).prompt;
    // A preamble says where that is. Without one, a second chat shows it.
    for (preamble, first_question) in [(2000, 20), (0, 900)] {
        let mut bench = bench(WINDOW);
        ask(&mut bench, Request { preamble, ..continued(&system, 2, first_question, 1) });
        go_on(&mut bench, system.to_vec(), preamble, 6, 1000);
        assert_eq!(ask(&mut bench, continued(&system, 3, 100, 1)).0, 1984);
    }
}

#[test]
fn with_windows_the_second_chat_hits_after_a_short_question() {
    let (mut bench, system) = (bench(WINDOW), request(1, 2000, 0).prompt);
    ask(&mut bench, continued(&system, 2, 300, 900));
    assert_eq!(ask(&mut bench, continued(&system, 3, 300, 1)).0, 1984);
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_about_once() {
    let system = request(1, 1600, 0).prompt;
    for (groups, again) in [(WINDOW, 0), (RECURRENT, 32), (BOTH, 32)] {
        let mut bench = bench(groups);
        for theme in 2..10 {
            bench.add(Request {
                owner: owner(theme.into(), theme.into()),
                ..continued(&system, theme, 100, 1)
            });
        }
        bench.finish_all();
        assert_eq!(computed(&bench), 1600 + 8 * 100 + 7 * again);
    }
}

#[test]
fn a_request_goes_on_alone_when_the_one_that_it_waits_for_leaves() {
    let mut bench = bench(RECURRENT);
    let (leader, follower) = (bench.add(request(1, 900, 1)), bench.add(request(1, 1000, 1)));
    bench.step();
    bench.scheduler.cancel(leader);
    assert_eq!(bench.finish(follower).outcome, Some(Ok(())));
}

#[test]
fn a_window_takes_a_quarter_of_the_memory_at_16000_tokens() {
    for (prompt, slowness) in [(15_999, 0.001), (15_999, 1.0), (15_000, 0.001), (2000, 1.0)] {
        let mut bench = bench(WINDOW);
        bench.slowness = slowness;
        ask(&mut bench, request(1, prompt, 16_000 - prompt));
        let touched = bench.shard.blocks.len() + 5 * bench.shard.window_blocks.len();
        assert_eq!(touched, bench.scheduler.load().touched_bytes);
        assert!(touched <= 6 * 16_000 / BLOCK_TOKENS / 4, "{touched}");
    }
}

#[test]
fn choices_compute_their_prompt_once_with_one_state_to_spare() {
    let mut bench = bench(Groups { states: 1, snapshots: 1, ..BOTH });
    let choices = (0..5).map(|seed| (Sampling { seed, ..Sampling::default() }, false));
    bench.add_choices(request(1, 90, 3), choices.collect());
    bench.finish_all();
    assert_eq!((computed(&bench), bench.scheduler.counts().preemptions), (89 + 5 * 3, 0));
}

#[test]
fn a_snapshot_near_the_end_of_a_prompt_costs_no_step() {
    let mut bench = bench(RECURRENT);
    ask(&mut bench, request(1, 100, 1));
    ask(&mut bench, request(2, 100, 1));
    assert_eq!((bench.passes.last(), bench.scheduler.load().states.cached), (Some(&100), 2));
}

#[test]
fn running_answers_leave_half_of_the_snapshots_to_prompts() {
    let mut bench = bench(RECURRENT);
    (1..5).for_each(|theme| _ = ask(&mut bench, request(theme, 200, 1)));
    let streams: Vec<_> = (10..30).map(|theme| bench.add(request(theme, theme as usize, 1000))).collect();
    bench.run_until(|bench| streams.iter().all(|id| bench.readers[id].times.len() > 100));
    for theme in 1..5 {
        assert_eq!(ask(&mut bench, request(theme, 200, 1)).0, 160);
    }
}

#[test]
fn a_preempted_answer_resumes_at_its_last_border() {
    let mut bench = bench(BOTH);
    let id = bench.add(request(1, 100, 300));
    bench.run_until(|bench| bench.readers[&id].times.len() == 200);
    bench.scheduler.preempt(0);
    bench.finish_all();
    assert_eq!(computed(&bench), 399 + 299 % BLOCK_TOKENS);
}

#[test]
fn a_crowd_that_fills_the_window_blocks_makes_way_for_another_caller() {
    let mut bench = bench(Groups { window: 64, window_blocks: 24, ..WINDOW });
    for theme in 0..20 {
        bench.add(Request { owner: owner(0, 0), ..request(theme, 100, 1000) });
    }
    bench.run_until(|bench| bench.passes.len() == 100);
    let id = bench.add(Request { owner: owner(1, 1), ..request(30, 200, 1) });
    assert!(bench.finish(id).steps[0] < 110);
}

#[test]
fn more_calls_than_states_cost_little_recomputing() {
    for snapshots in [0, 3] {
        let mut bench = bench(Groups { states: 2, snapshots, ..RECURRENT });
        bench.slowness = 0.1;
        for theme in 0..12 {
            bench.add(Request { owner: owner(0, theme.into()), ..request(theme, 1000, 400) });
        }
        bench.finish_all();
        assert!(computed(&bench) <= 12 * 1400 * 11 / 10, "{} with {snapshots}", computed(&bench));
    }
}

#[test]
fn a_newcomer_gets_a_slot_at_once_while_a_state_is_spare() {
    let mut bench = bench(Groups { states: 2, snapshots: 1, ..RECURRENT });
    (0..2)
        .for_each(|call| _ = bench.add(Request { owner: owner(0, call), ..request(call as u32, 40, 1000) }));
    bench.run_until(|bench| bench.passes.len() == 20);
    let id = bench.add(Request { owner: owner(1, 2), ..request(2, 20, 5) });
    assert_eq!(bench.finish(id).steps[0], 21);
    bench.finish_all();
    assert_eq!(computed(&bench), 2 * 1039 + 24);
}

#[test]
fn longrope_recomputes_once_and_keeps_long_and_short_blocks_apart() {
    let mut bench = Bench::new(Settings { long_rope_after: Some(128), ..ROOMY });
    assert_eq!(ask(&mut bench, request(1, 128, 1)).0, 0);
    assert_eq!(ask(&mut bench, request(1, 129, 1)).0, 0);
    assert_eq!(ask(&mut bench, request(1, 200, 1)).0, 128);
    assert_eq!(ask(&mut bench, request(1, 100, 1)).0, 96);
    let before = computed(&bench);
    assert_eq!(ask(&mut bench, request(2, 100, 60)).0, 0);
    assert_eq!((computed(&bench) - before, bench.scheduler.counts().preemptions), (128 + 159, 0));
}
