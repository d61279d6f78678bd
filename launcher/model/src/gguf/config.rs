//! Writes a GGUF's metadata as a config.json. Where llama.cpp goes by which tensors there are, so does this.

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use super::{Gguf, TensorType, aliases, types};

/// Each architecture, and the `model_type` that it is unless its tensors say otherwise.
const ARCHITECTURES: [(&str, &str); 18] = [
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen3moe", "qwen3_moe"),
    ("qwen3next", "qwen3_next"),
    ("qwen35", "qwen3_5_text"),
    ("qwen35moe", "qwen3_5_moe_text"),
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("phi3", "phi3"),
    ("granite", "granite"),
    ("granitemoe", "granitemoe"),
    ("granitehybrid", "granitemoehybrid"),
    ("gpt-oss", "gpt_oss"),
    ("lfm2", "lfm2"),
    ("smollm3", "smollm3"),
    ("mistral3", "ministral3"),
    ("deepseek2", "deepseek_v3"),
];

/// Keys that are a field as they stand. A family ignores the fields of others.
const FIELDS: [(&str, &str); 18] = [
    ("context_length", "max_position_embeddings"),
    ("attention.causal", "is_causal"),
    ("attention.sliding_window", "sliding_window"),
    ("attention.q_lora_rank", "q_lora_rank"),
    ("attention.kv_lora_rank", "kv_lora_rank"),
    ("attention.shared_kv_layers", "num_kv_shared_layers"),
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("final_logit_softcapping", "final_logit_softcapping"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
    ("embedding_length_per_layer_input", "hidden_size_per_layer_input"),
    ("expert_used_count", "num_experts_per_tok"),
    ("expert_shared_count", "n_shared_experts"),
    ("ssm.conv_kernel", "linear_conv_kernel_dim"),
    ("ssm.conv_kernel", "mamba_d_conv"),
    ("shortconv.l_cache", "conv_L_cache"),
];

const ROPE_FIELDS: [(&str, &str); 8] = [
    ("rope.scaling.factor", "factor"),
    ("rope.scaling.original_context_length", "original_max_position_embeddings"),
    ("rope.scaling.yarn_beta_fast", "beta_fast"),
    ("rope.scaling.yarn_beta_slow", "beta_slow"),
    ("rope.scaling.yarn_truncate", "truncate"),
    ("rope.scaling.yarn_attn_factor", "attention_factor"),
    ("rope.scaling.attn_factor", "attention_factor"),
    ("attention.temperature_scale", "llama_4_scaling_beta"),
];

/// These are read one by one, or are about pictures' positions, or repeat what others say.
const OTHER_ROPE_KEYS: [&str; 11] = [
    "rope.freq_base",
    "rope.dimension_count",
    "rope.dimension_count_swa",
    "rope.scaling.type",
    "rope.scaling.finetuned",
    "rope.scaling.mscale",
    "rope.scaling.yarn_log_multiplier",
    "rope.dimension_sections",
    "rope.section_order",
    "rope.mrope_section",
    "rope.mrope_interleaved",
];

const MAX_LAYERS: u64 = 4096;

/// The decoder's part of the metadata.
struct Decoder<'a> {
    gguf: &'a Gguf,
    layers: usize,
    hidden: u64,
    heads: u64,
    head_dim: u64,
}

pub(super) fn extend(object: &mut Value, more: Value) {
    if let (Value::Object(object), Value::Object(more)) = (object, more) {
        object.extend(more);
    }
}

/// A share that gives `part` again when it is multiplied by `whole` and rounded down.
fn share(part: u64, whole: u64) -> f64 {
    (part as f64 + 0.25) / whole as f64
}

