//! Starts the real `tengen` binary and talks to it as a client would. Everything here blocks, and
//! panics with the server's log when something is wrong.
//!
//! ```no_run
//! use serde_json::json;
//! use tengen_integration_tests::{Launch, SMOLLM2, hub_model};
//!
//! let server = Launch::model(hub_model(SMOLLM2)).args(["--num-shard", "2"]).start();
//! let answer = server.post("/v1/completions", &json!({"prompt": "One, two,", "max_tokens": 2})).ok();
//! assert_eq!(answer["usage"]["completion_tokens"], 2);
//! ```

mod by_hand;
mod client;
pub mod costly;
mod files;
pub mod process;
pub mod reference;
mod server;

use std::{
    thread,
    time::{Duration, Instant},
};

pub use by_hand::Group;
pub use client::{Client, Events, Reply, with};
pub use files::{
    SMOLLM2, SMOLVLM, binary, copy_model, data_url, edit_config, edit_json, files_of, fixture, hub_model,
    tiny_with_real_vocabulary,
};
pub use server::{GPU_DEVICE, Launch, Server};

/// How long anything may take. It only has to tell a hang from a slow, crowded machine.
pub const PATIENCE: Duration = Duration::from_secs(240);

/// Polls until `probe` gives a value, and panics with `what` after `limit`.
#[track_caller]
pub fn wait_for<T>(what: &str, limit: Duration, probe: impl FnMut() -> Option<T>) -> T {
    poll(limit, probe).unwrap_or_else(|| panic!("gave up after {limit:?} waiting for {what}"))
}

#[track_caller]
pub fn wait_for_metric(server: &Client, series: &str, value: usize) {
    let what = format!("{series} to be {value}");
    wait_for(&what, PATIENCE, || (server.metric(series) == Some(value as f64)).then_some(()));
}

fn poll<T>(limit: Duration, mut probe: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    loop {
        let found = probe();
        if found.is_some() || Instant::now() > deadline {
            return found;
        }
        thread::sleep(Duration::from_millis(10));
    }
}
