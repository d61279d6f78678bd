//! HTTP requests, with replies read as JSON, server-sent events or lines of JSON.

use std::{
    io::{BufRead, BufReader, Lines, Write},
    net::TcpStream,
};

use reqwest::{
    Method,
    blocking::{RequestBuilder, Response},
    header::HeaderMap,
};
use serde_json::Value;

use crate::PATIENCE;

/// Talks to one server. Cheap to clone, and usable from many threads.
#[derive(Clone)]
pub struct Client {
    url: String,
    http: reqwest::blocking::Client,
}

impl Client {
    pub fn new(url: impl Into<String>) -> Self {
        // Fails only when another test has already installed it.
        #[expect(
            deprecated,
            reason = "ring lacks post-quantum key exchange, but builds with only a C compiler"
        )]
        let _ = rustls::crypto::ring::default_provider().install_default();
        let builder = reqwest::blocking::Client::builder().no_proxy().tls_certs_only([]).timeout(PATIENCE);
        Self { url: url.into(), http: builder.pool_max_idle_per_host(0).build().unwrap() }
    }

    /// Such as `http://127.0.0.1:41234`.
    pub fn url(&self) -> &str {
        &self.url
    }

    /// Such as `127.0.0.1:41234`.
    pub fn address(&self) -> &str {
        self.url.trim_start_matches("http://")
    }

    /// A request to finish by hand, and to pass to [`Reply::of`].
    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.http.request(method, format!("{}{path}", self.url))
    }

    #[track_caller]
    pub fn get(&self, path: &str) -> Reply {
        Reply::of(self.request(Method::GET, path))
    }

    #[track_caller]
    pub fn post(&self, path: &str, body: &Value) -> Reply {
        Reply::of(self.request(Method::POST, path).json(body))
    }

    /// Posts a request that must get 200, and reads its events as they come. Dropping them hangs up.
    #[track_caller]
    pub fn stream(&self, path: &str, body: &Value) -> Events {
        Events::of(self.request(Method::POST, path).json(body))
    }

    /// Sends a request and reads nothing. Dropping the connection hangs up.
    pub fn send(&self, path: &str, body: impl ToString) -> TcpStream {
        let (body, address) = (body.to_string(), self.address());
        let headers =
            format!("Host: {address}\r\nContent-Type: application/json\r\nContent-Length: {}", body.len());
        let mut connection = TcpStream::connect(address).unwrap();
        write!(connection, "POST {path} HTTP/1.1\r\n{headers}\r\n\r\n{body}").unwrap();
        connection
    }

    /// The value of one series of `/metrics`, such as `tgi_request_failure{err="validation"}`.
    #[track_caller]
    pub fn metric(&self, series: &str) -> Option<f64> {
        let page = self.get("/metrics").text;
        page.lines().find_map(|line| line.strip_prefix(series)?.strip_prefix(' ')?.parse().ok())
    }
}

/// A whole response.
#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub headers: HeaderMap,
    pub text: String,
}

impl Reply {
    #[track_caller]
    pub fn of(request: RequestBuilder) -> Self {
        let response = request.send().unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Self { status, headers, text: response.text().unwrap() }
    }

    #[track_caller]
    pub fn json(&self) -> Value {
        parse(&self.text)
    }

    /// The JSON body of what must be a 200.
    #[track_caller]
    pub fn ok(&self) -> Value {
        assert_eq!(self.status, 200, "{}", self.text);
        self.json()
    }

    /// Checks the status, and that the body mentions each of `words`.
    #[track_caller]
    pub fn refused(&self, status: u16, words: &[&str]) {
        assert_eq!(self.status, status, "{}", self.text);
        for word in words {
            assert!(self.text.contains(word), "{word:?} is not in {}", self.text);
        }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name)?.to_str().ok()
    }

    /// The JSON events of a streamed body.
    pub fn events(&self) -> Vec<Value> {
        self.text.lines().filter_map(event).collect()
    }
}

/// The JSON events of an SSE or NDJSON stream, less comments and `[DONE]`. A cut connection panics.
pub struct Events(Lines<BufReader<Response>>);

impl Events {
    #[track_caller]
    pub fn of(request: RequestBuilder) -> Self {
        let response = request.send().unwrap();
        assert_eq!(response.status(), 200, "{}", response.text().unwrap());
        Self(BufReader::new(response).lines())
    }
}

impl Iterator for Events {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        self.0.find_map(|line| event(&line.expect("the stream was cut")))
    }
}

/// `body` with the fields of `more` put in.
pub fn with(mut body: Value, more: Value) -> Value {
    body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    body
}

fn event(line: &str) -> Option<Value> {
    let data = line.strip_prefix("data:").unwrap_or(line).trim();
    (!data.is_empty() && !line.starts_with(':') && !line.starts_with("event:") && data != "[DONE]")
        .then(|| parse(data))
}

#[track_caller]
fn parse(text: &str) -> Value {
    serde_json::from_str(text).unwrap_or_else(|error| panic!("{error}: {text:?}"))
}
