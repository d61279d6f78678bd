//! Filters for HTML and URLs.

use std::fmt::Write;

use crate::args::Args;
use crate::chars::is_space;
use crate::python::markup::{ENTITIES, escape};
use crate::python::methods::pairs;
use crate::python::strings::{join, replace};
use crate::text::Text;
use crate::{Result, Value, fail};

pub(super) fn strip_tags(value: &Value, _: Args) -> Result<Value> {
    let mut text = value.to_text()?;
    for (open, close) in [("<!--", "-->"), ("<", ">")] {
        let (mut stripped, mut rest) = (Text::default(), text.as_str());
        while let Some((before, inside)) = rest.split_once(open)
            && let Some((_, after)) = inside.split_once(close)
        {
            stripped.push(&text.part(before));
            rest = after;
        }
        stripped.push(&text.part(rest));
        text = stripped;
    }
    let words = text.split(is_space).filter(|word| !word.is_empty()).map(|word| Ok(text.part(word)));
    let mut text = join(&" ".into(), words)?;
    for (plain, entity) in
        [("\"", "&quot;"), ("'", "&apos;"), ("\u{a0}", "&nbsp;")].into_iter().chain(ENTITIES)
    {
        // The entity may be a client's text, so the character that replaces it must not count as the template's.
        let plain = Text::new(plain, text.first_author());
        text = replace(&text, entity, &plain, usize::MAX)?;
    }
    Ok(text.into())
}

pub(super) fn url_encode(value: &Value, _: Args) -> Result<Value> {
    let entries = match value {
        Value::Dict(dict) => pairs(dict)?,
        _ if value.as_text().is_some() || !value.is_iterable() => {
            return quote(value, false).map(Value::from);
        }
        _ => value.items()?.to_vec(),
    };
    let parameter = |entry: &Value| match &entry.items()?[..] {
        [name, value] => join(&"=".into(), [quote(name, true), quote(value, true)]),
        _ => fail("urlencode needs pairs"),
    };
    join(&"&".into(), entries.iter().map(parameter)).map(Value::from)
}

fn quote(value: &Value, in_query: bool) -> Result<Text> {
    Ok(value.to_text()?.map_chars(|c, out| match c {
        ' ' if in_query => out.push('+'),
        _ if c.is_ascii_alphanumeric() || "_.-~".contains(c) || (c == '/' && !in_query) => out.push(c),
        _ => {
            for byte in c.encode_utf8(&mut [0; 4]).bytes() {
                let _ = write!(out, "%{byte:02X}");
            }
        }
    }))
}

pub(super) fn xml_attributes(value: &Value, args: Args) -> Result<Value> {
    let [leading_space] = args.bind(["autospace"])?;
    let Value::Dict(dict) = value else { return value.type_error("is not a mapping") };
    let present = dict.iter().filter(|(_, value)| !matches!(value, Value::None | Value::Undefined(_)));
    let attributes = present.map(|(name, value)| {
        join(&"".into(), [escape(&name.0), Ok("=\"".into()), escape(value), Ok("\"".into())])
    });
    let attributes = join(&" ".into(), attributes)?;
    let mut out = Text::from(if leading_space.flag(true) && !attributes.is_empty() { " " } else { "" });
    out.push(&attributes);
    Ok(out.into())
}