impl Gguf {
    pub(super) fn config(&self) -> Result<Value> {
        let Some((_, model_type)) = ARCHITECTURES.iter().find(|(name, _)| *name == self.architecture) else {
            let names = ARCHITECTURES.map(|(name, _)| name).join(", ");
            bail!("the architecture `{}` is not supported, only {names}", self.architecture);
        };
        if let Some(key) = self.header().keys().filter(|key| key.contains("hadamard")).min() {
            bail!("`{key}` is not implemented");
        }
        let decoder = Decoder::of(self)?;
        let is_early = match self.prefix.as_str() {
            "qwen35" | "qwen35moe" => self.setting("ssm.v_head_reordered")? == false,
            "gptoss" => decoder.has("ffn_gate_up_exps.weight"),
            _ => false,
        };
        ensure!(!is_early, "an early version of Ollama's converter laid out its tensors; take a newer file");
        let mut config = decoder.common(model_type)?;
        let own = decoder.particular(&config)?;
        extend(&mut config, own);
        let mut config = self.tower()?.map(|tower| tower.wrap(&config)).transpose()?.unwrap_or(config);
        extend(
            &mut config,
            json!({"gguf_architecture": self.architecture, "quantization_config": self.quantization()?}),
        );
        Ok(config)
    }

    /// Its name, and the bits that a weight takes on average. It is null for a file of floats.
    fn quantization(&self) -> Result<Value> {
        let tensors = || self.parts.iter().flat_map(|part| &part.tensors);
        let weights = |kind: Option<TensorType>| -> f64 {
            let chosen = tensors().filter(|tensor| kind.is_none_or(|kind| tensor.kind == kind));
            chosen.map(|tensor| tensor.shape.iter().product::<usize>() as f64).sum()
        };
        let mut kinds = Vec::from_iter(tensors().map(|tensor| tensor.kind).filter(|kind| kind.block().0 > 1));
        kinds.sort_by_key(|kind| *kind as u8);
        kinds.dedup();
        let Some(commonest) = kinds.into_iter().max_by_key(|kind| weights(Some(*kind)) as u64) else {
            return Ok(Value::Null);
        };
        let recipe = self.header().integer("general.file_type")?.and_then(types::recipe);
        let bits = 8.0 * tensors().map(|tensor| tensor.bytes as f64).sum::<f64>() / weights(None);
        Ok(
            json!({"quant_method": "gguf", "name": recipe.map_or(format!("{commonest:?}"), String::from), "bits": bits}),
        )
    }

    /// The keys about rope that may change answers, and that nothing here reads.
    pub fn unread_rope_keys(&self) -> Vec<&str> {
        let is_read = |key: &str| {
            let mut copied = FIELDS.iter().chain(&ROPE_FIELDS);
            copied.any(|(name, _)| *name == key) || OTHER_ROPE_KEYS.contains(&key) || aliases::is_alias(key)
        };
        let own = self.header().keys().filter_map(|key| key.strip_prefix(&self.prefix)?.strip_prefix('.'));
        let mut keys = Vec::from_iter(own.filter(|key| key.starts_with("rope.") && !is_read(key)));
        keys.sort();
        keys
    }

    /// A number above 0. If each layer has its own, the first such.
    pub(super) fn size(&self, key: &str) -> Result<Option<u64>> {
        let value = self.setting(key)?;
        let mut items = value.as_array().map_or(std::slice::from_ref(&value), Vec::as_slice).iter();
        let size = |item: &Value| item.as_u64().filter(|size| *size <= u32::MAX.into());
        let found = items.find(|item| !item.is_null() && size(item) != Some(0));
        let wrong = || format!("`{}.{key}` is not a size", self.prefix);
        found.map(|item| size(item).with_context(wrong)).transpose()
    }

    fn required(&self, key: &str) -> Result<u64> {
        self.size(key)?.with_context(|| format!("it has no `{}.{key}` above 0", self.prefix))
    }
}

impl<'a> Decoder<'a> {
    fn of(gguf: &'a Gguf) -> Result<Self> {
        let layers =
            gguf.required("block_count")?.saturating_sub(gguf.size("nextn_predict_layers")?.unwrap_or(0));
        ensure!(
            (1..=MAX_LAYERS).contains(&layers),
            "it claims {layers} layers, and 1 to {MAX_LAYERS} are allowed"
        );
        let (hidden, heads) = (gguf.required("embedding_length")?, gguf.required("attention.head_count")?);
        let head_dim = gguf.size("attention.key_length")?.unwrap_or(hidden / heads);
        Ok(Self { gguf, layers: layers as usize, hidden, heads, head_dim })
    }

    fn has_in(&self, layer: usize, name: &str) -> bool {
        self.gguf.tensor(&format!("blk.{layer}.{name}")).is_some()
    }

