//! Each kernel against its plain form at awkward sizes, on every instruction set of this CPU.

mod attention;
mod elementwise;
mod low_rank;
mod matmul;
mod recorded;
mod recurrent;

use std::sync::LazyLock;

use proptest::test_runner::{Config, RngSeed};
use rand::{RngExt, rngs::StdRng};
use tengen_kernels::{ActivationBits, Isa, Kernels};

/// For each instruction set, kernels on one thread and on three.
static KERNELS: LazyLock<Vec<[Kernels; 2]>> = LazyLock::new(|| {
    Isa::available().map(|isa| [1, 3].map(|threads| Kernels::with_isa(threads, isa))).collect()
});

/// Runs `check` on each instruction set. They must return the same bits, except that on x86 the portable one
/// does not fuse its products and sums.
#[track_caller]
fn on_each_set(mut check: impl FnMut(&Kernels, &Kernels) -> Vec<f32>) {
    let mut results: Vec<_> = KERNELS.iter().map(|[alone, threaded]| check(alone, threaded)).collect();
    if !cfg!(target_arch = "aarch64") {
        results.pop();
    }
    for pair in results.windows(2) {
        assert_same_bits(&pair[0], &pair[1]);
    }
}

fn cases(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(7), failure_persistence: None, ..Config::default() }
}

fn random(rng: &mut StdRng, len: usize, size: f32) -> Vec<f32> {
    (0..len).map(|_| rng.random_range(-size..size)).collect()
}

#[track_caller]
fn assert_close(got: &[f32], expected: &[f64], tolerance: f64) {
    assert_eq!(got.len(), expected.len());
    for (index, (&got, expected)) in got.iter().zip(expected).enumerate() {
        assert!((f64::from(got) - expected).abs() <= tolerance, "element {index} is {got}, not {expected}");
    }
}

#[track_caller]
fn assert_same_bits(a: &[f32], b: &[f32]) {
    assert!(a.iter().map(|x| x.to_bits()).eq(b.iter().map(|x| x.to_bits())), "the bits differ");
}
