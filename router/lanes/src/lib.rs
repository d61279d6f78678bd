//! Runs CPU work off the async threads. Cheap and costly work take different lanes, so that the one never
//! waits for the other. Knows nothing of what the work is.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, PoisonError, Weak};
use std::thread;
use std::time::Duration;

use tokio::sync::{self, OwnedSemaphorePermit, Semaphore, oneshot};

/// On a busy core, background work gets about a tenth of what a shard's thread gets.
#[cfg(target_os = "linux")]
const BACKGROUND_NICENESS: i32 = 10;

#[derive(Debug, thiserror::Error)]
#[error("the work panicked, or its thread could not start")]
pub struct Lost;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Priority {
    Normal,
    /// Gives way to the shards and to the router's other threads.
    Background,
}

impl Priority {
    /// Does `work` at once. It runs on even if the future is dropped.
    pub async fn run<T: Send + 'static>(self, work: impl FnOnce() -> T + Send + 'static) -> Result<T, Lost> {
        if self == Self::Normal {
            return tokio::task::spawn_blocking(work).await.map_err(|_| Lost);
        }
        // A thread of its own, since only root can raise a priority again.
        let (sender, outcome) = oneshot::channel();
        let background = move || {
            #[cfg(target_os = "linux")]
            // SAFETY: `nice` touches no memory. On Linux it changes the calling thread alone.
            unsafe {
                libc::nice(BACKGROUND_NICENESS);
            }
            let _ = sender.send(work());
        };
        thread::Builder::new().name("background".into()).spawn(background).map_err(|_| Lost)?;
        outcome.await.map_err(|_| Lost)
    }
}

/// Runs a bounded number of jobs at once. Callers that wait take turns, however many jobs each has.
pub struct Lane {
    priority: Priority,
    permits: Arc<Semaphore>,
    /// A caller's jobs pass its turnstile one by one, so the queue for permits holds one job of each caller.
    turnstiles: Mutex<HashMap<String, Weak<sync::Mutex<()>>>>,
}

impl Lane {
    pub fn new(width: usize, priority: Priority) -> Self {
        let permits = Arc::new(Semaphore::new(width.clamp(1, Semaphore::MAX_PERMITS)));
        Self { priority, permits, turnstiles: Mutex::default() }
    }

    /// Dropping the future gives up the place in the queue. Work that has begun keeps its permit until it ends.
    pub async fn run<T: Send + 'static>(
        &self,
        caller: &str,
        work: impl FnOnce() -> T + Send + 'static,
    ) -> Result<T, Lost> {
        let permit = self.enter(caller).await?;
        self.priority.run(move || (work(), permit).0).await
    }

    async fn enter(&self, caller: &str) -> Result<OwnedSemaphorePermit, Lost> {
        if let Ok(permit) = Arc::clone(&self.permits).try_acquire_owned() {
            return Ok(permit);
        }
        let turnstile = self.turnstile(caller);
        let _turn = turnstile.lock().await;
        Arc::clone(&self.permits).acquire_owned().await.map_err(|_| Lost)
    }

    fn turnstile(&self, caller: &str) -> Arc<sync::Mutex<()>> {
        let mut turnstiles = self.turnstiles.lock().unwrap_or_else(PoisonError::into_inner);
        turnstiles.get(caller).and_then(Weak::upgrade).unwrap_or_else(|| {
            let turnstile = Arc::default();
            turnstiles.retain(|_, other| other.strong_count() > 0);
            turnstiles.insert(caller.into(), Arc::downgrade(&turnstile));
            turnstile
        })
    }
}

/// The CPU time that the calling thread has used. Unlike the wall clock, it does not depend on the load.
pub fn thread_cpu_time() -> Duration {
    cpu_time(libc::CLOCK_THREAD_CPUTIME_ID)
}

/// The CPU time that all threads of this process have used.
pub fn process_cpu_time() -> Duration {
    cpu_time(libc::CLOCK_PROCESS_CPUTIME_ID)
}

fn cpu_time(clock: libc::clockid_t) -> Duration {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a whole `timespec` that outlives the call.
    unsafe { libc::clock_gettime(clock, &mut time) };
    Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn callers_take_turns_however_many_jobs_each_has() {
        let lane = Arc::new(Lane::new(1, Priority::Background));
        let order = Arc::new(Mutex::new(String::new()));
        let full = lane.enter("").await.unwrap();
        let mut jobs = Vec::new();
        for caller in ["a", "a", "a", "a", "b", "b"] {
            let (lane, order) = (lane.clone(), order.clone());
            let job = async move { lane.run(caller, move || order.lock().unwrap().push_str(caller)).await };
            jobs.push(tokio::spawn(job));
            tokio::task::yield_now().await;
        }
        drop(full);
        for job in jobs {
            job.await.unwrap().unwrap();
        }
        assert_eq!(*order.lock().unwrap(), "ababaa");
    }
}
