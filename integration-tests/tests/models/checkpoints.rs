//! Checkpoints and flags that change what is loaded, or that are refused.

use std::{fs, path::Path};

use serde_json::{Value, json};
use tempfile::TempDir;
use tengen_integration_tests::{Launch, copy_model, edit_config, fixture, reference::TEXT_TOLERANCE};

use crate::{check_refused, mean, prompt_errors, recorded};

/// A dot in `field` leads into an object.
fn with_field(model: &str, field: &str, value: Value) -> TempDir {
    let copy = copy_model(fixture(model));
    edit_config(&copy, |config| *field.split('.').fold(config, |object, key| &mut object[key]) = value);
    copy
}

fn error_of(folder: &Path, flags: &[&str]) -> f64 {
    let case = recorded(folder.join("reference.jsonl")).pop().unwrap();
    mean(&prompt_errors(&Launch::model(folder).args(flags).start(), &case))
}

/// Were the checkpoints too tame, a decoder that ignored these fields would pass.
#[test]
fn each_detail_of_a_tiny_checkpoint_shows_in_its_logprobs() {
    for (model, field, value) in [
        ("tiny-llama3", "rope_scaling", Value::Null),
        ("tiny-llama3", "rms_norm_eps", json!(1e-6)),
        ("tiny-llama3", "mlp_bias", json!(false)),
        ("tiny-mistral", "sliding_window", json!(25)),
        ("tiny-qwen2", "max_window_layers", json!(0)),
        ("tiny-qwen3-moe", "norm_topk_prob", json!(true)),
        ("tiny-gemma3-text", "query_pre_attn_scalar", json!(32)),
        ("tiny-gemma3-text", "rope_local_base_freq", json!(1e6)),
        ("tiny-gemma3-text", "final_logit_softcapping", Value::Null),
        ("tiny-phi3", "max_position_embeddings", json!(1024)),
        ("tiny-granite", "attention_multiplier", json!(0.29)),
        ("tiny-granite-hybrid", "position_embedding_type", json!("rope")),
        ("tiny-granite-hybrid-dense", "time_step_limit", json!([0.0, 1000.0])),
        ("tiny-qwen3-5", "text_config.rope_parameters.partial_rotary_factor", json!(0.25)),
        ("tiny-qwen3-next", "norm_topk_prob", json!(false)),
        ("tiny-gemma4", "text_config.sliding_window", json!(21)),
        ("tiny-gemma4-text", "rope_parameters.full_attention.partial_rotary_factor", json!(0.5)),
        ("tiny-gpt-oss", "swiglu_limit", json!(7.0)),
        ("tiny-gpt-oss", "rope_scaling.truncate", json!(true)),
        ("tiny-lfm2-biased", "norm_eps", json!(1e-5)),
        ("tiny-smollm3", "no_rope_layers", json!([1, 1, 1])),
        ("tiny-ministral3", "text_config.rope_parameters.llama_4_scaling_beta", json!(0.0)),
        ("tiny-deepseek-v3", "topk_group", json!(4)),
        ("tiny-deepseek-v3", "rope_scaling.mscale", json!(0.7)),
        ("tiny-moonlight", "rope_interleave", json!(true)),
    ] {
        let error = error_of(with_field(model, field, value).path(), &[]);
        assert!(error > TEXT_TOLERANCE, "{model}: a wrong {field} moves logprobs by only {error}");
    }
}

/// transformers reads Gemma 4's `global_head_dim`, but saves a list of the layers that differ.
#[test]
fn gemma4_is_read_as_transformers_saves_it() {
    let layers = json!({"2": {"head_dim": 32, "num_key_value_heads": 1}});
    let saved = with_field("tiny-gemma4-text", "per_layer_config", layers);
    edit_config(&saved, |config| {
        for field in ["global_head_dim", "num_global_key_value_heads"] {
            config.as_object_mut().unwrap().remove(field).unwrap();
        }
    });
    assert!(error_of(saved.path(), &[]) < TEXT_TOLERANCE);
}

#[test]
fn a_single_file_of_weights_wins_over_any_index_beside_it() {
    let stale = json!({"weight_map": {"lm_head.weight": "model-00001-of-00002.safetensors"}}).to_string();
    for index in [stale.as_str(), "{"] {
        let copy = copy_model(fixture("tiny-llama"));
        fs::write(copy.path().join("model.safetensors.index.json"), index).unwrap();
        assert!(error_of(copy.path(), &[]) < TEXT_TOLERANCE);
    }
}

