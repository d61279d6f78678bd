//! Compiles grammars against the model's tokens, and follows one through a reply.

use std::panic::AssertUnwindSafe;
use std::sync::Arc;

use llguidance::api::{StopReason, TopLevelGrammar};
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{ParserFactory, TokenParser, panic_utils};
use tengen_prompt::excerpt;

use crate::Vocabulary;

/// What a parser keeps for each item of its table and for each token, with the slack of its lists.
const ITEM_BYTES: usize = 16;
const TOKEN_BYTES: usize = 256;
/// The trie panics on a longer token. Under a grammar, its text is written with shorter ones.
const MAX_TRIE_DEPTH: usize = 1_023;
/// How llguidance says that it gave up, in errors that go on to print its insides.
const OUT_OF_WORK: [&str; 4] =
    ["Unable to determine", "fuel exhausted", "lexer configuration", "Too many items"];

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
            bytes if bytes.len() > MAX_TRIE_DEPTH => Vec::new(),
            _ if vocabulary.is_special(id) && !markers.contains(&id) => Vec::new(),
            bytes => bytes.to_vec(),
        };
        let words: Vec<Vec<u8>> = (0..vocabulary.size().max(last_eos + 1)).map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, last_eos), &words).with_eos_tokens(eos);

        // An approximate tokenizer makes llguidance force no tokens. The model then spells fixed text
        // its own way, and a pattern like `a{1000000}` costs one step's work at each step.
        Self::for_tokens(Arc::new(ApproximateTokEnv::new(trie)))
    }

    /// Ready at once. A grammar takes about as long to compile for it as for a real vocabulary.
    pub fn for_single_bytes() -> Result<Self, String> {
        Self::for_tokens(ApproximateTokEnv::single_byte_env())
    }

    fn for_tokens(tokens: TokEnv) -> Result<Self, String> {
        let mut factory = ParserFactory::new_simple(&tokens).map_err(one_line)?;
        let limits = factory.quiet().limits_mut();
        limits.verbose_errors = false;
        // Room for the widest object with all its properties optional.
        limits.max_items_in_row = 10_000;
        limits.step_max_items = 200_000;
        // Five times the default, since a slow mask delays only its own row.
        limits.step_lexer_fuel = 1_000_000;
        // Symbols are numbered in 16 bits.
        limits.max_grammar_size = 60_000;
        Ok(Self(factory))
    }

    pub fn compile(&self, grammar: TopLevelGrammar) -> Result<Matcher, String> {
        let mut parser = self.0.create_parser(grammar).map_err(one_line)?;
        parser.start_without_prompt();
        let own_bytes = TOKEN_BYTES + parser.parser.stats().all_items * ITEM_BYTES;
        let mut matcher = Matcher { parser: Ok(parser), grammar_bytes: 0, lexer_bytes: 0, own_bytes };
        matcher.mask()?;
        Ok(matcher)
    }
}

/// Where one choice stands in its grammar. Clones advance independently, but share a lexer and its lock.
#[derive(Clone)]
pub struct Matcher {
    /// The first error is final.
    parser: Result<TokenParser, String>,
    pub(super) grammar_bytes: usize,
    lexer_bytes: usize,
    own_bytes: usize,
}

impl Matcher {
    /// Bit `id % 8` of byte `id / 8` is set if token `id` may come next. When the text is complete,
    /// only the end-of-sequence tokens may.
    pub fn mask(&mut self) -> Result<Vec<u8>, String> {
        let mask;
        (mask, self.lexer_bytes) = self.step(|parser| {
            let mask = match parser.stop_reason() {
                StopReason::NotStopped => parser.compute_mask().map_err(|_| failure(parser))?,
                _ => parser.token_env.tok_trie().eos_token_set(),
            };
            Ok((mask, parser.parser.lexer_stats().num_bytes))
        })?;
        Ok(mask.as_slice().iter().flat_map(|word| word.to_le_bytes()).collect())
    }

    /// Moves past a token that the last mask allowed.
    pub fn accept(&mut self, token: u32) -> Result<(), String> {
        self.own_bytes += self.step(|parser| {
            // With `ignore_eos`, end-of-sequence tokens keep coming.
            if parser.stop_reason() != StopReason::NotStopped {
                return Ok(0);
            }
            let before = parser.parser.stats().all_items;
            parser.consume_token(token).map_err(|_| failure(parser))?;
            let items = parser.parser.stats().all_items - before;
            parser.check_stop().map_err(|_| failure(parser))?;
            Ok(TOKEN_BYTES + items * ITEM_BYTES)
        })?;
        Ok(())
    }

    /// An estimate of the memory that it shares with its clones. It grows as they meet new states.
    pub fn shared_bytes(&self) -> usize {
        self.grammar_bytes + self.lexer_bytes
    }

    /// An estimate of the memory that it has to itself. It grows with each token.
    pub fn own_bytes(&self) -> usize {
        self.own_bytes
    }

    /// A clone with a lexer of its own.
    pub(super) fn detached(&self) -> Self {
        Self { parser: self.parser.as_ref().map(TokenParser::deep_clone).map_err(String::clone), ..*self }
    }

    fn step<T>(&mut self, step: impl FnOnce(&mut TokenParser) -> Result<T, String>) -> Result<T, String> {
        let parser = self.parser.as_mut().map_err(|error| error.clone())?;
        let outcome = panic_utils::catch_unwind(AssertUnwindSafe(|| Ok(step(parser))));
        outcome
            .map_err(|_| "the grammar failed".to_owned())
            .flatten()
            .inspect_err(|error| self.parser = Err(error.clone()))
    }
}

/// Why a parser cannot go on. Its own errors speak of its insides.
fn failure(parser: &TokenParser) -> String {
    match parser.stop_reason() {
        StopReason::NoExtension | StopReason::NoExtensionBias => {
            "no token can continue the answer within its format"
        }
        _ => "the format is too costly to follow here; use simpler patterns and bounds",
    }
    .into()
}

/// llguidance's error on one line, without the generated grammar that it quotes.
fn one_line(error: impl std::fmt::Display) -> String {
    let text = error.to_string();
    let cause = text.lines().find_map(|line| line.strip_prefix("error: ")).or(text.lines().next());
    let cause = cause.unwrap_or_default();
    if OUT_OF_WORK.iter().any(|words| cause.contains(words)) {
        "it is too complex; use simpler patterns and bounds".into()
    } else if let Some((start, _)) = cause.split_once("Regex is empty") {
        format!("{start}no string fits it")
    } else {
        excerpt(cause, 200)
    }
}
