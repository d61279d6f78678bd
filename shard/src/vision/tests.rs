//! Drives the image slots with requests that a correct router would never send.

use std::path::Path;

use tengen_model::ModelFolder;

use super::*;
use crate::collective::Collective;
use crate::ops::tuned::Tuned;
use crate::weights;

const HIDDEN: usize = 64;

/// tiny-llava-llama: tiles of 56 pixels and 7 x 7 patches, through two of its three layers.
fn load() -> (Compute, Vision) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../integration-tests/fixtures/tiny-llava-llama");
    let json = ModelFolder(&folder).config().unwrap();
    let config = VisionConfig::parse(&json).unwrap().unwrap();
    let checkpoint = weights::open(ModelFolder(&folder), &crate::config::tests::parse(json)).unwrap();
    let (ops, held) = (Tuned::new(1), Default::default());
    let loader = Loader { checkpoint: &checkpoint, ops: &ops, element: None, budget: None, held: &held };
    let vision = Vision::load(&loader, config, HIDDEN, Split { rank: 0, world_size: 1 }).unwrap();
    (Compute { ops: Box::new(ops), collective: Collective::new(0, 1, None).unwrap() }, vision)
}

/// An overview and two tiles side by side, with no padding.
fn chunk() -> ImageChunk {
    ImageChunk {
        pixels: (0..3 * 56 * 56 * 3).map(|index: u32| (index % 251) as u8).collect(),
        tile_size: 56,
        grid_rows: 1,
        grid_columns: 2,
        height: 100,
        width: 200,
        features: 49 + 7 * 15,
        scale: vec![0.01; 3],
        shift: vec![-1.0; 3],
    }
}

fn request(image_slot: u32, image: Option<ImageChunk>, pieces: u32) -> Encode {
    Encode { release: Vec::new(), image_slot, image, pieces }
}

fn span(image_slot: u32, first_feature: u32) -> ImageSpan {
    ImageSpan { image_slot, offset: 0, first_feature, length: chunk().features }
}

#[test]
fn pausing_after_every_piece_changes_no_bit() {
    let (compute, mut vision) = load();
    assert_eq!(vision.encode(&compute, request(0, Some(chunk()), 0)).unwrap().pieces_left, 12);
    for left in (0..12).rev() {
        assert!(vision.features(&span(0, 0)).is_err());
        assert_eq!(vision.encode(&compute, request(0, None, 1)).unwrap().pieces_left, left);
        assert_eq!(vision.encode(&compute, request(1, Some(chunk()), u32::MAX)).unwrap(), Encoded::default());
    }
    let [paused, whole] =
        [0, 1].map(|slot| vision.features(&span(slot, 0)).unwrap().to_vec2::<f32>().unwrap());
    assert_eq!(paused, whole);

    assert!(vision.features(&span(0, 1)).is_err());
    assert!(vision.check(&request(2, None, 1)).is_err());
    assert!(vision.check(&Encode { release: vec![0], ..request(0, None, 1) }).is_err());
    vision.encode(&compute, Encode { release: vec![0], ..request(1, None, 1) }).unwrap();
    assert!(vision.features(&span(0, 0)).is_err() && vision.features(&span(1, 0)).is_ok());
}

#[test]
fn a_bad_chunk_fails_alone() {
    let (compute, mut vision) = load();
    vision.encode(&compute, request(0, Some(chunk()), 5)).unwrap();
    for (bad, cause) in [
        (ImageChunk { features: 155, ..chunk() }, "expects 155 features, but the image has 154"),
        (ImageChunk { height: 1, ..chunk() }, "expects 154 features"),
        (ImageChunk { width: 0, ..chunk() }, "side of 0"),
        (ImageChunk { tile_size: 0, ..chunk() }, "tiles of 0 pixels"),
        (ImageChunk { grid_rows: u32::MAX, grid_columns: u32::MAX, ..chunk() }, "bytes of pixels"),
        (ImageChunk { pixels: chunk().pixels.slice(1..), ..chunk() }, "bytes of pixels"),
        (ImageChunk { scale: vec![1.0, f32::NAN, 1.0], ..chunk() }, "finite"),
        (ImageChunk { shift: Vec::new(), ..chunk() }, "finite"),
    ] {
        let error = vision.encode(&compute, request(1, Some(bad), u32::MAX)).unwrap().error;
        assert!(error.contains(cause), "{error}");
        assert!(vision.check(&request(1, None, 1)).is_err());
    }
    assert_eq!(vision.encode(&compute, request(0, None, 7)).unwrap(), Encoded::default());
    assert_eq!(vision.features(&span(0, 0)).unwrap().dims(), [154, HIDDEN]);
}
