//! Finds the binary, the committed fixtures and the Hub's test models.

use std::{
    env, fs,
    path::{Path, PathBuf},
    process::Command,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use safetensors::{Dtype, SafeTensors, tensor::TensorView};
use serde_json::Value;
use tempfile::TempDir;

pub const SMOLLM2: &str = "HuggingFaceTB/SmolLM2-135M-Instruct";
pub const SMOLVLM: &str = "HuggingFaceTB/SmolVLM-256M-Instruct";

/// `TENGEN_BINARY`, or else the `tengen` in this program's folder or the one above, where Cargo puts it.
pub fn binary() -> PathBuf {
    if let Some(path) = env::var_os("TENGEN_BINARY") {
        return path.into();
    }
    let program = env::current_exe().unwrap();
    let mut places = program.ancestors().skip(1).take(2).map(|folder| folder.join("tengen"));
    places.find(|path| path.is_file()).unwrap_or_else(|| {
        panic!("no tengen is near {}: test with --workspace, or build it first", program.display())
    })
}

/// A file or folder under `TENGEN_FIXTURES`, or else under `integration-tests/fixtures`.
pub fn fixture(name: &str) -> PathBuf {
    let committed = || Path::new(env!("CARGO_MANIFEST_DIR")).join("fixtures");
    let path = env::var_os("TENGEN_FIXTURES").map_or_else(committed, PathBuf::from).join(name);
    assert!(path.exists(), "there is no fixture {}", path.display());
    path
}

/// The folder of a Hub model, which `tengen download` fetches unless it is cached.
pub fn hub_model(id: &str) -> PathBuf {
    let download = |offline: bool| {
        let mut command = Command::new(binary());
        command.args(["download", "--model-id", id]).envs(offline.then_some(("HF_HUB_OFFLINE", "1")));
        command.output().unwrap()
    };
    let output =
        Some(download(true)).filter(|cached| cached.status.success()).unwrap_or_else(|| download(false));
    assert!(output.status.success(), "downloading {id}: {}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap().trim_end().into()
}

/// A copy of a model's folder, for a test to change or damage.
pub fn copy_model(folder: impl AsRef<Path>) -> TempDir {
    let copy = TempDir::new().unwrap();
    for (name, bytes) in files_of(folder) {
        let file = copy.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, bytes).unwrap();
    }
    copy
}

/// Each file in a folder or below it, by its path from there.
pub fn files_of(folder: impl AsRef<Path>) -> Vec<(String, Vec<u8>)> {
    let files = |entry: fs::DirEntry| {
        let (name, path) = (entry.file_name().into_string().unwrap(), entry.path());
        match path.is_dir() {
            true => {
                files_of(path).into_iter().map(|(inner, bytes)| (format!("{name}/{inner}"), bytes)).collect()
            }
            false => vec![(name, fs::read(path).unwrap())],
        }
    };
    fs::read_dir(folder).unwrap().map(Result::unwrap).flat_map(files).collect()
}

/// Changes the config.json of such a copy, and gives it as written.
pub fn edit_config(copy: &TempDir, change: impl FnOnce(&mut Value)) -> Value {
    edit_json(copy, "config.json", change)
}

/// Likewise for any of its files.
pub fn edit_json(copy: &TempDir, name: &str, change: impl FnOnce(&mut Value)) -> Value {
    let file = copy.path().join(name);
    let mut config = serde_json::from_slice(&fs::read(&file).unwrap()).unwrap();
    change(&mut config);
    fs::write(file, config.to_string()).unwrap();
    config
}

/// `tiny-llama` with SmolLM2's tokenizer, and a random embedding for each of its tokens.
pub fn tiny_with_real_vocabulary() -> TempDir {
    const EMBEDDINGS: &str = "model.embed_tokens.weight";
    const TOKENS: usize = 49_152;
    let (folder, real) = (copy_model(fixture("tiny-llama")), hub_model(SMOLLM2));
    let file = |name| folder.path().join(name);
    for name in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(real.join(name), file(name)).unwrap();
    }
    let config = edit_config(&folder, |config| config["vocab_size"] = TOKENS.into());

    let (mut random, width) = (StdRng::seed_from_u64(0), config["hidden_size"].as_u64().unwrap() as usize);
    let bfloat16 = |_| ((random.random_range(-0.2..0.2_f32).to_bits() >> 16) as u16).to_le_bytes();
    let values: Vec<u8> = (0..TOKENS * width).flat_map(bfloat16).collect();
    let weights = fs::read(file("model.safetensors")).unwrap();
    let mut tensors = SafeTensors::deserialize(&weights).unwrap().tensors();
    tensors.retain(|(name, _)| name != EMBEDDINGS);
    tensors.push((EMBEDDINGS.into(), TensorView::new(Dtype::BF16, vec![TOKENS, width], &values).unwrap()));
    fs::write(file("model.safetensors"), safetensors::serialize(tensors, None).unwrap()).unwrap();
    folder
}

/// A picture as a `data:` URL, typed by its file's extension.
pub fn data_url(picture: impl AsRef<Path>) -> String {
    let picture = picture.as_ref();
    let kind = image::ImageFormat::from_path(picture).unwrap().to_mime_type();
    let bytes = fs::read(picture).unwrap_or_else(|error| panic!("{}: {error}", picture.display()));
    format!("data:{kind};base64,{}", STANDARD.encode(bytes))
}
