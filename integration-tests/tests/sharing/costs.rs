//! What a request may take of the router's memory and CPU.

use std::{io, thread, time::Duration};

use reqwest::Method;
use serde_json::{Value, json};
use tengen_integration_tests::{
    Client, Launch, PATIENCE, Server,
    costly::{self, Input, Size},
    fixture, process, wait_for,
};

use crate::{
    CHAT, COMPLETIONS, chat, for_each_input, metric, post_as, size, stepper::Stepper, tiny, wait_for_metric,
};

const MEMORY_CAP: u64 = 1_000_000_000;
const COMPILES: &str = "tengen_grammar_compiles_total";
const ANSWER_MEMORY: &str = "tengen_answer_memory_bytes";

for_each_input!(eight_at_once_fit_the_cap: wide_calls, cache_filler, many_prompts, slow_regexes,
    refused_schemas, grammar_for_many_prompts, slow_masks, generated_logprobs, echoed_logprobs,
    spaces_to_tokenize, values_in_arguments, many_long_messages);
// The allocator gives this one's pages back but keeps their addresses, which a cap would count.
for_each_input!(eight_at_once_stay_resident_below_the_cap: many_values);

/// The status, and the body of a refusal. An answer can have hundreds of megabytes, and is only read to its end.
fn outcome(server: &Client, path: &str, body: String) -> (u16, String) {
    let mut response = server.request(Method::POST, path).timeout(30 * PATIENCE).body(body).send().unwrap();
    let status = response.status().as_u16();
    if status == 200 {
        io::copy(&mut response, &mut io::sink()).unwrap();
        return (status, String::new());
    }
    (status, response.text().unwrap())
}

fn eight_at_once_fit_the_cap(input: &Input) {
    eight_at_once(input, |router| process::cap_memory(router, MEMORY_CAP));
}

fn eight_at_once_stay_resident_below_the_cap(input: &Input) {
    eight_at_once(input, drop);
}

fn eight_at_once(input: &Input, cap: impl Fn(u32)) {
    let model = (input.model)();
    let server = Launch::model(model.path()).args(input.flags()).start();
    let router = server.router_pid();
    cap(router);
    let (bodies, cpu_before) = (input.bodies(0..8 * input.calls), process::cpu_time(router));
    let outcomes: Vec<_> = thread::scope(|scope| {
        let send = |body| scope.spawn(|| outcome(&server, input.path, body));
        let calls: Vec<_> = bodies.into_iter().map(send).collect();
        server.post(CHAT, &chat(json!({}))).ok();
        calls.into_iter().map(|call| call.join().unwrap()).collect()
    });

    let cpu = (process::cpu_time(router) - cpu_before) / outcomes.len() as u32;
    let answered = outcomes.iter().filter(|(status, _)| *status == 200).count();
    let [peak, kept] =
        [process::peak_resident_bytes, process::resident_bytes].map(|bytes| bytes(router) / 1_000_000);
    let (name, refused) = (input.name, outcomes.len() - answered);
    println!(
        "{name}: {answered} answered, {refused} refused, CPU {cpu:.2?} each, peak {peak} MB, then {kept}"
    );
    for (status, message) in &outcomes {
        match input.refusal {
            Some((expected, words)) => assert!(*status == expected && message.contains(words), "{message}"),
            None => assert!(*status == 200 || (*status == 429 && answered > 0), "{message}"),
        }
    }
    assert!(peak * 1_000_000 < MEMORY_CAP);
    assert!(size() == Size::Short || input.refusal.is_none() || cpu < Duration::from_secs(2));
    server.post(CHAT, &chat(json!({}))).ok();
    for series in [ANSWER_MEMORY, "tengen_grammar_memory_bytes", "tengen_kv_blocks_used"] {
        wait_for_metric(&server, series, 0);
    }
}

#[test]
fn logprobs_take_little_more_than_they_are_charged() {
    let server = tiny().start();
    let before = process::peak_resident_bytes(server.router_pid());
    // 4,193,280 logprobs for each call, and a reply of about 100 MB.
    let bodies = costly::echoed_logprobs(Size::Full).bodies(0..2);
    thread::scope(|scope| {
        for body in bodies {
            scope.spawn(|| assert_eq!(outcome(&server, COMPLETIONS, body).0, 200));
        }
    });
    let growth = process::peak_resident_bytes(server.router_pid()) - before;
    assert!(growth < 50_000_000, "the router grew by {growth} bytes");
}

#[test]
fn answers_share_one_budget_which_is_checked_before_the_work() {
    let wide = |n, tokens| chat(json!({"n": n, "max_tokens": tokens, "logprobs": true, "top_logprobs": 20}));
    let prompts = json!({"prompt": vec!["Go"; 8], "n": 128, "max_tokens": 8000, "logprobs": 20});
    tiny().start().post(COMPLETIONS, &prompts).refused(400, &["the limit is 256", "--max-answer-memory"]);

    let server = Stepper::start(&fixture("tiny-llama"), ["--max-answer-memory=16"]);
    let _released = server.released_on_drop();
    server.hold();
    server.post(CHAT, &wide(128, 1000)).refused(400, &["the limit is 8", "--max-answer-memory"]);
    let first = server.send(CHAT, wide(40, 1000));
    wait_for("its charge", PATIENCE, || (metric(&server, ANSWER_MEMORY) > 6 << 20).then_some(()));
    let refusal = server.post(CHAT, &wide(40, 1000));
    refusal.refused(429, &["16 MiB for answers"]);
    assert_eq!((refusal.header("retry-after"), server.steps()), (Some("1"), 0));

    server.release();
    server.post(CHAT, &chat(json!({}))).ok();
    drop(first);
    wait_for_metric(&server, ANSWER_MEMORY, 0);
}

