//! Ollama's template functions, and Go's own wrapped to ignore origin tags and to stay within the budget.

use std::cell::Cell;

use gotmpl::{Result, Template, TemplateError, Value};
use jiff::civil::Date;
use tengen_jinja::Text;
use tengen_jinja::budget::{self, BYTES_PER_STEP};

use super::data::{string, write_json};
use super::marks;

/// Functions that `tree::instrument` inserts. These are not identifiers, so no template can call them.
pub(super) const SPEND: &str = "(pay)";
pub(super) const PRINT: &str = "(show)";
/// The most that `gotmpl` pads one verb to.
const MAX_WIDTH: usize = u16::MAX as usize;

thread_local! {
    pub(super) static TODAY: Cell<Date> = const { Cell::new(Date::ZERO) };
}

pub(super) fn install(mut template: Template) -> Template {
    for name in ["eq", "ne", "lt", "le", "gt", "ge"] {
        template =
            template.func(name, move |args| Ok(Value::Bool(builtin(name, &untagged(args)?)? == "true")));
    }
    for name in ["print", "println", "printf", "html", "js", "urlquery"] {
        template = template.func(name, move |args| format(name, args));
    }
    template
        .func(SPEND, |args| {
            spend(args.first().and_then(Value::as_int).unwrap_or(1) as usize)?;
            Ok(Value::String("".into()))
        })
        .func(PRINT, |args| printable(one_arg("an action", args)?))
        .func("json", |args| json(one_arg("json", args)?))
        .func("len", |args| {
            let value = &untagged(std::slice::from_ref(one_arg("len", args)?))?[0];
            Ok(Value::Int(value.len().unwrap_or_default() as i64))
        })
        .func("slice", slice)
        .func("currentDate", |_| Ok(Value::String(TODAY.get().to_string().into())))
        .func("yesterdayDate", |_| {
            Ok(Value::String(TODAY.get().yesterday().map_err(failure)?.to_string().into()))
        })
        .func("toTypeScriptType", |args| {
            Ok(Value::String(typescript_type(one_arg("toTypeScriptType", args)?).into()))
        })
}

fn failure(reason: impl ToString) -> TemplateError {
    TemplateError::Exec(reason.to_string())
}

fn spend(steps: usize) -> Result<()> {
    budget::spend(steps).map_err(failure)
}

fn one_arg<'a>(function: &str, args: &'a [Value]) -> Result<&'a Value> {
    match args {
        [value] => Ok(value),
        _ => Err(failure(format!("{function} takes one argument, not {}", args.len()))),
    }
}

/// Runs one of `gotmpl`'s own functions, which only a template can reach.
fn builtin(name: &str, args: &[Value]) -> Result<String> {
    spend(8 * args.len())?;
    let operands: String = (0..args.len()).map(|index| format!(" (index . {index})")).collect();
    gotmpl::execute(&format!("{{{{{name}{operands}}}}}"), &Value::List(args.into()))
}

fn untagged(args: &[Value]) -> Result<Vec<Value>> {
    let untag = |arg: &Value| match arg {
        Value::String(text) => {
            spend(text.len() / BYTES_PER_STEP)?;
            Ok(Value::String(marks::strip(text).into()))
        }
        other => Ok(other.clone()),
    };
    budget::check_fits(args.iter().filter_map(Value::as_str).map(str::len).sum()).map_err(failure)?;
    args.iter().map(untag).collect()
}

fn json(value: &Value) -> Result<Value> {
    let mut text = Text::default();
    write_json(value, &mut text);
    let json = string(&text);
    spend(1).map(|()| json)
}

/// Tools and arguments print as JSON, and a missing value as nothing.
fn printable(value: &Value) -> Result<Value> {
    match value {
        Value::Nil => Ok(Value::String("".into())),
        Value::Map(_) => json(value),
        Value::List(items) if items.iter().any(|item| matches!(item, Value::Map(_))) => json(value),
        Value::List(_) => {
            let printed = string(&marks::decode(&value.to_string()));
            spend(1).map(|()| printed)
        }
        other => Ok(other.clone()),
    }
}

fn format(name: &str, args: &[Value]) -> Result<Value> {
    let args = args.iter().map(printable).collect::<Result<Vec<_>>>()?;
    let lengths = || args.iter().map(|arg| arg.as_str().map_or(32, str::len));
    let pattern = args.first().and_then(Value::as_str).filter(|_| name == "printf").unwrap_or_default();
    let mut verbs = pattern.split('%').skip(1);
    let keeps_tags = name.starts_with("print") && verbs.all(|verb| verb.starts_with(['s', 'v', 'd']));
    let mut worst: usize = lengths().sum();
    if !keeps_tags {
        // Quoting and escaping can make six bytes of one, and each verb can pad or repeat the longest argument.
        worst =
            6 * worst + pattern.matches('%').count() * (6 * lengths().max().unwrap_or_default() + MAX_WIDTH);
    }
    budget::hold(worst);
    spend(1)?;
    let text = if keeps_tags {
        marks::decode(&builtin(name, &args)?)
    } else {
        // Tags would not survive, so the whole result counts as the client's if any argument does.
        let all: String = args.iter().filter_map(Value::as_str).collect();
        Text::new(&builtin(name, &untagged(&args)?)?, marks::decode(&all).first_author())
    };
    budget::release(worst);
    Ok(string(&text))
}

fn slice(args: &[Value]) -> Result<Value> {
    let integer = |arg: &Value| arg.as_int().ok_or_else(|| failure("a slice index must be an integer"));
    let (start, end) = (args.get(1).map(integer).transpose()?, args.get(2).map(integer).transpose()?);
    match args.first() {
        Some(Value::String(encoded)) => {
            spend(encoded.len() / BYTES_PER_STEP)?;
            let text = marks::decode(encoded);
            let bytes = start.unwrap_or(0) as usize..end.map_or(text.len(), |end| end as usize);
            let part =
                text.get(bytes).ok_or_else(|| failure("slice is out of range or splits a character"))?;
            Ok(string(&text.part(part)))
        }
        Some(list) => {
            spend(list.len().unwrap_or_default() / 4)?;
            list.slice(start, end)
        }
        None => Err(failure("slice needs something to slice")),
    }
}

fn typescript_type(property: &Value) -> String {
    let items = |name| match property.field(name) {
        Some(Value::List(items)) => items.to_vec(),
        Some(single @ Value::String(_)) => vec![single.clone()],
        _ => Vec::new(),
    };
    let name = |kind: &Value| match &*marks::strip(kind.as_str().unwrap_or_default()) {
        kind @ ("string" | "boolean" | "null") => kind.to_owned(),
        "number" | "integer" => "number".to_owned(),
        "array" => "any[]".to_owned(),
        "object" => "Record<string, any>".to_owned(),
        _ => "any".to_owned(),
    };
    let mut names: Vec<String> = items("AnyOf").iter().map(typescript_type).collect();
    if names.is_empty() {
        names = items("Type").iter().map(name).collect();
    }
    if names.is_empty() { "any".to_owned() } else { names.join(" | ") }
}
