//! Evaluates expressions.

use std::rc::Rc;

use super::{Cyclic, Evaluator};
use crate::args::Args;
use crate::filters::{self, predicates};
use crate::python::{access, methods, operators};
use crate::syntax::ast::{Applied, Argument, Arguments, Comparison, Expr, Name, Operator};
use crate::text::Text;
use crate::value::{Object, Scope};
use crate::{Result, Value, budget, globals};

impl Evaluator {
    /// Each case that needs locals has a function of its own, which keeps this frame small for recursive macros.
    pub(super) fn evaluate(&mut self, expr: &Expr, scope: &Rc<Scope>) -> Result<Value> {
        budget::spend(1)?;
        match expr {
            Expr::None => Ok(Value::None),
            Expr::Bool(flag) => Ok(Value::Bool(*flag)),
            Expr::Int(number) => Ok(Value::Int(*number)),
            Expr::Float(number) => Ok(Value::Float(*number)),
            Expr::Str(text) => Ok(Text::new(text, self.origin).into()),
            Expr::Name(name) => look_up(name, scope),
            Expr::List(items) => self.evaluate_all(items, scope).and_then(Value::list),
            Expr::Tuple(items) => self.evaluate_all(items, scope).and_then(Value::tuple),
            Expr::Dict(entries) => self.dict(entries, scope),
            Expr::Attribute(subject, name) => {
                self.evaluate(subject, scope).and_then(|subject| access::attribute(&subject, name))
            }
            Expr::Item(subject, key) => self.item(subject, key, scope),
            Expr::Slice(subject, bounds) => self.slice(subject, bounds, scope),
            Expr::Call(callee, arguments) => self.call_expression(callee, arguments, scope),
            Expr::Filter(subject, filter) => self.apply(filters::apply, subject, filter, scope),
            Expr::Test(subject, test) => self.apply(predicates::apply, subject, test, scope).map(Value::Bool),
            Expr::Not(operand) => self.evaluate(operand, scope).map(|value| Value::Bool(!value.is_true())),
            Expr::Negative(operand) => self.evaluate(operand, scope).and_then(|value| signed(&value, -1)),
            Expr::Positive(operand) => self.evaluate(operand, scope).and_then(|value| signed(&value, 1)),
            Expr::Arithmetic(first, rest) => self.arithmetic(first, rest, scope),
            Expr::Compare(first, rest) => self.compare(first, rest, scope).map(Value::Bool),
            Expr::And(operands) => self.short_circuit(false, operands, scope),
            Expr::Or(operands) => self.short_circuit(true, operands, scope),
            Expr::Conditional { condition, then, otherwise } => {
                let chosen =
                    if self.evaluate(condition, scope)?.is_true() { Some(then) } else { otherwise.as_ref() };
                chosen.map_or_else(|| Ok(Value::undefined()), |chosen| self.evaluate(chosen, scope))
            }
        }
    }

    fn evaluate_all(&mut self, items: &[Expr], scope: &Rc<Scope>) -> Result<Vec<Value>> {
        items.iter().map(|item| self.evaluate(item, scope)).collect()
    }

    fn dict(&mut self, entries: &[(Expr, Expr)], scope: &Rc<Scope>) -> Result<Value> {
        let entries =
            entries.iter().map(|(key, value)| Ok((self.evaluate(key, scope)?, self.evaluate(value, scope)?)));
        Value::dict(entries.collect::<Result<Vec<_>>>()?)
    }

    fn item(&mut self, subject: &Expr, key: &Expr, scope: &Rc<Scope>) -> Result<Value> {
        access::item(&self.evaluate(subject, scope)?, &self.evaluate(key, scope)?)
    }

    fn slice(&mut self, subject: &Expr, [start, stop, step]: &[Expr; 3], scope: &Rc<Scope>) -> Result<Value> {
        let subject = self.evaluate(subject, scope)?;
        let bounds = [self.evaluate(start, scope)?, self.evaluate(stop, scope)?, self.evaluate(step, scope)?];
        access::slice(&subject, &bounds)
    }

