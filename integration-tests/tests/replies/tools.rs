//! Function calling and reasoning, in each model's format.

use std::collections::HashSet;

use serde_json::{Value, json};

use crate::puppet::{CHAT, END, Puppet, hermes_call, request};

const ARGUMENTS: &str = r#"{"code": "42", "days": 3, "hourly": true}"#;

fn tools() -> Value {
    let properties = json!({
        "code": {"type": "string", "maxLength": 3},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
        "hourly": {"type": "boolean"},
    });
    let parameters =
        json!({"type": "object", "properties": properties, "required": ["code", "days", "hourly"]});
    json!([
        {"type": "function", "function": {"name": "weather", "description": "Forecasts.", "parameters": parameters}},
        {"type": "function", "function": {"name": "now"}},
    ])
}

fn history(arguments: &str) -> Value {
    let call = |id, name, arguments| json!({"id": id, "type": "function", "function": {"name": name, "arguments": arguments}});
    json!([
        {"role": "user", "content": "Go"},
        {"role": "assistant", "tool_calls": [call("call_first_one", "weather", arguments), call("call_2", "now", "{}")]},
        {"role": "tool", "tool_call_id": "call_first_one", "content": "Sunny"},
        {"role": "tool", "tool_call_id": "call_2", "content": "Noon"},
    ])
}

/// The name and arguments of each call, checked to be the same with and without streaming.
#[track_caller]
fn calls(server: &Puppet, request: &Value) -> Vec<(String, String)> {
    let text = |value: &Value| value.as_str().unwrap_or_else(|| panic!("{value} is no string")).to_owned();
    let choice = server.choice(request);
    assert_eq!(choice["finish_reason"], "tool_calls", "{choice}");
    let calls = choice["message"]["tool_calls"].as_array().unwrap();
    assert_eq!(calls.iter().map(|call| text(&call["id"])).collect::<HashSet<_>>().len(), calls.len());
    let whole: Vec<_> = calls
        .iter()
        .map(|call| (text(&call["function"]["name"]), text(&call["function"]["arguments"])))
        .collect();

    let chunks = server.chunks(request);
    assert_eq!(chunks.last().unwrap()["finish_reason"], "tool_calls");
    let mut joined: Vec<(String, String)> = Vec::new();
    for delta in chunks
        .iter()
        .filter_map(|chunk| chunk["delta"].get("tool_calls"))
        .flat_map(|list| list.as_array().unwrap())
    {
        let opens = delta["index"] == joined.len();
        assert_eq!([delta["id"].is_string(), delta["function"]["name"].is_string()], [opens; 2], "{delta}");
        if opens {
            joined.push((text(&delta["function"]["name"]), String::new()));
        }
        assert_eq!(delta["index"], joined.len() - 1);
        joined.last_mut().unwrap().1 += &text(&delta["function"]["arguments"]);
    }
    assert_eq!(joined, whole);
    whole
}

#[track_caller]
fn assert_fits((name, arguments): &(String, String)) {
    let arguments: Value = serde_json::from_str(arguments).unwrap();
    let fits = match name.as_str() {
        "now" => arguments == json!({}),
        _ => {
            arguments.as_object().unwrap().keys().eq(["code", "days", "hourly"])
                && arguments["code"].as_str().is_some_and(|code| code.chars().count() <= 3)
                && arguments["days"].as_u64().is_some_and(|days| (1..=7).contains(&days))
                && arguments["hourly"].is_boolean()
        }
    };
    assert!(fits, "{name}: {arguments}");
}

