//! Finds stop strings in text that arrives in pieces, in time linear in the text.

use std::sync::Arc;

#[derive(Clone)]
pub(crate) struct Stops {
    /// Longest first, so that of two that end together, the one that began first wins.
    patterns: Arc<[Pattern]>,
    /// How many bytes of each pattern the text now ends with.
    matched: Vec<usize>,
    /// Text that may be the start of a stop string.
    withheld: String,
    /// The stop string stays in the text, so nothing has to wait.
    keep: bool,
    /// How many bytes a stop string cut off the text.
    cut: usize,
}

impl Stops {
    /// Empty strings stop nothing.
    pub fn new(mut strings: Vec<String>, keep: bool) -> Self {
        strings.retain(|string| !string.is_empty());
        strings.sort_by_key(|string| std::cmp::Reverse(string.len()));
        let matched = vec![0; strings.len()];
        let patterns = strings.into_iter().map(Pattern::new).collect();
        Self { patterns, matched, withheld: String::new(), keep, cut: 0 }
    }

    /// Gives the text that is now settled, and the stop string that ended it, if one did.
    pub fn push(&mut self, text: &str) -> (String, Option<String>) {
        let before = self.withheld.len();
        self.withheld.push_str(text);
        for (position, byte) in text.bytes().enumerate() {
            for (pattern, matched) in self.patterns.iter().zip(&mut self.matched) {
                *matched = pattern.advance(*matched, byte);
                if *matched == pattern.text.len() {
                    *matched = 0;
                    let end = before + position + 1 - if self.keep { 0 } else { pattern.text.len() };
                    self.cut = self.withheld.len() - end;
                    self.withheld.truncate(end);
                    return (std::mem::take(&mut self.withheld), Some(pattern.text.clone()));
                }
            }
        }
        let unsettled = if self.keep { 0 } else { self.matched.iter().copied().max().unwrap_or(0) };
        (self.withheld.drain(..self.withheld.len() - unsettled).collect(), None)
    }

    /// The stop string that equals this token. Special tokens add no text, so `push` never sees them.
    pub fn equal_to(&self, token: &[u8]) -> Option<String> {
        self.patterns.iter().find(|pattern| pattern.text.as_bytes() == token).map(|p| p.text.clone())
    }

    pub fn withheld(&self) -> usize {
        self.withheld.len() + self.cut
    }

    /// Returns the text that was held back.
    pub fn finish(&mut self) -> String {
        self.matched.fill(0);
        std::mem::take(&mut self.withheld)
    }
}

/// A stop string with its Knuth-Morris-Pratt table.
struct Pattern {
    text: String,
    /// For each prefix, the length of the longest shorter prefix that it ends with.
    borders: Vec<u32>,
}

impl Pattern {
    fn new(text: String) -> Self {
        let mut pattern = Self { borders: vec![0; text.len()], text };
        for end in 1..pattern.text.len() {
            let border = pattern.advance(pattern.borders[end - 1] as usize, pattern.text.as_bytes()[end]);
            pattern.borders[end] = border as u32;
        }
        pattern
    }

    fn advance(&self, mut matched: usize, byte: u8) -> usize {
        let text = self.text.as_bytes();
        while matched > 0 && text[matched] != byte {
            matched = self.borders[matched - 1] as usize;
        }
        matched + usize::from(text[matched] == byte)
    }
}
