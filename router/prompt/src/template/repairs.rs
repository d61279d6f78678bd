//! Reshapes the turns that a model wrote and its own template would lose, refuse or misplace.

use serde_json::Value;
use tengen_jinja::Text;

use crate::Role;
use crate::formats::CallFormat;
use crate::tools::{spell_calls, spell_tools};
use crate::turns::{Part, Turn};

#[derive(Debug, Default, Clone, Copy)]
pub(crate) struct Repairs {
    /// The template drops past calls, so they join the assistant's text in this format.
    pub calls: Option<&'static CallFormat>,
    /// It ignores `tools`, so they join the system text, with a call in this format.
    pub tools: Option<&'static CallFormat>,
    /// It reads reasoning from a chunk of the content, and from no field.
    pub reasoning_as_chunk: bool,
    pub text_before_calls: TextBeforeCalls,
}

/// What a template does with the text that an assistant wrote before its calls.
#[derive(Debug, Default, Clone, Copy, PartialEq, Eq)]
pub(crate) enum TextBeforeCalls {
    #[default]
    Kept,
    /// It raises an error if the turn has reasoning too.
    Refused,
    /// It writes the text after the results, ends the turn there, and opens no new one for the reply.
    Misplaced,
}

impl Repairs {
    pub fn apply(&self, turns: &mut Vec<Turn>, tools: &[Value]) {
        let last = turns.iter().rposition(|turn| turn.role != Role::Tool);
        for (index, turn) in turns.iter_mut().enumerate().filter(|(_, turn)| turn.role == Role::Assistant) {
            turn.reasoning_as_chunk = self.reasoning_as_chunk;
            if turn.calls.is_empty() {
                continue;
            }
            match self.text_before_calls {
                TextBeforeCalls::Refused if turn.reasoning.is_some() => move_text_to_reasoning(turn),
                TextBeforeCalls::Misplaced if Some(index) == last => move_text_to_reasoning(turn),
                _ => {}
            }
            if let Some(format) = self.calls {
                let calls = spell_calls(format, &std::mem::take(&mut turn.calls));
                turn.append(Part::Text(calls));
            }
        }
        if let Some(format) = self.tools.filter(|_| !tools.is_empty()) {
            match turns.first_mut().filter(|first| first.role == Role::System) {
                Some(system) => system.append(Part::Text("\n\n".into())),
                None => turns.insert(0, Turn { role: Role::System, ..Turn::default() }),
            }
            turns[0].append(Part::Text(spell_tools(format, tools)));
        }
    }
}

fn move_text_to_reasoning(turn: &mut Turn) {
    if turn.images().next().is_some() {
        return;
    }
    let text = turn.flattened("");
    (turn.parts, turn.listed) = (vec![Part::Text(Text::default())], false);
    if !text.trim().is_empty() {
        let reasoning = turn.reasoning.get_or_insert_default();
        reasoning.push_template(if reasoning.is_empty() { "" } else { "\n\n" });
        reasoning.push(&text);
    }
}
