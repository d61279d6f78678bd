//! Who goes first: callers, `priority` and `--queue-timeout`.

use std::thread;

use serde_json::{Value, json};
use tengen_integration_tests::{PATIENCE, fixture, wait_for};

use crate::{
    CHAT, COMPLETIONS, SUBMITTED, chat, hogs::pass_with_a_chat, metric, post_as, stepper::Stepper, tiny,
    wait_for_metric,
};

fn stepper(flags: &[&str]) -> Stepper {
    Stepper::start(&fixture("tiny-llama"), flags)
}

#[test]
fn a_caller_with_every_slot_and_every_place_in_the_queue_shuts_out_no_other() {
    let server = stepper(&[
        "--api-key=batch",
        "--api-key=person",
        "--max-batch-size=4",
        "--max-concurrent-requests=16",
    ]);
    // A priority counts only among its own caller's calls.
    let job = chat(json!({"max_tokens": 100, "ignore_eos": true, "priority": -1000}));
    server.hold();
    thread::scope(|scope| {
        let _released = server.released_on_drop();
        (0..16).for_each(|_| drop(scope.spawn(|| post_as(&server, "batch", CHAT, &job).ok())));
        wait_for_metric(&server, SUBMITTED, 16);
        server.run(10, || false);
        post_as(&server, "batch", CHAT, &job).refused(429, &["16 requests are open"]);
        pass_with_a_chat(&server, "person");
    });
}

#[test]
fn a_lower_priority_goes_first_in_every_dialect() {
    let requests = |priority: i64| {
        let options = json!({"num_predict": 20, "temperature": 0, "priority": priority});
        [
            (CHAT, chat(json!({"max_tokens": 20, "ignore_eos": true, "priority": priority}))),
            (
                COMPLETIONS,
                json!({"prompt": "Go", "max_tokens": 20, "ignore_eos": true, "priority": priority}),
            ),
            (
                "/generate",
                json!({"inputs": "Go", "parameters": {"max_new_tokens": 20, "priority": priority}}),
            ),
            ("/api/generate", json!({"prompt": "Go", "stream": false, "options": options})),
        ]
    };
    let server = stepper(&["--max-batch-size=1"]);
    for dialect in 0..4 {
        let submitted = metric(&server, SUBMITTED);
        server.hold();
        thread::scope(|scope| {
            let _released = server.released_on_drop();
            let send = |(earlier, priority)| {
                let ((path, body), server) = (requests(priority)[dialect].clone(), &server);
                let call = scope.spawn(move || server.post(path, &body).ok());
                wait_for_metric(server, SUBMITTED, submitted + earlier + 1);
                call
            };
            let calls: Vec<_> = [5, 0, -1].into_iter().enumerate().map(send).collect();
            let finished = || calls.iter().map(|call| call.is_finished()).collect::<Vec<_>>();
            for (steps, expected) in [(23, [false, false, true]), (20, [false, true, true])] {
                server.run(steps, || false);
                wait_for("the next in line", PATIENCE / 4, || (finished() == expected).then_some(()));
            }
        });
    }
    server.post(CHAT, &chat(json!({"priority": "high"}))).refused(400, &["priority"]);
}

#[test]
fn a_long_wait_for_the_first_step_is_a_429_and_a_started_answer_is_never_cut() {
    let server = stepper(&["--queue-timeout=2", "--max-batch-size=1"]);
    let _released = server.released_on_drop();
    server.hold();
    let running = chat(json!({"max_tokens": 30, "ignore_eos": true, "stream": true, "priority": -1}));
    let running = server.stream(CHAT, &running);
    let waiting = [
        (CHAT, chat(json!({}))),
        (CHAT, chat(json!({"stream": true}))),
        ("/generate_stream", json!({"inputs": "Go"})),
        ("/api/chat", chat(json!({}))),
    ];
    thread::scope(|scope| {
        for (path, body) in &waiting {
            scope.spawn(|| {
                let refusal = server.post(path, body);
                refusal.refused(429, &["--queue-timeout"]);
                assert_eq!(refusal.header("retry-after"), Some("1"));
            });
        }
    });
    server.release();
    let last: Value = running.last().unwrap();
    assert_eq!(last["choices"][0]["finish_reason"], "length");
    wait_for_metric(&server, r#"tgi_request_failure{err="overloaded"}"#, waiting.len());
    wait_for_metric(&server, "tgi_queue_size", 0);

    for bad in ["0", "-1", "soon"] {
        assert!(
            tiny().args([format!("--queue-timeout={bad}")]).fails().contains("positive number of seconds")
        );
    }
}
