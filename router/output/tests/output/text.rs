//! Tokens to text, stop strings and reasoning.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::json;
use tengen_output::{Detokenizer, Event, ReplyPlan, ReplySettings, Stop, Template, ToolSettings, plan_chat};
use tengen_prompt::{Conversation, Message, Role};

use crate::model::*;

fn detokenize(model: &Model, prompt: &[u32], ids: &[u32]) -> String {
    let mut detokenizer = Detokenizer::new(model.planner.vocabulary().clone(), prompt);
    let mut text = String::new();
    ids.iter().for_each(|id| detokenizer.push(*id, &mut text));
    detokenizer.finish(&mut text);
    text
}

fn stopping(stops: &[&str], keep_stop: bool) -> ReplyPlan {
    let stops = stops.iter().map(|stop| stop.to_string()).collect();
    BYTE_LEVEL.plan(ReplySettings { stops, keep_stop, ..ReplySettings::default() })
}

#[track_caller]
fn check_stop(text: &str, stops: &[&str], expected: &str, stop: Option<&str>) {
    let reply = BYTE_LEVEL.reply(&stopping(stops, false), text);
    assert_eq!((reply.text.as_str(), reply.stop), (expected, stop.map(|stop| Stop::String(stop.into()))));
}

/// The plan for a chat whose prompt ends in `prompt`, and which may end with a message to continue.
fn chatting(model: &Model, prompt: &str, continued: Option<&str>) -> ReplyPlan {
    let messages = [Message::new(Role::User, "Hi")]
        .into_iter()
        .chain(continued.map(|text| Message::new(Role::Assistant, text)));
    let template = Template { source: "", render: &|_| None, exact: false };
    let chat = plan_chat(&mut Conversation::new(messages.collect()), &ToolSettings::default(), template).ok();
    model.plan(ReplySettings { prompt: &model.encode(prompt), chat, ..ReplySettings::default() })
}

#[track_caller]
fn check_thought(prompt: &str, continued: Option<&str>, written: &str, reasoning: &str, text: &str) {
    let reply = BYTE_LEVEL.reply(&chatting(&BYTE_LEVEL, prompt, continued), written);
    assert_eq!((reply.reasoning.as_str(), reply.text.as_str()), (reasoning, text));
}

#[test]
fn a_character_is_sent_once_it_is_whole() {
    for model in [&BYTE_LEVEL, &SENTENCEPIECE] {
        let ids: Vec<u32> = "a🦀".bytes().map(u32::from).collect();
        let plan = model.plan(ReplySettings::default());
        assert_eq!(stream(&plan, &ids), [Event::Text("a".into()), Event::Text("🦀".into())]);
        assert_eq!(collect(stream(&plan, &ids[..3])).text, "a\u{FFFD}");
        assert_eq!(model.planner.vocabulary().bytes(ids[1]), [0xF0]);
    }
}

#[test]
fn special_tokens_and_ids_past_the_tokenizer_add_nothing() {
    let ids = [BYTE_LEVEL.encode("a<|start|>[TOOL_CALLS]<think>"), vec![9999, u32::MAX, 98, EOS]].concat();
    assert_eq!(collect(stream(&stopping(&[], false), &ids)).text, "ab");
}

#[test]
fn sentencepiece_loses_its_first_space_only_at_the_start_of_a_text() {
    let model = &*SENTENCEPIECE;
    let raw =
        |prompt| model.plan(ReplySettings { prompt: &model.encode(prompt), ..ReplySettings::default() });
    assert_eq!(model.reply(&raw("<|start|>in"), " the the").text, " the the");
    assert_eq!(model.reply(&raw("<|start|>"), " the the").text, "the the");
    assert_eq!(model.reply(&chatting(model, "Hi<|start|>", None), " the the").text, "the the");
    assert_eq!(model.reply(&chatting(model, "Hi<|start|>In", Some("In")), " the").text, " the");
}

#[test]
fn other_decoders_are_followed_too() {
    let metaspace = |scheme| json!({"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme});
    let gemma = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, {"type": "Fuse"},
    ]});
    for decoder in [metaspace("first"), metaspace("never"), gemma, json!(null)] {
        let model = Model::sentencepiece(decoder);
        let ids = ["▁the", "Hel", "▁the", "é"].map(|piece| model.tokenizer.token_to_id(piece).unwrap());
        assert_eq!(detokenize(&model, &[], &ids), model.tokenizer.decode(&ids, true).unwrap());
    }
}

#[test]
fn text_ends_just_before_a_stop_string() {
    check_stop("Hello END!", &["END"], "Hello ", Some("END"));
    check_stop("Hello EN", &["END"], "Hello EN", None);
    check_stop("aaab", &["aab"], "a", Some("aab"));
    check_stop("abcd", &["abcd", "bc"], "a", Some("bc"));
    check_stop("abc", &["c", "abc"], "", Some("abc"));
    check_stop("x天气", &["天"], "x", Some("天"));
    check_stop("abc", &[""], "abc", None);
    check_stop("a<|start|>b", &["<|start|>", "ab"], "a", Some("<|start|>"));
}

#[test]
fn text_is_withheld_only_while_it_may_be_a_stop_string() {
    let (mut parser, mut events) = (stopping(&["END"], false).parser(), Vec::new());
    BYTE_LEVEL.encode("Hello EN").into_iter().for_each(|id| parser.push(id, &mut events));
    assert_eq!((collect(events.clone()).text.as_str(), parser.withheld()), ("Hello ", 2));
    parser.push(u32::from(b'x'), &mut events);
    assert_eq!((collect(events).text.as_str(), parser.withheld()), ("Hello ENx", 0));
}

