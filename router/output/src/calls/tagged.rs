//! Reads a call in Qwen3-Coder's tags or in GLM's, and writes its arguments as JSON.

use std::collections::HashSet;

use serde_json::Value;
use tengen_prompt::formats::{TOOL_CALL_END, Tags};

use super::scanner::escape;
use super::tagged_value::{Context, TaggedValue};
use super::types::{Parameters, ValueEncoding};
use super::{CallRules, MAX_LABEL, PartialCall, Progress};

/// Starts at the function's name.
#[derive(Clone)]
pub(super) struct TaggedCall {
    tags: &'static Tags,
    part: Part,
    /// What has been read of the current tag or label.
    text: String,
    has_parameters: bool,
    /// The function's parameters that have no value yet.
    wanted: HashSet<String>,
    /// What was read past a value to find its end. It must be pushed again.
    pub overread: String,
}

#[derive(Clone)]
enum Part {
    Name,
    Tag,
    Key,
    /// The tag that opens a value.
    ValueTag(ValueEncoding),
    /// Before a value's first character.
    ValueStart(ValueEncoding),
    Value(ValueEncoding, TaggedValue),
}

impl TaggedCall {
    pub fn new(tags: &'static Tags) -> Self {
        let (text, wanted, overread) = Default::default();
        Self { tags, part: Part::Name, text, has_parameters: false, wanted, overread }
    }

    /// What has been read and not passed on.
    pub fn pending(&self) -> &str {
        if let Part::Value(_, value) = &self.part { &value.text } else { &self.text }
    }

    pub fn push(&mut self, c: char, partial: &mut PartialCall, rules: &CallRules) -> Progress {
        match self.part {
            Part::ValueStart(_) | Part::Value(..) => {
                self.push_to_value(c, partial, rules);
                return Progress::More;
            }
            Part::Name | Part::Key if c == '\n' || self.text.len() > MAX_LABEL => return Progress::Broken,
            Part::Tag | Part::ValueTag(_) if self.text.is_empty() && c.is_whitespace() => {
                return Progress::More;
            }
            _ => self.text.push(c),
        }
        let text = std::mem::take(&mut self.text);
        let label = |tags: [&str; 2]| text.strip_suffix(tags[1]);
        match (&self.part, self.tags.name.and_then(label), label(self.tags.key)) {
            (Part::Name, Some(name), _) => self.take_name(name, partial, rules),
            (Part::Key, _, Some(key)) => self.take_key(key.trim(), partial, rules),
            (Part::Name | Part::Key, ..) => self.text = text,
            _ => return self.take_tag(text, partial),
        }
        Progress::More
    }

    pub fn take_name(&mut self, name: &str, partial: &mut PartialCall, rules: &CallRules) {
        self.wanted = rules.functions.get(name.trim()).into_iter().flat_map(Parameters::names).collect();
        partial.name = Some(name.trim().to_owned());
        partial.arguments.push('{');
        self.part = Part::Tag;
    }

    fn take_key(&mut self, key: &str, partial: &mut PartialCall, rules: &CallRules) {
        let encoding = rules.encoding(partial.name.as_deref().unwrap_or_default(), key);
        self.wanted.remove(key);
        if std::mem::replace(&mut self.has_parameters, true) {
            partial.arguments.push_str(", ");
        }
        partial.arguments.push_str(&format!("{}: ", Value::from(key)));
        if encoding == ValueEncoding::Text {
            partial.arguments.push('"');
        }
        self.part =
            if self.tags.value[0].is_empty() { Part::ValueStart(encoding) } else { Part::ValueTag(encoding) };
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
            Part::ValueTag(encoding) => self.part = Part::ValueStart(encoding),
            _ if tag == key => self.part = Part::Key,
            _ => {
                partial.arguments.push('}');
                partial.has_arguments = true;
                return Progress::Ended;
            }
        }
        Progress::More
    }

    fn push_to_value(&mut self, c: char, partial: &mut PartialCall, rules: &CallRules) {
        if let Part::ValueStart(encoding) = self.part {
            if self.tags.padded && c == '\n' && self.text.is_empty() {
                return self.text.push(c);
            }
            // Only a grammar makes a model put a string in quotes. Otherwise they are text, and may not pair up.
            let may_be_json =
                encoding == ValueEncoding::Json || (!rules.enforced && c != '"' && encoding.may_nest());
            (self.part, self.text) = (Part::Value(encoding, TaggedValue::new(may_be_json)), String::new());
        }
        if let Part::Value(_, value) = &mut self.part {
            value.text.push(c);
        }
        self.settle_value(false, partial, rules);
    }

    /// Passes on what is certain of the value being read, and says whether it has ended.
    pub fn settle_value(&mut self, is_last: bool, partial: &mut PartialCall, rules: &CallRules) -> bool {
        let Part::Value(encoding, value) = &mut self.part else { return false };
        let context = Context { tags: self.tags, wanted: &self.wanted, enforced: rules.enforced, is_last };
        let Some(after) = value.find_end(&context) else {
            if *encoding == ValueEncoding::Text {
                value.take_settled().chars().for_each(|c| escape(c, &mut partial.arguments));
            }
            return false;
        };
        if *encoding == ValueEncoding::Text {
            value.text.chars().for_each(|c| escape(c, &mut partial.arguments));
            partial.arguments.push('"');
        } else {
            partial.arguments.push_str(&encoding.to_json(&value.text));
        }
        (self.part, self.overread) = (Part::Tag, after);
        true
    }
}
