//! Cuts a step's attention into the tasks of `attention.cu`.
//!
//! Where a context is split depends on its positions alone, and never on the rest of the batch.

use tengen_cuda::{Gpu, Input};
use tengen_proto::BLOCK_TOKENS;

use crate::ops::{KvShape, Sequence};

/// These three are the kernel's.
const TASK_WORDS: usize = 10;
const QUERY_ROWS: usize = 16;
const STRETCH: usize = 256;
/// The most blocks that share one tile's context. With 8 KV heads, one stream then fills a large GPU.
const MAX_SPLITS: usize = 16;
/// A longer run is a prompt: it has tiles enough without splitting.
const LONGEST_SPLIT_RUN: usize = 8;

pub fn is_prompt(sequence: &Sequence) -> bool {
    sequence.len > LONGEST_SPLIT_RUN
}

/// What one decoding sequence of up to `longest` tokens may put on the heap.
pub fn most_heap_words(KvShape { heads, kv_heads, head_dim, .. }: KvShape, longest: usize) -> usize {
    let (tiles, counters) = ((heads / kv_heads).div_ceil(QUERY_ROWS), kv_heads * head_dim.div_ceil(64));
    longest.div_ceil(BLOCK_TOKENS) + tiles * (MAX_SPLITS * TASK_WORDS + counters)
}

/// Tasks that have been staged.
#[derive(Clone, Copy)]
pub struct TaskList {
    pub input: Input,
    /// For a graph, the most that its bucket can have.
    pub count: usize,
}

pub struct Tasks {
    pub all: TaskList,
    /// Those of the sequences that flash attention leaves.
    pub without_flash: TaskList,
    /// The rows of partial results that splits leave, at most.
    pub partial_rows: usize,
}

impl Tasks {
    /// Each task is done in `parts`: one for each KV head and slice of its values.
    pub fn stage(
        gpu: &Gpu,
        shape: KvShape,
        parts: usize,
        sequences: &[Sequence],
        for_flash: impl Fn(&Sequence) -> bool,
    ) -> Self {
        let group = shape.heads / shape.kv_heads;
        let (mut own, mut others, mut token, mut partial_rows) =
            (Vec::<[u32; TASK_WORDS]>::new(), Vec::new(), 0, 0);
        let no_splits_done = vec![0; parts];
        for sequence @ &Sequence { start, len, reach, blocks } in sequences {
            let blocks = gpu.stage_on_heap(&blocks[..sequence.end().div_ceil(BLOCK_TOKENS)]) as usize;
            for first_row in (0..len * group).step_by(QUERY_ROWS) {
                let rows = QUERY_ROWS.min(len * group - first_row);
                let [first, last] = [first_row, first_row + rows - 1].map(|row| start + row / group);
                let first_key = shape.window.map_or(0, |window| (first + 1).saturating_sub(window));
                let stretches = last.max(reach.saturating_sub(1)) / STRETCH - first_key / STRETCH + 1;
                let splits = if is_prompt(sequence) { 1 } else { stretches.min(MAX_SPLITS) };
                let list = if for_flash(sequence) { &mut others } else { &mut own };
                let counters = if splits > 1 { gpu.stage_on_heap(&no_splits_done) as usize } else { 0 };
                let task = |split| {
                    [token, start, reach, first_row, rows, split, splits, partial_rows, blocks, counters]
                };
                list.extend((0..splits).map(|split| task(split).map(|field| field as u32)));
                partial_rows += if splits > 1 { splits * rows } else { 0 };
            }
            token += len;
        }
        let first = gpu.stage_on_heap(own.as_flattened());
        gpu.stage_on_heap(others.as_flattened());
        let most = gpu.bucket().map(|rows| rows * group.div_ceil(QUERY_ROWS) * MAX_SPLITS);
        let list = |count: usize| TaskList {
            input: gpu.stage(&[first, count as u32]),
            count: most.unwrap_or(count),
        };
        Self {
            all: list(own.len() + others.len()),
            without_flash: list(own.len()),
            partial_rows: gpu.bucket().map_or(partial_rows, |rows| rows * group * MAX_SPLITS),
        }
    }
}
