//! Reads arguments that are written in Python's notation or in Gemma's, and writes them as JSON. Both take
//! JSON too, which a grammar uses where the notation cannot express a schema.

use serde_json::Value;
use tengen_prompt::formats::{GEMMA_QUOTE, Notation};

use super::bare_quotes::BareQuotes;
use super::quoted::Quoted;
use super::scanner::{Scan, Scanner};
use super::{MAX_LABEL, PartialCall, Progress};
use crate::grammar::NOT_IN_KEYS;

/// The most lists and objects inside each other. A request could not send back much deeper arguments.
const MAX_DEPTH: usize = 100;

/// Starts just after the opening bracket.
#[derive(Clone)]
pub(super) struct LiteralCall {
    notation: Notation,
    open: Vec<Bracket>,
    part: Part,
    /// Whether the word or string being read is a key.
    in_key: bool,
    /// The word or the opening quote being read, or what has followed a single quote.
    text: String,
    bare_quotes: BareQuotes,
}

#[derive(Clone)]
struct Bracket {
    close: char,
    has_keys: bool,
    members: usize,
    commas: usize,
}

#[derive(Clone)]
enum Part {
    MemberOrClose,
    Colon,
    Value,
    /// A number, a constant or a key without quotes.
    Word,
    /// Quotes that are not yet known to be single or triple, or the start of Gemma's.
    Opening,
    String(Quoted),
    /// After a single quote, which may not end the string.
    AfterQuote,
    CommaOrClose,
}

impl LiteralCall {
    pub fn new(notation: Notation, partial: &mut PartialCall) -> Self {
        let close = if notation == Notation::Python { ')' } else { '}' };
        partial.arguments.push('{');
        let open = vec![Bracket { close, has_keys: true, members: 0, commas: 0 }];
        Self {
            notation,
            open,
            part: Part::MemberOrClose,
            in_key: false,
            text: String::new(),
            bare_quotes: BareQuotes::default(),
        }
    }

    /// What has been read and not passed on.
    pub fn pending(&self) -> &str {
        if let Part::String(string) = &self.part { &string.pending } else { &self.text }
    }

    pub fn push(&mut self, c: char, partial: &mut PartialCall) -> Progress {
        let (depth, json) = (self.open.len(), &mut partial.arguments);
        let colon = if self.notation == Notation::Python && depth == 1 { '=' } else { ':' };
        let Some(bracket) = self.open.last_mut() else { return Progress::Broken };
        match &mut self.part {
            Part::String(string) => match string.push(c, json) {
                Progress::Ended if string.quote == "'" => self.part = Part::AfterQuote,
                Progress::Ended => {
                    json.push('"');
                    self.end_scalar();
                }
                progress => {
                    self.bare_quotes.note(c);
                    return progress;
                }
            },
            Part::AfterQuote => return self.after_quote(c, partial),
            Part::Opening => return self.opening(c, partial),
            Part::Word => return self.word(c, partial),
            _ if c.is_whitespace() => {}
            Part::MemberOrClose | Part::CommaOrClose if c == bracket.close => return self.close(partial),
            Part::MemberOrClose => {
                if bracket.members > 0 {
                    json.push_str(", ");
                }
                bracket.members += 1;
                self.in_key = bracket.has_keys;
                return self.start(c, json);
            }
            Part::Value => return self.start(c, json),
            Part::Colon if c == colon => {
                json.push_str(": ");
                (self.part, self.in_key) = (Part::Value, false);
            }
            Part::CommaOrClose if c == ',' => {
                bracket.commas += 1;
                self.part = Part::MemberOrClose;
            }
            Part::Colon | Part::CommaOrClose => return Progress::Broken,
        }
        Progress::More
    }

    /// Takes the first character of a key or a value.
    fn start(&mut self, c: char, json: &mut String) -> Progress {
        let close = match c {
            '[' => Some(']'),
            '{' => Some('}'),
            '(' if self.notation == Notation::Python => Some(')'),
            _ => None,
        };
        if let Some(close) = close.filter(|_| !self.in_key && self.open.len() < MAX_DEPTH) {
            json.push(if c == '{' { '{' } else { '[' });
            self.open.push(Bracket { close, has_keys: c == '{', members: 0, commas: 0 });
            self.part = Part::MemberOrClose;
            return Progress::More;
        }
        self.part = match c {
            '"' | '\'' => Part::Opening,
            '<' if self.notation == Notation::Gemma => Part::Opening,
            _ if self.fits_word(c) => Part::Word,
            _ => return Progress::Broken,
        };
        self.text.push(c);
        Progress::More
    }

