//! The GPU path, on a real GPU in a `cuda` build and otherwise in the emulator.

mod answers;
mod checks;
#[cfg(feature = "cuda")]
mod hardware;
mod steps;

use std::path::Path;

use tengen_integration_tests::Launch;

use crate::{Recorded, sharded};

/// The tests share a GPU, so none may take all of its memory.
const SMALL_CACHE: [&str; 1] = ["--max-batch-total-tokens=8192"];

fn on_gpus(model: impl AsRef<Path>, world_size: usize, dtype: &str) -> Launch {
    sharded(model, world_size).on_gpu(dtype)
}

/// bfloat16 holds a logit near 8 to within 0.03, and every layer rounds as much again. float16 has three more bits.
fn loosened(recorded: Recorded, dtype: &str) -> Recorded {
    let tolerance = match dtype {
        "bfloat16" => 0.2,
        "float16" => 0.025,
        _ => 0.0,
    };
    Recorded { tolerance: recorded.tolerance.max(tolerance), ..recorded }
}
