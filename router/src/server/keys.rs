//! Knows whose each API key is, and follows the file of keys as it changes.

use std::collections::HashMap;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock, Weak};
use std::thread;
use std::time::Duration;

use anyhow::{Context, ensure};

use super::key_file::{self, Entry};
use super::options::KeyOptions;

/// The contents are compared, since Kubernetes swaps a link and some file systems report no changes.
const POLL_INTERVAL: Duration = Duration::from_millis(250);

/// From a key's hash to its caller's name. So the time of a lookup says nothing about any key.
type Callers = HashMap<blake3::Hash, Arc<str>>;

pub struct Keys {
    from_flags: Callers,
    all: RwLock<Callers>,
}

impl Keys {
    /// The file is watched for as long as the keys are in use.
    pub fn load(options: &KeyOptions) -> anyhow::Result<Arc<Self>> {
        let mut from_flags = Callers::new();
        for given in &options.api_key {
            ensure!(!given.0.is_empty(), "--api-key is empty: give a key, or leave it out");
            // The variable holds one key on each line.
            for key in given.0.lines().map(str::trim).filter(|key| !key.is_empty()) {
                let name = format!("key-{}", from_flags.len() + 1);
                from_flags.entry(blake3::hash(key.as_bytes())).or_insert(name.into());
            }
        }
        let keys = Arc::new(Self { all: RwLock::new(from_flags.clone()), from_flags });
        if let Some(path) = options.api_keys_file.clone() {
            let read = || {
                let text = key_file::read(&path)?;
                ensure!(keys.apply(&text)? > 0, "it holds no keys; write one `name:key` on each line");
                Ok(text)
            };
            let text = read().with_context(|| format!("--api-keys-file {}", path.display()))?;
            let keys = Arc::downgrade(&keys);
            thread::Builder::new().name("keys".into()).spawn(move || watch(&keys, &path, text))?;
        }
        Ok(keys)
    }

    pub fn caller(&self, key: &[u8]) -> Option<Arc<str>> {
        self.all.read().unwrap_or_else(PoisonError::into_inner).get(&blake3::hash(key)).cloned()
    }

    /// Replaces the file's keys, unless it has a fault. Returns how many keys there now are.
    fn apply(&self, text: &str) -> anyhow::Result<usize> {
        let mut from_file = Callers::new();
        for Entry { line, name, key } in key_file::parse(text)? {
            let earlier = from_file.insert(blake3::hash(key.as_bytes()), name.into());
            ensure!(
                earlier.is_none_or(|other| *other == *name),
                "line {line}: an earlier line gives this key another name"
            );
        }
        let all: Callers = self.from_flags.clone().into_iter().chain(from_file).collect();
        let count = all.len();
        *self.all.write().unwrap_or_else(PoisonError::into_inner) = all;
        Ok(count)
    }
}

fn watch(keys: &Weak<Keys>, path: &Path, first: String) {
    let (mut handled, mut previous) = (Ok(first.clone()), Ok(first));
    loop {
        thread::sleep(POLL_INTERVAL);
        let Some(keys) = keys.upgrade() else { return };
        let now = key_file::read(path).map_err(|error| error.to_string());
        // A change counts once it has been seen twice, so that a half-written file locks nobody out.
        if now == previous && now != handled {
            handled = now.clone();
            match now.clone().and_then(|text| keys.apply(&text).map_err(|error| format!("{error:#}"))) {
                Ok(0) => tracing::warn!("{} holds no keys now, so every request is refused", path.display()),
                Ok(count) => tracing::info!(keys = count, "Read {} again", path.display()),
                Err(error) => tracing::warn!(
                    "Keeping the earlier keys, since {} cannot be used: {error}",
                    path.display()
                ),
            }
        }
        previous = now;
    }
}
