//! Reads the string that a client gives for a picture: a URL, a data URL or bare base64.

use std::borrow::Cow;

use base64::engine::GeneralPurpose;
use base64::engine::general_purpose::NO_PAD;
use base64::{Engine, alphabet};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::ImageError;

const BASE64: GeneralPurpose =
    GeneralPurpose::new(&alphabet::STANDARD, NO_PAD.with_decode_allow_trailing_bits(true));

/// No scheme in use is longer, so the search for one never scans a whole picture.
const LONGEST_SCHEME: usize = 32;

#[derive(Debug, PartialEq)]
pub enum Source {
    Remote(Url),
    Inline(Vec<u8>),
}

impl Source {
    pub fn parse(text: &str) -> Result<Self, ImageError> {
        let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\u{feff}');
        match split_scheme(text) {
            Some((scheme, rest)) if scheme.eq_ignore_ascii_case("data") => data_url(rest).map(Self::Inline),
            Some(_) => web_url(Url::parse(text)?).map(Self::Remote),
            // A dot gives away a file name or a URL without its scheme.
            None if text.contains('.') => Err(ImageError::NotASource),
            None => base64(text.as_bytes()).map(Self::Inline),
        }
    }
}

/// Passes only the URLs that may be fetched.
pub fn web_url(url: Url) -> Result<Url, ImageError> {
    match url.scheme() {
        "http" | "https" => Ok(url),
        other => Err(ImageError::Scheme(other.chars().take(LONGEST_SCHEME).collect())),
    }
}

fn split_scheme(text: &str) -> Option<(&str, &str)> {
    let colon = text.bytes().take(LONGEST_SCHEME).position(|byte| byte == b':')?;
    Some((&text[..colon], &text[colon + 1..]))
}

/// The declared media type is ignored: the bytes decide.
fn data_url(rest: &str) -> Result<Vec<u8>, ImageError> {
    let (header, payload) = rest.split_once(',').ok_or(ImageError::DataUrl)?;
    let payload: Cow<[u8]> = percent_decode_str(payload).into();
    let declared = header.split(';').any(|part| part.trim().eq_ignore_ascii_case("base64"));
    // No picture's own bytes are valid base64, so an undeclared payload is safely tried as both.
    base64(&payload).or_else(|error| if declared { Err(error) } else { Ok(payload.into_owned()) })
}

/// Takes either alphabet, white space anywhere, and any padding or none.
fn base64(text: &[u8]) -> Result<Vec<u8>, ImageError> {
    let mut symbols = text.to_vec();
    symbols.retain(|byte| !byte.is_ascii_whitespace());
    while symbols.pop_if(|byte| *byte == b'=').is_some() {}
    for symbol in &mut symbols {
        *symbol = match *symbol {
            b'-' => b'+',
            b'_' => b'/',
            other => other,
        };
    }
    BASE64.decode(&symbols).map_err(|error| {
        ImageError::Base64(match error {
            base64::DecodeError::InvalidByte(at, byte) => {
                format!("it has '{}' after {at} symbols", byte.escape_ascii())
            }
            _ => "it is cut short".to_owned(),
        })
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    #[test]
    fn every_spelling_gives_the_same_bytes() {
        for text in [
            "data:image/png;base64,+/8AYWI=",
            "data:image/png;base64,+/8AYWI",
            "data:image/png;base64,+/8AYWI===",
            "data:image/png;base64,-_8AYWI",
            "data:image/png;base64,+/8A\r\nYWI=\r\n",
            "data:image/png;base64, +/8A YWI=",
            "data:image/png;base64,%2B%2f8A%0AYWI%3D",
            "DATA:Image/JPEG;charset=utf-8; BASE64,+/8AYWI=",
            "data:;base64,+/8AYWI=",
            "data:image/png,+/8AYWI=",
            "data:image/png,%FB%FF%00ab",
            "\u{feff} +/8AYWI=\n",
        ] {
            assert_eq!(Source::parse(text).unwrap(), Source::Inline(b"\xfb\xff\0ab".to_vec()), "{text}");
        }
    }

    #[test]
    fn refusals_name_the_cause() {
        for (text, cause) in [
            ("data:image/png;base64", "no comma"),
            ("data:image/png;base64,b'AAAA'", "after 1 symbols"),
            ("data:image/png;base64,AAAAA", "cut short"),
            ("file:///photos/cat.png", "not file"),
            ("ftp://example.com/cat.png", "not ftp"),
            ("photos/cat.png", "opens no files"),
            ("http://", "not valid"),
        ] {
            let message = Source::parse(text).unwrap_err().to_string();
            assert!(message.contains(cause), "{text}: {message}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(4), failure_persistence: None, ..ProptestConfig::default()
        })]

        #[test]
        fn any_wrapping_of_any_bytes_is_undone(
            bytes: Vec<u8>,
            header in "(data:([a-z]{1,9}/[a-z+.-]{1,9})?(;name=[a-z.]{1,9})?;base64,)?",
            url_safe: bool,
            padding in "={0,2}",
            line in 1..80_usize,
            gap in "\r\n|\n| |\t|",
        ) {
            let mut text = BASE64.encode(&bytes) + &padding;
            if url_safe {
                text = text.replace('+', "-").replace('/', "_");
            }
            let lines: Vec<_> = text.as_bytes().chunks(line).map(String::from_utf8_lossy).collect();
            prop_assert_eq!(Source::parse(&(header + &lines.join(&gap))).unwrap(), Source::Inline(bytes));
        }

        #[test]
        fn any_text_gives_no_more_bytes_than_it_has_or_a_short_error(
            text in "(data:|DATA:image/png|\\PC{0,40}:)?(;base64)?,?[A-Za-z0-9+/=%,;é \n-]{0,300}\\PC{0,3}",
        ) {
            match Source::parse(&text) {
                Ok(Source::Inline(bytes)) => prop_assert!(bytes.len() <= text.len()),
                Ok(Source::Remote(url)) => prop_assert!(url.scheme().starts_with("http")),
                Err(error) => prop_assert!(error.to_string().len() < 120),
            }
        }
    }
}
