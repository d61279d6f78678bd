//! The tags of calls that give each argument tags of its own.

pub const TOOL_CALL: &str = "<tool_call>";
pub const TOOL_CALL_END: &str = "</tool_call>";
pub const FUNCTION: &str = "<function=";
pub const FUNCTION_END: &str = "</function>";
pub const PARAMETER: &str = "<parameter=";
pub const PARAMETER_END: &str = "</parameter>";
/// What ends a Qwen3-Coder value. Models now and then forget its own closing tag.
pub const VALUE_ENDS: [&str; 4] = ["\n</parameter>", PARAMETER_END, "\n<parameter=", "\n</function>"];

#[derive(Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Tags {
    /// Around the function's name. `None` if it stands bare, up to a line break or the next tag.
    pub name: Option<[&'static str; 2]>,
    pub key: [&'static str; 2],
    /// Around a value. The first is empty if the value follows the key's tag.
    pub value: [&'static str; 2],
    /// Whatever may end a value, the usual one first.
    pub value_ends: &'static [&'static str],
    /// What follows the last argument.
    pub end: &'static str,
    /// A value has a line break on either side, which is no part of it.
    pub padded: bool,
}

pub(super) const QWEN_CODER: Tags = Tags {
    name: Some([FUNCTION, ">"]),
    key: [PARAMETER, ">"],
    value: ["", PARAMETER_END],
    value_ends: &VALUE_ENDS,
    end: FUNCTION_END,
    padded: true,
};

/// GLM 4.5 puts line breaks between the tags, and 4.7 does not.
pub(super) const GLM: Tags = Tags {
    name: None,
    key: ["<arg_key>", "</arg_key>"],
    value: ["<arg_value>", "</arg_value>"],
    value_ends: &["</arg_value>"],
    end: TOOL_CALL_END,
    padded: false,
};
