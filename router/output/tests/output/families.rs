//! The calls and reasoning of Gemma 4, LFM2, Granite 3, GLM, DeepSeek and Mistral, with their markers as
//! special tokens and as ordinary text.

use std::sync::LazyLock;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use tengen_output::{Format, ReplySettings, Stop, ToolChoice, ToolSettings};

use crate::calls::{calls, check_reading, json_value, offering_to};
use crate::grammars::{calling, fits_weather, weather};
use crate::model::*;

/// Stand-ins for template sources.
const GEMMA: &str = "<|tool_call><|channel>";
const LFM: &str = "<|tool_list_start|>";
const GRANITE: &str = "<|tool_call|><think><response>";
const GLM: &str = "<tool_call><arg_key><think>";
const DEEPSEEK_V3: &str = "<｜tool▁calls▁begin｜>```json";
const DEEPSEEK: &str = "<｜tool▁calls▁begin｜>";
const MINISTRAL: &str = "[TOOL_CALLS][ARGS][THINK]";
const FAMILIES: [&str; 7] = [GEMMA, LFM, GRANITE, GLM, DEEPSEEK_V3, DEEPSEEK, MINISTRAL];

const MARKERS: &[&str] = &[
    "<eos>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",
    "<|channel>",
    "<channel|>",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "<|tool_call|>",
    "<arg_key>",
    "</arg_key>",
    "<arg_value>",
    "</arg_value>",
    "<｜tool▁calls▁begin｜>",
    "<｜tool▁calls▁end｜>",
    "<｜tool▁call▁begin｜>",
    "<｜tool▁call▁end｜>",
    "<｜tool▁sep｜>",
    "[TOOL_CALLS]",
    "[ARGS]",
    "[THINK]",
    "[/THINK]",
    "<think>",
    "</think>",
];
static MARKED: LazyLock<Model> = LazyLock::new(|| byte_level(MARKERS));
static PLAIN: LazyLock<Model> = LazyLock::new(|| byte_level(&MARKERS[..1]));

#[track_caller]
fn check(source: &str, written: &str, reasoning: &str, text: &str, expected: &[(&str, &str)]) {
    check_reading([&MARKED, &PLAIN], source, written, (reasoning, text, expected));
}

#[track_caller]
fn check_text(source: &str, written: &str) {
    check(source, written, "", written, &[]);
}

fn gemma(value: &Value) -> String {
    match value {
        Value::String(text) => format!("<|\"|>{text}<|\"|>"),
        Value::Array(items) => format!("[{}]", items.iter().map(gemma).collect::<Vec<_>>().join(",")),
        Value::Object(fields) => {
            let key = |key: &String| {
                if key.starts_with(char::is_alphabetic) && !key.contains(['"', '}']) {
                    key.clone()
                } else {
                    gemma(&json!(key))
                }
            };
            let fields = fields.iter().map(|(name, value)| format!("{}:{}", key(name), gemma(value)));
            format!("{{{}}}", fields.collect::<Vec<_>>().join(","))
        }
        other => other.to_string(),
    }
}

