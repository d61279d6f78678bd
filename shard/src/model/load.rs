//! Finds the decoder's weights under the names that checkpoints use, and loads one rank's slice of them.

use anyhow::{Context, Result};

use super::Decoder;
use super::builder::Builder;
use super::embeddings::{LayerEmbeddings, Table};
use super::layer::Layer;
use crate::budget::Role;
use crate::config::Config;
use crate::elements;
use crate::layout::Layout;
use crate::split::Split;
use crate::weights::{Checkpoint, Loader, Region};

/// Where checkpoints keep the decoder: alone, or beside a vision tower in an older or a newer layout.
const PREFIXES: [&str; 6] =
    ["model.", "model.text_model.", "model.language_model.", "language_model.model.", "language_model.", ""];
const HEADS: [&str; 2] = ["lm_head.weight", "language_model.lm_head.weight"];

impl Decoder {
    pub fn load(loader: &Loader, config: Config, split: Split) -> Result<Self> {
        let (checkpoint, prefix) = (loader.checkpoint, prefix(loader.checkpoint)?);
        let (builder, layout) = (Builder { loader, config: &config, split }, Layout::new(&config, split));

        let table = |name: &str| checkpoint.matrix(name, config.vocab_size, config.hidden_size);
        let embeddings = table(&format!("{prefix}embed_tokens.weight"))?;
        let own = split.share(config.vocab_size);
        let is_copy = |name| table(name)?.rows(own.clone()).same_values(embeddings.rows(own.clone()));
        // As in transformers, a stored head that differs from the embeddings overrides `tie_word_embeddings`.
        let head = match HEADS.iter().find(|name| loader.contains(name)) {
            None if config.tied_embeddings => None,
            Some(name) if config.tied_embeddings && is_copy(name)? => None,
            name => Some(table(name.unwrap_or(&HEADS[0]))?),
        };

        let embeddings = if head.is_none() { embeddings.with_role(Role::Head) } else { embeddings };

        let path = |index: usize| format!("{prefix}layers.{index}");
        let layer = |(index, place): (usize, &_)| Layer::load(builder, &path(index), index, *place);
        let layers: Vec<_> = layout.places.iter().enumerate().map(layer).collect::<Result<_>>()?;
        (0..config.spare_layers)
            .for_each(|spare| checkpoint.pass_over(&format!("{}.", path(layers.len() + spare))));
        // Only rank 0 warns, since the others skip the biases that it alone adds.
        if let (0, unused @ [first, ..]) = (split.rank, &unused_in_layers(loader.checkpoint, prefix)[..]) {
            tracing::warn!(
                "The config has no use for {} of the decoder's tensors, such as `{first}`. \
                 They are left out, so answers may be wrong.",
                unused.len()
            );
        }
        let layer_embeddings =
            config.layer_embeddings.map(|table| LayerEmbeddings::load(builder, prefix, table));
        let norm = builder.find(prefix, &["norm", "embedding_norm"])?;
        let stored = embeddings.element().map(elements::dtype);
        let mut embeddings = Table::load(builder, embeddings, config.vocab_size)?;
        if head.is_none() {
            let region =
                Region::new(HEADS[0], (config.vocab_size, config.hidden_size), own, 0..config.hidden_size);
            embeddings.rows = loader.adapt(embeddings.rows, [region])?;
        }
        Ok(Self {
            stored,
            embeddings,
            selection: loader.adapters.map(|adapters| adapters.selection.clone()),
            layer_embeddings: layer_embeddings.transpose()?,
            head: head.map(|head| Table::load(builder, head, config.vocab_size)).transpose()?,
            layers,
            norm: builder.norm(&norm, config.hidden_size)?,
            layout,
            config,
        })
    }
}

pub(super) fn prefix(checkpoint: &Checkpoint) -> Result<&'static str> {
    let holds_decoder = |prefix: &&str| checkpoint.contains(&format!("{prefix}embed_tokens.weight"));
    PREFIXES.into_iter().find(holds_decoder).context("the weights lack `model.embed_tokens.weight`")
}

/// Older checkpoints store the rope's frequencies, which follow from the config.
pub(super) fn unused_in_layers<'a>(checkpoint: &'a Checkpoint, prefix: &str) -> Vec<&'a str> {
    let layers = format!("{prefix}layers.");
    let mut names = Vec::from_iter(checkpoint.unused());
    names.retain(|name| name.starts_with(&layers) && !name.contains(".rotary_emb."));
    names.sort_unstable();
    names
}
