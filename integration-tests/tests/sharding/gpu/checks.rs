//! What would serve garbage is refused at start-up, or gives way to a slower form.

use std::fs;

use safetensors::SafeTensors;
use tengen_integration_tests::{copy_model, edit_config, fixture};

use super::on_gpus;
use crate::tiny;

#[test]
fn logits_that_are_not_finite_at_warm_up_stop_the_start() {
    let damaged = copy_model(tiny());
    let file = damaged.path().join("model.safetensors");
    let mut bytes = fs::read(&file).unwrap();
    let (header, tensors) = SafeTensors::read_metadata(&bytes).unwrap();
    let (first, end) = tensors.info("model.layers.1.mlp.down_proj.weight").unwrap().data_offsets;
    bytes[8 + header..][first..end].fill(0xff);
    fs::write(file, bytes).unwrap();
    for flag in ["--cuda-graphs=1", "--disable-custom-kernels"] {
        let log = on_gpus(&damaged, 1, "bfloat16").args([flag]).fails();
        assert!(log.contains("the logits at warm-up are not finite in bf16"), "{log}");
    }
}

#[test]
fn gemma_is_refused_float16_and_never_gets_it_by_default() {
    for name in ["tiny-gemma3", "tiny-gemma3-text", "tiny-gemma4", "tiny-gemma4-text"] {
        let log = on_gpus(fixture(name), 1, "float16").fails();
        assert!(log.contains("overflow float16"), "{log}");
    }
    for (name, dtype) in [("tiny-gemma3-text", "in bf16"), ("tiny-llama", "in f16")] {
        let model = copy_model(fixture(name));
        edit_config(&model, |config| {
            (config["dtype"], config["torch_dtype"]) = ("float16".into(), "float16".into())
        });
        let server = on_gpus(&model, 1, "").with(|command| command.env_remove("DTYPE")).start();
        assert!(server.wait_for_log("Rank 0 runs on").ends_with(dtype), "{}", server.log());
    }
}

#[test]
fn too_small_a_share_of_memory_is_refused() {
    let log = on_gpus(tiny(), 1, "bfloat16").args(["--cuda-memory-fraction=0.001"]).fails();
    assert!(log.contains("--cuda-memory-fraction"), "{log}");
}

/// The emulator can leave out a launch with no error, as flash attention does on a GPU that it was not built for.
#[cfg(not(feature = "cuda"))]
mod a_launch_that_does_nothing {
    use tengen_integration_tests::{GPU_DEVICE, Group};

    use super::super::{SMALL_CACHE, loosened, on_gpus};
    use crate::Recorded;

    const PORTABLE: &str = "will use the portable operations, which are slow, because a check failed";

    #[test]
    fn is_found_and_the_answers_stay_right() {
        for (model, skipped, warning, cause) in [
            ("tiny-llama", "add_norm", PORTABLE, "the norm kernels"),
            ("tiny-llama", "matmul_8", PORTABLE, "the matmul kernels"),
            ("tiny-llama", "rotate_and_store", PORTABLE, "the attention kernels"),
            ("tiny-llama", "sample", PORTABLE, "the sampler"),
            ("tiny-mixtral", "combine", PORTABLE, "the expert kernels"),
            ("tiny-qwen3-5-text", "scan_64", PORTABLE, "the recurrent kernels"),
            ("tiny-llama", "flash", "will use slower attention for prompts", "flash attention"),
            ("tiny-llama", "graph", "will not use the graph for 8 rows", ""),
        ] {
            let recorded = loosened(Recorded::of(model), "float16");
            let server = on_gpus(recorded.model(), 1, "float16").env("EMULATOR_SKIP", skipped).start();
            let line = server.wait_for_log(warning);
            assert!(line.contains("WARN") && line.contains(cause), "{line}");
            recorded.check_in_a_crowd(&server);
        }
    }

    #[test]
    fn is_not_tried_if_a_flag_turns_it_off() {
        let recorded = loosened(Recorded::of("tiny-llama"), "float16");
        for (skipped, flag) in
            [("flash", "--disable-flash-attention"), ("sample", "--disable-custom-kernels")]
        {
            let server =
                on_gpus(recorded.model(), 1, "float16").env("EMULATOR_SKIP", skipped).args([flag]).start();
            recorded.check_in_a_crowd(&server);
            assert!(!server.log().contains("a check failed"), "{}", server.log());
        }
    }

    #[test]
    fn on_one_rank_of_two_leaves_them_in_step() {
        let recorded = Recorded::of("tiny-llama");
        for (faulty, skipped) in [(0, "place"), (1, "add_norm"), (0, "graph"), (1, "graph")] {
            let group = Group::new(recorded.model(), 2);
            let shards = [0, 1].map(|rank| {
                let shard =
                    group.shard(rank).args(["--device", GPU_DEVICE, "--dtype=float32", "--cuda-graphs=1,8"]);
                shard.env("EMULATOR_SKIP", if rank == faulty { skipped } else { "" }).spawn()
            });
            let router = group.router().args(SMALL_CACHE).args(["--max-batch-prefill-tokens=45"]).start();
            shards[faulty].wait_for_log("WARN");
            recorded.check_in_a_crowd(&router);
        }
    }
}
