//! Finds how many of the oldest turns must go for a conversation to fit.

use std::collections::HashMap;

use crate::{Error, Message, Prompt, Result, Role};

/// Interpolating by size nearly always ends the search within this many tries. After that it bisects.
const GUESSES: usize = 6;
/// A rough cost of the markers around a message, in bytes of text.
const MESSAGE_OVERHEAD: usize = 24;

/// Calls `attempt` with the index of the first message to keep, and returns the longest result that fits.
pub(crate) fn fit(messages: &[Message], mut attempt: impl FnMut(usize) -> Result<Prompt>) -> Result<Prompt> {
    let mut outcome = attempt(0);
    let (limit, whole) = match outcome {
        Err(Error::TooLong { tokens, limit, .. }) => (limit, tokens),
        settled => return settled,
    };
    let starts = turn_starts(messages);
    let mut sizes = vec![0; messages.len() + 1];
    for (index, message) in messages.iter().enumerate().rev() {
        sizes[index] = sizes[index + 1] + size(message);
    }
    // The bounds of the search, each an index into `starts` with its token count: `long` is too long, and
    // `short` fits. `short` begins past the last turn.
    let (mut long, mut short) = ((0, whole), (starts.len(), 0));
    let size_at = |turn: usize| starts.get(turn).map_or(0, |&start| sizes[start]) as f64;
    for tries in 0.. {
        if long.0 + 1 >= short.0 {
            break;
        }
        let turn = if tries < GUESSES {
            let share = (limit - short.1) as f64 / (long.1 - short.1) as f64;
            let wanted = size_at(short.0) + share * (size_at(long.0) - size_at(short.0));
            starts.partition_point(|&start| sizes[start] as f64 > wanted).clamp(long.0 + 1, short.0 - 1)
        } else {
            long.0.midpoint(short.0)
        };
        match attempt(starts[turn]) {
            Ok(prompt) => {
                short = (turn, prompt.tokens.len());
                outcome = Ok(prompt);
            }
            Err(error @ Error::TooLong { tokens, .. }) => {
                long = (turn, tokens);
                outcome = outcome.or(Err(error));
            }
            Err(error) => return Err(error),
        }
    }
    outcome
}

/// Where a conversation may begin: at 0, or at a user message that does not separate a tool result from its call.
fn turn_starts(messages: &[Message]) -> Vec<usize> {
    let mut starts = vec![0];
    let mut calls: HashMap<&str, usize> = HashMap::new();
    let mut last_call = None;
    let mut begun = false;
    for (index, message) in messages.iter().enumerate() {
        if message.is_tool_result() {
            let by_id = message.tool_call_id.as_deref().and_then(|id| calls.get(id));
            if let Some(call) = by_id.copied().or(last_call) {
                starts.truncate(starts.partition_point(|&start| start <= call));
            }
        } else if message.role == Role::User && begun {
            starts.push(index);
        }
        if !message.tool_calls.is_empty() {
            last_call = Some(index);
            calls.extend(message.tool_calls.iter().filter_map(|call| Some((call.id.as_deref()?, index))));
        }
        begun |= message.role != Role::System;
    }
    starts
}

/// What dropping the message saves.
fn size(message: &Message) -> usize {
    if message.role == Role::System { 0 } else { MESSAGE_OVERHEAD + message.content.text().len() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_work_is_linear_in_the_conversation() {
        for count in [1000, 8000] {
            let role = |index: usize| [Role::User, Role::Assistant][index % 2];
            let messages: Vec<_> =
                (0..count).map(|n| Message::new(role(n), "x".repeat(n * n % 301))).collect();
            let tokens_from = |start: usize| messages[start..].iter().map(|m| 5 + size(m) / 4).sum::<usize>();
            for limit in [500, tokens_from(count / 2) + 7, tokens_from(0) - 1] {
                let mut rendered = 0;
                let attempt = |start: usize| {
                    rendered += count - start;
                    match tokens_from(start) {
                        tokens if tokens > limit => Err(Error::TooLong { tokens, limit, estimated: false }),
                        tokens => Ok(Prompt { tokens: vec![0; tokens], dropped: start, ..Prompt::default() }),
                    }
                };
                let dropped = fit(&messages, attempt).unwrap().dropped;
                assert!(tokens_from(dropped - 2) > limit);
                assert!(
                    rendered <= 4 * count,
                    "{rendered} messages were rendered to fit {count} into {limit}"
                );
            }
        }
    }
}
