//! The scheduler, seen from outside: answers that repeat, and queues that behave.

/// Makes a test of each check for each model whose layers keep more than blocks for every position.
macro_rules! on_each_kind_of_layer {
    ($($check:ident),+) => {
        $(mod $check {
            on_each_kind_of_layer!($check: delta_net "tiny-qwen3-5", mamba "tiny-granite-hybrid",
                convolutions "tiny-lfm2", windows "tiny-gemma4");
        })+
    };
    ($check:ident: $($name:ident $model:literal),+) => {
        $(#[test]
        fn $name() {
            super::$check($model);
        })+
    };
}

mod baseline;
mod chats;
mod drafts;
mod invariance;
mod longrope;
mod queueing;
mod scoring;
mod windows;

use tengen_integration_tests::{PATIENCE, Server, wait_for};

const RUNNING: &str = "tgi_batch_current_size";

#[track_caller]
fn metric(server: &Server, series: &str) -> u64 {
    server.metric(series).unwrap_or_else(|| panic!("{series} is not exported")) as u64
}

#[track_caller]
fn wait_for_metric(server: &Server, series: &str, value: u64) {
    wait_for(&format!("{series} to be {value}"), PATIENCE, || {
        (metric(server, series) == value).then_some(())
    });
}

/// Token ids that every test model has. Each `theme` begins differently.
fn tokens(theme: u32, count: u32) -> Vec<u32> {
    (0..count).map(|position| 40 + (theme + position * (position + theme)) % 199).collect()
}
