//! What a reply is made of, piece by piece and as a whole.

/// One piece of a reply. Text in an event is never empty, and holds only whole characters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    Text(String),
    /// Text from between tags such as `<think>` and `</think>`.
    Reasoning(String),
    /// Indexes count up from 0.
    CallOpened {
        index: usize,
        id: String,
        name: String,
    },
    /// More of a call's arguments. Joined, they are a JSON object, unless the reply broke off in them.
    Arguments {
        index: usize,
        fragment: String,
    },
    /// The reply is over, whatever else the model would write. It is the last event.
    Stopped(Stop),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Stop {
    /// This stop string was met.
    String(String),
    /// The one call that the request allows is complete.
    Call,
}

/// A stream of events, collected.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    pub text: String,
    pub reasoning: String,
    pub calls: Vec<Call>,
    pub stop: Option<Stop>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Call {
    pub id: String,
    pub name: String,
    pub arguments: String,
}

impl Reply {
    pub fn add(&mut self, event: Event) {
        match event {
            Event::Text(text) => self.text.push_str(&text),
            Event::Reasoning(text) => self.reasoning.push_str(&text),
            Event::CallOpened { id, name, .. } => {
                self.calls.push(Call { id, name, arguments: String::new() });
            }
            Event::Arguments { index, fragment } => {
                if let Some(call) = self.calls.get_mut(index) {
                    call.arguments.push_str(&fragment);
                }
            }
            Event::Stopped(stop) => self.stop = Some(stop),
        }
    }
}

/// Appends the events of one token, joining neighbours of one kind.
pub(crate) struct Sink<'a> {
    events: &'a mut Vec<Event>,
    /// Events before this index are from earlier tokens.
    first: usize,
}

impl<'a> Sink<'a> {
    pub fn new(events: &'a mut Vec<Event>) -> Self {
        Self { first: events.len(), events }
    }

    pub fn push(&mut self, event: Event) {
        match (self.events[self.first..].last_mut(), event) {
            (_, Event::Text(more) | Event::Reasoning(more) | Event::Arguments { fragment: more, .. })
                if more.is_empty() => {}
            (Some(Event::Text(text)), Event::Text(more))
            | (Some(Event::Reasoning(text)), Event::Reasoning(more))
            | (Some(Event::Arguments { fragment: text, .. }), Event::Arguments { fragment: more, .. }) => {
                text.push_str(&more);
            }
            (_, event) => self.events.push(event),
        }
    }
}
