//! What a reply must look like, as a grammar over its tokens.

mod analysis;
mod builder;
mod cache;
mod calls;
mod channels;
mod cost;
mod diagnose;
mod exponents;
mod keywords;
mod kinds;
mod lark;
mod literals;
mod matcher;
mod patterns;
mod references;
mod rewriter;
mod schema;
mod strings;
mod trial;

pub(crate) use analysis::combined_with;
pub(crate) use builder::Builder;
pub use builder::{Attempt, Effort};
use cost::{MAX_COST, cost};
pub(crate) use kinds::Kinds;
use lark::{ANYTHING, Lark, any_of, literal};
pub(crate) use literals::NOT_IN_KEYS;
use llguidance::api::TopLevelGrammar;
pub use matcher::Matcher;
pub(crate) use rewriter::Leniency;
pub(crate) use schema::Schema;
use serde_json::Value;
pub(crate) use strings::plain_text;
use tengen_prompt::CallPlan;
use tengen_prompt::formats::{CallBody, ReasoningFormat};
pub use trial::run_trials;

use crate::thinking::Thinking;
use crate::{Error, Result};

const MAX_REGEX_BYTES: usize = 64 << 10;

/// The form that an answer must take.
#[derive(Clone, Debug, PartialEq)]
pub enum Format {
    JsonObject,
    Schema(Value),
    /// Must match the whole answer.
    Regex(String),
}

/// Why a grammar did not compile.
#[derive(Clone)]
pub(crate) struct Refusal {
    pub error: Error,
    /// If there are any, it may compile without these keywords.
    pub dispensable: Vec<Dispensable>,
}

#[derive(Clone)]
pub(crate) struct Dispensable {
    /// Which of the grammar's schemas has it. `None` is the answer's.
    pub function: Option<usize>,
    pub pointer: String,
    pub keyword: &'static str,
}

impl From<Error> for Refusal {
    fn from(error: Error) -> Self {
        Self { error, dispensable: Vec::new() }
    }
}

pub(crate) struct Grammar<'a> {
    pub format: Option<&'a Format>,
    /// The schema of `format`, unless that is a regex.
    pub answer: Option<&'a Schema>,
    pub calls: Option<&'a CallPlan>,
    /// The schemas of the functions in `calls`, in order.
    pub arguments: &'a [Schema],
    /// The grammar of the answer starts where thinking ends.
    pub thinking: Thinking,
    pub reasoning: &'a ReasoningFormat,
    /// The tokenizer has the first marker of `reasoning` as one token.
    pub knows_markers: bool,
    /// The reply's first space never reaches the client.
    pub strips_space: bool,
}

