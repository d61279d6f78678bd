//! Merging, system placement, continuing, and messages that a template leaves out.

use serde_json::json;
use tengen_prompt::MergeMessages::{self, Always, Never};
use tengen_prompt::SystemPlacement::{self, First, InPlace, LastUser};
use tengen_prompt::{Conversation, Dialect, PromptOptions, ToolCall, ToolSettings};

use crate::{PLAIN, UNLIMITED, assert_refused, chat, conversation, prompter, render};

const ALTERNATING: &str = "{% for m in messages %}{% if m.role != loop.cycle('user', 'assistant') %}\
    {{ raise_exception('Take turns') }}{% endif %}<{{ m.role }}>{{ m.content }};{% endfor %}";
const LEADING_SYSTEM_ONLY: &str = "{% for m in messages %}{% if loop.first or m.role in ['user', 'assistant'] %}\
    <{{ m.role }}>{{ m.content }};{% endif %}{% endfor %}";

fn flags(merge_messages: MergeMessages, system_placement: SystemPlacement) -> PromptOptions {
    PromptOptions { merge_messages, system_placement, ..PromptOptions::default() }
}

#[test]
fn each_setting_has_its_layout() {
    for (options, expected) in [
        (PromptOptions::default(), "<user>a;<system>X;<user>b;<user>c;<system>Y;"),
        (flags(Always, InPlace), "<user>a;<system>X;<user>b\n\nc;<system>Y;"),
        (flags(Never, First), "<system>X\n\nY;<user>a;<user>b;<user>c;"),
        (flags(Always, First), "<system>X\n\nY;<user>a\n\nb\n\nc;"),
        (flags(Never, LastUser), "<user>a;<user>b;<user>X\n\nY\n\nc;"),
        (flags(Always, LastUser), "<user>X\n\nY\n\na\n\nb\n\nc;"),
    ] {
        assert_eq!(render(&prompter(PLAIN, options), chat("u:a s:X u:b u:c s:Y")).unwrap(), expected);
    }
}

#[test]
fn ollama_merges_and_puts_system_text_first_but_never_joins_results() {
    let conversation = Conversation { dialect: Dialect::Ollama, ..chat("u:a s:X u:b t:1 t:2") };
    let rendered = render(&prompter(PLAIN, PromptOptions::default()), conversation);
    assert_eq!(rendered.unwrap(), "<system>X;<user>a\n\nb;<tool>1;<tool>2;");
}

#[test]
fn auto_moves_on_until_the_template_takes_everything() {
    for (template, script, expected) in [
        (ALTERNATING, "u:a u:b", "<user>a\n\nb;"),
        (ALTERNATING, "s:X u:a r:b u:c", "<user>a;<assistant>b;<user>X\n\nc;"),
        (ALTERNATING, "s:X", "<user>X;"),
        (LEADING_SYSTEM_ONLY, "u:a r:b s:X u:c", "<system>X;<user>a;<assistant>b;<user>c;"),
    ] {
        assert_eq!(render(&prompter(template, PromptOptions::default()), chat(script)).unwrap(), expected);
    }
    assert_refused(render(&prompter(ALTERNATING, flags(Never, InPlace)), chat("u:a u:b")), "Take turns");
}

#[test]
fn an_empty_turn_fills_a_gap_that_the_template_refuses() {
    let greeting = render(&prompter(ALTERNATING, PromptOptions::default()), chat("r:Hello u:a"));
    assert_eq!(greeting.unwrap(), "<user>;<assistant>Hello;<user>a;");

    // As in Mistral's, calls and results are no turns.
    let skipping = format!(
        "{{% for m in messages if m.role in ['user', 'assistant'] and not m.tool_calls %}}\
         {{% if m.role != loop.cycle('user', 'assistant') %}}{{{{ raise_exception('Take turns') }}}}{{% endif %}}\
         {{% endfor %}}{PLAIN}"
    );
    for (script, expected) in [
        ("s:X u:a r:b t:1 u:c", "<system>X;<user>a;<assistant>b;<tool>1;<assistant>;<user>c;"),
        ("s:X u:a r:b u:c", "<system>X;<user>a;<assistant>b;<assistant>;<user>c;"),
    ] {
        let mut history = chat(script);
        history.messages[2].tool_calls.push(ToolCall { name: "f".into(), ..ToolCall::default() });
        assert_eq!(
            render(&prompter(&skipping, PromptOptions::default()), history.clone()).unwrap(),
            expected
        );
        assert_refused(render(&prompter(&skipping, flags(Never, InPlace)), history), "Take turns");
    }
}

