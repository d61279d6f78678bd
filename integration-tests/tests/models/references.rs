//! Real weights against what transformers answered.

use std::{env, path::Path};

use tengen_integration_tests::{
    Launch, SMOLLM2, fixture,
    reference::{self, Case, IMAGE_TOLERANCE, TEXT_TOLERANCE},
};

const PORTABLE: &str = "--disable-custom-kernels";

/// Runs all cases of a file once for each set of flags, with one server for each model.
fn check(file: &Path, tolerance: f64, runs: &[&[&str]]) {
    let mut cases = reference::load(file);
    cases.sort_by(|a, b| a.model.cmp(&b.model));
    for cases in cases.chunk_by(|a, b| a.model == b.model) {
        for flags in runs {
            let server = Launch::model(cases[0].model_folder()).args(*flags).start();
            let largest = cases.iter().map(|case: &Case| case.check(&server, tolerance)).fold(0.0, f64::max);
            let (model, count) = (&cases[0].model, cases.len());
            println!("{model} {flags:?}: {count} cases, logprobs differ by at most {largest:.5}");
        }
    }
}

fn conformance(file: &str, tolerance: f64, runs: &[&[&str]]) {
    let folder = env::var_os("REFERENCE_DIR").expect("REFERENCE_DIR must name the folder of references");
    check(&Path::new(&folder).join(file), tolerance, runs);
}

#[test]
fn smollm2_answers_as_transformers_does() {
    check(&fixture("smollm2.jsonl"), TEXT_TOLERANCE, &[&[], &["--num-shard=2", PORTABLE]]);
}

#[test]
#[ignore = "reads data from outside the repository; .ci/references runs it"]
fn text_conformance() {
    let runs: [&[&str]; 6] = [
        &["--threads=2"],
        &["--num-shard=2"],
        &["--num-shard=3"],
        &["--num-shard=4"],
        &["--threads=2", PORTABLE],
        &["--num-shard=2", PORTABLE],
    ];
    conformance("text.jsonl", TEXT_TOLERANCE, &runs);
}

#[test]
#[ignore = "reads data from outside the repository; .ci/references runs it"]
fn gguf_conformance() {
    let [file, folder] = ["SMOLLM2_GGUF", "REFERENCE_DIR"].map(|name| env::var_os(name).expect(name));
    let mut cases = reference::load(Path::new(&folder).join("text.jsonl"));
    cases.retain(|case| case.model == SMOLLM2);
    let server = Launch::model(file).args(["--threads=2"]).start();
    let largest = cases.iter().map(|case| case.check(&server, TEXT_TOLERANCE)).reduce(f64::max).unwrap();
    println!("{SMOLLM2} as a GGUF: {} cases, logprobs differ by at most {largest:.5}", cases.len());
}

#[test]
#[ignore = "reads data from outside the repository; .ci/references runs it"]
fn granite_conformance() {
    conformance("granite.jsonl", TEXT_TOLERANCE, &[&["--threads=2"], &["--num-shard=2"]]);
}

#[test]
#[ignore = "reads data from outside the repository; .ci/references runs it"]
fn vision_conformance() {
    conformance("vision.jsonl", IMAGE_TOLERANCE, &[&["--threads=2"], &["--num-shard=2"]]);
}
