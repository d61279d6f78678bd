//! tengen's router: the OpenAI, TGI and Ollama HTTP APIs.
//!
//! Each dialect turns its wire types into one [`pipeline`] request, and that request's updates back.

mod dialect;
mod dialects;
mod error;
mod format;
mod headers;
mod json;
mod logprobs;
mod numbers;
mod ollama;
mod openai;
mod openapi;
mod options;
mod pipeline;
mod render;
mod respond;
mod routes;
pub mod server;
mod streaming;
mod tgi;

pub use options::{RouterArgs, RouterOptions};
pub use render::{RenderArgs, render};

use self::pipeline::Pipeline;
use self::server::{Application, ServerOptions};

/// The async threads only move bytes, and each one more competes with the shards for a core.
const CORES_PER_ASYNC_THREAD: usize = 8;
const MAX_ASYNC_THREADS: usize = 4;

/// Serves until told to stop, or until the engine fails.
pub fn run(args: RouterArgs) -> anyhow::Result<()> {
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = cores.div_ceil(CORES_PER_ASYNC_THREAD).min(MAX_ASYNC_THREADS);
    let runtime = tokio::runtime::Builder::new_multi_thread().worker_threads(threads).enable_all().build()?;
    let options = args.options.server.clone();
    let start = async {
        let pipeline = Pipeline::load(args).await?;
        Ok(Application {
            engine: pipeline.engine.clone(),
            max_input_tokens: pipeline.max_input_tokens,
            max_total_tokens: pipeline.max_total_tokens,
            routes: routes::routes(pipeline),
        })
    };
    let outcome = runtime.block_on(serve(&options, start));
    // Work for a client that has left must not hold up the exit.
    runtime.shutdown_background();
    outcome
}

/// Serves the routes that `start` loads, and words the server's own refusals in the dialect of each path.
pub async fn serve(
    options: &ServerOptions,
    start: impl Future<Output = anyhow::Result<Application>>,
) -> anyhow::Result<()> {
    server::serve_dialects(options, dialects::DIALECTS, start).await
}
