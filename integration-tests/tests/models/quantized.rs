//! Checkpoints that are already quantized, against transformers on their dequantized weights.

use std::fs;

use safetensors::{SafeTensors, tensor::TensorView};
use serde_json::json;
use tempfile::TempDir;
use tengen_integration_tests::{
    Launch, copy_model, edit_config, fixture,
    reference::{self, TEXT_TOLERANCE},
};

use crate::{check_invariance, check_refused, mean, prompt_errors, recorded};

fn check_every_format(flags: &[&str]) {
    let mut worst = 0.0_f64;
    for file in reference::quantized_files() {
        let cases = reference::load(&file);
        let (name, server) = (
            &cases[0].model,
            Launch::model(cases[0].model_folder()).args(flags).env("ACTIVATION_BITS", "16").start(),
        );
        for (case, written) in cases.iter().zip(recorded(&file)) {
            let errors = prompt_errors(&server, &written);
            let largest = errors.iter().copied().fold(case.check(&server, TEXT_TOLERANCE), f64::max);
            assert!(largest <= TEXT_TOLERANCE, "{name} {flags:?}: a logprob is off by {largest}");
            if name.ends_with(".gguf") {
                let peer = [0, 1].map(|at| written["llama_cpp_errors"][at].as_f64().unwrap());
                assert!(
                    mean(&errors) <= peer[0] && largest <= peer[1],
                    "{name} {flags:?}: llama.cpp has {peer:?}"
                );
            }
            worst = worst.max(largest);
        }
        assert!(!server.log().contains("has no use for"), "{name}: {}", server.log());
        if flags != ["--disable-custom-kernels"] {
            check_invariance(&server, cases.last().unwrap());
        }
    }
    println!("{flags:?}: logprobs differ by at most {worst:.5}");
}

#[test]
fn every_format_matches_through_the_portable_operations() {
    check_every_format(&["--disable-custom-kernels"]);
}

#[test]
fn every_format_matches_on_one_shard() {
    check_every_format(&[]);
}

#[test]
fn every_format_matches_on_two_shards() {
    check_every_format(&["--num-shard=2"]);
}

/// These cut groups and blocks of scales.
#[test]
fn every_format_matches_on_three_shards() {
    check_every_format(&["--num-shard=3"]);
}

/// GGUF's default. The largest error is one draw of many, so it is held against llama.cpp's for the whole file.
#[test]
fn activations_of_8_bits_are_as_close_as_llama_cpp_s() {
    for file in
        reference::quantized_files().into_iter().filter(|file| file.parent().unwrap().ends_with("gguf"))
    {
        let (cases, written) = (reference::load(&file), recorded(&file));
        let peer = |at: usize| {
            Vec::from_iter(written.iter().map(|case| case["llama_cpp_errors"][at].as_f64().unwrap()))
        };
        let largest = |values: &[f64]| values.iter().copied().fold(0.0, f64::max);
        let theirs = [mean(&peer(0)), largest(&peer(1))];
        for shards in ["1", "2", "3"] {
            let server = Launch::model(cases[0].model_folder()).args(["--num-shard", shards]).start();
            let errors = Vec::from_iter(written.iter().map(|case| prompt_errors(&server, case)));
            let ours =
                [mean(&Vec::from_iter(errors.iter().map(|errors| mean(errors)))), largest(&errors.concat())];
            println!("{} on {shards}: {ours:.4?}, and llama.cpp {theirs:.4?}", cases[0].model);
            assert!(ours[0] <= theirs[0] && ours[1] <= theirs[1], "{}", cases[0].model);
            check_invariance(&server, cases.last().unwrap());
        }
    }
}

