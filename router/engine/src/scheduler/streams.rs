//! Chooses the decoding sequences of a step. All of them run, unless a large party would make the step long
//! for a small one. Its sequences then take turns.

use std::collections::BTreeMap;

use super::Scheduler;
use super::costs::Target;
use super::ledger::{CallId, CallerId};
use super::sequence::Sequence;

/// No party is cut below this many rows, or below the rows of the smallest party beside it.
const MIN_ROWS: usize = 8;

struct Stream {
    index: usize,
    /// How many streams of its call, and of its caller, come before it.
    in_call: usize,
    in_caller: usize,
}

impl Scheduler {
    /// Oldest first.
    pub(super) fn streams(&self) -> Vec<usize> {
        let decoding = self.select(Sequence::is_decoding);
        if !self.ledger.is_shared() || decoding.len() <= MIN_ROWS {
            return decoding;
        }
        let mut active: BTreeMap<CallerId, BTreeMap<CallId, usize>> = BTreeMap::new();
        for owner in self.sequences.iter().filter(|s| s.is_active()).map(Sequence::owner) {
            *active.entry(owner.caller).or_default().entry(owner.call).or_default() += 1;
        }
        let floor = |smallest: Option<usize>| smallest.unwrap_or(0).max(MIN_ROWS);
        let caller_floor = floor(active.values().map(|calls| calls.values().sum()).min());
        let call_floors: BTreeMap<_, _> =
            active.iter().map(|(caller, calls)| (caller, floor(calls.values().copied().min()))).collect();
        let is_sure = |stream: &Stream| {
            let owner = self.sequences[stream.index].owner();
            let rescued = stream.in_call == 0 && self.ledger.rescued() == Some(owner.call);
            rescued || (stream.in_caller < caller_floor && stream.in_call < call_floors[&owner.caller])
        };

        let (sure, spare): (Vec<_>, Vec<_>) = self.in_turns(decoding).into_iter().partition(is_sure);
        let mut budget = self.costs.budget(Target::INTERACTIVE, 0.0, usize::MAX);
        let (sure_rows, mut chosen) = (sure.len(), Vec::new());
        for Stream { index, .. } in sure.into_iter().chain(spare) {
            let position = self.sequences[index].computed;
            if chosen.len() >= sure_rows && budget.tokens(position) == 0 {
                break;
            }
            budget.spend(position, 1, false);
            chosen.push(index);
        }
        chosen.sort_unstable();
        chosen
    }

    /// One of each caller in turn, and within a caller one of each call. Those that have waited longest lead.
    fn in_turns(&self, mut indexes: Vec<usize>) -> Vec<Stream> {
        let owner = |index: usize| self.sequences[index].owner();
        indexes.sort_by_key(|&index| self.sequences[index].last_step);
        let (mut calls, mut callers) = (BTreeMap::new(), BTreeMap::new());
        let number = |index| Stream { index, in_call: next(&mut calls, owner(index).call), in_caller: 0 };
        let mut streams: Vec<_> = indexes.into_iter().map(number).collect();
        streams.sort_by_key(|stream| (owner(stream.index).priority, stream.in_call));
        streams
            .iter_mut()
            .for_each(|stream| stream.in_caller = next(&mut callers, owner(stream.index).caller));
        streams.sort_by_key(|stream| stream.in_caller);
        streams
    }
}

/// Counts from 0 for each party.
fn next<Party: Ord>(counts: &mut BTreeMap<Party, usize>, party: Party) -> usize {
    *counts.entry(party).and_modify(|count| *count += 1).or_default()
}
