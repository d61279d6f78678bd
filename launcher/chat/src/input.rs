//! Gathers the one message of a chat that is not interactive.

use std::fs;
use std::io::{self, IsTerminal};
use std::os::unix::process::parent_id;

use anyhow::{Context, Result};

use crate::terminal::note;

/// A parent may leave a pipe open that it will never write to. Waiting for it ends after this long.
const STDIN_TIMEOUT_MS: i32 = 2000;

/// The argument, then piped input. `None` if there is neither, and the chat is interactive.
pub(crate) fn single_message(argument: Option<String>) -> Result<Option<String>> {
    if io::stdin().is_terminal() {
        return Ok(argument);
    }
    if argument.is_some() && stays_silent() && !is_from_a_pipeline() {
        note("Nothing came on standard input, so the message goes alone.");
        return Ok(argument);
    }
    let piped = io::read_to_string(io::stdin()).context("cannot read standard input as text")?;
    let piped = piped.trim_start_matches('\u{feff}').trim_end_matches(['\r', '\n']);
    Ok(Some(match argument {
        Some(argument) if piped.is_empty() => argument,
        Some(argument) => format!("{argument}\n\n{piped}"),
        None => piped.into(),
    }))
}

fn stays_silent() -> bool {
    let mut input = libc::pollfd { fd: libc::STDIN_FILENO, events: libc::POLLIN, revents: 0 };
    // SAFETY: `input` is one valid pollfd, and outlives the call.
    unsafe { libc::poll(&mut input, 1, STDIN_TIMEOUT_MS) == 0 }
}

/// A shell keeps neither end of the pipe in `slow | tengen chat`, so that input is worth waiting for.
fn is_from_a_pipeline() -> bool {
    let check = || {
        let pipe = fs::read_link("/proc/self/fd/0").ok()?;
        let parents = fs::read_dir(format!("/proc/{}/fd", parent_id())).ok()?;
        let is_held = parents.flatten().flat_map(|file| fs::read_link(file.path())).any(|file| file == pipe);
        Some(pipe.to_str()?.starts_with("pipe:") && !is_held)
    };
    check().unwrap_or(false)
}
