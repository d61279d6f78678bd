//! The functions that every template can call.

use std::cell::{Cell, RefCell};

use jiff::civil::DateTime;

use crate::args::Args;
use crate::python::strftime::strftime;
use crate::value::{Dict, Key, Object, SeqKind};
use crate::{Error, Result, Value, budget, fail};

pub(super) const NAMES: [&str; 7] =
    ["cycler", "dict", "joiner", "namespace", "raise_exception", "range", "strftime_now"];
/// The limit of Jinja2's sandbox.
const MAX_RANGE: i128 = 100_000;

pub(super) fn call(name: &str, args: Args, now: DateTime) -> Result<Value> {
    match name {
        "cycler" => Value::object(Object::Cycler(Value::list(args.positional)?.items()?, Cell::new(0))),
        "dict" => Value::dict(entries(args)?),
        "joiner" => {
            let [separator] = args.bind(["sep"])?;
            Value::object(Object::Joiner(separator.or(", ".into()), Cell::new(false)))
        }
        "namespace" => {
            let entries = entries(args)?.into_iter().map(|(name, value)| Ok((Key::new(name)?, value)));
            let entries = entries.collect::<Result<Dict>>()?;
            budget::hold(entries.len() * 3 * size_of::<Value>());
            Value::object(Object::Namespace(RefCell::new(entries)))
        }
        "raise_exception" => Err(Error::Raised(args.one("message")?.to_text()?.into_string())),
        "range" => range(args),
        _ => Ok(args.one("format")?.text()?.map_runs(|pattern| strftime(pattern, now)).into()),
    }
}

/// The arguments of `dict`: perhaps a mapping or a list of pairs, and then keywords.
fn entries(args: Args) -> Result<Vec<(Value, Value)>> {
    let pair = |item: &Value| match &item.items()?[..] {
        [key, value] => Ok((key.clone(), value.clone())),
        _ => fail("dict needs pairs"),
    };
    let mut entries: Vec<(Value, Value)> = match &args.positional[..] {
        [] => Vec::new(),
        [Value::Dict(dict)] => dict.iter().map(|(key, value)| (key.0.clone(), value.clone())).collect(),
        [pairs] if !pairs.is_undefined() => pairs.items()?.iter().map(pair).collect::<Result<_>>()?,
        _ => return fail("dict takes one mapping or list of pairs"),
    };
    entries.extend(args.named_entries());
    Ok(entries)
}

fn range(args: Args) -> Result<Value> {
    let bound = |value: &Value| value.int().map(|bound| bound.clamp(i64::MIN.into(), i64::MAX.into()));
    let (start, stop, step) = match args.positional.iter().map(bound).collect::<Result<Vec<_>>>()?[..] {
        [stop] => (0, stop, 1),
        [start, stop] => (start, stop, 1),
        [start, stop, step] if step != 0 => (start, stop, step),
        _ => return fail("range takes a stop, or a start, a stop and perhaps a step other than 0"),
    };
    let count = (stop - start + step - step.signum()) / step;
    if count > MAX_RANGE {
        return Err(Error::Runaway(format!("it asks for a range of more than {MAX_RANGE} numbers")));
    }
    Value::sequence(SeqKind::Range, (0..count).map(|n| Value::Int(start + n * step)).collect())
}
