//! The whole pipeline: a conversation or a raw prompt in, tokens and image slots out.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use tengen_jinja::{Origin, Text};
use tengen_model::ModelFolder;
use tokenizers::Tokenizer;

use crate::prompt::{ImageSlot, Prompt};
use crate::renderer::warn_about;
use crate::tokens::{Controls, Encoder};
use crate::{
    Chunk, Content, Conversation, Error, LoadError, PromptOptions, Renderer, Result, Role, VisionSupport,
    truncate,
};

pub struct Prompter {
    renderer: Renderer,
    encoder: Encoder,
    controls: Controls,
    /// The token whose positions take image features.
    image_token: Option<u32>,
    /// What must stand before and after each image's marker.
    image_frame: [String; 2],
}

/// How long a prompt may be.
#[derive(Debug, Clone, Copy)]
pub struct Limit {
    pub tokens: usize,
    /// Cut a longer prompt instead of refusing it: a chat loses its oldest turns, a raw prompt its first tokens.
    pub truncate: bool,
}

impl Prompter {
    /// Reads a model folder. `image_marker` is the token that stands for an image, if the model sees images.
    pub fn load(
        folder: &Path,
        options: &PromptOptions,
        image_marker: Option<&str>,
    ) -> Result<Self, LoadError> {
        let vision = image_marker.map_or(VisionSupport::TextOnly, VisionSupport::Marker);
        Self::with_renderer(folder, Renderer::load(Some(folder), options, vision, &[])?)
    }

    /// Reads only the tokenizer from the folder.
    pub fn with_renderer(folder: &Path, renderer: Renderer) -> Result<Self, LoadError> {
        let folder = ModelFolder(folder);
        let encoder = Encoder::new(folder.tokenizer()?).map_err(|error| folder.bad_tokenizer(error))?;
        let find = |marker| {
            let missing = || folder.bad_tokenizer(format!("has no image token {marker}"));
            encoder.tokenizer().token_to_id(marker).ok_or_else(missing)
        };
        let image_token = renderer.image_marker().map(find).transpose()?;
        let controls = Controls::new(&encoder, &renderer.written(), image_token);
        Ok(Self { renderer, encoder, controls, image_token, image_frame: Default::default() })
    }

    /// For a model whose features go to another `token` than its marker, or whose markers stand in a `frame`.
    /// The frame is added wherever no template writes it.
    pub fn with_image_tokens(mut self, token: &str, frame: [&str; 2]) -> Result<Self, LoadError> {
        let missing = || LoadError::new("tokenizer.json", format!("has no image token {token}"));
        self.image_token = Some(self.tokenizer().token_to_id(token).ok_or_else(missing)?);
        self.controls = Controls::new(&self.encoder, &self.renderer.written(), self.image_token);
        Ok(Self { image_frame: frame.map(String::from), ..self })
    }

    /// Refuses images from now on. Text is rendered as before.
    pub fn refuse_images(&mut self) {
        self.renderer.refuse_images();
    }

    pub fn tokenizer(&self) -> &Arc<Tokenizer> {
        self.encoder.tokenizer()
    }

    pub fn renderer(&self) -> &Renderer {
        &self.renderer
    }

    /// The prompt for a conversation that `Renderer::accept` has seen. `expansions` has one text for each image.
    pub fn chat(&self, conversation: &Conversation, expansions: &[&str], limit: Limit) -> Result<Prompt> {
        Ok(self.chat_with_preamble(conversation, expansions, limit)?.0)
    }

    /// Also counts the tokens before the dialogue: system text and tools, which other chats may begin with too.
    pub fn chat_with_preamble(
        &self,
        conversation: &Conversation,
        expansions: &[&str],
        limit: Limit,
    ) -> Result<(Prompt, usize)> {
        self.renderer.check_vision(conversation.images().next())?;
        let template = self.renderer.template_for(conversation)?;
        let of_template = |source| Controls::new(&self.encoder, source, self.image_token);
        let own_controls = conversation.go_template.as_deref().map(of_template);
        let controls = own_controls.as_ref().unwrap_or(&self.controls);
        let (mut omitted, mut preamble) = (Vec::new(), 0);
        let mut attempt = |start: usize| {
            let rendering = self.renderer.compose(&template, conversation, start)?;
            let (text, places) = expand(&rendering.text, &rendering.images, expansions, &self.image_frame)?;

            let mut prompt = self.encoder.encode(text, limit.tokens, controls)?;
            if self.renderer.leaves_bos_to_tokenizer(&template) {
                self.encoder.add_bos(&mut prompt);
            }
            check_length(&prompt, limit)?;
            prompt.images = self.slots(&prompt, &places);
            prompt.dropped =
                conversation.messages[..start].iter().filter(|old| old.role != Role::System).count();
            prompt.omitted = rendering.omitted.len();
            (omitted, preamble) = (rendering.omitted, rendering.preamble);
            Ok(prompt)
        };
        let prompt =
            if limit.truncate { truncate::fit(&conversation.messages, attempt) } else { attempt(0) }?;
        warn_about(&omitted);
        let preamble = prompt.offsets.iter().take_while(|bytes| bytes.end <= preamble).count();
        Ok((prompt, preamble))
    }

