//! Writes a run to the client as it happens, in the framing of its dialect.

use std::convert::Infallible;
use std::io;
use std::time::Duration;

use axum::body::Body;
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::{FutureExt, StreamExt, stream};
use serde::Serialize;
use tokio::task::block_in_place;
use tokio::time::{Instant, timeout_at};

use crate::dialect::Dialect;
use crate::error::{Error, Result};
use crate::headers;
use crate::pipeline::{Run, Update};

/// The longest silence before a comment tells proxies that the stream is alive.
const KEEP_ALIVE: Duration = Duration::from_secs(2);
/// Updates that are already waiting share one write, up to about this size.
const WRITE_BYTES: usize = 16 << 10;

/// Spells updates in one route's format.
pub trait Encoder: Send + 'static {
    /// `run` already counts `update`, and is finished if that was the last.
    fn encode(&mut self, update: Update, run: &Run, out: &mut Frames);

    /// Sends what needs no token.
    fn start(&mut self, _: &Run, _: &mut Frames) {}

    /// Ends a stream that has failed.
    fn fail(&mut self, error: &Error, _: &Run, out: &mut Frames) {
        out.send(&(out.dialect.error_body)(error));
    }
}

/// The bytes of one write.
pub struct Frames {
    dialect: &'static Dialect,
    bytes: Vec<u8>,
}

impl Frames {
    pub fn send(&mut self, event: &impl Serialize) {
        let [open, close] = self.dialect.framing.around;
        self.bytes.extend_from_slice(open.as_bytes());
        // Our own types cannot fail to be written to memory.
        let _ = event.serialize(&mut serde_json::Serializer::with_formatter(&mut self.bytes, OneLine));
        self.bytes.extend_from_slice(close.as_bytes());
    }

    /// Sends a server-sent event whose name is the value of its first field, `type`.
    pub fn send_named(&mut self, event: &impl Serialize) {
        let start = self.bytes.len();
        self.send(event);
        let name = self.bytes[start..].split(|byte| *byte == b'"').nth(3).unwrap_or_default();
        self.bytes.splice(start..start, [b"event: ", name, b"\n"].concat());
    }
}

/// Also escapes the characters at which Python's clients split lines.
struct OneLine;

impl serde_json::ser::Formatter for OneLine {
    fn write_string_fragment<W: ?Sized + io::Write>(
        &mut self,
        out: &mut W,
        mut text: &str,
    ) -> io::Result<()> {
        let breaks_line = |&(_, c): &(usize, char)| matches!(c, '\u{85}' | '\u{2028}' | '\u{2029}');
        while !text.is_ascii()
            && let Some((at, separator)) = text.char_indices().find(breaks_line)
        {
            write!(out, "{}\\u{:04x}", &text[..at], u32::from(separator))?;
            text = &text[at + separator.len_utf8()..];
        }
        out.write_all(text.as_bytes())
    }
}

struct Writer<E> {
    run: Run,
    encoder: E,
    dialect: &'static Dialect,
}

impl<E: Encoder> Writer<E> {
    /// Waits for something to write. The run is dropped before its last bytes go out, so that a
    /// client who has read them can start another at once.
    async fn write(mut self, mut ready: Option<Result<Update>>) -> (Vec<u8>, Option<Self>) {
        let mut out = Frames { dialect: self.dialect, bytes: Vec::with_capacity(512) };
        let deadline = Instant::now() + KEEP_ALIVE;
        loop {
            let next = if ready.is_some() {
                ready.take()
            } else if !out.bytes.is_empty() {
                match (out.bytes.len() < WRITE_BYTES).then(|| self.run.next().now_or_never()).flatten() {
                    Some(next) => next,
                    None => return (out.bytes, Some(self)),
                }
            } else if let Some(comment) = self.dialect.framing.keep_alive {
                match timeout_at(deadline, self.run.next()).await {
                    Ok(next) => next,
                    Err(_) => return (comment.into(), Some(self)),
                }
            } else {
                self.run.next().await
            };
            match next {
                // A prompt's logprobs make one long event, and other streams must not wait while it is written.
                Some(Ok(update)) if update.has_scores => {
                    block_in_place(|| self.encoder.encode(update, &self.run, &mut out))
                }
                Some(Ok(update)) => self.encoder.encode(update, &self.run, &mut out),
                Some(Err(error)) => break self.encoder.fail(&error, &self.run, &mut out),
                None => break,
            }
            if self.run.is_finished() {
                break;
            }
        }
        out.bytes.extend_from_slice(self.dialect.framing.end.as_bytes());
        (out.bytes, None)
    }
}

pub async fn respond(dialect: &'static Dialect, mut run: Run, mut encoder: impl Encoder) -> Result<Response> {
    let first = if dialect.framing.keep_alive.is_none() { run.next().await.transpose()? } else { None };
    let opening = headers::opening(&run);
    let mut out = Frames { dialect, bytes: Vec::new() };
    encoder.start(&run, &mut out);
    let preface = stream::iter(Some(out.bytes).filter(|bytes| !bytes.is_empty()));
    let start = (Some(Writer { run, encoder, dialect }), first.map(Ok));
    let writes = stream::unfold(start, async |(writer, ready)| {
        let (bytes, writer) = writer?.write(ready).await;
        Some((bytes, (writer, None)))
    });
    let headers = [
        (header::CONTENT_TYPE, dialect.framing.content_type),
        (header::CACHE_CONTROL, "no-cache"),
        (header::HeaderName::from_static("x-accel-buffering"), "no"),
    ];
    Ok((opening, headers, Body::from_stream(preface.chain(writes).map(Ok::<_, Infallible>))).into_response())
}
