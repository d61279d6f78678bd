//! Turns a conversation into text: picks the template, and the first layout that it takes whole.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use jiff::civil::DateTime;
use serde_json::{Map, Value};
use tengen_jinja::{Origin, Span, Text};
use tengen_model::{ChatTemplates, ModelFolder, TemplateSource};

use crate::context::Context;
use crate::formats::CallFormat;
use crate::layout::Layout;
use crate::template::{Repairs, Template};
use crate::tools::{ChatPlan, ProbedTemplate, ToolProbes, ToolSettings, ToolSupport};
use crate::turns::{Annotated, PieceKind, Turn};
use crate::{
    Content, Conversation, Error, LoadError, MergeMessages, PromptOptions, Result, Role, SystemPlacement,
    audit, layout, markdown, tools,
};

/// Stands for an image when there is no model to say what does.
const USUAL_IMAGE_MARKER: &str = "<image>";
const RESERVED_KWARGS: [&str; 3] = ["messages", "add_generation_prompt", "continue_final_message"];

pub struct Renderer {
    default: Arc<Template>,
    tool_use: Option<Arc<Template>>,
    tool_probes: ToolProbes,
    named_tokens: Map<String, Value>,
    options: PromptOptions,
    image_marker: Option<String>,
    takes_images: bool,
    /// The template is not the tokenizer's own, so the tokenizer still decides about BOS.
    borrowed: bool,
    now: Option<DateTime>,
    /// The format of calls, if it is the model's own.
    call_format: Option<&'static CallFormat>,
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Capabilities {
    /// The template itself shows tool definitions.
    pub tools: bool,
    pub thinking: bool,
    pub images: bool,
    /// Fill-in-the-middle.
    pub insert: bool,
}

/// Whether the model sees images.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum VisionSupport<'a> {
    TextOnly,
    /// It does, and templates write this token for each.
    Marker(&'a str),
    /// There is no model to ask, so it does if the template shows them.
    Unknown,
}

/// The text of a prompt, before images are expanded.
pub(crate) struct Rendering {
    pub text: Text,
    /// Each marker, and the image that it stands for.
    pub images: Vec<(Range<usize>, usize)>,
    /// What the template left out, where that is no reason to refuse.
    pub omitted: Vec<Error>,
    omits_call: bool,
    /// The bytes before the first text or image of a message that is no system message.
    pub preamble: usize,
}

impl Renderer {
    /// Reads the templates in `folder`, or only the files that `options` name. `tokens` has pairs such as
    /// `("bos_token", "<s>")`, which win over the model's.
    pub fn load(
        folder: Option<&Path>,
        options: &PromptOptions,
        vision: VisionSupport,
        tokens: &[(&str, &str)],
    ) -> Result<Self, LoadError> {
        let image_marker = match vision {
            VisionSupport::Marker(marker) => Some(marker.to_owned()),
            VisionSupport::TextOnly | VisionSupport::Unknown => None,
        };
        let (template, config) = (options.chat_template.as_deref(), options.tokenizer_config_path.as_deref());
        let ChatTemplates { default, tool_use, of_processor, mut named_tokens } =
            ChatTemplates::find(folder.map(ModelFolder), template, config, image_marker.is_some())?;
        named_tokens.extend(tokens.iter().map(|&(name, token)| (name.to_owned(), token.into())));
        let borrowed = of_processor || default.is_none();
        let default = default.unwrap_or_else(|| {
            tracing::warn!(
                "The model has no chat template, so chats become a plain Q:/A: transcript. \
                 Give one with --chat-template FILE."
            );
            let text = include_str!("template/transcript.jinja").into();
            TemplateSource { text, file: "built-in template".into() }
        });
        let compile = |TemplateSource { text, file }: TemplateSource| {
            if text.trim().is_empty() {
                return Err(LoadError::new(&file, "the chat template is empty"));
            }
            let is_go = file.extension().is_some_and(|extension| extension.eq_ignore_ascii_case("gotmpl"));
            let template = if is_go { Template::go(text) } else { Template::jinja(text, &named_tokens) };
            template.map(Arc::new).map_err(|error| LoadError::new(&file, error))
        };
        let default = compile(default)?;
        let mut renderer = Self {
            tool_probes: ToolProbes::default(),
            takes_images: image_marker.is_some()
                || (vision == VisionSupport::Unknown && default.capabilities.shows_images),
            default,
            tool_use: tool_use.map(compile).transpose()?,
            named_tokens,
            options: options.clone(),
            image_marker,
            borrowed,
            now: None,
            call_format: None,
        };
        // A chat has no tools, has tools that `tool_choice` withdrew, or offers them.
        let [_, _, support] = [(false, 0), (true, 0), (true, 1)].map(|(sent_tools, offered)| {
            let conversation = Conversation { tools: vec![Value::Null; offered], ..Conversation::default() };
            renderer.tool_support(&conversation, sent_tools)
        });
        renderer.call_format = support.recognised.then_some(support.format);
        if renderer.capabilities().tools && !support.recognised {
            tracing::warn!(
                "The chat template takes tools, but its tool call format is unknown. The model's calls will come \
                 back as text unless tool_choice forces one."
            );
        }
        Ok(renderer)
    }

