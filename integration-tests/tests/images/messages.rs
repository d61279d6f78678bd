//! The ways in which a request carries a picture, and the ways in which that goes wrong.

use base64::prelude::BASE64_URL_SAFE_NO_PAD;
use image::{ExtendedColorType, ImageEncoder, codecs::png::PngEncoder, imageops};
use tengen_integration_tests::copy_model;

use super::*;

#[test]
fn a_stream_says_what_the_whole_reply_says() {
    let mut body = json!({"model": "tgi", "max_tokens": 20, "seed": 42});
    body["messages"] = question(&picture("wide"))["messages"].take();
    let whole = SERVER.post(CHAT, &body).ok();
    assert_eq!(whole["usage"]["completion_tokens"], 20);
    body["stream"] = true.into();
    let delta = |event: Value| event["choices"][0]["delta"]["content"].as_str().map(str::to_owned);
    let streamed: String = SERVER.stream(CHAT, &body).filter_map(delta).collect();
    assert_eq!(streamed, whole["choices"][0]["message"]["content"]);
}

#[test]
fn markdown_is_an_image_in_a_plain_string_only() {
    let markdown = format!("Whats in this image?![]({})", picture("tall"));
    assert_eq!(answer(&SERVER, &chat(json!(markdown))), answer(&SERVER, &question(&picture("tall"))));
    // As an image, this would be refused.
    let broken = "![](data:,broken)";
    SERVER.post(CHAT, &chat(json!(broken))).refused(400, &["messages[0].content"]);
    answer(&SERVER, &chat(json!([text(broken)])));
}

#[test]
fn every_dialect_shows_the_model_the_picture() {
    let url = picture("wide");
    let (tokens, choices) = answer(&SERVER, &chat(json!([image(&url), text("Describe.")])));
    let expected = &choices[0]["message"]["content"];

    let message = json!({"role": "user", "content": "Describe.", "images": [url.split_once(',').unwrap().1]});
    let options = json!({"temperature": 0, "num_predict": 6, "repeat_penalty": 1});
    let ollama = json!({"model": "tgi", "messages": [message], "stream": false, "options": options});
    let reply = SERVER.post("/api/chat", &ollama).ok();
    assert_eq!(&reply["message"]["content"], expected);

    let inputs = format!("<s>User: ![]({url})Describe.<end_of_utterance>\nAssistant:");
    let tgi = json!({"inputs": inputs, "parameters": {"max_new_tokens": 6}});
    assert_eq!(&SERVER.post("/generate", &tgi).ok()["generated_text"], expected);
    let listed = SERVER.post("/tokenize", &json!({"inputs": inputs})).ok();
    assert_eq!(listed.as_array().unwrap().len(), tokens);
}

#[test]
fn a_prompt_without_a_template_gets_the_tokens_that_frame_a_picture() {
    for model in ["tiny-qwen3-vl", "tiny-gemma3-vl", "tiny-gemma4-vl"] {
        let (server, url) = (Launch::model(fixture(model)).start(), picture("wide"));
        let (tokens, choices) = answer(&server, &chat(json!([image(&url), text("Describe.")])));
        let inputs = format!("<|im_start|>user\n![]({url})Describe.<|im_end|>\n<|im_start|>assistant\n");
        let tgi = json!({"inputs": inputs, "parameters": {"max_new_tokens": 6}});
        assert_eq!(server.post("/generate", &tgi).ok()["generated_text"], choices[0]["message"]["content"]);
        assert_eq!(
            server.post("/tokenize", &json!({"inputs": inputs})).ok().as_array().unwrap().len(),
            tokens
        );

        for (kind, chunk) in [
            ("video", json!({"type": "video_url", "video_url": {"url": url}})),
            ("audio", json!({"type": "input_audio", "input_audio": {"data": "", "format": "wav"}})),
        ] {
            server.post(CHAT, &chat(json!([chunk]))).refused(400, &[kind, "not supported"]);
        }
    }
}

#[track_caller]
fn check_tool_results(server: &Client) {
    let with = |name| {
        let call =
            json!({"id": "call_1", "type": "function", "function": {"name": "look", "arguments": "{}"}});
        let mut body = chat(json!("Look."));
        body["messages"].as_array_mut().unwrap().extend([
            json!({"role": "assistant", "tool_calls": [call]}),
            json!({"role": "tool", "tool_call_id": "call_1", "content": [text("Done."), image(&picture(name))]}),
        ]);
        answer(server, &body)
    };
    assert_ne!(with("wide").1, with("square").1);
}

#[test]
fn a_tool_result_may_be_a_picture() {
    check_tool_results(&SERVER);
    // Templates show a result's picture, print its content whole, keep only its text, or refuse its role.
    let results = [
        "{{ show(m.content) }}",
        "{{ m.content }}",
        "{{ m.content if m.content is string else m.content | map(attribute='text', default='') | join }}",
        "{{ raise_exception('no tools') }}",
    ];
    for (model, marker) in [("tiny-qwen3-vl", "<|image_pad|>"), ("tiny-gemma3-vl", "<start_of_image>")] {
        for result in results {
            let template = format!(
                "{{% macro show(content) %}}{{% if content is string %}}{{{{ content }}}}{{% else %}}\
                 {{% for c in content %}}{{{{ '{marker}' if c.type == 'image' else c.text }}}}{{% endfor %}}\
                 {{% endif %}}{{% endmacro %}}{{% for m in messages %}}{{{{ m.role }}}}: \
                 {{% if m.role == 'tool' %}}{result}{{% else %}}{{{{ show(m.content) }}}}{{% endif %}}\
                 {{% for call in m.tool_calls %}}<tool_call>{{{{ call.function | tojson }}}}</tool_call>{{% endfor %}}\
                 {{% endfor %}}"
            );
            let copy = copy_model(fixture(model));
            std::fs::write(copy.path().join("chat_template.jinja"), template).unwrap();
            check_tool_results(&Launch::model(copy.path()).start());
        }
    }
}

