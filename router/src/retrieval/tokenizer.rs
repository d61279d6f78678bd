//! Turns a text, or a query and a document, into the tokens that sentence-transformers would give the model.

use tengen_model::{ModelFolder, SentenceConfig};
use tengen_proto::Text;
use tokenizers::normalizers::{BertNormalizer, Lowercase, Sequence};
use tokenizers::pre_tokenizers::metaspace::Metaspace;
use tokenizers::pre_tokenizers::sequence::Sequence as PreTokenizers;
use tokenizers::pre_tokenizers::whitespace::WhitespaceSplit;
use tokenizers::utils::truncation::truncate_encodings;
use tokenizers::{
    Encoding, NormalizerWrapper, PostProcessor, Tokenizer, TruncationDirection, TruncationParams,
};

use crate::error::{Error, Kind, Result};

/// Only so much of a text is tokenized at first, for each token that may be kept. Few tokens are as long.
const BYTES_PER_TOKEN: usize = 8;
/// A refusal counts the tokens of a text up to this size, and estimates those of a longer one.
const COUNTED_BYTES: usize = 256 << 10;
/// The most of one text that is ever tokenized.
const MAX_READ_BYTES: usize = 4 << 20;
/// So many tokens before a cut may differ from those of the whole text.
const UNSURE_TOKENS: usize = 128;

pub struct TextTokenizer {
    tokenizer: Tokenizer,
    uses_type_ids: bool,
    /// The special tokens before a text, and those after it.
    frame: [Vec<u32>; 2],
}

/// How a text must fit the model.
#[derive(Clone, Copy)]
pub struct Fit {
    pub limit: usize,
    /// Which end of a longer text goes. Without it, such a text is refused.
    pub truncation: Option<TruncationDirection>,
}

/// The tokens of a text, or of enough of it.
#[derive(Clone)]
pub struct Tokens {
    encoding: Encoding,
    /// Of the whole text.
    count: usize,
    estimated: bool,
}

impl Tokens {
    pub fn keep_first(mut self, most: usize) -> Self {
        self.encoding.truncate(most, 0, TruncationDirection::Right);
        self.encoding.take_overflowing();
        Self { count: self.count.min(most), ..self }
    }
}

fn failed(error: tokenizers::Error) -> Error {
    Error::new(Kind::Invalid, format_args!("cannot be tokenized: {error}"))
}

impl Fit {
    fn refusal(self, count: usize, estimated: bool) -> Error {
        let advice = if self.truncation.is_some() {
            "raise the limit"
        } else {
            "shorten it, or set `truncate` to true"
        };
        let (about, limit) = (if estimated { "about " } else { "" }, self.limit);
        let reason = format_args!("has {about}{count} tokens, and the limit is {limit}; {advice}");
        Error::new(Kind::TooLong, reason)
    }
}

impl TextTokenizer {
    pub fn load(folder: ModelFolder, config: &SentenceConfig) -> anyhow::Result<Self> {
        let mut tokenizer = folder.tokenizer()?;
        // The file may hold the settings of whoever saved it.
        tokenizer.with_padding(None).with_truncation(None).map_err(|error| folder.bad_tokenizer(error))?;
        if let (Some(lowercase), Some(NormalizerWrapper::BertNormalizer(own))) =
            (config.bert_lowercases, tokenizer.get_normalizer().cloned())
        {
            tokenizer
                .with_normalizer(Some(BertNormalizer::new(
                    own.clean_text,
                    own.handle_chinese_chars,
                    own.strip_accents,
                    lowercase,
                )))
                .map_err(|error| folder.bad_tokenizer(error))?;
        }
        if config.lowercases {
            let steps =
                [NormalizerWrapper::from(Lowercase)].into_iter().chain(tokenizer.get_normalizer().cloned());
            tokenizer
                .with_normalizer(Some(Sequence::new(steps.collect())))
                .map_err(|error| folder.bad_tokenizer(error))?;
        }
        if config.splits_at_whitespace {
            tokenizer.with_pre_tokenizer(Some(PreTokenizers::new(vec![
                WhitespaceSplit.into(),
                Metaspace::default().into(),
            ])));
        }
        let sample = tokenizer.encode_fast("a", true).map_err(|error| folder.bad_tokenizer(error))?;
        let (ids, special) = (sample.get_ids(), sample.get_special_tokens_mask());
        let first = special.iter().position(|mark| *mark == 0).unwrap_or(0);
        let end = special.iter().rposition(|mark| *mark == 0).map_or(0, |last| last + 1);
        Ok(Self {
            frame: [ids[..first].into(), ids[end..].into()],
            tokenizer,
            uses_type_ids: config.uses_type_ids,
        })
    }

