//! Mixers that carry a state of fixed size from token to token.
//!
//! They take one token at a time, so a result does not depend on where a prompt was cut.

mod convolution;
mod scan;
mod states;

pub use convolution::{Convolution, ConvolutionStates};
pub use scan::{Rule, Scan, ScanShape, ScanStates};
pub use states::Span;
