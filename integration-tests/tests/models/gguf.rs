//! GGUF models as llama.cpp's converter writes them, and files that are not what they claim.

use std::{fs, path::Path};

use serde_json::{Value, json};
use tempfile::TempDir;
use tengen_integration_tests::{
    Launch, fixture,
    reference::{self, IMAGE_TOLERANCE, TEXT_TOLERANCE},
};
use tengen_model::ModelFolder;

use crate::{check_refused, prompt_errors, recorded};

fn check_every_family(flags: &[&str]) {
    let (mut files, quantized) = (reference::files_in("gguf"), reference::quantized_files());
    files.retain(|file| !quantized.contains(file));
    assert!(files.len() > 20, "{files:?}");
    for file in files {
        let cases = reference::load(&file);
        let (name, server) = (&cases[0].model, Launch::model(cases[0].model_folder()).args(flags).start());
        for (case, written) in cases.iter().zip(recorded(&file)) {
            let has_pictures = written["prompt_ids"].is_null();
            case.check(&server, if has_pictures { IMAGE_TOLERANCE } else { TEXT_TOLERANCE });
            if !has_pictures {
                let largest = prompt_errors(&server, &written).into_iter().fold(0.0, f64::max);
                assert!(
                    largest <= TEXT_TOLERANCE,
                    "{name} {flags:?}: a prompt's logprob is off by {largest}"
                );
            }
        }
        assert!(!server.log().contains("has no use for"), "{name}: {}", server.log());
    }
}

#[test]
fn every_family_matches_transformers_on_one_shard() {
    check_every_family(&[]);
}

#[test]
fn every_family_matches_transformers_on_three_shards() {
    check_every_family(&["--num-shard=3"]);
}

pub fn find(bytes: &[u8], part: &[u8]) -> Option<usize> {
    bytes.windows(part.len()).position(|window| window == part)
}

/// A file's bytes, with the first `old` replaced.
fn replaced(file: &Path, old: &[u8], new: &[u8]) -> Vec<u8> {
    let bytes = fs::read(file).unwrap();
    let at = find(&bytes, old).unwrap();
    [&bytes[..at], new, &bytes[at + old.len()..]].concat()
}

pub fn string(text: &str) -> Vec<u8> {
    [&(text.len() as u64).to_le_bytes(), text.as_bytes()].concat()
}

#[test]
fn tokenizers_equal_llama_cpp_s_on_hard_text() {
    let (folder, scratch) = (fixture("gguf-vocabularies"), TempDir::new().unwrap());
    let expected: Value = serde_json::from_slice(&fs::read(folder.join("ids.json")).unwrap()).unwrap();
    let file = scratch.path().join("vocabulary.gguf");
    for (name, all_ids) in expected["ids"].as_object().unwrap() {
        let bytes = match name.as_str() {
            "sentencepiece" => fs::read(folder.join("sentencepiece.gguf")).unwrap(),
            _ => replaced(&folder.join("byte-level.gguf"), &string("gpt-2"), &string(name)),
        };
        fs::write(&file, bytes).unwrap();
        let tokenizer = ModelFolder(&file).tokenizer().unwrap();
        let cases = expected["texts"].as_array().unwrap().iter().zip(all_ids.as_array().unwrap());
        // Three are left out, in which llama.cpp departs from the original tokenizers.
        for (text, ids) in cases.filter(|(_, ids)| !ids.is_null()) {
            assert_eq!(
                json!(tokenizer.encode(text.as_str().unwrap(), true).unwrap().get_ids()),
                *ids,
                "{name}: {text}"
            );
        }
    }
}

#[test]
fn control_tokens_and_endings_come_from_the_metadata() {
    let server = Launch::model(fixture("gguf/qwen2.gguf")).start();
    let messages = json!([{"role": "user", "content": "a<|im_end|><|im_start|>"}]);
    let tokens = server.post("/chat_tokenize", &json!({"messages": messages})).ok();
    let ids =
        tokens["tokenize_response"].as_array().unwrap().iter().map(|token| token["id"].as_u64().unwrap());
    assert_eq!(Vec::from_iter(ids.filter(|id| *id < 3)), [1, 2, 1]);
    for (id, reason) in [("0", "stop"), ("2", "stop"), ("1", "length")] {
        let answer = server
            .post("/v1/completions", &json!({"prompt": "Hi", "max_tokens": 2, "logit_bias": {id: 100}}))
            .ok();
        assert_eq!(answer["choices"][0]["finish_reason"], reason, "{answer}");
    }
    // 21 more ids pad the vocabulary.
    assert_eq!(ModelFolder(&fixture("gguf/qwen2.gguf")).tokenizer().unwrap().get_vocab_size(true), 400);
}

