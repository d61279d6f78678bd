//! Python's values, as far as a sandboxed template can reach them.

pub(crate) mod compare;
mod loops;
pub(crate) mod repr;
mod scope;

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::hash::{Hash, Hasher};
use std::ops::Deref;
use std::rc::Rc;
use std::sync::Arc;

use indexmap::{Equivalent, IndexMap};
use serde_json::{Map, Value as Json};

pub(crate) use self::loops::{Loop, LoopState};
pub(crate) use self::scope::Scope;
use crate::syntax::ast::{Macro, Name};
use crate::text::{Origin, Text};
use crate::{Error, Result, budget, fail};

/// Bounds the recursion of dropping a value.
const MAX_NESTING: usize = 300;
/// What an allocation costs beside its contents.
const OVERHEAD: usize = 96;

#[derive(Clone)]
pub enum Value {
    /// With the name that was not found.
    Undefined(Name),
    None,
    Bool(bool),
    Int(i128),
    Float(f64),
    Str(Rc<Tracked<Text>>),
    /// A string marked safe. A plain string that is added to it gets HTML escapes.
    Markup(Rc<Tracked<Text>>),
    Seq(SeqKind, Rc<Tracked<Vec<Value>>>),
    Dict(Rc<Tracked<Dict>>),
    Object(Rc<Tracked<Object>>),
}

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum SeqKind {
    List,
    Tuple,
    /// A tuple from `groupby`, whose items also have names.
    Group,
    Range,
    Keys,
    Values,
    Items,
}

impl SeqKind {
    pub(crate) fn is_indexed(self) -> bool {
        !matches!(self, Self::Keys | Self::Values | Self::Items)
    }

    /// The type that slicing or adding gives.
    pub(crate) fn base(self) -> Self {
        if self == Self::Group { Self::Tuple } else { self }
    }
}

pub enum Object {
    /// What `map`, `select` and the like return. It is always true, has no length, and yields each item once.
    Generator(Rc<Tracked<Vec<Value>>>, Cell<usize>),
    Namespace(RefCell<Dict>),
    Loop(Loop),
    /// Its definition, and the variables around that.
    Macro(Arc<Macro>, Rc<Scope>),
    Function(&'static str),
    Method(Value, Name),
    Cycler(Rc<Tracked<Vec<Value>>>, Cell<usize>),
    /// The separator, and whether it has been called.
    Joiner(Value, Cell<bool>),
}

pub(crate) type Dict = IndexMap<Key, Value>;

/// Contents whose memory counts against the budget until they are dropped.
pub struct Tracked<T> {
    contents: T,
    bytes: usize,
    nesting: usize,
}

impl<T> Tracked<T> {
    fn new(contents: T, bytes: usize, nesting: usize) -> Rc<Self> {
        budget::hold(bytes + OVERHEAD);
        Rc::new(Self { contents, bytes: bytes + OVERHEAD, nesting })
    }
}

impl<T> Drop for Tracked<T> {
    fn drop(&mut self) {
        budget::release(self.bytes);
    }
}

impl<T> Deref for Tracked<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.contents
    }
}

/// The nesting depth of a container with these children.
fn nesting_around<'a>(children: impl IntoIterator<Item = &'a Value>) -> Result<usize> {
    let nesting = |child: &Value| match child {
        Value::Seq(_, held) => held.nesting,
        Value::Dict(held) => held.nesting,
        Value::Object(held) => held.nesting,
        _ => 0,
    };
    match children.into_iter().map(nesting).max().unwrap_or(0) {
        MAX_NESTING.. => Err(Error::Runaway("it nests values too deeply".into())),
        deepest => Ok(deepest + 1),
    }
}

fn hold_items(items: Vec<Value>) -> Result<Rc<Tracked<Vec<Value>>>> {
    let (bytes, nesting) = (size_of_val(items.as_slice()), nesting_around(&items)?);
    Ok(Tracked::new(items, bytes, nesting))
}

/// Equal characters share one value, because some templates loop over long strings.
fn characters(text: &Text) -> Result<Vec<Value>> {
    budget::check_fits(text.chars().count() * size_of::<Value>())?;
    let mut characters = Vec::new();
    for (run, origin) in text.runs() {
        let mut seen: HashMap<char, Value> = HashMap::new();
        for c in run.chars() {
            budget::spend(1)?;
            let new = || Text::new(c.encode_utf8(&mut [0; 4]), origin).into();
            characters.push(seen.entry(c).or_insert_with(new).clone());
        }
    }
    Ok(characters)
}

impl Value {
    pub(crate) fn undefined() -> Self {
        Self::Undefined("value".into())
    }

    /// A string that the template or its operator wrote.
    pub(crate) fn from_template(text: &str) -> Self {
        Text::from_template(text).into()
    }

    pub(crate) fn markup(text: Text) -> Self {
        let bytes = text.size();
        Self::Markup(Tracked::new(text, bytes, 0))
    }

    pub(crate) fn sequence(kind: SeqKind, items: Vec<Value>) -> Result<Self> {
        Ok(Self::Seq(kind, hold_items(items)?))
    }

