//! Where the conversation is kept. A file is read again for every use, so edits by hand take effect.

use std::fs::{self, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::aiconfig::Document;

pub(crate) enum Store {
    File(PathBuf),
    Memory(Document),
}

impl Store {
    /// Fails now, and not after a reply, if the file cannot be read or written.
    pub fn open(file: Option<PathBuf>) -> Result<Self> {
        let Some(path) = file else { return Ok(Self::Memory(Document::new("chat"))) };
        read(&path)?;
        replacement(&path).with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self::File(path))
    }

    pub fn read(&self) -> Result<Document> {
        match self {
            Self::File(path) => read(path),
            Self::Memory(document) => Ok(document.clone()),
        }
    }

    /// Changes the conversation as it stands now. The file is replaced whole or not at all.
    pub fn change(&mut self, change: impl FnOnce(&mut Document) -> Result<()>) -> Result<()> {
        let mut document = self.read()?;
        change(&mut document)?;
        match self {
            Self::File(path) => {
                write(path, &document).with_context(|| format!("cannot save {}", path.display()))?
            }
            Self::Memory(kept) => *kept = document,
        }
        Ok(())
    }
}

fn read(path: &Path) -> Result<Document> {
    let document = match fs::read(path) {
        Ok(bytes) if !bytes.is_empty() => Document::parse(&bytes, folder(path)),
        Err(error) if error.kind() != ErrorKind::NotFound => Err(error.into()),
        _ => {
            let name = path.file_name().unwrap_or_default().to_string_lossy();
            Ok(Document::new(name.trim_end_matches(".json").trim_end_matches(".aiconfig")))
        }
    };
    document.with_context(|| format!("cannot read {}, and left it untouched", path.display()))
}

fn write(path: &Path, document: &Document) -> Result<()> {
    let (mut file, target) = replacement(path)?;
    file.write_all(document.to_json()?.as_bytes())?;
    file.as_file().sync_all()?;
    file.persist(target)?;
    Ok(())
}

/// An empty file beside `path`, with its permissions, and the name to give it. Links are followed.
fn replacement(path: &Path) -> Result<(NamedTempFile, PathBuf)> {
    let target = fs::canonicalize(path).unwrap_or_else(|_| path.into());
    let existing = fs::metadata(&target).ok();
    ensure!(existing.as_ref().is_none_or(fs::Metadata::is_file), "it is not an ordinary file");
    let permissions = existing.map(|metadata| metadata.permissions());
    ensure!(!permissions.as_ref().is_some_and(Permissions::readonly), "it is read-only");
    ensure!(folder(&target).is_dir(), "its folder does not exist");

    let file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder(&target))?;
    if let Some(permissions) = permissions {
        file.as_file().set_permissions(permissions)?;
    }
    Ok((file, target))
}

fn folder(path: &Path) -> &Path {
    path.parent().filter(|parent| !parent.as_os_str().is_empty()).unwrap_or(Path::new("."))
}
