//! Turns an input into a prompt: tools are planned, images fetched, the template run, the text tokenized.

use tengen_images::{ImageError, ImageRequest, PreparedImage};
use tengen_prompt::{ChatPlan, Content, Detail, Image, Limit, Prompt, Renderer};

use super::request::{MAX_MESSAGES, MAX_SCHEMA_BYTES, MAX_TOOLS};
use super::{Chat, Input, Pipeline, RequestHandle, Settings, at_most};
use crate::error::{Error, Kind, Result};

/// A prompt can be measured although it is too long to run, up to this many tokens.
const MAX_INSPECTED_TOKENS: usize = 1 << 18;

/// Makes a chat ready for its template. `tengen render` shares this with the server.
pub fn compose(chat: &mut Chat, renderer: &Renderer) -> Result<ChatPlan> {
    let conversation = &mut chat.conversation;
    at_most("messages", conversation.messages.len(), MAX_MESSAGES, "messages")?;
    at_most("tools", conversation.tools.len(), MAX_TOOLS, "tools")?;
    let bytes = conversation.tools.iter().map(|tool| tool.to_string().len()).sum();
    at_most("tools", bytes, MAX_SCHEMA_BYTES, "bytes")?;
    renderer.accept(conversation)?;
    if renderer.capabilities().thinking {
        chat.thinking.apply(&mut conversation.kwargs);
    }
    if chat.keeps_system_in_place {
        renderer.keep_system_messages_in_place(conversation);
    }
    Ok(renderer.plan_chat(conversation, &chat.tools)?)
}

/// An input that has been checked, with its tools planned and its images fetched.
pub(super) struct Preprocessed {
    input: Input,
    pub plan: Option<ChatPlan>,
    pub images: Vec<PreparedImage>,
}

impl RequestHandle {
    pub(super) async fn preprocess(&self, inputs: Vec<Input>) -> Result<Vec<Preprocessed>> {
        let preprocess_all = |pipeline: &Pipeline| {
            inputs.into_iter().map(|input| Preprocessed::new(input, pipeline)).collect()
        };
        let mut inputs: Vec<Preprocessed> = self.work(preprocess_all).await?;
        for input in &mut inputs {
            input.fetch_images(self.pipeline()).await?;
        }
        Ok(inputs)
    }

    /// The prompt that generation would run, even if it is too long for that.
    pub async fn inspect(&self, input: Input, settings: Settings) -> Result<Prompt> {
        let inputs = self.preprocess(vec![input]).await?;
        let measure = move |pipeline: &Pipeline| match inputs[0].truncates() {
            true => inputs[0].fit(&settings, pipeline),
            false => inputs[0].prompt(pipeline, pipeline.max_input_tokens.max(MAX_INSPECTED_TOKENS)),
        };
        self.work(measure).await.map(|(prompt, _)| prompt).inspect(|_| self.prepared())
    }
}

impl Preprocessed {
    fn new(mut input: Input, pipeline: &Pipeline) -> Result<Self> {
        let mut plan = None;
        match &mut input {
            Input::Chat(chat) => {
                pipeline.check_ids("context", chat.context.iter().copied())?;
                check_effort(chat, pipeline.renderer())?;
                plan = Some(compose(chat, pipeline.renderer())?);
            }
            Input::Raw(raw) => {
                if let (true, Content::Text(text)) = (raw.shorthand, &mut raw.content) {
                    raw.content = pipeline.renderer().raw_content(std::mem::take(text), &raw.field);
                }
            }
            Input::Tokens { field, tokens } => pipeline.check_ids(field, tokens.iter().copied())?,
        }
        Ok(Self { input, plan, images: Vec::new() })
    }

    /// The request's field that holds the prompt.
    pub fn field(&self) -> &str {
        match &self.input {
            Input::Chat(_) => "messages",
            Input::Raw(raw) => &raw.field,
            Input::Tokens { field, .. } => field,
        }
    }

    async fn fetch_images(&mut self, pipeline: &Pipeline) -> Result<()> {
        let sent: Vec<&Image> = match &self.input {
            Input::Chat(chat) => chat.conversation.images().collect(),
            Input::Raw(raw) => raw.content.images().collect(),
            Input::Tokens { .. } => Vec::new(),
        };
        let Some(first) = sent.first() else { return Ok(()) };
        let Some(images) = &pipeline.images else {
            return Err(Error::invalid(&first.path, "this model is text-only, and does not support images"));
        };
        let request = |image: &&Image| ImageRequest {
            source: image.source.clone(),
            detail: match image.detail {
                Detail::Auto => tengen_images::Detail::Auto,
                Detail::Low => tengen_images::Detail::Low,
                Detail::High => tengen_images::Detail::High,
            },
        };
        self.images = images.prepare(sent.iter().map(request).collect()).await.map_err(|failure| {
            let kind =
                if matches!(failure.error, ImageError::Busy) { Kind::Overloaded } else { Kind::Invalid };
            Error::new(kind, failure.error).at(&sent[failure.index].path)
        })?;
        Ok(())
    }

    fn truncates(&self) -> bool {
        matches!(&self.input, Input::Chat(chat) if chat.truncate)
    }

