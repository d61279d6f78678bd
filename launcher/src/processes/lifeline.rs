//! A socket between the launcher and each child. It closes however the launcher ends, which stops
//! the child, and it carries a child's error back, so that only the first cause is logged.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;
use std::{env, thread};

use super::scratch;

/// Holds the scratch folder's path, in a child whose standard input is a lifeline.
const VARIABLE: &str = "TENGEN_LAUNCHER_SCRATCH";
/// Well within a socket's buffer, since the launcher reads only after the child has gone.
const MAX_REPORT_BYTES: usize = 4000;

pub struct Lifeline(UnixStream);

impl Lifeline {
    /// The launcher's end, for a child about to start.
    pub fn attach(child: &mut Command, scratch: &Path) -> io::Result<Self> {
        let (ours, theirs) = UnixStream::pair()?;
        ours.set_nonblocking(true)?;
        child.env(VARIABLE, scratch).stdin(OwnedFd::from(theirs));
        Ok(Self(ours))
    }

    /// The child's end, if a launcher started this process. From now on, it ends with the launcher.
    pub fn hold() -> Option<Self> {
        let scratch = env::var_os(VARIABLE)?;
        let socket = UnixStream::from(io::stdin().as_fd().try_clone_to_owned().ok()?);
        thread::spawn(move || {
            let _ = io::copy(&mut io::stdin(), &mut io::sink());
            scratch::remove(scratch.as_ref());
            // SAFETY: ends the process without running exit handlers under other threads' feet.
            unsafe { libc::_exit(1) }
        });
        Some(Self(socket))
    }

    pub fn report(mut self, error: &str) -> io::Result<()> {
        self.0.write_all(&error.as_bytes()[..error.floor_char_boundary(MAX_REPORT_BYTES)])
    }

    /// What a child that has exited reported.
    pub fn last_words(&mut self) -> Option<String> {
        let mut words = Vec::new();
        let _ = self.0.read_to_end(&mut words);
        (!words.is_empty()).then(|| String::from_utf8_lossy(&words).into())
    }
}
