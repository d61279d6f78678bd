//! Reads TIFF. It drives the decoder itself, because `image` refuses palettes, grey with alpha and more.

use std::borrow::Cow;
use std::io::Cursor;

use image::metadata::Orientation;
use tiff::ColorType;
use tiff::decoder::{Decoder, DecodingResult, Limits};
use tiff::tags::Tag;

use super::colour::narrow;
use super::{Colours, Outcome, Stored};

const PHOTOMETRIC_GREY: u8 = 1;
const PHOTOMETRIC_PALETTE: u8 = 3;
const UNSPECIFIED_SAMPLE: u16 = 0;
const ASSOCIATED_ALPHA: u16 = 1;

/// BigTIFF has 64-bit offsets, and a signature of its own.
pub fn is_big(file: &[u8]) -> bool {
    file.starts_with(b"II+\0") || file.starts_with(b"MM\0+")
}

pub fn measure(file: &[u8]) -> Outcome<(u32, u32)> {
    Ok(Decoder::new(Cursor::new(file))?.dimensions()?)
}

pub fn decode(file: &[u8], max_bytes: usize) -> Outcome<Stored> {
    let (file, palette) = take_palette(file)?;
    let mut limits = Limits::default();
    (limits.decoding_buffer_size, limits.intermediate_buffer_size) = (max_bytes, max_bytes);
    let mut decoder = Decoder::new(Cursor::new(&*file))?.with_limits(limits);
    let extra = decoder.find_tag_unsigned_vec::<u16>(Tag::ExtraSamples)?.unwrap_or_default();
    refuse_rare_layouts(&mut decoder, &extra)?;
    let orientation =
        decoder.find_tag_unsigned(Tag::Orientation).ok().flatten().and_then(Orientation::from_exif);
    let (colours, bits) = match decoder.colortype()? {
        ColorType::Gray(bits) => (palette.map_or(Colours::Grey, Colours::Palette), bits),
        ColorType::GrayA(bits) | ColorType::Multiband { bit_depth: bits @ 8.., num_samples: 2 } => {
            (Colours::GreyAlpha, bits)
        }
        ColorType::RGB(bits) => (Colours::Rgb, bits),
        ColorType::RGBA(bits) if extra.first() == Some(&ASSOCIATED_ALPHA) => {
            (Colours::PremultipliedRgba, bits)
        }
        ColorType::RGBA(bits) => (Colours::Rgba, bits),
        ColorType::CMYK(bits) => (Colours::Cmyk, bits),
        ColorType::YCbCr(bits) => (Colours::YCbCr, bits),
        other => return Err(format!("{other:?} pixels are not supported").into()),
    };

    let mut buffer = DecodingResult::U8(Vec::new());
    let layout = decoder.read_image_to_buffer(&mut buffer)?;
    let mut samples = match buffer {
        DecodingResult::U8(packed) if matches!(bits, 1 | 2 | 4) => {
            let spread = if matches!(colours, Colours::Palette(_)) { 1 } else { 255 / ((1 << bits) - 1) };
            unpack(&packed, decoder.dimensions()?.0 as usize, bits.into(), spread)
        }
        DecodingResult::U8(samples) => samples,
        DecodingResult::U16(_) => narrow(buffer.as_buffer(0).as_bytes()),
        DecodingResult::F32(samples) => narrow_floats(&samples),
        _ => return Err(format!("its kind of {bits}-bit sample is not supported").into()),
    };
    if layout.planes > 1 {
        let pixels = samples.len() / layout.planes;
        let planar = &samples;
        samples =
            (0..pixels).flat_map(|at| (0..layout.planes).map(move |n| planar[n * pixels + at])).collect();
    }
    Ok(Stored { samples, colours, orientation })
}

