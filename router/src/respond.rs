//! Sends a reply that is one JSON document. A long one goes out as it is written, and is never whole in memory.

use std::convert::Infallible;
use std::{io, mem};

use axum::Json;
use axum::body::Body;
use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::{StreamExt, future, stream};
use serde::Serialize;
use tengen_lanes::Priority;
use tokio::sync::mpsc;

use crate::error::{Error, Result};
use crate::headers;
use crate::pipeline::{Answer, Run};

/// A reply up to this size has a `Content-Length`.
const CHUNK_BYTES: usize = 256 << 10;
/// More tokens and logprobs than this take milliseconds to write.
const MANY_ITEMS: usize = 1 << 14;

enum Chunk {
    More(Vec<u8>),
    Last(Vec<u8>),
}

/// Blocks while the client is behind.
pub struct Writer {
    bytes: Vec<u8>,
    chunks: mpsc::Sender<Chunk>,
}

impl Writer {
    pub fn json(&mut self, document: impl Serialize) {
        // It fails only when the client has left.
        let _ = serde_json::to_writer(self, &document);
    }
}

impl io::Write for Writer {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.bytes.len() >= CHUNK_BYTES {
            let full = Chunk::More(mem::replace(&mut self.bytes, Vec::with_capacity(CHUNK_BYTES)));
            self.chunks.blocking_send(full).map_err(|_| io::ErrorKind::BrokenPipe)?;
        }
        let taken = bytes.len().min(CHUNK_BYTES - self.bytes.len());
        self.bytes.extend_from_slice(&bytes[..taken]);
        Ok(taken)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// Waits for all of a run's answers. The run keeps its permit and its memory until they are written.
pub async fn collected(
    mut run: Run,
    write: impl FnOnce(Vec<Answer>, &Run, &mut Writer) + Send + 'static,
) -> Result<Response> {
    let answers = run.collect().await?;
    let scores: usize = run.prompts.iter().map(|prompt| prompt.scores().values()).sum();
    let items = answers.iter().map(|answer| answer.tokens.values()).sum::<usize>()
        + scores * run.choices_per_prompt();
    written(headers::closing(&run), items, move |out| write(answers, &run, out)).await
}

/// Runs `write` off the async threads. What it owns is dropped before the last bytes go out, so that a client
/// who has read them can start another request at once.
pub async fn written(
    headers: HeaderMap,
    items: usize,
    write: impl FnOnce(&mut Writer) + Send + 'static,
) -> Result<Response> {
    let (chunks, mut receiver) = mpsc::channel(1);
    let priority = if items > MANY_ITEMS { Priority::Background } else { Priority::Normal };
    tokio::spawn(priority.run(move || {
        let mut out = Writer { bytes: Vec::with_capacity(1024), chunks };
        write(&mut out);
        let _ = out.chunks.blocking_send(Chunk::Last(out.bytes));
    }));
    let body = match receiver.recv().await.ok_or_else(Error::bug)? {
        Chunk::Last(whole) => Body::from(whole),
        first => {
            let chunks =
                stream::once(future::ready(first)).chain(stream::poll_fn(move |cx| receiver.poll_recv(cx)));
            Body::from_stream(
                chunks.map(|(Chunk::More(bytes) | Chunk::Last(bytes))| Ok::<_, Infallible>(bytes)),
            )
        }
    };
    Ok((headers, [(header::CONTENT_TYPE, "application/json")], body).into_response())
}

/// Sends a document of so many `items`. `held` keeps its request's permit and memory until it is written.
pub async fn document(
    held: impl Send + 'static,
    items: usize,
    body: impl Serialize + Send + 'static,
) -> Result<Response> {
    written(HeaderMap::new(), items, move |out| {
        let _held = held;
        out.json(body);
    })
    .await
}

pub fn json(body: impl Serialize) -> Response {
    Json(body).into_response()
}
