//! Cuts text at added tokens as the `tokenizers` crate does, but only at those that the caller allows.

use std::ops::Range;
use std::sync::LazyLock;

use aho_corasick::{AhoCorasick, Input, MatchKind};
use regex::Regex;
use tokenizers::normalizer::Range as Side;
use tokenizers::{AddedToken, NormalizedString, Normalizer, Token, Tokenizer};

static WORD_CHARACTER: LazyLock<Regex> = LazyLock::new(|| Regex::new(r"\w").expect("a valid pattern"));

pub(super) struct AddedTokens {
    finder: AhoCorasick,
    /// In the order of the finder's patterns.
    tokens: Vec<(u32, AddedToken)>,
}

type Split = (NormalizedString, Option<Vec<Token>>);

impl AddedTokens {
    pub fn new(tokenizer: &Tokenizer, normalized: bool) -> tokenizers::Result<Self> {
        let mut tokens = Vec::from_iter(tokenizer.get_added_tokens_decoder());
        tokens.retain(|(_, token)| token.normalized == normalized);
        tokens.sort_by_key(|(id, _)| *id);
        if let Some(normalizer) = tokenizer.get_normalizer().filter(|_| normalized) {
            for (_, token) in &mut tokens {
                let mut content = NormalizedString::from(token.content.as_str());
                normalizer.normalize(&mut content)?;
                token.content = content.get().to_owned();
            }
        }
        tokens.retain(|(_, token)| !token.content.is_empty());
        let patterns = tokens.iter().map(|(_, token)| &token.content);
        let finder = AhoCorasick::builder().match_kind(MatchKind::LeftmostLongest).build(patterns)?;
        Ok(Self { finder, tokens })
    }

    /// `allowed` gets a token and the bytes of the original text that spell it.
    pub fn split(
        &self,
        input: NormalizedString,
        allowed: &impl Fn(u32, Range<usize>) -> bool,
    ) -> tokenizers::Result<Vec<Split>> {
        let text = input.get();
        let slice = |bytes| input.slice(Side::Normalized(bytes)).ok_or("an added token splits a character");
        let mut splits = Vec::new();
        let (mut searched, mut taken) = (0, 0);
        while let Some(found) = self.finder.find(Input::new(text).span(searched..text.len())) {
            let (id, token) = &self.tokens[found.pattern()];
            let Range { mut start, mut end } = found.range();
            // A normalizer can give the token a leading space, which is not part of its spelling.
            let padding = token.content.len() - token.content.trim_start_matches([' ', '▁']).len();
            if !allowed(*id, original_bytes(&input, (start + padding).min(end - 1)..end)) {
                searched = text.ceil_char_boundary(start + 1);
                continue;
            }
            searched = end;
            if token.single_word && touches_word(text, start..end) {
                continue;
            }
            if token.lstrip {
                start = text[..start].trim_end().len().max(taken);
            }
            if token.rstrip {
                end = text.len() - text[end..].trim_start().len();
            }
            if taken < start {
                splits.push((slice(taken..start)?, None));
            }
            if start < end {
                let token = Token::new(*id, String::new(), (0, end - start));
                splits.push((slice(start..end)?, Some(vec![token])));
            }
            taken = end;
        }
        if taken == 0 {
            return Ok(vec![(input, None)]);
        }
        if taken < text.len() {
            splits.push((slice(taken..text.len())?, None));
        }
        Ok(splits)
    }
}

/// Where these bytes of a normalized string came from in the whole text.
pub(super) fn original_bytes(input: &NormalizedString, bytes: Range<usize>) -> Range<usize> {
    let (start, end) = input.offsets_original();
    input
        .convert_offsets(Side::Normalized(bytes))
        .map_or(start..end, |bytes| start + bytes.start..start + bytes.end)
}

fn touches_word(text: &str, bytes: Range<usize>) -> bool {
    let neighbours = [text[..bytes.start].chars().next_back(), text[bytes.end..].chars().next()];
    neighbours.into_iter().flatten().any(|c| WORD_CHARACTER.is_match(c.encode_utf8(&mut [0; 4])))
}
