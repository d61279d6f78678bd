//! What the open requests of all models share: their number, their memory and the threads for their CPU work.

use std::sync::Arc;

use super::budget::Budget;
use super::permits::Permits;
use super::workers::Workers;
use super::workspace::Workspace;
use crate::options::RequestOptions;

pub struct Intake {
    pub options: RequestOptions,
    pub(super) permits: Arc<Permits>,
    pub(super) answer_budget: Arc<Budget>,
    pub(super) workspace: Workspace,
    pub(super) workers: Workers,
}

impl Intake {
    pub fn new(options: &RequestOptions) -> Arc<Self> {
        Arc::new(Self {
            options: options.clone(),
            permits: Permits::new(options.max_concurrent_requests.get()),
            answer_budget: Budget::for_answers(options.max_answer_memory.get() as usize),
            workspace: Workspace::new(),
            workers: Workers::new(options.validation_workers.get()),
        })
    }
}

/// A model that requests are opened for.
pub trait Served: Send + Sync + 'static {
    fn intake(&self) -> &Intake;
}
