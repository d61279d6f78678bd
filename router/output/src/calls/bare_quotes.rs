//! Tells whether a single quote ends its string. Some of LFM's templates escape nothing, so the model writes
//! `'it's'` and `'print('a')'`.

/// The most bytes after a quote that can decide what it means.
const MAX_LOOKAHEAD: usize = 192;

/// What is known of the string being read.
#[derive(Clone, Default)]
pub(super) struct BareQuotes {
    latest: char,
    /// It has had a quote that did not end it.
    any: bool,
    /// How many calls in its own text, such as `print(`, are still open.
    open_calls: usize,
}

impl BareQuotes {
    pub fn note(&mut self, c: char) {
        match c {
            '(' if self.latest.is_alphanumeric() || self.open_calls > 0 => self.open_calls += 1,
            ')' => self.open_calls = self.open_calls.saturating_sub(1),
            _ => {}
        }
        self.latest = c;
    }

    /// Whether the quote before the text `after` ends the string, or `None` if it is too early to say.
    /// `is_argument` is for a keyword's whole value, where only a few things can follow.
    pub fn ends(&mut self, after: &str, is_argument: bool) -> Option<bool> {
        let next = after.chars().next()?;
        let ends = if self.any && is_argument {
            self.open_calls == 0 && after.len() <= MAX_LOOKAHEAD && ends_argument(after)?
        } else {
            let opens = " ([=".contains(self.latest) && !next.is_whitespace() && !",:)]}<".contains(next);
            !opens && !next.is_alphanumeric()
        };
        self.any |= !ends;
        Some(ends)
    }
}

/// Whether `text` starts the next argument or ends the call.
fn ends_argument(text: &str) -> Option<bool> {
    let past = |text, mark| str::trim_start(text).strip_prefix(mark);
    let next = past(text, ',');
    match (past(next.unwrap_or(text), ')'), next) {
        (Some(closed), _) => match past(closed, ',') {
            Some(call) => starts(past_name(call, "_-."), "(]"),
            None => starts(closed, "]<"),
        },
        (None, Some(argument)) => starts(past_name(argument, "_-.$[]"), "="),
        (None, None) => starts(text, ""),
    }
}

fn starts(text: &str, marks: &str) -> Option<bool> {
    text.trim_start().chars().next().map(|c| marks.contains(c))
}

fn past_name<'a>(text: &'a str, punctuation: &str) -> &'a str {
    text.trim_start().trim_start_matches(|c: char| c.is_alphanumeric() || punctuation.contains(c))
}
