//! Finds which way up a picture's metadata says that it is.

use image::metadata::Orientation;
use miniz_oxide::inflate::decompress_to_vec_zlib_with_limit;

use super::METADATA_BYTES;

/// EXIF decides. XMP counts only where EXIF is silent, as in Pillow.
pub fn find(exif: Option<&[u8]>, xmp: Option<&[u8]>) -> Option<Orientation> {
    let exif = exif.map(|exif| exif.strip_prefix(b"Exif\0\0").unwrap_or(exif));
    exif.and_then(Orientation::from_exif_chunk).or_else(|| from_xmp(xmp?))
}

fn from_xmp(xmp: &[u8]) -> Option<Orientation> {
    let text = String::from_utf8_lossy(xmp);
    let (_, rest) = text.split_once("tiff:Orientation")?;
    let value = rest.strip_prefix("=\"").or(rest.strip_prefix('>'))?;
    Orientation::from_exif(value.get(..1)?.parse().ok()?)
}

/// Some programs write a PNG's metadata after its pixels, where the decoder does not look.
pub fn of_png(file: &[u8]) -> Option<Orientation> {
    // ImageMagick writes EXIF as text: three lines of heading, and then hexadecimal digits.
    let from_text = || {
        let text = png_text(file, "Raw profile type exif")?;
        hex::decode(Vec::from_iter(text.split(|byte| *byte == b'\n').skip(3).flatten().copied())).ok()
    };
    let exif = png_chunks(file).find(|(kind, _)| kind == b"eXIf").map(|(_, data)| data.to_vec());
    find(
        exif.or_else(|| png_text(file, "exif")).or_else(from_text).as_deref(),
        png_text(file, "XML:com.adobe.xmp").as_deref(),
    )
}

/// The type and the data of each.
fn png_chunks(file: &[u8]) -> impl Iterator<Item = ([u8; 4], &[u8])> {
    let mut rest = file.get(8..).unwrap_or_default();
    std::iter::from_fn(move || {
        let length = u32::from_be_bytes(rest.split_off(..4)?.try_into().ok()?) as usize;
        let chunk = (rest.split_off(..4)?.try_into().ok()?, rest.split_off(..length)?);
        rest.split_off(..4).map(|_checksum| chunk)
    })
}

/// From the first text chunk with this keyword.
fn png_text(file: &[u8], keyword: &str) -> Option<Vec<u8>> {
    let (compressed, text) = png_chunks(file).find_map(|(kind, data)| {
        match (&kind, data.strip_prefix(keyword.as_bytes())?.strip_prefix(b"\0")?) {
            (b"tEXt", text) => Some((false, text)),
            (b"zTXt", [_method, text @ ..]) => Some((true, text)),
            // A language and a translated keyword come first.
            (b"iTXt", [flag, _method, rest @ ..]) => {
                Some((*flag == 1, rest.splitn(3, |byte| *byte == 0).nth(2)?))
            }
            _ => None,
        }
    })?;
    if compressed { decompress_to_vec_zlib_with_limit(text, METADATA_BYTES).ok() } else { Some(text.into()) }
}
