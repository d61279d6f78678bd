//! Turns what a request asks of its reply into the parser and the grammar for each choice.

use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tengen_prompt::formats::{CALL_FORMATS, CallBody, REASONING_FORMATS};
use tengen_prompt::{CallPlan, ChatPlan, Function};
use tokenizers::Tokenizer;

use crate::calls::{CallReader, CallRules, ValueEncoding};
use crate::grammar::{Builder, Grammar, Schema};
use crate::reasoning::{Splitter, Thinking};
use crate::stops::Stops;
use crate::{Attempt, Detokenizer, Effort, Error, Format, Matcher, Parser, Result, Unplanned, Vocabulary};

/// Enough of a prompt's last tokens to hold a tag such as `<think>`, even at one byte a token.
const TAIL_TOKENS: usize = 16;

/// One for each model.
pub struct Planner {
    vocabulary: Arc<Vocabulary>,
    /// The special tokens that spell the tags of reasoning, and those of tool calls.
    think_markers: Vec<u32>,
    call_markers: Vec<u32>,
    /// The opening tags of reasoning that are one token. A model that thinks has one.
    think_tokens: Vec<&'static str>,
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

/// Plans the replies of one call, whose prompts all have the same format and tools, and so share a grammar.
pub struct Session<'a> {
    planner: &'a Planner,
    attempt: Attempt,
    /// For each way in which a reply can begin.
    constraints: Vec<((Thinking, bool), Constraint)>,
}

#[derive(Clone)]
struct Constraint {
    matcher: Matcher,
    /// The functions' schemas, as they are enforced.
    arguments: Option<Arc<[Schema]>>,
}

#[derive(Clone)]
pub struct ReplyPlan {
    parser: Parser,
    matcher: Option<Matcher>,
}

impl ReplyPlan {
    pub fn parser(&self) -> Parser {
        self.parser.clone()
    }

    /// The memory of its grammar: what all choices share, and what each starts with.
    pub fn grammar_bytes(&self) -> (usize, usize) {
        self.matcher.as_ref().map_or((0, 0), |matcher| (matcher.shared_bytes(), matcher.own_bytes()))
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
        let openers = REASONING_FORMATS.iter().map(|tags| tags.open);
        let think_tags = REASONING_FORMATS.iter().flat_map(|tags| [tags.open, tags.close]);
        let think_markers: Vec<u32> = special(think_tags.collect());
        let call_markers = special(CALL_FORMATS.iter().flat_map(|format| format.markers).copied().collect());
        Self {
            builder: Builder::new(vocabulary.clone(), [&think_markers[..], &call_markers[..]].concat()),
            think_markers,
            call_markers,
            think_tokens: openers.filter(|tag| tokenizer.token_to_id(tag).is_some()).collect(),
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
        Session { planner: self, attempt, constraints: Vec::new() }
    }

    fn thinking(&self, chat: &ChatPlan, prompt: &[u32]) -> Thinking {
        match chat.continued.as_ref().filter(|text| !text.trim().is_empty()) {
            Some(text) => Thinking::after(text, false, chat.reasoning),
            None => {
                let tail = &prompt[prompt.len().saturating_sub(TAIL_TOKENS)..];
                let tail: String = tail.iter().map(|id| self.vocabulary.text(*id)).collect();
                Thinking::after(&tail, true, chat.reasoning)
            }
        }
    }
}

impl Session<'_> {
    /// Blocks while it compiles a grammar, if the reply needs a new one.
    pub fn plan(&mut self, settings: &ReplySettings) -> Result<ReplyPlan, Unplanned> {
        let (planner, ReplySettings { prompt, chat, stops, keep_stop, format }) = (self.planner, settings);
        let new_turn = chat.as_ref().is_some_and(|chat| chat.continued.is_none());
        // A new turn is a text of its own. Anything else goes on from the prompt's last word.
        let before = if new_turn { &[] } else { *prompt };
        let thinking = chat.as_ref().map_or(Thinking::Over, |chat| planner.thinking(chat, prompt));
        let calls = chat.as_ref().and_then(|chat| chat.calls.as_ref());

        let constrained = settings.needs_grammar();
        let reasoning = chat.as_ref().map_or(&REASONING_FORMATS[0], |chat| chat.reasoning);
        let may_think =
            planner.think_tokens.contains(&reasoning.open) && chat.as_ref().is_some_and(|chat| chat.thinks);
        let grammar = Grammar {
            format: format.as_ref(),
            calls,
            arguments: &[],
            thinking: if may_think || thinking == Thinking::Open { thinking } else { Thinking::Over },
            reasoning,
            strips_space: planner.vocabulary.strips_space_after(before),
        };
        let constraint = constrained.then(|| self.constraint(&grammar)).transpose()?;
        let (matcher, arguments) = constraint.map_or((None, None), |c| (Some(c.matcher), c.arguments));

        // What a grammar counts as text must be read as text.
        let think_markers =
            planner.think_markers.iter().filter(|_| constrained || thinking != Thinking::Over);
        let call_markers = planner.call_markers.iter().filter(|_| constrained || calls.is_some());
        let rules = calls.map(|calls| call_rules(calls, arguments.as_deref(), format.is_some()));
        // A forced reply has no text to stop, and a stop string in its arguments would break their schema.
        let stops = if calls.is_some_and(|calls| calls.required) { Vec::new() } else { stops.clone() };
        let parser = Parser {
            detokenizer: Detokenizer::new(planner.vocabulary.clone(), before),
            markers: think_markers.chain(call_markers).copied().collect(),
            stops: Stops::new(stops, *keep_stop),
            reasoning: Splitter::new(reasoning, thinking, new_turn),
            calls: rules.map(|rules| CallReader::new(Arc::new(rules))),
            over: false,
        };
        Ok(ReplyPlan { parser, matcher })
    }

