//! Parses a template by Jinja2's grammar, with transformers' settings and its `generation` tag.

pub(crate) mod ast;
mod expressions;
mod statements;

use std::mem::discriminant;
use std::ops::Range;

use ast::Name;
use minijinja::machinery::{Span, Token, tokenize};
use minijinja::syntax::SyntaxConfig;

use crate::{Error, Result, Template, fail};

/// Keeps the parser, and dropping the tree, within the stack.
const MAX_DEPTH: usize = 100;

pub(super) fn parse(source: &str) -> Result<Template> {
    let mut source = source.replace("\r\n", "\n").replace('\r', "\n");
    let lexing = |error: minijinja::Error| {
        let detail = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
        Error::Failed(format!("syntax error: {detail} (line {})", error.line().unwrap_or(1)))
    };
    let syntax = SyntaxConfig::builder().trim_blocks(true).lstrip_blocks(true).build().map_err(lexing)?;
    while let Some(space) = non_ascii_space(&source, &syntax) {
        source.replace_range(space, " ");
    }
    let tokens = tokenize(&source, false, syntax).collect::<std::result::Result<_, _>>().map_err(lexing)?;
    let mut parser = Parser { source: &source, tokens, ..Parser::default() };
    let body = parser.body(&[])?;
    Ok(Template { body, names: parser.names, literals: parser.literals })
}

/// Finds a non-ASCII space in a tag, such as a no-break space. Jinja2 accepts it, and the lexer does not.
fn non_ascii_space(source: &str, syntax: &SyntaxConfig) -> Option<Range<usize>> {
    let mut start = 0;
    for token in tokenize(source, false, syntax.clone()) {
        let Ok((_, span)) = token else {
            let end = source.len() - source.get(start..)?.trim_start().len();
            return source[start..end]
                .char_indices()
                .find(|(_, c)| !c.is_ascii())
                .map(|(at, c)| start + at..start + at + c.len_utf8());
        };
        start = span.end_offset as usize;
    }
    None
}

#[derive(Default)]
struct Parser<'a> {
    source: &'a str,
    tokens: Vec<(Token<'a>, Span)>,
    at: usize,
    depth: usize,
    in_loop: bool,
    names: Vec<Name>,
    literals: String,
    /// How often an attribute such as `loop.last` has been seen.
    look_aheads: usize,
}

impl<'a> Parser<'a> {
    fn peek(&self) -> Option<&Token<'a>> {
        self.peek_at(0)
    }

    fn peek_at(&self, ahead: usize) -> Option<&Token<'a>> {
        self.tokens.get(self.at + ahead).map(|(token, _)| token)
    }

    /// Compares the kind of the token, and the name of an identifier.
    fn next_is(&self, wanted: &Token) -> bool {
        match (self.peek(), wanted) {
            (Some(Token::Ident(name)), Token::Ident(wanted)) => name == wanted,
            (found, _) => found.map(discriminant) == Some(discriminant(wanted)),
        }
    }

    fn eat(&mut self, wanted: Token) -> bool {
        let found = self.next_is(&wanted);
        self.at += usize::from(found);
        found
    }

    fn eat_word(&mut self, word: &str) -> bool {
        self.eat(Token::Ident(word))
    }

    fn expect(&mut self, wanted: Token) -> Result<()> {
        if !self.next_is(&wanted) {
            return self.unexpected(&describe(&wanted));
        }
        self.at += 1;
        Ok(())
    }

    fn name(&mut self) -> Result<&'a str> {
        let Some(&Token::Ident(name)) = self.peek() else { return self.unexpected("a name") };
        self.at += 1;
        Ok(name)
    }

    fn line(&self) -> u16 {
        self.tokens.get(self.at).or(self.tokens.last()).map_or(1, |(_, span)| span.start_line)
    }

    fn error<T>(&self, reason: &str) -> Result<T> {
        fail(format!("syntax error: {reason} (line {})", self.line()))
    }

    fn unexpected<T>(&self, expected: &str) -> Result<T> {
        let found = self.peek().map_or("the end of the template".into(), describe);
        self.error(&format!("expected {expected}, found {found}"))
    }

    fn deepen(&mut self) -> Result<()> {
        self.depth += 1;
        if self.depth > MAX_DEPTH { self.error("the template is nested too deeply") } else { Ok(()) }
    }

    /// Runs `parse` one level deeper, and then restores the depth.
    fn nested<T>(&mut self, parse: impl FnOnce(&mut Self) -> Result<T>) -> Result<T> {
        let depth = self.depth;
        self.deepen()?;
        let parsed = parse(self);
        self.depth = depth;
        parsed
    }

    /// Items with commas between them, and perhaps after the last, up to and including `end`.
    fn list<T>(&mut self, end: Token, mut item: impl FnMut(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.next_is(&end) {
            items.push(item(self)?);
            if !self.eat(Token::Comma) {
                break;
            }
        }
        self.expect(end).map(|()| items)
    }

    /// One item or more, with `separator` between them.
    fn separated<T>(&mut self, separator: Token, item: fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.next_is(&separator) {
            self.at += 1;
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn note_literal(&mut self, text: &str) {
        self.literals.push_str(text);
        self.literals.push('\0');
    }
}

fn describe(token: &Token) -> String {
    match token {
        Token::Ident(name) => format!("`{name}`"),
        other => other.to_string(),
    }
}
