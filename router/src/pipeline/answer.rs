//! One choice's updates, collected compactly.

use std::sync::Arc;

use tengen_output::Reply;
use tengen_proto::Token;

use super::TokenList;
use super::update::{End, Update};

/// What a token's text is expected to take.
const TEXT_BYTES: usize = 8;

pub struct Answer {
    pub reply: Reply,
    /// The end-of-sequence token is not among them.
    pub tokens: Arc<TokenList>,
    /// The length of the reply's text after each token.
    text_ends: Vec<u32>,
    pub end: End,
}

impl Answer {
    /// What a token with this many top logprobs is expected to add to an answer.
    pub(super) fn bytes_per_token(top: usize) -> usize {
        TokenList::bytes_per_token(top) + size_of::<u32>() + TEXT_BYTES
    }

    /// The text that came with a token. That is the token's own only if none was withheld for a stop string.
    pub fn text_of(&self, token: usize) -> &str {
        let end = |token: usize| self.text_ends.get(token).map_or(0, |&end| end as usize);
        self.reply.text.get(token.checked_sub(1).map_or(0, end)..end(token)).unwrap_or_default()
    }

    /// Keeps the `count` answers with the highest mean logprob first, and gives back the rest.
    pub fn keep_best(answers: &mut Vec<Self>, count: usize) -> Vec<Self> {
        if answers.len() > count {
            answers.sort_by(|a, b| b.mean_logprob().total_cmp(&a.mean_logprob()));
        }
        answers.split_off(count.min(answers.len()))
    }

    fn mean_logprob(&self) -> f64 {
        let logprobs = || self.tokens.iter().chain(self.end.eos.as_ref().map(Into::into));
        logprobs().map(|token| f64::from(token.logprob)).sum::<f64>() / logprobs().count().max(1) as f64
    }
}

#[derive(Default)]
pub(super) struct Collector {
    reply: Reply,
    tokens: TokenList,
    text_ends: Vec<u32>,
    end: Option<End>,
}

impl Collector {
    /// Returns the bytes that the update is charged. `expected` is how many tokens there may be in all.
    pub fn add(&mut self, update: Update, expected: usize) -> usize {
        let text_bytes: usize = update.text().map(str::len).sum();
        update.events.into_iter().for_each(|event| self.reply.add(event));
        for token in &update.tokens {
            if self.tokens.len() == 0 {
                self.tokens = TokenList::with_capacity(expected, token.top.len());
                self.text_ends.reserve_exact(expected);
            }
            self.tokens.push(token);
            self.text_ends.push(self.reply.text.len() as u32);
        }
        self.end = update.end;
        let charge = |token: &Token| Answer::bytes_per_token(token.top.len());
        update.tokens.iter().map(charge).sum::<usize>() + text_bytes - TEXT_BYTES * update.tokens.len()
    }

    pub fn finish(self) -> Option<Answer> {
        let Self { reply, tokens, text_ends, end } = self;
        Some(Answer { reply, tokens: Arc::new(tokens), text_ends, end: end? })
    }
}
