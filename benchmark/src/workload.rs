//! What each workload sends, and the one figure that it is judged by.

use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use futures_util::future::join_all;
use serde_json::Value;
use tengen_bench::prompts::{Prompts, REQUEST_TOKENS, message};
use tokio::sync::oneshot;

use crate::client::{Exchange, Length, Outcomes, Server};
use crate::options::SweepSizes;
use crate::scenario::{Scenario, Workload};
use crate::sweep;

const REPLY_TOKENS: usize = 128;
/// A model may end its story early, so one stream is measured over up to this many.
const MAX_SOLO_REQUESTS: usize = 20;
const PIECES_BEFORE_STALL: usize = 10;

/// One pass of one scenario on one server.
pub struct Round {
    pub exchanges: Vec<Exchange>,
    pub errors: Vec<String>,
    pub elapsed: Duration,
    pub figure: Option<f64>,
}

impl Scenario {
    pub async fn run(self, server: &Server, mut prompts: Prompts, sizes: &SweepSizes) -> Result<Round> {
        let level = self.level.unwrap_or_default();
        let (outcomes, elapsed) = match self.workload {
            Workload::Solo => timed(solo(server, prompts)).await,
            Workload::Prefill => together(server, &[user(prompts.story(1000))], Length::AtMost(1)).await,
            Workload::Crowd => {
                let chats: Vec<_> = (0..16).map(|_| user(prompts.story(60))).collect();
                together(server, &chats, Length::AtMost(REPLY_TOKENS)).await
            }
            Workload::Stall => {
                let (short, words) = (prompts.story(0), if sizes.images == 0 { 1500 } else { 0 });
                let long = prompts.story(words);
                let long = prompts.with_pictures(long, sizes.images, sizes.image_size)?;
                timed(stall(server, user(short), user(long))).await
            }
            Workload::Shared => {
                let system = message("system", prompts.words(500));
                let chat = |_| vec![system.clone(), message("user", prompts.story(8))];
                together(server, &Vec::from_iter((0..8).map(chat)), Length::AtMost(8)).await
            }
            Workload::Copy => {
                together(server, &[user(prompts.copy_task(16))], Length::AtMost(REPLY_TOKENS)).await
            }
            Workload::Picture => {
                let content =
                    prompts.with_pictures("What is in this picture?".into(), 1, sizes.image_size)?;
                together(server, &[user(content)], Length::AtMost(8)).await
            }
            Workload::Context => {
                let chat = user(prompts.story((level as usize).saturating_sub(REQUEST_TOKENS)));
                together(server, &[chat], Length::Exactly(sizes.output_tokens.get())).await
            }
            Workload::Concurrency => timed(sweep::closed_loop(server, prompts, sizes, level as usize)?).await,
            Workload::Rate => timed(sweep::open_loop(server, prompts, sizes, level)?).await,
        };

        let mut round = Round { exchanges: Vec::new(), errors: Vec::new(), elapsed, figure: None };
        for outcome in outcomes {
            match outcome {
                Ok(exchange) => round.exchanges.push(exchange),
                Err(error) => round.errors.push(format!("{error:#}")),
            }
        }
        // Failing fast must not pass for speed. Under a sweep's load, what still got through counts.
        if round.errors.is_empty() || self.level.is_some() {
            round.figure = round.measure(self.workload).filter(|figure| figure.is_finite());
        }
        Ok(round)
    }
}

impl Round {
    pub fn throughput(&self) -> f64 {
        self.exchanges.iter().map(|exchange| exchange.output_tokens).sum::<u64>() as f64
            / self.elapsed.as_secs_f64()
    }

    fn measure(&self, workload: Workload) -> Option<f64> {
        let first = self.exchanges.first()?;
        Some(match workload {
            Workload::Solo | Workload::Copy | Workload::Context => {
                let streaming: Duration = self.exchanges.iter().flat_map(Exchange::gaps).sum();
                self.exchanges.iter().map(tokens_after_first).sum::<u64>() as f64 / streaming.as_secs_f64()
            }
            Workload::Prefill => first.prompt_tokens()? as f64 / first.first_token().as_secs_f64(),
            Workload::Crowd | Workload::Concurrency | Workload::Rate => self.throughput(),
            Workload::Stall => first.gaps().max()?.as_secs_f64() * 1000.0,
            Workload::Shared => self.elapsed.as_secs_f64(),
            Workload::Picture => first.first_token().as_secs_f64(),
        })
    }
}

/// A conversation of one message.
fn user(content: impl Into<Value>) -> Vec<Value> {
    vec![message("user", content)]
}

fn tokens_after_first(exchange: &Exchange) -> u64 {
    exchange.output_tokens.saturating_sub(1)
}

async fn timed(work: impl Future<Output = Outcomes>) -> (Outcomes, Duration) {
    let start = Instant::now();
    (work.await, start.elapsed())
}

async fn together(server: &Server, chats: &[Vec<Value>], length: Length) -> (Outcomes, Duration) {
    timed(join_all(chats.iter().map(|chat| server.chat(chat, length)))).await
}

async fn solo(server: &Server, mut prompts: Prompts) -> Outcomes {
    let mut outcomes = Outcomes::new();
    for _ in 0..MAX_SOLO_REQUESTS {
        outcomes.push(server.chat(&user(prompts.story(8)), Length::AtMost(REPLY_TOKENS)).await);
        let measured: u64 = outcomes.iter().flatten().map(tokens_after_first).sum();
        if measured as usize >= REPLY_TOKENS - 1 || outcomes.iter().any(Result::is_err) {
            break;
        }
    }
    outcomes
}

/// Sends a long prompt while a reply streams. Gives the stream's outcome first.
async fn stall(server: &Server, short: Vec<Value>, long: Vec<Value>) -> Outcomes {
    let (signal, streaming) = oneshot::channel();
    let mut signal = Some(signal);
    let stream = server.watch_chat(&short, Length::Exactly(160), move |pieces| {
        if let Some(signal) = signal.take_if(|_| pieces >= PIECES_BEFORE_STALL) {
            let _ = signal.send(());
        }
    });
    let prefill = async {
        streaming.await.map_err(|_| anyhow!("the stream ended before the long prompt was due"))?;
        server.chat(&long, Length::AtMost(1)).await
    };
    let (stream, prefill) = tokio::join!(stream, prefill);
    vec![stream, prefill]
}
