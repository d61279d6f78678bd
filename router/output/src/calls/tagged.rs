//! Reads a call in Qwen3-Coder's tags or in GLM's, and writes its arguments as JSON.

use serde_json::Value;
use tengen_prompt::formats::{TOOL_CALL_END, Tags};

use super::scanner::{Scan, Scanner, escape};
use super::types::ValueEncoding;
use super::{CallRules, MAX_LABEL, PartialCall, Progress};
use crate::held::partial_marker;

/// Starts at the function's name.
#[derive(Clone)]
pub(super) struct TaggedCall {
    tags: &'static Tags,
    part: Part,
    /// What has been read of the current part and not passed on.
    pub text: String,
    has_parameters: bool,
}

#[derive(Clone)]
enum Part {
    Name,
    Tag,
    Key,
    /// The tag that opens a value.
    ValueTag(ValueEncoding),
    Value {
        encoding: ValueEncoding,
        started: bool,
        /// Follows a value for as long as it is JSON, since a tag inside a JSON string ends nothing.
        json: Option<Scanner>,
    },
}

impl TaggedCall {
    pub fn new(tags: &'static Tags) -> Self {
        Self { tags, part: Part::Name, text: String::new(), has_parameters: false }
    }

    pub fn push(&mut self, c: char, partial: &mut PartialCall, rules: &CallRules) -> Progress {
        match self.part {
            Part::Value { .. } => return self.value(c, partial),
            Part::Name | Part::Key if c == '\n' || self.text.len() > MAX_LABEL => return Progress::Broken,
            Part::Tag | Part::ValueTag(_) if self.text.is_empty() && c.is_whitespace() => {
                return Progress::More;
            }
            _ => self.text.push(c),
        }
        let text = std::mem::take(&mut self.text);
        let label = |tags: [&str; 2]| text.strip_suffix(tags[1]);
        match (&self.part, self.tags.name.and_then(label), label(self.tags.key)) {
            (Part::Name, Some(name), _) => self.take_name(name, partial),
            (Part::Key, _, Some(key)) => self.take_key(key.trim(), partial, rules),
            (Part::Name | Part::Key, ..) => self.text = text,
            _ => return self.take_tag(text, partial),
        }
        Progress::More
    }

    pub fn take_name(&mut self, name: &str, partial: &mut PartialCall) {
        partial.name = Some(name.trim().to_owned());
        partial.arguments.push('{');
        self.part = Part::Tag;
    }

    fn take_key(&mut self, key: &str, partial: &mut PartialCall, rules: &CallRules) {
        let encoding = rules.encoding(partial.name.as_deref().unwrap_or_default(), key);
        if std::mem::replace(&mut self.has_parameters, true) {
            partial.arguments.push_str(", ");
        }
        partial.arguments.push_str(&format!("{}: ", Value::from(key)));
        if encoding == ValueEncoding::Text {
            partial.arguments.push('"');
        }
        self.part = if self.tags.value[0].is_empty() { value(encoding) } else { Part::ValueTag(encoding) };
    }

    /// `tag` may be only the start of one.
    fn take_tag(&mut self, mut tag: String, partial: &mut PartialCall) -> Progress {
        let Tags { key: [key, _], value: [value_tag, _], end, .. } = *self.tags;
        let expected = match self.part {
            Part::ValueTag(_) => &[value_tag][..],
            _ => &[key, end, TOOL_CALL_END],
        };
        if !expected.contains(&tag.as_str()) {
            let fits = expected.iter().any(|whole| whole.starts_with(&tag));
            if !fits {
                tag.pop();
            }
            self.text = tag;
            return if fits { Progress::More } else { Progress::Broken };
        }
        match self.part {
            Part::ValueTag(encoding) => self.part = value(encoding),
            _ if tag == key => self.part = Part::Key,
            _ => {
                partial.arguments.push('}');
                partial.has_arguments = true;
                return Progress::Ended;
            }
        }
        Progress::More
    }

    fn value(&mut self, c: char, partial: &mut PartialCall) -> Progress {
        let Part::Value { encoding, started, json } = &mut self.part else { return Progress::Broken };
        let Tags { value_ends, padded, .. } = *self.tags;
        if !std::mem::replace(started, true) && padded && c == '\n' {
            return Progress::More;
        }
        // Only a grammar makes a model put a string in quotes. Otherwise they are text, and may not pair up.
        let is_text = self.text.is_empty() && c == '"' && *encoding != ValueEncoding::Json;
        self.text.push(c);
        json.take_if(|scanner| is_text || scanner.push(c) != Scan::More);
        let quoted = json.as_ref().is_some_and(Scanner::in_string);

        let Some(end) = value_ends.iter().find(|end| !quoted && self.text.ends_with(**end)) else {
            if *encoding == ValueEncoding::Text {
                let settled = self.text.len() - partial_marker(&self.text, value_ends);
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
            tag if tag == self.tags.value[1] => Progress::More,
            next => self.take_tag(next.into(), partial),
        }
    }
}

fn value(encoding: ValueEncoding) -> Part {
    Part::Value { encoding, started: false, json: encoding.may_be_json().then(Scanner::default) }
}
