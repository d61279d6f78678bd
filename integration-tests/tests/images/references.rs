//! Holds each vision family to transformers' answers, on each way of computing them.

use tengen_integration_tests::{
    Launch, fixture,
    reference::{self, TEXT_TOLERANCE},
};

/// The tiles have Pillow's very bytes, so the tolerance for text is enough.
fn check(model: &str, flags: &[&str]) {
    let server = Launch::model(fixture(model)).args(flags).start();
    for case in reference::load(fixture(&format!("pictures/{model}.jsonl"))) {
        case.check(&server, TEXT_TOLERANCE);
    }
}

#[test]
fn idefics3_with_the_older_processor_files() {
    check("tiny-idefics3", &[]);
    check("tiny-idefics3", &["--num-shard=2"]);
    check("tiny-idefics3", &["--disable-custom-kernels"]);
}

#[test]
fn smolvlm_with_fewer_encoder_heads_than_shards() {
    check("tiny-smolvlm", &[]);
    check("tiny-smolvlm", &["--num-shard=2"]);
}

#[test]
fn llava_next_on_mistral_in_the_older_layout() {
    check("tiny-llava-mistral", &[]);
}

#[test]
fn llava_next_on_llama_in_the_current_layout() {
    check("tiny-llava-llama", &[]);
    check("tiny-llava-llama", &["--num-shard=3"]);
    check("tiny-llava-llama", &["--num-shard=2", "--disable-custom-kernels"]);
}

#[test]
fn llava_next_with_siglip_and_features_from_several_layers() {
    check("tiny-llava-siglip", &[]);
}

#[test]
fn qwen_and_gemma_on_one_shard_and_on_two() {
    for model in crate::TOWERS {
        check(model, &[]);
        check(model, &["--num-shard=2"]);
    }
}

#[test]
fn qwen_and_gemma_on_the_portable_operations() {
    for model in crate::TOWERS {
        check(model, &["--disable-custom-kernels"]);
    }
}
