//! A completion's answer in OpenAI's shape, which is the same for a chunk as for the whole.

use std::rc::Rc;
use std::sync::Arc;

use serde::{Serialize, Serializer};
use tengen_output::Vocabulary;
use tengen_proto::Candidate;
use utoipa::ToSchema;

use super::completion_request::ReplyOptions;
use super::envelope::{ChunkHeader, FinishReason};
use crate::lazy::Lazy;
use crate::logprobs::finite;
use crate::pipeline::{Answer, End, Run, TokenList, TokenView, Update};
use crate::streaming::{Encoder, Frames};

#[derive(Serialize, ToSchema)]
pub struct CompletionChoice {
    /// The prompt's position times `n`, plus the answer's.
    index: usize,
    text: String,
    logprobs: Option<CompletionLogprobs>,
    finish_reason: Option<FinishReason>,
}

/// Parallel lists. With `echo` they begin with the prompt, whose first token has no logprob.
#[derive(Serialize, ToSchema)]
struct CompletionLogprobs {
    #[schema(value_type = Vec<String>)]
    tokens: Lazy<'static, String>,
    #[schema(value_type = Vec<Option<f32>>)]
    token_logprobs: Lazy<'static, Option<f32>>,
    #[schema(value_type = Vec<Option<HashMap<String, f32>>>)]
    top_logprobs: Lazy<'static, Option<TopLogprobs>>,
    /// In characters, from the start of the prompt.
    text_offset: Vec<usize>,
}

/// A map from token to logprob, likeliest first.
struct TopLogprobs(Vec<(String, f32)>);

impl Serialize for TopLogprobs {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(token, logprob)| (token, logprob)))
    }
}

/// The tokens that a choice lists: the prompt's, if it is echoed, and then its own.
struct Listed {
    /// The prompt's first token.
    unscored: Option<u32>,
    scores: Arc<TokenList>,
    generated: Arc<TokenList>,
    vocabulary: Arc<Vocabulary>,
}

impl Listed {
    /// One item for each token. `of_unscored` gives the first one's.
    fn column<T: 'static>(
        self: &Rc<Self>,
        of_unscored: impl FnOnce(u32) -> T,
        item: fn(TokenView, &Vocabulary) -> T,
    ) -> Lazy<'static, T> {
        let this = Rc::clone(self);
        let scored = (0..self.scores.len() + self.generated.len()).map(move |index| {
            let generated = index.checked_sub(this.scores.len()).map(|index| this.generated.get(index));
            item(generated.unwrap_or_else(|| this.scores.get(index)), &this.vocabulary)
        });
        Lazy::new(self.unscored.map(of_unscored).into_iter().chain(scored))
    }

    fn into_logprobs(self, text_offset: Vec<usize>) -> CompletionLogprobs {
        let listed = Rc::new(self);
        let top = |token: TokenView, vocabulary: &Vocabulary| {
            let entry = |top: &Candidate| (spelling(top.id, vocabulary), finite(top.logprob));
            Some(TopLogprobs(token.top.iter().map(entry).collect()))
        };
        CompletionLogprobs {
            tokens: listed
                .column(|id| spelling(id, &listed.vocabulary), |token, all| spelling(token.id, all)),
            token_logprobs: listed.column(|_| None, |token, _| Some(finite(token.logprob))),
            top_logprobs: listed.column(|_| None, top),
            text_offset,
        }
    }
}

/// Parts of characters are spelled out, so that they stay distinct as keys.
fn spelling(id: u32, vocabulary: &Vocabulary) -> String {
    let bytes = vocabulary.bytes(id);
    let escaped = || bytes.iter().map(|byte| format!("\\x{byte:02x}")).collect::<String>();
    str::from_utf8(bytes).map_or_else(|_| format!("bytes:{}", escaped()), String::from)
}

fn characters(bytes: &[u8]) -> usize {
    bytes.iter().filter(|&&byte| byte & 0xC0 != 0x80).count()
}

/// Builds one choice, whole or chunk by chunk.
struct ChoiceBuilder {
    index: usize,
    prompt: usize,
    /// Where the next token begins, once the first chunk is built.
    offset: Option<usize>,
}

