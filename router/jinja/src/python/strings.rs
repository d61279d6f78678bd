//! The methods of `str`, but for `format`.

use crate::args::{Args, Parameter};
use crate::chars::{self, is_line_break, is_space};
use crate::text::Text;
use crate::value::SeqKind;
use crate::{Result, Value, budget, fail};

pub(super) type Method = fn(&Text, Args) -> Result<Value>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Side {
    Start,
    End,
    Both,
}

pub(crate) fn find(name: &str) -> Option<Method> {
    Some(match name {
        "strip" => |text, args| strip(text, Side::Both, args).map(Value::from),
        "lstrip" => |text, args| strip(text, Side::Start, args).map(Value::from),
        "rstrip" => |text, args| strip(text, Side::End, args).map(Value::from),
        "removeprefix" => |text, args| {
            Ok(text.part(text.strip_prefix(args.one("prefix")?.text()?.as_str()).unwrap_or(text)).into())
        },
        "removesuffix" => |text, args| {
            Ok(text.part(text.strip_suffix(args.one("suffix")?.text()?.as_str()).unwrap_or(text)).into())
        },
        "split" => |text, args| split(text, Side::Start, args),
        "rsplit" => |text, args| split(text, Side::End, args),
        "splitlines" => |text, args| {
            let [keep_ends] = args.bind(["keepends"])?;
            Value::list(parts(text, lines(text, keep_ends.flag(false)))?)
        },
        "partition" => |text, args| partition(text, Side::Start, args),
        "rpartition" => |text, args| partition(text, Side::End, args),
        "startswith" => |text, args| has_affix(text, args, |text, affix| text.starts_with(affix)),
        "endswith" => |text, args| has_affix(text, args, |text, affix| text.ends_with(affix)),
        "find" => |text, args| Ok(search(text, Side::Start, args)?.map_or(Value::Int(-1), Value::from)),
        "rfind" => |text, args| Ok(search(text, Side::End, args)?.map_or(Value::Int(-1), Value::from)),
        "index" => |text, args| found(search(text, Side::Start, args)?),
        "rindex" => |text, args| found(search(text, Side::End, args)?),
        "count" => |text, args| {
            let [wanted, start, end] = args.bind(["sub", "start", "end"])?;
            let wanted = wanted.text()?;
            Ok(window(text, start, end)?.map_or(0, |(_, part)| part.matches(wanted.as_str()).count()).into())
        },
        "replace" => |text, args| {
            let [old, new, count] = args.bind(["old", "new", "count"])?;
            replace(text, &old.text()?, &new.text()?, count.limit()?).map(Value::from)
        },
        "join" => |text, args| {
            let items = args.one("iterable")?.items()?;
            join(text, items.iter().map(|item| item.text().cloned())).map(Value::from)
        },

        "ljust" => |text, args| justify(text, Side::End, args),
        "rjust" => |text, args| justify(text, Side::Start, args),
        "center" => |text, args| justify(text, Side::Both, args),
        "zfill" => zero_fill,
        "expandtabs" => expand_tabs,
        "lower" => |text, _| Ok(chars::lower(text).into()),
        "upper" => |text, _| Ok(chars::upper(text).into()),
        "casefold" => {
            |text, _| Ok(chars::upper(text).map_chars(|c, out| out.extend(c.to_lowercase())).into())
        }
        "swapcase" => |text, _| Ok(chars::swap_case(text).into()),
        "capitalize" => |text, _| Ok(chars::capitalize(text).into()),
        "title" => |text, _| Ok(chars::title(text).into()),
        "islower" => |text, _| Ok(Value::Bool(chars::is_lower(text))),
        "isupper" => |text, _| Ok(Value::Bool(chars::is_upper(text))),
        "istitle" => |text, _| Ok(Value::Bool(chars::is_title(text))),
        "isspace" => |text, _| all(text, is_space),
        "isalpha" => |text, _| all(text, chars::is_letter),
        "isdecimal" => |text, _| all(text, chars::is_decimal),
        "isdigit" => |text, _| all(text, chars::is_digit),
        "isnumeric" => |text, _| all(text, char::is_numeric),
        "isalnum" => |text, _| all(text, |c| c != '_' && chars::is_word(c)),
        "isidentifier" => |text, _| all(text, |c| chars::is_word(c) && !text.starts_with(char::is_numeric)),
        "isascii" => |text, _| Ok(Value::Bool(text.is_ascii())),
        "isprintable" => |text, _| Ok(Value::Bool(text.chars().all(chars::is_printable))),
        _ => return None,
    })
}

