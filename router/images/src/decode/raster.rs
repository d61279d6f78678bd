//! Reads PNG, WebP, GIF and BMP, which the `image` crate decodes in full.

use std::io::Cursor;

use image::{ColorType, ImageDecoder, ImageFormat, ImageReader, Limits};

use super::colour::narrow;
use super::{Colours, METADATA_BYTES, Outcome, Stored, orientation};

fn open(file: &[u8], format: ImageFormat, max_bytes: usize) -> ImageReader<Cursor<&[u8]>> {
    let mut limits = Limits::default();
    limits.max_alloc = Some(max_bytes as u64);
    let mut reader = ImageReader::with_format(Cursor::new(file), format);
    reader.limits(limits);
    reader
}

pub fn measure(file: &[u8], format: ImageFormat) -> Outcome<(u32, u32)> {
    Ok(open(file, format, file.len() + METADATA_BYTES).into_dimensions()?)
}

pub fn decode(file: &[u8], format: ImageFormat, max_bytes: usize) -> Outcome<Stored> {
    let mut decoder = open(file, format, max_bytes).into_decoder()?;

    // Damaged metadata does not spoil the picture.
    let orientation = match format {
        ImageFormat::Png => orientation::of_png(file),
        _ => {
            let [exif, xmp] =
                [decoder.exif_metadata(), decoder.xmp_metadata()].map(|found| found.ok().flatten());
            orientation::find(exif.as_deref(), xmp.as_deref())
        }
    };

    let colour_type = decoder.color_type();
    let colours = match colour_type {
        ColorType::L8 | ColorType::L16 => Colours::Grey,
        ColorType::La8 | ColorType::La16 => Colours::GreyAlpha,
        ColorType::Rgb8 | ColorType::Rgb16 => Colours::Rgb,
        ColorType::Rgba8 | ColorType::Rgba16 => Colours::Rgba,
        other => return Err(format!("{other:?} pixels are not supported").into()),
    };
    let mut samples = vec![0; usize::try_from(decoder.total_bytes())?];
    decoder.read_image(&mut samples)?;
    if colour_type.bytes_per_pixel() > colour_type.channel_count() {
        samples = narrow(&samples);
    }
    Ok(Stored { samples, colours, orientation })
}