    fn has(&self, name: &str) -> bool {
        (0..self.layers).any(|layer| self.has_in(layer, name))
    }

    /// The inputs of a matrix, in each layer that has it.
    fn widths(&self, name: &str) -> impl Iterator<Item = usize> {
        (0..self.layers).filter_map(move |layer| {
            self.gguf.tensor(&format!("blk.{layer}.{name}.weight"))?.shape.last().copied()
        })
    }

    fn rows(&self, name: &str) -> Option<usize> {
        self.gguf.tensor(name)?.shape.first().copied()
    }

    fn each_layer(&self, item: impl Fn(usize) -> Value) -> Value {
        (0..self.layers).map(item).collect()
    }

    /// `kind` for the layers that have the tensor `name`.
    fn layer_types(&self, name: &str, kind: &str) -> Value {
        self.each_layer(|layer| if self.has_in(layer, name) { kind } else { "full_attention" }.into())
    }

    /// Whether each layer has a window. The file lists them, or gives the period of those that do not.
    fn windows(&self, default_period: u64) -> Result<Vec<bool>> {
        let (pattern, on) = (
            self.gguf.setting("attention.sliding_window_pattern")?,
            self.gguf.size("attention.sliding_window")?.is_some(),
        );
        let period = pattern.as_u64().unwrap_or(default_period);
        let slides = |layer: usize| match pattern.get(layer) {
            Some(listed) => *listed == true || *listed == 1,
            None => !(layer as u64 + 1).is_multiple_of(period),
        };
        Ok((0..self.layers).map(|layer| on && slides(layer)).collect())
    }

    fn window_types(&self, default_period: u64) -> Result<Value> {
        let kind = |slides| if slides { "sliding_attention" } else { "full_attention" };
        Ok(self.windows(default_period)?.into_iter().map(kind).collect())
    }

    fn copy(&self, fields: &[(&str, &str)], object: &mut Value) -> Result<()> {
        for (key, field) in fields {
            match self.gguf.setting(key)? {
                Value::Null => {}
                // To llama.cpp, a factor of 0 is one that is not used.
                zero if zero.is_f64() && zero == 0.0 => {}
                value => object[field] = value,
            }
        }
        Ok(())
    }

    fn common(&self, model_type: &str) -> Result<Value> {
        let (gguf, expert_width) = (self.gguf, self.widths("ffn_down_exps").next());
        let embeddings = gguf.tensor("token_embd.weight").context("it has no `token_embd.weight`")?;
        let mut config = json!({
            "model_type": model_type,
            "vocab_size": embeddings.shape.first(),
            "hidden_size": self.hidden,
            "intermediate_size": self.widths("ffn_down").next().or(expert_width),
            "num_hidden_layers": self.layers,
            "num_attention_heads": self.heads,
            "num_key_value_heads": gguf.size("attention.head_count_kv")?,
            "head_dim": self.head_dim,
            "sliding_window": null,
            "q_lora_rank": null,
            "hidden_size_per_layer_input": null,
            "tie_word_embeddings": gguf.tensor("output.weight").is_none(),
            "attention_bias": self.has("attn_output.bias") || self.has("attn_out.bias"),
            "mlp_bias": self.has("ffn_down.bias"),
            "num_experts": gguf.size("expert_count")?.unwrap_or(0),
            "moe_intermediate_size": expert_width,
            "shared_expert_intermediate_size": self.widths("ffn_down_shexp").next().unwrap_or(0),
            "mlp_only_layers": Vec::from_iter((0..self.layers).filter(|layer| !self.has_in(*layer, "ffn_gate_inp.weight"))),
            "norm_topk_prob": true,
            "rope_parameters": self.rope()?,
            "dtype": match embeddings.kind {
                TensorType::F16 if gguf.quantization()?.is_null() => "float16",
                TensorType::F32 if gguf.quantization()?.is_null() => "float32",
                _ => "bfloat16",
            },
        });
        self.copy(&FIELDS, &mut config)?;
        Ok(config)
    }