fn all(text: &str, class: impl Fn(char) -> bool) -> Result<Value> {
    Ok(Value::Bool(!text.is_empty() && text.chars().all(class)))
}

fn found(position: Option<usize>) -> Result<Value> {
    position.map_or_else(|| fail("substring not found"), |position| Ok(position.into()))
}

fn parts<'a>(text: &Text, parts: impl IntoIterator<Item = &'a str>) -> Result<Vec<Value>> {
    parts.into_iter().map(|part| budget::spend(1).map(|()| text.part(part).into())).collect()
}

pub(crate) fn strip(text: &Text, side: Side, args: Args) -> Result<Text> {
    let [unwanted] = args.bind(["chars"])?;
    let unwanted = unwanted.given().map(|unwanted| unwanted.text().cloned()).transpose()?;
    budget::spend(unwanted.as_ref().map_or(0, |unwanted| unwanted.len() / 64 * (text.len() / 64)))?;
    let strips = |c: char| unwanted.as_ref().map_or_else(|| is_space(c), |unwanted| unwanted.contains(c));
    Ok(text.part(match side {
        Side::Start => text.trim_start_matches(strips),
        Side::End => text.trim_end_matches(strips),
        Side::Both => text.trim_matches(strips),
    }))
}

fn split(text: &Text, from: Side, args: Args) -> Result<Value> {
    let [separator, limit] = args.bind(["sep", "maxsplit"])?;
    let most = limit.limit()?.saturating_add(1);
    let separator = separator.given();
    let mut pieces = match (separator.as_ref().map(Value::text).transpose()?.map(Text::as_str), from) {
        (Some(""), _) => return fail("empty separator"),
        (Some(separator), Side::Start) => parts(text, text.splitn(most, separator))?,
        (Some(separator), _) => parts(text, text.rsplitn(most, separator))?,
        (None, _) => parts(text, words(text, from, most))?,
    };
    if from == Side::End {
        pieces.reverse();
    }
    Value::list(pieces)
}

/// At most `most` pieces, counted from one side. The last has all that is left.
fn words(mut rest: &str, from: Side, mut most: usize) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        most = most.checked_sub(1)?;
        let word;
        if from == Side::Start {
            rest = rest.trim_start_matches(is_space);
            (word, rest) = rest.split_once(is_space).filter(|_| most > 0).unwrap_or((rest, ""));
        } else {
            rest = rest.trim_end_matches(is_space);
            (rest, word) = rest.rsplit_once(is_space).filter(|_| most > 0).unwrap_or(("", rest));
        }
        (!word.is_empty()).then_some(word)
    })
}

pub(crate) fn lines(mut rest: &str, keep_ends: bool) -> impl Iterator<Item = &str> {
    std::iter::from_fn(move || {
        let length = rest.find(is_line_break).unwrap_or(rest.len());
        let ending = &rest[length..];
        let ending =
            if ending.starts_with("\r\n") { 2 } else { ending.chars().next().map_or(0, char::len_utf8) };
        let line = &rest[..if keep_ends { length + ending } else { length }];
        rest = &rest[length + ending..];
        (length + ending > 0).then_some(line)
    })
}

fn partition(text: &Text, from: Side, args: Args) -> Result<Value> {
    let separator = args.one("sep")?;
    let separator = separator.text()?.as_str();
    if separator.is_empty() {
        return fail("empty separator");
    }
    let (at, otherwise) =
        if from == Side::Start { (text.find(separator), text.len()) } else { (text.rfind(separator), 0) };
    let (start, end) = at.map_or((otherwise, otherwise), |at| (at, at + separator.len()));
    Value::tuple(parts(text, [&text[..start], &text[start..end], &text[end..]])?)
}

/// The part between two positions in characters, and the first of them. `None` if they are out of order.
fn window(text: &str, start: Parameter, end: Parameter) -> Result<Option<(usize, &str)>> {
    let length = text.chars().count() as i128;
    let resolve = |index: i128| if index < 0 { (index + length).max(0) } else { index };
    let (start, end) = (resolve(start.int_or(0)?), resolve(end.int_or(length)?).min(length));
    let offset = |index: i128| chars::byte_offset(text, index as usize);
    Ok((start <= end).then(|| (start as usize, &text[offset(start)..offset(end)])))
}

