//! Binds a call's arguments to a built-in's parameters, by position or by name.

use crate::syntax::ast::Name;
use crate::text::Text;
use crate::{Result, Value, budget, fail};

#[derive(Clone, Default)]
pub(crate) struct Args {
    pub positional: Vec<Value>,
    pub named: Vec<(Name, Value)>,
}

pub(super) struct Parameter {
    name: &'static str,
    value: Option<Value>,
}

impl Args {
    pub(super) fn bind<const N: usize>(self, names: [&'static str; N]) -> Result<[Parameter; N]> {
        if self.positional.len() > N {
            return fail(format!("a call has {} arguments where at most {N} fit", self.positional.len()));
        }
        let given = self.positional.iter().chain(self.named.iter().map(|(_, value)| value));
        let steps = given.filter_map(Value::as_text).map(|text| text.len() / budget::BYTES_PER_STEP).sum();
        budget::spend(steps)?;
        let mut positional = self.positional.into_iter();
        let mut parameters = names.map(|name| Parameter { name, value: positional.next() });
        for (name, value) in self.named {
            match parameters.iter_mut().find(|parameter| parameter.name == &*name) {
                Some(Parameter { value: slot @ None, .. }) => *slot = Some(value),
                _ => return fail(format!("a call has the unexpected argument '{name}'")),
            }
        }
        Ok(parameters)
    }

    pub(super) fn one(self, name: &'static str) -> Result<Value> {
        let [only] = self.bind([name])?;
        only.required()
    }

    pub(super) fn take_first(&mut self, what: &str) -> Result<Value> {
        if self.positional.is_empty() {
            return fail(format!("a call lacks {what}"));
        }
        Ok(self.positional.remove(0))
    }

    pub(super) fn take_named(&mut self, name: &str) -> Option<Value> {
        let index = self.named.iter().position(|(given, _)| &**given == name)?;
        Some(self.named.remove(index).1)
    }

    pub(super) fn named_entries(self) -> impl Iterator<Item = (Value, Value)> {
        self.named.into_iter().map(|(name, value)| (Value::from_template(&name), value))
    }
}

impl Parameter {
    pub fn required(self) -> Result<Value> {
        self.value.map_or_else(|| fail(format!("a call lacks the argument '{}'", self.name)), Ok)
    }

    pub fn or(self, default: Value) -> Value {
        self.value.unwrap_or(default)
    }

    /// For a parameter whose default is `None`.
    pub fn given(self) -> Option<Value> {
        self.value.filter(|value| !matches!(value, Value::None))
    }

    pub fn flag(self, default: bool) -> bool {
        self.value.map_or(default, |value| value.is_true())
    }

    pub fn int_or(self, default: i128) -> Result<i128> {
        self.given().map_or(Ok(default), |value| value.int())
    }

    /// A size or a count. A negative one is 0.
    pub fn size_or(self, default: usize) -> Result<usize> {
        self.int_or(default as i128).map(|size| size.clamp(0, isize::MAX as i128) as usize)
    }

    /// The most times to do something. A negative number is no limit.
    pub fn limit(self) -> Result<usize> {
        self.int_or(-1).map(|limit| usize::try_from(limit).unwrap_or(usize::MAX))
    }

    pub fn text(self) -> Result<Text> {
        self.required()?.text().cloned()
    }

    pub fn text_or(self, default: &'static str) -> Result<Text> {
        self.given().map_or(Ok(default.into()), |value| value.text().cloned())
    }
}
