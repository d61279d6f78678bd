//! Adds the turns without which a template refuses a history that OpenAI's API accepts.

use tengen_jinja::Text;

use crate::Role;
use crate::turns::{Part, Turn};

/// Which gaps in the alternation of user and assistant get an empty turn.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Gaps {
    None,
    /// Before a first turn that is not the user's, and between a tool's result and the user.
    AroundResults,
    /// Also between an unanswered call and the user, for a template that does not count calls as a turn.
    AfterCalls,
}

pub(crate) fn fill(turns: &mut Vec<Turn>, gaps: Gaps) {
    if gaps == Gaps::None {
        return;
    }
    // The role of the latest turn that is no system message, and whether it has calls.
    let mut latest = None;
    for turn in std::mem::take(turns) {
        turns.extend(match (latest, turn.role) {
            (None, Role::Assistant | Role::Tool) => Some(empty(Role::User)),
            (Some((Role::Tool, _)), Role::User) => Some(empty(Role::Assistant)),
            (Some((_, true)), Role::User) if gaps == Gaps::AfterCalls => Some(empty(Role::Assistant)),
            _ => None,
        });
        if turn.role != Role::System {
            latest = Some((turn.role, !turn.calls.is_empty()));
        }
        turns.push(turn);
    }
}

/// Moves the images of each run of tool results into a user turn after it.
pub(crate) fn move_images_out_of_results(turns: &mut Vec<Turn>) {
    let mut images = Vec::new();
    let mut rest = std::mem::take(turns).into_iter().peekable();
    while let Some(mut turn) = rest.next() {
        if turn.role == Role::Tool {
            images.extend(turn.parts.extract_if(.., |part| matches!(part, Part::Image(_))));
        }
        turns.push(turn);
        if !images.is_empty() && rest.peek().is_none_or(|next| next.role != Role::Tool) {
            turns.push(Turn { parts: std::mem::take(&mut images), listed: true, ..empty(Role::User) });
        }
    }
}

fn empty<'a>(role: Role) -> Turn<'a> {
    Turn { role, parts: vec![Part::Text(Text::default())], ..Turn::default() }
}
