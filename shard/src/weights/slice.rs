//! A rectangle of a stored matrix, and its weights once they are read.

use std::ops::Range;

use anyhow::{Context, Result, bail, ensure};
use memmap2::Mmap;
use tengen_kernels::{Element, Rows, Weights};

use super::checkpoint::{Checkpoint, Source, Stored, View};
use super::coded::Selection;
use super::lora::{Region, Strided};
use crate::budget::Role;
use crate::elements;

/// Not yet read.
#[derive(Clone, Copy)]
pub struct Slice<'a> {
    pub name: &'a str,
    pub role: Role,
    stored: &'a Stored,
    /// The columns of the whole matrix.
    pub width: usize,
    first_row: usize,
    row_step: usize,
    rows: usize,
    first_column: usize,
    columns: usize,
}

pub enum Read {
    /// With the offset of the first weight, and a view that lacks only its bytes.
    Mapped(Mmap, usize, Rows<'static>),
    Copied(Vec<u8>, Rows<'static>),
    Coded(Selection),
}

impl Checkpoint {
    /// A tensor as a matrix. Its leading dimensions make up the rows, and the rest the columns.
    pub fn matrix(&self, name: &str, rows: usize, columns: usize) -> Result<Slice<'_>> {
        let (name, stored) =
            self.tensors.get_key_value(name).with_context(|| format!("the weights lack `{name}`"))?;
        stored.used.set(true);
        let product = |dimensions: &[usize]| dimensions.iter().product::<usize>();
        let mut cuts = (0..=stored.shape.len()).map(|cut| stored.shape.split_at(cut));
        let fits = match (&stored.source, &stored.view) {
            (Source::Unreadable(kind), _) => {
                bail!(
                    "`{name}` is stored as {kind}, and is neither floats nor a quantized layer that is supported"
                )
            }
            (Source::Floats(..), None) => {
                cuts.any(|(leading, rest)| (product(leading), product(rest)) == (rows, columns))
            }
            _ => stored.matrix() == (rows, columns),
        };
        ensure!(
            fits,
            "`{name}` has the shape {:?}, but the config implies {rows} by {columns}",
            stored.shape
        );
        Ok(Slice::new(name, stored, rows, columns))
    }

    /// All the values of a tensor of any shape.
    pub fn values(&self, name: &str, count: usize) -> Result<Vec<f32>> {
        let own =
            self.tensors.get(name).map(Stored::matrix).filter(|(rows, columns)| rows * columns == count);
        let (rows, columns) = own.unwrap_or((1, count));
        self.matrix(name, rows, columns)?.values()
    }
}

impl<'a> Slice<'a> {
    fn new(name: &'a str, stored: &'a Stored, rows: usize, columns: usize) -> Self {
        let role = Role::of(name);
        Self { name, role, stored, width: columns, first_row: 0, row_step: 1, rows, first_column: 0, columns }
    }

    pub fn rows(self, range: Range<usize>) -> Self {
        Self { first_row: self.first_row + range.start * self.row_step, rows: range.len(), ..self }
    }

    pub fn columns(self, range: Range<usize>) -> Self {
        Self { first_column: self.first_column + range.start, columns: range.len(), ..self }
    }

    pub fn with_role(self, role: Role) -> Self {
        Self { role, ..self }
    }

    /// The even rows, and the odd ones.
    pub fn alternate_rows(self) -> [Self; 2] {
        [0, 1].map(|first| Self { row_step: 2 * self.row_step, ..self.rows(first..first + self.rows / 2) })
    }

    /// The rows of one matrix of a stack.
    pub fn height(self) -> usize {
        self.stored.shape.iter().rev().nth(1).copied().unwrap_or(1)
    }

    pub(super) fn region(self) -> Region {
        let rows = Strided { first: self.first_row, step: self.row_step, count: self.rows };
        let outputs = self.stored.shape.iter().product::<usize>() / self.width;
        Region::new(
            self.name,
            (outputs, self.width),
            rows,
            self.first_column..self.first_column + self.columns,
        )
    }

    /// `None` if it is quantized.
    pub fn element(self) -> Option<Element> {
        if let Source::Floats(_, element) = self.stored.source { Some(element) } else { None }
    }