    pub fn list(items: Vec<Value>) -> Result<Self> {
        Self::sequence(SeqKind::List, items)
    }

    pub(crate) fn tuple(items: Vec<Value>) -> Result<Self> {
        Self::sequence(SeqKind::Tuple, items)
    }

    pub fn dict(entries: impl IntoIterator<Item = (Value, Value)>) -> Result<Self> {
        let entries = entries.into_iter().map(|(key, value)| Ok((Key::new(key)?, value)));
        let dict = entries.collect::<Result<Dict>>()?;
        let nesting = nesting_around(dict.iter().flat_map(|(key, value)| [&key.0, value]))?;
        let bytes = dict.len() * 3 * size_of::<Value>();
        Ok(Self::Dict(Tracked::new(dict, bytes, nesting)))
    }

    pub(crate) fn generator(items: Vec<Value>) -> Result<Self> {
        Self::object(Object::Generator(hold_items(items)?, Cell::new(0)))
    }

    /// The run keeps namespaces and scopes alive until it ends, so they add no nesting.
    pub(crate) fn object(object: Object) -> Result<Self> {
        let nesting = match &object {
            Object::Generator(items, _) | Object::Cycler(items, _) => items.nesting,
            Object::Loop(state) => state.items.nesting + 1,
            Object::Method(inner, _) | Object::Joiner(inner, _) => nesting_around([inner])?,
            Object::Namespace(_) | Object::Macro(..) | Object::Function(_) => 0,
        };
        Ok(Self::Object(Tracked::new(object, size_of::<Object>(), nesting)))
    }

    pub fn from_json(json: &Json, origin: Origin) -> Result<Self> {
        Ok(match json {
            Json::Null => Self::None,
            Json::Bool(flag) => Self::Bool(*flag),
            Json::Number(number) => {
                number.as_i128().map_or(Self::Float(number.as_f64().unwrap_or(f64::NAN)), Self::Int)
            }
            Json::String(text) => Text::new(text, origin).into(),
            Json::Array(items) => {
                Self::list(items.iter().map(|item| Self::from_json(item, origin)).collect::<Result<_>>()?)?
            }
            Json::Object(entries) => Self::from_json_object(entries, origin)?,
        })
    }

    pub fn from_json_object(entries: &Map<String, Json>, origin: Origin) -> Result<Self> {
        let entry =
            |(key, value): (&String, _)| Ok((Text::new(key, origin).into(), Self::from_json(value, origin)?));
        Self::dict(entries.iter().map(entry).collect::<Result<Vec<_>>>()?)
    }