    fn rope(&self) -> Result<Value> {
        let (gguf, architecture) = (self.gguf, self.gguf.architecture.as_str());
        let list = |name: &str| {
            let place = gguf.places.get(&format!("{name}.weight"));
            place
                .map(|&(part, place)| gguf.parts[part].header.floats(&gguf.parts[part].tensors[place]))
                .transpose()
        };
        let mut rope = json!({
            "rope_theta": gguf.setting("rope.freq_base")?.as_f64().unwrap_or(1e4),
            "frequency_divisors": list("rope_freqs")?,
            "short_factor": list("rope_factors_short")?,
            "long_factor": list("rope_factors_long")?,
            "truncate": architecture != "gpt-oss",
        });
        self.copy(&ROPE_FIELDS, &mut rope)?;
        rope["rope_type"] = match gguf.setting("rope.scaling.type")? {
            _ if !rope["long_factor"].is_null() => "longrope".into(),
            Value::Null if !rope["factor"].is_null() => "linear".into(),
            kind if kind.is_null() || kind == "none" => "default".into(),
            kind => kind,
        };
        if let Some(weight) = gguf.setting("rope.scaling.yarn_log_multiplier")?.as_f64() {
            // DeepSeek's is stored times 0.1. The other of the two factors is not stored at all.
            let (own, all) =
                if architecture == "deepseek2" { (10.0 * weight, 10.0 * weight) } else { (1.0, weight) };
            extend(&mut rope, json!({"mscale": own, "mscale_all_dim": all}));
        }
        let rotated = gguf.size("rope.dimension_count")?.filter(|_| architecture != "deepseek2");
        if let Some(rotated) = rotated.filter(|rotated| *rotated != self.head_dim) {
            rope["partial_rotary_factor"] = share(rotated, self.head_dim).into();
        } else {
            rope["partial_rotary_factor"] = 1.into();
        }
        Ok(rope)
    }

    /// The fields that only this architecture has, or that it has in its own way.
    fn particular(&self, common: &Value) -> Result<Value> {
        let (gguf, rope) = (self.gguf, &common["rope_parameters"]);
        Ok(match gguf.architecture.as_str() {
            "llama" if common["num_experts"] != 0 => json!({"model_type": "mixtral"}),
            // Files do not hold the scale of attention. Only the 27B model, with 62 layers, has an unusual one.
            "gemma3" => json!({
                "layer_types": self.window_types(6)?,
                "query_pre_attn_scalar": if self.layers == 62 { self.hidden / self.heads } else { self.head_dim },
            }),
            "gemma4" => self.gemma4(common)?,
            "gpt-oss" => json!({"layer_types": self.window_types(2)?}),
            "phi3" => json!({"original_max_position_embeddings": rope["original_max_position_embeddings"]}),
            "granite" | "granitemoe" | "granitehybrid" => self.granite()?,
            "qwen3next" | "qwen35" | "qwen35moe" => json!({
                "layer_types": self.layer_types("ssm_conv1d.weight", "linear_attention"),
                "linear_num_key_heads": gguf.required("ssm.group_count")?,
                "linear_num_value_heads": gguf.required("ssm.time_step_rank")?,
                "linear_key_head_dim": gguf.required("ssm.state_size")?,
                "linear_value_head_dim": gguf.required("ssm.inner_size")? / gguf.required("ssm.time_step_rank")?,
            }),
            "lfm2" => {
                ensure!(
                    gguf.size("attention.sliding_window")?.is_none(),
                    "a window is not implemented for `lfm2`"
                );
                json!({
                    "layer_types": self.layer_types("shortconv.conv.weight", "conv"),
                    "conv_bias": self.has("shortconv.conv.bias"),
                    "block_auto_adjust_ff_dim": false,
                })
            }
            "smollm3" => {
                let listed = gguf.setting("attention.rope_pattern")?;
                let rotates = |layer: usize| listed[layer].as_bool().unwrap_or(layer % 4 != 3);
                json!({"no_rope_layers": self.each_layer(|layer| u8::from(rotates(layer)).into())})
            }
            "deepseek2" => self.deepseek()?,
            _ => Value::Null,
        })
    }

