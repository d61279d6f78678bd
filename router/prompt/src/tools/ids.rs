//! Gives every past call and result an id that the template accepts, the same one each time.

use std::collections::VecDeque;

use crate::{Message, Role};

/// A result without an id is matched by name among this many unanswered calls.
const MAX_SEARCH: usize = 256;

/// With `short`, ids become nine letters or digits, which is what Mistral's models know.
pub(super) fn assign(messages: &mut [Message], short: bool) {
    let settle = |id: Option<String>, position: String| match id.filter(|id| !id.is_empty()) {
        Some(id) if !short || (id.len() == 9 && id.bytes().all(|byte| byte.is_ascii_alphanumeric())) => id,
        id => short_id(&id.unwrap_or(position)),
    };
    // The id and name of each call of the latest turn that has no result yet.
    let mut unanswered = VecDeque::new();
    // Counting calls and not messages keeps ids the same when a client adds or drops plain turns.
    let mut count = 0;
    for message in messages {
        if !message.tool_calls.is_empty() {
            unanswered.clear();
        }
        for call in &mut message.tool_calls {
            count += 1;
            let id = settle(call.id.take(), format!("\0call {count}"));
            unanswered.push_back((id.clone(), call.name.clone()));
            call.id = Some(id);
        }
        if message.role != Role::Tool {
            continue;
        }
        let sent =
            message.tool_call_id.take().filter(|id| !id.is_empty()).map(|id| settle(Some(id), String::new()));
        let mut candidates = unanswered.iter().take(MAX_SEARCH);
        let answered = match &sent {
            Some(sent) => candidates.position(|(id, _)| id == sent),
            None => candidates.position(|(_, name)| message.name.as_ref() == Some(name)).or(Some(0)),
        };
        let answered = answered.and_then(|position| unanswered.remove(position)).map(|(id, _)| id);
        message.tool_call_id =
            Some(sent.or(answered).unwrap_or_else(|| settle(None, format!("\0result {count}"))));
    }
}

fn short_id(source: &str) -> String {
    const ALPHABET: &[u8; 62] = b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789";
    let letter = |byte: &u8| char::from(ALPHABET[usize::from(*byte) % ALPHABET.len()]);
    blake3::hash(source.as_bytes()).as_bytes()[..9].iter().map(letter).collect()
}
