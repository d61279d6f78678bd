//! Brings some files of one commit into the cache.

use std::sync::Mutex;
use std::thread;
use std::time::Instant;

use anyhow::{Context, anyhow};

use super::blob;
use super::cache::{Repository, Snapshot};
use super::progress::Progress;
use super::remote::{Remote, RemoteFile};

const PARALLEL_REQUESTS: usize = 6;

pub struct Download<'a> {
    remote: &'a Remote,
    repository: &'a Repository,
    progress: Progress,
    pub snapshot: Snapshot,
}

impl<'a> Download<'a> {
    /// Stores the `first` file, whose commit all others come from.
    pub fn begin(remote: &'a Remote, repository: &'a Repository, first: &RemoteFile) -> anyhow::Result<Self> {
        let download = Self {
            remote,
            repository,
            progress: Progress::default(),
            snapshot: repository.snapshot(&first.commit),
        };
        download.store(first).map(|()| download)
    }

    fn store(&self, file: &RemoteFile) -> anyhow::Result<()> {
        blob::store(self.remote, self.repository, file, &self.progress)
            .with_context(|| format!("downloading {}", file.name))
    }

    /// Stores a file, or notes that there is none.
    pub fn take(&self, name: &str) -> anyhow::Result<()> {
        match self.remote.file(&self.snapshot.commit, name)? {
            Some(file) => self.store(&file),
            None => self.repository.mark_absent(&self.snapshot.commit, name),
        }
    }

    /// The revision is recorded last, so that an interrupted update leaves the older copy in use.
    pub fn finish(self, revision: &str, started: Instant) -> anyhow::Result<Snapshot> {
        self.repository.record(revision, &self.snapshot.commit)?;
        self.progress.finish(started.elapsed());
        Ok(self.snapshot)
    }
}

/// A failed update is no reason to stop.
pub fn or_cached(updated: anyhow::Result<Snapshot>, id: &str, cached: Snapshot) -> Snapshot {
    updated.unwrap_or_else(|error| {
        tracing::warn!("Using the cached copy of {id}, which could not be updated: {error:#}");
        cached
    })
}

/// Stops handing out items at the first error.
pub fn in_parallel<T: Sync>(
    items: &[T],
    work: impl Fn(&T) -> anyhow::Result<()> + Sync,
) -> anyhow::Result<()> {
    let queue = Mutex::new(items.iter());
    let next = || queue.lock().ok()?.next();
    let worker = || {
        let outcome = std::iter::from_fn(next).try_for_each(&work);
        while next().is_some() {}
        outcome
    };
    thread::scope(|scope| {
        let workers: Vec<_> = (0..PARALLEL_REQUESTS).map(|_| scope.spawn(worker)).collect();
        workers
            .into_iter()
            .try_for_each(|worker| worker.join().map_err(|_| anyhow!("a download panicked"))?)
    })
}
