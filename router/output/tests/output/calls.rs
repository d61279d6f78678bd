//! Reading tool calls that no grammar vouches for.

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use tengen_output::{Event, Reply, ReplyPlan, ReplySettings, Stop, ToolSettings};

use crate::model::*;

fn offering(source: &str, parallel: bool) -> ReplyPlan {
    offering_to(&BYTE_LEVEL, source, parallel)
}

pub fn offering_to(model: &Model, source: &str, parallel: bool) -> ReplyPlan {
    let typed = json!({
        "properties": {
            "text": {"type": "string"},
            "count": {"type": "integer"},
            "flag": {"type": "boolean"},
            "list": {"type": "array"},
            "note": {"anyOf": [{"$ref": "#/$defs/note"}, {"type": "null"}]},
        },
        "$defs": {"note": {"type": "string"}},
    });
    let settings = ToolSettings { parallel, ..ToolSettings::default() };
    let chat = chat(source, &[tool("f", typed), tool("g.h", Value::Null)], &settings).unwrap();
    model.plan(ReplySettings { chat, ..ReplySettings::default() })
}

/// `expected` is the reasoning, the text and the calls that each model must find in `written`.
#[track_caller]
pub fn check_reading(
    models: [&Model; 2],
    source: &str,
    written: &str,
    expected: (&str, &str, &[(&str, &str)]),
) {
    for model in models {
        let reply = model.reply(&offering_to(model, source, true), written);
        assert_eq!((&*reply.reasoning, &*reply.text, &*calls(&reply)), expected);
    }
}

pub fn calls(reply: &Reply) -> Vec<(&str, &str)> {
    reply.calls.iter().map(|call| (call.name.as_str(), call.arguments.as_str())).collect()
}

#[track_caller]
fn check(source: &str, written: &str, text: &str, expected: &[(&str, &str)]) {
    let reply = BYTE_LEVEL.reply(&offering(source, true), written);
    assert_eq!((reply.text.as_str(), calls(&reply).as_slice()), (text, expected));
}

#[track_caller]
fn check_text(source: &str, written: &str) {
    check(source, written, written, &[]);
}

/// `parameters` stand between `<function=f>` and `</function>`.
#[track_caller]
fn check_tagged(parameters: &str, arguments: &str) {
    let written = format!("<tool_call>\n<function=f>\n{parameters}\n</function>\n</tool_call>");
    check(QWEN_CODER, &written, "", &[("f", arguments)]);
}

