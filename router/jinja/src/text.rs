//! A string that remembers who wrote each byte, through every cut and join.

use std::ops::{Deref, Range};

/// Who wrote some text. A number names a piece of the input, so that its absence from the output is noticed.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Template,
    /// What the template writes in place of an input that is not text. When a loop's item is a dict whose `type`
    /// has this origin, all the template's text in that iteration gets it too.
    Placeholder(u32),
    /// The client, in text that the caller puts fewer limits on.
    Trusted(u32),
    Client(u32),
}

impl Origin {
    /// The piece number for input that a template is free to leave out, such as a name.
    pub const OPTIONAL: u32 = u32::MAX;
    pub const CLIENT: Self = Self::Client(Self::OPTIONAL);

    pub fn piece(self) -> Option<u32> {
        match self {
            Self::Trusted(piece) | Self::Client(piece) => Some(piece),
            Self::Template | Self::Placeholder(_) => None,
        }
    }
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Span {
    pub range: Range<usize>,
    pub origin: Origin,
}

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Text {
    string: String,
    /// In order, never empty. Bytes outside them are the template's.
    spans: Vec<Span>,
}

impl Text {
    pub fn new(text: &str, origin: Origin) -> Self {
        let mut new = Self::default();
        new.push_from(text, origin);
        new
    }

    /// Text that the template or its operator wrote. A client's must go through [`Text::new`].
    pub fn from_template(text: impl Into<String>) -> Self {
        Self { string: text.into(), spans: Vec::new() }
    }

    pub fn as_str(&self) -> &str {
        &self.string
    }

    pub fn into_string(self) -> String {
        self.string
    }

    /// Bytes of memory.
    pub fn size(&self) -> usize {
        self.string.len() + size_of_val(self.spans.as_slice())
    }

    /// Appends the template's own text.
    pub fn push_template(&mut self, text: &str) {
        self.string.push_str(text);
    }

    pub fn push_from(&mut self, text: &str, origin: Origin) {
        let start = self.string.len();
        self.string.push_str(text);
        self.mark(start..self.string.len(), origin);
    }

    pub fn push(&mut self, other: &Text) {
        self.push_slice(other, 0..other.len());
    }

    pub fn push_slice(&mut self, other: &Text, range: Range<usize>) {
        let base = self.string.len();
        self.string.push_str(&other.string[range.clone()]);
        for span in other.spans_in(range.clone()) {
            let (start, end) = (span.range.start.max(range.start), span.range.end.min(range.end));
            self.mark(base + start - range.start..base + end - range.start, span.origin);
        }
    }

    fn mark(&mut self, range: Range<usize>, origin: Origin) {
        match self.spans.last_mut() {
            _ if range.is_empty() || origin == Origin::Template => {}
            Some(last) if last.origin == origin && last.range.end == range.start => {
                last.range.end = range.end
            }
            _ => self.spans.push(Span { range, origin }),
        }
    }

    pub fn slice(&self, range: Range<usize>) -> Text {
        let mut slice = Text::default();
        slice.push_slice(self, range);
        slice
    }

    /// Copies `part` with its origins. It must be a substring borrowed from this text.
    pub fn part(&self, part: &str) -> Text {
        let start = part.as_ptr().addr() - self.string.as_ptr().addr();
        self.slice(start..start + part.len())
    }

    pub fn spans(&self) -> &[Span] {
        &self.spans
    }

    /// The spans that overlap `range`.
    pub fn spans_in(&self, range: Range<usize>) -> &[Span] {
        let rest = &self.spans[self.spans.partition_point(|span| span.range.end <= range.start)..];
        &rest[..rest.partition_point(|span| span.range.start < range.end)]
    }

    pub fn origin_at(&self, offset: usize) -> Origin {
        self.spans_in(offset..offset + 1).first().map_or(Origin::Template, |span| span.origin)
    }

    /// The first client origin in it, or else `Template`. For values that are derived from the whole text.
    pub fn first_author(&self) -> Origin {
        let mut origins = self.spans.iter().map(|span| span.origin);
        origins.find(|origin| origin.piece().is_some()).unwrap_or(Origin::Template)
    }

    /// The whole text, cut wherever the origin changes.
    pub fn runs(&self) -> impl Iterator<Item = (&str, Origin)> {
        let mut spans = self.spans.iter().peekable();
        let mut at = 0;
        std::iter::from_fn(move || {
            let (end, origin) = match spans.next_if(|span| span.range.start == at) {
                Some(span) => (span.range.end, span.origin),
                None => (spans.peek().map_or(self.len(), |span| span.range.start), Origin::Template),
            };
            let run = &self.string[std::mem::replace(&mut at, end)..end];
            (!run.is_empty()).then_some((run, origin))
        })
    }

    /// Rewrites each run. What replaces it has its origin.
    pub fn map_runs(&self, mut rewrite: impl FnMut(&str) -> String) -> Text {
        let mut mapped = Text::default();
        for (run, origin) in self.runs() {
            mapped.push_from(&rewrite(run), origin);
        }
        mapped
    }

    /// Rewrites each character, by appending what replaces it.
    pub(crate) fn map_chars(&self, mut rewrite: impl FnMut(char, &mut String)) -> Text {
        self.map_runs(|run| {
            let mut out = String::with_capacity(run.len());
            run.chars().for_each(|c| rewrite(c, &mut out));
            out
        })
    }
}

impl Deref for Text {
    type Target = str;

    fn deref(&self) -> &str {
        &self.string
    }
}

/// A literal is the program's own text. No other string converts, since it may be a client's:
///
/// ```compile_fail
/// let _: tengen_jinja::Text = String::new().into();
/// ```
impl From<&'static str> for Text {
    fn from(literal: &'static str) -> Self {
        Self::from_template(literal)
    }
}
