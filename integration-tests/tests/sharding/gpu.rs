//! The tests that need a GPU: `cargo test --release --workspace --features flash-attn gpu`.

use serde_json::json;
use tengen_integration_tests::{Group, Launch, Server};

use crate::{Recorded, sharded, tiny};

/// How far a logprob may be from transformers' f32 one, where activations have 16 bits. bfloat16
/// holds a logit near 8 to within 0.03, and every layer rounds as much again; float16 has three more bits.
const BFLOAT16_TOLERANCE: f64 = 0.2;
const FLOAT16_TOLERANCE: f64 = BFLOAT16_TOLERANCE / 8.0;

/// The tests share a GPU, so none may take all of its memory.
const SMALL_CACHE: [&str; 1] = ["--max-batch-total-tokens=8192"];

fn on_gpus(recorded: &Recorded, world_size: usize, dtype: &str) -> Launch {
    sharded(recorded.model(), world_size).args(["--device=cuda", "--dtype", dtype]).args(SMALL_CACHE)
}

fn loosened(recorded: Recorded, tolerance: f64) -> Recorded {
    Recorded { tolerance: recorded.tolerance.max(tolerance), ..recorded }
}

fn check_every_family(dtype: &str, tolerance: f64) {
    for recorded in Recorded::all().into_iter().map(|recorded| loosened(recorded, tolerance)) {
        let largest = recorded.check(on_gpus(&recorded, 1, dtype));
        println!("{dtype} {}: logprobs within {largest:.4}", recorded.cases[0].model);
    }
}

#[test]
fn every_family_matches_transformers_in_float32() {
    check_every_family("float32", 0.0);
}

#[test]
fn every_family_matches_transformers_in_float16() {
    check_every_family("float16", FLOAT16_TOLERANCE);
}

#[test]
fn every_family_matches_transformers_in_bfloat16() {
    check_every_family("bfloat16", BFLOAT16_TOLERANCE);
}

#[test]
fn batches_chunks_and_shared_prompts_change_no_answer() {
    for name in ["tiny-llama", "tiny-mistral", "tiny-gemma3-text"] {
        let recorded = loosened(Recorded::of(name), FLOAT16_TOLERANCE);
        let server = on_gpus(&recorded, 1, "float16").args(["--max-batch-prefill-tokens=45"]).start();
        recorded.check_in_a_crowd(&server);
    }
}

#[test]
fn the_best_token_picked_on_the_gpu_is_the_hosts() {
    let recorded = Recorded::of("tiny-qwen2");
    let server = on_gpus(&recorded, 1, "float32").start();
    for case in &recorded.cases {
        let request = json!({"messages": case.messages, "max_tokens": case.max_tokens, "temperature": 0});
        let answer = server.post("/v1/chat/completions", &request).ok();
        assert_eq!(answer["choices"][0]["message"]["content"], case.text);
    }
}

#[test]
fn two_ranks_sum_through_nccl() {
    for (dtype, tolerance) in
        [("float32", 0.0), ("float16", FLOAT16_TOLERANCE), ("bfloat16", BFLOAT16_TOLERANCE)]
    {
        let recorded = loosened(Recorded::of("tiny-llama"), tolerance);
        let launcher = on_gpus(&recorded, 2, dtype).spawn();
        if launcher.wait_for_log("GPU").contains("2 shards need a GPU each") {
            let group = Group::new(recorded.model(), 2);
            let _shards = [0, 1].map(|rank| sharing_the_gpu(&group, rank, dtype));
            recorded.check_in_a_crowd(&group.router().args(SMALL_CACHE).start());
        } else {
            launcher.wait_for_log("Ready at ");
            recorded.check_in_a_crowd(&launcher);
        }
    }
}

/// NCCL lets two ranks use one GPU only if they pass for two hosts, which then talk over loopback.
fn sharing_the_gpu(group: &Group, rank: usize, dtype: &str) -> Server {
    let shard = group.shard(rank).args(["--device=cuda", "--dtype", dtype]);
    let shard = shard.env("NCCL_HOSTID", format!("host-{rank}")).env("NCCL_NET", "Socket");
    shard.env("NCCL_SOCKET_IFNAME", "lo").spawn()
}

#[test]
fn auto_takes_a_gpu_if_it_sees_one() {
    let launch = || sharded(tiny(), 1).args(["--device=auto"]).args(SMALL_CACHE);
    assert!(launch().start().log().contains("runs on GPU 0"));
    assert!(!launch().env("CUDA_VISIBLE_DEVICES", "").start().log().contains("runs on GPU"));
    let log = sharded(tiny(), 1).args(["--device=cuda"]).env("CUDA_VISIBLE_DEVICES", "").fails();
    assert!(log.contains("CUDA sees no GPU"), "{log}");
}

#[test]
fn too_small_a_share_of_memory_is_refused() {
    let log = sharded(tiny(), 1).args(["--device=cuda", "--cuda-memory-fraction=0.001"]).fails();
    assert!(log.contains("--cuda-memory-fraction"), "{log}");
}
