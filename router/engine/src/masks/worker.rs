//! Computes the masks of one call, one after another, since its choices share a lexer and its lock.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Mutex, Weak};
use std::thread;
use std::time::Duration;

use tengen_lanes::{Lane, Priority, thread_cpu_time};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender};

use crate::Constraint;
use crate::scheduler::SequenceId;

/// A call gives up its thread after this much work. If its masks average more, it moves to the slow lane.
const SLICE: Duration = Duration::from_millis(4);
const MAX_THREADS: usize = 8;
const BROKEN: &str = "the grammar could not be followed";

pub type SharedConstraint = Mutex<Box<dyn Constraint>>;
pub type Computed = (SequenceId, Result<Vec<u8>, String>);

pub struct Wanted {
    pub id: SequenceId,
    /// Gone if the sequence has been cancelled.
    pub constraint: Weak<SharedConstraint>,
    pub last_token: Option<u32>,
}

pub struct Lanes {
    quick: Lane,
    slow: Lane,
}

impl Lanes {
    pub fn new() -> Self {
        let threads = thread::available_parallelism().map_or(1, usize::from).min(MAX_THREADS);
        Self {
            quick: Lane::new(threads, Priority::Normal),
            slow: Lane::new(threads / 2, Priority::Background),
        }
    }
}

pub async fn serve(
    mut inbox: UnboundedReceiver<Wanted>,
    results: UnboundedSender<Vec<Computed>>,
    lanes: Arc<Lanes>,
    caller: Arc<str>,
) {
    let (mut arrived, mut average) = (Vec::new(), Duration::ZERO);
    while inbox.recv_many(&mut arrived, usize::MAX).await > 0 {
        let mut queue: VecDeque<_> = arrived.drain(..).collect();
        while !queue.is_empty() {
            let ids: Vec<_> = queue.iter().map(|wanted| wanted.id).collect();
            let lane = if average > SLICE { &lanes.slow } else { &lanes.quick };
            let slice = move || (compute_slice(&mut queue, &mut average), queue, average);
            let computed;
            (computed, queue, average) = lane.run(&caller, slice).await.unwrap_or_else(|_| {
                (ids.into_iter().map(|id| (id, Err(BROKEN.into()))).collect(), VecDeque::new(), SLICE)
            });
            // Only an engine that has stopped reads no more.
            let _ = results.send(computed);
        }
    }
}

fn compute_slice(queue: &mut VecDeque<Wanted>, average: &mut Duration) -> Vec<Computed> {
    let (mut computed, start) = (Vec::new(), thread_cpu_time());
    let mut now = start;
    while now - start < SLICE
        && let Some(Wanted { id, constraint, last_token }) = queue.pop_front()
    {
        let Some(constraint) = constraint.upgrade() else { continue };
        let mask = catch_unwind(AssertUnwindSafe(|| next_mask(&constraint, last_token)));
        computed.push((id, mask.unwrap_or_else(|_| Err(BROKEN.into()))));
        let before = std::mem::replace(&mut now, thread_cpu_time());
        *average = (*average * 3 + (now - before)) / 4;
    }
    computed
}

fn next_mask(constraint: &SharedConstraint, last_token: Option<u32>) -> Result<Vec<u8>, String> {
    let mut constraint = constraint.lock().map_err(|_| BROKEN)?;
    if let Some(token) = last_token {
        constraint.accept(token)?;
    }
    let mask = constraint.mask()?;
    match mask.iter().any(|&bits| bits != 0) {
        true => Ok(mask),
        false => Err("the grammar allows no further token".into()),
    }
}
