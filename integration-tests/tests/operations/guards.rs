//! The key, cross-origin calls, and the limits on connections and bodies.

use std::{
    io::{Cursor, Read, Write},
    net::TcpStream,
    thread,
    time::Duration,
};

use reqwest::{Method, blocking::Body};
use serde_json::{Value, json};
use tengen_integration_tests::{Client, PATIENCE, Reply, process, wait_for};

use crate::{CHAT, assert_serves, chat, streamed, tiny, wait_for_metric};

const PROBES: [&str; 5] = ["/", "/health", "/ping", "/live", "/metrics"];

fn connect(server: &Client, first_bytes: &str) -> TcpStream {
    let mut stream = TcpStream::connect(server.address()).unwrap();
    stream.set_read_timeout(Some(PATIENCE)).unwrap();
    stream.write_all(first_bytes.as_bytes()).unwrap();
    stream
}

fn head(length: usize, more: &str) -> String {
    format!(
        "POST {CHAT} HTTP/1.1\r\nhost: x\r\ncontent-type: application/json\r\ncontent-length: {length}\r\n{more}\r\n"
    )
}

fn until_closed(mut stream: TcpStream) -> String {
    let mut text = String::new();
    stream.read_to_string(&mut text).unwrap();
    text
}

#[test]
fn the_key_guards_every_route_but_the_probes_and_metrics() {
    let server = tiny().env("API_KEY", "Sesame\n").start();
    let send = |method: Method, path: &str, authorization: &str| {
        Reply::of(server.request(method, path).header("authorization", authorization).json(&chat("Hi", 1)))
    };
    for path in PROBES {
        assert_eq!(server.get(path).status, 200, "{path}");
    }
    let document = send(Method::GET, "/api-doc/openapi.json", "Bearer Sesame").ok();
    let documented = document["paths"].as_object().unwrap().keys().map(String::as_str);
    for path in documented.chain(["/docs", "/api-doc/openapi.json", "/health/../info", "/nothing"]) {
        assert_eq!(send(Method::POST, path, "").status, 401, "{path}");
        assert_eq!(server.get(path).status == 401, !PROBES.contains(&path), "{path}");
    }
    for wrong in ["Bearer sesame", "Bearer Sesam", "Bearer Sesame1", "Bearer ", "Sesame", "Basic Sesame"] {
        let refusal = send(Method::POST, CHAT, wrong);
        refusal.refused(401, &["invalid_api_key"]);
        assert_eq!(refusal.header("www-authenticate"), Some("Bearer"));
    }
    send(Method::POST, CHAT, "bearer Sesame").ok();
}

#[test]
fn only_the_named_origins_may_call() {
    const APP: &str = "https://app.example";
    let preflight = |server: &Client, origin: &str| {
        let request = server.request(Method::OPTIONS, CHAT).header("origin", origin);
        let request = request.header("access-control-request-method", "POST");
        Reply::of(request.header("access-control-request-headers", "authorization,x-stainless-os"))
    };
    let allowed = |reply: &Reply| reply.header("access-control-allow-origin").map(String::from);
    let form_post = |server: &Client, origin: &str| {
        let request = server.request(Method::POST, CHAT).header("origin", origin);
        Reply::of(request.header("content-type", "text/plain").body(chat("Hi", 1).to_string()))
    };

    let closed = tiny().start();
    assert_eq!(allowed(&preflight(&closed, APP)), None);
    form_post(&closed, APP).refused(403, &["--cors-allow-origin"]);
    form_post(&closed, closed.url()).ok();

    let origins =
        ["--cors-allow-origin", "https://App.example/", "--cors-allow-origin", "http://b.example:8080"];
    let open = tiny().args(origins).env("API_KEY", "key").start();
    for origin in [APP, "http://b.example:8080"] {
        let reply = preflight(&open, origin);
        assert_eq!((reply.status, allowed(&reply).as_deref()), (200, Some(origin)));
        assert_eq!(reply.header("access-control-allow-headers"), Some("authorization,x-stainless-os"));
    }
    assert_eq!(allowed(&preflight(&open, "https://other.example")), None);
    let refusal = form_post(&open, APP);
    assert_eq!(
        (refusal.status, allowed(&refusal).as_deref()),
        (401, Some(APP)),
        "a page can read the refusal"
    );
}

