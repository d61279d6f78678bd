//! Makes the chat request that answers a document's last prompt.

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Document, chosen, input_text, output_text, remembers};
use crate::picture::Picture;

impl Document {
    /// Every turn goes as messages of its own.
    pub fn request(&self, model: &str) -> Result<Value> {
        let last = self.turns().checked_sub(1).context("there is no message yet")?;
        let prompt = &self.prompts()[last];
        let mut settings = self.settings(prompt);

        let mut messages = Vec::new();
        let system = settings.shift_remove("system_prompt").unwrap_or_default();
        let text = system.as_str().or(system["content"].as_str());
        ensure!(text.is_some() || system.is_null(), "the file's `system_prompt` must be text");
        if let Some(text) = text.filter(|text| !text.is_empty()) {
            messages.push(json!({"role": "system", "content": self.fill(text, last)}));
        }
        if let Some(Value::Array(preamble)) = settings.shift_remove("messages") {
            for mut message in preamble {
                if let Some(Value::String(text)) = message.get_mut("content") {
                    *text = self.fill(text, last);
                }
                messages.push(message);
            }
        }
        for index in if remembers(prompt) { 0 } else { last }..=last {
            messages.extend(self.input_message(index).with_context(|| format!("prompts[{index}]"))?);
            messages.extend(chosen(&self.prompts()[index]).filter(|_| index < last).map(reply_message));
        }

        if let Some(limit) = settings.shift_remove("max_new_tokens") {
            settings.entry("max_tokens").or_insert(limit);
        }
        let mut request = Value::Object(settings);
        request["model"] = model.into();
        request["messages"] = messages.into();
        request["stream"] = true.into();
        request["stream_options"] = json!({"include_usage": true});
        Ok(request)
    }

    /// `None` for the empty input of a conversation that the assistant opens.
    fn input_message(&self, index: usize) -> Result<Option<Value>> {
        let prompt = &self.prompts()[index];
        let (input, text) = (&prompt["input"], self.fill(input_text(prompt), index));
        let mut parts = Vec::new();
        for attachment in input["attachments"].as_array().into_iter().flatten() {
            let url = self.picture(attachment)?.into_url();
            parts.push(json!({"type": "image_url", "image_url": {"url": url}}));
        }
        if parts.is_empty() && text.is_empty() && index == 0 && self.turns() > 1 {
            return Ok(None);
        }

        let mut message = json!({"role": input["role"].as_str().unwrap_or("user"), "content": text});
        if !parts.is_empty() {
            parts.extend((!text.is_empty()).then(|| json!({"type": "text", "text": text})));
            message["content"] = parts.into();
        }
        for field in ["name", "tool_call_id"].into_iter().filter(|field| input[field].is_string()) {
            message[field] = input[field].clone();
        }
        Ok(Some(message))
    }

    fn picture(&self, attachment: &Value) -> Result<Picture> {
        let mime_type = attachment["mime_type"].as_str().unwrap_or("image/*");
        let is_picture = mime_type.starts_with("image");
        ensure!(is_picture, "an attachment is {mime_type}, and only pictures can be sent");
        let data = &attachment["data"];
        let value = data.as_str().or(data["value"].as_str()).context("an attachment has no `data`")?;
        // Paths have a dot, and base64 has none.
        let encoded = data["kind"].as_str().map_or(!value.contains('.'), |kind| kind == "base64");
        if encoded && !Picture::is_address(value) {
            return Ok(Picture::Inline { mime_type: mime_type.into(), base64: value.into() });
        }
        Picture::open(value, &self.folder)
    }
}

fn reply_message(output: &Value) -> Value {
    let (data, metadata) = (&output["data"], &output["metadata"]);
    let mut message = json!({"role": "assistant", "content": output_text(output)});
    let calls =
        if data["kind"] == "tool_calls" { &data["value"] } else { &metadata["raw_response"]["tool_calls"] };
    if calls.is_array() {
        message["tool_calls"] = calls.clone();
    }
    if metadata["reasoning_content"].is_string() {
        message["reasoning_content"] = metadata["reasoning_content"].clone();
    }
    message
}
