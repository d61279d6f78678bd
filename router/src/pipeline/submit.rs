//! Makes a request's prompts into jobs, and queues them. Whatever can be refused is refused here or before.

use tengen_engine::{Choice, Constraint, Image, Job, Rejection};
use tengen_output::{Matcher, Parser, ReplySettings};
use tengen_prompt::Prompt;
use tengen_proto::Sampling;

use super::choice::ChoiceStream;
use super::preprocess::Preprocessed;
use super::run::Queued;
use super::{Pipeline, Request, RequestHandle, Run, Settings, at_most, report};
use crate::error::{Error, Kind, Result};

/// Over all prompts of a request, unless `--max-choices` is higher.
const MAX_ANSWERS: usize = 1024;
/// Each of a prompt's answers repeats its logprobs, so a small request could ask for gigabytes.
const MAX_PROMPT_LOGPROBS: usize = 1 << 22;

struct Prepared {
    job: Job,
    parsers: Vec<Parser>,
    prompt: Queued,
}

impl RequestHandle {
    pub async fn start(&self, Request { inputs, settings }: Request) -> Result<Run> {
        let most = MAX_ANSWERS.max(self.pipeline().options.max_choices.get());
        at_most("n", inputs.len().saturating_mul(settings.choices), most, "answers over all prompts")?;
        let inputs = self.preprocess(inputs).await?;
        let prepare_all = move |pipeline: &Pipeline| {
            pipeline
                .check_ids("logit_bias", settings.sampling.logit_bias.iter().map(|bias| bias.token_id))?;
            inputs.into_iter().map(|input| prepare(input, &settings, pipeline)).collect()
        };
        let prepared: Vec<Prepared> = self.work(prepare_all).await?;
        self.prepared();
        let scores = prepared.iter().flat_map(|Prepared { job, .. }| {
            let choices = job.choices.iter().filter(|_| job.score_prompt);
            choices.map(|choice| job.prompt.len() * (1 + choice.sampling.top_logprobs as usize))
        });
        at_most("logprobs", scores.sum(), MAX_PROMPT_LOGPROBS, "prompt logprobs over all answers")?;
        let validation = self.elapsed();

        let (mut prompts, mut streams) = (Vec::new(), Vec::new());
        for Prepared { job, parsers, prompt } in prepared {
            let seeds: Vec<_> = job.choices.iter().map(|choice| choice.sampling.seed).collect();
            let max_tokens = job.max_tokens;
            let generations = self.pipeline().engine.submit(job).map_err(|rejection| {
                let kind = match rejection {
                    Rejection::Invalid(_) => Kind::Invalid,
                    Rejection::Overloaded => Kind::Overloaded,
                    Rejection::Unavailable(_) => Kind::Unavailable,
                };
                Error::new(kind, rejection)
            })?;
            for ((generation, parser), seed) in generations.into_iter().zip(parsers).zip(seeds) {
                streams.push(ChoiceStream::new(self, streams.len(), seed, generation, parser));
            }
            report::queued(prompt.tokens.len(), max_tokens);
            prompts.push(prompt);
        }
        let mut run = Run::new(self.clone(), prompts, streams);
        run.usage.validation = validation;
        Ok(run)
    }
}

fn prepare(mut input: Preprocessed, settings: &Settings, pipeline: &Pipeline) -> Result<Prepared> {
    let prompt = input.fit(settings, pipeline)?;
    if prompt.tokens.is_empty() {
        return Err(Error::invalid(input.field(), "cannot be empty"));
    }
    let max_tokens = settings.length.after(prompt.tokens.len(), pipeline.max_total_tokens)?;

    let format_field = settings.format.as_ref().map_or("tool_choice", |(field, _)| field);
    let reply = ReplySettings {
        prompt: &prompt.tokens,
        chat: input.plan.take(),
        stops: settings.stops.clone(),
        keep_stop: settings.keep_stop,
        format: settings.format.as_ref().map(|(_, format)| format.clone()),
    };
    let plan = pipeline.planner.plan(reply).map_err(|error| match error {
        tengen_output::Error::Format(reason) => Error::invalid(format_field, reason),
        error => error.into(),
    })?;

    // Below 2^53, so that a JavaScript client can send it back.
    let seed = settings.seed.unwrap_or_else(|| rand::random::<u64>() >> 12);
    let choice = |index: usize| Choice {
        sampling: Sampling { seed: choice_seed(seed, index), ..settings.sampling.clone() },
        constraint: plan.matcher().map(|matcher| Box::new(Grammar(matcher)) as _),
    };
    let choices: Vec<_> = (0..settings.choices).map(choice).collect();
    let constrained = choices.iter().any(|choice| choice.constraint.is_some());
    if constrained && pipeline.options.disable_grammar_support {
        let reason = "needs a grammar, and the server has --disable-grammar-support";
        return Err(Error::invalid(format_field, reason));
    }
    // A grammar that is complete allows nothing but the end.
    let endless = settings.ignore_eos && !constrained;

    let image = |slot: tengen_prompt::ImageSlot| {
        let prepared = &input.images[slot.image];
        Image { hash: prepared.hash, chunk: prepared.chunk.clone(), spans: slot.positions }
    };
    let job = Job {
        prompt: prompt.tokens.clone(),
        images: prompt.images.into_iter().map(image).collect(),
        choices,
        max_tokens,
        eos_ids: if endless { Vec::new() } else { pipeline.model.eos_ids.clone() },
        score_prompt: settings.score_prompt,
    };
    let parsers = (0..settings.choices).map(|_| plan.parser()).collect();
    let Prompt { text, tokens, dropped, omitted, .. } = prompt;
    Ok(Prepared {
        job,
        parsers,
        prompt: Queued { tokens, characters: text.chars().count(), dropped, omitted },
    })
}

/// The first choice has the request's seed. The others are far from it, so that the choices of
/// seeds 1 and 2 share no answer.
fn choice_seed(seed: u64, index: usize) -> u64 {
    seed.wrapping_add(index as u64 * 0x9E_3779_B97F)
}

struct Grammar(Matcher);

impl Constraint for Grammar {
    fn mask(&mut self) -> Result<Vec<u8>, String> {
        self.0.mask()
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.0.accept(token)
    }
}
