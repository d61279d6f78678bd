//! Measures a stream's longest gap beside each costly input, and beside as many cheap sequences.
//!
//! `cargo run --release -p tengen-integration-tests --example gaps -- [INPUT...]`
//!
//! It needs an idle machine. The two loads take turns, and each figure is the median of its rounds.

use std::env;
use std::io;
use std::net::Shutdown;
use std::thread;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tengen_integration_tests::costly::{self, Input, Size};
use tengen_integration_tests::{Launch, PATIENCE, Server, wait_for};

const COMPLETIONS: &str = "/v1/completions";
const ROUNDS: usize = 7;
/// How long the stream is watched, from the moment that the load is sent.
const WINDOW: Duration = Duration::from_secs(3);
const STREAM_TOKENS: usize = 1000;

fn main() {
    let wanted: Vec<_> = env::args().skip(1).collect();
    println!("{:26}{:>10}{:>10}{:>8}", "Longest gap, ms", "input", "cheap", "ratio");
    for input in costly::ALL.map(|input| input(Size::Full)) {
        if wanted.is_empty() || wanted.iter().any(|name| name == input.name) {
            let [costly, cheap] = median_gaps(&input).map(|gap| gap.as_secs_f64() * 1e3);
            println!("{:26}{costly:10.1}{cheap:10.1}{:8.2}", input.name, costly / cheap);
        }
    }
}

fn median_gaps(input: &Input) -> [Duration; 2] {
    let model = (input.model)();
    let launch = Launch::model(model.path()).args(input.flags()).args(["--speculate=0"]);
    let server = launch.with(|command| command.env_remove("THREADS")).start();
    let round = |round: usize| {
        let numbers = round * input.calls..(round + 1) * input.calls;
        let cheap = numbers.clone().map(|number| cheap_call(input, number).to_string()).collect();
        [longest_gap(&server, input.path, input.bodies(numbers)), longest_gap(&server, COMPLETIONS, cheap)]
    };
    let rounds: Vec<_> = (0..ROUNDS).map(round).collect();
    [0, 1].map(|load| {
        let mut gaps: Vec<_> = rounds.iter().map(|round| round[load]).collect();
        gaps.sort_unstable();
        gaps[ROUNDS / 2]
    })
}

fn cheap_call(input: &Input, number: usize) -> Value {
    let prompts: Vec<_> = (0..input.prompts).map(|index| format!("{index} or {number}?")).collect();
    json!({"prompt": prompts, "n": input.choices, "max_tokens": 2000, "ignore_eos": true, "temperature": 0})
}

fn longest_gap(server: &Server, path: &str, bodies: Vec<String>) -> Duration {
    let gap = thread::scope(|scope| {
        let stream = scope.spawn(|| watch_streams(server));
        let open = |body| {
            let connection = server.send(path, body);
            let mut reader = connection.try_clone().unwrap();
            scope.spawn(move || io::copy(&mut reader, &mut io::sink()));
            connection
        };
        thread::sleep(Duration::from_millis(100));
        let connections: Vec<_> = bodies.into_iter().map(open).collect();
        let gap = stream.join().unwrap();
        connections.iter().for_each(|connection| drop(connection.shutdown(Shutdown::Both)));
        gap
    });
    wait_for("an idle server", PATIENCE, || {
        (server.metric("tengen_kv_blocks_used") == Some(0.0)).then_some(())
    });
    gap
}

/// A tiny model fills its context in less than the window, so one stream follows another.
fn watch_streams(server: &Server) -> Duration {
    let request =
        json!({"inputs": "Go", "parameters": {"max_new_tokens": STREAM_TOKENS, "ignore_eos": true}});
    let (deadline, mut longest) = (Instant::now() + WINDOW, Duration::ZERO);
    while Instant::now() < deadline {
        let events = server.stream("/generate_stream", &request).map(|_| Instant::now());
        let mut previous = None;
        for now in events {
            longest = longest.max(now - previous.replace(now).unwrap_or(now));
            if now > deadline {
                break;
            }
        }
    }
    longest
}
