//! The states of patches before a tower's first layer: their pixels, and where they are.

use anyhow::Result;
use candle_core::Tensor;

use super::config::{NormKind, Positions};
use super::parts::Builder;
use super::patches::Patches;
use crate::ops::{Linear, Norm, Ops, normed};

pub struct Embeddings {
    pixels: Box<dyn Linear>,
    positions: Positions,
    table: Option<Tensor>,
    /// CLIP norms its embeddings, and has one more token than patches.
    norm: Option<Norm>,
    pub class_token: Option<Tensor>,
}

impl Embeddings {
    pub fn load(builder: Builder) -> Result<Self> {
        let (loader, config, width) = (builder.loader, builder.config, builder.config.layer.width);
        let (entries, has_class) = match config.positions {
            Positions::None => (0, false),
            Positions::Nearest { side, class_token } => (usize::from(class_token) + side * side, class_token),
            Positions::Bilinear { side } => (side * side, false),
            Positions::PerAxis { length } => (2 * length, false),
        };
        let table =
            (entries > 0).then(|| loader.tensor(&builder.name(config.names.positions), &[entries, width]));
        let table = table.transpose()?;
        // The name is misspelt in every CLIP checkpoint.
        let norm = has_class.then(|| builder.norm(NormKind::Layer, "pre_layrnorm", width)).transpose()?;
        let class_token = table.as_ref().zip(norm.as_ref()).map(|(table, norm)| {
            let token = loader.tensor(&builder.name("embeddings.class_embedding"), &[1, width])?;
            norm.apply(loader.ops, &(token + table.narrow(0, 0, 1)?)?)
        });
        Ok(Self {
            pixels: loader.linear(&builder.name(config.names.patches), width, config.patch_values())?,
            positions: config.positions,
            class_token: class_token.transpose()?,
            table,
            norm,
        })
    }

    /// `values` has a row for each of `places`.
    pub fn apply(
        &self,
        ops: &dyn Ops,
        values: &Tensor,
        patches: &Patches,
        places: &[[usize; 2]],
    ) -> Result<Tensor> {
        let mut x = self.pixels.apply(values)?;
        if let Some(table) = &self.table {
            let terms = Vec::from_iter(places.iter().flat_map(|place| self.terms(patches, *place)));
            let terms = Vec::from_iter(terms.into_iter().map(|(weight, entry)| (weight, entry as u32)));
            x = ops.add(
                &x,
                &ops.weighted_sums(std::slice::from_ref(table), &terms, terms.len() / places.len())?,
            )?;
        }
        normed(ops, self.norm.as_ref(), x)
    }

    /// The entries of the table that make up a patch's position, and their weights.
    fn terms(&self, Patches { rows, columns, .. }: &Patches, [row, column]: [usize; 2]) -> Vec<(f32, usize)> {
        match self.positions {
            Positions::None => Vec::new(),
            Positions::Nearest { side, class_token } => {
                vec![(1.0, usize::from(class_token) + row * side / rows * side + column * side / columns)]
            }
            Positions::PerAxis { length } => vec![(1.0, column), (1.0, length + row)],
            Positions::Bilinear { side } => {
                // The picture's corners lie on the table's.
                let neighbours = |index: usize, count: usize| {
                    let at = (index * (side - 1)) as f32 / (count - 1).max(1) as f32;
                    [(1.0 - at.fract(), at as usize), (at.fract(), (at as usize + 1).min(side - 1))]
                };
                let across = neighbours(column, *columns);
                let both = |(down, row): (f32, usize)| {
                    across.map(|(weight, column)| (down * weight, row * side + column))
                };
                neighbours(row, *rows).into_iter().flat_map(both).collect()
            }
        }
    }
}
