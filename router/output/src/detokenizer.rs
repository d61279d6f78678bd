//! Turns tokens into text as they arrive, a whole character at a time.

use std::sync::Arc;

use crate::Vocabulary;

#[derive(Clone)]
pub struct Detokenizer {
    pub(crate) vocabulary: Arc<Vocabulary>,
    /// The first bytes of a character whose last have not come.
    partial: Vec<u8>,
    strip_space: bool,
}

impl Detokenizer {
    /// Decodes what follows `prompt`. With no prompt, the tokens are a text of their own, and
    /// SentencePiece's space before its first word is left out.
    pub fn new(vocabulary: Arc<Vocabulary>, prompt: &[u32]) -> Self {
        Self { strip_space: vocabulary.strips_space_after(prompt), vocabulary, partial: Vec::new() }
    }

    /// Appends the characters that this token completes. Special tokens add nothing.
    pub fn push(&mut self, id: u32, text: &mut String) {
        if !self.vocabulary.is_special(id) {
            self.push_spelled(id, text);
        }
    }

    /// Like [`push`](Self::push), but spells special tokens out.
    pub fn push_spelled(&mut self, id: u32, text: &mut String) {
        let mut bytes = self.vocabulary.bytes(id);
        if !bytes.is_empty() && std::mem::take(&mut self.strip_space) {
            bytes = bytes.strip_prefix(b" ").unwrap_or(bytes);
        }
        self.partial.extend_from_slice(bytes);

        let mut kept = 0;
        let mut chunks = self.partial.utf8_chunks().peekable();
        while let Some(chunk) = chunks.next() {
            text.push_str(chunk.valid());
            match std::str::from_utf8(chunk.invalid()) {
                Ok(_) => {}
                Err(cut) if cut.error_len().is_none() && chunks.peek().is_none() => {
                    kept = chunk.invalid().len();
                }
                Err(_) => text.push(char::REPLACEMENT_CHARACTER),
            }
        }
        self.partial.drain(..self.partial.len() - kept);
    }

    /// Ends the text. A character that was cut short reads as U+FFFD, as in transformers.
    pub fn finish(&mut self, text: &mut String) {
        if !std::mem::take(&mut self.partial).is_empty() {
            text.push(char::REPLACEMENT_CHARACTER);
        }
    }
}
