//! What the scheduler promises about order, time and reuse.

use std::time::Duration;

use tengen_proto::Sampling;

use super::{
    Bench, ROOMY, picture, request, respell,
    shard::{BROKEN_PICTURE, POISON},
};
use crate::scheduler::{Request, SequenceId, Settings, admit::MOST_PASSES};

fn start_stream(bench: &mut Bench, max_tokens: usize) -> SequenceId {
    let stream = bench.add(request(1, 40, max_tokens));
    bench.run_until(|bench| bench.readers[&stream].times.len() > 2);
    stream
}

fn about_picture(pixel: u8, pieces: usize, length: usize) -> Request {
    Request { images: vec![picture(pixel, pieces, 10..90)], ..request(2, length, 2) }
}

fn seeded(count: u64) -> Vec<(Sampling, bool)> {
    (0..count).map(|seed| (Sampling { seed, ..Sampling::default() }, false)).collect()
}

#[test]
fn a_long_prompt_takes_full_steps_and_never_stalls_a_stream() {
    let mut bench = Bench::new(ROOMY);
    let stream = start_stream(&mut bench, 200);
    let steps_before = bench.passes.len();
    let long = bench.add(request(2, 3000, 1));
    bench.finish(long);
    assert!(bench.passes[steps_before + 2] >= 60, "{:?}", bench.passes);
    assert!(bench.finish(stream).longest_silence() < Duration::from_millis(200));
}

#[test]
fn a_slow_model_still_gets_through_a_prompt() {
    let mut bench = Bench::new(ROOMY);
    bench.slowness = 30.0;
    start_stream(&mut bench, 200);
    let long = bench.add(request(2, 640, 1));
    bench.finish(long);
    assert!(bench.passes.len() < 30, "{:?}", bench.passes);
}

#[test]
fn a_fast_device_grows_into_the_prefill_limit() {
    let mut bench = Bench::new(ROOMY);
    bench.slowness = 0.002;
    start_stream(&mut bench, 200);
    let long = bench.add(request(2, 9000, 1));
    bench.finish(long);
    assert_eq!(bench.passes.iter().max(), Some(&2049));
}

#[test]
fn a_short_request_passes_a_long_prompt() {
    let mut bench = Bench::new(ROOMY);
    let long = bench.add(request(1, 4000, 1));
    bench.run_until(|bench| bench.passes.len() == 3);
    assert!(bench.passes[2] > 200 && bench.now < Duration::from_secs(2), "{:?}", bench.passes);
    let (short, arrived) = (bench.add(request(2, 30, 1)), bench.now);
    assert!(bench.finish(short).times[0] - arrived < Duration::from_millis(200));
    assert!(bench.readers[&long].times.is_empty());
}

#[test]
fn short_requests_cannot_starve_a_long_prompt() {
    let mut bench = Bench::new(ROOMY);
    let long = bench.add(request(1, 500, 1));
    for theme in 0..60 {
        bench.add(request(100 + theme, 60, 1));
        bench.add(request(200 + theme, 60, 1));
        bench.step();
    }
    assert_eq!(bench.readers[&long].outcome, Some(Ok(())));
}

#[test]
fn small_requests_pass_the_head_of_the_queue_only_so_often() {
    let mut bench = Bench::new(Settings { blocks: 16, ..ROOMY });
    start_stream(&mut bench, 100);
    let head = bench.add(request(2, 500, 1));
    let small: Vec<_> = (0..20).map(|theme| bench.add(request(3 + theme, 10, 2))).collect();
    let served = bench.finish(head).times[0];
    let passed = small.iter().filter(|id| bench.readers[id].times.first().is_some_and(|&time| time < served));
    assert_eq!(passed.count(), MOST_PASSES as usize);
}

#[test]
fn requests_that_arrive_together_compute_their_prefix_once() {
    let mut bench = Bench::new(ROOMY);
    for variant in 0..8 {
        let mut request = request(1, 340, 1);
        respell(&mut request, 320, variant);
        bench.add(request);
    }
    bench.finish_all();
    assert_eq!(bench.passes.iter().sum::<usize>(), 320 + 8 * 20);
    assert_eq!(bench.readers.values().filter(|reader| reader.cached_tokens == 320).count(), 7);
}

#[test]
fn choices_compute_their_prompt_once_even_with_no_cache_and_one_slot() {
    for settings in [ROOMY, Settings { prefix_caching: false, slots: 1, ..ROOMY }] {
        let mut bench = Bench::new(settings);
        bench.add_choices(Request { score_prompt: true, ..request(1, 90, 1) }, seeded(5));
        bench.finish_all();
        assert_eq!(bench.passes.iter().sum::<usize>(), 89 + 5);
        assert!(bench.readers.values().all(|reader| reader.outcome == Some(Ok(()))));
    }
}

#[test]
fn endings_that_are_scored_compute_their_context_once() {
    let mut bench = Bench::new(ROOMY);
    for variant in 0..4 {
        let mut request = Request { score_prompt: true, ..request(1, 340, 0) };
        respell(&mut request, 330, variant);
        bench.add(request);
    }
    bench.finish_all();
    assert_eq!(bench.passes.iter().sum::<usize>(), 320 + 4 * 19);
}