#[test]
fn a_foreign_name_that_points_at_loopback_is_refused() {
    let from = |server: &Client, host: &str, origin: Option<&str>| {
        [(Method::POST, CHAT), (Method::GET, "/info")].map(|(method, path)| {
            let request = server.request(method, path).header("host", host).json(&chat("Hi", 1));
            Reply::of(origin.into_iter().fold(request, |request, origin| request.header("origin", origin)))
                .status
        })
    };
    let server = tiny().args(["--cors-allow-origin", "http://listed.example:3000"]).start();
    for (host, origin, status) in [
        ("rebound.example:3000", Some("http://rebound.example:3000"), 403),
        ("localhost.rebound.example", Some("http://localhost.rebound.example"), 403),
        ("rebound.example:3000", Some("null"), 403),
        ("rebound.example:3000", None, 200),
        ("listed.example:3000", Some("http://listed.example:3000"), 200),
        ("localhost:3000", Some("http://localhost:3000"), 200),
        ("[::1]:3000", Some("http://[::1]:3000"), 200),
    ] {
        assert_eq!(from(&server, host, origin), [status; 2], "{host} {origin:?}");
    }
}

#[test]
fn a_hang_up_after_a_stray_line_end_cancels_the_request() {
    let server = tiny().start();
    // With the shard held, only the hang-up can end the request.
    process::signal(server.shard_pid(0), process::SIGSTOP);
    let mut client = server.send(CHAT, chat("Hi", 5000));
    wait_for_metric(&server, "tgi_request_input_length_count", 1);
    client.write_all(b"\r\n").unwrap();
    thread::sleep(Duration::from_millis(100));
    drop(client);
    assert!(server.wait_for_log("abandoned=true").contains("status=499"));
    process::signal(server.shard_pid(0), process::SIGCONT);
    wait_for_metric(&server, "tgi_batch_current_size", 0);
    assert!(server.metric("tgi_batch_next_size_count") <= Some(1.0));
}

#[test]
fn a_body_over_the_limit_gets_413_however_it_is_sent() {
    let server = tiny().args(["--payload-limit", "1000"]).start();
    let post = |path: &str, body: Body| Reply::of(server.request(Method::POST, path).body(body));
    let padded = |bytes: usize| format!("{:bytes$}", chat("Hi", 1).to_string());
    post(CHAT, padded(1000).into()).ok();
    post(CHAT, padded(1001).into()).refused(413, &["1000 bytes", "--payload-limit"]);
    post("/generate", vec![b' '; 20 << 20].into()).refused(413, &["error_type"]);
    post("/api/chat", Body::new(Cursor::new(vec![b' '; 20 << 20]))).refused(413, &["1000 bytes"]);

    let unsent = until_closed(connect(&server, &head(1 << 40, "expect: 100-continue\r\n")));
    assert!(unsent.starts_with("HTTP/1.1 413"), "{unsent}");
    let long_header = server.request(Method::GET, "/info").header("x-long", "x".repeat(70_000)).send();
    assert!(long_header.is_err() || long_header.unwrap().status() == 431);
    assert_serves(&server);
}

