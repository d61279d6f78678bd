//! Reads a call that is written as JSON: `{"name": "f", "arguments": {…}}`, in any key order.

use serde_json::Value;

use super::scanner::{Scan, Scanner, escape};
use super::{MAX_LABEL, PartialCall, Progress};

/// Starts just after the opening brace.
#[derive(Clone, Default)]
pub(crate) struct JsonCall {
    part: Part,
    scanner: Scanner,
    /// The key or the value being read, unless it is the arguments' object.
    text: String,
}

#[derive(Clone, Copy, Default)]
enum Part {
    #[default]
    Key,
    Colon(Field),
    Value(Field),
    /// The arguments' object, which is passed on as it comes.
    Object,
    /// The same, with no call object around it.
    BareObject,
    CommaOrClose,
}

#[derive(Clone, Copy, PartialEq)]
enum Field {
    Name,
    Arguments,
    Ignored,
}

impl JsonCall {
    /// For a call whose name came before the JSON. Starts before the opening brace.
    pub fn bare_arguments() -> Self {
        Self { part: Part::BareObject, ..Self::default() }
    }

    pub fn push(&mut self, c: char, partial: &mut PartialCall) -> Progress {
        // Models often write a raw line break inside a string. It is read as if it were escaped.
        if c < ' ' && self.scanner.in_string() {
            let mut escaped = String::new();
            escape(c, &mut escaped);
            let mut progress = escaped.chars().map(|c| self.push(c, partial));
            return progress.find(|progress| *progress != Progress::More).unwrap_or(Progress::More);
        }
        match self.part {
            Part::BareObject if partial.is_unstarted() && c.is_whitespace() => Progress::More,
            Part::BareObject if partial.is_unstarted() && c != '{' => Progress::Broken,
            Part::Object | Part::BareObject => self.object(c, partial),
            _ if self.text.is_empty() && c.is_whitespace() => Progress::More,
            Part::Key | Part::CommaOrClose if self.text.is_empty() && c == '}' => {
                if !partial.has_arguments {
                    partial.arguments.push_str("{}");
                    partial.has_arguments = true;
                }
                Progress::Ended
            }
            Part::Key if self.text.is_empty() && c != '"' => Progress::Broken,
            Part::Colon(field) if c == ':' => self.enter(Part::Value(field)),
            Part::CommaOrClose if c == ',' => self.enter(Part::Key),
            Part::Colon(_) | Part::CommaOrClose => Progress::Broken,
            Part::Value(Field::Arguments) if self.text.is_empty() && c == '{' => {
                self.enter(Part::Object);
                self.object(c, partial)
            }
            Part::Key | Part::Value(_) => self.collect(c, partial),
        }
    }

    fn enter(&mut self, part: Part) -> Progress {
        *self = Self { part, ..Self::default() };
        Progress::More
    }

    fn object(&mut self, c: char, partial: &mut PartialCall) -> Progress {
        let scan = self.scanner.push(c);
        if scan == Scan::Broken {
            return Progress::Broken;
        }
        partial.arguments.push(c);
        partial.has_arguments = scan == Scan::Ended;
        match (scan, self.part) {
            (Scan::Ended, Part::BareObject) => Progress::Ended,
            (Scan::Ended, _) => self.enter(Part::CommaOrClose),
            _ => Progress::More,
        }
    }

    fn collect(&mut self, c: char, partial: &mut PartialCall) -> Progress {
        let scan = self.scanner.push(c);
        if scan != Scan::EndedBefore {
            self.text.push(c);
        }
        let too_long = self.text.len() > MAX_LABEL && !matches!(self.part, Part::Value(Field::Arguments));
        match scan {
            Scan::More if !too_long => return Progress::More,
            Scan::More | Scan::Broken => return Progress::Broken,
            Scan::Ended | Scan::EndedBefore => {}
        }
        let Some(next) = serde_json::from_str(&self.text).ok().and_then(|value| self.take(value, partial))
        else {
            return Progress::Broken;
        };
        self.enter(next);
        if scan == Scan::EndedBefore { self.push(c, partial) } else { Progress::More }
    }

    /// Takes a finished key or value, and says what follows it. Anything that a call has no place
    /// for makes the whole thing text, where it is not lost.
    fn take(&self, value: Value, partial: &mut PartialCall) -> Option<Part> {
        match (self.part, value) {
            (Part::Key, Value::String(key)) => {
                return Some(Part::Colon(match key.as_str() {
                    "name" if partial.name.is_none() => Field::Name,
                    "arguments" | "parameters" if !partial.has_arguments => Field::Arguments,
                    "id" | "type" => Field::Ignored,
                    _ => return None,
                }));
            }
            (Part::Value(Field::Name), Value::String(name)) => partial.name = Some(name),
            (Part::Value(Field::Arguments), Value::Null) => {}
            (Part::Value(Field::Arguments), Value::String(quoted)) => {
                serde_json::from_str::<Value>(&quoted).ok().filter(Value::is_object)?;
                partial.arguments = quoted;
                partial.has_arguments = true;
            }
            (Part::Value(Field::Ignored), Value::String(_) | Value::Number(_) | Value::Null) => {}
            _ => return None,
        }
        Some(Part::CommaOrClose)
    }
}
