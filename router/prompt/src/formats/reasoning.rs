//! The formats of reasoning.

use super::harmony;

/// The tags around the reasoning that opens a reply.
#[derive(Debug, PartialEq, Eq)]
pub struct ReasoningFormat {
    pub open: &'static str,
    pub close: &'static str,
    /// A template that writes all of these uses the format.
    signs: &'static [&'static str],
    /// The markers that some tokenizer has as special tokens. A model that thinks has the first as one token.
    pub markers: &'static [&'static str],
    /// The model starts a new line before the block.
    pub on_new_line: bool,
    /// More blocks may follow the first, or one that the prompt has closed. The first marker alone opens one.
    pub repeats: bool,
    /// The tags around the answer that follows a block.
    pub answer: Option<[&'static str; 2]>,
    /// The whole reply is in [`harmony`]'s channels.
    pub channels: bool,
    /// The values of `reasoning_effort` that the model knows, if its template would pass any on.
    pub(crate) efforts: &'static [&'static str],
}

const THINK: ReasoningFormat = ReasoningFormat {
    open: "<think>",
    close: "</think>",
    // DeepSeek R1's has only the closing tag.
    signs: &["think>"],
    markers: &["<think>", "</think>"],
    on_new_line: false,
    repeats: false,
    answer: None,
    channels: false,
    efforts: &[],
};

/// The last whose signs a template has is its format. The first is also looked for in the replies of a model
/// whose template has none.
pub const REASONING_FORMATS: &[ReasoningFormat] = &[
    THINK,
    // GLM.
    ReasoningFormat { signs: &["<think>", "<arg_key>"], on_new_line: true, ..THINK },
    // Granite 3.3.
    ReasoningFormat {
        signs: &["<think>", "<response>"],
        answer: Some(["<response>", "</response>"]),
        ..THINK
    },
    // Granite 3.2.
    ReasoningFormat {
        open: "Here is my thought process:",
        close: "Here is my response:",
        signs: &["Here is my thought process:"],
        markers: &[],
        ..THINK
    },
    // Mistral.
    ReasoningFormat {
        open: "[THINK]",
        close: "[/THINK]",
        signs: &["[THINK]"],
        markers: &["[THINK]", "[/THINK]"],
        ..THINK
    },
    // Gemma 4.
    ReasoningFormat {
        open: "<|channel>thought",
        close: "<channel|>",
        signs: &["<|channel>"],
        markers: &["<|channel>", "<channel|>"],
        repeats: true,
        ..THINK
    },
    // gpt-oss.
    ReasoningFormat {
        open: "<|channel|>analysis<|message|>",
        close: harmony::END,
        signs: &[harmony::CHANNEL, harmony::MESSAGE],
        markers: harmony::MARKERS,
        channels: true,
        efforts: &["low", "medium", "high"],
        ..THINK
    },
];

impl ReasoningFormat {
    /// Recognises a template by the text that it can write.
    pub(crate) fn recognise(text: &str) -> Option<&'static Self> {
        REASONING_FORMATS.iter().rfind(|format| format.signs.iter().all(|sign| text.contains(sign)))
    }
}
