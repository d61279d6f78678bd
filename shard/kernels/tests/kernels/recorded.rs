//! No machine has every instruction set, so each holds its own against digests that were recorded with AVX2.
//! After a change that is meant to move bits, copy the new ones from the failure.

use rand::{SeedableRng, rngs::StdRng};
use tengen_kernels::{
    Activation, Attention, Element, KvCache, KvElement, KvLayout, QkNorm, Quantization, Rotary, Rows, Rule,
    Scan, ScanShape, ScanStates, Sequence, Span, Weights, logits,
};

use super::*;

const DIGESTS: [u64; 5] = [
    6739677325945969554,
    17500121440641111855,
    9141486131864572738,
    946130280221671435,
    10601478582571722854,
];

/// FNV-1a, a word at a time.
fn digest(values: Vec<Vec<f32>>) -> u64 {
    let step = |hash: u64, x: &f32| (hash ^ u64::from(x.to_bits())).wrapping_mul(0x0100_0000_01b3);
    values.iter().flatten().fold(0xcbf2_9ce4_8422_2325, step)
}

fn products(kernels: &Kernels, bits: ActivationBits, rng: &mut StdRng) -> Vec<Vec<f32>> {
    let x = random(rng, 9 * 300, 3.0);
    // In any type, these are small and finite.
    let bytes =
        Vec::from_iter((0..40 * 300 * 2).flat_map(|_| [rng.random(), rng.random::<u8>() & 0x83 | 0x38]));
    let mut matrices = Vec::new();
    for element in [Element::Bf16, Element::F16, Element::F32] {
        let rows = Rows { bytes: &bytes, element, rows: 40, columns: 300, stride: 300 };
        let kinds = [Quantization::None, Quantization::Q8, Quantization::Q4];
        matrices.extend(kinds.map(|kind| kernels.pack(&[rows], kind).unwrap()));
    }
    matrices.extend(
        (0..60).map(|_| kernels.pack_weights(&[Weights::Coded(&matmul::coded(rng, 40, 300))]).unwrap()),
    );
    matrices
        .iter()
        .flat_map(|matrix| [&x[..300], &x].map(|x| kernels.linear_in(bits, x, matrix, None)))
        .collect()
}

fn attention(kernels: &Kernels, rng: &mut StdRng) -> Vec<Vec<f32>> {
    let (len, blocks, norm) = (270, Vec::from_iter(0..9), random(rng, 24, 2.0));
    let (cos, sin) = (random(rng, len * 12, 1.0), random(rng, len * 12, 1.0));
    let qk_norm = Some(QkNorm { query: &norm, key: &norm, eps: 0.01 });
    let attention =
        Attention { heads: 2, scale: 0.3, window: None, rotary: Rotary { cos: &cos, sin: &sin }, qk_norm };
    let mut results = Vec::new();
    for element in [KvElement::F32, KvElement::F16, KvElement::I16, KvElement::I8] {
        for (latent, heads) in [(false, 4), (true, 3)] {
            let cache = &mut KvCache::with_layout(9, KvLayout { kv_heads: 1, head_dim: 24, element, latent })
                .unwrap();
            let sequences = [Sequence { start: 0, len, blocks: &blocks }];
            results.push(kernels.attend(&random(rng, len * heads * 24, 2.0), cache, &sequences, &attention));
        }
    }
    results
}

fn rowwise(kernels: &Kernels, rng: &mut StdRng) -> Vec<Vec<f32>> {
    let (x, weight) = (random(rng, 600, 9.0), random(rng, 100, 1.0));
    let mut results = vec![
        kernels.rms_norm(&x, &weight, 0.01),
        kernels.layer_norm(&x, &weight, &weight, 0.01),
        kernels.gated_clamped(&x, 100, 1.7, 7.0),
        logits::weights(&x, logits::maximum(&x), 0.7),
        vec![logits::total_weight(&x, 9.0)],
    ];
    results.extend(
        [Activation::Silu, Activation::Gelu, Activation::GeluTanh].map(|kind| kernels.gated(&x, 100, kind)),
    );
    results
}

fn scan(kernels: &Kernels, rng: &mut StdRng) -> Vec<Vec<f32>> {
    let shape = ScanShape { key_heads: 1, value_heads: 2, key_dim: 20, value_dim: 24 };
    let scan = Scan { rule: Rule::Delta, log_decay: &[-0.1; 2], step_bias: &[0.2; 2], skip: &[0.0; 2] };
    let (qkv, gates) = (random(rng, 7 * shape.channels(), 1.0), random(rng, 7 * 4, 1.0));
    let spans = [Span { state: 0, fresh: true, len: 7, committed: 7 }];
    vec![kernels.scan(&qkv, &gates, &mut ScanStates::new(1, shape).unwrap(), &spans, &scan)]
}

#[test]
fn every_instruction_set_gives_the_recorded_bits() {
    let sets = KERNELS.iter().filter(|[kernels, _]| kernels.isa().name() != "portable");
    assert!(sets.clone().count() > 0, "this CPU has no tuned kernels");
    for [kernels, _] in sets {
        let rng = &mut StdRng::seed_from_u64(1);
        let results = [
            products(kernels, ActivationBits::Sixteen, rng),
            products(kernels, ActivationBits::Eight, rng),
            attention(kernels, rng),
            rowwise(kernels, rng),
            scan(kernels, rng),
        ];
        assert_eq!(results.map(digest), DIGESTS, "{}", kernels.isa().name());
    }
}
