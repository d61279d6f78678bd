//! Takes a step's projections apart: queries are normed, rotated and scaled, and keys and values
//! go to the cache.

use std::ops::Range;

use super::{Attention, BLOCK_TOKENS, KvCache, Sequence};
use crate::Kernels;
use crate::elementwise::inverse_rms;
use crate::output::SharedMut;
use crate::simd::{Simd, with_simd};

/// Tokens of one sequence that land in one block.
struct Run {
    block: usize,
    offset: usize,
    tokens: Range<usize>,
}

fn runs(sequences: &[Sequence]) -> Vec<Run> {
    let (mut runs, mut token) = (Vec::new(), 0);
    for sequence in sequences {
        let (mut position, end) = (sequence.start, sequence.start + sequence.len);
        while position < end {
            let (block, offset) =
                (sequence.blocks[position / BLOCK_TOKENS] as usize, position % BLOCK_TOKENS);
            let len = (BLOCK_TOKENS - offset).min(end - position);
            runs.push(Run { block, offset, tokens: token..token + len });
            (position, token) = (position + len, token + len);
        }
    }
    runs
}

/// Norms and rotates one head in place.
#[inline(always)]
fn norm_rotate<S: Simd>(s: S, head: &mut [f32], norm: Option<(&[f32], f32)>, cos: &[f32], sin: &[f32]) {
    if let Some((weight, eps)) = norm {
        let scale = inverse_rms(s, head, 0.0, eps);
        head.iter_mut().zip(weight).for_each(|(x, weight)| *x = *x * scale * weight);
    }
    let (first, second) = head.split_at_mut(cos.len());
    for (((a, b), cos), sin) in first.iter_mut().zip(second).zip(cos).zip(sin) {
        (*a, *b) = (*a * cos - *b * sin, *b * cos + *a * sin);
    }
}

impl Kernels {
    /// Returns the queries by KV head, then token, then head of the group, so that the rows that
    /// read one KV head lie together.
    pub(super) fn store(
        &self,
        qkv: &[f32],
        cache: &mut KvCache,
        sequences: &[Sequence],
        attention: &Attention,
        stored_heads: usize,
    ) -> Vec<f32> {
        let layout = cache.layout;
        let (heads, kv_heads, dim) = (attention.heads, layout.kv_heads, layout.head_dim);
        let (group, width) = (heads / kv_heads, (heads + stored_heads) * dim);
        let tokens = qkv.len() / width;
        let (rotary, angles) = (&attention.rotary, attention.rotary.cos.len() / tokens);
        let query_norm = attention.qk_norm.as_ref().map(|norm| (norm.query, norm.eps));
        let key_norm = attention.qk_norm.as_ref().map(|norm| (norm.key, norm.eps));

        let runs = runs(sequences);
        let mut written: Vec<usize> = runs.iter().map(|run| run.block).collect();
        written.sort_unstable();
        let mut queries = vec![0.0; tokens * heads * dim];
        let (shared_queries, bytes) = (SharedMut::new(&mut queries), SharedMut::new(cache.bytes_mut()));
        let store_run = |index: usize| {
            let run = &runs[index];
            // SAFETY: runs go to different threads only if no two have the same block.
            let block = unsafe {
                bytes.part(run.block * layout.block_bytes()..(run.block + 1) * layout.block_bytes())
            };
            let mut key = vec![0.0; dim];
            with_simd!(self.isa, |s| {
                for (offset, token) in (run.offset..).zip(run.tokens.clone()) {
                    let (cos, sin) =
                        (&rotary.cos[token * angles..][..angles], &rotary.sin[token * angles..][..angles]);
                    let head =
                        |index: usize, count: usize| &qkv[token * width + index * dim..][..count * dim];
                    for kv_head in 0..kv_heads {
                        let at = (kv_head * tokens + token) * group * dim;
                        // SAFETY: a token is in one run.
                        let queries = unsafe { shared_queries.part(at..at + group * dim) };
                        queries.copy_from_slice(head(kv_head * group, group));
                        for query in queries.chunks_exact_mut(dim) {
                            norm_rotate(s, query, query_norm, cos, sin);
                            query.iter_mut().for_each(|x| *x *= attention.scale);
                        }
                        if stored_heads == 0 {
                            continue;
                        }
                        key.copy_from_slice(head(heads + kv_head, 1));
                        norm_rotate(s, &mut key, key_norm, cos, sin);
                        let value = if layout.latent { &[] } else { head(heads + kv_heads + kv_head, 1) };
                        layout.write(s, block, kv_head, offset, &key, value);
                    }
                }
            })
        };
        if written.windows(2).all(|pair| pair[0] != pair[1]) {
            self.pool.run(runs.len(), &store_run);
        } else {
            (0..runs.len()).for_each(store_run);
        }
        queries
    }
}
