//! Requests that ask for a great deal: of the batch, of the KV cache, or of the router's CPU and memory.

use std::ops::Range;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::{SMOLLM2, copy_model, fixture, hub_model, tiny_with_real_vocabulary};

const COMPLETIONS: &str = "/v1/completions";
const CHAT: &str = "/v1/chat/completions";

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Size {
    Short,
    Full,
}

impl Size {
    fn pick(self, short: usize, full: usize) -> usize {
        if self == Self::Full { full } else { short }
    }
}

pub struct Input {
    pub name: &'static str,
    pub model: fn() -> TempDir,
    /// For `--max-batch-total-tokens`.
    pub kv_tokens: Option<usize>,
    pub path: &'static str,
    /// How many calls come together.
    pub calls: usize,
    /// The prompts of each call, and the answers to each.
    pub prompts: usize,
    pub choices: usize,
    /// The status and a part of the message, if each call must be refused.
    pub refusal: Option<(u16, &'static str)>,
    body: Box<dyn Fn(usize) -> Value + Sync>,
}

impl Input {
    fn new(
        name: &'static str,
        model: fn() -> TempDir,
        body: impl Fn(usize) -> Value + Sync + 'static,
    ) -> Self {
        let (path, body) = (COMPLETIONS, Box::new(body));
        Self { name, model, kv_tokens: None, path, calls: 1, prompts: 1, choices: 1, refusal: None, body }
    }

    /// No two numbers give the same prompt or grammar, so no cache helps.
    pub fn bodies(&self, numbers: Range<usize>) -> Vec<String> {
        let body = |number| {
            let mut body = (self.body)(number);
            (body["n"], body["seed"]) = (self.choices.into(), number.into());
            body.to_string()
        };
        numbers.map(body).collect()
    }

