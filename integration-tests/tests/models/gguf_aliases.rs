//! GGUF files under the names that Ollama's converter and older ones write.

use std::{fs, path::PathBuf};

use tempfile::TempDir;
use tengen_integration_tests::{Launch, fixture, reference::TEXT_TOLERANCE};
use tengen_model::{Gguf, ModelFolder};

use crate::gguf::{find, string};
use crate::{prompt_errors, recorded};

/// A copy of a fixture, with an edited header.
fn rewritten(name: &str, scratch: &TempDir, edit: impl Fn(&mut Vec<u8>)) -> PathBuf {
    let (source, file) = (fixture(&format!("gguf/{name}.gguf")), scratch.path().join("blob"));
    let (bytes, tensors) = (fs::read(&source).unwrap(), Gguf::open(&source).unwrap().parts.remove(0).tensors);
    let ends = tensors.iter().map(|tensor| {
        find(&bytes, &string(&tensor.name)).unwrap() + tensor.name.len() + 8 * tensor.shape.len() + 24
    });
    let mut header = bytes[..ends.max().unwrap()].to_vec();
    edit(&mut header);
    header.resize(header.len().next_multiple_of(32), 0);
    fs::write(&file, [&header, &bytes[tensors[0].offset as usize..]].concat()).unwrap();
    file
}

/// Changes a part of every short string that has it.
fn rename(header: &mut Vec<u8>, old: &str, new: &str) {
    let mut from = 0;
    while let Some(at) = find(&header[from..], old.as_bytes()).map(|at| from + at) {
        let length = header[..at].iter().rposition(|byte| *byte == 0).unwrap() - 7;
        header[length] = header[length] + new.len() as u8 - old.len() as u8;
        header.splice(at..at + old.len(), new.bytes());
        from = at + new.len();
    }
    assert!(from > 0, "no {old}");
}

/// Changes the bytes of a key's value, which follow its type.
fn set(header: &mut Vec<u8>, key: &str, old: &[u8], new: &[u8]) {
    let at = find(header, &string(key)).unwrap() + key.len() + 12;
    assert_eq!(Vec::from_iter(header.splice(at..at + old.len(), new.to_vec())), old);
}

#[test]
fn other_names_give_the_same_answers() {
    let cases: [(&str, &[(&str, &str)]); 5] = [
        ("qwen3-5", &[("ssm_dt.bias", "ssm_dt")]),
        ("gemma4-moe", &[("ffn_down_exps.scale", "ffn_gate_inp.per_expert_scale")]),
        ("glm4-moe-lite", &[("deepseek2", "glm4moelite"), ("_length_mla", "_other")]),
        (
            "ministral3",
            &[
                ("yarn_beta", "beta"),
                ("yarn_log_multiplier", "mscale_all_dim"),
                ("attention.temperature_scale", "rope.scaling_beta"),
                ("ggml.pre", "ggml.other"),
            ],
        ),
        (
            "gpt-oss",
            &[
                ("gpt-oss", "gptoss"),
                ("rope.scaling.type", "other"),
                ("ggml.pre", "ggml.other"),
                ("attn_output", "attn_out"),
                ("attn_sinks.weight", "attn_sinks"),
                ("post_attention_norm", "ffn_norm"),
            ],
        ),
    ];
    for (name, changes) in cases {
        let scratch = TempDir::new().unwrap();
        let edit = |header: &mut Vec<u8>| changes.iter().for_each(|(old, new)| rename(header, old, new));
        let server = Launch::model(rewritten(name, &scratch, edit)).start();
        let case = recorded(fixture(&format!("gguf/{name}.jsonl"))).pop().unwrap();
        let largest = prompt_errors(&server, &case).into_iter().fold(0.0, f64::max);
        assert!(largest <= TEXT_TOLERANCE, "{name}: a logprob is off by {largest}");
        assert!(!server.log().contains("not implemented"), "{}", server.log());
    }
}

#[test]
fn ollama_s_gemma_3_gets_the_settings_of_the_original() {
    let scratch = TempDir::new().unwrap();
    for (context, kind) in [(32_768_u32, "default"), (131_072, "linear")] {
        let file = rewritten("gemma3", &scratch, |header| {
            rename(header, "rope.freq_base", "other");
            set(header, "gemma3.context_length", &512_u32.to_le_bytes(), &context.to_le_bytes());
        });
        let config = ModelFolder(&file).config().unwrap();
        let rope = &config["rope_parameters"];
        assert!(rope["rope_theta"] == 1e6 && rope["rope_type"] == kind, "{rope}");
        assert!(config["final_logit_softcapping"].is_null(), "{config}");
    }
}

#[test]
fn ollama_s_gemma_4_tokenizes_as_the_original() {
    let scratch = TempDir::new().unwrap();
    let file = rewritten("gemma4", &scratch, |header| {
        rename(header, "add_space_prefix", "other");
        set(header, "tokenizer.ggml.model", &string("gemma4"), &string("llama"));
    });
    let [ours, original] = [file, fixture("gguf/gemma4.gguf")].map(|file| {
        ModelFolder(&file).tokenizer().unwrap().encode("The capital of France is there", true).unwrap()
    });
    assert_eq!(ours.get_ids(), original.get_ids());
}

#[test]
fn a_rope_key_is_read_or_named_in_a_warning() {
    let scratch = TempDir::new().unwrap();
    let file = rewritten("ministral3", &scratch, |header| {
        rename(header, "rope.scaling.type", "rope.newer");
        rename(header, "scaling.factor", "scale_linear");
    });
    let rope = &ModelFolder(&file).config().unwrap()["rope_parameters"];
    assert!(rope["rope_type"] == "linear" && rope["factor"] == 16.0, "{rope}");
    assert!(Launch::model(file).start().log().contains("`rope.newer` is not implemented"));
}
