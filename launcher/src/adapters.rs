//! Finds the LoRA adapters that `--lora-adapters` names, and checks that they are for the served model.

use std::cell::LazyCell;
use std::path::{self, Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tengen_model::ModelFolder;

use crate::hub::{self, Wanted};
use crate::model::{Model, ModelOptions, is_hub_id, split_revision, template_of};

const MAX_ADAPTERS: usize = 256;
const MAX_NAME_BYTES: usize = 1024;
/// In a repository's name, these say how the model is stored or who published it, and not which it is.
const IDLE_WORDS: [&str; 16] = [
    "4bit",
    "8bit",
    "awq",
    "bf16",
    "bnb",
    "dynamic",
    "fp16",
    "fp8",
    "gguf",
    "gptq",
    "hf",
    "int4",
    "int8",
    "meta",
    "quantized",
    "unsloth",
];

#[derive(clap::Args, Clone)]
pub struct AdapterOptions {
    /// LoRA adapters that requests may choose, as ID, ID@REVISION or NAME=PATH, with commas between
    #[arg(long, env, value_name = "LIST", help_heading = "Model", value_delimiter = ',')]
    lora_adapters: Vec<String>,
}

pub struct Adapter {
    pub name: String,
    pub folder: PathBuf,
}

impl AdapterOptions {
    /// Finds each on disk or downloads it. `options` are the served model's.
    pub fn find(&self, options: &ModelOptions, wanted: Wanted) -> Result<Vec<Adapter>> {
        let entries = Vec::from_iter(
            self.lora_adapters.iter().map(|entry| entry.trim()).filter(|entry| !entry.is_empty()),
        );
        ensure!(
            entries.len() <= MAX_ADAPTERS,
            "--lora-adapters lists {} adapters, and the limit is {MAX_ADAPTERS}",
            entries.len()
        );
        let mut adapters = Vec::<Adapter>::new();
        for entry in entries {
            let (name, source) = entry.split_once('=').unwrap_or((split_revision(entry).0, entry));
            let (name, source) = (name.trim(), source.trim());
            ensure!(
                (1..=MAX_NAME_BYTES).contains(&name.len()) && !name.contains(char::is_control),
                "--lora-adapters {entry:?}: a name has 1 to {MAX_NAME_BYTES} bytes, and no control characters"
            );
            ensure!(
                adapters.iter().all(|other| other.name != name),
                "--lora-adapters has two adapters named {name}; write NAME=ID@REVISION or NAME=PATH"
            );
            let folder =
                locate(source, options, wanted).with_context(|| format!("cannot use the adapter {name}"))?;
            adapters.push(Adapter { name: name.into(), folder });
        }
        Ok(adapters)
    }
}

fn locate(source: &str, options: &ModelOptions, wanted: Wanted) -> Result<PathBuf> {
    let folder = match split_revision(source) {
        _ if Path::new(source).is_dir() => path::absolute(source)?,
        (id, revision) if is_hub_id(id) && !Path::new(id).exists() => {
            hub::fetch_adapter(id, revision, wanted == Wanted::Latest, options.cache())?.folder
        }
        _ => bail!("{source:?} is neither a folder nor a Hub id"),
    };
    ModelFolder(&folder).adapter_config()?;
    ModelFolder(&folder).adapter_weights().map(|_| folder)
}

/// All that the shards load: the one that `--model-id` names, if it does, and then `listed`. `files` are the model's.
pub fn for_model(listed: Vec<Adapter>, model: &Model, files: &Path) -> Result<Vec<Adapter>> {
    let base = model.adapter.as_ref().map_or(&model.id, |own| &own.base_id);
    let template = LazyCell::new(|| template_of(files));
    for Adapter { name, folder } in &listed {
        ensure!(
            *name != model.id,
            "the adapter {name} has the model's own name; give it another, as NAME=PATH"
        );
        check_base(name, folder, base, files)?;
        if template_of(folder)
            .is_some_and(|own| template.as_ref().is_none_or(|served| served.trim() != own.trim()))
        {
            tracing::warn!(
                "The adapter {name} has a chat template of its own, which is not used: pass it as --chat-template if it is needed"
            );
        }
    }
    let own =
        model.adapter.as_ref().map(|own| Adapter { name: model.id.clone(), folder: own.folder.clone() });
    ensure!(
        own.as_ref().is_none_or(|own| !own.name.contains('=')),
        "the path of an adapter in --model-id cannot have a `=`"
    );
    Ok(own.into_iter().chain(listed).collect())
}

/// The shards refuse layers that do not fit, but only its name tells a model from another of its shape. A folder
/// or a quantized copy may have any name, so those only get a warning.
fn check_base(name: &str, folder: &Path, served: &str, files: &Path) -> Result<()> {
    let Some(trained) = ModelFolder(folder).adapter_config()?.base else { return Ok(()) };
    let [theirs, ours] = [&trained, served].map(hub_name);
    let [first, second] =
        [(&theirs, &*trained), (&ours, served)].map(|(on_hub, id)| stem(on_hub.as_deref().unwrap_or(id)));
    if first == second {
        return Ok(());
    }
    let is_quantized =
        ModelFolder(files).is_gguf() || !ModelFolder(files).config()?["quantization_config"].is_null();
    let mismatch = format!("was trained on the base model {trained:?}, and the model is {served}");
    ensure!(
        theirs.is_none() || ours.is_none() || is_quantized,
        "cannot use the adapter {name}: it {mismatch}. If they are the same, correct `base_model_name_or_path` in a copy of the adapter"
    );
    tracing::warn!("The adapter {name} {mismatch}. Its answers are wrong unless those are the same");
    Ok(())
}

/// A Hub id, or the one that a path in the Hub's cache shows.
fn hub_name(id: &str) -> Option<String> {
    let cached =
        id.split('/').find_map(|part| part.strip_prefix("models--")).map(|name| name.replace("--", "/"));
    cached.or_else(|| (id.contains('/') && is_hub_id(id) && !Path::new(id).exists()).then(|| id.into()))
}

/// The words of a name's last part that say which model it is.
fn stem(id: &str) -> Vec<String> {
    let last = id.rsplit('/').find(|part| !part.is_empty()).unwrap_or_default().to_lowercase();
    // The rest of a GGUF's name, from a word such as Q4, is its type.
    let is_type = |word: &&str| {
        word.trim_start_matches('i').strip_prefix('q').is_some_and(|bits| bits.parse::<u8>().is_ok())
    };
    let words = last.split(['-', '_', '.', ':']).take_while(|word| !is_type(word));
    words.filter(|word| !IDLE_WORDS.contains(word)).map(String::from).collect()
}