#[test]
fn system_text_stays_where_it_is_during_a_tool_loop() {
    let prompter = prompter(ALTERNATING, PromptOptions::default());
    let [earlier, later] = ["s:X u:a r:b t:1", "s:X u:a r:b t:1 r:c t:2"].map(|script| {
        let mut history = chat(script);
        prompter.renderer().plan_chat(&mut history, &ToolSettings::default()).unwrap();
        render(&prompter, history).unwrap()
    });
    assert!(earlier.starts_with("<user>X\n\na;") && later.starts_with(&earlier), "{later}");
}

#[test]
fn a_late_system_message_joins_a_user_turn_only_if_the_template_would_move_it() {
    for (template, expected) in [
        (PLAIN, "<system>X;<user>a;<system>Y;<assistant>b;<system>Z;<user>c;"),
        (LEADING_SYSTEM_ONLY, "<system>X;<user>a\n\nY;<assistant>b;<user>Z\n\nc;"),
    ] {
        let (prompter, mut history) =
            (prompter(template, PromptOptions::default()), chat("s:X u:a s:Y r:b s:Z u:c"));
        prompter.renderer().keep_system_messages_in_place(&mut history);
        assert_eq!(render(&prompter, history).unwrap(), expected);
    }
}

#[test]
fn a_dropped_message_is_refused_or_counted() {
    let automatic = prompter(LEADING_SYSTEM_ONLY, PromptOptions::default());
    assert_refused(
        render(&automatic, chat("u:a t:1")),
        "messages[1]: the chat template leaves out this tool result",
    );
    let pinned = prompter(LEADING_SYSTEM_ONLY, flags(Never, InPlace));
    let prompt = pinned.chat(&chat("u:a s:X u:b"), &[], UNLIMITED).unwrap();
    assert_eq!((prompt.text.as_str(), prompt.omitted), ("<user>a;<user>b;", 1));
}

#[test]
fn text_that_a_template_uses_up_is_not_dropped() {
    let template = "{% for m in messages %}<{{ m.content.replace('/quiet', '') }}>{% endfor %}";
    assert_eq!(render(&prompter(template, PromptOptions::default()), chat("s:/quiet u:a")).unwrap(), "<><a>");
}

