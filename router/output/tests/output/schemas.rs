//! Schemas as generators emit them, and grammars that take nothing away from what they allow.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tengen_output::{Attempt, Effort, Format, ReplyOptions, ReplyPlan, ReplySettings, ToolChoice};

use crate::grammars::{calling, check, check_plan, weather};
use crate::model::*;

const GEMMA: &str = "<|tool_call>";
const GLM: &str = "<tool_call><arg_key>";

fn hermes(name: &str, arguments: &str) -> String {
    format!("<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {arguments}}}\n</tool_call>")
}

/// A call to `f` with these strings, in each kind of notation.
fn written(source: &str, arguments: &[(&str, &str)]) -> String {
    let each = |write: &dyn Fn(&str, &str) -> String, separator| {
        arguments.iter().map(|(key, value)| write(key, value)).collect::<Vec<_>>().join(separator)
    };
    let json = format!("{{{}}}", each(&|key, value| format!("{key:?}: {value:?}"), ", "));
    match source {
        HERMES => hermes("f", &json),
        LLAMA => format!("{{\"name\": \"f\", \"parameters\": {json}}}"),
        MISTRAL_NAMED => format!("[TOOL_CALLS]f[ARGS]{json}"),
        QWEN_CODER => {
            let tagged = each(&|key, value| format!("<parameter={key}>\n{value}\n</parameter>\n"), "");
            format!("<tool_call>\n<function=f>\n{tagged}</function>\n</tool_call>")
        }
        GLM => {
            let tagged =
                each(&|key, value| format!("<arg_key>{key}</arg_key>\n<arg_value>{value}</arg_value>\n"), "");
            format!("<tool_call>f\n{tagged}</tool_call>")
        }
        GEMMA => format!(
            "<|tool_call>call:f{{{}}}<tool_call|>",
            each(&|key, value| format!("{key}:<|\"|>{value}<|\"|>"), ",")
        ),
        _ => format!(
            "<|tool_call_start|>[f({})]<|tool_call_end|>",
            each(&|key, value| format!("{key}={value:?}"), ", ")
        ),
    }
}

const NOTATIONS: [&str; 7] = [HERMES, LLAMA, MISTRAL_NAMED, QWEN_CODER, GLM, GEMMA, "<|tool_list_start|>"];

/// The grammar allows the call, and it reads back whole.
#[track_caller]
fn check_call(plan: &ReplyPlan, source: &str, arguments: &[(&str, &str)]) {
    let text = written(source, arguments);
    if plan.matcher().is_some() {
        check_plan(plan, &[&text], &[]);
    }
    for seed in 0..4 {
        let reply = collect(stream(plan, &BYTE_LEVEL.encode_anyhow(&text, seed)));
        let read: Vec<Value> =
            reply.calls.iter().map(|call| serde_json::from_str(&call.arguments).unwrap()).collect();
        assert_eq!((read, &*reply.text), (vec![arguments.iter().copied().collect()], ""), "{text}");
    }
}

fn strings(names: &[&str], required: &[&str]) -> Value {
    let properties: Value = names.iter().map(|name| (*name, json!({"type": "string"}))).collect();
    json!({"type": "object", "properties": properties, "required": required})
}

fn forcing(source: &str, parameters: Value) -> ReplyPlan {
    calling(&BYTE_LEVEL, source, &[tool("f", parameters)], ToolChoice::Required, None).unwrap()
}

fn lenient(schema: Value) -> Result<ReplyPlan, String> {
    let mut options = ReplyOptions::default();
    options.lenient_format = true;
    let attempt = Attempt::new(Effort::Full(Duration::MAX), [0; 32], Arc::default());
    let settings = ReplySettings { format: Some(Format::Schema(schema)), ..ReplySettings::default() };
    BYTE_LEVEL
        .planner
        .session(attempt)
        .with_options(options)
        .plan(&settings)
        .map_err(|error| error.to_string())
}

fn unenforced(plan: &ReplyPlan) -> Vec<String> {
    plan.unenforced().iter().map(|left| format!("{} {}", left.keyword, left.place)).collect()
}

