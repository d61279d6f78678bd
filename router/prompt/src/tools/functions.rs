//! Reads a request's tool definitions, and picks those that its `tool_choice` allows.

use std::collections::HashSet;

use serde_json::Value;

use super::ToolChoice;
use crate::error::excerpt;
use crate::{Error, Result};

const MAX_NAME_BYTES: usize = 128;

#[derive(Clone, Debug)]
pub struct Function {
    /// Its position in the request's tools.
    pub index: usize,
    pub name: String,
    /// A JSON Schema, or null.
    pub parameters: Value,
    pub strict: bool,
}

impl Function {
    fn read(index: usize, tool: &Value) -> Result<Self> {
        let fault = |field: &str, reason: &str| Error::invalid(format!("tools[{index}]{field}"), reason);
        let function = &tool["function"];
        if !tool["type"].is_null() && tool["type"] != "function" {
            return Err(fault(".type", "only tools of type \"function\" are supported"));
        } else if !function.is_object() {
            let reason = r#"expected {"type": "function", "function": {"name": …, "parameters": …}}"#;
            return Err(fault("", reason));
        }
        // Brackets would run into the markers around a name.
        let plain = |name: &&str| !name.contains(|c: char| c.is_control() || "<>[]{}".contains(c));
        let valid =
            |name: &&str| (1..=MAX_NAME_BYTES).contains(&name.len()) && name.trim() == *name && plain(name);
        let Some(name) = function["name"].as_str().filter(valid) else {
            let reason = format!("expected a name of 1 to {MAX_NAME_BYTES} bytes, without brackets");
            return Err(fault(".function.name", &reason));
        };
        let parameters = &function["parameters"];
        if !(parameters.is_null() || parameters.is_object()) {
            return Err(fault(".function.parameters", "expected a JSON Schema object"));
        } else if !(function["strict"].is_null() || function["strict"].is_boolean()) {
            return Err(fault(".function.strict", "expected true or false"));
        }
        let strict = function["strict"] == true;
        Ok(Self { index, name: name.into(), parameters: parameters.clone(), strict })
    }
}

pub(super) fn callable(tools: &[Value], choice: &ToolChoice) -> Result<Vec<Function>> {
    let mut functions = Vec::new();
    let mut known = HashSet::new();
    for (index, tool) in tools.iter().enumerate() {
        let function = Function::read(index, tool)?;
        if !known.insert(function.name.clone()) {
            let reason = format!("an earlier tool is also named {:?}", function.name);
            return Err(Error::invalid(format!("tools[{index}].function.name"), reason));
        }
        functions.push(function);
    }

    let (names, required) = match choice {
        ToolChoice::None => return Ok(Vec::new()),
        ToolChoice::Auto => return Ok(functions),
        ToolChoice::Required if !functions.is_empty() => return Ok(functions),
        ToolChoice::Required => (&[][..], true),
        ToolChoice::Named(name) => (std::slice::from_ref(name), true),
        ToolChoice::Allowed { names, required } => (names.as_slice(), *required),
    };
    if let Some(name) = names.iter().find(|name| !known.contains(*name)) {
        let reason = format!("`tools` has no function named {:?}", excerpt(name, MAX_NAME_BYTES));
        return Err(Error::invalid("tool_choice", reason));
    } else if names.is_empty() && required {
        return Err(Error::invalid("tool_choice", "a call is required, but there are no tools to call"));
    }
    let names: HashSet<&String> = names.iter().collect();
    functions.retain(|function| names.contains(&function.name));
    Ok(functions)
}
