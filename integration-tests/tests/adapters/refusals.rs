//! What is not plain LoRA for this model is refused at start-up, by name.

use std::{fs, path::Path};

use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::json;
use tempfile::TempDir;
use tengen_integration_tests::{Launch, SMOLLM2, copy_model, edit_json, fixture, hub_model, with};

use crate::{adapter, launch};

fn with_mine(base: impl AsRef<Path>, folder: &TempDir) -> Launch {
    Launch::model(base.as_ref()).env("LORA_ADAPTERS", format!("mine={}", folder.path().display()))
}

#[test]
fn variants_of_lora_are_refused() {
    for (settings, word) in [
        (json!({"use_dora": true}), "DoRA"),
        (json!({"modules_to_save": ["lm_head"]}), "modules_to_save"),
        (json!({"peft_type": "IA3"}), "IA3"),
        (json!({"bias": "all"}), "bias"),
        (json!({"init_lora_weights": "pissa_niter_4"}), "pissa"),
        (json!({"use_something_new": true}), "use_something_new"),
        (json!({"r": 8}), "`r`"),
        (json!({"lora_alpha": "big"}), "lora_alpha"),
        (json!({"alpha_pattern": {"(": 2}}), "alpha_pattern"),
    ] {
        let copy = copy_model(adapter("llama-attention"));
        edit_json(&copy, "adapter_config.json", |config| *config = with(config.take(), settings));
        with_mine(fixture("tiny-llama"), &copy).refused(&["adapter mine", word]);
    }
}

#[test]
fn tensors_that_would_go_unused_are_refused() {
    let zeros = vec![0; 400 * 96 * 4];
    let pair = |layer| {
        vec![
            (format!("{layer}.lora_A.weight"), vec![16, 96]),
            (format!("{layer}.lora_B.weight"), vec![96, 16]),
        ]
    };
    for (added, word) in [
        (vec![("model.embed_tokens.lora_embedding_A".into(), vec![16, 400])], "lora_embedding_A"),
        (vec![("lm_head.weight".into(), vec![400, 96])], "trained whole"),
        (pair("model.layers.9.self_attn.q_proj"), "layers.9"),
        (pair("model.layers.0.self_attn.o_proj")[..1].into(), "no lora_B"),
    ] {
        let copy = copy_model(adapter("llama-attention"));
        let file = copy.path().join("adapter_model.safetensors");
        let bytes = fs::read(&file).unwrap();
        let mut tensors = SafeTensors::deserialize(&bytes).unwrap().tensors();
        for (name, shape) in added {
            let values = &zeros[..4 * shape[0] * shape[1]];
            tensors.push((
                format!("base_model.model.{name}"),
                TensorView::new(Dtype::F32, shape, values).unwrap(),
            ));
        }
        fs::write(file, safetensors::serialize(tensors, None).unwrap()).unwrap();
        with_mine(fixture("tiny-llama"), &copy).refused(&["adapter mine", word]);
    }
}

#[test]
fn the_wrong_base_model_is_refused() {
    launch(fixture("tiny-qwen3"), &["llama-attention"]).refused(&[
        "llama-attention",
        "q_proj",
        "another base model",
    ]);
    let copy = copy_model(adapter("llama-attention"));
    edit_json(&copy, "adapter_config.json", |config| {
        config["base_model_name_or_path"] = json!("acme/Medical-SmolLM2-135M-Instruct")
    });
    with_mine(hub_model(SMOLLM2), &copy)
        .refused(&["adapter mine", "base model \"acme/Medical-SmolLM2-135M-Instruct\""]);
    // A folder may hold any model.
    with_mine(fixture("tiny-llama"), &copy).start().wait_for_log("was trained on the base model");
    // The same name passes, and then its shapes are found wrong.
    edit_json(&copy, "adapter_config.json", |config| {
        config["base_model_name_or_path"] = json!("unsloth/SmolLM2-135M-Instruct-bnb-4bit")
    });
    with_mine(hub_model(SMOLLM2), &copy).refused(&["adapter mine", "q_proj"]);
}

#[test]
fn a_list_that_cannot_be_followed_is_refused() {
    let tiny = || fixture("tiny-llama");
    launch(tiny(), &["llama-head", "llama-head"]).refused(&["two adapters named llama-head"]);
    launch(tiny(), &["llama-head"])
        .args(["--served-model-name=llama-head"])
        .refused(&["llama-head", "names two"]);
    launch(fixture("retrieval/bert"), &["llama-head"]).refused(&["adapters", "generate text"]);
    Launch::model(tiny())
        .args(["--lora-adapters=mine=/no/such/folder"])
        .refused(&["adapter mine", "neither a folder"]);
    with_mine(tiny(), &copy_model(tiny())).refused(&["adapter mine", "adapter_config.json"]);
    let pickled = copy_model(adapter("llama-head"));
    fs::rename(pickled.path().join("adapter_model.safetensors"), pickled.path().join("adapter_model.bin"))
        .unwrap();
    with_mine(tiny(), &pickled).refused(&["adapter mine", ".bin"]);
}