#[test]
fn optional_properties_come_in_any_order_once() {
    for source in NOTATIONS {
        let plan = forcing(source, strings(&["a", "b", "c", "d"], &["b", "d"]));
        check_call(&plan, source, &[("c", "3"), ("b", "2"), ("d", "4"), ("a", "1")]);
        check_call(&plan, source, &[("b", "2"), ("d", "4")]);
        for keys in [&["b", "c"][..], &["b", "d", "a", "a"], &["b", "d", "e"], &[]] {
            let arguments: Vec<_> = keys.iter().map(|key| (*key, "x")).collect();
            check_plan(&plan, &[], &[&written(source, &arguments)]);
        }
    }
    let inner =
        json!({"anyOf": [{"type": "array", "items": {"$ref": "#"}}, {"type": "object"}, {"type": "null"}]});
    check(
        json!({"properties": {"a": {"type": ["integer", "null"]}, "b": inner}, "additionalProperties": {"type": "boolean"}}),
        &[
            "{}",
            r#"{"b": [{"b": null, "a": 1}, { }], "x": true, "a": null}"#,
            "{\n  \"b\": { \"y\": 1 },\n  \"a\": 1\n}",
        ],
        &[
            r#"{"a": true}"#,
            r#"{"x": 1}"#,
            r#"{"a": 1,}"#,
            r#"{"a": None}"#,
            r#"{"a":  1}"#,
            r#"{"a": 1, "a": 1}"#,
        ],
    );
}

#[test]
fn a_tool_that_is_not_strict_is_not_narrowed_by_one_that_is() {
    let tools = [strict(weather()), tool("f", strings(&["a", "b", "c"], &["a", "b"]))];
    for source in NOTATIONS {
        let plan = calling(&BYTE_LEVEL, source, &tools, ToolChoice::Auto, None).unwrap();
        assert!(plan.matcher().is_some());
        check_call(&plan, source, &[("c", "12"), ("b", "true"), ("other", "x")]);
    }
}

#[test]
fn a_value_between_tags_may_hold_them() {
    let example = |source| written(source, &[("b", "1"), ("x", "2")]);
    let tools = [tool("f", strings(&["a", "b"], &[]))];
    for (source, value, under_grammar) in [
        (QWEN_CODER, "<function>\n  f\n</function>\nmore".into(), true),
        (QWEN_CODER, "<function>\n  f\n</function>".into(), true),
        (QWEN_CODER, "<list>\n  <parameter>x</parameter>\n</list>\n</tool_call>".into(), true),
        (QWEN_CODER, "a\n</parameter>\nb\n<parameter=x>\nc".into(), true),
        (QWEN_CODER, "Start with <function=name>.".into(), true),
        (QWEN_CODER, "\n</parameter>".into(), true),
        (
            QWEN_CODER,
            "<cfg>\n<parameter>\n1\n</parameter>\n<parameter>\n2\n</parameter>\n</cfg>".into(),
            true,
        ),
        (QWEN_CODER, "a\n</function>\n<function=g>\nb".into(), true),
        (QWEN_CODER, "<parameter=x>\n1\n</parameter>\n<parameter=y>\n2\n</parameter>".into(), false),
        (QWEN_CODER, "End with\n</parameter>\n</function>\n</tool_call>\nand stop.".into(), false),
        (QWEN_CODER, format!("Such as:\n{0}\n{0}\nor so", example(QWEN_CODER)), false),
        (QWEN_CODER, example(QWEN_CODER), false),
        (GLM, "Close it with </arg_value> and </tool_call>.".into(), true),
        (GLM, "<a><arg_value>1</arg_value></a></arg_value>".into(), true),
        (GLM, format!("Such as {} or so", example(GLM)), false),
    ] {
        let value: String = value;
        for choice in
            [Some(ToolChoice::Auto), under_grammar.then_some(ToolChoice::Required)].into_iter().flatten()
        {
            let plan = calling(&BYTE_LEVEL, source, &tools, choice, None).unwrap();
            check_call(&plan, source, &[("a", &value)]);
            check_call(&plan, source, &[("a", &value), ("b", "last")]);
        }
    }
}

