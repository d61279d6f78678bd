//! The body of TGI's own generation routes.

use serde::Deserialize;
use serde_json::Value;
use tengen_prompt::Content;
use tengen_proto::Logprobs;
use utoipa::ToSchema;

use crate::error::{Error, Result};
use crate::format::ResponseFormat;
use crate::json::{self, Strings};
use crate::numbers::{Integer, Penalty, Probability, RepetitionPenalty, Temperature};
use crate::options::RequestOptions;
use crate::pipeline::{CacheSalt, Input, Length, Pipeline, Raw, Request, Settings, count};

#[derive(Deserialize, ToSchema)]
#[schema(example = json!({"inputs": "The capital of France is", "parameters": {"max_new_tokens": 8}}))]
pub struct GenerateRequest {
    /// A raw prompt. On a vision model, `![](URL)` is an image.
    inputs: String,
    /// Without them the answer is sampled; with them it is greedy, unless they say otherwise.
    parameters: Option<Parameters>,
    /// Read only if it is an adapter's name.
    #[schema(value_type = Option<String>)]
    model: Option<Value>,
    /// One of the server's LoRA adapters.
    adapter_id: Option<String>,
    /// Read by `POST /` and `/invocations` only.
    stream: Option<bool>,
    /// Orders the caller's own requests: lower goes first. 0 by default.
    priority: Option<Integer>,
    /// Only requests with the same salt share cached prompts.
    cache_salt: Option<CacheSalt>,
}

#[derive(Default, Deserialize, ToSchema)]
struct Parameters {
    /// Also switched on by `top_k`, `top_p`, `typical_p`, or a temperature other than 1.
    do_sample: Option<bool>,
    /// Above 0.
    temperature: Option<Temperature>,
    top_k: Option<Integer>,
    /// 1 is off; 0 is greedy.
    top_p: Option<Probability>,
    typical_p: Option<Probability>,
    repetition_penalty: Option<RepetitionPenalty>,
    /// Multiplied by a token's share of the whole sequence.
    frequency_penalty: Option<Penalty>,
    /// Without it, the answer may run to the end of the context.
    max_new_tokens: Option<Integer>,
    /// The answer ends just after the first of these.
    #[serde(alias = "stop_sequences")]
    stop: Option<Strings>,
    seed: Option<Integer>,
    /// Keep only this many of the prompt's last tokens.
    truncate: Option<Integer>,
    /// Put `inputs` before the answer. The default is true on `POST /` for a text model.
    return_full_text: Option<bool>,
    details: Option<bool>,
    /// Add the prompt's tokens and their logprobs to the details.
    decoder_input_details: Option<bool>,
    top_n_tokens: Option<Integer>,
    /// Sample this many answers, and return the one with the highest mean logprob.
    best_of: Option<Integer>,
    grammar: Option<ResponseFormat>,
    /// Generate past the end-of-sequence token.
    ignore_eos: Option<bool>,
    /// Refused if true.
    watermark: Option<bool>,
    /// The same as beside `inputs`, and wins over it.
    adapter_id: Option<String>,
    /// Likewise.
    priority: Option<Integer>,
    /// Likewise.
    cache_salt: Option<CacheSalt>,
}

/// Which route a body came to.
#[derive(Clone, Copy)]
pub enum Route {
    Generate,
    Stream,
    /// `POST /`, where the body chooses.
    Root,
}

/// What the request wants in its reply.
pub struct ReplyOptions {
    pub stream: bool,
    /// What `generated_text` begins with.
    pub prefix: String,
    pub details: bool,
    pub prefill: bool,
    pub top_tokens: bool,
    /// Seeds are reported only for sampled answers.
    pub sampled: bool,
}

impl GenerateRequest {
    pub fn into_raw(self) -> Raw {
        Raw { field: "inputs".into(), content: Content::Text(self.inputs), shorthand: true, keep_last: None }
    }
}

