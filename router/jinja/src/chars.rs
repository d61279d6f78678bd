//! Python's classes of characters, and its changes of case.

use std::sync::LazyLock;

use regex::Regex;

use crate::text::Text;

type Class = LazyLock<Regex>;

static UNPRINTABLE: Class = LazyLock::new(|| class(r"[\p{C}\p{Z}]"));
static LETTER: Class = LazyLock::new(|| class(r"\p{L}"));
static DECIMAL: Class = LazyLock::new(|| class(r"\p{Nd}"));

fn class(pattern: &str) -> Regex {
    Regex::new(pattern).expect("a valid pattern")
}

fn is_in(class: &Class, c: char) -> bool {
    class.is_match(c.encode_utf8(&mut [0; 4]))
}

/// Where the character with this index starts, or the end of a text that has fewer.
pub(crate) fn byte_offset(text: &str, index: usize) -> usize {
    text.char_indices().nth(index).map_or(text.len(), |(at, _)| at)
}

pub fn is_space(c: char) -> bool {
    c.is_whitespace() || matches!(c, '\x1c'..='\x1f')
}

pub(crate) fn is_line_break(c: char) -> bool {
    matches!(c, '\n'..='\r' | '\x1c'..='\x1e' | '\u{85}' | '\u{2028}' | '\u{2029}')
}

pub(crate) fn is_printable(c: char) -> bool {
    if c.is_ascii() { !c.is_ascii_control() } else { !is_in(&UNPRINTABLE, c) }
}

pub(crate) fn is_letter(c: char) -> bool {
    if c.is_ascii() { c.is_ascii_alphabetic() } else { is_in(&LETTER, c) }
}

pub(crate) fn is_decimal(c: char) -> bool {
    if c.is_ascii() { c.is_ascii_digit() } else { is_in(&DECIMAL, c) }
}

/// Decimals, and superscript, subscript and circled digits.
pub(crate) fn is_digit(c: char) -> bool {
    is_decimal(c) || matches!(c, '²' | '³' | '¹' | '⁰' | '⁴'..='⁹' | '₀'..='₉' | '①'..='⑨')
}

pub(crate) fn is_word(c: char) -> bool {
    is_letter(c) || c.is_numeric() || c == '_'
}

fn is_cased(c: char) -> bool {
    c.is_lowercase() || c.is_uppercase()
}

pub(crate) fn is_lower(text: &str) -> bool {
    text.contains(char::is_lowercase) && !text.contains(char::is_uppercase)
}

pub(crate) fn is_upper(text: &str) -> bool {
    text.contains(char::is_uppercase) && !text.contains(char::is_lowercase)
}

pub(crate) fn is_title(text: &Text) -> bool {
    text.contains(is_cased) && title(text).as_str() == text.as_str()
}

pub(crate) fn lower(text: &Text) -> Text {
    text.map_runs(str::to_lowercase)
}

pub(crate) fn upper(text: &Text) -> Text {
    text.map_runs(str::to_uppercase)
}

pub(crate) fn swap_case(text: &Text) -> Text {
    text.map_chars(
        |c, out| if c.is_uppercase() { out.extend(c.to_lowercase()) } else { out.extend(c.to_uppercase()) },
    )
}

pub(crate) fn capitalize(text: &Text) -> Text {
    let first = text.chars().next().map_or(0, char::len_utf8);
    let mut capitalized = title(&text.slice(0..first));
    capitalized.push(&lower(&text.slice(first..text.len())));
    capitalized
}

/// `str.title`, for which every character without case ends a word.
pub(crate) fn title(text: &Text) -> Text {
    let mut in_word = false;
    text.map_chars(|c, out| {
        if std::mem::replace(&mut in_word, is_cased(c)) {
            out.extend(c.to_lowercase());
        } else {
            let mut capitals = c.to_uppercase();
            out.extend(capitals.next());
            out.extend(capitals.flat_map(char::to_lowercase));
        }
    })
}
