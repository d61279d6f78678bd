//! The Responses API's tools as plain functions, and the way back from a function to its tool.

use std::collections::HashMap;

use serde::Deserialize;
use serde_json::{Value, json};
use tengen_prompt::{ToolChoice, arguments_from_text};
use utoipa::ToSchema;

use crate::error::{Error, Result};
use crate::json::{self, nested};
use crate::offer::{Offer, cannot_force};
use crate::openai::tools::FunctionDefinition;
use crate::pipeline::{MAX_TOOLS, at_most};

/// The one parameter of a custom tool.
pub const CUSTOM_INPUT: &str = "input";
const MAX_NAMESPACE_BYTES: usize = 128;

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum ResponseTool {
    Function(#[serde(deserialize_with = "nested")] FunctionDefinition),
    Custom(#[serde(deserialize_with = "nested")] CustomTool),
    Namespace(#[serde(deserialize_with = "nested")] NamespaceTool),
    /// Any other type is left out, and named in `x-omitted-tools`.
    #[serde(other, rename = "web_search")]
    Hosted,
}

/// It is offered as a function of one string.
#[derive(Deserialize, ToSchema)]
pub struct CustomTool {
    name: String,
    description: Option<String>,
    #[schema(inline)]
    format: Option<CustomFormat>,
}

#[derive(Deserialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum CustomFormat {
    Text,
    /// It is shown to the model, and not enforced.
    Grammar {
        syntax: String,
        definition: String,
    },
}

#[derive(Deserialize, ToSchema)]
pub struct NamespaceTool {
    name: String,
    description: Option<String>,
    /// Functions and custom tools.
    #[schema(value_type = Vec<Object>)]
    tools: Vec<Value>,
}

#[derive(Deserialize, ToSchema)]
pub struct ChosenTool {
    /// `function` or `custom`.
    #[serde(rename = "type")]
    kind: String,
    name: Option<String>,
    namespace: Option<String>,
}

#[derive(Deserialize)]
struct AllowedTools {
    mode: Option<String>,
    tools: Vec<ChosenTool>,
}

/// A tool as the client knows it.
pub struct Callable {
    pub namespace: Option<String>,
    pub name: String,
    pub is_custom: bool,
    /// It has a grammar, which is not enforced.
    has_grammar: bool,
    /// What the model calls it.
    offered_name: String,
}

#[derive(Default)]
pub struct Callables(Vec<Callable>);

/// Gathers the tools of a request.
#[derive(Default)]
pub struct ToolList {
    /// A history may add a tool that is already there.
    pub skips_repeats: bool,
    tools: Vec<(Callable, FunctionDefinition, String)>,
    offer: Offer,
}

impl ToolList {
    /// `path` is that of the list.
    pub fn extend(&mut self, tools: &[Value], path: &str, namespace: Option<&str>) -> Result<()> {
        for (index, sent) in tools.iter().enumerate() {
            let (path, first) = (format!("{path}[{index}]"), self.tools.len());
            let (tool, is_custom, has_grammar) = match json::read(sent).map_err(|error| error.at(&path))? {
                ResponseTool::Function(tool) => (tool, false, false),
                ResponseTool::Custom(tool) => {
                    let has_grammar = matches!(tool.format, Some(CustomFormat::Grammar { .. }));
                    (tool.into_function(), true, has_grammar)
                }
                ResponseTool::Namespace(_) if namespace.is_some() => {
                    return Err(Error::invalid(path, "a namespace cannot hold another"));
                }
                ResponseTool::Namespace(NamespaceTool { name, description, tools }) => {
                    at_most(format_args!("{path}.name"), name.len(), MAX_NAMESPACE_BYTES, "bytes")?;
                    self.extend(&tools, &format!("{path}.tools"), Some(&name))?;
                    // Templates have no place for it but a function's description.
                    if let Some(((_, tool, _), about)) =
                        self.tools.get_mut(first).zip(description.filter(|text| !text.is_empty()))
                    {
                        let own = tool.description.take().unwrap_or_default();
                        tool.description = Some(format!("{own}\n\n{name}: {about}").trim_start().into());
                    }
                    continue;
                }
                ResponseTool::Hosted => {
                    self.offer.omit(sent["type"].as_str().unwrap_or_default());
                    continue;
                }
            };
            let is_same =
                |known: &Callable| known.name == tool.name && known.namespace.as_deref() == namespace;
            if self.skips_repeats && self.tools.iter().any(|(known, ..)| is_same(known)) {
                continue;
            }
            at_most("tools", first + 1, MAX_TOOLS, "tools or more")?;
            let (name, offered_name) = (tool.name.clone(), tool.name.clone());
            self.tools.push((
                Callable {
                    namespace: namespace.map(String::from),
                    name,
                    is_custom,
                    has_grammar,
                    offered_name,
                },
                tool,
                path,
            ));
        }
        Ok(())
    }

    /// Also lists what is not enforced. A function keeps its own name unless another namespace has it too.
    pub fn finish(mut self) -> (Offer, Callables, Vec<String>) {
        let mut counts = HashMap::<String, usize>::new();
        self.tools.iter().for_each(|(_, tool, _)| *counts.entry(tool.name.clone()).or_default() += 1);
        let mut callables = Vec::new();
        for (mut callable, mut function, path) in self.tools {
            if counts[&function.name] > 1 {
                function.name = qualified(callable.namespace.as_deref(), &function.name);
                callable.offered_name = function.name.clone();
            }
            self.offer.add(function.into_tool(), path, "parameters");
            callables.push(callable);
        }
        let with_grammar = callables.iter().filter(|tool| tool.has_grammar);
        let unenforced = with_grammar.map(|tool| format!("format at {}#", tool.offered_name)).collect();
        (self.offer, Callables(callables), unenforced)
    }
}

fn qualified(namespace: Option<&str>, name: &str) -> String {
    namespace.map_or_else(|| name.into(), |namespace| format!("{namespace}__{name}"))
}

impl CustomTool {
    fn into_function(self) -> FunctionDefinition {
        let mut input = json!({"type": "string"});
        if let Some(CustomFormat::Grammar { syntax, definition }) = self.format {
            input["description"] = format!("Must match this {syntax} grammar:\n{definition}").into();
        }
        let parameters =
            json!({"type": "object", "properties": {CUSTOM_INPUT: input}, "required": [CUSTOM_INPUT]});
        FunctionDefinition {
            name: self.name,
            description: self.description,
            parameters: Some(parameters),
            strict: None,
        }
    }
}

/// The input of a custom tool, from the arguments of its function. A model may have named the one string otherwise.
pub fn custom_input(arguments: &str) -> String {
    let parsed = arguments_from_text(arguments);
    match Vec::from_iter(parsed.values())[..] {
        [] => String::new(),
        [Value::String(input)] => input.clone(),
        _ => arguments.into(),
    }
}

impl Callables {
    pub fn called(&self, offered_name: &str) -> Option<&Callable> {
        self.0.iter().find(|tool| tool.offered_name == offered_name)
    }

    /// What the model calls a tool, also one that is no longer offered.
    pub fn offered_name(&self, namespace: Option<&str>, name: &str) -> String {
        let named = || self.0.iter().filter(|tool| tool.name == name);
        let exact = named().find(|tool| tool.namespace.as_deref() == namespace);
        match exact.or(named().next().filter(|_| namespace.is_none())) {
            Some(tool) => tool.offered_name.clone(),
            None if named().next().is_some() => qualified(namespace, name),
            None => name.into(),
        }
    }

    pub fn choice(&self, sent: &Value) -> Result<ToolChoice> {
        let at_field = |error: Error| error.at("tool_choice");
        let names = |ChosenTool { kind, name, namespace }| match (kind.as_str(), name) {
            ("function" | "custom", Some(name)) => Ok(vec![self.offered_name(namespace.as_deref(), &name)]),
            ("namespace", Some(name)) => {
                let inside = self.0.iter().filter(|tool| tool.namespace.as_ref() == Some(&name));
                Ok(inside.map(|tool| tool.offered_name.clone()).collect())
            }
            ("function" | "custom" | "namespace", None) => {
                Err(Error::invalid("tool_choice.name", "is missing"))
            }
            _ => Ok(Vec::new()),
        };
        Ok(match sent {
            Value::Null => ToolChoice::Auto,
            Value::String(word) => match word.as_str() {
                "auto" => ToolChoice::Auto,
                "none" => ToolChoice::None,
                "required" => ToolChoice::Required,
                _ => {
                    let forms = r#"expected "auto", "none", "required", or {"type": "function", "name": …}"#;
                    return Err(Error::invalid("tool_choice", forms));
                }
            },
            _ if sent["type"] == "allowed_tools" => {
                let AllowedTools { mode, tools } = json::read(sent).map_err(at_field)?;
                at_most("tool_choice.tools", tools.len(), MAX_TOOLS, "tools")?;
                let names = tools.into_iter().map(names).collect::<Result<Vec<_>>>()?.concat();
                ToolChoice::Allowed { names, required: mode.as_deref() == Some("required") }
            }
            _ => match &names(json::read(sent).map_err(at_field)?)?[..] {
                [] => return Err(cannot_force(sent["type"].as_str().unwrap_or_default())),
                [name] => ToolChoice::Named(name.clone()),
                names => ToolChoice::Allowed { names: names.into(), required: true },
            },
        })
    }
}
