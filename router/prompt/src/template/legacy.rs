//! Runs a template that knows only `system`, `prompt` and `response`, once for each exchange.

use tengen_jinja::{Origin, Text};

use super::{CONTINUE_TAG, Context, Template, cut_at_tag};
use crate::turns::Turn;
use crate::{Result, Role};

#[derive(Default)]
struct Exchange {
    prompt: Text,
    response: Option<Text>,
}

/// The system text goes with the last exchange, which is cut at the response. Tool results have no slot.
pub(super) fn render(template: &Template, turns: &[Turn], context: Context) -> Result<Text> {
    let mut system = Text::default();
    let mut exchanges: Vec<Exchange> = Vec::new();
    for turn in turns {
        let text = turn.flattened(context.image_marker);
        match (turn.role, exchanges.last_mut()) {
            (Role::System, _) => system.push(&text),
            (Role::User, _) => exchanges.push(Exchange { prompt: text, response: None }),
            (Role::Assistant, Some(Exchange { response: response @ None, .. })) => *response = Some(text),
            (Role::Assistant, _) => {
                exchanges.push(Exchange { prompt: Text::default(), response: Some(text) })
            }
            (Role::Tool, _) => {}
        }
    }
    let answered = exchanges.last().is_none_or(|last| last.response.is_some());
    if exchanges.is_empty() || (answered && context.adds_generation_prompt()) {
        exchanges.push(Exchange::default());
    }

    let mut rendered = Text::default();
    let count = exchanges.len();
    for (index, Exchange { prompt, response }) in exchanges.into_iter().enumerate() {
        let last = index + 1 == count;
        let open = last && (response.is_none() || context.conversation.continues());
        let mut response = response.unwrap_or_default();
        if open {
            response.push_template(CONTINUE_TAG);
        }
        let system = if last { &system } else { &Text::default() };
        let mut text = template
            .render_slots(&[("system", system), ("prompt", &prompt), ("response", &response)], context)?;
        if !template.reads("response") {
            text.push(&response);
        }
        rendered.push(&if open { cut_at_tag(&text)? } else { text });
    }
    Ok(rendered)
}

/// Fill-in-the-middle: the user's text comes before the gap, and `suffix` after it.
pub(super) fn render_infill(template: &Template, turns: &[Turn], context: Context) -> Result<Text> {
    let text_of = |role| {
        let turn = turns.iter().rfind(|turn| turn.role == role);
        turn.map(|turn| turn.flattened(context.image_marker)).unwrap_or_default()
    };
    let slots = [
        ("system", &text_of(Role::System)),
        ("prompt", &text_of(Role::User)),
        ("response", &Text::default()),
        ("suffix", &Text::new(context.conversation.suffix.as_deref().unwrap_or_default(), Origin::CLIENT)),
    ];
    template.render_slots(&slots, context)
}
