//! How each byte-level tokenizer cuts text into words. A GGUF holds only the name of its way.

use anyhow::{Result, bail};

const GPT2: &str = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+";
const CONTRACTION: &str = r"(?:'[sS]|'[tT]|'[rR][eE]|'[vV][eE]|'[mM]|'[lL][lL]|'[dD])";
/// What may come before a word's letters.
const LEAD: &str = r"[^\r\n\p{L}\p{N}]?";
const SPACES: &str = r"\s*[\r\n]+|\s+(?!\S)|\s+";
const SYMBOLS: &str = r" ?[^\s\p{L}\p{N}]+[\r\n]*";
const SYMBOLS_AND_SLASHES: &str = r" ?[^\s\p{L}\p{N}]+[\r\n/]*";
const UPPER: &str = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]";
const LOWER: &str = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]";

pub(super) struct Splitting {
    /// Each cuts the pieces that those before it left.
    pub patterns: Vec<String>,
    /// Whether a word that is a token is taken whole, whatever the merges would give.
    pub whole_words: bool,
    /// Unless the file says.
    pub adds_bos: bool,
}

impl Splitting {
    pub fn named(name: &str) -> Result<Self> {
        let by_letters =
            |digits: &str| vec![format!(r"{CONTRACTION}|{LEAD}\p{{L}}+|{digits}|{SYMBOLS}|{SPACES}")];
        let by_case = |upper: &str, lower: &str, ending: &str| {
            format!("{LEAD}{upper}*{lower}+{ending}|{LEAD}{upper}+{lower}*{ending}")
        };
        let listed = |patterns: &[&str]| Vec::from_iter(patterns.iter().map(ToString::to_string));
        let (digit, digits, ending) = (r"\p{N}", r"\p{N}{1,3}", format!("{CONTRACTION}?"));
        let is_llama3 = ["llama3", "llama-v3", "llama-bpe", "falcon3", "midm-2.0", "lfm2"].contains(&name);
        let is_tekken = ["tekken", "pixtral"].contains(&name);
        let patterns = match name {
            _ if is_llama3 => by_letters(digits),
            "dbrx" | "smaug-bpe" | "glm4" | "glm5" | "chatglm-bpe" => by_letters(digits),
            "qwen2" | "deepseek-r1-qwen" | "stablelm2" | "megrez" | "kormo" => by_letters(digit),
            "qwen35" => vec![format!(
                r"{CONTRACTION}|{LEAD}[\p{{L}}\p{{M}}]+|{digit}| ?[^\s\p{{L}}\p{{M}}\p{{N}}]+[\r\n]*|{SPACES}"
            )],
            "seed-coder" => {
                vec![format!(r"{CONTRACTION}|{LEAD}\p{{L}}+|{digit}| ?[^\s\p{{L}}\p{{N}}]+|{SPACES}")]
            }
            "gpt-2" | "phi-2" | "mpt" | "olmo" | "gigachat" | "mellum" | "trillion" | "granite-docling" => {
                listed(&[GPT2])
            }
            "smollm" | "starcoder" | "refact" | "command-r" | "minerva-7b" => listed(&[digit, GPT2]),
            _ if is_tekken => {
                vec![format!("{}|{digit}|{SYMBOLS_AND_SLASHES}|{SPACES}", by_case(UPPER, LOWER, ""))]
            }
            "gpt-4o" | "llama4" | "kanana2" => {
                vec![format!("{}|{digits}|{SYMBOLS_AND_SLASHES}|{SPACES}", by_case(UPPER, LOWER, &ending))]
            }
            "kimi-k2" => {
                let [upper, lower] = [UPPER, LOWER].map(|letters| format!(r"[{letters}&&[^\p{{Han}}]]"));
                vec![format!(r"\p{{Han}}+|{}|{digits}|{SYMBOLS}|{SPACES}", by_case(&upper, &lower, &ending))]
            }
            "deepseek-v3" => {
                let words =
                    r"[!-/:-@\[-`{-~][A-Za-z]+|[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+| ?[\p{P}\p{S}]+[\r\n]*";
                listed(&[digits, "[\u{4e00}-\u{9fa5}\u{3040}-\u{30ff}]+", &format!("{words}|{SPACES}")])
            }
            "deepseek-coder" => listed(&[
                r"[\r\n]",
                r"\s?\p{L}+",
                r"\s?\p{P}+",
                "[\u{800}-\u{9fa5}\u{ac00}-\u{d7ff}]+",
                digit,
            ]),
            "falcon" => listed(&[r"[\p{P}$+<=>^~|`]+", GPT2, "[0-9]{3}"]),
            _ => bail!("the pre-tokenizer `{name}` is not supported, and another would cut text wrongly"),
        };
        let adds_bos = is_llama3 || is_tekken;
        Ok(Self { patterns, whole_words: adds_bos || ["glm4", "glm5"].contains(&name), adds_bos })
    }
}
