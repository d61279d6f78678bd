//! The prompt that a user types at, and its commands.

use std::path::Path;

use anyhow::{Context, Result, bail};
use rustyline::error::ReadlineError;
use rustyline::{Config, DefaultEditor};

use crate::client::Ending;
use crate::picture::Picture;
use crate::session::{Session, Turn};
use crate::terminal::{note, say};

const HELP: &str = "\
/image PATH   Attach a picture, by path or address, to the next message; alone, drop those attached
/system TEXT  Set the system message for later turns; alone, show it; with \"\", remove it
/retry        Answer the last message again, keeping its earlier replies
/pick N       Go on from reply N of the last turn
/undo         Remove the last message and its replies
/exit         Leave, as Ctrl-D does
Ctrl-C stops a reply. Start a message with // to send one that starts with /.";

pub(crate) fn run(session: &mut Session) -> Result<()> {
    let mut editor = DefaultEditor::with_config(Config::builder().auto_add_history(true).build())?;
    note(&format!("Chatting with {}. /help lists the commands.", session.overrides.model));
    let document = session.store.read()?;
    if let Some((message, reply)) = document.last_turn() {
        note(&format!("Going on from turn {}:", document.turns()));
        say(&format!(">>> {message}\n{reply}\n"));
    }
    loop {
        match editor.readline(">>> ") {
            Ok(line) if matches!(line.trim(), "/exit" | "/quit" | "/bye") => return Ok(()),
            Ok(line) => handle_line(session, &line).unwrap_or_else(|error| report(&error)),
            Err(ReadlineError::Interrupted) => note("Ctrl-D or /exit leaves the chat."),
            Err(ReadlineError::Signal(_)) => {}
            Err(ReadlineError::Eof) => return Ok(()),
            Err(error) => return Err(error).context("cannot read from the terminal"),
        }
    }
}

fn handle_line(session: &mut Session, line: &str) -> Result<()> {
    let (word, rest) = line.trim().split_once(char::is_whitespace).unwrap_or((line.trim(), ""));
    match (word, rest.trim()) {
        ("", _) => {}
        ("/help" | "/?", _) => note(HELP),
        ("/image", "") => note(&format!("Dropped {} attached.", std::mem::take(&mut session.pictures).len())),
        ("/image", source) => {
            // Terminals quote a file that is dragged onto them.
            let source = source.trim_matches(['"', '\'']).replace("\\ ", " ");
            session.pictures.push(Picture::open(&source, Path::new(""))?);
            note(&format!("Attached {source} to the next message."));
        }
        ("/system", "") => {
            let settings = session.store.read()?.next_settings(&session.overrides);
            let system = settings.get("system_prompt").map(|system| system.get("content").unwrap_or(system));
            let text = system.and_then(|system| system.as_str()).filter(|text| !text.is_empty());
            note(text.unwrap_or("There is no system message."));
        }
        ("/system", text) => {
            let text = if text == "\"\"" { "" } else { text };
            session.overrides.settings.insert("system_prompt".into(), text.into());
            note(if text.is_empty() { "Removed the system message." } else { "Set the system message." });
        }
        ("/retry", "") => answer(session, Turn::Retry)?,
        ("/pick", number) => {
            let index = number.parse::<usize>().ok().and_then(|number| number.checked_sub(1));
            let index = index.context("/pick takes a reply's number, counting from 1")?;
            session.store.change(|document| document.pick(index))?;
            note(&format!("Going on from reply {number}."));
        }
        ("/undo", "") => {
            session.store.change(|document| document.undo())?;
            note("Removed the last turn.");
        }
        _ if word.starts_with("//") => answer(session, Turn::Message(&line.trim_start()[1..]))?,
        // A path such as /etc/hosts is no command.
        _ if word.strip_prefix('/').is_some_and(|name| name.chars().all(char::is_alphabetic)) => {
            bail!("{} is not a command; /help lists them", line.trim());
        }
        _ => answer(session, Turn::Message(line))?,
    }
    Ok(())
}

fn answer(session: &mut Session, turn: Turn) -> Result<()> {
    let turns = session.store.read()?.turns();
    match session.send(turn) {
        Ok(Ending::Closed) => return Ok(()),
        Ok(Ending::Interrupted) => note("[stopped]"),
        Err(error) => report(&error),
    }
    // Without these notes, a user would expect /retry to resend this message, or resend a refused picture.
    if matches!(turn, Turn::Message(_)) && session.store.read().is_ok_and(|now| now.turns() == turns) {
        note("That message was not kept. The up arrow brings it back.");
        if !session.pictures.is_empty() {
            note("Its pictures are still attached; /image alone drops them.");
        }
    }
    Ok(())
}

fn report(error: &anyhow::Error) {
    note(&format!("error: {error:#}"));
}
