//! A list in a reply whose items are made as they are written, so that they are never all in memory.

use std::cell::RefCell;

use serde::{Serialize, Serializer};

/// It can be written once.
pub struct Lazy<'a, T> {
    /// `None` spares the empty lists of a stream's chunks an allocation.
    items: Option<RefCell<Box<dyn Iterator<Item = T> + 'a>>>,
}

impl<'a, T> Lazy<'a, T> {
    pub fn new(items: impl Iterator<Item = T> + 'a) -> Self {
        let may_have_items = items.size_hint().1 != Some(0);
        Self { items: may_have_items.then(|| RefCell::new(Box::new(items) as _)) }
    }

    /// Whether it was made from an iterator that is known to be empty.
    pub fn is_empty(&self) -> bool {
        self.items.is_none()
    }
}

impl<T> Default for Lazy<'_, T> {
    fn default() -> Self {
        Self { items: None }
    }
}

impl<T: Serialize> Serialize for Lazy<'_, T> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        match &self.items {
            Some(items) => serializer.collect_seq(&mut *items.borrow_mut()),
            None => serializer.collect_seq([(); 0]),
        }
    }
}
