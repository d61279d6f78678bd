//! How other threads reach the engine's: commands go in, and the cause of a failure comes out.

use std::sync::Arc;

use tokio::sync::{mpsc, watch};

use crate::Choice;
use crate::scheduler::{Request, SequenceId};
use crate::sender::EventSender;

/// There are at most a few of these in flight for each open generation.
pub enum Command {
    Submit {
        first: SequenceId,
        caller: Arc<str>,
        request: Request,
        choices: Vec<Choice>,
        senders: Vec<EventSender>,
    },
    Cancel(SequenceId),
    /// A reader has read half of a full backlog, so its choice may resume.
    CaughtUp(SequenceId),
}

/// A handle to the engine's thread.
#[derive(Clone)]
pub(crate) struct Link {
    pub commands: mpsc::UnboundedSender<Command>,
    pub failure: FailureCause,
}

impl Link {
    /// An engine that has stopped drops the command, which closes any senders in it.
    pub fn send(&self, command: Command) {
        let _ = self.commands.send(command);
    }

    /// Why the engine has stopped.
    pub fn cause(&self) -> String {
        self.failure.get().unwrap_or_else(|| "the engine has stopped".into())
    }
}

/// Why an engine or an embedder has stopped. Only the first cause is kept, and setting one stops it.
#[derive(Clone, Default)]
pub struct FailureCause(watch::Sender<Option<String>>);

impl FailureCause {
    pub fn set(&self, cause: String) {
        self.0.send_modify(|first| _ = first.get_or_insert(cause));
    }

    pub fn get(&self) -> Option<String> {
        self.0.borrow().clone()
    }

    pub async fn wait(&self) -> String {
        // The wait cannot fail, for `self` is a sender.
        let _ = self.0.subscribe().wait_for(Option::is_some).await;
        self.get().unwrap_or_default()
    }
}
