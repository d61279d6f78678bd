//! Turns what a request asks of its reply into the parser and the grammar for each choice.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use tengen_prompt::formats::{CALL_FORMATS, CallBody, REASONING_FORMATS, ReasoningFormat};
use tengen_prompt::{CallPlan, ChatPlan, Function};
use tokenizers::Tokenizer;

use crate::calls::{CallReader, CallRules, Parameters};
use crate::channels::{ChannelReader, Enforced};
use crate::constraint::{Constraint, Unenforced, is_promised};
use crate::grammar::{Builder, Grammar, Leniency, Schema};
use crate::reasoning::Splitter;
use crate::stages::Stages;
use crate::stops::Stops;
use crate::thinking::Thinking;
use crate::{Attempt, Detokenizer, Effort, Error, Format, Matcher, Parser, Result, Unplanned, Vocabulary};

/// Enough of a prompt's last tokens to hold a tag such as `<think>`, even at one byte a token.
const TAIL_TOKENS: usize = 48;

/// One for each model.
pub struct Planner {
    vocabulary: Arc<Vocabulary>,
    /// The special tokens that spell the tags of reasoning, and those of tool calls.
    think_markers: Vec<u32>,
    call_markers: Vec<u32>,
    /// The formats of reasoning whose first marker is one token, as it is in a model that thinks.
    known: Vec<&'static ReasoningFormat>,
    builder: Builder,
}

#[derive(Clone, Debug, Default)]
pub struct ReplySettings<'a> {
    pub prompt: &'a [u32],
    /// `None` for a raw prompt, whose reply is only ever text.
    pub chat: Option<ChatPlan>,
    pub stops: Vec<String>,
    /// The text ends after a stop string, and not before it.
    pub keep_stop: bool,
    pub format: Option<Format>,
}

impl ReplySettings<'_> {
    pub fn needs_grammar(&self) -> bool {
        let calls = self.chat.as_ref().and_then(|chat| chat.calls.as_ref());
        self.format.is_some() || calls.is_some_and(|calls| calls.guaranteed)
    }
}

/// What a [`Session`] can be asked beside the [`ReplySettings`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ReplyOptions {
    /// A keyword of the format's schema that cannot be enforced is left out, and not refused.
    pub lenient_format: bool,
    /// Special tokens are spelled out in the text.
    pub show_special_tokens: bool,
    /// No stop string counts within this many tokens.
    pub min_tokens: usize,
    /// The text with which the template ends a turn, if it is no token. It ends a chat's reply as a stop string.
    pub end_of_turn: Option<String>,
}

/// Plans the replies of one call, whose prompts all have the same format and tools, and so share a grammar.
pub struct Session<'a> {
    planner: &'a Planner,
    attempt: Attempt,
    options: ReplyOptions,
    /// For each way in which a reply can begin.
    constraints: Vec<((Thinking, bool), Constraint)>,
}

#[derive(Clone)]
pub struct ReplyPlan {
    parser: Parser,
    matcher: Option<Matcher>,
    unenforced: Arc<[Unenforced]>,
}

impl ReplyPlan {
    pub fn parser(&self) -> Parser {
        self.parser.clone()
    }

    /// The memory of its grammar: what all choices share, and what each starts with.
    pub fn grammar_bytes(&self) -> (usize, usize) {
        self.matcher.as_ref().map_or((0, 0), |matcher| (matcher.shared_bytes(), matcher.own_bytes()))
    }

    pub fn unenforced(&self) -> &[Unenforced] {
        &self.unenforced
    }

    /// `None` if the model may write what it likes.
    pub fn matcher(&self) -> Option<Matcher> {
        self.matcher.clone()
    }
}

