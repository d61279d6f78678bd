//! Makes a request's prompts into jobs, and queues them. Whatever can be refused is refused here or before.

use std::sync::Arc;

use tengen_engine::{Call, Choice, Constraint, Image, Job};
use tengen_output::{Parser, ReplyPlan, Unenforced};
use tengen_prompt::{ChatPlan, Prompt};
use tengen_proto::Sampling;

use super::choice::ChoiceStream;
use super::footprint::Footprint;
use super::grammar::{GrammarMemory, Replies};
use super::min_tokens::MinTokens;
use super::preprocess::Preprocessed;
use super::run::Queued;
use super::{Pipeline, Request, RequestHandle, Run, Settings, at_most, report};
use crate::error::{Error, Result};

/// Over all prompts of a request, unless `--max-choices` is higher.
const MAX_ANSWERS: usize = 1024;
/// Each of a prompt's answers repeats its logprobs, so a small request could ask for a reply of gigabytes.
const MAX_PROMPT_LOGPROBS: usize = 1 << 22;

/// A prompt that fits, as a job with no choices yet.
struct Fitted {
    job: Job,
    chat: Option<ChatPlan>,
    preamble: usize,
    queued: Queued,
}

impl RequestHandle {
    pub async fn start(&self, Request { inputs, settings }: Request) -> Result<Run> {
        let pipeline = self.pipeline();
        let most = MAX_ANSWERS.max(pipeline.options.max_choices.get());
        at_most("n", inputs.len().saturating_mul(settings.choices), most, "answers over all prompts")?;
        pipeline.check_ids("logit_bias", settings.sampling.logit_bias.iter().map(|bias| bias.token_id))?;
        pipeline.check_ids("stop_token_ids", settings.stop_ids.iter().copied())?;

        let (mut settings, mut fitted) = (settings, Vec::new());
        // Each prompt queues anew, so that a call with many holds a lane no longer than a call with one.
        for input in self.preprocess(inputs).await? {
            let prompt;
            (prompt, settings) =
                self.work(move |pipeline| Ok((fit(input, &settings, pipeline)?, settings))).await?;
            fitted.push(prompt);
        }
        self.prepared();
        self.charge_answers(&fitted, &settings)?;

        let salt = self.salt(settings.cache_salt);
        let plans = self.plan_replies(&mut fitted, &mut settings, salt).await?;
        let preamble = fitted.first().map_or(0, |prompt| prompt.preamble);
        let call = self
            .call(settings.priority)
            .with_cache_salt(salt)
            .with_preamble(preamble)
            .with_adapter(settings.adapter);
        let memory = GrammarMemory::reserve(&plans, settings.choices, self)?;
        let unenforced = plans.iter().take(1).flat_map(ReplyPlan::unenforced).map(describe).collect();
        let add_choices = move |pipeline: &Pipeline| {
            let add = |(prompt, plan): (&mut Fitted, _)| {
                add_choices(&mut prompt.job, plan, &settings, &memory, pipeline)
            };
            Ok((fitted.iter_mut().zip(&plans).map(add).collect(), fitted))
        };
        let (parsers, fitted) = self.work(add_choices).await?;
        let mut run = self.queue(&call, fitted, parsers)?;
        run.unenforced = unenforced;
        self.await_first_step(&call).await?;
        Ok(run)
    }

    fn charge_answers(&self, prompts: &[Fitted], settings: &Settings) -> Result<()> {
        if settings.score_prompt {
            let tokens: usize = prompts.iter().map(|prompt| prompt.job.prompt.len()).sum();
            let scores = tokens * settings.choices * (1 + settings.sampling.top_logprobs as usize);
            at_most("logprobs", scores, MAX_PROMPT_LOGPROBS, "prompt logprobs over all answers")?;
        }
        let bytes = prompts.iter().map(|prompt| prompt.queued.footprint.total_bytes);
        self.charge(bytes.fold(settings.echoed_bytes, usize::saturating_add))
    }

    /// A chat is the only prompt of its request.
    async fn plan_replies(
        &self,
        fitted: &mut [Fitted],
        settings: &mut Settings,
        salt: [u8; 32],
    ) -> Result<Vec<ReplyPlan>> {
        let chat = fitted.first_mut().and_then(|prompt| prompt.chat.take());
        let prompts = fitted.iter().map(|prompt| prompt.job.prompt.clone()).collect();
        self.plan(Replies::new(prompts, chat, settings, &self.pipeline().model), salt).await
    }

