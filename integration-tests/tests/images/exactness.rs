//! With Qwen's positions and Gemma's spans, nothing about scheduling may change a bit.

use std::thread;

use tengen_integration_tests::with;

use super::*;

const PREEMPTIONS: &str = "tengen_preemptions_total";

/// A chat with three pictures, its first turn alone, another picture in the same place, and text.
fn bodies() -> Vec<Value> {
    let first =
        |name| json!([text("Compare"), image(&picture(name)), text(" with "), image(&picture("wide"))]);
    let mut longer = chat(first("tall"));
    longer["messages"].as_array_mut().unwrap().extend([
        json!({"role": "assistant", "content": "Two shapes."}),
        json!({"role": "user", "content": [image(&picture("square")), text("And this?")]}),
    ]);
    let bodies = [longer, chat(first("tall")), chat(first("square")), chat(json!("Hello there!"))];
    // Answers repeat two tokens, so that drafts are right.
    let settings = json!({"max_tokens": 80, "ignore_eos": true, "logit_bias": {"40": 14, "41": 12}});
    bodies.map(|body| with(body, settings.clone())).into()
}

fn check_together(server: &Client, bodies: &[Value], expected: &[(Value, Value)], model: &str) {
    thread::scope(|scope| {
        for (body, expected) in bodies.iter().zip(expected).cycle().take(3 * bodies.len()) {
            scope.spawn(move || assert!(answer(server, body) == *expected, "{model}"));
        }
    });
}

#[test]
fn the_same_bits_alone_in_a_batch_in_chunks_from_the_cache_and_after_preemption() {
    let bodies = bodies();
    for model in TOWERS {
        let launch = |flags: &[&str]| Launch::model(fixture(model)).args(flags).start();
        let cold = launch(&["--prefix-caching=false", "--speculate=0"]);
        let alone = Vec::from_iter(bodies.iter().map(|body| answer(&cold, body)));
        check_together(&cold, &bodies, &alone, model);

        let chunked = launch(&["--max-batch-prefill-tokens=37"]);
        for (body, expected) in bodies.iter().zip(&alone).cycle().take(2 * bodies.len()) {
            assert!(answer(&chunked, body) == *expected, "{model}");
        }
        for metric in ["tengen_prefix_cache_hit_tokens_total", "tengen_draft_accepted_tokens_total"] {
            assert!(chunked.metric(metric) > Some(0.0), "{model}: {metric}");
        }

        // The longest sequence just fits alone.
        let room = format!("--max-batch-total-tokens={}", alone[0].0.as_u64().unwrap() + 80);
        let tight = launch(&[&room, "--max-batch-prefill-tokens=37", "--prefix-caching=false"]);
        for _ in (0..20).take_while(|_| tight.metric(PREEMPTIONS) < Some(3.0)) {
            check_together(&tight, &bodies, &alone, model);
        }
        assert!(tight.metric(PREEMPTIONS) >= Some(3.0), "{model}");
    }
}

#[test]
fn another_picture_of_the_same_size_changes_the_logprobs_and_a_follow_up_encodes_nothing() {
    for model in TOWERS {
        let server = Launch::model(fixture(model)).start();
        let [mut body, other] =
            [1, 2].map(|seed| question(&inline(&file(&drawn(seed, 90, 60), ImageFormat::Png))));
        let [first, second] = [&body, &other].map(|body| answer(&server, body));
        let logprob = |choices: &Value| choices[0]["logprobs"]["content"][0]["logprob"].as_f64().unwrap();
        assert!(first.0 == second.0 && (logprob(&first.1) - logprob(&second.1)).abs() > 0.01, "{model}");

        let reply = json!({"role": "assistant", "content": "A picture of some coloured stripes, in a row."});
        body["messages"]
            .as_array_mut()
            .unwrap()
            .extend([reply, json!({"role": "user", "content": "Which?"})]);
        answer(&server, &body);
        assert_eq!(server.metric("tengen_images_encoded_total"), Some(2.0), "{model}");
    }
}

#[test]
fn a_cache_hit_stops_before_a_span_that_it_would_cut() {
    let server = Launch::model(fixture("tiny-gemma3-vl")).start();
    let cached = |after: &str| {
        let body = chat(json!([text(&"ab ".repeat(12)), image(&picture("wide")), text(after)]));
        server.post(CHAT, &body).ok()["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
    };
    // The picture's 49 tokens lie across position 64, and end before 96.
    let long = "Tell me all about it. ".repeat(4);
    assert_eq!([cached(&long), cached("?"), cached(&long) / 96], [0, 32, 1]);
}
