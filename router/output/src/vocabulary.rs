//! The bytes that each token stands for, worked out once from the tokenizer's decoder.

use serde_json::Value;
use tokenizers::Tokenizer;

pub struct Vocabulary {
    /// Every token's bytes, in id order.
    bytes: Vec<u8>,
    /// Token `id` is `bytes[offsets[id]..offsets[id + 1]]`.
    offsets: Vec<usize>,
    special: Vec<bool>,
    pub(crate) eos: Vec<u32>,
    strips_first_space: bool,
}

impl Vocabulary {
    /// The tokens in `eos` count as special, whether or not the tokenizer marks them.
    pub fn new(tokenizer: &Tokenizer, eos: &[u32]) -> Self {
        let decoder = TokenDecoder::of(tokenizer);
        let added = tokenizer.get_added_vocabulary().get_added_tokens_decoder();
        let size = added.keys().map(|id| id + 1).fold(tokenizer.get_vocab_size(false) as u32, u32::max);

        let (mut bytes, mut offsets, mut special) = (Vec::new(), vec![0], Vec::new());
        for id in 0..size {
            let added = added.get(&id);
            if let Some(token) = added.filter(|token| token.special || decoder.byte_level) {
                bytes.extend_from_slice(token.content.as_bytes());
            } else if let Some(piece) = tokenizer.id_to_token(id) {
                decoder.decode(piece, &mut bytes);
            }
            offsets.push(bytes.len());
            special.push(added.is_some_and(|token| token.special) || eos.contains(&id));
        }
        Self { bytes, offsets, special, eos: eos.to_vec(), strips_first_space: decoder.strips_first_space }
    }

    /// The token's bytes, which may be part of a character. Models pad their vocabularies, and ids
    /// past the tokenizer's have none.
    pub fn bytes(&self, id: u32) -> &[u8] {
        match self.offsets.get(id as usize..id as usize + 2) {
            Some(&[start, end]) => &self.bytes[start..end],
            _ => &[],
        }
    }

    /// The token on its own, special or not. Part of a character reads as U+FFFD.
    pub fn text(&self, id: u32) -> String {
        String::from_utf8_lossy(self.bytes(id)).into_owned()
    }

    pub fn is_special(&self, id: u32) -> bool {
        self.special.get(id as usize).is_some_and(|special| *special)
    }

    /// A whole text, without its special tokens.
    pub fn decode(&self, ids: &[u32]) -> String {
        let ordinary = ids.iter().filter(|id| !self.is_special(**id));
        let bytes: Vec<u8> = ordinary.flat_map(|id| self.bytes(*id)).copied().collect();
        let stripped = bytes.strip_prefix(b" ").filter(|_| self.strips_first_space);
        String::from_utf8_lossy(stripped.unwrap_or(&bytes)).into_owned()
    }

    /// One more than the tokenizer's highest id.
    pub fn size(&self) -> u32 {
        self.special.len() as u32
    }

    /// Whether a space that comes right after `prompt` is only the mark that SentencePiece puts
    /// before a text's first word.
    pub(crate) fn strips_space_after(&self, prompt: &[u32]) -> bool {
        self.strips_first_space && prompt.iter().all(|id| self.is_special(*id))
    }
}

/// What the steps of a tokenizer's decoder do to one token.
#[derive(Default)]
struct TokenDecoder {
    /// Each character stands for a byte, as in GPT-2.
    byte_level: bool,
    /// `<0x0A>` stands for a byte.
    byte_fallback: bool,
    replacements: Vec<(String, String)>,
    /// A token is a word, with a space before it, unless it starts with this.
    joining_prefix: Option<String>,
    strips_first_space: bool,
}

impl TokenDecoder {
    fn of(tokenizer: &Tokenizer) -> Self {
        let mut decoder = Self::default();
        match tokenizer.get_decoder().and_then(|step| serde_json::to_value(step).ok()) {
            Some(step) => decoder.add_step(&step),
            None => decoder.join_words("\0"),
        }
        decoder
    }

    fn add_step(&mut self, step: &Value) {
        let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
        match step["type"].as_str().unwrap_or_default() {
            "Sequence" => step["decoders"].as_array().into_iter().flatten().for_each(|s| self.add_step(s)),
            "ByteLevel" => self.byte_level = true,
            "ByteFallback" => self.byte_fallback = true,
            "Replace" => {
                let pattern = step["pattern"].get("String").unwrap_or(&step["pattern"]["Regex"]);
                self.replacements.push((text(pattern), text(&step["content"])));
            }
            "Metaspace" => {
                self.replacements.push((text(&step["replacement"]), " ".into()));
                self.strips_first_space = step["prepend_scheme"] != "never";
            }
            "Strip" => self.strips_first_space = step["content"] == " " && step["start"] != 0,
            "BPEDecoder" => self.replacements.push((text(&step["suffix"]), " ".into())),
            "WordPiece" => self.join_words(&text(&step["prefix"])),
            _ => {}
        }
    }

    fn join_words(&mut self, prefix: &str) {
        self.joining_prefix = Some(prefix.to_owned());
        self.strips_first_space = true;
    }

    fn decode(&self, mut piece: String, bytes: &mut Vec<u8>) {
        if let Some(byte) = fallback_byte(&piece).filter(|_| self.byte_fallback) {
            return bytes.push(byte);
        }
        for (from, to) in &self.replacements {
            if !from.is_empty() && piece.contains(from.as_str()) {
                piece = piece.replace(from, to);
            }
        }
        if let Some(prefix) = &self.joining_prefix {
            piece = piece.strip_prefix(prefix).map_or_else(|| format!(" {piece}"), str::to_owned);
        }
        if self.byte_level && piece.chars().all(|c| gpt2_byte(c).is_some()) {
            bytes.extend(piece.chars().filter_map(gpt2_byte));
        } else {
            bytes.extend_from_slice(piece.as_bytes());
        }
    }
}

fn fallback_byte(piece: &str) -> Option<u8> {
    let digits = piece.strip_prefix("<0x")?.strip_suffix('>').filter(|digits| digits.len() == 2)?;
    u8::from_str_radix(digits, 16).ok()
}

/// Printable bytes stand for themselves. The other 68 take the characters from U+0100 on, in order.
fn gpt2_byte(c: char) -> Option<u8> {
    match u32::from(c) {
        code @ (0x21..=0x7E | 0xA1..=0xAC | 0xAE..=0xFF) => Some(code as u8),
        code @ 0x100..=0x120 => Some((code - 0x100) as u8),
        code @ 0x121..=0x142 => Some((code - 0x121 + 0x7F) as u8),
        0x143 => Some(0xAD),
        _ => None,
    }
}
