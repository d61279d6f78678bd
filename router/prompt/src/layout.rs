//! Merges adjacent messages and places system text.

use crate::turns::{Part, Turn};
use crate::{LayoutPolicy, MergeMessages, Role, SystemPlacement};

const SEPARATOR: &str = "\n\n";

/// One way to arrange a conversation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Layout {
    merge: bool,
    /// `Auto` acts as `InPlace`.
    system: SystemPlacement,
    /// For templates that read only the first text chunk of a message.
    join_chunks: bool,
}

impl Layout {
    pub const AS_SENT: Self = Self { merge: false, system: SystemPlacement::InPlace, join_chunks: false };

    /// The layouts that the settings allow, in the order to try them.
    pub fn candidates(merge: MergeMessages, system: SystemPlacement, policy: LayoutPolicy) -> Vec<Self> {
        use SystemPlacement::{Auto, First, InPlace, LastUser};
        let placements = match (system, policy) {
            (Auto, LayoutPolicy::AsSent) => vec![InPlace, First, LastUser],
            (Auto, LayoutPolicy::Merged) => vec![First, LastUser],
            (chosen, _) => vec![chosen],
        };
        let merged = |system| Self { merge: merge != MergeMessages::Never, system, join_chunks: false };
        let mut candidates: Vec<Self> = placements.into_iter().map(merged).collect();
        if merge == MergeMessages::Auto && policy == LayoutPolicy::AsSent {
            candidates.insert(0, Self { merge: false, ..candidates[0] });
        }
        if merge != MergeMessages::Never {
            candidates.extend(candidates.clone().iter().map(|layout| Self { join_chunks: true, ..*layout }));
        }
        candidates
    }

    /// For a template with a single slot for system text, which cannot leave it in place.
    pub fn with_system_lifted(self) -> Self {
        match self.system {
            SystemPlacement::LastUser => self,
            _ => Self { system: SystemPlacement::First, ..self },
        }
    }

    pub fn arrange<'a>(self, turns: &[Turn<'a>]) -> Vec<Turn<'a>> {
        let lifts = matches!(self.system, SystemPlacement::First | SystemPlacement::LastUser);
        let mut system: Option<Turn> = None;
        let mut arranged: Vec<Turn> = Vec::with_capacity(turns.len());
        for mut turn in turns.iter().cloned() {
            if self.join_chunks {
                std::mem::take(&mut turn.parts).into_iter().for_each(|part| turn.append(part));
            }
            match (arranged.last_mut(), &mut system) {
                (_, Some(system)) if turn.role == Role::System => join(system, turn),
                (_, None) if turn.role == Role::System && lifts => system = Some(turn),
                (Some(last), _) if self.merge && last.role == turn.role && turn.role != Role::Tool => {
                    join(last, turn);
                }
                _ => arranged.push(turn),
            }
        }
        match system {
            Some(system) if self.system == SystemPlacement::First => arranged.insert(0, system),
            Some(system) => prepend_to_last_user(&mut arranged, system),
            None => {}
        }
        arranged
    }
}

fn prepend_to_last_user<'a>(turns: &mut Vec<Turn<'a>>, system: Turn<'a>) {
    let mut joined = Turn { role: Role::User, name: None, ..system };
    match turns.iter().rposition(|turn| turn.role == Role::User) {
        Some(index) => {
            let user = turns.remove(index);
            let (name, listed) = (user.name, user.listed);
            join(&mut joined, user);
            let listed = listed || joined.images().next().is_some();
            turns.insert(index, Turn { name, listed, ..joined });
        }
        None => turns.insert(0, joined),
    }
}

fn join<'a>(turn: &mut Turn<'a>, next: Turn<'a>) {
    // A message that only calls tools has no text, and so needs no separator.
    let only_calls = |turn: &Turn| {
        !turn.calls.is_empty() && matches!(&turn.parts[..], [Part::Text(text)] if text.is_empty())
    };
    if !only_calls(turn) && !only_calls(&next) {
        turn.append(Part::Text(SEPARATOR.into()));
    }
    let mut parts = next.parts.into_iter();
    parts.next().into_iter().for_each(|first| turn.append(first));
    turn.parts.extend(parts);
    turn.listed |= next.listed;
    turn.name = turn.name.filter(|name| next.name == Some(name));
    turn.calls.extend(next.calls);
    turn.extra.extend(next.extra);
    match (&mut turn.reasoning, next.reasoning) {
        (Some(reasoning), Some(more)) => {
            reasoning.push_template(SEPARATOR);
            reasoning.push(&more);
        }
        (None, more) => turn.reasoning = more,
        (Some(_), None) => {}
    }
}
