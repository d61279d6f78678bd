//! A tiny model that says what a test tells it to: each line of its script is one token of its
//! vocabulary, and logit biases put them in order.

use std::{fs, ops::Deref};

use serde_json::{Map, Value, json};
use tempfile::TempDir;
use tengen_integration_tests::{Launch, Server, copy_model, fixture, with};

pub const CHAT: &str = "/v1/chat/completions";

/// Ends a reply. No template writes it, so no penalty falls on it.
pub const END: &str = "<|endoftext|>";

pub struct Puppet {
    server: Server,
    vocabulary: Map<String, Value>,
    _folder: TempDir,
}

impl Puppet {
    /// `template` names a file in `fixtures/tool-templates`. The model's own knows no tools.
    pub fn start(template: Option<&str>, script: &[&str]) -> Self {
        let folder = copy_model(fixture("tiny-llama"));
        let path = folder.path().join("tokenizer.json");
        let mut tokenizer: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
        let mut vocabulary = tokenizer["model"]["vocab"].as_object().unwrap().clone();
        let merged: Vec<String> = vocabulary.keys().rev().take(script.len()).cloned().collect();
        for (piece, line) in merged.iter().zip(script) {
            let id = vocabulary.shift_remove(piece).unwrap();
            vocabulary.insert(line.to_string(), id);
        }
        tokenizer["model"]["vocab"] = vocabulary.clone().into();
        tokenizer["model"]["merges"] = json!([]);
        fs::write(&path, tokenizer.to_string()).unwrap();
        let generation = json!({"eos_token_id": vocabulary[END]});
        fs::write(folder.path().join("generation_config.json"), generation.to_string()).unwrap();

        let template = template.map(|name| fixture(&format!("tool-templates/{name}.jinja")));
        let flag = template.map(|path| format!("--chat-template={}", path.display()));
        Self { server: Launch::model(folder.path()).args(flag).start(), vocabulary, _folder: folder }
    }

    /// A greedy request, with `fields` added, whose reply is up to three `lines` of the script.
    pub fn saying(&self, lines: &[&str], fields: Value) -> Value {
        // The penalty takes each line out of the running once it has been said.
        let biases = self.favouring(&[lines, &[END]].concat());
        with(request(json!({"logit_bias": biases, "repetition_penalty": 10, "max_tokens": 8})), fields)
    }

    pub fn id(&self, token: &str) -> &Value {
        &self.vocabulary[token]
    }

    pub fn prompt(&self, request: &Value) -> String {
        self.post("/chat_tokenize", request).ok()["templated_text"].as_str().unwrap().into()
    }

    /// Checks that the request to `path` has the prompt of the `chat`: it is as long, and is found in the cache.
    /// `usage` gives the prompt's tokens and the cached ones.
    #[track_caller]
    pub fn check_same_prompt(&self, chat: Value, path: &str, fields: Value, usage: fn(&Value) -> [u64; 2]) {
        // Only whole blocks are cached, so a long last message brings all the rest into them.
        let last = json!({"role": "user", "content": "z".repeat(40)});
        let [chat, fields] = [chat, fields].map(|mut body| {
            let key = if body["input"].is_array() { "input" } else { "messages" };
            body[key].as_array_mut().unwrap().push(last.clone());
            with(body, json!({"max_tokens": 1}))
        });
        let tokens = self.post(CHAT, &chat).ok()["usage"]["prompt_tokens"].as_u64().unwrap();
        assert_eq!(
            usage(&self.post(path, &fields).ok()["usage"]),
            [tokens, (tokens - 1) / 32 * 32],
            "{}",
            self.prompt(&chat)
        );
    }

    /// The events of a stream in which each is named after its `type`.
    pub fn named_events(&self, path: &str, request: &Value) -> Vec<Value> {
        let reply = self.post(path, &with(request.clone(), json!({"stream": true})));
        let read = |frame: &str| {
            let (name, data) =
                frame.strip_prefix("event: ").and_then(|rest| rest.split_once("\ndata: ")).expect(frame);
            let event: Value = serde_json::from_str(data).unwrap();
            assert_eq!(event["type"], name);
            event
        };
        reply.text.split_terminator("\n\n").filter(|frame| !frame.starts_with(':')).map(read).collect()
    }

    /// Biases towards up to four tokens, in the tokenizer's spelling. Each wins over the next.
    pub fn favouring(&self, tokens: &[&str]) -> Value {
        tokens.iter().map(|token| self.vocabulary[*token].to_string()).zip([100, 77, 54, 31]).collect()
    }

    pub fn choice(&self, request: &Value) -> Value {
        self.post(CHAT, request).ok()["choices"][0].take()
    }

    /// The first choice of each chunk.
    pub fn chunks(&self, request: &Value) -> Vec<Value> {
        let mut request = request.clone();
        request["stream"] = true.into();
        self.stream(CHAT, &request).map(|mut chunk| chunk["choices"][0].take()).collect()
    }
}

impl Deref for Puppet {
    type Target = Server;

    fn deref(&self) -> &Server {
        &self.server
    }
}

/// A greedy one-question chat, with `fields` added.
pub fn request(fields: Value) -> Value {
    with(
        json!({"messages": [{"role": "user", "content": "Go"}], "temperature": 0, "max_tokens": 400}),
        fields,
    )
}

pub fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

/// The `type` of each, without `prefix`, between spaces.
pub fn types(values: &[Value], prefix: &str) -> String {
    let name = |value: &Value| value["type"].as_str().unwrap().trim_start_matches(prefix).to_owned();
    values.iter().map(name).collect::<Vec<_>>().join(" ")
}

pub fn hermes_call(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}
