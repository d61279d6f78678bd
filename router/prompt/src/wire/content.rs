//! A message's content: a string, or a list of chunks that are tagged by `type`.

use serde::Deserialize;
use serde_json::{Error, Result, Value};
use utoipa::ToSchema;

use super::reader::{invalid, mismatch, nested, quoted, read};
use crate::{Chunk, Content, Detail, Image};

#[derive(Deserialize, ToSchema)]
#[serde(untagged, try_from = "Value")]
pub enum MessageContent {
    Text(String),
    #[schema(value_type = Vec<ContentChunk>)]
    Chunks(#[schema(inline)] Vec<CheckedChunk>),
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ContentChunk {
    Text(#[serde(deserialize_with = "nested")] TextChunk),
    ImageUrl(#[serde(deserialize_with = "nested")] ImageUrlChunk),
    Refusal(#[serde(deserialize_with = "nested")] RefusalChunk),
    #[serde(alias = "reasoning")]
    Thinking(#[serde(deserialize_with = "nested")] ThinkingChunk),
    RedactedThinking {},
}

/// An assistant's reasoning.
#[derive(Deserialize, ToSchema)]
pub struct ThinkingChunk {
    #[schema(value_type = Option<String>)]
    thinking: Option<MessageContent>,
    #[schema(ignore)]
    text: Option<String>,
}

#[derive(Deserialize, ToSchema)]
pub struct TextChunk {
    text: String,
}

#[derive(Deserialize, ToSchema)]
pub struct RefusalChunk {
    refusal: String,
}

#[derive(Deserialize, ToSchema)]
pub struct ImageUrlChunk {
    /// Read only if `image_url` is a string.
    detail: Option<ImageDetail>,
    image_url: ImageUrl,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged, try_from = "Value")]
enum ImageUrl {
    Object(ImageObject),
    Bare(ImageSource),
}

#[derive(Deserialize, ToSchema)]
#[serde(expecting = r#"{"url": "..."} or a string"#)]
struct ImageObject {
    detail: Option<ImageDetail>,
    url: ImageSource,
}

/// An http or https address, or a data URL.
#[derive(Deserialize, ToSchema)]
#[serde(try_from = "Value")]
struct ImageSource(String);

#[derive(Deserialize, ToSchema)]
#[serde(rename_all = "lowercase", expecting = "one of auto, low, high, original")]
enum ImageDetail {
    Auto,
    Low,
    High,
    Original,
}

/// A [`ContentChunk`], read with advice about its `type`.
#[derive(Deserialize)]
#[serde(try_from = "Value")]
pub struct CheckedChunk(ContentChunk);

impl TryFrom<Value> for CheckedChunk {
    type Error = Error;

    fn try_from(mut json: Value) -> Result<Self> {
        const TYPES: &str = "one of text, image_url, refusal, thinking";
        let Value::Object(fields) = &mut json else {
            return Err(mismatch("", &json, r#"a chunk such as {"type": "text", "text": "Hi"}"#));
        };
        if !fields.get("image_url").is_some_and(Value::is_string) {
            fields.remove("detail");
        }
        let tag = json["type"].as_str().ok_or_else(|| mismatch(".type", &json["type"], TYPES))?.to_owned();
        read(json).map(Self).map_err(|error| {
            let reason = match tag.as_str() {
                _ if !error.to_string().starts_with(".type") => return error,
                "input_audio" | "audio" | "audio_url" => format!("audio input ({tag}) is not supported"),
                "video" | "video_url" => format!("video input ({tag}) is not supported"),
                "file" | "input_file" => "file input is not supported".into(),
                _ => format!("unknown chunk type {}", quoted(&tag)),
            };
            invalid(".type", format_args!("{reason}; expected {TYPES}"))
        })
    }
}

impl TryFrom<Value> for MessageContent {
    type Error = Error;

    fn try_from(json: Value) -> Result<Self> {
        match json {
            Value::String(text) => Ok(Self::Text(text)),
            Value::Array(_) => read(json).map(Self::Chunks),
            _ => Err(mismatch("", &json, "a string or a list of chunks")),
        }
    }
}

impl TryFrom<Value> for ImageUrl {
    type Error = Error;

    fn try_from(json: Value) -> Result<Self> {
        if json.is_string() { json.try_into().map(Self::Bare) } else { read(json).map(Self::Object) }
    }
}

impl TryFrom<Value> for ImageSource {
    type Error = Error;

    fn try_from(json: Value) -> Result<Self> {
        const SOURCE: &str = "an address or a data URL";
        match json {
            Value::String(url) if url.is_empty() => {
                Err(invalid("", format_args!("is empty; expected {SOURCE}")))
            }
            Value::String(url) => Ok(Self(url)),
            _ => Err(mismatch("", &json, SOURCE)),
        }
    }
}

impl MessageContent {
    /// The content, and the text of its thinking chunks. `message` is the path of the message that it is in.
    pub fn into_content(self, message: &str) -> (Content, Option<String>) {
        let sent = match self {
            Self::Text(text) => return (Content::Text(text), None),
            Self::Chunks(sent) => sent,
        };
        let (mut chunks, mut reasoning) = (Vec::new(), None::<String>);
        for (index, CheckedChunk(chunk)) in sent.into_iter().enumerate() {
            match chunk {
                ContentChunk::Text(TextChunk { text })
                | ContentChunk::Refusal(RefusalChunk { refusal: text }) => chunks.push(Chunk::Text(text)),
                ContentChunk::ImageUrl(image) => {
                    chunks.push(Chunk::Image(image.into_image(format!("{message}.content[{index}]"))));
                }
                ContentChunk::Thinking(ThinkingChunk { thinking, text }) => {
                    let thought = thinking.map(|thought| thought.into_content(message).0.text());
                    reasoning.get_or_insert_default().extend(thought.or(text));
                }
                ContentChunk::RedactedThinking {} => {}
            }
        }
        (if chunks.is_empty() { Content::default() } else { Content::Chunks(chunks) }, reasoning)
    }
}

impl ImageUrlChunk {
    fn into_image(self, path: String) -> Image {
        let (ImageSource(source), detail) = match self.image_url {
            ImageUrl::Object(ImageObject { url, detail }) => (url, detail),
            ImageUrl::Bare(url) => (url, self.detail),
        };
        let detail = match detail {
            None | Some(ImageDetail::Auto) => Detail::Auto,
            Some(ImageDetail::Low) => Detail::Low,
            Some(ImageDetail::High | ImageDetail::Original) => Detail::High,
        };
        Image { source, detail, path }
    }
}
