//! A made-up model for the tests: tokenizers, templates, and ways to have it write a reply.

use std::sync::{Arc, LazyLock};

use proptest::test_runner::{Config, RngSeed};
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};
use serde_json::{Map, Value, json};
use tengen_output::{
    ChatPlan, Error, Event, Planner, Reply, ReplyPlan, ReplySettings, Template, ToolSettings, plan_chat,
};
use tengen_prompt::{Conversation, Message, Role};
use tokenizers::Tokenizer;

pub const HERMES: &str = "<tool_call>";
pub const LLAMA: &str = "<|python_tag|>";
pub const MISTRAL_LIST: &str = "[TOOL_CALLS]";
pub const MISTRAL_NAMED: &str = "[TOOL_CALLS][ARGS]";
pub const QWEN_CODER: &str = "<tool_call><function=<parameter=";
/// Stand-ins for template sources, each with the markers of one way to write calls.
pub const SYNTAXES: [&str; 5] = [HERMES, LLAMA, MISTRAL_LIST, MISTRAL_NAMED, QWEN_CODER];

pub const EOS: u32 = 256;
const SPECIAL: [&str; 8] =
    ["<|end|>", "<|start|>", "[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "<|python_tag|>", "<think>", "</think>"];
const WORDS: [&str; 22] = [
    "<tool_call>",
    "</tool_call>",
    "Hel",
    "lo EN",
    "D!",
    " the",
    "  ",
    " ",
    "\n\n",
    "{\"",
    "\":",
    "\",",
    "\"}",
    "}}",
    "\"]",
    " {",
    " \"",
    "name",
    "é",
    "天",
    "</parameter>",
    "\n</parameter>\n",
];

pub static BYTE_LEVEL: LazyLock<Model> = LazyLock::new(|| byte_level(&SPECIAL));

/// The first of the `special` tokens is the end of a sequence.
pub fn byte_level(special: &[&str]) -> Model {
    let mut unprintable = (0x100..).filter_map(char::from_u32);
    let printable = |byte| matches!(byte, b'!'..=b'~' | 0xA1..=0xAC | 0xAE..=0xFF);
    let letter = |byte| if printable(byte) { char::from(byte) } else { unprintable.next().unwrap() };
    let alphabet: Vec<char> = (0..=255).map(letter).collect();
    let spell = |word: &&str| word.bytes().map(|byte| alphabet[usize::from(byte)]).collect();
    let words = WORDS.iter().filter(|word| word.len() > 1).map(spell);
    let decoder = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true});
    Model::new(alphabet.iter().map(char::to_string), special, words, decoder)
}

pub static SENTENCEPIECE: LazyLock<Model> = LazyLock::new(|| {
    let decoder = json!({"type": "Sequence", "decoders": [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": 1, "stop": 0},
    ]});
    Model::sentencepiece(decoder)
});

pub struct Model {
    pub tokenizer: Arc<Tokenizer>,
    pub planner: Planner,
}

impl Model {
    pub fn sentencepiece(decoder: Value) -> Self {
        let words = WORDS.iter().map(|word| word.replace(' ', "▁"));
        Self::new((0..=255).map(|byte| format!("<0x{byte:02X}>")), &SPECIAL, words, decoder)
    }

    /// Ids 0 to 255 are the bytes.
    fn new(
        bytes: impl Iterator<Item = String>,
        special: &[&str],
        words: impl Iterator<Item = String>,
        decoder: Value,
    ) -> Self {
        let pieces = bytes.chain(special.iter().map(ToString::to_string)).chain(words);
        let vocab: Map<String, Value> = pieces.zip((0..).map(Value::from)).collect();
        let added = special.iter().map(|&token| {
            json!({"id": vocab[token], "content": token, "special": true,
                   "single_word": false, "lstrip": false, "rstrip": false, "normalized": false})
        });
        let file = json!({"added_tokens": added.collect::<Value>(), "decoder": decoder, "model": {"type": "BPE", "vocab": vocab, "merges": []}});
        let tokenizer = Arc::new(Tokenizer::from_bytes(file.to_string()).unwrap());
        Self { planner: Planner::new(tokenizer.clone(), &[EOS]), tokenizer }
    }

    /// Always takes the longest token that fits.
    pub fn encode(&self, text: &str) -> Vec<u32> {
        self.cut(text, |fitting| fitting.len() - 1)
    }

    /// Takes any token that fits, but always a special token where its text stands.
    pub fn encode_anyhow(&self, text: &str, seed: u64) -> Vec<u32> {
        let (mut random, vocabulary) = (StdRng::seed_from_u64(seed), self.planner.vocabulary());
        self.cut(text, |fitting| {
            let special = fitting.iter().position(|id| vocabulary.is_special(*id));
            special.unwrap_or_else(|| random.random_range(0..fitting.len()))
        })
    }