#[test]
fn each_limit_on_a_request_is_refused_by_name() {
    let server = tiny().start();
    let with = |field: &str, value: Value| {
        let mut request = chat("Hi", 1);
        request[field] = value;
        request
    };
    let tool = |index| json!({"type": "function", "function": {"name": format!("tool{index}")}});
    let schema = json!({"type": "string", "description": "x".repeat(1 << 20)});
    let cases = [
        (with("metadata", (0..101).fold(json!(0), |inner, _| json!([inner]))), "100 levels"),
        (with("metadata", json!(vec![0; 1 << 20])), "1048576"),
        (with("messages", json!(vec![json!({"role": "user", "content": ""}); 32_769])), "32768"),
        (with("tools", (0..513).map(tool).collect()), "512"),
        (
            with(
                "response_format",
                json!({"type": "json_schema", "json_schema": {"name": "x", "schema": schema}}),
            ),
            "1048576",
        ),
        (with("n", json!(129)), "128"),
        (with("stop", (0..17).map(|index| index.to_string()).collect()), "16"),
        (with("stop", json!("x".repeat(1025))), "1024"),
    ];
    for (request, limit) in cases {
        server.post(CHAT, &request).refused(400, &[limit]);
    }
    assert_serves(&server);
}

#[test]
fn connections_over_the_limit_get_429_and_probes_still_pass() {
    let server = tiny().args(["--max-connections", "3", "--client-timeout", "1000"]).start();
    let idle: Vec<_> = (0..3).map(|_| connect(&server, "")).collect();
    let refusal = server.post(CHAT, &chat("Hi", 1));
    refusal.refused(429, &["--max-connections"]);
    assert_eq!(refusal.header("retry-after"), Some("1"));
    assert_eq!(PROBES.map(|path| server.get(path).status), [200; 5]);

    drop(idle);
    wait_for("a free connection", PATIENCE, || {
        (server.post(CHAT, &chat("Hi", 1)).status == 200).then_some(())
    });
}

#[test]
fn slow_senders_are_cut_off() {
    let server = tiny().args(["--client-timeout", "2"]).start();
    let (silent, half_a_head) = (connect(&server, ""), connect(&server, "POST /generate HTTP/1.1\r\nhost"));
    let (stalled, dripping) = (connect(&server, &head(100, "")), connect(&server, &head(10_000, "")));
    let mut tap = dripping.try_clone().unwrap();
    thread::spawn(move || {
        while tap.write_all(b" ").is_ok() {
            thread::sleep(Duration::from_millis(100));
        }
    });
    assert_serves(&server);

    assert_eq!([until_closed(silent), until_closed(half_a_head)], ["", ""]);
    for mut stream in [stalled, dripping] {
        let mut status = [0; 12];
        stream.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 408");
    }
}

#[test]
fn a_client_that_stops_reading_loses_its_stream_and_holds_up_nobody() {
    let server = tiny().args(["--client-timeout", "2"]).start();
    let mut request = streamed(chat("Hi", 4000));
    for (field, value) in [("n", json!(8)), ("logprobs", json!(true)), ("top_logprobs", json!(20))] {
        request[field] = value;
    }
    let body = request.to_string();
    let _unread = connect(&server, &(head(body.len(), "x-request-id: unread\r\n") + &body));
    assert_serves(&server);
    assert!(server.wait_for_log("request_id=unread").contains("abandoned=true"));
    wait_for_metric(&server, "tengen_kv_blocks_used", 0);
}

#[test]
fn memory_stays_bounded_when_many_large_requests_arrive_at_once() {
    const CLIENTS: usize = 32;
    const BYTES: usize = 32_000_000;
    let server = tiny().args(["--client-timeout", "200"]).start();
    let before = process::peak_resident_bytes(server.router_pid());
    let body: &'static str = chat("TEXT", 1).to_string().replace("TEXT", &"word ".repeat(BYTES / 5)).leak();
    thread::scope(|scope| {
        for _ in 0..CLIENTS {
            scope.spawn(|| {
                let reply = Reply::of(server.request(Method::POST, CHAT).body(body));
                reply.refused(400, &["context_length_exceeded"]);
            });
        }
        assert_serves(&server);
    });
    let growth = process::peak_resident_bytes(server.router_pid()) - before;
    println!("{CLIENTS} bodies of {BYTES} bytes grew the router by {} MB", growth / 1_000_000);
    assert!(growth < 700_000_000, "the router grew by {growth} bytes");
}
