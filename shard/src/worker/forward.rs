//! Runs one `Forward`: the pass, then the scores and samples that its rows ask for.

use std::borrow::Cow;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use anyhow::{Context, Result};
use candle_core::{DType, Tensor};
use tengen_proto::step_request::Work;
use tengen_proto::{Forward, Mask, Row, RowOutput, Sample, Sampled, SlotId, StepRequest, Token};

use super::validate::blocks_of;
use super::{Fault, Next, Samplers, Session, TEXT_ONLY, Worker, malformed, states};
use crate::model::{Batch, Run};
use crate::ops::host;
use crate::sampling::Sampler;
use crate::split::Split;

/// Prompts are scored this many logits at a time.
const SCORED_LOGITS: usize = 1 << 22;

/// Rank 0's view of the positions to sample, row after row.
enum SamplingInput {
    Logits(Tensor),
    /// For each position and each rank: its best logit, that token's id, and the sum of its logits.
    Argmax(Tensor),
}

impl Worker {
    pub(super) fn forward(
        &self,
        session: &mut Session,
        forward: &Forward,
        next: Next,
    ) -> Result<Sampled, Fault> {
        let (started, rows) = (Instant::now(), forward.rows.as_slice());
        let admitted =
            session.limits.check(forward, |slot| session.samplers.contains_key(&slot)).map_err(malformed)?;
        states::check(session.caches.states.as_ref(), forward).map_err(malformed)?;
        let window_tables: Vec<_> = rows.iter().map(|row| session.limits.window_table(row)).collect();
        let batch = self.batch(rows, &window_tables, session.limits.longest).map_err(malformed)?;

        session.samplers.extend(admitted.into_iter().map(|(slot, sampler)| (slot, Mutex::new(sampler))));
        session.caches.copy_blocks(false, &forward.copies)?;
        let apart = session.limits.window.is_some();
        session.caches.copy_blocks(true, if apart { &forward.window_copies } else { &forward.copies })?;
        if let Some(states) = &mut session.caches.states {
            states::prepare(states, forward)?;
        }
        if rows.is_empty() {
            return Ok(Sampled::default());
        }
        let mut outputs = vec![RowOutput::default(); rows.len()];
        let mut input = None;
        if let Some(states) = self.decoder.forward(&self.compute, &mut session.caches, &batch)? {
            let samples = rows.iter().map(|row| row.samples as usize).sum();
            self.score(&session.samplers, rows, &states, samples, &mut outputs)?;
            if samples > 0 {
                input = self.gather(session, rows, &states.narrow(0, 0, samples)?)?;
            }
        }
        let forward_nanos = started.elapsed().as_nanos() as u64;

        let masks = self.masks(rows, next)?;
        let started = Instant::now();
        match input {
            Some(SamplingInput::Logits(logits)) => {
                self.sample(&session.samplers, rows, &logits, &masks, &mut outputs)?
            }
            Some(SamplingInput::Argmax(best)) => take_argmax(rows, &best, &mut outputs)?,
            None => {}
        }
        let rows = if self.split.rank == 0 { outputs } else { Vec::new() };
        Ok(Sampled { rows, forward_nanos, sample_nanos: started.elapsed().as_nanos() as u64 })
    }

