//! The flags that choose the KV cache's type and the CPU's instructions.

use serde_json::json;
use tengen_integration_tests::reference::{self, Case, TEXT_TOLERANCE};
use tengen_integration_tests::{Launch, fixture};

use crate::{check_invariance, check_refused, mean};

/// Plain, sharp with shared layers and windows, latent, with sinks, and beside recurrent layers.
const MODELS: [&str; 5] =
    ["tiny-llama", "tiny-gemma4-text", "tiny-deepseek-v3", "tiny-gpt-oss", "tiny-qwen3-5-text"];

fn cases(model: &str) -> Vec<Case> {
    reference::load(fixture(model).join("reference.jsonl"))
}

fn errors(model: &str, flags: &[&str]) -> Vec<f64> {
    let (cases, server) = (cases(model), Launch::model(fixture(model)).args(flags).start());
    let errors = cases.iter().flat_map(|case| case.score(&server)).collect();
    if !flags.contains(&"--disable-custom-kernels") {
        check_invariance(&server, cases.last().unwrap());
    }
    errors
}

#[test]
fn a_cache_of_floats_rounds_nothing() {
    for model in MODELS {
        let largest = errors(model, &["--kv-cache-dtype=float32"]).into_iter().fold(0.0, f64::max);
        assert!(largest <= TEXT_TOLERANCE / 20.0, "{model} is off by {largest}");
    }
}

/// The portable operations round in the same way, in plain candle. Where a number lies between two bytes the forms
/// may part, so it is their mean errors that must agree.
#[test]
fn a_cache_of_bytes_is_as_close_as_the_portable_form() {
    for model in MODELS {
        let portable = mean(&errors(model, &["--kv-cache-dtype=int8", "--disable-custom-kernels"]));
        for flags in
            [["--kv-cache-dtype=fp8_e4m3fn", "--num-shard=1"], ["--kv-cache-dtype=FP8_E5M2", "--num-shard=2"]]
        {
            let tuned = mean(&errors(model, &flags));
            println!(
                "{model} {flags:?}: off by {tuned:.4} on average, and the portable form by {portable:.4}"
            );
            assert!(tuned <= 1.5 * portable && portable <= 0.05, "{model}");
        }
    }
}

#[test]
fn every_instruction_set_of_this_cpu_gives_the_same_bits() {
    let model = fixture("gguf/Q4_K_M.gguf");
    let refusal = Launch::model(&model).args(["--instruction-set=mmx"]).fails();
    let names = refusal.split_once("which are: ").unwrap().1.lines().next().unwrap().split(", ");
    let answer = |name: &str| {
        let server = Launch::model(&model).env("INSTRUCTION_SET", name.to_uppercase()).start();
        assert!(server.log().contains(&format!("tuned ({name})")), "{}", server.log());
        let request =
            json!({"prompt": "the old bridge ".repeat(20), "temperature": 0, "echo": true, "logprobs": 2});
        server.post("/v1/completions", &request).ok()["choices"].clone()
    };
    let mut answers = Vec::from_iter(names.map(answer));
    // The portable form is last, and may not fuse its products and sums.
    answers.pop().unwrap();
    assert!(answers.iter().all(|answer| *answer == answers[0]));
}

#[test]
fn an_unknown_cache_type_is_refused_with_the_choices() {
    let log = Launch::model(fixture("tiny-llama")).args(["--kv-cache-dtype=int4"]).fails();
    assert!(log.contains("auto, int8, float32"), "{log}");
    if cfg!(feature = "cuda-emulation") {
        let flags = ["--device=cuda-emulated", "--kv-cache-dtype=float32"];
        check_refused(&fixture("tiny-llama"), &flags, &["also needs --dtype float32"]);
    }
}
