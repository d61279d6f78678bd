//! Says what the header of one of Harmony's messages means.

use tengen_prompt::formats::harmony::{
    ANALYSIS, CHANNEL, COMMENTARY, CONSTRAIN, FINAL, MARKERS, MESSAGE, NAMESPACE, RECIPIENT, START,
};

use crate::calls::CallRules;

/// A header starts with one of these.
pub(super) const STARTS: [&str; 5] = [START, CHANNEL, RECIPIENT, CONSTRAIN, MESSAGE];
/// The most bytes in a header. Anything longer is text.
pub(super) const MAX_HEADER: usize = 512;
const MAX_TYPE: usize = 24;
/// The model sometimes addresses a message to itself, which calls nothing.
const TO_ITSELF: &str = "to=assistant";
const WORDS: [&str; 6] = ["assistant", ANALYSIS, COMMENTARY, FINAL, "json", TO_ITSELF];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Channel {
    Reasoning,
    /// Text for the user, which announces calls.
    Commentary,
    Answer,
}

/// Where a message's text goes, if its header says. A call that fails is text, whatever its channel.
pub(super) fn channel(header: &str) -> Option<Channel> {
    if around_recipient(header).is_some() {
        return Some(Channel::Commentary);
    }
    let named = header.rsplit_once(CHANNEL)?.1.trim_start();
    let channels =
        [(ANALYSIS, Channel::Reasoning), (COMMENTARY, Channel::Commentary), (FINAL, Channel::Answer)];
    channels.into_iter().find(|(name, _)| named.starts_with(name)).map(|(_, channel)| channel)
}

/// Reads a whole header, and gives the function that it calls, if any. It is an error if the header is addressed to
/// something that may not be called, or has more in it than a header needs, which must not be lost.
pub(super) fn function<'a>(header: &'a str, rules: Option<&CallRules>) -> Result<Option<&'a str>, ()> {
    let (before, after) = around_recipient(header).unzip();
    let (function, after) = after.map(|after| recipient(after, rules).ok_or(())).transpose()?.unzip();
    let rest = MARKERS
        .iter()
        .fold([before.unwrap_or(header), after.unwrap_or_default()].join(" "), |rest, marker| {
            rest.replace(marker, " ")
        });
    let mut others = rest.split_whitespace().filter(|word| !WORDS.contains(word));
    // One more word may give the type of the content.
    let is_type = |word: &str| word.is_ascii() && word.len() <= MAX_TYPE && !word.starts_with(NAMESPACE);
    if others.next().is_none_or(is_type) && others.next().is_none() { Ok(function) } else { Err(()) }
}

/// The text on either side of the `to=` that names a tool.
fn around_recipient(header: &str) -> Option<(&str, &str)> {
    let names_tool = |at: &usize| header[*at..].split([' ', '<']).next() != Some(TO_ITSELF);
    let at = header.match_indices(RECIPIENT).map(|(at, _)| at).find(names_tool)?;
    Some((&header[..at], &header[at + RECIPIENT.len()..]))
}

/// The offered function that `text` starts with, and the text after its name.
fn recipient<'a>(text: &'a str, rules: Option<&CallRules>) -> Option<(&'a str, &'a str)> {
    let text = text.strip_prefix(NAMESPACE).unwrap_or(text);
    let name = text.split('<').next()?.trim_end();
    // The type of the content may follow the name after no more than a space.
    let names = [Some(name), name.rsplit_once(' ').map(|(name, _)| name.trim_end())];
    let functions = &rules?.functions;
    text.split_at_checked(names.into_iter().flatten().find(|name| functions.contains_key(*name))?.len())
}

/// Whether a header that never ended holds nothing but the start of an ordinary one.
pub(super) fn is_only_markup(header: &str) -> bool {
    let mut words = MARKERS.iter().chain(&WORDS);
    let mut rest = header.trim();
    while let Some(after) = words.clone().find_map(|word| rest.strip_prefix(word)) {
        rest = after.trim_start();
    }
    let begun = header.contains(START) || header.contains(CHANNEL) || header.trim().is_empty();
    begun && words.any(|word| word.starts_with(rest))
}
