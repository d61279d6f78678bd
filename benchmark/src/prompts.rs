//! Makes up messages that no server has seen, the same way for the same seed.

use std::io::Cursor;
use std::time::Duration;

use anyhow::Result;
use base64::Engine;
use base64::engine::general_purpose::STANDARD;
use image::{ImageFormat, Rgb, RgbImage};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Value, json};

// Common words, each of them one token in the usual vocabularies.
const NOUNS: [&str; 32] = [
    "farmer", "king", "horse", "child", "captain", "queen", "soldier", "bird", "artist", "driver", "wolf",
    "nurse", "student", "pilot", "writer", "dog", "lake", "tower", "church", "field", "road", "ship", "cave",
    "school", "desert", "train", "hill", "city", "farm", "gate", "beach", "library",
];
const ADJECTIVES: [&str; 12] = [
    "old", "young", "tall", "quiet", "happy", "tired", "small", "proud", "clever", "brave", "hungry",
    "gentle",
];
const VERBS: [&str; 10] =
    ["met", "followed", "watched", "helped", "called", "found", "visited", "joined", "passed", "heard"];
/// How many of `NOUNS` are people or animals. They come first, and the rest are places.
const CREATURES: usize = 16;
/// The tokens that `story` adds to its filler words.
pub const REQUEST_TOKENS: usize = 11;

pub fn message(role: &str, content: impl Into<Value>) -> Value {
    json!({"role": role, "content": content.into()})
}

pub struct Prompts(StdRng);

impl Prompts {
    pub fn new(seed: u64) -> Self {
        Self(StdRng::seed_from_u64(seed))
    }

    pub fn words(&mut self, count: usize) -> String {
        (0..count).map(|_| self.pick(&NOUNS)).collect::<Vec<_>>().join(" ")
    }

    /// Filler words, and then a request that keeps a model talking.
    pub fn story(&mut self, filler: usize) -> String {
        format!("{}\nTell a very long story about the {}.", self.words(filler), self.pick(&NOUNS))
    }

    /// A request to repeat a passage, which reads well enough for a small model to comply.
    pub fn copy_task(&mut self, sentences: usize) -> String {
        let (creatures, places) = NOUNS.split_at(CREATURES);
        let mut sentence = || {
            let [adjective, one, verb, other, place] =
                [&ADJECTIVES[..], creatures, &VERBS, creatures, places].map(|words| self.pick(words));
            format!("The {adjective} {one} {verb} a {other} near the {place}.")
        };
        let passage = (0..sentences).map(|_| sentence()).collect::<Vec<_>>().join(" ");
        format!("{passage}\n\nRepeat the text above exactly, word for word.")
    }

    /// The content of a message: new pictures, then the text.
    pub fn with_pictures(&mut self, text: String, pictures: usize, size: (u32, u32)) -> Result<Value> {
        if pictures == 0 {
            return Ok(text.into());
        }
        let part = |url| json!({"type": "image_url", "image_url": {"url": url}});
        let mut parts = (0..pictures).map(|_| self.picture(size).map(part)).collect::<Result<Vec<_>>>()?;
        parts.push(json!({"type": "text", "text": text}));
        Ok(parts.into())
    }

    /// The time to the next of Poisson arrivals at `rate` a second.
    pub fn arrival_gap(&mut self, rate: f64) -> Duration {
        Duration::from_secs_f64((1.0 - self.0.random::<f64>()).ln().abs() / rate)
    }

    /// A data URL of coloured discs.
    fn picture(&mut self, (width, height): (u32, u32)) -> Result<String> {
        let mut picture = RgbImage::from_pixel(width, height, Rgb(self.0.random()));
        for _ in 0..5 {
            let (x, y) = (self.0.random_range(0..width), self.0.random_range(0..height));
            let (radius, colour) = (self.0.random_range(0..=width.min(height) / 3), Rgb(self.0.random()));
            for row in y.saturating_sub(radius)..height.min(y + radius) {
                let reach = (radius.pow(2) - row.abs_diff(y).pow(2)).isqrt();
                for column in x.saturating_sub(reach)..width.min(x + reach) {
                    picture.put_pixel(column, row, colour);
                }
            }
        }
        let mut png = Cursor::new(Vec::new());
        picture.write_to(&mut png, ImageFormat::Png)?;
        Ok(format!("data:image/png;base64,{}", STANDARD.encode(png.into_inner())))
    }

    fn pick(&mut self, words: &[&'static str]) -> &'static str {
        words[self.0.random_range(0..words.len())]
    }
}
