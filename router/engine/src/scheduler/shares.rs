//! Who holds how much, and the rules that follow from it: who is next in line, and who yields to whom.
//!
//! Sequences of two callers compete as those callers, and sequences of one caller as their calls.

use std::cmp::{Ordering, Reverse};
use std::collections::BTreeMap;

use super::Scheduler;
use super::groups::Pool;
use super::ledger::{Account, CallId, CallerId, Owner, TURN_STEPS};
use super::sequence::{FeatureRun, Sequence};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Resource {
    Slots,
    /// Slots whose holder must give up its recurrent state too, and so be recomputed.
    States,
    Blocks,
}

/// What a sequence lacks.
#[derive(Clone, Copy)]
pub struct Claim {
    pub owner: Owner,
    pub resource: Resource,
    pub amount: usize,
    /// It has a slot already, and needs room to go on.
    pub growing: bool,
    /// Its next image is not encoded.
    pub needs_encoder: bool,
}

/// A sequence that has something to give up.
#[derive(Clone, Copy)]
pub struct Holder {
    pub index: usize,
    pub seated: bool,
    /// Blocks that no other sequence holds, the promised ones included.
    own_blocks: usize,
    /// It has at least doubled since its admission, so a recomputation would not outweigh what it gained.
    amortized: bool,
    /// It has reached an image that is being encoded, or that it has yet to read to its end.
    at_image: bool,
}

/// A caller or a call.
#[derive(Clone, Copy, Default)]
struct Party {
    account: Account,
    slots: usize,
    /// A block counts in equal parts for each sequence that holds it.
    blocks: f64,
    calls: usize,
}

impl Party {
    fn held(&self, resource: Resource) -> f64 {
        if resource == Resource::Blocks { self.blocks } else { self.slots as f64 }
    }
}

#[derive(Clone)]
struct CallShare {
    owner: Owner,
    party: Party,
    /// Oldest first.
    holders: Vec<Holder>,
}

impl CallShare {
    /// The place in `holders` of the sequence that would yield.
    fn youngest(&self, resource: Resource) -> Option<usize> {
        self.holders.iter().rposition(|holder| holder.seated || resource == Resource::Blocks)
    }
}

/// A snapshot, which its user keeps up to date as sequences come and go. Paused ones are not in it.
#[derive(Clone)]
pub struct Shares {
    capacity: Party,
    callers: BTreeMap<CallerId, Party>,
    calls: BTreeMap<CallId, CallShare>,
    rescued: Option<CallId>,
}

impl Scheduler {
    /// `Resource::Blocks` stands for those of `pool`.
    pub(super) fn shares(&self, pool: Pool) -> Shares {
        let capacity = Party {
            slots: self.settings.slots as usize,
            blocks: self.pool(pool).capacity() as f64,
            ..Party::default()
        };
        let (callers, calls) = Default::default();
        let mut shares = Shares { capacity, callers, calls, rescued: self.ledger.rescued() };
        for (index, sequence) in self.sequences.iter().enumerate().filter(|(_, s)| !s.state.is_paused()) {
            let owner = sequence.owner();
            let call = shares.calls.entry(owner.call).or_insert_with(|| {
                let party = |account| Party { account, ..Party::default() };
                shares.callers.entry(owner.caller).or_insert(party(self.ledger.caller(owner))).calls += 1;
                CallShare { owner, party: party(self.ledger.call(owner)), holders: Vec::new() }
            });
            // A call that is alone has nobody to be compared with.
            if sequence.holds_anything() && self.ledger.is_shared() {
                let (holder, blocks) = self.holder(index, sequence, pool);
                call.holders.push(holder);
                shares.add(owner, holder.seated.into(), blocks);
            }
        }
        shares
    }

    /// Also gives its part of the blocks.
    fn holder(&self, index: usize, sequence: &Sequence, pool: Pool) -> (Holder, f64) {
        let mut own_blocks = sequence.promised_blocks(pool);
        let mut shared = 0.0;
        for &block in sequence.held(pool) {
            match self.pool(pool).holders(block) {
                1 => own_blocks += 1,
                holders => shared += 1.0 / f64::from(holders),
            }
        }
        let amortized = sequence.tokens.len() >= 2 * sequence.admitted.1;
        let is_begun = |run: FeatureRun| {
            run.positions.start == sequence.computed && self.images.slot(&run.image.hash).is_some()
        };
        let at_image = sequence.next_features().is_some_and(is_begun);
        (
            Holder { index, seated: sequence.is_seated(), own_blocks, amortized, at_image },
            own_blocks as f64 + shared,
        )
    }
}

impl Shares {
    pub fn add(&mut self, owner: Owner, slots: isize, blocks: f64) {
        let call = self.calls.get_mut(&owner.call).map(|call| &mut call.party);
        for party in [self.callers.get_mut(&owner.caller), call].into_iter().flatten() {
            party.slots = party.slots.saturating_add_signed(slots);
            party.blocks += blocks;
        }
    }

    /// Takes note that `victim` has given up its slot, and this many blocks.
    pub fn remove(&mut self, owner: Owner, victim: Holder, blocks: usize) {
        self.add(owner, -isize::from(victim.seated), -(blocks as f64));
        if let Some(call) = self.calls.get_mut(&owner.call) {
            call.holders.retain(|holder| holder.index != victim.index);
        }
    }

