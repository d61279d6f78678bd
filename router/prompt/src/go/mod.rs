//! Ollama's Go templates, run by the `gotmpl` crate.

mod data;
mod functions;
mod marks;
mod tree;

use std::collections::HashSet;
use std::fmt;

use gotmpl::TemplateError;
use gotmpl::parse::Parser;
use tengen_jinja::{Text, budget};

use crate::context::Context;
use crate::turns::Turn;
use crate::{Error, Result};

/// The name of the top-level template. It is added last, so a `define` of this name cannot replace it.
const ROOT: &str = "";
/// A request can bring its own template. Published ones are a few kilobytes.
const MAX_SOURCE_BYTES: usize = 256 << 10;

pub(crate) struct Template {
    program: gotmpl::Template,
    /// The fields that it names, in lower case.
    fields: HashSet<String>,
}

impl Template {
    pub fn parse(source: &str) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::Template(format!("it is longer than {MAX_SOURCE_BYTES} bytes")));
        }
        let (root, defines) = Parser::new(source, "{{", "}}").and_then(Parser::parse).map_err(convert)?;
        let mut fields = HashSet::new();
        let mut program = functions::install(gotmpl::Template::new(ROOT));
        let defines = defines.into_iter().map(|define| (define.name.to_string(), define.body));
        for (name, mut body) in defines.chain([(ROOT.to_owned(), root)]) {
            tree::instrument(&mut body, &mut fields);
            program = program.add_parse_tree(&name, body);
        }
        Ok(Self { program, fields })
    }

    pub fn reads(&self, name: &str) -> bool {
        self.fields.contains(name)
    }

    /// `slots` are fields such as `system` and `prompt`.
    pub fn render(&self, slots: &[(&str, &Text)], turns: &[Turn], context: Context) -> Result<Text> {
        budget::open();
        let data = data::root(slots, turns, context);
        budget::limit(turns.len());
        functions::TODAY.set(context.now.date());
        let mut output = Output(String::new());
        match self.program.execute_template_fmt(&mut output, ROOT, &data) {
            Ok(()) => Ok(marks::decode(&output.0)),
            Err(error) => Err(budget::spend(0).err().map_or_else(|| convert(error), Error::from)),
        }
    }
}

struct Output(String);

impl fmt::Write for Output {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        budget::hold(text.len());
        budget::spend(0).map_err(|_| fmt::Error)?;
        self.0.push_str(text);
        Ok(())
    }
}

fn convert(error: TemplateError) -> Error {
    match error {
        TemplateError::RecursionLimit => Error::Runaway("it recurses too deeply".into()),
        TemplateError::RangeIterLimit => Error::Runaway("it runs for too long".into()),
        other => Error::Template(other.to_string()),
    }
}
