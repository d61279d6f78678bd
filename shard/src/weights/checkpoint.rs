//! A model's tensors under the names that transformers gives them, whatever files they are in.

use std::cell::Cell;
use std::collections::HashMap;
use std::rc::Rc;

use anyhow::{Result, ensure};
use tengen_kernels::Element;

use super::array::Array;
use super::coded::Encoding;

#[derive(Default)]
pub struct Checkpoint {
    pub(super) tensors: HashMap<String, Stored>,
}

#[derive(Clone)]
pub enum Source {
    Floats(Array, Element),
    Coded(Rc<dyn Encoding>),
    /// Says what it is stored as.
    Unreadable(String),
}

/// A tensor: all of its source, or some of the source's rows.
#[derive(Clone)]
pub struct Stored {
    pub source: Source,
    pub shape: Vec<usize>,
    pub view: Option<View>,
    /// Undoes what a converter did to the values of a small tensor.
    pub restore: Option<fn(f32) -> f32>,
    pub(super) used: Cell<bool>,
}

/// Row `r` is the source's `first + step * rows[r]`, and column `c` its `columns[c]`. Without a list, they are in order.
#[derive(Clone)]
pub struct View {
    pub first: usize,
    pub step: usize,
    pub rows: Option<Rc<[usize]>>,
    pub columns: Option<Rc<[usize]>>,
}

impl View {
    pub const WHOLE: Self = Self { first: 0, step: 1, rows: None, columns: None };
}

impl Stored {
    pub fn new(source: Source, shape: Vec<usize>) -> Self {
        Self { source, shape, view: None, restore: None, used: false.into() }
    }

    /// Keeps it from counting as unused.
    pub fn passed_over(self) -> Self {
        Self { used: true.into(), ..self }
    }

    /// Its rows and columns. A list is one column.
    pub fn matrix(&self) -> (usize, usize) {
        match self.shape.split_last() {
            Some((columns, leading @ [_, ..])) => (leading.iter().product(), *columns),
            _ => (self.shape.iter().product(), 1),
        }
    }

    /// The same values as one list.
    pub fn flattened(&self) -> Result<Self> {
        ensure!(matches!(self.source, Source::Floats(..)), "it is not stored as floats");
        Ok(Self::new(self.source.clone(), vec![self.shape.iter().product()]))
    }

    /// `count` rows of the source.
    pub fn viewed(&self, count: usize, view: View) -> Self {
        let shape = if self.shape.len() > 1 { vec![count, self.matrix().1] } else { vec![count] };
        Self { view: Some(view), ..Self::new(self.source.clone(), shape) }
    }

    /// Each of the `count` equal tensors that it is a stack of. Their rows may take turns with others'.
    pub fn unstacked(
        &self,
        count: usize,
        (turn, turns): (usize, usize),
    ) -> Result<impl Iterator<Item = Self>> {
        let rows = self.matrix().0;
        ensure!(
            rows > 0 && rows.is_multiple_of(count * turns),
            "its {rows} rows are not those of {count} experts"
        );
        let view = move |index| View { first: index * (rows / count) + turn, step: turns, ..View::WHOLE };
        Ok((0..count).map(move |index| self.viewed(rows / count / turns, view(index))))
    }
}

impl Checkpoint {
    pub fn insert(&mut self, name: String, stored: Stored) {
        self.tensors.insert(name, stored);
    }

    pub fn contains(&self, name: &str) -> bool {
        self.tensors.contains_key(name)
    }

    pub fn has_shape(&self, name: &str, shape: &[usize]) -> bool {
        self.tensors.get(name).is_some_and(|stored| stored.shape == shape)
    }

    pub fn is_quantized(&self) -> bool {
        self.tensors.values().any(|stored| matches!(stored.source, Source::Coded(_)))
    }

    /// The names of the tensors with values that nothing has asked for so far, in no order.
    pub fn unused(&self) -> impl Iterator<Item = &str> {
        self.tensors
            .iter()
            .filter(|(_, stored)| !stored.used.get() && !stored.shape.contains(&0))
            .map(|(name, _)| name.as_str())
    }

    /// Keeps the tensors whose names begin with `prefix` from counting as unused.
    pub fn pass_over(&self, prefix: &str) {
        let named = self.tensors.iter().filter(|(name, _)| name.starts_with(prefix));
        named.for_each(|(_, stored)| stored.used.set(true));
    }

    pub fn parameters(&self) -> u64 {
        self.tensors.values().map(|stored| stored.shape.iter().product::<usize>() as u64).sum()
    }
}
