//! Python's operators.

use std::cmp::Ordering;

use super::markup::escape;
use super::percent;
use crate::syntax::ast::{Comparison, Operator};
use crate::text::Text;
use crate::value::SeqKind;
use crate::value::compare::{contains, equal, is_repeatable, mismatch, order};
use crate::{Result, Value, budget, fail};

pub(crate) fn arithmetic(operator: Operator, left: &Value, right: &Value) -> Result<Value> {
    use Operator::{Add, Concatenate, Modulo, Multiply, Subtract};
    use Value::{Markup, Seq, Str};
    match (operator, left, right) {
        (Concatenate, ..) => Ok(concatenate(&left.to_text()?, &right.to_text()?)?.into()),
        (Add, Str(a), Str(b)) => Ok(concatenate(a, b)?.into()),
        (Add, Str(_) | Markup(_), Str(_) | Markup(_)) => {
            Ok(Value::markup(concatenate(&escape(left)?, &escape(right)?)?))
        }
        (Add, Seq(kind, a), Seq(other, b)) if kind.base() == other.base() && is_repeatable(left) => {
            budget::check_fits((a.len() + b.len()) * size_of::<Value>())?;
            Value::sequence(kind.base(), a.iter().chain(b.iter()).cloned().collect())
        }
        (Subtract, Seq(SeqKind::Keys, keys), _) if right.is_iterable() => {
            let removed = Value::Seq(SeqKind::List, right.items()?);
            let kept = keys.iter().map(|key| Ok((!contains(&removed, key)?).then(|| key.clone())));
            Value::sequence(SeqKind::Keys, kept.filter_map(Result::transpose).collect::<Result<_>>()?)
        }
        (Multiply, ..) if is_repeatable(left) => repeat(left, right.int()?),
        (Multiply, ..) if is_repeatable(right) => repeat(right, left.int()?),
        (Modulo, Str(pattern) | Markup(pattern), _) => Ok(left.like(percent::format(pattern, right)?)),
        _ => match (left.as_int().zip(right.as_int()), left.as_float().zip(right.as_float())) {
            (Some((a, b)), _) => integers(operator, a, b),
            (_, Some((a, b))) => floats(operator, a, b).map(Value::Float),
            _ => mismatch(&format!("{operator:?}").to_lowercase(), left, right),
        },
    }
}

/// An indent is given as a string, or as a number of spaces.
pub(crate) fn indentation(indent: Value) -> Result<Value> {
    if indent.as_text().is_some() { Ok(indent) } else { arithmetic(Operator::Multiply, &" ".into(), &indent) }
}

fn concatenate(left: &Text, right: &Text) -> Result<Text> {
    budget::check_fits(left.size() + right.size())?;
    let mut joined = left.clone();
    joined.push(right);
    Ok(joined)
}

fn repeat(value: &Value, times: i128) -> Result<Value> {
    let times = if value.is_true() { times.clamp(0, u32::MAX.into()) as usize } else { 0 };
    if let Value::Seq(kind, items) = value {
        budget::check_fits(size_of_val(items.as_slice()).saturating_mul(times))?;
        let repeated = items.iter().cycle().take(items.len() * times);
        return Value::sequence(kind.base(), repeated.cloned().collect());
    }
    let text = value.text()?;
    budget::check_fits(text.size().saturating_mul(times))?;
    if text.spans().is_empty() {
        return Ok(value.like(Text::from_template(text.repeat(times))));
    }
    let mut repeated = Text::default();
    (0..times).for_each(|_| repeated.push(text));
    Ok(value.like(repeated))
}

fn integers(operator: Operator, a: i128, b: i128) -> Result<Value> {
    // Python rounds a quotient down, where Rust rounds it towards zero.
    let rounds_down = || a.checked_rem(b).is_some_and(|rest| rest != 0 && (rest < 0) != (b < 0));
    let result = match operator {
        Operator::Add => a.checked_add(b),
        Operator::Subtract => a.checked_sub(b),
        Operator::Multiply => a.checked_mul(b),
        Operator::FloorDivide if b != 0 => {
            a.checked_div(b).map(|quotient| quotient - i128::from(rounds_down()))
        }
        Operator::Modulo if b != 0 => {
            a.checked_rem(b).map(|rest| if rounds_down() { rest + b } else { rest })
        }
        Operator::Power if b >= 0 => u32::try_from(b).ok().and_then(|exponent| a.checked_pow(exponent)),
        _ => return floats(operator, a as f64, b as f64).map(Value::Float),
    };
    result.map_or_else(|| fail("an integer needs more than 128 bits"), |number| Ok(Value::Int(number)))
}

fn floats(operator: Operator, a: f64, b: f64) -> Result<f64> {
    let modulo = || match a % b {
        0.0 => 0.0f64.copysign(b),
        rest if (rest < 0.0) != (b < 0.0) => rest + b,
        rest => rest,
    };
    Ok(match operator {
        Operator::Add => a + b,
        Operator::Subtract => a - b,
        Operator::Multiply => a * b,
        Operator::Power if a != 0.0 || b >= 0.0 => a.powf(b),
        Operator::Divide if b != 0.0 => a / b,
        Operator::FloorDivide if b != 0.0 => ((a - modulo()) / b).round().copysign(a / b),
        Operator::Modulo if b != 0.0 => modulo(),
        _ => return fail("division by zero"),
    })
}

pub(crate) fn compare(comparison: Comparison, left: &Value, right: &Value) -> Result<bool> {
    Ok(match comparison {
        Comparison::Equal => equal(left, right)?,
        Comparison::NotEqual => !equal(left, right)?,
        Comparison::Less => order(left, right)?.is_some_and(Ordering::is_lt),
        Comparison::LessOrEqual => order(left, right)?.is_some_and(Ordering::is_le),
        Comparison::Greater => order(left, right)?.is_some_and(Ordering::is_gt),
        Comparison::GreaterOrEqual => order(left, right)?.is_some_and(Ordering::is_ge),
        Comparison::In => contains(right, left)?,
        Comparison::NotIn => !contains(right, left)?,
    })
}
