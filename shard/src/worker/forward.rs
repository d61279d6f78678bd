//! Runs one `Forward`: the pass, then the scores and samples that its rows ask for.

use std::borrow::Cow;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use candle_core::Tensor;
use tengen_proto::step_request::Work;
use tengen_proto::{Forward, Mask, Row, RowOutput, Sample, Sampled, SlotId, StepRequest};

use super::validate::blocks_of;
use super::{Fault, Next, Session, TEXT_ONLY, Worker, malformed, states};
use crate::model::{Batch, ImageRun, Run};

/// Prompts are scored this many logits at a time.
const SCORED_LOGITS: usize = 1 << 22;

impl Worker {
    pub(super) fn forward(
        &self,
        session: &mut Session,
        mut forward: Forward,
        next: Next,
    ) -> Result<Sampled, Fault> {
        let started = Instant::now();
        let admitted =
            session.limits.check(&forward, |slot| session.samplers.contains_key(&slot)).map_err(malformed)?;
        states::check(session.caches.states.as_ref(), &forward).map_err(malformed)?;
        forward.rows.iter().try_for_each(|row| self.check_adapter(row.adapter))?;
        let followed = followed_tokens(session, &forward.rows).map_err(malformed)?;
        let followers = forward.rows.iter_mut().filter(|row| row.follows_sample);
        followers
            .zip(self.compute.collective.broadcast(followed)?)
            .for_each(|(row, id)| row.token_ids[0] = id);
        let rows = forward.rows.as_slice();
        let window_tables: Vec<_> = rows.iter().map(|row| session.limits.window_table(row)).collect();
        let images =
            rows.iter().map(|row| self.images(row)).collect::<Result<Vec<_>>>().map_err(malformed)?;
        let batch = self.batch(rows, &window_tables, &images, session.limits.longest);

        session.samplers.extend(admitted.into_iter().map(|(slot, sampler)| (slot, Mutex::new(sampler))));
        session.sampled.clear();
        session.caches.copy_blocks(false, &forward.copies)?;
        let apart = session.limits.window.is_some();
        session.caches.copy_blocks(true, if apart { &forward.window_copies } else { &forward.copies })?;
        if let Some(states) = &mut session.caches.states {
            states::prepare(states, &forward)?;
        }
        if rows.is_empty() {
            return Ok(Sampled::default());
        }

        let mut outputs = vec![RowOutput::default(); rows.len()];
        let unsampled = match session.graphs.find(rows, &batch, &session.caches) {
            Some(bucket) => self.replay(session, &bucket, rows, &batch, &mut outputs)?,
            None => self.pass(session, rows, &batch, &mut outputs)?,
        };
        if let Some(gpu) = &self.gpu {
            // The router plans by this time, so it must be the device's.
            gpu.synchronize()?;
        }
        let (forward_time, masks) = (started.elapsed(), self.masks(rows, next)?);
        let mut sample_time = Duration::ZERO;
        if let Some(logits) = unsampled {
            let started = Instant::now();
            self.sample(session, rows, &logits, &masks, &mut outputs)?;
            sample_time = started.elapsed();
        }
        if let Some(gpu) = &self.gpu {
            let (rank, tokens, calls) = (self.split.rank, batch.tokens.len(), gpu.take_calls());
            tracing::debug!("Rank {rank} ran {tokens} tokens in {} rows: {calls}", rows.len());
        }

        for (row, output) in rows.iter().zip(&outputs).filter(|(row, _)| row.samples > 0) {
            session.sampled.insert(SlotId(row.slot), output.tokens.last().map_or(0, |token| token.id));
        }
        let [forward_nanos, sample_nanos] = [forward_time, sample_time].map(|time| time.as_nanos() as u64);
        Ok(Sampled {
            rows: if self.split.rank == 0 { outputs } else { Vec::new() },
            forward_nanos,
            sample_nanos,
        })
    }

    fn images(&self, row: &Row) -> Result<Vec<ImageRun>> {
        let run = |span| self.vision.as_ref().context(TEXT_ONLY)?.run_of(span, row.start as usize);
        row.images.iter().map(run).collect()
    }