    fn gemma4(&self, common: &Value) -> Result<Value> {
        let (gguf, windows) = (self.gguf, self.windows(6)?);
        let (kv_heads, local_dim) =
            (gguf.setting("attention.head_count_kv")?, gguf.required("attention.key_length_swa")?);
        let own = |(layer, slides): (usize, &bool)| {
            let head_dim = if *slides { local_dim } else { self.head_dim };
            (
                layer.to_string(),
                json!({"head_dim": head_dim, "num_key_value_heads": kv_heads.get(layer).unwrap_or(&kv_heads)}),
            )
        };
        let lacks_values =
            |layer| self.has_in(layer, "attn_k.weight") && !self.has_in(layer, "attn_v.weight");
        Ok(json!({
            "layer_types": self.window_types(6)?,
            "per_layer_config": Value::from_iter(windows.iter().enumerate().map(own)),
            "attention_k_eq_v": (0..self.layers).any(lacks_values),
            "use_double_wide_mlp": self.widths("ffn_down").next() != self.widths("ffn_down").last(),
            "vocab_size_per_layer_input": self.rows("per_layer_token_embd.weight"),
            "enable_moe_block": self.has("ffn_gate_inp.weight"),
            "rope_parameters": {
                "full_attention": common["rope_parameters"],
                "sliding_attention": {"rope_theta": common["rope_local_base_freq"]},
            },
        }))
    }

    /// Converters name a model by the parts that it has, and each of ours has only some of them.
    fn granite(&self) -> Result<Value> {
        let (gguf, shared) = (self.gguf, self.widths("ffn_down_shexp").next());
        let scale = gguf.setting("attention.scale")?.as_f64().filter(|scale| *scale != 0.0);
        let mut own = json!({"attention_multiplier": scale.unwrap_or((self.head_dim as f64).powf(-0.5))});
        let (has_rope, has_mamba) =
            (gguf.setting("rope.scaling.finetuned")? != false, self.has("ssm_conv1d.weight"));
        own["model_type"] = match self.has("ffn_gate_inp.weight") {
            _ if has_mamba || shared.is_some() || !has_rope => "granitemoehybrid",
            true => "granitemoe",
            false => "granite",
        }
        .into();
        extend(
            &mut own,
            json!({
                "layer_types": self.layer_types("ssm_conv1d.weight", "linear_attention"),
                "position_embedding_type": if has_rope { "rope" } else { "nope" },
                "shared_intermediate_size": shared.or(self.widths("ffn_down").next()).unwrap_or(0),
            }),
        );
        if has_mamba {
            extend(
                &mut own,
                json!({
                    "mamba_n_heads": gguf.required("ssm.time_step_rank")?,
                    "mamba_n_groups": gguf.required("ssm.group_count")?,
                    "mamba_d_state": gguf.required("ssm.state_size")?,
                    "mamba_expand": share(gguf.required("ssm.inner_size")?, self.hidden),
                    "mamba_conv_bias": self.has("ssm_conv1d.bias"),
                    "mamba_proj_bias": self.has("ssm_in.bias"),
                }),
            );
        }
        Ok(own)
    }

    fn deepseek(&self) -> Result<Value> {
        const SOFTMAX: u64 = 1;
        let (gguf, rotated) = (self.gguf, self.gguf.required("rope.dimension_count")?);
        ensure!(
            gguf.size("expert_gating_func")? != Some(SOFTMAX) && self.has("exp_probs_b.bias"),
            "`deepseek2` is supported only with the routing of DeepSeek-V3, and not that of V2"
        );
        // Converters disagree on what the keys for these sizes mean.
        let queries = self.rows("blk.0.attn_q_b.weight").or(self.rows("blk.0.attn_q.weight"));
        let [key_dim, value_dim] =
            [queries, self.widths("attn_output").next()].map(|all| all.unwrap_or(0) as u64 / self.heads);
        Ok(json!({
            "qk_rope_head_dim": rotated,
            "qk_nope_head_dim": key_dim.saturating_sub(rotated),
            "v_head_dim": value_dim,
            "n_group": gguf.size("expert_group_count")?.unwrap_or(1),
            "topk_group": gguf.size("expert_group_used_count")?.unwrap_or(1),
            "norm_topk_prob": gguf.setting("expert_weights_norm")? == true,
            "routed_scaling_factor": gguf.setting("expert_weights_scale")?.as_f64().filter(|scale| *scale != 0.0).unwrap_or(1.0),
            "first_k_dense_replace": gguf.size("leading_dense_block_count")?.unwrap_or(0),
        }))
    }
}
