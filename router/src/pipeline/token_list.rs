//! Keeps tokens and their logprobs in a few flat lists, at eight bytes for each logprob.

use tengen_proto::{Candidate, Token};

#[derive(Clone, Copy)]
pub struct TokenView<'a> {
    pub id: u32,
    pub logprob: f32,
    /// Likeliest first.
    pub top: &'a [Candidate],
}

impl<'a> From<&'a Token> for TokenView<'a> {
    fn from(token: &'a Token) -> Self {
        Self { id: token.id, logprob: token.logprob, top: &token.top }
    }
}

#[derive(Clone, Default)]
pub struct TokenList {
    /// Each token with its own logprob.
    tokens: Vec<Candidate>,
    top: Vec<Candidate>,
    /// Where each token's part of `top` ends. It stays empty until a token has any.
    top_ends: Vec<u32>,
}

impl TokenList {
    /// What a token takes that has this many top logprobs.
    pub fn bytes_per_token(top: usize) -> usize {
        size_of::<Candidate>() * (1 + top) + size_of::<u32>() * top.min(1)
    }

    /// A list that grew by doubling would take up to twice what it was charged.
    pub fn with_capacity(tokens: usize, top: usize) -> Self {
        let top_ends = Vec::with_capacity(tokens * top.min(1));
        Self { tokens: Vec::with_capacity(tokens), top: Vec::with_capacity(tokens * top), top_ends }
    }

    pub fn push(&mut self, token: &Token) {
        if !token.top.is_empty() {
            self.top_ends.resize(self.tokens.len(), self.top.len() as u32);
            self.top.extend_from_slice(&token.top);
            self.top_ends.push(self.top.len() as u32);
        }
        self.tokens.push(Candidate { id: token.id, logprob: token.logprob });
    }

    pub fn len(&self) -> usize {
        self.tokens.len()
    }

    /// How many logprobs it holds, the top ones included.
    pub fn values(&self) -> usize {
        self.tokens.len() + self.top.len()
    }

    /// `index` must be below the length.
    pub fn get(&self, index: usize) -> TokenView<'_> {
        let end = |index: usize| self.top_ends.get(index).map_or(self.top.len(), |&end| end as usize);
        let Candidate { id, logprob } = self.tokens[index];
        TokenView { id, logprob, top: &self.top[index.checked_sub(1).map_or(0, end)..end(index)] }
    }

    pub fn iter(&self) -> impl ExactSizeIterator<Item = TokenView<'_>> {
        (0..self.len()).map(|index| self.get(index))
    }
}

impl From<&[Token]> for TokenList {
    fn from(tokens: &[Token]) -> Self {
        let mut list = Self::with_capacity(tokens.len(), tokens.first().map_or(0, |token| token.top.len()));
        tokens.iter().for_each(|token| list.push(token));
        list
    }
}
