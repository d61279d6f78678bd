//! What the pipeline makes of a request.

use std::ops::Range;

#[derive(Debug, Clone, Default, PartialEq, Eq)]
pub struct Prompt {
    /// The rendered text, with images expanded. A BOS that the tokenizer adds is not in it.
    pub text: String,
    pub tokens: Vec<u32>,
    /// The bytes of `text` that each token covers. Empty for a token that the tokenizer adds.
    pub offsets: Vec<Range<usize>>,
    /// In the order of the text. An image that truncation dropped has no slot.
    pub images: Vec<ImageSlot>,
    /// Messages that truncation dropped.
    pub dropped: usize,
    /// Texts and calls that the template left out. The log names them.
    pub omitted: usize,
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ImageSlot {
    /// An index into `Conversation::images` or `Content::images`.
    pub image: usize,
    /// The token positions that take the image's features, in order.
    pub positions: Vec<Range<usize>>,
}
