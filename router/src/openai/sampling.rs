//! The request fields that all routes under `/v1` share.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::Value;
use tengen_proto::LogitBias;
use utoipa::ToSchema;

use crate::error::{Error, Result};
use crate::format::ResponseFormat;
use crate::json::{self, Strings};
use crate::numbers::{Bias, Integer, Penalty, Probability, RepetitionPenalty, Temperature};
use crate::options::RequestOptions;
use crate::pipeline::{CacheSalt, Length, Settings, at_most, count};

const MAX_BIASES: usize = 4096;
const MAX_STOP_IDS: usize = 256;
/// How vLLM, SGLang and llama.cpp ask for a format.
const FOREIGN_FORMATS: [&str; 9] = [
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
    "structured_outputs",
    "json_schema",
    "regex",
    "ebnf",
    "grammar",
];
/// How vLLM changes the prompt, with what to do here.
const FOREIGN_TEMPLATING: [(&str, &str); 2] = [
    ("chat_template", "start the server with --chat-template"),
    ("documents", "send them in chat_template_kwargs"),
];

/// Ignored as unknown, these fields would give a client another answer than it counts on.
pub fn refuse_foreign_fields(body: &Value) -> Result<()> {
    let formats = FOREIGN_FORMATS.map(|field| (field, "send a JSON Schema or a regex in response_format"));
    let mut fields = formats.into_iter().chain(FOREIGN_TEMPLATING);
    let sent = fields.find(|(field, _)| !body[field].is_null() && body[field] != "");
    sent.map_or(Ok(()), |(field, fix)| Err(Error::invalid(field, format_args!("is not supported; {fix}"))))
}

#[derive(Deserialize, ToSchema)]
pub struct SamplingFields {
    /// An adapter's name chooses it. Any other reaches the model, unless the server has `--strict-model-names`.
    model: Option<String>,
    /// One of the server's LoRA adapters.
    adapter_id: Option<String>,
    /// The most tokens to generate. Without it, or with -1, the answer may run to the end of the context.
    max_completion_tokens: Option<Integer>,
    /// The older name of `max_completion_tokens`.
    max_tokens: Option<Integer>,
    /// TGI's name for it.
    max_new_tokens: Option<Integer>,
    /// No end token or stop string ends the answer before it has this many tokens.
    min_tokens: Option<Integer>,
    /// 1 by default; 0 is greedy.
    temperature: Option<Temperature>,
    /// 1 is off; 0 is greedy.
    top_p: Option<Probability>,
    /// 0 and -1 are off.
    top_k: Option<Integer>,
    min_p: Option<Probability>,
    typical_p: Option<Probability>,
    frequency_penalty: Option<Penalty>,
    presence_penalty: Option<Penalty>,
    /// Applies to the tokens of the prompt and the output; 1 is off.
    repetition_penalty: Option<RepetitionPenalty>,
    /// From token id to what is added to its logit. In a list, the id is the position.
    #[schema(value_type = Option<BTreeMap<String, Bias>>)]
    logit_bias: Option<Value>,
    /// The answer ends just before the first of these.
    stop: Option<Strings>,
    /// Keep the stop string in the text.
    include_stop_str_in_output: Option<bool>,
    /// These end the answer as the end-of-sequence token does.
    stop_token_ids: Option<Vec<u32>>,
    /// True by default.
    skip_special_tokens: Option<bool>,
    seed: Option<Integer>,
    /// How many answers to give. The prompt is computed once.
    n: Option<Integer>,
    /// Generate past the end-of-sequence token.
    ignore_eos: Option<bool>,
    response_format: Option<ResponseFormat>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// Orders the caller's own requests: lower goes first. 0 by default.
    priority: Option<Integer>,
    /// Only requests with the same salt share cached prompts.
    cache_salt: Option<CacheSalt>,
}

#[derive(Deserialize, ToSchema)]
struct StreamOptions {
    /// End the stream with a chunk that holds the usage and no choices.
    include_usage: Option<bool>,
}

/// How the client wants its answer.
pub struct Delivery {
    pub model: String,
    pub stream: bool,
    pub include_usage: bool,
}

