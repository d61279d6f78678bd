//! The prompt logprobs that are kept with a block, so that a prompt which is scored can skip it too.

use tengen_proto::Token;

/// What the logits at a block's positions gave. The last one is of the token after the block, which its hash
/// does not cover.
pub struct BlockScores {
    pub scores: Box<[Token]>,
    /// How many of the likeliest tokens were asked for at each position.
    pub top: u32,
}

impl BlockScores {
    /// Whether they are what a prompt would get that has `next` after the block, and asks for `top`.
    pub fn serve(&self, next: Option<u32>, top: u32) -> bool {
        self.top >= top && next == self.scores.last().map(|score| score.id)
    }

    pub fn with_top(&self, top: u32) -> impl Iterator<Item = Token> {
        let likeliest = move |score: &Token| score.top.iter().take(top as usize).copied().collect();
        self.scores.iter().map(move |score| Token { top: likeliest(score), ..*score })
    }
}
