//! Several keys, the file that holds them, and the names that they give to callers.

use std::{fs, os::unix::fs::symlink};

use serde_json::json;
use tempfile::TempDir;
use tengen_integration_tests::{Launch, PATIENCE, Server, wait_for};

use crate::{CHAT, chat, post_as, tiny, wait_for_metric};

/// A folder that changes as a mounted Kubernetes Secret does: a link is swapped behind the file's own link.
struct Secret(TempDir);

impl Secret {
    fn new(text: impl AsRef<[u8]>) -> Self {
        let secret = Self(TempDir::new().unwrap());
        secret.rotate(text);
        symlink("..data/keys", secret.0.path().join("keys")).unwrap();
        secret
    }

    fn rotate(&self, text: impl AsRef<[u8]>) {
        let (version, link) = (TempDir::new_in(&self.0).unwrap().keep(), self.0.path().join("..next"));
        fs::write(version.join("keys"), text).unwrap();
        symlink(version, &link).unwrap();
        fs::rename(link, self.0.path().join("..data")).unwrap();
    }

    fn launch(&self) -> Launch {
        tiny().env("API_KEYS_FILE", self.0.path().join("keys"))
    }
}

fn status(server: &Server, key: &str) -> u16 {
    post_as(server, key, CHAT, &chat(json!({}))).status
}

#[test]
fn every_key_is_a_caller_whose_name_labels_the_log_and_the_counters() {
    let secret = Secret::new("search:hidden-1\nSupport team:hidden:2\nsearch:hidden-3\n");
    let server = secret.launch().args(["--api-key", "hidden,4", "--api-key", "hidden-5"]).start();
    for (key, tokens) in
        [("hidden-1", 1), ("hidden:2", 2), ("hidden-3", 4), ("hidden,4", 8), ("hidden-5", 16)]
    {
        post_as(&server, key, CHAT, &chat(json!({"max_tokens": tokens, "ignore_eos": true}))).ok();
    }
    assert_eq!(["search", "search:hidden-1", "hidden", ""].map(|key| status(&server, key)), [401; 4]);

    for (name, tokens) in [("search", 5), ("Support team", 2), ("key-1", 8), ("key-2", 16)] {
        let label = format!("caller=\"{name}\"");
        wait_for_metric(&server, &format!("tengen_caller_generated_tokens_total{{{label}}}"), tokens);
        assert!(server.metric(&format!("tengen_caller_prompt_tokens_total{{{label}}}")) > Some(0.0));
        server.wait_for_log(&label);
    }
    assert!(!(server.log() + &server.get("/metrics").text).contains("hidden"));
}

#[test]
fn a_secret_rotates_with_no_restart_and_a_bad_one_locks_nobody_out() {
    let secret = Secret::new("a:old\n");
    let server = secret.launch().start();
    let becomes =
        |key, expected| wait_for(key, PATIENCE, || (status(&server, key) == expected).then_some(()));
    assert_eq!([status(&server, "old"), status(&server, "new")], [200, 401]);

    secret.rotate("a:new\n");
    becomes("new", 200);
    assert_eq!(status(&server, "old"), 401);

    secret.rotate("a:newer\nhidden\n");
    assert!(server.wait_for_log("Keeping the earlier keys").contains("line 2"));
    assert_eq!([status(&server, "new"), status(&server, "newer")], [200, 401]);

    secret.rotate("# Nobody.\n");
    becomes("new", 401);
    assert_eq!(status(&server, ""), 401);
    assert!(!server.log().contains("hidden"));
}

#[test]
fn a_file_as_an_editor_saves_it_gives_the_same_keys() {
    let secret = Secret::new("\u{feff}a:one\r\n\r\n# A comment\r\n  b : two \t\r\nc:three");
    let server = secret.launch().start();
    assert_eq!(["one", "two", "three", "ONE"].map(|key| status(&server, key)), [200, 200, 200, 401]);
    server.wait_for_log("caller=\"a\"");
}

#[test]
fn a_bad_file_stops_the_start_with_its_cause_and_shows_no_key() {
    let utf16: Vec<u8> = "\u{feff}a:hidden".encode_utf16().flat_map(u16::to_le_bytes).collect();
    let cases: [(&[u8], _); 7] = [
        (b"a:hidden\nhidden\n", "line 2: expected `name:key`"),
        (b"a:hidden\nb:hidden\n", "line 2: an earlier line gives this key another name"),
        (b"a:\n", "line 1: a key has"),
        (b"a:\"hidden\"\n", "without quotes"),
        (b"\n\n", "no keys"),
        (&utf16, "UTF-8"),
        (&[b'#'; (1 << 20) + 1], "1048576 bytes"),
    ];
    for (text, cause) in cases {
        let log = Secret::new(text).launch().fails();
        assert!(log.contains("--api-keys-file") && log.contains(cause) && !log.contains("hidden"), "{log}");
    }
    assert!(tiny().args(["--api-keys-file", "missing"]).fails().contains("--api-keys-file missing"));
}
