//! Tokenizes as `tokenizer.json` says, except that a client's text never becomes a control token.

mod added;
mod controls;

use std::ops::Range;
use std::sync::Arc;

use added::AddedTokens;
pub(crate) use controls::Controls;
use tengen_jinja::Text;
use tokenizers::{Model, Normalizer, OffsetType, PreTokenizedString, PreTokenizer, Token, Tokenizer};

use crate::{Error, Prompt, Result};

/// Tokenizing takes about a hundred bytes of memory for each byte, so a longer text is first measured in windows.
const HUGE_BYTES: usize = 1 << 20;
const WINDOW_BYTES: usize = 64 << 10;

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

    /// Fills in the text, the tokens and their offsets.
    pub fn encode(&self, text: Text, controls: &Controls) -> Result<Prompt> {
        let tokens = self.tokenize(&text, controls).map_err(|error| Error::Tokenizer(error.to_string()))?;
        let (tokens, offsets) = tokens.into_iter().unzip();
        Ok(Prompt { text: text.into_string(), tokens, offsets, ..Prompt::default() })
    }

    /// Like `encode`, but may skip the start of a huge text, well before its last `count` tokens.
    pub fn encode_tail(&self, text: Text, count: usize, controls: &Controls) -> Result<Prompt> {
        if text.len() <= HUGE_BYTES {
            return self.encode(text, controls);
        }
        let (mut start, mut tokens) = (text.len(), 0);
        while start > 0 && tokens <= count.saturating_mul(2) {
            let end = start;
            start = text.floor_char_boundary(end.saturating_sub(WINDOW_BYTES));
            tokens += self.count(&text[start..end])?;
        }
        let tail = self.encode(text.slice(start..text.len()), controls)?;
        let offsets = tail.offsets.iter().map(|bytes| bytes.start + start..bytes.end + start).collect();
        Ok(Prompt { text: text.into_string(), offsets, ..tail })
    }

    /// Refuses a huge text as soon as its start alone is far over the limit.
    pub fn refuse_if_huge(&self, text: &str, limit: usize) -> Result<()> {
        let (mut end, mut tokens) = (0, 0);
        while text.len() > HUGE_BYTES && end < text.len() && limit < text.len() {
            let start = end;
            end = text.ceil_char_boundary(start + WINDOW_BYTES);
            tokens += self.count(&text[start..end])?;
            if tokens / 2 > limit {
                let tokens = (tokens as f64 * text.len() as f64 / end as f64) as usize;
                return Err(Error::TooLong { tokens, limit, estimated: true });
            }
        }
        Ok(())
    }

    fn count(&self, text: &str) -> Result<usize> {
        let encoding = self.tokenizer.encode_fast(text, false);
        encoding.map(|encoding| encoding.len()).map_err(|error| Error::Tokenizer(error.to_string()))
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

    /// The library's own stages over the whole text. Encoding the client's text apart would change how it joins
    /// its neighbours, and give each part the prefix space of a SentencePiece tokenizer.
    fn tokenize(&self, text: &Text, controls: &Controls) -> tokenizers::Result<Vec<(u32, Range<usize>)>> {
        let allowed = |id, bytes| controls.allow(id, text.spans_in(bytes));
        let mut splits = PreTokenizedString::from(text.as_str());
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
        let encoding = splits.into_encoding(None, 0, OffsetType::Byte)?;
        let offsets = encoding.get_offsets().iter().map(|&(start, end)| start..end);
        Ok(encoding.get_ids().iter().copied().zip(offsets).collect())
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
