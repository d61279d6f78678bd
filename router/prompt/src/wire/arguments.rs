//! Reads the arguments of a past call from their text. None is refused, since a history comes back on every turn.

use serde_json::{Map, Value};

use super::replace_lone_surrogates;

/// The most bytes of an escape that can be cut short, as in `\ud83d\ude0`.
const MAX_ESCAPE_BYTES: usize = 11;

/// An object that was cut off is closed where it ends. Anything else that is no object becomes the value of
/// `arguments`.
pub fn arguments_from_text(text: &str) -> Map<String, Value> {
    let json = replace_lone_surrogates(text.as_bytes());
    let value = match serde_json::from_slice(&json) {
        Ok(value) => value,
        Err(_) if text.trim().is_empty() => Value::Null,
        Err(error) => error.is_eof().then(|| closed(&json)).flatten().unwrap_or_else(|| text.into()),
    };
    match value {
        Value::Object(arguments) => arguments,
        Value::Null => Map::new(),
        other => Map::from_iter([("arguments".into(), other)]),
    }
}

/// `start` is the beginning of a valid document.
fn closed(start: &[u8]) -> Option<Value> {
    let (mut brackets, mut in_string, mut escape) = (Vec::new(), false, None);
    let mut bytes = start.iter().enumerate();
    while let Some((at, byte)) = bytes.next() {
        match (in_string, byte) {
            (_, b'"') => in_string = !in_string,
            (true, b'\\') => (escape, _) = (Some(at), bytes.next()),
            (false, b'{' | b'[') => brackets.push(if *byte == b'{' { b'}' } else { b']' }),
            (false, b'}' | b']') => _ = brackets.pop(),
            _ => {}
        }
    }
    brackets.reverse();
    let parse =
        |kept: &[u8], end: &str| serde_json::from_slice(&[kept, end.as_bytes(), &brackets].concat()).ok();
    if in_string {
        let whole_escapes = escape.filter(|at| start.len() - at <= MAX_ESCAPE_BYTES).map(|at| &start[..at]);
        let mut starts = [start].into_iter().chain(whole_escapes);
        return starts.find_map(|kept| parse(kept, "\"").or_else(|| parse(kept, "\": null")));
    }
    let start = start.trim_ascii_end();
    let letters = start.iter().rev().take_while(|byte| byte.is_ascii_alphabetic()).count();
    let word = str::from_utf8(&start[start.len() - letters..]).ok()?;
    let rest =
        ["null", "true", "false"].iter().find_map(|whole| whole.strip_prefix(word)).unwrap_or_default();
    ["", rest, ": null", "0"].iter().find_map(|end| parse(start.strip_suffix(b",").unwrap_or(start), end))
}
