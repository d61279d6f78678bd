//! The vectors on x86-64 with AVX2, FMA and F16C, as two registers each.

use std::arch::{asm, x86_64::*};

use bytemuck::{cast, cast_ref};

use super::{LANES, Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Avx2(());

impl Avx2 {
    pub(super) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx2")
            && is_x86_feature_detected!("fma")
            && is_x86_feature_detected!("f16c"))
        .then_some(Self(()))
    }
}

type Floats = [__m256; 2];
type Ints = [__m256i; 2];

/// The value of `$body` for both halves of a vector.
macro_rules! halves {
    (|$half:ident| $body:expr) => {
        [
            {
                let $half = 0;
                $body
            },
            {
                let $half = 1;
                $body
            },
        ]
    };
}

/// See [`Simd::totals`].
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn totals([a, b, c, d]: [Floats; 4]) -> [f32; 4] {
    let ab = _mm256_hadd_ps(_mm256_add_ps(a[0], a[1]), _mm256_add_ps(b[0], b[1]));
    let cd = _mm256_hadd_ps(_mm256_add_ps(c[0], c[1]), _mm256_add_ps(d[0], d[1]));
    let [low, high] = cast(_mm256_hadd_ps(ab, cd));
    cast(_mm_add_ps(low, high))
}

/// The low or the `high` byte of each word, with its sign, exponent and fraction moved to where `f16` has them.
#[inline]
#[target_feature(enable = "avx2")]
pub(super) fn fp8_as_f16(words: &[u16; LANES], high: bool) -> __m256i {
    let bytes = if high { cast(*words) } else { _mm256_slli_epi16::<8>(cast(*words)) };
    _mm256_and_si256(_mm256_srai_epi16::<1>(bytes), _mm256_set1_epi16(0xbf80_u16 as i16))
}

