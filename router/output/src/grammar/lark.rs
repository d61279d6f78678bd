//! Puts a grammar together in llguidance's dialect of Lark.

use std::collections::HashMap;

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

/// Any text at all.
pub(super) const ANYTHING: &str = "/(?s:.*)/";

/// What may stand between JSON's tokens: a space, or a new line and its indentation. Without a
/// bound, a model that favours whitespace never finishes.
pub(super) const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,16}";

/// A rule's parameter has one bit for each.
pub(super) const MAX_UNORDERED: usize = 64;

/// One property of an object, or one argument of a call.
#[derive(Clone)]
pub(super) struct Member {
    pub grammar: String,
    pub required: bool,
}

#[derive(Default)]
pub(super) struct Lark {
    rules: Vec<String>,
    schemas: Vec<GrammarWithLexer>,
    /// The number of each schema, by its text.
    numbers: HashMap<String, usize>,
    reserved: usize,
}

impl Lark {
    /// Each of these adds a definition, and gives its name.
    pub fn rule(&mut self, body: &str) -> String {
        self.define("rule", "", body)
    }

    /// Names a rule whose body `fill` gives later, so that it can refer to itself.
    pub fn reserve(&mut self) -> String {
        self.reserved += 1;
        format!("value{}", self.reserved)
    }

    pub fn fill(&mut self, rule: &str, body: &str) {
        self.rules.push(format!("{rule}: {body}"));
    }

    pub fn terminal(&mut self, body: &str) -> String {
        self.define("TERMINAL", "", body)
    }

    /// `text`, which is a terminal, up to the first `marker` and including it.
    pub fn through(&mut self, text: &str, marker: &str) -> String {
        self.through_any(text, &[marker])
    }

    pub fn through_any(&mut self, text: &str, markers: &[&str]) -> String {
        self.define("through", "[lazy]", &format!("({text}) {}", any_of(markers)))
    }

    pub fn json(&mut self, schema: Value) -> String {
        let mut schema = if schema.is_object() { schema } else { json!({"allOf": [schema]}) };
        let number = *self.numbers.entry(schema.to_string()).or_insert(self.schemas.len());
        if number == self.schemas.len() {
            schema["x-guidance"] =
                json!({"whitespace_pattern": WHITESPACE, "json_allow_general_unicode_escapes": true});
            let name = Some(format!("json{number}"));
            self.schemas.push(GrammarWithLexer { name, json_schema: Some(schema), lark_grammar: None });
        }
        format!("@json{number}")
    }

    /// One member or more, with `separator` between them. The required ones keep their order. An optional one may
    /// come anywhere, once, and `extra` anywhere, any number of times. `None` if there is nothing to write.
    pub fn members(&mut self, members: &[Member], extra: Option<&str>, separator: &str) -> Option<String> {
        let separator = self.rule(&format!(r#""" {separator}"#));
        let extras = extra.map(|extra| format!("({separator} {extra})*")).unwrap_or_default();
        if members.is_empty() {
            return extra.map(|extra| format!("{extra} {extras}"));
        }
        // The parameter of `rest` has a bit for each member that has been written.
        let rest = self.reserve();
        let mut first = Vec::from_iter(extra.map(|extra| format!("{extra} {extras} {rest}::0x0")));
        let (mut later, mut latest_required) = (Vec::new(), None);
        for (bit, Member { grammar, required }) in members.iter().enumerate() {
            let member = self.rule(&format!("{grammar} {extras}"));
            let condition = match required.then(|| latest_required.replace(bit)).flatten() {
                Some(earlier) => format!("and(bit_clear({bit}), bit_set({earlier}))"),
                None => {
                    first.push(format!("{member} {rest}::{:#x}", 1_u64 << bit));
                    format!("bit_clear({bit})")
                }
            };
            later.push(format!("{separator} {member} {rest}::set_bit({bit}) %if {condition}"));
        }
        let is_complete = latest_required.map(|bit| format!("%if bit_set({bit})")).unwrap_or_default();
        self.fill(&format!("{rest}::_"), &format!(r#""" {is_complete} | {}"#, later.join(" | ")));
        Some(self.rule(&first.join(" | ")))
    }

    /// How many rules and terminals it has.
    pub fn size(&self) -> usize {
        self.rules.len()
    }

    pub fn finish(self, start: &str) -> TopLevelGrammar {
        let mut grammar = TopLevelGrammar::from_lark(format!("start: {start}\n{}\n", self.rules.join("\n")));
        grammar.grammars.extend(self.schemas);
        grammar
    }

    fn define(&mut self, prefix: &str, attributes: &str, body: &str) -> String {
        let name = format!("{prefix}{}", self.rules.len());
        self.rules.push(format!("{name}{attributes}: {body}"));
        name
    }
}

pub(super) fn any_of(texts: &[&str]) -> String {
    format!("({})", texts.iter().copied().map(literal).collect::<Vec<_>>().join(" | "))
}

pub(super) fn literal(text: &str) -> String {
    Value::from(text).to_string().replace('\u{7f}', "\\u007f")
}
