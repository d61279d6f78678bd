//! Variables. Each loop iteration, each macro call and each block has its own, and reads those around it.

use std::cell::RefCell;
use std::collections::HashMap;
use std::rc::Rc;

use crate::syntax::ast::Name;
use crate::{Value, Variables};

pub struct Scope {
    variables: RefCell<Variables>,
    outer: Outer,
}

enum Outer {
    Scope(Rc<Scope>),
    /// The template's input, which a request can make as long as it likes.
    Input(HashMap<Name, Value>),
}

impl Scope {
    pub(crate) fn root(input: Variables) -> Rc<Self> {
        Rc::new(Self { variables: RefCell::default(), outer: Outer::Input(input.into_iter().collect()) })
    }

    pub(crate) fn child(self: &Rc<Self>) -> Rc<Self> {
        Rc::new(Self { variables: RefCell::default(), outer: Outer::Scope(self.clone()) })
    }

    pub(crate) fn get(&self, name: &str) -> Option<Value> {
        let own =
            self.variables.borrow().iter().find(|(own, _)| &**own == name).map(|(_, value)| value.clone());
        own.or_else(|| match &self.outer {
            Outer::Scope(outer) => outer.get(name),
            Outer::Input(input) => input.get(name).cloned(),
        })
    }

    pub(crate) fn set(&self, name: &Name, value: Value) {
        let mut variables = self.variables.borrow_mut();
        match variables.iter_mut().find(|(own, _)| own == name) {
            Some((_, slot)) => *slot = value,
            None => variables.push((name.clone(), value)),
        }
    }

    /// Empties it, and those around it.
    pub(crate) fn clear(&self) {
        self.variables.take();
        if let Outer::Scope(outer) = &self.outer {
            outer.clear();
        }
    }
}