impl Grammar<'_> {
    /// The compiler's input.
    fn write(&self) -> Result<TopLevelGrammar> {
        self.check_cost()?;

        let mut lark = Lark::default();
        let formatted = match (self.format, self.answer) {
            _ if self.calls.is_some_and(|calls| calls.required) => None,
            (Some(Format::Regex(pattern)), _) => Some(self.regex(pattern, &mut lark)?),
            (_, Some(schema)) => Some(format!("{} {}", self.space(), literals::json(&mut lark, schema))),
            _ => None,
        };
        let start = if self.reasoning.channels {
            let calls = self.calls.map(|calls| (calls, self.arguments));
            channels::reply(&mut lark, self.thinking, self.knows_markers, calls, formatted)
        } else {
            let calls = self.calls.map(|calls| self.calls(calls, &mut lark));
            let options: Vec<String> = calls.into_iter().chain(formatted).collect();
            format!("{} ({})", self.reasoning_block(&mut lark), options.join(" | "))
        };
        Ok(lark.finish(&start))
    }

    fn check_cost(&self) -> Result<()> {
        let reason = || {
            format!(
                "expands to more than {MAX_COST} nodes; use fewer `properties`, `patternProperties` and `enum` \
                 values, and combine less with `allOf`, or with keywords beside `$ref` and `anyOf`"
            )
        };
        if self.answer.is_some_and(|schema| !(..=MAX_COST).contains(&cost(schema))) {
            Err(Error::Format(format!("the schema {}", reason())))
        } else if !(..=MAX_COST).contains(&self.arguments.iter().map(cost).sum()) {
            Err(Error::tools("tools", format!("the list of schemas {}", reason())))
        } else {
            Ok(())
        }
    }

    fn space(&self) -> &'static str {
        if self.strips_space { r#"" "?"# } else { "" }
    }

    fn reasoning_block(&self, lark: &mut Lark) -> String {
        let mut rest = || format!(r"{} /\n{{1,2}}/?", lark.through(ANYTHING, self.reasoning.close));
        match self.thinking {
            Thinking::Possible => {
                let open = self.reasoning.open;
                let line = self.reasoning.on_new_line.then(|| format!("| {}", literal(&format!("\n{open}"))));
                format!("(({} {}) {})?", literal(open), line.unwrap_or_default(), rest())
            }
            Thinking::Open => rest(),
            Thinking::Over => String::new(),
        }
    }

    fn regex(&self, pattern: &str, lark: &mut Lark) -> Result<String> {
        if pattern.is_empty() || pattern.len() > MAX_REGEX_BYTES {
            return Err(Error::Format(format!("the regex must be 1 to {MAX_REGEX_BYTES} bytes long")));
        } else if patterns::ends_in_escape(pattern) {
            return Err(Error::Format("the regex ends in a lone backslash".into()));
        }
        let regex = lark.terminal(&format!("/{}/", llguidance::regex_to_lark(pattern, "d")));
        Ok(match self.strips_space {
            true => lark.terminal(&format!(r#"" " {regex} | {regex} & ~(" " {ANYTHING})"#)),
            false => regex,
        })
    }

    fn calls(&self, calls: &CallPlan, lark: &mut Lark) -> String {
        let body = calls::calls(lark, calls, self.arguments);
        let openers = calls.format.outer_openers();
        let unmarked = calls.format.body == CallBody::BareJson;
        if calls.required || self.format.is_some() {
            return format!("{} {}{} {body}", self.space(), any_of(openers), if unmarked { "?" } else { "" });
        }

        // Text is free up to an opener. It cannot start as reasoning or a call would.
        let think_tag = (self.thinking == Thinking::Possible).then_some(self.reasoning.open);
        let reserved = think_tag.into_iter().chain(unmarked.then_some("{"));
        let exclusions: String =
            reserved.map(|start| format!(r" & ~(/\s*/ {} {ANYTHING})", literal(start))).collect();
        let text = lark.terminal(&format!("{ANYTHING}{exclusions}"));
        let at_once = if unmarked { format!("| {body}") } else { String::new() };
        format!("{text} | {} {body} {at_once}", lark.through_any(&text, openers))
    }

    /// Each schema, with the number of its function. `None` is the answer's.
    fn schemas(&self) -> impl Iterator<Item = (Option<usize>, &Schema)> {
        self.answer.map(|schema| (None, schema)).into_iter().chain((0..).map(Some).zip(self.arguments))
    }

    /// Turns the compiler's `reason` into an error that says where the request is at fault.
    fn diagnose(
        &self,
        reason: &str,
        compile: impl Fn(TopLevelGrammar) -> Result<(), String>,
        in_time: impl Fn() -> bool,
    ) -> Refusal {
        let compile_alone = |schema| {
            let mut lark = Lark::default();
            let start = lark.json(schema);
            compile(lark.finish(&start))
        };
        let mut refusal = Refusal::from(self.refusal(reason));
        for (function, schema) in self.schemas().take_while(|_| in_time()) {
            let mut schema = schema.clone();
            while let Some(fault) = diagnose::diagnose(&schema, compile_alone, &in_time) {
                let Some(keyword) = fault.dispensable else {
                    return match function.zip(self.calls) {
                        Some((index, calls)) => {
                            Error::parameters(&calls.functions[index], fault.message).into()
                        }
                        None => Error::Format(fault.message).into(),
                    };
                };
                schema.leave_out(&fault.pointer, keyword);
                refusal.dispensable.push(Dispensable { function, pointer: fault.pointer, keyword });
            }
        }
        refusal
    }

    fn refusal(&self, reason: &str) -> Error {
        match (self.format, self.calls) {
            (Some(Format::Regex(_)), _) => Error::Format(format!("the regex cannot be enforced: {reason}")),
            (_, Some(_)) => Error::tools("tools", format!("cannot be enforced together: {reason}")),
            _ => Error::Format(format!("the schema cannot be enforced: {reason}")),
        }
    }
}
