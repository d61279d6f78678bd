//! Gives each layer that is being loaded this rank's part of every LoRA adapter's change to it.

mod file;
mod names;

use std::ops::Range;
use std::path::PathBuf;
use std::rc::Rc;

use anyhow::{Context, Result};
use tengen_model::ModelFolder;

use self::file::Adapter;
use self::names::{FUSED, HALVES, canonical};
use super::Checkpoint;
use crate::config::Config;
use crate::ops::{Adapted, Linear, Ops, Selection, Update};

pub struct Adapters {
    adapters: Vec<Adapter>,
    pub selection: Rc<Selection>,
}

/// `count` indices, `step` apart.
#[derive(Clone, Copy)]
pub struct Strided {
    pub first: usize,
    pub step: usize,
    pub count: usize,
}

impl Strided {
    fn at(self, index: usize) -> usize {
        self.first + index * self.step
    }
}

impl From<Range<usize>> for Strided {
    fn from(range: Range<usize>) -> Self {
        Self { first: range.start, step: 1, count: range.len() }
    }
}

/// A rectangle of a linear layer's matrix as transformers has it, however that is stored.
pub struct Region {
    layer: String,
    /// The whole layer's outputs and inputs.
    shape: (usize, usize),
    rows: Strided,
    columns: Range<usize>,
}

impl Region {
    pub fn new(layer: &str, shape: (usize, usize), rows: impl Into<Strided>, columns: Range<usize>) -> Self {
        let (layer, rows) = (canonical(layer), rows.into());
        let Some(path) = layer.strip_suffix(FUSED) else { return Self { layer, shape, rows, columns } };
        let half = shape.0.div_ceil(2);
        let layer = format!("{path}{}", HALVES[rows.first / half]);
        Self { layer, shape: (half, shape.1), rows: Strided { first: rows.first % half, ..rows }, columns }
    }
}

impl Adapters {
    /// `None` if there are none.
    pub fn open(named: &[(String, PathBuf)], config: &Config) -> Result<Option<Self>> {
        let interleaved = config.layers.iter().any(|layer| layer.feed_forward.clamp.is_some());
        let open = |(name, path): &(String, PathBuf)| {
            Adapter::open(name, ModelFolder(path), interleaved).with_context(|| blame(name))
        };
        let adapters: Vec<_> = named.iter().map(open).collect::<Result<_>>()?;
        Ok((!adapters.is_empty()).then(|| Self { adapters, selection: Rc::default() }))
    }

    /// For a layer whose matrix is `regions`, stacked.
    pub fn adapt(&self, ops: &dyn Ops, base: Box<dyn Linear>, regions: &[Region]) -> Result<Box<dyn Linear>> {
        self.wrap(ops, base, regions.iter().map(|region| region.rows.count).sum(), |adapter| {
            let (mut updates, mut end) = (Vec::<Update>::new(), 0);
            for region in regions {
                let outputs = end..end + region.rows.count;
                end = outputs.end;
                let Some([down, up]) = adapter.factors(region)?.filter(|_| !outputs.is_empty()) else {
                    continue;
                };
                match updates.last_mut() {
                    // Parts of one stored layer share the product with `down`.
                    Some(last) if last.outputs.end == outputs.start && last.down == down => {
                        last.up.extend(up);
                        last.outputs.end = end;
                    }
                    _ => updates.push(Update { down, up, outputs }),
                }
            }
            Ok(updates)
        })
    }

    /// For a layer whose matrix is the transpose of `region`.
    pub fn adapt_transposed(
        &self,
        ops: &dyn Ops,
        base: Box<dyn Linear>,
        region: &Region,
    ) -> Result<Box<dyn Linear>> {
        let transposed = |values: Vec<f32>, rows: usize| {
            let columns = values.len() / rows;
            Vec::from_iter((0..values.len()).map(|at| values[at % rows * columns + at / rows]))
        };
        let (inputs, outputs) = (region.rows.count, region.columns.len());
        let update = |[down, up]: [Vec<f32>; 2]| {
            let rank = down.len() / outputs;
            Update { down: transposed(up, inputs), up: transposed(down, rank), outputs: 0..outputs }
        };
        self.wrap(ops, base, outputs, |adapter| Ok(Vec::from_iter(adapter.factors(region)?.map(update))))
    }

    fn wrap(
        &self,
        ops: &dyn Ops,
        base: Box<dyn Linear>,
        outputs: usize,
        updates_of: impl Fn(&Adapter) -> Result<Vec<Update>>,
    ) -> Result<Box<dyn Linear>> {
        let updates =
            self.adapters.iter().map(|adapter| updates_of(adapter).with_context(|| blame(&adapter.name)));
        let updates = updates.collect::<Result<Vec<_>>>()?;
        if updates.iter().all(Vec::is_empty) {
            return Ok(base);
        }
        Ok(Box::new(Adapted {
            base,
            updates: ops.low_rank(&updates, outputs)?,
            selection: self.selection.clone(),
        }))
    }

    /// Call it once the model has loaded. Gives each adapter's parameters.
    pub fn check_used(&self, base: &Checkpoint, has_tower: bool) -> Result<Vec<usize>> {
        let check =
            |adapter: &Adapter| adapter.check_used(base, has_tower).with_context(|| blame(&adapter.name));
        self.adapters.iter().map(check).collect()
    }
}

fn blame(name: &str) -> String {
    format!("cannot use the adapter {name}")
}