    fn queue(&self, call: &Call, fitted: Vec<Fitted>, parsers: Vec<Vec<Parser>>) -> Result<Run> {
        let validation = self.elapsed();
        let (mut prompts, mut streams) = (Vec::new(), Vec::new());
        for (Fitted { job, queued, .. }, parsers) in fitted.into_iter().zip(parsers) {
            let seeds: Vec<_> = job.choices.iter().map(|choice| choice.sampling.seed).collect();
            let max_tokens = job.max_tokens;
            let generations = self.pipeline().engine.submit_for(call, job)?;
            for ((generation, parser), seed) in generations.into_iter().zip(parsers).zip(seeds) {
                streams.push(ChoiceStream::new(
                    self,
                    streams.len(),
                    seed,
                    generation,
                    parser,
                    &queued.scores,
                ));
            }
            report::queued(queued.tokens.len(), max_tokens);
            prompts.push(queued);
        }
        let mut run = Run::new(self.clone(), prompts, streams);
        run.usage.validation = validation;
        Ok(run)
    }

    /// With `--queue-timeout`, a stream's headers wait too, so that it can still get a 429.
    async fn await_first_step(&self, call: &Call) -> Result<()> {
        let Pipeline { options, engine, .. } = self.pipeline();
        if options.queue_timeout.is_none() {
            return Ok(());
        }
        tokio::select! {
            // The run reports the failure.
            _ = engine.failed() => Ok(()),
            () = call.started() => Ok(()),
            refusal = self.overdue(call) => Err(refusal),
        }
    }
}

fn fit(input: Preprocessed, settings: &Settings, pipeline: &Pipeline) -> Result<Fitted> {
    let (Prompt { text, tokens, images, dropped, omitted, .. }, preamble) = input.fit(settings, pipeline)?;
    if tokens.is_empty() {
        return Err(Error::invalid(input.field(), "cannot be empty"));
    }
    let max_tokens = settings.length.after(tokens.len(), pipeline.max_total_tokens)?;
    let image = |slot: tengen_prompt::ImageSlot| {
        let prepared = &input.images[slot.image];
        Image { hash: prepared.hash, chunk: prepared.chunk.clone(), spans: slot.positions }
    };
    let turn_end = pipeline.model.turn_end_id.filter(|_| input.plan.is_some() || settings.format.is_some());
    let job = Job {
        prompt: tokens.clone(),
        images: images.into_iter().map(image).collect(),
        choices: Vec::new(),
        max_tokens,
        eos_ids: pipeline.model.eos_ids.iter().copied().chain(turn_end).collect(),
        score_prompt: settings.score_prompt,
    };
    let (footprint, characters) = (Footprint::new(tokens.len(), max_tokens, settings), text.chars().count());
    let queued = Queued { tokens, characters, dropped, omitted, footprint, scores: Arc::default() };
    Ok(Fitted { job, chat: input.plan, preamble, queued })
}

/// Returns a parser for each choice.
fn add_choices(
    job: &mut Job,
    plan: &ReplyPlan,
    settings: &Settings,
    memory: &Arc<GrammarMemory>,
    pipeline: &Pipeline,
) -> Vec<Parser> {
    // Below 2^53, so that a JavaScript client can send it back.
    let seed = settings.seed.unwrap_or_else(|| rand::random::<u64>() >> 12);
    // A grammar that is complete allows nothing but the end.
    if settings.ignore_eos && plan.matcher().is_none() {
        job.eos_ids.clear();
    }
    job.eos_ids.extend(&settings.stop_ids);
    let constraint = || -> Option<Box<dyn Constraint>> {
        let grammar = plan.matcher().map(|matcher| memory.constrain(matcher));
        if settings.min_tokens == 0 || job.eos_ids.is_empty() {
            return grammar;
        }
        let vocabulary_size = pipeline.vocabulary_size as usize;
        Some(Box::new(MinTokens {
            left: settings.min_tokens,
            end_ids: job.eos_ids.clone(),
            vocabulary_size,
            grammar,
        }))
    };
    let choice = |index: usize| Choice {
        sampling: Sampling { seed: choice_seed(seed, index), ..settings.sampling.clone() },
        constraint: constraint(),
    };
    job.choices = (0..settings.choices).map(choice).collect();
    (0..settings.choices).map(|_| plan.parser()).collect()
}

fn describe(Unenforced { keyword, function, place, .. }: &Unenforced) -> String {
    format!("{keyword} at {}{place}", function.as_deref().unwrap_or_default())
}

/// The first choice has the request's seed. The others are far from it, so that the choices of
/// seeds 1 and 2 share no answer.
fn choice_seed(seed: u64, index: usize) -> u64 {
    seed.wrapping_add(index as u64 * 0x9E_3779_B97F)
}
