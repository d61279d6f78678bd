//! Finds the one markdown shorthand, `![](URL)`, outside code spans and fences.

use std::collections::HashMap;
use std::ops::Range;

use crate::{Chunk, Content, Detail, Image};

const OPENING: &str = "![](";

/// Turns each shorthand into an image chunk. A text without one stays a plain string.
pub(crate) fn expand(text: String, path: &str) -> Content {
    if !text.contains(OPENING) {
        return Content::Text(text);
    }
    let mut chunks = Vec::new();
    let mut at = 0;
    for found in paragraphs(&text).into_iter().flat_map(|paragraph| shorthands(&text, paragraph)) {
        if at < found.start {
            chunks.push(Chunk::Text(text[at..found.start].to_owned()));
        }
        let source = text[found.start + OPENING.len()..found.end - 1].to_owned();
        chunks.push(Chunk::Image(Image { source, detail: Detail::Auto, path: path.to_owned() }));
        at = found.end;
    }
    if chunks.is_empty() {
        return Content::Text(text);
    }
    if at < text.len() {
        chunks.push(Chunk::Text(text[at..].to_owned()));
    }
    Content::Chunks(chunks)
}

/// The runs of lines outside fences, cut at blank lines, which no code span crosses.
fn paragraphs(text: &str) -> Vec<Range<usize>> {
    let mut paragraphs: Vec<Range<usize>> = Vec::new();
    let mut open: Option<&str> = None;
    let mut end = 0;
    for line in text.split_inclusive('\n') {
        let start = end;
        end += line.len();
        match (open, fence(line)) {
            (Some(opening), Some((closing, ""))) if closing.starts_with(opening) => open = None,
            (Some(_), _) => {}
            (None, Some((opening, _))) => open = Some(opening),
            (None, None) if line.trim().is_empty() => {}
            (None, None) => match paragraphs.last_mut() {
                Some(last) if last.end == start => last.end = end,
                _ => paragraphs.push(start..end),
            },
        }
    }
    paragraphs
}

/// Splits a fence line into the fence and its info string. The line may be in a quote or a list.
fn fence(line: &str) -> Option<(&str, &str)> {
    let mut line = line.trim_start_matches([' ', '\t', '>']);
    let unnumbered = line.trim_start_matches(|c: char| c.is_ascii_digit());
    let bullets: &[&str] = if unnumbered.len() < line.len() { &[". ", ") "] } else { &["- ", "* ", "+ "] };
    if let Some(item) = bullets.iter().find_map(|bullet| unnumbered.strip_prefix(bullet)) {
        line = item.trim_start();
    }
    let mark = line.chars().next().filter(|c| matches!(c, '`' | '~'))?;
    let (fence, info) = line.split_at(line.len() - line.trim_start_matches(mark).len());
    (fence.len() >= 3 && !(mark == '`' && info.contains('`'))).then_some((fence, info.trim()))
}

fn shorthands(text: &str, paragraph: Range<usize>) -> Vec<Range<usize>> {
    let bytes = &text.as_bytes()[..paragraph.end];
    let backticks = backtick_runs(bytes, paragraph.start);
    let mut found = Vec::new();
    let mut at = paragraph.start;
    while let Some(byte) = bytes.get(at) {
        at = match byte {
            b'\\' => at + 2,
            b'`' => {
                let length = run_length(&bytes[at..]);
                let runs = backticks.get(&length).map_or(&[][..], Vec::as_slice);
                let closing = runs.get(runs.partition_point(|&start| start <= at));
                closing.unwrap_or(&at) + length
            }
            b'!' if bytes[at..].starts_with(OPENING.as_bytes()) => {
                let start = at + OPENING.len();
                match url_length(&text[start..paragraph.end]) {
                    Some(length) => {
                        found.push(at..start + length + 1);
                        start + length + 1
                    }
                    None => start,
                }
            }
            _ => at + 1,
        };
    }
    found
}

/// Where the runs of backticks start, by their length.
fn backtick_runs(bytes: &[u8], mut at: usize) -> HashMap<usize, Vec<usize>> {
    let mut runs: HashMap<usize, Vec<usize>> = HashMap::new();
    while at < bytes.len() {
        let length = run_length(&bytes[at..]);
        if length > 0 {
            runs.entry(length).or_default().push(at);
        }
        at += length.max(1);
    }
    runs
}

fn run_length(bytes: &[u8]) -> usize {
    bytes.iter().take_while(|&&byte| byte == b'`').count()
}

/// The length of the HTTP or data URL that `rest` starts with, if the closing parenthesis follows it.
fn url_length(rest: &str) -> Option<usize> {
    let has = |scheme: &str| rest.get(..scheme.len()).is_some_and(|start| start.eq_ignore_ascii_case(scheme));
    if !["http://", "https://", "data:"].into_iter().any(has) {
        return None;
    }
    let (mut depth, mut in_base64) = (0, false);
    for (at, c) in rest.char_indices() {
        match c {
            ')' if depth == 0 => return Some(at),
            ')' => depth -= 1,
            '(' => depth += 1,
            ',' if has("data:") => in_base64 |= rest[..at].ends_with(";base64"),
            // `base64` and Python's `encodebytes` wrap their lines.
            '\r' | '\n' if in_base64 => {}
            // Stopping at the next shorthand keeps the whole scan linear.
            '!' if rest[at..].starts_with(OPENING) => return None,
            _ if c.is_whitespace() || c.is_control() || c == '`' => return None,
            _ => {}
        }
    }
    None
}
