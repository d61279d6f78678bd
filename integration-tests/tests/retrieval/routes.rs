//! The wire formats of OpenAI, Ollama, TEI and Cohere, and what each refuses.

use std::sync::LazyLock;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use tengen_integration_tests::{Launch, Server, with};

use crate::{EMBEDDINGS, RERANK, all_three, distance, embed, numbers, tiny};

/// This embedding model does not normalise, has no prompts, and takes 198 tokens.
static SERVER: LazyLock<Server> = LazyLock::new(|| all_three("xlm-roberta", "bert-reranker").start());
const TEXTS: [&str; 3] = ["The old bridge", "ships in the night", "a green book"];

fn unit(vector: &[f32]) -> Vec<f32> {
    let length = vector.iter().map(|value| value * value).sum::<f32>().sqrt();
    vector.iter().map(|value| value / length).collect()
}

#[test]
fn every_route_gives_the_same_vector_in_its_own_form() {
    let answer =
        SERVER.post(EMBEDDINGS, &json!({"model": "mine", "input": TEXTS, "encoding_format": "base64"})).ok();
    assert_eq!((&answer["model"], &answer["data"][2]["index"]), (&json!("mine"), &json!(2)));
    let bytes = STANDARD.decode(answer["data"][1]["embedding"].as_str().unwrap()).unwrap();
    let vector = Vec::from_iter(bytes.as_chunks().0.iter().map(|bytes| f32::from_le_bytes(*bytes)));
    assert_eq!(embed(&SERVER, json!({"input": TEXTS[1]})), std::slice::from_ref(&vector));
    assert_eq!(
        numbers(&SERVER.post("/api/embeddings", &json!({"Prompt": TEXTS[1]})).ok()["embedding"]),
        vector
    );
    assert_eq!(
        numbers(&SERVER.post("/embed", &json!({"inputs": TEXTS, "normalize": false})).ok()[1]),
        vector
    );

    let ollama = SERVER.post("/api/embed", &json!({"model": "any", "input": TEXTS})).ok();
    assert_eq!(ollama["prompt_eval_count"], answer["usage"]["prompt_tokens"]);
    assert!(distance(&numbers(&ollama["embeddings"][1]), &unit(&vector)) < 1e-6);
    let short = SERVER.post("/embed", &json!({"inputs": TEXTS[1], "dimensions": 5})).ok();
    assert!(distance(&numbers(&short[0]), &unit(&vector[..5])) < 1e-6);
    assert_eq!(SERVER.post("/api/embed", &json!({"model": "any"})).ok()["embeddings"], json!([]));
}

#[test]
fn fewer_dimensions_are_normalised_again() {
    let server = Launch::model(tiny("mpnet")).start();
    let [whole, short] =
        [None, Some(7)].map(|count| embed(&server, json!({"input": "Hello", "dimensions": count})).remove(0));
    assert!(distance(&short, &unit(&whole[..7])) < 1e-6);
    assert_eq!(numbers(&server.post("/", &json!({"inputs": "Hello"})).ok()[0]), whole);
}

#[test]
fn token_ids_are_taken_as_they_are() {
    let tokenizer = tengen_model::ModelFolder(&tiny("xlm-roberta")).tokenizer().unwrap();
    let encoding = tokenizer.encode(TEXTS[1], true).unwrap();
    let ids = &encoding.get_ids()[..encoding.get_attention_mask().iter().sum::<u32>() as usize];
    let expected = embed(&SERVER, json!({"input": TEXTS[1]}));
    assert_eq!(embed(&SERVER, json!({"input": ids})), expected);
    assert_eq!(embed(&SERVER, json!({"input": [ids, ids]}))[1], expected[0]);
    let cut = |input| embed(&SERVER, json!({"input": input, "truncate_prompt_tokens": 4}));
    assert_eq!(cut(json!(ids)), cut(json!(TEXTS[1])));
    SERVER
        .post(EMBEDDINGS, &json!({"input": [[9906, 1917]]}))
        .refused(400, &["input[0]", "9906", "check_embedding_ctx_length=False"]);
}