/// Keeps the compiler from regrouping sums, which it does at the cost of registers that a tile needs.
#[inline]
#[target_feature(enable = "avx2")]
fn in_order(mut sums: __m256i) -> __m256i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(ymm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

impl Simd for Avx2 {
    type Floats = Floats;
    type Ints = Ints;

    const REGISTERS: usize = 8;
    const SPLITS_QUADS: bool = true;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx2,fma,f16c")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: an `Avx2` exists only if the CPU has the instructions.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> Floats {
        cast(*values)
    }

    #[inline(always)]
    fn unload(self, values: Floats) -> [f32; LANES] {
        cast(values)
    }

    #[inline(always)]
    fn load_ints(self, values: &[i32; LANES]) -> Ints {
        cast(*values)
    }

    #[inline(always)]
    fn unload_ints(self, values: Ints) -> [i32; LANES] {
        cast(values)
    }

    intrinsics! {
        fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T1>(address.cast());
        fn totals(vectors: [Floats; 4]) -> [f32; 4] = totals(vectors);
        fn splat(value: f32) -> Floats = [_mm256_set1_ps(value); 2];
        fn widen_f16(bits: &[u16; LANES]) -> Floats =
            halves!(|i| _mm256_cvtph_ps(cast(cast_ref::<_, [[u16; 8]; 2]>(bits)[i])));
        fn narrow_f16(values: Floats) -> [u16; LANES] =
            cast(halves!(|i| _mm256_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values[i])));
        fn widen_bf16(words: &[u32; LANES / 2]) -> Floats = [
            cast(_mm256_slli_epi32::<16>(cast(*words))),
            cast(_mm256_and_si256(cast(*words), _mm256_set1_epi32(!0xffff))),
        ];
        fn widen_fp8(words: &[u16; LANES], high: bool) -> Floats =
            halves!(|i| _mm256_cvtph_ps(cast::<_, [__m128i; 2]>(fp8_as_f16(words, high))[i]));
        fn widen_steps(values: &[i8; LANES]) -> Floats = halves!(|i| {
            _mm256_cvtepi32_ps(_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(cast::<_, [i64; 2]>(*values)[i])))
        });

        fn add(a: Floats, b: Floats) -> Floats = halves!(|i| _mm256_add_ps(a[i], b[i]));
        fn sub(a: Floats, b: Floats) -> Floats = halves!(|i| _mm256_sub_ps(a[i], b[i]));
        fn mul(a: Floats, b: Floats) -> Floats = halves!(|i| _mm256_mul_ps(a[i], b[i]));
        fn div(a: Floats, b: Floats) -> Floats = halves!(|i| _mm256_div_ps(a[i], b[i]));
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = halves!(|i| _mm256_fmadd_ps(a[i], b[i], c[i]));
        fn in_order(values: Floats) -> Floats = halves!(|i| cast(in_order(cast(values[i]))));
        fn max(a: Floats, b: Floats) -> Floats = halves!(|i| _mm256_max_ps(a[i], b[i]));
        fn min(a: Floats, b: Floats) -> Floats = halves!(|i| _mm256_min_ps(a[i], b[i]));
        fn if_less(a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats =
            halves!(|i| _mm256_blendv_ps(otherwise[i], then[i], _mm256_cmp_ps::<_CMP_LT_OQ>(a[i], b[i])));
        fn at_least(a: Floats, b: Floats) -> u32 = {
            let [low, high] = halves!(|i| _mm256_movemask_ps(_mm256_cmp_ps::<_CMP_GE_OQ>(a[i], b[i])));
            (low | high << 8) as u32
        };

        fn splat_int(value: i32) -> Ints = [_mm256_set1_epi32(value); 2];
        fn round(values: Floats) -> Ints = halves!(|i| _mm256_cvtps_epi32(values[i]));
        fn to_floats(values: Ints) -> Floats = halves!(|i| _mm256_cvtepi32_ps(values[i]));
        fn power_of_two(powers: Ints) -> Floats =
            halves!(|i| cast(_mm256_slli_epi32::<23>(_mm256_add_epi32(powers[i], _mm256_set1_epi32(127)))));
        fn widen_i16(values: &[i16; LANES]) -> Ints =
            halves!(|i| _mm256_cvtepi16_epi32(cast(cast_ref::<_, [[i16; 8]; 2]>(values)[i])));
        fn widen_i8(values: &[i8; 2 * LANES]) -> Ints =
            halves!(|i| _mm256_cvtepi8_epi16(cast(cast_ref::<_, [[i8; 16]; 2]>(values)[i])));
        fn fields(words: &[u16; LANES], shift: i32, width: i32, mask: i16) -> Ints = halves!(|i| _mm256_and_si256(
            _mm256_srl_epi16(cast(*words), _mm_cvtsi32_si128(shift + i * width)),
            _mm256_set1_epi16(mask),
        ));
        fn join_nibbles(low: Ints, high: Ints) -> Ints =
            halves!(|i| _mm256_or_si256(low[i], _mm256_slli_epi16::<4>(high[i])));
        fn look_up(table: &[i8; 16], indices: Ints) -> Ints =
            halves!(|i| _mm256_shuffle_epi8(cast([*table; 2]), indices[i]));
        fn widen_bytes(values: Ints, high: bool) -> Ints =
            halves!(|i| _mm256_srai_epi16::<8>(if high { values[i] } else { _mm256_slli_epi16::<8>(values[i]) }));
        fn dot_pairs(a: Ints, b: Ints, sums: Ints) -> Ints =
            halves!(|i| in_order(_mm256_add_epi32(sums[i], _mm256_madd_epi16(a[i], b[i]))));
        fn dot_quads(levels: Ints, x: Ints, sums: Ints) -> Ints =
            halves!(|i| in_order(_mm256_add_epi16(sums[i], _mm256_maddubs_epi16(levels[i], x[i]))));
        fn join_quads(sums: Ints) -> Ints = halves!(|i| _mm256_madd_epi16(sums[i], _mm256_set1_epi16(1)));
    }
}
