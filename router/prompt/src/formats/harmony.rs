//! The markers of gpt-oss, whose reply is a series of messages, each with a header that names its channel:
//! `<|start|>assistant<|channel|>final<|message|>Hello<|return|>`.

pub const START: &str = "<|start|>";
pub const CHANNEL: &str = "<|channel|>";
/// Comes before the type of a message's content, such as `json`.
pub const CONSTRAIN: &str = "<|constrain|>";
pub const MESSAGE: &str = "<|message|>";
/// Ends a message, and not the turn.
pub const END: &str = "<|end|>";
/// Each of these ends the turn.
pub const CALL: &str = "<|call|>";
pub const RETURN: &str = "<|return|>";
pub const MARKERS: &[&str] = &[CHANNEL, START, CONSTRAIN, MESSAGE, END, CALL, RETURN];

/// Comes before a call's function, on either side of the channel.
pub const RECIPIENT: &str = "to=";
pub const NAMESPACE: &str = "functions.";

/// The channels of reasoning, of calls and the text that announces them, and of the answer.
pub const ANALYSIS: &str = "analysis";
pub const COMMENTARY: &str = "commentary";
pub const FINAL: &str = "final";
