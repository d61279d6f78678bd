//! Carries origins through the Go engine, whose strings are plain, as tags inside them.

use std::borrow::Cow;
use std::fmt::Write;

use tengen_jinja::{Origin, Text};

/// A noncharacter. It opens a tag that ends at `;`, and the empty tag stands for the character itself.
const TAG: char = '\u{fdd0}';

pub(super) fn encode(text: &Text) -> String {
    let mut encoded = String::with_capacity(text.len());
    for (run, origin) in text.runs() {
        let run = run.replace(TAG, &format!("{TAG};"));
        let (kind, number) = match origin {
            Origin::Template => {
                encoded.push_str(&run);
                continue;
            }
            Origin::Placeholder(image) => ('i', image),
            Origin::Trusted(piece) => ('a', piece),
            Origin::Client(piece) => ('c', piece),
        };
        let _ = write!(encoded, "{TAG}{kind}{number};{run}{TAG}t0;");
    }
    encoded
}

pub(super) fn decode(encoded: &str) -> Text {
    let mut pieces = encoded.split(TAG);
    let mut text = Text::from_template(pieces.next().unwrap_or_default());
    let mut origin = Origin::Template;
    for piece in pieces {
        let (tag, run) = piece.split_once(';').unwrap_or(("", piece));
        match tag.split_at_checked(1).map(|(kind, number)| (kind, number.parse())) {
            Some(("t", Ok(_))) => origin = Origin::Template,
            Some(("i", Ok(image))) => origin = Origin::Placeholder(image),
            Some(("a", Ok(piece))) => origin = Origin::Trusted(piece),
            Some(("c", Ok(piece))) => origin = Origin::Client(piece),
            _ => text.push_from(TAG.encode_utf8(&mut [0; 4]), origin),
        }
        text.push_from(run, origin);
    }
    text
}

/// The string without its tags.
pub(super) fn strip(encoded: &str) -> Cow<'_, str> {
    if encoded.contains(TAG) { decode(encoded).into_string().into() } else { encoded.into() }
}