#[test]
fn spelling_the_marker_captures_no_picture() {
    let ask = |words| answer(&SERVER, &chat(json!([text(words), image(&picture("wide"))]))).0;
    assert_eq!(ask("<image>").as_u64(), ask("[image]").as_u64());
}

#[test]
fn the_format_and_the_spelling_make_no_difference() {
    let picture = drawn(1, 37, 61);
    let expected = answer(&SERVER, &question(&inline(&file(&picture, ImageFormat::Png))));
    for format in [ImageFormat::WebP, ImageFormat::Bmp, ImageFormat::Tiff] {
        let encoded = BASE64_URL_SAFE_NO_PAD.encode(file(&picture, format));
        let lines: Vec<_> = encoded.as_bytes().chunks(76).map(String::from_utf8_lossy).collect();
        let url = format!("data:image/jpeg;base64,{}", lines.join("\r\n"));
        assert_eq!(answer(&SERVER, &question(&url)), expected, "{format:?}");
    }
}

#[test]
fn a_photo_is_turned_upright_before_it_is_measured() {
    let upright = drawn(2, 30, 90);
    // Orientation 5 is a mirror image on its side.
    let stored = imageops::flip_horizontal(&imageops::rotate90(&upright));
    let mut photo = Vec::new();
    let mut encoder = PngEncoder::new(&mut photo);
    encoder
        .set_exif_metadata(b"II*\0\x08\0\0\0\x01\0\x12\x01\x03\0\x01\0\0\0\x05\0\0\0\0\0\0\0".into())
        .unwrap();
    encoder.write_image(&stored, 90, 30, ExtendedColorType::Rgb8).unwrap();
    let expected = answer(&SERVER, &question(&inline(&file(&upright, ImageFormat::Png))));
    assert_eq!(answer(&SERVER, &question(&inline(&photo))), expected);
}

#[test]
fn router_and_shard_agree_on_unusual_shapes() {
    let llava = Launch::model(fixture("tiny-llava-llama")).start();
    for (width, height) in [(1, 1), (2000, 1), (1, 2000), (3, 700), (57, 56), (111, 167)] {
        let body = question(&inline(&file(&drawn(3, width, height), ImageFormat::Png)));
        for server in [&llava, &SERVER] {
            assert_eq!(server.post(CHAT, &body).ok()["usage"]["completion_tokens"], 6);
        }
    }
}

#[test]
fn twelve_uncompressed_megapixels_fit_the_default_limits() {
    let mut photo = file(&drawn(0, 1, 1), ImageFormat::Bmp);
    photo[18..26].copy_from_slice(&[4032_u32.to_le_bytes(), 3024_u32.to_le_bytes()].concat());
    photo.resize(54 + 4032 * 3024 * 3, 128);
    assert_eq!(SERVER.post(CHAT, &question(&inline(&photo))).ok()["usage"]["completion_tokens"], 6);
}

#[test]
fn detail_picks_the_tiles_and_the_flag_sets_the_default() {
    // An overview is 49 features. A square adds 14 rows of 14 and a newline; one tile adds one newline.
    let low = Launch::model(fixture("tiny-llava-llama")).args(["--image-detail=low"]).start();
    let tokens = |detail: Value| {
        let mut body = question(&picture("square"));
        body["messages"][0]["content"][1]["image_url"]["detail"] = detail;
        answer(&low, &body).0.as_u64().unwrap()
    };
    let one_tile = tokens(json!("low"));
    assert_eq!([Value::Null, json!("auto"), json!("high")].map(tokens), [one_tile, one_tile, one_tile + 209]);
}

#[test]
fn a_bad_picture_is_refused_by_its_place_and_cause() {
    let good = file(&drawn(4, 40, 40), ImageFormat::Png);
    let mut huge = file(&drawn(4, 1, 1), ImageFormat::Bmp);
    huge[18..26].copy_from_slice(&[20_000_u32.to_le_bytes(); 2].concat());
    for (url, cause) in [
        (inline(&good[..good.len() / 2]), "cannot decode the PNG"),
        (inline(b"\0\0\0\x18ftypheic"), "HEIC; the accepted formats are PNG, JPEG, WebP, GIF, BMP and TIFF"),
        (inline(&huge), "20000x20000"),
        (inline(b""), "empty"),
        ("data:image/png;base64,@@@@".into(), "base64"),
        (format!("file://{}", fixture("pictures/wide.png").display()), "not file"),
    ] {
        let mut body = chat(json!([image(&inline(&good)), text("and"), image(&url)]));
        for stream in [false, true] {
            body["stream"] = stream.into();
            SERVER.post(CHAT, &body).refused(400, &["messages[0].content[2]", cause]);
        }
    }
    let many = vec![image(&inline(&good)); 33];
    SERVER.post(CHAT, &chat(many.into())).refused(400, &["content[32]", "33 images", "--max-images"]);
}

#[test]
fn a_text_only_model_refuses_pictures() {
    let server = Launch::model(fixture("tiny-llama")).start();
    server.post(CHAT, &question(&picture("wide"))).refused(400, &["messages[0].content[1]", "image"]);
}
