//! The `%` operator on strings.

use super::spec::{Spec, convert, take_number, take_one_of};
use crate::text::Text;
use crate::value::SeqKind;
use crate::{Result, Value, budget, fail};

pub(crate) fn format(pattern: &Text, operand: &Value) -> Result<Text> {
    let is_collection = matches!(operand, Value::Dict(_) | Value::Seq(..) | Value::Undefined(_));
    let (mut values, may_go_unused) = match operand {
        Value::Seq(SeqKind::Tuple | SeqKind::Group, items) => (items.iter(), false),
        _ => (std::slice::from_ref(operand).iter(), is_collection),
    };
    let mut next = || values.next().map_or_else(|| fail("not enough arguments for format string"), Ok);
    let (mut out, mut rest) = (Text::default(), pattern.as_str());
    while let Some((plain, after)) = rest.split_once('%') {
        budget::check_fits(out.size())?;
        out.push(&pattern.part(plain));
        rest = after;
        if take_one_of(&mut rest, "%").is_some() {
            out.push(&pattern.part(&after[..1]));
            continue;
        }
        let mut keyed = None;
        if let Some((key, after)) = rest.strip_prefix('(').and_then(|inside| inside.split_once(')')) {
            let Value::Dict(dict) = operand else { return operand.type_error("is not a mapping") };
            let Some(value) = dict.get(key) else { return fail(format!("no argument is named '{key}'")) };
            keyed = Some(value);
            rest = after;
        }
        let flags: String = std::iter::from_fn(|| take_one_of(&mut rest, "-+ #0")).collect();
        let mut number = |rest: &mut &str| match take_one_of(rest, "*") {
            Some(_) => next()?.int().map(|number| usize::try_from(number).unwrap_or(0)),
            None => Ok(take_number(rest).unwrap_or(0)),
        };
        let width = number(&mut rest)?;
        let precision = take_one_of(&mut rest, ".").map(|_| number(&mut rest)).transpose()?;
        take_one_of(&mut rest, "hlL");
        let Some(kind) = take_one_of(&mut rest, "sracdiuoxXeEfFgG") else {
            return fail("unsupported format character after %");
        };
        let zeros = flags.contains('0') && !flags.contains('-') && !"srac".contains(kind);
        let side = if flags.contains('-') { '<' } else { '>' };
        let spec = Spec {
            fill: zeros.then_some('0'),
            align: Some(if zeros { '=' } else { side }),
            sign: ['+', ' '].into_iter().find(|sign| flags.contains(*sign)),
            alternate: flags.contains('#'),
            width,
            grouping: None,
            precision,
            kind: Some(if "iu".contains(kind) { 'd' } else { kind }),
        };
        out.push(&field(&spec, kind, keyed.map_or_else(&mut next, Ok)?)?);
    }
    if next().is_ok() && !may_go_unused {
        return fail("not all arguments converted during string formatting");
    }
    out.push(&pattern.part(rest));
    Ok(out)
}

fn field(spec: &Spec, kind: char, value: &Value) -> Result<Text> {
    match (kind, value) {
        ('s' | 'r' | 'a', _) => spec.text(&convert(value, kind)?),
        ('c', Value::Str(character)) => spec.text(character),
        ('d' | 'i' | 'u', Value::Float(number)) => spec.integer(*number as i128),
        ('c' | 'd' | 'i' | 'u' | 'o' | 'x' | 'X', _) => spec.integer(value.int()?),
        _ => spec.float(value.float()?),
    }
}
