//! The formats of tool calls.

use super::harmony;
use super::tags::{self, FUNCTION, PARAMETER, TOOL_CALL, TOOL_CALL_END, Tags};

const PYTHON_TAG: &str = "<|python_tag|>";
const TOOL_CALLS: &str = "[TOOL_CALLS]";
pub const CALL_ID: &str = "[CALL_ID]";
pub const ARGS: &str = "[ARGS]";
const GRANITE_CALLS: &str = "<|tool_call|>";
const GEMMA_CALL: &str = "<|tool_call>";
const GEMMA_CALL_END: &str = "<tool_call|>";
const GEMMA_RESPONSE: &str = "<|tool_response>";
/// Stands on both sides of a string, in which nothing is escaped.
pub const GEMMA_QUOTE: &str = "<|\"|>";
const LFM_CALLS: &str = "<|tool_call_start|>";
const LFM_CALLS_END: &str = "<|tool_call_end|>";
const DEEPSEEK_CALLS: &str = "<｜tool▁calls▁begin｜>";
const DEEPSEEK_CALLS_END: &str = "<｜tool▁calls▁end｜>";
const DEEPSEEK_CALL: &str = "<｜tool▁call▁begin｜>";
const DEEPSEEK_CALL_END: &str = "<｜tool▁call▁end｜>";
const DEEPSEEK_SEP: &str = "<｜tool▁sep｜>";

#[derive(Debug, PartialEq, Eq)]
pub struct CallFormat {
    /// A template uses the format if it has all the texts of one list. `NAME` stands for a called function.
    signs: &'static [&'static [&'static str]],
    /// The text that starts a call, the usual one first.
    pub openers: &'static [&'static str],
    /// The markup that may follow a call, besides punctuation.
    pub closers: &'static [&'static str],
    /// The markers that some tokenizer has as special tokens.
    pub markers: &'static [&'static str],
    /// The tokens that end a turn with calls, whether or not the model's config lists them.
    pub(crate) turn_ends: &'static [&'static str],
    pub body: CallBody,
    /// The text before and after each call.
    pub around: [&'static str; 2],
    pub separator: &'static str,
    /// For calls that form one list: a regex for its start, which may be empty, and the text that ends it.
    pub list: Option<[&'static str; 2]>,
    /// Whether `f[ARGS]{…}` is read too, since the family has written both.
    pub reads_named: bool,
    /// In a `Named` call, the text between the name and the arguments.
    pub after_name: &'static str,
    /// What a reader strips from the start and from the end of that name, in order.
    pub name_markup: [&'static [&'static str]; 2],
    /// How a `Named` call writes its arguments.
    pub notation: Notation,
    /// The tags of a `Tagged` call.
    pub tags: &'static Tags,
    /// Call ids must be nine letters or digits.
    pub(crate) short_ids: bool,
    /// The family's templates leave out past calls or the tools, which the server then writes in this markup.
    pub(crate) spelled: bool,
}

/// How one call is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallBody {
    /// `{"name": "f", "arguments": {…}}`
    Json,
    /// `{"name": "f", "parameters": {…}}`, which needs no opener.
    BareJson,
    /// The name and then the arguments, as in `f[ARGS]{…}`, which may have `[CALL_ID]…` after the name.
    Named,
    /// Tags such as `<function=f><parameter=key>value</parameter>…</function>`, or JSON where they cannot express
    /// the schema.
    Tagged,
}

/// How arguments are written. JSON values are read in each.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Notation {
    /// `{"city": "Oslo", "hourly": true}`
    Json,
    /// `(city='Oslo', hourly=True)`
    Python,
    /// `{city:<|"|>Oslo<|"|>,hourly:true}`
    Gemma,
}

pub(crate) const HERMES: CallFormat = CallFormat {
    signs: &[&[TOOL_CALL]],
    openers: &[TOOL_CALL],
    closers: &[TOOL_CALL_END],
    markers: &[TOOL_CALL, TOOL_CALL_END],
    turn_ends: &[],
    body: CallBody::Json,
    around: ["\n", "\n</tool_call>"],
    separator: "\n<tool_call>",
    list: None,
    reads_named: false,
    after_name: "",
    name_markup: [&[], &[]],
    notation: Notation::Json,
    tags: &tags::QWEN_CODER,
    short_ids: false,
    spelled: false,
};

/// What the system text asks of a model with no format of its own. Small ones know to close a list, but
/// repeat tagged calls without end.
pub(crate) const GENERIC: CallFormat = CallFormat {
    signs: &[],
    around: ["", ""],
    separator: ", ",
    list: Some([r"\n?\[", "]</tool_call>"]),
    ..HERMES
};

const MISTRAL: CallFormat = CallFormat {
    signs: &[&[TOOL_CALLS]],
    openers: &[TOOL_CALLS],
    markers: &[TOOL_CALLS, CALL_ID, ARGS],
    list: Some([r" ?\[", "]"]),
    reads_named: true,
    short_ids: true,
    ..GENERIC
};

/// V3.1. Its reader takes the older form too.
const DEEPSEEK: CallFormat = CallFormat {
    signs: &[&[DEEPSEEK_CALLS]],
    openers: &[DEEPSEEK_CALLS, DEEPSEEK_CALL],
    closers: &["```<｜tool▁call▁end｜>", "```\n<｜tool▁call▁end｜>", DEEPSEEK_CALL_END, DEEPSEEK_CALLS_END],
    markers: &[DEEPSEEK_CALLS, DEEPSEEK_CALLS_END, DEEPSEEK_CALL, DEEPSEEK_CALL_END, DEEPSEEK_SEP],
    body: CallBody::Named,
    around: [DEEPSEEK_CALL, DEEPSEEK_CALL_END],
    separator: "",
    list: Some(["", DEEPSEEK_CALLS_END]),
    after_name: DEEPSEEK_SEP,
    name_markup: [&[DEEPSEEK_CALL, "function<｜tool▁sep｜>"], &["```json", "```", DEEPSEEK_SEP]],
    spelled: true,
    ..HERMES
};

