//! Python's equality, order and `in`.

use std::cmp::Ordering;

use super::{Key, SeqKind, Value};
use crate::budget::{self, BYTES_PER_STEP};
use crate::{Result, fail};

pub(crate) fn equal(left: &Value, right: &Value) -> Result<bool> {
    budget::spend(1)?;
    Ok(match (left, right) {
        _ if left.is(right) => true,
        (Value::Undefined(_), Value::Undefined(_)) => true,
        (Value::Str(a) | Value::Markup(a), Value::Str(b) | Value::Markup(b)) => {
            budget::spend(a.len().min(b.len()) / BYTES_PER_STEP)?;
            a.as_str() == b.as_str()
        }
        (Value::Seq(kind, a), Value::Seq(other, b)) if kind.base() == other.base() && a.len() == b.len() => {
            for (mine, theirs) in a.iter().zip(b.iter()) {
                if !(if kind.is_indexed() { equal(mine, theirs)? } else { contains(right, mine)? }) {
                    return Ok(false);
                }
            }
            true
        }
        (Value::Dict(a), Value::Dict(b)) if a.len() == b.len() => {
            for (key, mine) in a.iter() {
                if !b.get(key).map_or(Ok(false), |theirs| equal(mine, theirs))? {
                    return Ok(false);
                }
            }
            true
        }
        _ => {
            left.as_float().is_some()
                && right.as_float().is_some()
                && order(left, right)? == Some(Ordering::Equal)
        }
    })
}

/// `None` if one is NaN.
pub(crate) fn order(left: &Value, right: &Value) -> Result<Option<Ordering>> {
    budget::spend(1)?;
    match (left, right) {
        (Value::Str(a) | Value::Markup(a), Value::Str(b) | Value::Markup(b)) => {
            budget::spend(a.len().min(b.len()) / BYTES_PER_STEP).map(|()| Some(a.as_str().cmp(b)))
        }
        (Value::Seq(kind, a), Value::Seq(other, b)) if kind.base() == other.base() && is_repeatable(left) => {
            for (mine, theirs) in a.iter().zip(b.iter()) {
                if !equal(mine, theirs)? {
                    return order(mine, theirs);
                }
            }
            Ok(Some(a.len().cmp(&b.len())))
        }
        _ => match (left.as_int().zip(right.as_int()), left.as_float().zip(right.as_float())) {
            (Some((a, b)), _) => Ok(Some(a.cmp(&b))),
            (_, Some((a, b))) => Ok(a.partial_cmp(&b)),
            _ => mismatch("compare", left, right),
        },
    }
}

pub(crate) fn contains(container: &Value, wanted: &Value) -> Result<bool> {
    match container {
        Value::Str(text) | Value::Markup(text) => {
            budget::spend(text.len() / BYTES_PER_STEP)?;
            Ok(text.contains(wanted.text()?.as_str()))
        }
        Value::Dict(dict) => Ok(dict.contains_key(&Key::new(wanted.clone())?)),
        _ => Ok(index_of(&container.items()?, wanted)?.is_some()),
    }
}

pub(crate) fn index_of(items: &[Value], wanted: &Value) -> Result<Option<usize>> {
    for (index, item) in items.iter().enumerate() {
        if equal(item, wanted)? {
            return Ok(Some(index));
        }
    }
    Ok(None)
}

/// Stable, as Python's is. The standard library's sort may panic on values that have no order.
pub(crate) fn sort_by_key<T>(
    items: Vec<T>,
    key: impl Fn(&T) -> Result<Value>,
    reverse: bool,
) -> Result<Vec<T>> {
    let keyed = items.into_iter().map(|item| Ok((key(&item)?, item))).collect::<Result<_>>()?;
    let goes_first = if reverse { Ordering::Greater } else { Ordering::Less };
    Ok(merge_sort(keyed, goes_first)?.into_iter().map(|(_, item)| item).collect())
}

fn merge_sort<T>(mut items: Vec<(Value, T)>, goes_first: Ordering) -> Result<Vec<(Value, T)>> {
    if items.len() < 2 {
        return Ok(items);
    }
    let mut later = merge_sort(items.split_off(items.len() / 2), goes_first)?.into_iter().peekable();
    let mut merged = Vec::new();
    for earlier in merge_sort(items, goes_first)? {
        while let Some((key, _)) = later.peek()
            && order(key, &earlier.0)? == Some(goes_first)
        {
            merged.extend(later.next());
        }
        merged.push(earlier);
    }
    merged.extend(later);
    Ok(merged)
}

pub(crate) fn is_repeatable(value: &Value) -> bool {
    matches!(value, Value::Seq(SeqKind::List | SeqKind::Tuple | SeqKind::Group, _))
        || value.as_text().is_some()
}

pub(crate) fn mismatch<T>(verb: &str, left: &Value, right: &Value) -> Result<T> {
    match [left, right].into_iter().find(|value| value.is_undefined()) {
        Some(undefined) => undefined.type_error(""),
        None => fail(format!("cannot {verb} '{}' and '{}'", left.type_name(), right.type_name())),
    }
}
