//! Turns a picture's file into upright 8-bit RGB. The bytes decide the format.

mod colour;
mod jpeg;
mod orientation;
mod raster;
mod tiff;

use image::metadata::Orientation;
use image::{DynamicImage, ImageFormat, RgbImage};

use self::colour::Colours;
use crate::ImageError;
use crate::error::MAX_SIDE;

/// What a decoder may allocate beyond the file and its pixels. A PNG's colour profile is compressed.
const METADATA_BYTES: usize = 16 << 20;

/// Decoders differ in their error types, and only the text is wanted.
type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

/// Interleaved 8-bit samples, as a file stores them.
struct Stored {
    samples: Vec<u8>,
    colours: Colours,
    orientation: Option<Orientation>,
}

/// The file's format and its name, if it is one of those accepted.
fn format_of(file: &[u8]) -> Result<(ImageFormat, &'static str), ImageError> {
    let found = match image::guess_format(file) {
        _ if file.is_empty() => return Err(ImageError::Empty),
        _ if tiff::is_big(file) => return Ok((ImageFormat::Tiff, "TIFF")),
        Ok(format @ ImageFormat::Tiff) => return Ok((format, "TIFF")),
        Ok(format @ ImageFormat::Jpeg) => return Ok((format, "JPEG")),
        Ok(format @ ImageFormat::Png) => return Ok((format, "PNG")),
        Ok(format @ ImageFormat::WebP) => return Ok((format, "WebP")),
        Ok(format @ ImageFormat::Gif) => return Ok((format, "GIF")),
        Ok(format @ ImageFormat::Bmp) => return Ok((format, "BMP")),
        Ok(ImageFormat::Avif) => "AVIF",
        _ if matches!(file.get(4..12), Some(b"ftypheic" | b"ftypheix" | b"ftypmif1")) => "HEIC",
        _ if file.starts_with(b"%PDF") => "a PDF document",
        _ if file.trim_ascii_start().starts_with(b"<") => "an HTML page or an SVG drawing",
        _ => "in no known format",
    };
    Err(ImageError::Format { found })
}

/// Reads a picture's width and height from its header alone, and refuses more than `max` pixels.
pub fn measure(file: &[u8], max: u32) -> Result<(u32, u32), ImageError> {
    let (format, name) = format_of(file)?;
    let size = match format {
        ImageFormat::Jpeg => jpeg::measure(file),
        ImageFormat::Tiff => tiff::measure(file),
        _ => raster::measure(file, format),
    };
    let (width, height) = size.map_err(|cause| ImageError::broken(name, cause))?;
    match width.checked_mul(height) {
        Some(0) => Err(ImageError::broken(name, "it has no pixels")),
        Some(pixels) if pixels <= max && width.max(height) <= MAX_SIDE => Ok((width, height)),
        Some(pixels) if pixels <= max => Err(ImageError::TooLong { width, height }),
        _ => Err(ImageError::TooManyPixels { width, height, max }),
    }
}

/// Decodes the first frame or page.
pub fn decode(file: &[u8], max_pixels: u32) -> Result<RgbImage, ImageError> {
    let (width, height) = measure(file, max_pixels)?;
    let (format, name) = format_of(file)?;
    // The widest pixel has four 32-bit samples.
    let max_bytes = width as usize * height as usize * 16 + file.len() + METADATA_BYTES;
    let stored = match format {
        ImageFormat::Jpeg => jpeg::decode(file),
        ImageFormat::Tiff => tiff::decode(file, max_bytes),
        _ => raster::decode(file, format, max_bytes),
    };
    let Stored { samples, colours, orientation } = stored.map_err(|cause| ImageError::broken(name, cause))?;
    let picture = RgbImage::from_raw(width, height, colours.to_rgb(samples))
        .filter(|picture| picture.as_raw().len() == width as usize * height as usize * 3)
        .ok_or_else(|| ImageError::broken(name, "its pixels do not match its header"))?;
    let mut picture = DynamicImage::ImageRgb8(picture);
    picture.apply_orientation(orientation.unwrap_or(Orientation::NoTransforms));
    Ok(picture.into_rgb8())
}
