//! The vectors on 64-bit ARM with the dot-product instructions, as four registers each.

use std::arch::{aarch64::*, asm, is_aarch64_feature_detected};

use bytemuck::cast;

use super::{LANES, Simd, intrinsics};

#[derive(Clone, Copy, Debug)]
pub struct Neon(());

impl Neon {
    pub(super) fn detect() -> Option<Self> {
        is_aarch64_feature_detected!("dotprod").then_some(Self(()))
    }
}

type Floats = [float32x4_t; 4];
type Ints = [int32x4_t; 4];

/// The value of `$body` for each quarter of a vector.
macro_rules! quarters {
    (|$quarter:ident| $body:expr) => {
        quarters!($quarter, $body, 0 1 2 3)
    };
    ($quarter:ident, $body:expr, $($index:literal)*) => {
        [$({
            let $quarter: usize = $index;
            $body
        }),*]
    };
}

/// Its intrinsic is not stable yet.
#[inline]
#[target_feature(enable = "dotprod")]
fn dot_quads(a: int32x4_t, b: int32x4_t, mut sums: int32x4_t) -> int32x4_t {
    // SAFETY: the function's features include the instruction, which touches only these registers.
    unsafe {
        asm!(
            "sdot {:v}.4s, {:v}.16b, {:v}.16b",
            inout(vreg) sums,
            in(vreg) a,
            in(vreg) b,
            options(pure, nomem, nostack, preserves_flags),
        );
    }
    sums
}

/// Parts the even `i16` from the odd ones first. A tile does that once for all the rows that share an operand.
#[inline]
#[target_feature(enable = "neon")]
fn dot_pairs(a: Ints, b: Ints, mut sums: Ints) -> Ints {
    let (a, b): ([[int16x8_t; 2]; 2], [[int16x8_t; 2]; 2]) = (cast(a), cast(b));
    for (([a, next_a], [b, next_b]), [low, high]) in a.into_iter().zip(b).zip(sums.as_chunks_mut().0) {
        let even = (vuzp1q_s16(a, next_a), vuzp1q_s16(b, next_b));
        for (a, b) in [even, (vuzp2q_s16(a, next_a), vuzp2q_s16(b, next_b))] {
            (*low, *high) = (vmlal_s16(*low, vget_low_s16(a), vget_low_s16(b)), vmlal_high_s16(*high, a, b));
        }
    }
    sums
}

/// See [`Simd::totals`].
#[inline]
#[target_feature(enable = "neon")]
fn totals(vectors: [Floats; 4]) -> [f32; 4] {
    let pairs = quarters!(|i| {
        let [a, b, c, d] = vectors[i];
        vpaddq_f32(vaddq_f32(a, c), vaddq_f32(b, d))
    });
    cast(vpaddq_f32(vpaddq_f32(pairs[0], pairs[1]), vpaddq_f32(pairs[2], pairs[3])))
}

/// The low or the `high` byte of each word, with its sign, exponent and fraction moved to where `f16` has them.
#[inline]
#[target_feature(enable = "neon")]
fn fp8_as_f16(words: &[u16; LANES], high: bool) -> [u16; LANES] {
    let mut halves: [int16x8_t; 2] = cast(*words);
    for words in &mut halves {
        let bytes = if high { *words } else { vshlq_n_s16::<8>(*words) };
        *words = vandq_s16(vshrq_n_s16::<1>(bytes), vdupq_n_s16(0xbf80_u16 as i16));
    }
    cast(halves)
}

#[inline]
#[target_feature(enable = "neon")]
fn widen_f16(bits: [u16; LANES]) -> Floats {
    quarters!(|i| vcvt_f32_f16(vreinterpret_f16_u16(cast::<_, [uint16x4_t; 4]>(bits)[i])))
}

#[inline]
#[target_feature(enable = "neon")]
fn widen_i16(values: [i16; LANES]) -> Ints {
    quarters!(|i| vmovl_s16(cast::<_, [int16x4_t; 4]>(values)[i]))
}

impl Simd for Neon {
    type Floats = Floats;
    type Ints = Ints;

    const REGISTERS: usize = 8;
    const SPLITS_QUADS: bool = false;