    fn opening(&mut self, c: char, partial: &mut PartialCall) -> Progress {
        self.text.push(c);
        let mut long_quotes = ["'''", "\"\"\"", GEMMA_QUOTE].into_iter();
        let (quote, inside) = match long_quotes.find(|quote| quote.starts_with(&self.text)) {
            Some(quote) if quote != self.text => return Progress::More,
            Some(quote) => (quote, String::new()),
            None if self.text.starts_with('<') => {
                self.text.pop();
                return Progress::Broken;
            }
            None => (if self.text.starts_with('"') { "\"" } else { "'" }, self.text.split_off(1)),
        };
        self.text.clear();
        self.bare_quotes = BareQuotes::default();
        partial.arguments.push('"');
        self.part = Part::String(Quoted::new(quote));
        inside.chars().fold(Progress::More, |_, c| self.push(c, partial))
    }

    fn after_quote(&mut self, c: char, partial: &mut PartialCall) -> Progress {
        self.text.push(c);
        let is_argument = self.notation == Notation::Python && self.open.len() == 1;
        let Some(ends) = self.bare_quotes.ends(&self.text, is_argument) else { return Progress::More };
        if ends {
            partial.arguments.push('"');
            self.end_scalar();
        } else {
            partial.arguments.push('\'');
            self.part = Part::String(Quoted::new("'"));
        }
        let after = std::mem::take(&mut self.text);
        let mut rest = after.chars();
        let last = rest.by_ref().map(|c| self.push(c, partial)).find(|progress| *progress != Progress::More);
        self.text.extend(rest);
        last.unwrap_or(Progress::More)
    }

    fn fits_word(&self, c: char) -> bool {
        if !self.in_key {
            return c.is_ascii_alphanumeric() || "+-._".contains(c);
        }
        // Templates quote no key, not even `page[size]`.
        let inside = if self.notation == Notation::Gemma { "[]()'" } else { "[]" };
        !NOT_IN_KEYS.contains(c) || (inside.contains(c) && !self.text.is_empty())
    }

    fn word(&mut self, c: char, partial: &mut PartialCall) -> Progress {
        if self.text.len() > MAX_LABEL {
            return Progress::Broken;
        } else if self.fits_word(c) {
            self.text.push(c);
            return Progress::More;
        }
        let json =
            if self.in_key { Some(Value::from(self.text.trim()).to_string()) } else { scalar(&self.text) };
        let Some(json) = json else { return Progress::Broken };
        partial.arguments.push_str(&json);
        self.text.clear();
        self.end_scalar();
        self.push(c, partial)
    }

    fn end_scalar(&mut self) {
        self.part = if self.in_key { Part::Colon } else { Part::CommaOrClose };
    }

    fn close(&mut self, partial: &mut PartialCall) -> Progress {
        let Some(Bracket { close, has_keys, members, commas }) = self.open.pop() else {
            return Progress::Broken;
        };
        // `(1)` is no tuple.
        if close == ')' && !has_keys && (members, commas) == (1, 0) {
            return Progress::Broken;
        }
        partial.arguments.push(if has_keys { '}' } else { ']' });
        partial.has_arguments = self.open.is_empty();
        self.part = Part::CommaOrClose;
        if partial.has_arguments { Progress::Ended } else { Progress::More }
    }
}

/// The JSON for a constant or a number.
fn scalar(word: &str) -> Option<String> {
    match word {
        "true" | "True" => return Some("true".into()),
        "false" | "False" => return Some("false".into()),
        "null" | "None" => return Some("null".into()),
        _ => {}
    }
    // Python also writes `+1`, `1_000`, `.5` and `5.`.
    let (sign, digits) =
        word.strip_prefix('-').map_or(("", word.trim_start_matches('+')), |rest| ("-", rest));
    let starts_number = digits.trim_start_matches('.').starts_with(|c: char| c.is_ascii_digit());
    let [before, after] =
        [digits.starts_with('.'), digits.ends_with('.')].map(|bare| if bare { "0" } else { "" });
    let number = format!("{sign}{before}{}{after}", digits.replace('_', ""));
    let mut scanner = Scanner::default();
    let valid =
        number.chars().all(|c| scanner.push(c) == Scan::More) && scanner.push(' ') == Scan::EndedBefore;
    (starts_number && valid).then_some(number)
}
