//! Sends a run's answers in one piece, once they are all there.

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;

use crate::error::Result;
use crate::headers;
use crate::pipeline::{Answer, Run, off_thread};

/// `write` runs off the async threads, since an answer with logprobs can take megabytes.
pub async fn collected(
    mut run: Run,
    write: impl FnOnce(Vec<Answer>, &Run) -> Response + Send + 'static,
) -> Result<Response> {
    let answers = run.collect().await?;
    off_thread(move || Ok((headers::closing(&run), write(answers, &run)).into_response())).await
}

pub fn json(body: impl Serialize) -> Response {
    Json(body).into_response()
}
