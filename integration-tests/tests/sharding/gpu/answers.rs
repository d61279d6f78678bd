//! What a GPU says is what transformers says, and what the host's sampler draws.

use std::path::PathBuf;

use serde_json::{Value, json};
use tengen_integration_tests::{
    Client, fixture,
    reference::{self, TEXT_TOLERANCE},
};

use super::{loosened, on_gpus};
use crate::{Recorded, sharded};

/// bfloat16 can tip a router's call that is closer than this, in transformers too. Another expert then answers.
const ROUTING_TIE: f64 = 0.03;

/// Prompts come in chunks and are scored whole. Then a crowd finds them cached, and decodes through the graphs.
fn check_every_family(dtype: &str, world_size: usize) {
    let is_tie = |margin: &f64| dtype == "bfloat16" && *margin < ROUTING_TIE;
    let (mut tokens, mut tipped, mut worst) = (0, 0, 0.0_f64);
    for mut recorded in Recorded::all().into_iter().map(|recorded| loosened(recorded, dtype)) {
        let name = recorded.cases[0].model.clone();
        if dtype == "float16" && name.contains("gemma") {
            continue;
        }
        // Flash attention takes no float32, and our own kernel would take the emulator minutes on these.
        recorded
            .cases
            .retain(|case| cfg!(feature = "cuda") || dtype != "float32" || case.prompt_tokens < 1500);
        // Whole pictures are slow to emulate. This case has a tall one and a wide one, over two turns.
        if !cfg!(feature = "cuda") && name.contains("-vl") {
            recorded.cases = vec![recorded.cases.swap_remove(4)];
        }
        let server = on_gpus(recorded.model(), world_size, dtype).start();
        for case in &recorded.cases {
            for (index, error) in case.score(&server).into_iter().enumerate() {
                if error <= recorded.tolerance {
                    (tokens, worst) = (tokens + 1, worst.max(error));
                } else {
                    assert!(case.routing_margins.get(index).is_some_and(is_tie), "{name} {index}: {error}");
                    tipped += 1;
                }
            }
        }
        // Past its first token, a greedy answer is compared only up to such a call.
        for case in &mut recorded.cases {
            if let Some(tie) = case.routing_margins.iter().position(is_tie) {
                case.margins[tie.saturating_sub(1)] = 0.0;
            }
        }
        recorded.check_in_a_crowd(&server);
        assert!(server.metric("tengen_prefix_cache_hit_tokens_total") > Some(0.0), "{name}");
        server.assert_no_fallback();
    }
    println!(
        "{dtype} on {world_size}: {tokens} logprobs are within {worst:.5}, and {tipped} had another expert"
    );
}

#[test]
fn every_family_matches_transformers_in_float32() {
    check_every_family("float32", 1);
}

#[test]
fn every_family_matches_transformers_in_float16() {
    check_every_family("float16", 1);
}

#[test]
fn every_family_matches_transformers_in_bfloat16() {
    check_every_family("bfloat16", 1);
}

/// Real ranks need a GPU each, and have their own test.
#[cfg(not(feature = "cuda"))]
mod on_two_ranks {
    use super::check_every_family;

    #[test]
    fn in_float32() {
        check_every_family("float32", 2);
    }

    #[test]
    fn in_float16() {
        check_every_family("float16", 2);
    }

    #[test]
    fn in_bfloat16() {
        check_every_family("bfloat16", 2);
    }
}

/// Prompts of over 64 tokens go through widened tiles, and all else through the fused kernel.
fn check_formats(files: &[PathBuf], dtype: &str, world_size: usize) {
    let mut worst = 0.0_f64;
    for file in files {
        let recorded = loosened(Recorded { cases: reference::load(file), tolerance: TEXT_TOLERANCE }, dtype);
        let server =
            on_gpus(recorded.model(), world_size, dtype).args(["--max-batch-prefill-tokens=70"]).start();
        // The answers of the short case are decoded through a graph.
        worst = worst.max(recorded.cases[0].check(&server, recorded.tolerance));
        let long = recorded.cases.last().unwrap();
        for (index, error) in long.score(&server).into_iter().enumerate() {
            assert!(error <= recorded.tolerance, "{} {index}: {error}", long.model);
            worst = worst.max(error);
        }
        server.assert_no_fallback();
    }
    println!("quantized, {dtype} on {world_size}: logprobs are within {worst:.5}");
}

/// The emulator is slow in float32, so these stand for all: experts, act-order and a mixed matrix.
#[test]
fn quantized_formats_match_transformers_in_float32() {
    let files = ["gguf/MXFP4.jsonl", "quantized/gptq/reference.jsonl", "quantized/awq/reference.jsonl"];
    check_formats(&files.map(fixture), "float32", 1);
}

#[test]
fn every_quantized_format_matches_transformers_in_float16() {
    check_formats(&reference::quantized_files(), "float16", if cfg!(feature = "cuda") { 1 } else { 2 });
}

