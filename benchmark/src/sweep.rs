//! Offers conversations at a set concurrency or rate. They are all made up before the clock starts.

use std::num::NonZeroUsize;
use std::time::Duration;

use anyhow::Result;
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use crate::client::{Length, Outcomes, Server};
use crate::options::SweepSizes;
use crate::prompts::{Prompts, REQUEST_TOKENS, message};

const CONVERSATIONS_FOR_A_CLIENT: usize = 2;
const CONVERSATIONS_FOR_A_RATE: usize = 32;

/// Each client starts its next conversation when its last has ended.
pub fn closed(
    server: &Server,
    mut prompts: Prompts,
    sizes: &SweepSizes,
    clients: usize,
) -> Result<impl Future<Output = Outcomes>> {
    let scripts = scripts(&mut prompts, sizes, CONVERSATIONS_FOR_A_CLIENT * clients)?;
    Ok(stream::iter(scripts).map(|script| converse(server, script, sizes)).buffer_unordered(clients).concat())
}

/// Conversations start at random times, whether or not the server keeps up.
pub fn open(
    server: &Server,
    mut prompts: Prompts,
    sizes: &SweepSizes,
    rate: f64,
) -> Result<impl Future<Output = Outcomes>> {
    let scripts = scripts(&mut prompts, sizes, CONVERSATIONS_FOR_A_RATE)?;
    Ok(async move {
        let (start, mut offset) = (Instant::now(), Duration::ZERO);
        let conversations = scripts.into_iter().map(|script| {
            let arrival = start + offset;
            offset += prompts.pause(rate);
            async move {
                sleep_until(arrival).await;
                converse(server, script, sizes).await
            }
        });
        join_all(conversations).await.into_iter().flatten().collect()
    })
}

/// The user's turns of each conversation.
fn scripts(prompts: &mut Prompts, sizes: &SweepSizes, usual_count: usize) -> Result<Vec<Vec<Value>>> {
    let mut turn = |turn| {
        let text = prompts.story(sizes.prompt_tokens.saturating_sub(REQUEST_TOKENS));
        let pictures = if turn == 0 { sizes.images } else { 0 };
        Ok(message("user", prompts.illustrated(text, pictures, sizes.image_size)?))
    };
    let count = sizes.conversations.map_or(usual_count, NonZeroUsize::get);
    (0..count).map(|_| (0..sizes.turns.get()).map(&mut turn).collect()).collect()
}

async fn converse(server: &Server, script: Vec<Value>, sizes: &SweepSizes) -> Outcomes {
    let (mut history, mut outcomes) = (Vec::new(), Outcomes::new());
    for turn in script {
        history.push(turn);
        outcomes.push(server.chat(&history, Length::Exactly(sizes.output_tokens.get())).await);
        let Some(Ok(exchange)) = outcomes.last() else { break };
        history.push(message("assistant", exchange.text.clone()));
    }
    outcomes
}