/// What a chunk adds to its choice.
struct Addition<'a> {
    text: &'a str,
    tokens: Arc<TokenList>,
    end: Option<&'a End>,
}

impl ChoiceBuilder {
    fn build(&mut self, addition: Addition, wanted: &ReplyOptions, run: &Run) -> CompletionChoice {
        let (vocabulary, prompt) = (run.vocabulary(), &run.prompts[self.prompt]);
        let echo = wanted.echoes.get(self.prompt).filter(|_| self.offset.is_none());
        let echo = echo.map(|text| text.clone().unwrap_or_else(|| vocabulary.decode(&prompt.tokens)));
        let offset =
            self.offset.get_or_insert(echo.as_ref().map_or(prompt.characters, |text| text.chars().count()));
        let logprobs = wanted.logprobs.then(|| {
            let mut offsets =
                echo.as_ref().map(|text| offsets_in(text, &prompt.tokens, vocabulary)).unwrap_or_default();
            for TokenView { id, .. } in addition.tokens.iter() {
                offsets.push(*offset);
                *offset += if vocabulary.is_special(id) { 0 } else { characters(vocabulary.bytes(id)) };
            }
            let unscored = echo.as_ref().and(prompt.tokens.first().copied());
            let scores = unscored.map(|_| prompt.scores()).unwrap_or_default();
            let vocabulary = Arc::clone(vocabulary);
            Listed { unscored, scores, generated: addition.tokens, vocabulary }.into_logprobs(offsets)
        });
        let (text, finish_reason) =
            (echo.unwrap_or_default() + addition.text, addition.end.map(|end| end.finish.into()));
        CompletionChoice { index: self.index, text, logprobs, finish_reason }
    }
}

/// Finds each token of a prompt in its text. A BOS or a leading space may be the tokenizer's own.
fn offsets_in(text: &str, prompt: &[u32], vocabulary: &Vocabulary) -> Vec<usize> {
    let (mut rest, mut offset, mut offsets) = (text.as_bytes(), 0, Vec::new());
    for &id in prompt {
        offsets.push(offset);
        let bytes = vocabulary.bytes(id);
        let forms = [bytes, bytes.strip_prefix(b" ").unwrap_or(bytes)];
        if let Some(found) = forms.into_iter().find(|form| rest.starts_with(form)) {
            rest = &rest[found.len()..];
            offset += characters(found);
        }
    }
    offsets
}

pub fn choices(
    mut answers: Vec<Answer>,
    wanted: &ReplyOptions,
    run: &Run,
) -> impl Iterator<Item = CompletionChoice> {
    let returned = (0..run.prompts.len()).flat_map(move |prompt| {
        let mut best: Vec<_> = answers.drain(..run.choices_per_prompt()).collect();
        Answer::keep_best(&mut best, wanted.returned);
        best.into_iter().map(move |answer| (prompt, answer))
    });
    returned.enumerate().map(|(index, (prompt, answer))| {
        let whole = Addition { text: &answer.reply.text, tokens: answer.tokens, end: Some(&answer.end) };
        ChoiceBuilder { index, prompt, offset: None }.build(whole, wanted, run)
    })
}

pub struct CompletionEncoder {
    header: ChunkHeader,
    wanted: ReplyOptions,
    builders: Vec<ChoiceBuilder>,
}

impl CompletionEncoder {
    pub fn new(header: ChunkHeader, wanted: ReplyOptions, run: &Run) -> Self {
        let builder = |index| ChoiceBuilder { index, prompt: index / run.choices_per_prompt(), offset: None };
        Self { header, wanted, builders: (0..run.choices()).map(builder).collect() }
    }
}

impl Encoder for CompletionEncoder {
    fn encode(&mut self, update: Update, run: &Run, out: &mut Frames) {
        let (text, tokens) = (update.text().collect::<String>(), Arc::new(update.tokens[..].into()));
        let addition = Addition { text: &text, tokens, end: update.end.as_ref() };
        let choice = self.builders[update.choice].build(addition, &self.wanted, run);
        let scored = choice.logprobs.as_ref().is_some_and(|logprobs| !logprobs.tokens.is_empty());
        if scored || !choice.text.is_empty() || choice.finish_reason.is_some() {
            self.header.send(choice, out);
        }
        self.header.send_usage(run, out);
    }
}
