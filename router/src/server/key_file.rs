//! Reads a file of `name:key` lines. No error quotes a line, which could hold a key.

use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use anyhow::{Context, bail, ensure};

const MAX_BYTES: u64 = 1 << 20;
const MAX_NAME_BYTES: usize = 128;
const MAX_KEY_BYTES: usize = 4096;

pub struct Entry<'a> {
    pub line: usize,
    pub name: &'a str,
    pub key: &'a str,
}

pub fn read(path: &Path) -> anyhow::Result<String> {
    // Opening a pipe could block, and reading one would use it up.
    ensure!(fs::metadata(path)?.is_file(), "it is not an ordinary file");
    let mut bytes = Vec::new();
    File::open(path)?.take(MAX_BYTES + 1).read_to_end(&mut bytes)?;
    ensure!(bytes.len() as u64 <= MAX_BYTES, "it is over the limit of {MAX_BYTES} bytes");
    String::from_utf8(bytes).ok().context("it is not UTF-8; save it as UTF-8")
}

pub fn parse(text: &str) -> anyhow::Result<Vec<Entry<'_>>> {
    let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines().map(str::trim));
    let entries = lines.filter(|(_, text)| !text.is_empty() && !text.starts_with('#'));
    entries.map(|(line, text)| entry(line, text).with_context(|| format!("line {line}"))).collect()
}

fn entry(line: usize, text: &str) -> anyhow::Result<Entry<'_>> {
    ensure!(!text.contains('\r'), "its lines end in CR alone; end them in LF or CRLF");
    let (name, key) = text.split_once(':').context("expected `name:key`")?;
    let (name, key) = (name.trim(), key.trim());
    let is_odd = |c: char| c.is_control() || matches!(c, '"' | '\\');
    if !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(is_odd) {
        bail!(
            "a name has 1 to {MAX_NAME_BYTES} bytes, and no double quotes, backslashes or control characters"
        );
    }
    let is_quoted = ['"', '\''].iter().any(|&quote| key.starts_with(quote) && key.ends_with(quote));
    ensure!(!is_quoted, "write the key without quotes");
    if !(1..=MAX_KEY_BYTES).contains(&key.len()) || !key.bytes().all(|byte| byte.is_ascii_graphic()) {
        bail!(
            "a key has 1 to {MAX_KEY_BYTES} ASCII characters and no spaces; a comment needs a line of its own"
        );
    }
    Ok(Entry { line, name, key })
}
