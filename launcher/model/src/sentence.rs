//! Reads sentence-transformers' files, which say how a model's states become one vector for a text.

use std::collections::BTreeMap;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::files::{CONFIG, MODULES, TOKENIZER_CONFIG};
use crate::{FileError, ModelFolder, WEIGHTS, stays_inside};

/// The model types that are text encoders.
pub const ENCODERS: [&str; 5] = ["bert", "roberta", "xlm-roberta", "mpnet", "modernbert"];

const TRANSFORMER_CONFIG: &str = "sentence_bert_config.json";
const MODEL_CONFIG: &str = "config_sentence_transformers.json";
const MAX_MODULES: usize = 16;

/// What a model is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Task {
    Generate,
    Embed,
    Rerank,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Pooling {
    Cls,
    Max,
    Mean,
    #[serde(rename = "mean_sqrt_len_tokens")]
    MeanSqrtLen,
    WeightedMean,
    LastToken,
}

/// Older files have a switch for each, and join the results in this order.
const SWITCHES: [(&str, Pooling); 6] = [
    ("pooling_mode_cls_token", Pooling::Cls),
    ("pooling_mode_max_tokens", Pooling::Max),
    ("pooling_mode_mean_tokens", Pooling::Mean),
    ("pooling_mode_mean_sqrt_len_tokens", Pooling::MeanSqrtLen),
    ("pooling_mode_weightedmean_tokens", Pooling::WeightedMean),
    ("pooling_mode_lasttoken", Pooling::LastToken),
];

/// A linear layer after the pooling.
#[derive(Deserialize)]
pub struct DenseModule {
    #[serde(skip)]
    pub folder: PathBuf,
    pub in_features: usize,
    pub out_features: usize,
    /// A class of torch's. Without it, `Tanh`.
    pub activation_function: Option<String>,
    use_residual: Option<bool>,
}

/// Without the files, it holds what sentence-transformers assumes.
#[derive(Default)]
pub struct SentenceConfig {
    /// Their results are joined, in this order.
    pub pooling: Vec<Pooling>,
    /// Whether the pooling leaves out a prompt's tokens.
    pub excludes_prompt: bool,
    pub dense: Vec<DenseModule>,
    pub normalizes: bool,
    /// So many of a vector's first values are kept.
    pub dimensions: Option<usize>,
    pub max_tokens: Option<usize>,
    pub lowercases: bool,
    /// What BERT's own normaliser does to letter case, whatever `tokenizer.json` says.
    pub bert_lowercases: Option<bool>,
    /// Texts to put before the input, by name.
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    /// Whether truncation drops a text's beginning.
    pub truncates_left: bool,
    /// Whether the model is told which segment of a pair each token is in.
    pub uses_type_ids: bool,
    /// Whether transformers drops whitespace before it tokenizes, whatever `tokenizer.json` says.
    pub splits_at_whitespace: bool,
}

#[derive(Deserialize)]
struct Module {
    path: String,
    #[serde(rename = "type")]
    class: String,
}

impl Module {
    fn kind(&self) -> &str {
        self.class.rsplit('.').next().unwrap_or_default()
    }

    fn file(&self, name: &str) -> String {
        format!("{}/{name}", self.path)
    }
}

#[derive(Deserialize)]
#[serde(
    untagged,
    expecting = "cls, max, mean, mean_sqrt_len_tokens, weightedmean, lasttoken or a list of them"
)]
enum Modes {
    One(Pooling),
    Several(Vec<Pooling>),
}

#[derive(Deserialize)]
struct PoolingFields {
    pooling_mode: Option<Modes>,
    include_prompt: Option<bool>,
    #[serde(flatten)]
    switches: Map<String, Value>,
}

#[derive(Default, Deserialize)]
struct TransformerFields {
    max_seq_length: Option<usize>,
    do_lower_case: Option<bool>,
    modality_config: Option<Map<String, Value>>,
    #[serde(alias = "tokenizer_args")]
    processor_kwargs: Option<Map<String, Value>>,
    processing_kwargs: Option<Map<String, Value>>,
}

#[derive(Default, Deserialize)]
struct ModelFields {
    prompts: Option<BTreeMap<String, Option<String>>>,
    default_prompt_name: Option<String>,
    truncate_dim: Option<usize>,
}

#[derive(Default, Deserialize)]
struct TokenizerFields {
    /// 1e30 stands for none.
    model_max_length: Option<f64>,
    truncation_side: Option<String>,
    model_input_names: Option<Vec<String>>,
    tokenizer_class: Option<String>,
    do_lower_case: Option<bool>,
}

