//! Window layers give their old blocks back.

use std::fs;

use safetensors::SafeTensors;
use serde_json::json;
use tempfile::TempDir;
use tengen_integration_tests::{Launch, copy_model, edit_config, fixture};

use crate::baseline::{cached_tokens, complete, completion};
use crate::{metric, tokens};

const TOKENS: u32 = 16_000;
/// Keys and values in `f16`, for one head of 32 in each of six layers.
const TOKEN_BYTES: u64 = 2 * 2 * 32 * 6;

/// `tiny-gemma3-text` with its three layers twice, and a window of 512 in five of the six.
fn gemma_shaped() -> TempDir {
    let folder = copy_model(fixture("tiny-gemma3-text"));
    let file = |name| folder.path().join(name);
    edit_config(&folder, |config| {
        config["num_hidden_layers"] = 6.into();
        config["sliding_window_pattern"] = 6.into();
        config["sliding_window"] = 512.into();
        config["max_position_embeddings"] = 32_768.into();
    });

    let weights = fs::read(file("model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&weights).unwrap().tensors();
    for (name, tensor) in tensors.clone() {
        if let Some((layer, rest)) = name.strip_prefix("model.layers.").and_then(|name| name.split_once('.'))
        {
            tensors.push((format!("model.layers.{}.{rest}", layer.parse::<usize>().unwrap() + 3), tensor));
        }
    }
    fs::write(file("model.safetensors"), safetensors::serialize(tensors, None).unwrap()).unwrap();
    folder
}

#[test]
fn at_16000_tokens_the_cache_takes_a_quarter_of_the_memory_and_still_hits() {
    let (model, prompt) = (gemma_shaped(), tokens(1, TOKENS - 1000));
    let server = Launch::model(model.path()).start();
    complete(&server, &completion(json!(prompt), 1000, json!({"temperature": 0})));
    let (touched, without_windows) =
        (metric(&server, "tengen_kv_bytes_touched"), u64::from(TOKENS) * TOKEN_BYTES);
    println!("{touched} of {without_windows} bytes");
    assert!((without_windows / 6..=without_windows / 4).contains(&touched), "{touched} of {without_windows}");
    assert_eq!(metric(&server, "tengen_kv_window_blocks_used"), 0);

    let next_turn = completion(json!([prompt.clone(), tokens(2, 50)].concat()), 1, json!({}));
    assert_eq!(cached_tokens(&complete(&server, &next_turn)), prompt.len() as u64 / 32 * 32);
}
