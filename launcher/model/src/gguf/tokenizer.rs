//! Builds a tokenizer from a GGUF's vocabulary, and finds its named tokens and those that end an answer.

use std::cmp::Reverse;
use std::collections::HashSet;

use anyhow::{Result, anyhow, bail, ensure};
use serde::Deserialize;
use serde_json::{Value, json};
use tokenizers::models::bpe::{BPE, Merges, Vocab};
use tokenizers::{
    AddedToken, DecoderWrapper, NormalizerWrapper, PostProcessorWrapper, PreTokenizerWrapper, Tokenizer,
};

use super::Gguf;
use super::splitting::Splitting;

/// Longer pieces of a SentencePiece vocabulary are never merged to. Its trainer stops at 16 characters.
const MAX_PIECE_BYTES: usize = 128;
const MAX_TOKEN_BYTES: usize = 4096;

/// A file names at most three tokens that end an answer, and converters often miss the one that ends a turn.
const ENDINGS: [&str; 16] = [
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end_of_text|>",
    "<|endoftext|>",
    "<|im_end|>",
    "<|end|>",
    "<|return|>",
    "<|call|>",
    "<end_of_turn>",
    "<end_of_utterance>",
    "<eos>",
    "<turn|>",
    "<|tool_response>",
    "[EOT]",
    "[EOS]",
    "<｜end▁of▁sentence｜>",
];
const IMAGE_TOKEN: &str = "<image>";

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Normal,
    Unknown,
    Control,
    /// Cut out of the text before all else, as control tokens are, but ordinary text.
    Added,
    Unused,
    Byte,
}

pub(super) struct Vocabulary<'a> {
    gguf: &'a Gguf,
    tokens: Vec<&'a str>,
    kinds: Vec<Kind>,
    /// SentencePiece is `llama`.
    model: Value,
}

impl Gguf {
    pub(super) fn vocabulary(&self) -> Result<Vocabulary<'_>> {
        let mut tokens = self.header().texts("tokenizer.ggml.tokens")?;
        let kind = |id: f32| match id as i32 {
            2 => Kind::Unknown,
            3 => Kind::Control,
            4 => Kind::Added,
            5 => Kind::Unused,
            6 => Kind::Byte,
            _ => Kind::Normal,
        };
        let mut kinds =
            Vec::from_iter(self.header().numbers("tokenizer.ggml.token_type")?.into_iter().map(kind));
        if kinds.is_empty() {
            kinds = vec![Kind::Normal; tokens.len()];
        }
        ensure!(
            kinds.len() == tokens.len(),
            "it has {} tokens and {} token types",
            tokens.len(),
            kinds.len()
        );
        ensure!(
            tokens.iter().all(|token| token.len() <= MAX_TOKEN_BYTES),
            "a token is over {MAX_TOKEN_BYTES} bytes"
        );
        // Ollama lists tokens for pictures that have no embedding.
        if let Some(&rows) = self.tensor("token_embd.weight").and_then(|embeddings| embeddings.shape.first())
        {
            tokens.truncate(rows);
            kinds.truncate(rows);
        }
        // These only pad the embeddings, and must never be sampled.
        while kinds.pop_if(|kind| *kind == Kind::Unused).is_some() {
            tokens.pop();
        }
        ensure!(!tokens.is_empty(), "it has no vocabulary");
        Ok(Vocabulary { gguf: self, tokens, kinds, model: self.tokenizer_model()? })
    }

    pub(crate) fn tokenizer(&self) -> Result<Tokenizer> {
        let mut vocabulary = self.vocabulary()?;
        if self.tower()?.is_some()
            && let Some(id) = vocabulary.picture_id()?.filter(|_| !vocabulary.has(IMAGE_TOKEN))
        {
            (vocabulary.tokens[id], vocabulary.kinds[id]) = (IMAGE_TOKEN, Kind::Control);
        }
        vocabulary.build()
    }

    /// Refuses a tokenizer that cannot be built, without the time that building takes.
    pub(crate) fn check_tokenizer(&self) -> Result<()> {
        self.vocabulary()?.splitting().map(drop)
    }
}

