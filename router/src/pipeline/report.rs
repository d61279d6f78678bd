//! The metrics of requests, under TGI's names where it has them.

use std::sync::Arc;
use std::time::Duration;

use metrics::{Histogram, counter, describe_counter, describe_histogram, histogram};

use super::Usage;
use crate::error::Kind;

/// Makes the counters visible before the first request, so that rates can be taken from zero.
pub fn describe() {
    for (name, help) in [
        ("tgi_request_count", "Generation requests received"),
        ("tgi_request_success", "Generation requests answered in full"),
        ("tengen_grammar_compiles_total", "Grammars compiled or refused"),
        ("tengen_grammar_cache_hits_total", "Grammars found in the cache"),
        ("tengen_log_lines_dropped_total", "Lines of the router's log that its reader was too slow for"),
    ] {
        describe_counter!(name, help);
        counter!(name).increment(0);
    }
    describe_counter!("tgi_request_failure", "Generation requests refused, failed or abandoned, by cause");
    for (name, help) in [
        ("tgi_request_duration", "Seconds from a request's arrival to its last token"),
        ("tgi_request_validation_duration", "Seconds from arrival to the queue"),
        ("tgi_request_queue_duration", "Seconds in the queue"),
        ("tgi_request_inference_duration", "Seconds from leaving the queue to the last token"),
        ("tgi_request_mean_time_per_token_duration", "Seconds of inference for each generated token"),
        ("tgi_request_input_length", "Tokens in a prompt"),
        ("tgi_request_max_new_tokens", "Tokens that an answer was allowed"),
        ("tgi_request_generated_tokens", "Tokens generated for a request"),
        ("tengen_time_to_first_token_duration", "Seconds from arrival to an answer's first token"),
        ("tengen_token_gap_duration", "Seconds between two tokens of an answer"),
    ] {
        describe_histogram!(name, help);
    }
}

pub fn arrived() {
    counter!("tgi_request_count").increment(1);
}

pub fn queued(prompt_tokens: usize, max_tokens: usize) {
    histogram!("tgi_request_input_length").record(prompt_tokens as f64);
    histogram!("tgi_request_max_new_tokens").record(max_tokens as f64);
}

pub fn first_token(wait: Duration) {
    histogram!("tengen_time_to_first_token_duration").record(wait);
}

pub fn token_gaps() -> Histogram {
    histogram!("tengen_token_gap_duration")
}

pub fn finished(usage: &Usage, total: Duration) {
    histogram!("tgi_request_duration").record(total);
    histogram!("tgi_request_validation_duration").record(usage.validation);
    histogram!("tgi_request_queue_duration").record(usage.queue);
    histogram!("tgi_request_inference_duration").record(usage.inference());
    histogram!("tgi_request_mean_time_per_token_duration").record(usage.time_per_token());
    histogram!("tgi_request_generated_tokens").record(usage.generated_tokens as f64);
}

pub fn used(caller: &Arc<str>, usage: &Usage) {
    for (name, help, tokens) in [
        ("tengen_caller_prompt_tokens_total", "Prompt tokens of ended requests", usage.prompt_tokens),
        ("tengen_caller_cached_tokens_total", "Those of them that were in the cache", usage.cached_tokens),
        (
            "tengen_caller_generated_tokens_total",
            "Generated tokens of ended requests",
            usage.generated_tokens,
        ),
    ] {
        counter!(description: help, name, "caller" => Arc::clone(caller)).increment(tokens as u64);
    }
}

pub fn succeeded() {
    counter!("tgi_request_success").increment(1);
}

/// With no `kind`, the client left.
pub fn failed(kind: Option<Kind>) {
    let cause = match kind {
        None => "dropped",
        Some(Kind::Overloaded) => "overloaded",
        Some(Kind::Template) => "template",
        Some(Kind::Generation | Kind::Unavailable) => "generation",
        Some(Kind::Internal) => "incomplete",
        Some(_) => "validation",
    };
    counter!("tgi_request_failure", "err" => cause).increment(1);
}
