//! What grammars allow and refuse.

use serde_json::{Value, json};
use tengen_output::{Error, Format, ReplyPlan, ReplySettings, ToolChoice, ToolSettings};

use crate::model::*;

fn plan(format: Format) -> Result<ReplyPlan, Error> {
    BYTE_LEVEL.planner.plan(ReplySettings { format: Some(format), ..ReplySettings::default() })
}

#[track_caller]
pub fn check_plan(plan: &ReplyPlan, allowed: &[&str], forbidden: &[&str]) {
    allowed.iter().for_each(|text| assert!(BYTE_LEVEL.allows(plan, text), "{text:?} is forbidden"));
    forbidden.iter().for_each(|text| assert!(!BYTE_LEVEL.allows(plan, text), "{text:?} is allowed"));
}

#[track_caller]
pub fn check(schema: Value, allowed: &[&str], forbidden: &[&str]) {
    check_plan(&plan(Format::Schema(schema)).unwrap(), allowed, forbidden);
}

#[track_caller]
fn check_refused(format: Format, expected: &str) {
    let error = plan(format).err().expect("it was accepted").to_string();
    assert!(error.contains(expected) && !error.contains('\n'), "{error}");
}

/// `schema` is that of the property `a`.
#[track_caller]
fn check_keyword(schema: Value, expected: &str) {
    let whole =
        json!({"type": "object", "properties": {"z": {"type": "string"}, "a": schema}, "required": ["a"]});
    check_refused(Format::Schema(whole), expected);
}

pub fn calling(
    model: &Model,
    source: &str,
    tools: &[Value],
    choice: ToolChoice,
    format: Option<Format>,
) -> Result<ReplyPlan, Error> {
    let chat = chat(source, tools, &ToolSettings { choice, parallel: true })?;
    model.planner.plan(ReplySettings { chat, format, ..ReplySettings::default() })
}

