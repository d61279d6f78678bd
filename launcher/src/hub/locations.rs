//! Where the environment says that Hugging Face keeps its files.

use std::env;
use std::path::PathBuf;

/// `HF_HOME`, or its default.
pub fn hub_home() -> Option<PathBuf> {
    let caches = || variable("XDG_CACHE_HOME").or_else(|| Some(env::home_dir()?.join(".cache")));
    variable("HF_HOME").or_else(|| Some(caches()?.join("huggingface")))
}

/// A path from the environment, where no shell may have been to expand `~`.
pub fn variable(name: &str) -> Option<PathBuf> {
    let path = PathBuf::from(env::var_os(name).filter(|value| !value.is_empty())?);
    Some(path.strip_prefix("~").ok().and_then(|rest| Some(env::home_dir()?.join(rest))).unwrap_or(path))
}
