//! Finds the `mmproj` file that holds a model's vision tower, and describes the tower.

use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::choice::is_projector;
use super::config::extend;
use super::header::Header;
use super::{Gguf, GgufFile, gguf_names, tower_folders};

/// A tower that we run.
pub struct Tower {
    pub file: GgufFile,
    /// Otherwise it is Idefics3's.
    pub is_llava: bool,
}

impl Gguf {
    /// Whether any tower that we run goes with this architecture.
    pub fn may_have_tower(&self) -> bool {
        self.architecture == "llama"
    }

    /// The `mmproj` file beside the model that fits it. A folder may hold other models' too.
    pub fn tower(&self) -> Result<Option<Tower>> {
        let folders = tower_folders(&self.header().path).filter(|_| self.may_have_tower());
        folders.map(|folder| self.tower_among(folder)).find_map(Result::transpose).transpose()
    }

    fn tower_among(&self, folder: &Path) -> Result<Option<Tower>> {
        let (names, mut fitting) = (gguf_names(&folder.join(".")), Vec::new());
        for name in names.iter().filter(|name| is_projector(name) && !name.contains('/')) {
            let tower = self.tower_in(&folder.join(name));
            let context = || format!("{name:?}, which lies beside it (--mmproj none leaves that out)");
            fitting.extend(tower.with_context(context)?.map(|tower| (name, tower)));
        }
        let own_name = self.header().setting("general.name")?;
        let rank = |(name, tower): &(&String, Tower)| {
            let is_named_alike = tower.file.header.setting("general.name").is_ok_and(|name| name == own_name);
            (!is_named_alike, !name.to_ascii_lowercase().contains("f16"))
        };
        Ok(fitting.into_iter().min_by_key(rank).map(|(_, tower)| tower))
    }

    /// `None` if we do not run this tower, or it is another model's.
    pub fn tower_in(&self, path: &Path) -> Result<Option<Tower>> {
        let header = Header::open(path)?;
        let is_llava = match header.setting("clip.projector_type")?.as_str() {
            Some("idefics3") => false,
            // LLaVA 1.5 has no grids.
            Some("mlp") | None if header.setting("clip.vision.image_grid_pinpoints")?.is_array() => true,
            _ => return Ok(None),
        };
        let tower = Tower { file: GgufFile { tensors: header.tensors()?, header }, is_llava };
        let outputs = tower.shape(if is_llava { "mm.2.weight" } else { "mm.model.fc.weight" }).first();
        if !self.may_have_tower()
            || outputs.map(|outputs| *outputs as u64) != self.size("embedding_length")?
        {
            return Ok(None);
        }
        let vocabulary = self.vocabulary()?;
        let fits =
            vocabulary.picture_id()?.is_some() && (is_llava || vocabulary.has("<fake_token_around_image>"));
        Ok(fits.then_some(tower))
    }
}

impl Tower {
    /// Empty if there is no such tensor.
    fn shape(&self, name: &str) -> &[usize] {
        self.file.tensors.iter().find(|tensor| tensor.name == name).map_or(&[], |tensor| &tensor.shape)
    }

    fn setting(&self, key: &str) -> Result<Value> {
        self.file.header.setting(&format!("clip.vision.{key}"))
    }

    /// The names of each MLP's first layer and its second. Older converters have them the wrong way round.
    pub fn mlp_names(&self) -> [&'static str; 2] {
        let width = self.shape("v.blk.0.ln1.weight").first();
        let swapped = match self.shape("v.blk.0.ffn_up.weight") {
            [outputs, inputs] if outputs != inputs => Some(outputs) == width,
            _ => self.is_llava,
        };
        if swapped { ["ffn_down", "ffn_up"] } else { ["ffn_up", "ffn_down"] }
    }

    /// The config of the whole model.
    pub(super) fn wrap(&self, decoder: &Value) -> Result<Value> {
        let (layers, is_clip) = (self.setting("block_count")?, !self.shape("v.class_embd").is_empty());
        let uses_gelu = self.file.header.setting("clip.use_gelu")? == true;
        let mut config = json!({
            "model_type": if self.is_llava { "llava_next" } else { "idefics3" },
            "text_config": decoder,
            "scale_factor": self.setting("projector.scale_factor")?,
            "vision_config": {
                "model_type": if is_clip { "clip_vision_model" } else { "siglip_vision_model" },
                "hidden_size": self.setting("embedding_length")?,
                "intermediate_size": self.shape(&format!("v.blk.0.{}.weight", self.mlp_names()[0])).first(),
                "num_hidden_layers": layers,
                "num_attention_heads": self.setting("attention.head_count")?,
                "image_size": self.setting("image_size")?,
                "patch_size": self.setting("patch_size")?,
                "layer_norm_eps": self.setting("attention.layer_norm_epsilon")?,
                "hidden_act": if uses_gelu { "gelu_pytorch_tanh" } else { "quick_gelu" },
            },
        });
        if self.is_llava {
            let (listed, sides) = (self.setting("feature_layer")?, self.setting("image_grid_pinpoints")?);
            let sides = sides.as_array().map_or(&[][..], Vec::as_slice);
            ensure!(
                sides.len().is_multiple_of(2),
                "`clip.vision.image_grid_pinpoints` is not a list of pairs"
            );
            extend(
                &mut config,
                json!({
                    // The converter drops the layers after the one that gives the features.
                    "vision_feature_layer": if listed.is_null() { layers } else { listed },
                    "vision_feature_select_strategy": if is_clip { "default" } else { "full" },
                    "multimodal_projector_bias": !self.shape("mm.0.bias").is_empty(),
                    "image_grid_pinpoints": Vec::from_iter(sides.chunks(2)),
                }),
            );
        }
        Ok(config)
    }

    /// The settings of its image processor.
    pub(super) fn processor(&self) -> Result<Value> {
        let mut settings =
            json!({"image_mean": self.setting("image_mean")?, "image_std": self.setting("image_std")?});
        if !self.is_llava {
            let tile =
                self.setting("image_size")?.as_u64().context("the tower has no `clip.vision.image_size`")?;
            // Older files lack the longest edge, which is four tiles in all published models.
            let edge = self.setting("preproc_image_size")?.as_u64().unwrap_or(tile.saturating_mul(4));
            extend(
                &mut settings,
                json!({"max_image_size": {"longest_edge": tile}, "size": {"longest_edge": edge}}),
            );
        }
        Ok(settings)
    }
}
