//! Each adapter says what PEFT says, however it is run and whatever runs beside it.

use std::thread;

use serde_json::json;
use tengen_integration_tests::{
    Client, fixture,
    reference::{self, TEXT_TOLERANCE, mean, prompt_errors, recorded},
    with,
};

use crate::{LLAMA, adapter, ask, cases, launch};

/// Between them they change every kind of linear layer. Those of a group have one base model.
const GROUPS: [&[&str]; 10] = [
    &LLAMA,
    &["llama3"],
    &["mixtral", "mixtral-apart"],
    &["phi3"],
    &["gemma4-text"],
    &["qwen3-next"],
    &["granite-hybrid-dense"],
    &["deepseek-v3"],
    &["gpt-oss"],
    &["smolvlm"],
];

/// How far each logprob of a prompt is from PEFT's. A case with a picture has none.
fn scoring_errors(server: &Client, name: &str) -> Vec<f64> {
    let scored = recorded(adapter(name).join("reference.jsonl"))
        .into_iter()
        .filter(|case| case["prompt_ids"].is_array());
    scored.flat_map(|case| prompt_errors(server, &with(case, json!({"adapter_id": name})))).collect()
}

/// Asks all adapters at once, so that they share steps.
fn check(server: &Client, names: &[&str], what: &str) {
    let largest = |name: &str| {
        let generated =
            cases(name).into_iter().map(|case| case.compare(&ask(server, &case, name), TEXT_TOLERANCE));
        let largest = generated.chain(scoring_errors(server, name)).fold(0.0, f64::max);
        println!("{name} {what}: logprobs differ by at most {largest:.5}");
        assert!(largest <= TEXT_TOLERANCE, "{name} {what}: a prompt's logprob is off by {largest}");
    };
    thread::scope(|scope| names.iter().for_each(|name| _ = scope.spawn(|| largest(name))));
}

#[test]
fn adapters_match_peft_on_one_two_and_three_shards() {
    for names in GROUPS {
        for flags in [
            &["--num-shard=1"][..],
            &["--num-shard=2"],
            &["--num-shard=3", "--max-batch-prefill-tokens=13"],
            &["--disable-custom-kernels"],
        ] {
            let server = launch(cases(names[0])[0].model_folder(), names).args(flags).start();
            check(&server, names, &flags.join(" "));
        }
    }
}

/// These two hold the same weights as the folders, with rows in another order and experts in stacks.
#[test]
fn adapters_match_peft_over_a_gguf() {
    for (file, names) in [("llama3", GROUPS[1]), ("mixtral", GROUPS[2])] {
        check(
            &launch(fixture(&format!("gguf/{file}.gguf")), names).args(["--num-shard=2"]).start(),
            names,
            "GGUF",
        );
    }
}

fn check_quantized(server: &Client) {
    for name in LLAMA {
        let case = recorded(adapter(name).join("reference.jsonl")).pop().unwrap();
        let (adapted, base) = (mean(&scoring_errors(server, name)), mean(&prompt_errors(server, &case)));
        assert!(
            adapted < 0.05 && base > 5.0 * adapted,
            "{name} is off by {adapted}, and the base model by {base}"
        );
    }
}

#[test]
fn a_quantized_base_keeps_what_an_adapter_changes() {
    check_quantized(&launch(fixture("tiny-llama"), &LLAMA).args(["--quantize=q8", "--num-shard=2"]).start());
}

#[cfg(any(feature = "cuda", feature = "cuda-emulation"))]
#[test]
fn adapters_match_peft_on_a_gpu() {
    for (names, shards) in GROUPS.into_iter().zip(["2", "1"].into_iter().cycle()) {
        let shards = if cfg!(feature = "cuda") { "1" } else { shards };
        let launch = launch(cases(names[0])[0].model_folder(), names).on_gpu("float32");
        let server = launch.args(["--num-shard", shards]).start();
        check(&server, names, "GPU");
        server.assert_no_fallback();
    }
}

/// bfloat16 holds a logit near 8 to within 0.03, and every layer rounds as much again.
#[cfg(any(feature = "cuda", feature = "cuda-emulation"))]
#[test]
fn a_gpu_runs_adapters_in_16_bits_and_over_quantized_weights() {
    let start = |dtype, flag| launch(fixture("tiny-llama"), &LLAMA).on_gpu(dtype).args([flag]).start();
    let quantized = start("float16", "--quantize=q8");
    check_quantized(&quantized);
    quantized.assert_no_fallback();

    let server = start("bfloat16", "--max-batch-prefill-tokens=512");
    for name in LLAMA {
        let largest = scoring_errors(&server, name).into_iter().fold(0.0, f64::max);
        assert!(largest < 0.2, "{name} is off by {largest}");
    }
    // A prompt of this size takes cuBLAS, and its beginning alone takes our kernels.
    let score = |count: usize| {
        let ids = Vec::from_iter((0..count).map(|index| 3 + index * 7 % 390));
        let body = json!({"model": LLAMA[1], "prompt": ids, "max_tokens": 0, "echo": true, "logprobs": 0, "cache_salt": count.to_string()});
        server.post("/v1/completions", &body).ok()["choices"][0]["logprobs"]["token_logprobs"].take()
    };
    let (long, short) = (score(300), score(30));
    assert!(
        (1..30).all(|at| (long[at].as_f64().unwrap() - short[at].as_f64().unwrap()).abs() < 0.2),
        "{long} {short}"
    );
    server.assert_no_fallback();
}

#[test]
fn a_mixed_batch_gives_the_same_bits_and_the_cache_never_crosses_adapters() {
    let case = reference::load(fixture("tiny-llama/reference.jsonl")).pop().unwrap();
    let case = reference::Case { max_tokens: 40, ..case };
    let names = [&LLAMA[..], &["base"]].concat();
    for flags in [&[][..], &["--num-shard=2", "--quantize=q4"]] {
        let server = launch(fixture("tiny-llama"), &LLAMA).args(flags).start();
        let cached = |answer: &serde_json::Value| {
            answer["usage"]["prompt_tokens_details"]["cached_tokens"].as_u64().unwrap()
        };
        let alone = Vec::from_iter(names.iter().map(|name| ask(&server, &case, name)));
        assert!(alone.iter().all(|answer| cached(answer) == 0), "{alone:?}");
        assert!(alone[..3].iter().all(|answer| answer["choices"] != alone[3]["choices"]));
        thread::scope(|scope| {
            for (name, alone) in names.iter().zip(&alone).cycle().take(16) {
                scope.spawn(|| {
                    let again = ask(&server, &case, name);
                    assert!(cached(&again) >= 64, "{again}");
                    assert_eq!(again["choices"], alone["choices"]);
                });
            }
        });
        let without = tengen_integration_tests::Launch::model(fixture("tiny-llama")).args(flags).start();
        assert_eq!(ask(&without, &case, "base")["choices"], alone[3]["choices"]);
    }
}

#[test]
fn a_picture_is_encoded_anew_for_each_adapter() {
    let (case, server) = (cases("smolvlm").remove(0), launch(fixture("tiny-smolvlm"), &["smolvlm"]).start());
    let base = reference::load(fixture("pictures/tiny-smolvlm.jsonl")).remove(0);
    assert_eq!(base.messages, case.messages);
    for (case, name) in [(&base, "base"), (&case, "smolvlm"), (&base, "base")] {
        case.compare(&ask(&server, case, name), TEXT_TOLERANCE);
    }
    // Its tower's factors are no reason to refuse it.
    launch(fixture("tiny-smolvlm"), &["smolvlm"]).args(["--text-only"]).start();
}
