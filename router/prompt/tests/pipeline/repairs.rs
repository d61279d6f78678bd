//! Past calls, reasoning and switches for templates that would lose, refuse or misplace them.

use std::fs;

use serde_json::{Value, json};
use tengen_prompt::{Conversation, MergeMessages, Prompt, PromptOptions, Prompter, ToolSettings};

use crate::{UNLIMITED, conversation, fixture, folder};

/// Added to the tokenizer. The first two are not marked special, and no template here writes them.
const MARKERS: [&str; 4] = ["<|tool_call_start|>", "<|constrain|>", "<|tool_call|>", "<｜tool▁sep｜>"];

fn load(template: &str, options: PromptOptions) -> Prompter {
    let mut tokenizer: Value =
        serde_json::from_slice(&fs::read(fixture("tiny-llama/tokenizer.json")).unwrap()).unwrap();
    let first = tokenizer["model"]["vocab"].as_object().unwrap().len();
    tokenizer["added_tokens"].as_array_mut().unwrap().extend(MARKERS.iter().enumerate().map(
        |(index, marker)| {
            json!({"id": first + index, "content": marker, "special": index > 1,
               "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        },
    ));
    let folder = folder("tiny-llama", &[]);
    fs::remove_file(folder.path().join("tokenizer.json")).unwrap();
    fs::write(folder.path().join("tokenizer.json"), tokenizer.to_string()).unwrap();
    let chat_template = Some(fixture(&format!("tool-templates/{template}.jinja")));
    Prompter::load(folder.path(), &PromptOptions { chat_template, ..options }, None).unwrap()
}

fn prompt(prompter: &Prompter, mut chat: Conversation) -> Prompt {
    prompter.renderer().plan_chat(&mut chat, &ToolSettings::default()).unwrap();
    prompter.chat(&chat, &[], UNLIMITED).unwrap()
}

/// `text` is the question, the tool's description and its result.
fn round_trip(text: &str) -> Conversation {
    let call = json!({"id": "a", "function": {"name": "f", "arguments": {"x": "é", "y": [true, null]}}});
    let messages = json!([
        {"role": "user", "content": text},
        {"role": "assistant", "content": "Wait.", "reasoning_content": "So.", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "a", "content": text},
    ]);
    let tools = vec![json!({"type": "function", "function": {"name": "f", "description": text}})];
    Conversation { tools, ..conversation(messages) }
}

#[test]
fn a_call_goes_back_in_the_models_own_markup() {
    let arguments = r#"{"x": "é", "y": [true, null]}"#;
    for (template, turn) in [
        (
            "lfm",
            r#"[assistant]Wait.<|tool_call_start|>[f(x="é", y=[True, None])]<|tool_call_end|>[tool]Go"#
                .into(),
        ),
        (
            "granite3",
            format!(r#"[assistant]Wait.<|tool_call|>[{{"name": "f", "arguments": {arguments}}}][tool]Go"#),
        ),
        (
            "deepseek",
            format!("[assistant]Wait.<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>f<｜tool▁sep｜>{arguments}"),
        ),
        ("ministral", format!("[assistant][THINK]So.[/THINK]Wait.[TOOL_CALLS]f[ARGS]{arguments}[tool]Go")),
        (
            "harmony",
            "<|channel|>analysis<|message|>So.\n\nWait.<|end|><|start|>assistant to=functions.f".into(),
        ),
        ("gemma", "<|channel>thought\nSo.\n\nWait.<channel|><|tool_call>call:f{".into()),
        ("glm", "[assistant]<think>So.</think>Wait.<tool_call>f<arg_key>x".into()),
    ] {
        let Prompt { text, omitted, .. } =
            prompt(&load(template, PromptOptions::default()), round_trip("Go"));
        assert!(text.contains(&turn) && text.matches("Go").count() == 3 && omitted == 0, "{text}");
    }
}

#[test]
fn only_the_servers_markup_becomes_control_tokens() {
    // Granite's template names its marker once itself, and DeepSeek's tools come with a sample call.
    for ((template, count), marker) in
        [("lfm", 1), ("harmony", 0), ("granite3", 2), ("deepseek", 2)].into_iter().zip(MARKERS)
    {
        let prompter = load(template, PromptOptions::default());
        let id = prompter.tokenizer().token_to_id(marker).unwrap();
        let Prompt { text, tokens, .. } = prompt(&prompter, round_trip(marker));
        assert_eq!(text.matches(marker).count(), count + 3, "{text}");
        assert_eq!(tokens.iter().filter(|token| **token == id).count(), count, "{text}");
    }
}

#[test]
fn nothing_is_repaired_for_an_operator_who_wants_messages_as_sent() {
    let exact = PromptOptions { merge_messages: MergeMessages::Never, ..PromptOptions::default() };
    let text = prompt(&load("gemma", exact), round_trip("Go")).text;
    assert!(text.ends_with("<tool_response|>Wait.<turn|>"), "{text}");
}

#[test]
fn a_wish_to_think_gets_the_name_and_the_value_that_the_template_knows() {
    for (template, wanted, effort, start) in [
        ("harmony", true, None, "<|start|>system<|message|>Effort: medium"),
        ("harmony", true, Some("max"), "<|start|>system<|message|>Effort: high"),
        ("harmony", false, None, "<|start|>system<|message|>Effort: low"),
        ("ministral", true, Some("minimal"), "high["),
        ("ministral", true, None, "high["),
        ("ministral", false, Some("none"), "none["),
        ("granite3", true, Some("low"), "Use <think>"),
        ("granite3", false, None, "[user]"),
    ] {
        let mut chat = crate::chat("u:Go");
        chat.kwargs.insert("enable_thinking".into(), wanted.into());
        chat.kwargs.extend(effort.map(|effort| ("reasoning_effort".into(), effort.into())));
        let text = prompt(&load(template, PromptOptions::default()), chat).text;
        assert!(text.starts_with(start), "{text}");
    }
}
