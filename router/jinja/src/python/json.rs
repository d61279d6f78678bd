//! Python's `json.dumps`, which is transformers' `tojson`.

use std::fmt::Write;

use super::operators::indentation;
use crate::args::Args;
use crate::text::Text;
use crate::value::compare::sort_by_key;
use crate::value::repr::float_repr;
use crate::value::{Dict, SeqKind};
use crate::{Result, Value, budget, fail};

struct Style {
    ensure_ascii: bool,
    indent: Option<Text>,
    after_item: Text,
    after_key: Text,
    sort_keys: bool,
}

impl Value {
    pub fn to_json(&self) -> Result<Text> {
        dumps(self, Args::default())
    }
}

pub(crate) fn dumps(value: &Value, args: Args) -> Result<Text> {
    let [ensure_ascii, indent, separators, sort_keys] =
        args.bind(["ensure_ascii", "indent", "separators", "sort_keys"])?;
    let indent = indent.given().map(|indent| indentation(indent)?.to_text()).transpose()?;
    let (after_item, after_key) = match separators.given() {
        None => (if indent.is_some() { "," } else { ", " }.into(), ": ".into()),
        Some(pair) => match &pair.items()?[..] {
            [item, key] => (item.text()?.clone(), key.text()?.clone()),
            _ => return fail("tojson needs two separators"),
        },
    };
    let (ensure_ascii, sort_keys) = (ensure_ascii.flag(false), sort_keys.flag(false));
    let mut out = Text::default();
    Style { ensure_ascii, indent, after_item, after_key, sort_keys }.write(value, 0, &mut out).map(|()| out)
}

impl Style {
    fn write(&self, value: &Value, depth: usize, out: &mut Text) -> Result<()> {
        budget::check_fits(out.size())?;
        match value {
            Value::Str(text) | Value::Markup(text) => self.write_string(text, out),
            Value::Seq(SeqKind::List | SeqKind::Tuple | SeqKind::Group, items) => {
                self.write_all(["[", "]"], items, depth, out, |item, out| self.write(item, depth + 1, out))
            }
            Value::Dict(dict) => self.write_dict(dict, depth, out),
            _ => scalar(value).map(|scalar| out.push_template(&scalar)),
        }
    }

    fn write_dict(&self, dict: &Dict, depth: usize, out: &mut Text) -> Result<()> {
        let mut entries: Vec<_> = dict.iter().map(|(key, value)| (&key.0, value)).collect();
        if self.sort_keys {
            entries = sort_by_key(entries, |(key, _)| Ok((*key).clone()), false)?;
        }
        self.write_all(["{", "}"], &entries, depth, out, |(key, value), out| {
            match key.as_text() {
                Some(key) => self.write_string(key, out)?,
                None => self.write_string(&Text::from_template(scalar(key)?), out)?,
            }
            out.push(&self.after_key);
            self.write(value, depth + 1, out)
        })
    }

    fn write_all<T>(
        &self,
        [open, close]: [&str; 2],
        items: &[T],
        depth: usize,
        out: &mut Text,
        write: impl Fn(&T, &mut Text) -> Result<()>,
    ) -> Result<()> {
        out.push_template(open);
        for (index, item) in items.iter().enumerate() {
            if index > 0 {
                out.push(&self.after_item);
            }
            self.break_line(depth + 1, out)?;
            write(item, out)?;
        }
        if !items.is_empty() {
            self.break_line(depth, out)?;
        }
        out.push_template(close);
        Ok(())
    }

    fn break_line(&self, depth: usize, out: &mut Text) -> Result<()> {
        if let Some(indent) = &self.indent {
            budget::check_fits(out.size() + depth * indent.size())?;
            out.push_template("\n");
            (0..depth).for_each(|_| out.push(indent));
        }
        Ok(())
    }

    fn write_string(&self, text: &Text, out: &mut Text) -> Result<()> {
        budget::spend(text.len() / 16)?;
        out.push_template("\"");
        out.push(&text.map_chars(|c, out| match c {
            '"' | '\\' => out.extend(['\\', c]),
            '\n' => out.push_str("\\n"),
            '\r' => out.push_str("\\r"),
            '\t' => out.push_str("\\t"),
            '\x08' => out.push_str("\\b"),
            '\x0c' => out.push_str("\\f"),
            _ if c < ' ' || (self.ensure_ascii && c > '~') => {
                for unit in c.encode_utf16(&mut [0; 2]) {
                    let _ = write!(out, "\\u{unit:04x}");
                }
            }
            _ => out.push(c),
        }));
        out.push_template("\"");
        Ok(())
    }
}

fn scalar(value: &Value) -> Result<String> {
    Ok(match value {
        Value::None => "null".into(),
        Value::Bool(flag) => flag.to_string(),
        Value::Int(number) => number.to_string(),
        Value::Float(number) => float_repr(*number).replace("inf", "Infinity").replace("nan", "NaN"),
        _ => return value.type_error("is not JSON serializable"),
    })
}
