//! Filters on text that are more than a method of `str`.

use crate::args::Args;
use crate::chars::{byte_offset, is_space, is_word};
use crate::python::operators::indentation;
use crate::python::strings::{self, Side};
use crate::text::Text;
use crate::{Result, Value, budget, fail};

pub(super) fn center(value: &Value, args: Args) -> Result<Value> {
    let [width] = args.bind(["width"])?;
    Ok(value.like(strings::pad(&value.to_text()?, Side::Both, width.size_or(80)?, &" ".into())?))
}

pub(super) fn indent(value: &Value, args: Args) -> Result<Value> {
    let [width, first, blank] = args.bind(["width", "first", "blank"])?;
    let margin = indentation(width.or(Value::Int(4)))?;
    let (margin, first, blank) = (margin.text()?, first.flag(false), blank.flag(false));
    let mut text = value.text()?.clone();
    text.push_template("\n");
    let mut indented = Text::default();
    for (index, line) in strings::lines(&text, false).enumerate() {
        budget::check_fits(indented.size())?;
        indented.push_template(if index > 0 { "\n" } else { "" });
        if if index == 0 { first } else { blank || !line.is_empty() } {
            indented.push(margin);
        }
        indented.push(&text.part(line));
    }
    Ok(value.like(indented))
}

pub(super) fn replace(value: &Value, args: Args) -> Result<Value> {
    let [old, new, count] = args.bind(["old", "new", "count"])?;
    let (old, new) = (old.required()?.to_text()?, new.required()?.to_text()?);
    strings::replace(&value.to_text()?, &old, &new, count.limit()?).map(Value::from)
}

/// Unlike `str.title`, it starts a word only after a space, a hyphen or an opening bracket.
pub(super) fn title(value: &Value, _: Args) -> Result<Value> {
    let mut starts_word = true;
    let titled = value.to_text()?.map_chars(|c, out| {
        if std::mem::replace(&mut starts_word, is_space(c) || "-({[<".contains(c)) {
            out.extend(c.to_uppercase());
        } else {
            out.extend(c.to_lowercase());
        }
    });
    Ok(titled.into())
}

pub(super) fn truncate(value: &Value, args: Args) -> Result<Value> {
    let [length, cut_words, end, leeway] = args.bind(["length", "killwords", "end", "leeway"])?;
    let (length, end) = (length.size_or(255)?, end.text_or("...")?);
    let Some(room) = length.checked_sub(end.chars().count()) else {
        return fail("truncate's length is shorter than its end");
    };
    if value.len()? <= length + leeway.size_or(5)? {
        return Ok(value.clone());
    }
    let text = value.text()?;
    let kept = &text[..byte_offset(text, room)];
    let whole_words = kept.rsplit_once(' ').map_or(kept, |(words, _)| words);
    let mut truncated = text.part(if cut_words.flag(false) { kept } else { whole_words });
    truncated.push(&end);
    Ok(value.like(truncated))
}

pub(super) fn word_count(value: &Value, _: Args) -> Result<Value> {
    Ok(value.to_text()?.split(|c| !is_word(c)).filter(|word| !word.is_empty()).count().into())
}
