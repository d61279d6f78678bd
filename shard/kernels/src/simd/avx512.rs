//! The vectors on x86-64 with AVX-512. Skylake lacks `VNNI`, the integer dot products that later CPUs have.

use std::arch::{asm, x86_64::*};

use bytemuck::cast;

use super::{LANES, Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Avx512<const VNNI: bool>(());

impl<const VNNI: bool> Avx512<VNNI> {
    pub(super) fn detect() -> Option<Self> {
        (is_x86_feature_detected!("avx512f")
            && is_x86_feature_detected!("avx512bw")
            && is_x86_feature_detected!("avx512dq")
            && is_x86_feature_detected!("avx512vl")
            && (!VNNI || is_x86_feature_detected!("avx512vnni")))
        .then_some(Self(()))
    }
}

/// A byte shuffle of eight words that lie in both halves of a register. It moves each word's low
/// 16 bits, and then each word's high 16 bits, to the top of a lane, and zeroes the rest.
const BF16_TO_LANES: [[u8; 4]; LANES] = {
    const ZERO: u8 = 0x80;
    let (mut lanes, mut lane) = ([[ZERO; 4]; LANES], 0);
    while lane < LANES {
        let byte = (lane % 4 * 4 + lane / 8 * 2) as u8;
        lanes[lane] = [ZERO, ZERO, byte, byte + 1];
        lane += 1;
    }
    lanes
};

/// The compiler would split `_mm512_dpwssd_epi32` into a product and a sum, at half the speed.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dot_pairs(a: __m512i, b: __m512i, mut sums: __m512i) -> __m512i {
    // SAFETY: the function's features include the instruction, which touches only these registers.
    unsafe {
        asm!(
            "vpdpwssd {}, {}, {}",
            inout(zmm_reg) sums,
            in(zmm_reg) a,
            in(zmm_reg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Written like [`dot_pairs`], and for the same reason.
#[inline]
#[target_feature(enable = "avx512f,avx512vnni")]
fn dot_quads(levels: __m512i, x: __m512i, mut sums: __m512i) -> __m512i {
    // SAFETY: the function's features include the instruction, which touches only these registers.
    unsafe {
        asm!(
            "vpdpbusd {}, {}, {}",
            inout(zmm_reg) sums,
            in(zmm_reg) levels,
            in(zmm_reg) x,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Keeps the compiler from regrouping integer sums, which it does at the cost of registers that a tile needs.
#[inline]
#[target_feature(enable = "avx512f")]
fn in_order(mut sums: __m512i) -> __m512i {
    // SAFETY: there is no instruction.
    unsafe { asm!("/* {} */", inout(zmm_reg) sums, options(nomem, nostack, preserves_flags)) };
    sums
}

impl<const VNNI: bool> Simd for Avx512<VNNI> {
    type Floats = __m512;
    type Ints = __m512i;

    const REGISTERS: usize = 32;
    const SPLITS_QUADS: bool = !VNNI;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl,avx512vnni")]
        fn with_vnni<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        #[inline(never)]
        #[target_feature(enable = "avx512f,avx512bw,avx512dq,avx512vl")]
        fn without_vnni<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: an `Avx512` exists only if the CPU has the instructions.
        unsafe { if VNNI { with_vnni(body) } else { without_vnni(body) } }
    }

    #[inline(always)]
    fn load(self, values: &[f32; LANES]) -> __m512 {
        cast(*values)
    }

    #[inline(always)]
    fn unload(self, values: __m512) -> [f32; LANES] {
        cast(values)
    }

    #[inline(always)]
    fn load_ints(self, values: &[i32; LANES]) -> __m512i {
        cast(*values)
    }

    #[inline(always)]
    fn unload_ints(self, values: __m512i) -> [i32; LANES] {
        cast(values)
    }

    intrinsics! {
        fn prefetch(address: *const u8) -> () = _mm_prefetch::<_MM_HINT_T1>(address.cast());
        fn totals(vectors: [__m512; 4]) -> [f32; 4] = super::avx2::totals(cast(vectors));
        fn splat(value: f32) -> __m512 = _mm512_set1_ps(value);
        fn widen_f16(bits: &[u16; LANES]) -> __m512 = _mm512_cvtph_ps(cast(*bits));
        fn narrow_f16(values: __m512) -> [u16; LANES] = cast(_mm512_cvtps_ph::<_MM_FROUND_TO_NEAREST_INT>(values));
        fn widen_bf16(words: &[u32; LANES / 2]) -> __m512 =
            cast(_mm512_shuffle_epi8(_mm512_broadcast_i64x4(cast(*words)), cast(BF16_TO_LANES)));
        fn widen_fp8(words: &[u16; LANES], high: bool) -> __m512 = _mm512_cvtph_ps(super::avx2::fp8_as_f16(words, high));
        fn widen_steps(values: &[i8; LANES]) -> __m512 = _mm512_cvtepi32_ps(_mm512_cvtepi8_epi32(cast(*values)));

        fn add(a: __m512, b: __m512) -> __m512 = _mm512_add_ps(a, b);
        fn sub(a: __m512, b: __m512) -> __m512 = _mm512_sub_ps(a, b);
        fn mul(a: __m512, b: __m512) -> __m512 = _mm512_mul_ps(a, b);
        fn div(a: __m512, b: __m512) -> __m512 = _mm512_div_ps(a, b);
        fn mul_add(a: __m512, b: __m512, c: __m512) -> __m512 = _mm512_fmadd_ps(a, b, c);
        fn max(a: __m512, b: __m512) -> __m512 = _mm512_max_ps(a, b);
        fn min(a: __m512, b: __m512) -> __m512 = _mm512_min_ps(a, b);
        fn if_less(a: __m512, b: __m512, then: __m512, otherwise: __m512) -> __m512 =
            _mm512_mask_blend_ps(_mm512_cmp_ps_mask::<_CMP_LT_OQ>(a, b), otherwise, then);
        fn at_least(a: __m512, b: __m512) -> u32 = _mm512_cmp_ps_mask::<_CMP_GE_OQ>(a, b).into();

        fn splat_int(value: i32) -> __m512i = _mm512_set1_epi32(value);
        fn round(values: __m512) -> __m512i = _mm512_cvtps_epi32(values);
        fn to_floats(values: __m512i) -> __m512 = _mm512_cvtepi32_ps(values);
        fn power_of_two(powers: __m512i) -> __m512 =
            cast(_mm512_slli_epi32::<23>(_mm512_add_epi32(powers, _mm512_set1_epi32(127))));
        fn widen_i16(values: &[i16; LANES]) -> __m512i = _mm512_cvtepi16_epi32(cast(*values));
        fn widen_i8(values: &[i8; 2 * LANES]) -> __m512i = _mm512_cvtepi8_epi16(cast(*values));
        fn fields(words: &[u16; LANES], shift: i32, width: i32, mask: i16) -> __m512i = {
            let shifts = cast([[shift as u16; LANES], [(shift + width) as u16; LANES]]);
            _mm512_and_si512(_mm512_srlv_epi16(_mm512_broadcast_i64x4(cast(*words)), shifts), _mm512_set1_epi16(mask))
        };
        fn join_nibbles(low: __m512i, high: __m512i) -> __m512i = _mm512_or_si512(low, _mm512_slli_epi16::<4>(high));
        fn look_up(table: &[i8; 16], indices: __m512i) -> __m512i = _mm512_shuffle_epi8(cast([*table; 4]), indices);
        fn widen_bytes(values: __m512i, high: bool) -> __m512i =
            _mm512_srai_epi16::<8>(if high { values } else { _mm512_slli_epi16::<8>(values) });
        fn dot_pairs(a: __m512i, b: __m512i, sums: __m512i) -> __m512i =
            if VNNI { dot_pairs(a, b, sums) } else { in_order(_mm512_add_epi32(sums, _mm512_madd_epi16(a, b))) };
        fn dot_quads(levels: __m512i, x: __m512i, sums: __m512i) -> __m512i =
            if VNNI { dot_quads(levels, x, sums) } else { in_order(_mm512_add_epi16(sums, _mm512_maddubs_epi16(levels, x))) };
        fn join_quads(sums: __m512i) -> __m512i = if VNNI { sums } else { _mm512_madd_epi16(sums, _mm512_set1_epi16(1)) };
    }
}
