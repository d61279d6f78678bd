//! Strips the tags that some models put around the answer that follows their reasoning.

use crate::held::Held;

#[derive(Clone)]
pub(crate) struct Wrapper {
    open: &'static str,
    close: &'static str,
    state: State,
    held: Held,
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Before,
    /// Whitespace after the opening tag is layout.
    Opened,
    Inside,
    /// The closing tag counts only if nothing follows it.
    Closed,
    Absent,
}

impl Wrapper {
    pub fn new([open, close]: [&'static str; 2]) -> Self {
        Self { open, close, state: State::Before, held: Held::default() }
    }

    pub fn push(&mut self, c: char, answer: &mut String) {
        match self.state {
            State::Absent => answer.push(c),
            State::Opened if c.is_whitespace() => {}
            State::Closed if c.is_whitespace() => self.held.push(c),
            State::Before => {
                self.held.push(c);
                if self.held.as_str() == self.open {
                    (self.state, self.held) = (State::Opened, Held::default());
                } else if !self.open.starts_with(self.held.as_str()) {
                    self.state = State::Absent;
                    answer.push_str(&self.held.take());
                }
            }
            State::Opened | State::Inside | State::Closed => {
                self.held.push(c);
                answer.push_str(&self.held.release(&[self.close]));
                self.state =
                    if self.held.as_str().ends_with(self.close) { State::Closed } else { State::Inside };
            }
        }
    }

    pub fn finish(&mut self) -> String {
        let rest = self.held.take();
        if self.state == State::Closed { String::new() } else { rest }
    }
}
