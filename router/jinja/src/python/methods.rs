//! Runs a value's methods.

use super::{braces, strings};
use crate::args::Args;
use crate::value::compare::{equal, index_of};
use crate::value::{Dict, Key, Object, SeqKind};
use crate::{Result, Value, budget, fail};

pub(crate) fn call(subject: &Value, name: &str, args: Args) -> Result<Value> {
    if let (Some(text), Some(method)) = (subject.as_text(), strings::find(name).or(braces::find(name))) {
        budget::spend(text.len() / 16)?;
        return Ok(match (subject, method(text, args)?) {
            (Value::Markup(_), Value::Str(text)) => Value::Markup(text),
            (_, result) => result,
        });
    }
    match (subject, subject.as_object(), name) {
        (_, _, "copy") => Ok(subject.clone()),
        (_, _, "fromkeys") => {
            let [keys, value] = args.bind(["iterable", "value"])?;
            let value = value.or(Value::None);
            Value::dict(keys.required()?.items()?.iter().map(|key| (key.clone(), value.clone())))
        }
        (Value::Dict(dict), _, "get") => {
            let [key, default] = args.bind(["key", "default"])?;
            Ok(dict.get(&Key::new(key.required()?)?).cloned().unwrap_or(default.or(Value::None)))
        }
        (Value::Dict(dict), _, "items") => Value::sequence(SeqKind::Items, pairs(dict)?),
        (Value::Dict(_), _, "keys") => Ok(Value::Seq(SeqKind::Keys, subject.items()?)),
        (Value::Dict(dict), _, _) => Value::sequence(SeqKind::Values, dict.values().cloned().collect()),
        (Value::Seq(_, items), _, "index") => {
            let [wanted, start, stop] = args.bind(["value", "start", "stop"])?;
            let length = items.len() as i128;
            let resolve =
                |index: i128| (if index < 0 { index + length } else { index }).clamp(0, length) as usize;
            let (start, stop) = (resolve(start.int_or(0)?), resolve(stop.int_or(length)?));
            let index = index_of(items.get(start..stop).unwrap_or_default(), &wanted.required()?)?;
            index.map_or_else(|| fail("the value is not in the list"), |index| Ok((start + index).into()))
        }
        (Value::Seq(_, items), _, _) => {
            let wanted = args.one("value")?;
            let matches = items.iter().map(|item| equal(item, &wanted).map(usize::from));
            matches.sum::<Result<usize>>().map(Value::from)
        }
        (Value::Float(number), _, _) => Ok(Value::Bool(number.fract() == 0.0)),
        (_, Some(Object::Loop(state)), "cycle") => state.cycle(&args.positional),
        (_, Some(Object::Loop(state)), _) => state.changed(args.positional),
        (_, Some(Object::Cycler(items, at)), "next") if !items.is_empty() => {
            Ok(items[at.replace((at.get() + 1) % items.len())].clone())
        }
        (_, Some(Object::Cycler(_, at)), "reset") => {
            at.set(0);
            Ok(Value::None)
        }
        _ => subject.type_error(&format!("cannot run {name}")),
    }
}

pub(crate) fn pairs(dict: &Dict) -> Result<Vec<Value>> {
    dict.iter().map(|(key, value)| Value::tuple(vec![key.0.clone(), value.clone()])).collect()
}