#[test]
fn the_cache_evicts_the_least_recently_used_prompt_from_its_end() {
    let mut bench = Bench::new(Settings { blocks: 10, ..ROOMY });
    let mut cached = |theme, length| {
        let id = bench.add(request(theme, length, 1));
        bench.finish(id).cached_tokens
    };
    assert_eq!([cached(1, 130), cached(2, 130), cached(1, 130), cached(3, 100)], [0, 0, 128, 0]);
    assert_eq!([cached(1, 130), cached(2, 130)], [128, 64]);
}

#[test]
fn freed_blocks_are_reused_before_new_memory() {
    let mut bench = Bench::new(ROOMY);
    for theme in 0..20 {
        bench.add(request(theme, 10, 10));
        bench.finish_all();
    }
    assert_eq!(bench.shard.blocks.len(), 1);
}

#[test]
fn the_youngest_is_preempted() {
    let mut bench = Bench::new(Settings { blocks: 5, prefix_caching: false, ..ROOMY });
    let (old, young) = (bench.add(request(1, 20, 100)), bench.add(request(2, 20, 100)));
    bench.finish_all();
    assert_eq!(bench.scheduler.counts().preemptions, 1);
    assert!(bench.readers[&old].longest_silence() < bench.readers[&young].longest_silence() / 10);
}

#[test]
fn a_paused_reader_yields_its_slot_and_loses_nothing() {
    let mut bench = Bench::new(Settings { slots: 1, ..ROOMY });
    let slow = start_stream(&mut bench, 50);
    bench.scheduler.set_paused(slow, true);
    assert!(!bench.step());
    let other = bench.add(request(2, 20, 20));
    bench.finish(other);
    bench.scheduler.set_paused(slow, false);
    assert_eq!(bench.finish(slow).times.len(), 50);
}

#[test]
fn a_cancellation_frees_everything_at_once() {
    let mut bench = Bench::new(Settings { slots: 2, ..ROOMY });
    let ids = [start_stream(&mut bench, 50), bench.add(request(2, 900, 1)), bench.add(request(3, 9, 1))];
    bench.step();
    ids.into_iter().for_each(|id| bench.scheduler.cancel(id));
    assert_eq!(bench.scheduler.load().blocks.used, 0);
    assert!(!bench.step());
}

#[test]
fn a_failure_ends_its_own_request_alone() {
    let mut bench = Bench::new(ROOMY);
    let stream = start_stream(&mut bench, 50);
    let poisoned = bench.add(Request { prompt: vec![1, POISON].into(), ..request(0, 0, 5) });
    let broken = bench.add(about_picture(BROKEN_PICTURE, 5, 100));
    assert_eq!(bench.finish(poisoned).outcome, Some(Err("poisoned".into())));
    assert_eq!(bench.finish(broken).outcome, Some(Err("an image could not be encoded: broken".into())));
    assert_eq!(bench.finish(stream).outcome, Some(Ok(())));
}

#[test]
fn a_stream_flows_and_a_small_image_passes_while_a_large_one_is_encoded() {
    let mut bench = Bench::new(ROOMY);
    let stream = start_stream(&mut bench, 300);
    let (large, small) = (bench.add(about_picture(1, 300, 100)), bench.add(about_picture(2, 24, 100)));
    bench.finish_all();
    assert!(bench.readers[&stream].longest_silence() < Duration::from_millis(300));
    assert!(bench.readers[&small].times[0] < bench.readers[&large].times[0] / 4);
}

#[test]
fn an_image_is_encoded_only_if_neither_cache_has_it() {
    let mut bench = Bench::new(Settings { image_cache_bytes: 80, ..ROOMY });
    let mut ask = |request| {
        let id = bench.add(request);
        (bench.finish(id).cached_tokens, bench.scheduler.counts().encoded_images)
    };
    assert_eq!(ask(about_picture(1, 9, 100)), (0, 1));
    // Other text before it misses the KV cache, but not the image cache.
    assert_eq!(ask(Request { prompt: request(3, 100, 0).prompt, ..about_picture(1, 9, 100) }), (0, 1));
    // Another picture with the same text hits neither, and takes the only image slot.
    assert_eq!(ask(about_picture(2, 9, 100)), (0, 2));
    assert_eq!(ask(about_picture(1, 9, 120)), (96, 2));
}

#[test]
fn drafts_save_steps_unless_the_row_is_constrained_or_the_batch_is_full() {
    let drafted = |count, constrained| {
        let mut bench = Bench::new(Settings { speculate: 7, ..ROOMY });
        bench.add_choices(request(1, 1, 400), vec![(Sampling::default(), constrained); count]);
        bench.finish_all();
        (bench.scheduler.counts().drafted_tokens > 0, bench.passes.len() < 300)
    };
    assert_eq!(drafted(1, false), (true, true));
    assert_eq!(drafted(1, true), (false, false));
    assert_eq!(drafted(9, false), (false, false));
}