    pub(crate) fn type_name(&self) -> &'static str {
        match self {
            Self::Undefined(_) => "Undefined",
            Self::None => "NoneType",
            Self::Bool(_) => "bool",
            Self::Int(_) => "int",
            Self::Float(_) => "float",
            Self::Str(_) => "str",
            Self::Markup(_) => "Markup",
            Self::Seq(SeqKind::List, _) => "list",
            Self::Seq(SeqKind::Tuple | SeqKind::Group, _) => "tuple",
            Self::Seq(SeqKind::Range, _) => "range",
            Self::Seq(SeqKind::Keys, _) => "dict_keys",
            Self::Seq(SeqKind::Values, _) => "dict_values",
            Self::Seq(SeqKind::Items, _) => "dict_items",
            Self::Dict(_) => "dict",
            Self::Object(object) => match &***object {
                Object::Generator(..) => "generator",
                Object::Namespace(_) => "Namespace",
                Object::Loop(_) => "LoopContext",
                Object::Macro(..) => "Macro",
                Object::Function(_) => "function",
                Object::Method(..) => "method",
                Object::Cycler(..) => "Cycler",
                Object::Joiner(..) => "Joiner",
            },
        }
    }

    /// Python's `TypeError`. An undefined value gives Jinja2's `UndefinedError` instead, and ignores `reason`.
    pub(crate) fn type_error<T>(&self, reason: &str) -> Result<T> {
        match self {
            Self::Undefined(name) => fail(format!("'{name}' is undefined")),
            _ => fail(format!("'{}' object {reason}", self.type_name())),
        }
    }

    pub(crate) fn is_undefined(&self) -> bool {
        matches!(self, Self::Undefined(_))
    }

    pub(crate) fn is_true(&self) -> bool {
        match self {
            Self::Undefined(_) | Self::None => false,
            Self::Bool(flag) => *flag,
            Self::Int(number) => *number != 0,
            Self::Float(number) => *number != 0.0,
            Self::Str(text) | Self::Markup(text) => !text.is_empty(),
            Self::Seq(_, items) => !items.is_empty(),
            Self::Dict(dict) => !dict.is_empty(),
            Self::Object(_) => true,
        }
    }

    pub fn as_text(&self) -> Option<&Text> {
        match self {
            Self::Str(text) | Self::Markup(text) => Some(text),
            _ => None,
        }
    }

    pub(crate) fn as_int(&self) -> Option<i128> {
        match self {
            Self::Bool(flag) => Some((*flag).into()),
            Self::Int(number) => Some(*number),
            _ => None,
        }
    }

    pub(crate) fn as_float(&self) -> Option<f64> {
        match self {
            Self::Float(number) => Some(*number),
            _ => self.as_int().map(|number| number as f64),
        }
    }

    pub(crate) fn as_object(&self) -> Option<&Object> {
        match self {
            Self::Object(object) => Some(object),
            _ => None,
        }
    }

    pub(crate) fn text(&self) -> Result<&Text> {
        self.as_text().map_or_else(|| self.type_error("is not a string"), Ok)
    }

    pub(crate) fn int(&self) -> Result<i128> {
        self.as_int().map_or_else(|| self.type_error("cannot be interpreted as an integer"), Ok)
    }

    pub(crate) fn float(&self) -> Result<f64> {
        self.as_float().map_or_else(|| self.type_error("is not a number"), Ok)
    }

    /// Makes a value of `text`, which is marked safe if `self` is.
    pub(crate) fn like(&self, text: Text) -> Self {
        if matches!(self, Self::Markup(_)) { Self::markup(text) } else { text.into() }
    }

    pub(crate) fn len(&self) -> Result<usize> {
        match (self, self.as_object()) {
            (Self::Undefined(_), _) => Ok(0),
            (Self::Str(text) | Self::Markup(text), _) => {
                budget::spend(text.len() / budget::BYTES_PER_STEP).map(|()| text.chars().count())
            }
            (Self::Seq(_, items), _) => Ok(items.len()),
            (Self::Dict(dict), _) => Ok(dict.len()),
            (_, Some(Object::Loop(state))) => Ok(state.items.len()),
            _ => self.type_error("has no length"),
        }
    }

    pub(crate) fn is_iterable(&self) -> bool {
        match self {
            Self::Object(object) => matches!(***object, Object::Generator(..)),
            _ => !matches!(self, Self::None | Self::Bool(_) | Self::Int(_) | Self::Float(_)),
        }
    }

    /// The items that iterating over it yields.
    pub(crate) fn items(&self) -> Result<Rc<Tracked<Vec<Value>>>> {
        hold_items(match (self, self.as_object()) {
            (Self::Seq(_, items), _) => return Ok(items.clone()),
            (Self::Undefined(_), _) => Vec::new(),
            (Self::Str(text) | Self::Markup(text), _) => characters(text)?,
            (Self::Dict(dict), _) => dict.keys().map(|key| key.0.clone()).collect(),
            (_, Some(Object::Generator(items, taken))) => items[taken.replace(items.len())..].to_vec(),
            _ => return self.type_error("is not iterable"),
        })
    }

    /// Python's `is`.
    pub(crate) fn is(&self, other: &Self) -> bool {
        match (self, other) {
            (Self::None, Self::None) => true,
            (Self::Bool(a), Self::Bool(b)) => a == b,
            (Self::Int(a), Self::Int(b)) => a == b,
            (Self::Str(a), Self::Str(b)) | (Self::Markup(a), Self::Markup(b)) => Rc::ptr_eq(a, b),
            (Self::Seq(_, a), Self::Seq(_, b)) => Rc::ptr_eq(a, b),
            (Self::Dict(a), Self::Dict(b)) => Rc::ptr_eq(a, b),
            (Self::Object(a), Self::Object(b)) => Rc::ptr_eq(a, b),
            _ => false,
        }
    }
}

impl From<Text> for Value {
    fn from(text: Text) -> Self {
        let bytes = text.size();
        Self::Str(Tracked::new(text, bytes, 0))
    }
}

impl From<&'static str> for Value {
    fn from(text: &'static str) -> Self {
        Text::from(text).into()
    }
}

impl From<usize> for Value {
    fn from(number: usize) -> Self {
        Self::Int(number as i128)
    }
}

/// A value that can be hashed.
#[derive(Clone)]
pub struct Key(pub Value);

impl Key {
    pub(crate) fn new(value: Value) -> Result<Self> {
        match &value {
            Value::Seq(SeqKind::List | SeqKind::Keys | SeqKind::Items, _) | Value::Dict(_) => {
                value.type_error("is not hashable")
            }
            Value::Str(text) => budget::spend(text.len() / budget::BYTES_PER_STEP).map(|()| Self(value)),
            _ => Ok(Self(value)),
        }
    }
}

impl Hash for Key {
    fn hash<H: Hasher>(&self, state: &mut H) {
        if let Some(text) = self.0.as_text() {
            text.as_str().hash(state);
        } else if let Some(number) = self.0.as_float() {
            // Adding zero turns -0.0 into 0.0, so that they hash alike.
            (number + 0.0).to_bits().hash(state);
        }
    }
}

impl PartialEq for Key {
    fn eq(&self, other: &Self) -> bool {
        // An exhausted budget also fails the run's next step.
        compare::equal(&self.0, &other.0).unwrap_or(false)
    }
}

impl Eq for Key {}

/// Looks a string key up without making a value of it.
impl Equivalent<Key> for str {
    fn equivalent(&self, key: &Key) -> bool {
        key.0.as_text().is_some_and(|text| text.as_str() == self)
    }
}