const F: (&str, &str) = ("f", r#"{"a": [1, "}"]}"#);
const G: (&str, &str) = ("g.h", "{}");

#[test]
fn hermes() {
    let f = r#"{"name": "f", "arguments": {"a": [1, "}"]}}"#;
    check(HERMES, &format!("<tool_call>\n{f}\n</tool_call>\n"), "", &[F]);
    check(
        HERMES,
        &format!("Wait.\n\n<tool_call>{f}</tool_call>\n<tool_call>{{\"name\":\"g.h\"}}</tool_call>\nDone."),
        "Wait.\nDone.",
        &[F, G],
    );
    check(HERMES, &format!("<think>a <tool_call>{f}</tool_call></think><tool_call>{f}"), "", &[F]);
    check(HERMES, &format!("<tool_call>[{f}, {f}]</tool_call>"), "", &[F, F]);
    check(HERMES, &format!("<tool_call><tool_call>{f}</tool_call>"), "<tool_call>", &[F]);
    check(HERMES, f, "", &[F]);
}

#[test]
fn slips_with_one_meaning_are_put_right() {
    check(HERMES, r#"<tool_call>{"arguments": {"a": [1, "}"]}, "id": 7, "name": "f"}"#, "", &[F]);
    check(HERMES, r#"<tool_call>{"name": "f", "arguments": "{\"a\": [1, \"}\"]}"}</tool_call>"#, "", &[F]);
    check(HERMES, "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": [1, \"}\"]}\n</tool_call>", "", &[F]);
    check(HERMES, r#"<tool_call>{"name": "g.h", "arguments": null}}</tool_call>"#, "", &[G]);
    check(
        HERMES,
        "<tool_call>{\"name\": \"f\", \"arguments\": {\"a\": \"x\ny\"}}",
        "",
        &[("f", r#"{"a": "x\ny"}"#)],
    );
}

#[test]
fn llama() {
    let f = r#"{"name": "f", "parameters": {"a": [1, "}"]}}"#;
    check(LLAMA, f, "", &[F]);
    check(
        LLAMA,
        &format!(r#"<|python_tag|>{f}; {{"type": "function", "name": "g.h", "parameters": {{}}}}"#),
        "",
        &[F, G],
    );
    check_text(LLAMA, r#"{"name": "Ada", "born": 1815}"#);
    check_text(LLAMA, &format!("Such as {f}"));
    check_text(LLAMA, "<|python_tag|>print(1)");
}

#[test]
fn mistral() {
    let list = r#"[{"name": "f", "arguments": {"a": [1, "}"]}, "id": "a1B2c3D4e"}, {"name": "g.h", "arguments": {}}]"#;
    check(MISTRAL_LIST, &format!("[TOOL_CALLS] {list}"), "", &[F, G]);
    check(MISTRAL_LIST, &format!("Wait.[TOOL_CALLS]{list}"), "Wait.", &[F, G]);
    check(
        MISTRAL_NAMED,
        r#"[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{"a": [1, "}"]}[TOOL_CALLS]g.h[ARGS]{}"#,
        "",
        &[F, G],
    );
    check(MISTRAL_NAMED, r#"[TOOL_CALLS]f{"a": [1, "}"]}"#, "", &[F]);
    check_text(MISTRAL_NAMED, "[1] [TOOL_CALLS]f[ARGS][]");
}

#[test]
fn qwen_coder_values_take_the_types_of_their_schema() {
    check_tagged(
        "<parameter=text>\n007\n</parameter>\n<parameter=count>\n7\n</parameter>",
        r#"{"text": "007", "count": 7}"#,
    );
    check_tagged("<parameter=text>\n  \"a\"\n\tb\n\n</parameter>", r#"{"text": "  \"a\"\n\tb\n"}"#);
    check_tagged(
        "<parameter=text>\ntrue\n</parameter><parameter=flag>True</parameter>",
        r#"{"text": "true", "flag": true}"#,
    );
    check_tagged("<parameter=list>\n[\"</parameter>\"]\n</parameter>", r#"{"list": ["</parameter>"]}"#);
    check_tagged("<parameter=note>\nNone\n</parameter>", r#"{"note": null}"#);
    check_tagged("<parameter=note>\n12\n</parameter>", r#"{"note": "12"}"#);
    check_tagged("<parameter=count>\nmany\n</parameter>", r#"{"count": "many"}"#);
    check_tagged("<parameter=count>\n1\n<parameter=text>\na", r#"{"count": 1, "text": "a"}"#);
    check(QWEN_CODER, "Wait.\n<function=g.h>\n</function>\n</tool_call>", "Wait.", &[G]);
}

#[test]
fn what_is_not_a_call_stays_text() {
    check_text(HERMES, "a < b, and <tool_ca");
    check_text(HERMES, "Use <tool_call> tags. \n");
    check_text(HERMES, "<tool_call>\n{\"name\": \"other\", \"arguments\": {}}\n</tool_call>");
    check_text(HERMES, "<tool_call>\n{\"name\": \"f\", \"arguments\": {'a': 1}}\n</tool_call>");
    check_text(HERMES, "<tool_call>\n{\"name\": \"f\", \"arguments\": [1]}\n</tool_call>");
    check_text(HERMES, "<tool_call>\n{\"name\": \"f\", \"city\": \"Oslo\"}\n</tool_call>");
    check_text(HERMES, "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"cut o");
    check_text(HERMES, "<tool_call>{}</tool_call>");
    check_text(QWEN_CODER, "<tool_call>\n<function=f>\n<parameter=text>\ncut o");
    check_text(QWEN_CODER, "<tool_call>\n<function=f>\ntext=1\n</function>");
}

#[test]
fn long_arguments_stream_and_are_kept_if_they_break() {
    let long = "x".repeat(1100);
    let written = format!("<tool_call>{{\"name\": \"f\", \"arguments\": {{\"a\": \"{long}\", oops}}");
    let events = stream(&offering(HERMES, true), &BYTE_LEVEL.encode(&written));
    assert!(events.iter().filter(|event| matches!(event, Event::Arguments { .. })).count() > 50);
    check(HERMES, &written, "oops}", &[("f", &format!("{{\"a\": \"{long}\", "))]);
}

#[test]
fn a_plain_answer_streams_token_by_token() {
    for source in SYNTAXES {
        let events = stream(&offering(source, true), &BYTE_LEVEL.encode("Hello END! the"));
        assert_eq!(events, ["Hel", "lo EN", "D!", " the"].map(|text| Event::Text(text.into())));
    }
}

#[test]
fn without_parallel_calls_the_reply_ends_with_the_first() {
    let reply =
        BYTE_LEVEL.reply(&offering(HERMES, false), &r#"<tool_call>{"name": "g.h"}</tool_call>"#.repeat(2));
    assert_eq!((calls(&reply), reply.stop.clone()), (vec![G], Some(Stop::Call)));
}

const HOSTILE: &[&str] = &[
    "<tool_call>",
    "</tool_call>",
    "<tool_",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[CALL_ID]",
    "<|python_tag|>",
    "<function=",
    "f>",
    "<function=f>",
    "</function>",
    "<parameter=text>",
    "<parameter=list>",
    "<parameter=",
    "</parameter>",
    "<think>",
    "</think>",
    r#"{"name": "f", "arguments": {"#,
    r#"{"name": "f""#,
    r#""name""#,
    r#""arguments""#,
    r#""id""#,
    r#""f""#,
    r#""k": ""#,
    "f",
    "{",
    "}",
    "}}",
    "[",
    "]",
    "\"",
    "\\",
    "\\u",
    ":",
    ",",
    ";",
    " ",
    "\n",
    "\n",
    "\u{a0}",
    "\0",
    "-0.5e",
    "1",
    "null",
    "天",
    "§",
    "§",
];

fn hostile() -> impl Strategy<Value = String> {
    let piece = prop_oneof![60 => select(HOSTILE).prop_map(String::from), 1 => Just("§".repeat(600))];
    vec(piece, 0..24).prop_map(|pieces| pieces.concat())
}

pub fn json_value() -> impl Strategy<Value = Value> {
    let text = vec(select(HOSTILE), 0..4).prop_map(|pieces| Value::from(pieces.concat()));
    let leaf = prop_oneof![
        any::<Option<bool>>().prop_map(Value::from),
        any::<i64>().prop_map(Value::from),
        (-1e30..1e30).prop_map(Value::from),
        text
    ];
    leaf.prop_recursive(3, 12, 3, |inner| {
        prop_oneof![
            vec(inner.clone(), 0..3).prop_map(Value::from),
            btree_map("[a\"}]{0,2}", inner, 0..3).prop_map(Value::from_iter)
        ]
    })
}

fn write(source: &str, arguments: &Value) -> String {
    match source {
        HERMES => format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments:#}}}\n</tool_call>\n"),
        LLAMA => format!("{{\"name\": \"f\", \"parameters\": {arguments}}}; "),
        MISTRAL_LIST => format!("[TOOL_CALLS][{{\"name\": \"f\", \"arguments\": {arguments}}}]"),
        MISTRAL_NAMED => format!("[TOOL_CALLS]f[ARGS]{arguments}"),
        _ => format!(
            "<tool_call>\n<function=f>\n<parameter=list>\n{}\n</parameter>\n</function>\n</tool_call>\n",
            arguments["list"]
        ),
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_arguments_come_through_however_they_are_cut(source in select(&SYNTAXES[..]), values in vec(json_value(), 1..3), seed: u64) {
        let sent: Vec<Value> = values.into_iter().map(|value| json!({"list": [value]})).collect();
        let written: String = sent.iter().map(|arguments| write(source, arguments)).collect();
        let reply = collect(stream(&offering(source, true), &BYTE_LEVEL.encode_anyhow(&written, seed)));
        let read: Vec<Value> = reply.calls.iter().map(|call| serde_json::from_str(&call.arguments).unwrap()).collect();
        prop_assert_eq!((reply.text.as_str(), read), ("", sent));
    }

    #[test]
    fn hostile_text_reads_the_same_however_it_is_cut_and_loses_nothing(source in select(&SYNTAXES[..]), start in 0..200usize, noise in hostile(), seed: u64) {
        let call = write(source, &json!({"list": ["§", 1]}));
        let written = format!("{}{noise}", &call[..call.floor_char_boundary(start % (call.len() + 8))]);
        let plan = offering(source, true);
        let reply = BYTE_LEVEL.reply(&plan, &written);
        prop_assert_eq!(&collect(stream(&plan, &BYTE_LEVEL.encode_anyhow(&written, seed))), &reply);

        if reply.calls.is_empty() && !written.trim_start().starts_with("<think>") {
            prop_assert_eq!(&reply.text, &written);
        }
        prop_assert_eq!(format!("{reply:?}").matches('§').count(), written.matches('§').count(), "{:?}", reply);
        for call in reply.calls.iter().filter(|call| call.arguments.len() < 1000) {
            let checked = serde_json::from_str::<serde_json::Map<String, Value>>(&call.arguments);
            prop_assert!(checked.is_ok(), "{}", call.arguments);
        }
    }
}
