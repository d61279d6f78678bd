//! The compiler writes a number that has bounds only in full, so a model that begins `1e-7` would be left with `1`.

use std::sync::LazyLock;

use serde_json::Value;

/// Each power of ten, with the least and the greatest number that is written with it.
static DECADES: LazyLock<Vec<(i32, [f64; 2])>> = LazyLock::new(|| {
    let number = |digits, power| format!("{digits}e{power}").parse().unwrap_or(f64::NAN);
    (-49..=49).map(|power| (power, [number("1", power), number("9.9999999999999", power)])).collect()
});

/// A terminal for numbers such as `2.5e-7` within a schema's bounds. It has the powers of ten at which any digits fit.
pub(super) fn scientific(schema: &Value) -> Option<String> {
    let bound = |keyword: &str| schema[keyword].as_f64();
    let [least, above, most, below] =
        ["minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum"].map(bound);
    let types = schema["type"].as_array().map_or(std::slice::from_ref(&schema["type"]), Vec::as_slice);
    let is_plain = ["multipleOf", "enum", "const"].iter().all(|keyword| schema.get(keyword).is_none())
        && !schema["exclusiveMinimum"].is_boolean()
        && !schema["exclusiveMaximum"].is_boolean();
    least.or(above).or(most).or(below).filter(|_| is_plain && types.contains(&"number".into()))?;

    let fits = |number: f64| {
        least.is_none_or(|least| number >= least)
            && above.is_none_or(|above| number > above)
            && most.is_none_or(|most| number <= most)
            && below.is_none_or(|below| number < below)
    };
    let with_sign = |(sign, factor): (&str, f64)| {
        let fitting = DECADES.iter().filter(|(_, ends)| ends.iter().all(|end| fits(end * factor)));
        let powers: Vec<i32> = fitting.map(|(power, _)| *power).collect();
        let runs: Vec<_> = powers.chunk_by(|a, b| (*a < 0, a / 10) == (*b < 0, b / 10)).map(spell).collect();
        (!runs.is_empty()).then(|| format!(r"{sign}[1-9](\.[0-9]{{1,13}})?[eE]({})", runs.join("|")))
    };
    let forms: Vec<_> = [("", 1.0), ("-", -1.0)].into_iter().filter_map(with_sign).collect();
    (!forms.is_empty()).then(|| format!("/{}/", forms.join("|")))
}

/// A regex for exponents that differ only in their last digit. There is at least one.
fn spell(run: &[i32]) -> String {
    let (sign, tens) = (if run[0] < 0 { "-" } else { r"\+?" }, run[0].abs() / 10);
    let ones: String = run.iter().map(|power| (power.abs() % 10).to_string()).collect();
    format!("{sign}{tens}{}[{ones}]", if tens == 0 { "?" } else { "" })
}
