//! `tengen chat`, a terminal client that keeps its conversations in AIConfig files. It knows the
//! server only by its OpenAI routes.

mod aiconfig;
mod args;
mod client;
mod input;
mod interactive;
mod picture;
mod reply;
mod server;
mod session;
mod signals;
mod store;
mod terminal;

use std::io::{self, IsTerminal};
use std::path::Path;

use anyhow::{Result, anyhow, ensure};
pub use args::ChatArgs;

use crate::aiconfig::Overrides;
use crate::client::{Client, Ending};
use crate::picture::Picture;
use crate::server::Server;
use crate::session::{Session, Turn};
use crate::store::Store;

/// The caller has installed rustls' crypto provider.
pub fn run(args: ChatArgs) -> Result<()> {
    // Errors quote servers and files, whose text may hold escape sequences.
    chat(args).map_err(|error| anyhow!(terminal::sanitize(&format!("{error:#}"))))
}

fn chat(args: ChatArgs) -> Result<()> {
    let mut store = Store::open(args.file)?;
    let pictures: Vec<_> =
        args.images.iter().map(|source| Picture::open(source, Path::new(""))).collect::<Result<_>>()?;
    let message = input::single_message(args.message)?;
    let empty = message.as_ref().is_some_and(|text| text.trim().is_empty()) && pictures.is_empty();
    ensure!(!empty, "the message is empty; give one as an argument or on standard input");
    if let Some(number) = args.pick {
        store.change(|document| document.pick(number.get() - 1))?;
    }

    let server = args.model_id.as_deref().map(Server::start).transpose()?;
    let client = Client::new(server.as_ref().map_or(&args.url, |server| &server.url), args.api_key)?;
    let mut settings: serde_json::Map<_, _> = serde_json::from_value(serde_json::to_value(args.settings)?)?;
    settings.retain(|_, value| !value.is_null());
    let overrides = Overrides { model: client.model()?, settings, remember: args.remember };
    if args.remember.is_none() && !store.read()?.remembers(&overrides) {
        terminal::note(
            "The file has remember_chat_context off, so each message goes alone. --remember true turns it on.",
        );
    }

    let shows_speed = message.is_none() || io::stderr().is_terminal();
    let mut session = Session { client, store, overrides, pictures, shows_speed };
    let Some(message) = message else { return interactive::run(&mut session) };
    ensure!(session.send(Turn::Message(&message))? == Ending::Closed, "interrupted");
    Ok(())
}