/// Calls as the family's template writes them.
fn write(source: &str, calls: &[(&str, &Value)]) -> String {
    let one = |&(name, arguments): &(&str, &Value)| {
        let fields = arguments.as_object().unwrap().iter();
        match source {
            GEMMA => format!("<|tool_call>call:{name}{}<tool_call|>", gemma(arguments)),
            LFM => format!(
                "{name}({})",
                fields.map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join(", ")
            ),
            GRANITE => format!(r#"{{"name": "{name}", "arguments": {arguments}}}"#),
            GLM => {
                let text = |value: &Value| value.as_str().map_or(value.to_string(), String::from);
                let tags = fields.map(|(key, value)| {
                    format!("<arg_key>{key}</arg_key><arg_value>{}</arg_value>", text(value))
                });
                format!("<tool_call>{name}{}</tool_call>", tags.collect::<String>())
            }
            DEEPSEEK_V3 => format!(
                "<｜tool▁call▁begin｜>function<｜tool▁sep｜>{name}\n```json\n{arguments}\n```<｜tool▁call▁end｜>"
            ),
            DEEPSEEK => format!("<｜tool▁call▁begin｜>{name}<｜tool▁sep｜>{arguments}<｜tool▁call▁end｜>"),
            _ => format!("[TOOL_CALLS]{name}[ARGS]{arguments}"),
        }
    };
    let calls: Vec<String> = calls.iter().map(one).collect();
    match source {
        LFM => format!("<|tool_call_start|>[{}]<|tool_call_end|>", calls.join(", ")),
        GRANITE => format!("<|tool_call|>[{}]", calls.join(", ")),
        DEEPSEEK_V3 => format!("<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", calls.join("\n")),
        DEEPSEEK => format!("<｜tool▁calls▁begin｜>{}<｜tool▁calls▁end｜>", calls.concat()),
        _ => calls.concat(),
    }
}

const G: (&str, &str) = ("g.h", "{}");

#[test]
fn gemma_has_quotes_of_its_own() {
    let call =
        r#"<|tool_call>call:f{list:[1,-2.5e3,None,{a b:true}],text:<|"|>a "b"\n, }<|<|"|>}<tool_call|>"#;
    let read = ("f", r#"{"list": [1, -2.5e3, null, {"a b": true}], "text": "a \"b\"\\n, }<|"}"#);
    check(
        GEMMA,
        &format!("<|channel>thought\nSo.\n<channel|>Wait.{call}<|tool_call>call:g.h{{}}<tool_call|>"),
        "So.",
        "Wait.",
        &[read, G],
    );
    check(
        GEMMA,
        r#"<|tool_call>call:f{"text": "a", count: 1,}<tool_call|><|tool_response>"#,
        "",
        "",
        &[("f", r#"{"text": "a", "count": 1}"#)],
    );
    check(GEMMA, "<|tool_call>call:f{a[0]:{it's (b):1}}", "", "", &[("f", r#"{"a[0]": {"it's (b)": 1}}"#)]);
    check(GEMMA, "<|tool_call>oops<|tool_call>call:g.h{}", "", "<|tool_call>oops", &[G]);
    check_text(GEMMA, "<|tool_call>call:f{text:Oslo}<tool_call|>");
    check_text(GEMMA, "<|tool_call>call:f{text:<|\"|>cut o");
    check_text(GEMMA, "<|tool_call>call:other{}<tool_call|>");
}

#[test]
fn lfm_writes_python() {
    let check_value = |python: &str, json: &str| {
        let written = format!("<|tool_call_start|>[f(list = {python}), g.h(),]<|tool_call_end|>Done.");
        check(LFM, &written, "", "Done.", &[("f", &format!(r#"{{"list": {json}}}"#)), G]);
    };
    check_value(r#"['it\'s', "a)]", '', '''b'c''']"#, r#"["it's", "a)]", "", "b'c"]"#);
    check_value(r"'\n\x41\101\0é\U0001F980\ud83e\udd80\d'", r#""\nAA\u0000é🦀\ud83e\udd80\\d""#);
    check_value("(True, None, (1,), {'a': false,})", r#"[true, null, [1], {"a": false}]"#);
    check_value("'it's'", r#""it's""#);
    check_value("'print('a')'", r#""print('a')""#);
    check_value("'ls '*.rs' | sed 's/a/b/''", r#""ls '*.rs' | sed 's/a/b/'""#);
    check_value("'f(g('a'), 1)', page[size]='b'", r#""f(g('a'), 1)", "page[size]": "b""#);
    check_value("'x = ['a', 'b']',", r#""x = ['a', 'b']""#);
    check_value("'[f('a', b='c') for _ in d]'", r#""[f('a', b='c') for _ in d]""#);
    check_value("'it's sad :('", r#""it's sad :(""#);
    check_value("['a ', ' ']", r#"["a ", " "]"#);
    check_value("[+1_000, .5, -5., 1e-3]", "[1000, 0.5, -5.0, 1e-3]");
    check(
        LFM,
        r#"<|tool_call_start|>[{"name": "g.h", "arguments": {}}, {"name": "g.h"}]<|tool_call_end|>"#,
        "",
        "",
        &[G, G],
    );
    check(LFM, "<|tool_call_start|>[g.h(), other(a=1)]", "", ", other(a=1)]", &[G]);
    check(
        LFM,
        "<|tool_call_start|>[f(text='it's')]<|tool_call_end|>",
        "",
        "",
        &[("f", r#"{"text": "it's"}"#)],
    );
    let deep = format!("list={}{}", "[".repeat(100), "]".repeat(100));
    for arguments in [
        "'Oslo'",
        "text='a' list='b'",
        "text='a', 'b'",
        "text=Oslo",
        "count=1+1",
        "count=007",
        "count=(1)",
        "count=.",
        r"text='\xZ'",
        &deep,
    ] {
        check_text(LFM, &format!("<|tool_call_start|>[f({arguments})]<|tool_call_end|>"));
    }
}

#[test]
fn glm_values_take_the_types_of_their_schema() {
    let call = "<tool_call>f\n<arg_key>text</arg_key>\n<arg_value>\n42 </arg_value>\n<arg_key>count</arg_key>\n\
                <arg_value>42</arg_value>\n<arg_key>other</arg_key>\n<arg_value>\"a</arg_value>\n</tool_call>";
    let read = ("f", r#"{"text": "\n42 ", "count": 42, "other": "\"a"}"#);
    check(
        GLM,
        &format!("\n<think>So.</think>\nWait.\n{call}\n<tool_call>g.h\n</tool_call>"),
        "So.",
        "Wait.",
        &[read, G],
    );
    check_text(GLM, "Use <tool_call> tags.\n");
    check_text(GLM, "<tool_call>f<arg_key>text</arg_key>Oslo</tool_call>");
}

#[test]
fn deepseek_reads_both_of_its_forms() {
    for (source, form) in [(DEEPSEEK, DEEPSEEK_V3), (DEEPSEEK_V3, DEEPSEEK)] {
        let written = write(form, &[("g.h", &json!({})); 2]);
        check(source, &format!("<think>So.</think>Wait.{written}```sh"), "So.", "Wait.```sh", &[G, G]);
        check_text(source, &written.replace("{}", "{a}"));
    }
}

#[test]
fn each_family_has_its_own_reasoning() {
    check(MINISTRAL, "[THINK]So.[/THINK][TOOL_CALLS]g.h[ARGS]{}", "So.", "", &[G]);
    check(
        GRANITE,
        "<think>So.</think><response>\nA </response> b.\n</response>\n",
        "So.",
        "A </response> b.",
        &[],
    );
    check(GRANITE, "<think>So.</think><res", "So.", "<res", &[]);
    check_text(GRANITE, "<response>A</response>");
    let spoken = "Here is my thought process:";
    check(spoken, &format!("{spoken}\nSo.\n\nHere is my response:\nTwo"), "So.", "Two", &[]);

    let plan = |model: &Model, source, prompt| {
        let chat = chat(source, &[], &ToolSettings::default()).unwrap();
        model.plan(ReplySettings { prompt: &model.encode(prompt), chat, ..ReplySettings::default() })
    };
    assert_eq!(PLAIN.reply(&plan(&PLAIN, GEMMA, "<|channel>thought\n"), "So.<channel|>Two").reasoning, "So.");
    let closed = plan(&MARKED, GEMMA, "<|channel>thought\n<channel|>");
    assert_eq!(MARKED.reply(&closed, "<|channel>thought\n<channel|>Two").text, "Two");
    let mistral = byte_level(&["</s>", "[THINK]", "[/THINK]"]);
    assert_eq!(mistral.reply(&plan(&mistral, "", ""), "[THINK]So.[/THINK]Two").reasoning, "So.");
}

#[test]
fn gemmas_markers_stay_out_of_the_answer() {
    check(GEMMA, "<|channel>thousands<channel|>Two", "thousands", "Two", &[]);
    check(GEMMA, "<|channel>thou", "", "", &[]);
    let in_string = write(GEMMA, &[("f", &json!({"text": "<|channel>thought<channel|><channel|>"}))]);
    check(GEMMA, &in_string, "", "", &[("f", r#"{"text": "<|channel>thought<channel|><channel|>"}"#)]);
    for (written, reasoning, text) in [
        ("<channel|>One.<channel|>", "", "One."),
        ("<|channel><|channel>thought\nSo.<channel|>One.", "So.", "One."),
        ("<|channel><channel|>One.", "", "One."),
        ("One.<|channel>thought\nSo.\n<channel|> Two.<channel|>", "So.", "One. Two."),
        ("<|tool_call>call:g.h{}<tool_call|><|channel>thought\nSo.<channel|>", "So.", ""),
    ] {
        let reply = MARKED.reply(&offering_to(&MARKED, GEMMA, true), written);
        assert_eq!((&*reply.reasoning, &*reply.text), (reasoning, text), "{written}");
    }
    let spelled = "Write <|channel>thought or <channel|>.";
    assert_eq!(PLAIN.reply(&offering_to(&PLAIN, GEMMA, true), spelled).text, spelled);
}

#[test]
fn calls_count_inside_a_thought_only_if_they_end_the_reply() {
    for source in FAMILIES {
        let [open, close] = match source {
            GEMMA => ["<|channel>thought\n", "<channel|>"],
            MINISTRAL => ["[THINK]", "[/THINK]"],
            _ => ["<think>", "</think>"],
        };
        let call = write(source, &[("g.h", &json!({}))]);
        check(source, &format!("{open}So.\n{call}"), "So.", "", &[G]);
        check(source, &format!("{open}{call} No.{call}"), &format!("{call} No."), "", &[G]);
        check(source, &format!("{open}So.{call}\n{close}Two"), &format!("So.{call}"), "Two", &[]);
        let long = write(source, &[("f", &json!({"text": "§".repeat(600)}))]);
        let cut_off = &long[..long.rfind('§').unwrap()];
        for thought in [&format!("{call} No."), &call.replace("g.h", "other"), cut_off] {
            check(source, &format!("{open}{thought}"), thought, "", &[]);
        }
        check(source, &format!("{open}{cut_off}{close}Two"), cut_off, "Two", &[]);
    }
}

#[test]
fn the_line_break_after_glms_empty_thought_is_layout() {
    let (prompt, chat) =
        (MARKED.encode("<think></think>"), chat(GLM, &[], &ToolSettings::default()).unwrap());
    let plan = MARKED.plan(ReplySettings { prompt: &prompt, chat, ..ReplySettings::default() });
    assert_eq!(MARKED.reply(&plan, "\nTwo\n").text, "Two\n");
}

#[test]
fn a_format_or_a_forced_call_follows_the_reasoning() {
    let tools = [tool("g", Value::Null)];
    for (source, thought) in [
        (GEMMA, "<|channel>thought\nSo.<channel|>"),
        (GLM, "\n<think>So.</think>\n"),
        (MINISTRAL, "[THINK]So.[/THINK]"),
    ] {
        let call = write(source, &[("g", &json!({}))]);
        for (choice, answer) in [(ToolChoice::Required, call.as_str()), (ToolChoice::None, "{}")] {
            let plan = calling(&MARKED, source, &tools, choice, Some(Format::JsonObject)).unwrap();
            let written = format!("{thought}{answer}");
            assert!(MARKED.allows(&plan, &written) && MARKED.allows(&plan, answer), "{written}");
            assert!(!MARKED.allows(&plan, &format!("{thought}Two")));
            assert_eq!(MARKED.reply(&plan, &written).reasoning, "So.");
        }
    }
}

#[test]
fn forced_calls_are_spelled_as_the_templates_spell_them() {
    let sent =
        json!({"city": "Oslo", "unit": "C", "days": 3, "code": "42", "note": null, "tags": ["a", "b"]});
    let tools = [weather(), tool("now", Value::Null)];
    for (model, source) in
        [&MARKED, &PLAIN].into_iter().flat_map(|model| FAMILIES.map(|source| (model, source)))
    {
        let plan = |choice| calling(model, source, &tools, choice, None).unwrap();
        let (one, two) =
            (write(source, &[("weather", &sent)]), write(source, &[("weather", &sent), ("now", &json!({}))]));
        let (required, named) = (plan(ToolChoice::Required), plan(ToolChoice::Named("weather".into())));
        assert!(model.allows(&required, &two) && model.allows(&named, &one), "{two}");
        assert!(!model.allows(&named, &two) && !model.allows(&required, "Hello"), "{two}");
        assert!(!model.allows(&named, &one.replace('3', "8")), "{one}");
        let reply = model.reply(&named, &one);
        assert_eq!(
            (serde_json::from_str(&reply.calls[0].arguments).ok(), reply.stop),
            (Some(sent.clone()), Some(Stop::Call))
        );

        let cut_off = model.reply(&named, &one[..=one.find('3').unwrap()]);
        assert_eq!((cut_off.text.as_str(), cut_off.calls.len()), ("", 1), "{one}");

        let free = plan(ToolChoice::Allowed { names: vec!["weather".into()], required: false });
        assert!(model.allows(&free, &format!("Wait.{one}")) && model.allows(&free, "Hello <b>"), "{one}");
        assert!(!model.allows(&free, &two), "{two}");
    }
    for (source, written) in [
        (
            GEMMA,
            r#"<|tool_call>call:weather{city:<|"|>"<|"|>,code:<|"|>42<|"|>,days:3,note:null,unit:<|"|>1<|"|>}<tool_call|>"#,
        ),
        (
            LFM,
            r"<|tool_call_start|>[weather(city='\'', unit='C', days=3, code='42', note=None, tags=['a'])]<|tool_call_end|>",
        ),
        (GLM, "<tool_call>now\n</tool_call>\n<tool_call>now\n</tool_call>"),
    ] {
        let plan = calling(&MARKED, source, &tools, ToolChoice::Required, None).unwrap();
        assert!(MARKED.allows(&plan, written), "{written}");
    }
}

#[test]
fn a_grammar_takes_over_at_either_of_granites_openers() {
    let free = ToolChoice::Allowed { names: vec!["now".into()], required: false };
    for (choice, before) in [(free, "Wait."), (ToolChoice::Required, "")] {
        let plan = calling(&MARKED, GRANITE, &[tool("now", Value::Null)], choice, None).unwrap();
        let written = format!(r#"{before}<tool_call>[{{"name": "now", "arguments": {{}}}}]"#);
        assert!(MARKED.allows(&plan, &written) && !MARKED.allows(&plan, &written.replace("now", "then")));
        assert_eq!(calls(&MARKED.reply(&plan, &written)), [("now", "{}")]);
    }
}

#[test]
fn whatever_a_grammar_allows_reads_as_calls_that_fit() {
    let tree = json!({"type": "object", "properties": {
        "z": {"type": "array", "items": {"$ref": "#"}, "maxItems": 1},
        "a b": {"type": "array", "items": {"type": ["boolean", "null"]}, "minItems": 2, "maxItems": 3},
        "day": {"type": "string", "format": "date"},
        "inner": {"properties": {"k:": {"enum": ["it's", 1.5, "<|\"|>"]}}, "required": ["k:"]},
        "free": true,
    }, "required": ["a b"]});
    let fits_tree = |tree: &Value| {
        tree["a b"].as_array().is_some_and(|flags| (2..=3).contains(&flags.len()))
            && tree.get("day").is_none_or(|day| day.as_str().is_some_and(|day| day.len() == 10))
            && tree
                .get("inner")
                .is_none_or(|inner| [json!("it's"), json!(1.5), json!("<|\"|>")].contains(&inner["k:"]))
    };
    let counts = json!({"properties": {"a": {"const": 1}}, "additionalProperties": {"type": "integer"}});
    let either = json!({"properties": {"a": {"const": 1}}, "anyOf": [{"required": ["a"]}]});
    let tools = [
        weather(),
        tool("function", Value::Null),
        tool("tree", tree),
        tool("co(unts", counts),
        tool("either", either),
    ];
    for (model, source) in FAMILIES.map(|source| (&MARKED, source)) {
        let mut chat =
            chat(source, &tools, &ToolSettings { choice: ToolChoice::Required, parallel: true }).unwrap();
        chat.iter_mut().for_each(|chat| chat.thinks = false);
        let plan = model.plan(ReplySettings { chat, ..ReplySettings::default() });
        for seed in 0..u64::from(seeded().cases / 16) {
            let ids = model.babble(&plan, seed);
            let written: String = ids.iter().map(|id| model.planner.vocabulary().text(*id)).collect();
            let reply = collect(stream(&plan, &ids));
            assert!(reply.text.is_empty() && !reply.calls.is_empty(), "{reply:?} from {written:?}");
            for call in &reply.calls {
                let parsed = serde_json::from_str(&call.arguments);
                // JSON has no limit on exponents, and serde has.
                let is_huge = parsed.as_ref().is_err_and(|error| error.to_string().contains("out of range"));
                let fits = is_huge
                    || parsed.is_ok_and(|arguments: Value| match call.name.as_str() {
                        "weather" => fits_weather(&arguments),
                        "function" => arguments == json!({}),
                        "tree" => fits_tree(&arguments),
                        "either" => arguments == json!({"a": 1}),
                        _ => arguments.as_object().unwrap().values().all(Value::is_number),
                    });
                assert!(fits, "{call:?} from {written:?}");
            }
        }
    }
}

const NOISE: &[&str] = &[
    "<tool_call>",
    "</tool_call>",
    "call:",
    "f",
    "f(",
    "f{",
    "text",
    "=",
    ":",
    ",",
    "'",
    "\"",
    "\\",
    "\\u",
    "(",
    ")",
    "[",
    "]",
    "{",
    "}",
    "<",
    "<｜",
    "```",
    " ",
    "\n",
    "1",
    "None",
    "§",
    "§",
];

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_arguments_come_through_however_they_are_cut(source in select(&FAMILIES[..]), values in vec(json_value(), 1..3), marked: bool, seed: u64) {
        let model = if marked { &MARKED } else { &PLAIN };
        let sent: Vec<Value> = values.into_iter().map(|value| json!({"list": [value], "text": "1"})).collect();
        let written = write(source, &sent.iter().map(|arguments| ("f", arguments)).collect::<Vec<_>>());
        let reply = collect(stream(&offering_to(model, source, true), &model.encode_anyhow(&written, seed)));
        let read: Vec<Value> = reply.calls.iter().map(|call| serde_json::from_str(&call.arguments).unwrap()).collect();
        prop_assert_eq!((reply.text.as_str(), read), ("", sent));
    }

    #[test]
    fn hostile_thoughts_lose_nothing(source in select(&FAMILIES[..]), start in 0..90usize, noise in vec(select([&MARKERS[1..], NOISE, NOISE].concat()), 0..24)) {
        let open = match source { GEMMA => "<|channel>", MINISTRAL => "[THINK]", _ => "<think>" };
        let call = write(source, &[("f", &json!({"text": "§"}))]);
        let written = format!("{open}§{}{}", &call[..call.floor_char_boundary(start)], noise.concat());
        let reply = MARKED.reply(&offering_to(&MARKED, source, true), &written);
        prop_assert_eq!(format!("{reply:?}").matches('§').count(), written.matches('§').count(), "{:?}", reply);
    }

    #[test]
    fn hostile_text_reads_the_same_however_it_is_cut_and_loses_nothing(
        source in select(&FAMILIES[..]),
        start in 1..300usize,
        long: bool,
        noise in vec(select([&MARKERS[1..], NOISE, NOISE].concat()), 0..24),
        seed: u64,
    ) {
        let arguments = json!({"text": "§".repeat(if long { 600 } else { 1 }), "list": ["§", 1]});
        let call = write(source, &[("f", &arguments), ("g.h", &json!({}))]);
        let end = call.ceil_char_boundary(call.len() - start % call.len());
        let written = format!("{}{}", &call[..end], noise.concat());
        let reply = MARKED.reply(&offering_to(&MARKED, source, true), &written);
        // In mid-answer, Gemma's markers count only as special tokens.
        if source != GEMMA || !written.contains("channel") {
            prop_assert_eq!(&collect(stream(&offering_to(&PLAIN, source, true), &PLAIN.encode_anyhow(&written, seed))), &reply);
            prop_assert!(!reply.calls.is_empty() || reply.text == written, "{:?}", reply);
        }
        prop_assert_eq!(format!("{reply:?}").matches('§').count(), written.matches('§').count(), "{:?}", reply);
        for call in reply.calls.iter().filter(|call| call.arguments.len() < 1000) {
            prop_assert!(serde_json::from_str::<serde_json::Map<String, Value>>(&call.arguments).is_ok(), "{}", call.arguments);
        }
    }
}