/// The decoder would misread these, or fail on them without a reason.
fn refuse_rare_layouts(decoder: &mut Decoder<Cursor<&[u8]>>, extra: &[u16]) -> Outcome<()> {
    let mut number = |tag, default| decoder.find_tag_unsigned(tag).map(|found| found.unwrap_or(default));
    let samples: u32 = number(Tag::SamplesPerPixel, 1)?;
    let is_planar = samples > 1 && number(Tag::PlanarConfiguration, 1)? == 2;
    let is_tiled = number(Tag::TileWidth, 0)? > 0;
    let is_plain = !is_planar && !is_tiled && number(Tag::Predictor, 1)? == 1;
    let has_spare = extra.len() > 1 || extra.contains(&UNSPECIFIED_SAMPLE);
    let rare = [
        (number(Tag::FillOrder, 1)? != 1, "bits in reverse order (FillOrder 2)"),
        (is_planar && is_tiled, "tiles in separate planes"),
        (has_spare && (samples == 2 || !is_plain), "a channel that is neither colour nor alpha"),
        (samples == 2 && is_planar, "grey and alpha in separate planes"),
        (samples == 2 && number(Tag::PhotometricInterpretation, 1)? == 0, "inverted grey with alpha"),
    ];
    match rare.into_iter().find(|(found, _)| *found) {
        Some((_, layout)) => Err(format!("it has {layout}, which is not supported; save it as PNG").into()),
        None => Ok(()),
    }
}

/// The decoder refuses palettes, so a copy of the file is relabelled as grey and read for its indices.
fn take_palette(file: &[u8]) -> Outcome<(Cow<'_, [u8]>, Option<Palette>)> {
    let mut decoder = Decoder::new(Cursor::new(file))?;
    if decoder.find_tag_unsigned(Tag::PhotometricInterpretation)? != Some(PHOTOMETRIC_PALETTE) {
        return Ok((Cow::Borrowed(file), None));
    }
    // All the reds come first, then the greens, then the blues.
    let map = decoder.get_tag_u16_vec(Tag::ColorMap)?;
    let count = map.len() / 3;
    let palette = (0..count).map(|index| [0, 1, 2].map(|n| (map[n * count + index] >> 8) as u8)).collect();

    let directory = decoder.ifd_pointer().ok_or("it has no directory")?.0 as usize;
    let (count_bytes, entry_bytes, value_at) = if is_big(file) { (8, 20, 12) } else { (2, 12, 8) };
    let tag = Tag::PhotometricInterpretation.to_u16();
    let tag = if file.starts_with(b"II") { tag.to_le_bytes() } else { tag.to_be_bytes() };
    let mut copy = file.to_vec();
    let entries = copy.get_mut(directory + count_bytes..).unwrap_or_default();
    let entry = entries.chunks_exact_mut(entry_bytes).find(|entry| entry.starts_with(&tag));
    let value =
        entry.and_then(|entry| entry[value_at..].iter_mut().find(|byte| **byte == PHOTOMETRIC_PALETTE));
    *value.ok_or("its directory is malformed")? = PHOTOMETRIC_GREY;
    Ok((Cow::Owned(copy), Some(palette)))
}

type Palette = Vec<[u8; 3]>;

/// Gives each sample of a few bits its own byte. Every row starts on a byte.
fn unpack(packed: &[u8], width: usize, bits: usize, spread: u8) -> Vec<u8> {
    let sample = move |row: &[u8], bit: usize| (row[bit / 8] << (bit % 8) >> (8 - bits)) * spread;
    let rows = packed.chunks_exact((width * bits).div_ceil(8));
    rows.flat_map(|row| (0..width).map(move |x| sample(row, x * bits))).collect()
}

/// Editors write white as 1 and Pillow writes it as 255; the brightest sample tells which.
fn narrow_floats(samples: &[f32]) -> Vec<u8> {
    let scale = if samples.iter().any(|sample| *sample > 2.0) { 1.0 } else { 255.0 };
    samples.iter().map(|sample| (sample * scale) as u8).collect()
}
