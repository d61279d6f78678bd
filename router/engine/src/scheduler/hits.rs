//! Lets a sequence skip the longest cached prefix at which every kind of layer can resume, and that cuts no span.

use tengen_proto::{BLOCK_TOKENS, BlockId};

use super::Scheduler;
use super::recurrent::snapshot_border;

impl Scheduler {
    /// The full blocks that a sequence could skip, and where those that are cached end.
    pub(super) fn cache_hits(&mut self, index: usize) -> (Vec<BlockId>, usize) {
        let (sequence, groups) = (&mut self.sequences[index], &self.settings.groups);
        let mut hits = sequence.cache_hits(&self.blocks);
        let first = sequence.computed / BLOCK_TOKENS;
        let cached_end = first + hits.len();
        if !hits.is_empty()
            && (groups.has_window() || groups.is_recurrent() || self.settings.whole_span_tokens > 0)
        {
            let scanned = sequence.window.before(sequence.computed).start;
            // The window blocks from `window_start` up to `block` are all cached.
            let (mut window_start, mut end) = (scanned, first);
            for block in scanned..cached_end {
                let hash = sequence.hash(block);
                if groups.has_window() && self.window_blocks.find(&hash).is_none() {
                    window_start = block + 1;
                }
                if window_start <= sequence.window.before((block + 1) * BLOCK_TOKENS).start
                    && (!groups.is_recurrent() || self.states.find(&hash).is_some())
                    && self.settings.span_across(&sequence.request, (block + 1) * BLOCK_TOKENS).is_none()
                {
                    end = end.max(block + 1);
                }
            }
            hits.truncate(end - first);
        }
        (hits, cached_end * BLOCK_TOKENS)
    }

    /// Skips the blocks that the cache holds, which others may have filled since the last step.
    pub(super) fn take_cache_hits(&mut self, index: usize) {
        let (hits, cached_end) = self.cache_hits(index);
        let sequence = &mut self.sequences[index];
        if cached_end > sequence.computed {
            sequence.fork = cached_end;
            sequence.missed_fork =
                (sequence.computed / BLOCK_TOKENS + hits.len()) * BLOCK_TOKENS < cached_end;
        }
        if hits.is_empty() {
            return;
        }
        let hits: Vec<_> = hits.into_iter().map(|block| self.blocks.share(block)).collect();
        sequence.release_blocks(sequence.computed / BLOCK_TOKENS, &mut self.blocks);
        sequence.blocks.extend(hits);
        sequence.computed = sequence.blocks.len() * BLOCK_TOKENS;
        sequence.take_scores(&self.blocks);

        let window = sequence.window.before(sequence.computed);
        let window = window.filter_map(|block| self.window_blocks.take(&sequence.hash(block))).collect();
        let kept = sequence.kept_windows();
        sequence.window.jump(sequence.computed, window, &kept, &mut self.window_blocks);
        // Other chats still start from the preamble, though this one has skipped it.
        if let border @ 1.. = snapshot_border(sequence.request.preamble.min(sequence.computed)) {
            self.states.keep(&sequence.hash(border / BLOCK_TOKENS - 1));
        }
        let snapshot = self.states.take(&sequence.hash(sequence.blocks.len() - 1));
        if let Some(state) = std::mem::replace(&mut sequence.recurrent, snapshot) {
            self.states.pass(state);
        }

        // Finding its own blocks again after a preemption is not a hit.
        let saved = sequence.computed.min(sequence.request.prompt.len()).saturating_sub(sequence.reached);
        sequence.reached = sequence.reached.max(sequence.computed);
        sequence.cached_tokens += saved;
        self.counts.cached_tokens += saved as u64;
        if self.settings.groups.has_window() {
            self.retire_windows(index);
        }
    }

    /// Gives back the windows of a chat's earlier turns, which would otherwise add up to all its blocks.
    fn retire_windows(&mut self, index: usize) {
        let sequence = &mut self.sequences[index];
        let [prompt_end, fork] = sequence.kept_windows();
        let preamble = sequence.window.around(sequence.request.preamble, BLOCK_TOKENS);
        let first_needed =
            prompt_end.start.min(fork.start).min(sequence.window.before(sequence.computed).start);
        for block in (0..first_needed).filter(|block| !preamble.contains(block)) {
            self.window_blocks.demote(&sequence.hash(block));
        }
    }
}
