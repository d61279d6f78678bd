//! Waits for the ranks to start, and takes them through `Info` and `Warmup`.

use std::error::Error;
use std::io;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::future::try_join_all;
use hyper_util::rt::TokioIo;
use tengen_proto::shard_client::ShardClient;
use tengen_proto::{
    InfoRequest, InfoResponse, MAX_MESSAGE_BYTES, StepRequest, WarmupRequest, WarmupResponse,
};
use tokio::net::UnixStream;
use tokio::sync::mpsc;
use tokio::time::{Instant, sleep, sleep_until};
use tokio_stream::wrappers::UnboundedReceiverStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Response, Status};

use super::faults::{diagnose, first_to_hang};
use super::{Rank, Shards};
use crate::EngineOptions;

const SOCKET_POLL: Duration = Duration::from_millis(4);

impl Shards {
    /// Also returns what rank 0 has loaded, and the blocks and states that every rank has room for.
    pub async fn connect(
        sockets: Vec<PathBuf>,
        warmup: WarmupRequest,
        options: &EngineOptions,
    ) -> Result<(Self, InfoResponse, WarmupResponse), String> {
        if sockets.is_empty() {
            return Err("no shard socket was given".into());
        }
        let dials = sockets.iter().enumerate().map(|(rank, path)| dial(rank, path, options.step_timeout));
        let channels = try_join_all(dials).await?;
        let startup = Startup { channels, options, deadline: Instant::now() + options.startup_timeout };

        let infos =
            startup.on_all("loading the model", async |mut rank| rank.info(InfoRequest {}).await).await?;
        let info = check_infos(infos, &sockets)?;

        // An image that cannot be cut may come on top of a step's budget.
        let max_step_tokens = warmup.max_step_tokens.saturating_add(info.whole_span_tokens);
        let warmup = WarmupRequest { collective_id: info.collective_id.clone(), max_step_tokens, ..warmup };
        let warm = startup.on_all("warming up", async |mut rank| rank.warmup(warmup.clone()).await).await?;
        let least = |count: fn(&WarmupResponse) -> u32| warm.iter().map(count).min().unwrap_or(0);
        let room = WarmupResponse {
            blocks: least(|rank| rank.blocks),
            window_blocks: least(|rank| rank.window_blocks),
            states: least(|rank| rank.states),
            snapshots: least(|rank| rank.snapshots),
        };

        let open = async |mut rank: ShardClient<Channel>| {
            let (requests, outgoing) = mpsc::unbounded_channel::<StepRequest>();
            let answers = rank.step(UnboundedReceiverStream::new(outgoing)).await?;
            Ok(answers.map(|answers| Rank { requests, answers, owes_answer: false }))
        };
        let ranks = startup.on_all("opening its stream", open).await?;
        Ok((Self { ranks, channels: startup.channels, step_timeout: options.step_timeout }, info, room))
    }
}

async fn dial(rank: usize, path: &Path, timeout: Duration) -> Result<Channel, String> {
    let deadline = Instant::now() + timeout;
    let never_joined = |error: &dyn Error| {
        let (seconds, path) = (timeout.as_secs_f64(), path.display());
        format!(
            "rank {rank} never joined: nothing listens at {path} after {seconds} s (--step-timeout): {error}"
        )
    };
    let stream = loop {
        match UnixStream::connect(path).await {
            Ok(stream) => break stream,
            Err(error) if Instant::now() >= deadline => return Err(never_joined(&error)),
            Err(_) => sleep(SOCKET_POLL).await,
        }
    };
    // A rank that comes back has lost its cache, so this one connection is all there will be.
    let mut stream = Some(TokioIo::new(stream));
    let connector = tower::service_fn(move |_| {
        std::future::ready(stream.take().ok_or_else(|| io::Error::from(io::ErrorKind::NotConnected)))
    });
    Ok(Endpoint::from_static("http://shard").connect_with_connector_lazy(connector))
}

struct Startup<'a> {
    channels: Vec<Channel>,
    options: &'a EngineOptions,
    deadline: Instant,
}

impl Startup<'_> {
    /// Makes a call on all ranks at once. It may take long, so long as every rank shows signs of life.
    async fn on_all<T>(
        &self,
        doing: &str,
        call: impl AsyncFn(ShardClient<Channel>) -> Result<Response<T>, Status>,
    ) -> Result<Vec<T>, String> {
        let call = &call;
        let calls = self.channels.iter().enumerate().map(|(rank, channel)| async move {
            let client = ShardClient::new(channel.clone()).max_decoding_message_size(MAX_MESSAGE_BYTES);
            tokio::select! {
                answer = call(client) => match answer {
                    Ok(answer) => Ok(answer.into_inner()),
                    Err(status) => Err(diagnose(&self.channels, rank, &status, doing).await),
                },
                () = sleep_until(self.deadline) => {
                    let seconds = self.options.startup_timeout.as_secs_f64();
                    Err(format!("rank {rank} was still {doing} after {seconds} s (--startup-timeout)"))
                }
            }
        });
        tokio::select! {
            biased;
            answers = try_join_all(calls) => answers,
            cause = first_to_hang(&self.channels, self.options.step_timeout, doing) => Err(cause),
        }
    }
}

/// Rank 0's description, if all ranks are where they should be and have loaded the same model.
fn check_infos(infos: Vec<InfoResponse>, sockets: &[PathBuf]) -> Result<InfoResponse, String> {
    let model = |info: &InfoResponse| {
        (info.model_type.clone(), info.parameters, info.vocab_size, info.dtype.clone(), info.adapters.clone())
    };
    let first = &infos[0];
    for (rank, (info, socket)) in infos.iter().zip(sockets).enumerate() {
        let (socket, ranks) = (socket.display(), sockets.len());
        if (info.rank as usize, info.world_size as usize) != (rank, ranks) {
            let found = format!("rank {} of {}", info.rank, info.world_size);
            return Err(format!(
                "the shard at {socket} is {found}, but rank {rank} of {ranks} belongs there"
            ));
        }
        if model(info) != model(first) {
            return Err(format!("rank {rank} has not loaded the same model as rank 0"));
        }
    }
    Ok(first.clone())
}