    pub fn flags(&self) -> Option<String> {
        self.kv_tokens.map(|tokens| format!("--max-batch-total-tokens={tokens}"))
    }
}

pub const ALL: [fn(Size) -> Input; 13] = [
    wide_calls,
    cache_filler,
    many_prompts,
    slow_regexes,
    refused_schemas,
    grammar_for_many_prompts,
    slow_masks,
    generated_logprobs,
    echoed_logprobs,
    spaces_to_tokenize,
    many_values,
    values_in_arguments,
    many_long_messages,
];

fn tiny() -> TempDir {
    copy_model(fixture("tiny-llama"))
}

fn endless(number: usize, tokens: usize) -> Value {
    json!({"prompt": format!("Story {number}:"), "max_tokens": tokens, "ignore_eos": true, "logprobs": 0})
}

fn chat(fields: Value) -> Value {
    let mut chat = fields;
    chat["messages"] = json!([{"role": "user", "content": "Go"}]);
    chat
}

fn with_schema(schema: Value) -> Value {
    json!({"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}})
}

/// Together they ask for every slot.
pub fn wide_calls(size: Size) -> Input {
    let body = move |number| endless(number, size.pick(40, 8000));
    Input { calls: 2, choices: 128, ..Input::new("wide_calls", tiny, body) }
}

/// Each answer needs nearly the whole cache.
pub fn cache_filler(size: Size) -> Input {
    let body = move |number| endless(number, size.pick(230, 8000));
    let (kv_tokens, choices) = (Some(size.pick(256, 8192)), size.pick(8, 128));
    Input { kv_tokens, choices, ..Input::new("cache_filler", tiny, body) }
}

pub fn many_prompts(size: Size) -> Input {
    let body = move |number| {
        let prompts: Vec<_> = (0..64).map(|index| format!("{index} and {number} make")).collect();
        json!({"prompt": prompts, "max_tokens": size.pick(8, 100), "ignore_eos": true, "logprobs": 0})
    };
    let smollm2 = || copy_model(hub_model(SMOLLM2));
    let model = if size == Size::Full { smollm2 } else { tiny };
    Input { prompts: 64, ..Input::new("many_prompts", model, body) }
}

pub fn slow_regexes(size: Size) -> Input {
    let body = |number| {
        let regex = format!("(?i){}{number}", r"\p{Any}".repeat(9000));
        chat(json!({"response_format": {"type": "regex", "value": regex}, "max_tokens": 8}))
    };
    let input = Input::new("slow_regexes", tiny_with_real_vocabulary, body);
    Input { path: CHAT, calls: size.pick(1, 2), refusal: Some((400, "--grammar-timeout")), ..input }
}

pub fn refused_schemas(size: Size) -> Input {
    let body = |number| {
        let (minimum, maximum) = (1_000_000_000, 1_000_200_000);
        let integer =
            |step| json!({"type": "integer", "multipleOf": step, "minimum": minimum, "maximum": maximum});
        let properties: Value =
            (0..10).map(|index| (format!("p{index}"), integer(99_991 - 10 * number - index))).collect();
        let schema = json!({"type": "object", "properties": properties});
        chat(json!({"response_format": with_schema(schema), "max_tokens": 8}))
    };
    let input = Input::new("refused_schemas", tiny_with_real_vocabulary, body);
    Input { path: CHAT, calls: size.pick(1, 8), refusal: Some((400, "response_format")), ..input }
}

pub fn grammar_for_many_prompts(_: Size) -> Input {
    let body = |number| {
        let prompts: Vec<_> = (0..16).map(|index| format!("Name {index}:")).collect();
        let schema =
            json!({"type": "array", "minItems": 40 + number, "items": {"type": "string", "maxLength": 8}});
        json!({"prompt": prompts, "response_format": with_schema(schema), "max_tokens": 40, "logprobs": 0})
    };
    Input { prompts: 16, ..Input::new("grammar_for_many_prompts", tiny_with_real_vocabulary, body) }
}

/// Each mask takes far longer than a step.
pub fn slow_masks(size: Size) -> Input {
    let body = move |number| {
        let array = |index| {
            let items = json!({"type": "string", "maxLength": 1 + number + index});
            json!({"type": "array", "minItems": 1 + index, "items": items})
        };
        let schema = json!({"anyOf": (0..600).map(array).collect::<Vec<_>>()});
        chat(
            json!({"response_format": with_schema(schema), "max_tokens": size.pick(5, 40), "logprobs": true}),
        )
    };
    Input {
        path: CHAT,
        choices: size.pick(4, 16),
        ..Input::new("slow_masks", tiny_with_real_vocabulary, body)
    }
}

pub fn generated_logprobs(size: Size) -> Input {
    let body = move |number| {
        let messages = json!([{"role": "user", "content": format!("Story {number}")}]);
        json!({
            "messages": messages, "max_tokens": size.pick(20, 1500), "ignore_eos": true,
            "logprobs": true, "top_logprobs": 20,
        })
    };
    Input { path: CHAT, choices: 128, ..Input::new("generated_logprobs", tiny, body) }
}

pub fn echoed_logprobs(size: Size) -> Input {
    let body = move |number| {
        let prompt: Vec<_> =
            (0..size.pick(200, 1560)).map(|index| 40 + (number + index * index) % 199).collect();
        json!({"prompt": prompt, "echo": true, "logprobs": 20, "max_tokens": 1})
    };
    Input { calls: size.pick(1, 6), choices: size.pick(32, 128), ..Input::new("echoed_logprobs", tiny, body) }
}

pub fn spaces_to_tokenize(_: Size) -> Input {
    let body = |number| json!({"inputs": " ".repeat(32_000_000 + number)});
    let input = Input::new("spaces_to_tokenize", tiny_with_real_vocabulary, body);
    Input { path: "/tokenize", refusal: Some((422, "262144")), ..input }
}

pub fn many_values(size: Size) -> Input {
    let body = move |number| {
        let variables = json!({"list": vec![json!({"a": number}); size.pick(50_000, 500_000)]});
        chat(json!({"chat_template_kwargs": variables, "max_tokens": 1}))
    };
    Input { path: CHAT, ..Input::new("many_values", tiny, body) }
}

/// JSON within a string, which is parsed too.
pub fn values_in_arguments(size: Size) -> Input {
    let body = move |number| {
        let arguments = format!(r#"{{"a": [{}{number}]}}"#, "[0],".repeat(size.pick(600_000, 8_000_000)));
        let calls = json!([{"id": "1", "function": {"name": "f", "arguments": arguments}}]);
        json!({"messages": [{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "Done"}]})
    };
    Input {
        path: CHAT,
        refusal: Some((400, "1048576 values")),
        ..Input::new("values_in_arguments", tiny, body)
    }
}

pub fn many_long_messages(size: Size) -> Input {
    let body = move |number| {
        let message = |role| json!({"role": role, "content": "x".repeat(1900 + number)});
        let roles = ["user", "assistant"].into_iter().cycle().take(size.pick(3001, 31_999));
        json!({"messages": roles.map(message).collect::<Vec<_>>()})
    };
    let input = Input::new("many_long_messages", tiny, body);
    Input { path: CHAT, refusal: Some((400, "context_length_exceeded")), ..input }
}
