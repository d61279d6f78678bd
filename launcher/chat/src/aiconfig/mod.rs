//! A conversation in the AIConfig format. It stays plain JSON, so fields that only other tools know
//! are kept, and in their order.

mod parameters;
mod request;

use std::borrow::Cow;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use serde_json::{Map, Value, json};

use crate::picture::Picture;
use crate::reply::Reply;

/// In a prompt's metadata: the index of the output that the chat goes on from, if not the first.
const CHOSEN: &str = "chosen_output";
const REMEMBER: &str = "remember_chat_context";
/// The names that files have for one setting.
const TOKEN_LIMITS: [&str; 3] = ["max_tokens", "max_completion_tokens", "max_new_tokens"];

#[derive(Clone, Debug)]
pub(crate) struct Document {
    json: Value,
    /// Where the paths of attachments start from.
    folder: PathBuf,
}

/// What the user has asked for. It takes precedence over the settings of the last turn.
#[derive(Debug)]
pub(crate) struct Overrides {
    pub model: String,
    pub settings: Map<String, Value>,
    pub remember: Option<bool>,
}

impl Document {
    pub fn new(name: &str) -> Self {
        let json = json!({"name": name, "schema_version": "latest", "metadata": {}, "prompts": []});
        Self { json, folder: ".".into() }
    }

    pub fn parse(bytes: &[u8], folder: &Path) -> Result<Self> {
        let text = std::str::from_utf8(bytes).ok().context("it is not UTF-8 text")?;
        let mut json: Value =
            serde_json::from_str(text.trim_start_matches('\u{feff}')).context("it is not JSON")?;
        if json["prompts"].is_null() && json["name"].is_string() && json["metadata"].is_object() {
            json["prompts"] = json!([]);
        }
        ensure!(json["prompts"].is_array(), "it is not an AIConfig file: it has no list of `prompts`");
        let version = &json["schema_version"];
        let known = version.is_null() || *version == "latest" || *version == "v1" || version["major"] == 1;
        ensure!(known, "schema_version {version} is not one that this version of tengen knows");

        let document = Self { json, folder: folder.into() };
        for (index, prompt) in document.prompts().iter().enumerate() {
            check(prompt).with_context(|| format!("prompts[{index}]"))?;
        }
        Ok(document)
    }

    pub fn to_json(&self) -> Result<String> {
        Ok(serde_json::to_string_pretty(&self.json)? + "\n")
    }

    pub fn turns(&self) -> usize {
        self.prompts().len()
    }

    /// Whether a new message would be sent with the turns before it.
    pub fn remembers(&self, overrides: &Overrides) -> bool {
        overrides.remember.unwrap_or(self.prompts().last().is_none_or(remembers))
    }

    /// The settings that a new message would have.
    pub fn next_settings(&self, overrides: &Overrides) -> Map<String, Value> {
        overlay(self.settings(self.prompts().last().unwrap_or(&Value::Null)), &overrides.settings)
    }

    /// Adds a message that has no replies yet.
    pub fn ask(&mut self, text: &str, pictures: &[Picture], overrides: &Overrides) {
        let taken = |name: &String| self.prompts().iter().any(|prompt| prompt["name"] == **name);
        let name = (self.turns() + 1..).map(|number| format!("turn_{number}")).find(|name| !taken(name));
        let input = match pictures {
            [] => text.into(),
            _ => json!({"data": text, "attachments": pictures.iter().map(attachment).collect::<Value>()}),
        };
        let mut metadata = self.next_metadata(overrides);
        if let Some(parameters) = self.inherited_parameters() {
            metadata.insert("parameters".into(), parameters.clone());
        }
        self.prompts_mut().push(json!({"name": name, "input": input, "metadata": metadata, "outputs": []}));
    }

