//! Downloads pictures, connecting only to the addresses that are permitted.

use std::error::Error;
use std::iter;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use bytes::Bytes;
use reqwest::dns::{Addrs, Name, Resolve, Resolving};
use reqwest::header::{ACCEPT, LOCATION};
use reqwest::redirect::Policy;
use reqwest::{Client, Response};
use tokio::sync::OnceCell;
use tokio::time::{Instant, timeout_at};
use url::{Host, Url};

use crate::memory::{Counted, Memory};
use crate::source::web_url;
use crate::{AllowedHost, ImageError, ImageOptions, address};

const MAX_REDIRECTS: usize = 10;

/// The `Accept` header, so that a server that has several formats sends one that can be decoded.
const FORMATS: &str = "image/png,image/jpeg,image/webp,image/gif,image/bmp,image/tiff,*/*;q=0.1";

pub struct Fetcher {
    guard: Guard,
    max_bytes: usize,
    timeout_seconds: u32,
    /// Built on first use, since reading the system's certificates would slow every start.
    client: OnceCell<Client>,
}

impl Fetcher {
    pub fn new(options: &ImageOptions) -> Self {
        let guard = Guard(options.allow_image_hosts.as_slice().into());
        let (max_bytes, timeout_seconds) = (options.max_image_fetch_size, options.image_fetch_timeout);
        Self { guard, max_bytes, timeout_seconds, client: OnceCell::new() }
    }

    /// Gives up once the timeout has passed since `start`, whatever it is doing then.
    pub async fn fetch(&self, url: Url, start: Instant, memory: &Memory) -> Result<Bytes, ImageError> {
        let (host, seconds) = (host_of(&url), self.timeout_seconds);
        let deadline = start + std::time::Duration::from_secs(seconds.into());
        let download = async { self.read(self.follow(url).await?, memory).await };
        timeout_at(deadline, download).await.unwrap_or(Err(ImageError::Timeout { host, seconds }))
    }

    async fn follow(&self, mut url: Url) -> Result<Response, ImageError> {
        for _ in 0..=MAX_REDIRECTS {
            self.guard.check_literal(&url)?;
            let client = self.client().await.map_err(|cause| failed(&url, cause))?;
            let request = client.get(url.clone()).header(ACCEPT, FORMATS);
            let response = request.send().await.map_err(|error| explain(&url, &error))?;
            let status = response.status();
            match response.headers().get(LOCATION) {
                Some(location) if status.is_redirection() => {
                    url = web_url(url.join(&String::from_utf8_lossy(location.as_bytes()))?)?;
                }
                _ if status.is_success() => return Ok(response),
                _ => return Err(failed(&url, format!("it answered {status}"))),
            }
        }
        Err(failed(&url, format!("more than {MAX_REDIRECTS} redirects")))
    }

    async fn read(&self, mut response: Response, memory: &Memory) -> Result<Bytes, ImageError> {
        let (url, max) = (response.url().clone(), self.max_bytes);
        if response.content_length().is_some_and(|length| length > max as u64) {
            return Err(ImageError::TooManyBytes { max });
        }
        let mut body = Counted::default();
        while let Some(part) = response.chunk().await.map_err(|error| explain(&url, &error))? {
            if body.as_ref().len() + part.len() > max {
                return Err(ImageError::TooManyBytes { max });
            }
            memory.append(&mut body, &part)?;
        }
        Ok(Bytes::from_owner(body))
    }

    async fn client(&self) -> Result<&Client, String> {
        let guard = self.guard.clone();
        let build = || async {
            let built = tokio::task::spawn_blocking(|| build_client(guard)).await;
            built.map_err(|error| error.to_string())?.map_err(|error| error.to_string())
        };
        self.client.get_or_try_init(build).await
    }
}

fn build_client(guard: Guard) -> reqwest::Result<Client> {
    // This fails only if a provider is installed already.
    #[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds with only a C compiler")]
    let _ = rustls::crypto::ring::default_provider().install_default();
    let builder = || {
        Client::builder()
            .user_agent(concat!("tengen/", env!("CARGO_PKG_VERSION")))
            // A proxy would resolve names itself, and so bypass the address check.
            .no_proxy()
            .redirect(Policy::none())
            .pool_max_idle_per_host(0)
            .dns_resolver(guard.clone())
    };
    // On a system with no certificates, plain http still works.
    builder().build().or_else(|_| builder().tls_certs_only([]).build())
}

/// The DNS resolver. It checks the very addresses that are connected to, which defeats DNS rebinding.
#[derive(Clone)]
struct Guard(Arc<[AllowedHost]>);

impl Guard {
    /// An address written in the URL never reaches the resolver.
    fn check_literal(&self, url: &Url) -> Result<(), ImageError> {
        let address: IpAddr = match url.host() {
            Some(Host::Ipv4(address)) => address.into(),
            Some(Host::Ipv6(address)) => address.into(),
            Some(Host::Domain(_)) | None => return Ok(()),
        };
        address::check(&self.0, &host_of(url), address)
    }
}

impl Resolve for Guard {
    fn resolve(&self, name: Name) -> Resolving {
        let guard = self.clone();
        Box::pin(async move {
            let found = tokio::net::lookup_host((name.as_str(), 0)).await?;
            let check = |socket: &SocketAddr| address::check(&guard.0, name.as_str(), socket.ip());
            let (permitted, refused): (Vec<_>, Vec<_>) = found.partition(|socket| check(socket).is_ok());
            if permitted.is_empty() {
                refused.iter().try_for_each(check)?;
            }
            Ok(Box::new(permitted.into_iter()) as Addrs)
        })
    }
}

/// Errors name only the host, as the rest of a URL may hold a secret.
fn host_of(url: &Url) -> String {
    url.host_str().unwrap_or_default().to_owned()
}

fn failed(url: &Url, cause: String) -> ImageError {
    ImageError::Fetch { host: host_of(url), cause }
}

fn explain(url: &Url, error: &reqwest::Error) -> ImageError {
    let Some(root) = iter::successors(error.source(), |&cause| cause.source()).last() else {
        return failed(url, "the request failed".to_owned());
    };
    match root.downcast_ref() {
        Some(ImageError::Refused { host, kind }) => ImageError::Refused { host: host.clone(), kind },
        _ => failed(url, root.to_string()),
    }
}
