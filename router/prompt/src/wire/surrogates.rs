//! JavaScript cuts strings between the halves of a surrogate pair, and writes the half that is left as an escape.

use std::borrow::Cow;
use std::sync::LazyLock;

use regex::bytes::Regex;

/// An escaped backslash, a whole pair, or half of one.
static ESCAPES: LazyLock<Regex> = LazyLock::new(|| {
    let pattern = r"(?-u)\\\\|\\u[dD][89abAB][[:xdigit:]]{2}\\u[dD][c-fC-F][[:xdigit:]]{2}|\\u[dD][89a-fA-F][[:xdigit:]]{2}";
    Regex::new(pattern).expect("a valid pattern")
});
const REPLACEMENT: &[u8] = br"\ufffd";

/// The same JSON text, with U+FFFD for each half that stands alone.
pub fn replace_lone_surrogates(json: &[u8]) -> Cow<'_, [u8]> {
    let mut replaced = Cow::Borrowed(json);
    for half in ESCAPES.find_iter(json).filter(|escape| escape.len() == REPLACEMENT.len()) {
        replaced.to_mut()[half.range()].copy_from_slice(REPLACEMENT);
    }
    replaced
}
