//! Several models on one port, and the servers that lack one.

use std::{fs, thread};

use serde_json::json;
use tengen_integration_tests::{
    Launch, copy_model, edit_config, edit_json, fixture, process, wait_for_metric,
};

use crate::{EMBEDDINGS, RERANK, all_three, embed, tiny};

const CHAT: &str = "/v1/chat/completions";
const QUEUE: &str = r#"tengen_embedding_queue_size{model="embedding"}"#;

#[test]
fn all_three_are_listed_and_each_takes_its_own_routes() {
    let server = all_three("bert", "bert-reranker")
        .args(["--num-shard=2", "--quantize=q8", "--strict-model-names"])
        .start();
    let tags = server.get("/api/tags").ok();
    let kinds = Vec::from_iter(
        tags["models"].as_array().unwrap().iter().map(|model| model["capabilities"][0].clone()),
    );
    assert_eq!(kinds, ["completion", "embedding", "rerank"]);
    let name = &server.get("/v1/models").ok()["data"][1]["id"];
    assert_eq!(
        server.post("/api/show", &json!({"model": name})).ok()["model_info"]["bert.embedding_length"],
        20
    );
    server
        .post(CHAT, &json!({"model": name, "messages": [{"role": "user", "content": "Hi"}]}))
        .refused(400, &["does not support chat"]);
    server.post(EMBEDDINGS, &json!({"model": "other", "input": "a"})).refused(404, &["other"]);
    // The chat model's flags do not reach it.
    let body = json!({"model": name, "input": "Hello"});
    assert_eq!(embed(&server, body.clone()), embed(&Launch::model(tiny("bert")).start(), body));
}

#[test]
fn a_route_without_its_model_names_the_flag() {
    let chat = Launch::model(fixture("tiny-llama")).start();
    for (path, status, flag) in [
        (EMBEDDINGS, 400, "--embedding-model"),
        ("/api/embed", 400, "--embedding-model"),
        ("/embed", 422, "--embedding-model"),
        ("/rerank", 422, "--rerank-model"),
        ("/v2/rerank", 400, "--rerank-model"),
    ] {
        chat.post(path, &json!({})).refused(status, &[flag]);
    }
    let retrieval = Launch::model(tiny("bert-reranker")).env("EMBEDDING_MODEL", tiny("qwen3")).start();
    retrieval.post(CHAT, &json!({})).refused(400, &["--model-id"]);
    retrieval.post(RERANK, &json!({"query": "a", "documents": ["b"]})).ok();
    assert_eq!(embed(&retrieval, json!({"input": "a"}))[0].len(), 48);
    assert_eq!(retrieval.get("/info").ok()["model_pipeline_tag"], "text-ranking");
}

#[test]
fn chats_and_queries_pass_a_large_job_which_ends_when_its_client_leaves() {
    let server = all_three("modernbert", "bert-reranker").start();
    let bulk = server.send(EMBEDDINGS, json!({"input": vec![vec![7; 1000]; 900]}));
    let waiting = || server.metric(QUEUE).unwrap_or(0.0);
    tengen_integration_tests::wait_for("the job", tengen_integration_tests::PATIENCE, || {
        (waiting() > 0.0).then_some(())
    });
    let chat = json!({"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 20, "ignore_eos": true});
    assert_eq!(server.post(CHAT, &chat).ok()["usage"]["completion_tokens"], 20);
    embed(&server, json!({"input": "a query"}));
    assert!(waiting() > 0.0, "they waited for the whole job");
    drop(bulk);
    wait_for_metric(&server, QUEUE, 0);
    assert!(server.metric(r#"tengen_embedding_texts_total{model="embedding"}"#) < Some(900.0));
}

#[test]
fn the_death_of_its_shard_ends_open_requests_and_the_server() {
    let server = all_three("modernbert", "bert-reranker").start();
    let shard = server.child_with(&[&format!("--model-path={}", tiny("modernbert").display())]);
    process::signal(shard, process::SIGSTOP);
    thread::scope(|scope| {
        scope.spawn(|| {
            server.post(EMBEDDINGS, &json!({"input": "a"})).refused(503, &["the embedding model", "died"])
        });
        wait_for_metric(&server, QUEUE, 1);
        process::signal(shard, process::SIGKILL);
    });
    assert!(!server.wait().success());
    server.wait_for_log("the embedding model was killed");
}

#[test]
fn models_that_cannot_do_the_job_are_refused() {
    let beside = |flag, folder| Launch::model(fixture("tiny-llama")).args([flag]).args([folder]);
    beside("--embedding-model", fixture("tiny-qwen3")).refused(&["--embedding-model", "modules.json"]);
    beside("--embedding-model", tiny("bert-reranker")).refused(&["--rerank-model"]);
    beside("--rerank-model", tiny("bert")).refused(&["--embedding-model"]);
    Launch::model(tiny("bert"))
        .env("EMBEDDING_MODEL", tiny("mpnet"))
        .refused(&["leave out --embedding-model"]);
    for (name, field, value, word) in [
        ("bert-reranker", "id2label", json!({"0": "no", "1": "yes"}), "2 labels"),
        ("bert", "position_embedding_type", json!("alibi"), "alibi"),
        ("mpnet", "hidden_size", json!(64), "shape"),
    ] {
        let copy = copy_model(tiny(name));
        edit_config(&copy, |config| config[field] = value);
        Launch::model(copy.path()).refused(&[word]);
    }
    let copy = copy_model(tiny("mpnet"));
    edit_json(&copy, "modules.json", |modules| {
        modules[2]["type"] = json!("sentence_transformers.models.LSTM")
    });
    Launch::model(copy.path()).refused(&["modules.json", "LSTM"]);
    fs::remove_dir_all(copy.path().join("1_Pooling")).unwrap();
    Launch::model(copy.path()).refused(&["1_Pooling/config.json"]);
}
