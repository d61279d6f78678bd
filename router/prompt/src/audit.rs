//! Checks that what a template rendered shows every part of the conversation.

use std::collections::HashSet;
use std::ops::Range;

use tengen_jinja::{Origin, Text};

use crate::turns::{Annotated, Part, Piece, PieceKind, Turn};
use crate::{Conversation, Error, Result, Role};

/// The pieces of which no byte is in `rendered`.
pub(crate) fn missing_pieces(annotated: &Annotated, rendered: &Text) -> Vec<u32> {
    let shown: HashSet<u32> = rendered.spans().iter().filter_map(|span| span.origin.piece()).collect();
    (0..annotated.pieces.len() as u32).filter(|piece| !shown.contains(piece)).collect()
}

/// The same turns with a plain word for the text of these pieces. If the template shows that, it did not drop
/// the message but stripped all its text, as some do with a lone `/no_think` or `<think>` block.
pub(crate) fn with_plain_text<'a>(turns: &[Turn<'a>], pieces: &[u32]) -> Vec<Turn<'a>> {
    let mut turns = turns.to_vec();
    for part in turns.iter_mut().flat_map(|turn| &mut turn.parts) {
        let Part::Text(text) = part else { continue };
        let mut plain = Text::default();
        for (run, origin) in text.runs() {
            let missing = origin.piece().is_some_and(|piece| pieces.binary_search(&piece).is_ok());
            plain.push_from(if missing { "text" } else { run }, origin);
        }
        *text = plain;
    }
    turns
}

/// Whether leaving it out is an error. It is not for a message with tool calls:
/// many templates write either an assistant's calls or its text, and their models were trained that way.
pub(crate) fn is_essential(piece: &Piece) -> bool {
    piece.message.tool_calls.is_empty()
}

pub(crate) fn lost(piece: &Piece) -> Error {
    let what = match (piece.kind, piece.message.role) {
        (PieceKind::Call(_), _) => "this tool call".to_owned(),
        (_, Role::Tool) => "this tool result".to_owned(),
        (PieceKind::Chunk(_), role) => format!("this text of the {} message", role.as_str()),
        (PieceKind::Content, role) => format!("this {} message", role.as_str()),
    };
    let reason = format!("the chat template leaves out {what}, so the model would not see it");
    Error::invalid(piece.path(), reason)
}

/// Where the template wrote `marker` for each image, in the order of the text.
pub(crate) fn place_images(
    rendered: &Text,
    turns: &[Turn],
    marker: &str,
    conversation: &Conversation,
) -> Result<Vec<(Range<usize>, usize)>> {
    let sent: Vec<u32> = turns.iter().flat_map(Turn::images).collect();
    if sent.is_empty() {
        return Ok(Vec::new());
    }
    let markers: Vec<Range<usize>> = (rendered.match_indices(marker).map(|(at, _)| at..at + marker.len()))
        .filter(|range| rendered.spans_in(range.clone()).iter().all(|span| span.origin.piece().is_none()))
        .collect();
    let named: Vec<u32> =
        markers.iter().filter_map(|range| image_of(rendered.origin_at(range.start))).collect();
    let distinct: HashSet<u32> = named.iter().copied().collect();
    if markers.len() > sent.len() {
        let counts = format!("it wrote {marker} {} times for {} images", markers.len(), sent.len());
        return Err(Error::Template(counts));
    }
    if markers.len() < sent.len() {
        let image = sent.iter().rfind(|image| !distinct.contains(image));
        return Err(lost_image(image.copied().unwrap_or_default(), conversation));
    }
    // A template that only counts the images is assumed to keep their order, as in transformers.
    let order = if distinct.len() == sent.len() { named } else { sent };
    Ok(markers.into_iter().zip(order.into_iter().map(|image| image as usize)).collect())
}

/// With no model there is no marker to look for, only what the template wrote for each image.
pub(crate) fn check_images(rendered: &Text, turns: &[Turn], conversation: &Conversation) -> Result<()> {
    let shown: HashSet<u32> = rendered.spans().iter().filter_map(|span| image_of(span.origin)).collect();
    match turns.iter().flat_map(Turn::images).find(|image| !shown.contains(image)) {
        Some(image) => Err(lost_image(image, conversation)),
        None => Ok(()),
    }
}

fn image_of(origin: Origin) -> Option<u32> {
    match origin {
        Origin::Placeholder(image) => Some(image),
        _ => None,
    }
}

fn lost_image(image: u32, conversation: &Conversation) -> Error {
    let path = conversation.images().nth(image as usize).map_or("messages", |image| &image.path);
    Error::invalid(path, "the chat template cannot show an image here; send it in a user message")
}
