//! Attention over a paged cache, cut into tasks. The heads of a group read their keys and values once.

mod cache;
mod segment;
mod store;

use std::ops::Range;

pub use cache::{BLOCK_TOKENS, KvCache, KvElement, KvLayout};

use self::segment::{Bias, Pages, Partials, SEGMENT};
use crate::matmul::dense::{F16, F32, I8, I16, Line};
use crate::matmul::{TILE_ROWS, even_pieces};
use crate::output::SharedMut;
use crate::simd::{Simd, with_simd};
use crate::{Kernels, OutOfMemory};

/// Query rows that pass over a segment while it is in the cache.
const TASK_ROWS: usize = 8 * TILE_ROWS;
/// With fewer tasks than this for each thread, long contexts are cut at their segments too.
const TASKS_PER_THREAD: usize = 4;

/// `len` consecutive tokens of a step, from position `start` of their sequence.
#[derive(Clone, Copy)]
pub struct Sequence<'a> {
    pub start: usize,
    pub len: usize,
    /// The blocks of positions 0 to the last of these tokens.
    pub blocks: &'a [u32],
}

/// Each token's angles. With `n` of them, dimension `i < n` of a head turns with dimension `i + n`.
#[derive(Clone, Copy)]
pub struct Rotary<'a> {
    pub cos: &'a [f32],
    pub sin: &'a [f32],
}

/// An RMS norm over each query head and key head, before they are rotated.
#[derive(Clone, Copy)]
pub struct QkNorm<'a> {
    pub query: &'a [f32],
    pub key: &'a [f32],
    pub eps: f32,
}

#[derive(Clone, Copy)]
pub struct Attention<'a> {
    pub heads: usize,
    pub scale: f32,
    /// How many positions a token sees, its own included.
    pub window: Option<usize>,
    pub rotary: Rotary<'a>,
    pub qk_norm: Option<QkNorm<'a>>,
}

/// How a layer departs from plain attention.
#[derive(Clone, Copy, Default)]
pub struct Variant<'a> {
    /// For each head, a score that takes its share of the softmax and has no value.
    pub sinks: Option<&'a [f32]>,
    /// Rows hold only queries, since another layer has written the cache.
    pub queries_only: bool,
}

/// Query rows of one sequence and one KV head. A row is one head of the group, for one token.
struct Task<'a> {
    sequence: &'a Sequence<'a>,
    /// The step's index of the sequence's first token.
    first_token: usize,
    /// Each of its tokens sees all positions below this, later ones too.
    reach: usize,
    kv_head: usize,
    /// Counted from the sequence's first token.
    rows: Range<usize>,
}

/// A tile's scores for one segment. No vector of them straddles two cache lines.
#[repr(align(64))]
struct Scores([f32; TILE_ROWS * SEGMENT]);

struct Job<'a> {
    queries: &'a [f32],
    cache: &'a KvCache,
    tokens: usize,
    group: usize,
    window: usize,
    sinks: Option<&'a [f32]>,
    /// See [`Kernels::attend_biased`].
    bias: &'a [f32],
}

