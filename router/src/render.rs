//! `tengen render`: prints the prompt for a chat request, with no server and no weights.

use std::io::{self, Read, Write};
use std::path::PathBuf;

use anyhow::Context;
use clap::{Args, Command, FromArgMatches};
use jiff::civil::DateTime;
use tengen_images::Images;
use tengen_model::ModelFolder;
use tengen_prompt::{Limit, PromptOptions, Prompter, Renderer, VisionSupport};

use crate::openai::chat_request;
use crate::{json, pipeline};

#[derive(Args, Clone, Debug)]
pub struct RenderArgs {
    /// The model's folder, unless a template file stands alone.
    #[arg(skip)]
    pub model_path: Option<PathBuf>,

    #[command(flatten)]
    pub prompt: PromptOptions,

    /// The template's bos_token [default: the model's, or undefined]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    bos_token: Option<String>,

    /// The template's eos_token [default: the model's, or undefined]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    eos_token: Option<String>,

    /// The time that the template sees, such as 2026-01-15T12:00:00 [default: the local time]
    #[arg(long, value_name = "TIME")]
    now: Option<DateTime>,

    /// Print the token ids as a JSON list, with each image as its one marker
    #[arg(long)]
    token_ids: bool,
}

/// Reads an OpenAI chat request from stdin, and writes exactly its prompt to stdout.
pub fn render(args: RenderArgs) -> anyhow::Result<()> {
    let folder = args.model_path.as_deref();
    let model = folder.filter(|folder| ModelFolder(folder).has_config());
    let images = model.map(|model| anyhow::Ok(Images::load(model, &defaults()?)?)).transpose()?;
    let vision = match &images {
        Some(Some(images)) => VisionSupport::Marker(images.marker()),
        Some(None) => VisionSupport::TextOnly,
        None => VisionSupport::Unknown,
    };
    let tokens = [("bos_token", &args.bos_token), ("eos_token", &args.eos_token)];
    let tokens: Vec<_> = tokens.iter().filter_map(|(name, token)| Some((*name, token.as_deref()?))).collect();
    let mut renderer = Renderer::load(folder, &args.prompt, vision, &tokens)?;
    if let Some(now) = args.now {
        renderer.set_now(now);
    }

    let mut body = Vec::new();
    io::stdin().read_to_end(&mut body).context("cannot read the request from stdin")?;
    let mut chat = chat_request::parse(json::parse(&body)?, &defaults()?)?.chat;
    pipeline::compose(&mut chat, &renderer)?;
    if chat.truncate {
        tracing::warn!("Every turn is shown: what \"truncate\" drops depends on a server's limits");
    }

    let output = if args.token_ids {
        let prompter = Prompter::with_renderer(folder.context("--token-ids needs --model-id")?, renderer)?;
        let marker = images.iter().flatten().map(Images::marker);
        let expansions: Vec<&str> = marker.cycle().take(chat.conversation.images().count()).collect();
        let prompt =
            prompter.chat(&chat.conversation, &expansions, Limit { tokens: usize::MAX, truncate: false })?;
        serde_json::to_string(&prompt.tokens)? + "\n"
    } else {
        renderer.render(&chat.conversation)?
    };
    let mut stdout = io::stdout();
    match stdout.write_all(output.as_bytes()).and_then(|()| stdout.flush()) {
        // The reader, such as `head`, has all that it wants.
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written.context("cannot write the prompt"),
    }
}

/// The settings of a server that is started with no flags.
fn defaults<T: Args + FromArgMatches>() -> anyhow::Result<T> {
    let matches = T::augment_args(Command::new("tengen")).try_get_matches_from(["tengen"])?;
    Ok(T::from_arg_matches(&matches)?)
}