const LFM: CallFormat = CallFormat {
    signs: &[&[LFM_CALLS], &["<|tool_list_start|>"]],
    openers: &[LFM_CALLS],
    closers: &[LFM_CALLS_END],
    markers: &[LFM_CALLS, LFM_CALLS_END],
    body: CallBody::Named,
    list: Some([r"\[", "]<|tool_call_end|>"]),
    name_markup: [&["["], &[]],
    notation: Notation::Python,
    spelled: true,
    ..GENERIC
};

/// The first whose signs a template has is its format.
pub const CALL_FORMATS: &[CallFormat] = &[
    // Mistral's newer models.
    CallFormat {
        signs: &[&[TOOL_CALLS, ARGS], &["[TOOL_CALLS]NAME"]],
        body: CallBody::Named,
        separator: TOOL_CALLS,
        list: None,
        after_name: ARGS,
        ..MISTRAL
    },
    MISTRAL,
    // gpt-oss. Its replies are read as channels, whose markers are in its format of reasoning.
    CallFormat {
        signs: &[&[harmony::CHANNEL, harmony::MESSAGE]],
        openers: &["<|channel|>commentary to=functions."],
        closers: &[harmony::CALL],
        // The one that its template never writes.
        markers: &[harmony::CONSTRAIN],
        turn_ends: &[harmony::CALL, harmony::RETURN],
        body: CallBody::Named,
        around: ["", harmony::CALL],
        separator: "<|start|>assistant<|channel|>commentary to=functions.",
        after_name: harmony::MESSAGE,
        name_markup: [&[], &[harmony::MESSAGE]],
        spelled: true,
        ..HERMES
    },
    // Gemma 4.
    CallFormat {
        signs: &[&[GEMMA_CALL]],
        openers: &[GEMMA_CALL],
        closers: &[GEMMA_CALL_END, GEMMA_RESPONSE],
        markers: &[GEMMA_CALL, GEMMA_CALL_END, GEMMA_QUOTE],
        turn_ends: &[GEMMA_RESPONSE],
        body: CallBody::Named,
        around: ["call:", GEMMA_CALL_END],
        separator: GEMMA_CALL,
        name_markup: [&["call:"], &[]],
        notation: Notation::Gemma,
        ..HERMES
    },
    // DeepSeek V3 and R1.
    CallFormat {
        signs: &[&[DEEPSEEK_CALLS, "```json"]],
        around: ["<｜tool▁call▁begin｜>function<｜tool▁sep｜>", "\n```<｜tool▁call▁end｜>"],
        separator: "\n",
        after_name: "\n```json\n",
        ..DEEPSEEK
    },
    DEEPSEEK,
    // LFM2 with a template that asks for JSON.
    CallFormat {
        signs: &[&[LFM_CALLS, r#"{"name": "NAME", "arguments""#]],
        body: CallBody::Json,
        around: ["\n", "\n<|tool_call_end|>"],
        separator: "\n<|tool_call_start|>",
        list: None,
        notation: Notation::Json,
        spelled: false,
        ..LFM
    },
    LFM,
    // Granite 3. The small ones write Hermes's opener, whatever the prompt asks.
    CallFormat {
        signs: &[&[GRANITE_CALLS]],
        openers: &[GRANITE_CALLS, TOOL_CALL],
        markers: &[GRANITE_CALLS],
        list: Some([r" ?\[", "]"]),
        spelled: true,
        ..GENERIC
    },
    // GLM.
    CallFormat {
        signs: &[&[TOOL_CALL, "<arg_key>"]],
        markers: &[TOOL_CALL, TOOL_CALL_END, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
        turn_ends: &["<|observation|>"],
        body: CallBody::Tagged,
        separator: TOOL_CALL,
        tags: &tags::GLM,
        ..HERMES
    },
    // Qwen3-Coder, which sometimes leaves the outer tag out.
    CallFormat {
        signs: &[&[FUNCTION, PARAMETER]],
        openers: &[TOOL_CALL, FUNCTION],
        body: CallBody::Tagged,
        ..HERMES
    },
    HERMES,
    // Llama 3.
    CallFormat {
        signs: &[&[PYTHON_TAG], &[r#"{"name": "NAME", "parameters": {"#]],
        openers: &[PYTHON_TAG],
        markers: &[PYTHON_TAG],
        body: CallBody::BareJson,
        separator: "; ",
        ..HERMES
    },
    // The first templates of LFM2.5 write none of its markers.
    CallFormat { signs: &[&["List of tools: [", "<|im_start|>"]], ..LFM },
];

impl CallFormat {
    /// The openers at which a grammar can take over. Any other is a part of the call itself.
    pub fn outer_openers(&self) -> &'static [&'static str] {
        if self.body == CallBody::Json { self.openers } else { &self.openers[..1] }
    }

    /// Recognises a template's source, or a conversation that it rendered with a call to `function`.
    pub(crate) fn recognise(text: &str, function: &str) -> Option<&'static Self> {
        let has_all =
            |signs: &&[&str]| signs.iter().all(|sign| text.contains(&sign.replace("NAME", function)));
        CALL_FORMATS.iter().find(|format| format.signs.iter().any(has_all))
    }
}
