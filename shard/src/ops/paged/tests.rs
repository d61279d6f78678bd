//! Paged attention against a loop over unpaged keys.

use candle_core::{DType, Device, Tensor};
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use rand::{RngExt, SeedableRng};
use tengen_proto::BLOCK_TOKENS;

use super::Pages;
use super::plain::Plain;
use super::varlen::Varlen;
use crate::ops::{Attention, KvKind, KvShape, Sequence};

const HEADS: usize = 6;
const KV_HEADS: usize = 2;
const BLOCKS_EACH: usize = 6;

/// The tokens that each of five sequences adds, step by step: prompts, decoding, and both at once.
const STEPS: [[usize; 5]; 6] =
    [[1, 31, 32, 70, 0], [1, 1, 1, 1, 97], [40, 1, 64, 3, 3], [1; 5], [0, 0, 1, 0, 0], [2, 2, 2, 65, 1]];

#[derive(Clone)]
struct Case {
    device: Device,
    dtype: DType,
    head_dim: usize,
    window: Option<usize>,
    /// Runs the plain form with tiles of this size, in place of whatever the device would choose.
    room: Option<usize>,
    tolerance: f32,
}

const ON_CPU: Case =
    Case { device: Device::Cpu, dtype: DType::F32, head_dim: 8, window: None, room: None, tolerance: 1e-5 };

/// One token's query, key and value heads.
type Token = [Vec<Vec<f32>>; 3];

fn expected(history: &[Token], position: usize, window: Option<usize>, scale: f32) -> Vec<f32> {
    let seen = &history[(position + 1).saturating_sub(window.unwrap_or(usize::MAX))..=position];
    let mut mixed = Vec::new();
    for (head, query) in history[position][0].iter().enumerate() {
        let kv_head = head / (HEADS / KV_HEADS);
        let weight = |token: &Token| {
            (query.iter().zip(&token[1][kv_head]).map(|(q, k)| q * k).sum::<f32>() * scale).exp()
        };
        let weights: Vec<f32> = seen.iter().map(weight).collect();
        let total: f32 = weights.iter().sum();
        mixed.extend((0..query.len()).map(|index| {
            seen.iter().zip(&weights).map(|(token, weight)| token[2][kv_head][index] * weight).sum::<f32>()
                / total
        }));
    }
    mixed
}

fn check(Case { device, dtype, head_dim, window, room, tolerance }: Case) {
    let mut rng = StdRng::seed_from_u64(5);
    let scale = 2.0 / (head_dim as f32).sqrt();
    let mut blocks: Vec<u32> = (0..5 * BLOCKS_EACH as u32 + 1).collect();
    blocks.shuffle(&mut rng);
    let shape = KvShape {
        layers: 2,
        blocks: blocks.len(),
        heads: HEADS,
        kv_heads: KV_HEADS,
        head_dim,
        window,
        kind: KvKind::Plain,
    };
    let pages = Pages::new(shape, dtype, &device, true).unwrap();
    let attention = Attention { scale, ..Attention::default() };
    // Whatever a block held before must not show.
    for tensor in [&pages.layers[1].keys, &pages.layers[1].values] {
        let poison = tensor.ones_like().unwrap() * f64::NAN;
        tensor.slice_set(&poison.unwrap(), 0, 0).unwrap();
    }
    let mut histories: [Vec<Token>; 5] = Default::default();
    for (number, counts) in STEPS.into_iter().enumerate() {
        // Move one sequence's first block to the spare one, as sharing a prompt does.
        pages.copy(blocks[number % 5 * BLOCKS_EACH], blocks[5 * BLOCKS_EACH]).unwrap();
        blocks.swap(number % 5 * BLOCKS_EACH, 5 * BLOCKS_EACH);

        let (mut sequences, mut tokens, mut wanted) = (Vec::new(), Vec::new(), Vec::new());
        for ((history, count), blocks) in histories.iter_mut().zip(counts).zip(blocks.chunks(BLOCKS_EACH)) {
            sequences.extend((count > 0).then_some(Sequence::causal(history.len(), count, blocks)));
            for _ in 0..count {
                // Multiples of 1/64, which every type holds exactly.
                let mut head = |_| (0..head_dim).map(|_| rng.random_range(-64..=64) as f32 / 64.0).collect();
                let token: Token =
                    [HEADS, KV_HEADS, KV_HEADS].map(|heads| (0..heads).map(&mut head).collect());
                tokens.push(token.clone());
                history.push(token);
                wanted.extend(expected(history, history.len() - 1, window, scale));
            }
        }
        let [queries, keys, values] = [0, 1, 2].map(|part| {
            let rows: Vec<_> = tokens.iter().map(|token| token[part].clone()).collect();
            Tensor::new(rows, &device).unwrap().to_dtype(dtype).unwrap()
        });
        let mut step = pages.reads(&sequences).unwrap();
        pages.writes(&sequences).unwrap().write(1, &keys, Some(&values)).unwrap();
        let mixed = match room {
            None => step.attend(1, &queries, &attention),
            Some(room) => Plain::new(
                &step.varlen,
                super::varlen::window_left(window),
                HEADS,
                &pages.layers[1].keys,
                room,
            )
            .and_then(|plain| plain.attend(&queries, &pages.layers[1], &attention)),
        };
        let mixed = mixed.unwrap();
        assert_eq!(mixed.dims(), queries.dims());
        let got: Vec<f32> = mixed.to_dtype(DType::F32).unwrap().flatten_all().unwrap().to_vec1().unwrap();
        for (got, wanted) in got.iter().zip(wanted) {
            assert!(
                (got - wanted).abs() <= tolerance,
                "step {number}, window {window:?}: {got} for {wanted}"
            );
        }
    }
}

#[test]
fn arguments_follow_flash_attentions_conventions() {
    let sequences = [
        Sequence::causal(2 * BLOCK_TOKENS, 1, &[7, 3, 9]),
        Sequence::causal(0, BLOCK_TOKENS, &[4, 8]),
        Sequence::causal(30, 5, &[2, 5]),
    ];
    let expected = Varlen {
        seqlens_q: vec![0, 1, 33, 38],
        seqlens_k: vec![0, 65, 97, 132],
        block_table: vec![7, 3, 9, 4, 0, 0, 2, 5, 0],
        table_width: 3,
        both_ways: vec![None; 3],
    };
    assert_eq!(Varlen::new(&sequences), expected);
}

#[test]
fn matches_unpaged_attention_for_any_window_and_tiling() {
    for window in [None, Some(1), Some(7), Some(32), Some(33), Some(1000)] {
        for room in [None, Some(1), Some(4000)] {
            check(Case { window, room, ..ON_CPU });
        }
    }
}

#[cfg(feature = "cuda")]
#[test]
fn matches_unpaged_attention_on_a_gpu() {
    let device = Device::new_cuda(0).unwrap();
    // Outputs are at most 1, so each tolerance is two of the type's last places there.
    for (dtype, tolerance) in [(DType::F32, 1e-5), (DType::F16, 1e-3), (DType::BF16, 8e-3)] {
        for head_dim in [12, 16, 64, 96, 128, 256] {
            for window in [None, Some(1), Some(7), Some(33), Some(1000)] {
                check(Case { device: device.clone(), dtype, head_dim, window, room: None, tolerance });
            }
        }
    }
}
