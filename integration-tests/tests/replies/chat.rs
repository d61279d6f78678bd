//! `tengen chat` with one message at a time, and the files that it keeps.

use std::{
    collections::HashSet,
    fs,
    io::Write,
    os::unix::{
        fs::{PermissionsExt, symlink},
        process::ExitStatusExt,
    },
    path::{Path, PathBuf},
    process::{Command, Output, Stdio},
    thread,
};

use serde_json::{Value, json};
use tempfile::TempDir;
use tengen_integration_tests::{Launch, binary, data_url, fixture, process};

use crate::{mock::Mock, puppet::CHAT};

/// A folder with room for a conversation's file.
pub struct Talk {
    folder: TempDir,
    url: String,
}

impl Talk {
    pub fn new(url: &str) -> Self {
        Self { folder: TempDir::new().unwrap(), url: url.into() }
    }

    fn from_fixture(url: &str, name: &str) -> Self {
        let talk = Self::new(url);
        fs::copy(fixture(&format!("chats/{name}.aiconfig.json")), talk.path()).unwrap();
        talk
    }

    fn path(&self) -> PathBuf {
        self.folder.path().join("talk.aiconfig.json")
    }

    pub fn command(&self) -> Command {
        let mut command = Command::new(binary());
        command.env_clear().args(["chat", "--url", &self.url, "--file"]).arg(self.path());
        command
    }

    fn run(&self, args: &[&str], input: &str) -> Output {
        let mut command = self.command();
        let mut child = command
            .args(args)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        child.wait_with_output().unwrap()
    }

