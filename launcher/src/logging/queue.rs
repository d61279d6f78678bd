//! Hands the log's lines to a thread that writes them. If its reader falls behind, lines are dropped and counted.

use std::collections::VecDeque;
use std::io::{self, Write};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;
use std::{mem, thread};

const MAX_BYTES: usize = 256 << 10;
/// The longest that an exit waits for the log.
const FLUSH_TIME: Duration = Duration::from_millis(500);

struct Queue {
    started: bool,
    lines: VecDeque<Vec<u8>>,
    /// Of those lines, and of the one being written.
    bytes: usize,
    /// Since the log last said so.
    dropped: u64,
}

static QUEUE: Mutex<Queue> =
    Mutex::new(Queue { started: false, lines: VecDeque::new(), bytes: 0, dropped: 0 });
static CHANGED: Condvar = Condvar::new();

/// Each write must be a whole line. Until `start`, it is written at once.
pub struct Stderr;

impl Write for Stderr {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        let mut queue = lock();
        if !queue.started {
            return io::stderr().write(line);
        }
        if queue.bytes > MAX_BYTES {
            queue.dropped += 1;
            metrics::counter!("tengen_log_lines_dropped_total").increment(1);
        } else {
            queue.bytes += line.len();
            queue.lines.push_back(line.into());
            CHANGED.notify_all();
        }
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub fn start() {
    lock().started = thread::Builder::new().name("log".into()).spawn(write_lines).is_ok();
}

pub fn flush() {
    drop(CHANGED.wait_timeout_while(lock(), FLUSH_TIME, |queue| queue.bytes > 0));
}

fn write_lines() {
    loop {
        let waited = CHANGED.wait_while(lock(), |queue| queue.lines.is_empty());
        let line = waited.unwrap_or_else(PoisonError::into_inner).lines.pop_front().unwrap_or_default();
        // One write for each line keeps it in one piece, in a pipe that the other processes share.
        let _ = io::stderr().write_all(&line);
        let mut queue = lock();
        queue.bytes -= line.len();
        let dropped = if queue.lines.is_empty() { mem::take(&mut queue.dropped) } else { 0 };
        drop(queue);
        if dropped > 0 {
            tracing::warn!(dropped, "Lines were dropped from the log, whose reader fell behind");
        }
        CHANGED.notify_all();
    }
}

fn lock() -> MutexGuard<'static, Queue> {
    QUEUE.lock().unwrap_or_else(PoisonError::into_inner)
}