    /// The call to admit a sequence of: within the caller that has least, the call that has least.
    pub fn first_in_line(&self, waiting: impl Iterator<Item = CallId>) -> Option<CallId> {
        let place = |party: &Party| {
            let part = |resource| party.held(resource) / self.capacity.held(resource);
            let dominant_share = part(Resource::Slots).max(part(Resource::Blocks));
            (
                sortable(if party.slots == 0 { 0.0 } else { dominant_share }),
                Reverse(sortable(party.account.credit)),
            )
        };
        let first = waiting.filter_map(|id| self.calls.get(&id)).min_by_key(|call| {
            let rescued = self.rescued == Some(call.owner.call) && call.party.slots == 0;
            (!rescued, place(&self.caller(call.owner)), call.owner.priority, place(&call.party))
        });
        first.map(|call| call.owner.call)
    }

    /// Whether a call would stay within an equal split of the blocks, with this many more.
    pub fn is_within_share(&self, owner: Owner, blocks: usize) -> bool {
        let held = self.calls.get(&owner.call).map_or(0.0, |call| call.party.blocks);
        held + blocks as f64 <= self.call_share(owner, Resource::Blocks)
    }

    /// A sequence of another call that must make way: the youngest of the party that holds most.
    pub fn victim(&self, claim: Claim) -> Option<Holder> {
        let claimant = self.calls.get(&claim.owner.call)?;
        let others = self.calls.values().filter(|call| call.owner.call != claim.owner.call);
        let holders = others.filter_map(|call| Some((call, call.holders[call.youngest(claim.resource)?])));
        let yielding = holders.filter(|&(call, holder)| self.yields(call, holder, claimant, claim));
        let largest = yielding.max_by_key(|(call, _)| {
            let held = |party: &Party| {
                (sortable(party.held(claim.resource)), Reverse(sortable(party.account.credit)))
            };
            let is_foreign = call.owner.caller != claim.owner.caller;
            (is_foreign, held(&self.caller(call.owner)), call.owner.priority, held(&call.party))
        });
        largest.map(|(_, holder)| holder)
    }

    /// The sequence to preempt when every one waits for blocks that no rule gives it.
    pub fn last_resort(&self) -> Option<Holder> {
        let calls = self.calls.values().filter(|call| !call.holders.is_empty());
        let weakest = calls.max_by_key(|call| {
            let weakness = |party: &Party| (!party.account.has_turn(), sortable(party.blocks));
            let rescued = self.rescued == Some(call.owner.call);
            (!rescued, weakness(&self.caller(call.owner)), call.owner.priority, weakness(&call.party))
        });
        weakest?.holders.last().copied()
    }

    fn yields(&self, call: &CallShare, holder: Holder, claimant: &CallShare, claim: Claim) -> bool {
        // Two images that took turns could each evict the other, and neither would be read.
        if claim.needs_encoder && holder.at_image && holder.seated {
            return false;
        }
        if self.rescued == Some(call.owner.call) && holder.seated && call.party.slots == 1 {
            return false;
        }
        if self.rescued == Some(claim.owner.call) && is_shut_out(&claimant.party, claim) {
            return true;
        }
        if call.owner.caller != claim.owner.caller {
            let share = self.caller_share(claim.resource);
            return must_yield(&self.caller(call.owner), holder, &self.caller(claim.owner), claim, share);
        }
        match call.owner.priority.cmp(&claimant.owner.priority) {
            Ordering::Equal => {
                let share = self.call_share(claim.owner, claim.resource);
                must_yield(&call.party, holder, &claimant.party, claim, share)
            }
            order => order.is_gt(),
        }
    }

    fn caller(&self, owner: Owner) -> Party {
        self.callers.get(&owner.caller).copied().unwrap_or_default()
    }

    fn caller_share(&self, resource: Resource) -> f64 {
        self.capacity.held(resource) / self.callers.len() as f64
    }

    /// A caller's calls also split what it holds beyond its share.
    fn call_share(&self, owner: Owner, resource: Resource) -> f64 {
        let caller = self.caller(owner);
        self.caller_share(resource).max(caller.held(resource)) / caller.calls as f64
    }
}

/// Whether a party gets nothing from a step unless its claim is met.
fn is_shut_out(party: &Party, claim: Claim) -> bool {
    party.slots <= claim.growing.into()
}

/// Whether `party` gives up `holder`. `share` is what each party would get in an equal split.
fn must_yield(party: &Party, holder: Holder, claimant: &Party, claim: Claim, share: f64) -> bool {
    let for_slot = claim.resource == Resource::Slots;
    let (held, claimants) = (party.held(claim.resource), claimant.held(claim.resource));
    let for_blocks = claim.resource == Resource::Blocks;
    let (loss, wanted) =
        (if for_blocks { holder.own_blocks as f64 } else { 1.0 }, claimants + claim.amount as f64);
    let lead = claimant.account.credit - party.account.credit;

    let stays_ahead = party.slots > holder.seated.into() && held - loss >= wanted;
    let is_larger = (wanted <= share && held > share)
        || (claim.growing && is_shut_out(claimant, claim) && held >= claimants);
    if stays_ahead || (is_larger && !party.account.has_turn()) {
        return true;
    }
    if !is_shut_out(claimant, claim) {
        return false;
    }
    let newcomer_enters = !claimant.account.has_token && (for_slot || is_larger) && lead > 0.0;
    let turn_is_over = !(party.account.has_turn() || party.account.has_just_begun())
        && (for_slot || (for_blocks && held <= share) || holder.amortized);
    newcomer_enters || (turn_is_over && claimant.account.is_due() && lead > f64::from(TURN_STEPS))
}

/// Floats that are not negative sort as their bits do.
fn sortable(number: f64) -> u64 {
    if number > 0.0 { number.to_bits() } else { 0 }
}