impl Job<'_> {
    fn visible(&self, task: &Task, row: usize) -> Range<usize> {
        let end = task.sequence.start + row / self.group + 1;
        end.saturating_sub(self.window)..end.max(task.reach)
    }

    /// A row's bias for the keys from position `base`.
    fn bias(&self, task: &Task, row: usize, base: usize) -> Bias<'_> {
        let width = self.bias.len() / (self.cache.layout.kv_heads * self.group);
        let (head, position) =
            (task.kv_head * self.group + row % self.group, task.sequence.start + row / self.group);
        Bias {
            table: &self.bias[head * width..][..width],
            first: (base + width / 2) as isize - position as isize,
        }
    }

    fn segments(&self, task: &Task) -> Range<usize> {
        self.visible(task, task.rows.start).start / SEGMENT
            ..self.visible(task, task.rows.end - 1).end.div_ceil(SEGMENT)
    }

    #[inline(always)]
    fn attend<S: Simd>(&self, s: S, task: &Task, segments: Range<usize>) -> Partials {
        match self.cache.layout.element {
            KvElement::F32 => self.attend_lines::<S, F32>(s, task, segments),
            KvElement::F16 => self.attend_lines::<S, F16>(s, task, segments),
            KvElement::I16 => self.attend_lines::<S, I16>(s, task, segments),
            KvElement::I8 => self.attend_lines::<S, I8>(s, task, segments),
        }
    }

    #[inline(always)]
    fn attend_lines<S: Simd, L: Line>(&self, s: S, task: &Task, segments: Range<usize>) -> Partials {
        let (dim, width) = (self.cache.layout.head_dim, self.cache.layout.padded_dim());
        let queries = &self.queries[(task.kv_head * self.tokens + task.first_token) * self.group * dim..];
        let visible: Vec<_> = task.rows.clone().map(|row| self.visible(task, row)).collect();
        let (mut merged, mut latest) = (Partials::new(visible.len(), width), Partials::new(TILE_ROWS, width));
        let Scores(scores) = &mut Scores([0.0; TILE_ROWS * SEGMENT]);
        let Sequence { start, len, blocks } = *task.sequence;
        let blocks = &blocks[..(start + len).max(task.reach).div_ceil(BLOCK_TOKENS)];
        for segment in segments {
            let (pages, base) =
                (Pages::<L>::new(self.cache, blocks, task.kv_head, segment), segment * SEGMENT);
            for tile in even_pieces(0..visible.len(), TILE_ROWS) {
                let mut clipped = [const { 0..0 }; TILE_ROWS];
                for (clipped, range) in clipped.iter_mut().zip(&visible[tile.clone()]) {
                    *clipped = range.start.saturating_sub(base)..range.end.saturating_sub(base).min(SEGMENT);
                }
                let queries = &queries[(task.rows.start + tile.start) * dim..];
                let visible = &clipped[..tile.len()];
                let rows = (task.rows.start + tile.start..task.rows.start + tile.end)
                    .filter(|_| !self.bias.is_empty());
                let biases = Vec::from_iter(rows.map(|row| self.bias(task, row, base)));
                macro_rules! tile_of_height {
                    ($($rows:literal)*) => {
                        match tile.len() {
                            $($rows => s.enable(
                                #[inline(always)]
                                || pages.attend::<S, $rows>(s, queries, (visible, &biases), scores, &mut latest),
                            ),)*
                            _ => unreachable!("the tile is too high"),
                        }
                    };
                }
                tile_of_height!(1 2 3 4 5 6);
                merged.merge(tile.start, &latest, tile.len());
            }
        }
        merged
    }

    /// # Safety
    /// Each task may be finished by one thread only.
    #[inline(always)]
    unsafe fn finish(&self, task: &Task, partials: &Partials, out: &SharedMut<f32>) {
        let (dim, heads) = (self.cache.layout.head_dim, self.cache.layout.kv_heads * self.group);
        for (index, row) in task.rows.clone().enumerate() {
            let (token, head) =
                (task.first_token + row / self.group, task.kv_head * self.group + row % self.group);
            let at = (token * heads + head) * dim;
            // SAFETY: a head of a token is a row of one task.
            partials.finish(index, self.sinks.map(|sinks| sinks[head]), unsafe { out.part(at..at + dim) });
        }
    }
}

impl Kernels {
    /// Norms and rotates the step's queries and keys, writes all its keys and values to `cache`, and
    /// then attends causally. A row of `qkv` holds a token's query, key and value heads, in that order.
    pub fn attend(
        &self,
        qkv: &[f32],
        cache: &mut KvCache,
        sequences: &[Sequence],
        attention: &Attention,
    ) -> Vec<f32> {
        self.attend_variant(qkv, cache, sequences, attention, Variant::default())
    }

    /// As [`Self::attend`]. With a latent cache, rows have no value heads.
    pub fn attend_variant(
        &self,
        qkv: &[f32],
        cache: &mut KvCache,
        sequences: &[Sequence],
        attention: &Attention,
        variant: Variant,
    ) -> Vec<f32> {
        self.attend_reaching(qkv, cache, sequences, &[], attention, variant)
    }

    /// Attention in which every token of `qkv` sees every other, as in a vision encoder.
    pub fn attend_dense(
        &self,
        qkv: &[f32],
        heads: usize,
        head_dim: usize,
        scale: f32,
    ) -> Result<Vec<f32>, OutOfMemory> {
        let len = qkv.len() / (3 * heads * head_dim);
        let blocks: Vec<u32> = (0..len.div_ceil(BLOCK_TOKENS) as u32).collect();
        let mut cache = KvCache::new(blocks.len(), heads, head_dim)?;
        let attention =
            Attention { heads, scale, window: None, rotary: Rotary { cos: &[], sin: &[] }, qk_norm: None };
        let sequence = Sequence { start: 0, len, blocks: &blocks };
        Ok(self.attend_reaching(qkv, &mut cache, &[sequence], &[len], &attention, Variant::default()))
    }

