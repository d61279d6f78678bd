//! Shows a GGUF's tensors as transformers has them, undoing what converters do.

mod blocks;
mod names;

use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use tengen_kernels::Element;
use tengen_model::{Gguf, GgufFile, TensorType};

use self::blocks::Blocks;
use super::array::Array;
use super::checkpoint::{Checkpoint, Source, Stored, View};
use crate::config::{AttentionConfig, Config, MixerConfig, NormPlacement, RecurrentConfig, ScanConfig};
use crate::ops::{Rule, ScanShape};

/// In these, the two values that rotate together are neighbours in each query and key head.
const PAIRED: [&str; 6] = ["llama", "granite", "granitemoe", "granitehybrid", "smollm3", "mistral3"];
/// In these, value heads are ordered by their place in their group, and then by group.
const TILED: [&str; 2] = ["qwen35", "qwen35moe"];
/// Far above any published model. Each takes a name of its own, however few bytes it has.
const MAX_EXPERT_TENSORS: usize = 1 << 20;

pub fn open(gguf: &Gguf, config: &Config) -> Result<Checkpoint> {
    let experts =
        config.layers.iter().filter_map(|layer| layer.feed_forward.routing).map(|routing| routing.experts);
    ensure!(3 * experts.sum::<usize>() <= MAX_EXPERT_TENSORS, "it claims more experts than any model has");
    let mut checkpoint = Checkpoint::default();
    let mut insert = |name: String, mut stored: Stored| {
        if name.ends_with("A_log") {
            stored.restore = Some(|decay| (-decay).ln());
        } else if config.norms_add_one
            && name.ends_with("norm.weight")
            && !name.ends_with("linear_attn.norm.weight")
        {
            stored.restore = Some(|weight| weight - 1.0);
        }
        checkpoint.insert(name, stored);
    };
    for part in &gguf.parts {
        for (name, stored) in tensors(part)? {
            let Some((index, own)) = names::in_layer("blk.", name) else {
                insert(names::of_model(name), stored);
                continue;
            };
            // Later layers predict further tokens, and are not run.
            if index < config.layers.len() {
                let layer = Layer { architecture: &gguf.architecture, config, index };
                let restored =
                    layer.restore(names::usual(own), stored).with_context(|| format!("`{name}`"))?;
                restored
                    .into_iter()
                    .for_each(|(own, stored)| insert(format!("model.layers.{index}.{own}"), stored));
            }
        }
    }
    if let Some(tower) = gguf.tower()? {
        let mlp = tower.mlp_names();
        tensors(&tower.file)?
            .for_each(|(name, stored)| checkpoint.insert(names::of_tower(name, mlp), stored));
    }
    Ok(checkpoint)
}

fn tensors(part: &GgufFile) -> Result<impl Iterator<Item = (&str, Stored)>> {
    let file = Rc::new(part.file().try_clone()?);
    Ok(part.tensors.iter().map(move |tensor| {
        let array = Array { file: file.clone(), offset: tensor.offset, bytes: tensor.bytes as usize };
        let mut shape = tensor.shape.clone();
        let source = match tensor.kind {
            TensorType::F32 => Source::Floats(array, Element::F32),
            TensorType::F16 => Source::Floats(array, Element::F16),
            TensorType::BF16 => Source::Floats(array, Element::Bf16),
            kind => {
                // A list of blocks is one row.
                shape.splice(..0, (shape.len() == 1).then_some(1));
                Source::Coded(Rc::new(Blocks { bytes: array, kind, columns: shape[shape.len() - 1] }))
            }
        };
        (tensor.name.as_str(), Stored::new(source, shape))
    }))
}

struct Layer<'a> {
    architecture: &'a str,
    config: &'a Config,
    index: usize,
}

type Named = Vec<(String, Stored)>;

