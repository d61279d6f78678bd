//! Packs the texts of many calls into steps. Callers take turns text by text, and so do a caller's calls.

use std::collections::{BTreeMap, VecDeque};

use tengen_proto::{Embed, Embedded, Embedding, Text};
use tokio::sync::oneshot;

use crate::Call;
use crate::scheduler::CallerId;

pub type Reply = oneshot::Sender<Vec<Vec<f32>>>;
/// A job, and the index of a text in it.
type Place = (u64, usize);

struct Job {
    call: Call,
    /// The texts that fit a step and those that do not, each with its index.
    waiting: [VecDeque<(usize, Text)>; 2],
    vectors: Vec<Vec<f32>>,
    missing: usize,
    reply: Reply,
    last_turn: u64,
}

pub struct Queue {
    limits: Embedding,
    jobs: BTreeMap<u64, Job>,
    last_turns: BTreeMap<CallerId, u64>,
    /// Counts arrivals and turns.
    clock: u64,
    /// The long text that the shards have begun.
    unfinished: Option<Place>,
    /// The texts of the step in flight.
    running: Vec<Place>,
    ran_a_piece: bool,
}

impl Queue {
    pub fn new(limits: Embedding) -> Self {
        let (jobs, last_turns, running) = Default::default();
        Self { limits, jobs, last_turns, clock: 0, unfinished: None, running, ran_a_piece: false }
    }

    /// There must be at least one text.
    pub fn add(&mut self, call: Call, texts: Vec<Text>, reply: Reply) {
        self.clock += 1;
        let (missing, mut waiting) = (texts.len(), [VecDeque::new(), VecDeque::new()]);
        for (index, text) in texts.into_iter().enumerate() {
            waiting[usize::from(text.token_ids.len() > self.limits.step_tokens as usize)]
                .push_back((index, text));
        }
        self.last_turns.entry(call.owner.caller).or_insert(self.clock);
        let job =
            Job { call, waiting, vectors: vec![Vec::new(); missing], missing, reply, last_turn: self.clock };
        self.jobs.insert(self.clock, job);
    }

    /// The texts that have no vector yet.
    pub fn len(&self) -> usize {
        self.jobs.values().map(|job| job.missing).sum()
    }

    /// Steps of short texts and pieces of a long one alternate.
    pub fn plan(&mut self) -> Option<Embed> {
        self.jobs.retain(|_, job| !job.reply.is_closed());
        self.last_turns.retain(|caller, _| self.jobs.values().any(|job| job.call.owner.caller == *caller));
        self.unfinished.take_if(|(job, _)| !self.jobs.contains_key(job));
        let embed = match self.ran_a_piece {
            true => self.pack().or_else(|| self.piece()),
            false => self.piece().or_else(|| self.pack()),
        }?;
        self.ran_a_piece = embed.in_pieces;
        Some(embed)
    }

    fn pack(&mut self) -> Option<Embed> {
        let (mut texts, mut room) = (Vec::new(), self.limits.step_tokens as usize);
        while texts.len() < self.limits.step_texts as usize
            && let Some((place, text)) = self.take(false, room)
        {
            room -= text.token_ids.len();
            self.running.push(place);
            texts.push(text);
        }
        (!texts.is_empty()).then_some(Embed { texts, in_pieces: false })
    }

    fn piece(&mut self) -> Option<Embed> {
        let (place, text) = match self.unfinished {
            Some(place) => (place, None),
            None => self.take(true, usize::MAX).map(|(place, text)| (place, Some(text)))?,
        };
        self.running.push(place);
        Some(Embed { texts: Vec::from_iter(text), in_pieces: true })
    }

    /// The text whose turn it is, if it fits `room`. Otherwise it keeps its turn, so that none is passed over for ever.
    fn take(&mut self, long: bool, room: usize) -> Option<(Place, Text)> {
        let lane = usize::from(long);
        let (id, job) = self.jobs.iter_mut().filter(|(_, job)| !job.waiting[lane].is_empty()).min_by_key(
            |(_, job)| (self.last_turns.get(&job.call.owner.caller), job.call.owner.priority, job.last_turn),
        )?;
        let (index, text) = job.waiting[lane].pop_front_if(|(_, text)| text.token_ids.len() <= room)?;
        self.clock += 1;
        job.last_turn = self.clock;
        self.last_turns.insert(job.call.owner.caller, self.clock);
        _ = job.call.started.set(());
        Some(((*id, index), text))
    }

