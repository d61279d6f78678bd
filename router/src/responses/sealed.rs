//! Reasoning as `encrypted_content`, which is all that some clients send back. It is only encoded.

use base64::prelude::{BASE64_STANDARD, Engine};

const PREFIX: &str = "tengen.";

pub fn seal(reasoning: &str) -> String {
    format!("{PREFIX}{}", BASE64_STANDARD.encode(reasoning))
}

/// `None` for what another server wrote.
pub fn unseal(sealed: &str) -> Option<String> {
    String::from_utf8(BASE64_STANDARD.decode(sealed.strip_prefix(PREFIX)?).ok()?).ok()
}