impl ModelFolder<'_> {
    pub fn task(self) -> Result<Task> {
        if self.modules()?.iter().any(|module| module.kind() == "Pooling") {
            return Ok(Task::Embed);
        }
        if !self.is_encoder() {
            return Ok(Task::Generate);
        }
        let classifies = self.config()?["architectures"].to_string().contains("ForSequenceClassification");
        Ok(if classifies { Task::Rerank } else { Task::Embed })
    }

    pub(crate) fn is_encoder(self) -> bool {
        !self.is_gguf()
            && self.json(CONFIG).is_ok_and(|config| ENCODERS.iter().any(|name| config["model_type"] == *name))
    }

    fn or_default<T: DeserializeOwned + Default>(self, name: &str) -> Result<T, FileError> {
        if self.has(name) { self.typed(name) } else { Ok(T::default()) }
    }

    fn modules(self) -> Result<Vec<Module>> {
        let modules: Vec<Module> = self.or_default(MODULES)?;
        ensure!(modules.len() <= MAX_MODULES, "{MODULES} lists more than {MAX_MODULES} modules");
        if let Some(module) =
            modules.iter().find(|module| !module.path.is_empty() && !stays_inside(&module.path))
        {
            bail!("{MODULES} names {:?}, which is outside the model's folder", module.path);
        }
        Ok(modules)
    }

    /// The further files that its `modules.json` calls for. A fault in that file is reported where it is used.
    pub fn sentence_files(self) -> Vec<String> {
        let files = |module: Module| match module.kind() {
            "Transformer" => vec![TRANSFORMER_CONFIG.into(), MODEL_CONFIG.into()],
            _ if module.path.is_empty() => Vec::new(),
            "Pooling" => vec![module.file(CONFIG)],
            "Dense" => vec![module.file(CONFIG), module.file(WEIGHTS)],
            _ => Vec::new(),
        };
        self.modules().into_iter().flatten().flat_map(files).collect()
    }

    pub fn sentence_config(self) -> Result<SentenceConfig> {
        let transformer: TransformerFields = self.or_default(TRANSFORMER_CONFIG)?;
        let model: ModelFields = self.or_default(MODEL_CONFIG)?;
        let mut settings: Map<String, Value> = self.or_default(TOKENIZER_CONFIG)?;
        let overrides = transformer.processor_kwargs.unwrap_or_default();
        let max_seq_length =
            transformer.max_seq_length.filter(|_| !overrides.contains_key("model_max_length"));
        settings.extend(overrides);
        let tokenizer: TokenizerFields = self.typed_value(TOKENIZER_CONFIG, settings.into())?;
        ensure!(
            transformer
                .processing_kwargs
                .iter()
                .flatten()
                .all(|(_, value)| value.as_object().is_none_or(Map::is_empty)),
            "{TRANSFORMER_CONFIG}: `processing_kwargs` is not supported; set a limit with `max_seq_length`"
        );
        let takes_chats = transformer.modality_config.is_some_and(|kinds| kinds.contains_key("message"));
        ensure!(
            !takes_chats,
            "{TRANSFORMER_CONFIG} sends texts through a chat template, which is not supported; remove `message` from its `modality_config`, and send texts that are rendered already"
        );
        let prompts =
            model.prompts.into_iter().flatten().map(|(name, text)| (name, text.unwrap_or_default()));
        let prompts = BTreeMap::from_iter(prompts);
        let default_prompt = model.default_prompt_name.map(|name| {
            prompts
                .get(&name)
                .cloned()
                .with_context(|| format!("{MODEL_CONFIG} has no prompt {name:?}, its default"))
        });
        let class = tokenizer.tokenizer_class.unwrap_or_default();
        let is_generic = class.starts_with("PreTrainedTokenizer") || class == "TokenizersBackend";
        let mut config = SentenceConfig {
            pooling: vec![Pooling::Mean],
            dimensions: model.truncate_dim.filter(|count| *count > 0),
            max_tokens: max_seq_length.or(tokenizer.model_max_length.map(|length| length as usize)),
            lowercases: transformer.do_lower_case == Some(true),
            bert_lowercases: tokenizer.do_lower_case.filter(|_| !is_generic),
            default_prompt: default_prompt.transpose()?,
            prompts,
            truncates_left: tokenizer.truncation_side.is_some_and(|side| side == "left"),
            uses_type_ids: tokenizer
                .model_input_names
                .map_or(!is_generic, |names| names.iter().any(|name| name == "token_type_ids")),
            splits_at_whitespace: class.starts_with("XLMRobertaTokenizer"),
            ..SentenceConfig::default()
        };
        let modules = self.modules()?;
        for (index, module) in modules.iter().enumerate() {
            self.add_module(&mut config, module, index, index + 1 == modules.len())?;
        }
        Ok(config)
    }

    fn add_module(
        self,
        config: &mut SentenceConfig,
        module: &Module,
        index: usize,
        is_last: bool,
    ) -> Result<()> {
        let file = module.file(CONFIG);
        match (index, module.kind()) {
            (0, "Transformer") if module.path.is_empty() => {}
            (1, "Pooling") => {
                let PoolingFields { pooling_mode, include_prompt, switches } = self.typed(&file)?;
                let switched =
                    SWITCHES.iter().filter(|(name, _)| switches.get(*name).is_some_and(|on| on == true));
                let modes = match pooling_mode {
                    Some(Modes::One(mode)) => vec![mode],
                    Some(Modes::Several(modes)) => modes,
                    None => switched.map(|(_, mode)| *mode).collect(),
                };
                ensure!(modes.len() <= SWITCHES.len(), "{file} lists too many modes");
                if !modes.is_empty() {
                    config.pooling = modes;
                }
                config.excludes_prompt = include_prompt == Some(false);
            }
            (2.., "Dense") => {
                let dense = DenseModule { folder: self.join(&module.path), ..self.typed(&file)? };
                ensure!(dense.use_residual != Some(true), "{file}: `use_residual` is not supported");
                ensure!(
                    self.has(&module.file(WEIGHTS)),
                    "it has no {}; save it again with sentence-transformers",
                    module.file(WEIGHTS)
                );
                config.dense.push(dense);
            }
            (2.., "Normalize") if is_last => config.normalizes = true,
            _ => bail!(
                "{MODULES} has {:?} in place {index}; supported is a Transformer, then Pooling, any Dense modules and Normalize",
                module.class
            ),
        }
        Ok(())
    }
}
