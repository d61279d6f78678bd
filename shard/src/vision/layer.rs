//! One layer of a tower, on any rows. All rows store their keys and values before any attends.

use std::ops::Range;

use anyhow::Result;
use candle_core::Tensor;

use super::config::LayerConfig;
use super::parts::{Builder, Fanout, Mlp, Reduction, Storage};
use crate::model::{Compute, shifted, values_of};
use crate::ops::{Attention, Norm, Ops, Pass, normed};
use crate::weights::Part;

pub struct Layer {
    config: LayerConfig,
    /// Before attention and before the MLP, and then after each.
    norms: [Norm; 2],
    later_norms: [Option<Norm>; 2],
    /// Those of queries and keys, and that of values.
    head_norms: Option<([Tensor; 2], Tensor)>,
    queries: Fanout,
    keys_and_values: Fanout,
    output: Reduction,
    mlp: Mlp,
}

impl Layer {
    pub fn load(builder: Builder, index: usize) -> Result<Self> {
        let (loader, names, config) = (builder.loader, builder.config.names, builder.config.layer);
        let LayerConfig { width, head_dim, .. } = config;
        let local = |name: &str| format!("{}.{index}.{name}", names.layers);
        let storage = Storage { suffix: names.suffix, biased: config.biased, clipped: config.clipped };
        let split = config.head_split(builder.split);
        let own = split.heads(config.heads, config.kv_heads);

        let counts = [config.heads, config.kv_heads, config.kv_heads].map(|heads| heads * head_dim);
        let parts = |nth: usize, heads: &Range<usize>| {
            let (layer, outputs, first) = match names.qkv {
                [stacked] => (stacked, counts.iter().sum(), counts[..nth].iter().sum()),
                apart => (&apart[nth], counts[nth], 0),
            };
            let rows = match nth < 2 && separate_halves(config) {
                true => heads
                    .clone()
                    .flat_map(|head| quarters(head_dim).map(|part| shifted(&part, head * head_dim)))
                    .collect(),
                false => vec![values_of(heads, head_dim)],
            };
            let part =
                |rows| Part { layer: builder.name(&local(layer)), outputs, rows: shifted(rows, first) };
            Vec::from_iter(rows.iter().map(part))
        };
        let keys_and_values = Vec::from_iter([1, 2].into_iter().flat_map(|nth| parts(nth, &own.kv)));
        let attended = (counts[0], values_of(&own.query, head_dim));

        let norm = |name| builder.norm(config.norm, &local(name), width);
        let later_norm = |nth: usize| names.later_norms.map(|names| norm(names[nth])).transpose();
        let head_norm = |name: &str| {
            let weight = loader.values(&builder.name(&local(&format!("{name}.weight"))), head_dim)?;
            let reordered = || quarters(head_dim).map(|part| &weight[part]).concat();
            loader.ops.tensor(if separate_halves(config) { reordered() } else { weight.clone() }, &[head_dim])
        };
        let head_norms = names.head_norms.map(|[query, key]| {
            anyhow::Ok((
                [head_norm(query)?, head_norm(key)?],
                loader.ops.tensor(vec![1.0; head_dim], &[head_dim])?,
            ))
        });
        let (up, down) = (Vec::from_iter(names.up.iter().map(|name| local(name))), local(names.down));
        Ok(Self {
            config,
            norms: [norm(names.norms[0])?, norm(names.norms[1])?],
            later_norms: [later_norm(0)?, later_norm(1)?],
            head_norms: head_norms.transpose()?,
            queries: Fanout::load(loader, &parts(0, &own.query), width, storage)?,
            keys_and_values: Fanout::load(loader, &keys_and_values, width, storage)?,
            output: Reduction::load(
                loader,
                &builder.name(&local(names.output)),
                (width, attended),
                storage,
                split,
            )?,
            mlp: Mlp::load(
                builder,
                (&up, &down),
                [width, config.mlp_width, width],
                config.activation,
                storage,
            )?,
        })
    }

    fn attention(&self, queries_only: bool) -> Attention<'_> {
        let (qk_norm, value_norm) = self.head_norms.as_ref().map(|(qk, value)| (qk, value)).unzip();
        let LayerConfig { scale, rope, norm_eps: eps, .. } = self.config;
        Attention {
            scale,
            rope: rope.map(|_| 0),
            qk_norm,
            value_norm,
            eps,
            queries_only,
            ..Attention::default()
        }
    }

    pub fn store(&self, ops: &dyn Ops, pass: &mut dyn Pass, x: &Tensor) -> Result<()> {
        pass.store(
            0,
            &self.keys_and_values.apply(ops, &self.norms[0].apply(ops, x)?)?,
            &self.attention(false),
        )
    }

    /// The layer's output for these rows.
    pub fn finish(&self, compute: &Compute, pass: &mut dyn Pass, x: &Tensor) -> Result<Tensor> {
        let ops = &*compute.ops;
        let queries = self.queries.apply(ops, &self.norms[0].apply(ops, x)?)?;
        let y = self.output.apply(compute, &pass.attend(0, &queries, &self.attention(true))?)?;
        let x = ops.add(x, &normed(ops, self.later_norms[0].as_ref(), y)?)?;
        let y = self.mlp.apply(compute, &self.norms[1].apply(ops, &x)?)?;
        ops.add(&x, &normed(ops, self.later_norms[1].as_ref(), y)?)
    }
}

fn separate_halves(config: LayerConfig) -> bool {
    config.rope.is_some_and(|rope| rope.separate_halves)
}

/// The order to load such a head's quarters in. The operations pair one half of a head with the other, rows first.
fn quarters(head_dim: usize) -> [Range<usize>; 4] {
    [2, 0, 3, 1].map(|quarter| values_of(&(quarter..quarter + 1), head_dim / 4))
}
