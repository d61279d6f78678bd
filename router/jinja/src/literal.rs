//! Reads literals: the escapes in a template's strings, and the numbers that `int` and `float` take.

use crate::chars::is_space;

/// `None` for a broken escape, and for `\N{NAME}`.
pub(crate) fn unescape(source: &str) -> Option<String> {
    let mut units: Vec<u16> = Vec::with_capacity(source.len());
    let mut rest = source;
    while let Some((plain, escaped)) = rest.split_once('\\') {
        units.extend(plain.encode_utf16());
        let letter = escaped.chars().next()?;
        let hex = |digits: usize| Some((u32::from_str_radix(escaped.get(1..=digits)?, 16).ok(), 1 + digits));
        let (code, length) = match letter {
            '\n' => (None, 1),
            'x' => hex(2)?,
            'u' => hex(4)?,
            'U' => hex(8)?,
            'N' => return None,
            '0'..='7' => {
                let digits = escaped.bytes().take(3).take_while(|digit| matches!(digit, b'0'..=b'7')).count();
                (u32::from_str_radix(&escaped[..digits], 8).ok(), digits)
            }
            _ => match "\\'\"abfnrtv".find(letter) {
                Some(index) => (Some(b"\\'\"\x07\x08\x0c\n\r\t\x0b"[index].into()), 1),
                // An unknown escape keeps its backslash.
                None => (Some('\\'.into()), 0),
            },
        };
        match code.map(|code| (u16::try_from(code), char::from_u32(code))) {
            Some((Ok(unit), _)) => units.push(unit),
            Some((_, character)) => units.extend_from_slice(character?.encode_utf16(&mut [0; 2])),
            None if letter == '\n' => {}
            None => return None,
        }
        rest = &escaped[length..];
    }
    units.extend(rest.encode_utf16());
    String::from_utf16(&units).ok()
}

pub(crate) fn parse_int(text: &str, base: u32) -> Option<i128> {
    let text = without_underscores(text)?.to_ascii_lowercase();
    let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
    let prefixed = [("0x", 16), ("0o", 8), ("0b", 2)].into_iter().find_map(|(prefix, own)| {
        Some((digits.strip_prefix(prefix).filter(|_| base == own || base == 0)?, own))
    });
    let (digits, base) = prefixed.unwrap_or((digits, if base == 0 { 10 } else { base }));
    if !(2..=36).contains(&base) || digits.starts_with(['+', '-']) {
        return None;
    }
    i128::from_str_radix(&format!("{sign}{digits}"), base).ok()
}

pub(crate) fn parse_float(text: &str) -> Option<f64> {
    without_underscores(text)?.parse().ok()
}

/// An underscore may stand between two digits.
fn without_underscores(text: &str) -> Option<String> {
    let groups: Vec<&str> = text.trim_matches(is_space).split('_').collect();
    let is_digit = |c: char| c.is_ascii_alphanumeric();
    let between_digits = |pair: &[&str]| pair[0].ends_with(is_digit) && pair[1].starts_with(is_digit);
    groups.windows(2).all(between_digits).then(|| groups.concat())
}
