//! Jinja2's tests, the words after `is`.

use crate::args::Args;
use crate::python::operators::{arithmetic, compare};
use crate::syntax::ast::{Comparison, Operator};
use crate::value::Object;
use crate::value::compare::equal;
use crate::{Result, Value, chars, fail};

type Predicate = fn(&Value, Args) -> Result<bool>;

pub(crate) fn apply(name: &str, value: &Value, args: Args) -> Result<bool> {
    find(name).map_or_else(|| fail(format!("no test is named '{name}'")), |predicate| predicate(value, args))
}

fn find(name: &str) -> Option<Predicate> {
    Some(match name {
        "defined" => |value, _| Ok(!value.is_undefined()),
        "undefined" => |value, _| Ok(value.is_undefined()),
        "none" => |value, _| Ok(matches!(value, Value::None)),
        "boolean" => |value, _| Ok(matches!(value, Value::Bool(_))),
        "true" => |value, _| Ok(matches!(value, Value::Bool(true))),
        "false" => |value, _| Ok(matches!(value, Value::Bool(false))),
        "integer" => |value, _| Ok(matches!(value, Value::Int(_))),
        "float" => |value, _| Ok(matches!(value, Value::Float(_))),
        "number" => |value, _| Ok(value.as_float().is_some()),
        "string" => |value, _| Ok(value.as_text().is_some()),
        "escaped" => |value, _| Ok(matches!(value, Value::Markup(_))),
        "mapping" => |value, _| Ok(matches!(value, Value::Dict(_))),
        "iterable" => |value, _| Ok(value.is_iterable()),
        "sequence" => |value, _| Ok(is_sequence(value)),
        "callable" => |value, _| Ok(is_callable(value)),
        "lower" => |value, _| Ok(chars::is_lower(&value.to_text()?)),
        "upper" => |value, _| Ok(chars::is_upper(&value.to_text()?)),
        "odd" => |value, _| has_remainder(value, &Value::Int(2), 1),
        "even" => |value, _| has_remainder(value, &Value::Int(2), 0),
        "divisibleby" => |value, args| has_remainder(value, &args.one("num")?, 0),
        "sameas" => |value, args| Ok(value.is(&args.one("other")?)),
        "filter" => |value, _| Ok(value.as_text().is_some_and(|name| super::find(name).is_some())),
        "test" => |value, _| Ok(value.as_text().is_some_and(|name| find(name).is_some())),
        "in" => |value, args| compare(Comparison::In, value, &args.one("seq")?),
        "==" | "eq" | "equalto" => |value, args| compare(Comparison::Equal, value, &args.one("other")?),
        "!=" | "ne" => |value, args| compare(Comparison::NotEqual, value, &args.one("other")?),
        "<" | "lt" | "lessthan" => |value, args| compare(Comparison::Less, value, &args.one("other")?),
        "<=" | "le" => |value, args| compare(Comparison::LessOrEqual, value, &args.one("other")?),
        ">" | "gt" | "greaterthan" => |value, args| compare(Comparison::Greater, value, &args.one("other")?),
        ">=" | "ge" => |value, args| compare(Comparison::GreaterOrEqual, value, &args.one("other")?),
        _ => return None,
    })
}

/// It has a length and items, as strings, dicts and even undefined values do.
fn is_sequence(value: &Value) -> bool {
    match value {
        Value::Seq(kind, _) => kind.is_indexed(),
        _ => matches!(value, Value::Undefined(_) | Value::Str(_) | Value::Markup(_) | Value::Dict(_)),
    }
}

fn is_callable(value: &Value) -> bool {
    let is_data =
        |object: &Object| matches!(object, Object::Generator(..) | Object::Namespace(_) | Object::Cycler(..));
    value.is_undefined() || value.as_object().is_some_and(|object| !is_data(object))
}

fn has_remainder(value: &Value, divisor: &Value, remainder: i128) -> Result<bool> {
    equal(&arithmetic(Operator::Modulo, value, divisor)?, &Value::Int(remainder))
}
