//! Finds where a value between tags ends. Nothing in it is escaped, and a file's content may hold the same tags,
//! so one counts only if what follows it goes on with the call.

use std::collections::HashSet;

use tengen_prompt::formats::{TOOL_CALL, TOOL_CALL_END, Tags};

use super::MAX_LABEL;
use super::scanner::{Scan, Scanner};

/// What the end of a value depends on, besides its text.
pub(super) struct Context<'a> {
    pub tags: &'a Tags,
    /// The function's parameters that have no value yet.
    pub wanted: &'a HashSet<String>,
    /// A grammar holds the call, and ends a value at the first closing tag that has a key or its end after it.
    pub enforced: bool,
    /// The reply is over.
    pub is_last: bool,
}

#[derive(Clone, Default)]
pub(super) struct TaggedValue {
    /// What has been read and not taken.
    pub text: String,
    /// No end begins before this, except `fallback`.
    scanned: usize,
    /// Follows the value for as long as it is JSON, since a tag inside a JSON string ends nothing.
    json: Option<Scanner>,
    /// How many calls that the value itself spells are open.
    depth: usize,
    spells_keys: bool,
    /// The end to go back to if no better one comes.
    fallback: Option<Fallback>,
}

#[derive(Clone, Copy)]
struct Fallback {
    at: usize,
    length: usize,
    nested: bool,
}

enum Verdict {
    Text,
    /// An end, unless a better one follows.
    Doubtful,
    End,
}

/// More text is needed to decide.
struct TooEarly;

impl TaggedValue {
    pub fn new(may_be_json: bool) -> Self {
        Self { json: may_be_json.then(Scanner::default), ..Self::default() }
    }

    /// Once the end is found, `text` is the rest of the value, and this gives what came after its closing tag.
    pub fn find_end(&mut self, context: &Context) -> Option<String> {
        let end = self.scan(context).ok().flatten();
        let (at, length) =
            end.or(self.fallback.filter(|_| context.is_last).map(|end| (end.at, end.length)))?;
        let after = self.text.split_off(at + length);
        self.text.truncate(at);
        Some(after)
    }

    /// Removes and gives the text that is certain to be the value's.
    pub fn take_settled(&mut self) -> String {
        let settled = self.fallback.as_mut().map_or(self.scanned, |end| std::mem::take(&mut end.at));
        self.scanned -= settled;
        self.text.drain(..settled).collect()
    }

    /// The position and the length of the closing tag.
    fn scan(&mut self, context: &Context) -> Result<Option<(usize, usize)>, TooEarly> {
        let tags = context.tags;
        while let Some(c) = self.text[self.scanned..].chars().next() {
            let rest = &self.text[self.scanned..];
            let quoted = self.json.as_ref().is_some_and(Scanner::in_string);
            if c == '\n' || (c == '<' && !quoted) {
                let ahead = Lookahead { is_whole: context.is_last || rest.len() > MAX_LABEL };
                let (verdict, length) = self.judge(rest, ahead, context)?;
                let starts = |tag| ahead.past(rest, tag).map(|after| after.is_some() && !context.enforced);
                let opens = starts(call_opener(tags))?;
                let (reopens, closes, is_key) =
                    (opens || starts(TOOL_CALL)?, starts(tags.end)?, starts(tags.key[0])?);
                let nested = self.depth > 0;
                match (verdict, self.fallback) {
                    (Verdict::End, _) if !nested => return Ok(Some((self.scanned, length))),
                    // Text came between two calls.
                    (_, Some(end)) if reopens && !end.nested => return Ok(Some((end.at, end.length))),
                    (Verdict::Text, _) => {}
                    (_, Some(end)) if nested || !end.nested => {}
                    _ => self.fallback = Some(Fallback { at: self.scanned, length, nested }),
                }
                self.depth = (self.depth + usize::from(opens)).saturating_sub(usize::from(closes));
                self.spells_keys |= is_key;
            }
            self.json.take_if(|scanner| scanner.push(c) != Scan::More);
            self.scanned += c.len_utf8();
        }
        Ok(None)
    }

    /// Whether `text` starts with the value's end, and the length of its closing tag, which a model may forget.
    fn judge(&self, text: &str, ahead: Lookahead, context: &Context) -> Result<(Verdict, usize), TooEarly> {
        let Tags { value_ends, value: [_, close], key: [key, key_end], end, .. } = *context.tags;
        let value_ends = if context.enforced { &value_ends[..1] } else { value_ends };
        let Some(found) = ahead.first(text, value_ends)? else { return Ok((Verdict::Text, 0)) };
        let is_closed = found.ends_with(close);
        let length = if is_closed { found.len() } else { 0 };
        let after = &text[length..];
        let end_if = |ends| if ends { Verdict::End } else { Verdict::Text };
        if context.enforced {
            let Some(next) = ahead.past(after, "\n")?.or((!context.tags.padded).then_some(after)) else {
                return Ok((Verdict::Text, length));
            };
            return Ok((end_if(ahead.first(next, &[key, end])?.is_some()), length));
        }

        let after = after.trim_start();
        let verdict = if let Some(name) = ahead.past(after, key)? {
            match name.split_once(key_end).map(|(name, _)| name) {
                Some(name) if name.contains('\n') => Verdict::Text,
                Some(name) => {
                    end_if(context.wanted.contains(name.trim()) || (is_closed && !self.spells_keys))
                }
                None if ahead.is_whole || name.contains('\n') => end_if(is_closed && context.is_last),
                None => return Err(TooEarly),
            }
        } else if let Some(closer) = ahead.first(after, &[end, TOOL_CALL_END])? {
            let after = after[closer.len()..].trim_start();
            let outside = ahead.past(after, TOOL_CALL_END)?;
            let next = outside.unwrap_or(after).trim_start();
            let is_over = context.is_last && TOOL_CALL_END.starts_with(next);
            match ahead.first(next, &[TOOL_CALL, call_opener(context.tags)])? {
                Some(_) if is_closed || outside.is_some() => Verdict::End,
                Some(_) => Verdict::Text,
                None if is_over => Verdict::End,
                None if is_closed || outside.is_some() => Verdict::Doubtful,
                None => Verdict::Text,
            }
        } else {
            end_if(is_closed && context.is_last && [key, end].iter().any(|tag| tag.starts_with(after)))
        };
        Ok((verdict, length))
    }
}

fn call_opener(tags: &Tags) -> &'static str {
    tags.name.map_or(TOOL_CALL, |[open, _]| open)
}

#[derive(Clone, Copy)]
struct Lookahead {
    /// No more text will be waited for.
    is_whole: bool,
}

impl Lookahead {
    /// What follows `tag`, if `text` starts with it.
    fn past<'a>(self, text: &'a str, tag: &str) -> Result<Option<&'a str>, TooEarly> {
        match text.strip_prefix(tag) {
            None if !self.is_whole && tag.starts_with(text) => Err(TooEarly),
            after => Ok(after),
        }
    }

    /// The one of `tags` that `text` starts with. None is the start of another.
    fn first<'a>(self, text: &str, tags: &[&'a str]) -> Result<Option<&'a str>, TooEarly> {
        tags.iter()
            .find_map(|tag| self.past(text, tag).map(|after| after.map(|_| *tag)).transpose())
            .transpose()
    }
}
