//! Says which streams could use a draft from a draft model in the next step, and takes those drafts.

use std::sync::Arc;

use tengen_proto::Admission;

use super::blocks::BlockHash;
use super::{Scheduler, SequenceId};

/// A draft of this length from the context is as likely as a model's, and free.
const LONG_MATCH: usize = 3;

/// A stream that has room for a draft.
pub struct Wish {
    pub id: SequenceId,
    pub tokens: Arc<Vec<u32>>,
    pub admission: Admission,
    pub salt: BlockHash,
    /// The longest draft that it can take.
    pub most: usize,
    pub tokens_left: usize,
}

#[derive(Default)]
pub struct Wishes {
    pub wishes: Vec<Wish>,
    /// Those without a wish count too.
    pub streams: usize,
    pub cheap_tokens: usize,
    /// What a prompt's token takes, or 0 if that is not known yet.
    pub token_seconds: f64,
}

impl Scheduler {
    /// The draft tokens that each stream has room for: none while a prompt waits, or while streams fill the step.
    pub fn draft_room(&self) -> usize {
        let due = || self.sequences.iter().filter(|sequence| sequence.wants_step());
        if !due().all(|sequence| sequence.is_decoding()) {
            return 0;
        }
        self.settings.cheap_tokens.checked_div(due().count()).unwrap_or(0).saturating_sub(1)
    }

    pub fn draft_wishes(&mut self, longest: usize) -> Wishes {
        let room = self.draft_room().min(longest);
        if room == 0 {
            return Wishes::default();
        }
        let (streams, cheap_tokens) = (self.select(|s| s.wants_step()), self.settings.cheap_tokens);
        let mut wishes = Vec::new();
        for &index in &streams {
            let (most, sequence) = (self.longest_draft(index, room), &mut self.sequences[index]);
            let found = sequence.drafter.draft(&sequence.tokens, most.min(self.settings.speculate)).len();
            wishes.extend((found < most.min(LONG_MATCH)).then(|| Wish {
                id: sequence.id,
                tokens: sequence.tokens.clone(),
                admission: sequence.admission(),
                salt: sequence.request.salt,
                most,
                tokens_left: sequence.request.max_tokens - sequence.generated(),
            }));
        }
        Wishes { wishes, streams: streams.len(), cheap_tokens, token_seconds: self.costs.token_seconds() }
    }

    /// The draft counts until the sequence gets its next token.
    pub fn propose(&mut self, id: SequenceId, mut draft: Vec<u32>) {
        if let Some(index) = self.index(id) {
            draft.truncate(draft.iter().take_while(|&&id| id < self.settings.vocab_size).count());
            self.sequences[index].proposal = draft;
        }
    }
}
