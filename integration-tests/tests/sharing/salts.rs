//! `cache_salt` and `--isolate-callers` decide who shares cached work, and change no answer.

use serde_json::{Value, json};
use tengen_integration_tests::{Launch, Server, data_url, fixture};

use crate::{CHAT, COMPLETIONS, chat, metric, post_as, tiny};

const HITS: &str = "tengen_prefix_cache_hit_tokens_total";

/// Whether the request found any of its prompt in the cache.
fn hits(server: &Server, key: &str, path: &str, body: &Value) -> bool {
    let before = metric(server, HITS);
    post_as(server, key, path, body).ok();
    metric(server, HITS) > before
}

fn long_text() -> String {
    "The river turns north. ".repeat(10)
}

#[test]
fn only_requests_of_one_salt_share_a_prefix_in_every_dialect() {
    let (server, text) = (tiny().start(), long_text());
    let requests = [
        (CHAT, json!({"messages": [{"role": "user", "content": text}], "max_tokens": 1})),
        (COMPLETIONS, json!({"prompt": format!("1 {text}"), "max_tokens": 1})),
        ("/generate", json!({"inputs": format!("2 {text}"), "parameters": {"max_new_tokens": 1}})),
        (
            "/api/generate",
            json!({"prompt": format!("3 {text}"), "stream": false, "options": {"num_predict": 1}}),
        ),
    ];
    for (path, mut body) in requests {
        let found = [None, Some("a"), Some("b"), Some("a"), None].map(|salt| {
            body["cache_salt"] = json!(salt);
            hits(&server, "", path, &body)
        });
        assert_eq!(found, [false, false, false, true, true], "{path}");
    }

    let answer =
        |salt| server.post(CHAT, &chat(json!({"cache_salt": salt, "max_tokens": 9, "logprobs": true})));
    assert_eq!(answer(json!("a")).ok()["choices"], answer(json!(null)).ok()["choices"]);
    for bad in [json!(""), json!("x".repeat(1025)), json!(7)] {
        answer(bad).refused(400, &["cache_salt"]);
    }
}

#[test]
fn isolated_callers_share_nothing_even_with_one_salt() {
    for isolated in [false, true] {
        let server =
            tiny().args(["--api-key=a", "--api-key=b"]).env("ISOLATE_CALLERS", isolated.to_string()).start();
        for salt in [None, Some("same")] {
            let body = json!({"prompt": long_text(), "max_tokens": 1, "cache_salt": salt});
            let found = ["a", "b", "b"].map(|key| hits(&server, key, COMPLETIONS, &body));
            assert_eq!(found, [false, !isolated, true]);
        }
    }
}

#[test]
fn a_salt_separates_encoded_images_and_grammars_too() {
    let server = Launch::model(fixture("tiny-smolvlm")).start();
    let content =
        json!([{"type": "image_url", "image_url": {"url": data_url(fixture("pictures/square.png"))}}]);
    let format = json!({"type": "regex", "value": "[a-z]+"});
    let counts = ["a", "a", "b"].map(|salt| {
        let messages = json!([{"role": "user", "content": content}]);
        server
            .post(CHAT, &chat(json!({"messages": messages, "response_format": format, "cache_salt": salt})))
            .ok();
        ["tengen_images_encoded_total", "tengen_grammar_compiles_total"].map(|series| metric(&server, series))
    });
    assert_eq!(counts, [[1, 1], [1, 1], [2, 2]]);
}
