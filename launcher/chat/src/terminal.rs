//! Writes to the terminal. Text from a model, a server or a file cannot control it.

use std::io::{IsTerminal, Write, stderr, stdout};

/// Control characters become their visible symbols, such as ␛, so no escape sequence survives.
pub(crate) fn sanitize(text: &str) -> String {
    let visible = |c: char| match c {
        '\n' | '\t' => Some(c),
        '\r' => None,
        '\0'..' ' => char::from_u32(0x2400 + u32::from(c)),
        _ if c.is_control() => Some(char::REPLACEMENT_CHARACTER),
        _ => Some(c),
    };
    text.chars().filter_map(visible).collect()
}

/// Replies go to standard output. A reader that has left, such as `head`, does not stop the saving.
pub(crate) fn say(text: &str) {
    let mut out = stdout().lock();
    let _ = out.write_all(sanitize(text).as_bytes()).and_then(|()| out.flush());
}

/// All else goes to standard error, dimmed.
pub(crate) fn print_dimmed(text: &str) {
    let dim = stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let (start, end) = if dim { ("\x1b[2m", "\x1b[0m") } else { ("", "") };
    let _ = write!(stderr(), "{start}{}{end}", sanitize(text));
}

pub(crate) fn note(line: &str) {
    print_dimmed(&format!("{line}\n"));
}
