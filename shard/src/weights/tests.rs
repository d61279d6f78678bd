//! Fuzzes the readers: a damaged header gives an error or a model, and never a panic or a large allocation.

use std::path::{Path, PathBuf};
use std::{env, fs};

use rand::seq::IndexedRandom;
use rand::{RngExt, SeedableRng, rngs::StdRng};
use serde_json::Value;

use super::*;
use crate::model::Decoder;
use crate::ops::tuned::Tuned;
use crate::split::Split;
use crate::vision::{Vision, VisionConfig};

/// `FUZZ_CASES` raises this, for a longer search.
const CASES: u64 = 40;

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../integration-tests/fixtures").join(name)
}

/// All that the launcher, the router and a shard do with a model's files.
fn load(path: &Path, split: Split) -> Result<()> {
    let (model, ops, held) = (ModelFolder(path), Tuned::new(1), Cell::new(0));
    let json = model.config()?;
    let (config, vision) = (Config::parse(&json, None)?, VisionConfig::parse(&json)?);
    let split = Split::new(&config, split.rank, split.world_size)?;
    if model.is_gguf() {
        model.eos_ids(&json)?;
        model.tokenizer()?;
        tengen_model::ChatTemplates::find(Some(model), None, None, false)?;
    }
    let checkpoint = open(model, &config)?;
    let loader = Loader::new(&checkpoint, &ops, &held);
    if let Some(vision) = vision {
        model.processor()?;
        Vision::load(&loader, &vision, config.hidden_size, split, false)?;
    }
    Decoder::load(&loader, config, split).map(drop)
}

/// Loads `model` with `file` damaged in many ways, and gives how many of those were refused.
fn fuzz(model: &Path, file: &Path, damage: impl Fn(&mut StdRng, &[u8]) -> Vec<u8>) -> u64 {
    let (whole, cases) =
        (fs::read(file).unwrap(), env::var("FUZZ_CASES").map_or(CASES, |cases| cases.parse().unwrap()));
    load(model, Split { rank: 0, world_size: 1 }).unwrap();
    let is_refused = |seed: &u64| {
        fs::write(file, damage(&mut StdRng::seed_from_u64(*seed), &whole)).unwrap();
        let loaded =
            std::panic::catch_unwind(|| load(model, Split { rank: *seed as usize % 2, world_size: 2 }));
        loaded.unwrap_or_else(|_| panic!("{} with seed {seed}", file.display())).is_err()
    };
    let refused = (0..cases).filter(is_refused).count() as u64;
    fs::write(file, whole).unwrap();
    refused
}

/// A copy of the files in `folder` whose names begin with `start`.
fn copied(folder: &Path, start: &str) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for entry in fs::read_dir(folder).unwrap().map(Result::unwrap) {
        if entry.file_name().to_str().unwrap().starts_with(start) && entry.path().is_file() {
            fs::copy(entry.path(), copy.path().join(entry.file_name())).unwrap();
        }
    }
    copy
}

const SIZES: [u64; 12] = [0, 1, 2, 3, 7, 9, 32, 255, 4096, 1 << 31, u32::MAX as u64, u64::MAX];

/// Most of a header is its vocabulary, so this aims at the numbers that follow keys and tensors' names.
fn damage_gguf(random: &mut StdRng, whole: &[u8]) -> Vec<u8> {
    let mut bytes = whole.to_vec();
    let header = &whole[..whole.len().min(24_000)];
    let is_name = |window: &[u8]| window[..7].iter().all(u8::is_ascii_graphic) && window[7] < 13;
    let ends = Vec::from_iter(
        header.windows(8).enumerate().filter(|(_, window)| is_name(window)).map(|(at, _)| at + 7),
    );
    for _ in 0..random.random_range(1..3) {
        let (at, size) =
            (ends.choose(random).unwrap() + 4 * random.random_range(0..6), SIZES.choose(random).unwrap());
        let width = *[1, 4, 4, 8].choose(random).unwrap();
        match random.random_range(0..12) {
            0 => return bytes[..random.random_range(0..header.len())].into(),
            1 => bytes[random.random_range(0..header.len())] ^= 1 << random.random_range(0..8),
            2..6 => bytes[*ends.choose(random).unwrap() + 4..][..4].copy_from_slice(&size.to_le_bytes()[..4]),
            _ => bytes[at..at + width].copy_from_slice(&size.to_le_bytes()[..width]),
        }
    }
    bytes
}

#[test]
fn damaged_gguf_headers_never_panic() {
    let mut refused = 0;
    for name in
        "Q4_K_M MXFP4 Q5_1 mixtral gemma4 granite-hybrid deepseek-v3 phi3 qwen3-next lfm2 granite".split(' ')
    {
        let copy = copied(&fixture("gguf"), &format!("{name}.gguf"));
        let file = copy.path().join(format!("{name}.gguf"));
        refused += fuzz(&file, &file, damage_gguf);
    }
    for name in ["gguf/idefics3", "gguf/llava-llama"] {
        let copy = copied(&fixture(name), "");
        refused += fuzz(&copy.path().join("model.gguf"), &copy.path().join("mmproj.gguf"), damage_gguf);
    }
    assert!(refused > 5 * CASES, "only {refused} were refused");
}

/// Keeps the file valid, since the `safetensors` crate checks that, and changes what its tensors mean.
fn damage_safetensors(random: &mut StdRng, whole: &[u8]) -> Vec<u8> {
    let start = 8 + u64::from_le_bytes(whole[..8].try_into().unwrap()) as usize;
    let mut header: Value = serde_json::from_slice(&whole[8..start]).unwrap();
    let mut names =
        Vec::from_iter(header.as_object().unwrap().keys().filter(|name| name.contains("proj")).cloned());
    names.sort();
    let (name, other) = (names.choose(random).unwrap(), names.choose(random).unwrap());
    let bytes =
        header[name]["data_offsets"][1].as_u64().unwrap() - header[name]["data_offsets"][0].as_u64().unwrap();
    let kinds = [("U8", 1), ("I8", 1), ("F8_E4M3", 1), ("F16", 2), ("I32", 4), ("F32", 4), ("I64", 8)];
    let same = kinds.iter().find(|(kind, _)| header[name]["dtype"] == *kind).filter(|_| random.random());
    let &(kind, size) =
        same.or(kinds.choose(random).filter(|(_, size)| bytes.is_multiple_of(*size))).unwrap_or(&kinds[0]);
    if random.random_bool(0.3) {
        (header[name], header[other]) = (header[other].clone(), header[name].clone());
    } else {
        let mut shape = vec![bytes / size];
        for _ in 0..random.random_range(0..4) {
            let factor = *[1, 2, 3, 4, 16, 32, 96]
                .choose(random)
                .filter(|factor| shape[0].is_multiple_of(**factor))
                .unwrap_or(&1);
            shape[0] /= factor;
            shape.insert(random.random_range(1..=shape.len()), factor);
        }
        (header[name]["dtype"], header[name]["shape"]) = (kind.into(), shape.into());
    }
    let header = header.to_string();
    [&(header.len() as u64).to_le_bytes(), header.as_bytes(), &whole[start..]].concat()
}

#[test]
fn misshapen_quantized_layers_never_panic() {
    let mut refused = 0;
    for folder in fs::read_dir(fixture("quantized")).unwrap() {
        let copy = copied(&folder.unwrap().path(), "");
        refused += fuzz(copy.path(), &copy.path().join("model.safetensors"), damage_safetensors);
    }
    assert!(refused > 5 * CASES, "only {refused} were refused");
}
