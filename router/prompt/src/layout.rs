//! Merges adjacent messages and places system text.

use crate::fillers::{self, Gaps};
use crate::turns::{Part, Turn};
use crate::{Chunk, Content, LayoutPolicy, MergeMessages, Message, Role, SystemPlacement};

const SEPARATOR: &str = "\n\n";

/// One way to arrange a conversation.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Layout {
    merge: bool,
    /// `Auto` acts as `InPlace`.
    system: SystemPlacement,
    /// For templates that read only the first text chunk of a message.
    join_chunks: bool,
    gaps: Gaps,
    /// For templates that show no image in a tool's result.
    moves_images: bool,
}

impl Layout {
    pub const AS_SENT: Self = Self {
        merge: false,
        system: SystemPlacement::InPlace,
        join_chunks: false,
        gaps: Gaps::None,
        moves_images: false,
    };

    /// The layouts that the settings allow, in the order to try them.
    pub fn candidates(merge: MergeMessages, system: SystemPlacement, policy: LayoutPolicy) -> Vec<Self> {
        use SystemPlacement::{Auto, First, InPlace, LastUser};
        let placements = match (system, policy) {
            (Auto, LayoutPolicy::AsSent) => vec![InPlace, First, LastUser],
            (Auto, LayoutPolicy::Merged) => vec![First, LastUser],
            (chosen, _) => vec![chosen],
        };
        let merged = |system| Self { merge: merge != MergeMessages::Never, system, ..Self::AS_SENT };
        let mut candidates: Vec<Self> = placements.iter().copied().map(merged).collect();
        if merge == MergeMessages::Auto && policy == LayoutPolicy::AsSent {
            candidates.insert(0, Self { merge: false, ..candidates[0] });
        }
        if merge != MergeMessages::Never {
            candidates.extend(candidates.clone().iter().map(|layout| Self { join_chunks: true, ..*layout }));
            for moves_images in [false, true] {
                for gaps in [Gaps::None, Gaps::AroundResults, Gaps::AfterCalls] {
                    let filled = |&system| Self { join_chunks: true, gaps, moves_images, ..merged(system) };
                    candidates.extend(placements.iter().map(filled).filter(|layout| layout.adds_turns()));
                }
            }
        }
        candidates
    }

    pub fn adds_turns(self) -> bool {
        self.gaps != Gaps::None || self.moves_images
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
        let mut turns = turns.to_vec();
        if self.moves_images {
            fillers::move_images_out_of_results(&mut turns);
        }
        for mut turn in turns {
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
        fillers::fill(&mut arranged, self.gaps);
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
    // Results in the user's words are passed over, or the text would move with each call and spoil the prefix cache.
    match turns.iter().rposition(|turn| turn.role == Role::User && turn.tool_call_id.is_none()) {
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

/// Makes each system message after the start a part of the user turn before it, or else of the one after it.
pub(crate) fn join_late_system_messages(messages: &mut Vec<Message>) {
    let start = messages.iter().take_while(|message| message.role == Role::System).count();
    let mut latest_was_system = false;
    for mut message in messages.split_off(start) {
        let is_system = message.role == Role::System;
        if is_system {
            // As chunks, so that nothing in it is taken for markdown.
            (message.role, message.content) = (Role::User, Content::Chunks(chunks(message.content)));
        }
        match messages.last_mut() {
            Some(last)
                if (is_system || latest_was_system) && [last.role, message.role] == [Role::User; 2] =>
            {
                let mut joined = chunks(std::mem::take(&mut last.content));
                for chunk in [Chunk::Text(SEPARATOR.into())].into_iter().chain(chunks(message.content)) {
                    match (joined.last_mut(), chunk) {
                        (Some(Chunk::Text(text)), Chunk::Text(more)) => text.push_str(&more),
                        (_, chunk) => joined.push(chunk),
                    }
                }
                last.content = Content::Chunks(joined);
            }
            _ => messages.push(message),
        }
        latest_was_system = is_system;
    }
}

fn chunks(content: Content) -> Vec<Chunk> {
    match content {
        Content::Text(text) => vec![Chunk::Text(text)],
        Content::Chunks(chunks) => chunks,
    }
}
