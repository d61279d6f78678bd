//! Each family says what sentence-transformers says, however it is run and whatever runs beside it.

use std::{path::Path, thread};

use serde_json::{Value, json};
use tengen_integration_tests::{Client, Launch, hub_model, reference::recorded};

use crate::{distance, embed, numbers, scores, tiny};

const TOLERANCE: f32 = 0.002;
const MODELS: [&str; 9] = [
    "bert",
    "xlm-roberta",
    "mpnet",
    "modernbert",
    "qwen3",
    "bert-reranker",
    "xlm-roberta-reranker",
    "mpnet-reranker",
    "modernbert-reranker",
];

/// The values of all vectors, or all scores.
fn results(server: &Client, case: &Value, texts: &Value) -> Vec<f32> {
    match case.get("query") {
        Some(query) => scores(server, query, texts),
        None => embed(server, json!({"input": texts, "prompt_name": case["prompt_name"], "truncate": true}))
            .concat(),
    }
}

fn largest_error(server: &Client, file: &Path) -> f32 {
    let error = |case: &Value| {
        let vectors = || case["vectors"].as_array().unwrap().iter().flat_map(numbers).collect();
        distance(&results(server, case, &case["texts"]), &case.get("scores").map_or_else(vectors, numbers))
    };
    recorded(file).iter().map(error).fold(0.0, f32::max)
}

#[track_caller]
fn check(server: &Client, file: &Path, what: &str, tolerance: f32) {
    let largest = largest_error(server, file);
    println!("{what}: off by at most {largest:.6}");
    assert!(largest <= tolerance, "{what} is off by {largest}");
}

/// Each text alone, and then all of them in several requests at once.
fn check_invariance(server: &Client, file: &Path) {
    let case = recorded(file).remove(0);
    let texts = case["texts"].as_array().unwrap();
    let alone = Vec::from_iter(texts.iter().flat_map(|text| results(server, &case, &json!([text]))));
    thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| assert!(results(server, &case, &case["texts"]) == alone, "{}", file.display()));
        }
    });
}

#[test]
fn tiny_models_match_on_one_two_and_three_shards() {
    for name in MODELS {
        for flag in ["--num-shard=1", "--num-shard=2", "--num-shard=3", "--disable-custom-kernels"] {
            let (server, file) =
                (Launch::model(tiny(name)).args([flag]).start(), tiny(name).join("reference.jsonl"));
            check(&server, &file, &format!("{name} {flag}"), TOLERANCE);
            if flag.contains("shard") {
                check_invariance(&server, &file);
            }
        }
    }
}

#[test]
fn quantized_models_stay_close_and_keep_their_bits() {
    for name in ["mpnet", "qwen3", "modernbert-reranker"] {
        let (server, file) =
            (Launch::model(tiny(name)).args(["--quantize=q8"]).start(), tiny(name).join("reference.jsonl"));
        check(&server, &file, &format!("{name} q8"), 0.02);
        check_invariance(&server, &file);
    }
}

#[cfg(any(feature = "cuda", feature = "cuda-emulation"))]
#[test]
fn tiny_models_match_on_a_gpu() {
    let float16 = [("mpnet", "float16"), ("modernbert-reranker", "float16")];
    for (name, dtype) in MODELS.map(|name| (name, "float32")).into_iter().chain(float16) {
        let server = Launch::model(tiny(name)).on_gpu(dtype).start();
        check(&server, &tiny(name).join("reference.jsonl"), &format!("{name} GPU {dtype}"), TOLERANCE);
        server.assert_no_fallback();
    }
}

#[test]
fn published_models_match() {
    for name in [
        "all-MiniLM-L6-v2",
        "all-mpnet-base-v2",
        "paraphrase-multilingual-MiniLM-L12-v2",
        "e5-small-v2",
        "ms-marco-MiniLM-L6-v2",
    ] {
        let file = tiny(&format!("{name}.jsonl"));
        let server = Launch::model(hub_model(recorded(&file)[0]["model"].as_str().unwrap())).start();
        check(&server, &file, name, TOLERANCE);
        if name.contains("L6") {
            check_invariance(&server, &file);
        }
    }
}
