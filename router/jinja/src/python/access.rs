//! Attributes, items and slices. `a.b` tries the attribute first and `a["b"]` the item, and then the other.

use super::strings;
use crate::chars::byte_offset;
use crate::syntax::ast::Name;
use crate::text::Text;
use crate::value::{Key, Object, SeqKind};
use crate::{Result, Value, budget, fail};

pub(crate) fn attribute(subject: &Value, name: &Name) -> Result<Value> {
    if subject.is_undefined() {
        return subject.type_error("");
    }
    let found = own_attribute(subject, name)?.or_else(|| match subject {
        Value::Dict(dict) => dict.get(&**name).cloned(),
        _ => None,
    });
    Ok(found.unwrap_or_else(|| Value::Undefined(name.clone())))
}

pub(crate) fn item(subject: &Value, key: &Value) -> Result<Value> {
    let found = match (subject, key.as_int()) {
        (Value::Undefined(_), _) => return subject.type_error(""),
        (Value::Dict(dict), _) => Key::new(key.clone()).ok().and_then(|key| dict.get(&key).cloned()),
        (Value::Seq(kind, items), Some(index)) if kind.is_indexed() => {
            position(index, items.len()).map(|index| items[index].clone())
        }
        (Value::Str(text) | Value::Markup(text), Some(index)) => {
            let character = position(index, subject.len()?).and_then(|index| text.char_indices().nth(index));
            character.map(|(at, c)| subject.like(text.slice(at..at + c.len_utf8())))
        }
        _ => None,
    };
    match (found, key.as_text()) {
        (Some(found), _) => Ok(found),
        (None, Some(name)) => {
            let name = Name::from(&name[..name.floor_char_boundary(100)]);
            Ok(own_attribute(subject, &name)?.unwrap_or(Value::Undefined(name)))
        }
        (None, None) => Ok(Value::Undefined("item".into())),
    }
}

/// Python's `getattr`.
pub(crate) fn own_attribute(subject: &Value, name: &Name) -> Result<Option<Value>> {
    if is_mutator(subject, name) {
        let described = format!("{name} (templates cannot change a {})", subject.type_name());
        return Ok(Some(Value::Undefined(described.into())));
    }
    if has_method(subject, name) {
        return Value::object(Object::Method(subject.clone(), name.clone())).map(Some);
    }
    Ok(match (subject, subject.as_object(), &**name) {
        (_, Some(Object::Namespace(entries)), _) => entries.borrow().get(&**name).cloned(),
        (_, Some(Object::Loop(state)), _) => state.attribute(name),
        (_, Some(Object::Cycler(items, at)), "current") => items.get(at.get()).cloned(),
        (Value::Seq(SeqKind::Group, items), _, "grouper") => items.first().cloned(),
        (Value::Seq(SeqKind::Group, items), _, "list") => items.last().cloned(),
        _ => None,
    })
}

fn has_method(subject: &Value, name: &str) -> bool {
    match (subject, subject.as_object()) {
        (Value::Str(_) | Value::Markup(_), _) => {
            strings::find(name).is_some() || matches!(name, "format" | "format_map")
        }
        (Value::Dict(_), _) => matches!(name, "get" | "items" | "keys" | "values" | "copy" | "fromkeys"),
        (Value::Seq(SeqKind::List, _), _) => matches!(name, "index" | "count" | "copy"),
        (Value::Seq(kind, _), _) => kind.is_indexed() && matches!(name, "index" | "count"),
        (Value::Float(_), _) => name == "is_integer",
        (_, Some(Object::Loop(_))) => matches!(name, "cycle" | "changed"),
        (_, Some(Object::Cycler(..))) => matches!(name, "next" | "reset"),
        (_, Some(Object::Function("dict"))) => name == "fromkeys",
        _ => false,
    }
}

/// Whether it is a method that would change its value. The sandbox makes those undefined.
fn is_mutator(subject: &Value, name: &str) -> bool {
    match subject {
        Value::Dict(_) => matches!(name, "clear" | "pop" | "popitem" | "setdefault" | "update"),
        Value::Seq(SeqKind::List, _) => {
            matches!(name, "append" | "clear" | "extend" | "insert" | "pop" | "remove" | "reverse" | "sort")
        }
        _ => false,
    }
}

fn position(index: i128, length: usize) -> Option<usize> {
    let index = if index < 0 { index + length as i128 } else { index };
    usize::try_from(index).ok().filter(|index| *index < length)
}

pub(crate) fn slice(subject: &Value, bounds: &[Value; 3]) -> Result<Value> {
    match subject {
        Value::Seq(kind, items) if kind.is_indexed() => {
            let (first, step, count) = stride(bounds, items.len())?;
            let picked = (0..count).map(|n| items[(first + n * step) as usize].clone());
            Value::sequence(kind.base(), picked.collect())
        }
        Value::Str(text) | Value::Markup(text) => {
            budget::spend(text.len() / 16)?;
            let (first, step, count) = stride(bounds, text.chars().count())?;
            let offset = |index: i128| byte_offset(text, index as usize);
            if step == 1 {
                return Ok(subject.like(text.slice(offset(first)..offset(first + count))));
            }
            budget::check_fits(text.len() * size_of::<usize>())?;
            let offsets: Vec<usize> = text.char_indices().map(|(at, _)| at).chain([text.len()]).collect();
            let mut picked = Text::default();
            for index in (0..count).map(|n| (first + n * step) as usize) {
                picked.push_slice(text, offsets[index]..offsets[index + 1]);
            }
            Ok(subject.like(picked))
        }
        _ => subject.type_error("cannot be sliced"),
    }
}

/// The first index, the step and the number of items.
fn stride([start, stop, step]: &[Value; 3], length: usize) -> Result<(i128, i128, i128)> {
    let read = |bound: &Value| match bound {
        Value::None => Ok(None),
        _ => bound.int().map(|bound| Some(bound.clamp(-i128::from(u64::MAX), u64::MAX.into()))),
    };
    let (length, step) = (length as i128, read(step)?.unwrap_or(1));
    if step == 0 {
        return fail("slice step cannot be zero");
    }
    let (low, high) = if step > 0 { (0, length) } else { (-1, length - 1) };
    let clamp = |index: i128| (if index < 0 { index + length } else { index }).clamp(low, high);
    let start = read(start)?.map_or(if step > 0 { low } else { high }, clamp);
    let stop = read(stop)?.map_or(if step > 0 { high } else { low }, clamp);
    Ok((start, step, ((stop - start + step - step.signum()) / step).max(0)))
}
