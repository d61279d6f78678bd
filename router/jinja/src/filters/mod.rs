//! Jinja2's filters, with transformers' `tojson`.

mod numbers;
pub(super) mod predicates;
mod sequences;
mod strings;
mod web;
mod wrap;

use crate::args::Args;
use crate::python::markup::escape;
use crate::python::strings::{Side, strip};
use crate::python::{access, json, percent};
use crate::value::SeqKind;
use crate::{Result, Value, budget, chars, fail};

type Filter = fn(&Value, Args) -> Result<Value>;

pub(super) fn apply(name: &str, value: &Value, args: Args) -> Result<Value> {
    let Some(filter) = find(name) else { return fail(format!("no filter is named '{name}'")) };
    budget::spend(1 + value.as_text().map_or(0, |text| text.len() / 16))?;
    filter(value, args)
}

fn find(name: &str) -> Option<Filter> {
    Some(match name {
        "abs" => numbers::abs,
        "attr" => attribute,
        "batch" => sequences::batch,
        "capitalize" => |value, _| Ok(value.like(chars::capitalize(&value.to_text()?))),
        "center" => strings::center,
        "count" | "length" => |value, args| args.bind([]).and(value.len()).map(Value::from),
        "d" | "default" => default,
        "dictsort" => sequences::dictsort,
        "e" | "escape" => |value, _| escape(value).map(Value::markup),
        "filesizeformat" => numbers::file_size,
        "first" => sequences::first,
        "float" => numbers::float,
        "forceescape" => |value, _| escape(&value.to_text()?.into()).map(Value::markup),
        "format" => format,
        "from_json" | "fromjson" => from_json,
        "groupby" => sequences::group_by,
        "indent" => strings::indent,
        "int" => numbers::int,
        "items" => sequences::items,
        "join" => sequences::join,
        "last" => sequences::last,
        "list" => |value, _| Ok(Value::Seq(SeqKind::List, value.items()?)),
        "lower" => |value, _| Ok(value.like(chars::lower(&value.to_text()?))),
        "map" => sequences::map,
        "max" => |value, args| sequences::min_or_max(value, args, std::cmp::Ordering::Greater),
        "min" => |value, args| sequences::min_or_max(value, args, std::cmp::Ordering::Less),
        "pprint" => |value, _| wrap::pretty(value).map(Value::from),
        "random" => sequences::random,
        "reject" => |value, args| sequences::select(value, None, args, false),
        "rejectattr" => {
            |value, mut args| sequences::select(value, Some(args.take_first("an attribute")?), args, false)
        }
        "replace" => strings::replace,
        "reverse" => sequences::reverse,
        "round" => numbers::round,
        "safe" => |value, _| value.to_text().map(Value::markup),
        "select" => |value, args| sequences::select(value, None, args, true),
        "selectattr" => {
            |value, mut args| sequences::select(value, Some(args.take_first("an attribute")?), args, true)
        }
        "slice" => sequences::slice,
        "sort" => sequences::sort,
        "string" => |value, _| Ok(value.like(value.to_text()?)),
        "striptags" => web::strip_tags,
        "sum" => sequences::sum,
        "title" => strings::title,
        "tojson" => |value, args| json::dumps(value, args).map(Value::from),
        "trim" => |value, args| Ok(value.like(strip(&value.to_text()?, Side::Both, args)?)),
        "truncate" => strings::truncate,
        "unique" => sequences::unique,
        "upper" => |value, _| Ok(value.like(chars::upper(&value.to_text()?))),
        "urlencode" => web::url_encode,
        "wordcount" => strings::word_count,
        "wordwrap" => wrap::word_wrap,
        "xmlattr" => web::xml_attributes,
        _ => return None,
    })
}

fn attribute(value: &Value, args: Args) -> Result<Value> {
    if value.is_undefined() {
        return value.type_error("");
    }
    let name = args.one("name")?.text()?.as_str().into();
    Ok(access::own_attribute(value, &name)?.unwrap_or_else(Value::undefined))
}

fn default(value: &Value, args: Args) -> Result<Value> {
    let [fallback, if_false] = args.bind(["default_value", "boolean"])?;
    let is_missing = value.is_undefined() || (if_false.flag(false) && !value.is_true());
    Ok(if is_missing { fallback.or("".into()) } else { value.clone() })
}

/// transformers lacks it, but some published templates count on a server that has it.
fn from_json(value: &Value, _: Args) -> Result<Value> {
    let text = value.text()?;
    budget::check_fits(text.len() * size_of::<Value>())?;
    match serde_json::from_str(text) {
        Ok(json) => Value::from_json(&json, text.first_author()),
        Err(error) => fail(format!("a string is not JSON: {error}")),
    }
}

fn format(value: &Value, args: Args) -> Result<Value> {
    let operand = match (args.positional.is_empty(), args.named.is_empty()) {
        (_, true) => Value::tuple(args.positional)?,
        (true, false) => Value::dict(args.named_entries())?,
        (false, false) => return fail("format takes positional or keyword arguments, not both"),
    };
    Ok(value.like(percent::format(&value.to_text()?, &operand)?))
}
