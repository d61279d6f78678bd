//! The engine's loop, over real gRPC, against a shard that only counts upwards.

use std::{
    collections::HashMap,
    path::Path,
    pin::Pin,
    sync::mpsc::{Receiver, Sender, channel},
    time::Duration,
};

use clap::Parser;
use futures_util::{Stream, StreamExt, stream};
use tempfile::TempDir;
use tengen_engine::{
    Choice, Config, Constraint, Engine, EngineOptions, Event, Failure, Generation, Job, Rejection,
};
use tengen_proto::{
    InfoRequest, InfoResponse, RowOutput, Sampled, Sampling, StepRequest, StepResponse, Token, WarmupRequest,
    WarmupResponse,
    shard_server::{Shard, ShardServer},
    step_request::Work,
    step_response::Done,
};
use tokio::{net::UnixListener, time::timeout};
use tokio_stream::wrappers::UnixListenerStream;
use tonic::{Request, Response, Status, Streaming, transport::Server};

const VOCABULARY: u32 = 2000;
/// A pass that holds this token is refused.
const REFUSED: u32 = 1990;
/// A pass that holds this token is never answered.
const ENDLESS: u32 = 1999;
const PATIENCE: Duration = Duration::from_secs(60);

/// Answers a token with the next id, and a mask with the first id that it allows.
#[derive(Clone)]
struct Counter {
    plan_ahead: bool,
    /// Told of each pass as it begins, and whether it was planned ahead.
    passes: Sender<bool>,
    /// What each slot sampled in the last pass.
    sampled: HashMap<u32, u32>,
}

impl Counter {
    async fn answer(&mut self, requests: &mut Streaming<StepRequest>) -> Result<StepResponse, Status> {
        let mut next = async || requests.message().await.ok().flatten().and_then(|request| request.work);
        let Some(Work::Forward(forward)) = next().await else { return Err(Status::cancelled("closed")) };
        let _ = self.passes.send(forward.rows.iter().any(|row| row.follows_sample));
        let mut masks = Vec::new();
        if forward.rows.iter().any(|row| row.masked) {
            let Some(Work::Sample(sample)) = next().await else { return Err(Status::cancelled("no masks")) };
            masks = sample.masks;
        }
        let mut sampled = Sampled::default();
        let before = std::mem::take(&mut self.sampled);
        for mut row in forward.rows {
            if row.follows_sample {
                let token = before.get(&row.slot).filter(|_| self.plan_ahead && row.admission.is_none());
                row.token_ids[0] = *token.ok_or(Status::invalid_argument("no sample to follow"))?;
            }
            let id = match row.token_ids[row.token_ids.len() - 1] {
                REFUSED => return Err(Status::invalid_argument("a bad step")),
                ENDLESS => std::future::pending().await,
                _ if row.masked => masks.remove(0).allowed[0].trailing_zeros(),
                last => last + 1,
            };
            self.sampled.extend((row.samples > 0).then_some((row.slot, id)));
            let tokens = vec![Token { id, ..Token::default() }; row.samples as usize];
            sampled.rows.push(RowOutput { tokens, ..RowOutput::default() });
        }
        Ok(StepResponse { done: Some(Done::Sampled(sampled)) })
    }
}

#[tonic::async_trait]
impl Shard for Counter {
    type StepStream = Pin<Box<dyn Stream<Item = Result<StepResponse, Status>> + Send>>;

    async fn info(&self, _: Request<InfoRequest>) -> Result<Response<InfoResponse>, Status> {
        let info = InfoResponse {
            world_size: 1,
            vocab_size: VOCABULARY,
            context_length: 1024,
            plan_ahead: self.plan_ahead,
            ..Default::default()
        };
        Ok(info.into())
    }

    async fn warmup(&self, _: Request<WarmupRequest>) -> Result<Response<WarmupResponse>, Status> {
        Ok(WarmupResponse { blocks: 64, ..WarmupResponse::default() }.into())
    }

    async fn step(
        &self,
        request: Request<Streaming<StepRequest>>,
    ) -> Result<Response<Self::StepStream>, Status> {
        let answers =
            stream::unfold((self.clone(), request.into_inner()), |(mut shard, mut requests)| async move {
                Some((shard.answer(&mut requests).await, (shard, requests)))
            });
        Ok(Response::new(Box::pin(answers)))
    }
}

#[derive(Parser)]
struct Flags {
    #[command(flatten)]
    options: EngineOptions,
}

fn config(flags: &str) -> Config {
    let Flags { options } = Flags::parse_from(format!("test {flags}").split_whitespace());
    Config { options, tokenizer_vocab_size: VOCABULARY, max_total_tokens: None }
}