    /// A prompt with no template, which may spell control tokens.
    pub fn raw(
        &self,
        content: &Content,
        expansions: &[&str],
        add_special_tokens: bool,
        limit: Limit,
    ) -> Result<Prompt> {
        self.renderer.check_vision(content.images().next())?;
        let (mut text, mut markers) = (Text::default(), Vec::new());
        match content {
            Content::Text(whole) => text.push_template(whole),
            Content::Chunks(chunks) => chunks.iter().for_each(|chunk| match chunk {
                Chunk::Text(part) => text.push_template(part),
                Chunk::Image(_) => markers.push((text.len()..text.len(), markers.len())),
            }),
        }
        let (text, mut places) = expand(&text, &markers, expansions, &self.image_frame)?;
        let mut prompt;
        if limit.truncate {
            prompt = self.encoder.encode_tail(text, limit.tokens, &self.controls)?;
            let added = if add_special_tokens { self.encoder.added_length() } else { 0 };
            keep_last(&mut prompt, limit.tokens.saturating_sub(added), &mut places);
        } else {
            prompt = self.encoder.encode(text, limit.tokens, &self.controls)?;
        }
        if add_special_tokens {
            self.encoder.add_bos(&mut prompt);
            self.encoder.add_eos(&mut prompt);
        }
        check_length(&prompt, limit)?;
        prompt.images = self.slots(&prompt, &places);
        Ok(prompt)
    }

    fn slots(&self, prompt: &Prompt, places: &[(Range<usize>, usize)]) -> Vec<ImageSlot> {
        let mut slots: Vec<ImageSlot> =
            places.iter().map(|&(_, image)| ImageSlot { image, positions: Vec::new() }).collect();
        let image_tokens =
            prompt.tokens.iter().enumerate().filter(|(_, token)| Some(**token) == self.image_token);
        for (position, _) in image_tokens {
            let bytes = &prompt.offsets[position];
            let place = places.partition_point(|(place, _)| place.end <= bytes.start);
            if places.get(place).is_some_and(|(place, _)| place.start < bytes.end) {
                match slots[place].positions.last_mut() {
                    Some(last) if last.end == position => last.end += 1,
                    _ => slots[place].positions.push(position..position + 1),
                }
            }
        }
        slots
    }
}

type Places = Vec<(Range<usize>, usize)>;

/// Puts each image's expansion in place of its marker, and says where it landed.
fn expand(
    text: &Text,
    markers: &Places,
    expansions: &[&str],
    [before, after]: &[String; 2],
) -> Result<(Text, Places)> {
    let (mut expanded, mut places) = (Text::default(), Vec::new());
    let mut at = 0;
    for (marker, image) in markers {
        let missing = || Error::Tokenizer(format!("image {image} was given no expansion"));
        let expansion = expansions.get(*image).ok_or_else(missing)?;
        expanded.push_slice(text, at..marker.start);
        let frame = marker.start.saturating_sub(before.len())..marker.start;
        let is_framed = text[..marker.start].ends_with(before)
            && text.spans_in(frame).iter().all(|span| before.is_empty() || span.origin.piece().is_none());
        let expansion = if is_framed { expansion.to_string() } else { format!("{before}{expansion}{after}") };
        places.push((expanded.len()..expanded.len() + expansion.len(), *image));
        expanded.push_from(&expansion, Origin::Template);
        at = marker.end;
    }
    expanded.push_slice(text, at..text.len());
    Ok((expanded, places))
}

/// Drops tokens from the front. An image goes whole or not at all.
fn keep_last(prompt: &mut Prompt, count: usize, places: &mut Places) {
    let mut cut = prompt.tokens.len().saturating_sub(count);
    let first_byte = prompt.offsets.get(cut).map_or(prompt.text.len(), |first| first.start);
    let gone = places.partition_point(|(place, _)| place.start < first_byte);
    if let Some((place, _)) = places.drain(..gone).next_back() {
        cut = cut.max(prompt.offsets.partition_point(|bytes| bytes.start < place.end));
    }
    prompt.tokens.drain(..cut);
    prompt.offsets.drain(..cut);
}

fn check_length(prompt: &Prompt, limit: Limit) -> Result<()> {
    if prompt.tokens.len() > limit.tokens {
        return Err(Error::TooLong { tokens: prompt.tokens.len(), limit: limit.tokens, estimated: false });
    }
    Ok(())
}