impl Vocabulary<'_> {
    pub fn has(&self, token: &str) -> bool {
        self.tokens.contains(&token)
    }

    /// The original LLaVA has no token for a picture. With byte fallback, the unknown one is free.
    pub fn picture_id(&self) -> Result<Option<usize>> {
        let own = self.tokens.iter().position(|token| *token == IMAGE_TOKEN);
        Ok(own.or(self.id("unknown")?.filter(|_| self.model == "llama")))
    }

    fn switch(&self, name: &str) -> Result<Option<bool>> {
        Ok(self.gguf.header().setting(&format!("tokenizer.ggml.{name}"))?.as_bool())
    }

    /// The token that has a role, such as `bos`.
    fn id(&self, role: &str) -> Result<Option<usize>> {
        let usual =
            ["unknown", "bos", "eos"].iter().position(|other| *other == role && self.model == "llama");
        let named = self.gguf.header().setting(&format!("tokenizer.ggml.{role}_token_id"))?.as_u64();
        Ok(named.map(|id| id as usize).or(usual).filter(|id| *id < self.tokens.len()))
    }

    pub fn named_tokens(&self) -> Result<Value> {
        let mut named = json!({});
        for (role, name) in
            [("bos", "bos_token"), ("eos", "eos_token"), ("unknown", "unk_token"), ("padding", "pad_token")]
        {
            named[name] = self.id(role)?.map(|id| self.tokens[id]).into();
        }
        Ok(named)
    }

    pub fn stop_ids(&self) -> Result<Vec<usize>> {
        // In gpt-oss's format, `<|end|>` ends a message and not the answer.
        let is_harmony = self.has("<|return|>") && self.has("<|call|>");
        let ends = |id: &usize| match (self.kinds[*id], self.tokens[*id]) {
            (_, "<|end|>") if is_harmony => false,
            (Kind::Control, "</s>") => self.model == "llama",
            (Kind::Control | Kind::Added, token) => ENDINGS.contains(&token),
            _ => false,
        };
        let named = [self.id("eos")?, self.id("eot")?, self.id("eom")?];
        let listed = self.gguf.header().setting("tokenizer.ggml.eos_token_ids")?;
        let listed: HashSet<_> = listed.as_array().into_iter().flatten().filter_map(Value::as_u64).collect();
        let others = (0..self.tokens.len()).filter(|id| ends(id) || listed.contains(&(*id as u64)));
        Ok(named.into_iter().flatten().chain(others).collect())
    }

    /// `None` for the vocabularies that write a space as `▁`, which cut nothing.
    fn splitting(&self) -> Result<Option<Splitting>> {
        match self.model.as_str() {
            Some("llama" | "gemma4") => Ok(None),
            Some("gpt2") => match self.gguf.pre_tokenizer(&self.tokens)? {
                Some(name) => Splitting::named(&name).map(Some),
                None => bail!("it names no pre-tokenizer in `tokenizer.ggml.pre`; convert the model again"),
            },
            _ => bail!("the tokenizer {} is not supported, only gpt2, llama and gemma4", self.model),
        }
    }

    fn build(&self) -> Result<Tokenizer> {
        let (splitting, mut ids) = (self.splitting()?, Vocab::default());
        for (id, token) in (0..).zip(&self.tokens) {
            let token = if token.is_empty() { format!("[EMPTY_{id}]") } else { token.to_string() };
            if let Some(other) = ids.insert(token, id) {
                bail!("its tokens {other} and {id} are the same");
            }
        }
        let merges =
            if self.model == "llama" { self.merges_by_score(&ids)? } else { self.listed_merges(&ids)? };
        let mut model = BPE::builder().vocab_and_merges(ids, merges);
        model = match (&splitting, self.id("unknown")?) {
            (Some(splitting), _) => model.ignore_merges(splitting.whole_words),
            (None, Some(unknown)) => model.byte_fallback(true).unk_token(self.tokens[unknown].into()),
            (None, None) => model.byte_fallback(true),
        };
        let (mut tokenizer, library) =
            (Tokenizer::new(model.build().map_err(|error| anyhow!(error))?), |error: tokenizers::Error| {
                anyhow!(error)
            });

        let mut normalizers =
            Vec::from_iter((self.switch("normalizer.nfc")? == Some(true)).then(|| json!({"type": "NFC"})));
        let decoder = if let Some(splitting) = &splitting {
            let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": false});
            let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
            let steps = Vec::from_iter(splitting.patterns.iter().map(split).chain([bytes.clone()]));
            let steps = json!({"type": "Sequence", "pretokenizers": steps});
            tokenizer.with_pre_tokenizer(Some(PreTokenizerWrapper::deserialize(steps)?));
            bytes
        } else {
            let replace =
                |from: &str, to: &str| json!({"type": "Replace", "pattern": {"String": from}, "content": to});
            let mut decoders =
                vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
            let is_gemma = self.gguf.architecture.starts_with("gemma");
            if self.switch("add_space_prefix")?.unwrap_or(self.model == "llama" && !is_gemma) {
                normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
                decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
            }
            normalizers.push(replace(" ", "▁"));
            json!({"type": "Sequence", "decoders": decoders})
        };
        tokenizer.with_decoder(Some(DecoderWrapper::deserialize(decoder)?));
        if !normalizers.is_empty() {
            let steps =
                NormalizerWrapper::deserialize(json!({"type": "Sequence", "normalizers": normalizers}))?;
            tokenizer.with_normalizer(Some(steps)).map_err(library)?;
        }
        tokenizer
            .with_post_processor(Some(self.framing(splitting.is_none_or(|splitting| splitting.adds_bos))?));
        tokenizer.add_tokens(self.added_tokens()?).map_err(library)?;
        Ok(tokenizer)
    }

    fn added_tokens(&self) -> Result<Vec<AddedToken>> {
        let name = self.gguf.header().texts("general.name")?.concat().to_ascii_lowercase();
        // Phi-3's markers swallow the spaces after them, which the format cannot say.
        let strips = |token: &str| {
            (name.contains("phi-3") || name.contains("phi3"))
                && !["<unk>", "<s>", "<|endoftext|>"].contains(&token)
        };
        let stops = self.stop_ids()?;
        let added = |(id, (&token, kind)): (usize, (&&str, &Kind))| {
            let special =
                matches!(kind, Kind::Control | Kind::Unknown) || *kind == Kind::Added && stops.contains(&id);
            (special || *kind == Kind::Added)
                .then(|| AddedToken::from(token, special).normalized(false).rstrip(strips(token)))
        };
        Ok(self.tokens.iter().zip(&self.kinds).enumerate().filter_map(added).collect())
    }

    /// Puts BOS and EOS around a text, if the file asks for them.
    fn framing(&self, bos_by_default: bool) -> Result<PostProcessorWrapper> {
        let (mut single, mut tokens) = (vec![json!({"Sequence": {"id": "A", "type_id": 0}})], json!({}));
        for (role, by_default, place) in [("eos", false, 1), ("bos", bos_by_default, 0)] {
            let adds = self.switch(&format!("add_{role}_token"))?.unwrap_or(by_default);
            if let Some(id) = self.id(role)?.filter(|_| adds) {
                single.insert(place, json!({"SpecialToken": {"id": role, "type_id": 0}}));
                tokens[role] = json!({"id": role, "ids": [id], "tokens": [self.tokens[id]]});
            }
        }
        let template =
            json!({"type": "TemplateProcessing", "single": single, "pair": single, "special_tokens": tokens});
        Ok(PostProcessorWrapper::deserialize(template)?)
    }

    fn listed_merges(&self, ids: &Vocab) -> Result<Merges> {
        let listed = self.gguf.header().texts("tokenizer.ggml.merges")?;
        ensure!(!listed.is_empty(), "its tokenizer has no merges");
        // A merge to a token that is not there could never be used.
        let usable = |merge: &str| {
            let (left, right) = merge.split_once(' ')?;
            let known = [left, right, &[left, right].concat()].iter().all(|token| ids.contains_key(*token));
            known.then(|| (left.to_owned(), right.to_owned()))
        };
        Ok(listed.into_iter().filter_map(usable).collect())
    }

    /// SentencePiece joins the two neighbours that make the piece with the best score, and the leftmost on a tie.
    fn merges_by_score(&self, ids: &Vocab) -> Result<Merges> {
        let scores = self.gguf.header().numbers("tokenizer.ggml.scores")?;
        ensure!(
            scores.len() >= self.tokens.len(),
            "it has {} tokens and {} scores",
            self.tokens.len(),
            scores.len()
        );
        let mut merges = Vec::new();
        for (id, (piece, kind)) in self.tokens.iter().zip(&self.kinds).enumerate() {
            if matches!(kind, Kind::Normal | Kind::Added) && piece.len() <= MAX_PIECE_BYTES {
                // Runs of spaces all have one score. Growing the longest first is taking the leftmost.
                let order = if piece.chars().all(|letter| letter == '▁') { usize::MAX } else { id };
                let halves = piece.char_indices().skip(1).map(|(at, _)| piece.split_at(at));
                let known =
                    halves.filter(|(left, right)| ids.contains_key(*left) && ids.contains_key(*right));
                merges.extend(
                    known.map(|(left, right)| (scores[id], (order, Reverse(left.len())), left, right)),
                );
            }
        }
        merges.sort_by(|a, b| b.0.total_cmp(&a.0).then(a.1.cmp(&b.1)));
        Ok(merges.into_iter().map(|(_, _, left, right)| (left.to_owned(), right.to_owned())).collect())
    }
}