#[test]
fn chunks_are_joined_for_a_template_that_reads_only_the_first() {
    let prompter =
        prompter("{% for m in messages %}{{ m.content[0].text }};{% endfor %}", PromptOptions::default());
    let chunks = json!([{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]);
    assert_eq!(render(&prompter, conversation(json!([{"role": "user", "content": chunks}]))).unwrap(), "ab;");
}

#[test]
fn every_field_reaches_the_template_and_survives_a_merge() {
    let call =
        |name| json!([{"id": name, "function": {"name": name, "arguments": "{\"b\": 47.0, \"a\": null}"}}]);
    let messages = json!([
        {"role": "User", "name": "ann", "content": "q", "mood": "calm", "audio": null},
        {"role": "assistant", "content": "r", "reasoning": "hm", "tool_calls": call("f")},
        {"role": "assistant", "content": null, "tool_calls": call("g")},
        {"role": "tool", "tool_call_id": "g", "content": [{"type": "text", "text": "1"}]},
    ]);
    let template = "{% for m in messages %}{{ [m.role, m.name, m.mood, m.reasoning_content, m.tool_call_id] | join }}\
        {{ ':' + m.content }}{% for c in m.tool_calls %} {{ c.id }}{{ c.function.arguments }}{% endfor %};{% endfor %}";
    assert_eq!(
        render(&prompter(template, flags(Always, InPlace)), conversation(messages)).unwrap(),
        "useranncalm:q;assistanthm:r f{'b': 47.0, 'a': None} g{'b': 47.0, 'a': None};toolg:1;"
    );
}

#[test]
fn a_whole_message_prints_with_its_fields_in_order() {
    let prompter = prompter("{{ messages | tojson }}", PromptOptions::default());
    let messages = json!([{"content": "a", "mood": 1, "refusal": null, "role": "user", "name": "b"}]);
    let expected = r#"[{"content": "a", "mood": 1, "role": "user", "name": "b"}]"#;
    assert_eq!(render(&prompter, conversation(messages)).unwrap(), expected);
}

#[test]
fn arguments_are_text_for_a_template_that_adds_them_to_text() {
    let template = "{% for m in messages %}{{ m.content + '' }}{% for c in m.tool_calls %}\
        {{ c.function.name + c.function.arguments }}{% endfor %}{% endfor %}";
    let messages =
        json!([{"role": "assistant", "tool_calls": [{"function": {"name": "f", "arguments": {"a": 1}}}]}]);
    assert_eq!(
        render(&prompter(template, PromptOptions::default()), conversation(messages)).unwrap(),
        "f{\"a\": 1}"
    );
}

#[test]
fn a_last_assistant_message_is_continued_unless_the_request_says_otherwise() {
    let template = format!("{PLAIN}{{{{ '<next>' if add_generation_prompt }}}}");
    let prompter = prompter(&template, PromptOptions::default());
    let with = |add_generation_prompt, continue_final_message| {
        render(&prompter, Conversation { add_generation_prompt, continue_final_message, ..chat("r:b") })
    };
    assert_eq!(with(None, None).unwrap(), "<assistant>b");
    assert_eq!(with(Some(false), Some(true)).unwrap(), "<assistant>b");
    assert_eq!(with(Some(false), None).unwrap(), "<assistant>b;");
    assert_eq!(with(Some(true), None).unwrap(), "<assistant>b;<next>");
    assert_eq!(with(None, Some(false)).unwrap(), "<assistant>b;<next>");
    assert_refused(with(Some(true), Some(true)), "choose one");
}

#[test]
fn tools_are_completed_only_for_a_template_that_fails_without_it() {
    let strict = "{% for t in tools %}{{ t.function.name + ':' + t.function.description }}\
        {% for name, p in t.function.parameters.properties.items() %}({{ name + ':' + p.description }})\
        {% endfor %};{% endfor %}";
    let lenient = "{{ tools[0].function | tojson }}";
    let properties = json!({"x": {"type": "string"}, "y": {"description": "Y"}});
    let tools = [
        json!({"name": "a"}),
        json!({"name": "b", "description": null, "parameters": {}}),
        json!({"name": "c", "description": "C", "parameters": {"properties": properties}}),
    ];
    let tools = tools.map(|function| json!({"type": "function", "function": function})).to_vec();
    let offer = |template: &str, merge_messages| {
        let options = PromptOptions { merge_messages, ..PromptOptions::default() };
        let prompter = prompter(&format!("{template}{PLAIN}"), options);
        render(&prompter, Conversation { tools: tools.clone(), ..chat("u:q") })
    };
    assert_eq!(offer(strict, MergeMessages::Auto).unwrap(), "a:;b:;c:C(x:)(y:Y);<user>q;");
    assert_eq!(offer(lenient, MergeMessages::Auto).unwrap(), r#"{"name": "a"}<user>q;"#);
    assert_refused(offer(strict, Never), "description");
}

#[test]
fn a_schema_that_a_template_fails_on_moves_into_the_description() {
    let template = "{% for name, p in tools[0].function.parameters.properties.items() %}\
        ({{ name + ':' + p.type + ':' + p.description + p.get('default', '') }}){% endfor %}";
    let properties = json!({
        "x": {"type": "string", "default": "d"},
        "y": {"type": "integer", "description": "Y.", "default": 1},
        "z": {"type": ["string", "null"]},
    });
    let tools = vec![json!({"function": {"name": "f", "parameters": {"properties": properties}}})];
    let prompter = prompter(&format!("{template}{PLAIN}"), PromptOptions::default());
    assert_eq!(
        render(&prompter, Conversation { tools, ..chat("u:q") }).unwrap(),
        concat!(
            r#"(x:string:d)(y:integer:Y. JSON Schema: {"type":"integer","default":1})"#,
            r#"(z:string:JSON Schema: {"type":["string","null"]})<user>q;"#
        )
    );
}