#[test]
fn a_kept_stop_string_withholds_nothing() {
    let events = stream(&stopping(&["END"], true), &BYTE_LEVEL.encode("Hello END! More"));
    let texts = ["Hel", "lo EN", "D"].map(|text| Event::Text(text.into()));
    assert_eq!(events, [&texts[..], &[Event::Stopped(Stop::String("END".into()))]].concat());
}

#[test]
fn a_thought_that_opens_the_reply_is_split_off() {
    check_thought("", None, "<think>\nSo.\n\nYes.\n</think>\n\nTwo", "So.\n\nYes.", "Two");
    check_thought("", None, "\n<think>\n\n</think>\n\nTwo", "", "Two");
    check_thought("", None, "<think>cut off </thi", "cut off </thi", "");
    check_thought("", None, " <thing>", "", " <thing>");
    check_thought("", None, "<thi", "", "<thi");
    check_thought("", None, "Write <think>a</think>", "", "Write <think>a</think>");
}

#[test]
fn the_prompt_may_have_opened_or_closed_the_thought() {
    check_thought("<|start|><think>\n", None, "So.\n</think>\n\nTwo", "So.", "Two");
    check_thought("<think>\n\n</think>\n\n", None, "Two", "", "Two");
    check_thought("<think>Well", Some("<think>Well"), " so.</think>Two", " so.", "Two");
    check_thought("It is <think>", Some("It is <think>"), " a tag", "", " a tag");
}

#[test]
fn in_a_chat_stop_strings_are_for_the_answer() {
    let call = "<tool_call>\n{\"name\": \"f\", \"arguments\": {\"a\": \"END\"}}\n</tool_call>";
    let reply = |stop: &str, text: &str| {
        let chat = chat(HERMES, &[tool("f", json!({}))], &ToolSettings::default()).unwrap();
        let plan =
            BYTE_LEVEL.plan(ReplySettings { chat, stops: vec![stop.into()], ..ReplySettings::default() });
        let reply = BYTE_LEVEL.reply(&plan, text);
        (reply.reasoning, reply.text, reply.calls.len())
    };
    let thought = "<think>\nOne.\n\nTwo.\n</think>\n\nFour.\n\nFive.";
    assert_eq!(reply("\n\n", thought), ("One.\n\nTwo.".into(), "Four.".into(), 0));
    assert_eq!(reply("END", &format!("EN{call}D END{call}")), (String::new(), "END ".into(), 1));
    // A stop string that spells markup can only be meant for it.
    assert_eq!(reply("</tool_call>", &call.repeat(2)), (String::new(), String::new(), 1));
    assert_eq!(reply("</think>", thought).1, "");
}

fn pieces(pieces: &'static [&'static str], most: usize) -> impl Strategy<Value = String> {
    vec(select(pieces), 0..most).prop_map(|pieces| pieces.concat())
}

const STOP_PIECES: &[&str] = &["a", "a", "b", "é", "è", "天", " the", "\n", "Hel", "\u{FFFD}"];

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn any_byte_level_tokens_decode_as_the_tokenizer_does(ids in vec(0..300u32, 0..24)) {
        prop_assert_eq!(detokenize(&BYTE_LEVEL, &[], &ids), BYTE_LEVEL.tokenizer.decode(&ids, true).unwrap());
    }

    #[test]
    fn sentencepiece_text_goes_on_from_its_prompt(prompt in "[a 天]{0,3}", text in "( the|[ é🦀\n]|<\\|start\\|>){0,9}", seed: u64) {
        let model = &*SENTENCEPIECE;
        let (prompt, ids) = (model.encode(&prompt), model.encode_anyhow(&text, seed));
        let decode = |ids: &[u32]| model.tokenizer.decode(ids, true).unwrap();
        prop_assert_eq!(decode(&prompt) + &detokenize(model, &prompt, &ids), decode(&[prompt, ids].concat()));
    }

    #[test]
    fn stops_match_a_plain_search(text in pieces(STOP_PIECES, 30), stops in vec(pieces(STOP_PIECES, 4), 0..4), keep: bool, seed: u64) {
        let stops: Vec<&str> = stops.iter().map(String::as_str).collect();
        let found = stops.iter().filter(|stop| !stop.is_empty()).filter_map(|stop| text.find(stop).map(|at| (at + stop.len(), at)));
        let first = found.min();
        let reply = collect(stream(&stopping(&stops, keep), &BYTE_LEVEL.encode_anyhow(&text, seed)));
        prop_assert_eq!(&reply.text, &text[..first.map_or(text.len(), |(end, start)| if keep { end } else { start })]);
        prop_assert_eq!(reply.stop, first.map(|(end, start)| Stop::String(text[start..end].into())));
    }

    #[test]
    fn thoughts_split_as_a_plain_search_does(text in pieces(&["<think>", "</think>", "</", "<", "think>", "\n", " ", "a"], 12), seed: u64) {
        let reply = collect(stream(&chatting(&BYTE_LEVEL, "", None), &BYTE_LEVEL.encode_anyhow(&text, seed)));
        let expected = match text.trim_start().strip_prefix("<think>").map(|rest| (rest, rest.split_once("</think>"))) {
            None => ("", text.as_str()),
            Some((_, Some((reasoning, answer)))) => (reasoning.trim(), answer.trim_start()),
            Some((rest, None)) => (rest.trim_start(), ""),
        };
        prop_assert_eq!((reply.reasoning.as_str(), reply.text.as_str()), expected);
    }
}