#[test]
fn properties_keep_their_order_and_whitespace_is_bounded() {
    let schema =
        json!({"properties": {"b": {"type": "integer"}, "a": {"type": "boolean"}}, "required": ["a", "b"]});
    check(
        schema,
        &[r#"{"b":1,"a":true}"#, r#"{"b": 1, "a": true}"#, "{\n  \"b\": 1,\n  \"a\": true\n}"],
        &[
            r#"{"a":true,"b":1}"#,
            r#"{"b":1,"a":true,"c":1}"#,
            r#"{"b":  1,"a":true}"#,
            "{\n\n\"b\":1,\"a\":true}",
            " {\"b\":1,\"a\":true}",
            "{\"b\":1,\"a\":true}\n",
            "1",
        ],
    );
    check_plan(
        &plan(Format::JsonObject).unwrap(),
        &["{}", r#"{"a": [{"b": null}]}"#],
        &["[]", "{", "\"a\"", "{\"a\":\"<|start|>\"}"],
    );
}

#[test]
fn objects_are_closed_only_to_what_no_part_of_the_schema_names() {
    let part = |name: &str| json!({"properties": {name: {"type": "integer"}}, "required": [name]});
    check(
        json!({"allOf": [part("a"), part("b")]}),
        &[r#"{"a":1,"b":2}"#],
        &[r#"{"a":1}"#, r#"{"a":1,"b":2,"c":3}"#],
    );
    let nested = |name: &str, inner: &str| json!({"properties": {name: part(inner)}});
    let open = r#"{"x":{"a":1,"b":2}}"#;
    check(json!({"allOf": [nested("x", "a"), nested("y", "b")]}), &[r#"{"x":{"a":1}}"#], &[open]);
    check(json!({"allOf": [nested("x", "a"), nested("x", "b")]}), &[open], &[]);
    check(json!({"properties": {"a": true}, "required": ["b"]}), &[r#"{"a":1,"b":[]}"#], &[r#"{"a":1}"#]);
    check(json!({"properties": {"a": true}, "additionalProperties": true}), &[r#"{"a":1,"b":2}"#], &[]);
    check(json!({"properties": {"a": {"type": "object"}}}), &[r#"{"a":{"b":2}}"#], &[]);
}

#[test]
fn references_may_recurse() {
    let tree = json!({"type": "object", "properties": {"kids": {"type": "array", "items": {"$ref": "#"}}}, "required": ["kids"]});
    check(tree, &[r#"{"kids":[{"kids":[]}]}"#], &[r#"{"kids":[{}]}"#]);
    let spelled = json!({"prefixItems": [{"$ref": "#/definitions/a~1b%20c"}, {"$ref": "#two"}], "items": false,
        "definitions": {"a/b c": {"const": 1}, "x": {"$anchor": "two", "const": 2}, "unused": {"not": {}}}});
    check(spelled, &["[1,2]"], &["[2,1]"]);
}

#[test]
fn one_of_is_enforced_where_its_branches_cannot_overlap() {
    let pet =
        |kind: &str| json!({"type": "object", "properties": {"kind": {"const": kind, "default": kind}}});
    let pets = json!({"oneOf": [{"$ref": "#/$defs/cat"}, {"$ref": "#/$defs/dog"}], "$defs": {"cat": pet("cat"), "dog": pet("dog")}});
    check(pets, &[r#"{"kind":"cat"}"#, r#"{"kind":"dog"}"#], &["{}"]);
    let only = |name: &str| json!({"type": "object", "properties": {name: true}, "required": [name]});
    check(
        json!({"oneOf": [only("a"), only("b"), {"type": "null"}]}),
        &[r#"{"b":1}"#, "null"],
        &[r#"{"a":1,"b":1}"#],
    );
    check_keyword(
        json!({"oneOf": [only("a"), {"type": "object", "properties": {"b": true}}]}),
        "`oneOf` at #/properties/a",
    );
    check_keyword(json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "`oneOf` at #/properties/a");
}

#[test]
fn unanchored_patterns_and_huge_bounds_are_accepted() {
    check(json!({"type": "string", "pattern": "b+"}), &[r#""abba""#], &[r#""aa""#]);
    check(json!({"type": "string", "maxLength": u64::MAX}), &[r#""abba""#], &[]);
    check(json!({"type": "string", "pattern": "\\d", "maxLength": 1_000_000}), &[r#""a1""#], &[r#""a""#]);
    check(
        json!({"type": "string", "pattern": "^[a-z]+$", "minLength": 2, "maxLength": 100_000}),
        &[r#""ab""#],
        &[r#""a""#],
    );
    check(json!({"type": "string", "minLength": 1_000_000}), &[], &[r#""a""#]);
    check(json!({"type": "array", "maxItems": i64::MAX}), &["[1,2]"], &[]);
    check(
        json!({"type": "integer", "minimum": i64::MIN, "maximum": u64::MAX}),
        &["-5", "123456789012345678"],
        &["1.5"],
    );
    check(json!({"type": "number", "minimum": -f64::MAX, "maximum": f64::MAX}), &["-5.25", "100"], &[]);
    check(json!({"type": "integer", "exclusiveMinimum": 0, "exclusiveMaximum": 1e30}), &["1"], &["0"]);
    check(
        json!({"type": "number", "minimum": -90.0, "maximum": 90.0, "multipleOf": 1e-5}),
        &["47.37"],
        &["91"],
    );
    let wide: serde_json::Map<_, _> =
        (0..1000).map(|index| (format!("p{index}"), json!({"type": "integer"}))).collect();
    check(json!({"properties": wide}), &[r#"{"p7":1,"p999":2}"#], &[]);
}

#[test]
fn schemas_that_would_compile_for_hours_are_refused() {
    let map =
        |count: usize, entry: &dyn Fn(usize) -> (String, Value)| Value::from_iter((0..count).map(entry));
    let tripling = map(40, &|level| {
        let next = json!({"$ref": format!("#/$defs/{}", level + 1), "type": "object"});
        (
            level.to_string(),
            if level == 39 { json!({}) } else { json!({"properties": {"a": next, "b": next, "c": next}}) },
        )
    });
    let wide =
        |part: usize| json!({"properties": map(900, &|index| (format!("{part}.{index}"), json!(true)))});
    for schema in [
        json!({"$ref": "#/$defs/0", "$defs": tripling}),
        json!({"allOf": vec![json!({"anyOf": [{"minimum": 1}, {"maximum": 9}]}); 2000]}),
        json!({"allOf": (0..9).map(wide).collect::<Value>()}),
        json!({"patternProperties": map(900, &|index| (format!("^{index}x*$"), json!(true)))}),
    ] {
        check_refused(Format::Schema(schema), "expands to more than 100000 nodes");
    }
    check_keyword(json!({"required": vec!["a"; 1001]}), "`required` at #/properties/a: has more than 1000");
    check_keyword(json!({"enum": [vec![0; 1001]]}), "`enum` at #/properties/a: has more than 1000");
}

#[test]
fn a_schema_cannot_change_how_it_is_compiled() {
    check(json!({"type": "array", "x-guidance": {"whitespace_pattern": "x"}}), &["[1]"], &["[x1]"]);
    check_keyword(json!({"not": {"const": 1}, "x-guidance": {"lenient": true}}), "`not`");
}

#[test]
fn refusals_name_the_keyword_and_its_place() {
    check_keyword(json!({"type": "array", "uniqueItems": true}), "`uniqueItems` at #/properties/a:");
    check_keyword(json!({"items": {"anyOf": [true, {"if": true}]}}), "`if` at #/properties/a/items/anyOf/1:");
    check_keyword(json!({"type": "str"}), "`type` at #/properties/a:");
    check_keyword(json!({"minLength": -1}), "`minLength` at #/properties/a:");
    check_keyword(json!({"enum": [9007199254740993u64]}), "`enum` at #/properties/a:");
    check_keyword(json!({"$ref": "http://127.0.0.1:9/a.json"}), "`$ref` at #/properties/a:");
    check_keyword(json!({"$ref": "#"}), "`$ref` to #:");
    check_keyword(json!("string"), "#/properties/a must be a schema");
    check_keyword(
        json!({"type": "string", "pattern": "(a"}),
        "`pattern` at #/properties/a: cannot be enforced: unclosed group",
    );
    check_keyword(json!({"type": "string", "pattern": "a(?=b)"}), "`pattern` at #/properties/a:");
    check_keyword(
        json!({"type": "integer", "minimum": 3, "maximum": 2}),
        "`minimum` with `maximum` at #/properties/a:",
    );
    let deep =
        json!({"items": {"$ref": "#/$defs/word"}, "$defs": {"word": {"type": "string", "pattern": "\\1"}}});
    check_refused(Format::Schema(deep), "`pattern` at #/$defs/word:");
    check_refused(Format::Schema(json!({"$ref": "#"})), "`$ref`");
    check_refused(Format::Schema(json!(false)), "cannot be enforced");
    check_refused(Format::Schema(json!({"anyOf": vec![json!({}); 10_001]})), "more than 10000");
}

#[test]
fn a_regex_matches_the_whole_answer() {
    let regex = |pattern: &str| plan(Format::Regex(pattern.into())).unwrap();
    check_plan(&regex(r"\d{2}/[a-c]+"), &["12/abc"], &["12/", "x12/a", "12/ad", "١٢/a"]);
    check_plan(&regex("^(yes|no)$"), &["yes"], &["", "yesno"]);
    check_plan(&regex("^a$|^b$"), &["a", "b"], &["ab"]);
    check_plan(&regex("a*"), &["", "aa"], &["b"]);
    check_plan(&regex("a{100000000}"), &[], &["aaa"]);
    for pattern in ["", "(a", "a\\", r"(a)\1", "[^\\s\\S]"] {
        check_refused(Format::Regex(pattern.into()), "regex");
    }
}

#[test]
fn a_stripped_space_is_no_part_of_the_answer() {
    for (format, answer) in [
        (Format::Regex(" a".into()), " a"),
        (Format::Regex("a".into()), "a"),
        (Format::Schema(json!({"const": 1})), "1"),
    ] {
        let plan = SENTENCEPIECE.plan(ReplySettings { format: Some(format), ..ReplySettings::default() });
        assert!(SENTENCEPIECE.allows(&plan, &format!(" {answer}")));
        (0..20).for_each(|seed| {
            assert_eq!(collect(stream(&plan, &SENTENCEPIECE.babble(&plan, seed))).text, answer)
        });
    }
}

#[test]
fn a_finished_grammar_allows_only_the_end_and_clones_are_independent() {
    let plan = plan(Format::Regex("ab|cd".into())).unwrap();
    let (mut first, mut second) = (plan.matcher().unwrap(), plan.matcher().unwrap());
    for id in [97, 98, EOS, EOS] {
        assert!(allowed(&first.mask().unwrap()).contains(&id));
        first.accept(id).unwrap();
    }
    assert_eq!(allowed(&first.mask().unwrap()), [EOS]);
    assert_eq!(allowed(&second.mask().unwrap()), [97, 99]);
}

#[test]
fn the_constraint_starts_after_the_thinking() {
    let thinking = |source, prompt| {
        let chat = chat(source, &[], &ToolSettings::default()).unwrap();
        let prompt = &BYTE_LEVEL.encode(prompt);
        BYTE_LEVEL.plan(ReplySettings {
            prompt,
            chat,
            format: Some(Format::JsonObject),
            ..ReplySettings::default()
        })
    };
    check_plan(
        &thinking("<think>", ""),
        &["{}", "<think>\nSo }\n</think>\n\n{}"],
        &["<think>So", "<think></think>So"],
    );
    check_plan(&thinking("<think>", "<think>\n"), &["So</think>{}"], &["{}", "</think></think>{}"]);
    check_plan(&thinking("<think>", "<think></think>"), &["{}"], &["<think></think>{}"]);
    check_plan(&thinking("", ""), &["{}"], &["<think></think>{}"]);
}

pub fn weather() -> Value {
    let properties = json!({
        "city": {"type": "string", "minLength": 1},
        "unit": {"$ref": "#/$defs/unit"},
        "days": {"type": "integer", "minimum": 1, "maximum": 7},
        "code": {"type": "string", "pattern": "^[0-9]{2}$"},
        "note": {"anyOf": [{"type": "string", "maxLength": 3}, {"type": "null"}]},
        "tags": {"type": "array", "items": {"type": "string"}},
    });
    let required = ["city", "unit", "days", "code", "note"];
    tool(
        "weather",
        json!({"type": "object", "properties": properties, "required": required, "$defs": {"unit": {"enum": ["C", "1"]}}}),
    )
}

pub fn fits_weather(arguments: &Value) -> bool {
    let length = |name: &str| arguments[name].as_str().map(|text| text.chars().count());
    let tags = arguments
        .get("tags")
        .map(|tags| tags.as_array().is_some_and(|tags| tags.iter().all(Value::is_string)));
    length("city") >= Some(1)
        && (arguments["unit"] == "C" || arguments["unit"] == "1")
        && arguments["days"].as_u64().is_some_and(|days| (1..=7).contains(&days))
        && length("code") == Some(2)
        && (arguments["note"].is_null() || length("note").is_some_and(|length| length <= 3))
        && tags != Some(false)
        && arguments.as_object().unwrap().len() == 5 + usize::from(tags.is_some())
}

#[test]
fn whatever_a_grammar_allows_reads_as_calls_that_fit() {
    let either = json!({"properties": {"a": {"const": 1}}, "anyOf": [{"required": ["a"]}]});
    let tools = [weather(), tool("now", Value::Null), tool("either", either)];
    for (model, source) in
        [&BYTE_LEVEL, &SENTENCEPIECE].into_iter().flat_map(|model| SYNTAXES.map(|source| (model, source)))
    {
        let plan = calling(model, source, &tools, ToolChoice::Required, None).unwrap();
        for seed in 0..u64::from(seeded().cases / 16) {
            let ids = model.babble(&plan, seed);
            let reply = collect(stream(&plan, &ids));
            assert!(reply.text.is_empty() && !reply.calls.is_empty(), "{reply:?}");
            for call in &reply.calls {
                let arguments: Value = serde_json::from_str(&call.arguments).unwrap();
                let fits = match call.name.as_str() {
                    "weather" => fits_weather(&arguments),
                    "now" => arguments == json!({}),
                    _ => arguments == json!({"a": 1}),
                };
                assert!(fits, "{call:?} from {:?}", model.planner.vocabulary().decode(&ids));
            }
        }
    }
}

#[test]
fn forced_calls_are_spelled_as_the_templates_spell_them() {
    let tools = [
        strict(tool("f", json!({"properties": {"a": {"type": "string"}, "b": {"type": "integer"}}}))),
        tool("g", Value::Null),
    ];
    let arguments = r#"{"a": "x", "b": 1}"#;
    for (source, call) in [
        (HERMES, format!("<tool_call>\n{{\"name\": \"f\", \"arguments\": {arguments}}}\n</tool_call>")),
        (LLAMA, format!("{{\"name\": \"f\", \"parameters\": {arguments}}}")),
        (MISTRAL_LIST, format!("[TOOL_CALLS] [{{\"name\": \"f\", \"arguments\": {arguments}}}]")),
        (MISTRAL_NAMED, format!("[TOOL_CALLS]f[CALL_ID]a1B2c3D4e[ARGS]{arguments}")),
        (QWEN_CODER, "<tool_call>\n<function=f>\n<parameter=a>\nx\n</parameter>\n<parameter=b>\n1\n</parameter>\n</function>\n</tool_call>".into()),
    ] {
        let named = |name: &str| calling(&BYTE_LEVEL, source, &tools, ToolChoice::Named(name.into()), None).unwrap();
        check_plan(&named("f"), &[&call], &["Hello", "", &call.repeat(2), &call.replace('1', "x")]);
        check_plan(&named("g"), &[], &[&call]);
        assert_eq!(BYTE_LEVEL.reply(&named("f"), &call).calls[0].arguments, arguments);

        let allowed = |name: &str| ToolChoice::Allowed { names: vec![name.into()], required: false };
        let free = |name| calling(&BYTE_LEVEL, source, &tools, allowed(name), None).unwrap();
        let after_text = if source == LLAMA { format!("Wait.<|python_tag|>{call}") } else { format!("Wait.\n{call}") };
        check_plan(&free("f"), &[&call, &after_text, "Hello <b>"], &[&call.replace('1', "x")]);
        check_plan(&free("g"), &["Hello"], &[&call, &after_text]);

        let either = calling(&BYTE_LEVEL, source, &tools, ToolChoice::Auto, Some(Format::JsonObject)).unwrap();
        let answer = r#"{"a": "<tool_call>[TOOL_CALLS]f{}"}"#;
        check_plan(&either, &[&call, answer], &["Hello"]);
        assert_eq!(BYTE_LEVEL.reply(&either, answer).text, answer);
    }
}
