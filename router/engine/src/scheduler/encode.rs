//! Plans and commits the encoding of images, a few pieces at a time.

use std::collections::HashSet;
use std::time::Duration;

use tengen_proto::{Encode, Encoded};

use super::costs::Target;
use super::images::ImageHash;
use super::prompts::Workloads;
use super::sequence::{FeatureRun, Sequence};
use super::{Plan, Scheduler, Update};

impl Scheduler {
    /// Works on an image that a sequence has reached. One within a prefix cache hit needs no encoding.
    ///
    /// As a `last_resort`, the oldest sequence's image may evict those that others are yet to read.
    pub(super) fn plan_encode(&mut self, last_resort: bool) -> Option<Plan> {
        let mut upcoming = HashSet::new();
        let mut awaited = Vec::new();
        for sequence in self.sequences.iter().filter(|sequence| sequence.wants_step()) {
            let Some(FeatureRun { image, positions, .. }) = sequence.next_features() else { continue };
            upcoming.insert(image.hash);
            if sequence.is_active()
                && positions.start == sequence.computed
                && !self.images.is_encoded(&image.hash)
            {
                awaited.push((sequence, image));
            }
        }
        let oldest = *awaited.first()?;
        // Every other step goes to whoever has least to encode, so that it need not wait for a large job.
        if self.encode_steps % 2 == 1 {
            let work =
                Workloads::of(awaited.iter().map(|(sequence, _)| (sequence.owner(), sequence.pixels_left())));
            awaited.sort_by_key(|(sequence, image)| (work.order(sequence.owner()), image.chunk.pixels.len()));
        }
        let nothing = HashSet::new();
        let without_evicting = awaited.into_iter().map(|wanted| (wanted, &upcoming));
        let mut attempts = without_evicting.chain(last_resort.then_some((oldest, &nothing)));
        let (sequence, hash, image_slot, image) = attempts.find_map(|((sequence, image), keep)| {
            if let Some(slot) = self.images.slot(&image.hash) {
                return Some((sequence, image.hash, slot, None));
            }
            let bytes = image.chunk.features as usize * self.settings.image_token_bytes;
            Some((
                sequence,
                image.hash,
                self.images.insert(image.hash, bytes, keep)?,
                Some(image.chunk.clone()),
            ))
        })?;

        let adapter = sequence.request.adapter;
        self.updates.push((sequence.id, Update::Started));
        self.ledger.serve(sequence.owner(), false);
        self.just_encoded = true;
        self.encode_steps += 1;
        let decoding = self.sequences.iter().any(Sequence::is_decoding);
        let pieces = self.costs.pieces(if decoding { Target::INTERACTIVE } else { Target::THROUGHPUT });
        let release = self.images.take_stale().iter().map(|slot| slot.0).collect();
        Some(Plan::Encode(Encode { release, image_slot: image_slot.0, image, pieces, adapter }, hash))
    }

    pub fn commit_encode(&mut self, hash: &ImageHash, pieces: u32, answer: &Encoded, elapsed: Duration) {
        self.settle(elapsed);
        if !answer.error.is_empty() {
            self.images.remove(hash);
            let needs_it = |s: &Sequence| s.next_features().is_some_and(|run| run.image.hash == *hash);
            for index in self.select(needs_it).into_iter().rev() {
                self.end(index, Err(format!("an image could not be encoded: {}", answer.error)));
            }
        } else if answer.pieces_left == 0 {
            self.images.mark_encoded(hash);
            self.counts.encoded_images += 1;
        } else {
            self.costs.observe_encode(pieces, elapsed);
        }
    }
}
