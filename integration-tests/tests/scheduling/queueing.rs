//! Who waits for whom, and what happens when a client leaves.

use serde_json::{Value, json};
use tengen_integration_tests::{Launch, SMOLLM2, hub_model};

use crate::{RUNNING, metric, tokens, wait_for_metric};

const COMPLETIONS: &str = "/v1/completions";
const QUEUED: &str = "tgi_queue_size";
const BLOCKS: &str = "tengen_kv_blocks_used";
const STEPS: &str = "tgi_batch_next_size_count";

fn request(theme: u32, prompt_tokens: u32, max_tokens: u32, stream: bool) -> Value {
    let prompt = tokens(theme, prompt_tokens);
    json!({"prompt": prompt, "max_tokens": max_tokens, "stream": stream, "ignore_eos": true, "temperature": 0})
}

#[test]
fn hanging_up_frees_a_request_in_the_queue_in_prefill_or_in_decode() {
    let server =
        Launch::model(hub_model(SMOLLM2)).args(["--max-batch-size", "1", "--speculate", "0"]).start();
    for stream in [false, true] {
        for (prompt_tokens, max_tokens) in [(8000, 1), (4, 8000)] {
            let running = server.send(COMPLETIONS, request(stream.into(), prompt_tokens, max_tokens, stream));
            wait_for_metric(&server, RUNNING, 1);
            let queued = server.send(COMPLETIONS, request(2, 4, 8000, stream));
            wait_for_metric(&server, QUEUED, 1);
            drop(queued);
            wait_for_metric(&server, QUEUED, 0);
            assert_eq!(metric(&server, RUNNING), 1);
            drop(running);
            wait_for_metric(&server, RUNNING, 0);
            wait_for_metric(&server, BLOCKS, 0);
            // Had it run to its end, it would have left 250 blocks in the cache.
            assert!(metric(&server, "tengen_kv_blocks_cached") < 125);
        }
    }
    assert_eq!(server.post(COMPLETIONS, &request(3, 4, 2, false)).ok()["usage"]["completion_tokens"], 2);
}

#[test]
fn a_stream_and_a_short_request_go_on_during_a_long_prefill() {
    let server = Launch::model(hub_model(SMOLLM2)).args(["--speculate", "0"]).start();
    let body = json!({"prompt": "1, 2, 3, 4,", "max_tokens": 4000, "temperature": 0, "stream": true});
    let stream = server.stream(COMPLETIONS, &body);
    let _long = server.send(COMPLETIONS, request(1, 8000, 1, false));
    wait_for_metric(&server, RUNNING, 2);
    let steps = metric(&server, STEPS) as usize;
    assert_eq!(stream.take(steps + 4).count(), steps + 4);
    server.post(COMPLETIONS, &request(2, 20, 2, false)).ok();
    assert!((1..125).contains(&metric(&server, BLOCKS)), "the long prompt should still be in its first half");
}

#[test]
fn small_requests_pass_one_that_does_not_fit_yet() {
    let server = Launch::model(hub_model(SMOLLM2)).args(["--max-batch-total-tokens", "8000"]).start();
    server.post(COMPLETIONS, &request(0, 8001, 1, false)).refused(400, &["8001"]);

    let running = server.send(COMPLETIONS, request(1, 40, 7000, true));
    wait_for_metric(&server, RUNNING, 1);
    let _large = server.send(COMPLETIONS, request(2, 7990, 1, false));
    wait_for_metric(&server, QUEUED, 1);
    server.post(COMPLETIONS, &request(3, 4, 2, false)).ok();
    assert_eq!(metric(&server, QUEUED), 1);
    drop(running);
    wait_for_metric(&server, QUEUED, 0);
    assert_eq!(metric(&server, RUNNING), 1);
}

#[test]
fn a_full_queue_is_refused_at_once() {
    let flags = ["--max-concurrent-requests", "2", "--max-batch-size", "1"];
    let server = Launch::model(hub_model(SMOLLM2)).args(flags).start();
    let _open = [0, 1].map(|theme| server.send(COMPLETIONS, request(theme, 4, 8000, false)));
    wait_for_metric(&server, "tengen_prompt_tokens_total", 8);
    let refusal = server.post(COMPLETIONS, &request(2, 4, 1, false));
    assert_eq!((refusal.status, refusal.header("retry-after").is_some()), (429, true));
}