impl Planner {
    pub fn new(tokenizer: Arc<Tokenizer>, eos: &[u32]) -> Self {
        let vocabulary = Arc::new(Vocabulary::new(&tokenizer, eos));
        let special = |markers: Vec<&str>| {
            let ids = markers.iter().filter_map(|marker| tokenizer.token_to_id(marker));
            ids.filter(|id| vocabulary.is_special(*id) && !eos.contains(id)).collect()
        };
        let is_known = |tags: &&ReasoningFormat| {
            tags.markers.first().and_then(|tag| tokenizer.token_to_id(tag)).is_some()
        };
        let known: Vec<_> = REASONING_FORMATS.iter().filter(is_known).collect();
        // Other families use some of Harmony's markers for other things.
        let formats = REASONING_FORMATS.iter().filter(|tags| !tags.channels || known.contains(tags));
        let think_markers: Vec<u32> = special(formats.flat_map(|tags| tags.markers).copied().collect());
        let call_markers = special(CALL_FORMATS.iter().flat_map(|format| format.markers).copied().collect());
        Self {
            builder: Builder::new(vocabulary.clone(), [&think_markers[..], &call_markers[..]].concat()),
            think_markers,
            call_markers,
            known,
            vocabulary,
        }
    }

    /// Has each new grammar tried first in a process that `command` starts, and that calls
    /// [`run_trials`](crate::run_trials). Only then do the limits of an [`Attempt`] hold.
    pub fn with_trials(mut self, command: fn() -> Command) -> Self {
        self.builder.trials = Some(command);
        self
    }

    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    /// Blocks while it compiles a grammar, if the reply needs one.
    pub fn plan(&self, settings: ReplySettings) -> Result<ReplyPlan> {
        let attempt = Attempt::new(Effort::Full(Duration::MAX), [0; 32], Arc::default());
        self.session(attempt).plan(&settings).map_err(|unplanned| match unplanned {
            Unplanned::Refused(error) => error,
            other => Error::Format(other.to_string()),
        })
    }

    pub fn session(&self, attempt: Attempt) -> Session<'_> {
        Session { planner: self, attempt, options: ReplyOptions::default(), constraints: Vec::new() }
    }

    /// Where the template has no tags, those of the tokenizer are looked for.
    fn reasoning(&self, chat: Option<&ChatPlan>) -> &'static ReasoningFormat {
        let Some(chat) = chat else { return &REASONING_FORMATS[0] };
        let own = self.known.iter().find(|tags| !tags.channels).filter(|_| !chat.thinks);
        own.copied().unwrap_or(chat.reasoning)
    }

    fn thinking(&self, chat: &ChatPlan, prompt: &[u32]) -> Thinking {
        let tags = self.reasoning(Some(chat));
        match chat.continued.as_ref().filter(|text| !text.trim().is_empty()) {
            Some(text) => Thinking::after(text, false, tags),
            None => {
                let tail = &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..];
                let tail: String = tail.iter().map(|id| self.vocabulary.text(*id)).collect();
                Thinking::after(&tail, true, tags)
            }
        }
    }
}

