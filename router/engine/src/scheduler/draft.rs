//! N-gram speculative decoding: drafts the tokens that followed an earlier occurrence of a sequence's suffix.

use std::collections::HashMap;

/// The shortest suffix that is looked up.
const NGRAM: usize = 3;
/// Matches are followed back this far, and this many occurrences are tried.
const MAX_MATCH: usize = 48;
const MAX_CANDIDATES: usize = 64;
/// Each miss makes a draft need one more matching token, up to this many.
const MAX_BACKOFF: usize = 12;

/// Prompt lookup. A longer match gives a longer draft, so text that copies nothing gets none.
#[derive(Default)]
pub struct Drafter {
    /// The position after each n-gram's latest occurrence.
    latest: HashMap<[u32; NGRAM], usize>,
    /// For the n-gram that starts at each position, the position after its previous occurrence.
    earlier: Vec<Option<usize>>,
    backoff: usize,
}

impl Drafter {
    /// Up to `most` tokens that may follow `tokens`, which only ever grows between calls.
    pub fn draft(&mut self, tokens: &[u32], most: usize) -> Vec<u32> {
        let Some((matched, source)) = (most > 0).then(|| self.longest_match(tokens)).flatten() else {
            return Vec::new();
        };
        let length = (matched + 1).saturating_sub(NGRAM + self.backoff);
        tokens[source..].iter().copied().cycle().take(length.min(most)).collect()
    }

    /// Backs off after a draft that was wrong from its first token, and recovers with each hit.
    pub fn record_accepted(&mut self, accepted: usize) {
        self.backoff = match accepted {
            0 => (self.backoff + 1).min(MAX_BACKOFF),
            _ => self.backoff.saturating_sub(accepted),
        };
    }

    /// The length of the longest earlier match for the suffix, and the position after it.
    fn longest_match(&mut self, tokens: &[u32]) -> Option<(usize, usize)> {
        for (start, ngram) in tokens.array_windows::<NGRAM>().enumerate().skip(self.earlier.len()) {
            self.earlier.push(self.latest.insert(*ngram, start + NGRAM));
        }
        let matched = |end: usize| {
            let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
            pairs.take(MAX_MATCH).take_while(|(a, b)| a == b).count()
        };
        let ends = std::iter::successors(*self.earlier.last()?, |end| self.earlier[end - NGRAM]);
        ends.take(MAX_CANDIDATES).map(|end| (matched(end), end)).max()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(text: &str, misses: usize, expected: &str) {
        let mut drafter = Drafter::default();
        (0..misses).for_each(|_| drafter.record_accepted(0));
        let draft = drafter.draft(&text.bytes().map(u32::from).collect::<Vec<_>>(), 4);
        assert_eq!(draft.iter().map(|&id| id as u8 as char).collect::<String>(), expected, "{text}");
    }

    #[test]
    fn a_longer_match_earns_a_longer_draft() {
        check("ab", 0, "");
        check("abcdefghijkl ab", 0, "");
        check("abcdefghijkl abc", 0, "d");
        check("abcdefghijkl abcde", 0, "fgh");
        check("abcdefghijkl abcdefg", 0, "hijk");
    }

    #[test]
    fn the_longest_match_beats_the_latest() {
        check("wxabc12345 abc678 wxabc", 0, "123");
    }

    #[test]
    fn a_loop_is_continued_past_the_end() {
        check("abababababab", 0, "abab");
    }

    #[test]
    fn misses_raise_the_bar() {
        check("abcdefghijkl abcde", 2, "f");
        check("abcdefghijkl abcde", 3, "");
    }
}
