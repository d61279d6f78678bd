//! The loop that carries plans to the shards and their answers back.

use std::collections::HashMap;
use std::time::Instant;

use tengen_proto::step_request::Work;
use tengen_proto::step_response::Done;
use tengen_proto::{Encode, Forward};
use tokio::sync::mpsc;

use crate::link::Command;
use crate::masks::Masks;
use crate::scheduler::{Plan, Scheduler, SequenceId, Update};
use crate::sender::EventSender;
use crate::shards::Shards;
use crate::telemetry::Telemetry;
use crate::{Choice, Event};

const WRONG_ANSWER: &str = "rank 0 gave an answer that does not match the step";

pub struct Driver {
    scheduler: Scheduler,
    shards: Shards,
    inbox: mpsc::UnboundedReceiver<Command>,
    senders: HashMap<SequenceId, EventSender>,
    masks: Masks,
    telemetry: Telemetry,
}

impl Driver {
    pub fn new(scheduler: Scheduler, shards: Shards, inbox: mpsc::UnboundedReceiver<Command>) -> Self {
        let mut telemetry = Telemetry::new();
        telemetry.observe(&scheduler);
        Self { scheduler, shards, inbox, senders: HashMap::new(), masks: Masks::default(), telemetry }
    }

    /// Runs until nobody can send it work, or until the shards fail.
    pub async fn run(&mut self) -> Result<(), String> {
        loop {
            let began = Instant::now();
            while let Ok(command) = self.inbox.try_recv() {
                self.handle(command);
            }
            match self.scheduler.plan() {
                Some(Plan::Forward(forward, ids)) => self.forward(forward, &ids, began).await?,
                Some(Plan::Encode(encode, hash)) => self.encode(encode, &hash, began).await?,
                None => {
                    self.report();
                    tokio::select! {
                        cause = self.shards.broken() => return Err(cause),
                        command = self.inbox.recv() => match command {
                            Some(command) => self.handle(command),
                            None => return Ok(()),
                        },
                    }
                }
            }
        }
    }

    fn handle(&mut self, command: Command) {
        match command {
            Command::Submit { first, request, choices, senders } => {
                let ids = (first.0..).map(SequenceId);
                self.senders.extend(ids.clone().zip(senders));
                let choices = ids.zip(choices).map(|(id, Choice { sampling, constraint })| {
                    (sampling, constraint.map(|constraint| self.masks.insert(id, constraint)).is_some())
                });
                self.scheduler.add(first, request, choices.collect());
            }
            Command::Cancel(id) => {
                self.scheduler.cancel(id);
                self.forget(id);
            }
            Command::CaughtUp(id) => {
                self.scheduler.set_paused(id, self.senders.get(&id).is_some_and(EventSender::is_backed_up));
            }
        }
    }

    async fn forward(&mut self, forward: Forward, ids: &[SequenceId], began: Instant) -> Result<(), String> {
        self.launch(Work::Forward(forward.clone())).await;
        let method = self.telemetry.begin(&forward);
        let masked: Vec<_> =
            (ids.iter().zip(&forward.rows)).filter(|(_, row)| row.masked).map(|(&id, _)| id).collect();
        let mut errors = HashMap::new();
        if !masked.is_empty() {
            let sample;
            (sample, errors) = self.masks.compute(&masked).await?;
            self.shards.send(Work::Sample(sample));
        }
        let mut sampled = match self.shards.receive().await {
            Ok(Done::Sampled(sampled)) if sampled.rows.len() == ids.len() => sampled,
            other => {
                self.telemetry.fail(method);
                return Err(other.err().unwrap_or_else(|| WRONG_ANSWER.into()));
            }
        };
        let mut outputs = std::mem::take(&mut sampled.rows);
        for (id, output) in ids.iter().zip(&mut outputs) {
            if let Some(error) = errors.remove(id) {
                output.error = error;
            }
        }
        self.scheduler.commit_forward(&forward, ids, outputs, began.elapsed());
        self.telemetry.finish(method, &sampled, began.elapsed());
        Ok(())
    }

    async fn encode(&mut self, encode: Encode, hash: &[u8; 32], began: Instant) -> Result<(), String> {
        let pieces = encode.pieces;
        self.launch(Work::Encode(encode)).await;
        let Done::Encoded(encoded) = self.shards.receive().await? else { return Err(WRONG_ANSWER.into()) };
        self.scheduler.commit_encode(hash, pieces, &encoded, began.elapsed());
        self.telemetry.encoded(began.elapsed());
        Ok(())
    }

    /// Sends a step before it reports the last one, so that the shards are never idle.
    async fn launch(&mut self, work: Work) {
        self.shards.send(work);
        tokio::task::yield_now().await;
        self.report();
    }

    fn report(&mut self) {
        // Metrics come first: a reader that has seen its last token may ask for them at once.
        self.telemetry.observe(&self.scheduler);
        let now = Instant::now();
        for (id, update) in self.scheduler.take_updates() {
            let Some(sender) = self.senders.get_mut(&id) else { continue };
            let ended = matches!(update, Update::Ended(_));
            if let Update::Event { event: Event::Token { token, .. }, .. } = &update {
                self.masks.sampled(id, token.id);
            }
            let adds_to_backlog = matches!(update, Update::Event { .. });
            sender.write(update, now);
            if ended {
                self.forget(id);
            } else if adds_to_backlog && sender.is_backed_up() {
                self.scheduler.set_paused(id, true);
            }
        }
    }

    fn forget(&mut self, id: SequenceId) {
        self.senders.remove(&id);
        self.masks.remove(id);
    }
}
