//! The body of `/v1/completions`.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tengen_prompt::Content;
use tengen_proto::Logprobs;
use utoipa::ToSchema;

use super::sampling::{Delivery, SamplingFields, refuse_foreign_fields};
use crate::error::{Error, Result};
use crate::json;
use crate::numbers::Integer;
use crate::options::RequestOptions;
use crate::pipeline::{Input, Raw, Request, at_most, count};

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"prompt": "The capital of France is", "max_tokens": 8}))]
pub struct CompletionRequest {
    #[schema(value_type = Prompts)]
    prompt: Value,
    /// Put the prompt before the answer, and score its tokens too if `logprobs` is set.
    echo: Option<bool>,
    /// Give each token's logprob, and those of this many of the likeliest tokens.
    logprobs: Option<Integer>,
    /// Generate this many answers, and return the `n` with the highest mean logprob.
    best_of: Option<Integer>,
    /// Refused: no model here fills in the middle.
    suffix: Option<String>,
    #[serde(flatten)]
    sampling: SamplingFields,
}

/// One prompt or several, as text or as token ids.
#[derive(Serialize, ToSchema)]
#[serde(untagged)]
enum Prompts {
    Text(String),
    Texts(Vec<String>),
    Tokens(Vec<u32>),
    TokenLists(Vec<Vec<u32>>),
}

impl Prompts {
    /// The first item decides the form, so that an error can name the one that differs.
    fn read(prompt: Value) -> Result<Self> {
        match prompt {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(ref items) => match items.first() {
                Some(Value::Number(_)) => json::read(prompt).map(Self::Tokens),
                Some(Value::Array(_)) => json::read(prompt).map(Self::TokenLists),
                Some(_) => json::read(prompt).map(Self::Texts),
                None => Err(Error::invalid("", "is an empty list; send at least one prompt")),
            },
            _ => Err(Error::invalid("", "expected a string, a list of token ids, or a list of either")),
        }
    }

    fn into_inputs(self) -> Vec<Input> {
        let text = |field, text| Input::Raw(Raw { field, content: Content::Text(text), ..Raw::default() });
        let tokens = |field, tokens| Input::Tokens { field, tokens };
        let fields = (0..).map(|index| format!("prompt[{index}]"));
        match self {
            Self::Text(one) => vec![text("prompt".into(), one)],
            Self::Tokens(one) => vec![tokens("prompt".into(), one)],
            Self::Texts(all) => fields.zip(all).map(|(field, one)| text(field, one)).collect(),
            Self::TokenLists(all) => fields.zip(all).map(|(field, one)| tokens(field, one)).collect(),
        }
    }
}

/// What the request wants in its reply.
pub struct ReplyOptions {
    /// For each prompt, its text if it was sent as text. Empty without `echo`.
    pub echoes: Vec<Option<String>>,
    pub logprobs: bool,
    /// How many of each prompt's answers are returned.
    pub returned: usize,
}

pub fn parse(body: Value, limits: &RequestOptions) -> Result<(Request, ReplyOptions, Delivery)> {
    refuse_foreign_fields(&body)?;
    let fields: CompletionRequest = json::read_with::<_, SamplingFields>(body)?;
    if fields.suffix.is_some_and(|suffix| !suffix.is_empty()) {
        let reason = "is not supported; write the model's own infill tokens in the prompt";
        return Err(Error::invalid("suffix", reason));
    }
    let (mut settings, delivery) = fields.sampling.check(0, limits)?;
    let returned = settings.choices;
    let most = limits.max_best_of.get().max(returned);
    settings.choices =
        count("best_of", fields.best_of, 1, most)?.filter(|&best_of| best_of > 1).unwrap_or(returned);
    if settings.choices < returned {
        return Err(Error::invalid("best_of", format_args!("must be at least n, which is {returned}")));
    }
    if settings.choices > returned && delivery.stream {
        return Err(Error::invalid("best_of", "cannot be streamed; leave out one or the other"));
    }
    let (echo, logprobs) = (fields.echo.unwrap_or(false), fields.logprobs.is_some());
    if logprobs || settings.choices > returned {
        settings.set_logprobs(Logprobs::Model, "logprobs", fields.logprobs, limits)?;
    }
    settings.score_prompt = echo && logprobs;

    let inputs = Prompts::read(fields.prompt).map_err(|error| error.at("prompt"))?.into_inputs();
    at_most("prompt", inputs.len(), limits.max_client_batch_size.get(), "prompts")?;
    let text = |input: &Input| if let Input::Raw(raw) = input { Some(raw.content.text()) } else { None };
    let echoes: Vec<_> = inputs.iter().filter(|_| echo).map(text).collect();
    settings.echoed_bytes = echoes.iter().flatten().map(String::len).sum();
    Ok((Request { inputs, settings }, ReplyOptions { echoes, logprobs, returned }, delivery))
}
