//! An answer in TGI's own shapes: whole, or one event a token.

use serde::Serialize;
use tengen_output::{Detokenizer, Vocabulary};
use tengen_proto::Candidate;
use utoipa::ToSchema;

use super::request::ReplyOptions;
use crate::lazy::Lazy;
use crate::logprobs::finite;
use crate::pipeline::{Answer, End, Finish, Run, TokenView, Update};
use crate::streaming::{Encoder, Frames};

#[derive(Serialize, ToSchema)]
pub struct GenerateResponse<'a> {
    pub generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details<'a>>,
}

#[derive(Serialize, ToSchema)]
struct Details<'a> {
    #[serde(flatten)]
    sequence: Sequence<'a>,
    /// The answers that lost.
    #[serde(skip_serializing_if = "Lazy::is_empty")]
    #[schema(value_type = Vec<BestOfSequence>)]
    best_of_sequences: Lazy<'a, BestOfSequence<'a>>,
}

#[derive(Serialize, ToSchema)]
struct BestOfSequence<'a> {
    generated_text: String,
    #[serde(flatten)]
    sequence: Sequence<'a>,
}

#[derive(Serialize, ToSchema)]
struct Sequence<'a> {
    #[serde(flatten)]
    ending: Ending,
    #[schema(value_type = Vec<PrefillToken>)]
    prefill: Lazy<'a, PrefillToken>,
    #[schema(value_type = Vec<Token>)]
    tokens: Lazy<'a, Token>,
    #[serde(skip_serializing_if = "Lazy::is_empty")]
    #[schema(value_type = Vec<Vec<Token>>)]
    top_tokens: Lazy<'a, Vec<Token>>,
}

#[derive(Serialize, ToSchema)]
struct Ending {
    finish_reason: StopReason,
    /// The end-of-sequence token counts.
    generated_tokens: usize,
    /// Null for a greedy answer.
    seed: Option<u64>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum StopReason {
    Length,
    EosToken,
    StopSequence,
}

#[derive(Serialize, ToSchema)]
struct PrefillToken {
    id: u32,
    text: String,
    /// Null for the first.
    logprob: Option<f32>,
}

#[derive(Serialize, ToSchema)]
struct Token {
    id: u32,
    text: String,
    /// After penalties, grammar and temperature.
    logprob: f32,
    special: bool,
}

impl Ending {
    fn new(end: &End, wanted: &ReplyOptions) -> Self {
        let finish_reason = match end.finish {
            Finish::Length => StopReason::Length,
            Finish::Eos | Finish::ToolCalls => StopReason::EosToken,
            Finish::StopString => StopReason::StopSequence,
        };
        Self { finish_reason, generated_tokens: end.generated, seed: wanted.sampled.then_some(end.seed) }
    }
}

impl Token {
    /// `text` is what it added to the answer, or `None` for an end-of-sequence token.
    fn sampled(token: TokenView, text: Option<&str>, vocabulary: &Vocabulary) -> Self {
        let text = text.filter(|_| !vocabulary.is_special(token.id));
        let (special, text) = (text.is_none(), text.map_or_else(|| vocabulary.text(token.id), String::from));
        Self { id: token.id, text, logprob: finite(token.logprob), special }
    }

    fn top(token: TokenView, vocabulary: &Vocabulary) -> Vec<Self> {
        let spelled = |&Candidate { id, logprob }| Self {
            id,
            text: vocabulary.text(id),
            logprob: finite(logprob),
            special: vocabulary.is_special(id),
        };
        token.top.iter().map(spelled).collect()
    }
}

impl<'a> BestOfSequence<'a> {
    /// No token is ever withheld on these routes, since stop strings are kept.
    fn new(answer: &'a Answer, wanted: &ReplyOptions, run: &'a Run) -> Self {
        let vocabulary = run.vocabulary();
        let sampled = || {
            let with_text =
                answer.tokens.iter().enumerate().map(|(index, token)| (token, Some(answer.text_of(index))));
            with_text.chain(answer.end.eos.as_ref().map(|eos| (eos.into(), None)))
        };
        let tokens = Lazy::new(sampled().map(|(token, text)| Token::sampled(token, text, vocabulary)));
        let top_tokens =
            wanted.top_tokens.then(|| Lazy::new(sampled().map(|(token, _)| Token::top(token, vocabulary))));

        let prefill = run.prompts.first().filter(|_| wanted.prefill).map(|prompt| {
            let (mut detokenizer, scores) = (Detokenizer::new(vocabulary.clone(), &[]), prompt.scores());
            Lazy::new(prompt.tokens.iter().take(scores.len() + 1).enumerate().map(move |(index, &id)| {
                let mut text = String::new();
                detokenizer.push_spelled(id, &mut text);
                PrefillToken {
                    id,
                    text,
                    logprob: index.checked_sub(1).map(|index| finite(scores.get(index).logprob)),
                }
            }))
        });
        let (prefill, top_tokens) = (prefill.unwrap_or_default(), top_tokens.unwrap_or_default());
        let sequence = Sequence { ending: Ending::new(&answer.end, wanted), prefill, tokens, top_tokens };
        Self { generated_text: format!("{}{}", wanted.prefix, answer.reply.text), sequence }
    }
}

impl<'a> GenerateResponse<'a> {
    pub fn new(best: &'a Answer, losers: &'a [Answer], wanted: &'a ReplyOptions, run: &'a Run) -> Self {
        let BestOfSequence { generated_text, sequence } = BestOfSequence::new(best, wanted, run);
        let best_of_sequences =
            Lazy::new(losers.iter().map(|answer| BestOfSequence::new(answer, wanted, run)));
        Self { generated_text, details: wanted.details.then_some(Details { sequence, best_of_sequences }) }
    }
}

#[derive(Serialize, ToSchema)]
pub struct StreamResponse {
    /// From 1.
    index: usize,
    token: Token,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Token>,
    /// Null until the last event.
    generated_text: Option<String>,
    /// On the last event, if asked for.
    details: Option<StreamDetails>,
}

#[derive(Serialize, ToSchema)]
struct StreamDetails {
    #[serde(flatten)]
    ending: Ending,
    input_length: usize,
}

pub struct TokenEncoder {
    wanted: ReplyOptions,
    text: String,
    index: usize,
}

impl TokenEncoder {
    pub fn new(mut wanted: ReplyOptions) -> Self {
        Self { text: std::mem::take(&mut wanted.prefix), wanted, index: 0 }
    }
}

impl Encoder for TokenEncoder {
    fn encode(&mut self, update: Update, run: &Run, out: &mut Frames) {
        let end = update.end.as_ref();
        let eos = end.and_then(|end| end.eos.as_ref());
        let Some(sampled) = eos.or(update.tokens.last()).map(TokenView::from) else { return };
        let text: String = update.text().collect();
        let token = Token::sampled(sampled, eos.is_none().then_some(&text), run.vocabulary());
        let top_tokens = Token::top(sampled, run.vocabulary());
        self.text += &text;
        self.index += 1;
        let details = end.filter(|_| self.wanted.details).map(|end| StreamDetails {
            ending: Ending::new(end, &self.wanted),
            input_length: run.usage.prompt_tokens,
        });
        let generated_text = end.map(|_| std::mem::take(&mut self.text));
        out.send(&StreamResponse { index: self.index, token, top_tokens, generated_text, details });
    }
}
