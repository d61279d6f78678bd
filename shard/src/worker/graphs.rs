//! Records decode steps as CUDA graphs, one for each bucket of batch sizes, and replays them.

use std::rc::Rc;

use anyhow::{Context, Error, Result, ensure};
use candle_core::Tensor;
use tengen_cuda::{Gpu, Graph};
use tengen_proto::{Admission, BLOCK_TOKENS, Row, RowOutput};

use super::sample::{accept, draws};
use super::{Session, Worker};
use crate::model::{Batch, Caches, Run};
use crate::ops::cuda;
use crate::sampling::{self, Draws, Sampler, Staged};
use crate::sizing::Counts;

/// A graph launches the very kernels that it is compared with, but cuBLAS and NCCL may order their sums otherwise.
const TOLERANCE: f32 = 0.05;
/// A graph is checked where attention splits its context.
const POSITION: usize = cuda::SPLIT_CONTEXT;

/// Largest first.
#[derive(Default)]
pub struct Graphs(Vec<Rc<Bucket>>);

pub struct Bucket {
    rows: usize,
    graph: Graph,
    results: Option<Results>,
}

/// What rank 0 gets from a step.
struct Results {
    logits: Tensor,
    answers: Tensor,
}

impl Graphs {
    /// The smallest graph for a step in which each row only decodes one token.
    pub fn find(&self, rows: &[Row], batch: &Batch, caches: &Caches) -> Option<Rc<Bucket>> {
        let bucket = self.0.iter().rfind(|bucket| bucket.rows >= rows.len())?;
        let decodes = |row: &Row| row.token_ids.len() == 1 && row.samples == 1 && row.score_ids.is_empty();
        let is_plain = |run: &Run| caches.states.as_ref().is_none_or(|states| states.is_plain(run));
        (rows.iter().all(decodes) && batch.images().next().is_none() && batch.runs.iter().all(is_plain))
            .then(|| bucket.clone())
    }

    pub fn sizes(&self) -> Vec<usize> {
        self.0.iter().rev().map(|bucket| bucket.rows).collect()
    }
}

impl Worker {
    /// `sizes` come largest first, so that the others fit in that one's buffers. Any that fails is left out.
    pub(super) fn record_graphs(
        &self,
        gpu: &Gpu,
        session: &mut Session,
        counts: Counts,
        sizes: &[usize],
    ) -> Result<Vec<Error>> {
        let mut failures = Vec::new();
        for &rows in sizes {
            match self.record_checked(gpu, session, counts, rows)? {
                Ok(bucket) => session.graphs.0.push(Rc::new(bucket)),
                Err(error) => failures.push(error.context(format!("the graph for {rows} rows"))),
            }
        }
        Ok(failures)
    }

