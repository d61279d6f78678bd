//! Builds the variables of a Jinja template, in the shapes that transformers gives them.

use indexmap::IndexSet;
use tengen_jinja::{Origin, Result, Text, Value, Variables};

use super::Context;
use super::probe::{ContentFormat, TemplateCapabilities};
use crate::turns::{Part, Turn};
use crate::{Role, ToolCall};

pub(super) fn for_messages(
    turns: &[Turn],
    capabilities: &TemplateCapabilities,
    context: Context,
) -> Result<Variables> {
    let mut variables = shared(context)?;
    let messages = turns.iter().map(|turn| message(turn, capabilities, context.image_marker));
    variables.push(("messages".into(), Value::list(messages.collect::<Result<_>>()?)?));
    Ok(variables)
}

pub(super) fn for_slots(slots: &[(&str, &Text)], context: Context) -> Result<Variables> {
    let mut variables = shared(context)?;
    variables.extend(slots.iter().map(|(name, text)| ((*name).into(), (*text).clone().into())));
    Ok(variables)
}

/// The variables that every template gets. If a name occurs twice, the later value wins.
fn shared(context: Context) -> Result<Variables> {
    let conversation = context.conversation;
    let mut variables: Variables = vec![("documents".into(), Value::None), ("tools".into(), Value::None)];
    for (values, origin) in [(context.named_tokens, Origin::Template), (&conversation.kwargs, Origin::CLIENT)]
    {
        for (name, value) in values {
            variables.push((name.as_str().into(), Value::from_json(value, origin)?));
        }
    }
    if !conversation.tools.is_empty() {
        let tools = conversation.tools.iter().map(|tool| Value::from_json(tool, Origin::CLIENT));
        variables.push(("tools".into(), Value::list(tools.collect::<Result<_>>()?)?));
    }
    variables.push(("add_generation_prompt".into(), Value::Bool(context.adds_generation_prompt())));
    Ok(variables)
}

fn message(turn: &Turn, capabilities: &TemplateCapabilities, image_marker: &str) -> Result<Value> {
    let client = |text| Value::from(Text::new(text, Origin::CLIENT));
    let mut fields = vec![("role".into(), turn.role.as_str().into())];
    fields.extend(turn.tool_call_id.map(|id| ("tool_call_id".into(), client(id))));
    fields.extend(turn.name.map(|name| ("name".into(), client(name))));
    fields.push(("content".into(), content(turn, capabilities.content, image_marker)?));
    if let Some(reasoning) = &turn.reasoning {
        let reasoning = Value::from(reasoning.clone());
        let names = ["reasoning_content", "thinking", "reasoning"];
        fields.extend(names.map(|name| (name.into(), reasoning.clone())));
    }
    if !turn.calls.is_empty() {
        let calls = turn.calls.iter().map(|(call, origin)| tool_call(call, *origin, capabilities));
        fields.push(("tool_calls".into(), Value::list(calls.collect::<Result<_>>()?)?));
    }
    for (name, value) in turn.extra.iter().copied().flatten().filter(|(_, value)| !value.is_null()) {
        fields.push((client(name), Value::from_json(value, Origin::CLIENT)?));
    }
    let sent = turn.extra.iter().flat_map(|extra| extra.keys()).map(String::as_str);
    let order: IndexSet<&str> = sent.collect();
    let position = |name: &Value| order.get_index_of(name.as_text()?.as_str());
    fields.sort_by_key(|(name, _)| position(name).unwrap_or(usize::MAX));
    Value::dict(fields)
}

fn content(turn: &Turn, format: ContentFormat, image_marker: &str) -> Result<Value> {
    let is_chat_turn = matches!(turn.role, Role::User | Role::Assistant);
    let as_list = match format {
        ContentFormat::String => false,
        ContentFormat::Parts => true,
        ContentFormat::Both => turn.images().next().is_some() || (turn.listed && is_chat_turn),
    };
    let reasoning = turn.reasoning.as_ref().filter(|text| turn.reasoning_as_chunk && !text.is_empty());
    if !as_list && reasoning.is_none() {
        return Ok(turn.flattened(image_marker).into());
    }
    let parts = turn.parts.iter().map(|part| match part {
        Part::Text(text) => {
            Value::dict([("type".into(), "text".into()), ("text".into(), text.clone().into())])
        }
        Part::Image(image) => {
            Value::dict([("type".into(), Text::new("image", Origin::Placeholder(*image)).into())])
        }
    });
    let thinking = reasoning.map(|text| {
        Value::dict([("type".into(), "thinking".into()), ("thinking".into(), text.clone().into())])
    });
    Value::list(thinking.into_iter().chain(parts).collect::<Result<_>>()?)
}

fn tool_call(call: &ToolCall, origin: Origin, capabilities: &TemplateCapabilities) -> Result<Value> {
    let mut arguments = Value::from_json_object(&call.arguments, origin)?;
    if capabilities.arguments_as_text {
        arguments = arguments.to_json()?.into();
    }
    let function = [("name".into(), Text::new(&call.name, origin).into()), ("arguments".into(), arguments)];
    let id = call.id.as_deref().map(|id| ("id".into(), Text::new(id, Origin::CLIENT).into()));
    let rest = [("type".into(), "function".into()), ("function".into(), Value::dict(function)?)];
    Value::dict(id.into_iter().chain(rest))
}
