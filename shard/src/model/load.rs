//! Finds the decoder's weights under the names that checkpoints use, and loads one rank's slice of them.

use std::ops::Range;

use anyhow::{Context, Result};
use candle_core::Tensor;

use super::{Decoder, Experts, FeedForward, Layer, Mlp, Norms};
use crate::config::{Config, LayerConfig, NormPlacement, Routing};
use crate::elements;
use crate::ops::{QkNorm, Quantization};
use crate::split::Split;
use crate::weights::{Checkpoint, Loader, Part, Slice};

/// Where checkpoints keep the decoder: alone, or beside a vision tower in an older or a newer layout.
const PREFIXES: [&str; 6] =
    ["model.", "model.text_model.", "model.language_model.", "language_model.model.", "language_model.", ""];
const HEADS: [&str; 2] = ["lm_head.weight", "language_model.lm_head.weight"];

/// The names of an MLP's gate, up and down layers.
const MLP: [&str; 3] = ["gate_proj", "up_proj", "down_proj"];
const MIXTRAL_MLP: [&str; 3] = ["w1", "w3", "w2"];

struct Builder<'a> {
    loader: &'a Loader<'a>,
    config: &'a Config,
    split: Split,
}

impl Decoder {
    pub fn load(loader: &Loader, config: Config, split: Split) -> Result<Self> {
        let prefix = prefix(loader.checkpoint)?;
        let builder = Builder { loader, config: &config, split };

        let vocabulary = split.share(config.vocab_size);
        let table = |name: &str| -> Result<Slice> {
            let whole = loader.checkpoint.matrix(name, config.vocab_size, config.hidden_size)?;
            Ok(whole.rows(vocabulary.clone()))
        };
        let embeddings = table(&format!("{prefix}embed_tokens.weight"))?;
        // As in transformers, a stored head that differs from the embeddings overrides `tie_word_embeddings`.
        let head = match HEADS.iter().find(|name| loader.contains(name)) {
            None if config.tied_embeddings => None,
            Some(name) if config.tied_embeddings && table(name)?.same_values(embeddings)? => None,
            name => Some(table(name.unwrap_or(&HEADS[0]))?),
        };
        // The embeddings and the head keep 8 bits: there, 4 cost the most accuracy and save the least.
        let quantization =
            if loader.quantization == Quantization::Q4 { Quantization::Q8 } else { loader.quantization };
        let tables = Loader { quantization, ..*loader };

        let layer = |(index, layer)| builder.layer(&format!("{prefix}layers.{index}"), layer);
        let layers = config.layers.iter().enumerate().map(layer).collect::<Result<_>>()?;
        // Only rank 0 warns, since the others skip the biases that it alone adds.
        if let (0, unused @ [first, ..]) = (split.rank, &unused_in_layers(loader.checkpoint, prefix)[..]) {
            tracing::warn!(
                "config.json has no use for {} of the decoder's tensors, such as `{first}`. \
                 They are left out, so answers may be wrong.",
                unused.len()
            );
        }
        Ok(Self {
            stored: elements::dtype(embeddings.element),
            embeddings: tables.pack(&[embeddings], None)?,
            head: head.map(|head| tables.pack(&[head], None)).transpose()?,
            layers,
            norm: builder.norm(&format!("{prefix}norm"), config.hidden_size)?,
            heads: split.heads(config.heads, config.kv_heads),
            vocabulary,
            config,
        })
    }
}

fn prefix(checkpoint: &Checkpoint) -> Result<&'static str> {
    let holds_decoder = |prefix: &&str| checkpoint.contains(&format!("{prefix}embed_tokens.weight"));
    PREFIXES.into_iter().find(holds_decoder).context("the weights lack `model.embed_tokens.weight`")
}

/// Older checkpoints store the rope's frequencies, which follow from the config.
fn unused_in_layers<'a>(checkpoint: &'a Checkpoint, prefix: &str) -> Vec<&'a str> {
    let layers = format!("{prefix}layers.");
    let mut names = Vec::from_iter(checkpoint.unused());
    names.retain(|name| name.starts_with(&layers) && !name.contains(".rotary_emb."));
    names.sort_unstable();
    names
}

