//! Reads the pictures that a user attaches.

use std::io::Read;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};

const MAX_BYTES: u64 = 64 << 20;

const SIGNATURES: [(&[u8], &str); 7] = [
    (b"\x89PNG", "image/png"),
    (b"\xFF\xD8\xFF", "image/jpeg"),
    (b"GIF8", "image/gif"),
    (b"RIFF", "image/webp"),
    (b"BM", "image/bmp"),
    (b"II*\0", "image/tiff"),
    (b"MM\0*", "image/tiff"),
];

#[derive(Clone, Debug)]
pub(crate) enum Picture {
    /// A URL, which the server reads.
    Address(String),
    Inline {
        mime_type: String,
        base64: String,
    },
}

impl Picture {
    /// `source` is an address, or a path from `folder`.
    pub fn open(source: &str, folder: &Path) -> Result<Self> {
        if Self::is_address(source) {
            return Ok(Self::Address(source.into()));
        }
        let from_home = source.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
        let from_url =
            || reqwest::Url::parse(source).ok().filter(|url| url.scheme() == "file")?.to_file_path().ok();
        let path: PathBuf = from_home.or_else(from_url).unwrap_or_else(|| folder.join(source));

        let mut bytes = Vec::new();
        std::fs::File::open(&path)
            .and_then(|file| file.take(MAX_BYTES + 1).read_to_end(&mut bytes))
            .with_context(|| format!("cannot read the picture {}", path.display()))?;
        let Some((_, mime_type)) = SIGNATURES.iter().find(|(start, _)| bytes.starts_with(start)) else {
            bail!("{} is not a PNG, JPEG, GIF, WebP, BMP or TIFF picture", path.display());
        };
        ensure!(bytes.len() as u64 <= MAX_BYTES, "{} is larger than {} MiB", path.display(), MAX_BYTES >> 20);
        Ok(Self::Inline { mime_type: (*mime_type).into(), base64: BASE64_STANDARD.encode(bytes) })
    }

    pub fn is_address(source: &str) -> bool {
        ["http://", "https://", "data:"].iter().any(|scheme| source.starts_with(scheme))
    }

    pub fn into_url(self) -> String {
        match self {
            Self::Address(url) => url,
            Self::Inline { mime_type, base64 } => format!("data:{mime_type};base64,{base64}"),
        }
    }
}
