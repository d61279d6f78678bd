//! Ollama's `options`, with its defaults.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;

use crate::error::Result;
use crate::json::{self, Strings};
use crate::numbers::{Integer, Penalty, Probability, RepetitionPenalty, Temperature};
use crate::options::RequestOptions;
use crate::pipeline::{CacheSalt, Length, Settings};

const INTEGERS: [&str; 5] = ["top_k", "repeat_last_n", "seed", "num_predict", "num_ctx"];
/// An open answer ends after this many times `num_ctx`.
const CONTEXTS_OF_OUTPUT: usize = 10;

/// Others, such as the load-time `num_gpu` or the retired `mirostat`, are skipped as Ollama skips them.
#[derive(Default, Deserialize, ToSchema)]
pub struct Options {
    /// 0.8 by default; 0 is greedy.
    temperature: Option<Temperature>,
    /// 40 by default; 0 is off.
    top_k: Option<Integer>,
    /// 0.9 by default.
    top_p: Option<Probability>,
    min_p: Option<Probability>,
    typical_p: Option<Probability>,
    repeat_penalty: Option<RepetitionPenalty>,
    /// How far back the penalties look: 64 tokens by default, none with 0, all with -1.
    repeat_last_n: Option<Integer>,
    presence_penalty: Option<Penalty>,
    frequency_penalty: Option<Penalty>,
    /// Negative is random.
    seed: Option<Integer>,
    stop: Option<Strings>,
    /// The most tokens to generate; with 0 or less, to the end of the context.
    num_predict: Option<Integer>,
    /// The most tokens of prompt, if that is less than the server's limit.
    num_ctx: Option<Integer>,
    /// Orders the caller's own requests: lower goes first. 0 by default.
    priority: Option<Integer>,
    /// Only requests with the same salt share cached prompts.
    cache_salt: Option<CacheSalt>,
}

impl Options {
    /// Ollama cuts the fraction off a number that should be whole.
    pub fn normalize(options: &mut Value) {
        json::fold_keys(options);
        for key in INTEGERS {
            if let Some(value) = options.get_mut(key).filter(|value| value.is_f64()) {
                *value = value.as_f64().map(f64::trunc).into();
            }
        }
    }

    pub fn check(self, limits: &RequestOptions) -> Result<Settings> {
        let positive =
            |value: Option<Integer>| value.map(|value| value.or_off() as usize).filter(|&count| count > 0);
        let context = positive(self.num_ctx);
        let length = positive(self.num_predict).or(context.map(|tokens| tokens * CONTEXTS_OF_OUTPUT));
        let mut settings = Settings {
            seed: self.seed.filter(|seed| seed.0 >= 0).map(Integer::as_seed),
            choices: 1,
            length: length.map_or(Length::Open, Length::UpTo),
            context_limit: context.map(|tokens| ("options.num_ctx", tokens)),
            ..Settings::default()
        };
        settings.set_sharing(self.priority, self.cache_salt);
        let top_p = self.top_p.or(Some(Probability(0.9)));
        settings.set_randomness(self.temperature.unwrap_or(Temperature(0.8)), top_p, self.typical_p);
        settings.set_stops(self.stop.map(Vec::from).unwrap_or_default(), limits)?;
        let sampling = &mut settings.sampling;
        sampling.top_k = self.top_k.map_or(40, Integer::or_off);
        sampling.min_p = self.min_p.map_or(0.0, |p| p.0);
        let window = self.repeat_last_n.unwrap_or(Integer(64));
        if window != Integer(0) {
            sampling.penalty_window = if window.0 < 0 { u32::MAX } else { window.or_off() };
            sampling.repetition_penalty = self.repeat_penalty.map_or(0.0, RepetitionPenalty::or_off);
            sampling.presence_penalty = self.presence_penalty.map_or(0.0, |penalty| penalty.0);
            sampling.frequency_penalty = self.frequency_penalty.map_or(0.0, |penalty| penalty.0);
        }
        Ok(settings)
    }
}