    #[inline(always)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        #[inline(never)]
        #[target_feature(enable = "dotprod")]
        fn enabled<T>(body: impl FnOnce() -> T) -> T {
            body()
        }
        // SAFETY: a `Neon` exists only if the CPU has the instructions.
        unsafe { enabled(body) }
    }

    #[inline(always)]
    fn prefetch(self, address: *const u8) {
        // SAFETY: a prefetch never faults, and changes nothing.
        unsafe { asm!("prfm pldl2keep, [{}]", in(reg) address, options(readonly, nostack, preserves_flags)) }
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
        fn totals(vectors: [Floats; 4]) -> [f32; 4] = totals(vectors);
        fn splat(value: f32) -> Floats = [vdupq_n_f32(value); 4];
        fn widen_f16(bits: &[u16; LANES]) -> Floats = widen_f16(*bits);
        fn narrow_f16(values: Floats) -> [u16; LANES] = cast(quarters!(|i| vreinterpret_u16_f16(vcvt_f16_f32(values[i]))));
        fn widen_bf16(words: &[u32; LANES / 2]) -> Floats = quarters!(|i| {
            let words = cast::<_, [uint32x4_t; 2]>(*words)[i % 2];
            cast(if i < 2 { vshlq_n_u32::<16>(words) } else { vandq_u32(words, vdupq_n_u32(!0xffff)) })
        });
        fn widen_fp8(words: &[u16; LANES], high: bool) -> Floats = widen_f16(fp8_as_f16(words, high));
        fn widen_steps(values: &[i8; LANES]) -> Floats = {
            let [low, high] = cast(*values);
            let values = widen_i16(cast([vmovl_s8(low), vmovl_s8(high)]));
            quarters!(|i| vcvtq_f32_s32(values[i]))
        };

        fn add(a: Floats, b: Floats) -> Floats = quarters!(|i| vaddq_f32(a[i], b[i]));
        fn sub(a: Floats, b: Floats) -> Floats = quarters!(|i| vsubq_f32(a[i], b[i]));
        fn mul(a: Floats, b: Floats) -> Floats = quarters!(|i| vmulq_f32(a[i], b[i]));
        fn div(a: Floats, b: Floats) -> Floats = quarters!(|i| vdivq_f32(a[i], b[i]));
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats = quarters!(|i| vfmaq_f32(c[i], a[i], b[i]));
        // NEON's own maximum and minimum treat NaN otherwise.
        fn max(a: Floats, b: Floats) -> Floats = quarters!(|i| vbslq_f32(vcgtq_f32(a[i], b[i]), a[i], b[i]));
        fn min(a: Floats, b: Floats) -> Floats = quarters!(|i| vbslq_f32(vcltq_f32(a[i], b[i]), a[i], b[i]));
        fn if_less(a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats =
            quarters!(|i| vbslq_f32(vcltq_f32(a[i], b[i]), then[i], otherwise[i]));
        fn at_least(a: Floats, b: Floats) -> u32 = {
            let [a, b, c, d] = quarters!(|i| vandq_u32(vcgeq_f32(a[i], b[i]), cast([1u32, 2, 4, 8].map(|bit| bit << (4 * i)))));
            vaddvq_u32(vorrq_u32(vorrq_u32(a, b), vorrq_u32(c, d)))
        };

        fn splat_int(value: i32) -> Ints = [vdupq_n_s32(value); 4];
        fn round(values: Floats) -> Ints = quarters!(|i| vcvtnq_s32_f32(values[i]));
        fn to_floats(values: Ints) -> Floats = quarters!(|i| vcvtq_f32_s32(values[i]));
        fn power_of_two(powers: Ints) -> Floats = quarters!(|i| cast(vshlq_n_s32::<23>(vaddq_s32(powers[i], vdupq_n_s32(127)))));
        fn widen_i16(values: &[i16; LANES]) -> Ints = widen_i16(*values);
        fn widen_i8(values: &[i8; 2 * LANES]) -> Ints = quarters!(|i| cast(vmovl_s8(cast::<_, [int8x8_t; 4]>(*values)[i])));
        fn fields(words: &[u16; LANES], shift: i32, width: i32, mask: i16) -> Ints = quarters!(|i| {
            let (words, shift) = (cast::<_, [uint16x8_t; 2]>(*words)[i % 2], shift + i as i32 / 2 * width);
            cast(vandq_u16(vshlq_u16(words, vdupq_n_s16(-shift as i16)), vdupq_n_u16(mask as u16)))
        });
        fn join_nibbles(low: Ints, high: Ints) -> Ints = quarters!(|i| cast(vsliq_n_u8::<4>(cast(low[i]), cast(high[i]))));
        fn look_up(table: &[i8; 16], indices: Ints) -> Ints = quarters!(|i| cast(vqtbl1q_s8(cast(*table), cast(indices[i]))));
        fn widen_bytes(values: Ints, high: bool) -> Ints =
            quarters!(|i| cast(vshrq_n_s16::<8>(if high { cast(values[i]) } else { vshlq_n_s16::<8>(cast(values[i])) })));
        fn dot_pairs(a: Ints, b: Ints, sums: Ints) -> Ints = dot_pairs(a, b, sums);
        fn dot_quads(levels: Ints, x: Ints, sums: Ints) -> Ints = quarters!(|i| dot_quads(levels[i], x[i], sums[i]));
    }
}
