//! Turns what a request asks of its reply into the parser and the grammar for each choice.

use std::sync::{Arc, OnceLock};

use serde_json::{Value, json};
use tengen_prompt::formats::{CALL_FORMATS, CallBody, REASONING_FORMATS};
use tengen_prompt::{CallPlan, ChatPlan, Function};
use tokenizers::Tokenizer;

use crate::calls::{CallReader, CallRules, ValueEncoding};
use crate::grammar::{Compiler, Grammar, Schema};
use crate::reasoning::{Splitter, Thinking};
use crate::stops::Stops;
use crate::{Detokenizer, Error, Format, Matcher, Parser, Result, Vocabulary};

/// Enough of a prompt's last tokens to hold a tag such as `<think>`, even at one byte a token.
const TAIL_TOKENS: usize = 16;

/// The grammar compiler recurses once for each property and reference. Untouched stack costs no memory.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// One for each model.
pub struct Planner {
    vocabulary: Arc<Vocabulary>,
    /// The special tokens that spell the tags of reasoning, and those of tool calls.
    think_markers: Vec<u32>,
    call_markers: Vec<u32>,
    /// The opening tags of reasoning that are one token. A model that thinks has one.
    think_tokens: Vec<&'static str>,
    /// Built for the first request with a grammar, so that start-up does not wait for it.
    compiler: OnceLock<Result<Compiler, String>>,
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

#[derive(Clone)]
pub struct ReplyPlan {
    parser: Parser,
    matcher: Option<Matcher>,
}

impl ReplyPlan {
    pub fn parser(&self) -> Parser {
        self.parser.clone()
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
        Self {
            think_markers: special(think_tags.collect()),
            call_markers: special(CALL_FORMATS.iter().flat_map(|format| format.markers).copied().collect()),
            think_tokens: openers.filter(|tag| tokenizer.token_to_id(tag).is_some()).collect(),
            compiler: OnceLock::new(),
            vocabulary,
        }
    }

    pub fn vocabulary(&self) -> &Arc<Vocabulary> {
        &self.vocabulary
    }

    /// Blocks while it compiles a grammar, if the reply needs one.
    pub fn plan(&self, settings: ReplySettings) -> Result<ReplyPlan> {
        let ReplySettings { prompt, chat, stops, keep_stop, format } = settings;
        let new_turn = chat.as_ref().is_some_and(|chat| chat.continued.is_none());
        // A new turn is a text of its own. Anything else goes on from the prompt's last word.
        let before = if new_turn { &[] } else { prompt };
        let thinking = chat.as_ref().map_or(Thinking::Over, |chat| self.thinking(chat, prompt));
        let calls = chat.as_ref().and_then(|chat| chat.calls.as_ref());

        let constrained = format.is_some() || calls.is_some_and(|calls| calls.guaranteed);
        let reasoning = chat.as_ref().map_or(&REASONING_FORMATS[0], |chat| chat.reasoning);
        let may_think =
            self.think_tokens.contains(&reasoning.open) && chat.as_ref().is_some_and(|chat| chat.thinks);
        let constrain = |loose: bool| {
            let arguments = calls.map(|calls| argument_schemas(calls, loose)).transpose()?;
            let matcher = self.compile(&Grammar {
                format: format.as_ref(),
                calls,
                arguments: arguments.as_deref().unwrap_or_default(),
                thinking: if may_think || thinking == Thinking::Open { thinking } else { Thinking::Over },
                reasoning,
                strips_space: self.vocabulary.strips_space_after(before),
            })?;
            Ok((Some(matcher), arguments))
        };
        let (matcher, arguments) = match constrained.then(|| constrain(false)) {
            None => (None, None),
            Some(Err(Error::Tools { .. })) if calls.is_some_and(|calls| !calls.required) => constrain(true)?,
            Some(outcome) => outcome?,
        };

        // What a grammar counts as text must be read as text.
        let think_markers = self.think_markers.iter().filter(|_| constrained || thinking != Thinking::Over);
        let call_markers = self.call_markers.iter().filter(|_| constrained || calls.is_some());
        let rules = calls.map(|calls| call_rules(calls, arguments.as_deref(), format.is_some()));
        // A forced reply has no text to stop, and a stop string in its arguments would break their schema.
        let stops = if calls.is_some_and(|calls| calls.required) { Vec::new() } else { stops };
        let parser = Parser {
            detokenizer: Detokenizer::new(self.vocabulary.clone(), before),
            markers: think_markers.chain(call_markers).copied().collect(),
            stops: Stops::new(stops, keep_stop),
            reasoning: Splitter::new(reasoning, thinking, new_turn),
            calls: rules.map(|rules| CallReader::new(Arc::new(rules))),
            over: false,
        };
        Ok(ReplyPlan { parser, matcher })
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

    fn compile(&self, grammar: &Grammar) -> Result<Matcher> {
        let compile = || {
            let markers = [&self.think_markers[..], &self.call_markers[..]].concat();
            let compiler = self.compiler.get_or_init(|| Compiler::new(&self.vocabulary, &markers));
            grammar.compile(compiler.as_ref().map_err(|reason| Error::Format(reason.clone()))?)
        };
        let outcome = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().name("grammar".into()).stack_size(COMPILER_STACK_BYTES);
            thread.spawn_scoped(scope, compile).ok()?.join().ok()
        });
        outcome.unwrap_or_else(|| Err(Error::Format("the grammar compiler failed on this request".into())))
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
