//! Runs statements.

mod expressions;
mod loops;
mod macros;

use std::rc::Rc;

use jiff::civil::DateTime;

use crate::syntax::ast::{Applied, Expr, Kind, Statement, Target};
use crate::text::{Origin, Text};
use crate::value::{Key, Object, Scope};
use crate::{Error, Result, Value, Variables, budget, fail, filters};

pub(super) fn run(body: &[Statement], variables: Variables, now: DateTime) -> Result<Text> {
    let scope = Scope::root(variables);
    let mut state =
        Evaluator { output: Text::default(), origin: Origin::Template, line: 1, now, cyclic: Vec::new() };
    match state.block(body, &scope).and_then(|_| budget::spend(0)) {
        Ok(()) => Ok(std::mem::take(&mut state.output)),
        Err(Error::Failed(reason)) => fail(format!("{reason} (line {})", state.line)),
        Err(error) => Err(error),
    }
}

struct Evaluator {
    output: Text,
    /// The origin of the template's own text. In a loop it may be the item's [`Origin::Placeholder`].
    origin: Origin,
    line: u16,
    now: DateTime,
    cyclic: Vec<Cyclic>,
}

/// What can be part of a reference cycle. The evaluator empties each when dropped, so that none leaks.
enum Cyclic {
    Namespace(Value),
    Scope(Rc<Scope>),
}

impl Drop for Evaluator {
    fn drop(&mut self) {
        for cyclic in &self.cyclic {
            match cyclic {
                Cyclic::Scope(scope) => scope.clear(),
                Cyclic::Namespace(namespace) => {
                    if let Some(Object::Namespace(entries)) = namespace.as_object() {
                        entries.take();
                    }
                }
            }
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Flow {
    Next,
    Break,
    Continue,
}

impl Evaluator {
    fn block(&mut self, body: &[Statement], scope: &Rc<Scope>) -> Result<Flow> {
        for statement in body {
            self.line = statement.line;
            budget::spend(1)?;
            let flow = self.statement(&statement.kind, scope)?;
            if flow != Flow::Next {
                return Ok(flow);
            }
        }
        Ok(Flow::Next)
    }

    fn statement(&mut self, kind: &Kind, scope: &Rc<Scope>) -> Result<Flow> {
        match kind {
            Kind::Text(text) => {
                budget::hold(text.len());
                self.output.push_from(text, self.origin);
            }
            Kind::Print(expr) => {
                let value = self.evaluate(expr, scope)?;
                self.print(&value)?;
            }
            Kind::If(branches, otherwise) => {
                for (condition, body) in branches {
                    if self.evaluate(condition, scope)?.is_true() {
                        return self.block(body, scope);
                    }
                }
                return self.block(otherwise, scope);
            }
            Kind::For(tag) => {
                let items = self.evaluate(&tag.items, scope)?;
                return self.run_loop(tag, &items, scope, 0);
            }
            Kind::Set(target, expr) => assign(target, self.evaluate(expr, scope)?, scope)?,
            Kind::Capture(target, filters, body) => {
                return self.capture_block(target.as_ref(), filters, body, scope);
            }
            Kind::With(bindings, body) => return self.with(bindings, body, scope),
            Kind::Macro(definition) => scope.set(&definition.name, self.define_macro(definition, scope)?),
            Kind::Call(caller, callee, arguments) => self.call_block(caller, callee, arguments, scope)?,
            Kind::Break => return Ok(Flow::Break),
            Kind::Continue => return Ok(Flow::Continue),
        }
        Ok(Flow::Next)
    }

    fn print(&mut self, value: &Value) -> Result<()> {
        let before = self.output.size();
        value.write(&mut self.output)?;
        budget::hold(self.output.size() - before);
        Ok(())
    }

    /// Returns what `write` prints, in place of printing it.
    fn capture(&mut self, write: impl FnOnce(&mut Self) -> Result<Flow>) -> Result<(Value, Flow)> {
        let outer = std::mem::take(&mut self.output);
        let flow = write(self)?;
        let captured = std::mem::replace(&mut self.output, outer);
        budget::release(captured.size());
        Ok((captured.into(), flow))
    }

    fn capture_block(
        &mut self,
        target: Option<&Target>,
        applied: &[Applied],
        body: &[Statement],
        scope: &Rc<Scope>,
    ) -> Result<Flow> {
        let (mut value, flow) = self.capture(|this| this.block(body, &scope.child()))?;
        if flow == Flow::Next {
            for filter in applied {
                value = filters::apply(&filter.name, &value, self.arguments(&filter.arguments, scope)?)?;
            }
            match target {
                Some(target) => assign(target, value, scope)?,
                None => self.print(&value)?,
            }
        }
        Ok(flow)
    }

    fn with(&mut self, bindings: &[(Target, Expr)], body: &[Statement], scope: &Rc<Scope>) -> Result<Flow> {
        let inner = scope.child();
        for (target, expr) in bindings {
            assign(target, self.evaluate(expr, scope)?, &inner)?;
        }
        self.block(body, &inner)
    }

    fn track(&mut self, cyclic: Cyclic) {
        budget::hold(256);
        self.cyclic.push(cyclic);
    }
}

fn assign(target: &Target, value: Value, scope: &Scope) -> Result<()> {
    match target {
        Target::Name(name) => scope.set(name, value),
        Target::Attribute(name, attribute) => {
            let namespace = scope.get(name);
            let Some(Object::Namespace(entries)) = namespace.as_ref().and_then(Value::as_object) else {
                return fail(format!("cannot set an attribute of '{name}', which is not a namespace"));
            };
            let mut entries = entries.borrow_mut();
            match entries.get_mut(&**attribute) {
                Some(slot) => *slot = value,
                None => drop(entries.insert(Key(Value::from_template(attribute)), value)),
            }
        }
        Target::Tuple(targets) => {
            let items = value.items()?;
            if items.len() != targets.len() {
                return fail(format!("cannot unpack {} values into {} names", items.len(), targets.len()));
            }
            for (target, item) in targets.iter().zip(items.iter()) {
                assign(target, item.clone(), scope)?;
            }
        }
    }
    Ok(())
}
