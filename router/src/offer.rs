//! The tools of a dialect that has other kinds than functions: which the model is offered, and which are left out.

use serde_json::Value;
use tengen_prompt::excerpt;

use crate::error::Error;

#[derive(Default)]
pub struct Offer {
    /// In the form that templates know, until the conversation takes them.
    pub functions: Vec<Value>,
    /// Where the request has each function, and its field for the schema.
    places: Vec<(String, &'static str)>,
    /// The names of tools that the API's own servers would run or describe.
    pub omitted: Vec<String>,
}

impl Offer {
    pub fn add(&mut self, function: Value, path: String, schema_field: &'static str) {
        self.functions.push(function);
        self.places.push((path, schema_field));
    }

    pub fn omit(&mut self, name: &str) {
        self.omitted.push(excerpt(name, 64));
    }

    /// Turns an error's path among the functions into its path in the request.
    pub fn locate(&self, error: Error) -> Error {
        let number =
            || error.field.as_ref()?.strip_prefix("tools[")?.split_once(']')?.0.parse::<usize>().ok();
        let Some((index, (path, schema))) = number().and_then(|index| Some((index, self.places.get(index)?)))
        else {
            return error;
        };
        let function = format!("tools[{index}].function");
        error.renamed(&format!("{function}.parameters"), &format!("{path}.{schema}")).renamed(&function, path)
    }
}

pub fn cannot_force(tool: &str) -> Error {
    let reason = format_args!(
        "{:?} is a hosted tool, which this server does not have; offer a function",
        excerpt(tool, 64)
    );
    Error::invalid("tool_choice", reason)
}
