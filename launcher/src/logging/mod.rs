//! Writes the log to stderr, as text or as JSON lines.

mod queue;

use std::backtrace::{Backtrace, BacktraceStatus};
use std::io::{self, IsTerminal, Write};
use std::{env, panic};

use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

use self::queue::Stderr;

/// Dropping it writes what is left of the log, if its reader is quick enough.
pub struct Log;

impl Drop for Log {
    fn drop(&mut self) {
        queue::flush();
    }
}

/// A `queued` log never blocks. Otherwise its lines keep their place among a command's other output.
pub fn init(json: bool, queued: bool) -> Log {
    if queued {
        queue::start();
    }
    let filter = EnvFilter::builder().parse_lossy(directives(&env::var("LOG_LEVEL").unwrap_or_default()));
    let log =
        tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| Stderr).log_internal_errors(false);
    if json {
        log.json().flatten_event(true).init();
    } else {
        log.with_target(false)
            .with_ansi(io::stderr().is_terminal() && env::var_os("NO_COLOR").is_none())
            .init();
    }
    panic::set_hook(Box::new(|panic| {
        let backtrace =
            Some(Backtrace::capture()).filter(|trace| trace.status() == BacktraceStatus::Captured);
        let backtrace = backtrace.map(tracing::field::display);
        tracing::error!(backtrace, "A thread {}", panic.to_string().replace('\n', " "));
    }));
    Log
}

/// The reason for exiting is written whatever the level.
pub fn fatal(line: &str, in_the_log: bool) {
    if in_the_log && tracing::enabled!(tracing::Level::ERROR) {
        tracing::error!("{line}");
    } else {
        let _ = Stderr.write_all(format!("error: {line}\n").as_bytes());
    }
}

/// A bare level applies to our own crates. Libraries say too much, headers included, unless named.
fn directives(setting: &str) -> String {
    let ours = |directive: &str| {
        let level = match directive.to_ascii_lowercase().as_str() {
            "warning" => Ok(LevelFilter::WARN),
            "critical" => Ok(LevelFilter::ERROR),
            level => level.parse::<LevelFilter>(),
        };
        level.map_or_else(
            |_| directive.into(),
            |level| format!("{},tengen={level}", level.min(LevelFilter::WARN)),
        )
    };
    let given = setting.split(',').map(str::trim).filter(|directive| !directive.is_empty());
    ["info"].into_iter().chain(given).map(ours).collect::<Vec<_>>().join(",")
}
