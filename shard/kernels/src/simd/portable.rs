//! The vectors as plain arrays, in loops that the compiler vectorises for any CPU.

use std::array::from_fn;

use bytemuck::cast;
use half::f16;

use super::{LANES, Simd, fp8_as_f16};

#[derive(Clone, Copy, Debug)]
pub struct Portable;

type Floats = [f32; LANES];
type Ints = [i32; LANES];

/// Defines methods by the value of lane `$lane` of their result.
macro_rules! lanewise {
    ($lane:ident: $(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            from_fn(|$lane| $body)
        }
    )*};
}

/// Has no branch, unlike `half`'s conversion, so it vectorises.
#[inline(always)]
fn widen_f16(bits: u16) -> f32 {
    const EXPONENT_SHIFT: f32 = f32::from_bits((127 + 112) << 23);
    let (sign, magnitude) = (u32::from(bits & 0x8000) << 16, u32::from(bits & 0x7fff) << 13);
    let not_finite = if bits & 0x7c00 == 0x7c00 { 0x7f80_0000 } else { 0 };
    f32::from_bits((f32::from_bits(magnitude) * EXPONENT_SHIFT).to_bits() | not_finite | sign)
}

/// Where the CPU cannot fuse, `mul_add` is a slow library call.
const HAS_FMA: bool = cfg!(any(target_arch = "aarch64", target_feature = "fma"));

/// Adding this to a number below 2^22 leaves it, rounded, in the sum's low bits.
const ROUNDER: f32 = 12_582_912.0;

impl Simd for Portable {
    type Floats = Floats;
    type Ints = Ints;

    /// What NEON has.
    const REGISTERS: usize = 8;
    const SPLITS_QUADS: bool = false;

    #[inline(never)]
    fn enable<T>(self, body: impl FnOnce() -> T) -> T {
        body()
    }

    #[inline(always)]
    fn prefetch(self, _: *const u8) {}

    #[inline(always)]
    fn totals(self, vectors: [Floats; 4]) -> [f32; 4] {
        vectors.map(|x| {
            let pair = |i: usize| (x[i] + x[i + 8]) + (x[i + 1] + x[i + 9]);
            (pair(0) + pair(2)) + (pair(4) + pair(6))
        })
    }

    #[inline(always)]
    fn splat(self, value: f32) -> Floats {
        [value; LANES]
    }

    #[inline(always)]
    fn splat_int(self, value: i32) -> Ints {
        [value; LANES]
    }

    #[inline(always)]
    fn widen_bf16(self, words: &[u32; LANES / 2]) -> Floats {
        cast::<[[u32; LANES / 2]; 2], _>([from_fn(|i| words[i] << 16), from_fn(|i| words[i] & !0xffff)])
    }

    #[inline(always)]
    fn at_least(self, a: Floats, b: Floats) -> u32 {
        (0..LANES).fold(0, |bits, i| bits | u32::from(a[i] >= b[i]) << i)
    }

    #[inline(always)]
    fn widen_i8(self, values: &[i8; 2 * LANES]) -> Ints {
        cast::<[i16; 2 * LANES], _>(from_fn(|i| values[i].into()))
    }

    #[inline(always)]
    fn fields(self, words: &[u16; LANES], shift: i32, width: i32, mask: i16) -> Ints {
        let mask = mask as u16;
        cast::<[[u16; LANES]; 2], _>([
            from_fn(|i| words[i] >> shift & mask),
            from_fn(|i| words[i] >> (shift + width) & mask),
        ])
    }

    #[inline(always)]
    fn look_up(self, table: &[i8; 16], indices: Ints) -> Ints {
        cast(cast::<_, [u8; 4 * LANES]>(indices).map(|index| table[usize::from(index & 15)]))
    }

    #[inline(always)]
    fn widen_bytes(self, values: Ints, high: bool) -> Ints {
        cast(cast::<_, [i16; 2 * LANES]>(values).map(|word| if high { word } else { word << 8 } >> 8))
    }

    #[inline(always)]
    fn dot_pairs(self, a: Ints, b: Ints, sums: Ints) -> Ints {
        let (a, b): ([i16; 2 * LANES], [i16; 2 * LANES]) = (cast(a), cast(b));
        let products: [i32; 2 * LANES] = from_fn(|i| i32::from(a[i]) * i32::from(b[i]));
        from_fn(|i| sums[i].wrapping_add(products[2 * i].wrapping_add(products[2 * i + 1])))
    }

    #[inline(always)]
    fn dot_quads(self, levels: Ints, x: Ints, sums: Ints) -> Ints {
        let low = self.dot_pairs(self.widen_bytes(levels, false), self.widen_bytes(x, false), sums);
        self.dot_pairs(self.widen_bytes(levels, true), self.widen_bytes(x, true), low)
    }

    lanewise! { i:
        fn load_ints(values: &Ints) -> Ints = values[i];
        fn load(values: &Floats) -> Floats = values[i];
        fn unload(values: Floats) -> Floats = values[i];
        fn unload_ints(values: Ints) -> Ints = values[i];
        fn widen_f16(bits: &[u16; LANES]) -> Floats = widen_f16(bits[i]);
        fn widen_fp8(words: &[u16; LANES], high: bool) -> Floats =
            widen_f16(fp8_as_f16(words[i].to_le_bytes()[usize::from(high)]));
        fn widen_steps(values: &[i8; LANES]) -> Floats = values[i].into();
        fn join_nibbles(low: Ints, high: Ints) -> Ints = low[i] | high[i] << 4;
        fn widen_i16(values: &[i16; LANES]) -> Ints = values[i].into();
        fn narrow_f16(values: Floats) -> [u16; LANES] = f16::from_f32(values[i]).to_bits();

        fn add(a: Floats, b: Floats) -> Floats = a[i] + b[i];
        fn sub(a: Floats, b: Floats) -> Floats = a[i] - b[i];
        fn mul(a: Floats, b: Floats) -> Floats = a[i] * b[i];
        fn div(a: Floats, b: Floats) -> Floats = a[i] / b[i];
        fn mul_add(a: Floats, b: Floats, c: Floats) -> Floats =
            if HAS_FMA { a[i].mul_add(b[i], c[i]) } else { a[i] * b[i] + c[i] };
        fn max(a: Floats, b: Floats) -> Floats = if a[i] > b[i] { a[i] } else { b[i] };
        fn min(a: Floats, b: Floats) -> Floats = if a[i] < b[i] { a[i] } else { b[i] };
        fn if_less(a: Floats, b: Floats, then: Floats, otherwise: Floats) -> Floats =
            if a[i] < b[i] { then[i] } else { otherwise[i] };

        fn round(values: Floats) -> Ints = (values[i] + ROUNDER).to_bits().wrapping_sub(ROUNDER.to_bits()) as i32;
        fn to_floats(values: Ints) -> Floats = values[i] as f32;
        fn power_of_two(powers: Ints) -> Floats = f32::from_bits((powers[i].wrapping_add(127) as u32) << 23);
    }
}
