//! Replies in gpt-oss's Harmony channels.

use std::sync::LazyLock;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use serde_json::{Value, json};
use tengen_output::{Event, Format, ReplyPlan, ReplySettings, Stop, ToolChoice, ToolSettings};

use crate::calls::{calls, check_reading, offering_to};
use crate::grammars::{calling, fits_weather, weather};
use crate::model::*;

const HARMONY: &str = "<|channel|><|message|>";
const MARKERS: &[&str] = &[
    "<eos>",
    "<|start|>",
    "<|channel|>",
    "<|constrain|>",
    "<|message|>",
    "<|end|>",
    "<|call|>",
    "<|return|>",
];
static MARKED: LazyLock<Model> = LazyLock::new(|| byte_level(MARKERS));
static PLAIN: LazyLock<Model> = LazyLock::new(|| byte_level(&MARKERS[..1]));

const THOUGHT: &str = "<|channel|>analysis<|message|>So.<|end|><|start|>assistant";
const COMMENTARY: &str = "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant";
const FINAL: &str = "<|channel|>final<|message|>";
const HEADERS: [&str; 4] = [
    "<|channel|>commentary to=functions.f <|constrain|>json<|message|>",
    "<|channel|>commentary to=functions.f json<|message|>",
    " to=functions.f<|channel|>commentary json<|message|>",
    " to=functions.f<|channel|>commentary<|message|>",
];

#[track_caller]
fn check(written: &str, reasoning: &str, text: &str, expected: &[(&str, &str)]) {
    check_reading([&MARKED, &PLAIN], HARMONY, written, (reasoning, text, expected));
}

fn without_tools(prompt: &str, stops: &[&str]) -> ReplyPlan {
    let chat = chat(HARMONY, &[], &ToolSettings::default()).unwrap();
    let stops = stops.iter().map(ToString::to_string).collect();
    MARKED.plan(ReplySettings { prompt: &MARKED.encode(prompt), chat, stops, ..ReplySettings::default() })
}

#[test]
fn each_channel_has_its_place() {
    check(&format!("{THOUGHT}{FINAL} Two\n<|return|>"), "So.", " Two\n", &[]);
    check(&format!("{THOUGHT}{THOUGHT}{COMMENTARY}{FINAL}Two<|end|>"), "So.\nSo.", "Wait.\nTwo", &[]);
    check(&format!("<|channel|>analysis<|message|>So.{FINAL}Two"), "So.", "Two", &[]);
    check(&format!("{THOUGHT}<|channel|>fin"), "So.", "", &[]);
    check("Two", "", "Two", &[]);
    let stray = "<|channel|>commentary to=assistant";
    check(&format!("{stray}{THOUGHT}{stray}{FINAL}Two"), "So.", "Two", &[]);
    let mention = "Use <|channel|>final here.";
    check(&format!("{}{FINAL}Two", THOUGHT.replace("So.", mention)), mention, "Two", &[]);
    check(&format!("{FINAL}Write <|end|> or <|start|> here."), "", "Write <|end|> or <|start|> here.", &[]);

    let events = stream(&without_tools("", &[]), &MARKED.encode(&format!("{FINAL}Hello END! the")));
    assert_eq!(events, ["Hel", "lo EN", "D!", " the"].map(|text| Event::Text(text.into())));
    assert_eq!(MARKED.reply(&without_tools(FINAL, &[]), "to=<|end|>").text, "to=");
    assert_eq!(MARKED.reply(&without_tools("<|channel|>analysis<|message|>", &[]), "So.").reasoning, "So.");
}

