//! Parses expressions, from the loosest operator to the tightest.

use minijinja::machinery::Token;

use super::Parser;
use super::ast::{Applied, Argument, Arguments, Comparison, Expr, Name, Operator};
use crate::Result;
use crate::literal::unescape;

/// In Jinja2 `~` binds tighter than `+`, and `**` is applied from the left.
const TIGHTEST_LEVEL: u8 = 3;
/// The attributes of `loop` that depend on later items.
const LOOK_AHEADS: [&str; 5] = ["last", "length", "revindex", "revindex0", "nextitem"];

fn operator(token: &Token) -> Option<(Operator, u8)> {
    Some(match token {
        Token::Plus => (Operator::Add, 0),
        Token::Minus => (Operator::Subtract, 0),
        Token::Tilde => (Operator::Concatenate, 1),
        Token::Mul => (Operator::Multiply, 2),
        Token::Div => (Operator::Divide, 2),
        Token::FloorDiv => (Operator::FloorDivide, 2),
        Token::Mod => (Operator::Modulo, 2),
        Token::Pow => (Operator::Power, TIGHTEST_LEVEL),
        _ => return None,
    })
}

impl Parser<'_> {
    /// One item, or a tuple that needs no parentheses.
    pub(super) fn bare_tuple(&mut self, item: fn(&mut Self) -> Result<Expr>) -> Result<Expr> {
        let first = item(self)?;
        if !self.next_is(&Token::Comma) {
            return Ok(first);
        }
        let mut items = vec![first];
        while self.eat(Token::Comma)
            && !matches!(self.peek(), Some(Token::VariableEnd | Token::BlockEnd | Token::ParenClose))
        {
            items.push(item(self)?);
        }
        Ok(Expr::Tuple(items))
    }

    pub(super) fn expression(&mut self) -> Result<Expr> {
        self.nested(|parser| {
            let mut expr = parser.or()?;
            while parser.eat_word("if") {
                parser.deepen()?;
                let condition = Box::new(parser.or()?);
                let otherwise =
                    if parser.eat_word("else") { Some(Box::new(parser.expression()?)) } else { None };
                expr = Expr::Conditional { condition, then: Box::new(expr), otherwise };
            }
            Ok(expr)
        })
    }

    pub(super) fn or(&mut self) -> Result<Expr> {
        let mut operands = self.separated(Token::Ident("or"), Self::and)?;
        Ok(if operands.len() == 1 { operands.remove(0) } else { Expr::Or(operands) })
    }

    fn and(&mut self) -> Result<Expr> {
        let mut operands = self.separated(Token::Ident("and"), Self::not)?;
        Ok(if operands.len() == 1 { operands.remove(0) } else { Expr::And(operands) })
    }

    fn not(&mut self) -> Result<Expr> {
        if self.eat_word("not") {
            return Ok(Expr::Not(Box::new(self.nested(Self::not)?)));
        }
        let first = self.arithmetic(0)?;
        let mut rest = Vec::new();
        while let Some(comparison) = self.comparison() {
            rest.push((comparison, self.arithmetic(0)?));
        }
        Ok(if rest.is_empty() { first } else { Expr::Compare(Box::new(first), rest) })
    }

    fn comparison(&mut self) -> Option<Comparison> {
        let comparison = match (self.peek()?, self.peek_at(1)) {
            (Token::Eq, _) => Comparison::Equal,
            (Token::Ne, _) => Comparison::NotEqual,
            (Token::Lt, _) => Comparison::Less,
            (Token::Lte, _) => Comparison::LessOrEqual,
            (Token::Gt, _) => Comparison::Greater,
            (Token::Gte, _) => Comparison::GreaterOrEqual,
            (Token::Ident("in"), _) => Comparison::In,
            (Token::Ident("not"), Some(Token::Ident("in"))) => Comparison::NotIn,
            _ => return None,
        };
        self.at += if comparison == Comparison::NotIn { 2 } else { 1 };
        Some(comparison)
    }

    fn arithmetic(&mut self, level: u8) -> Result<Expr> {
        let operand = |parser: &mut Self| match level {
            TIGHTEST_LEVEL => parser.nested(Self::filtered),
            _ => parser.arithmetic(level + 1),
        };
        let first = operand(self)?;
        let mut rest = Vec::new();
        while let Some((operator, _)) = self.peek().and_then(operator).filter(|found| found.1 == level) {
            self.at += 1;
            rest.push((operator, operand(self)?));
        }
        Ok(if rest.is_empty() { first } else { Expr::Arithmetic(Box::new(first), rest) })
    }

    fn filtered(&mut self) -> Result<Expr> {
        let mut expr = self.signed()?;
        loop {
            expr = if self.eat(Token::Pipe) {
                Expr::Filter(Box::new(expr), self.filter()?)
            } else if self.eat_word("is") {
                let negated = self.eat_word("not");
                let test = Expr::Test(Box::new(expr), self.test()?);
                if negated { Expr::Not(Box::new(test)) } else { test }
            } else if self.eat(Token::ParenOpen) {
                Expr::Call(Box::new(expr), self.arguments()?)
            } else {
                return Ok(expr);
            };
            self.deepen()?;
        }
    }

    pub(super) fn filter(&mut self) -> Result<Applied> {
        let name = self.name()?.into();
        let arguments = if self.eat(Token::ParenOpen) { self.arguments()? } else { Vec::new() };
        Ok(Applied { name, arguments })
    }

    /// A test's one argument needs no parentheses.
    fn test(&mut self) -> Result<Applied> {
        let parenthesized = matches!(self.peek_at(1), Some(Token::ParenOpen));
        let mut test = self.filter()?;
        let has_operand = match self.peek() {
            Some(Token::Ident(word)) => !matches!(*word, "else" | "or" | "and" | "if" | "is"),
            Some(Token::Str(_) | Token::String(_) | Token::BracketOpen | Token::BraceOpen) => true,
            found => matches!(found, Some(Token::Int(_) | Token::Int128(_) | Token::Float(_))),
        };
        if has_operand && !parenthesized {
            test.arguments.push(Argument::Positional(self.postfix()?));
        }
        Ok(test)
    }

    fn signed(&mut self) -> Result<Expr> {
        if self.eat(Token::Minus) {
            Ok(Expr::Negative(Box::new(self.nested(Self::signed)?)))
        } else if self.eat(Token::Plus) {
            Ok(Expr::Positive(Box::new(self.nested(Self::signed)?)))
        } else {
            self.postfix()
        }
    }

    fn postfix(&mut self) -> Result<Expr> {
        let mut expr = self.primary()?;
        loop {
            expr = if self.eat(Token::Dot) {
                if self.next_is(&Token::Int(0)) {
                    Expr::Item(Box::new(expr), Box::new(self.primary()?))
                } else {
                    let name = self.name()?;
                    self.look_aheads += usize::from(LOOK_AHEADS.contains(&name));
                    Expr::Attribute(Box::new(expr), name.into())
                }
            } else if self.eat(Token::BracketOpen) {
                self.subscript(Box::new(expr))?
            } else if self.eat(Token::ParenOpen) {
                Expr::Call(Box::new(expr), self.arguments()?)
            } else {
                return Ok(expr);
            };
            self.deepen()?;
        }
    }

    fn subscript(&mut self, subject: Box<Expr>) -> Result<Expr> {
        let bound = |parser: &mut Self| match parser.peek() {
            Some(Token::Colon | Token::BracketClose) => Ok(Expr::None),
            _ => parser.bare_tuple(Self::expression),
        };
        let start = bound(self)?;
        let expr = if self.eat(Token::Colon) {
            let stop = bound(self)?;
            let step = if self.eat(Token::Colon) { bound(self)? } else { Expr::None };
            Expr::Slice(subject, Box::new([start, stop, step]))
        } else {
            Expr::Item(subject, Box::new(start))
        };
        self.expect(Token::BracketClose).map(|()| expr)
    }

    fn arguments(&mut self) -> Result<Arguments> {
        self.list(Token::ParenClose, |parser| {
            if parser.eat(Token::Mul) {
                parser.expression().map(Argument::Spread)
            } else if parser.eat(Token::Pow) {
                parser.expression().map(Argument::SpreadNamed)
            } else if let (Some(&Token::Ident(name)), Some(Token::Assign)) =
                (parser.peek(), parser.peek_at(1))
            {
                parser.at += 2;
                Ok(Argument::Named(name.into(), parser.expression()?))
            } else {
                parser.expression().map(Argument::Positional)
            }
        })
    }

    fn primary(&mut self) -> Result<Expr> {
        if self.eat(Token::BracketOpen) {
            return self.list(Token::BracketClose, Self::expression).map(Expr::List);
        }
        if self.eat(Token::BraceOpen) {
            let entry = |parser: &mut Self| {
                let key = parser.expression()?;
                parser.expect(Token::Colon)?;
                Ok((key, parser.expression()?))
            };
            return self.list(Token::BraceClose, entry).map(Expr::Dict);
        }
        if self.eat(Token::ParenOpen) {
            let empty = self.next_is(&Token::ParenClose);
            let expr = if empty { Expr::Tuple(Vec::new()) } else { self.bare_tuple(Self::expression)? };
            return self.expect(Token::ParenClose).map(|()| expr);
        }
        let expr = match self.peek() {
            Some(Token::Str(_) | Token::String(_)) => return self.strings(),
            Some(Token::Ident("true" | "True")) => Expr::Bool(true),
            Some(Token::Ident("false" | "False")) => Expr::Bool(false),
            Some(Token::Ident("none" | "None")) => Expr::None,
            Some(&Token::Ident(name)) => {
                let name = Name::from(name);
                self.names.push(name.clone());
                Expr::Name(name)
            }
            Some(&Token::Int(number)) => Expr::Int(number.into()),
            Some(Token::Int128(number)) if **number <= i128::MAX as u128 => Expr::Int(**number as i128),
            Some(&Token::Float(number)) => Expr::Float(number),
            _ => return self.unexpected("an expression"),
        };
        self.at += 1;
        Ok(expr)
    }

    /// Adjacent strings are joined. They are read again from the source, because the lexer's escapes are JSON's.
    fn strings(&mut self) -> Result<Expr> {
        let mut text = String::new();
        while let Some((Token::Str(_) | Token::String(_), span)) = self.tokens.get(self.at) {
            let quoted = &self.source[span.start_offset as usize + 1..span.end_offset as usize - 1];
            let Some(unescaped) = unescape(quoted) else {
                return self.error("a string has an unknown escape");
            };
            text.push_str(&unescaped);
            self.at += 1;
        }
        self.note_literal(&text);
        Ok(Expr::Str(text))
    }
}
