//! `str.format`.

use super::access;
use super::spec::{Spec, convert, take_number, take_one_of};
use super::strings::Method;
use crate::text::Text;
use crate::{Result, Value, budget, fail};

pub(super) fn find(name: &str) -> Option<Method> {
    Some(match name {
        "format" => |text, mut args| {
            let positional = std::mem::take(&mut args.positional);
            format(text, &positional, &Value::dict(args.named_entries())?).map(Value::from)
        },
        "format_map" => |text, args| format(text, &[], &args.one("mapping")?).map(Value::from),
        _ => return None,
    })
}

fn format(pattern: &Text, positional: &[Value], named: &Value) -> Result<Text> {
    Fields { positional, named, next: 0 }.fill(pattern)
}

struct Fields<'a> {
    positional: &'a [Value],
    named: &'a Value,
    /// The argument that the next `{}` takes.
    next: usize,
}

impl Fields<'_> {
    fn fill(&mut self, pattern: &Text) -> Result<Text> {
        let (mut out, mut rest) = (Text::default(), pattern.as_str());
        while let Some(at) = rest.find(['{', '}']) {
            budget::check_fits(out.size())?;
            if rest[at..].starts_with("{{") || rest[at..].starts_with("}}") {
                out.push(&pattern.part(&rest[..=at]));
                rest = &rest[at + 2..];
                continue;
            }
            let mut depth = 0;
            let closes = |c: char| {
                depth += i32::from(c == '{') - i32::from(c == '}');
                depth <= 0
            };
            let Some(length) = rest[at..].find(closes).filter(|length| *length > 0) else {
                return fail("a format string has a single brace");
            };
            out.push(&pattern.part(&rest[..at]));
            out.push(&self.field(&rest[at + 1..at + length])?);
            rest = &rest[at + length + 1..];
        }
        out.push(&pattern.part(rest));
        Ok(out)
    }

    fn field(&mut self, field: &str) -> Result<Text> {
        let (head, spec) = field.split_once(':').unwrap_or((field, ""));
        let (path, conversion) = head.split_once('!').unwrap_or((head, ""));
        let mut value = self.look_up(path)?;
        if let Some(conversion) = conversion.chars().next() {
            value = convert(&value, conversion)?.into();
        }
        let spec = self.fill(&Text::from_template(spec))?;
        if spec.is_empty() {
            return value.to_text();
        }
        let spec = parse_spec(&spec, value.as_text().is_none())?;
        match (&value, value.as_int()) {
            (Value::Str(text) | Value::Markup(text), _) if matches!(spec.kind, None | Some('s')) => {
                spec.text(text)
            }
            (Value::Float(number), _) => spec.float(*number),
            (_, Some(number)) => spec.integer(number),
            _ => value.type_error("does not take this format"),
        }
    }

    /// An argument's number or name, and then any of `.attribute` and `[item]`.
    fn look_up(&mut self, path: &str) -> Result<Value> {
        let step_length = |path: &str| path.find(['.', '[']).unwrap_or(path.len());
        let (argument, mut rest) = path.split_at(step_length(path));
        let found = match (argument.parse::<usize>(), self.named) {
            (Ok(index), _) => self.positional.get(index).cloned(),
            _ if argument.is_empty() => {
                self.next += 1;
                self.positional.get(self.next - 1).cloned()
            }
            (_, Value::Dict(named)) => named.get(argument).cloned(),
            _ => None,
        };
        let Some(mut value) = found else {
            return fail(format!("format has no argument for {{{argument}}}"));
        };
        while let Some(opening) = take_one_of(&mut rest, ".[") {
            let step;
            value = if opening == '[' {
                (step, rest) = rest.split_once(']').unwrap_or((rest, ""));
                access::item(&value, &step.parse().map_or_else(|_| Value::from_template(step), Value::Int))?
            } else {
                (step, rest) = rest.split_at(step_length(rest));
                access::attribute(&value, &step.into())?
            };
        }
        Ok(value)
    }
}

fn parse_spec(mut rest: &str, numeric: bool) -> Result<Spec> {
    const ALIGNMENTS: &str = "<>^=";
    let mut characters = rest.chars();
    let mut fill =
        characters.next().filter(|_| characters.clone().next().is_some_and(|c| ALIGNMENTS.contains(c)));
    if fill.is_some() {
        rest = characters.as_str();
    }
    let mut align = take_one_of(&mut rest, ALIGNMENTS);
    let sign = take_one_of(&mut rest, "+- ").filter(|sign| *sign != '-');
    let alternate = take_one_of(&mut rest, "#").is_some();
    if take_one_of(&mut rest, "0").is_some() {
        fill = fill.or(Some('0'));
        align = align.or(numeric.then_some('='));
    }
    let width = take_number(&mut rest).unwrap_or(0);
    let grouping = take_one_of(&mut rest, ",_");
    let precision = take_one_of(&mut rest, ".").and_then(|_| take_number(&mut rest));
    let kind = take_one_of(&mut rest, "sbcdoxXneEfFgG%");
    if !rest.is_empty() {
        return fail("invalid format specifier");
    }
    Ok(Spec { fill, align, sign, alternate, width, grouping, precision, kind })
}