    /// Ids get no special token added, but those that they have survive truncation.
    pub fn fit_ids(&self, mut ids: Vec<u32>, fit: Fit) -> Result<Text> {
        let [before, after] = &self.frame;
        let first = if ids.starts_with(before) { before.len() } else { 0 };
        let last = if ids.ends_with(after) { after.len() } else { 0 };
        let (excess, has_room) = (ids.len().saturating_sub(fit.limit), first + last < fit.limit);
        let start = match fit.truncation {
            _ if excess == 0 => 0,
            Some(TruncationDirection::Right) if has_room => fit.limit - last,
            Some(TruncationDirection::Left) if has_room => first,
            _ => return Err(fit.refusal(ids.len(), false)),
        };
        ids.drain(start..start + excess);
        Ok(Text { token_ids: ids, ..Text::default() })
    }

    /// Reads no more of a long text than it takes to truncate it or to refuse it.
    pub fn read(&self, text: &str, fit: Fit) -> Result<Tokens> {
        let mut bytes =
            ((fit.limit + UNSURE_TOKENS) * BYTES_PER_TOKEN).max(fit.truncation.map_or(COUNTED_BYTES, |_| 0));
        loop {
            bytes = bytes.min(MAX_READ_BYTES);
            let part = match fit.truncation {
                Some(TruncationDirection::Left) => {
                    &text[text.ceil_char_boundary(text.len().saturating_sub(bytes))..]
                }
                _ => &text[..text.floor_char_boundary(bytes)],
            };
            let encoding = self.tokenizer.encode_fast(part, false).map_err(failed)?;
            let estimated = part.len() < text.len();
            if !estimated || encoding.len() > fit.limit + UNSURE_TOKENS {
                return Ok(Tokens {
                    count: encoding.len() * text.len() / part.len().max(1),
                    encoding,
                    estimated,
                });
            }
            if bytes == MAX_READ_BYTES {
                let reason =
                    format_args!("has {} bytes, and only {MAX_READ_BYTES} are read of one text", text.len());
                return Err(Error::new(Kind::TooLong, reason));
            }
            bytes *= 4;
        }
    }

    /// Adds the special tokens. Of a pair that is too long, the longer part loses tokens first.
    pub fn join(&self, mut first: Tokens, mut second: Option<Tokens>, fit: Fit) -> Result<Text> {
        let parts = || [Some(&first), second.as_ref()].into_iter().flatten();
        let special = self
            .tokenizer
            .get_post_processor()
            .map_or(0, |processor| processor.added_tokens(second.is_some()));
        let count = special + parts().map(|part| part.count).sum::<usize>();
        let direction = match fit.truncation {
            _ if count <= fit.limit => TruncationDirection::Right,
            Some(direction) if special < fit.limit => direction,
            _ => return Err(fit.refusal(count, parts().any(|part| part.estimated))),
        };
        if let Some(second) = &mut second {
            // An odd token goes to the longer part, which the stretches that were read may not show.
            let shorter = if first.count <= second.count { &mut first } else { second };
            shorter.encoding.truncate(fit.limit, 0, direction);
        }
        let how =
            TruncationParams { direction, max_length: fit.limit - special, ..TruncationParams::default() };
        let (mut first, mut second) =
            truncate_encodings(first.encoding, second.map(|part| part.encoding), &how).map_err(failed)?;
        first.take_overflowing();
        if let Some(second) = &mut second {
            second.take_overflowing();
            second.set_type_ids(vec![1; second.len()]);
        }
        let joined = self.tokenizer.post_process(first, second, true).map_err(failed)?;
        let has_segments = self.uses_type_ids && joined.get_type_ids().iter().any(|id| *id > 0);
        let type_ids = if has_segments { joined.get_type_ids().into() } else { Vec::new() };
        Ok(Text { token_ids: joined.get_ids().into(), type_ids, unpooled: 0 })
    }

    /// How many of a text's first tokens a prompt takes, with the special ones before it.
    pub fn prompt_tokens(&self, prompt: &str) -> Result<usize> {
        let encoding = self.tokenizer.encode_fast(prompt, true).map_err(failed)?;
        Ok(encoding.len() - usize::from(encoding.get_special_tokens_mask().last() == Some(&1)))
    }

    /// Whether ids have the special tokens that the model was trained with.
    pub fn is_framed(&self, ids: &[u32]) -> bool {
        ids.starts_with(&self.frame[0]) && ids.ends_with(&self.frame[1])
    }
}