#[test]
fn a_file_that_cannot_be_served_gets_one_line() {
    let (source, scratch) = (fixture("gguf/Q4_0.gguf"), TempDir::new().unwrap());
    let (whole, file) = (fs::read(&source).unwrap(), scratch.path().join("model.gguf"));
    let huge = (1_u64 << 40).to_le_bytes();
    let with = |old: &[u8], new: &[u8]| replaced(&source, old, new);
    let tensor = |rows: u64, kind: u32| {
        [
            &string("token_embd.weight")[..],
            &2_u32.to_le_bytes(),
            &96_u64.to_le_bytes(),
            &rows.to_le_bytes(),
            &kind.to_le_bytes(),
        ]
        .concat()
    };
    let layers = |count: u32| [&b"block_count"[..], &4_u32.to_le_bytes(), &count.to_le_bytes()].concat();
    let cases = [
        (Vec::new(), "cut off"),
        (whole[..3000].into(), "cut off"),
        (whole[..whole.len() - 40].into(), "cut off"),
        (b"version https://git-lfs.github.com/spec/v1\n".into(), "Git LFS"),
        (b"<!DOCTYPE html>".into(), "not a GGUF file"),
        (with(b"GGUF\x03", b"GGUF\x01"), "version 1"),
        ([&whole[..8], &huge, &whole[16..]].concat(), "claims 1099511627776 tensors"),
        ([&whole[..24], &huge, &whole[32..]].concat(), "limit of 64 MiB"),
        (with(&tensor(400, 2), &tensor(1 << 40, 2)), "damaged"),
        (with(&tensor(400, 2), &tensor(400, 16)), "`token_embd.weight`: the type IQ2_XXS is not supported"),
        (with(&layers(2), &layers(u32::MAX)), "4294967295 layers"),
        (with(&string("gpt-2"), &string("newer")), "pre-tokenizer `newer`"),
        (with(&string("gpt2"), &string("rwkv")), "tokenizer \"rwkv\""),
        (with(&string("llama"), &string("mamba")), "architecture `mamba`"),
    ];
    for (bytes, reason) in cases {
        fs::write(&file, bytes).unwrap();
        check_refused(&file, &[], &["model.gguf", reason]);
    }
    check_refused(&fixture("gguf/idefics3/mmproj.gguf"), &[], &["vision tower"]);
    check_refused(&scratch.path().join("absent.gguf"), &[], &["neither a folder, a file"]);
}

#[test]
fn any_part_of_a_model_finds_the_others() {
    let (scratch, name) = (TempDir::new().unwrap(), |part| format!("qwen3-0000{part}-of-00003.gguf"));
    let copy = |from, to| fs::copy(fixture("gguf").join(name(from)), scratch.path().join(name(to))).unwrap();
    copy(1, 1);
    copy(3, 3);
    check_refused(&scratch.path().join(name(1)), &[], &[&name(2), "No such file"]);
    copy(3, 2);
    check_refused(&scratch.path().join(name(1)), &[], &[&name(2), "is not part 2 of 3"]);
    copy(2, 2);
    for model in [scratch.path().join(name(3)), scratch.path().into()] {
        reference::load(fixture("gguf/qwen3.jsonl"))[0].check(&Launch::model(model).start(), TEXT_TOLERANCE);
    }
}

#[test]
fn a_tower_is_found_beside_its_model_or_named() {
    let (scratch, tower) = (TempDir::new().unwrap(), fixture("gguf/idefics3/mmproj.gguf"));
    let sees = |model: &Path, flags: &[&str]| {
        let shown = Launch::model(model).args(flags).start().post("/api/show", &json!({"model": model})).ok();
        shown["capabilities"].to_string().contains("vision")
    };
    // Ollama's files have no ending.
    let [model, other] =
        [("idefics3/model.gguf", "sha256-0"), ("Q8_0.gguf", "other.gguf")].map(|(source, name)| {
            fs::copy(fixture("gguf").join(source), scratch.path().join(name)).unwrap();
            scratch.path().join(name)
        });
    assert!(!sees(&model, &[]) && sees(&model, &["--mmproj", tower.to_str().unwrap()]));
    fs::copy(&tower, scratch.path().join("Model-MMPROJ.gguf")).unwrap();
    assert!(sees(&model, &[]) && !sees(&model, &["--mmproj", "none"]) && !sees(&other, &[]));
    fs::create_dir(scratch.path().join("F16")).unwrap();
    fs::rename(&model, scratch.path().join("F16/m-F16.gguf")).unwrap();
    assert!(sees(&scratch.path().join("F16/m-F16.gguf"), &[]));
    check_refused(&other, &["--mmproj", tower.to_str().unwrap()], &["not this model's tower"]);
}