    /// Records a step, replays it on other tokens and positions, and runs those kernel by kernel. The inner error
    /// is one that every rank has, and can go on from.
    fn record_checked(
        &self,
        gpu: &Gpu,
        session: &mut Session,
        counts: Counts,
        rows: usize,
    ) -> Result<Result<Bucket>> {
        let (vocab_size, id_limit) = (self.decoder.config.vocab_size, session.limits.id_limit);
        let sampler = Sampler::admit(&Admission::default(), vocab_size, id_limit).map_err(Error::msg)?;
        // Rows that must share a block or a state are the same, and so write the same values.
        let places =
            [counts.blocks, counts.window_blocks, counts.states].into_iter().filter(|count| *count > 0);
        // A row has one block over and over, so it needs no prompt to have a context.
        let tables =
            (0..places.fold(rows, usize::min) as u32).map(|place| [place; POSITION / BLOCK_TOKENS + 1]);
        let tables = Vec::from_iter(tables);
        // A large bucket leaves a row for padding.
        let used = Vec::from_iter(tables.iter().cycle().take(if rows > 2 { rows - 1 } else { rows }));
        let step = |start: usize| {
            let runs = Vec::from_iter(used.iter().map(|&blocks| Run {
                start,
                len: 1,
                blocks,
                window_blocks: blocks,
                state: blocks[0] as usize,
                clears_state: true,
                adapter: (blocks[0] + 1) % (self.info.adapters.len() as u32 + 1),
                ..Run::default()
            }));
            let tokens =
                Vec::from_iter(runs.iter().map(|run| ((run.state + start + rows) % vocab_size) as u32));
            gpu.begin_step(Some(rows));
            let mut draws = Draws::new(gpu);
            tokens.iter().for_each(|id| draws.score(&sampler, *id));
            let wanted = (0..tokens.len() as u32).collect();
            (draws.stage(), Batch { tokens, runs, wanted })
        };
        let read = |staged: &Staged, results: &Option<Results>| match results {
            Some(Results { answers, .. }) => staged.read(gpu, answers),
            None => gpu.synchronize().map(|()| Vec::new()),
        };

        // Kernels and libraries load at their first use, which may not be in a graph.
        let (staged, batch) = step(0);
        self.decode(gpu, session, &batch, &staged)?;
        let longest = session.limits.longest.min(counts.blocks * BLOCK_TOKENS).max(POSITION + 1);
        let heap: usize =
            self.decoder.layout.pools.iter().map(|pool| cuda::most_heap_words(*pool, longest)).sum();
        gpu.reserve_inputs(gpu.staged_words() + rows * heap + sampling::GRAPH_HEAP_WORDS)?;

        let (staged, batch) = step(0);
        let (graph, results) =
            match self.on_all_ranks(gpu.record(|| self.decode(gpu, session, &batch, &staged)))? {
                Ok(recorded) => recorded,
                Err(error) => return Ok(Err(error)),
            };

        // The graph goes first, so that it finds none of its results in the cache.
        let (staged, batch) = step(POSITION);
        self.decoder.stage(&*self.compute.ops, &mut session.caches, &batch)?;
        let replayed = gpu.replay(&graph).and_then(|()| read(&staged, &results));
        let (staged, batch) = step(POSITION);
        let expected = read(&staged, &self.decode(gpu, session, &batch, &staged)?)?;
        let compared = replayed.and_then(|replayed| {
            let agree = |pair: (&Result<_, _>, &Result<_, _>)| match pair {
                (Ok(a), Ok(b)) => sampling::agree(a, b, TOLERANCE),
                (a, b) => a == b,
            };
            ensure!(replayed.iter().zip(&expected).all(agree), "its logprobs are not those of its kernels");
            Ok(())
        });
        Ok(self.on_all_ranks(compared)?.map(|()| Bucket { rows, graph, results }))
    }

    /// Fails this rank too if another has failed, since all must pad their steps alike.
    fn on_all_ranks<T>(&self, own: Result<T>) -> Result<Result<T>> {
        let all_succeeded = self.compute.collective.all(own.is_ok())?;
        Ok(own.and_then(|own| all_succeeded.then_some(own).context("it failed on another rank")))
    }

    /// All that a graph holds.
    fn decode(
        &self,
        gpu: &Gpu,
        session: &mut Session,
        batch: &Batch,
        staged: &Staged,
    ) -> Result<Option<Results>> {
        let states =
            self.decoder.forward(&self.compute, &mut session.caches, batch)?.context("no token is wanted")?;
        let results =
            |logits| Ok(Results { answers: staged.launch(gpu, &logits, session.limits.id_limit)?, logits });
        self.whole_logits(true, &states)?.map(results).transpose()
    }

    /// Samples too, unless a mask is awaited or the draws are too large for the graph. Then it gives the logits.
    pub(super) fn replay(
        &self,
        session: &mut Session,
        bucket: &Bucket,
        rows: &[Row],
        batch: &Batch,
        outputs: &mut [RowOutput],
    ) -> Result<Option<Tensor>> {
        let gpu = self.gpu.as_deref().context("there is no GPU")?;
        gpu.begin_step(Some(bucket.rows));
        let samples_now = bucket.results.is_some() && !rows.iter().any(|row| row.masked);
        let drawing = samples_now.then(|| draws(gpu, &session.samplers, rows, &[]));
        let staged = drawing.filter(|draws| draws.fit_a_graph(bucket.rows)).map(Draws::stage);
        if staged.is_none() {
            gpu.begin_step(Some(bucket.rows));
            Draws::new(gpu).stage();
        }
        self.decoder.stage(&*self.compute.ops, &mut session.caches, batch)?;
        gpu.replay(&bucket.graph)?;
        match (&bucket.results, staged) {
            (Some(Results { answers, .. }), Some(staged)) => {
                accept(&session.samplers, rows, staged.read(gpu, answers)?, outputs);
                Ok(None)
            }
            (results, _) => Ok(results.as_ref().map(|results| results.logits.clone())),
        }
    }
}