/// Also gives a message for each pass.
fn serve(socket: &Path, plan_ahead: bool) -> Receiver<bool> {
    let connections = UnixListenerStream::new(UnixListener::bind(socket).unwrap());
    let (sender, passes) = channel();
    let shard = Counter { plan_ahead, passes: sender, sampled: HashMap::new() };
    tokio::spawn(Server::builder().serve_with_incoming(ShardServer::new(shard), connections));
    passes
}

async fn start(flags: &str, plan_ahead: bool) -> (Engine, Receiver<bool>) {
    let folder = TempDir::new().unwrap();
    let socket = folder.path().join("0");
    let passes = serve(&socket, plan_ahead);
    (Engine::connect(vec![socket], config(flags)).await.unwrap(), passes)
}

fn submit(
    engine: &Engine,
    token: u32,
    max_tokens: usize,
    constraint: Option<Box<dyn Constraint>>,
) -> Generation {
    let choices = vec![Choice { constraint, ..Choice::default() }];
    engine.submit(Job { prompt: vec![token], choices, max_tokens, ..Job::default() }).unwrap().remove(0)
}

/// The tokens, and the failure if there is one.
async fn read(generation: Generation) -> (Vec<u32>, Option<Failure>) {
    let events: Vec<_> = timeout(PATIENCE, generation.collect()).await.unwrap();
    let id = |event: &Event| if let Event::Token { token, .. } = event { Some(token.id) } else { None };
    (events.iter().flatten().filter_map(id).collect(), events.into_iter().find_map(Result::err))
}

#[tokio::test]
async fn planning_ahead_changes_no_token() {
    for plan_ahead in [false, true] {
        let (engine, passes) = start("--max-batch-size 3", plan_ahead).await;
        assert_eq!(read(submit(&engine, 0, 100, None)).await, ((1..=100).collect(), None));
        // All but the prompt's pass and the one after it.
        assert_eq!(passes.try_iter().filter(|&ahead| ahead).count(), if plan_ahead { 98 } else { 0 });

        // Some end at their limit and some at 130, and each hands its slot to one that waits.
        let job = |first| Job {
            prompt: vec![first],
            choices: vec![Choice::default()],
            max_tokens: 70,
            eos_ids: vec![130],
            ..Job::default()
        };
        let firsts = [0, 100, 10, 127, 90, 20, 129, 80];
        for (first, generation) in firsts.map(|first| (first, engine.submit(job(first)).unwrap().remove(0))) {
            assert_eq!(read(generation).await, ((first + 1..=130).take(70).collect(), None));
        }
        assert_eq!(passes.try_iter().any(|ahead| ahead), plan_ahead);
    }
}

#[tokio::test]
async fn a_draft_model_stops_planning_ahead_only_where_it_can_draft() {
    let folder = TempDir::new().unwrap();
    let [served, draft] = ["0", "draft"].map(|name| folder.path().join(name));
    let (passes, drafts) = (serve(&served, true), serve(&draft, true));
    let config = config("--draft-tokens 1");
    let engine = Engine::connect_with_draft(vec![served], Some(draft), config).await.unwrap();
    for (streams, is_crowd) in [(40, true), (1, false)] {
        let choices = Vec::from_iter((0..streams).map(|_| Choice::default()));
        for generation in
            engine.submit(Job { prompt: vec![0], choices, max_tokens: 20, ..Job::default() }).unwrap()
        {
            assert_eq!(read(generation).await.0.len(), 20);
        }
        assert_eq!(passes.try_iter().filter(|&ahead| ahead).count() > 0, is_crowd);
        assert_eq!(drafts.try_iter().count() == 0, is_crowd);
    }
}

#[tokio::test]
async fn an_unread_generation_pauses_holds_nobody_up_and_loses_nothing() {
    for plan_ahead in [false, true] {
        let (engine, passes) = start("--max-batch-size 1", plan_ahead).await;
        let unread = submit(&engine, 0, 5000, None);
        assert_eq!(read(submit(&engine, 7, 2, None)).await, (vec![8, 9], None));
        // A step is under way by the time that the 256th token is found to be unread.
        assert_eq!(passes.try_iter().count(), 257 + 2);
        assert_eq!(read(unread).await, ((1..1024).collect(), None));
    }
}

#[tokio::test]
async fn a_dropped_generation_takes_no_step_but_those_in_flight() {
    for (plan_ahead, in_flight) in [(false, 1), (true, 2)] {
        let (engine, passes) = start("--max-batch-size 1", plan_ahead).await;
        let mut leaver = submit(&engine, 0, 200, None);
        leaver.next().await;
        // The shard runs on this thread, so it has stood still since.
        passes.try_iter().for_each(drop);
        drop(leaver);
        read(submit(&engine, 7, 2, None)).await;
        assert!(passes.try_iter().count() <= in_flight + 2);
    }
}

