//! Measures how far quantized weights move a model's predictions from those of its 16-bit weights.
//!
//! `cargo run --release -p tengen-integration-tests --example divergence -- HUB_ID [FILE...]`
//!
//! A file is a text, or a GGUF of the same model, which is measured beside `--quantize q8`, `q4` and an 8-bit KV cache.
//!
//! It takes the first tokens of each text, and asks real shards for the whole distribution at each. The
//! default texts are never edited, so that figures from different releases can be compared.

use std::path::{Path, PathBuf};
use std::{env, fs};

use serde_json::json;
use tengen_integration_tests::{Launch, PATIENCE, Server, fixture, hub_model, wait_for};
use tengen_proto::{
    Admission, BLOCK_TOKENS, Forward, MAX_MESSAGE_BYTES, Row, Sampling, StepRequest, StepResponse, Token,
    WarmupRequest, shard_client::ShardClient, step_request::Work, step_response::Done,
};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::Streaming;

const TOKENS_PER_FILE: usize = 512;
const BLOCKS: u32 = (TOKENS_PER_FILE / BLOCK_TOKENS) as u32;
const TEXTS: [&str; 4] = ["article.txt", "code.txt", "dialogue.txt", "story.txt"];
const FLAGS: [&str; 3] = ["--quantize=q8", "--quantize=q4", "--kv-cache-dtype=int8"];

struct Shard {
    requests: mpsc::UnboundedSender<StepRequest>,
    answers: Streaming<StepResponse>,
    process: Server,
}

impl Shard {
    async fn start(model: &Path, socket: &Path, flags: &[&str]) -> Self {
        let paths = [Path::new("--model-path"), model, Path::new("--socket"), socket];
        let process = Launch::bare().args(["shard"]).args(paths).args(flags).spawn();
        wait_for("the shard's socket", PATIENCE, || socket.exists().then_some(()));
        let client = ShardClient::connect(format!("unix://{}", socket.display())).await.unwrap();
        let mut client = client.max_decoding_message_size(MAX_MESSAGE_BYTES);
        let warmup = WarmupRequest {
            blocks: BLOCKS,
            slots: 1,
            max_step_tokens: BLOCK_TOKENS as u32,
            ..Default::default()
        };
        client.warmup(warmup).await.unwrap();
        let (requests, outbox) = mpsc::unbounded_channel();
        let answers = client.step(UnboundedReceiverStream::new(outbox)).await.unwrap().into_inner();
        Self { requests, answers, process }
    }

    /// Every token's logprob after each of `tokens`, which stand from position `start`.
    async fn predict(&mut self, tokens: &[u32], start: usize) -> Vec<Token> {
        let sampling = Sampling { top_logprobs: u32::MAX, ..Default::default() };
        let row = Row {
            token_ids: tokens.into(),
            score_ids: tokens.into(),
            start: start as u32,
            blocks: (0..BLOCKS).collect(),
            admission: Some(Admission { sampling: Some(sampling), ..Default::default() }),
            ..Default::default()
        };
        let work = Work::Forward(Forward { rows: vec![row], ..Default::default() });
        self.requests.send(StepRequest { work: Some(work) }).unwrap();
        match self.answers.message().await.unwrap().and_then(|answer| answer.done) {
            Some(Done::Sampled(mut sampled)) => sampled.rows.remove(0).scores,
            other => panic!("the shard answered {other:?}"),
        }
    }
}

/// The KL divergence of `other` from `truth`, in nats.
fn divergence(truth: &Token, other: &Token) -> f64 {
    let mut logprobs = vec![f32::NEG_INFINITY; truth.top.len()];
    other.top.iter().for_each(|token| logprobs[token.id as usize] = token.logprob);
    truth
        .top
        .iter()
        .map(|token| f64::from(token.logprob.exp() * (token.logprob - logprobs[token.id as usize])))
        .sum()
}

fn tokenize(model: &Path, files: &[PathBuf]) -> Vec<Vec<u32>> {
    let server = Launch::model(model).start();
    let ids = |file: &PathBuf| {
        let tokens = server.post("/tokenize", &json!({"inputs": fs::read_to_string(file).unwrap()})).ok();
        let tokens = tokens.as_array().unwrap().iter().take(TOKENS_PER_FILE);
        tokens.map(|token| token["id"].as_u64().unwrap() as u32).collect()
    };
    files.iter().map(ids).collect()
}

fn main() {
    let arguments: Vec<String> = env::args().skip(1).collect();
    let (model, files) = arguments.split_first().expect("give a Hub id");
    let (ggufs, files): (Vec<_>, Vec<_>) = files.iter().partition(|file| file.ends_with(".gguf"));
    let files: Vec<_> = match &files[..] {
        [] => TEXTS.iter().map(|name| fixture("divergence").join(name)).collect(),
        given => given.iter().map(PathBuf::from).collect(),
    };
    let (model, sockets) = (hub_model(model), tempfile::tempdir().unwrap());
    let texts = tokenize(&model, &files);
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let mut full = Shard::start(&model, &sockets.path().join("full"), &[]).await;
        let flagged = FLAGS.map(|flag| (flag, model.as_path(), vec![flag]));
        let mut quantized = Vec::new();
        for (name, model, flags) in
            flagged.into_iter().chain(ggufs.iter().map(|file| (file.as_str(), Path::new(file), vec![])))
        {
            let socket = sockets.path().join(quantized.len().to_string());
            quantized.push((name, Shard::start(model, &socket, &flags).await, 0.0, 0.0));
        }
        for (block, tokens) in texts.iter().flat_map(|text| text.chunks(BLOCK_TOKENS).enumerate()) {
            let truths = full.predict(tokens, block * BLOCK_TOKENS).await;
            for (_, shard, total, agreed) in &mut quantized {
                for (truth, other) in truths.iter().zip(shard.predict(tokens, block * BLOCK_TOKENS).await) {
                    *total += divergence(truth, &other);
                    *agreed += f64::from(truth.top[0].id == other.top[0].id);
                }
            }
        }
        let count = texts.iter().map(Vec::len).sum::<usize>() as f64;
        for (format, shard, total, agreed) in quantized {
            let (mean, share) = (total / count, 100.0 * agreed / count);
            let loaded = shard.process.wait_for_log("weights as");
            let size = loaded.split(['(', ')']).nth(1).unwrap();
            println!(
                "{format} ({size}): mean KL {mean:.5}, same top token {share:.1}%, over {count} positions"
            );
        }
    });
}