    /// Stops the clock that templates read.
    pub fn set_now(&mut self, now: DateTime) {
        self.now = Some(now);
    }

    /// Whether the operator has asked that messages reach the template as they were sent.
    pub fn is_exact(&self) -> bool {
        self.options.merge_messages == MergeMessages::Never
    }

    /// The template's text. Some models have another for conversations with tools.
    pub fn source(&self, with_tools: bool) -> &str {
        self.variant(with_tools).source()
    }

    /// A token that the tokenizer's configuration names, such as `eos_token`.
    pub fn special_token(&self, name: &str) -> Option<&str> {
        self.named_tokens.get(name)?.as_str()
    }

    /// Tokens that end the model's turn, though its config may not list them.
    pub fn turn_ends(&self) -> &'static [&'static str] {
        self.call_format.map_or(&[], |format| format.turn_ends)
    }

    /// The marker with which the template ends the assistant's turn, such as `<|im_end|>`.
    pub fn end_of_turn(&self) -> Option<&str> {
        self.default.capabilities.end_of_turn.as_deref()
    }

    /// Joins system messages in mid-conversation to the user's turns, unless the template leaves them in place.
    /// Moving them to the front would change the start of the prompt each time that one is added.
    pub fn keep_system_messages_in_place(&self, conversation: &mut Conversation) {
        let template = self.variant(!conversation.tools.is_empty());
        if self.options.system_placement == SystemPlacement::Auto
            && !self.is_exact()
            && !template.capabilities.takes_late_system
        {
            layout::join_late_system_messages(&mut conversation.messages);
        }
    }

    pub fn capabilities(&self) -> Capabilities {
        let template = &self.default;
        let switches = ["enable_thinking", "thinking", "think", "reasoning_effort", "reasoning_content"];
        Capabilities {
            tools: self.variant(true).capabilities.shows_tools,
            thinking: switches.iter().any(|name| template.reads(name))
                || template.capabilities.reasoning.is_some(),
            images: self.takes_images,
            insert: template.reads("suffix") && template.reads("prompt"),
        }
    }

    /// The first step for a chat: reads the markdown shorthand, and refuses what the model cannot do.
    pub fn accept(&self, conversation: &mut Conversation) -> Result<()> {
        if conversation.messages.is_empty() {
            return Err(Error::invalid("messages", "is empty; send at least one message"));
        }
        if conversation.add_generation_prompt == Some(true)
            && conversation.continue_final_message == Some(true)
        {
            let reason = "cannot be true together with add_generation_prompt; choose one";
            return Err(Error::invalid("continue_final_message", reason));
        }
        if let Some(name) = RESERVED_KWARGS.iter().find(|name| conversation.kwargs.contains_key(**name)) {
            let reason = "belongs at the top of the request";
            return Err(Error::invalid(format!("chat_template_kwargs.{name}"), reason));
        }
        conversation.suffix.take_if(|suffix| suffix.is_empty());
        if conversation.suffix.is_some() {
            let template = self.template_for(conversation)?;
            if !template.reads("suffix") || !template.reads("prompt") {
                let reason = "this model does not support insert: its template has no suffix";
                return Err(Error::invalid("suffix", reason));
            }
        }
        for message in conversation.messages.iter_mut().filter(|message| message.role == Role::User) {
            if let (Content::Text(text), None) = (&mut message.content, &message.tool_call_id) {
                let path = if message.path.is_empty() {
                    "prompt".into()
                } else {
                    format!("{}.content", message.path)
                };
                message.content = self.raw_content(std::mem::take(text), &path);
            }
        }
        self.check_vision(conversation.images().next())
    }

