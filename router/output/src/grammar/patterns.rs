//! What can be told of a schema's regular expressions without compiling them, and those that formats need.

use regex_syntax::ParserBuilder;
use regex_syntax::ast::ErrorKind;
use regex_syntax::ast::parse::Parser;
use regex_syntax::hir::Look;
use regex_syntax::hir::literal::Extractor;

/// The compiler's own formats give every February 29 days, and every minute 61 seconds.
const DATE: &str = concat!(
    r"(?:(?:\d\d(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00)-02-29",
    r"|(?:[1-9]\d{3}|0[1-9]\d\d|00[1-9]\d|000[1-9])-(?:(?:0[13-9]|1[0-2])-\d\d|02-(?:[01]\d|2[0-8])))",
);
const TIME: &str = r"\d\d:\d\d:[0-5]";
/// A longer pattern is not searched for the names that it matches.
const MAX_LISTED_BYTES: usize = 1024;
const MAX_LISTED_NAMES: usize = 250;

/// What a string of this `format` must match as well.
pub(super) fn of_format(format: &str) -> Option<String> {
    match format {
        "date" => Some(format!("^{DATE}$")),
        "date-time" => Some(format!("^{DATE}[Tt]{TIME}")),
        "time" => Some(format!("^{TIME}")),
        _ => None,
    }
}

/// Why it cannot be parsed, and whether it is malformed in every dialect.
pub(super) fn fault(pattern: &str) -> Option<(String, bool)> {
    let error = Parser::new().parse(&llguidance::regex_to_lark(pattern, "dw")).err()?;
    Some((
        error.kind().to_string(),
        matches!(error.kind(), ErrorKind::GroupUnclosed | ErrorKind::GroupUnopened),
    ))
}

/// All the names that a pattern matches, if they are few.
pub(super) fn matched_names(pattern: &str) -> Option<Vec<String>> {
    // Unicode's classes can take long to build, and are never few.
    let pattern = Some(pattern).filter(|pattern| pattern.len() <= MAX_LISTED_BYTES)?;
    let parsed = ParserBuilder::new().unicode(false).build().parse(pattern).ok()?;
    let (start, end) = (parsed.properties().look_set_prefix(), parsed.properties().look_set_suffix());
    let names = Extractor::new().limit_class(64).limit_total(MAX_LISTED_NAMES).extract(&parsed);
    let names = names
        .literals()
        .filter(|_| start.contains(Look::Start) && end.contains(Look::End) && names.is_exact());
    names?.iter().map(|name| String::from_utf8(name.as_bytes().into()).ok()).collect()
}

/// Whether a regular expression ends in a lone backslash, which the compiler would overlook.
pub(super) fn ends_in_escape(pattern: &str) -> bool {
    pattern.bytes().rev().take_while(|byte| *byte == b'\\').count() % 2 == 1
}