    fn apply<T>(
        &mut self,
        table: fn(&str, &Value, Args) -> Result<T>,
        subject: &Expr,
        applied: &Applied,
        scope: &Rc<Scope>,
    ) -> Result<T> {
        table(&applied.name, &self.evaluate(subject, scope)?, self.arguments(&applied.arguments, scope)?)
    }

    fn arithmetic(&mut self, first: &Expr, rest: &[(Operator, Expr)], scope: &Rc<Scope>) -> Result<Value> {
        let mut value = self.evaluate(first, scope)?;
        for (operator, operand) in rest {
            value = operators::arithmetic(*operator, &value, &self.evaluate(operand, scope)?)?;
        }
        Ok(value)
    }

    fn compare(&mut self, first: &Expr, rest: &[(Comparison, Expr)], scope: &Rc<Scope>) -> Result<bool> {
        let mut left = self.evaluate(first, scope)?;
        for (comparison, operand) in rest {
            let right = self.evaluate(operand, scope)?;
            if !operators::compare(*comparison, &left, &right)? {
                return Ok(false);
            }
            left = right;
        }
        Ok(true)
    }

    /// The first operand whose truth is `wanted`, or else the last.
    fn short_circuit(&mut self, wanted: bool, operands: &[Expr], scope: &Rc<Scope>) -> Result<Value> {
        let mut value = Value::None;
        for operand in operands {
            value = self.evaluate(operand, scope)?;
            if value.is_true() == wanted {
                break;
            }
        }
        Ok(value)
    }

    pub(super) fn arguments(&mut self, arguments: &Arguments, scope: &Rc<Scope>) -> Result<Args> {
        let mut args = Args::default();
        for argument in arguments {
            match argument {
                Argument::Positional(expr) => args.positional.push(self.evaluate(expr, scope)?),
                Argument::Named(name, expr) => args.named.push((name.clone(), self.evaluate(expr, scope)?)),
                Argument::Spread(expr) => {
                    let items = self.evaluate(expr, scope)?.items()?;
                    budget::spend(items.len())?;
                    args.positional.extend(items.iter().cloned());
                }
                Argument::SpreadNamed(expr) => match self.evaluate(expr, scope)? {
                    Value::Dict(entries) => {
                        for (name, value) in entries.iter() {
                            budget::spend(1 + name.0.text()?.len() / budget::BYTES_PER_STEP)?;
                            args.named.push((name.0.text()?.as_str().into(), value.clone()));
                        }
                    }
                    other => return other.type_error("is not a mapping"),
                },
            }
        }
        Ok(args)
    }

    fn call_expression(&mut self, callee: &Expr, arguments: &Arguments, scope: &Rc<Scope>) -> Result<Value> {
        let (callee, args) = (self.evaluate(callee, scope)?, self.arguments(arguments, scope)?);
        self.call(&callee, args)
    }

    pub(super) fn call(&mut self, callee: &Value, args: Args) -> Result<Value> {
        match callee.as_object() {
            Some(Object::Macro(definition, outer)) => self.call_macro(definition, outer, args),
            Some(Object::Method(subject, name)) => methods::call(subject, name, args),
            Some(Object::Function(name)) => {
                let value = globals::call(name, args, self.now)?;
                if let Some(Object::Namespace(_)) = value.as_object() {
                    self.track(Cyclic::Namespace(value.clone()));
                }
                Ok(value)
            }
            Some(Object::Loop(state)) => self.recurse(state, args),
            Some(Object::Joiner(separator, used)) => {
                Ok(if used.replace(true) { separator.clone() } else { "".into() })
            }
            _ => callee.type_error("is not callable"),
        }
    }
}

fn look_up(name: &Name, scope: &Scope) -> Result<Value> {
    if let Some(value) = scope.get(name) {
        return Ok(value);
    }
    match globals::NAMES.into_iter().find(|global| *global == &**name) {
        Some(global) => Value::object(Object::Function(global)),
        None => Ok(Value::Undefined(name.clone())),
    }
}

fn signed(value: &Value, sign: i128) -> Result<Value> {
    value.float()?;
    operators::arithmetic(Operator::Multiply, value, &Value::Int(sign))
}
