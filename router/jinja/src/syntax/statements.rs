//! Parses text and tags.

use std::sync::Arc;

use minijinja::machinery::Token;

use super::Parser;
use super::ast::{Body, Expr, For, Kind, Macro, Name, Statement, Target};
use crate::Result;

impl Parser<'_> {
    /// Stops inside the first tag that starts with one of `ends`, before that word.
    pub(super) fn body(&mut self, ends: &[&str]) -> Result<Body> {
        let mut body = Vec::new();
        loop {
            let line = self.line();
            let kind = if let Some(&Token::TemplateData(text)) = self.peek() {
                self.at += 1;
                self.note_literal(text);
                Kind::Text(format!("{}{text}", if self.follows_raw_line(text) { "\n" } else { "" }))
            } else if self.eat(Token::VariableStart) {
                let expr = self.bare_tuple(Self::expression)?;
                self.expect(Token::VariableEnd)?;
                Kind::Print(expr)
            } else if self.eat(Token::BlockStart) {
                if ends.iter().any(|end| self.next_is(&Token::Ident(end))) {
                    return Ok(body);
                }
                let kind = self.nested(Self::tag)?;
                self.expect(Token::BlockEnd)?;
                kind
            } else {
                return ends.last().map_or(Ok(body), |end| self.unexpected(&format!("`{end}`")));
            };
            body.push(Statement { line, kind });
        }
    }

    /// The lexer trims the newline after `{% raw %}`, and Jinja2 does not. `text` is a part of the source.
    fn follows_raw_line(&self, text: &str) -> bool {
        let before = &self.source[..text.as_ptr().addr() - self.source.as_ptr().addr()];
        let tag = before.strip_suffix("%}\n").and_then(|before| before.rsplit_once("{%"));
        tag.is_some_and(|(_, inside)| inside.trim_start_matches(['-', '+']).trim() == "raw")
    }

    /// Ends the opening tag, which may have Python's colon, and reads what it encloses.
    fn block(&mut self, ends: &[&str]) -> Result<Body> {
        self.eat(Token::Colon);
        self.expect(Token::BlockEnd)?;
        self.body(ends)
    }

    fn block_until(&mut self, end: &str) -> Result<Body> {
        let body = self.block(&[end])?;
        self.at += 1;
        Ok(body)
    }

    fn tag(&mut self) -> Result<Kind> {
        match self.name()? {
            "if" => self.if_tag(),
            "for" => self.for_tag(),
            "set" => self.set_tag(),
            "with" => self.with_tag(),
            "macro" => {
                let name = self.name()?.into();
                self.expect(Token::ParenOpen)?;
                let parameters = self.parameters()?;
                self.macro_body(name, parameters, "endmacro").map(Kind::Macro)
            }
            "call" => {
                let parameters = if self.eat(Token::ParenOpen) { self.parameters()? } else { Vec::new() };
                let Expr::Call(callee, arguments) = self.expression()? else {
                    return self.unexpected("a call");
                };
                Ok(Kind::Call(self.macro_body("caller".into(), parameters, "endcall")?, callee, arguments))
            }
            "filter" => {
                let filters = self.separated(Token::Pipe, Self::filter)?;
                Ok(Kind::Capture(None, filters, self.block_until("endfilter")?))
            }
            "generation" => Ok(Kind::With(Vec::new(), self.block_until("endgeneration")?)),
            // With no other template to extend, a block just renders.
            "block" => {
                let name = self.name()?;
                self.eat_word("scoped");
                let body = self.block_until("endblock")?;
                self.eat_word(name);
                Ok(Kind::With(Vec::new(), body))
            }
            "autoescape" => match self.expression()? {
                Expr::Bool(false) => Ok(Kind::With(Vec::new(), self.block_until("endautoescape")?)),
                _ => self.error("autoescape is not supported; use the escape filter"),
            },
            "print" => self.expression().map(Kind::Print),
            "break" if self.in_loop => Ok(Kind::Break),
            "continue" if self.in_loop => Ok(Kind::Continue),
            word @ ("break" | "continue") => self.error(&format!("`{word}` is outside a loop")),
            word @ ("include" | "import" | "from" | "extends") => {
                self.error(&format!("`{word}` needs another file, and a chat template stands alone"))
            }
            word => self.error(&format!("unexpected tag `{word}`")),
        }
    }

    fn if_tag(&mut self) -> Result<Kind> {
        let mut branches = Vec::new();
        loop {
            let condition = self.bare_tuple(Self::or)?;
            branches.push((condition, self.block(&["elif", "else", "endif"])?));
            match self.name()? {
                "elif" => {}
                "else" => return Ok(Kind::If(branches, self.block_until("endif")?)),
                _ => return Ok(Kind::If(branches, Vec::new())),
            }
        }
    }

    fn for_tag(&mut self) -> Result<Kind> {
        let target = self.targets()?;
        self.expect(Token::Ident("in"))?;
        let items = self.bare_tuple(Self::or)?;
        let condition = if self.eat_word("if") { Some(self.expression()?) } else { None };
        let recursive = self.eat_word("recursive");
        let (outer, look_aheads) = (std::mem::replace(&mut self.in_loop, true), self.look_aheads);
        let body = self.block(&["else", "endfor"])?;
        self.in_loop = outer;
        let looks_ahead = self.look_aheads > look_aheads;
        let otherwise = if self.name()? == "else" { self.block_until("endfor")? } else { Vec::new() };
        Ok(Kind::For(Arc::new(For { target, items, condition, body, otherwise, recursive, looks_ahead })))
    }

    fn set_tag(&mut self) -> Result<Kind> {
        let target = self.targets()?;
        if self.eat(Token::Assign) {
            return Ok(Kind::Set(target, self.bare_tuple(Self::expression)?));
        }
        let filters =
            if self.eat(Token::Pipe) { self.separated(Token::Pipe, Self::filter)? } else { Vec::new() };
        Ok(Kind::Capture(Some(target), filters, self.block_until("endset")?))
    }

    fn with_tag(&mut self) -> Result<Kind> {
        let mut bindings = Vec::new();
        while !self.next_is(&Token::BlockEnd) {
            if !bindings.is_empty() {
                self.expect(Token::Comma)?;
            }
            let target = self.targets()?;
            self.expect(Token::Assign)?;
            bindings.push((target, self.expression()?));
        }
        Ok(Kind::With(bindings, self.block_until("endwith")?))
    }

    fn parameters(&mut self) -> Result<Vec<(Name, Option<Expr>)>> {
        self.list(Token::ParenClose, |parser| {
            let name = parser.name()?.into();
            Ok((name, if parser.eat(Token::Assign) { Some(parser.expression()?) } else { None }))
        })
    }

    fn macro_body(
        &mut self,
        name: Name,
        parameters: Vec<(Name, Option<Expr>)>,
        end: &str,
    ) -> Result<Arc<Macro>> {
        let (outer, first_name) = (std::mem::take(&mut self.in_loop), self.names.len());
        let body = self.block_until(end)?;
        self.in_loop = outer;
        let [takes_varargs, takes_kwargs, takes_caller] = ["varargs", "kwargs", "caller"].map(|special| {
            self.names[first_name..].iter().any(|name| &**name == special)
                && parameters.iter().all(|(name, _)| &**name != special)
        });
        Ok(Arc::new(Macro { name, parameters, body, takes_varargs, takes_kwargs, takes_caller }))
    }

    fn targets(&mut self) -> Result<Target> {
        let first = self.target()?;
        if !self.next_is(&Token::Comma) {
            return Ok(first);
        }
        let mut targets = vec![first];
        while self.eat(Token::Comma)
            && !self.next_is(&Token::ParenClose)
            && !self.next_is(&Token::Ident("in"))
        {
            targets.push(self.target()?);
        }
        Ok(Target::Tuple(targets))
    }

    fn target(&mut self) -> Result<Target> {
        if self.eat(Token::ParenOpen) {
            let targets = self.nested(Self::targets)?;
            return self.expect(Token::ParenClose).map(|()| targets);
        }
        let name = self.name()?;
        if matches!(name, "true" | "false" | "none" | "True" | "False" | "None") {
            return self.error(&format!("cannot assign to `{name}`"));
        }
        Ok(if self.eat(Token::Dot) {
            Target::Attribute(name.into(), self.name()?.into())
        } else {
            Target::Name(name.into())
        })
    }
}
