//! Turns the address or the base64 of a picture into resized pixels, a content hash and placeholder text.
//!
//! It knows nothing of messages, tokens or shards.

mod address;
mod decode;
mod error;
mod fetch;
mod images;
mod memory;
mod options;
mod processor;
mod resample;
mod source;

pub use address::AllowedHost;
pub use error::{ImageError, ImageFailure, SetupError};
pub use images::{ImageRequest, Images};
pub use options::{Detail, ImageOptions};
pub use processor::PreparedImage;
