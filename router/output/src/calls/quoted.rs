//! Reads one string in Python's quotes or in Gemma's, and writes it as JSON.

use tengen_prompt::formats::GEMMA_QUOTE;

use super::Progress;
use super::scanner::escape;
use crate::held::partial_marker;

/// Starts just after the opening quote.
#[derive(Clone)]
pub(super) struct Quoted {
    pub quote: &'static str,
    /// What may be the start of the closing quote, or an escape that is not complete.
    pub pending: String,
}

impl Quoted {
    pub fn new(quote: &'static str) -> Self {
        Self { quote, pending: String::new() }
    }

    pub fn push(&mut self, c: char, json: &mut String) -> Progress {
        if self.quote != GEMMA_QUOTE && self.pending.starts_with('\\') {
            return self.continue_escape(c, json);
        }
        self.pending.push(c);
        if self.pending == self.quote {
            self.pending.clear();
            return Progress::Ended;
        }
        let escapes = c == '\\' && self.quote != GEMMA_QUOTE;
        let kept = if escapes { 1 } else { partial_marker(&self.pending, &[self.quote]) };
        self.pending.drain(..self.pending.len() - kept).for_each(|c| escape(c, json));
        Progress::More
    }

    fn continue_escape(&mut self, c: char, json: &mut String) -> Progress {
        let (skip, radix, length) = match self.pending.chars().nth(1).unwrap_or(c) {
            'x' => (2, 16, 4),
            'u' => (2, 16, 6),
            'U' => (2, 16, 10),
            '0'..='7' => (1, 8, 4),
            _ => {
                self.pending.clear();
                short_escape(c, json);
                return Progress::More;
            }
        };
        let fits = self.pending.len() < skip || c.is_digit(radix);
        if fits {
            self.pending.push(c);
            if self.pending.len() < length {
                return Progress::More;
            }
        } else if radix == 16 {
            return Progress::Broken;
        }
        match u32::from_str_radix(&self.pending[skip..], radix).ok().and_then(char::from_u32) {
            Some(code) => escape(code, json),
            // Half of a surrogate pair, which JSON writes the same way.
            None if length == 6 => json.push_str(&self.pending),
            None => {
                self.pending.pop();
                return Progress::Broken;
            }
        }
        self.pending.clear();
        // An octal escape may be shorter than three digits.
        if fits { Progress::More } else { self.push(c, json) }
    }
}

fn short_escape(letter: char, json: &mut String) {
    let c = match letter {
        '\n' => return,
        'a' => '\x07',
        'b' => '\x08',
        'f' => '\x0c',
        'n' => '\n',
        'r' => '\r',
        't' => '\t',
        'v' => '\x0b',
        '\\' | '\'' | '"' => letter,
        // As in Python, the backslash of an unknown escape stays.
        _ => {
            escape('\\', json);
            letter
        }
    };
    escape(c, json);
}