impl SamplingFields {
    /// For a dialect whose reply is one answer in blocks. Its agents ask for more tokens than a context may have left.
    pub fn check_single(self, shortest: usize, limits: &RequestOptions) -> Result<(Settings, Delivery)> {
        count("n", self.n, 1, 1)?;
        let (mut settings, delivery) = self.check(shortest, limits)?;
        if let Length::Reserved { tokens, .. } = settings.length {
            settings.length = Length::UpTo(tokens);
        }
        settings.kept = settings.streamed;
        Ok((settings, delivery))
    }

    /// `shortest` is the least length that may be asked for.
    pub fn check(self, shortest: usize, limits: &RequestOptions) -> Result<(Settings, Delivery)> {
        let model = limits.names.echo(self.model.as_deref())?;
        let lengths = [
            ("max_completion_tokens", self.max_completion_tokens),
            ("max_tokens", self.max_tokens),
            ("max_new_tokens", self.max_new_tokens),
        ];
        let (field, tokens) = lengths.into_iter().find(|(_, tokens)| tokens.is_some()).unwrap_or_default();
        let tokens = count(field, tokens.filter(|tokens| *tokens != Integer(-1)), shortest, usize::MAX)?;
        let stop_ids = self.stop_token_ids.unwrap_or_default();
        at_most("stop_token_ids", stop_ids.len(), MAX_STOP_IDS, "ids")?;
        let mut settings = Settings {
            seed: self.seed.map(Integer::as_seed),
            choices: count("n", self.n, 1, limits.max_choices.get())?.unwrap_or(1),
            length: tokens.map_or(Length::Open, |tokens| Length::Reserved { field, tokens }),
            min_tokens: count("min_tokens", self.min_tokens, 0, tokens.unwrap_or(usize::MAX))?.unwrap_or(0),
            ignore_eos: self.ignore_eos.unwrap_or(false),
            adapter: limits.names.adapter(self.model.as_deref(), self.adapter_id.as_deref())?,
            stop_ids,
            keep_stop: self.include_stop_str_in_output.unwrap_or(false),
            show_special_tokens: self.skip_special_tokens == Some(false),
            format: self.response_format.map_or(Ok(None), |format| format.check("response_format"))?,
            ..Settings::default()
        };
        settings.set_randomness(self.temperature.unwrap_or(Temperature(1.0)), self.top_p, self.typical_p);
        settings.set_stops(self.stop.map(Vec::from).unwrap_or_default(), limits)?;
        if let Some(Integer(top_k @ ..-1)) = self.top_k {
            return Err(Error::invalid("top_k", format_args!("must be at least -1, got {top_k}")));
        }
        let sampling = &mut settings.sampling;
        sampling.top_k = self.top_k.map_or(0, Integer::or_off);
        sampling.min_p = self.min_p.map_or(0.0, |p| p.0);
        sampling.frequency_penalty = self.frequency_penalty.map_or(0.0, |penalty| penalty.0);
        sampling.presence_penalty = self.presence_penalty.map_or(0.0, |penalty| penalty.0);
        sampling.repetition_penalty = self.repetition_penalty.map_or(0.0, RepetitionPenalty::or_off);
        sampling.logit_bias =
            self.logit_bias.map_or(Ok(Vec::new()), biases).map_err(|error| error.at("logit_bias"))?;
        let include_usage = self.stream_options.and_then(|options| options.include_usage).unwrap_or(false);
        let stream = self.stream.unwrap_or(false);
        settings.streamed = stream;
        settings.set_sharing(self.priority, self.cache_salt);
        Ok((settings, Delivery { model, stream, include_usage }))
    }
}

fn biases(sent: Value) -> Result<Vec<LogitBias>> {
    let biases: Vec<_> = if sent.is_array() {
        let listed = (0..).zip(json::read::<Vec<Bias>>(sent)?).filter(|(_, bias)| bias.0 != 0.0);
        listed.map(|(token_id, Bias(bias))| LogitBias { token_id, bias }).collect()
    } else {
        let entry = |(id, Bias(bias)): (String, _)| match id.parse() {
            Ok(token_id) => Ok(LogitBias { token_id, bias }),
            Err(_) => Err(Error::invalid("", format_args!("keys must be token ids, got {id:?}"))),
        };
        json::read::<BTreeMap<_, _>>(sent)?.into_iter().map(entry).collect::<Result<_>>()?
    };
    at_most("", biases.len(), MAX_BIASES, "entries").map(|()| biases)
}