    /// Takes the answer to the latest plan, and gives the number of texts that it finished.
    pub fn commit(&mut self, Embedded { vectors, unfinished }: Embedded) -> Result<usize, &'static str> {
        let running = std::mem::take(&mut self.running);
        if self.ran_a_piece {
            self.unfinished = running.first().copied().filter(|_| unfinished);
        }
        let finished = if self.ran_a_piece && unfinished { 0 } else { running.len() };
        if vectors.len() != finished
            || vectors.iter().any(|vector| vector.values.len() != self.limits.dimensions as usize)
        {
            return Err("rank 0 did not give a vector for each text");
        }
        for ((id, index), vector) in running.into_iter().zip(vectors) {
            let Some(job) = self.jobs.get_mut(&id) else { continue };
            (job.vectors[index], job.missing) = (vector.values, job.missing - 1);
            if job.missing == 0
                && let Some(job) = self.jobs.remove(&id)
            {
                // A client that has left needs no answer.
                _ = job.reply.send(job.vectors);
            }
        }
        Ok(finished)
    }
}

#[cfg(test)]
mod tests {
    use tengen_proto::Vector;

    use super::*;

    fn queue() -> Queue {
        Queue::new(Embedding { dimensions: 1, step_tokens: 10, step_texts: 4 })
    }

    /// Each text is its id, so many times.
    fn add(queue: &mut Queue, call: Call, texts: &[(u32, usize)]) -> oneshot::Receiver<Vec<Vec<f32>>> {
        let (reply, answer) = oneshot::channel();
        let text = |&(id, length): &(u32, usize)| Text { token_ids: vec![id; length], ..Text::default() };
        queue.add(call, texts.iter().map(text).collect(), reply);
        answer
    }

    /// Runs a step that gives each text its id, and says which texts it had.
    fn step(queue: &mut Queue) -> Vec<u32> {
        let ids = Vec::from_iter(queue.plan().unwrap().texts.iter().map(|text| text.token_ids[0]));
        let vectors = ids.iter().map(|id| Vector { values: vec![*id as f32] }).collect();
        queue.commit(Embedded { vectors, unfinished: false }).unwrap();
        ids
    }

    #[test]
    fn callers_take_turns_however_many_calls_each_has() {
        let mut queue = queue();
        let calls = [("a", 0, 1), ("a", 0, 2), ("a", -1, 3), ("b", 0, 4)];
        let _answers =
            calls.map(|(caller, priority, id)| add(&mut queue, Call::new(caller, priority), &[(id, 1); 3]));
        assert_eq!([0; 3].map(|_| step(&mut queue)), [[3, 4, 3, 4], [3, 4, 1, 2], [1, 2, 1, 2]]);
        assert!(queue.plan().is_none());
    }

    #[test]
    fn vectors_come_back_in_order_whatever_step_had_them() {
        let mut queue = queue();
        let mut answer = add(&mut queue, Call::new("a", 0), &[(1, 6), (2, 11), (3, 5), (4, 5)]);
        assert_eq!([0; 3].map(|_| step(&mut queue)), [vec![2], vec![1], vec![3, 4]]);
        assert_eq!(answer.try_recv().unwrap(), [[1.0], [2.0], [3.0], [4.0]]);
    }

    #[test]
    fn short_texts_pass_between_pieces_and_an_abandoned_text_is_dropped() {
        let mut queue = queue();
        let long = add(&mut queue, Call::new("a", 0), &[(1, 99)]);
        let piece = |queue: &mut Queue| {
            let embed = queue.plan().unwrap();
            queue.commit(Embedded { vectors: Vec::new(), unfinished: true }).unwrap();
            (embed.in_pieces, embed.texts.len())
        };
        assert_eq!(piece(&mut queue), (true, 1));
        let _short = add(&mut queue, Call::new("a", 0), &[(2, 3)]);
        assert_eq!(step(&mut queue), [2]);
        assert_eq!(piece(&mut queue), (true, 0));
        drop(long);
        assert!(queue.plan().is_none() && queue.len() == 0);
    }
}
