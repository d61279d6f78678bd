//! What a caller asks of the engine, and why it may be refused.

use std::ops::Range;

use tengen_proto::{ImageChunk, MAX_MESSAGE_BYTES, Sampling};

/// Room in a gRPC message for all that goes with an image's pixels.
const ENVELOPE_BYTES: usize = 1 << 20;

/// One prompt, and the continuations wanted for it.
#[derive(Default)]
pub struct Job {
    pub prompt: Vec<u32>,
    /// In prompt order.
    pub images: Vec<Image>,
    /// The prompt is computed once for all of them.
    pub choices: Vec<Choice>,
    /// The most tokens for each choice, cut to the room that the context leaves. With 0, the prompt
    /// is only scored.
    pub max_tokens: usize,
    /// Tokens that end a choice. Empty to run on to `max_tokens`.
    pub eos_ids: Vec<u32>,
    /// Whether every choice opens with [`Event::Scores`](crate::Event::Scores).
    pub score_prompt: bool,
}

/// A picture in a prompt.
#[derive(Clone)]
pub struct Image {
    /// A strong hash of the content.
    pub hash: [u8; 32],
    pub chunk: ImageChunk,
    /// The prompt positions that take its features, in order: `chunk.features` of them in all.
    pub spans: Vec<Range<usize>>,
}

/// One continuation of a prompt.
#[derive(Default)]
pub struct Choice {
    pub sampling: Sampling,
    pub constraint: Option<Box<dyn Constraint>>,
}

/// Limits which token may come next. Called off the async threads; an error ends its choice alone.
pub trait Constraint: Send {
    /// Bit `id % 8` of byte `id / 8` is set if token `id` is allowed. A finished constraint allows
    /// just the end-of-sequence tokens.
    fn mask(&mut self) -> Result<Vec<u8>, String>;

    /// Moves past a token that the last mask allowed. Never called for a choice's last token.
    fn accept(&mut self, token: u32) -> Result<(), String>;
}

/// Why a job was not queued.
#[derive(Clone, Debug, PartialEq, thiserror::Error)]
pub enum Rejection {
    /// The job is at fault, and the text says how.
    #[error("{0}")]
    Invalid(String),
    #[error("the queue is full; try again shortly")]
    Overloaded,
    /// The engine has failed, with this first cause.
    #[error("{0}")]
    Unavailable(String),
}

/// What a job must keep within. A shard refuses a malformed step as a whole, so none may be planned.
#[derive(Clone, Copy)]
pub(crate) struct Bounds {
    pub max_total_tokens: usize,
    pub vocab_size: u32,
    pub image_token_bytes: usize,
    pub image_cache_bytes: usize,
    pub whole_span_tokens: usize,
}

impl Bounds {
    pub fn check(&self, job: &Job) -> Result<(), String> {
        let (length, most) = (job.prompt.len(), self.max_total_tokens - job.max_tokens.min(1));
        if length == 0 {
            return Err("the prompt has no tokens".into());
        }
        if length > most {
            return Err(format!("the prompt is {length} tokens; this server accepts at most {most}"));
        }
        job.prompt.iter().try_for_each(|&id| self.check_token(id))?;
        for Choice { sampling, .. } in &job.choices {
            sampling.check_ranges()?;
            sampling.logit_bias.iter().try_for_each(|bias| self.check_token(bias.token_id))?;
        }
        job.images.iter().try_for_each(|image| self.check_image(image))?;
        let edges = job.images.iter().flat_map(|image| &image.spans).flat_map(|span| [span.start, span.end]);
        // The last token may be computed alone, which would cut a span that must stay whole.
        match edges.chain([length - self.whole_span_tokens.min(1)]).is_sorted() {
            true => Ok(()),
            false => Err("image tokens overlap or lie outside the prompt".into()),
        }
    }

    fn check_token(&self, id: u32) -> Result<(), String> {
        match id < self.vocab_size {
            true => Ok(()),
            false => Err(format!("token id {id} is outside the model's {} tokens", self.vocab_size)),
        }
    }

    fn check_image(&self, image: &Image) -> Result<(), String> {
        let features = image.chunk.features as usize;
        let positions: usize = image.spans.iter().map(Range::len).sum();
        let longest = image.spans.iter().map(Range::len).max().unwrap_or(0);
        let bytes = features * self.image_token_bytes;
        if self.image_token_bytes == 0 {
            Err("this model takes no images".into())
        } else if positions != features {
            Err(format!("an image needs {features} tokens, but the prompt has {positions} for it"))
        } else if bytes > self.image_cache_bytes {
            let needed = bytes.div_ceil(1 << 20);
            Err(format!("an image needs {needed} MiB when encoded, more than --image-cache-size allows"))
        } else if image.chunk.pixels.len() > MAX_MESSAGE_BYTES - ENVELOPE_BYTES {
            Err("an image has too many pixels after resizing; lower --max-image-tokens".into())
        } else if (1..longest).contains(&self.whole_span_tokens) {
            Err(format!(
                "an image takes {longest} tokens in a row; this model's limit is {}",
                self.whole_span_tokens
            ))
        } else {
            Ok(())
        }
    }
}