impl Session<'_> {
    pub fn with_options(self, options: ReplyOptions) -> Self {
        Self { options, ..self }
    }

    /// Blocks while it compiles a grammar, if the reply needs a new one.
    pub fn plan(&mut self, settings: &ReplySettings) -> Result<ReplyPlan, Unplanned> {
        let (planner, ReplySettings { prompt, chat, stops, keep_stop, format }) = (self.planner, settings);
        let new_turn = chat.as_ref().is_some_and(|chat| chat.continued.is_none());
        // A new turn is a text of its own. Anything else goes on from the prompt's last word.
        let before = if new_turn { &[] } else { *prompt };
        let thinking = chat.as_ref().map_or(Thinking::Over, |chat| planner.thinking(chat, prompt));
        let calls = chat.as_ref().and_then(|chat| chat.calls.as_ref());

        let constrained = settings.needs_grammar();
        let reasoning = planner.reasoning(chat.as_ref());
        let knows_markers = planner.known.contains(&reasoning);
        let may_think =
            reasoning.channels || (knows_markers && chat.as_ref().is_some_and(|chat| chat.thinks));
        let grammar = Grammar {
            format: format.as_ref(),
            answer: None,
            calls,
            arguments: &[],
            thinking: if may_think || thinking == Thinking::Open { thinking } else { Thinking::Over },
            reasoning,
            knows_markers,
            strips_space: !reasoning.channels && planner.vocabulary.strips_space_after(before),
        };
        let constraint = constrained.then(|| self.constraint(&grammar)).transpose()?;
        let arguments = constraint.as_ref().map(|constraint| &*constraint.arguments);

        let may_reopen = thinking == Thinking::Over && new_turn && reasoning.repeats;
        let thinking = if may_reopen { Thinking::Possible } else { thinking };
        // What a grammar counts as text must be read as text.
        let reads_tags = constrained || thinking != Thinking::Over || reasoning.channels || reasoning.repeats;
        let think_markers = planner.think_markers.iter().filter(|_| reads_tags);
        let call_markers = planner.call_markers.iter().filter(|_| constrained || calls.is_some());
        let rules = calls.map(|calls| Arc::new(call_rules(calls, arguments, format.is_some())));
        let stages = if reasoning.channels {
            let enforced = match format {
                Some(_) if calls.is_none_or(|calls| !calls.required) => Enforced::Answer,
                _ if constrained => Enforced::Messages,
                _ => Enforced::Nothing,
            };
            Stages::Channels(Box::new(ChannelReader::new(rules, thinking, enforced)))
        } else {
            let mut splitter = Splitter::new(reasoning, thinking, new_turn);
            if !constrained {
                splitter.forgive_slips(new_turn, rules.clone());
            }
            Stages::Blocks(Box::new(splitter), rules.map(CallReader::new).map(Box::new))
        };
        // A forced reply has no text to stop, and a stop string in its arguments would break their schema.
        let stops = if calls.is_some_and(|calls| calls.required) { Vec::new() } else { stops.clone() };
        let markup =
            calls.into_iter().flat_map(|calls| calls.format.openers.iter().chain(calls.format.closers));
        let spells_markup = |stop: &String| {
            chat.is_some() && markup.clone().chain([&reasoning.close]).any(|marker| stop.contains(marker))
        };
        let (mut markup_stops, answer_stops): (Vec<_>, _) = stops.into_iter().partition(spells_markup);
        markup_stops.extend(self.options.end_of_turn.clone().filter(|_| chat.is_some() && !constrained));
        let parser = Parser {
            detokenizer: Detokenizer::new(planner.vocabulary.clone(), before),
            markers: think_markers.chain(call_markers).copied().collect(),
            shows_special_tokens: self.options.show_special_tokens,
            markup_stops: Stops::new(markup_stops, *keep_stop),
            answer_stops: Stops::new(answer_stops, *keep_stop),
            unstoppable: self.options.min_tokens,
            stages,
            over: false,
        };
        let (matcher, unenforced) = constraint.map(|known| (known.matcher, known.unenforced)).unzip();
        Ok(ReplyPlan { parser, matcher, unenforced: unenforced.unwrap_or_default() })
    }

    fn constraint(&mut self, grammar: &Grammar) -> Result<Constraint, Unplanned> {
        let beginning = (grammar.thinking, grammar.strips_space);
        if let Some((_, known)) = self.constraints.iter().find(|(other, _)| *other == beginning) {
            return Ok(known.clone());
        }
        let leniency = if self.options.lenient_format { Leniency::Keywords } else { Leniency::Strict };
        let constraint = Constraint::new(grammar, leniency, &self.planner.builder, &self.attempt)?;
        self.constraints.push((beginning, constraint.clone()));
        Ok(constraint)
    }
}

/// `arguments` are the schemas that a grammar enforces, if there is one.
fn call_rules(calls: &CallPlan, arguments: Option<&[Schema]>, has_format: bool) -> CallRules {
    let function = |(index, function): (usize, &Function)| {
        let parameters = match arguments.filter(|_| is_promised(function, calls)) {
            _ if calls.format.body != CallBody::Tagged => Parameters::default(),
            Some(schemas) => Parameters::enforced(&schemas[index].json, calls.format.tags),
            None => Parameters::of(&function.parameters),
        };
        (function.name.clone(), parameters)
    };
    CallRules {
        format: calls.format,
        functions: calls.functions.iter().enumerate().map(function).collect(),
        enforced: arguments.is_some(),
        forced: calls.required,
        unmarked: arguments.is_none() || calls.format.body == CallBody::BareJson,
        after_text: !has_format,
        parallel: calls.several,
    }
}