/// `written` is the model's way to call `weather` with `ARGUMENTS`, and then `now`.
fn check_format(template: Option<&str>, written: [&str; 2]) {
    let plain = ["It is", " quite", " warm"];
    let server = Puppet::start(template, &[&written[..], &plain].concat());
    let offer = json!({"tools": tools()});

    let expected = [("weather".into(), ARGUMENTS.into()), ("now".into(), "{}".into())];
    assert_eq!(calls(&server, &server.saying(&written, offer.clone())), expected);
    let single = json!({"tools": tools(), "parallel_tool_calls": false});
    assert_eq!(calls(&server, &server.saying(&written, single)), expected[..1]);

    let chunks = server.chunks(&server.saying(&plain, offer));
    let texts =
        chunks.iter().filter_map(|chunk| chunk["delta"]["content"].as_str()).filter(|text| !text.is_empty());
    assert_eq!(texts.collect::<Vec<_>>(), plain);
    assert_eq!(chunks.last().unwrap()["finish_reason"], "stop");

    let named = json!({"type": "function", "function": {"name": "weather"}});
    // A space starts a call to Harmony, where anything else may start a thought that never ends.
    let favoured: &[&str] = if template == Some("harmony") { &[END, "Ġ"] } else { &[END, "]"] };
    for (seed, choice) in
        [json!("required"), json!("required"), named.clone(), named.clone()].into_iter().enumerate()
    {
        let fields = json!({"tools": tools(), "tool_choice": choice, "temperature": 1, "seed": seed,
                            "logit_bias": server.favouring(favoured)});
        let made = calls(&server, &request(fields));
        made.iter().for_each(assert_fits);
        assert!(choice != named || (made.len() == 1 && made[0].0 == "weather"), "{made:?}");
    }

    let replay = request(json!({"tools": tools(), "messages": history(r#"{"code":"XYZ"}"#)}));
    let rendered = server.prompt(&replay);
    for word in ["Forecasts.", "XYZ", "Sunny", "Noon"] {
        assert_eq!(rendered.matches(word).count(), 1, "{word} in {rendered}");
    }
    assert_eq!(rendered, server.prompt(&replay));
}

fn hermes_calls() -> [String; 2] {
    [("weather", ARGUMENTS), ("now", "{}")].map(|(name, arguments)| hermes_call(name, arguments) + "\n")
}

#[test]
fn hermes() {
    check_format(Some("hermes"), hermes_calls().each_ref().map(String::as_str));
}

#[test]
fn a_template_that_knows_no_tools() {
    let first = format!(r#"<tool_call>[{{"name": "weather", "arguments": {ARGUMENTS}}}"#);
    check_format(None, [&first, r#", {"name": "now", "arguments": {}}]</tool_call>"#]);
}

#[test]
fn llama3() {
    let first = format!(r#"{{"name": "weather", "parameters": {ARGUMENTS}}}"#);
    check_format(Some("llama3"), [&first, r#"; {"name": "now", "parameters": {}}"#]);
}

#[test]
fn mistral() {
    let first = format!(r#"[TOOL_CALLS][{{"name": "weather", "arguments": {ARGUMENTS}}}"#);
    check_format(Some("mistral-list"), [&first, r#", {"name": "now", "arguments": {}}]"#]);
    check_format(
        Some("mistral-named"),
        [&format!("[TOOL_CALLS]weather[ARGS]{ARGUMENTS}"), "[TOOL_CALLS]now[ARGS]{}"],
    );
}

#[test]
fn qwen_coder() {
    let parameters = [("code", "42"), ("days", "3"), ("hourly", "True")]
        .map(|(name, value)| format!("<parameter={name}>\n{value}\n</parameter>\n"));
    let first = format!("<tool_call>\n<function=weather>\n{}</function>\n</tool_call>", parameters.concat());
    check_format(Some("qwen-coder"), [&first, "\n<tool_call>\n<function=now>\n</function>\n</tool_call>"]);
}

#[test]
fn harmony() {
    let first = format!("<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{ARGUMENTS}");
    let second = "<|end|><|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}";
    check_format(Some("harmony"), [&first, second]);
}

#[test]
fn harmony_reasons_and_ends_its_turn_at_a_call() {
    let thought = "<|channel|>analysis<|message|>Let me see.<|end|><|start|>assistant";
    let call = format!("{thought} to=functions.now<|channel|>commentary<|message|>{{}}");
    let answer = r#"<|channel|>final<|message|>{"sum": 2}"#;
    let server = Puppet::start(Some("harmony"), &[thought, answer, &call, "<|call|>"]);
    let split = json!({"role": "assistant", "content": r#"{"sum": 2}"#, "reasoning_content": "Let me see."});
    for fields in [json!({}), json!({"response_format": {"type": "json_object"}, "reasoning_effort": "high"})]
    {
        assert_eq!(server.choice(&server.saying(&[thought, answer], fields))["message"], split);
    }

    // The model's config does not list `<|call|>` as an end.
    let reply = server.choice(&server.saying(&[&call, "<|call|>", answer], json!({"tools": tools()})));
    assert!(reply["finish_reason"] == "tool_calls" && reply["message"]["content"].is_null(), "{reply}");
    let messages =
        json!([{"role": "user", "content": "Go"}, reply["message"], {"role": "tool", "content": "Noon"}]);
    let replay = server.prompt(&request(json!({"tools": tools(), "messages": messages})));
    assert!(replay.contains(&format!("{thought} to=functions.now")), "{replay}");
}

#[test]
fn gemma() {
    let first = r#"<|tool_call>call:weather{code:<|"|>42<|"|>,days:3,hourly:true}<tool_call|>"#;
    check_format(Some("gemma"), [first, "<|tool_call>call:now{}<tool_call|>"]);
}

#[test]
fn a_call_that_ends_an_unclosed_thought_is_a_call() {
    let lines = ["<|channel>thought\nSo.", "<|tool_call>call:now{}<tool_call|>"];
    let server = Puppet::start(Some("gemma"), &lines);
    let request = server.saying(&lines, json!({"tools": tools()}));
    assert_eq!(calls(&server, &request), [("now".into(), "{}".into())]);
    assert_eq!(server.choice(&request)["message"]["reasoning_content"], "So.");
}

#[test]
fn lfm() {
    check_format(
        Some("lfm"),
        ["<|tool_call_start|>[weather(code='42', days=3, hourly=True)", ", now()]<|tool_call_end|>"],
    );
}

#[test]
fn granite3() {
    let first = format!(r#"<|tool_call|>[{{"name": "weather", "arguments": {ARGUMENTS}}}"#);
    check_format(Some("granite3"), [&first, r#", {"name": "now", "arguments": {}}]"#]);
}

#[test]
fn glm() {
    let arguments = [("code", "42"), ("days", "3"), ("hourly", "true")]
        .map(|(name, value)| format!("<arg_key>{name}</arg_key><arg_value>{value}</arg_value>"));
    let first = format!("<tool_call>weather{}</tool_call>", arguments.concat());
    check_format(Some("glm"), [&first, "<tool_call>now</tool_call>"]);
}

#[test]
fn deepseek() {
    let call =
        |name, arguments| format!("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>");
    let first = format!("<｜tool▁calls▁begin｜>{}", call("weather", ARGUMENTS));
    check_format(Some("deepseek"), [&first, &format!("{}<｜tool▁calls▁end｜>", call("now", "{}"))]);
}

#[test]
fn only_an_unknown_format_gets_a_warning() {
    for (template, warns) in [(Some("unknown"), true), (Some("lfm"), false), (None, false)] {
        let log = Puppet::start(template, &[]).log();
        assert_eq!(log.contains("tool call format is unknown"), warns, "{log}");
    }
}

#[test]
fn past_calls_reach_the_template_parsed_and_bad_requests_are_named() {
    let server = Puppet::start(Some("hermes"), &[]);
    let replay = |arguments| request(json!({"tools": tools(), "messages": history(arguments)}));
    assert!(server.prompt(&replay(r#"{"z":1.0,"a":"é"}"#)).contains(r#""arguments": {"z": 1.0, "a": "é"}"#));
    assert!(server.prompt(&replay(r#"{"text": "This is"#)).contains(r#""arguments": {"text": "This is"}"#));

    let unknown =
        json!({"tools": tools(), "tool_choice": {"type": "function", "function": {"name": "then"}}});
    server.post(CHAT, &request(unknown)).refused(400, &["tool_choice", "then"]);
    let mut unenforceable = tools();
    unenforceable[0]["function"]["parameters"]["properties"]["code"]["not"] = json!({"const": ""});
    unenforceable[0]["function"]["strict"] = true.into();
    let required = json!({"tools": unenforceable, "tool_choice": "required", "stream": true});
    server.post(CHAT, &request(required)).refused(400, &["tools[0]", "`not` at #/properties/code"]);
}

#[test]
fn a_call_that_is_malformed_or_not_allowed_comes_back_as_text() {
    let broken = "<tool_call>\n{\"name\": \"weather\", \"arguments\": {days: 3}}\n</tool_call>";
    let [call, _] = hermes_calls();
    let server = Puppet::start(Some("hermes"), &[broken, &call]);
    for (line, choice) in [(broken, "auto"), (&call, "none")] {
        let reply = server.choice(&server.saying(&[line], json!({"tools": tools(), "tool_choice": choice})));
        assert_eq!(reply["message"], json!({"role": "assistant", "content": line}));
        assert_eq!(reply["finish_reason"], "stop");
    }
}

#[test]
fn thinking_is_split_off_and_comes_before_the_constraint() {
    let (open, thought, answer) = ("<think>\nLet me", " see.\n</think>\n\n", r#"{"sum": 2}"#);
    let server = Puppet::start(Some("hermes"), &[open, thought, answer]);
    let message = |request| server.choice(&request)["message"].take();
    let split = |reasoning| json!({"role": "assistant", "content": answer, "reasoning_content": reasoning});
    assert_eq!(message(server.saying(&[open, thought, answer], json!({}))), split("Let me see."));

    let opened =
        json!({"chat_template_kwargs": {"open_thought": true}, "response_format": {"type": "json_object"}});
    assert_eq!(message(server.saying(&[thought, answer], opened)), split("see."));
}
