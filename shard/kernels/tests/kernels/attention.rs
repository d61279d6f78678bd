//! Attention against a plain loop, and against itself however a sequence is cut.

use std::ops::Range;

use half::f16;
use proptest::prelude::*;
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use tengen_kernels::{
    Attention, BLOCK_TOKENS, KvCache, KvElement, KvLayout, QkNorm, Rotary, Sequence, Variant,
};

use super::*;

const SCALE: f32 = 0.4;

const ELEMENTS: [KvElement; 4] = [KvElement::F16, KvElement::F32, KvElement::I16, KvElement::I8];

/// What a cache keeps of a key or value. 16-bit integers are held against numbers that were never rounded.
fn as_stored(x: &[f64], element: KvElement) -> Vec<f64> {
    let largest = x.iter().fold(0.0, |largest, x| x.abs().max(largest)) as f32;
    let size = f16::from_f32(largest * 1.001).to_f32();
    let stored = |&x: &f64| match element {
        KvElement::F16 => f16::from_f64(x).to_f64(),
        KvElement::F32 | KvElement::I16 => x,
        KvElement::I8 => f64::from((x as f32 * (127.0 / size)).round_ties_even() * size) / 127.0,
    };
    x.iter().map(stored).collect()
}

/// One sequence's projections, and how to attend over them.
struct Case {
    heads: usize,
    kv_heads: usize,
    dim: usize,
    qkv: Vec<f32>,
    angles: Vec<f32>,
    norms: Option<[Vec<f32>; 2]>,
    window: Option<usize>,
    element: KvElement,
}

impl Case {
    fn width(&self) -> usize {
        (self.heads + 2 * self.kv_heads) * self.dim
    }

    fn len(&self) -> usize {
        self.qkv.len() / self.width()
    }

    fn plain_head(&self, token: usize, head: usize) -> Vec<f64> {
        let mut x: Vec<f64> = self.qkv[token * self.width() + head * self.dim..][..self.dim]
            .iter()
            .map(|&x| x.into())
            .collect();
        if head < self.heads + self.kv_heads {
            if let Some(norms) = &self.norms {
                let size = (x.iter().map(|x| x * x).sum::<f64>() / self.dim as f64 + 0.01).sqrt();
                x.iter_mut()
                    .zip(&norms[usize::from(head >= self.heads)])
                    .for_each(|(x, &w)| *x *= f64::from(w) / size);
            }
            let turned = self.angles.len() / self.len();
            for (i, &angle) in self.angles[token * turned..][..turned].iter().enumerate() {
                let (sin, cos) = f64::from(angle).sin_cos();
                (x[i], x[i + turned]) = (x[i] * cos - x[i + turned] * sin, x[i + turned] * cos + x[i] * sin);
            }
        }
        if head < self.heads { x } else { as_stored(&x, self.element) }
    }

    fn plain(&self, visible: impl Fn(usize) -> Range<usize>) -> Vec<f64> {
        let all = |head| (0..self.len()).map(|token| self.plain_head(token, head)).collect::<Vec<_>>();
        let heads: Vec<_> = (0..self.width() / self.dim).map(all).collect();
        let mut out = Vec::new();
        for (token, head) in (0..self.len()).flat_map(|token| (0..self.heads).map(move |head| (token, head)))
        {
            let key_head = self.heads + head / (self.heads / self.kv_heads);
            let score = |at: usize| {
                heads[head][token].iter().zip(&heads[key_head][at]).map(|(q, k)| q * k).sum::<f64>()
            };
            let weights: Vec<_> =
                visible(token).map(|at| (at, (score(at) * f64::from(SCALE)).exp())).collect();
            let total: f64 = weights.iter().map(|weight| weight.1).sum();
            let values = &heads[key_head + self.kv_heads];
            out.extend(
                (0..self.dim).map(|i| weights.iter().map(|&(at, w)| w * values[at][i]).sum::<f64>() / total),
            );
        }
        out
    }

    /// One step, in which each piece of the sequence has a block table of its own.
    fn step(&self, kernels: &Kernels, cache: &mut KvCache, pieces: &[(Range<usize>, &[u32])]) -> Vec<f32> {
        let gather = |data: &[f32]| -> Vec<f32> {
            let width = data.len() / self.len();
            pieces
                .iter()
                .flat_map(|(tokens, _)| &data[tokens.start * width..tokens.end * width])
                .copied()
                .collect()
        };
        let (sin, cos): (Vec<f32>, Vec<f32>) =
            gather(&self.angles).iter().map(|angle| angle.sin_cos()).unzip();
        let attention = Attention {
            heads: self.heads,
            scale: SCALE,
            window: self.window,
            rotary: Rotary { cos: &cos, sin: &sin },
            qk_norm: self.norms.as_ref().map(|[query, key]| QkNorm { query, key, eps: 0.01 }),
        };
        let sequences: Vec<_> = pieces
            .iter()
            .map(|(tokens, blocks)| Sequence { start: tokens.start, len: tokens.len(), blocks })
            .collect();
        kernels.attend(&gather(&self.qkv), cache, &sequences, &attention)
    }
}

