//! A real model that calls tools by its own choice.

use serde_json::{Value, json};
use tengen_integration_tests::{Launch, hub_model};

use crate::puppet::CHAT;

#[test]
fn granite_completes_a_tool_round_trip() {
    let server = Launch::model(hub_model("ibm-granite/granite-4.0-350m")).start();
    let parameters =
        json!({"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]});
    let tools = json!([{"type": "function", "function": {
        "name": "get_weather", "description": "Get the current weather in a city.", "parameters": parameters,
    }}]);
    let question = json!({"role": "user", "content": "What is the weather in Boston right now?"});
    let ask = |messages: Value| {
        let request = json!({"messages": messages, "tools": tools, "tool_choice": "auto", "temperature": 0, "max_tokens": 80});
        server.post(CHAT, &request).ok()["choices"][0].take()
    };

    let first = ask(json!([question]));
    assert_eq!(first["finish_reason"], "tool_calls", "{first}");
    let call = &first["message"]["tool_calls"][0];
    let arguments: Value = serde_json::from_str(call["function"]["arguments"].as_str().unwrap()).unwrap();
    assert_eq!((&call["function"]["name"], &arguments), (&json!("get_weather"), &json!({"city": "Boston"})));

    let result =
        json!({"role": "tool", "tool_call_id": call["id"], "content": r#"{"celsius": 17, "sky": "cloudy"}"#});
    let second = ask(json!([question, first["message"], result]));
    assert_eq!(second["finish_reason"], "stop", "{second}");
    assert!(second["message"]["content"].as_str().unwrap().contains("17"), "{second}");

    let request = json!({"model": "any", "messages": [question], "tools": tools, "stream": false,
                         "options": {"temperature": 0, "num_predict": 80}});
    let reply = server.post("/api/chat", &request).ok();
    assert_eq!(reply["message"]["tool_calls"][0]["function"]["arguments"], arguments, "{reply}");
}
