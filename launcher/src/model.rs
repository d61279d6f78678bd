//! Turns `--model-id` into a folder or a GGUF file that holds what the router and the shards read.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use tengen_model::{
    ChatTemplates, ConfigCheck, Gguf, GgufFile, ModelFolder, choose_gguf, gguf_names, is_template_file,
    is_tokenizer_file, is_weights_file,
};
use tengen_shard::supported;

use crate::hub::{self, Wanted};
use crate::processes::Scratch;

const DEFAULT_MODEL: &str = "HuggingFaceTB/SmolLM2-360M-Instruct";

#[derive(clap::Args, Clone)]
#[command(next_help_heading = "Model")]
pub struct ModelOptions {
    /// Model or LoRA adapter on the Hugging Face Hub, a folder or a GGUF file; ID:Q8_0 chooses among GGUF files [default: HuggingFaceTB/SmolLM2-360M-Instruct]
    #[arg(long, env, value_name = "ID")]
    pub model_id: Option<String>,

    /// Branch, tag or commit on the Hub
    #[arg(long, env, value_name = "NAME", default_value = "main")]
    revision: String,

    /// Where models are downloaded to [default: $HF_HOME/hub]
    #[arg(long, env, value_name = "DIR")]
    huggingface_hub_cache: Option<PathBuf>,

    /// Folder to take the weights from, in place of the model's own
    #[arg(long, env, value_name = "DIR")]
    weights_cache_override: Option<PathBuf>,

    /// A GGUF model's vision tower, or none [default: the mmproj file beside the model that fits it]
    #[arg(long, env, value_name = "FILE")]
    pub mmproj: Option<PathBuf>,
}

impl ModelOptions {
    /// For another model from the same cache, which may be named as `ID@REVISION`.
    fn for_other(&self, id: &str) -> Self {
        let (id, revision) = split_revision(id);
        let huggingface_hub_cache = self.huggingface_hub_cache.clone();
        Self {
            model_id: Some(id.into()),
            revision: revision.into(),
            huggingface_hub_cache,
            weights_cache_override: None,
            mmproj: None,
        }
    }

    pub fn cache(&self) -> Option<&Path> {
        self.huggingface_hub_cache.as_deref()
    }
}

pub fn split_revision(id: &str) -> (&str, &str) {
    id.split_once('@')
        .filter(|(name, _)| !Path::new(id).exists() && !Path::new(name).exists())
        .unwrap_or((id, "main"))
}

pub struct Model {
    pub id: String,
    /// Or a GGUF file.
    pub folder: PathBuf,
    pub commit: Option<String>,
    /// Where `id` names an adapter, `folder` is its base model's.
    pub adapter: Option<AdapterOnBase>,
}

pub struct AdapterOnBase {
    pub folder: PathBuf,
    pub base_id: String,
}

/// Finds the model that a `flag` other than `--model-id` names. `options` are the served model's.
pub fn find_other(
    flag: &str,
    id: &str,
    options: &ModelOptions,
    wanted: Wanted,
    check: ConfigCheck<'_>,
) -> anyhow::Result<Model> {
    find(&options.for_other(id), wanted, check).map_err(|error| {
        // The advice that follows is about flags which this model does not get.
        let cause = format!("{error:#}").replace("--model-id ", "");
        anyhow!("{flag}: {}", cause.split(", or pass --quantize").next().unwrap_or_default())
    })
}

