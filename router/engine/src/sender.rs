//! The sending end of a choice's events.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use tengen_proto::Token;
use tokio::sync::{SetOnce, mpsc};

use crate::scheduler::Update;
use crate::{Event, Timings};

/// A choice with this many unread events is paused until half of them have been read.
pub const MAX_UNREAD: usize = 256;

pub enum Message {
    Event(Event, Timings),
    /// The choices of a job share these until they are read.
    Scores(Arc<Vec<Token>>, Timings),
    Ended(Result<(), String>),
}

/// Marks the first step of a job, and of its call.
#[derive(Clone)]
pub struct Started {
    pub job: Arc<OnceLock<Instant>>,
    pub call: Arc<SetOnce<()>>,
}

/// Writing never waits. The channel stays bounded because a choice with a full backlog is paused.
pub(crate) struct EventSender {
    messages: mpsc::UnboundedSender<Message>,
    unread: Arc<AtomicUsize>,
    submitted: Instant,
    started: Started,
    first_token: Option<Instant>,
}

impl EventSender {
    /// Also returns the receiver, and the count of unread events.
    pub fn open(started: Started) -> (Self, mpsc::UnboundedReceiver<Message>, Arc<AtomicUsize>) {
        let ((messages, receiver), unread) = (mpsc::unbounded_channel(), Arc::<AtomicUsize>::default());
        let submitted = Instant::now();
        (Self { messages, unread: unread.clone(), submitted, started, first_token: None }, receiver, unread)
    }

    pub fn write(&mut self, update: Update, now: Instant) {
        let started = *self.started.job.get_or_init(|| {
            let _ = self.started.call.set(());
            now
        });
        let timings = |first_token: Instant, cached_tokens| {
            let (queue, prefill) = (started - self.submitted, first_token - started);
            Timings { queue, prefill, decode: now - first_token, cached_tokens }
        };
        let message = match update {
            Update::Started => return,
            Update::Ended(outcome) => Message::Ended(outcome),
            Update::Scores { scores, cached_tokens } => Message::Scores(scores, timings(now, cached_tokens)),
            Update::Event { event, cached_tokens } => {
                self.unread.fetch_add(1, Ordering::SeqCst);
                Message::Event(event, timings(*self.first_token.get_or_insert(now), cached_tokens))
            }
        };
        // A reader that has gone has also sent its cancellation.
        let _ = self.messages.send(message);
    }

    pub fn is_backed_up(&self) -> bool {
        self.unread.load(Ordering::SeqCst) >= MAX_UNREAD
    }
}
