//! What a request produces: updates, and their cost.

use std::time::Duration;

use tengen_output::Event;
use tengen_proto::Token;

/// What one step added to one choice.
#[derive(Default)]
pub struct Update {
    /// Counts through the choices of each prompt in turn.
    pub choice: usize,
    /// Whether it says only that the prompt's logprobs are known.
    pub has_scores: bool,
    /// New tokens. One that may belong to a stop string comes once that is settled, or never.
    pub tokens: Vec<Token>,
    pub events: Vec<Event>,
    pub end: Option<End>,
}

impl Update {
    /// What it adds to the answer's text.
    pub fn text(&self) -> impl Iterator<Item = &str> {
        self.events
            .iter()
            .filter_map(|event| if let Event::Text(text) = event { Some(&**text) } else { None })
    }
}

#[derive(Clone)]
pub struct End {
    pub finish: Finish,
    /// The end-of-sequence token, which is counted but is not among `Update::tokens`.
    pub eos: Option<Token>,
    pub generated: usize,
    pub seed: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Finish {
    Eos,
    StopString,
    ToolCalls,
    Length,
}

/// What a request has cost so far, over all of its prompts and choices.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub prompt_tokens: usize,
    pub cached_tokens: usize,
    pub generated_tokens: usize,
    pub reasoning_tokens: usize,
    /// From arrival until it was queued.
    pub validation: Duration,
    /// These three are the longest of any choice.
    pub queue: Duration,
    pub prefill: Duration,
    pub decode: Duration,
}

impl Usage {
    pub fn inference(&self) -> Duration {
        self.prefill + self.decode
    }

    pub fn time_per_token(&self) -> Duration {
        self.inference().div_f64(self.generated_tokens.max(1) as f64)
    }
}