impl Builder<'_> {
    fn layer(&self, path: &str, layer: &LayerConfig) -> Result<Layer> {
        let Self { loader, config, .. } = *self;
        let (hidden, heads) = (config.hidden_size, self.split.heads(config.heads, config.kv_heads));
        let norm = |name: &str| self.norm(&format!("{path}.{name}"), hidden);
        let norms = |before, after: Option<&str>| -> Result<Norms> {
            Ok(Norms { before: norm(before)?, after: after.map(norm).transpose()? })
        };
        let (attention_norms, mlp_norms) = match config.norms {
            NormPlacement::Pre => (norms("input_layernorm", None)?, norms("post_attention_layernorm", None)?),
            NormPlacement::Sandwich => (
                norms("input_layernorm", Some("post_attention_layernorm"))?,
                norms("pre_feedforward_layernorm", Some("post_feedforward_layernorm"))?,
            ),
        };
        let head_norm = |name: &str| self.norm(&format!("{path}.self_attn.{name}"), config.head_dim);
        let qk_norm = || -> Result<QkNorm> {
            Ok(QkNorm { query: head_norm("q_norm")?, key: head_norm("k_norm")?, eps: config.norm_eps })
        };

        let values = |heads: &Range<usize>| heads.start * config.head_dim..heads.end * config.head_dim;
        let queries = (config.heads * config.head_dim, values(&heads.query));
        let keys = (config.kv_heads * config.head_dim, values(&heads.kv));
        let qkv = [("q_proj", queries.clone()), ("k_proj", keys.clone()), ("v_proj", keys)];
        let qkv = self.parts(&format!("{path}.self_attn"), "qkv_proj", qkv);
        let output = format!("{path}.self_attn.o_proj");
        let adds_bias = config.output_bias && self.split.rank == 0;
        Ok(Layer {
            attention_norms,
            qkv: loader.column_parallel(&qkv, hidden, config.qkv_bias)?,
            qk_norm: config.qk_norm.then(qk_norm).transpose()?,
            output: loader.row_parallel(&output, hidden, queries, adds_bias)?,
            mlp_norms,
            feed_forward: match layer.routing {
                None => FeedForward::Dense(self.mlp(&format!("{path}.mlp"), MLP, layer.mlp_width)?),
                Some(routing) => FeedForward::Routed(self.experts(path, routing, layer.mlp_width)?),
            },
        })
    }

    fn norm(&self, path: &str, width: usize) -> Result<Tensor> {
        let mut weights = self.loader.values(&format!("{path}.weight"), width)?;
        if self.config.norms == NormPlacement::Sandwich {
            weights.iter_mut().for_each(|weight| *weight += 1.0);
        }
        self.loader.ops.tensor(weights, &[width])
    }

    fn mlp(&self, path: &str, [gate, up, down]: [&str; 3], width: usize) -> Result<Mlp> {
        let Self { loader, config, split } = *self;
        let (share, hidden, biased) = ((width, split.share(width)), config.hidden_size, config.mlp_bias);
        let gate_up = self.parts(path, "gate_up_proj", [(gate, share.clone()), (up, share.clone())]);
        let down = format!("{path}.{down}");
        Ok(Mlp {
            gate_up: loader.column_parallel(&gate_up, hidden, biased)?,
            down: loader.row_parallel(&down, hidden, share, biased && split.rank == 0)?,
        })
    }

    fn experts(&self, layer: &str, routing: Routing, width: usize) -> Result<Experts> {
        let mixtral = self.loader.contains(&format!("{layer}.block_sparse_moe.gate.weight"));
        let path = format!("{layer}.{}", if mixtral { "block_sparse_moe" } else { "mlp" });
        let stacked = self.loader.contains(&format!("{path}.experts.gate_up_proj"));
        let numbered = self.loader.contains(&format!("{path}.experts.0.w1.weight"));
        let names = if numbered { MIXTRAL_MLP } else { MLP };
        let expert = |index| match stacked {
            true => self.stacked_expert(&format!("{path}.experts"), index, routing.experts, width),
            false => self.mlp(&format!("{path}.experts.{index}"), names, width),
        };
        Ok(Experts {
            routing,
            router: self.loader.linear(&format!("{path}.gate"), routing.experts, self.config.hidden_size)?,
            experts: (0..routing.experts).map(expert).collect::<Result<_>>()?,
        })
    }

    /// From the layout that has all of a layer's experts in two tensors.
    fn stacked_expert(&self, path: &str, index: usize, experts: usize, width: usize) -> Result<Mlp> {
        let (checkpoint, hidden, share) =
            (self.loader.checkpoint, self.config.hidden_size, self.split.share(width));
        let gate_up = checkpoint.matrix(&format!("{path}.gate_up_proj"), experts * 2 * width, hidden)?;
        let gate_up = [0, 1].map(|half| gate_up.rows(shifted(&share, (2 * index + half) * width)));
        let down = checkpoint.matrix(&format!("{path}.down_proj"), experts * hidden, width)?;
        let down = down.rows(index * hidden..(index + 1) * hidden).columns(share);
        Ok(Mlp { gate_up: self.loader.pack(&gate_up, None)?, down: self.loader.pack(&[down], None)? })
    }

    /// Where this rank's rows of several layers are, whether they are stored apart or as one named `fused`.
    fn parts<const N: usize>(
        &self,
        path: &str,
        fused: &str,
        layers: [(&str, (usize, Range<usize>)); N],
    ) -> [Part; N] {
        let is_fused = self.loader.contains(&format!("{path}.{fused}.weight"));
        let (total, mut end) = (layers.iter().map(|(_, (outputs, _))| outputs).sum(), 0);
        layers.map(|(name, (outputs, rows))| {
            if !is_fused {
                return Part { layer: format!("{path}.{name}"), outputs, rows };
            }
            end += outputs;
            Part { layer: format!("{path}.{fused}"), outputs: total, rows: shifted(&rows, end - outputs) }
        })
    }
}

