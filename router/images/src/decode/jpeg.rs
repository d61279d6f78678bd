//! Reads JPEG. It drives the decoder itself, because `image` fills a truncated file with grey.

use zune_jpeg::JpegDecoder;
use zune_jpeg::zune_core::bytestream::ZCursor;
use zune_jpeg::zune_core::colorspace::ColorSpace;
use zune_jpeg::zune_core::options::DecoderOptions;

use super::{Colours, Outcome, Stored, orientation};

fn open(file: &[u8]) -> Outcome<JpegDecoder<ZCursor<&[u8]>>> {
    let options = DecoderOptions::default()
        .set_strict_mode(false)
        .set_max_width(usize::MAX)
        .set_max_height(usize::MAX)
        .jpeg_set_out_colorspace(ColorSpace::RGB);
    let mut decoder = JpegDecoder::new_with_options(ZCursor::new(file), options);
    // This makes an early end an error, while the small faults of real cameras stay tolerated.
    decoder.set_incremental_mode(true);
    decoder.decode_headers()?;
    Ok(decoder)
}

pub fn measure(file: &[u8]) -> Outcome<(u32, u32)> {
    let (width, height) = open(file)?.dimensions().ok_or("it has no frame header")?;
    Ok((width.try_into()?, height.try_into()?))
}

pub fn decode(file: &[u8]) -> Outcome<Stored> {
    let mut decoder = open(file)?;
    let orientation = orientation::find(decoder.exif().map(Vec::as_slice), decoder.xmp().map(Vec::as_slice));
    match decoder.decode() {
        Ok(samples) => Ok(Stored { samples, colours: Colours::Rgb, orientation }),
        Err(error) if error.is_recoverable_eof() => Err("the file is truncated".into()),
        Err(error) => Err(error.into()),
    }
}
