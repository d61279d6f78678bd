//! Reads what stands between a call's opener and its arguments, and picks the reader for the rest.

use tengen_prompt::formats::{ARGS, CALL_ID, CallBody, CallFormat, Notation};

use super::json::JsonCall;
use super::literal::LiteralCall;
use super::tagged::TaggedCall;
use super::{CallRules, PartialCall, State};

/// The most bytes that a name and its markup take, as in Mistral's `name[CALL_ID]id[ARGS]`.
const MAX_HEADER: usize = 256;

/// The state after `c`, or `None` if this is no call.
pub(super) fn read(
    mut header: String,
    c: char,
    partial: &mut PartialCall,
    rules: &CallRules,
) -> Option<State> {
    let format = rules.format;
    match (header.as_str(), c) {
        ("" | "[", _) if c.is_whitespace() => return Some(State::Header(header)),
        ("" | "[", '{') => return Some(State::Json(JsonCall::default())),
        ("", '[') => return Some(State::Header(c.into())),
        _ => {}
    }
    if format.body == CallBody::Tagged {
        return tagged(header, c, partial, rules);
    } else if format.body != CallBody::Named && !format.reads_named {
        return None;
    }

    if c == if format.notation == Notation::Python { '(' } else { '{' } {
        let name = name(&header, format)?;
        let begins =
            |other: &String| other.strip_prefix(name).is_some_and(|rest| rest.trim_start().starts_with(c));
        // A name may have a parenthesis of its own.
        if rules.functions.contains_key(name) || !rules.functions.keys().any(begins) {
            partial.name = Some(name.to_owned());
            if format.notation != Notation::Json {
                return Some(State::Literal(LiteralCall::new(format.notation, partial)));
            }
            let mut call = JsonCall::bare_arguments();
            call.push(c, partial);
            return Some(State::Json(call));
        }
    }
    header.push(c);
    let starts_over = header.ends_with(format.openers[0]);
    (header.len() <= MAX_HEADER && !starts_over).then_some(State::Header(header))
}

fn name<'a>(header: &'a str, format: &CallFormat) -> Option<&'a str> {
    let header = header.trim_end();
    if format.reads_named {
        let header = header.strip_suffix(ARGS).unwrap_or(header);
        let (name, id) = header.split_once(CALL_ID).unwrap_or((header, ""));
        return id.chars().all(char::is_alphanumeric).then_some(name.trim_end());
    }
    let [before, after] = format.name_markup;
    let name = after.iter().fold(header, |name, markup| name.strip_suffix(markup).unwrap_or(name).trim_end());
    Some(before.iter().fold(name, |name, markup| name.strip_prefix(markup).unwrap_or(name).trim_start()))
}

fn tagged(mut header: String, c: char, partial: &mut PartialCall, rules: &CallRules) -> Option<State> {
    let tags = rules.format.tags;
    if tags.name.is_none() && matches!(c, '\n' | '<') {
        let mut call = TaggedCall::new(tags);
        call.take_name(&header, partial, rules);
        call.push(c, partial, rules);
        return Some(State::Tagged(call));
    }
    header.push(c);
    match tags.name {
        Some([tag, _]) if tag == header => Some(State::Tagged(TaggedCall::new(tags))),
        Some([tag, _]) => tag.starts_with(&header).then_some(State::Header(header)),
        None => (header.len() <= MAX_HEADER).then_some(State::Header(header)),
    }
}
