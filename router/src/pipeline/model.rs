//! What the router knows of the model from its folder, beside the tokenizer and the template.

use jiff::Timestamp;
use serde_json::Value;
use tengen_model::ModelFolder;

use crate::RouterArgs;

pub struct Model {
    pub id: String,
    pub sha: Option<String>,
    /// Bytes of weights on disk.
    pub size: u64,
    pub is_gguf: bool,
    pub modified: Timestamp,
    /// 64 hex digits that change with the id, the revision or the config.
    pub digest: String,
    pub hidden_size: Option<u64>,
    pub layers: Option<u64>,
    /// Those that the config files name.
    pub eos_ids: Vec<u32>,
    /// What the template ends a turn with, if that is none of them: a token, or else a text.
    pub turn_end_id: Option<u32>,
    pub turn_end_text: Option<String>,
}

impl Model {
    pub fn read(args: &RouterArgs) -> anyhow::Result<Self> {
        let folder = ModelFolder(&args.model_path);
        let config = if folder.has_config() { folder.config()? } else { Value::Null };
        let eos_ids = folder.eos_ids(&config)?;
        let text = |key: &str| config["text_config"].get(key).or(config.get(key));
        let id = args.model_id.clone().unwrap_or_else(|| args.model_path.display().to_string());
        let (size, modified) = folder.size_and_time()?;
        Ok(Self {
            digest: blake3::hash(format!("{id} {:?} {size} {config}", args.model_sha).as_bytes()).to_string(),
            id,
            sha: args.model_sha.clone(),
            size,
            is_gguf: folder.is_gguf(),
            modified: modified.and_then(|time| time.try_into().ok()).unwrap_or_else(Timestamp::now),
            hidden_size: text("hidden_size").and_then(Value::as_u64),
            layers: text("num_hidden_layers").and_then(Value::as_u64),
            eos_ids,
            turn_end_id: None,
            turn_end_text: None,
        })
    }
}
