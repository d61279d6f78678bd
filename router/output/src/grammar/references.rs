//! Follows `$ref` within one schema. Nothing is ever fetched.

use serde_json::Value;

/// References can make a small schema a huge tree, so each analysis visits this many nodes at most.
pub(super) const MAX_VISITS: usize = 256;

/// How each reference in a rewritten schema starts.
pub(super) const DEFINITIONS: &str = "#/$defs/";

/// The part of a JSON pointer that leads to one entry of a keyword.
pub(super) fn pointer_step(keyword: &str, name: &str) -> String {
    format!("{keyword}/{}", name.replace('~', "~0").replace('/', "~1"))
}

/// Takes JSON pointers, and the `$anchor` or `$id` of a definition.
pub(super) fn resolve<'a>(reference: &str, root: &'a Value) -> Option<&'a Value> {
    let (address, fragment) = reference.split_once('#').unwrap_or((reference, ""));
    let has_id =
        |schema: &Value, id: &str| schema["$id"].as_str().is_some_and(|own| own.trim_end_matches('#') == id);
    let document = match address {
        "" => root,
        _ => definitions(root).find(|schema| has_id(schema, address))?,
    };
    if fragment.is_empty() || fragment.starts_with('/') {
        document.pointer(&percent_decoded(fragment)?)
    } else {
        let id = format!("#{fragment}");
        definitions(document).find(|schema| schema["$anchor"] == fragment || has_id(schema, &id))
    }
}

/// The schema that a chain of references leads to, or `schema` itself if it is none.
pub(super) fn target<'a>(schema: &'a Value, root: &'a Value) -> &'a Value {
    let chain = std::iter::successors(Some(schema), |schema| resolve(schema["$ref"].as_str()?, root));
    chain.take(8).last().unwrap_or(schema)
}

fn definitions(root: &Value) -> impl Iterator<Item = &Value> {
    let maps = ["$defs", "definitions"].into_iter().filter_map(|keyword| root[keyword].as_object());
    std::iter::once(root).chain(maps.flat_map(|map| map.values())).take(MAX_VISITS)
}

fn percent_decoded(text: &str) -> Option<String> {
    let mut pieces = text.split('%');
    let mut bytes = pieces.next()?.as_bytes().to_vec();
    for piece in pieces {
        let (digits, rest) = piece.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend_from_slice(rest.as_bytes());
    }
    String::from_utf8(bytes).ok()
}
