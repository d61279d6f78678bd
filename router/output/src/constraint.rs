//! Settles which schemas hold a reply, and gets their grammar compiled.

use std::sync::Arc;

use tengen_prompt::{CallPlan, Function};

use crate::grammar::{Builder, Dispensable, Grammar, Leniency, Schema};
use crate::{Attempt, Error, Format, Matcher, Unplanned};

/// A keyword of a schema that the reply is not held to.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Unenforced {
    pub keyword: String,
    /// The function whose parameters have it. `None` for the answer's format.
    pub function: Option<String>,
    /// Such as `#/properties/tags`.
    pub place: String,
}

#[derive(Clone)]
pub(crate) struct Constraint {
    pub matcher: Matcher,
    /// The functions' schemas, as they are enforced.
    pub arguments: Arc<[Schema]>,
    pub unenforced: Arc<[Unenforced]>,
}

/// Whether a function's arguments must fit its schema. Otherwise they are any object, as without a grammar.
pub(crate) fn is_promised(function: &Function, calls: &CallPlan) -> bool {
    function.strict || calls.required
}

impl Constraint {
    /// `grammar` has no schemas yet. `leniency` is that of its format.
    pub fn new(
        grammar: &Grammar,
        leniency: Leniency,
        builder: &Builder,
        attempt: &Attempt,
    ) -> Result<Self, Unplanned> {
        let mut answer = match grammar.format {
            Some(Format::JsonObject) => Some(Schema::any_object()),
            Some(Format::Schema(schema)) => Some(Schema::new(schema, leniency).map_err(Error::Format)?),
            Some(Format::Regex(_)) | None => None,
        };
        let mut arguments = grammar.calls.map_or(Ok(Vec::new()), argument_schemas)?;
        let build = |answer: &Option<Schema>, arguments: &[Schema]| {
            builder.build(&Grammar { answer: answer.as_ref(), arguments, ..*grammar }, attempt)
        };
        let matcher = match build(&answer, &arguments)? {
            Err(refusal) if !refusal.dispensable.is_empty() => {
                for Dispensable { function, pointer, keyword } in refusal.dispensable {
                    let schema = function.map_or(answer.as_mut(), |index| arguments.get_mut(index));
                    schema.into_iter().for_each(|schema| schema.leave_out(&pointer, keyword));
                }
                build(&answer, &arguments)?
            }
            outcome => outcome,
        };

        let names =
            grammar.calls.iter().flat_map(|calls| &calls.functions).map(|function| Some(&function.name));
        let schemas = answer.iter_mut().map(|schema| (None, schema)).chain(names.zip(&mut arguments));
        let unenforced = schemas.flat_map(|(function, schema)| {
            let describe = move |(keyword, place)| Unenforced { keyword, function: function.cloned(), place };
            schema.unenforced.drain(..).map(describe)
        });
        let unenforced = unenforced.collect();
        Ok(Self {
            matcher: matcher.map_err(|refusal| refusal.error)?,
            arguments: arguments.into(),
            unenforced,
        })
    }
}

fn argument_schemas(calls: &CallPlan) -> Result<Vec<Schema>, Error> {
    let schema = |function: &Function| {
        if !is_promised(function, calls) {
            return Ok(Schema::any_object());
        }
        let leniency = if function.strict { Leniency::Strict } else { Leniency::References };
        Schema::arguments(&function.parameters, leniency)
            .map_err(|reason| Error::parameters(function, reason))
    };
    calls.functions.iter().map(schema).collect()
}
