//! Why a picture, or a model's processor files, cannot be used.

use std::fmt::Display;

use thiserror::Error;

/// The longest side. Resizing takes time and memory for each position along one, however thin.
pub const MAX_SIDE: u32 = 1_000_000;

/// What is wrong with one picture. All but [`ImageError::Busy`] are the client's to fix.
#[derive(Debug, Error)]
pub enum ImageError {
    #[error("the request has {got} images; the limit is {max} (--max-images)")]
    TooMany { got: usize, max: usize },
    #[error("the image is empty")]
    Empty,
    #[error("the image is not an http or https URL, a data URL or base64; the server opens no files")]
    NotASource,
    #[error("image URLs must be http, https or data, not {0}")]
    Scheme(String),
    #[error("the image URL is not valid: {0}")]
    Url(#[from] url::ParseError),
    #[error("the data URL has no comma; write data:image/png;base64,DATA")]
    DataUrl,
    #[error("the image is not valid base64: {0}")]
    Base64(String),
    #[error("the image host {host} is not allowed: it is {kind} address and not in --allow-image-hosts")]
    Refused { host: String, kind: &'static str },
    #[error("cannot fetch the image from {host}: {cause}")]
    Fetch { host: String, cause: String },
    #[error("fetching the image from {host} timed out after {seconds} s (--image-fetch-timeout)")]
    Timeout { host: String, seconds: u32 },
    #[error("the image is too large: the limit is {max} bytes (--max-image-fetch-size)")]
    TooManyBytes { max: usize },
    #[error("the image is too large: {width}x{height} pixels, and the limit is {max} (--max-image-pixels)")]
    TooManyPixels { width: u32, height: u32, max: u32 },
    #[error("the image is too large: {width}x{height} pixels, and the limit for a side is {MAX_SIDE}")]
    TooLong { width: u32, height: u32 },
    #[error("the image is too thin: {width}x{height} pixels, and this model's limit is {max} to 1")]
    TooThin { width: u32, height: u32, max: u32 },
    #[error("the image is {found}; the accepted formats are PNG, JPEG, WebP, GIF, BMP and TIFF")]
    Format { found: &'static str },
    #[error("cannot decode the {format} image: {cause}")]
    Broken { format: &'static str, cause: String },
    #[error("too many images are waiting to be encoded; try again shortly")]
    Busy,
}

impl ImageError {
    pub(crate) fn broken(format: &'static str, cause: impl Display) -> Self {
        Self::Broken { format, cause: cause.to_string().trim().to_owned() }
    }
}

/// The picture that a request fails on.
#[derive(Debug, Error)]
#[error("image {index}: {error}")]
pub struct ImageFailure {
    /// Its place among the request's images.
    pub index: usize,
    pub error: ImageError,
}

/// A model file that does not describe a usable image processor.
#[derive(Debug, Error)]
#[error(transparent)]
pub struct SetupError(pub(crate) tengen_model::FileError);
