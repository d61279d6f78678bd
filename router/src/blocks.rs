//! An answer as a series of blocks of reasoning, text and calls, which is how the Responses and Messages APIs give it.

use std::sync::Arc;

use axum::response::Response;
use serde::de::IgnoredAny;
use tengen_output::{Event, Stop};
use tengen_proto::Token;

use crate::error::Result;
use crate::headers;
use crate::pipeline::{Finish, Run, TokenList, Update};
use crate::respond::{self, Writer};

#[derive(PartialEq)]
pub enum BlockKind {
    Reasoning,
    Text,
    Call { id: String, name: String },
}

pub struct Block {
    pub kind: BlockKind,
    /// For a call, its arguments.
    pub text: String,
    /// Those of a text, if logprobs are wanted.
    pub tokens: Arc<TokenList>,
    /// It has been closed, and was not cut off.
    pub is_whole: bool,
}

/// What happened to the block with this index. One is closed before the next is opened.
pub enum Change {
    Opened(usize),
    Grew(usize, String, Vec<Token>),
    Closed(usize),
}

#[derive(Default)]
pub struct Blocks {
    /// Once the answer has ended, there is at least one.
    pub list: Vec<Block>,
    pub finish: Option<Finish>,
    pub stop_string: Option<String>,
    /// The tokens that have given no event yet. `None` unless logprobs are wanted.
    waiting: Option<Vec<Token>>,
}

impl Blocks {
    pub fn with_logprobs(wanted: bool) -> Self {
        Self { waiting: wanted.then(Vec::new), ..Self::default() }
    }

    /// Waits for the whole answer, and has `write` send it.
    pub async fn respond(
        mut self,
        mut run: Run,
        write: impl FnOnce(&Self, &Run, &mut Writer) + Send + 'static,
    ) -> Result<Response> {
        while let Some(update) = run.next().await.transpose()? {
            self.add(update);
        }
        let items = self.list.iter().map(|block| block.tokens.values()).sum();
        respond::written(headers::closing(&run), items, move |out| write(&self, &run, out)).await
    }

    pub fn add(&mut self, update: Update) -> Vec<Change> {
        let mut changes = Vec::new();
        if let Some(waiting) = &mut self.waiting {
            waiting.extend(update.tokens);
        }
        for event in update.events {
            let (kind, more) = match event {
                Event::Reasoning(more) => (Some(BlockKind::Reasoning), more),
                Event::Text(more) => (Some(BlockKind::Text), more),
                Event::CallOpened { id, name, .. } => (Some(BlockKind::Call { id, name }), String::new()),
                Event::Arguments { fragment, .. } => (None, fragment),
                Event::Stopped(Stop::String(stop)) => {
                    self.stop_string = Some(stop);
                    continue;
                }
                Event::Stopped(Stop::Call) => continue,
            };
            if let Some(kind) = kind.filter(|kind| self.list.last().is_none_or(|last| last.kind != *kind)) {
                self.open(kind, &mut changes);
            }
            self.grow(more, &mut changes);
        }
        if let Some(end) = update.end {
            if self.list.is_empty() {
                self.open(BlockKind::Text, &mut changes);
            }
            self.close(end.finish == Finish::Length, &mut changes);
            self.finish = Some(end.finish);
        }
        changes
    }

    fn open(&mut self, kind: BlockKind, changes: &mut Vec<Change>) {
        self.close(false, changes);
        changes.push(Change::Opened(self.list.len()));
        self.list.push(Block { kind, text: String::new(), tokens: Arc::default(), is_whole: false });
    }

    fn grow(&mut self, more: String, changes: &mut Vec<Change>) {
        let mut tokens = self.waiting.as_mut().map(std::mem::take).unwrap_or_default();
        let Some(block) = self.list.last_mut().filter(|_| !more.is_empty()) else { return };
        tokens.retain(|_| block.kind == BlockKind::Text);
        block.text.push_str(&more);
        tokens.iter().for_each(|token| Arc::make_mut(&mut block.tokens).push(token));
        changes.push(Change::Grew(self.list.len() - 1, more, tokens));
    }

    fn close(&mut self, is_at_limit: bool, changes: &mut Vec<Change>) {
        let Some(block) = self.list.last_mut() else { return };
        block.is_whole = match block.kind {
            BlockKind::Call { .. } => serde_json::from_str::<IgnoredAny>(&block.text).is_ok(),
            _ => !is_at_limit,
        };
        changes.push(Change::Closed(self.list.len() - 1));
    }
}
