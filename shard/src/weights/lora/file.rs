//! One adapter's file: the factors that it has for each linear layer.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::rc::Rc;

use anyhow::{Context, Result, bail, ensure};
use tengen_model::{AdapterConfig, ModelFolder};

use super::names::{FUSED, HALVES, canonical, is_outside_decoder};
use super::{Region, Strided};
use crate::weights::{Checkpoint, safetensors};

const MAX_RANK: usize = 1024;
/// Beside factors, PEFT may save whole copies of these.
const VOCABULARY_LAYERS: [&str; 2] = ["lm_head", "embed_tokens"];
const WRONG_BASE: &str = "so it was trained on another base model";

pub struct Adapter {
    pub name: String,
    tensors: Checkpoint,
    pairs: Vec<Pair>,
    /// By canonical name.
    layers: HashMap<String, Layer>,
    /// The names of whole tensors that must be the base model's.
    copies: Vec<String>,
    /// The values of the latest pairs, since each stack is read for all its experts in turn.
    recent: RefCell<VecDeque<(usize, Rc<Values>)>>,
}

/// Those of `down` and of `up`.
type Values = [Vec<f32>; 2];

/// A stored `lora_A` and `lora_B`, of one layer or of a stack of experts.
struct Pair {
    module: String,
    rank: usize,
    experts: usize,
    inputs: usize,
    outputs: usize,
    scale: f32,
    used: Cell<bool>,
}

/// The part of a pair that is one layer's.
#[derive(Clone, Copy)]
struct Layer {
    pair: usize,
    expert: usize,
    outputs: Strided,
}

impl Adapter {
    /// With `interleaved`, the gate and up outputs of a stack of experts take turns.
    pub fn open(name: &str, folder: ModelFolder, interleaved: bool) -> Result<Self> {
        let (config, mut tensors) = (folder.adapter_config()?, Checkpoint::default());
        for (name, tensor) in safetensors::tensors(&[folder.adapter_weights()?])? {
            tensors.insert(name, tensor.stored());
        }
        let mut names = Vec::from_iter(tensors.tensors.keys().cloned());
        names.sort_unstable();
        let (pairs, layers, copies, recent) = Default::default();
        let mut adapter = Self { name: name.into(), tensors, pairs, layers, copies, recent };
        for name in names {
            match name.strip_suffix(".lora_A.weight").or(name.strip_suffix(".lora_B.weight")) {
                Some(module) if adapter.pairs.last().is_some_and(|pair| pair.module == module) => {}
                Some(module) => adapter.add(module, &config, interleaved)?,
                None if VOCABULARY_LAYERS.contains(&&*canonical(&name)) => adapter.copies.push(name),
                None => bail!(
                    "it has {name:?}, which is not a LoRA factor of a linear layer; merge it into its base model, and serve that"
                ),
            }
        }
        ensure!(!adapter.pairs.is_empty(), "it has no LoRA factors");
        Ok(adapter)
    }

    fn add(&mut self, module: &str, config: &AdapterConfig, interleaved: bool) -> Result<()> {
        let shape = |factor| match self
            .tensors
            .tensors
            .get(&format!("{module}.{factor}.weight"))
            .map(|stored| &stored.shape[..])
        {
            Some(&[rows, columns]) => Ok((rows, columns)),
            Some(_) => bail!("{module:?} is not a linear layer, and only those can be adapted"),
            None => bail!("{module:?} has no {factor}"),
        };
        let ((stored_rank, inputs), (outputs, other_rank)) = (shape("lora_A")?, shape("lora_B")?);
        let (mut key, mut target) =
            (canonical(module), module.trim_start_matches("base_model.model.").replace(".base_layer", ""));
        let is_stack = key.ends_with(".experts");
        if is_stack {
            // PEFT wraps the experts once for each stack, and names neither: the first is the inner one.
            let wants = |stack| config.target_parameters.iter().any(|name| name.ends_with(stack));
            let is_first = module.ends_with(".base_layer") || !wants("down_proj");
            let stack = if is_first { FUSED } else { "down_proj" };
            (key, target) = (format!("{key}.{stack}"), format!("{target}.{stack}"));
        } else if config.target_parameters.iter().any(|name| format!("{target}.weight").ends_with(name)) {
            target += ".weight";
        }
        let rank = config.rank(&target);
        ensure!(
            (1..=MAX_RANK).contains(&rank),
            "{module:?} has the rank {rank}, and ranks go from 1 to {MAX_RANK}"
        );
        let experts = if is_stack { stored_rank / rank } else { 1 };
        ensure!(
            experts > 0 && [stored_rank, other_rank] == [experts * rank; 2],
            "{module:?} has the ranks {stored_rank} and {other_rank}, but the config's `r` and `rank_pattern` give {rank}"
        );
        let (path, last) = key.split_at(key.rfind('.').map_or(0, |dot| dot + 1));
        let half = |nth| match is_stack && interleaved {
            true => Strided { first: nth, step: 2, count: outputs / 2 },
            false => Strided::from(nth * outputs / 2..(nth + 1) * outputs / 2),
        };
        let parts = if last == FUSED {
            vec![(HALVES[0], half(0)), (HALVES[1], half(1))]
        } else {
            vec![(last, (0..outputs).into())]
        };
        for expert in 0..experts {
            for &(last, outputs) in &parts {
                let key = if is_stack { format!("{path}{expert}.{last}") } else { format!("{path}{last}") };
                let earlier = self.layers.insert(key, Layer { pair: self.pairs.len(), expert, outputs });
                ensure!(earlier.is_none(), "it has two pairs of factors for {module:?}");
            }
        }
        let scale = config.scale(&target);
        ensure!(scale.is_finite(), "the `lora_alpha` of {module:?} is too large");
        self.pairs.push(Pair {
            module: module.into(),
            rank,
            experts,
            inputs,
            outputs,
            scale,
            used: false.into(),
        });
        Ok(())
    }