#[test]
fn a_caller_that_fills_the_budget_leaves_room_for_another() {
    let flags = ["--max-answer-memory=4", "--api-key=batch", "--api-key=person"];
    let server = Stepper::start(&fixture("tiny-llama"), flags);
    let _released = server.released_on_drop();
    server.hold();
    let open = |key: &str, choices: usize| {
        let body = chat(json!({"n": choices, "stream": true}));
        server.request(Method::POST, CHAT).bearer_auth(key).json(&body).send().unwrap()
    };
    // Ever smaller calls, until not even the least fits.
    let calls = [128, 8, 1].map(|choices| (0..128).map(move |_| open("batch", choices)));
    let _held: Vec<_> =
        calls.into_iter().flat_map(|calls| calls.take_while(|call| call.status() == 200)).collect();
    post_as(&server, "batch", CHAT, &chat(json!({}))).refused(429, &["4 MiB for answers"]);
    assert_eq!(open("person", 16).status(), 200);
}

#[test]
fn a_large_body_gives_its_memory_back_before_it_is_answered() {
    let server = Stepper::start(&fixture("tiny-llama"), ["--payload-limit=10000000"]);
    let _released = server.released_on_drop();
    server.hold();
    // Twice what the pool for bodies holds.
    let body = chat(json!({"padding": "x".repeat(9_000_000)})).to_string();
    let _open: Vec<_> = (0..8).map(|_| server.send(CHAT, &body)).collect();
    wait_for_metric(&server, crate::SUBMITTED, 8);
}

#[test]
fn json_in_a_string_is_read_whole_however_many_values_it_has() {
    let arguments = json!({"a": vec![7; 20_000]}).to_string();
    let calls = json!([{"id": "1", "function": {"name": "f", "arguments": arguments}}]);
    let messages = json!([{"role": "assistant", "tool_calls": calls}, {"role": "tool", "content": "Done"}]);
    let prompt = tiny().start().post("/chat_tokenize", &json!({"messages": messages})).ok();
    assert_eq!(prompt["templated_text"].as_str().unwrap().matches('7').count(), 20_000);
}

#[test]
fn a_grammar_is_compiled_once_for_a_call_and_then_cached() {
    let server = tiny().start();
    let (good, bad) = (costly::grammar_for_many_prompts(Size::Short), costly::refused_schemas(Size::Short));
    for (compiled, (input, status)) in (1..).zip([(good, 200), (bad, 400)]) {
        for _ in 0..2 {
            assert_eq!(outcome(&server, input.path, input.bodies(0..1).remove(0)).0, status);
            assert_eq!(metric(&server, COMPILES), compiled);
        }
        assert_eq!(metric(&server, "tengen_grammar_cache_hits_total"), compiled);
    }
}

/// The process that goes on compiling after the quick attempts have ended.
fn long_trial(server: &Server) -> u32 {
    let is_long = |&pid: &u32| process::cpu_time(pid) > Duration::from_millis(300);
    wait_for("a trial", PATIENCE, || process::children(server.router_pid()).into_iter().find(is_long))
}

#[test]
fn a_slow_compile_holds_up_no_other_request_and_ends_when_its_client_leaves() {
    let server = tiny().args(["--grammar-timeout", "1000"]).start();
    let bodies = costly::slow_regexes(Size::Full).bodies(0..2);
    let clients: Vec<_> = bodies.iter().map(|body| server.send(CHAT, body)).collect();
    // Stopped, it cannot end by itself.
    let trial = long_trial(&server);
    process::signal(trial, process::SIGSTOP);

    server.post(CHAT, &chat(json!({}))).ok();
    let digits: Value = json!({"type": "regex", "value": "[0-9]+"});
    server.post(CHAT, &chat(json!({"response_format": digits}))).ok();
    assert!(process::is_alive(trial));

    drop(clients);
    wait_for("the trials to end", PATIENCE, || {
        process::children(server.router_pid()).is_empty().then_some(())
    });
    assert_eq!(metric(&server, COMPILES), 1);
}

#[test]
fn a_row_with_a_slow_mask_sits_out_and_still_follows_its_grammar() {
    let input = costly::slow_masks(Size::Short);
    let model = (input.model)();
    let server = Launch::model(model.path()).start();
    let mut request: Value = serde_json::from_str(&input.bodies(0..1)[0]).unwrap();
    request["frequency_penalty"] = json!(1);
    for choice in server.post(CHAT, &request).ok()["choices"].as_array().unwrap() {
        assert!(choice["message"]["content"].as_str().unwrap().trim_start().starts_with('['), "{choice}");
    }
    assert!(metric(&server, "tengen_late_masks_total") > 0);
}