    /// The second step for a chat: checks the tools, and rewrites whatever of them the template would lose.
    pub fn plan_chat(&self, chat: &mut Conversation, settings: &ToolSettings) -> Result<ChatPlan> {
        let sent_tools = !chat.tools.is_empty();
        let template = self.variant(sent_tools);
        if !self.is_exact() && chat.go_template.is_none() {
            template.translate_switches(&mut chat.kwargs);
        }
        tools::plan(chat, settings, template.capabilities.reasoning, |chat| {
            self.tool_support(chat, sent_tools)
        })
    }

    fn tool_support(&self, conversation: &Conversation, sent_tools: bool) -> ToolSupport {
        let render = &|probe: &Conversation| self.render_as_sent(probe).ok();
        let template = ProbedTemplate { source: self.source(sent_tools), render, exact: self.is_exact() };
        self.tool_probes.get(conversation, sent_tools, &template)
    }

    fn repairs(&self, template: &Template, chat: &Conversation) -> Repairs {
        let mut repairs = if self.is_exact() { Repairs::default() } else { template.capabilities.repairs };
        let has_tools = !chat.tools.is_empty();
        if has_tools || chat.messages.iter().any(|message| !message.tool_calls.is_empty()) {
            let support = self.tool_support(chat, has_tools);
            repairs.calls = support.spells_calls().then_some(support.format);
            repairs.tools = (support.spells && !support.shows_tools).then_some(support.format);
        }
        repairs
    }

    /// The first step for a raw prompt: reads the markdown shorthand. `path` names the text in errors.
    pub fn raw_content(&self, text: String, path: &str) -> Content {
        if self.takes_images && self.options.markdown_images {
            markdown::expand(text, path)
        } else {
            Content::Text(text)
        }
    }

    /// The prompt for an accepted conversation, with one marker for each image.
    pub fn render(&self, conversation: &Conversation) -> Result<String> {
        let rendering = self.compose(&*self.template_for(conversation)?, conversation, 0)?;
        warn_about(&rendering.omitted);
        Ok(rendering.text.into_string())
    }

    /// What the template makes of the messages as they are: nothing is merged, moved or checked.
    pub fn render_as_sent(&self, conversation: &Conversation) -> Result<String> {
        let template = self.template_for(conversation)?;
        let turns = arrange(&template, Layout::AS_SENT, &Annotated::new(conversation, 0));
        template.render(&turns, self.context(conversation)).map(Text::into_string)
    }

    pub(crate) fn check_vision(&self, first: Option<&crate::Image>) -> Result<()> {
        match first {
            Some(image) if !self.takes_images => {
                let cause = match self.image_marker {
                    Some(_) => "it is served without its vision tower, as with --text-only",
                    None => "as served, it has no vision capability",
                };
                let reason = format!("this model does not support images ({cause}); send text only");
                Err(Error::invalid(&image.path, reason))
            }
            _ => Ok(()),
        }
    }

    pub(crate) fn refuse_images(&mut self) {
        self.takes_images = false;
    }

    pub(crate) fn image_marker(&self) -> Option<&str> {
        self.image_marker.as_deref()
    }

    pub(crate) fn leaves_bos_to_tokenizer(&self, template: &Template) -> bool {
        self.borrowed || !template.is_standard()
    }

    /// Everything that the model's templates can write, and the markers of its calls.
    pub(crate) fn written(&self) -> String {
        let templates = [&self.default].into_iter().chain(&self.tool_use);
        let texts = templates.flat_map(|template| [template.literals(), &template.capabilities.written]);
        let texts = texts.chain(self.call_format.iter().flat_map(|format| format.markers).copied());
        texts.chain(self.named_tokens.values().filter_map(Value::as_str)).collect::<Vec<_>>().join("\0")
    }

    pub(crate) fn template_for(&self, conversation: &Conversation) -> Result<Arc<Template>> {
        match &conversation.go_template {
            Some(source) => Template::go(source.clone())
                .map(Arc::new)
                .map_err(|error| Error::invalid("template", error.to_string())),
            None => Ok(self.variant(!conversation.tools.is_empty()).clone()),
        }
    }

    fn variant(&self, with_tools: bool) -> &Arc<Template> {
        self.tool_use.as_ref().filter(|_| with_tools).unwrap_or(&self.default)
    }

    fn context<'a>(&'a self, conversation: &'a Conversation) -> Context<'a> {
        let now = self.now.unwrap_or_else(|| jiff::ZonedDateTime::now().datetime());
        let image_marker = self.image_marker().unwrap_or(USUAL_IMAGE_MARKER);
        Context { conversation, named_tokens: &self.named_tokens, image_marker, now }
    }