    /// `[rank, columns]` and `[rows, rank]`, whose product is what it adds to a region, if it adds anything.
    pub fn factors(&self, region: &Region) -> Result<Option<Values>> {
        let Some(&Layer { pair: index, expert, outputs }) = self.layers.get(&region.layer) else {
            return Ok(None);
        };
        let pair @ &Pair { rank, experts, inputs, scale, .. } = &self.pairs[index];
        pair.used.set(true);
        ensure!(
            (outputs.count, inputs) == region.shape,
            "its {:?} has {inputs} inputs and {} outputs, and the model's has {} and {}, {WRONG_BASE}",
            pair.module,
            outputs.count,
            region.shape.1,
            region.shape.0
        );
        let [down, up] = &*self.values(index)?;
        let down = down
            .chunks_exact(inputs)
            .skip(expert * rank)
            .take(rank)
            .flat_map(|row| &row[region.columns.clone()]);
        // In `lora_B` of a stack, the experts take turns.
        let row = |row| {
            up[outputs.at(region.rows.at(row)) * rank * experts + expert..].iter().step_by(experts).take(rank)
        };
        Ok(Some([
            down.copied().collect(),
            (0..region.rows.count).flat_map(row).map(|weight| weight * scale).collect(),
        ]))
    }

    fn values(&self, index: usize) -> Result<Rc<Values>> {
        let mut recent = self.recent.borrow_mut();
        if let Some((_, values)) = recent.iter().find(|(known, _)| *known == index) {
            return Ok(values.clone());
        }
        let Pair { module, rank, experts, inputs, outputs, .. } = &self.pairs[index];
        let read = |factor, width: &usize| {
            self.tensors.values(&format!("{module}.{factor}.weight"), rank * experts * width)
        };
        let values = Rc::new([read("lora_A", inputs)?, read("lora_B", outputs)?]);
        ensure!(
            values.iter().flatten().all(|weight| weight.is_finite()),
            "{module:?} has weights that are not finite"
        );
        recent.truncate(1);
        recent.push_front((index, values.clone()));
        Ok(values)
    }

    /// Once the model has loaded, refuses an adapter of which a part found no place. Gives its parameters.
    pub fn check_used(&self, base: &Checkpoint, has_tower: bool) -> Result<usize> {
        let names = HashMap::<_, _>::from_iter(base.tensors.keys().map(|name| (canonical(name), name)));
        for Pair { module, .. } in self.pairs.iter().filter(|pair| !pair.used.get()) {
            // A layer that is stored and was not loaded is never run.
            let is_idle = names.contains_key(&canonical(module)) || !has_tower && is_outside_decoder(module);
            ensure!(is_idle, "the model has no linear layer for its {module:?}, {WRONG_BASE}");
        }
        let used = || self.pairs.iter().filter(|pair| pair.used.get());
        ensure!(used().next().is_some(), "it changes no layer that is served");
        for copy in &self.copies {
            let original = names
                .get(&canonical(copy))
                .or(names.get("embed_tokens"))
                .context("the model has no embeddings")?;
            ensure!(
                self.is_copy_of(copy, base, original)?,
                "its {copy:?} is not the model's: it was trained whole or for more tokens; merge the adapter into its base model, and serve that"
            );
        }
        Ok(used().map(|pair| pair.rank * pair.experts * (pair.inputs + pair.outputs)).sum())
    }

    /// Up to the rounding of bfloat16. Of a quantized original, only the shape can be compared.
    fn is_copy_of(&self, copy: &str, base: &Checkpoint, original: &str) -> Result<bool> {
        const ROWS: usize = 1024;
        let (rows, columns) = base.tensors[original].matrix();
        let (Ok(ours), theirs) =
            (self.tensors.matrix(copy, rows, columns), base.matrix(original, rows, columns)?)
        else {
            return Ok(false);
        };
        for first in (0..rows).step_by(ROWS).filter(|_| theirs.element().is_some()) {
            let [ours, theirs] = [ours, theirs].map(|all| all.rows(first..rows.min(first + ROWS)).values());
            if ours?
                .iter()
                .zip(theirs?)
                .any(|(ours, theirs)| (ours - theirs).abs() > theirs.abs() / 128.0 + 1e-7)
            {
                return Ok(false);
            }
        }
        Ok(true)
    }
}