fn has_affix(text: &Text, args: Args, has: fn(&str, &str) -> bool) -> Result<Value> {
    let [affixes, start, end] = args.bind(["prefix", "start", "end"])?;
    let affixes = match affixes.required()? {
        Value::Seq(SeqKind::Tuple, items) => items.to_vec(),
        single => vec![single],
    };
    let part = window(text, start, end)?;
    for affix in &affixes {
        let affix = affix.text()?;
        budget::spend(1 + affix.len() / budget::BYTES_PER_STEP)?;
        if part.is_some_and(|(_, part)| has(part, affix)) {
            return Ok(Value::Bool(true));
        }
    }
    Ok(Value::Bool(false))
}

fn search(text: &Text, from: Side, args: Args) -> Result<Option<usize>> {
    let [wanted, start, end] = args.bind(["sub", "start", "end"])?;
    let wanted = wanted.text()?;
    Ok(window(text, start, end)?.and_then(|(start, part)| {
        let at = if from == Side::Start { part.find(wanted.as_str()) } else { part.rfind(wanted.as_str()) }?;
        Some(start + part[..at].chars().count())
    }))
}

pub(crate) fn replace(text: &Text, old: &str, new: &Text, limit: usize) -> Result<Text> {
    let (mut replaced, mut at) = (Text::default(), 0);
    for (start, _) in text.match_indices(old).take(limit) {
        budget::check_fits(replaced.size() + new.size())?;
        replaced.push_slice(text, at..start);
        replaced.push(new);
        at = start + old.len();
    }
    replaced.push_slice(text, at..text.len());
    Ok(replaced)
}

pub(crate) fn join(separator: &Text, items: impl IntoIterator<Item = Result<Text>>) -> Result<Text> {
    let mut joined = Text::default();
    for (index, item) in items.into_iter().enumerate() {
        if index > 0 {
            joined.push(separator);
        }
        joined.push(&item?);
        budget::check_fits(joined.size())?;
    }
    Ok(joined)
}

fn justify(text: &Text, side: Side, args: Args) -> Result<Value> {
    let [width, fill] = args.bind(["width", "fillchar"])?;
    pad(text, side, width.size_or(0)?, &fill.text_or(" ")?).map(Value::from)
}

/// `side` is where the fill goes.
pub(crate) fn pad(text: &Text, side: Side, width: usize, fill: &Text) -> Result<Text> {
    if fill.chars().count() != 1 {
        return fail("the fill must be exactly one character long");
    }
    let missing = width.saturating_sub(text.chars().count());
    budget::check_fits(missing.saturating_mul(fill.len()))?;
    let before = match side {
        Side::Start => missing,
        Side::End => 0,
        Side::Both => missing / 2 + (missing & width & 1),
    };
    let mut padded = fill.map_runs(|fill| fill.repeat(before));
    padded.push(text);
    padded.push(&fill.map_runs(|fill| fill.repeat(missing - before)));
    Ok(padded)
}

fn zero_fill(text: &Text, args: Args) -> Result<Value> {
    let [width] = args.bind(["width"])?;
    let (sign, digits) = text.split_at(usize::from(text.starts_with(['+', '-'])));
    let mut filled = text.part(sign);
    let width = width.size_or(0)?.saturating_sub(sign.len());
    filled.push(&pad(&text.part(digits), Side::Start, width, &"0".into())?);
    Ok(filled.into())
}

fn expand_tabs(text: &Text, args: Args) -> Result<Value> {
    let [size] = args.bind(["tabsize"])?;
    let size = size.size_or(8)?;
    budget::check_fits(text.matches('\t').count().saturating_mul(size))?;
    let mut column: usize = 0;
    let expanded = text.map_chars(|c, out| {
        if c == '\t' {
            let spaces = column.checked_rem(size).map_or(0, |past| size - past);
            out.push_str(&" ".repeat(spaces));
            column += spaces;
        } else {
            out.push(c);
            column = if matches!(c, '\n' | '\r') { 0 } else { column + 1 };
        }
    });
    Ok(expanded.into())
}
