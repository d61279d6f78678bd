//! Released names of items that now have others.

pub use crate::{LayoutPolicy as Dialect, VisionSupport as Sight};

#[expect(non_upper_case_globals, reason = "they stand for variants")]
impl Dialect {
    pub const OpenAi: Self = Self::AsSent;
    pub const Ollama: Self = Self::Merged;
}
