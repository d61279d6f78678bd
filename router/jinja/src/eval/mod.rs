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
    let mut run = Run { output: Text::default(), author: Origin::Template, line: 1, now, kept: Vec::new() };
    match run.block(body, &scope).and_then(|_| budget::spend(0)) {
        Ok(()) => Ok(std::mem::take(&mut run.output)),
        Err(Error::Failed(reason)) => fail(format!("{reason} (line {})", run.line)),
        Err(error) => Err(error),
    }
}

struct Run {
    output: Text,
    /// The origin of the template's own text. In a loop it may be the item's [`Origin::Placeholder`].
    author: Origin,
    line: u16,
    now: DateTime,
    kept: Vec<Kept>,
}

/// What can come to hold itself. The run empties each at its end, so that no cycle leaks.
enum Kept {
    Namespace(Value),
    Scope(Rc<Scope>),
}

impl Drop for Run {
    fn drop(&mut self) {
        for kept in &self.kept {
            match kept {
                Kept::Scope(scope) => scope.clear(),
                Kept::Namespace(namespace) => {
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

impl Run {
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
                self.output.push_from(text, self.author);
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
                return self.repeat(tag, &items, scope, 0);
            }
            Kind::Set(target, expr) => assign(target, self.evaluate(expr, scope)?, scope)?,
            Kind::Capture(target, filters, body) => {
                return self.capture_block(target.as_ref(), filters, body, scope);
            }
            Kind::With(bindings, body) => return self.with(bindings, body, scope),
            Kind::Macro(definition) => scope.set(&definition.name, self.close_over(definition, scope)?),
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
        let (mut value, flow) = self.capture(|run| run.block(body, &scope.child()))?;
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

    fn keep(&mut self, kept: Kept) {
        budget::hold(256);
        self.kept.push(kept);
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
