//! Rewrites tools, calls and results into forms that a template with little or no notion of them keeps.

use std::collections::HashMap;

use serde_json::{Value, json};
use tengen_jinja::Origin;

use super::spelling::{spaced, spell_calls, spell_tools};
use crate::formats::{CallFormat, GENERIC, TOOL_CALL, TOOL_CALL_END};
use crate::{Chunk, Content, Conversation, Message, Role, ToolCall};

/// Follows results that are given as the user's words. Without a question, small models just repeat them.
const AFTER_RESULTS: &str = "What does this tell me, or what comes next?";

/// Moves the tools into the system text, with how to call them.
pub(super) fn describe_tools(conversation: &mut Conversation, format: &CallFormat) {
    let tools = std::mem::take(&mut conversation.tools);
    let text = if format.spelled { spell_tools(format, &tools).into_string() } else { generic_offer(&tools) };
    match conversation.messages.first_mut() {
        Some(first) if first.role == Role::System => append(&mut first.content, "\n\n", &text),
        _ => conversation.messages.insert(0, Message::new(Role::System, text)),
    }
}

fn generic_offer(tools: &[Value]) -> String {
    let functions: String = tools.iter().map(|tool| spaced(&tool["function"]) + "\n").collect();
    format!(
        "You can call these functions:\n<tools>\n{functions}</tools>\n\n\
         If none is needed, answer in plain text. To call functions, reply with a list of calls in this form:\n\
         {TOOL_CALL}[{{\"name\": \"function name\", \"arguments\": {{\"parameter\": \"value\"}}}}]{TOOL_CALL_END}"
    )
}

/// Writes past calls into their messages' text, and unless the template `shows_results`, makes each
/// run of results one user message. Ids appear where order alone would not pair results with calls.
pub(super) fn history_as_text(messages: &mut Vec<Message>, format: Option<&CallFormat>, shows_results: bool) {
    let mut names = HashMap::new();
    let mut only_call = None;
    let mut rest = std::mem::take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        let calls = std::mem::take(&mut message.tool_calls);
        if !calls.is_empty() {
            only_call = calls[0].id.clone().filter(|_| calls.len() == 1);
            let text = calls_as_text(&calls, format, only_call.is_none() && !shows_results);
            append(&mut message.content, "\n", &text);
            names.extend(calls.into_iter().map(|call| (call.id, call.name)));
        }
        if message.role != Role::Tool || shows_results {
            messages.push(message);
            continue;
        }

        // Chunks, so that nothing in a result is taken for markdown. The id stays, since it is what
        // keeps a result with its call when old turns are dropped.
        let mut results = Message {
            content: Content::Chunks(Vec::new()),
            tool_call_id: message.tool_call_id.clone(),
            path: message.path.clone(),
            ..Message::default()
        };
        let run = std::iter::from_fn(|| rest.next_if(|next| next.role == Role::Tool));
        for result in std::iter::once(message).chain(run) {
            let name =
                result.name.as_ref().or(names.get(&result.tool_call_id)).map_or("a call", String::as_str);
            let id = result.tool_call_id.as_ref().filter(|_| result.tool_call_id != only_call);
            let id = id.map(|id| format!(" (id {id})")).unwrap_or_default();
            append(&mut results.content, "", &format!("Result of {name}{id}:\n"));
            match (result.content, &mut results.content) {
                (Content::Chunks(more), Content::Chunks(chunks)) => chunks.extend(more),
                (content, results) => append(results, "", &content.text()),
            }
            append(&mut results.content, "", "\n\n");
        }
        append(&mut results.content, "", AFTER_RESULTS);
        messages.push(results);
    }
}

/// With no `format`, nothing may be called, and plain words leave the model no markup to imitate.
fn calls_as_text(calls: &[ToolCall], format: Option<&CallFormat>, with_ids: bool) -> String {
    let Some(format) = format else {
        let told = calls.iter().map(|call| {
            let id =
                call.id.as_ref().filter(|_| with_ids).map(|id| format!(" (id {id})")).unwrap_or_default();
            format!("I called {}{id} with {}.", call.name, spaced(&json!(call.arguments)))
        });
        return told.collect::<Vec<_>>().join("\n");
    };
    if format.spelled {
        let calls: Vec<_> = calls.iter().map(|call| (call, Origin::CLIENT)).collect();
        return spell_calls(format, &calls).into_string();
    }
    let written = calls.iter().map(|call| match with_ids {
        true => json!({"name": call.name, "arguments": call.arguments, "id": call.id}),
        false => json!({"name": call.name, "arguments": call.arguments}),
    });
    if *format == GENERIC {
        return format!("{TOOL_CALL}{}{TOOL_CALL_END}", spaced(&written.collect()));
    }
    let tagged = written.map(|call| format!("{TOOL_CALL}\n{}\n{TOOL_CALL_END}", spaced(&call)));
    tagged.collect::<Vec<_>>().join("\n")
}

/// Turns a message with several calls into several, each followed by its result.
pub(super) fn one_call_a_turn(messages: &mut Vec<Message>) {
    let mut rest = std::mem::take(messages).into_iter().peekable();
    while let Some(mut message) = rest.next() {
        if message.tool_calls.len() < 2 {
            messages.push(message);
            continue;
        }
        let mut results: Vec<_> =
            std::iter::from_fn(|| rest.next_if(|next| next.role == Role::Tool)).map(Some).collect();
        let mut positions: HashMap<_, Vec<usize>> = HashMap::new();
        for (position, result) in
            results.iter().enumerate().rev().filter_map(|(at, result)| Some((at, result.as_ref()?)))
        {
            positions.entry(result.tool_call_id.clone()).or_default().push(position);
        }
        for call in std::mem::take(&mut message.tool_calls) {
            let result =
                positions.get_mut(&call.id).and_then(Vec::pop).and_then(|position| results[position].take());
            let next = Message { role: message.role, path: message.path.clone(), ..Message::default() };
            messages.push(Message { tool_calls: vec![call], ..std::mem::replace(&mut message, next) });
            messages.extend(result);
        }
        messages.extend(results.into_iter().flatten());
    }
}

/// Adds `text` at the end, after `separator` if anything is there already.
fn append(content: &mut Content, separator: &str, text: &str) {
    let last = match content {
        Content::Text(last) => last,
        Content::Chunks(chunks) => match chunks.last_mut() {
            Some(Chunk::Text(last)) => last,
            _ => return chunks.push(Chunk::Text(text.into())),
        },
    };
    if !last.is_empty() {
        last.push_str(separator);
    }
    last.push_str(text);
}
