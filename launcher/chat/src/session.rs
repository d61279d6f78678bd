//! Sends a turn, shows its replies and stores them.

use anyhow::{Result, ensure};
use serde_json::Value;

use crate::aiconfig::{Document, Overrides};
use crate::client::{Client, Ending};
use crate::picture::Picture;
use crate::reply::{Replies, Reply};
use crate::store::Store;
use crate::terminal::{note, print_dimmed, say};

pub(crate) struct Session {
    pub client: Client,
    pub store: Store,
    pub overrides: Overrides,
    /// These go with the next message.
    pub pictures: Vec<Picture>,
    pub shows_speed: bool,
}

/// What to send.
#[derive(Clone, Copy)]
pub(crate) enum Turn<'a> {
    Message(&'a str),
    /// The last message again.
    Retry,
}

impl Session {
    /// A turn is stored if any of a reply came, even if the reply was then cut short.
    pub fn send(&mut self, turn: Turn) -> Result<Ending> {
        let ask = |document: &mut Document| match turn {
            Turn::Message(text) => {
                document.ask(text, &self.pictures, &self.overrides);
                Ok(())
            }
            Turn::Retry => document.ask_again(&self.overrides),
        };
        let mut document = self.store.read()?;
        ask(&mut document)?;
        let request = document.request(&self.overrides.model)?;

        let earlier = document.replies();
        let numbered = earlier > 0 || request.get("n").and_then(Value::as_u64).is_some_and(|n| n > 1);
        let view = |index: usize| View { number: numbered.then_some(earlier + index + 1), ..View::default() };
        // The first reply is shown as it comes, and the others when all are done.
        let (mut replies, mut first) = (Replies::default(), view(0));
        let ending = self.client.stream(&request, |chunk| {
            replies.add(chunk);
            replies.by_index.get(&0).into_iter().for_each(|reply| first.update(reply));
        });
        let views = std::iter::once(first).chain((1..).map(view));
        views.zip(replies.by_index.values()).for_each(|(view, reply)| view.finish(reply));

        if !replies.by_index.is_empty() {
            self.store.change(|document| {
                ask(document)?;
                document.answer(replies.by_index.values())
            })?;
            if let Turn::Message(_) = turn {
                self.pictures.clear();
            }
        }
        let ending = ending?;
        ensure!(ending == Ending::Interrupted || replies.are_finished(), "the server's answer broke off");
        if let Some(speed) = replies.speed().filter(|_| self.shows_speed) {
            let cut = replies.by_index.values().any(|reply| reply.finish_reason.as_deref() == Some("length"));
            note(&format!("[{speed}{}]", if cut { ", cut off at the token limit" } else { "" }));
        }
        Ok(ending)
    }
}

/// How much of one reply is on the screen.
#[derive(Default)]
struct View {
    /// Its number among the turn's replies, until that is shown.
    number: Option<usize>,
    reasoning: usize,
    text: usize,
}

impl View {
    fn update(&mut self, reply: &Reply) {
        if let Some(number) = self.number.take() {
            say(&format!("--- reply {number} ---\n"));
        }
        if reply.reasoning.len() > self.reasoning {
            print_dimmed(&reply.reasoning[self.reasoning..]);
        }
        if reply.text.len() > self.text {
            if self.text == 0 && !reply.reasoning.is_empty() {
                print_dimmed("\n\n");
            }
            say(&reply.text[self.text..]);
        }
        (self.reasoning, self.text) = (reply.reasoning.len(), reply.text.len());
    }

    fn finish(mut self, reply: &Reply) {
        self.update(reply);
        if !reply.text.ends_with('\n') {
            say("\n");
        }
        for function in reply.calls.iter().map(|call| &call["function"]) {
            let [name, arguments] =
                ["name", "arguments"].map(|field| function[field].as_str().unwrap_or_default());
            say(&format!("{name}({arguments})\n"));
        }
    }
}
