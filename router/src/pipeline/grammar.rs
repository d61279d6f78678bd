//! Plans a request's replies, with its grammar compiled apart from plain requests and charged to a budget.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, OnceLock};

use tengen_engine::Constraint;
use tengen_output::{Attempt, Effort, Matcher, ReplyOptions, ReplyPlan, ReplySettings, Unplanned};
use tengen_prompt::ChatPlan;

use super::budget::Share;
use super::workspace::excess_bytes;
use super::{Intake, Model, Pipeline, RequestHandle, Settings};
use crate::error::{Error, Kind, Result};

/// No more of a body's JSON values can belong to its schemas.
const MAX_SCHEMA_VALUES: usize = 1 << 18;

/// All that the plans of a request's replies depend on.
pub(super) struct Replies {
    prompts: Vec<Vec<u32>>,
    /// With no prompt yet.
    settings: ReplySettings<'static>,
    options: ReplyOptions,
    format_field: &'static str,
}

impl Replies {
    pub fn new(
        prompts: Vec<Vec<u32>>,
        chat: Option<ChatPlan>,
        settings: &mut Settings,
        model: &Model,
    ) -> Self {
        let mut options = ReplyOptions::default();
        options.lenient_format = settings.format.as_ref().is_some_and(|format| !format.strict);
        options.show_special_tokens = settings.show_special_tokens;
        options.min_tokens = settings.min_tokens;
        options.end_of_turn = model.turn_end_text.clone().filter(|_| !settings.ignore_eos);
        let (field, format) = settings.format.take().map(|sent| (sent.field, sent.format)).unzip();
        let (stops, keep_stop) = (std::mem::take(&mut settings.stops), settings.keep_stop);
        let settings = ReplySettings { prompt: &[], chat, stops, keep_stop, format };
        Self { prompts, settings, options, format_field: field.unwrap_or("tool_choice") }
    }

    fn plan(&self, attempt: Attempt, pipeline: &Pipeline) -> Result<Vec<ReplyPlan>, Unplanned> {
        let mut session = pipeline.planner.session(attempt).with_options(self.options.clone());
        let mut settings = self.settings.clone();
        let plan = |prompt| {
            settings.prompt = prompt;
            session.plan(&settings)
        };
        self.prompts.iter().map(Vec::as_slice).map(plan).collect()
    }
}

/// Tells a trial that nobody waits for it any more.
#[derive(Default)]
struct CancelOnDrop(Arc<AtomicBool>);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.store(true, Ordering::Relaxed);
    }
}

impl RequestHandle {
    /// A grammar gets a quick attempt first, so that a costly one holds up ordinary ones no longer than that.
    pub(super) async fn plan(&self, replies: Replies, salt: [u8; 32]) -> Result<Vec<ReplyPlan>> {
        let (Intake { options, workers, .. }, cancel) = (&*self.pipeline().intake, CancelOnDrop::default());
        let replies = Arc::new(replies);
        let work = |effort| {
            let (handle, replies) = (self.clone(), Arc::clone(&replies));
            let attempt = Attempt::new(effort, salt, Arc::clone(&cancel.0));
            move || replies.plan(attempt, handle.pipeline())
        };
        let parsed_schemas = self.pipeline().grammar_budget.share(self.caller());
        let lane = match replies.settings.needs_grammar() {
            true if options.disable_grammar_support => {
                let reason = "needs a grammar, and the server has --disable-grammar-support";
                return Err(Error::invalid(replies.format_field, reason));
            }
            true => {
                parsed_schemas.grow(excess_bytes(self.body_values().min(MAX_SCHEMA_VALUES)))?;
                &workers.quick_grammars
            }
            false => self.lane(),
        };
        let mut plans = lane.run(self.caller(), work(Effort::Quick)).await?;
        if let Err(Unplanned::NeedsMore) = plans {
            plans =
                workers.slow_grammars.run(self.caller(), work(Effort::Full(options.grammar_timeout))).await?;
        }
        plans.map_err(|unplanned| match unplanned {
            Unplanned::Refused(tengen_output::Error::Format(reason)) => {
                Error::invalid(replies.format_field, reason)
            }
            Unplanned::Refused(error) => error.into(),
            failure => Error::new(Kind::Unavailable, failure),
        })
    }
}

/// The memory that the grammar of one call's choices is charged.
pub(super) struct GrammarMemory {
    share: Share,
    /// The most that a choice has seen of what they all share.
    shared_bytes: AtomicUsize,
    exhaustion: Arc<OnceLock<(Kind, String)>>,
}

impl GrammarMemory {
    pub fn reserve(plans: &[ReplyPlan], choices: usize, handle: &RequestHandle) -> Result<Arc<Self>> {
        let shared = plans.iter().map(|plan| plan.grammar_bytes().0).max().unwrap_or(0);
        let own: usize = plans.iter().map(|plan| plan.grammar_bytes().1).sum();
        let share = handle.pipeline().grammar_budget.share(handle.caller());
        share.grow(shared + own * choices)?;
        Ok(Arc::new(Self { share, shared_bytes: shared.into(), exhaustion: Arc::clone(handle.exhaustion()) }))
    }

    pub fn constrain(self: &Arc<Self>, matcher: Matcher) -> Box<dyn Constraint> {
        Box::new(Grammar { matcher, memory: Arc::clone(self) })
    }
}

struct Grammar {
    matcher: Matcher,
    memory: Arc<GrammarMemory>,
}

impl Grammar {
    fn charge(&self, bytes: usize) -> Result<(), String> {
        let GrammarMemory { share, exhaustion, .. } = &*self.memory;
        share
            .grow(bytes)
            .map_err(|error| exhaustion.get_or_init(|| (error.kind, error.to_string())).1.clone())
    }
}

impl Constraint for Grammar {
    fn mask(&mut self) -> Result<Vec<u8>, String> {
        let (mask, shared) = (self.matcher.mask()?, self.matcher.shared_bytes());
        self.charge(shared.saturating_sub(self.memory.shared_bytes.fetch_max(shared, Ordering::Relaxed)))?;
        Ok(mask)
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        let before = self.matcher.own_bytes();
        self.matcher.accept(token)?;
        self.charge(self.matcher.own_bytes() - before)
    }
}
