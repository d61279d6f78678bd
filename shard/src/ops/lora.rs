//! LoRA: layers to whose results each row adds the low-rank update of its own adapter.

use std::any::Any;
use std::borrow::Cow;
use std::cell::{Ref, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use candle_core::Tensor;
use tengen_cuda::Input;

use super::{Linear, Ops, Tokens};

/// One adapter's change to some neighbouring outputs of a layer: `x · downᵀ · upᵀ`.
pub struct Update {
    /// `[rank, inputs]`.
    pub down: Vec<f32>,
    /// `[outputs.len(), rank]`.
    pub up: Vec<f32>,
    pub outputs: Range<usize>,
}

impl Update {
    fn rank(&self) -> usize {
        self.up.len() / self.outputs.len()
    }
}

/// All adapters' updates of one layer, in a back end's own layout.
pub trait LowRank: Any {
    /// Adds to the layer's result for `x`, perhaps in place.
    fn add(&self, x: &Tensor, out: Tensor, rows: &AdapterRows) -> Result<Tensor>;
}

/// Which adapter each row takes. They count from 1, and 0 is the base model.
#[derive(Default)]
pub struct AdapterRows {
    /// A single one serves any number of rows.
    adapters: Vec<u32>,
    groups: Vec<(usize, Vec<usize>)>,
    /// Where a GPU has them.
    pub(super) staged: Option<Input>,
}

impl AdapterRows {
    fn new(adapters: Vec<u32>, staged: Option<Input>) -> Self {
        let mut groups = BTreeMap::<usize, Vec<usize>>::new();
        for (row, adapter) in adapters.iter().enumerate().filter(|(_, adapter)| **adapter > 0) {
            groups.entry(*adapter as usize - 1).or_default().push(row);
        }
        Self { adapters, groups: groups.into_iter().collect(), staged }
    }

    pub(super) fn is_base(&self) -> bool {
        self.groups.is_empty()
    }

    /// The index from 0 of each adapter in use, and which of `count` rows take it.
    pub(super) fn groups(&self, count: usize) -> Cow<'_, [(usize, Vec<usize>)]> {
        match self.groups[..] {
            [(adapter, _)] if self.adapters.len() == 1 => vec![(adapter, (0..count).collect())].into(),
            _ => Cow::Borrowed(&self.groups),
        }
    }
}

/// The adapters of the rows that are being computed. All adapted layers of a model read it.
#[derive(Default)]
pub struct Selection(RefCell<AdapterRows>);

impl Selection {
    pub fn set(&self, ops: &dyn Ops, adapters: Vec<u32>) {
        let staged = ops.tokens(&adapters).staged;
        self.0.replace(AdapterRows::new(adapters, staged));
    }

    pub fn set_for_all(&self, adapter: u32) {
        self.0.replace(AdapterRows::new(vec![adapter], None));
    }

    /// Runs `work` as if there were only these rows.
    pub(super) fn narrowed<T>(&self, rows: impl Iterator<Item = usize>, work: impl FnOnce() -> T) -> T {
        let all = self.0.take();
        self.0.replace(AdapterRows::new(rows.map(|row| all.adapters[row]).collect(), None));
        let result = work();
        self.0.replace(all);
        result
    }

    pub(super) fn rows(&self) -> Ref<'_, AdapterRows> {
        self.0.borrow()
    }
}

/// A layer that some adapter changes.
pub struct Adapted {
    pub base: Box<dyn Linear>,
    pub updates: Box<dyn LowRank>,
    pub selection: Rc<Selection>,
}

impl Adapted {
    pub(super) fn of(linear: &dyn Linear) -> Option<&Self> {
        (linear as &dyn Any).downcast_ref()
    }

    fn add(&self, x: &Tensor, out: Tensor) -> Result<Tensor> {
        let rows = self.selection.rows();
        // A graph needs its launches whatever the rows that it is recorded on.
        if rows.is_base() && rows.staged.is_none() {
            return Ok(out);
        }
        self.updates.add(x, out, &rows)
    }
}

impl Linear for Adapted {
    fn size(&self) -> usize {
        self.base.size()
    }

    fn apply(&self, x: &Tensor) -> Result<Tensor> {
        self.add(x, self.base.apply(x)?)
    }

    fn apply_precisely(&self, x: &Tensor) -> Result<Tensor> {
        self.add(x, self.base.apply_precisely(x)?)
    }

    fn apply_unrounded(&self, x: &Tensor) -> Result<Tensor> {
        self.add(x, self.base.apply_unrounded(x)?)
    }

    /// Where the embeddings serve as the head, only the head is adapted.
    fn lookup(&self, tokens: &Tokens, first: usize) -> Result<Tensor> {
        self.base.lookup(tokens, first)
    }
}

/// The portable form: for each adapter, `down` and `up` of all its updates together, if it has any.
pub(super) struct Factors(pub Vec<Option<[Tensor; 2]>>);

impl Factors {
    pub fn new(ops: &dyn Ops, updates: &[Vec<Update>], outputs: usize) -> Result<Self> {
        let join = |updates: &Vec<Update>| {
            let rank = updates.iter().map(Update::rank).sum();
            let (mut down, mut up, mut first) = (Vec::new(), vec![0.0; outputs * rank], 0);
            for update in updates {
                down.extend(&update.down);
                for (output, weights) in update.outputs.clone().zip(update.up.chunks_exact(update.rank())) {
                    up[output * rank + first..][..weights.len()].copy_from_slice(weights);
                }
                first += update.rank();
            }
            let inputs = down.len() / rank;
            Ok([ops.tensor(down, &[rank, inputs])?, ops.tensor(up, &[outputs, rank])?])
        };
        let each = updates.iter().map(|updates| (!updates.is_empty()).then(|| join(updates)).transpose());
        each.collect::<Result<_>>().map(Self)
    }
}

impl LowRank for Factors {
    fn add(&self, x: &Tensor, out: Tensor, rows: &AdapterRows) -> Result<Tensor> {
        let indices = |rows: &[usize]| Tensor::from_iter(rows.iter().map(|row| *row as u32), x.device());
        // candle selects zeros for the largest index.
        let (mut places, mut added, mut count) = (vec![u32::MAX as usize; x.dim(0)?], Vec::new(), 0);
        for (adapter, rows) in rows.groups(places.len()).iter() {
            let Some([down, up]) = &self.0[*adapter] else { continue };
            added.push(
                x.contiguous()?.index_select(&indices(rows)?, 0)?.matmul(&down.t()?)?.matmul(&up.t()?)?,
            );
            rows.iter().zip(count..).for_each(|(row, place)| places[*row] = place);
            count += rows.len();
        }
        if added.is_empty() {
            return Ok(out);
        }
        let added = Tensor::cat(&added, 0)?.index_select(&indices(&places)?, 0)?;
        Ok((&out + added.to_dtype(out.dtype())?)?)
    }
}
