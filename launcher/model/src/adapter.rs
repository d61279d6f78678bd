//! Reads the settings of a LoRA adapter in PEFT's format, and refuses those that are not plain LoRA.

use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};
use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::ModelFolder;

pub const ADAPTER_CONFIG: &str = "adapter_config.json";
pub const ADAPTER_WEIGHTS: &str = "adapter_model.safetensors";

/// Settings that change the arithmetic unless they are off, and what they mean.
const UNSUPPORTED: [(&str, &str); 6] = [
    ("use_dora", "DoRA"),
    ("modules_to_save", "whole layers that replace the base model's"),
    ("lora_bias", "a trained bias"),
    ("trainable_token_indices", "trained token embeddings"),
    ("layer_replication", "repeated layers"),
    ("alora_invocation_tokens", "activated LoRA"),
];
/// Every other `use_*` and `*_config` chooses a variant of LoRA. These only affect training, or are read here.
const HARMLESS: [&str; 8] = [
    "use_rslora",
    "corda_config",
    "eva_config",
    "loftq_config",
    "lora_ga_config",
    "megatron_config",
    "runtime_config",
    "velora_config",
];
/// The ways to initialise an adapter that leave the base model's weights as they are.
const PLAIN_INITS: [&str; 4] = ["gaussian", "eva", "orthogonal", "mica"];

#[derive(Deserialize)]
struct Fields {
    base_model_name_or_path: Option<String>,
    revision: Option<String>,
    r: Option<f64>,
    lora_alpha: Option<f64>,
    use_rslora: Option<bool>,
    rank_pattern: Option<Map<String, Value>>,
    alpha_pattern: Option<Map<String, Value>>,
    target_parameters: Option<Vec<String>>,
}

pub struct AdapterConfig {
    /// The model that it was trained on: a Hub id, or a path on the trainer's machine.
    pub base: Option<String>,
    pub base_revision: Option<String>,
    /// The weights outside any linear layer that it changes, such as a stack of experts.
    pub target_parameters: Vec<String>,
    ranks: ByLayer,
    alphas: ByLayer,
    rank_stabilised: bool,
}

/// A setting, and its exceptions. The first pattern that matches a layer's name wins.
struct ByLayer {
    usual: f64,
    patterns: Vec<(Regex, f64)>,
}

impl ByLayer {
    fn new(usual: Option<f64>, field: &str, patterns: Option<Map<String, Value>>) -> Result<Self> {
        let pattern = |(key, value): (String, Value)| {
            let regex = Regex::new(&format!(r"^(.*\.)?({key})$")).ok();
            regex.zip(value.as_f64()).with_context(|| {
                format!(
                    "`{field}` has {key:?}: {value}, which is not a plain regular expression with a number"
                )
            })
        };
        // PEFT's default for both.
        Ok(Self {
            usual: usual.unwrap_or(8.0),
            patterns: patterns.into_iter().flatten().map(pattern).collect::<Result<_>>()?,
        })
    }

    fn of(&self, layer: &str) -> f64 {
        self.patterns
            .iter()
            .find(|(pattern, _)| pattern.is_match(layer))
            .map_or(self.usual, |(_, value)| *value)
    }
}

impl AdapterConfig {
    pub fn rank(&self, layer: &str) -> usize {
        self.ranks.of(layer) as usize
    }

    /// What the product of a layer's two factors is multiplied by.
    pub fn scale(&self, layer: &str) -> f32 {
        let rank = self.ranks.of(layer);
        (self.alphas.of(layer) / if self.rank_stabilised { rank.sqrt() } else { rank }) as f32
    }
}

impl ModelFolder<'_> {
    /// Whether it holds an adapter and no whole model.
    pub fn is_adapter(self) -> bool {
        self.has(ADAPTER_CONFIG) && !(self.has_config() && self.require_weights("").is_ok())
    }

    pub fn adapter_config(self) -> Result<AdapterConfig> {
        ensure!(
            self.has(ADAPTER_CONFIG),
            "it has no {ADAPTER_CONFIG}, so it is not an adapter in PEFT's format"
        );
        let settings = self.typed(ADAPTER_CONFIG)?;
        refuse_variants(&settings)?;
        let fields: Fields = self.typed_value(ADAPTER_CONFIG, settings.into())?;
        Ok(AdapterConfig {
            base: fields.base_model_name_or_path.filter(|name| !name.is_empty()),
            base_revision: fields.revision,
            target_parameters: fields.target_parameters.unwrap_or_default(),
            ranks: ByLayer::new(fields.r, "rank_pattern", fields.rank_pattern)?,
            alphas: ByLayer::new(fields.lora_alpha, "alpha_pattern", fields.alpha_pattern)?,
            rank_stabilised: fields.use_rslora == Some(true),
        })
    }

    pub fn adapter_weights(self) -> Result<PathBuf> {
        ensure!(
            self.has(ADAPTER_WEIGHTS),
            "it has no {ADAPTER_WEIGHTS}; convert a .bin file with PEFT's save_pretrained"
        );
        Ok(self.join(ADAPTER_WEIGHTS))
    }
}

fn refuse_variants(config: &Map<String, Value>) -> Result<()> {
    const ADVICE: &str = "merge the adapter into its base model, and serve that";
    let text = |name| config.get(name).and_then(Value::as_str);
    let kind = text("peft_type").with_context(|| format!("{ADAPTER_CONFIG} has no `peft_type`"))?;
    ensure!(
        kind.eq_ignore_ascii_case("lora"),
        "`peft_type` is {kind:?}, and only LORA is supported; {ADVICE}"
    );
    if let Some(bias) = text("bias").filter(|bias| *bias != "none") {
        bail!("`bias: {bias:?}` (trained biases) is not supported; {ADVICE}");
    }
    if let Some(init) = text("init_lora_weights").filter(|init| !PLAIN_INITS.contains(&&*init.to_lowercase()))
    {
        bail!(
            "`init_lora_weights: {init:?}` changes the base model's weights; convert it to plain LoRA, or {ADVICE}"
        );
    }
    let is_on = |value: &Value| !["null", "false", "[]", "{}"].contains(&value.to_string().as_str());
    for (name, _) in config.iter().filter(|(name, value)| is_on(value) && !HARMLESS.contains(&name.as_str()))
    {
        let is_variant = name.starts_with("use_") || name.ends_with("_config");
        let known = UNSUPPORTED.iter().find(|(known, _)| known == name).map(|(_, meaning)| *meaning);
        if let Some(meaning) = known.or(is_variant.then_some("a variant of LoRA")) {
            bail!("`{}` ({meaning}) is not supported; {ADVICE}", name.escape_debug());
        }
    }
    Ok(())
}
