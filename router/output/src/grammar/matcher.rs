//! Compiles grammars against the model's tokens, and follows one through a reply.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use tengen_prompt::excerpt;

use crate::Vocabulary;

/// The trie of all tokens, and what the compiler works out from it once.
pub(crate) struct Compiler(ParserFactory);

impl Compiler {
    /// Grammars take the special tokens in `markers` as text, and allow no others but end-of-sequence.
    pub fn new(vocabulary: &Vocabulary, markers: &[u32]) -> Result<Self, String> {
        let eos = &vocabulary.eos;
        let last_eos =
            *eos.iter().max().ok_or("the model has no end-of-sequence token to end a grammar with")?;
        let word = |id: u32| match vocabulary.bytes(id) {
            bytes if eos.contains(&id) => [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat(),
            [TokTrie::SPECIAL_TOKEN_MARKER, ..] => Vec::new(),
            _ if vocabulary.is_special(id) && !markers.contains(&id) => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let words: Vec<Vec<u8>> = (0..vocabulary.size().max(last_eos + 1)).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, last_eos), &words).with_eos_tokens(eos);

        // An approximate tokenizer makes llguidance force no tokens. The model then spells fixed text
        // its own way, and a pattern like `a{1000000}` costs one step's work at each step.
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(one_line)?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        // Room for the widest object with all its properties optional.
        limits.max_items_in_row = 10_000;
        limits.step_max_items = 200_000;
        // Symbols are numbered in 16 bits.
        limits.max_grammar_size = 60_000;
        Ok(Self(factory))
    }

    pub fn compile(&self, grammar: TopLevelGrammar) -> Result<Matcher, String> {
        let mut matcher =
            Matcher(llguidance::Matcher::new(Ok(self.0.create_parser(grammar).map_err(one_line)?)));
        matcher.0.compute_mask_or_eos().map_err(one_line)?;
        Ok(matcher)
    }
}

/// Where one choice stands in its grammar. Clones advance independently.
#[derive(Clone)]
pub struct Matcher(llguidance::Matcher);

impl Matcher {
    /// Bit `id % 8` of byte `id / 8` is set if token `id` may come next. When the text is complete,
    /// only the end-of-sequence tokens may.
    pub fn mask(&mut self) -> Result<Vec<u8>, String> {
        let mask = self.0.compute_mask_or_eos().map_err(one_line)?;
        let mut bytes = Vec::with_capacity(mask.as_slice().len() * 4);
        mask.as_slice().iter().for_each(|word| bytes.extend_from_slice(&word.to_le_bytes()));
        Ok(bytes)
    }

    /// Moves past a token that the last mask allowed.
    pub fn accept(&mut self, token: u32) -> Result<(), String> {
        // With `ignore_eos`, end-of-sequence tokens keep coming.
        if self.0.is_stopped() && !self.0.is_error() {
            return Ok(());
        }
        self.0.consume_token(token).map_err(one_line)
    }
}

/// llguidance's error on one line, without the generated grammar that it quotes.
fn one_line(error: impl std::fmt::Display) -> String {
    let text = error.to_string();
    let cause = text.lines().find_map(|line| line.strip_prefix("error: ")).or(text.lines().next());
    excerpt(cause.unwrap_or_default(), 200)
}