#[test]
fn the_recipient_may_stand_on_either_side_of_the_channel() {
    let read = ("f", r#"{"a": "<|end|>"}"#);
    for header in HEADERS.into_iter().chain(["<|channel|>analysis to=f<|message|>\n"]) {
        let call = format!("{header}{}", read.1);
        check(&call, "", "", &[read]);
        let two = format!("{THOUGHT}{COMMENTARY}{call}\n<|call|><|start|>assistant{call}<|call|>");
        check(&two, "So.", "Wait.", &[read, read]);
        let reply = MARKED.reply(&offering_to(&MARKED, HARMONY, false), &two);
        assert_eq!((calls(&reply), reply.stop.clone()), (vec![read], Some(Stop::Call)));
    }
}

#[test]
fn what_is_not_a_call_stays_text() {
    for message in [
        "<|channel|>analysis to=python code<|message|>print(1)",
        "<|channel|>commentary to=functions.f<|message|>{'a': 1}",
        "<|channel|>commentary to=functions.f<|message|>[1]",
        "<|channel|>commentary to=functions.f {}",
        "<|channel|>commentary <|constrain|>functions.f<|message|>{}",
    ] {
        let text = format!("<|start|>assistant{message}");
        check(&format!("{THOUGHT}{message}"), "So.", &text, &[]);
        check(
            &format!("{THOUGHT}{message}<|call|><|start|>assistant{FINAL}Two"),
            "So.",
            &format!("{text}\nTwo"),
            &[],
        );
    }
}

#[test]
fn stop_strings_pass_over_headers() {
    let plan = without_tools("", &["assistant", "final", "end", "|"]);
    let reply = MARKED.reply(&plan, &format!("{THOUGHT}{FINAL}The final word"));
    assert_eq!(
        (&*reply.reasoning, &*reply.text, reply.stop),
        ("So.", "The ", Some(Stop::String("final".into())))
    );
}

#[test]
fn grammars_follow_the_channels() {
    let tools = [strict(tool("f", json!({"properties": {"a": {"type": "integer"}}})))];
    for (model, header) in
        [&MARKED, &PLAIN].into_iter().flat_map(|model| HEADERS.map(|header| (model, header)))
    {
        let allowed = |choice, format| {
            let plan = calling(model, HARMONY, &tools, choice, format).unwrap();
            [
                format!("{header}{{}}"),
                format!("{THOUGHT}{header}{{\"a\": 1}}<|call|>"),
                format!("{THOUGHT}{COMMENTARY}{header}{{}}"),
                format!("{THOUGHT}{FINAL}{{}}"),
                format!("{FINAL}Two"),
                format!("{header}{{\"a\": true}}"),
                "{}".into(),
            ]
            .map(|written| u8::from(model.allows(&plan, &written)))
        };
        let strict = ToolChoice::Allowed { names: vec!["f".into()], required: false };
        assert_eq!(allowed(ToolChoice::Required, None), [1, 1, 0, 0, 0, 0, 0]);
        assert_eq!(allowed(strict, None), [1, 1, 1, 1, 1, 0, 0]);
        assert_eq!(allowed(ToolChoice::Auto, Some(Format::JsonObject)), [1, 1, 0, 1, 0, 0, 0]);
        assert_eq!(allowed(ToolChoice::None, Some(Format::JsonObject)), [0, 0, 0, 1, 0, 0, 0]);
    }
    let plan = calling(&MARKED, HARMONY, &[], ToolChoice::None, Some(Format::JsonObject)).unwrap();
    let answer = r#"{"a": "<|end|><|channel|>analysis<|message|>"}"#;
    assert_eq!(MARKED.reply(&plan, &format!("{THOUGHT}{FINAL}{answer}")).text, answer);
    let typed = format!("{THOUGHT}<|channel|>final <|constrain|>JSON<|message|>{{}}");
    assert!(MARKED.allows(&plan, &typed) && MARKED.reply(&plan, &typed).text == "{}");
}

#[test]
fn a_model_without_the_markers_is_made_to_end_its_thought() {
    let written = format!("{}{FINAL}{{}}", THOUGHT.replace("So.", &"é".repeat(170)));
    let allowed = [&MARKED, &PLAIN].map(|model| {
        let plan = calling(model, HARMONY, &[], ToolChoice::None, Some(Format::JsonObject)).unwrap();
        model.allows(&plan, &written)
    });
    assert_eq!(allowed, [true, false]);
}

#[test]
fn whatever_the_grammar_allows_reads_as_calls_that_fit() {
    let plan = calling(&MARKED, HARMONY, &[weather()], ToolChoice::Required, None).unwrap();
    for seed in 0..u64::from(seeded().cases / 16) {
        let reply = collect(stream(&plan, &MARKED.babble(&plan, seed)));
        let fits = |(_, arguments)| fits_weather(&serde_json::from_str::<Value>(arguments).unwrap());
        assert!(
            reply.text.is_empty() && !reply.calls.is_empty() && calls(&reply).into_iter().all(fits),
            "{reply:?}"
        );
    }
}

const NOISE: &[&str] = &[
    THOUGHT,
    FINAL,
    HEADERS[0],
    HEADERS[2],
    "to=",
    "final",
    "{",
    "}",
    "{\"a\": \"",
    "\"}",
    "<",
    "<|",
    " ",
    "§ ",
];

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn hostile_text_reads_the_same_however_it_is_cut(noise in vec(select([&MARKERS[1..], NOISE].concat()), 0..24), seed: u64) {
        let written = noise.concat();
        let reply = MARKED.reply(&offering_to(&MARKED, HARMONY, true), &written);
        prop_assert_eq!(&collect(stream(&offering_to(&PLAIN, HARMONY, true), &PLAIN.encode_anyhow(&written, seed))), &reply);
        prop_assert_eq!(format!("{reply:?}").matches('§').count(), written.matches('§').count(), "{:?}", reply);
    }
}
