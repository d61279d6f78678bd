//! Tokenizes a long text a piece at a time, since the library takes about a hundred bytes of memory for each
//! byte. Pieces overlap, and are joined where both give the same tokens, so the result is that of the whole.

use std::ops::Range;

use crate::{Error, Result};

/// A text may be this long whatever the limit. Past that, it counts as at least a token for every
/// `MAX_BYTES_PER_TOKEN`, or the time to refuse a text of very long tokens would have no bound.
const FREE_BYTES: usize = 1 << 20;
const MAX_BYTES_PER_TOKEN: usize = 16;
pub(super) const PIECE_BYTES: usize = 128 << 10;
/// The end of a piece may be cut wrongly. The next one starts at least this many tokens, and if it can this
/// many words, earlier.
const OVERLAP_TOKENS: usize = 128;
const OVERLAP_WORDS: usize = 8;
/// How many tokens in a row two pieces must agree on.
const AGREEMENT: usize = 8;

#[derive(Clone, Debug, PartialEq)]
pub(super) struct Spanned {
    pub id: u32,
    /// In the whole text.
    pub bytes: Range<usize>,
    /// Whether the pre-tokenizer cuts the text before it.
    pub starts_word: bool,
}

/// The most bytes that a text of `limit` tokens may have.
pub(super) fn max_bytes(limit: usize) -> usize {
    limit.saturating_mul(MAX_BYTES_PER_TOKEN).max(FREE_BYTES)
}

/// Stops as soon as the text cannot be within `limit`. One that is only just over may be returned whole.
pub(super) fn tokenize(
    text: &str,
    limit: usize,
    piece_bytes: usize,
    tokenize_piece: impl Fn(Range<usize>) -> Result<Vec<Spanned>>,
) -> Result<Vec<Spanned>> {
    let mut piece = 0..text.ceil_char_boundary(piece_bytes);
    let mut tokens = tokenize_piece(piece.clone())?;
    while piece.end < text.len() {
        if tokens.len().saturating_sub(OVERLAP_TOKENS) > limit || text.len() > max_bytes(limit) {
            let projected = (tokens.len() as f64 * text.len() as f64 / piece.end as f64) as usize;
            let least = if text.len() > FREE_BYTES { text.len().div_ceil(MAX_BYTES_PER_TOKEN) } else { 0 };
            return Err(Error::TooLong { tokens: projected.max(least), limit, estimated: true });
        }
        let mut first = restart(&tokens, &piece);
        loop {
            let start = first.map_or(0, |first| tokens[first].bytes.start);
            // The less that is settled, the further the piece reaches, so the total work stays linear.
            piece = start..text.ceil_char_boundary(piece.end + piece_bytes.max(piece.end - start));
            let next = tokenize_piece(piece.clone())?;
            if let Some((kept, skipped)) = first.map_or(Some((0, 0)), |first| junction(&tokens, first, &next))
            {
                tokens.splice(kept.., next.into_iter().skip(skipped));
                break;
            }
            // With no agreement, it goes twice as far back, and in the end to the start.
            first = first.and_then(|first| (2 * first).checked_sub(tokens.len())).filter(|&first| first > 0);
        }
    }
    Ok(tokens)
}

/// The token at which the next piece starts: the first of a word, unless words fill half of the piece.
fn restart(tokens: &[Spanned], piece: &Range<usize>) -> Option<usize> {
    let latest = tokens.len().checked_sub(OVERLAP_TOKENS)?;
    let middle = piece.start.midpoint(piece.end);
    let second_half = (0..latest).rev().take_while(|&index| tokens[index].bytes.start > middle);
    second_half.filter(|&index| tokens[index].starts_word).nth(OVERLAP_WORDS).or(Some(latest))
}

/// Where `next`, which starts at `tokens[first]`, takes over: an index in each.
fn junction(tokens: &[Spanned], first: usize, next: &[Spanned]) -> Option<(usize, usize)> {
    // A piece's first tokens may differ, as when the tokenizer puts a space before every text.
    let candidates = first + 1..tokens.len().saturating_sub(OVERLAP_TOKENS / 2);
    candidates.filter(|&kept| tokens[kept - 1].bytes.start < tokens[kept].bytes.start).find_map(|kept| {
        let skipped = next.partition_point(|token| token.bytes.start < tokens[kept].bytes.start);
        (next.get(skipped..skipped + AGREEMENT)? == &tokens[kept..kept + AGREEMENT])
            .then_some((kept, skipped))
    })
}
