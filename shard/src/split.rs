//! Decides which heads, MLP columns and vocabulary rows each rank holds.

use std::ops::Range;

use anyhow::{Result, ensure};

use crate::config::Config;

/// Cuts fall on multiples of this where they can, so that quantization groups stay whole.
const GRAIN: usize = 32;

/// One rank's place among all.
#[derive(Clone, Copy, Debug)]
pub struct Split {
    pub rank: usize,
    pub world_size: usize,
}

/// A rank's attention heads. Each of its KV heads serves the same number of its query heads.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: Range<usize>,
    pub kv: Range<usize>,
}

impl Split {
    pub fn new(config: &Config, rank: usize, world_size: usize) -> Result<Self> {
        let parts =
            config.layers.iter().flat_map(|layer| layer.feed_forward.widths().chain([layer.mixer.parts()]));
        Self::within((config.heads, parts.fold(config.vocab_size, usize::min)), rank, world_size)
    }

    /// For a model with so many attention `heads`, which has parts enough for `most` ranks.
    pub fn within((heads, most): (usize, usize), rank: usize, world_size: usize) -> Result<Self> {
        ensure!(
            (1..=most).contains(&world_size),
            "this model, with {heads} attention heads, cannot be split over {world_size} shards; \
             the counts that work are 1 to {most}"
        );
        ensure!(rank < world_size, "--rank must be below --world-size ({world_size}), not {rank}");
        Ok(Self { rank, world_size })
    }

    /// Where there are too few `parts` to go round, every rank has all of them.
    pub fn or_whole(self, parts: usize) -> Self {
        if parts < self.world_size { Self { rank: 0, world_size: 1 } } else { self }
    }

    /// Whole groups of query heads with their KV heads or, where ranks outnumber those, a part of one group.
    pub fn heads(self, heads: usize, kv_heads: usize) -> Heads {
        let group = heads / kv_heads;
        if self.world_size <= kv_heads {
            let kv = piece(kv_heads, self.world_size, self.rank);
            return Heads { query: kv.start * group..kv.end * group, kv };
        }
        let ranks_of = |head| piece(self.world_size, kv_heads, head);
        let head = (0..kv_heads).take_while(|head| ranks_of(*head).end <= self.rank).count();
        let part = piece(group, ranks_of(head).len(), self.rank - ranks_of(head).start);
        Heads { query: head * group + part.start..head * group + part.end, kv: head..head + 1 }
    }

    /// This rank's part of an MLP's width or of the vocabulary.
    pub fn share(self, total: usize) -> Range<usize> {
        let grain = if total >= GRAIN * self.world_size { GRAIN } else { 1 };
        // The last ranks get the larger shares, as the first have any extra heads and rank 0 also samples.
        let grains = total.div_ceil(grain);
        let part = piece(grains, self.world_size, self.world_size - 1 - self.rank);
        (grains - part.end) * grain..((grains - part.start) * grain).min(total)
    }
}

/// One of `count` nearly equal pieces, the larger ones first.
fn piece(total: usize, count: usize, index: usize) -> Range<usize> {
    let start = |index: usize| index * (total / count) + index.min(total % count);
    start(index)..start(index + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn ranks(world_size: usize) -> impl Iterator<Item = Split> {
        (0..world_size).map(move |rank| Split { rank, world_size })
    }

    #[test]
    fn every_head_is_on_one_rank_with_its_own_kv_head() {
        for (kv_heads, group) in (1..=8).flat_map(|kv_heads| (1..=7).map(move |group| (kv_heads, group))) {
            let heads = kv_heads * group;
            for world_size in 1..=heads {
                let mut pairs = Vec::new();
                for Heads { query, kv } in ranks(world_size).map(|split| split.heads(heads, kv_heads)) {
                    assert!(!query.is_empty() && query.len().is_multiple_of(kv.len()));
                    let local_group = query.len() / kv.len();
                    pairs.extend(
                        query.enumerate().map(|(local, head)| (head, kv.start + local / local_group)),
                    );
                }
                assert_eq!(pairs, (0..heads).map(|head| (head, head / group)).collect::<Vec<_>>());
            }
        }
    }

    #[test]
    fn shares_cover_everything_once() {
        for total in [9, 31, 64, 100, 289, 1536, 49_153] {
            for world_size in 1..=9 {
                let shares: Vec<_> = ranks(world_size).map(|split| split.share(total)).collect();
                assert!(shares.iter().all(|share| !share.is_empty()));
                assert!(total < GRAIN * world_size || shares.iter().all(|share| share.start % GRAIN == 0));
                assert!(shares.into_iter().flatten().eq(0..total));
            }
        }
    }
}
