//! The sending end of a choice's events.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use tokio::sync::mpsc;

use crate::scheduler::Update;
use crate::{Event, Timings};

/// A choice with this many unread events is paused until half of them have been read.
pub const MAX_UNREAD: usize = 256;

pub enum Message {
    Event(Event, Timings),
    Ended(Result<(), String>),
}

/// Writing never waits. The channel stays bounded because a choice with a full backlog is paused.
pub(crate) struct EventSender {
    messages: mpsc::UnboundedSender<Message>,
    unread: Arc<AtomicUsize>,
    submitted: Instant,
    /// Shared by the choices of a job.
    started: Arc<OnceLock<Instant>>,
    first_token: Option<Instant>,
}

impl EventSender {
    /// Also returns the receiver, and the count of unread events.
    pub fn open(
        started: Arc<OnceLock<Instant>>,
    ) -> (Self, mpsc::UnboundedReceiver<Message>, Arc<AtomicUsize>) {
        let ((messages, receiver), unread) = (mpsc::unbounded_channel(), Arc::<AtomicUsize>::default());
        let submitted = Instant::now();
        (Self { messages, unread: unread.clone(), submitted, started, first_token: None }, receiver, unread)
    }

    pub fn write(&mut self, update: Update, now: Instant) {
        let started = *self.started.get_or_init(|| now);
        let message = match update {
            Update::Started => return,
            Update::Ended(outcome) => Message::Ended(outcome),
            Update::Event { event, cached_tokens } => {
                let first_token = match event {
                    Event::Token { .. } => *self.first_token.get_or_insert(now),
                    Event::Scores(_) => now,
                };
                let (queue, prefill) = (started - self.submitted, first_token - started);
                self.unread.fetch_add(1, Ordering::SeqCst);
                Message::Event(event, Timings { queue, prefill, decode: now - first_token, cached_tokens })
            }
        };
        // A reader that has gone has also sent its cancellation.
        let _ = self.messages.send(message);
    }

    pub fn is_backed_up(&self) -> bool {
        self.unread.load(Ordering::SeqCst) >= MAX_UNREAD
    }
}
