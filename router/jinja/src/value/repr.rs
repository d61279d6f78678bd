//! Python's `str` and `repr`.

use std::fmt::Write;

use crate::chars::is_printable;
use crate::text::Text;
use crate::value::{Dict, Object, SeqKind};
use crate::{Result, Value, budget};

impl Value {
    pub(crate) fn to_text(&self) -> Result<Text> {
        let mut text = Text::default();
        self.write(&mut text)?;
        budget::spend(text.len() / budget::BYTES_PER_STEP).map(|()| text)
    }

    pub(crate) fn to_repr(&self) -> Result<Text> {
        let mut text = Text::default();
        self.write_repr(&mut text).map(|()| text)
    }

    /// Appends what `{{ value }}` prints.
    pub(crate) fn write(&self, out: &mut Text) -> Result<()> {
        match self {
            Self::Undefined(_) => {}
            Self::Str(text) | Self::Markup(text) => out.push(text),
            _ => out.push(&self.to_repr()?),
        }
        Ok(())
    }

    fn write_repr(&self, out: &mut Text) -> Result<()> {
        budget::check_fits(out.size())?;
        match self {
            Self::Undefined(_) => out.push_template("Undefined"),
            Self::None => out.push_template("None"),
            Self::Bool(flag) => out.push_template(if *flag { "True" } else { "False" }),
            Self::Int(number) => out.push_template(&number.to_string()),
            Self::Float(number) => out.push_template(&float_repr(*number)),
            Self::Str(text) => write_quoted(text, out)?,
            Self::Markup(text) => {
                out.push_template("Markup(");
                write_quoted(text, out)?;
                out.push_template(")");
            }
            Self::Seq(kind, items) => self.write_items(*kind, items, out)?,
            Self::Dict(dict) => write_entries(dict, out)?,
            Self::Object(object) => match &***object {
                Object::Namespace(entries) => {
                    out.push_template("<Namespace ");
                    write_entries(&entries.borrow(), out)?;
                    out.push_template(">");
                }
                Object::Macro(definition, _) => out.push_template(&format!("<Macro '{}'>", definition.name)),
                // Python would add an address.
                _ => out.push_template(&format!("<{} object>", self.type_name())),
            },
        }
        Ok(())
    }

    fn write_items(&self, kind: SeqKind, items: &[Value], out: &mut Text) -> Result<()> {
        let (open, close) = match kind.base() {
            SeqKind::List => ("[".into(), "]"),
            SeqKind::Tuple => ("(".into(), if items.len() == 1 { ",)" } else { ")" }),
            SeqKind::Range => {
                let number = |item: Option<&Value>| item.and_then(Value::as_int);
                let start = number(items.first()).unwrap_or(0);
                let step = number(items.get(1)).map_or(1, |second| second - start);
                let stop = start + step * items.len() as i128;
                let step = if step == 1 { String::new() } else { format!(", {step}") };
                out.push_template(&format!("range({start}, {stop}{step})"));
                return Ok(());
            }
            _ => (format!("{}([", self.type_name()), "])"),
        };
        out.push_template(&open);
        for (index, item) in items.iter().enumerate() {
            out.push_template(if index > 0 { ", " } else { "" });
            item.write_repr(out)?;
        }
        out.push_template(close);
        Ok(())
    }
}

fn write_entries(dict: &Dict, out: &mut Text) -> Result<()> {
    out.push_template("{");
    for (index, (key, value)) in dict.iter().enumerate() {
        out.push_template(if index > 0 { ", " } else { "" });
        key.0.write_repr(out)?;
        out.push_template(": ");
        value.write_repr(out)?;
    }
    out.push_template("}");
    Ok(())
}

fn write_quoted(text: &Text, out: &mut Text) -> Result<()> {
    budget::spend(text.len() / 16)?;
    let quote = if text.contains('\'') && !text.contains('"') { "\"" } else { "'" };
    out.push_template(quote);
    out.push(&text.map_chars(|c, out| match c {
        '\n' => out.push_str("\\n"),
        '\r' => out.push_str("\\r"),
        '\t' => out.push_str("\\t"),
        _ if c == '\\' || quote.starts_with(c) => out.extend(['\\', c]),
        _ if is_printable(c) => out.push(c),
        _ => push_escape(c, out),
    }));
    out.push_template(quote);
    Ok(())
}

pub(crate) fn push_escape(c: char, out: &mut String) {
    let _ = match c as u32 {
        code @ ..0x100 => write!(out, "\\x{code:02x}"),
        code @ ..0x10000 => write!(out, "\\u{code:04x}"),
        code => write!(out, "\\U{code:08x}"),
    };
}

/// The shortest digits that read back the same, with an exponent from 1e16 up and below 1e-4.
pub(crate) fn float_repr(number: f64) -> String {
    if !number.is_finite() {
        return number.to_string().to_lowercase();
    }
    let (digits, exponent) = split_exponent(&format!("{number:e}"));
    if (-4..16).contains(&exponent) {
        let plain = number.to_string();
        if plain.contains('.') { plain } else { plain + ".0" }
    } else {
        format!("{digits}e{exponent:+03}")
    }
}

/// Splits Rust's `1.5e7`.
pub(crate) fn split_exponent(scientific: &str) -> (String, i32) {
    let (digits, exponent) = scientific.split_once('e').unwrap_or((scientific, "0"));
    (digits.to_owned(), exponent.parse().unwrap_or(0))
}