    /// A prompt that fits the context, and the tokens of a chat's preamble. Where turns may be dropped, they
    /// also make room for the answer.
    pub fn fit(&self, settings: &Settings, pipeline: &Pipeline) -> Result<(Prompt, usize)> {
        let narrowed = settings.context_limit.filter(|&(_, limit)| limit < pipeline.max_input_tokens);
        let limit = narrowed.map_or(pipeline.max_input_tokens, |(_, limit)| limit);
        let roomy =
            pipeline.max_total_tokens.saturating_sub(settings.length.reserve(pipeline.max_total_tokens));
        if self.truncates() && roomy < limit {
            match self.prompt(pipeline, roomy) {
                Err(error) if error.kind == Kind::TooLong => {}
                prompt => return prompt,
            }
        }
        self.prompt(pipeline, limit).map_err(|error| match (error.kind, narrowed) {
            (Kind::TooLong, Some((field, _))) => error.and(format_args!(" with this {field}; raise it")),
            _ => error,
        })
    }

    /// A prompt of at most `limit` tokens.
    fn prompt(&self, pipeline: &Pipeline, limit: usize) -> Result<(Prompt, usize)> {
        let expansions: Vec<_> = self.images.iter().map(|image| image.expansion.as_str()).collect();
        let too_long = |tokens, estimated| tengen_prompt::Error::TooLong { tokens, limit, estimated };
        let prompt = match &self.input {
            Input::Chat(chat) => {
                let kept = if chat.truncate { 0 } else { chat.context.len() };
                let room = Limit { tokens: limit.saturating_sub(kept), truncate: chat.truncate };
                match pipeline.prompter.chat_with_preamble(&chat.conversation, &expansions, room) {
                    Ok(whole) if chat.context.is_empty() => Ok(whole),
                    Ok((prompt, _)) => Ok((after_context(prompt, &chat.context, limit, pipeline), 0)),
                    Err(tengen_prompt::Error::TooLong { tokens, estimated, .. }) => {
                        Err(too_long(tokens + kept, estimated))
                    }
                    Err(error) => Err(error),
                }
            }
            Input::Raw(raw) => {
                let tokens = limit.min(raw.keep_last.unwrap_or(limit));
                let limit = Limit { tokens, truncate: raw.keep_last.is_some() };
                pipeline.prompter.raw(&raw.content, &expansions, true, limit).map(|prompt| (prompt, 0))
            }
            Input::Tokens { tokens, .. } if tokens.len() > limit => Err(too_long(tokens.len(), false)),
            Input::Tokens { tokens, .. } => {
                let text = pipeline.vocabulary().decode(tokens);
                Ok((Prompt { text, tokens: tokens.clone(), ..Prompt::default() }, 0))
            }
        };
        let features: u32 = self.images.iter().map(|image| image.chunk.features).sum();
        prompt.map_err(|error| match Error::from(error) {
            error if error.kind == Kind::TooLong && features > 0 => {
                let advice = "\"detail\": \"low\" or a lower --max-image-tokens gives fewer";
                error.at(self.field()).and(format_args!(" (its images take {features} tokens; {advice})"))
            }
            error if error.kind == Kind::TooLong => error.at(self.field()),
            error => error,
        })
    }
}

/// A model without reasoning accepts only the efforts `none` and `minimal`.
fn check_effort(chat: &Chat, renderer: &Renderer) -> Result<()> {
    let effort = chat.conversation.kwargs.get("reasoning_effort");
    let wanted = effort.is_some_and(|effort| !effort.is_null() && effort != "none" && effort != "minimal");
    if wanted && chat.conversation.go_template.is_none() && !renderer.capabilities().thinking {
        return Err(Error::invalid("reasoning_effort", "this model does not support thinking; leave it out"));
    }
    Ok(())
}

/// Puts an earlier exchange in front, with its BOS as the only one. Its oldest turns go if the whole
/// would pass `limit`.
fn after_context(mut prompt: Prompt, context: &[u32], limit: usize, pipeline: &Pipeline) -> Prompt {
    let Some(first) = context.first() else { return prompt };
    let tokenizer = pipeline.prompter.tokenizer();
    let added = tokenizer.encode_fast("", true).is_ok_and(|empty| empty.get_ids().first() == Some(first));
    let replaced = usize::from(added && prompt.tokens.first() == Some(first));
    let (bos, mut turns) = context.split_at(usize::from(added));
    let Some(room) = (limit + replaced).checked_sub(prompt.tokens.len() + bos.len()) else { return prompt };
    while turns.len() > room {
        let end = turns.iter().position(|id| pipeline.model.eos_ids.contains(id));
        turns = &turns[end.map_or(turns.len(), |end| end + 1)..];
        prompt.dropped += 1;
    }
    let context = [bos, turns].concat();
    prompt.tokens.splice(..replaced, context.iter().copied());
    prompt.offsets.splice(..replaced, context.iter().map(|_| 0..0));
    let shift = context.len() - replaced;
    for range in prompt.images.iter_mut().flat_map(|slot| &mut slot.positions) {
        *range = range.start + shift..range.end + shift;
    }
    prompt
}

impl Pipeline {
    pub(super) fn check_ids(&self, field: &str, mut ids: impl Iterator<Item = u32>) -> Result<()> {
        let size = self.vocabulary_size;
        ids.find(|&id| id >= size).map_or(Ok(()), |id| {
            Err(Error::invalid(field, format_args!("{id} is not a token id; this model's are below {size}")))
        })
    }
}