    /// Renders the messages from `start` on, and the system messages before it.
    pub(crate) fn compose(
        &self,
        template: &Template,
        chat: &Conversation,
        start: usize,
    ) -> Result<Rendering> {
        let mut outcome = self.try_layouts(template, chat, start);
        for rewrite in [tools::defaults::completed, tools::defaults::flattened] {
            if matches!(outcome, Err(Error::Template(_) | Error::Runaway(_)))
                && !self.is_exact()
                && let Some(tools) = rewrite(&chat.tools)
            {
                outcome = self.try_layouts(template, &Conversation { tools, ..chat.clone() }, start);
            }
        }
        outcome
    }

    /// Renders the first layout that the template takes whole.
    fn try_layouts(&self, template: &Template, chat: &Conversation, start: usize) -> Result<Rendering> {
        let merge = match self.options.merge_messages {
            // A legacy template has no place for a second prompt in a row.
            MergeMessages::Auto if template.is_legacy() => MergeMessages::Always,
            chosen => chosen,
        };
        let (annotated, repairs) = (Annotated::new(chat, start), self.repairs(template, chat));
        let mut tried: Vec<Vec<Turn>> = Vec::new();
        let mut fallback = Err(Error::Template("no layout was tried".into()));
        for layout in Layout::candidates(merge, self.options.system_placement, chat.dialect) {
            let mut turns = arrange(template, layout, &annotated);
            repairs.apply(&mut turns, &chat.tools);
            if tried.contains(&turns) {
                continue;
            }
            match self.attempt(template, &annotated, &turns, chat) {
                // Some templates take the first turn for the user's, whatever it is.
                Ok(rendering) if rendering.omits_call => fallback = fallback.or(Ok(rendering)),
                settled @ (Ok(_) | Err(Error::Runaway(_))) => return settled,
                // An error about a turn that the client never sent would mislead.
                Err(_) if layout.adds_turns() => {}
                Err(error) => fallback = fallback.or(Err(error)),
            }
            tried.push(turns);
        }
        fallback
    }

    fn attempt(
        &self,
        template: &Template,
        annotated: &Annotated,
        turns: &[Turn],
        conversation: &Conversation,
    ) -> Result<Rendering> {
        let context = self.context(conversation);
        let text = template.render(turns, context)?;
        let mut missing = audit::missing_pieces(annotated, &text);
        if !missing.is_empty()
            && let Ok(plain) = template.render(&audit::with_plain_text(turns, &missing), context)
        {
            let still_missing = audit::missing_pieces(annotated, &plain);
            missing.retain(|piece| still_missing.binary_search(piece).is_ok());
        }

        // With both settings chosen, the operator has asked for what transformers renders, gaps included.
        let pinned = self.options.merge_messages != MergeMessages::Auto
            && self.options.system_placement != SystemPlacement::Auto;
        let tolerant = template.is_standard() && (pinned || !template.capabilities.shows_messages);
        let missing = missing.into_iter().map(|piece| &annotated.pieces[piece as usize]);
        if let Some(piece) = missing.clone().find(|piece| !tolerant && audit::is_essential(piece)) {
            return Err(audit::lost(piece));
        }
        let omits_call = missing.clone().any(|piece| matches!(piece.kind, PieceKind::Call(_)));
        let mut omitted: Vec<Error> = missing.map(audit::lost).collect();

        let mut images = Vec::new();
        if let Some(marker) = &self.image_marker {
            images = audit::place_images(&text, turns, marker, conversation)?;
        } else if template.capabilities.marks_images {
            match audit::check_images(&text, turns, conversation) {
                Err(lost) if tolerant => omitted.push(lost),
                checked => checked?,
            }
        }
        let is_dialogue = |span: &&Span| match span.origin.piece() {
            Some(piece) => {
                annotated.pieces.get(piece as usize).is_some_and(|piece| piece.message.role != Role::System)
            }
            None => span.origin != Origin::Template,
        };
        let preamble = text.spans().iter().find(is_dialogue).map_or(0, |span| span.range.start);
        Ok(Rendering { text, images, omitted, omits_call, preamble })
    }
}

fn arrange<'a>(template: &Template, layout: Layout, annotated: &Annotated<'a>) -> Vec<Turn<'a>> {
    let layout = if template.capabilities.has_system_slot { layout.with_system_lifted() } else { layout };
    layout.arrange(&annotated.turns)
}

pub(crate) fn warn_about(omitted: &[Error]) {
    match omitted {
        [] => {}
        [only] => tracing::warn!("{only}"),
        [first, rest @ ..] => tracing::warn!("{first} (and {} more)", rest.len()),
    }
}
