//! Compares decoding and tiling with what Pillow and transformers gave, and feeds in damaged files.

use std::{fs, io::Cursor, path::Path};

use base64::{Engine, prelude::BASE64_STANDARD};
use clap::{Parser, ValueEnum};
use image::{ImageFormat, RgbImage};
use proptest::{prelude::*, sample::Index, test_runner::RngSeed};
use serde::{Deserialize, de::DeserializeOwned};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use tengen_images::{Detail, ImageError, ImageOptions, ImageRequest, Images, PreparedImage, SetupError};

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: ImageOptions,
}

/// A line of formats.jsonl.
#[derive(Deserialize)]
struct Sample {
    name: String,
    file: String,
    width: u32,
    rgb: String,
}

/// A line of tiles.jsonl.
#[derive(Deserialize)]
struct Tiling {
    config: Value,
    settings: Value,
    detail: String,
    cases: Vec<Tiled>,
}

#[derive(Deserialize)]
struct Tiled {
    width: u32,
    height: u32,
    features: u32,
    sha256: String,
}

fn recorded<T: DeserializeOwned>(name: &str) -> Vec<T> {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../../integration-tests/fixtures/pictures");
    let text = fs::read_to_string(folder.join(name)).unwrap();
    let lines: Vec<T> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!lines.is_empty());
    lines
}

fn load(config: &Value, settings: &Value) -> Result<Images, SetupError> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("config.json"), config.to_string()).unwrap();
    fs::write(folder.path().join("preprocessor_config.json"), settings.to_string()).unwrap();
    let options = Flags::parse_from(["tengen", "--max-image-pixels=13000000"]).options;
    Ok(Images::load(folder.path(), &options)?.unwrap())
}

/// Pads the samples onto tiles of 19 pixels without resizing, so that each difference shows in full.
fn padding_model() -> Images {
    let config = json!({"model_type": "llava_next", "vision_config": {"image_size": 19, "patch_size": 19}});
    load(&config, &json!({"image_grid_pinpoints": [[19, 19]]})).unwrap()
}

fn prepare(images: &Images, file: &[u8], detail: Detail) -> Result<PreparedImage, ImageError> {
    let source = format!("data:image/png;base64,{}", BASE64_STANDARD.encode(file));
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    let prepared = runtime.block_on(images.prepare(vec![ImageRequest { source, detail }]));
    prepared.map(|mut images| images.remove(0)).map_err(|failure| failure.error)
}

fn bmp(width: u32, pixels: Vec<u8>) -> Vec<u8> {
    let picture = RgbImage::from_raw(width, pixels.len() as u32 / 3 / width, pixels).unwrap();
    let mut file = Cursor::new(Vec::new());
    picture.write_to(&mut file, ImageFormat::Bmp).unwrap();
    file.into_inner()
}

/// The picture that make_pictures.py computes.
fn noise(width: u32, height: u32) -> Vec<u8> {
    let byte = |index: u32| {
        let index = index.wrapping_mul(2_654_435_761);
        ((index ^ index >> 15).wrapping_mul(2_246_822_519) >> 24) as u8
    };
    bmp(width, (0..width * height * 3).map(byte).collect())
}

#[test]
fn tiles_have_the_bytes_and_the_feature_counts_of_transformers() {
    for Tiling { config, settings, detail, cases } in recorded("tiles.jsonl") {
        let images = load(&config, &settings).unwrap();
        for Tiled { width, height, features, sha256 } in cases {
            let detail = Detail::from_str(&detail, false).unwrap();
            let image = prepare(&images, &noise(width, height), detail).unwrap();
            let digest: String =
                Sha256::digest(&image.chunk.pixels).iter().map(|b| format!("{b:02x}")).collect();
            assert_eq!((image.chunk.features, digest), (features, sha256), "{width}x{height} {settings}");
            assert_eq!(image.expansion.matches(images.feature_token()).count(), features as usize);
        }
    }
}

#[test]
fn a_square_picture_takes_2928_tokens_of_llava_next() {
    let images = load(&json!({"model_type": "llava_next"}), &json!({})).unwrap();
    let features = |detail| prepare(&images, &noise(400, 400), detail).unwrap().chunk.features;
    assert_eq!((features(Detail::Auto), features(Detail::Low)), (2928, 577));
}