/// Finds a model on disk or downloads it. `check` runs before any weights are fetched.
pub fn find(options: &ModelOptions, wanted: Wanted, check: ConfigCheck<'_>) -> anyhow::Result<Model> {
    let named = locate(options, wanted, check)?;
    if !ModelFolder(&named.folder).is_adapter() {
        return Ok(named);
    }
    let (id, config) = (&named.id, ModelFolder(&named.folder).adapter_config()?);
    let advice =
        || format!("pass its base model as --model-id, and the adapter as --lora-adapters NAME={id}");
    let base_id =
        config.base.with_context(|| format!("the adapter {id} names no base model: {}", advice()))?;
    tracing::info!("{id} is an adapter, and its base model is {base_id:?}");
    let revision = config.base_revision.unwrap_or("main".into());
    let base =
        locate(&ModelOptions { model_id: Some(base_id.clone()), revision, ..options.clone() }, wanted, check);
    let base = base.map_err(|error| {
        anyhow!("the base model of {id}: {}; {}", format!("{error:#}").replace("--model-id ", ""), advice())
    })?;
    ensure!(!ModelFolder(&base.folder).is_adapter(), "the base model of {id} is an adapter itself");
    Ok(Model { adapter: Some(AdapterOnBase { folder: named.folder, base_id }), folder: base.folder, ..named })
}

/// Likewise, but does not follow an adapter to its base model.
fn locate(options: &ModelOptions, wanted: Wanted, check: ConfigCheck<'_>) -> anyhow::Result<Model> {
    let id = options.model_id.as_deref().unwrap_or_else(|| {
        tracing::info!("No --model-id was given, so the model is {DEFAULT_MODEL}");
        DEFAULT_MODEL
    });
    let other_weights = options.weights_cache_override.as_deref();
    if let Some(folder) = other_weights {
        let found = ModelFolder(folder).require_weights(&supported());
        found.with_context(|| format!("--weights-cache-override {}", folder.display()))?;
    }
    let wanted = if other_weights.is_some() { Wanted::NoWeights } else { wanted };

    let (name, tag) = match id.rsplit_once(':') {
        Some((name, tag)) if !Path::new(id).exists() && !tag.is_empty() => (name, Some(tag)),
        _ => (id, None),
    };
    let (folder, commit) = if Path::new(name).exists() {
        (on_disk(&std::path::absolute(name)?, tag).with_context(|| format!("cannot use {id}"))?, None)
    } else {
        // As Ollama's users write it.
        let name =
            ["hf.co/", "huggingface.co/"].iter().find_map(|host| name.strip_prefix(host)).unwrap_or(name);
        ensure!(
            is_hub_id(name) && !name.to_ascii_lowercase().ends_with(".gguf"),
            "--model-id {id} is neither a folder, a file nor a Hub id such as {DEFAULT_MODEL}"
        );
        let request = hub::Request {
            id: name,
            tag,
            tower: options.mmproj.is_none(),
            revision: &options.revision,
            wanted,
            check,
        };
        let snapshot = hub::fetch(&request, options.cache());
        let snapshot = snapshot.with_context(|| format!("cannot use {id}"))?;
        (snapshot.folder, Some(snapshot.commit))
    };
    let is_gguf = ModelFolder(&folder).is_gguf();
    ensure!(
        !is_gguf || other_weights.is_none(),
        "--weights-cache-override is for safetensors, and {id} is a GGUF"
    );
    ensure!(
        is_gguf || options.mmproj.is_none() || ModelFolder(&folder).is_adapter(),
        "--mmproj is for GGUF models, and {id} is not one"
    );
    // With a tower that is named, the files beside the model do not count. It is checked once it is joined.
    if options.mmproj.is_none() && (is_gguf || commit.is_none()) {
        wanted.require(&folder, check).with_context(|| format!("cannot use {id}"))?;
    }
    if is_gguf {
        report(&Gguf::open(&folder).with_context(|| format!("cannot use {id}"))?, options)?;
    }
    Ok(Model { id: id.into(), folder, commit, adapter: None })
}

/// Logs what the user cannot tell from the file's name.
fn report(gguf: &Gguf, options: &ModelOptions) -> anyhow::Result<()> {
    for key in gguf.unread_rope_keys().iter().take(8) {
        tracing::warn!("The GGUF's `{key}` is not implemented, so answers may be wrong");
    }
    if options.mmproj.is_none()
        && let Some(tower) = gguf.tower()?
    {
        tracing::info!("The vision tower is {:?}; --mmproj chooses another, or none", tower.file.path());
    }
    Ok(())
}

