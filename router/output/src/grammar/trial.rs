//! Tries grammars in a process of their own. The compiler cannot be interrupted, but a process can end.
//!
//! Each side writes lines of JSON: the limits and then grammars one way, and a verdict for each grammar back.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{self, Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;
use std::{fs, thread};

use tengen_lanes::process_cpu_time;

use super::matcher::Compiler;

/// How often the child looks at its limits, and the parent at its client.
const WATCH_INTERVAL: Duration = Duration::from_millis(2);
const CANCEL_INTERVAL: Duration = Duration::from_millis(20);
/// Exit statuses.
const OUT_OF_TIME: i32 = 3;
const OUT_OF_MEMORY: i32 = 4;

/// For all the grammars of one trial together.
#[derive(Clone, Copy)]
pub(super) struct Limits {
    pub cpu_time: Duration,
    pub bytes: usize,
}

impl Limits {
    /// The compiler recurses once for each property and reference. With this, it meets the limit on memory first.
    pub fn stack_bytes(self) -> usize {
        self.bytes + (16 << 20)
    }
}

/// The memory that a grammar took, or the compiler's reason.
pub(super) type Verdict = Result<usize, String>;

/// Why a trial is over.
pub(super) enum Stop {
    OutOfTime,
    OutOfMemory,
    Failed(io::Error),
}

pub(super) struct Trial<'a> {
    child: Child,
    socket: BufReader<UnixStream>,
    cancelled: &'a AtomicBool,
}

impl<'a> Trial<'a> {
    /// `command` must call [`run_trials`].
    pub fn start(mut command: Command, limits: Limits, cancelled: &'a AtomicBool) -> io::Result<Self> {
        let (mut ours, theirs) = UnixStream::pair()?;
        ours.set_read_timeout(Some(CANCEL_INTERVAL))?;
        writeln!(ours, "{}", serde_json::to_string(&(limits.cpu_time, limits.bytes))?)?;
        command.stdin(OwnedFd::from(theirs.try_clone()?)).stdout(OwnedFd::from(theirs));
        Ok(Self {
            child: command.stderr(process::Stdio::null()).spawn()?,
            socket: BufReader::new(ours),
            cancelled,
        })
    }

    /// `grammar` is one line of JSON.
    pub fn check(&mut self, grammar: &str) -> Result<Verdict, Stop> {
        self.exchange(grammar).map_err(|error| {
            let _ = self.child.kill();
            match self.child.wait().ok().and_then(|status| status.code()) {
                Some(OUT_OF_TIME) => Stop::OutOfTime,
                Some(OUT_OF_MEMORY) => Stop::OutOfMemory,
                _ => Stop::Failed(error),
            }
        })
    }

    fn exchange(&mut self, grammar: &str) -> io::Result<Verdict> {
        writeln!(self.socket.get_mut(), "{grammar}")?;
        let mut line = Vec::new();
        while !self.cancelled.load(Ordering::Relaxed) {
            match self.socket.read_until(b'\n', &mut line) {
                Ok(0) => return Err(io::Error::other("its process ended unexpectedly")),
                Ok(_) => return Ok(serde_json::from_slice(&line)?),
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
                Err(error) => return Err(error),
            }
        }
        Err(io::Error::other("its client has left"))
    }
}

impl Drop for Trial<'_> {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

/// The whole work of a trial's process. It ends when its input does, or at a limit.
pub fn run_trials() -> io::Result<()> {
    let mut line = String::new();
    io::stdin().read_line(&mut line)?;
    let (cpu_time, bytes) = serde_json::from_str(&line)?;
    let limits = Limits { cpu_time, bytes };
    let compiler = Compiler::for_single_bytes().map_err(io::Error::other)?;
    let (start_time, start_bytes) = (process_cpu_time(), private_bytes());

    let judge = move || {
        for grammar in io::stdin().lines() {
            let grammar = serde_json::from_str(&grammar?).map_err(|_| "it is nested too deeply".to_owned());
            let compiled = grammar.and_then(|grammar| compiler.compile(grammar));
            let verdict: Verdict = compiled.map(|_held| private_bytes().saturating_sub(start_bytes));
            writeln!(io::stdout(), "{}", serde_json::to_string(&verdict)?)?;
        }
        Ok(())
    };
    let judge = thread::Builder::new().stack_size(limits.stack_bytes()).spawn(judge)?;
    while !judge.is_finished() {
        if process_cpu_time() - start_time > limits.cpu_time {
            process::exit(OUT_OF_TIME);
        } else if private_bytes() > start_bytes + limits.bytes {
            process::exit(OUT_OF_MEMORY);
        }
        thread::sleep(WATCH_INTERVAL);
    }
    judge.join().unwrap_or_else(|_| Err(io::Error::other("the compiler panicked")))
}

/// The heap and the stacks that this process has touched. 0 where there is no `/proc`.
fn private_bytes() -> usize {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let field = status.lines().find_map(|line| line.strip_prefix("RssAnon:")?.strip_suffix("kB"));
    field.and_then(|kilobytes| kilobytes.trim().parse::<usize>().ok()).unwrap_or(0) << 10
}
