//! The HTML escapes of markupsafe, which a string gets when it joins one that is marked safe.

use crate::text::Text;
use crate::{Result, Value};

/// The ampersand is last, so that unescaping in this order turns `&amp;lt;` into `&lt;`, not `<`.
pub(crate) const ENTITIES: [(&str, &str); 5] =
    [("<", "&lt;"), (">", "&gt;"), ("'", "&#39;"), ("\"", "&#34;"), ("&", "&amp;")];

pub(crate) fn escape(value: &Value) -> Result<Text> {
    let text = value.to_text()?;
    if matches!(value, Value::Markup(_)) {
        return Ok(text);
    }
    Ok(text.map_chars(|c, out| match ENTITIES.iter().find(|(plain, _)| plain.starts_with(c)) {
        Some((_, entity)) => out.push_str(entity),
        None => out.push(c),
    }))
}