impl Model {
    /// What to read: the model as it was found, or links that join it to the files that flags name.
    pub fn files(
        &self,
        options: &ModelOptions,
        scratch: &Scratch,
        check: ConfigCheck<'_>,
    ) -> anyhow::Result<PathBuf> {
        let folder = self.with_adapter_template(scratch)?;
        match (&options.weights_cache_override, &options.mmproj) {
            (Some(weights), _) => Ok(scratch.overlay("model", &folder, weights, is_weights_file)?),
            (_, Some(mmproj)) => {
                let file = scratch.gather(&with_tower(&self.folder, mmproj)?)?;
                Wanted::Cached.require(&file, check).with_context(|| format!("cannot use {}", self.id))?;
                Ok(file)
            }
            _ => Ok(folder),
        }
    }

    /// An adapter that was saved with a chat template was trained with it, and with the tokenizer beside it.
    fn with_adapter_template(&self, scratch: &Scratch) -> anyhow::Result<PathBuf> {
        let Some(AdapterOnBase { folder, .. }) = &self.adapter else { return Ok(self.folder.clone()) };
        if ModelFolder(&self.folder).is_gguf() || template_of(folder).is_none() {
            return Ok(self.folder.clone());
        }
        let is_adapters =
            |name: &str| is_template_file(name) || is_tokenizer_file(name) && folder.join(name).exists();
        Ok(scratch.overlay("adapted", &self.folder, folder, is_adapters)?)
    }
}

/// A fault in the files is reported where the template is used.
pub fn template_of(folder: &Path) -> Option<String> {
    Some(ChatTemplates::find(Some(ModelFolder(folder)), None, None, false).ok()?.default?.text)
}

/// A folder without safetensors stands for one of its GGUF models, as a repository does.
fn on_disk(path: &Path, tag: Option<&str>) -> anyhow::Result<PathBuf> {
    let folder = ModelFolder(path);
    ensure!(
        tag.is_none() || path.is_dir(),
        "a tag chooses among the files of a folder, and this is one file"
    );
    if tag.is_none() && folder.has_config() && (folder.is_gguf() || folder.require_weights("").is_ok()) {
        return Ok(path.into());
    }
    match choose_gguf(&gguf_names(path), tag)?.first() {
        Some(file) => Ok(path.join(file)),
        None if tag.is_some() => bail!("it has no GGUF files for the tag to choose among"),
        None => Ok(path.into()),
    }
}

/// The files of a GGUF model with the tower that `--mmproj` names, each with the name that it needs beside the others.
fn with_tower(model: &Path, mmproj: &Path) -> anyhow::Result<Vec<(PathBuf, OsString)>> {
    let gguf = Gguf::open(model).with_context(|| format!("cannot use {}", model.display()))?;
    let named = |part: &GgufFile| Some((part.path().into(), part.path().file_name()?.into()));
    let mut files = Vec::from_iter(gguf.parts.iter().filter_map(named));
    if !mmproj.as_os_str().eq_ignore_ascii_case("none") {
        let tower = gguf.tower_in(mmproj).with_context(|| format!("--mmproj {}", mmproj.display()))?;
        ensure!(
            tower.is_some(),
            "--mmproj {} is not this model's tower, or is not of SmolVLM, Idefics3 or LLaVA-NeXT",
            mmproj.display()
        );
        files.push((std::path::absolute(mmproj)?, "mmproj.gguf".into()));
    }
    Ok(files)
}

pub fn is_hub_id(id: &str) -> bool {
    let is_name = |name: &str| {
        name.starts_with(|first: char| first.is_ascii_alphanumeric() || first == '_')
            && name.chars().all(|letter| letter.is_ascii_alphanumeric() || "-_.".contains(letter))
    };
    id.split('/').count() <= 2 && id.split('/').all(is_name)
}
