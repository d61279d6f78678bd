//! Runs `for`.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use super::{Cyclic, Evaluator, Flow, assign};
use crate::args::Args;
use crate::syntax::ast::{For, Name};
use crate::text::Origin;
use crate::value::{Loop, LoopState, Object, Scope};
use crate::{Result, Value, budget, fail};

impl Evaluator {
    pub(super) fn run_loop(
        &mut self,
        tag: &Arc<For>,
        items: &Value,
        scope: &Rc<Scope>,
        depth: usize,
    ) -> Result<Flow> {
        let mut items = items.items()?;
        // Filter up front only if needed: a condition run between iterations sees their namespace changes.
        if tag.looks_ahead && tag.condition.is_some() {
            let mut kept = Vec::new();
            for item in items.iter() {
                if self.meets_condition(tag, item, scope)? {
                    kept.push(item.clone());
                }
            }
            items = Value::list(kept)?.items()?;
        }
        let recursion = tag.recursive.then(|| (tag.clone(), scope.clone()));
        if tag.recursive {
            self.track(Cyclic::Scope(scope.clone()));
        }
        let shared = Rc::new(LoopState { depth, last_seen: RefCell::default(), recursion });
        let (loop_name, outer_origin) = (Name::from("loop"), self.origin);
        let (mut index, mut previous, mut completed) = (0, None, false);
        for (position, item) in items.iter().enumerate() {
            budget::spend(2)?;
            if !tag.looks_ahead && !self.meets_condition(tag, item, scope)? {
                continue;
            }
            let inner = scope.child();
            assign(&tag.target, item.clone(), &inner)?;
            let state = Loop { items: items.clone(), index, previous, shared: shared.clone() };
            inner.set(&loop_name, Value::object(Object::Loop(state))?);
            (index, previous) = (index + 1, Some(position));
            self.origin = placeholder_of(item).unwrap_or(outer_origin);
            let flow = self.block(&tag.body, &inner)?;
            self.origin = outer_origin;
            completed |= flow == Flow::Next;
            if flow == Flow::Break {
                break;
            }
        }
        // Jinja2 also runs `else` if every iteration ended in `break` or `continue`.
        if completed { Ok(Flow::Next) } else { self.block(&tag.otherwise, &scope.child()) }
    }

    fn meets_condition(&mut self, tag: &For, item: &Value, scope: &Rc<Scope>) -> Result<bool> {
        let Some(condition) = &tag.condition else { return Ok(true) };
        let inner = scope.child();
        assign(&tag.target, item.clone(), &inner)?;
        Ok(self.evaluate(condition, &inner)?.is_true())
    }

    /// `loop(items)` in a recursive loop.
    pub(super) fn recurse(&mut self, state: &Loop, args: Args) -> Result<Value> {
        let Some((tag, scope)) = &state.shared.recursion else {
            return fail("only a loop marked `recursive` can be called");
        };
        let items = args.one("iterable")?;
        Ok(self.capture(|this| this.run_loop(tag, &items, scope, state.shared.depth + 1))?.0)
    }
}

fn placeholder_of(item: &Value) -> Option<Origin> {
    let Value::Dict(fields) = item else { return None };
    let origin = fields.get("type")?.as_text()?.origin_at(0);
    matches!(origin, Origin::Placeholder(_)).then_some(origin)
}