/// Allows only 1, then 2, then 3, and then ends with `finally`.
struct Ladder {
    last: u32,
    finally: fn() -> Result<Vec<u8>, String>,
    passes: Option<Receiver<bool>>,
}

impl Constraint for Ladder {
    fn mask(&mut self) -> Result<Vec<u8>, String> {
        if let Some(passes) = &self.passes {
            passes.recv_timeout(PATIENCE).map_err(|_| "the pass waits for the mask")?;
        }
        if self.last < 3 { Ok(vec![2 << self.last]) } else { (self.finally)() }
    }

    fn accept(&mut self, token: u32) -> Result<(), String> {
        self.last = token;
        Ok(())
    }
}

#[tokio::test]
async fn a_mask_is_computed_while_its_pass_runs() {
    for plan_ahead in [false, true] {
        let (engine, passes) = start("", plan_ahead).await;
        let ladder = Ladder { last: 0, finally: || Ok(vec![1]), passes: Some(passes) };
        assert_eq!(read(submit(&engine, 50, 5, Some(Box::new(ladder)))).await, (vec![1, 2, 3, 0, 1], None));
    }
}

#[tokio::test]
async fn a_broken_constraint_ends_its_own_choice_alone() {
    for plan_ahead in [false, true] {
        let (engine, _) = start("", plan_ahead).await;
        let check = async |finally, reason: &str| {
            let free = submit(&engine, 100, 20, None);
            let bound = submit(&engine, 50, 9, Some(Box::new(Ladder { last: 0, finally, passes: None })));
            assert_eq!(read(bound).await, (vec![1, 2, 3], Some(Failure::Request(reason.into()))));
            assert_eq!(read(free).await, ((101..=120).collect(), None));
        };
        check(|| Err("too complex".into()), "too complex").await;
        check(|| Ok(vec![0]), "the grammar allows no further token").await;
        check(|| panic!("a bug"), "the grammar could not be followed").await;
    }
}

const REFUSAL: &str = "rank 0 failed while running a step: a bad step";
const HANG: &str = "rank 0 hung while running a step: no answer for 2 s (--step-timeout)";

#[tokio::test]
async fn a_failed_step_ends_every_generation_with_the_first_cause() {
    for (token, flags, cause) in [(REFUSED, "", REFUSAL), (ENDLESS, "--step-timeout 2", HANG)] {
        let (engine, _) = start(flags, false).await;
        let (bystander, culprit) = (submit(&engine, 0, 900, None), submit(&engine, token, 1, None));
        assert_eq!(read(culprit).await.1, Some(Failure::Engine(cause.into())));
        assert_eq!(read(bystander).await.1, Some(Failure::Engine(cause.into())));
        engine.stop("a later cause");
        assert_eq!(engine.failed().await, cause);
        assert_eq!(engine.submit(Job::default()).err(), Some(Rejection::Unavailable(cause.into())));
    }
}

#[tokio::test]
async fn so_does_one_that_was_planned_ahead() {
    for (token, flags, cause) in [(REFUSED, "", REFUSAL), (ENDLESS, "--step-timeout 2", HANG)] {
        let (engine, _) = start(flags, true).await;
        // The fifth pass is at fault, and nothing is sent after it.
        let (_, failure) = read(submit(&engine, token - 4, 5, None)).await;
        assert_eq!(failure, Some(Failure::Engine(cause.into())));
    }
}

#[tokio::test]
async fn a_job_that_a_shard_would_refuse_is_never_queued() {
    let (engine, _) = start("", false).await;
    let check = |prompt, temperature, reason: &str| {
        let choices =
            vec![Choice { sampling: Sampling { temperature, ..Sampling::default() }, constraint: None }];
        let outcome = engine.submit(Job { prompt, choices, max_tokens: 1, ..Job::default() });
        assert_eq!(outcome.err(), Some(Rejection::Invalid(reason.into())));
    };
    check(vec![], 0.0, "the prompt has no tokens");
    check(vec![0; 1024], 0.0, "the prompt is 1024 tokens; this server accepts at most 1023");
    check(vec![VOCABULARY], 0.0, "token id 2000 is outside the model's 2000 tokens");
    check(vec![0], f32::NAN, "temperature cannot be NaN");
}

#[tokio::test]
async fn a_rank_that_never_joins_is_named() {
    let folder = TempDir::new().unwrap();
    let failure = Engine::connect(vec![folder.path().join("0")], config("--step-timeout 0.05")).await.err();
    assert!(failure.unwrap().to_string().starts_with("rank 0 never joined: nothing listens at"));
}
