//! How many tokens a picture takes, and serving a vision model without its tower.

use std::fs;

use tengen_integration_tests::{copy_model, edit_config};

use super::*;

/// The prompt's tokens that are there for a picture's features.
fn features(server: &Client, url: &str, detail: &str) -> usize {
    let mut body = question(url);
    body["messages"][0]["content"][1]["image_url"]["detail"] = detail.into();
    let listed = server.post("/chat_tokenize", &body).ok()["tokenize_response"].take();
    let listed = listed.as_array().unwrap();
    assert_eq!(answer(server, &body).0, listed.len());
    let names = ["<|image_pad|>", "<image_soft_token>", "<|image|>", "<image>"];
    listed.iter().filter(|token| names.iter().any(|name| token["text"] == *name)).count()
}

#[test]
fn detail_picks_each_models_budget_and_the_flag_caps_it() {
    for (model, cap, uncapped, capped) in [
        ("tiny-qwen3-vl", 50, [24, 112, 112], [24, 40, 40]),
        ("tiny-gemma3-vl", 146, [49, 49, 147], [49, 49, 49]),
        ("tiny-gemma4-vl", 139, [60, 126, 1071], [60, 60, 60]),
        ("tiny-idefics3", 100, [16, 144, 144], [16, 48, 48]),
        ("tiny-llava-llama", 160, [50, 175, 175], [50, 154, 154]),
    ] {
        for (flag, expected) in [(None, uncapped), (Some(format!("--max-image-tokens={cap}")), capped)] {
            let server = Launch::model(fixture(model)).args(&flag).start();
            let counts = ["low", "auto", "high"].map(|detail| features(&server, &picture("broad"), detail));
            assert_eq!(counts, expected, "{model} {flag:?}");
        }
    }
    let log = Launch::model(fixture("tiny-gemma3-vl")).args(["--max-image-tokens=48"]).fails();
    assert!(log.contains("--max-image-tokens") && log.contains("at least 49"), "{log}");
}

#[test]
fn a_prompt_that_pictures_make_too_long_says_how_to_shrink_them() {
    let server = Launch::model(fixture("tiny-qwen3-vl")).args(["--max-input-tokens=100"]).start();
    server
        .post(CHAT, &question(&picture("broad")))
        .refused(400, &["images take 112 tokens", "--max-image-tokens"]);
}

#[test]
fn no_shape_passes_the_cap() {
    for model in ["tiny-qwen2-5-vl", "tiny-gemma4-vl-bidirectional"] {
        let server = Launch::model(fixture(model)).args(["--max-image-tokens=3"]).start();
        for (width, height) in [(1, 1), (200, 1), (1, 200), (9, 1700), (57, 56), (5, 3)] {
            let url = inline(&file(&drawn(3, width, height), ImageFormat::Png));
            assert!((1..=3).contains(&features(&server, &url, "high")), "{model} {width}x{height}");
        }
        let thin = server.post(CHAT, &question(&inline(&file(&drawn(3, 201, 1), ImageFormat::Png))));
        if model.contains("qwen") { thin.refused(400, &["201x1", "200 to 1"]) } else { drop(thin.ok()) }
    }
}

#[test]
fn text_is_served_alike_without_the_tower() {
    let hello = chat(json!("Hello there! ![](a link)"));
    for model in
        ["tiny-qwen2-5-vl", "tiny-qwen3-5-vl", "tiny-gemma3-vl", "tiny-gemma4-vl", "tiny-llava-llama"]
    {
        let expected =
            answer(&Launch::model(fixture(model)).args(["--markdown-images=false"]).start(), &hello);
        let check = |launch: Launch, cause: &str| {
            let server = launch.start();
            assert_eq!(answer(&server, &hello), expected, "{model}");
            server.post(CHAT, &question(&picture("wide"))).refused(400, &["messages[0].content[1]", cause]);
            let shown = server.post("/api/show", &json!({"model": "tgi"})).ok();
            assert!(!shown["capabilities"].as_array().unwrap().contains(&json!("vision")), "{model}");
        };
        check(Launch::model(fixture(model)).args(["--text-only", "--num-shard=1"]), "--text-only");

        // Neither a tower that cannot be read nor its processor's files then matter.
        let copy = copy_model(fixture(model));
        edit_config(&copy, |config| config["vision_config"]["patch_size"] = 0.into());
        Launch::model(copy.path()).fails();
        check(Launch::model(copy.path()).env("TEXT_ONLY", "true"), "does not support images");
        if model != "tiny-llava-llama" {
            fs::remove_file(copy.path().join("processor_config.json")).unwrap();
            _ = fs::remove_file(copy.path().join("preprocessor_config.json"));
            check(Launch::model(copy.path()), "does not support images");
        }
    }
}

#[test]
fn a_checkpoint_whose_tower_was_stripped_serves_text() {
    let copy = copy_model(fixture("tiny-gemma3-vl"));
    let path = copy.path().join("model.safetensors");
    let mut bytes = fs::read(&path).unwrap();
    for at in 0..bytes.len() - 12 {
        if bytes[at..].starts_with(b"vision_tower") {
            bytes[at] = b'x';
        }
    }
    fs::write(path, bytes).unwrap();
    let server = Launch::model(copy.path()).start();
    answer(&server, &chat(json!("Hello there!")));
    server.post(CHAT, &question(&picture("wide"))).refused(400, &["without its vision tower"]);
    assert!(server.log().contains("no weights for its tower"));
}
