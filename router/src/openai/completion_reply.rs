//! A completion's answer in OpenAI's shape, which is the same for a chunk as for the whole.

use serde::{Serialize, Serializer};
use tengen_output::Vocabulary;
use tengen_proto::{Candidate, Token};
use utoipa::ToSchema;

use super::completion_request::ReplyOptions;
use super::envelope::{ChunkHeader, FinishReason};
use crate::logprobs::finite;
use crate::pipeline::{Answer, Run, Update};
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
#[derive(Default, Serialize, ToSchema)]
struct CompletionLogprobs {
    tokens: Vec<String>,
    token_logprobs: Vec<Option<f32>>,
    #[schema(value_type = Vec<Option<HashMap<String, f32>>>)]
    top_logprobs: Vec<Option<TopLogprobs>>,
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

impl CompletionLogprobs {
    fn push(&mut self, id: u32, scored: Option<&Token>, offset: usize, vocabulary: &Vocabulary) {
        let entry = |top: &Candidate| (spelling(top.id, vocabulary), finite(top.logprob));
        let top_logprobs = |token: &Token| TopLogprobs(token.top.iter().map(entry).collect());
        self.tokens.push(spelling(id, vocabulary));
        self.token_logprobs.push(scored.map(|token| finite(token.logprob)));
        self.top_logprobs.push(scored.map(top_logprobs));
        self.text_offset.push(offset);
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

/// Builds one choice from its updates.
struct ChoiceBuilder {
    index: usize,
    prompt: usize,
    /// Where the next token begins, once the first update has come.
    offset: Option<usize>,
}

impl ChoiceBuilder {
    fn blank(&self, wanted: &ReplyOptions) -> CompletionChoice {
        let logprobs = wanted.logprobs.then(CompletionLogprobs::default);
        CompletionChoice { index: self.index, text: String::new(), logprobs, finish_reason: None }
    }

    fn add(&mut self, update: &Update, wanted: &ReplyOptions, run: &Run, choice: &mut CompletionChoice) {
        let vocabulary = run.vocabulary();
        let prompt = &run.prompts[self.prompt];
        let offset = self.offset.get_or_insert_with(|| match wanted.echoes.get(self.prompt) {
            Some(text) => {
                choice.text = text.clone().unwrap_or_else(|| vocabulary.decode(&prompt.tokens));
                echo_scores(&prompt.tokens, &update.scores, vocabulary, choice);
                choice.text.chars().count()
            }
            None => prompt.characters,
        });
        choice.text.extend(update.text());
        if let Some(logprobs) = &mut choice.logprobs {
            for token in &update.tokens {
                logprobs.push(token.id, Some(token), *offset, vocabulary);
                if !vocabulary.is_special(token.id) {
                    *offset += characters(vocabulary.bytes(token.id));
                }
            }
        }
        choice.finish_reason = update.end.as_ref().map(|end| end.finish.into());
    }
}

/// Finds each token of the prompt in its text. A BOS or a leading space may be the tokenizer's own.
fn echo_scores(prompt: &[u32], scores: &[Token], vocabulary: &Vocabulary, choice: &mut CompletionChoice) {
    let Some(logprobs) = &mut choice.logprobs else { return };
    let (mut rest, mut offset) = (choice.text.as_bytes(), 0);
    let scores = [None].into_iter().chain(scores.iter().map(Some));
    for (&id, score) in prompt.iter().zip(scores) {
        logprobs.push(id, score, offset, vocabulary);
        let bytes = vocabulary.bytes(id);
        let forms = [bytes, bytes.strip_prefix(b" ").unwrap_or(bytes)];
        if let Some(found) = forms.into_iter().find(|form| rest.starts_with(form)) {
            rest = &rest[found.len()..];
            offset += characters(found);
        }
    }
}

pub fn choices(mut answers: Vec<Answer>, wanted: &ReplyOptions, run: &Run) -> Vec<CompletionChoice> {
    let mut choices = Vec::new();
    for prompt in 0..run.prompts.len() {
        let mut best: Vec<_> = answers.drain(..run.choices_per_prompt()).collect();
        Answer::keep_best(&mut best, wanted.returned);
        for answer in best {
            let mut builder = ChoiceBuilder { index: choices.len(), prompt, offset: None };
            let mut choice = builder.blank(wanted);
            answer.updates.iter().for_each(|update| builder.add(update, wanted, run, &mut choice));
            choices.push(choice);
        }
    }
    choices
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
        let builder = &mut self.builders[update.choice];
        let mut choice = builder.blank(&self.wanted);
        builder.add(&update, &self.wanted, run, &mut choice);
        let scored = choice.logprobs.as_ref().is_some_and(|logprobs| !logprobs.tokens.is_empty());
        if scored || !choice.text.is_empty() || choice.finish_reason.is_some() {
            self.header.send(choice, out);
        }
        self.header.send_usage(run, out);
    }
}