    fn cut(&self, text: &str, mut choose: impl FnMut(&[u32]) -> usize) -> Vec<u32> {
        let vocabulary = self.planner.vocabulary();
        let (mut ids, mut rest) = (Vec::new(), text.as_bytes());
        while let Some(&byte) = rest.first() {
            let longer = (EOS..vocabulary.size()).filter(|id| rest.starts_with(vocabulary.bytes(*id)));
            let mut fitting: Vec<u32> = [u32::from(byte)].into_iter().chain(longer).collect();
            fitting.sort_by_key(|id| vocabulary.bytes(*id).len());
            let id = fitting[choose(&fitting)];
            rest = &rest[vocabulary.bytes(id).len()..];
            ids.push(id);
        }
        ids
    }

    pub fn plan(&self, settings: ReplySettings) -> ReplyPlan {
        self.planner.plan(settings).unwrap()
    }

    /// The reply if the model wrote `text`.
    pub fn reply(&self, plan: &ReplyPlan, text: &str) -> Reply {
        collect(stream(plan, &self.encode(text)))
    }

    /// Whether the plan's grammar lets the model write `text` and stop.
    pub fn allows(&self, plan: &ReplyPlan, text: &str) -> bool {
        let mut matcher = plan.matcher().unwrap();
        let mut ids = self.encode(text).into_iter().chain([EOS]);
        ids.all(|id| allowed(&matcher.mask().unwrap()).contains(&id) && matcher.accept(id).is_ok())
    }

    /// Writes at random within the grammar, with a leaning towards tokens that close things.
    pub fn babble(&self, plan: &ReplyPlan, seed: u64) -> Vec<u32> {
        let (mut random, mut matcher) = (StdRng::seed_from_u64(seed), plan.matcher().unwrap());
        let closes = |id: &u32| {
            let text = self.planner.vocabulary().text(*id);
            *id == EOS
                || text.contains("</")
                || text == "<|\"|>"
                || text.starts_with(['"', ',', ']', '}', '\n'])
        };
        let mut ids = Vec::new();
        while ids.last() != Some(&EOS) {
            assert!(ids.len() < 5000, "no end to {:?}", self.planner.vocabulary().decode(&ids));
            let mut options = allowed(&matcher.mask().unwrap());
            let latest =
                ids[ids.len().saturating_sub(2)..].iter().map(|id| self.planner.vocabulary().text(*id));
            let latest: String = latest.collect();
            if latest.contains("</parameter>") || latest.contains("</arg_value>") {
                // A value between tags ends only where another tag follows.
                let ends = |id: &u32| self.planner.vocabulary().text(*id).starts_with('<');
                if random.random_bool(0.5) && options.iter().any(ends) {
                    options.retain(ends);
                }
            } else if random.random_bool(0.35) && options.iter().any(closes) {
                options.retain(closes);
            }
            ids.push(options[random.random_range(0..options.len())]);
            matcher.accept(ids[ids.len() - 1]).unwrap();
        }
        ids
    }
}

pub fn allowed(mask: &[u8]) -> Vec<u32> {
    (0..mask.len() as u32 * 8).filter(|id| mask[*id as usize / 8] >> (id % 8) & 1 == 1).collect()
}

pub fn stream(plan: &ReplyPlan, ids: &[u32]) -> Vec<Event> {
    let (mut parser, mut events) = (plan.parser(), Vec::new());
    ids.iter().for_each(|id| parser.push(*id, &mut events));
    parser.finish(&mut events);
    events
}

/// Checks the order of the events, and blanks the ids of calls, which are random.
pub fn collect(events: Vec<Event>) -> Reply {
    let mut reply = Reply::default();
    for event in events {
        assert!(reply.stop.is_none(), "{event:?} came after the stop");
        match &event {
            Event::Text(text) | Event::Reasoning(text) => assert!(!text.is_empty()),
            Event::CallOpened { index, id, .. } => {
                assert_eq!(*index, reply.calls.len());
                assert!(reply.calls.iter().all(|call| call.id != *id));
            }
            Event::Arguments { index, fragment } => {
                assert!(index + 1 == reply.calls.len() && !fragment.is_empty())
            }
            Event::Stopped(_) => {}
        }
        reply.add(event);
    }
    reply.calls.iter_mut().for_each(|call| call.id.clear());
    reply
}

pub fn tool(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

pub fn strict(mut tool: Value) -> Value {
    tool["function"]["strict"] = true.into();
    tool
}

/// Plans a one-question chat for a template that shows all that it is given.
pub fn chat(source: &str, tools: &[Value], settings: &ToolSettings) -> Result<Option<ChatPlan>, Error> {
    let mut conversation =
        Conversation { tools: tools.into(), ..Conversation::new(vec![Message::new(Role::User, "Hi")]) };
    let render = |conversation: &Conversation| Some(format!("{conversation:?}"));
    plan_chat(&mut conversation, settings, Template { source, render: &render, exact: false }).map(Some)
}

/// `proptest!` lays `PROPTEST_CASES` and `PROPTEST_RNG_SEED` over this, for a long search.
pub fn seeded() -> Config {
    Config { rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}
