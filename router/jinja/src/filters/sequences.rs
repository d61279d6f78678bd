//! Filters on lists, dicts and whatever else can be looped over.

use std::cmp::Ordering;
use std::hash::{DefaultHasher, Hash, Hasher};

use indexmap::IndexSet;

use super::predicates;
use crate::args::Args;
use crate::python::methods::pairs;
use crate::python::operators::arithmetic;
use crate::python::{access, strings};
use crate::syntax::ast::Operator;
use crate::value::compare::{equal, order, sort_by_key};
use crate::value::{Key, Object, SeqKind};
use crate::{Result, Value, budget, chars, fail};

/// Reads an `attribute` argument, such as `"function.name"` or `0`, from each item.
#[derive(Clone, Default)]
struct Getter {
    path: Vec<Value>,
    default: Option<Value>,
    ignore_case: bool,
}

impl Getter {
    fn new(attribute: Option<Value>) -> Self {
        let step = |step: &str| {
            step.parse::<u64>().map_or_else(|_| Value::from_template(step), |index| Value::Int(index.into()))
        };
        let path = match attribute {
            Some(Value::Str(path)) => path.split('.').take(100).map(step).collect(),
            other => other.into_iter().collect(),
        };
        Self { path, ..Self::default() }
    }

    fn get(&self, item: &Value) -> Result<Value> {
        budget::spend(1 + self.path.len())?;
        let mut value = item.clone();
        for step in &self.path {
            value = match (access::item(&value, step)?, &self.default) {
                (Value::Undefined(_), Some(default)) => default.clone(),
                (found, _) => found,
            };
        }
        Ok(match value.as_text() {
            Some(text) if self.ignore_case => chars::lower(text).into(),
            _ => value,
        })
    }
}

pub(super) fn sort(value: &Value, args: Args) -> Result<Value> {
    let [reverse, case_sensitive, attribute] = args.bind(["reverse", "case_sensitive", "attribute"])?;
    let attributes = match attribute.given() {
        Some(Value::Str(list)) => {
            list.split(',').take(100).map(|attribute| Some(Value::from_template(attribute))).collect()
        }
        single => vec![single],
    };
    let ignore_case = !case_sensitive.flag(false);
    let getters: Vec<_> =
        attributes.into_iter().map(|name| Getter { ignore_case, ..Getter::new(name) }).collect();
    let key =
        |item: &Value| Value::list(getters.iter().map(|getter| getter.get(item)).collect::<Result<_>>()?);
    Value::list(sort_by_key(value.items()?.to_vec(), key, reverse.flag(false))?)
}

pub(super) fn dictsort(value: &Value, args: Args) -> Result<Value> {
    let [case_sensitive, by, reverse] = args.bind(["case_sensitive", "by", "reverse"])?;
    let Value::Dict(dict) = value else { return value.type_error("is not a mapping") };
    let side: usize = match by.text_or("key")?.as_str() {
        "key" => 0,
        "value" => 1,
        _ => return fail("dictsort sorts by \"key\" or \"value\""),
    };
    let getter = Getter { ignore_case: !case_sensitive.flag(false), ..Getter::new(Some(side.into())) };
    Value::list(sort_by_key(pairs(dict)?, |pair| getter.get(pair), reverse.flag(false))?)
}

/// The arguments of `unique`, `min` and `max`.
fn key_getter(args: Args) -> Result<Getter> {
    let [case_sensitive, attribute] = args.bind(["case_sensitive", "attribute"])?;
    Ok(Getter { ignore_case: !case_sensitive.flag(false), ..Getter::new(attribute.given()) })
}

pub(super) fn unique(value: &Value, args: Args) -> Result<Value> {
    let (getter, mut seen, mut kept) = (key_getter(args)?, IndexSet::new(), Vec::new());
    for item in value.items()?.iter() {
        if seen.insert(Key::new(getter.get(item)?)?) {
            kept.push(item.clone());
        }
    }
    Value::generator(kept)
}

pub(super) fn min_or_max(value: &Value, args: Args, better: Ordering) -> Result<Value> {
    let getter = key_getter(args)?;
    let mut best: Option<(Value, Value)> = None;
    for item in value.items()?.iter() {
        let key = getter.get(item)?;
        if best.as_ref().map_or(Ok(Some(better)), |(best, _)| order(&key, best))? == Some(better) {
            best = Some((key, item.clone()));
        }
    }
    Ok(best.map_or_else(Value::undefined, |(_, item)| item))
}

pub(super) fn group_by(value: &Value, args: Args) -> Result<Value> {
    let [attribute, default, case_sensitive] = args.bind(["attribute", "default", "case_sensitive"])?;
    let label = Getter { default: default.given(), ..Getter::new(Some(attribute.required()?)) };
    let key = Getter { ignore_case: !case_sensitive.flag(false), ..label.clone() };
    let mut groups: Vec<Vec<Value>> = Vec::new();
    for item in sort_by_key(value.items()?.to_vec(), |item| key.get(item), false)? {
        match groups.last_mut() {
            Some(group) if equal(&key.get(&group[0])?, &key.get(&item)?)? => group.push(item),
            _ => groups.push(vec![item]),
        }
    }
    let labelled =
        |group: Vec<Value>| Value::sequence(SeqKind::Group, vec![label.get(&group[0])?, Value::list(group)?]);
    Value::list(groups.into_iter().map(labelled).collect::<Result<_>>()?)
}

