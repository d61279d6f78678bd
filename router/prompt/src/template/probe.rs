//! Learns what a template expects, by rendering small conversations.

use std::cell::Cell;

use serde_json::{Map, Value};
use tengen_jinja::{Origin, Text};

use super::repairs::{Repairs, TextBeforeCalls};
use super::switches::EFFORTS;
use super::{Context, Program, Template};
use crate::formats::ReasoningFormat;
use crate::tools::{OFFERED, RESULT, sample_chat};
use crate::turns::Annotated;
use crate::{Chunk, Content, Conversation, Error, Image, Message, Role};

const WORD: &str = "PROBE7f3a";
const MAX_MARKER_BYTES: usize = 64;

#[derive(Debug, Default)]
pub(crate) struct TemplateCapabilities {
    pub content: ContentFormat,
    /// False for a template that prints no message at all, where a missing one is no error.
    pub shows_messages: bool,
    /// It takes all system text in one variable of its own.
    pub has_system_slot: bool,
    /// It writes a system message that follows other turns in its place.
    pub takes_late_system: bool,
    /// The marker that follows an assistant's text.
    pub end_of_turn: Option<String>,
    /// It wants a call's arguments as a string of JSON.
    pub arguments_as_text: bool,
    pub shows_tools: bool,
    pub shows_images: bool,
    /// What it writes for an image has the origin `Placeholder`.
    pub marks_images: bool,
    /// The text that it wrote in the probes. Unlike its literals, this has the markers that it builds from roles.
    pub written: String,
    pub reasoning: Option<&'static ReasoningFormat>,
    /// The values of `reasoning_effort` that it takes. Empty if it takes all, or reads none.
    pub efforts: Vec<&'static str>,
    /// What past turns with reasoning or with text before their calls need.
    pub repairs: Repairs,
}

/// The form of content that a template reads.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum ContentFormat {
    #[default]
    String,
    Parts,
    Both,
}

pub(super) fn probe_capabilities(template: &mut Template, named_tokens: &Map<String, Value>) {
    // A request can bring a template, so one that runs away gets a single budget, not one for each probe.
    let ran_away = Cell::new(false);
    let repaired = |template: &Template, conversation: Conversation, repairs: Repairs| {
        if ran_away.get() {
            return None;
        }
        let now = jiff::civil::date(2026, 1, 1).into();
        let context = Context { conversation: &conversation, named_tokens, image_marker: "<image>", now };
        let mut turns = Annotated::new(&conversation, 0).turns;
        repairs.apply(&mut turns, &[]);
        let rendered = template.render(&turns, context);
        ran_away.set(matches!(rendered, Err(Error::Runaway(_))));
        rendered.ok()
    };
    let render = |template: &Template, conversation| repaired(template, conversation, Repairs::default());
    let user = |chunks| {
        Conversation::new(vec![Message { content: Content::Chunks(chunks), ..Message::new(Role::User, "") }])
    };
    let word = || Chunk::Text(WORD.into());

    let [string, parts] = [ContentFormat::String, ContentFormat::Parts].map(|format| {
        template.capabilities.content = format;
        render(template, user(vec![word()])).filter(|text| text.contains(WORD))
    });
    template.capabilities.shows_messages = string.is_some() || parts.is_some();
    template.capabilities.content = match (string.is_some_and(unquoted), parts.is_some_and(unquoted)) {
        _ if !template.is_standard() => ContentFormat::String,
        (_, false) => ContentFormat::String,
        (false, true) => ContentFormat::Parts,
        (true, true) => ContentFormat::Both,
    };

    if matches!(template.program, Program::Go(_)) || template.is_legacy() {
        template.capabilities.has_system_slot = true;
        let messages = vec![Message::new(Role::System, WORD), Message::new(Role::User, "a")];
        let shown = render(template, Conversation::new(messages)).is_some_and(|text| text.contains(WORD));
        template.capabilities.has_system_slot = shown || template.is_legacy();
    }

    let with_image = render(template, user(vec![Chunk::Image(Image::default()), word()]));
    let reads_chunks = template.capabilities.content != ContentFormat::String || !template.is_standard();
    let without = render(template, user(vec![word()]));
    template.capabilities.shows_images =
        reads_chunks && with_image.as_deref().is_some_and(|text| Some(text) != without.as_deref());
    template.capabilities.marks_images = (with_image.iter().flat_map(Text::runs))
        .any(|(run, origin)| origin == Origin::Placeholder(0) && !run.trim().is_empty());

    let mut round_trip = render(template, tool_round_trip());
    if round_trip.is_none() {
        template.capabilities.arguments_as_text = true;
        round_trip = render(template, tool_round_trip());
        template.capabilities.arguments_as_text = round_trip.is_some();
    }
    let offer = render(template, Conversation { tools: tool_round_trip().tools, ..user(vec![word()]) });
    template.capabilities.shows_tools = offer.as_ref().is_some_and(|text| text.contains(OFFERED));
    template.capabilities.shows_messages |= offer.as_ref().is_some_and(|text| text.contains(WORD));

    let messages =
        [Role::System, Role::User, Role::Assistant, Role::User].map(|role| Message::new(role, "a"));
    let chats = [0, 1].map(|first| render(template, Conversation::new(messages[first..].to_vec())));
    for text in chats.into_iter().chain([with_image, round_trip, offer]).flatten() {
        let own_text = text.runs().map(|(run, origin)| origin.piece().map_or(run, |_| "\0"));
        template.capabilities.written.extend(own_text);
    }

    let reasoning =
        ReasoningFormat::recognise(&[template.literals(), &template.capabilities.written].concat());
    template.capabilities.reasoning = reasoning;
    let dialogue = |role| {
        let turns = [(Role::User, "a"), (Role::Assistant, RESULT), (Role::User, "b"), (role, WORD)];
        Conversation::new(turns.into_iter().map(|(role, text)| Message::new(role, text)).collect())
    };
    // A template that only checks that roles alternate takes one in the assistant's place, and not in the user's.
    let (last, mut before_user) = (dialogue(Role::System), dialogue(Role::System));
    before_user.messages.swap(2, 3);
    template.capabilities.takes_late_system = !template.capabilities.has_system_slot
        && [last, before_user]
            .into_iter()
            .all(|chat| render(template, chat).is_some_and(|text| text.find(WORD) > text.find(RESULT)));
    // In channels, that marker ends a message, and the turn may go on.
    if !reasoning.is_some_and(|format| format.channels) {
        // Some templates write nothing after the last turn, and their models end it with the next one's start.
        let end_of_turn = |turns: usize| {
            let messages = dialogue(Role::User).messages[..turns].to_vec();
            let chat = Conversation { add_generation_prompt: Some(false), ..Conversation::new(messages) };
            marker_after(&render(template, chat)?, RESULT)
        };
        template.capabilities.end_of_turn = end_of_turn(2).or_else(|| end_of_turn(3));
    }
    if template.is_standard() {
        template.capabilities.repairs = needed_repairs(|chat, repairs| repaired(template, chat, repairs));
    }
    if template.reads("reasoning_effort") {
        let takes = |effort: &&str| {
            let kwargs = Map::from_iter([("reasoning_effort".into(), (*effort).into())]);
            render(template, Conversation { kwargs, ..user(vec![word()]) }).is_some()
        };
        let taken: Vec<_> = EFFORTS.into_iter().filter(takes).collect();
        let listed = reasoning.map_or(&[][..], |format| format.efforts);
        template.capabilities.efforts = if taken.len() < EFFORTS.len() { taken } else { listed.into() };
    }
}