impl Layer<'_> {
    /// The tensors that a stored one stands for.
    fn restore(&self, name: &str, stored: Stored) -> Result<Named> {
        let (stem, ending) = name.rsplit_once('.').unwrap_or((name, ""));
        if let Some(kind) = stem.strip_prefix("ffn_").and_then(|stem| stem.strip_suffix("_exps"))
            && let Some(routing) =
                self.config.layers[self.index].feed_forward.routing.filter(|_| ending != "scale")
        {
            let stack = if ending == "bias" { stored.flattened()? } else { stored };
            let name = |(expert, stored)| (format!("mlp.experts.{expert}.{kind}_proj.{ending}"), stored);
            return Ok(stack.unstacked(routing.experts, (0, 1))?.enumerate().map(name).collect());
        }
        let restored = match self.config.layers[self.index].mixer {
            MixerConfig::Attention(attention) if PAIRED.contains(&self.architecture) => {
                unpaired(stem, stored, attention)?
            }
            MixerConfig::Recurrent(RecurrentConfig {
                scan: Some(ScanConfig { rule: Rule::Delta, shape }),
                ..
            }) => {
                let parts =
                    DeltaNet { shape, tiled: TILED.contains(&self.architecture) }.restore(name, stored)?;
                let own = [("attn_qkv", "linear_attn.in_proj_qkv"), ("ssm_in", "linear_attn.in_proj_qkvz")];
                let name = |(name, stored)| (names::of_layer(name, &own, "linear_attn"), stored);
                return Ok(parts.into_iter().map(name).collect());
            }
            _ => stored,
        };
        let own: &[_] = match self.architecture {
            "phi3" => &[("ffn_up", "mlp.gate_up_proj")],
            _ if self.config.norms == NormPlacement::Sandwich => &[("ffn_norm", "pre_feedforward_layernorm")],
            _ => &[],
        };
        Ok(vec![(names::of_layer(name, own, "mamba"), restored)])
    }
}

/// A tensor of `count` rows, of which `row` gives the stored place of each of the first `wanted`.
fn reordered(stored: &Stored, count: usize, wanted: usize, row: impl Fn(usize) -> usize) -> Result<Stored> {
    ensure!(
        stored.matrix().0 == count,
        "it has the shape {:?}, but the metadata implies {count} rows",
        stored.shape
    );
    Ok(stored.viewed(wanted, View { rows: Some((0..wanted).map(row).collect()), ..View::WHOLE }))
}

fn unpaired(
    stem: &str,
    stored: Stored,
    AttentionConfig { heads, kv_heads, head_dim, .. }: AttentionConfig,
) -> Result<Stored> {
    let (rotated, others) = match stem {
        "attn_q" => (heads, 0),
        "attn_k" => (kv_heads, 0),
        "attn_qkv" => (heads + kv_heads, kv_heads),
        _ => return Ok(stored),
    };
    ensure!(head_dim.is_multiple_of(2), "its heads of {head_dim} values are not made of pairs");
    let (count, half) = ((rotated + others) * head_dim, head_dim / 2);
    reordered(&stored, count, count, |row| match (row / head_dim, row % head_dim) {
        (head, at) if head < rotated => head * head_dim + at % half * 2 + at / half,
        _ => row,
    })
}

struct DeltaNet {
    shape: ScanShape,
    tiled: bool,
}

impl DeltaNet {
    /// Where a row is stored, among those of all value heads, which have `size` each.
    fn place(&self, row: usize, size: usize) -> usize {
        let (head, group) = (row / size, self.shape.value_heads / self.shape.key_heads);
        if self.tiled {
            (head % group * self.shape.key_heads + head / group) * size + row % size
        } else {
            row
        }
    }

    /// Gives its parts, still under GGUF's names.
    fn restore<'a>(&self, name: &'a str, stored: Stored) -> Result<Vec<(&'a str, Stored)>> {
        let ScanShape { value_heads: heads, value_dim, .. } = self.shape;
        let (channels, values) = (self.shape.channels(), heads * value_dim);
        let keys = channels - values;
        let qkv = |count| {
            let row =
                |row: usize| row.checked_sub(keys).map_or(row, |value| keys + self.place(value, value_dim));
            reordered(&stored, count, channels, row)
        };
        let by_head = |count, first: usize, size| {
            reordered(&stored, count, heads * size, |row| first + self.place(row, size))
        };
        Ok(match name {
            "attn_qkv.weight" | "ssm_conv1d.weight" => vec![(name, qkv(channels)?)],
            "attn_gate.weight" => vec![(name, by_head(values, 0, value_dim)?)],
            "ssm_a" | "ssm_dt.bias" | "ssm_alpha.weight" | "ssm_beta.weight" => {
                vec![(name, by_head(heads, 0, 1)?)]
            }
            "attn_qkv_gate.weight" => vec![
                ("attn_qkv.weight", qkv(channels + values)?),
                ("attn_gate.weight", by_head(channels + values, channels, value_dim)?),
            ],
            "ssm_beta_alpha.weight" => {
                vec![
                    ("ssm_beta.weight", by_head(2 * heads, 0, 1)?),
                    ("ssm_alpha.weight", by_head(2 * heads, heads, 1)?),
                ]
            }
            "ssm_out.weight" if self.tiled => {
                let (rows, columns) = stored.matrix();
                ensure!(
                    columns == values,
                    "it has the shape {:?}, but the metadata implies {values} columns",
                    stored.shape
                );
                let columns = Some((0..values).map(|column| self.place(column, value_dim)).collect());
                vec![(name, stored.viewed(rows, View { columns, ..View::WHOLE }))]
            }
            _ => vec![(name, stored)],
        })
    }
}