    /// Gives the last message the settings that a new one would have, to be answered again.
    pub fn ask_again(&mut self, overrides: &Overrides) -> Result<()> {
        let next = self.next_metadata(overrides);
        let metadata = &mut self.last_mut()?["metadata"];
        for (key, value) in next {
            match (metadata[&key].as_object_mut(), value) {
                (Some(model), Value::Object(fields)) => model.extend(fields),
                (_, value) => metadata[&key] = value,
            }
        }
        Ok(())
    }

    /// Adds replies to the last message, after any that it has. The chat goes on from the first new one.
    pub fn answer<'a>(&mut self, replies: impl Iterator<Item = &'a Reply>) -> Result<()> {
        let prompt = self.last_mut()?;
        let earlier = outputs(prompt).to_vec();
        let first = earlier.len();
        prompt["outputs"] = earlier.into_iter().chain((first..).zip(replies).map(output)).collect();
        if first > 0 { self.pick(first) } else { Ok(()) }
    }

    pub fn pick(&mut self, index: usize) -> Result<()> {
        let prompt = self.last_mut()?;
        let count = outputs(prompt).len();
        ensure!(index < count, "there is no reply {}: the last turn has {count}", index + 1);
        prompt["metadata"][CHOSEN] = index.into();
        Ok(())
    }

    pub fn undo(&mut self) -> Result<()> {
        self.prompts_mut().pop().map(drop).context("there is no turn to undo")
    }

    /// How many replies the last message has.
    pub fn replies(&self) -> usize {
        self.prompts().last().map_or(0, |prompt| outputs(prompt).len())
    }

    /// The last message, and the reply that the chat goes on from.
    pub fn last_turn(&self) -> Option<(String, Cow<'_, str>)> {
        let last = self.prompts().last()?;
        Some((self.fill(input_text(last), self.turns() - 1), chosen_text(last)))
    }

    fn next_metadata(&self, overrides: &Overrides) -> Map<String, Value> {
        let model = json!({"name": overrides.model, "settings": self.next_settings(overrides)});
        Map::from_iter([("model".into(), model), (REMEMBER.into(), self.remembers(overrides).into())])
    }

    /// The last turn's own parameters, if the system message that carries over may need them.
    fn inherited_parameters(&self) -> Option<&Value> {
        let last = self.prompts().last()?;
        let needed = self.settings(last).values().any(|setting| setting.to_string().contains("{{"));
        last["metadata"].get("parameters").filter(|_| needed)
    }

    /// A prompt's own settings over those that the file has for its model.
    fn settings(&self, prompt: &Value) -> Map<String, Value> {
        let (model, shared) = (&prompt["metadata"]["model"], &self.json["metadata"]);
        let name = [model, &model["name"], &shared["default_model"]].into_iter().find_map(Value::as_str);
        let layers = [&shared["models"][name.unwrap_or_default()], &model["settings"]];
        layers.into_iter().filter_map(Value::as_object).fold(Map::new(), overlay)
    }

    fn prompts(&self) -> &[Value] {
        self.json["prompts"].as_array().map_or(&[], Vec::as_slice)
    }

    fn prompts_mut(&mut self) -> &mut Vec<Value> {
        self.json["prompts"].as_array_mut().expect("a document always has a list of prompts")
    }

    fn last_mut(&mut self) -> Result<&mut Value> {
        self.prompts_mut().last_mut().context("there is no message yet")
    }
}

fn overlay(mut below: Map<String, Value>, above: &Map<String, Value>) -> Map<String, Value> {
    if TOKEN_LIMITS.iter().any(|name| above.contains_key(*name)) {
        below.retain(|name, _| above.contains_key(name) || !TOKEN_LIMITS.contains(&name.as_str()));
    }
    below.extend(above.clone());
    below
}