    pub fn values(self) -> Result<Vec<f32>> {
        let read = self.read()?;
        let values = match read.weights() {
            Weights::Floats(rows) => elements::values(&rows).collect(),
            Weights::Coded(coded) => elements::dequantized(coded, 0..self.rows),
        };
        read.check(self.name)?;
        Ok(match self.stored.restore {
            Some(restore) => values.into_iter().map(restore).collect(),
            None => values,
        })
    }

    pub fn same_values(self, other: Self) -> Result<bool> {
        Ok(match (self.read()?.weights(), other.read()?.weights()) {
            (Weights::Floats(ours), Weights::Floats(theirs)) => {
                ours.element == theirs.element && elements::contiguous(&ours) == elements::contiguous(&theirs)
            }
            _ => false,
        })
    }

    /// The bytes of its transpose, in floats however it is stored, and a view that lacks only those.
    pub(super) fn transposed(self) -> Result<(Vec<u8>, Rows<'static>)> {
        let (rows, columns) = (self.columns, self.rows);
        let of = |view: Rows| {
            (
                elements::transposed(&view),
                Rows { bytes: &[], element: view.element, rows, columns, stride: columns },
            )
        };
        Ok(match self.read()?.weights() {
            Weights::Floats(view) => of(view),
            Weights::Coded(_) => of(elements::view_of(&self.values()?, self.columns)),
        })
    }

    pub(super) fn read(self) -> Result<Read> {
        let (view, Self { rows, columns, .. }) = (self.stored.view.as_ref().unwrap_or(&View::WHOLE), self);
        let row = |row: usize| {
            let row = self.first_row + row * self.row_step;
            view.first + view.step * view.rows.as_ref().map_or(row, |rows| rows[row])
        };
        let wanted = self.first_column..self.first_column + columns;
        let listed =
            || wanted.clone().map(|column| view.columns.as_ref().map_or(column, |columns| columns[column]));
        let span = (0..rows).map(row).min().unwrap_or(0)..(0..rows).map(row).max().map_or(0, |last| last + 1);
        let (array, element) = match &self.stored.source {
            Source::Floats(array, element) => (array, *element),
            Source::Coded(encoding) => {
                let decoder = encoding.open(span).with_context(|| format!("`{}`", self.name))?;
                return Ok(Read::Coded(Selection::new(decoder, (0..rows).map(row).collect(), listed())));
            }
            Source::Unreadable(kind) => bail!("`{}` is stored as {kind}", self.name),
        };

        let (size, line) = (element.size(), self.width * element.size());
        let mapped = array.map(span.start * line..span.end * line)?;
        if view.rows.is_none() && view.columns.is_none() {
            let stride = view.step * self.row_step * self.width;
            let start = span.start * line + self.first_column * size;
            return Ok(Read::Mapped(mapped, start, Rows { bytes: &[], element, rows, columns, stride }));
        }
        let mut bytes = Vec::with_capacity(rows * columns * size);
        for line in (0..rows).map(|index| &mapped[row(index) * line..][..line]) {
            match view.columns {
                None => bytes.extend_from_slice(&line[wanted.start * size..wanted.end * size]),
                Some(_) => {
                    listed().for_each(|column| bytes.extend_from_slice(&line[column * size..][..size]))
                }
            }
        }
        Ok(Read::copied(bytes, element, rows, columns))
    }
}

impl Read {
    pub fn copied(bytes: Vec<u8>, element: Element, rows: usize, columns: usize) -> Self {
        Self::Copied(bytes, Rows { bytes: &[], element, rows, columns, stride: columns })
    }

    pub fn weights(&self) -> Weights<'_> {
        match self {
            Self::Mapped(mapped, start, view) => Weights::Floats(Rows { bytes: &mapped[*start..], ..*view }),
            Self::Copied(bytes, view) => Weights::Floats(Rows { bytes, ..*view }),
            Self::Coded(selection) => Weights::Coded(selection),
        }
    }

    /// Call it once the weights have been used.
    pub fn check(&self, name: &str) -> Result<()> {
        if matches!(self, Self::Coded(selection) if selection.is_damaged()) {
            bail!(
                "`{name}` is damaged: one of its scales is not a finite number; download the weights again"
            );
        }
        Ok(())
    }
}