proptest! {
    #![proptest_config(cases(64))]

    #[test]
    fn paged_attention_matches_the_plain_form_however_it_is_cut(
        (kv_heads, group, dim) in (1..3usize, 1..8usize, prop::sample::select(vec![2, 8, 20, 48, 64, 112])),
        len in prop_oneof![3 => 1..80usize, 1 => 250..560usize],
        window in prop::option::of(prop_oneof![1..40usize, 200..300usize]),
        (normed, partly_turned, seed) in any::<(bool, bool, u64)>(),
        element in prop::sample::select(&ELEMENTS),
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let heads = kv_heads * group;
        let qkv = random(rng, len * (heads + 2 * kv_heads) * dim, 1.5);
        // A key that is computed on the way could round to another byte than the plain form's.
        let is_coarse = element == KvElement::I8;
        let angles = random(rng, if is_coarse { 0 } else { len * (dim / if partly_turned { 4 } else { 2 }) }, 3.0);
        let norms = (normed && !is_coarse).then(|| [random(rng, dim, 1.5), random(rng, dim, 1.5)]);
        let case = Case { heads, kv_heads, dim, qkv, angles, norms, window, element };
        let expected = case.plain(|token| (token + 1).saturating_sub(window.unwrap_or(len))..token + 1);
        let mut blocks: Vec<u32> = (0..2 * len.div_ceil(BLOCK_TOKENS) as u32).collect();
        blocks.shuffle(rng);
        let (mine, other) = blocks.split_at(blocks.len() / 2);
        let spoiled = Case { qkv: vec![f32::NAN; case.qkv.len()], angles: vec![], norms: None, ..case };

        on_each_set(|alone, threaded| {
            let layout = KvLayout { kv_heads, head_dim: dim, element, latent: false };
            let mut cache = KvCache::with_layout(blocks.len(), layout).unwrap();
            let whole = case.step(alone, &mut cache, &[(0..len, mine)]);
            // A key that rounds to its neighbour in f16 moves a score by about this much. A scaled cache
            // is that close to keys and values that were never rounded.
            assert_close(&whole, &expected, 1e-3);

            spoiled.step(alone, &mut cache, &[(0..len, mine)]);
            let (mut cut, mut done) = (Vec::new(), 0);
            while done < len {
                let next = len.min(done + [1, 1, 2, 5, 47][rng.random_range(0..5)]);
                let crowd = rng.random_range(0..len.min(3));
                let out = case.step(threaded, &mut cache, &[(0..crowd, other), (done..next, mine)]);
                cut.extend(&out[crowd * heads * dim..]);
                done = next;
            }
            assert_same_bits(&whole, &cut);

            mine.iter().zip(other).for_each(|(&from, &to)| cache.copy_block(from as usize, to as usize));
            assert_same_bits(&case.step(threaded, &mut cache, &[(len - 1..len, other)]), &whole[(len - 1) * heads * dim..]);
            whole
        });
    }

    #[test]
    fn a_latent_cache_with_sinks_matches_the_plain_form(
        (heads, dim) in (1..9usize, 1..90usize), len in prop_oneof![1..80usize, 250..300usize], seed: u64,
        element in prop::sample::select(&[KvElement::F16, KvElement::F32, KvElement::I8]),
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (rows, sinks) = (random(rng, len * (heads + 1) * dim, 1.0), random(rng, heads, 3.0));
        let row = |token: usize| &rows[token * (heads + 1) * dim..][..(heads + 1) * dim];
        let key = |token: usize| row(token)[heads * dim..].iter().map(|x| f64::from(*x));
        let keys: Vec<Vec<_>> = (0..len).map(|token| as_stored(&Vec::from_iter(key(token)), element)).collect();
        let mut expected = Vec::new();
        for (token, head) in (0..len).flat_map(|token| (0..heads).map(move |head| (token, head))) {
            let score = |key: &Vec<f64>| key.iter().zip(&row(token)[head * dim..]).map(|(k, q)| k * f64::from(q * SCALE)).sum::<f64>();
            let weights: Vec<_> = keys[..=token].iter().map(|key| score(key).exp()).collect();
            let total = weights.iter().sum::<f64>() + f64::from(sinks[head]).exp();
            expected.extend((0..dim).map(|i| weights.iter().zip(&keys).map(|(w, key)| w * key[i]).sum::<f64>() / total));
        }
        let blocks = Vec::from_iter((0..len.div_ceil(BLOCK_TOKENS) as u32).rev());
        let attention = Attention { heads, scale: SCALE, window: None, rotary: Rotary { cos: &[], sin: &[] }, qk_norm: None };
        on_each_set(|alone, threaded| {
            let cache = &mut KvCache::with_layout(blocks.len(), KvLayout { kv_heads: 1, head_dim: dim, element, latent: true }).unwrap();
            let variant = Variant { sinks: Some(&sinks), queries_only: false };
            let whole = alone.attend_variant(&rows, cache, &[Sequence { start: 0, len, blocks: &blocks }], &attention, variant);
            assert_close(&whole, &expected, 1e-5);
            // A layer that shares the cache gets the same for one token, whatever follows it there.
            let (start, variant) = (len / 2, Variant { queries_only: true, ..variant });
            let one = [Sequence { start, len: 1, blocks: &blocks }];
            let again = threaded.attend_variant(&row(start)[..heads * dim], cache, &one, &attention, variant);
            assert_same_bits(&again, &whole[start * heads * dim..][..heads * dim]);
            whole
        });
    }

    #[test]
    fn dense_attention_matches_the_plain_form(heads in 1..3usize, dim in 1..75usize, len in 1..300usize, seed: u64) {
        let qkv = random(&mut StdRng::seed_from_u64(seed), len * 3 * heads * dim, 1.5);
        let case = Case { heads, kv_heads: heads, dim, qkv, angles: vec![], norms: None, window: None, element: KvElement::F16 };
        let expected = case.plain(|_| 0..len);
        on_each_set(|alone, threaded| {
            let out = threaded.attend_dense(&case.qkv, heads, dim, SCALE).unwrap();
            assert_close(&out, &expected, 1e-5);
            assert_same_bits(&out, &alone.attend_dense(&case.qkv, heads, dim, SCALE).unwrap());
            out
        });
    }
}