    /// Norms, rotates and writes rows of `keys | values`, and attends to nothing.
    pub fn write_cache(
        &self,
        kv: &[f32],
        cache: &mut KvCache,
        sequences: &[Sequence],
        attention: &Attention,
    ) {
        let (stored_heads, tokens) =
            (2 * cache.layout.kv_heads, sequences.iter().map(|s| s.len).sum::<usize>());
        assert!(
            tokens > 0 && kv.len() == tokens * stored_heads * cache.layout.head_dim,
            "the rows are not whole"
        );
        self.store(kv, cache, sequences, &Attention { heads: 0, ..*attention }, stored_heads);
    }

    /// As [`Self::attend_variant`], but the tokens of a sequence also see the later positions below its entry
    /// in `reaches`, if it has one. Its blocks must go that far.
    pub fn attend_reaching(
        &self,
        qkv: &[f32],
        cache: &mut KvCache,
        sequences: &[Sequence],
        reaches: &[usize],
        attention: &Attention,
        variant: Variant,
    ) -> Vec<f32> {
        self.attend_biased(qkv, cache, sequences, reaches, attention, (variant, &[]))
    }

    /// As [`Self::attend_reaching`], with a relative position bias unless that is empty. It has an odd number of
    /// values for each head, which are added to scores by how far the key is past the query. The middle one is
    /// for the query's own position, and the outer ones also serve all keys beyond them.
    pub fn attend_biased(
        &self,
        qkv: &[f32],
        cache: &mut KvCache,
        sequences: &[Sequence],
        reaches: &[usize],
        attention: &Attention,
        (Variant { sinks, queries_only }, bias): (Variant, &[f32]),
    ) -> Vec<f32> {
        let (heads, kv_heads, dim) = (attention.heads, cache.layout.kv_heads, cache.layout.head_dim);
        let tokens: usize = sequences.iter().map(|sequence| sequence.len).sum();
        assert!(heads > 0 && heads.is_multiple_of(kv_heads), "the heads do not form equal groups");
        let stored_heads = if queries_only {
            0
        } else if cache.layout.latent {
            kv_heads
        } else {
            2 * kv_heads
        };
        assert_eq!(qkv.len(), tokens * (heads + stored_heads) * dim, "the projections have the wrong size");
        assert!(attention.window != Some(0), "the window is empty");
        if tokens == 0 {
            return Vec::new();
        }
        let queries = self.store(qkv, cache, sequences, attention, stored_heads);
        let (group, window) = (heads / kv_heads, attention.window.unwrap_or(usize::MAX));
        let job = Job { queries: &queries, cache, tokens, group, window, sinks, bias };

        let (mut tasks, mut first_token) = (Vec::new(), 0);
        for (index, sequence) in sequences.iter().enumerate() {
            let (rows, reach) = (sequence.len * group, reaches.get(index).copied().unwrap_or(0));
            for kv_head in 0..kv_heads {
                let pieces = (0..rows).step_by(TASK_ROWS).map(|row| row..rows.min(row + TASK_ROWS));
                tasks.extend(pieces.map(|rows| Task { sequence, first_token, reach, kv_head, rows }));
            }
            first_token += sequence.len;
        }

        let mut attended = vec![0.0; tokens * heads * dim];
        let out = SharedMut::new(&mut attended);
        if tasks.len() >= TASKS_PER_THREAD * self.threads() {
            self.pool.run(tasks.len(), &|index| {
                let task = &tasks[index];
                // SAFETY: the pool hands out each index once.
                with_simd!(self.isa, |s| unsafe {
                    job.finish(task, &job.attend(s, task, job.segments(task)), &out)
                })
            });
            return attended;
        }
        let pieces: Vec<_> =
            tasks.iter().flat_map(|task| job.segments(task).map(move |at| (task, at))).collect();
        let partials = self.map(pieces.len(), |index| {
            let (task, segment) = pieces[index];
            with_simd!(self.isa, |s| job.attend(s, task, segment..segment + 1))
        });
        let mut partials = partials.iter();
        for task in &tasks {
            let mut merged = Partials::new(task.rows.len(), job.cache.layout.padded_dim());
            for later in partials.by_ref().take(job.segments(task).len()) {
                merged.merge(0, later, task.rows.len());
            }
            // SAFETY: this thread alone writes.
            unsafe { job.finish(task, &merged, &out) };
        }
        attended
    }
}
