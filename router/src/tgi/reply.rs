//! An answer in TGI's own shapes: whole, or one event a token.

use serde::Serialize;
use tengen_output::{Detokenizer, Vocabulary};
use utoipa::ToSchema;

use super::request::ReplyOptions;
use crate::logprobs::finite;
use crate::pipeline::{Answer, End, Finish, Run, Update};
use crate::streaming::{Encoder, Frames};

#[derive(Serialize, ToSchema)]
pub struct GenerateResponse {
    pub generated_text: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    details: Option<Details>,
}

#[derive(Serialize, ToSchema)]
struct Details {
    #[serde(flatten)]
    sequence: Sequence,
    /// The answers that lost.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    best_of_sequences: Vec<BestOfSequence>,
}

#[derive(Serialize, ToSchema)]
struct BestOfSequence {
    generated_text: String,
    #[serde(flatten)]
    sequence: Sequence,
}

#[derive(Serialize, ToSchema)]
struct Sequence {
    #[serde(flatten)]
    ending: Ending,
    prefill: Vec<PrefillToken>,
    tokens: Vec<Token>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    top_tokens: Vec<Vec<Token>>,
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

/// An update's one token with its top logprobs. Nothing is withheld here, since stop strings are kept.
fn token(update: &Update, vocabulary: &Vocabulary) -> Option<(Token, Vec<Token>)> {
    let eos = update.end.as_ref().and_then(|end| end.eos.as_ref());
    let sampled = eos.or(update.tokens.last())?;
    let spelled = |id, logprob| Token {
        id,
        text: vocabulary.text(id),
        logprob: finite(logprob),
        special: vocabulary.is_special(id),
    };
    let mut token = spelled(sampled.id, sampled.logprob);
    token.special |= eos.is_some();
    if !token.special {
        token.text = update.text().collect();
    }
    Some((token, sampled.top.iter().map(|top| spelled(top.id, top.logprob)).collect()))
}

impl BestOfSequence {
    fn new(answer: &Answer, wanted: &ReplyOptions, run: &Run) -> Self {
        let vocabulary = run.vocabulary();
        let tokens =
            answer.updates.iter().filter(|_| wanted.details).filter_map(|update| token(update, vocabulary));
        let (tokens, mut top_tokens): (_, Vec<_>) = tokens.unzip();
        top_tokens.retain(|_| wanted.top_tokens);

        let mut detokenizer = Detokenizer::new(vocabulary.clone(), &[]);
        let scores =
            answer.updates.iter().flat_map(|update| &update.scores).map(|score| Some(finite(score.logprob)));
        let prompt = run.prompts.iter().filter(|_| wanted.prefill).flat_map(|prompt| &prompt.tokens);
        let prefill = prompt.zip([None].into_iter().chain(scores)).map(|(&id, logprob)| {
            let mut text = String::new();
            detokenizer.push_spelled(id, &mut text);
            PrefillToken { id, text, logprob }
        });
        let ending = Ending::new(&answer.end, wanted);
        let sequence = Sequence { ending, prefill: prefill.collect(), tokens, top_tokens };
        Self { generated_text: format!("{}{}", wanted.prefix, answer.reply().text), sequence }
    }
}

impl GenerateResponse {
    pub fn new(mut answers: Vec<Answer>, wanted: &ReplyOptions, run: &Run) -> Self {
        let losers = Answer::keep_best(&mut answers, 1);
        let BestOfSequence { generated_text, sequence } = BestOfSequence::new(&answers[0], wanted, run);
        let best_of_sequences = losers.iter().map(|answer| BestOfSequence::new(answer, wanted, run));
        let details =
            wanted.details.then(|| Details { sequence, best_of_sequences: best_of_sequences.collect() });
        Self { generated_text, details }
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
        let Some((token, top_tokens)) = token(&update, run.vocabulary()) else { return };
        self.text.extend(update.text());
        self.index += 1;
        let end = update.end.as_ref();
        let details = end.filter(|_| self.wanted.details).map(|end| StreamDetails {
            ending: Ending::new(end, &self.wanted),
            input_length: run.usage.prompt_tokens,
        });
        let generated_text = end.map(|_| std::mem::take(&mut self.text));
        out.send(&StreamResponse { index: self.index, token, top_tokens, generated_text, details });
    }
}
