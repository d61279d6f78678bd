//! Prints the GFLOP/s and GB/s of the kernels, on data too large for the caches.
//!
//! `cargo bench -p tengen-kernels -- WORD...` runs the lines whose names hold every word.
//! A word such as `avx2` or `portable` picks the instruction set, and `a16` rounds activations to 16 bits.

use std::hint::black_box;
use std::time::Instant;
use std::{env, thread};

use tengen_kernels::{
    ActivationBits, Attention, BLOCK_TOKENS, Coded, CodedRow, Codes, Element, Format, Isa, Kernels, KvCache,
    KvElement, KvLayout, Layout, Offsets, PackedMatrix, Rotary, Rows, Rule, Scan, ScanShape, ScanStates,
    Sequence, Span, Weights,
};

/// The `[outputs, inputs]` of a layer's four products, and enough layers for about 250 MB.
const MODELS: [(&str, [[usize; 2]; 4], usize); 4] = [
    ("135M", [[960, 576], [576, 576], [3072, 576], [576, 1536]], 36),
    ("360M", [[1600, 960], [960, 960], [5120, 960], [960, 2560]], 13),
    ("1.7B", [[6144, 2048], [2048, 2048], [16384, 2048], [2048, 8192]], 2),
    ("SigLIP", [[2304, 768], [768, 768], [3072, 768], [768, 3072]], 2),
];

struct Bench {
    kernels: Kernels,
    bits: ActivationBits,
    words: Vec<String>,
}

impl Bench {
    fn wants(&self, name: &str) -> bool {
        self.words.iter().all(|word| name.contains(word))
    }

    /// Prints the best of as many runs as fit in a third of a second.
    fn report(&self, name: &str, flops: usize, bytes: usize, mut run: impl FnMut()) {
        let (start, mut best, mut runs) = (Instant::now(), f64::MAX, 0);
        while runs < 2 || start.elapsed().as_secs_f64() < 0.33 {
            let began = Instant::now();
            run();
            (best, runs) = (best.min(began.elapsed().as_secs_f64()), runs + 1);
        }
        let giga = |count: usize| count as f64 / best / 1e9;
        println!("{name:44} {:9.2} ms {:7.1} GFLOP/s {:6.1} GB/s", best * 1e3, giga(flops), giga(bytes));
    }

    fn pack(&self, [rows, columns]: [usize; 2], element: Element, format: Option<Format>) -> PackedMatrix {
        let bytes: Vec<u8> = (0..4 * columns + 2 * rows).map(|at| [at as u8, 0x3c][at % 2]).collect();
        let floats = Weights::Floats(Rows { bytes: &bytes, element, rows, columns, stride: 1 });
        let blank = format
            .map(|format| Blank(rows, Layout::regular(format, columns, if format.stepped { 8 } else { 1 })));
        let weights = blank.as_ref().map_or(floats, |blank| Weights::Coded(blank));
        self.kernels.pack_weights(&[weights]).expect("memory for the weights")
    }

    fn linear(&self, format: &str, element: Element, quantization: Option<Format>) {
        for (model, shapes, layers) in MODELS {
            let mut matrices = Vec::new();
            let batches: &[usize] = if model == "SigLIP" { &[1024] } else { &[1, 2, 4, 6, 16, 32, 60, 256] };
            for rows in batches {
                let name = format!("linear {model} {format} rows={rows}.");
                if !self.wants(&name) {
                    continue;
                }
                if matrices.is_empty() {
                    matrices = shapes
                        .repeat(layers)
                        .iter()
                        .map(|&shape| self.pack(shape, element, quantization))
                        .collect();
                }
                let x = values(rows * 8192);
                let weights: usize = matrices.iter().map(|matrix| matrix.rows() * matrix.columns()).sum();
                self.report(&name, 2 * rows * weights, matrices.iter().map(PackedMatrix::size).sum(), || {
                    for matrix in &matrices {
                        black_box(self.kernels.linear_in(
                            self.bits,
                            &x[..rows * matrix.columns()],
                            matrix,
                            None,
                        ));
                    }
                });
            }
        }
    }

    /// `count` sequences that each add `len` tokens to `context`, through 30 layers. No KV heads means a latent cache.
    fn attention(&self, shape: [usize; 3], count: usize, context: usize, len: usize) {
        for element in [KvElement::F16, KvElement::I8] {
            self.attention_in(element, shape, [count, context, len]);
        }
    }

