//! Keeps the constraints, and computes their masks on other threads while a forward pass runs.

use std::collections::HashMap;
use std::panic::{AssertUnwindSafe, catch_unwind};

use futures_util::future::try_join_all;
use tengen_proto::{Mask, Sample};

use crate::Constraint;
use crate::scheduler::SequenceId;

/// A mask takes far less time than a forward pass, so one thread computes this many.
const MASKS_PER_TASK: usize = 16;

struct ConstraintState {
    constraint: Box<dyn Constraint>,
    /// The token sampled under the last mask.
    last_token: Option<u32>,
}

impl ConstraintState {
    fn next_mask(&mut self) -> Result<Vec<u8>, String> {
        if let Some(token) = self.last_token.take() {
            self.constraint.accept(token)?;
        }
        let mask = self.constraint.mask()?;
        match mask.iter().any(|&bits| bits != 0) {
            true => Ok(mask),
            false => Err("the grammar allows no further token".into()),
        }
    }
}

type Errors = HashMap<SequenceId, String>;

#[derive(Default)]
pub struct Masks(HashMap<SequenceId, ConstraintState>);

impl Masks {
    pub fn insert(&mut self, id: SequenceId, constraint: Box<dyn Constraint>) {
        self.0.insert(id, ConstraintState { constraint, last_token: None });
    }

    pub fn remove(&mut self, id: SequenceId) {
        self.0.remove(&id);
    }

    pub fn sampled(&mut self, id: SequenceId, token: u32) {
        if let Some(state) = self.0.get_mut(&id) {
            state.last_token = Some(token);
        }
    }

    /// The masks of these sequences, and the errors of those whose sample must be thrown away.
    pub async fn compute(&mut self, ids: &[SequenceId]) -> Result<(Sample, Errors), String> {
        let tasks = ids.chunks(MASKS_PER_TASK).map(|ids| {
            let states: Vec<_> = ids.iter().filter_map(|id| self.0.remove_entry(id)).collect();
            let advance = |(id, mut state): (_, ConstraintState)| {
                let mask = catch_unwind(AssertUnwindSafe(|| state.next_mask()));
                (id, state, mask.unwrap_or_else(|_| Err("the grammar could not be followed".into())))
            };
            tokio::task::spawn_blocking(move || states.into_iter().map(advance).collect::<Vec<_>>())
        });
        let done = try_join_all(tasks).await.map_err(|error| format!("cannot compute masks: {error}"))?;
        let (mut sample, mut errors) = (Sample::default(), HashMap::new());
        for (id, state, mask) in done.into_iter().flatten() {
            self.0.insert(id, state);
            let allowed = mask.unwrap_or_else(|error| {
                errors.insert(id, error);
                vec![u8::MAX]
            });
            sample.masks.push(Mask { allowed: allowed.into() });
        }
        Ok((sample, errors))
    }
}
