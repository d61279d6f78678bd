//! Decides who may call: the API key, and which web pages.

use std::time::Duration;

use anyhow::ensure;
use axum::http::{HeaderMap, HeaderValue, Method, header};
use subtle::ConstantTimeEq;
use tower_http::cors::{AllowHeaders, AllowOrigin, CorsLayer, ExposeHeaders};

use super::ServerOptions;
use super::options::ApiKey;
use crate::dialect::KeyScheme;
use crate::error::{Error, Kind, Result};

pub struct Access {
    key: Option<ApiKey>,
    origins: Vec<HeaderValue>,
}

impl Access {
    pub fn new(options: &ServerOptions) -> anyhow::Result<Self> {
        let key = options.api_key.clone();
        let empty = key.as_ref().is_some_and(|key| key.0.is_empty());
        ensure!(!empty, "--api-key is empty: give a key, or leave it out");
        Ok(Self { key, origins: options.cors_allow_origin.clone() })
    }

    /// Answers preflights and marks responses, if any origin is allowed.
    pub fn cors(&self) -> Option<CorsLayer> {
        let origins = if self.allows_any() { AllowOrigin::any() } else { self.origins.clone().into() };
        let layer = CorsLayer::new()
            .allow_origin(origins)
            .allow_methods([Method::GET, Method::POST])
            .allow_headers(AllowHeaders::mirror_request())
            .expose_headers(ExposeHeaders::any())
            .max_age(Duration::from_secs(600));
        (!self.origins.is_empty()).then_some(layer)
    }

    pub fn check(&self, method: &Method, headers: &HeaderMap, scheme: &KeyScheme) -> Result<()> {
        if method == Method::POST && self.skipped_preflight(headers) {
            let reason = "this web origin may not call the server (--cors-allow-origin)";
            return Err(Error::new(Kind::Forbidden, reason));
        }
        let Some(ApiKey(key)) = &self.key else { return Ok(()) };
        match (scheme.find)(headers) {
            Some(sent) if sent.ct_eq(key.as_bytes()).into() => Ok(()),
            Some(_) => Err(Error::new(Kind::Unauthorized, "the API key is wrong")),
            None => Err(Error::new(Kind::Unauthorized, scheme.advice)),
        }
    }

    /// A browser asks before it posts JSON to another origin, but posts other types unasked.
    fn skipped_preflight(&self, headers: &HeaderMap) -> bool {
        let Some(origin) = headers.get(header::ORIGIN) else { return false };
        let text = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let is_own =
            text(header::ORIGIN).split_once("://").is_some_and(|(_, host)| host == text(header::HOST));
        let is_json = text(header::CONTENT_TYPE).starts_with("application/json");
        !(is_own || is_json || self.allows_any() || self.origins.contains(origin))
    }

    fn allows_any(&self) -> bool {
        self.origins.iter().any(|origin| origin == "*")
    }
}