    fn attention_in(
        &self,
        element: KvElement,
        [heads, kv_heads, dim]: [usize; 3],
        [count, context, len]: [usize; 3],
    ) {
        let kind = if kv_heads == 0 { "latent".into() } else { kv_heads.to_string() };
        let (name, stored) = (
            format!("attention {heads}/{kind}x{dim} {count}x({context}+{len}) {element:?}"),
            (2 * kv_heads).max(1),
        );
        if !self.wants(&name) {
            return;
        }
        let blocks: Vec<u32> = (0..(count * (context + len).div_ceil(BLOCK_TOKENS)) as u32).collect();
        let attention = Attention {
            heads,
            scale: 0.1,
            window: None,
            rotary: Rotary { cos: &[], sin: &[] },
            qk_norm: None,
        };
        let width = (heads + stored) * dim;
        let qkv = values(count * len.max(BLOCK_TOKENS) * width);
        let step = |cache: &mut KvCache, start, len, qkv: &[f32]| {
            let tables = blocks.chunks(blocks.len() / count);
            let sequences: Vec<_> = tables.map(|blocks| Sequence { start, len, blocks }).collect();
            black_box(self.kernels.attend(&qkv[..count * len * width], cache, &sequences, &attention));
        };
        let layout = KvLayout { kv_heads: kv_heads.max(1), head_dim: dim, element, latent: kv_heads == 0 };
        let cache = || KvCache::with_layout(blocks.len(), layout);
        let mut caches: Vec<_> = (0..30).map(|_| cache().expect("memory")).collect();
        for cache in &mut caches {
            step(cache, 0, BLOCK_TOKENS, &qkv);
            (1..blocks.len()).for_each(|block| cache.copy_block(0, block));
        }
        let flops = caches.len() * count * 4 * heads * dim * len * (context + len.div_ceil(2));
        let bytes = caches.len()
            * count
            * stored
            * dim
            * (context + len)
            * if element == KvElement::I8 { 1 } else { 2 };
        self.report(&name, flops, bytes, || {
            caches.iter_mut().for_each(|cache| step(cache, context, len, &qkv))
        });
    }

    /// `count` sequences that each add `len` tokens, through Qwen3.5-0.8B's 18 DeltaNet layers.
    fn scan(&self, count: usize, len: usize) {
        let name = format!("scan 16x128x128 {count}x{len}.");
        if !self.wants(&name) {
            return;
        }
        let shape = ScanShape { key_heads: 16, value_heads: 16, key_dim: 128, value_dim: 128 };
        let mut layers: Vec<_> = (0..18).map(|_| ScanStates::new(count, shape).expect("memory")).collect();
        let spans: Vec<_> =
            (0..count).map(|state| Span { state, fresh: false, len, committed: len }).collect();
        let (qkv, gates) = (values(count * len * shape.channels()), values(count * len * 32));
        let scan =
            Scan { rule: Rule::Delta, log_decay: &[-0.1; 16], step_bias: &[0.0; 16], skip: &[0.0; 16] };
        let cells = layers.len() * count * 16 * 128 * 128;
        self.report(&name, 7 * cells * len, 8 * cells, || {
            layers.iter_mut().for_each(|states| drop(self.kernels.scan(&qkv, &gates, states, &spans, &scan)))
        });
    }

    fn dense_attention(&self) {
        let (name, qkv) = ("attention dense 12x64 1024", values(1024 * 3 * 768));
        if self.wants(name) {
            self.report(name, 4 * 1024 * 1024 * 768, 4 * qkv.len(), || {
                drop(self.kernels.attend_dense(&qkv, 12, 64, 0.1))
            });
        }
    }
}

/// So many rows of zeros, which take as long to multiply as any others.
struct Blank(usize, Layout);

impl Coded for Blank {
    fn layout(&self) -> &Layout {
        &self.1
    }

    fn rows(&self) -> usize {
        self.0
    }

    fn read(&self, _: usize, _: &mut [CodedRow]) {}
}

fn values(len: usize) -> Vec<f32> {
    (0..len).map(|at| (at * 37 % 101) as f32 / 50.0 - 1.0).collect()
}

fn main() {
    let mut words: Vec<String> = env::args().skip(1).filter(|word| !word.starts_with('-')).collect();
    let named = Isa::available().find(|isa| words.iter().any(|word| word == isa.name()));
    let isa = named.unwrap_or_else(Isa::detect);
    let bits = if words.contains(&"a16".into()) { ActivationBits::Sixteen } else { ActivationBits::Eight };
    words.retain(|word| word != isa.name() && word != "a16");
    let threads = thread::available_parallelism().map_or(1, usize::from);
    let bench = Bench { kernels: Kernels::with_isa(threads, isa), bits, words };
    println!("{threads} threads, {}", bench.kernels.isa().name());
    bench.linear("bf16", Element::Bf16, None);
    bench.linear("fp16", Element::F16, None);
    let plain = |codes| Format { codes, ..Format::Q8 };
    for (name, format) in [
        ("q8", Format::Q8),
        ("q4", Format::searched(Codes::Int4, Offsets::Stored)),
        ("q5", Format::searched(Codes::Int5, Offsets::Stored)),
        ("Q4_0", plain(Codes::Int4)),
        ("Q6_K", Format { group: 16, stepped: true, ..plain(Codes::Int6) }),
        ("table", plain(Codes::Table([1; 16]))),
        ("fp8", plain(Codes::Fp8)),
    ] {
        bench.linear(name, Element::Bf16, Some(format));
    }
    for (count, context, len) in [(1, 100, 1), (1, 4000, 1), (16, 160, 1), (1, 0, 512), (1, 1400, 64)] {
        bench.attention([9, 3, 64], count, context, len);
    }
    for (count, context, len) in [(1, 1000, 1), (16, 100, 1), (1, 0, 512)] {
        bench.attention([32, 32, 64], count, context, len);
    }
    bench.attention([32, 8, 128], 1, 1000, 1);
    for (context, len) in [(4000, 1), (1400, 64)] {
        bench.attention([20, 0, 576], 1, context, len);
        bench.attention([8, 1, 512], 1, context, len);
    }
    bench.dense_attention();
    for (count, len) in [(1, 1), (16, 1), (1, 256)] {
        bench.scan(count, len);
    }
}
