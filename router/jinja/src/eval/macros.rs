//! Defines and calls macros.

use std::rc::Rc;
use std::sync::Arc;

use super::{Cyclic, Evaluator};
use crate::args::Args;
use crate::syntax::ast::{Arguments, Expr, Macro, Name};
use crate::value::{Object, Scope};
use crate::{Result, Value, fail};

impl Evaluator {
    pub(super) fn define_macro(&mut self, definition: &Arc<Macro>, scope: &Rc<Scope>) -> Result<Value> {
        self.track(Cyclic::Scope(scope.clone()));
        Value::object(Object::Macro(definition.clone(), scope.clone()))
    }

    pub(super) fn call_block(
        &mut self,
        caller: &Arc<Macro>,
        callee: &Expr,
        arguments: &Arguments,
        scope: &Rc<Scope>,
    ) -> Result<()> {
        let (callee, mut args) = (self.evaluate(callee, scope)?, self.arguments(arguments, scope)?);
        args.named.push((caller.name.clone(), self.define_macro(caller, scope)?));
        let value = self.call(&callee, args)?;
        self.print(&value)
    }

    pub(super) fn call_macro(&mut self, definition: &Macro, outer: &Rc<Scope>, args: Args) -> Result<Value> {
        let scope = outer.child();
        self.bind(definition, args, &scope)?;
        let line = self.line;
        let (output, _) = self.capture(|this| this.block(&definition.body, &scope))?;
        self.line = line;
        Ok(output)
    }

    fn bind(&mut self, definition: &Macro, mut args: Args, scope: &Rc<Scope>) -> Result<()> {
        let mut positional = std::mem::take(&mut args.positional).into_iter();
        let mut defaults = Vec::new();
        for (name, default) in &definition.parameters {
            let given = positional.next().or_else(|| args.take_named(name));
            defaults.extend(default.as_ref().filter(|_| given.is_none()).map(|default| (name, default)));
            scope.set(name, given.unwrap_or_else(|| Value::Undefined(name.clone())));
        }
        if definition.takes_caller {
            let name = Name::from("caller");
            scope.set(&name, args.take_named(&name).unwrap_or(Value::Undefined(name.clone())));
        }
        if definition.takes_kwargs {
            scope.set(&"kwargs".into(), Value::dict(args.named_entries())?);
        } else if let Some((name, _)) = args.named.first() {
            return fail(format!("macro '{}' takes no keyword argument '{name}'", definition.name));
        }
        if definition.takes_varargs {
            scope.set(&"varargs".into(), Value::tuple(positional.collect())?);
        } else if positional.next().is_some() {
            let most = definition.parameters.len();
            return fail(format!("macro '{}' takes at most {most} arguments", definition.name));
        }
        for (name, default) in defaults {
            scope.set(name, self.evaluate(default, scope)?);
        }
        Ok(())
    }
}
