//! Resizes pictures to the same bytes as Pillow.
//!
//! Models were trained and measured on Pillow's output, and another resizer moves their logprobs.
//! So the weights have its 22 fractional bits, and the picture is rounded to 8 bits between passes.

use std::borrow::Cow;
use std::f64::consts::PI;

use image::RgbImage;
use serde::Deserialize;

const FRACTION_BITS: u32 = 22;
const HALF: i32 = 1 << (FRACTION_BITS - 1);

/// A convolution filter, read from Pillow's number for it.
#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(try_from = "u8")]
pub enum Filter {
    Lanczos,
    Bilinear,
    Bicubic,
}

impl TryFrom<u8> for Filter {
    type Error = String;

    fn try_from(number: u8) -> Result<Self, String> {
        match number {
            1 => Ok(Self::Lanczos),
            2 => Ok(Self::Bilinear),
            3 => Ok(Self::Bicubic),
            _ => {
                Err(format!("resample is {number}; 1 (Lanczos), 2 (bilinear) and 3 (bicubic) are supported"))
            }
        }
    }
}

impl Filter {
    fn radius(self) -> f64 {
        match self {
            Self::Bilinear => 1.0,
            Self::Bicubic => 2.0,
            Self::Lanczos => 3.0,
        }
    }

    fn weight(self, distance: f64) -> f64 {
        let x = distance.abs();
        let sinc = |x: f64| if x == 0.0 { 1.0 } else { (x * PI).sin() / (x * PI) };
        match self {
            _ if x >= self.radius() => 0.0,
            Self::Bilinear => 1.0 - x,
            // Keys' cubic with a = -0.5.
            Self::Bicubic if x < 1.0 => (1.5 * x - 2.5) * x * x + 1.0,
            Self::Bicubic => (((x - 5.0) * x + 8.0) * x - 4.0) * -0.5,
            Self::Lanczos => sinc(x) * sinc(x / 3.0),
        }
    }
}

/// The run of input positions that one output position sums.
struct Window {
    first: usize,
    weights: Vec<i32>,
}

fn windows(filter: Filter, from: u32, to: u32) -> impl Iterator<Item = Window> {
    let scale = f64::from(from) / f64::from(to);
    // Shrinking widens the filter, so that every input contributes.
    let filter_scale = scale.max(1.0);
    let (radius, step) = (filter.radius() * filter_scale, 1.0 / filter_scale);
    (0..to).map(move |position| {
        let centre = (f64::from(position) + 0.5) * scale;
        let first = (centre - radius + 0.5) as usize;
        let end = ((centre + radius + 0.5) as usize).min(from as usize);
        let exact: Vec<f64> = (first..end).map(|x| filter.weight((x as f64 - centre + 0.5) * step)).collect();
        let total: f64 = exact.iter().sum();
        let fixed = |weight: &f64| (weight / total * f64::from(1 << FRACTION_BITS)).round() as i32;
        Window { first, weights: exact.iter().map(fixed).collect() }
    })
}

/// Resizes to `width` x `height`, neither of which may be 0.
pub fn resize(picture: &RgbImage, (width, height): (u32, u32), filter: Filter) -> Cow<'_, RgbImage> {
    let rows_lost = i64::from(picture.height()) - i64::from(height);
    let columns_lost = i64::from(picture.width()) - i64::from(width);
    Cow::Owned(match (columns_lost, rows_lost) {
        (0, 0) => return Cow::Borrowed(picture),
        (_, 0) => resize_width(picture, width, filter),
        (0, _) => resize_height(picture, height, filter),
        // The order changes the rounding. This is Pillow 13's, and keeps the intermediate picture small.
        _ if rows_lost > (2 * columns_lost).max(0) => {
            resize_width(&resize_height(picture, height, filter), width, filter)
        }
        _ => resize_height(&resize_width(picture, width, filter), height, filter),
    })
}

fn resize_width(picture: &RgbImage, width: u32, filter: Filter) -> RgbImage {
    let windows: Vec<Window> = windows(filter, picture.width(), width).collect();
    let mut resized = RgbImage::new(width, picture.height());
    let sources = picture.as_chunks::<3>().0.chunks_exact(picture.width() as usize);
    let targets = resized.as_chunks_mut::<3>().0.chunks_exact_mut(width as usize);
    for (source, target) in sources.zip(targets) {
        for (pixel, window) in target.iter_mut().zip(&windows) {
            let mut sums = [HALF; 3];
            for (input, weight) in source[window.first..].iter().zip(&window.weights) {
                for (sum, value) in sums.iter_mut().zip(input) {
                    *sum += i32::from(*value) * weight;
                }
            }
            *pixel = sums.map(to_byte);
        }
    }
    resized
}

fn resize_height(picture: &RgbImage, height: u32, filter: Filter) -> RgbImage {
    let row_bytes = picture.width() as usize * 3;
    let mut resized = RgbImage::new(picture.width(), height);
    let mut sums = vec![0; row_bytes];
    for (target, window) in resized.chunks_exact_mut(row_bytes).zip(windows(filter, picture.height(), height))
    {
        sums.fill(HALF);
        for (source, weight) in picture.chunks_exact(row_bytes).skip(window.first).zip(window.weights) {
            for (sum, value) in sums.iter_mut().zip(source) {
                *sum += i32::from(*value) * weight;
            }
        }
        for (byte, sum) in target.iter_mut().zip(&sums) {
            *byte = to_byte(*sum);
        }
    }
    resized
}

fn to_byte(sum: i32) -> u8 {
    (sum >> FRACTION_BITS).clamp(0, 255) as u8
}