    /// `Batch::wanted` lists all the positions to sample, and then all the positions to score.
    fn batch<'a>(
        &self,
        rows: &'a [Row],
        window_tables: &'a [Cow<[u32]>],
        longest: usize,
    ) -> Result<Batch<'a>> {
        let (mut batch, mut scored) = (Batch::default(), Vec::new());
        let long_rope = self.decoder.config.long_rope_after().is_some_and(|length| longest > length);
        for (row, window_blocks) in rows.iter().zip(window_tables) {
            let first = batch.tokens.len() as u32;
            let end = first + row.token_ids.len() as u32;
            batch.tokens.extend(&row.token_ids);
            batch.runs.push(Run {
                start: row.start as usize,
                len: row.token_ids.len(),
                blocks: blocks_of(row),
                window_blocks,
                state: row.state as usize,
                tentative: row.tentative as usize,
                long_rope: row.long_rope.unwrap_or(long_rope),
            });
            batch.wanted.extend(end - row.samples..end);
            scored.extend(first..first + row.score_ids.len() as u32);
            for span in &row.images {
                let features = self.vision.as_ref().context(TEXT_ONLY)?.features(span)?;
                batch.images.push(((first + span.offset) as usize, features));
            }
        }
        batch.wanted.append(&mut scored);
        Ok(batch)
    }

    /// Scores the prompt tokens whose states start at `first`.
    fn score(
        &self,
        samplers: &Samplers,
        rows: &[Row],
        states: &Tensor,
        first: usize,
        outputs: &mut [RowOutput],
    ) -> Result<()> {
        let vocab_size = self.decoder.config.vocab_size;
        let mut done = first;
        for (row, output) in rows.iter().zip(outputs) {
            for ids in row.score_ids.chunks(SCORED_LOGITS.div_ceil(vocab_size)) {
                let part = self.decoder.logits(&states.narrow(0, done, ids.len())?)?;
                done += ids.len();
                let Some(logits) = self.compute.collective.gather(&part)? else { continue };
                let sampler = &*sampler_of(samplers, row);
                let scores = host::read([&logits], |[logits]| {
                    let score =
                        |index: usize| sampler.score(&logits[index * vocab_size..][..vocab_size], ids[index]);
                    self.compute.ops.map(ids.len(), score)
                })?;
                match scores.into_iter().collect::<Result<Vec<_>, _>>() {
                    Ok(scores) => output.scores.extend(scores),
                    Err(error) => output.error = error,
                }
            }
        }
        Ok(())
    }

    fn gather(&self, session: &Session, rows: &[Row], states: &Tensor) -> Result<Option<SamplingInput>> {
        let (logits, collective) = (self.decoder.logits(states)?, &self.compute.collective);
        let greedy = |row: &Row| {
            row.samples == 0 || !row.masked && sampler_of(&session.samplers, row).is_plain_greedy()
        };
        // Where only the best token matters, a GPU need not send the host its logits.
        let last = Split { rank: self.split.world_size - 1, ..self.split };
        let all_have_ids = last.share(self.decoder.config.vocab_size).start < session.limits.id_limit;
        if !self.capabilities.device_argmax || !all_have_ids || !rows.iter().all(greedy) {
            return Ok(collective.gather(&logits)?.map(SamplingInput::Logits));
        }
        let own = self.decoder.vocabulary();
        let logits =
            logits.narrow(1, 0, own.end.min(session.limits.id_limit) - own.start)?.to_dtype(DType::F32)?;
        let id = (logits.argmax_keepdim(1)?.to_dtype(DType::F32)? + own.start as f64)?;
        let best = Tensor::cat(&[logits.max_keepdim(1)?, id, logits.sum_keepdim(1)?], 1)?;
        Ok(collective.gather(&best)?.map(SamplingInput::Argmax))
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

    fn sample(
        &self,
        samplers: &Samplers,
        rows: &[Row],
        logits: &Tensor,
        masks: &[Mask],
        outputs: &mut [RowOutput],
    ) -> Result<()> {
        let vocab_size = self.decoder.config.vocab_size;
        let (mut masks, mut tasks, mut first) = (masks.iter(), Vec::new(), 0);
        for (index, row) in rows.iter().enumerate().filter(|(_, row)| row.samples > 0) {
            tasks.push((index, first, if row.masked { masks.next() } else { None }));
            first += row.samples as usize;
        }
        let drawn = host::read([logits], |[logits]| {
            self.compute.ops.map(tasks.len(), |task| {
                let (index, first, mask) = tasks[task];
                let mut sampler = sampler_of(samplers, &rows[index]);
                verify_draft(&rows[index], |nth, position| {
                    let logits = &logits[(first + nth) * vocab_size..][..vocab_size];
                    sampler.sample(logits, position, mask.map(|mask| &*mask.allowed))
                })
            })
        })?;
        tasks.iter().zip(drawn).for_each(|((index, ..), drawn)| record(&mut outputs[*index], drawn));
        Ok(())
    }
}

/// The sampler of a checked row that samples or scores.
fn sampler_of<'a>(samplers: &'a Samplers, row: &Row) -> MutexGuard<'a, Sampler> {
    samplers[&SlotId(row.slot)].lock().unwrap_or_else(PoisonError::into_inner)
}

fn take_argmax(rows: &[Row], best: &Tensor, outputs: &mut [RowOutput]) -> Result<()> {
    let (best, mut first) = (best.to_vec2::<f32>()?, 0);
    for (row, output) in rows.iter().zip(outputs) {
        let drawn = verify_draft(row, |nth, _| {
            let ranks = best[first + nth].as_chunks().0;
            let finite = ranks.iter().all(|[_, _, sum]| sum.is_finite());
            let winner = ranks.iter().reduce(|a, b| if b[0] > a[0] { b } else { a }).filter(|_| finite);
            let [_, id, _] = winner.ok_or("the model's logits are not finite")?;
            Ok(Token { id: *id as u32, ..Token::default() })
        });
        record(output, drawn);
        first += row.samples as usize;
    }
    Ok(())
}

/// Calls `draw(nth sample, position of its token)` until a token differs from the draft token there.
fn verify_draft(
    row: &Row,
    mut draw: impl FnMut(usize, u32) -> Result<Token, String>,
) -> Result<Vec<Token>, String> {
    let mut tokens = Vec::new();
    let first = row.token_ids.len() + 1 - row.samples as usize;
    for (nth, place) in (first..=row.token_ids.len()).enumerate() {
        let token = draw(nth, row.start + place as u32)?;
        let agrees = row.token_ids.get(place) == Some(&token.id);
        tokens.push(token);
        if !agrees {
            break;
        }
    }
    Ok(tokens)
}

fn record(output: &mut RowOutput, drawn: Result<Vec<Token>, String>) {
    match drawn {
        Ok(tokens) => output.tokens = tokens,
        Err(error) => output.error = error,
    }
}