    #[track_caller]
    fn say(&self, args: &[&str]) -> String {
        let output = self.run(args, "");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    #[track_caller]
    fn fails(&self, args: &[&str], expected: &str) {
        let before = fs::read(self.path()).ok();
        let output = self.run(args, "");
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(
            !output.status.success() && error.starts_with("error: ") && error.contains(expected),
            "{error}"
        );
        assert_eq!(fs::read(self.path()).ok(), before);
    }

    pub fn saved(&self) -> Value {
        read(&self.path())
    }

    fn edit(&self, change: impl FnOnce(&mut Value)) {
        let mut file = self.saved();
        change(&mut file);
        fs::write(self.path(), file.to_string()).unwrap();
    }
}

fn read(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

#[test]
fn every_reply_is_kept_and_the_chat_goes_on_from_the_chosen_one() {
    let mock = Mock::start();
    let talk = Talk::new(&mock.url);
    let shown = talk.say(&["-n", "2", "--system", "Be brief.", "--temperature", "0.5", "One"]);
    assert_eq!(shown, "--- reply 1 ---\n1.0\n--- reply 2 ---\n1.1\n");
    assert!(talk.run(&["Two"], "{{ piped }}\n").status.success());
    talk.edit(|file| file["prompts"][0]["input"] = "Edited".into());
    talk.say(&["--pick", "2", "Three"]);

    let expected = [
        "system: Be brief.",
        "user: Edited",
        "assistant: 1.0",
        "user: Two\n\n{{ piped }}",
        "assistant: 2.1",
        "user: Three",
    ];
    assert_eq!(mock.transcript(), expected);
    let file = talk.saved();
    assert_eq!(file["prompts"].as_array().unwrap().len(), 3);
    for prompt in file["prompts"].as_array().unwrap() {
        assert_eq!(prompt["outputs"].as_array().unwrap().len(), 2);
        assert_eq!(
            prompt["metadata"]["model"]["settings"],
            json!({"system_prompt": "Be brief.", "n": 2, "temperature": 0.5})
        );
    }
}

#[test]
fn chats_that_share_a_file_lose_no_turn() {
    let mock = Mock::start();
    let talk = Talk::new(&mock.url);
    for round in 0..30 {
        thread::scope(|scope| {
            for name in ["A", "B"] {
                let talk = &talk;
                scope.spawn(move || talk.say(&[&format!("{name}{round}")]));
            }
        });
    }
    let file = talk.saved();
    for field in ["input", "name"] {
        let prompts = file["prompts"].as_array().unwrap().iter();
        assert_eq!(
            prompts.map(|prompt| prompt[field].to_string()).collect::<HashSet<_>>().len(),
            60,
            "{field}"
        );
    }
}

#[test]
fn sigterm_during_a_save_leaves_the_file_whole_and_no_other() {
    let mock = Mock::start();
    let talk = Talk::new(&mock.url);
    talk.say(&["One"]);
    // A large file takes long enough to be caught in the act.
    talk.edit(|file| file["padding"] = "x".repeat(20 << 20).into());
    let other_files = || {
        let files = fs::read_dir(&talk.folder).unwrap().filter_map(|entry| entry.ok()?.metadata().ok());
        files.filter(|file| file.len() > 0).count().saturating_sub(1)
    };
    let caught = (0..20).any(|_| {
        let mut chat = talk.command().arg("More").stdin(Stdio::null()).stdout(Stdio::null()).spawn().unwrap();
        while other_files() == 0 && process::is_alive(chat.id()) {}
        process::signal(chat.id(), process::SIGSTOP);
        let is_saving = other_files() > 0;
        [process::SIGTERM, process::SIGCONT]
            .into_iter()
            .for_each(|signal| process::signal(chat.id(), signal));
        let status = chat.wait().unwrap();
        assert!(!is_saving || status.signal() == Some(process::SIGTERM));
        is_saving
    });
    assert!(caught, "no save was caught");
    assert_eq!(fs::read_dir(&talk.folder).unwrap().count(), 1);
    assert_eq!(talk.saved()["prompts"].as_array().unwrap().last().unwrap()["input"], "More");
}

#[test]
fn a_resumed_chat_gets_the_reply_of_an_unbroken_one() {
    let server = Launch::model(fixture("tiny-llama")).args(["--api-key", "secret"]).start();
    let talk = Talk::new(server.url());
    talk.fails(&["One"], "--api-key");
    talk.fails(&["--api-key", "secret\n", "--top-p", "7", "One"], "top_p");

    let mut messages = Vec::new();
    for (turn, question) in ["One", "Two", "Three"].into_iter().enumerate() {
        let settings = if turn == 0 { &["--temperature", "0", "--max-tokens", "12"][..] } else { &[] };
        talk.say(&[settings, &["--api-key", "secret", question]].concat());
        messages.push(json!({"role": "user", "content": question}));
        let body = json!({"messages": messages, "temperature": 0, "max_tokens": 12});
        let direct =
            server.request(reqwest::Method::POST, CHAT).bearer_auth("secret").json(&body).send().unwrap();
        let message = direct.json::<Value>().unwrap()["choices"][0]["message"].take();
        assert_eq!(talk.saved()["prompts"][turn]["outputs"][0]["data"], message["content"]);
        messages.push(message);
    }
}

#[test]
fn it_starts_a_server_of_its_own() {
    let talk = Talk::new("unused.invalid");
    talk.fails(&["--model-id", talk.folder.path().to_str().unwrap(), "One"], "config.json");
    talk.say(&["--model-id", fixture("tiny-llama").to_str().unwrap(), "--max-tokens", "3", "One"]);
    assert_eq!(talk.saved()["prompts"][0]["outputs"][0]["metadata"]["role"], "assistant");
}

/// Users have files like this one. It must keep opening, so it is never regenerated.
#[test]
fn a_file_from_the_first_release_opens() {
    let mock = Mock::start();
    let talk = Talk::from_fixture(&mock.url, "first-release");
    let before = talk.saved();
    talk.say(&["More"]);

    let reply = |turn: usize, index: usize| json!({"role": "assistant", "content": before["prompts"][turn]["outputs"][index]["data"]});
    let user = |content| json!({"role": "user", "content": content});
    let picture = before["prompts"][2]["input"]["attachments"][0]["data"]["value"].as_str().unwrap();
    let picture =
        json!({"type": "image_url", "image_url": {"url": format!("data:image/png;base64,{picture}")}});
    let expected = json!([
        {"role": "system", "content": "Answer in one sentence."},
        user(json!("Name a colour.")),
        reply(0, 0),
        user(json!("Name a fruit of that colour.")),
        reply(1, 1),
        user(json!([picture, {"type": "text", "text": "What colour is this?"}])),
        reply(2, 0),
        user(json!("More")),
    ]);
    assert_eq!(mock.last_request()["messages"], expected);
    assert_eq!(mock.last_request()["n"], 2);
}

#[test]
fn a_file_from_the_python_package_opens_and_keeps_all_that_it_had() {
    let mock = Mock::start();
    let talk = Talk::from_fixture(&mock.url, "python-aiconfig");
    let before = talk.saved();
    talk.say(&["And in {{city}} at night? {{unknown}}"]);
    let expected = [
        "system: You are a guide to Oslo & Bergen.",
        "user: Name a sight in Oslo.",
        "assistant: The opera house.",
        "user: How long is a visit to this: The opera house. I have 2 hours.",
        "assistant: About an hour.",
        "user: And in Oslo at night? {{unknown}}",
    ];
    assert_eq!(mock.transcript(), expected);
    assert_eq!(
        (&mock.last_request()["top_p"], &mock.last_request()["max_tokens"]),
        (&json!(0.9), &json!(20))
    );

    let mut after = talk.saved();
    after["prompts"].as_array_mut().unwrap().pop();
    assert_eq!(after.to_string(), before.to_string());

    talk.edit(|file| file["prompts"][2]["metadata"]["remember_chat_context"] = false.into());
    talk.say(&["Alone"]);
    assert_eq!(mock.transcript(), [expected[0], "user: Alone"]);
    talk.say(&["--remember", "true", "Together"]);
    assert_eq!(mock.transcript().len(), 10);
}

#[test]
fn a_token_limit_has_three_names_and_a_reply_may_be_any_json() {
    let mock = Mock::start();
    let talk = Talk::new(&mock.url);
    for (name, sent) in [("max_completion_tokens", "max_completion_tokens"), ("max_new_tokens", "max_tokens")]
    {
        let metadata = json!({"default_model": "mock", "models": {"mock": {name: 20}}});
        let prompts = json!([{"input": "One", "outputs": [{"data": {"answer": 42}}]}]);
        fs::write(talk.path(), json!({"metadata": metadata, "prompts": prompts}).to_string()).unwrap();
        talk.say(&["Two"]);
        assert_eq!(mock.transcript()[1], r#"assistant: {"answer":42}"#);
        assert_eq!(mock.last_request()[sent], 20);
        talk.say(&["--max-tokens", "2", "Three"]);
        assert_eq!(
            (&mock.last_request()["max_tokens"], &mock.last_request()[name]),
            (&json!(2), &Value::Null)
        );
    }
}

#[test]
fn a_slow_pipeline_is_waited_for_and_a_pipe_that_the_parent_left_open_is_not() {
    let mock = Mock::start();
    let mut pipeline = Command::new("sh");
    pipeline.args(["-c", r#"(sleep 3; echo late) | "$0" chat --url "$1" Read"#]).arg(binary()).arg(&mock.url);
    assert!(pipeline.output().unwrap().status.success());
    assert_eq!(mock.transcript(), ["user: Read\n\nlate"]);

    let talk = Talk::new(&mock.url);
    let mut chat = talk.command().arg("Alone").stdin(Stdio::piped()).stdout(Stdio::null()).spawn().unwrap();
    let _left_open = chat.stdin.take();
    assert!(chat.wait().unwrap().success());
    assert_eq!(mock.transcript(), ["user: Alone"]);
}

#[test]
fn a_picture_is_kept_inside_the_file() {
    let mock = Mock::start();
    let talk = Talk::new(&mock.url);
    let picture = talk.folder.path().join("photo");
    fs::copy(fixture("pictures/square.png"), &picture).unwrap();
    talk.say(&["--image", picture.to_str().unwrap(), "Look"]);
    fs::write(&picture, "text").unwrap();
    talk.fails(&["--image", picture.to_str().unwrap(), "Again"], "is not a PNG");
    talk.say(&["Again"]);
    assert_eq!(
        mock.last_request()["messages"][0]["content"][0]["image_url"]["url"],
        data_url(fixture("pictures/square.png"))
    );
}

#[test]
fn a_file_that_cannot_be_read_is_left_untouched() {
    let mock = Mock::start();
    let talk = Talk::new(&mock.url);
    for (content, expected) in [
        ("{\"prompts\": [\n{,", "line 2"),
        (r#"{"name": "a package"}"#, "not an AIConfig file"),
        (r#"[1]"#, "not an AIConfig file"),
        (r#"{"prompts": [{"input": "a"}, {"input": 3}]}"#, "prompts[1]: `input`"),
        (r#"{"prompts": [{"input": "a", "outputs": ["b"]}]}"#, "outputs[0]"),
        (r#"{"prompts": [{"input": {"text": "a"}}]}"#, "prompts[0]: `input`"),
        (r#"{"prompts": [{"input": "a", "outputs": [{"text": "b"}]}]}"#, "outputs[0]"),
        (
            r#"{"prompts": [{"input": "a", "metadata": {"model": {"settings": {"system_prompt": 1}}}}]}"#,
            "system_prompt",
        ),
        (r#"{"prompts": [], "schema_version": {"major": 2, "minor": 0}}"#, "schema_version"),
    ] {
        fs::write(talk.path(), content).unwrap();
        talk.fails(&["One"], expected);
    }
    assert!(mock.last_request().is_null());
}

#[test]
fn saving_keeps_links_and_permissions_and_leaves_nothing_behind() {
    let mock = Mock::start();
    let talk = Talk::new(&mock.url);
    let real = talk.folder.path().join("real.json");
    fs::write(&real, "\u{feff}{\"prompts\": []}\r\n").unwrap();
    fs::set_permissions(&real, fs::Permissions::from_mode(0o600)).unwrap();
    symlink(&real, talk.path()).unwrap();
    talk.say(&["One"]);
    assert!(talk.path().is_symlink() && read(&real)["prompts"][0]["input"] == "One");
    assert_eq!(fs::metadata(&real).unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(fs::read_dir(talk.folder.path()).unwrap().count(), 2);
}

#[test]
fn a_reply_cannot_send_escape_sequences() {
    let mock = Mock::start();
    let talk = Talk::new(&mock.url);
    let hostile = "\u{1b}]0;title\u{7}\u{9b}2J\r\u{8}\u{7f}\tend";
    assert_eq!(talk.say(&[&format!("echo{hostile}")]), "1.0␛]0;title␇\u{fffd}2J␈\u{fffd}\tend\n");
    assert_eq!(talk.saved()["prompts"][0]["outputs"][0]["data"], format!("1.0{hostile}"));
}
