//! The `loop` variable.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::{Scope, Tracked, Value};
use crate::syntax::ast::For;
use crate::{Result, Text, fail};

/// One iteration of a loop.
pub struct Loop {
    pub items: Rc<Tracked<Vec<Value>>>,
    /// Iterations so far, and where in `items` the last one was. The loop's `if` can skip items.
    pub index: usize,
    pub previous: Option<usize>,
    pub shared: Rc<LoopState>,
}

/// What the iterations of one loop share.
pub struct LoopState {
    pub depth: usize,
    /// The arguments of the last call of `loop.changed`, as text.
    pub last_seen: RefCell<Option<Value>>,
    pub(crate) recursion: Option<(Arc<For>, Rc<Scope>)>,
}

impl Loop {
    pub(crate) fn attribute(&self, name: &str) -> Option<Value> {
        let left = self.items.len() - self.index;
        Some(match name {
            "index" => (self.index + 1).into(),
            "index0" => self.index.into(),
            "revindex" => left.into(),
            "revindex0" => (left - 1).into(),
            "first" => Value::Bool(self.index == 0),
            "last" => Value::Bool(left == 1),
            "length" => self.items.len().into(),
            "depth" => (self.shared.depth + 1).into(),
            "depth0" => self.shared.depth.into(),
            "previtem" => self.items[self.previous?].clone(),
            "nextitem" => self.items.get(self.index + 1)?.clone(),
            _ => return None,
        })
    }

    pub(crate) fn cycle(&self, choices: &[Value]) -> Result<Value> {
        match self.index.checked_rem(choices.len()) {
            Some(index) => Ok(choices[index].clone()),
            None => fail("loop.cycle needs something to cycle through"),
        }
    }

    pub(crate) fn changed(&self, values: Vec<Value>) -> Result<Value> {
        let seen = Value::from(Value::tuple(values)?.to_text()?);
        let before = self.shared.last_seen.replace(Some(seen.clone()));
        let before = before.as_ref().and_then(Value::as_text).map(Text::as_str);
        Ok(Value::Bool(before != Some(seen.text()?)))
    }
}