#[test]
fn text_after_a_tagged_call_is_no_part_of_it() {
    for source in [QWEN_CODER, GLM] {
        let plan =
            calling(&BYTE_LEVEL, source, &[tool("f", strings(&["a"], &[]))], ToolChoice::Auto, None).unwrap();
        for value in ["x".into(), "x".repeat(2000)] {
            let call = written(source, &[("a", &value)]);
            let reply = BYTE_LEVEL.reply(&plan, &format!("{call}\nAnd\n{call}\nDone."));
            let arguments = format!(r#"{{"a": "{value}"}}"#);
            assert!(
                reply.calls.len() == 2 && reply.calls.iter().all(|call| call.arguments == arguments),
                "{reply:?}"
            );
            assert_eq!(reply.text, "And\nDone.");
        }
    }
}

#[test]
fn a_parameter_has_its_type_wherever_the_schema_gives_it() {
    let named = strings(&["a"], &["a"]);
    for parameters in [
        json!({"$ref": "#/$defs/arguments", "$defs": {"arguments": named}}),
        json!({"allOf": [{"$ref": "#/definitions/a"}, {"properties": {"a": {"maxLength": 9}}}], "definitions": {"a": named}}),
        json!({"anyOf": [strings(&["b"], &["b"]), named]}),
        json!({"type": "object", "additionalProperties": {"type": "string"}}),
        json!({"patternProperties": {"^a": {"type": "string"}}, "additionalProperties": false}),
        json!({"properties": {"a": {"anyOf": [{"not": {}}, {"type": "string"}]}}}),
    ] {
        let plan =
            calling(&BYTE_LEVEL, QWEN_CODER, &[tool("f", parameters)], ToolChoice::Auto, None).unwrap();
        check_call(&plan, QWEN_CODER, &[("a", "12345")]);
    }
    for source in NOTATIONS {
        let plan = forcing(source, json!({"$ref": "#/$defs/arguments", "$defs": {"arguments": named}}));
        check_call(&plan, source, &[("a", "12345")]);
    }
}

#[test]
fn an_object_that_lists_no_properties_takes_any() {
    let any = hermes("f", r#"{"body": {"id": 7}}"#);
    for body in [
        json!({"type": "object"}),
        json!({"anyOf": [{"type": "object", "properties": {}}, {"type": "null"}]}),
        json!({"type": "object", "required": ["id"]}),
        json!({}),
    ] {
        check_plan(&forcing(HERMES, json!({"properties": {"body": body}})), &[&any], &[]);
    }
    check_plan(&forcing(HERMES, json!({"type": "object"})), &[&any], &[]);
    for nothing in [Value::Null, json!({}), json!({"type": "object", "properties": {}, "required": []})] {
        check_plan(&forcing(HERMES, nothing), &[&hermes("f", "{}")], &[&any]);
    }
}

#[test]
fn a_number_with_bounds_may_have_an_exponent() {
    let positive = json!({"type": "number", "exclusiveMinimum": 0});
    check(positive.clone(), &["1e-7", "6.02E+23", "1e-07", "1", "0.5"], &["0", "-1e-7", "0e1", "1e-400"]);
    check(
        json!({"anyOf": [{"type": "number", "minimum": -1, "exclusiveMaximum": 1e-3}, {"type": "null"}]}),
        &["-9.5e-1", "9.9e-4", "null", "0"],
        &["1e-3", "-1.1e0"],
    );
    let parameters = json!({"properties": {"a": positive, "b": {"type": "integer"}}, "required": ["a", "b"]});
    for source in NOTATIONS {
        let call = written(source, &[("a", "1e-7"), ("b", "2")]);
        let call = ["1e-7", "2"].iter().fold(call, |call, number| {
            call.replace(&format!("<|\"|>{number}<|\"|>"), number).replace(&format!("\"{number}\""), number)
        });
        check_plan(&forcing(source, parameters.clone()), &[&call], &[&call.replace("1e", "-1e")]);
    }
}

#[test]
fn a_schema_that_contradicts_itself_as_generators_do_is_served() {
    let closed = |name: &str| with_no_others(strings(&[name], &[name]));
    for (schema, answer, left_out) in [
        (
            json!({"allOf": [closed("a"), closed("b")]}),
            r#"{"a": "x", "b": "y"}"#,
            &["additionalProperties #/allOf/0", "additionalProperties #/allOf/1"][..],
        ),
        (
            json!({"type": "string", "format": "time", "pattern": "^\\d\\d:\\d\\d$"}),
            r#""10:00""#,
            &["format #"],
        ),
        (json!({"type": "number", "minimum": 5e-324}), "1", &["minimum #"]),
    ] {
        let plan = lenient(schema.clone()).unwrap();
        check_plan(&plan, &[answer], &["null"]);
        assert_eq!(unenforced(&plan), left_out);
        let tools = [strict(tool("f", json!({"properties": {"v": schema}, "required": ["v"]})))];
        let error = calling(&BYTE_LEVEL, HERMES, &tools, ToolChoice::Auto, None).err().unwrap().to_string();
        assert!(!error.contains("Regex"), "{error}");
    }
}

fn with_no_others(mut object: Value) -> Value {
    object["additionalProperties"] = false.into();
    object
}

#[test]
fn a_string_may_escape_any_character() {
    check(json!({"type": "string", "maxLength": 2}), &[r#""\u00e9\ud83d\ude00""#], &[r#""\ud83d""#]);
}

#[test]
fn what_generators_emit_is_enforced() {
    check(json!({"anyOf": [{"not": {}}, {"type": "integer"}]}), &["7"], &["null"]);
    check(
        json!({"properties": {"a": {"not": {}}, "b": true, "c": true}}),
        &[r#"{"c":1,"b":1}"#],
        &[r#"{"a":1}"#],
    );
    check(json!({"type": "string", "nullable": true}), &["null", r#""x""#], &["1"]);
    for keyword in ["items", "prefixItems"] {
        check(json!({"type": "array", keyword: [], "maxItems": 0}), &["[]"], &["[1]"]);
    }
    check(json!({"properties": {"a": true}, "unevaluatedProperties": true}), &[r#"{"b": 1}"#], &["1"]);
    check(json!({"type": "string", "format": "json"}), &[r#""x""#], &["1"]);
    check(json!({"type": "string", "format": "uri-reference"}), &[r#""../x""#], &[]);
    let by_colour = json!({"type": "object", "additionalProperties": {"type": "integer"},
        "propertyNames": {"$ref": "#/$defs/Colour"}, "$defs": {"Colour": {"enum": ["red", "blue"], "type": "string"}}});
    check(by_colour, &["{}", r#"{"blue": 1, "red": 2}"#], &[r#"{"green": 1}"#, r#"{"red": "1"}"#]);
}

#[test]
fn a_pattern_whose_names_are_all_taken_offers_no_more() {
    for pattern in ["^n$", "^(n|m)$", "^[nm]$"] {
        let schema = json!({"type": "object", "properties": {"n": {"type": "integer"}, "m": true}, "required": ["n", "m"],
            "additionalProperties": false, "patternProperties": {pattern: {"minimum": 1, "type": "integer"}}});
        check(schema, &[r#"{"n":1,"m":1}"#], &[r#"{"n":0,"m":1}"#, r#"{"n":1,"m":1,"x":1}"#]);
    }
}

#[test]
fn dates_and_times_exist() {
    let quoted =
        |texts: &[&str], time: &str| texts.iter().map(|text| format!("\"{text}{time}\"")).collect::<Vec<_>>();
    for (schema, time) in [
        (json!({"type": "string", "format": "date"}), ""),
        (json!({"type": "string", "format": "date", "pattern": "^[0-2]"}), ""),
        (json!({"type": "string", "format": "date-time"}), "T23:59:59.5Z"),
    ] {
        let real = quoted(&["2024-02-29", "2000-02-29", "2023-02-28", "0001-12-31"], time);
        let unreal = quoted(&["2023-02-29", "1900-02-29", "2024-02-30", "2023-04-31", "0000-01-01"], time);
        check(
            schema,
            &Vec::from_iter(real.iter().map(String::as_str)),
            &Vec::from_iter(unreal.iter().map(String::as_str)),
        );
    }
    check(json!({"format": "time", "type": "string"}), &[r#""12:00:59Z""#], &[r#""12:00:60Z""#]);
}

#[test]
fn without_strict_only_the_keyword_that_cannot_be_enforced_is_left_out() {
    let optional =
        json!({"type": "object", "properties": {"x": true, "y": true, "z": true}, "minProperties": 2});
    let affixed = json!({"type": "string", "minLength": 40, "maxLength": 80,
        "allOf": [{"pattern": "^a.*"}, {"pattern": ".*b$"}, {"pattern": "c"}]});
    for (schema, keyword, allowed) in [
        (
            json!({"type": "array", "items": {"type": "string"}, "uniqueItems": true}),
            "uniqueItems",
            r#"["x", "x"]"#,
        ),
        (json!({"type": "string", "pattern": "^(?!\\.)\\w+$"}), "pattern", r#"".""#),
        (json!({"type": "string", "pattern": "\\bx\\b"}), "pattern", r#""y""#),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "oneOf", "1"),
        (json!({"type": "object", "propertyNames": {"minLength": 2}}), "propertyNames", r#"{"x": 1}"#),
        (
            json!({"type": "object", "patternProperties": {"a": true, "b": true}}),
            "patternProperties",
            r#"{"ab": 1}"#,
        ),
        (json!({"type": "string", "required": true}), "required", r#""""#),
        (optional, "minProperties", "{}"),
        (affixed, "minLength", r#""acb""#),
    ] {
        let whole = json!({"properties": {"a/b": schema, "n": {"enum": [1]}}, "required": ["a/b", "n"]});
        let answer = |n| format!(r#"{{"a/b": {allowed}, "n": {n}}}"#);
        let expected = [format!("{keyword} #/properties/a~1b")];
        let plan = lenient(whole.clone()).unwrap();
        check_plan(&plan, &[&answer(1)], &[&answer(2)]);
        assert_eq!(unenforced(&plan), expected);
        let plan = forcing(HERMES, whole.clone());
        check_plan(&plan, &[&hermes("f", &answer(1))], &[&hermes("f", &answer(2))]);
        assert_eq!(
            (unenforced(&plan), plan.unenforced()[0].function.as_deref()),
            (expected.into(), Some("f"))
        );

        for choice in [ToolChoice::Auto, ToolChoice::Required] {
            let tools = [weather(), strict(tool("f", whole.clone()))];
            let error = calling(&BYTE_LEVEL, HERMES, &tools, choice, None).err().unwrap().to_string();
            assert!(
                error.starts_with("tools[1].function.parameters: ") && error.contains(keyword),
                "{error}"
            );
            assert!(!error.contains("Regex"), "{error}");
        }
    }
}

#[test]
fn several_keywords_may_be_left_out_but_a_wrong_schema_is_refused() {
    let word = json!({"type": "string", "pattern": "\\bx"});
    let plan =
        lenient(json!({"properties": {"a": {"$ref": "#/$defs/word"}, "b": word}, "$defs": {"word": word}}));
    assert_eq!(unenforced(&plan.unwrap()), ["pattern #/$defs/word", "pattern #/properties/b"]);
    let dangling = json!({"properties": {"a": {"$ref": "#/$defs/gone"}}});
    assert_eq!(unenforced(&forcing(HERMES, dangling.clone())), ["$ref #/properties/a"]);
    for (schema, keyword) in [
        (dangling, "`$ref`"),
        (json!({"type": "str"}), "`type`"),
        (json!({"type": "string", "pattern": "(a"}), "`pattern`"),
        (json!({"type": "integer", "minimum": 3, "maximum": 4, "multipleOf": 5}), "`multipleOf`"),
    ] {
        assert!(lenient(schema).is_err_and(|error| error.contains(keyword)), "{keyword}");
    }
}
