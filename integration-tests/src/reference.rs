//! Compares the server's answers and logprobs with those that transformers recorded.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::{Client, data_url, fixture, hub_model};

pub const TEXT_TOLERANCE: f64 = 0.01;
pub const IMAGE_TOLERANCE: f64 = 0.05;

/// The largest `logit_bias`. It changes which token is chosen, and not the logprob that `/v1` reports.
const FAVOURED: u32 = 100;
/// Warm enough to take either side of a near tie, and cool enough to keep to the best token elsewhere.
const TIE_TEMPERATURE: f64 = 0.1;
const MAX_DRAWS: u64 = 500;

/// One line of a reference file.
#[derive(Clone, Debug, Deserialize)]
pub struct Case {
    /// A Hub id, or the name of a folder or a GGUF file among the fixtures.
    pub model: String,
    /// In OpenAI's format. In the file, an image's `url` names a picture beside it.
    pub messages: Value,
    pub max_tokens: usize,
    pub prompt_tokens: usize,
    pub token_ids: Vec<u32>,
    pub text: String,
    /// Of each chosen token.
    pub logprobs: Vec<f64>,
    /// Each chosen token's lead over the runner-up.
    pub margins: Vec<f64>,
    /// With experts, the closest call of a router on the way to each token, in deviations of its scores.
    #[serde(default)]
    pub routing_margins: Vec<f64>,
}

/// Reads a file with one case on each line, and turns its pictures into data URLs.
pub fn load(file: impl AsRef<Path>) -> Vec<Case> {
    let file = file.as_ref();
    let text = fs::read_to_string(file).unwrap_or_else(|error| panic!("{}: {error}", file.display()));
    let mut cases: Vec<Case> = text.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(!cases.is_empty(), "{} has no cases", file.display());
    let messages = cases.iter_mut().flat_map(|case| case.messages.as_array_mut().unwrap());
    for chunk in messages.filter_map(|message| message.get_mut("content")?.as_array_mut()).flatten() {
        if let Some(Value::String(url)) = chunk.pointer_mut("/image_url/url")
            && !url.starts_with("data:")
        {
            *url = data_url(file.parent().unwrap().join(&*url));
        }
    }
    cases
}

/// The files of cases for every model in a folder of fixtures, such as `gguf`.
pub fn files_in(folder: &str) -> Vec<PathBuf> {
    let paths = fs::read_dir(fixture(folder)).unwrap().map(|entry| entry.unwrap().path());
    let files = paths.map(|path| if path.is_dir() { path.join("reference.jsonl") } else { path });
    let mut files =
        Vec::from_iter(files.filter(|file| file.exists() && file.extension().unwrap() == "jsonl"));
    files.sort();
    files
}

/// Those of the models that are quantized. Such a GGUF is named for its type, in capitals.
pub fn quantized_files() -> Vec<PathBuf> {
    let is_type =
        |file: &PathBuf| file.file_name().unwrap().to_str().unwrap().starts_with(char::is_uppercase);
    let files = Vec::from_iter(files_in("gguf").into_iter().filter(is_type).chain(files_in("quantized")));
    assert!(files.len() > 25, "{files:?}");
    files
}

impl Case {
    pub fn model_folder(&self) -> PathBuf {
        let local = fixture("").join(&self.model);
        if local.exists() { local } else { hub_model(&self.model) }
    }

    /// The body for `/v1/chat/completions`.
    pub fn request(&self) -> Value {
        json!({"messages": self.messages, "max_tokens": self.max_tokens, "temperature": 0, "logprobs": true})
    }

    /// Asks the server, compares its answer, and gives the largest difference in a logprob.
    #[track_caller]
    pub fn check(&self, server: &Client, tolerance: f64) -> f64 {
        self.compare(&server.post("/v1/chat/completions", &self.request()).ok(), tolerance)
    }

    /// Logprobs must agree up to and including the first token whose lead is under twice the tolerance:
    /// there the two may part, but the best logprob is still as close. Where there is no such token, the
    /// whole text must be equal too.
    #[track_caller]
    pub fn compare(&self, answer: &Value, tolerance: f64) -> f64 {
        let choice = &answer["choices"][0];
        let context = format!("{} should say {:?}, and said {}", self.model, self.text, choice["message"]);
        assert_eq!(answer["usage"]["prompt_tokens"], self.prompt_tokens, "prompt tokens: {context}");

        let tokens = choice["logprobs"]["content"].as_array().expect("the answer has no logprobs");
        let settled = self.margins.iter().take_while(|&&margin| margin >= 2.0 * tolerance).count();
        // The end-of-sequence token is counted, but has no entry among the logprobs.
        let unlisted = usize::from(choice["finish_reason"] == "stop");
        assert!(tokens.len() + unlisted >= settled, "it ended after {} tokens: {context}", tokens.len());

        let mut largest = 0.0_f64;
        let mut bytes = Vec::new();
        for (index, (token, expected)) in tokens.iter().zip(&self.logprobs).take(settled + 1).enumerate() {
            let difference = (token["logprob"].as_f64().unwrap() - expected).abs();
            assert!(difference <= tolerance, "token {index} is {token}, not at {expected}: {context}");
            largest = largest.max(difference);
            if index < settled {
                bytes.extend(Vec::<u8>::deserialize(&token["bytes"]).unwrap_or_default());
            }
        }
        let text = choice["message"]["content"].as_str().unwrap_or_default();
        if settled == self.token_ids.len() {
            assert_eq!(text, self.text, "{context}");
            assert_eq!(answer["usage"]["completion_tokens"], settled, "{context}");
        } else {
            let shared =
                text.chars().zip(self.text.chars()).take_while(|(ours, theirs)| ours == theirs).count();
            let settled_text = String::from_utf8_lossy(&bytes);
            let needed =
                settled_text.trim_start().trim_end_matches(char::REPLACEMENT_CHARACTER).chars().count();
            assert!(shared >= needed, "the texts part before token {settled}: {context}");
        }
        largest
    }

