//! The grammar of a reply in gpt-oss's Harmony format.

use tengen_prompt::CallPlan;
use tengen_prompt::formats::harmony::{
    ANALYSIS, CALL, CHANNEL, COMMENTARY, CONSTRAIN, END, FINAL, MESSAGE, NAMESPACE, RECIPIENT, RETURN, START,
};

use super::lark::{ANYTHING, Lark, literal};
use super::{Schema, literals};
use crate::thinking::Thinking;

/// A model whose tokenizer lacks the markers never learned to end a thought, and would not reach its call or format.
const SHORT_THOUGHT: &str = "/(?s:.{0,160})/";

/// `answer` is the grammar of the answer's format, if it has one.
pub(super) fn reply(
    lark: &mut Lark,
    thinking: Thinking,
    knows_markers: bool,
    calls: Option<(&CallPlan, &[Schema])>,
    answer: Option<String>,
) -> String {
    let header = |channel: &str| literal(&format!("{CHANNEL}{channel}{MESSAGE}"));
    let next = literal(&format!("{START}assistant"));
    let through_end = lark.through(ANYTHING, END);
    let required = calls.is_some_and(|(plan, _)| plan.required);
    let is_free = answer.is_none() && !required;
    let answer = answer.unwrap_or_else(|| {
        format!("{} | {through_end} | {}", lark.terminal(ANYTHING), lark.through(ANYTHING, RETURN))
    });
    // The prompt has begun the answer.
    if thinking == Thinking::Over && !required {
        return format!("({answer})");
    }

    let before = match thinking {
        Thinking::Possible => String::new(),
        Thinking::Open => format!("{through_end} {next}"),
        Thinking::Over => format!("{} {next}", literal(END)),
    };
    let asides = match thinking {
        _ if is_free => format!("(({} | {}) {through_end} {next})*", header(ANALYSIS), header(COMMENTARY)),
        Thinking::Possible => {
            let thought = if knows_markers { through_end } else { lark.through(SHORT_THOUGHT, END) };
            format!("({} {thought} {next})?", header(ANALYSIS))
        }
        _ => String::new(),
    };
    let calls = calls.map(|(plan, schemas)| {
        let functions = plan.functions.iter().zip(schemas);
        let options: Vec<_> =
            functions.map(|(function, schema)| call(lark, &function.name, schema)).collect();
        let (call, end) =
            (lark.rule(&options.join(" | ")), format!("({} | {})", literal(CALL), literal(END)));
        let more = if plan.several { format!("({end} {next} {call})*") } else { String::new() };
        format!("{call} {more} {}?", literal(CALL))
    });
    let answer = (!required).then(|| {
        let channel = literal(&format!("{CHANNEL}{FINAL}"));
        format!("{} ({answer})", typed_header(lark, &channel))
    });
    format!("{before} {asides} ({})", calls.into_iter().chain(answer).collect::<Vec<_>>().join(" | "))
}

/// Templates put the recipient before the channel, and the model mostly puts it after.
fn call(lark: &mut Lark, name: &str, schema: &Schema) -> String {
    let (recipient, channel) = (format!(" {RECIPIENT}{NAMESPACE}{name}"), format!("{CHANNEL}{COMMENTARY}"));
    let [first, second] =
        [[&recipient, &channel], [&channel, &recipient]].map(|[a, b]| literal(&format!("{a}{b}")));
    let header = typed_header(lark, &format!("{first} | {second}"));
    format!("{header} {}", literals::json(lark, schema))
}

/// A header that begins with `start`, and may say that its content is JSON.
fn typed_header(lark: &mut Lark, start: &str) -> String {
    let content_type = format!(r#"(" "? {} | " ") ("json" | "JSON")"#, literal(CONSTRAIN));
    lark.terminal(&format!("({start}) ({content_type})? {}", literal(MESSAGE)))
}