    fn constraint(&mut self, grammar: &Grammar) -> Result<Constraint, Unplanned> {
        let beginning = (grammar.thinking, grammar.strips_space);
        if let Some((_, known)) = self.constraints.iter().find(|(other, _)| *other == beginning) {
            return Ok(known.clone());
        }
        let mut constrain = |loose: bool| {
            let arguments = grammar.calls.map(|calls| argument_schemas(calls, loose)).transpose()?;
            let grammar = Grammar { arguments: arguments.as_deref().unwrap_or_default(), ..*grammar };
            let matcher = self.planner.builder.build(&grammar, &mut self.attempt)?;
            Ok(Constraint { matcher, arguments: arguments.map(Arc::from) })
        };
        let is_optional = grammar.calls.is_some_and(|calls| !calls.required);
        let constraint = match constrain(false) {
            Err(Unplanned::Refused(Error::Tools { .. })) if is_optional => constrain(true)?,
            outcome => outcome?,
        };
        self.constraints.push((beginning, constraint.clone()));
        Ok(constraint)
    }
}

/// With `loose`, functions that are not strict take any object: their schemas were never promised to hold.
fn argument_schemas(calls: &CallPlan, loose: bool) -> Result<Vec<Schema>> {
    let schema = |function: &Function| match loose && !function.strict {
        true => Schema::new(&json!({"type": "object"})).map_err(Error::Format),
        false => {
            Schema::arguments(&function.parameters).map_err(|reason| Error::parameters(function, reason))
        }
    };
    calls.functions.iter().map(schema).collect()
}

/// `arguments` are the schemas that a grammar enforces, if there is one.
fn call_rules(calls: &CallPlan, arguments: Option<&[Schema]>, has_format: bool) -> CallRules {
    let encoding = if arguments.is_some() { ValueEncoding::enforced } else { ValueEncoding::of };
    let function = |(index, function): (usize, &Function)| {
        let root = arguments.map_or(&function.parameters, |schemas| &schemas[index].json);
        let tagged = root["properties"].as_object().filter(|_| calls.format.body == CallBody::Tagged);
        let parameter = |(name, schema): (&String, &Value)| (name.clone(), encoding(schema, root));
        (function.name.clone(), tagged.into_iter().flatten().map(parameter).collect())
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
