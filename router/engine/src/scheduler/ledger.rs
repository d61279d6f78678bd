//! Remembers which callers and calls have been kept waiting. Knows nothing of slots or blocks.

use std::collections::BTreeMap;
use std::mem;
use std::time::Duration;

/// When not all fit at once, a party waits this many steps for its turn, and a turn lasts as many.
pub const TURN_STEPS: u32 = 64;
/// Enough to get in at once.
const NEWCOMER_CREDIT: f64 = 256.0;
/// What is left of it after the first token: enough for a short answer, and too little to keep the next newcomer out.
const ANSWER_CREDIT: f64 = 96.0;
/// The steps of a short answer, in which no other party's turn begins.
const ANSWER_STEPS: u32 = 32;
const MAX_CREDIT: f64 = 1024.0;
/// A call that gets nothing for this long is rescued, whatever its priority and size.
pub const STARVATION: Duration = Duration::from_secs(30);
/// After a rescue, the usual rules hold for this many times as long.
const REST_AFTER_RESCUE: u32 = 3;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct CallerId(pub u64);

/// Counts up in order of arrival.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CallId(pub u64);

/// Whom a sequence works for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Owner {
    pub caller: CallerId,
    pub call: CallId,
    /// Among one caller's calls, lower goes first.
    pub priority: i64,
}

/// The record of a party, which is a caller or a call. It is served by a step that takes it further than it
/// has ever been, so recomputing after a preemption costs it nothing.
#[derive(Clone, Copy, Debug, Default)]
pub struct Account {
    /// In steps. It rises while others are served, and falls while the party is.
    pub credit: f64,
    pub has_token: bool,
    /// Steps since it was last served, and the time of that step.
    waited: u32,
    served_at: Duration,
    turn_left: u32,
    answer_steps_left: u32,
    sequences: usize,
    /// In the current step.
    served: bool,
    wanting: bool,
}

impl Account {
    pub fn is_due(&self) -> bool {
        self.waited >= TURN_STEPS
    }

    pub fn has_just_begun(&self) -> bool {
        self.answer_steps_left > 0
    }

    /// From the end of a long wait until it has been served for as long.
    pub fn has_turn(&self) -> bool {
        self.is_due() || self.turn_left > 0
    }
}

struct Rescue {
    call: CallId,
    began: Duration,
    steps_left: u32,
}

#[derive(Default)]
pub struct Ledger {
    callers: BTreeMap<CallerId, Account>,
    calls: BTreeMap<CallId, Account>,
    /// The sum of all steps' durations.
    now: Duration,
    rescue: Option<Rescue>,
    next_rescue: Duration,
}

impl Ledger {
    pub fn open(&mut self, owner: Owner, sequences: usize) {
        if sequences > 0 {
            let new = Account { credit: NEWCOMER_CREDIT, served_at: self.now, ..Account::default() };
            self.callers.entry(owner.caller).or_insert(new).sequences += sequences;
            self.calls.entry(owner.call).or_insert(new).sequences += sequences;
        }
    }

    /// An account goes with its last sequence.
    pub fn close(&mut self, owner: Owner) {
        self.accounts(owner).for_each(|account| account.sequences -= 1);
        self.callers.retain(|_, account| account.sequences > 0);
        self.calls.retain(|_, account| account.sequences > 0);
    }

    pub fn caller(&self, owner: Owner) -> Account {
        self.callers.get(&owner.caller).copied().unwrap_or_default()
    }

    pub fn call(&self, owner: Owner) -> Account {
        self.calls.get(&owner.call).copied().unwrap_or_default()
    }

    pub fn is_shared(&self) -> bool {
        self.calls.len() > 1
    }

    /// The call that may keep one sequence running, at anybody's cost.
    pub fn rescued(&self) -> Option<CallId> {
        self.rescue.as_ref().map(|rescue| rescue.call)
    }

    pub fn serve(&mut self, owner: Owner, with_token: bool) {
        for account in self.accounts(owner) {
            account.served = true;
            if with_token && !mem::replace(&mut account.has_token, true) {
                account.credit = account.credit.min(ANSWER_CREDIT);
                account.answer_steps_left = ANSWER_STEPS;
            }
        }
    }

    /// Ends a step. `wanting` has the owner of each sequence that could use the next one.
    pub fn settle(&mut self, wanting: impl Iterator<Item = Owner>, elapsed: Duration) {
        self.now += elapsed;
        let mut previous = None;
        for owner in wanting.filter(|owner| previous.replace(owner.call) != Some(owner.call)) {
            self.accounts(owner).for_each(|account| account.wanting = true);
        }
        self.follow_rescue();
        settle(&mut self.callers, self.now);
        settle(&mut self.calls, self.now);
        if self.rescue.is_none() && self.now >= self.next_rescue {
            let longest = self.calls.iter().min_by_key(|(_, account)| account.served_at);
            let starved = longest.filter(|(_, account)| self.now - account.served_at >= STARVATION);
            self.rescue = starved.map(|(&call, _)| Rescue { call, began: self.now, steps_left: TURN_STEPS });
        }
    }

    fn follow_rescue(&mut self) {
        let Some(rescue) = &mut self.rescue else { return };
        let account = self.calls.get(&rescue.call).filter(|account| account.wanting);
        rescue.steps_left = account.map_or(0, |account| rescue.steps_left - u32::from(account.served));
        if rescue.steps_left == 0 {
            self.next_rescue = self.now + (self.now - rescue.began) * REST_AFTER_RESCUE;
            self.rescue = None;
        }
    }

    fn accounts(&mut self, owner: Owner) -> impl Iterator<Item = &mut Account> {
        [self.callers.get_mut(&owner.caller), self.calls.get_mut(&owner.call)].into_iter().flatten()
    }
}

/// Those left out are owed the part of a step that an equal split would have given them.
fn settle<Id>(accounts: &mut BTreeMap<Id, Account>, now: Duration) {
    let count = |test: fn(&Account) -> bool| accounts.values().filter(|account| test(account)).count() as f64;
    let owed = count(|account| account.served) / count(|account| account.served || account.wanting).max(1.0);
    for account in accounts.values_mut() {
        if account.served {
            account.credit = (account.credit - 1.0).max(0.0);
            account.answer_steps_left = account.answer_steps_left.saturating_sub(1);
            account.turn_left =
                if account.is_due() { TURN_STEPS } else { account.turn_left.saturating_sub(1) };
        }
        if account.wanting && !account.served {
            account.credit = (account.credit + owed).min(MAX_CREDIT);
            account.waited = account.waited.saturating_add(1);
        } else {
            (account.waited, account.served_at) = (0, now);
        }
        (account.served, account.wanting) = (false, false);
    }
}
