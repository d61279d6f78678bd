//! Takes any rows and columns of a quantized matrix, with their values as they are. Knows no file format.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering};

use anyhow::Result;
use tengen_kernels::{Coded, CodedRow, Format, Layout, PADDING};

/// A quantized matrix in a file.
pub trait Encoding {
    /// Gets ready to read among these rows.
    fn open(&self, rows: Range<usize>) -> Result<Box<dyn Unpack>>;
}

/// Reads whole rows. Their codes are in the order of the columns, with steps for each `group` of those.
pub trait Unpack: Sync {
    fn format(&self) -> Format;

    /// A row's columns, and its spans.
    fn size(&self) -> (usize, usize);

    fn span_of(&self, column: usize) -> usize;

    fn read(&self, rows: &[usize], out: &mut [CodedRow]);
}

/// Columns that share their scale are brought together, and padded to whole groups. So a shard's columns may
/// begin anywhere, and GPTQ's act-order needs no kernel of its own.
pub struct Selection {
    source: Box<dyn Unpack>,
    rows: Vec<usize>,
    layout: Layout,
    /// The source's column for each code, and its span for each span. `None` where all is as in the source.
    places: Option<(Vec<u32>, Vec<usize>)>,
    damaged: AtomicBool,
}

impl Selection {
    pub fn new(source: Box<dyn Unpack>, rows: Vec<usize>, columns: impl Iterator<Item = usize>) -> Self {
        let (format, (width, span_count)) = (source.format(), source.size());
        let cell =
            |column: usize| (source.span_of(column), if format.stepped { column / format.group } else { 0 });
        let mut wanted =
            Vec::from_iter(columns.zip(0..).map(|(column, input)| (cell(column), column as u32, input)));
        wanted.sort_unstable();

        let (mut columns, mut inputs, mut spans, mut source_spans) =
            (Vec::new(), Vec::new(), Vec::new(), Vec::new());
        for sharing in wanted.chunk_by(|a, b| a.0 == b.0) {
            let ((span, _), first, _) = sharing[0];
            if source_spans.last() != Some(&span) {
                source_spans.push(span);
            }
            columns.extend(sharing.iter().map(|(_, column, _)| column));
            inputs.extend(sharing.iter().map(|(_, _, input)| input));
            let depth = columns.len().next_multiple_of(format.group);
            columns.resize(depth, first);
            inputs.resize(depth, PADDING);
            spans.resize(depth / format.group, source_spans.len() as u32 - 1);
        }
        let counts_up = |list: &[u32], count: usize| list.iter().copied().take(count).eq(0..count as u32);
        let is_whole =
            columns.len() == width && counts_up(&columns, width) && source_spans.len() == span_count;
        let inputs = (!counts_up(&inputs, wanted.len())).then_some(inputs);
        let layout = Layout { format, columns: wanted.len(), spans, inputs };
        Self {
            source,
            rows,
            layout,
            places: (!is_whole).then_some((columns, source_spans)),
            damaged: false.into(),
        }
    }

    pub fn is_damaged(&self) -> bool {
        self.damaged.load(Ordering::Relaxed)
    }

    fn select(&self, (columns, spans): &(Vec<u32>, Vec<usize>), rows: &[usize], out: &mut [CodedRow]) {
        let ((width, span_count), group) = (self.source.size(), self.layout.format.group);
        let blank = CodedRow {
            codes: vec![0; width],
            steps: vec![[1; 2]; width.div_ceil(group)],
            scales: vec![[0.0; 2]; span_count],
        };
        let mut whole = vec![blank; rows.len()];
        self.source.read(rows, &mut whole);
        for (index, columns) in columns.chunks_exact(group).enumerate() {
            let first = columns[0] as usize;
            // They are sorted, apart from padding.
            let are_neighbours = columns[group - 1] as usize == first + group - 1;
            for (out, whole) in out.iter_mut().zip(&whole) {
                out.steps[index] = whole.steps[first / group];
                let codes = &mut out.codes[index * group..][..group];
                if are_neighbours {
                    codes.copy_from_slice(&whole.codes[first..first + group]);
                } else {
                    codes
                        .iter_mut()
                        .zip(columns)
                        .for_each(|(code, column)| *code = whole.codes[*column as usize]);
                }
            }
        }
        for (out, whole) in out.iter_mut().zip(&whole) {
            out.scales.iter_mut().zip(spans).for_each(|(scales, span)| *scales = whole.scales[*span]);
        }
    }
}

impl Coded for Selection {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn rows(&self) -> usize {
        self.rows.len()
    }

    fn read(&self, first: usize, out: &mut [CodedRow]) {
        let rows = &self.rows[first..first + out.len()];
        match &self.places {
            Some(places) => self.select(places, rows, out),
            None => self.source.read(rows, out),
        }
        if !out.iter().flat_map(|row| row.scales.as_flattened()).all(|number| number.is_finite()) {
            self.damaged.store(true, Ordering::Relaxed);
        }
    }
}