fn needed_repairs(render: impl Fn(Conversation, Repairs) -> Option<Text>) -> Repairs {
    let calling = |text: &str, reasoning: Option<&str>| {
        let mut chat = tool_round_trip();
        (chat.messages[1].content, chat.messages[1].reasoning) =
            (Content::Text(text.into()), reasoning.map(String::from));
        chat
    };
    let as_sent = |chat| render(chat, Repairs::default());
    let shown = |text: Option<Text>| text.is_some_and(|text| text.contains(WORD) && unquoted(text));
    let as_chunk = Repairs { reasoning_as_chunk: true, ..Repairs::default() };
    if !shown(as_sent(calling("", Some(WORD)))) {
        return if shown(render(calling("", Some(WORD)), as_chunk)) { as_chunk } else { Repairs::default() };
    }
    let Some(with_text) = as_sent(calling(WORD, None)) else { return Repairs::default() };
    let after_result = with_text.find(RESULT).is_some_and(|result| with_text.find(WORD) > Some(result));
    let unprompted = Conversation { add_generation_prompt: Some(false), ..calling(WORD, None) };
    let text_before_calls = if as_sent(calling(WORD, Some(WORD))).is_none() {
        TextBeforeCalls::Refused
    } else if after_result && as_sent(unprompted) == Some(with_text) {
        TextBeforeCalls::Misplaced
    } else {
        TextBeforeCalls::Kept
    };
    Repairs { text_before_calls, ..Repairs::default() }
}

/// The tag in angle brackets that follows `word`, if only whitespace is between them.
fn marker_after(text: &str, word: &str) -> Option<String> {
    let rest = text.split_once(word)?.1.trim_start();
    let marker = &rest[..=rest.find('>')?];
    (marker.starts_with('<') && marker.len() <= MAX_MARKER_BYTES).then(|| marker.into())
}

/// Quotes around the word mean that the template printed the whole list of parts, not their text.
fn unquoted(text: Text) -> bool {
    !text.contains(&format!("'{WORD}'")) && !text.contains(&format!("\"{WORD}\""))
}

fn tool_round_trip() -> Conversation {
    let mut chat =
        sample_chat(&Conversation { tools: vec![Value::Null], ..Conversation::default() }, 1, "probe000");
    chat.messages[2].name = Some(chat.messages[1].tool_calls[0].name.clone());
    chat
}