#[test]
fn k_quants_take_little_more_than_their_files() {
    for name in ["Q4_K", "Q5_K", "Q6_K", "Q4_K_M"] {
        let file = fixture(&format!("gguf/{name}.gguf"));
        let line = Launch::model(&file).start().wait_for_log("weights as");
        let held: f64 =
            line.split_once('(').and_then(|(_, rest)| rest.split_once(" MiB")).unwrap().0.parse().unwrap();
        assert!(f64::from(1 << 20) * held <= 1.1 * fs::metadata(file).unwrap().len() as f64, "{line}");
    }
}

#[test]
fn tgi_s_flags_are_served_with_a_line_in_the_log() {
    for (model, flag, words) in [
        ("quantized/awq", "awq", "weights as awq"),
        ("quantized/gptq", "marlin", "served as it is, in gptq"),
        ("quantized/fp8-channel", "fp8", "served as it is, in compressed-tensors"),
        ("tiny-llama", "eetq", "eetq is served as q8"),
        ("tiny-llama", "fp8", "fp8 is served as q8"),
        ("gguf/llama3.gguf", "q4", "weights as q4"),
    ] {
        let log = Launch::model(fixture(model)).args(["--quantize", flag]).start().log();
        assert!(log.contains(words), "{log}");
    }
    for model in ["quantized/awq", "gguf/Q8_0.gguf"] {
        check_refused(
            &fixture(model),
            &["--quantize", "q4"],
            &["already quantized", "leave out --quantize q4"],
        );
    }
}

#[test]
fn older_checkpoints_need_no_settings_in_their_config() {
    let copy = copy_model(fixture("quantized/gptq"));
    edit_config(&copy, |config| config["quantization_config"] = json!(null));
    let server = Launch::model(copy.path()).args(["--quantize", "gptq"]).start();
    reference::load(copy.path().join("reference.jsonl"))[0].check(&server, TEXT_TOLERANCE);
}

#[test]
fn auto_gptq_s_own_files_are_read() {
    let copy = copy_model(fixture("quantized/gptq-v2"));
    let settings = json!({"bits": 3, "group_size": 64, "desc_act": false, "checkpoint_format": "gptq_v2"});
    edit_config(&copy, |config| config["quantization_config"] = json!(null));
    let path = |name: &str| copy.path().join(name);
    fs::write(path("quantize_config.json"), format!("\u{feff}{settings}\r\n")).unwrap();
    fs::rename(path("model.safetensors"), path("gptq_model-3bit-64g.safetensors")).unwrap();
    reference::load(path("reference.jsonl"))[0].check(&Launch::model(copy.path()).start(), TEXT_TOLERANCE);
}

/// A copy in which a tensor of the first MLP is filled with `byte`, or is left out.
fn damaged(model: &str, tensor: &str, byte: Option<u8>) -> TempDir {
    let (copy, name) = (copy_model(fixture(model)), format!("model.layers.0.mlp.down_proj.{tensor}"));
    let (file, bytes) =
        (copy.path().join("model.safetensors"), fs::read(copy.path().join("model.safetensors")).unwrap());
    let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
    let (_, old) = tensors.swap_remove(tensors.iter().position(|(other, _)| *other == name).unwrap());
    let filled = byte.map(|byte| vec![byte; old.data().len()]);
    tensors.extend(
        filled.as_ref().map(|data| (name, TensorView::new(old.dtype(), old.shape().into(), data).unwrap())),
    );
    fs::write(file, safetensors::serialize(tensors, None).unwrap()).unwrap();
    copy
}

#[test]
fn a_damaged_layer_is_named() {
    for (model, tensor, byte, reason) in [
        ("quantized/gptq", "g_idx", Some(0x7f), "names a group"),
        ("quantized/awq", "scales", Some(0xff), "not a finite number"),
        ("quantized/awq", "qzeros", None, "lack"),
        ("quantized/w4a16", "weight_shape", Some(0x7f), "cannot hold"),
        ("quantized/fp8-channel", "weight_scale", None, "stored as F8_E4M3"),
    ] {
        check_refused(damaged(model, tensor, byte).path(), &[], &["layers.0.mlp.down_proj", reason]);
    }
}