/// For each sample, how the outcome differs from Pillow's.
fn differences(file: &str) -> Vec<(String, Result<u8, ImageError>)> {
    let images = padding_model();
    let compare = |Sample { name, file, width, rgb }| {
        let worst = prepare(&images, &BASE64_STANDARD.decode(file).unwrap(), Detail::Auto).map(|image| {
            if width == 0 {
                return u8::MAX;
            }
            let expected =
                prepare(&images, &bmp(width, BASE64_STANDARD.decode(rgb).unwrap()), Detail::Auto).unwrap();
            let pairs = image.chunk.pixels.iter().zip(&expected.chunk.pixels);
            pairs
                .map(|(ours, theirs)| ours.abs_diff(*theirs))
                .max()
                .unwrap()
                .max((image.hash != expected.hash).into())
        });
        (name, worst)
    };
    recorded(file).into_iter().map(compare).filter(|(_, worst)| !matches!(worst, Ok(0))).collect()
}

#[test]
fn every_kind_of_file_decodes_as_in_pillow() {
    let faults = differences("formats.jsonl");
    assert!(faults.is_empty(), "{faults:#?}");
}

#[test]
fn a_rare_tiff_decodes_as_in_pillow_or_is_refused_with_its_cause() {
    let mut faults = differences("rare.jsonl");
    faults.retain(|(_, outcome)| {
        !outcome.as_ref().is_err_and(|error| error.to_string().contains("not supported"))
    });
    assert!(faults.is_empty(), "{faults:?}");
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    let images = padding_model();
    let mut file = Cursor::new(Vec::new());
    let picture = image::load_from_memory(&noise(64, 64)).unwrap();
    for format in ["png", "jpg", "webp", "gif", "bmp", "tiff"] {
        file.get_mut().clear();
        file.set_position(0);
        picture.write_to(&mut file, ImageFormat::from_extension(format).unwrap()).unwrap();
        let whole = file.get_ref();
        assert!(prepare(&images, whole, Detail::Auto).is_ok());
        let cut = prepare(&images, &whole[..whole.len() * 3 / 4], Detail::Auto);
        assert!(matches!(cut, Err(ImageError::Broken { .. })), "{format}: {:?}", cut.err());
    }
}

#[test]
fn sizes_are_refused_from_the_header_alone() {
    let images = padding_model();
    for (width, height, cause) in
        [(60_000_u32, 60_000_u32, "60000x60000"), (4000, 4000, "--max-image-pixels")]
    {
        let mut file = noise(1, 1);
        file[18..26].copy_from_slice(&[width.to_le_bytes(), height.to_le_bytes()].concat());
        let message = prepare(&images, &file, Detail::Auto).unwrap_err().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

#[test]
fn processor_files_that_cannot_work_are_refused() {
    let (llava, idefics) = (json!({"model_type": "llava_next"}), json!({"model_type": "idefics3"}));
    for (config, settings, cause) in [
        (&llava, json!({"crop_size": 224}), "crop_size"),
        (&llava, json!({"image_grid_pinpoints": [[336, 500]]}), "image_grid_pinpoints"),
        (&llava, json!({"resample": 0}), "resample"),
        (&llava, json!({"image_std": [1, 0, 1]}), "image_std"),
        (&llava, Value::Null, "preprocessor_config.json"),
        (&idefics, json!({"max_image_size": {"longest_edge": 0}}), "max_image_size"),
        (&idefics, json!({"max_image_size": {"longest_edge": 96}}), "scale_factor"),
    ] {
        let message = load(config, &settings).err().unwrap().to_string();
        assert!(message.contains(cause), "{message}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 32, rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default()
    })]

    /// Every sample is damaged in each case. The outcome is a whole chunk or an error, never a hang.
    #[test]
    fn damaged_files_give_tiles_or_an_error(damage in prop::collection::vec(any::<(Index, u8)>(), 1..4)) {
        let images = padding_model();
        for Sample { file, .. } in recorded("formats.jsonl") {
            let mut file = BASE64_STANDARD.decode(file).unwrap();
            for (place, byte) in &damage {
                *place.get_mut(&mut file) = *byte;
            }
            match prepare(&images, &file, Detail::Auto) {
                Ok(image) => prop_assert_eq!(image.chunk.pixels.len(), 2 * 19 * 19 * 3),
                Err(error) => prop_assert!(error.to_string().contains("image")),
            }
        }
    }
}