    /// `Batch::wanted` lists all the positions to sample, and then all the positions to score.
    fn batch<'a>(
        &self,
        rows: &'a [Row],
        window_tables: &'a [Cow<[u32]>],
        images: &'a [Vec<ImageRun>],
        longest: usize,
    ) -> Batch<'a> {
        let (mut batch, mut scored) = (Batch::default(), Vec::new());
        let long_rope = self.decoder.config.long_rope_after().is_some_and(|length| longest > length);
        for ((row, window_blocks), images) in rows.iter().zip(window_tables).zip(images) {
            let first = batch.tokens.len() as u32;
            let end = first + row.token_ids.len() as u32;
            batch.tokens.extend(&row.token_ids);
            batch.runs.push(Run {
                start: row.start as usize,
                len: row.token_ids.len(),
                blocks: blocks_of(row),
                window_blocks,
                state: row.state as usize,
                clears_state: false,
                tentative: row.tentative as usize,
                long_rope: row.long_rope.unwrap_or(long_rope),
                images,
                rope_lag: row.rope_lag as usize,
                adapter: row.adapter,
            });
            batch.wanted.extend(end - row.samples..end);
            scored.extend(first..first + row.score_ids.len() as u32);
            if let Some(table) = self.decoder.config.layer_embeddings {
                for span in &row.images {
                    batch.tokens[(first + span.offset) as usize..][..span.length as usize]
                        .fill(table.image_token);
                }
            }
        }
        batch.wanted.append(&mut scored);
        batch
    }

    /// Runs the batch operation by operation, and scores its prompts. Gives rank 0 the logits to sample, if any.
    fn pass(
        &self,
        session: &mut Session,
        rows: &[Row],
        batch: &Batch,
        outputs: &mut [RowOutput],
    ) -> Result<Option<Tensor>> {
        self.gpu.iter().for_each(|gpu| gpu.begin_step(None));
        let Some(states) = self.decoder.forward(&self.compute, &mut session.caches, batch)? else {
            return Ok(None);
        };
        let logits = |first: usize, count| {
            self.decoder.select_adapters(&*self.compute.ops, batch, &batch.wanted[first..first + count]);
            self.whole_logits(session.samples_on_gpu, &states.narrow(0, first, count)?)
        };
        let samples = rows.iter().map(|row| row.samples as usize).sum();
        let mut done = samples;
        for (row, output) in rows.iter().zip(outputs) {
            for ids in row.score_ids.chunks(SCORED_LOGITS.div_ceil(self.decoder.config.vocab_size)) {
                if let Some(logits) = logits(done, ids.len())? {
                    self.score(session, row, &logits, ids, output)?;
                }
                done += ids.len();
            }
        }
        if samples > 0 { logits(0, samples) } else { Ok(None) }
    }

    /// Waits for the `Sample`, if a row is masked.
    fn masks(&self, rows: &[Row], next: Next) -> Result<Vec<Mask>, Fault> {
        let masked = rows.iter().filter(|row| row.masked).count();
        if masked == 0 {
            return Ok(Vec::new());
        }
        let Some(StepRequest { work: Some(Work::Sample(Sample { masks })) }) = next()? else {
            return Err(malformed("a Forward with a masked row must be followed by a Sample"));
        };
        match masks.len() {
            sent if sent == masked || sent == 0 && self.split.rank > 0 => Ok(masks),
            sent => Err(malformed(format!("the Sample has {sent} masks for {masked} masked rows"))),
        }
    }
}

/// The first token of each row that follows a sample. Only rank 0 has the right ones.
fn followed_tokens(session: &Session, rows: &[Row]) -> Result<Vec<u32>> {
    let token = |(index, row): (usize, &Row)| {
        ensure!(row.admission.is_none(), "rows[{index}]: a row that follows a sample takes no admission");
        let sampled = session.sampled.get(&SlotId(row.slot)).copied();
        sampled.with_context(|| {
            format!("rows[{index}]: slot {} sampled nothing in the Forward before", row.slot)
        })
    };
    rows.iter().enumerate().filter(|(_, row)| row.follows_sample).map(token).collect()
}
