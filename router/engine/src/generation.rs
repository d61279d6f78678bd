//! The stream of events that one choice produces.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::task::{Context, Poll, ready};

use futures_util::Stream;
use tokio::sync::mpsc;

use crate::link::{Command, Link};
use crate::scheduler::SequenceId;
use crate::sender::{EventSender, MAX_UNREAD, Message, Started};
use crate::{Event, Failure, Timings};

/// One choice's events. It is paused while nobody reads it, and cancelled when dropped.
pub struct Generation {
    id: SequenceId,
    link: Link,
    messages: mpsc::UnboundedReceiver<Message>,
    unread: Arc<AtomicUsize>,
    timings: Timings,
    ended: bool,
    skips_scores: bool,
}

impl Generation {
    pub(crate) fn open(id: SequenceId, link: Link, started: Started) -> (EventSender, Self) {
        let (sender, messages, unread) = EventSender::open(started);
        (
            sender,
            Self {
                id,
                link,
                messages,
                unread,
                timings: Timings::default(),
                ended: false,
                skips_scores: false,
            },
        )
    }

    pub fn timings(&self) -> Timings {
        self.timings
    }

    /// Has [`Event::Scores`] come empty, which spares a copy for a reader that has them from another choice.
    pub fn skip_scores(&mut self) {
        self.skips_scores = true;
    }
}

impl Stream for Generation {
    type Item = Result<Event, Failure>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        if self.ended {
            return Poll::Ready(None);
        }
        let failure = match ready!(self.messages.poll_recv(context)) {
            Some(Message::Event(event, timings)) => {
                if self.unread.fetch_sub(1, Ordering::SeqCst) == MAX_UNREAD / 2 {
                    self.link.send(Command::CaughtUp(self.id));
                }
                self.timings = timings;
                self.ended = matches!(event, Event::Token { finish: Some(_), .. });
                return Poll::Ready(Some(Ok(event)));
            }
            Some(Message::Scores(scores, timings)) => {
                self.timings = timings;
                let scores = if self.skips_scores { Vec::new() } else { Arc::unwrap_or_clone(scores) };
                return Poll::Ready(Some(Ok(Event::Scores(scores))));
            }
            Some(Message::Ended(outcome)) => outcome.err().map(Failure::Request),
            None => Some(Failure::Engine(self.link.cause())),
        };
        self.ended = true;
        Poll::Ready(failure.map(Err))
    }
}

impl Drop for Generation {
    fn drop(&mut self) {
        if !self.ended {
            self.link.send(Command::Cancel(self.id));
        }
    }
}
