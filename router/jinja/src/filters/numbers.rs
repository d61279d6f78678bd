//! Filters that read, round and print numbers.

use crate::args::Args;
use crate::literal::{parse_float, parse_int};
use crate::{Result, Value, fail};

pub(super) fn abs(value: &Value, _: Args) -> Result<Value> {
    match value {
        Value::Float(number) => Ok(Value::Float(number.abs())),
        _ => value.int().map(|number| Value::Int(number.saturating_abs())),
    }
}

/// Python's `float()`, with `None` for what is not a number. Only an undefined value is an error.
fn to_float(value: &Value) -> Result<Option<f64>> {
    if value.is_undefined() {
        return value.type_error("");
    }
    Ok(value.as_text().map_or(value.as_float(), |text| parse_float(text)))
}

pub(super) fn float(value: &Value, args: Args) -> Result<Value> {
    let [default] = args.bind(["default"])?;
    Ok(to_float(value)?.map_or(default.or(Value::Float(0.0)), Value::Float))
}

pub(super) fn int(value: &Value, args: Args) -> Result<Value> {
    let [default, base] = args.bind(["default", "base"])?;
    let base = u32::try_from(base.int_or(10)?).unwrap_or(1);
    let exact = value.as_text().map_or(value.as_int(), |text| parse_int(text, base));
    let truncated = to_float(value)?.filter(|number| number.is_finite()).map(|number| number as i128);
    Ok(exact.or(truncated).map_or(default.or(Value::Int(0)), Value::Int))
}

pub(super) fn round(value: &Value, args: Args) -> Result<Value> {
    let [precision, method] = args.bind(["precision", "method"])?;
    let precision = precision.int_or(0)?.clamp(-300, 300) as i32;
    let (number, scale) = (value.float()?, 10f64.powi(precision.abs()));
    let in_steps = |step: fn(f64) -> f64| match precision {
        0.. => step(number * scale) / scale,
        _ => step(number / scale) * scale,
    };
    Ok(match (method.text_or("common")?.as_str(), value.as_int()) {
        ("common", Some(integer)) if precision >= 0 => Value::Int(integer),
        ("common", Some(_)) => Value::Int(in_steps(f64::round_ties_even) as i128),
        // Printing rounds the exact binary value, as Python does; scaling first would not.
        ("common", None) if precision >= 0 => {
            Value::Float(format!("{number:.0$}", precision as usize).parse().unwrap_or(number))
        }
        ("common", None) => Value::Float(in_steps(f64::round_ties_even)),
        ("ceil", _) => Value::Float(in_steps(f64::ceil) + 0.0),
        ("floor", _) => Value::Float(in_steps(f64::floor) + 0.0),
        _ => return fail("round's method must be common, ceil or floor"),
    })
}

pub(super) fn file_size(value: &Value, args: Args) -> Result<Value> {
    let [binary] = args.bind(["binary"])?;
    let Some(bytes) = to_float(value)? else { return value.type_error("is not a number") };
    let (base, prefixes, unit) =
        if binary.flag(false) { (1024f64, "KMGTPEZY", "iB") } else { (1000.0, "kMGTPEZY", "B") };
    let power = (1..8).find(|power| bytes < base.powi(power + 1)).unwrap_or(8);
    let size = match bytes {
        1.0 => "1 Byte".to_owned(),
        _ if bytes < base => format!("{} Bytes", bytes as i128),
        _ => format!("{:.1} {}{unit}", bytes / base.powi(power), &prefixes[power as usize - 1..][..1]),
    };
    Ok(Value::from_template(&size))
}
