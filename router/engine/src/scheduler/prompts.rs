//! Splits a step's budget for prompts: equally between callers, and within a caller mostly to its smallest call.

use std::collections::{BTreeMap, HashMap, HashSet};

use tengen_proto::Forward;

use super::Scheduler;
use super::blocks::BlockHash;
use super::costs::{Budget, Target};
use super::ledger::{CallId, CallerId, Owner};
use super::sequence::Sequence;

/// A caller's oldest prompt gets its budget divided by this, so that shorter ones cannot starve it.
const OLDEST_SHARE: usize = 4;
/// Split any further, a step would finish nobody's prompt.
const MOST_CALLERS: usize = 4;
/// Of one row. Each scored token takes a whole row of logits in the shard.
const MAX_SCORED_TOKENS: usize = 128;

/// How much work each caller and each call has left.
#[derive(Default)]
pub struct Workloads {
    callers: BTreeMap<CallerId, usize>,
    calls: BTreeMap<CallId, usize>,
}

impl Workloads {
    pub fn of(work: impl Iterator<Item = (Owner, usize)>) -> Self {
        let mut workloads = Self::default();
        for (owner, amount) in work {
            *workloads.callers.entry(owner.caller).or_default() += amount;
            *workloads.calls.entry(owner.call).or_default() += amount;
        }
        workloads
    }

    /// Sorts the caller with least work first, and within it by priority and then by work.
    pub fn order(&self, owner: Owner) -> impl Ord + use<> {
        let (callers, calls) = (self.callers.get(&owner.caller), self.calls.get(&owner.call));
        (callers.copied(), owner.caller, owner.priority, calls.copied(), owner.call)
    }
}

/// What the rows of a step have been granted so far.
struct Grants<'a> {
    forward: &'a mut Forward,
    /// The blocks that they fill next.
    filling: HashSet<BlockHash>,
    /// For each sequence that waits for a snapshot, the one that will leave it.
    waits_for: HashMap<usize, usize>,
}

impl Scheduler {
    pub(super) fn grant_prompts(&mut self, decode_units: f64, forward: &mut Forward) {
        let waits_for = self.arrange_meetings();
        let prompts = self.select(|s| s.is_active() && !s.is_decoding() && self.computable(s) > 0);
        let shortest = prompts.iter().map(|&index| &self.sequences[index]).min_by_key(|s| s.gap());
        let Some(shortest) = shortest else { return };
        let budget_for = |target| self.costs.budget(target, decode_units, self.settings.max_prefill_tokens);
        let interactive = budget_for(Target::INTERACTIVE);
        let token_awaited = decode_units > 0.0 || shortest.gap() <= interactive.tokens(shortest.computed);
        let mut budget = if token_awaited { interactive } else { budget_for(Target::THROUGHPUT) };

        let mut grants = Grants { forward, filling: HashSet::new(), waits_for };
        self.grant_whole_span(&prompts, &mut grants);
        let callers = self.by_caller(prompts);
        for (place, prompts) in callers.iter().enumerate() {
            let parts = callers.len().min(MOST_CALLERS).saturating_sub(place).max(1);
            budget.lend(parts, |budget| {
                if let Some(oldest) = self.oldest(prompts) {
                    budget.lend(OLDEST_SHARE, |budget| self.grant_prompt(oldest, budget, &mut grants));
                }
                prompts.iter().for_each(|&index| self.grant_prompt(index, budget, &mut grants));
            });
        }
    }

    /// A span that cannot be cut may be over any share of the budget. So one of them, that which has waited
    /// longest, comes on top of it.
    fn grant_whole_span(&mut self, prompts: &[usize], grants: &mut Grants) {
        let spans = prompts.iter().filter_map(|&index| {
            let Sequence { request, computed, last_step, .. } = &self.sequences[index];
            Some((*last_step, index, self.settings.span_across(request, computed + 1)?.end - computed))
        });
        if let Some((_, index, tokens)) = spans.min()
            && self.grant(index, tokens, grants.forward) > 0
        {
            grants.filling.extend(self.next_block_hash(index));
        }
    }

    /// That of the block which a sequence fills next, if others could take it from the cache.
    fn next_block_hash(&mut self, index: usize) -> Option<BlockHash> {
        let can_hit = self.settings.prefix_caching && !self.settings.groups.is_recurrent();
        let sequence = &mut self.sequences[index];
        sequence.reusable_blocks().next().filter(|_| can_hit).map(|block| sequence.hash(block))
    }

    /// Those with least work come first, and the one that has waited longest is among the first few.
    fn by_caller(&self, mut prompts: Vec<usize>) -> Vec<Vec<usize>> {
        let sequence = |index: &usize| &self.sequences[*index];
        let pending = self.sequences.iter().filter(|s| s.wants_step() && !s.is_decoding());
        let work = Workloads::of(pending.map(|s| (s.owner(), s.gap())));
        prompts.sort_by_cached_key(|index| (work.order(sequence(index).owner()), sequence(index).gap()));
        let same_caller = |a: &usize, b: &usize| sequence(a).owner().caller == sequence(b).owner().caller;
        let mut callers: Vec<_> = prompts.chunk_by(same_caller).map(<[_]>::to_vec).collect();
        let last_step = |prompts: &Vec<usize>| prompts.iter().map(|index| sequence(index).last_step).max();
        if let Some(later) = callers.get_mut(MOST_CALLERS - 1..) {
            later.sort_by_cached_key(last_step);
        }
        callers
    }

    fn oldest(&self, prompts: &[usize]) -> Option<usize> {
        prompts.iter().copied().min_by_key(|&index| {
            let (sequence, owner) = (&self.sequences[index], self.sequences[index].owner());
            (self.ledger.rescued() != Some(owner.call), owner.priority, sequence.admitted.0, index)
        })
    }

    fn grant_prompt(&mut self, index: usize, budget: &mut Budget, grants: &mut Grants) {
        if let Some(&leader) = grants.waits_for.get(&index).filter(|_| self.sequences[index].planned == 0) {
            // Its share goes to the sequence that it waits for. If that one lacks blocks, it goes on alone.
            self.grant_prompt(leader, budget, grants);
            let leader = &self.sequences[leader];
            if leader.planned > 0 || leader.is_active() && self.computable(leader) == 0 {
                return;
            }
        }
        // If another row fills its next block, it takes that from the cache in the next step.
        let (next_hash, sequence) = (self.next_block_hash(index), &self.sequences[index]);
        if sequence.planned == 0 && next_hash.is_some_and(|hash| grants.filling.contains(&hash)) {
            return;
        }
        let (start, scored) = (sequence.computed + sequence.planned, sequence.scores.is_some());
        let rationed = scored || start < sequence.reached;
        let most = self.computable(sequence).min(if scored { MAX_SCORED_TOKENS } else { usize::MAX });
        let wanted = budget.prompt_tokens(start, rationed).min(most.saturating_sub(sequence.planned));
        let granted = self.grant(index, wanted, grants.forward);
        budget.spend(start, granted, rationed);
        grants.filling.extend(next_hash.filter(|_| granted > 0));
    }
}
