//! Puts a grammar together in llguidance's dialect of Lark.

use llguidance::api::{GrammarWithLexer, TopLevelGrammar};
use serde_json::{Value, json};

/// Any text at all.
pub(super) const ANYTHING: &str = "/(?s:.*)/";

/// What may stand between JSON's tokens: a space, or a new line and its indentation. Without a
/// bound, a model that favours whitespace never finishes.
const WHITESPACE: &str = r"\x20|\n[\x20\t]{0,16}";

#[derive(Default)]
pub(super) struct Lark {
    rules: Vec<String>,
    schemas: Vec<GrammarWithLexer>,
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
        schema["x-guidance"] = json!({"whitespace_pattern": WHITESPACE});
        let number = self.schemas.len();
        let name = Some(format!("json{number}"));
        self.schemas.push(GrammarWithLexer { name, json_schema: Some(schema), lark_grammar: None });
        format!("@json{number}")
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