pub(super) fn first(value: &Value, _: Args) -> Result<Value> {
    let first = match (value.as_text(), value.as_object()) {
        (Some(_), _) => return access::item(value, &Value::Int(0)),
        (_, Some(Object::Generator(items, taken))) => {
            items.get(taken.replace(items.len().min(taken.get() + 1))).cloned()
        }
        _ => value.items()?.first().cloned(),
    };
    Ok(first.unwrap_or_else(Value::undefined))
}

pub(super) fn last(value: &Value, _: Args) -> Result<Value> {
    match value {
        Value::Str(_) | Value::Markup(_) => access::item(value, &Value::Int(-1)),
        Value::Object(_) => value.type_error("is not reversible"),
        _ => Ok(value.items()?.last().cloned().unwrap_or_else(Value::undefined)),
    }
}

/// The pick depends only on the input, so that a request renders the same each time.
pub(super) fn random(value: &Value, _: Args) -> Result<Value> {
    let mut hasher = DefaultHasher::new();
    budget::steps_left().hash(&mut hasher);
    let index = (hasher.finish() as usize).checked_rem(value.len()?);
    index.map_or_else(|| Ok(Value::undefined()), |index| access::item(value, &index.into()))
}

pub(super) fn reverse(value: &Value, _: Args) -> Result<Value> {
    if value.as_text().is_some() {
        return access::slice(value, &[Value::None, Value::None, Value::Int(-1)]);
    }
    let reversed = value.items()?.iter().rev().cloned().collect();
    if value.as_object().is_some() { Value::list(reversed) } else { Value::generator(reversed) }
}

pub(super) fn items(value: &Value, _: Args) -> Result<Value> {
    match value {
        Value::Undefined(_) => Value::generator(Vec::new()),
        Value::Dict(dict) => Value::generator(pairs(dict)?),
        _ => value.type_error("is not a mapping"),
    }
}

pub(super) fn join(value: &Value, args: Args) -> Result<Value> {
    let [separator, attribute] = args.bind(["d", "attribute"])?;
    let (getter, items) = (Getter::new(attribute.given()), value.items()?);
    let texts = items.iter().map(|item| getter.get(item)?.to_text());
    strings::join(&separator.or("".into()).to_text()?, texts).map(Value::from)
}

pub(super) fn sum(value: &Value, args: Args) -> Result<Value> {
    let [attribute, start] = args.bind(["attribute", "start"])?;
    let getter = Getter::new(attribute.given());
    let add = |total: Value, item: &Value| arithmetic(Operator::Add, &total, &getter.get(item)?);
    value.items()?.iter().try_fold(start.or(Value::Int(0)), add)
}

pub(super) fn map(value: &Value, mut args: Args) -> Result<Value> {
    // As in Jinja2, any false value, even `none`, counts as an empty list.
    if !value.is_true() {
        return Value::generator(Vec::new());
    }
    let items = value.items()?;
    let mapped = if args.positional.is_empty() {
        let [attribute, default] = args.bind(["attribute", "default"])?;
        let getter = Getter { default: default.given(), ..Getter::new(Some(attribute.required()?)) };
        items.iter().map(|item| getter.get(item)).collect::<Result<_>>()
    } else {
        let filter = args.take_first("a filter")?;
        items.iter().map(|item| super::apply(filter.text()?, item, args.clone())).collect()
    };
    Value::generator(mapped?)
}

/// Keeps the items for which the test gives `wanted`.
pub(super) fn select(value: &Value, attribute: Option<Value>, mut args: Args, wanted: bool) -> Result<Value> {
    let (getter, test, mut kept) = (Getter::new(attribute), args.take_first("a test").ok(), Vec::new());
    if value.is_true() {
        for item in value.items()?.iter() {
            let subject = getter.get(item)?;
            let passes = match &test {
                Some(test) => predicates::apply(test.text()?, &subject, args.clone())?,
                None => subject.is_true(),
            };
            if passes == wanted {
                kept.push(item.clone());
            }
        }
    }
    Value::generator(kept)
}

pub(super) fn batch(value: &Value, args: Args) -> Result<Value> {
    let [size, fill] = args.bind(["linecount", "fill_with"])?;
    let (size, fill) = (size.size_or(0)?.max(1), fill.given());
    let row = |row: &[Value]| {
        let mut row = row.to_vec();
        if let Some(fill) = &fill {
            budget::check_fits(size.saturating_mul(size_of::<Value>()))?;
            row.resize(size, fill.clone());
        }
        Value::list(row)
    };
    Value::generator(value.items()?.chunks(size).map(row).collect::<Result<_>>()?)
}

pub(super) fn slice(value: &Value, args: Args) -> Result<Value> {
    let [count, fill] = args.bind(["slices", "fill_with"])?;
    let (count, fill, items) = (count.size_or(0)?, fill.given(), value.items()?);
    let Some(shortest) = items.len().checked_div(count) else { return fail("cannot make 0 slices") };
    let (longer, mut rest) = (items.len() % count, items.iter().cloned());
    let column = |index: usize| {
        budget::spend(1)?;
        let own = rest.by_ref().take(shortest + usize::from(index < longer));
        Value::list(own.chain(fill.clone().filter(|_| index >= longer)).collect())
    };
    Value::generator((0..count).map(column).collect::<Result<_>>()?)
}