#[test]
fn a_long_text_is_refused_with_both_sizes_unless_it_may_be_cut() {
    let (long, huge) = ("~".repeat(300), "~ ".repeat(5_000_000));
    SERVER
        .post(EMBEDDINGS, &json!({"input": ["a", long]}))
        .refused(400, &["input[1]", "302 tokens", "198", "truncate"]);
    SERVER.post("/embed", &json!({"inputs": huge})).refused(422, &["about 1000", "198"]);
    SERVER.post("/api/embed", &json!({"input": long, "truncate": false})).refused(400, &["302", "198"]);
    let tokens = |body| SERVER.post("/api/embed", &body).ok()["prompt_eval_count"].take();
    assert_eq!(tokens(json!({"input": huge})), 198);
    assert_eq!(tokens(json!({"input": long, "options": {"num_ctx": 20}})), 20);

    let [head, tail] =
        [&long[..196], &"^".repeat(196)].map(|text| SERVER.post("/embed", &json!({"inputs": text})).ok());
    let both = json!({"inputs": format!("{long}{}", "^".repeat(50_000)), "truncate": true});
    assert_eq!(SERVER.post("/embed", &both).ok(), head);
    assert_eq!(SERVER.post("/embed", &with(both, json!({"truncation_direction": "Left"}))).ok(), tail);

    // The longer of two long parts keeps the odd token, however little of each is read.
    let score = |query: usize, document: usize| {
        crate::scores(&SERVER, &json!("~".repeat(query)), &json!(["^".repeat(document)]))
    };
    assert_eq!(score(90_000, 50_000), score(99, 98));
    assert_eq!(score(50_000, 90_000), score(98, 99));

    let pair = json!({"query": "~", "documents": ["a", long]});
    SERVER.post(RERANK, &pair).refused(400, &["documents[1]", "304 tokens", "200"]);
    assert_eq!(
        SERVER.post("/v2/rerank", &with(pair, json!({"max_tokens_per_doc": 9}))).ok()["usage"]["total_tokens"],
        5 + 13
    );
}

#[test]
fn documents_get_coheres_reply_and_texts_get_teis() {
    let tei = SERVER.post("/rerank", &json!({"query": "ships", "texts": TEXTS, "return_text": true})).ok();
    let ranks = tei.as_array().unwrap();
    let scores = Vec::from_iter(ranks.iter().map(|rank| rank["score"].as_f64().unwrap()));
    assert!(
        scores.len() == 3
            && 1.0 > scores[0]
            && scores[0] > scores[1]
            && scores[1] > scores[2]
            && scores[2] > 0.0,
        "{tei}"
    );
    assert_eq!(ranks[0]["text"], TEXTS[ranks[0]["index"].as_u64().unwrap() as usize]);
    let logit = SERVER.post("/rerank", &json!({"query": "ships", "texts": TEXTS, "raw_scores": true})).ok()
        [0]["score"]
        .as_f64()
        .unwrap();
    assert_eq!(1.0 / (1.0 + (-logit).exp()), scores[0]);

    let result = |rank: &Value| json!({"index": rank["index"], "relevance_score": rank["score"], "document": {"text": rank["text"]}});
    let documents = json!([TEXTS[0], {"text": TEXTS[1]}, TEXTS[2]]);
    for path in ["/rerank", "/v1/rerank", "/v2/rerank"] {
        let body = json!({"query": "ships", "documents": documents, "top_n": 2, "return_documents": true});
        assert_eq!(SERVER.post(path, &body).ok()["results"], json!([result(&ranks[0]), result(&ranks[1])]));
    }
}

#[test]
fn bad_bodies_name_their_field() {
    for (path, body, words) in [
        (EMBEDDINGS, json!({}), &["input", "missing"][..]),
        (EMBEDDINGS, json!({"input": "a", "model": tiny("bert-reranker")}), &["model", "does not serve"]),
        (EMBEDDINGS, json!({"input": []}), &["input", "empty"]),
        (EMBEDDINGS, json!({"input": [[]]}), &["input[0]", "empty"]),
        (EMBEDDINGS, json!({"input": ["a", {}]}), &["input[1]"]),
        (EMBEDDINGS, json!({"input": [1, -2]}), &["input[1]", "token id"]),
        (EMBEDDINGS, json!({"input": vec!["a"; 2049]}), &["2049", "2048"]),
        (EMBEDDINGS, json!({"input": "a", "dimensions": 145}), &["dimensions", "144"]),
        (EMBEDDINGS, json!({"input": "a", "encoding_format": "int8"}), &["encoding_format"]),
        (EMBEDDINGS, json!({"input": "a", "prompt_name": "query"}), &["prompt_name"]),
        ("/api/embed", json!({"input": [1]}), &["input[0]"]),
        (RERANK, json!({"query": "a", "documents": []}), &["documents", "empty"]),
        (RERANK, json!({"query": "a", "documents": [{"title": "b"}]}), &["documents[0]", "text"]),
        (RERANK, json!({"query": "a", "documents": ["b"], "top_n": 0}), &["top_n"]),
        ("/v2/rerank", json!({"documents": ["b"]}), &["query", "missing"]),
    ] {
        SERVER.post(path, &body).refused(400, words);
    }
}
