//! Filters that break text into lines: `wordwrap`, and `pprint`.

use std::collections::VecDeque;

use crate::args::Args;
use crate::chars::{is_letter, is_space};
use crate::python::strings::{join, lines};
use crate::text::Text;
use crate::value::SeqKind;
use crate::value::compare::sort_by_key;
use crate::{Result, Value, budget, fail};

const PAGE_WIDTH: usize = 80;

pub(super) fn word_wrap(value: &Value, args: Args) -> Result<Value> {
    let [width, break_words, separator, break_hyphens] =
        args.bind(["width", "break_long_words", "wrapstring", "break_on_hyphens"])?;
    let (width, break_words, break_hyphens) =
        (width.size_or(79)?, break_words.flag(true), break_hyphens.flag(true));
    if width == 0 {
        return fail("wordwrap needs a width above 0");
    }
    let (text, separator) = (value.text()?, separator.text_or("\n")?);
    let paragraphs = lines(text, false).map(|line| {
        let line = text.part(line);
        let wrapped = fill(&line, chunks(&line, break_hyphens)?, width, break_words)?;
        join(&separator, wrapped.into_iter().map(Ok))
    });
    join(&separator, paragraphs).map(Value::from)
}

/// Words and the spaces between them. A word is also cut after a hyphen that has two letters on each side.
fn chunks(line: &str, break_hyphens: bool) -> Result<VecDeque<&str>> {
    let (mut chunks, mut start) = (VecDeque::new(), 0);
    let two_letters =
        |side: &mut dyn Iterator<Item = char>| side.take(2).filter(|c| is_letter(*c)).count() == 2;
    for (at, c) in line.char_indices().skip(1) {
        let before = &line[..at];
        let after_hyphen = before
            .strip_suffix('-')
            .filter(|_| break_hyphens)
            .is_some_and(|word| two_letters(&mut word.chars().rev()) && two_letters(&mut line[at..].chars()));
        if after_hyphen || before.ends_with([' ', '\t']) != matches!(c, ' ' | '\t') {
            budget::spend(1)?;
            chunks.push_back(&line[std::mem::replace(&mut start, at)..at]);
        }
    }
    chunks.extend(Some(&line[start..]).filter(|last| !last.is_empty()));
    Ok(chunks)
}

fn fill(line: &Text, mut chunks: VecDeque<&str>, width: usize, break_words: bool) -> Result<Vec<Text>> {
    let is_blank = |chunk: &&str| chunk.chars().all(is_space);
    let offset = |chunk: &str, count| chunk.char_indices().nth(count).map(|(at, _)| at);
    let mut wrapped = Vec::new();
    while !chunks.is_empty() {
        budget::check_fits(wrapped.len() * size_of::<Text>())?;
        if !wrapped.is_empty() {
            chunks.pop_front_if(|chunk| is_blank(chunk));
        }
        let (mut taken, mut room) = (Vec::new(), width);
        while let Some(chunk) = chunks.pop_front_if(|chunk| offset(chunk, room).is_none()) {
            room -= chunk.chars().count();
            taken.push(chunk);
        }
        if let Some(long) = chunks.front_mut().filter(|chunk| offset(chunk, width).is_some()) {
            if break_words {
                let (head, tail) = long.split_at(offset(long, room).unwrap_or(0));
                taken.push(head);
                *long = tail;
            } else if taken.is_empty() {
                taken.extend(chunks.pop_front());
            }
        }
        taken.pop_if(|chunk| is_blank(chunk));
        if !taken.is_empty() {
            wrapped.push(join(&Text::default(), taken.into_iter().map(|chunk| Ok(line.part(chunk))))?);
        }
    }
    Ok(wrapped)
}

/// Like `repr`, but with sorted keys, and one item a line where a collection does not fit.
pub(super) fn pretty(value: &Value) -> Result<Text> {
    let mut out = Text::default();
    write_pretty(&with_sorted_keys(value)?, 0, 0, &mut out).map(|()| out)
}

fn with_sorted_keys(value: &Value) -> Result<Value> {
    budget::spend(1)?;
    match value {
        Value::Seq(kind, items) => {
            Value::sequence(*kind, items.iter().map(with_sorted_keys).collect::<Result<_>>()?)
        }
        Value::Dict(dict) => {
            let entries = dict.iter().map(|(key, value)| Ok((key.0.clone(), with_sorted_keys(value)?)));
            Value::dict(sort_by_key(entries.collect::<Result<_>>()?, |(key, _)| Ok(key.clone()), false)?)
        }
        _ => Ok(value.clone()),
    }
}

/// `allowance` is the room that brackets and a comma need after the value.
fn write_pretty(value: &Value, column: usize, allowance: usize, out: &mut Text) -> Result<()> {
    budget::check_fits(out.size())?;
    let flat = value.to_repr()?;
    let fits = column + flat.chars().count() + allowance <= PAGE_WIDTH;
    let (open, close, entries): (_, _, Vec<_>) = match value {
        Value::Dict(dict) if !fits => {
            ("{", "}", dict.iter().map(|(key, value)| (Some(&key.0), value)).collect())
        }
        Value::Seq(SeqKind::List, items) if !fits => {
            ("[", "]", items.iter().map(|item| (None, item)).collect())
        }
        Value::Seq(SeqKind::Tuple, items) if !fits => {
            ("(", if items.len() == 1 { ",)" } else { ")" }, items.iter().map(|item| (None, item)).collect())
        }
        _ => {
            out.push(&flat);
            return Ok(());
        }
    };
    out.push_template(open);
    for (index, (key, item)) in entries.iter().enumerate() {
        if index > 0 {
            out.push_template(&format!(",\n{}", " ".repeat(column + 1)));
        }
        let mut label = Text::default();
        if let Some(key) = key {
            label = key.to_repr()?;
            label.push_template(": ");
        }
        out.push(&label);
        let allowance = if index + 1 == entries.len() { allowance + close.len() } else { 1 };
        write_pretty(item, column + 1 + label.chars().count(), allowance, out)?;
    }
    out.push_template(close);
    Ok(())
}
