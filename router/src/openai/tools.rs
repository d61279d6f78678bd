//! Which tools a chat may call, in OpenAI's spellings and TGI's.

use serde::Deserialize;
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tengen_prompt::{ToolChoice, function_tag, one_of};
use utoipa::ToSchema;
use utoipa::openapi::ObjectBuilder;

use crate::error::{Error, Result};
use crate::json;

/// It reaches the chat template as it was sent.
#[derive(ToSchema)]
#[expect(dead_code, reason = "it only gives the schema")]
pub struct Tool {
    #[schema(schema_with = function_tag)]
    r#type: String,
    #[schema(inline)]
    function: FunctionDefinition,
}

#[derive(Deserialize, ToSchema)]
pub struct FunctionDefinition {
    pub name: String,
    pub description: Option<String>,
    /// A JSON Schema of the arguments.
    #[schema(value_type = Option<Object>)]
    pub parameters: Option<Value>,
    /// The arguments always fit it, and a keyword that cannot be enforced is refused. False by default.
    pub strict: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum ChosenTools {
    /// `auto`, `none`, `required`, or a tool's name.
    Word(String),
    Function(Function),
    Allowed(#[schema(inline)] Allowed),
}

#[derive(Deserialize, ToSchema)]
pub struct Named {
    name: String,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = ChosenFunction)]
pub struct Function {
    function: Named,
    #[serde(default, rename = "type")]
    #[schema(schema_with = function_tag)]
    _type: IgnoredAny,
}

#[derive(Deserialize, ToSchema)]
pub struct Allowed {
    #[serde(default, rename = "type")]
    #[schema(schema_with = allowed_tag)]
    _type: IgnoredAny,
    allowed_tools: AllowedTools,
}

#[derive(Deserialize, ToSchema)]
pub struct AllowedTools {
    mode: Option<Mode>,
    tools: Vec<Function>,
}

#[derive(Deserialize, ToSchema, PartialEq)]
#[serde(rename_all = "snake_case")]
enum Mode {
    Auto,
    Required,
}

fn allowed_tag() -> ObjectBuilder {
    one_of(&["allowed_tools"])
}

impl FunctionDefinition {
    /// The tool in the form that templates know.
    pub fn into_tool(self) -> Value {
        let fields = [
            ("name", Some(self.name.into())),
            ("description", self.description.map(Value::from)),
            ("parameters", self.parameters),
            ("strict", self.strict.filter(|strict| *strict).map(Value::from)),
        ];
        let function: Value = fields.into_iter().filter_map(|(key, value)| Some((key, value?))).collect();
        json!({"type": "function", "function": function})
    }
}

/// TGI also takes a function's schema under the name `arguments`.
pub fn definition(mut tool: Value) -> Value {
    if let Some(Value::Object(function)) = tool.get_mut("function")
        && function.get("parameters").is_none_or(Value::is_null)
        && let Some(schema) = function.shift_remove("arguments")
    {
        function.insert("parameters".into(), schema);
    }
    tool
}

/// Reads `tool_choice`, or the deprecated `function_call`.
pub fn choice(value: Value) -> Result<ToolChoice> {
    Ok(match ChosenTools::read(value)? {
        ChosenTools::Word(word) => match word.as_str() {
            "auto" => ToolChoice::Auto,
            "none" => ToolChoice::None,
            "required" => ToolChoice::Required,
            _ => ToolChoice::Named(word),
        },
        ChosenTools::Function(tool) => ToolChoice::Named(tool.function.name),
        ChosenTools::Allowed(Allowed { allowed_tools: AllowedTools { mode, tools }, .. }) => {
            let names = tools.into_iter().map(|tool| tool.function.name).collect();
            ToolChoice::Allowed { names, required: mode == Some(Mode::Required) }
        }
    })
}

impl ChosenTools {
    /// The keys decide the form, so that an error can name the field at fault.
    fn read(value: Value) -> Result<Self> {
        const FORMS: &str =
            r#"expected "auto", "none", "required", or {"type": "function", "function": {"name": …}}"#;
        let has = |key| !value[key].is_null();
        let allowed = value["type"] == "allowed_tools" || has("allowed_tools");
        match value {
            Value::String(word) => Ok(Self::Word(word)),
            _ if allowed => json::read(value).map(Self::Allowed),
            _ if value["type"] == "custom" => {
                Err(Error::invalid("type", "custom tools are not supported; offer a function"))
            }
            _ if has("function") => json::read(value).map(Self::Function),
            _ if has("name") => {
                json::read(value).map(|function| Self::Function(Function { _type: IgnoredAny, function }))
            }
            _ => Err(Error::invalid("", FORMS)),
        }
    }
}
