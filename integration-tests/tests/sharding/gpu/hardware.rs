//! What the emulator has no stand-in for: NCCL, and finding a GPU.

use tengen_integration_tests::{Group, Server};

use super::{SMALL_CACHE, loosened, on_gpus};
use crate::{Recorded, sharded, tiny};

#[test]
fn two_ranks_sum_through_nccl() {
    for dtype in ["float32", "float16", "bfloat16"] {
        let recorded = loosened(Recorded::of("tiny-llama"), dtype);
        let launcher = on_gpus(recorded.model(), 2, dtype).spawn();
        if launcher.wait_for_log("GPU").contains("2 shards need a GPU each") {
            let group = Group::new(recorded.model(), 2);
            let shards = [0, 1].map(|rank| sharing_the_gpu(&group, rank, dtype));
            recorded.check_in_a_crowd(&group.router().args(SMALL_CACHE).start());
            shards.iter().for_each(Server::assert_no_fallback);
        } else {
            launcher.wait_for_log("Ready at ");
            recorded.check_in_a_crowd(&launcher);
            launcher.assert_no_fallback();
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
