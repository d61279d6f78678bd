//! Formats one value to a width and a precision, for both `%` and `str.format`.

use crate::chars::byte_offset;
use crate::text::Text;
use crate::value::repr::{float_repr, push_escape, split_exponent};
use crate::{Result, Value, budget, fail};

/// Far more digits than a float has, and within what Rust's formatter takes.
const MAX_PRECISION: usize = 2000;

#[derive(Default)]
pub(super) struct Spec {
    pub fill: Option<char>,
    /// One of `<>^=`.
    pub align: Option<char>,
    /// What a number that is not negative starts with.
    pub sign: Option<char>,
    pub alternate: bool,
    pub width: usize,
    pub grouping: Option<char>,
    pub precision: Option<usize>,
    pub kind: Option<char>,
}

impl Spec {
    pub fn text(&self, text: &Text) -> Result<Text> {
        let end = self.precision.map_or(text.len(), |count| byte_offset(text, count));
        self.pad("", &text.slice(0..end), '<')
    }

    /// For an integer, a precision is the least number of digits.
    pub fn integer(&self, number: i128) -> Result<Text> {
        let size = number.unsigned_abs();
        let (prefix, digits, group) = match self.kind.unwrap_or('d') {
            'd' | 'n' => ("", size.to_string(), 3),
            'b' => ("0b", format!("{size:b}"), 4),
            'o' => ("0o", format!("{size:o}"), 4),
            'x' => ("0x", format!("{size:x}"), 4),
            'X' => ("0X", format!("{size:X}"), 4),
            'c' => match u32::try_from(number).ok().and_then(char::from_u32) {
                Some(c) => return self.pad("", &Text::from_template(c), '>'),
                None => return fail("no character has that code"),
            },
            _ => return self.float(number as f64),
        };
        let digits = format!("{digits:0>0$}", self.precision.unwrap_or(0).min(MAX_PRECISION));
        self.number(number < 0, if self.alternate { prefix } else { "" }, &self.group(&digits, group))
    }

    pub fn float(&self, number: f64) -> Result<Text> {
        let (size, precision) = (number.abs(), self.precision.unwrap_or(6).min(MAX_PRECISION));
        let mut digits = match self.kind.map(|kind| kind.to_ascii_lowercase()) {
            _ if !size.is_finite() => float_repr(size),
            Some('f') => format!("{size:.precision$}"),
            Some('%') => format!("{:.precision$}%", size * 100.0),
            Some('e') => {
                let (digits, exponent) = split_exponent(&format!("{size:.precision$e}"));
                format!("{digits}e{exponent:+03}")
            }
            None if self.precision.is_none() => float_repr(size),
            None | Some('g' | 'n') => self.general(size, precision.max(1)),
            Some(kind) => return fail(format!("unknown format code '{kind}' for a number")),
        };
        if self.kind.is_some_and(|kind| kind.is_ascii_uppercase()) {
            digits.make_ascii_uppercase();
        }
        let (whole, rest) =
            digits.split_at(digits.find(|c: char| !c.is_ascii_digit()).unwrap_or(digits.len()));
        self.number(number.is_sign_negative() && !number.is_nan(), "", &(self.group(whole, 3) + rest))
    }

    /// The type `g`. A spec with no type is alike, but keeps a decimal point, so needs an exponent sooner.
    fn general(&self, size: f64, significant: usize) -> String {
        let trim = |digits: String| match digits.contains('.') && !self.alternate {
            true => digits.trim_end_matches('0').trim_end_matches('.').to_owned(),
            false => digits,
        };
        let (digits, exponent) = split_exponent(&format!("{size:.0$e}", significant - 1));
        if !(-4..significant as i32 - i32::from(self.kind.is_none())).contains(&exponent) {
            return format!("{}e{exponent:+03}", trim(digits));
        }
        let plain = trim(format!("{size:.0$}", (significant as i32 - 1 - exponent) as usize));
        if self.kind.is_none() && !plain.contains('.') { plain + ".0" } else { plain }
    }

    fn group(&self, digits: &str, size: usize) -> String {
        let mut grouped = String::new();
        for (index, digit) in digits.chars().enumerate() {
            grouped
                .extend(self.grouping.filter(|_| index > 0 && (digits.len() - index).is_multiple_of(size)));
            grouped.push(digit);
        }
        grouped
    }

    fn number(&self, negative: bool, prefix: &str, digits: &str) -> Result<Text> {
        let sign = String::from_iter(if negative { Some('-') } else { self.sign });
        self.pad(&(sign + prefix), &Text::from_template(digits), '>')
    }

    fn pad(&self, lead: &str, body: &Text, default_align: char) -> Result<Text> {
        let missing = self.width.saturating_sub(lead.len() + body.chars().count());
        budget::check_fits(missing.saturating_mul(4))?;
        let (before, between) = match self.align.unwrap_or(default_align) {
            '>' => (missing, 0),
            '^' => (missing / 2, 0),
            '=' => (0, missing),
            _ => (0, 0),
        };
        let fill = |count| self.fill.unwrap_or(' ').to_string().repeat(count);
        let mut padded = Text::from_template(fill(before) + lead + &fill(between));
        padded.push(body);
        padded.push_template(&fill(missing - before - between));
        Ok(padded)
    }
}

/// `s` is `str`, `r` is `repr`, and `a` is `ascii`.
pub(super) fn convert(value: &Value, conversion: char) -> Result<Text> {
    match conversion {
        's' => value.to_text(),
        'r' => value.to_repr(),
        'a' => Ok(value
            .to_repr()?
            .map_chars(|c, out| if c.is_ascii() { out.push(c) } else { push_escape(c, out) })),
        _ => fail(format!("unknown conversion '{conversion}'")),
    }
}

/// Takes the digits that `rest` starts with.
pub(super) fn take_number(rest: &mut &str) -> Option<usize> {
    let (digits, after) = rest.split_at(rest.bytes().take_while(u8::is_ascii_digit).count());
    *rest = after;
    (!digits.is_empty()).then(|| digits.parse().unwrap_or(usize::MAX))
}

/// Takes the first character of `rest`, if it is among `choices`.
pub(super) fn take_one_of(rest: &mut &str, choices: &str) -> Option<char> {
    let first = rest.chars().next().filter(|first| choices.contains(*first))?;
    *rest = &rest[first.len_utf8()..];
    Some(first)
}
