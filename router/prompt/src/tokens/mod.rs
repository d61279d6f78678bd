//! Tokenizes as `tokenizer.json` says, except that a client's text never becomes a control token.

mod added;
mod controls;
mod pieces;
#[cfg(test)]
mod tests;

use std::ops::Range;
use std::sync::Arc;

use added::AddedTokens;
pub(crate) use controls::Controls;
use pieces::{PIECE_BYTES, Spanned};
use tengen_jinja::Text;
use tokenizers::{
    Encoding, Model, Normalizer, OffsetType, PreTokenizedString, PreTokenizer, Token, Tokenizer,
};

use crate::{Error, Prompt, Result};

pub(crate) struct Encoder {
    tokenizer: Arc<Tokenizer>,
    /// Added tokens that are looked for in the text as it is, and those looked for once it is normalized.
    verbatim: AddedTokens,
    normalized: AddedTokens,
    /// What the tokenizer puts before and after a text.
    bos: Vec<u32>,
    eos: Vec<u32>,
}

impl Encoder {
    pub fn new(mut tokenizer: Tokenizer) -> tokenizers::Result<Self> {
        // Some files keep the settings of a training run.
        tokenizer.with_truncation(None)?.with_padding(None);
        let sample = tokenizer.encode("a", true)?;
        let marked = || sample.get_ids().iter().zip(sample.get_special_tokens_mask());
        let bos: Vec<u32> = marked().take_while(|(_, added)| **added == 1).map(|(id, _)| *id).collect();
        let eos = marked().skip(bos.len()).filter(|(_, added)| **added == 1).map(|(id, _)| *id).collect();
        let (verbatim, normalized) =
            (AddedTokens::new(&tokenizer, false)?, AddedTokens::new(&tokenizer, true)?);
        Ok(Self { tokenizer: Arc::new(tokenizer), verbatim, normalized, bos, eos })
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    /// Fills in the text, the tokens and their offsets. A long text is refused as soon as it passes `limit`.
    pub fn encode(&self, text: Text, limit: usize, controls: &Controls) -> Result<Prompt> {
        let tokens = self.tokenize_from(&text, 0, limit, controls)?;
        Ok(prompt(text, tokens))
    }

    /// Like `encode`, but may skip the start of a long text, well before its last `count` tokens.
    pub fn encode_tail(&self, text: Text, count: usize, controls: &Controls) -> Result<Prompt> {
        let (mut start, mut tokens) = (text.len(), 0);
        while start > PIECE_BYTES && tokens <= count.saturating_mul(2) {
            if text.len() - start >= pieces::max_bytes(count) {
                match tokens > count {
                    true => break,
                    false => return self.encode(text, count, controls),
                }
            }
            let end = start;
            start = text.floor_char_boundary(end - PIECE_BYTES);
            tokens += self.tokenize(&text, start..end, controls)?.len();
        }
        let tokens =
            self.tokenize_from(&text, if start > PIECE_BYTES { start } else { 0 }, usize::MAX, controls)?;
        Ok(prompt(text, tokens))
    }

    fn tokenize_from(
        &self,
        text: &Text,
        start: usize,
        limit: usize,
        controls: &Controls,
    ) -> Result<Vec<Spanned>> {
        let shift = |bytes: Range<usize>| start + bytes.start..start + bytes.end;
        let tail = (start > 0).then(|| text.slice(start..text.len()));
        let text = tail.as_ref().unwrap_or(text);
        let tokens =
            pieces::tokenize(text, limit, PIECE_BYTES, |piece| self.tokenize(text, piece, controls))?;
        Ok(tokens.into_iter().map(|token| Spanned { bytes: shift(token.bytes), ..token }).collect())
    }

    /// How many tokens `add_bos` and `add_eos` add at most.
    pub fn added_length(&self) -> usize {
        self.bos.len() + self.eos.len()
    }

    pub fn add_bos(&self, prompt: &mut Prompt) {
        if !prompt.tokens.starts_with(&self.bos) {
            prompt.tokens.splice(..0, self.bos.iter().copied());
            prompt.offsets.splice(..0, self.bos.iter().map(|_| 0..0));
        }
    }

    pub fn add_eos(&self, prompt: &mut Prompt) {
        prompt.tokens.extend(&self.eos);
        prompt.offsets.resize(prompt.tokens.len(), prompt.text.len()..prompt.text.len());
    }

    fn tokenize(&self, text: &Text, piece: Range<usize>, controls: &Controls) -> Result<Vec<Spanned>> {
        let shift = |bytes: Range<usize>| piece.start + bytes.start..piece.start + bytes.end;
        let allowed = |id, bytes| controls.allow(id, text.spans_in(shift(bytes)));
        let encoding = self.run_stages(&text[piece.clone()], allowed, controls);
        let encoding = encoding.map_err(|error| Error::Tokenizer(error.to_string()))?;
        let words = encoding.get_word_ids();
        let token = |(index, (&id, &(start, end))): (usize, _)| Spanned {
            id,
            bytes: shift(start..end),
            starts_word: index == 0 || words[index - 1] != words[index],
        };
        Ok(encoding.get_ids().iter().zip(encoding.get_offsets()).enumerate().map(token).collect())
    }

    /// The library's own stages, over the template's text and the client's together. Encoding the client's apart
    /// would change how it joins its neighbours, and give each part the prefix space of a SentencePiece tokenizer.
    fn run_stages(
        &self,
        text: &str,
        allowed: impl Fn(u32, Range<usize>) -> bool,
        controls: &Controls,
    ) -> tokenizers::Result<Encoding> {
        let mut splits = PreTokenizedString::from(text);
        splits.split(|_, split| self.verbatim.split(split, &allowed))?;
        splits.split(|_, mut split| {
            if let Some(normalizer) = self.tokenizer.get_normalizer() {
                normalizer.normalize(&mut split)?;
            }
            self.normalized.split(split, &allowed)
        })?;
        if let Some(pre_tokenizer) = self.tokenizer.get_pre_tokenizer() {
            pre_tokenizer.pre_tokenize(&mut splits)?;
        }
        splits.tokenize(|word| {
            let mut tokens = Vec::new();
            for token in self.tokenizer.get_model().tokenize(word.get())? {
                // The vocabulary itself can hold a control token, and reach it from plain characters.
                let bytes = token.offsets.0..token.offsets.1;
                let spelled = controls
                    .spelling(token.id)
                    .filter(|spelling| word.get().get(bytes.clone()) == Some(spelling));
                match spelled {
                    Some(spelling) if !allowed(token.id, added::original_bytes(word, bytes.clone())) => {
                        tokens.extend(self.spell_out(spelling, bytes.start, controls)?);
                    }
                    _ => tokens.push(token),
                }
            }
            Ok(tokens)
        })?;
        splits.into_encoding(None, 0, OffsetType::Byte)
    }

    /// Tokenizes one character at a time.
    fn spell_out(&self, spelling: &str, start: usize, controls: &Controls) -> tokenizers::Result<Vec<Token>> {
        let model = self.tokenizer.get_model();
        let mut tokens = Vec::new();
        for (at, c) in spelling.char_indices() {
            let character = &spelling[at..at + c.len_utf8()];
            let mut ids: Vec<u32> = model.tokenize(character)?.iter().map(|token| token.id).collect();
            if ids.iter().any(|&id| controls.spelling(id) == Some(character)) {
                let byte_token = |byte| model.token_to_id(&format!("<0x{byte:02X}>"));
                ids = character.bytes().filter_map(byte_token).collect();
            }
            let offsets = (start + at, start + at + character.len());
            tokens.extend(ids.into_iter().map(|id| Token::new(id, String::new(), offsets)));
        }
        Ok(tokens)
    }
}

fn prompt(text: Text, tokens: Vec<Spanned>) -> Prompt {
    let (tokens, offsets) = tokens.into_iter().map(|token| (token.id, token.bytes)).unzip();
    Prompt { text: text.into_string(), tokens, offsets, ..Prompt::default() }
}
