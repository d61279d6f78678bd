//! `datetime.strftime` for a time with no zone, in the C locale of glibc.

use jiff::civil::DateTime;
use jiff::fmt::strtime;

use super::spec::take_one_of;

pub(crate) fn strftime(pattern: &str, now: DateTime) -> String {
    let (mut out, mut rest) = (String::new(), pattern);
    while let Some(at) = rest.find('%') {
        out.push_str(&rest[..at]);
        let start = &rest[at..];
        rest = &start[1..];
        take_one_of(&mut rest, "-_0^#");
        let letter = rest.chars().next();
        rest = &rest[letter.map_or(0, char::len_utf8)..];
        let directive = &start[..start.len() - rest.len()];
        let equivalent = match letter {
            Some('c') => "%a %b %e %H:%M:%S %Y",
            Some('x') => "%m/%d/%y",
            Some('X') => "%H:%M:%S",
            Some('r') => "%I:%M:%S %p",
            Some('f') => "%6f",
            Some('z' | 'Z') => "",
            // Only jiff knows these, so they are copied as they are.
            Some('N' | 'Q' | 'q' | '.' | ':') => {
                out.push_str(directive);
                continue;
            }
            _ => directive,
        };
        out.push_str(&strtime::format(equivalent, now).unwrap_or_else(|_| directive.to_owned()));
    }
    out + rest
}
