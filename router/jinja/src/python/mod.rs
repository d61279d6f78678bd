//! What Python does with values: operators, attributes, methods and formatting.

pub(super) mod access;
mod braces;
pub(super) mod json;
pub(super) mod markup;
pub(super) mod methods;
pub(super) mod operators;
pub(super) mod percent;
mod spec;
pub(super) mod strftime;
pub(super) mod strings;