pub fn parse(body: Value, route: Route, pipeline: &Pipeline) -> Result<(Request, ReplyOptions)> {
    let mut fields: GenerateRequest = json::read(body)?;
    if fields.inputs.is_empty() {
        return Err(Error::invalid("inputs", "cannot be empty"));
    }
    let (stream, full_text) = match route {
        Route::Generate => (false, false),
        Route::Stream => (true, false),
        Route::Root => (fields.stream.unwrap_or(false), !pipeline.has_vision()),
    };
    let absent = || Parameters { do_sample: Some(true), ..Parameters::default() };
    let mut parameters = fields.parameters.take().unwrap_or_else(absent);
    let mut settings =
        parameters.settings(stream, &pipeline.options).map_err(|error| error.at("parameters"))?;
    let names = &pipeline.options.names;
    let model = fields
        .model
        .as_ref()
        .and_then(Value::as_str)
        .filter(|model| names.adapters().any(|name| name == model));
    settings.adapter = match &parameters.adapter_id {
        Some(id) => names.adapter(model, Some(id)).map_err(|error| error.at("parameters"))?,
        None => names.adapter(model, fields.adapter_id.as_deref())?,
    };
    if let Some(grammar) = parameters.grammar {
        settings.format = grammar.check("parameters.grammar")?;
    }
    let full_text = parameters.return_full_text.unwrap_or(full_text);
    let wanted = ReplyOptions {
        stream,
        prefix: if full_text { fields.inputs.clone() } else { String::new() },
        details: parameters.details == Some(true) || settings.score_prompt,
        prefill: settings.score_prompt,
        top_tokens: settings.sampling.top_logprobs > 0,
        sampled: !settings.is_greedy(),
    };
    (settings.streamed, settings.echoed_bytes) = (stream, wanted.prefix.len());
    settings
        .set_sharing(parameters.priority.or(fields.priority), parameters.cache_salt.or(fields.cache_salt));
    let keep_last = count("parameters.truncate", parameters.truncate, 1, pipeline.max_input_tokens)?;
    Ok((Request { inputs: vec![Input::Raw(Raw { keep_last, ..fields.into_raw() })], settings }, wanted))
}

impl Parameters {
    fn settings(&mut self, stream: bool, limits: &RequestOptions) -> Result<Settings> {
        let tokens = count("max_new_tokens", self.max_new_tokens, 1, usize::MAX)?;
        let reserved = |tokens| Length::Reserved { field: "parameters.max_new_tokens", tokens };
        let mut settings = Settings {
            seed: self.seed.map(Integer::as_seed),
            choices: count("best_of", self.best_of, 1, limits.max_best_of.get())?.unwrap_or(1),
            length: tokens.map_or(Length::Open, reserved),
            keep_stop: true,
            ignore_eos: self.ignore_eos.unwrap_or(false),
            score_prompt: self.decoder_input_details.unwrap_or(false),
            ..Settings::default()
        };
        let temperature = self.temperature.unwrap_or(Temperature(1.0));
        let narrowed =
            [self.top_p, self.typical_p].iter().flatten().any(|p| p.0 < 1.0) || self.top_k.is_some();
        let sampled = self.do_sample == Some(true) || temperature.0 != 1.0 || narrowed;
        let applied = if sampled { temperature } else { Temperature(0.0) };
        settings.set_randomness(applied, self.top_p, self.typical_p);
        settings.set_stops(self.stop.take().map(Vec::from).unwrap_or_default(), limits)?;
        count("top_k", self.top_k, 1, usize::MAX)?;
        settings.sampling.top_k = self.top_k.map_or(0, Integer::or_off);
        settings.sampling.repetition_penalty = self.repetition_penalty.map_or(0.0, RepetitionPenalty::or_off);
        settings.sampling.frequency_share_penalty = self.frequency_penalty.map_or(0.0, |penalty| penalty.0);

        let best_of = settings.choices > 1;
        let reported = stream || best_of || settings.score_prompt || self.details == Some(true);
        count("top_n_tokens", self.top_n_tokens, 0, limits.max_top_n_tokens as usize)?;
        if reported {
            settings.set_logprobs(Logprobs::Sampled, "top_n_tokens", self.top_n_tokens, limits)?;
        }

        let zero = temperature.0 == 0.0;
        let refusals = [
            (zero, "temperature", "must be strictly positive; leave it out for a greedy answer"),
            (best_of && !sampled, "best_of", "needs sampling; set do_sample"),
            (best_of && self.seed.is_some(), "best_of", "cannot be used with a seed"),
            (best_of && stream, "best_of", "cannot be streamed"),
            (settings.score_prompt && stream, "decoder_input_details", "cannot be streamed"),
            (self.watermark == Some(true), "watermark", "is not supported"),
        ];
        match refusals.into_iter().find(|(refused, ..)| *refused) {
            Some((_, field, reason)) => Err(Error::invalid(field, reason)),
            None => Ok(settings),
        }
    }
}