#[test]
fn q8_and_q4_give_the_logprobs_that_they_give_on_a_cpu() {
    for (name, kind) in [("tiny-llama", "q8"), ("tiny-llama", "q4"), ("tiny-gpt-oss", "q4")] {
        let (case, flags) = (Recorded::of(name).cases.pop().unwrap(), ["--quantize", kind]);
        let server = on_gpus(fixture(name), 1, "float32").args(flags).start();
        // A GPU does not round activations.
        let on_cpu = sharded(fixture(name), 1).args(flags).args(["--activation-bits=16"]).start();
        let (errors, expected) = (case.score(&server), case.score(&on_cpu));
        assert!(
            errors.iter().zip(&expected).all(|(a, b)| (a - b).abs() < TEXT_TOLERANCE),
            "{errors:?} {expected:?}"
        );
        assert!(server.log().contains(&format!("weights as {kind} ")), "{}", server.log());
        server.assert_no_fallback();
    }
}

/// One for each path through the sampler, and round a graph.
fn sampled_requests() -> Vec<Value> {
    let schema = json!({"type": "array", "items": {"type": "boolean"}, "minItems": 3});
    let settings = [
        json!({"temperature": 0}),
        json!({"temperature": 1.3}),
        json!({"top_k": 5, "top_p": 0.9, "min_p": 0.01, "n": 3}),
        json!({"frequency_penalty": 1.5, "presence_penalty": -0.5, "repetition_penalty": 1.2}),
        json!({"logit_bias": {"40": 4, "41": -100}, "logprobs": true, "top_logprobs": 5}),
        json!({"response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": schema}}}),
        // It repeats itself, and so gets drafts.
        json!({"logit_bias": {"40": 20, "41": 17}, "frequency_penalty": 0.1}),
    ];
    let request = |(seed, mut request): (u64, Value)| {
        request["messages"] = json!([{"role": "user", "content": "one two three, one two three, one two"}]);
        (request["seed"], request["max_tokens"]) = (seed.into(), 40.into());
        request
    };
    (0..).zip(settings).map(request).collect()
}

/// Each choice's text and its top tokens, without their logprobs.
fn tokens_of(server: &Client, request: &Value) -> Vec<Value> {
    let answer = server.post("/v1/chat/completions", request).ok();
    let listed = |value: &Value| value.as_array().cloned().unwrap_or_default();
    let mut tokens = Vec::new();
    for choice in listed(&answer["choices"]) {
        tokens.push(choice["message"].clone());
        let top =
            listed(&choice["logprobs"]["content"]).into_iter().flat_map(|at| listed(&at["top_logprobs"]));
        tokens.extend(top.map(|candidate| candidate["token"].clone()));
    }
    tokens
}

#[test]
fn seeds_penalties_masks_and_drafts_give_the_tokens_of_a_cpu() {
    for model in ["tiny-qwen2", "tiny-qwen3-5-text"].map(fixture) {
        // Its cache is float32 too, so only the order of sums differs.
        let cpu = sharded(&model, 1).args(["--disable-custom-kernels"]).start();
        let expected = Vec::from_iter(sampled_requests().iter().map(|request| tokens_of(&cpu, request)));
        for (flag, used) in [
            ("--speculate=0", "tengen_steps_planned_ahead_total"),
            ("--speculate=3", "tengen_draft_accepted_tokens_total"),
            ("--cuda-graphs=0", "tengen_steps_planned_ahead_total"),
        ] {
            let server = on_gpus(&model, 1, "float32").args([flag]).start();
            let check = |(request, expected): (Value, &Vec<Value>)| {
                assert_eq!(tokens_of(&server, &request), *expected, "{flag} {request}");
            };
            sampled_requests().into_iter().zip(&expected).for_each(check);
            std::thread::scope(|scope| {
                for pair in sampled_requests().into_iter().zip(&expected) {
                    scope.spawn(|| check(pair));
                }
            });
            assert!(server.metric(used) > Some(0.0), "{flag}");
            server.assert_no_fallback();
        }
    }
}

#[test]
fn a_cache_of_bytes_and_a_draft_model_work_together() {
    let (model, bytes) = (fixture("tiny-qwen2"), ["--kv-cache-dtype=fp8_e4m3fn"]);
    let drafting = on_gpus(&model, 2, "float32")
        .args(bytes)
        .args(["--draft-tokens=2"])
        .env("DRAFT_MODEL", &model)
        .start();
    let portable = sharded(&model, 1).args(["--disable-custom-kernels"]).args(bytes).start();
    let case = &reference::load(model.join("reference.jsonl"))[0];
    let [ours, theirs] = [&drafting, &portable].map(|server| case.score(server).iter().sum::<f64>());
    assert!(ours <= 1.5 * theirs, "it is off by {ours} in all, and the portable form by {theirs}");

    let request = &sampled_requests()[0];
    assert_eq!(
        tokens_of(&drafting, request),
        tokens_of(&on_gpus(&model, 2, "float32").args(bytes).start(), request)
    );
    assert!(drafting.metric("tengen_draft_accepted_tokens_total") > Some(0.0));
    assert!(drafting.log().contains("in 8 bits"));
    drafting.assert_no_fallback();
}
