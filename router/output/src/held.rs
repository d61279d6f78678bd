//! Holds back the end of a text while it may be a marker, or the whitespace before one.

#[derive(Clone, Default)]
pub(crate) struct Held {
    text: String,
    /// `text[..blank]` is known to be whitespace, so a long run of it is scanned once.
    blank: usize,
}

impl Held {
    pub fn push(&mut self, c: char) {
        self.text.push(c);
    }

    /// Takes `end` back, if it is still held.
    pub fn unpush(&mut self, end: &str) {
        self.text.truncate(self.text.strip_suffix(end).unwrap_or(&self.text).len());
        self.blank = self.blank.min(self.text.len());
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// The text without its leading whitespace.
    pub fn trimmed(&mut self) -> &str {
        self.blank = self.text.len() - self.text[self.blank..].trim_start().len();
        &self.text[self.blank..]
    }

    pub fn take(&mut self) -> String {
        std::mem::take(self).text
    }

    /// Removes and returns all that cannot belong to one of `markers` or the whitespace before it.
    pub fn release(&mut self, markers: &[&str]) -> String {
        let marker = self.text.len() - partial_marker(&self.text[self.blank..], markers);
        let end = match self.text[self.blank..marker].trim_end().len() {
            0 => 0,
            length => self.blank + length,
        };
        self.blank = marker - end;
        self.text.drain(..end).collect()
    }
}

/// The length of the longest end of `text` that one of `markers` starts with.
pub(crate) fn partial_marker(text: &str, markers: &[&str]) -> usize {
    let overlap = |marker: &&str| {
        (1..=marker.len().min(text.len()))
            .rev()
            .find(|length| marker.get(..*length).is_some_and(|start| text.ends_with(start)))
    };
    markers.iter().filter_map(overlap).max().unwrap_or(0)
}
