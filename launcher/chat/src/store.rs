//! Where the conversation is kept. A file is read again for every use, so edits by hand take effect.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use tempfile::NamedTempFile;

use crate::aiconfig::Document;
use crate::signals;

pub(crate) enum Store {
    File(PathBuf),
    Memory(Document),
}

impl Store {
    /// Fails now, and not after a reply, if the file cannot be read or written.
    pub fn open(file: Option<PathBuf>) -> Result<Self> {
        let Some(path) = file else { return Ok(Self::Memory(Document::new("chat"))) };
        read(&path)?;
        signals::deferred(|| replacement(&path).map(drop))
            .with_context(|| format!("cannot write {}", path.display()))?;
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
        let path = match self {
            Self::File(path) => &*path,
            Self::Memory(kept) => {
                let mut document = kept.clone();
                change(&mut document)?;
                *kept = document;
                return Ok(());
            }
        };
        let cannot_save = || format!("cannot save {}", path.display());
        let lock = Lock::take(path).with_context(cannot_save)?;
        signals::deferred(move || {
            let _lock = lock;
            let mut document = read(path)?;
            change(&mut document)?;
            write(path, &document).with_context(cannot_save)
        })
    }
}

/// Keeps other chats from changing a file between the reading of it and its replacement.
struct Lock<'a> {
    file: File,
    path: &'a Path,
    created: bool,
}

impl<'a> Lock<'a> {
    fn take(path: &'a Path) -> Result<Self> {
        loop {
            let created = fs::symlink_metadata(path).is_err();
            let file = File::options().append(true).create(true).open(path)?;
            file.lock().context("its file system cannot lock it")?;
            let lock = Self { file, path, created };
            // The chat that held it may have replaced the file.
            if lock.is_current() {
                return Ok(lock);
            }
        }
    }

    fn is_current(&self) -> bool {
        let identity = |metadata: fs::Metadata| (metadata.dev(), metadata.ino());
        self.file.metadata().map(identity).ok() == fs::metadata(self.path).map(identity).ok()
    }
}

impl Drop for Lock<'_> {
    /// A change that failed leaves no empty file behind.
    fn drop(&mut self) {
        if self.created && self.is_current() && self.file.metadata().is_ok_and(|file| file.len() == 0) {
            let _ = fs::remove_file(self.path);
        }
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
