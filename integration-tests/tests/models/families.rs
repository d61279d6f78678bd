//! Each family's tiny checkpoint, in every way that it can be run.

use serde_json::json;
use tengen_integration_tests::{
    Launch, Server, fixture,
    reference::{self, TEXT_TOLERANCE},
};

use crate::{check_invariance, mean, prompt_errors, recorded};

macro_rules! families {
    ($($test:ident),*) => {$(
        #[test]
        fn $test() {
            check_family(&format!("tiny-{}", stringify!($test).replace('_', "-")));
        }
    )*};
}

families!(
    llama,
    llama3,
    mistral,
    mixtral,
    qwen2,
    qwen3,
    qwen3_moe,
    qwen3_moe_stacked,
    gemma3_text,
    gemma3,
    phi3,
    granite,
    granite_moe,
    granite_hybrid,
    granite_hybrid_dense,
    qwen3_5,
    qwen3_5_text,
    qwen3_5_moe,
    qwen3_5_moe_text,
    qwen3_next,
    gemma4,
    gemma4_text,
    gpt_oss,
    lfm2,
    lfm2_biased,
    smollm3,
    ministral3,
    deepseek_v3,
    moonlight,
    glm4_moe_lite
);

fn check_family(model: &str) {
    for shards in ["1", "2"] {
        for operations in [&[][..], &["--disable-custom-kernels"]] {
            let flags = [&["--num-shard", shards], operations].concat();
            check_streams(&check_references(model, &flags), model);
        }
    }
    // More ranks than most have KV heads, and passes that end inside blocks and windows.
    check_references(model, &["--num-shard", "3", "--max-batch-prefill-tokens", "13"]);
    let long = reference::load(fixture(model).join("reference.jsonl")).pop().unwrap();
    check_invariance(&start(model, &[]), &long);
    check_invariance(&start(model, &["--num-shard", "2", "--quantize", "q4"]), &long);
    check_quantized(model);
}

fn start(model: &str, flags: &[&str]) -> Server {
    Launch::model(fixture(model)).args(flags).start()
}

fn check_references(model: &str, flags: &[&str]) -> Server {
    let (server, file) = (start(model, flags), fixture(model).join("reference.jsonl"));
    let generated = reference::load(&file).into_iter().map(|case| case.check(&server, TEXT_TOLERANCE));
    let scored = recorded(&file).into_iter().flat_map(|case| prompt_errors(&server, &case));
    let largest = generated.chain(scored).fold(0.0, f64::max);
    println!("{model} {flags:?}: logprobs differ by at most {largest:.5}");
    assert!(largest <= TEXT_TOLERANCE, "{model} {flags:?}: a prompt's logprob is off by {largest}");
    // Towers and layers that predict further tokens are no reason for a warning.
    assert!(!server.log().contains("has no use for"), "{model} {flags:?}: {}", server.log());
    server
}

/// Random weights give runs of stray bytes and spaces, which is the hard case for a detokenizer.
fn check_streams(server: &Server, model: &str) {
    for case in reference::load(fixture(model).join("reference.jsonl")) {
        let mut request = case.request();
        request["stream"] = json!(true);
        // Without logprobs, the portable operations pick the best token on the device.
        request["logprobs"] = json!(false);
        let events = server.post("/v1/chat/completions", &request).events();
        let text: String =
            events.iter().filter_map(|event| event["choices"][0]["delta"]["content"].as_str()).collect();
        assert_eq!(text, case.text, "{model}");
    }
}

/// A misplaced weight moves these logprobs by 1 or more on average.
fn check_quantized(model: &str) {
    let case = recorded(fixture(model).join("reference.jsonl")).pop().unwrap();
    for (kind, shards, bound) in [("q8", "2", 0.1), ("q4", "1", 0.7)] {
        let error = mean(&prompt_errors(&start(model, &["--quantize", kind, "--num-shard", shards]), &case));
        println!("{model} {kind}: logprobs differ by {error:.3} on average");
        assert!(error > 0.002 && error < bound, "{model} {kind}: logprobs are off by {error} on average");
    }
}