fn shifted(range: &Range<usize>, by: usize) -> Range<usize> {
    range.start + by..range.end + by
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use serde_json::Value;

    use super::*;
    use crate::config;
    use crate::ops::tuned::Tuned;

    fn first_unused(model: &str, edit: impl Fn(&mut Value)) -> Option<String> {
        let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../integration-tests/fixtures").join(model);
        let mut json: Value = tengen_model::ModelFolder(&folder).config().unwrap();
        edit(&mut json);
        let (checkpoint, ops) = (
            Checkpoint::open(tengen_model::ModelFolder(&folder).weights("").unwrap()).unwrap(),
            Tuned::new(1),
        );
        let loader =
            Loader { checkpoint: &checkpoint, ops: &ops, element: None, quantization: Quantization::None };
        let split = Split { rank: 0, world_size: 2 };
        Decoder::load(&loader, config::tests::parse(json), split).unwrap();
        unused_in_layers(&checkpoint, prefix(&checkpoint).unwrap()).first().map(ToString::to_string)
    }

    #[test]
    fn weights_that_the_config_leaves_out_are_noticed() {
        for model in ["llama3", "gemma3", "phi3", "mixtral", "qwen3-moe-stacked", "llava-mistral", "smolvlm"]
        {
            assert_eq!(first_unused(&format!("tiny-{model}"), |_| {}), None, "{model}");
        }
        let as_llama = first_unused("tiny-qwen2", |json| json["model_type"] = "llama".into());
        assert_eq!(as_llama.as_deref(), Some("model.layers.0.self_attn.k_proj.bias"));
        let shallow = first_unused("tiny-llama", |json| json["num_hidden_layers"] = 1.into());
        assert_eq!(shallow.as_deref(), Some("model.layers.1.input_layernorm.weight"));
    }
}
