//! Reads a call in Qwen3-Coder's tags, and writes its arguments as JSON.

use serde_json::Value;
use tengen_prompt::formats::{FUNCTION_END, PARAMETER, TOOL_CALL_END, VALUE_ENDS};

use super::scanner::{Scan, Scanner, escape};
use super::types::ValueEncoding;
use super::{CallRules, MAX_LABEL, PartialCall, Progress};
use crate::held::partial_marker;

/// Starts just after `<function=`.
#[derive(Clone, Default)]
pub(super) struct TaggedCall {
    part: Part,
    /// What has been read of the current part and not passed on.
    pub text: String,
    has_parameters: bool,
}

#[derive(Clone, Default)]
enum Part {
    #[default]
    Name,
    Tag,
    Key,
    Value {
        encoding: ValueEncoding,
        started: bool,
        /// Follows a value for as long as it is JSON, since a tag inside a JSON string ends nothing.
        json: Option<Scanner>,
    },
}

impl TaggedCall {
    pub fn push(&mut self, c: char, partial: &mut PartialCall, rules: &CallRules) -> Progress {
        match self.part {
            Part::Name | Part::Key if c == '>' => self.take_label(partial, rules),
            Part::Name | Part::Key if c == '\n' || self.text.len() > MAX_LABEL => return Progress::Broken,
            Part::Name | Part::Key => self.text.push(c),
            Part::Tag if self.text.is_empty() && c.is_whitespace() => {}
            Part::Tag => {
                self.text.push(c);
                return self.take_tag(partial);
            }
            Part::Value { .. } => return self.value(c, partial),
        }
        Progress::More
    }

    fn take_label(&mut self, partial: &mut PartialCall, rules: &CallRules) {
        let label = std::mem::take(&mut self.text).trim().to_owned();
        let Some(name) = &partial.name else {
            partial.name = Some(label);
            partial.arguments.push('{');
            self.part = Part::Tag;
            return;
        };
        let encoding = rules.encoding(name, &label);
        if std::mem::replace(&mut self.has_parameters, true) {
            partial.arguments.push_str(", ");
        }
        partial.arguments.push_str(&format!("{}: ", Value::String(label)));
        if encoding == ValueEncoding::Text {
            partial.arguments.push('"');
        }
        let json = encoding.may_be_json().then(Scanner::default);
        self.part = Part::Value { encoding, started: false, json };
    }

    fn take_tag(&mut self, partial: &mut PartialCall) -> Progress {
        match self.text.as_str() {
            PARAMETER => {
                self.text.clear();
                self.part = Part::Key;
                Progress::More
            }
            FUNCTION_END | TOOL_CALL_END => {
                partial.arguments.push('}');
                partial.has_arguments = true;
                Progress::Ended
            }
            start if [PARAMETER, FUNCTION_END, TOOL_CALL_END].iter().any(|tag| tag.starts_with(start)) => {
                Progress::More
            }
            _ => {
                self.text.pop();
                Progress::Broken
            }
        }
    }

    fn value(&mut self, c: char, partial: &mut PartialCall) -> Progress {
        let Part::Value { encoding, started, json } = &mut self.part else { return Progress::Broken };
        // The line breaks on either side of a value are layout.
        if !std::mem::replace(started, true) && c == '\n' {
            return Progress::More;
        }
        self.text.push(c);
        json.take_if(|scanner| scanner.push(c) != Scan::More);
        let quoted = json.as_ref().is_some_and(Scanner::in_string);

        let Some(end) = VALUE_ENDS.iter().find(|end| !quoted && self.text.ends_with(**end)) else {
            if *encoding == ValueEncoding::Text {
                let settled = self.text.len() - partial_marker(&self.text, &VALUE_ENDS);
                self.text.drain(..settled).for_each(|c| escape(c, &mut partial.arguments));
            }
            return Progress::More;
        };
        self.text.truncate(self.text.len() - end.len());
        if *encoding == ValueEncoding::Text {
            self.text.chars().for_each(|c| escape(c, &mut partial.arguments));
            partial.arguments.push('"');
        } else {
            partial.arguments.push_str(&encoding.to_json(&self.text));
        }
        self.part = Part::Tag;
        self.text.clear();
        match end.trim_start() {
            tag @ (PARAMETER | FUNCTION_END) => {
                self.text.push_str(tag);
                self.take_tag(partial)
            }
            _ => Progress::More,
        }
    }
}