/// Refuses what would otherwise be misread, or could not be added to.
fn check(prompt: &Value) -> Result<()> {
    let (input, metadata) = (&prompt["input"], &prompt["metadata"]);
    let optional = |value: &Value, fits: fn(&Value) -> bool| value.is_null() || fits(value);
    let texts = [&input["data"], &input["content"]];
    let has_message = texts.iter().any(|text| text.is_string()) || !input["attachments"].is_null();
    ensure!(
        input.is_string() || (has_message && texts.iter().all(|text| optional(text, Value::is_string))),
        "`input` must be text, or an object with text in `data`"
    );
    ensure!(optional(&input["attachments"], Value::is_array), "`input.attachments` must be a list");
    ensure!(optional(metadata, Value::is_object), "`metadata` must be an object");
    let settings = &metadata["model"]["settings"];
    ensure!(optional(settings, Value::is_object), "`metadata.model.settings` must be an object");
    ensure!(optional(&metadata[REMEMBER], Value::is_boolean), "`metadata.{REMEMBER}` must be true or false");
    ensure!(optional(&prompt["outputs"], Value::is_array), "`outputs` must be a list");
    let is_output = |output: &Value| output.get("data").is_some() || output["output_type"] == "error";
    if let Some(index) = outputs(prompt).iter().position(|output| !is_output(output)) {
        bail!("`outputs[{index}]` must be an object with the reply in `data`");
    }
    let picked = metadata[CHOSEN].as_u64().is_some_and(|index| index < outputs(prompt).len() as u64);
    ensure!(
        metadata[CHOSEN].is_null() || outputs(prompt).is_empty() || picked,
        "`metadata.{CHOSEN}` must be the index of one of its {} outputs, counting from 0",
        outputs(prompt).len()
    );
    Ok(())
}

fn remembers(prompt: &Value) -> bool {
    prompt["metadata"][REMEMBER] != false
}

fn outputs(prompt: &Value) -> &[Value] {
    prompt["outputs"].as_array().map_or(&[], Vec::as_slice)
}

fn chosen(prompt: &Value) -> Option<&Value> {
    let first = prompt["metadata"][CHOSEN].as_u64().unwrap_or(0) as usize;
    outputs(prompt).iter().skip(first).find(|output| output["output_type"] != "error")
}

fn input_text(prompt: &Value) -> &str {
    let input = &prompt["input"];
    [input, &input["data"], &input["content"]].into_iter().find_map(Value::as_str).unwrap_or_default()
}

fn chosen_text(prompt: &Value) -> Cow<'_, str> {
    chosen(prompt).map(output_text).unwrap_or_default()
}

/// Older files hold a whole message in `data`. Tool calls and pictures have no text, and any
/// other JSON is used as text.
fn output_text(output: &Value) -> Cow<'_, str> {
    let data = &output["data"];
    match [data, &data["content"], &data["generated_text"]].into_iter().find_map(Value::as_str) {
        Some(text) => text.into(),
        None if data.is_null() || data["role"].is_string() => "".into(),
        None if data["kind"].is_string() && data.get("value").is_some() => "".into(),
        None => data.to_string().into(),
    }
}

fn attachment(picture: &Picture) -> Value {
    match picture {
        Picture::Address(url) => json!({"data": {"kind": "file_uri", "value": url}, "mime_type": "image/*"}),
        Picture::Inline { mime_type, base64 } => {
            json!({"data": {"kind": "base64", "value": base64}, "mime_type": mime_type})
        }
    }
}

fn output((index, reply): (usize, &Reply)) -> Value {
    let finish_reason = reply.finish_reason.as_deref().unwrap_or("interrupted");
    let mut metadata = json!({"role": "assistant", "finish_reason": finish_reason});
    if !reply.reasoning.is_empty() {
        metadata["reasoning_content"] = reply.reasoning.as_str().into();
    }
    let data = match (reply.text.as_str(), reply.calls.as_slice()) {
        (text, []) => text.into(),
        ("", calls) => json!({"kind": "tool_calls", "value": calls}),
        (text, calls) => {
            metadata["raw_response"] = json!({"role": "assistant", "tool_calls": calls});
            text.into()
        }
    };
    json!({"output_type": "execute_result", "execution_count": index, "data": data, "metadata": metadata})
}
