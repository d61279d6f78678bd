//! The ways in which models write tool calls and reasoning, as tables. A template is recognised by them,
//! and the reply's parser and grammar follow them.

pub(crate) const TOOL_CALL: &str = "<tool_call>";
pub const TOOL_CALL_END: &str = "</tool_call>";
const PYTHON_TAG: &str = "<|python_tag|>";
const TOOL_CALLS: &str = "[TOOL_CALLS]";
pub const CALL_ID: &str = "[CALL_ID]";
pub const ARGS: &str = "[ARGS]";
pub const FUNCTION: &str = "<function=";
pub const FUNCTION_END: &str = "</function>";
pub const PARAMETER: &str = "<parameter=";
pub const PARAMETER_END: &str = "</parameter>";
/// What ends a Qwen3-Coder value. Models now and then forget its own closing tag.
pub const VALUE_ENDS: [&str; 4] = ["\n</parameter>", PARAMETER_END, "\n<parameter=", "\n</function>"];

#[derive(Debug, PartialEq, Eq)]
pub struct CallFormat {
    /// A template uses the format if it has all the texts of one list. `NAME` stands for a called function.
    signs: &'static [&'static [&'static str]],
    /// The text that starts a call, the usual one first.
    pub openers: &'static [&'static str],
    /// The markers that some tokenizer has as special tokens.
    pub markers: &'static [&'static str],
    pub body: CallBody,
    /// The text before and after a call that is written as JSON.
    pub around: [&'static str; 2],
    pub separator: &'static str,
    /// For calls that form one list: a regex for its start, and the text that ends it.
    pub list: Option<[&'static str; 2]>,
    /// Whether `f[ARGS]{…}` is read too, since the family has written both.
    pub reads_named: bool,
    /// Call ids must be nine letters or digits.
    pub(crate) short_ids: bool,
}

/// How one call is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CallBody {
    /// `{"name": "f", "arguments": {…}}`
    Json,
    /// `{"name": "f", "parameters": {…}}`, which needs no opener.
    BareJson,
    /// `f[ARGS]{…}`, with or without `[CALL_ID]…` after the name.
    Named,
    /// `<function=f><parameter=key>value</parameter>…</function>`, or JSON where tags cannot express the schema.
    Tagged,
}

pub(crate) const HERMES: CallFormat = CallFormat {
    signs: &[&[TOOL_CALL]],
    openers: &[TOOL_CALL],
    markers: &[TOOL_CALL, TOOL_CALL_END],
    body: CallBody::Json,
    around: ["\n", "\n</tool_call>"],
    separator: "\n<tool_call>",
    list: None,
    reads_named: false,
    short_ids: false,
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

/// The first whose signs a template has is its format.
pub const CALL_FORMATS: &[CallFormat] = &[
    // Mistral's newer models.
    CallFormat {
        signs: &[&[TOOL_CALLS, ARGS], &["[TOOL_CALLS]NAME"]],
        body: CallBody::Named,
        separator: TOOL_CALLS,
        list: None,
        ..MISTRAL
    },
    MISTRAL,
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
];

impl CallFormat {
    /// Recognises a template's source, or a conversation that it rendered with a call to `function`.
    pub(crate) fn recognise(text: &str, function: &str) -> Option<&'static Self> {
        let has_all =
            |signs: &&[&str]| signs.iter().all(|sign| text.contains(&sign.replace("NAME", function)));
        CALL_FORMATS.iter().find(|format| format.signs.iter().any(has_all))
    }
}

/// The tags around the reasoning that opens a reply.
#[derive(Debug, PartialEq, Eq)]
pub struct ReasoningFormat {
    pub open: &'static str,
    pub close: &'static str,
    /// A template that writes this is for a model that thinks.
    pub(crate) sign: &'static str,
}

/// The first is also looked for in the replies of a model whose template has none.
pub const REASONING_FORMATS: &[ReasoningFormat] =
    &[ReasoningFormat { open: "<think>", close: "</think>", sign: "think>" }];
