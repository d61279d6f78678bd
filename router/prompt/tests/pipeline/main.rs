//! The pipeline through its public interface, one module for each group of rules.

mod errors;
mod files;
mod images;
mod layouts;
mod legacy;
mod markdown;
mod protection;
mod repairs;
mod truncation;
mod wire;

use std::fs;
use std::path::{Path, PathBuf};

use proptest::test_runner::{Config, RngSeed, contextualize_config};
use serde_json::{Value, json};
use tempfile::TempDir;
use tengen_prompt::{Conversation, Error, Limit, PromptOptions, Prompter, messages_from_json};

const UNLIMITED: Limit = Limit { tokens: usize::MAX, truncate: false };
/// Prints `<role>text;` for each message.
const PLAIN: &str = "{% for m in messages %}<{{ m.role }}>{{ m.content }};{% endfor %}";

/// `PROPTEST_CASES` and `PROPTEST_RNG_SEED` turn a quick check into a long search.
fn seeded(cases: u32) -> Config {
    let config =
        Config { cases, rng_seed: RngSeed::Fixed(3), failure_persistence: None, ..Config::default() };
    contextualize_config(config)
}

fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../integration-tests/fixtures").join(name)
}

/// A folder with the tokenizer of a tiny model, and these files.
fn folder(model: &str, files: &[(&str, &str)]) -> TempDir {
    let folder = TempDir::new().unwrap();
    fs::copy(fixture(model).join("tokenizer.json"), folder.path().join("tokenizer.json")).unwrap();
    for (name, text) in files {
        let file = folder.path().join(name);
        fs::create_dir_all(file.parent().unwrap()).unwrap();
        fs::write(file, text).unwrap();
    }
    folder
}

/// A vision model whose tokenizer adds BOS, with this template. A Go template has `{{ .` or `$` in it.
fn prompter(template: &str, options: PromptOptions) -> Prompter {
    let name = if template.contains(" .") || template.contains('$') { "own.gotmpl" } else { "own.jinja" };
    let folder = folder("tiny-llava-mistral", &[(name, template)]);
    let options = PromptOptions { chat_template: Some(folder.path().join(name)), ..options };
    Prompter::load(folder.path(), &options, Some("<image>")).unwrap()
}

/// Reads `s:X u:a r:b t:1`, for system, user, assistant and tool messages. `@` in a text is an image.
fn chat(script: &str) -> Conversation {
    let message = |word: &str| {
        let (role, text) = word.split_once(':').unwrap();
        let role = ["system", "user", "assistant", "tool"]["surt".find(role).unwrap()];
        let chunks = text.split_inclusive('@').flat_map(|piece| {
            let text = Some(piece.trim_end_matches('@')).filter(|text| !text.is_empty());
            let image = piece.ends_with('@').then(|| json!({"type": "image_url", "image_url": "data:,"}));
            text.map(|text| json!({"type": "text", "text": text})).into_iter().chain(image)
        });
        json!({"role": role, "content": if text.contains('@') { chunks.collect() } else { json!(text) }})
    };
    conversation(script.split(' ').map(message).collect())
}

fn conversation(messages: Value) -> Conversation {
    Conversation::new(messages_from_json(messages).unwrap())
}

fn render(prompter: &Prompter, mut conversation: Conversation) -> Result<String, Error> {
    prompter.renderer().accept(&mut conversation)?;
    prompter.renderer().render(&conversation)
}

#[track_caller]
fn assert_refused<T: std::fmt::Debug>(outcome: Result<T, Error>, words: &str) {
    let message = outcome.unwrap_err().to_string();
    assert!(message.contains(words), "{message}");
}