#[test]
fn rope_flags_stand_for_the_configs_scaling() {
    let unscaled = with_field("tiny-qwen3", "rope_parameters", json!({"rope_theta": 1e6}));
    assert!(error_of(unscaled.path(), &["--rope-factor", "3"]) < TEXT_TOLERANCE);
    let unscaled = with_field("tiny-qwen2", "rope_scaling", Value::Null);
    edit_config(&unscaled, |config| config["max_position_embeddings"] = json!(64));
    assert!(error_of(unscaled.path(), &["--rope-scaling", "yarn", "--rope-factor", "8"]) < TEXT_TOLERANCE);
    check_refused(unscaled.path(), &["--rope-scaling", "dynamic"], &["dynamic", "linear or yarn"]);
}

#[test]
fn dtype_converts_the_weights() {
    let float32 = fixture("tiny-qwen3");
    let [kept, half, brain] =
        ["float32", "float16", "bfloat16"].map(|dtype| error_of(&float32, &["--dtype", dtype]));
    assert!(kept < half && half < brain && brain < 0.05, "{kept} {half} {brain}");
}

#[test]
fn a_stored_head_is_used_though_the_config_says_tied() {
    assert!(
        error_of(with_field("tiny-mistral", "tie_word_embeddings", json!(true)).path(), &[]) < TEXT_TOLERANCE
    );
}

#[test]
fn ids_that_only_pad_the_vocabulary_are_never_sampled() {
    let server = Launch::model(fixture("tiny-qwen2")).args(["--num-shard", "2"]).start();
    let parameters = json!({"max_new_tokens": 100, "temperature": 50, "details": true});
    let mut ids = Vec::new();
    for seed in 0..8 {
        let mut request = json!({"inputs": "Hello", "parameters": parameters});
        request["parameters"]["seed"] = json!(seed);
        let answer = server.post("/generate", &request).ok();
        ids.extend(
            answer["details"]["tokens"].as_array().unwrap().iter().map(|token| token["id"].as_u64().unwrap()),
        );
    }
    // 21 of the 421 ids are padding.
    assert!(ids.len() > 300 && ids.iter().all(|id| *id < 400), "{ids:?}");
}

#[test]
fn any_listed_id_ends_a_sequence() {
    let server = Launch::model(fixture("tiny-llama3")).start();
    for id in ["0", "2"] {
        let request = json!({"prompt": "Hello", "max_tokens": 5, "logit_bias": {id: 100}});
        let answer = server.post("/v1/completions", &request).ok();
        assert_eq!(answer["choices"][0]["finish_reason"], "stop", "{answer}");
    }
}

#[test]
fn a_config_that_cannot_be_served_is_refused() {
    let cases: [(&str, Value, &[&str]); 6] = [
        ("model_type", json!("falcon"), &["`falcon` is not supported", "qwen3_moe"]),
        ("quantization_config", json!({"quant_method": "hqq"}), &["quantized with \"hqq\"", "supported"]),
        ("rope_scaling", json!({"rope_type": "dynamic", "factor": 2}), &["`dynamic`", "longrope"]),
        ("intermediate_size", json!(2_000_000_000), &["weights take", "GiB", "memory limit is"]),
        ("intermediate_size", json!(128), &["gate_proj.weight", "[160, 96]", "128 by 96"]),
        ("tie_word_embeddings", json!(false), &["lack `lm_head.weight`"]),
    ];
    for (field, value, words) in cases {
        check_refused(with_field("tiny-llama", field, value).path(), &[], words);
    }
    let model = fixture("tiny-llama");
    check_refused(&model, &["--num-shard", "7"], &["7 shards", "1 to 6"]);
    check_refused(&model, &["--quantize", "q8", "--disable-custom-kernels"], &["--quantize needs"]);
}

#[test]
fn a_damaged_weights_file_is_named() {
    let model = copy_model(fixture("tiny-llama3"));
    let is_weights = |path: &Path| path.extension().is_some_and(|end| end == "safetensors");
    let files = fs::read_dir(model.path()).unwrap().map(|entry| entry.unwrap().path());
    let file = files.filter(|path| is_weights(path)).max().unwrap();
    let (name, whole) = (file.file_name().unwrap().to_str().unwrap(), fs::read(&file).unwrap());
    let cases: [(&[u8], &str); 5] = [
        (&whole[..whole.len() - 1], "cut off"),
        (&whole[..40], "cut off"),
        (&[], "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS"),
        (b"<!DOCTYPE html>", "not a safetensors file"),
    ];
    for (bytes, reason) in cases {
        fs::write(&file, bytes).unwrap();
        check_refused(model.path(), &[], &[name, reason]);
    }
}