    /// For every recorded token, how far the server's logprob of it is from transformers', given the
    /// recorded tokens before it. A near tie does not end this comparison.
    #[track_caller]
    pub fn score(&self, server: &Client) -> Vec<f64> {
        let ours = if self.has_pictures() { self.draw_answer(server) } else { self.echo_answer(server) };
        assert_eq!(ours.len(), self.logprobs.len(), "scored tokens of {}", self.model);
        ours.iter().zip(&self.logprobs).map(|(ours, theirs)| (ours - theirs).abs()).collect()
    }

    fn has_pictures(&self) -> bool {
        let messages = self.messages.as_array().unwrap().iter();
        let mut chunks = messages.filter_map(|message| message["content"].as_array()).flatten();
        chunks.any(|chunk| chunk["type"] == "image_url")
    }

    /// The logprobs of the recorded answer, sent after its prompt as token ids.
    #[track_caller]
    fn echo_answer(&self, server: &Client) -> Vec<f64> {
        let prompt = server.post("/chat_tokenize", &json!({"messages": self.messages})).ok();
        let prompt = prompt["tokenize_response"].as_array().unwrap();
        assert_eq!(prompt.len(), self.prompt_tokens, "prompt tokens of {}", self.model);
        let prompt = prompt.iter().map(|token| u32::deserialize(&token["id"]).unwrap());
        let ids: Vec<_> = prompt.chain(self.token_ids.iter().copied()).collect();

        let mut logprobs = echo(server, &ids);
        // Past its border, longrope rotates the whole sequence anew. The earlier tokens were chosen before that.
        if let Some(border) =
            self.rope_border().filter(|border| (self.prompt_tokens..ids.len()).contains(border))
        {
            logprobs.splice(..border, echo(server, &ids[..=border]));
        }
        logprobs.split_off(self.prompt_tokens - 1)
    }

    /// The longest sequence that gets longrope's short factors.
    fn rope_border(&self) -> Option<usize> {
        let config = fs::read(self.model_folder().join("config.json")).ok()?;
        let config: Value = serde_json::from_slice(&config).unwrap();
        usize::deserialize(&config["original_max_position_embeddings"]).ok()
    }

    /// The logprobs of the recorded answer, from the first draw that repeats it. No route takes pictures
    /// together with token ids, and the answer's text would be split into other tokens.
    #[track_caller]
    fn draw_answer(&self, server: &Client) -> Vec<f64> {
        let mut request = self.request();
        request["temperature"] = TIE_TEMPERATURE.into();
        request["logit_bias"] = self.token_ids.iter().map(|id| (id.to_string(), FAVOURED)).collect();
        (request["max_tokens"], request["ignore_eos"]) = (self.token_ids.len().into(), true.into());
        for seed in 0..MAX_DRAWS {
            request["seed"] = seed.into();
            let answer = server.post("/v1/chat/completions", &request).ok();
            assert_eq!(
                answer["usage"]["prompt_tokens"], self.prompt_tokens,
                "prompt tokens of {}",
                self.model
            );
            let choice = &answer["choices"][0];
            if choice["message"]["content"] == self.text {
                let tokens = choice["logprobs"]["content"].as_array().unwrap();
                return tokens.iter().map(|token| token["logprob"].as_f64().unwrap()).collect();
            }
        }
        panic!("{} never said {:?} in {MAX_DRAWS} draws", self.model, self.text)
    }
}

/// The logprob of each id but the first. The last is generated, so that it does not lengthen the sequence.
#[track_caller]
fn echo(server: &Client, ids: &[u32]) -> Vec<f64> {
    let (last, prompt) = ids.split_last().unwrap();
    let request = json!({
        "prompt": prompt, "echo": true, "logprobs": 0,
        "max_tokens": 1, "temperature": 0, "logit_bias": {last.to_string(): FAVOURED}, "ignore_eos": true,
    });
    let answer = server.post("/v1/completions", &request).ok();
    let logprobs = answer["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap();
    logprobs[1..].iter().map(|logprob| logprob.as_f64().unwrap()).collect()
}

/// The cases of a reference file as they are written, with the fields that [`Case`] leaves out.
pub fn recorded(file: impl AsRef<Path>) -> Vec<Value> {
    fs::read_to_string(file).unwrap().lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// How far the server's logprob of each prompt token is from the recorded one. The case may name an `adapter_id`.
pub fn prompt_errors(server: &Client, case: &Value) -> Vec<f64> {
    let request = json!({"prompt": case["prompt_ids"], "max_tokens": 0, "echo": true, "logprobs": 0, "adapter_id": case["adapter_id"]});
    let answer = server.post("/v1/completions", &request).ok();
    let ours = &answer["choices"][0]["logprobs"]["token_logprobs"].as_array().unwrap()[1..];
    let theirs = case["prompt_logprobs"].as_array().unwrap();
    assert_eq!(ours.len(), theirs.len());
    ours.iter()
        .zip(theirs)
        .map(|(ours, theirs)| (ours.as_f64().unwrap() - theirs.as_f64().unwrap()).abs())
        .collect()
}

pub fn mean(values: &[f64]) -> f64 {
    values.iter().sum::<f64>() / values.len() as f64
}
