//! Sixteen-lane vectors. A kernel is written once over [`Simd`], and compiled for each instruction set.
//!
//! The width is the same on every set, so sums have one order, and AVX2, AVX-512 and NEON give the same bits.

#[cfg(target_arch = "x86_64")]
mod avx2;
#[cfg(target_arch = "x86_64")]
mod avx512;
pub(crate) mod math;
#[cfg(target_arch = "aarch64")]
mod neon;
mod portable;

pub(crate) const LANES: usize = 16;

/// What makes up for the exponent's bias in [`fp8_as_f16`].
pub(crate) const FP8_GAIN: f32 = 256.0;

#[inline(always)]
pub(crate) fn fp8_as_f16(code: u8) -> u16 {
    u16::from(code & 0x80) << 8 | u16::from(code & 0x7f) << 7
}

/// An instruction set that this CPU has.
#[derive(Clone, Copy, Debug)]
pub enum Isa {
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<true>),
    /// Without VNNI.
    #[cfg(target_arch = "x86_64")]
    Avx512Bw(avx512::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon),
    Portable(portable::Portable),
}

impl Isa {
    pub const PORTABLE: Self = Self::Portable(portable::Portable);

    /// All that this CPU has, the fastest first.
    pub fn available() -> impl Iterator<Item = Self> {
        [
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Self::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(Self::Avx512Bw),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(Self::Avx2),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(Self::Neon),
            Some(Self::PORTABLE),
        ]
        .into_iter()
        .flatten()
    }

    /// The fastest one.
    pub fn detect() -> Self {
        Self::available().next().unwrap_or(Self::PORTABLE)
    }

    /// Whether these are the vector instructions of an AMD core. It decides how work is cut, and never a result.
    pub(crate) fn is_amd(self) -> bool {
        #[cfg(target_arch = "x86_64")]
        {
            use std::{arch::x86_64::__cpuid, sync::LazyLock};
            // In a virtual machine, each `cpuid` is a trap.
            static IS_AMD: LazyLock<bool> = LazyLock::new(|| __cpuid(0).ebx.to_le_bytes() == *b"Auth");
            *IS_AMD && !matches!(self, Self::Portable(_))
        }
        #[cfg(not(target_arch = "x86_64"))]
        false
    }

    /// Zen 5 reads one run of memory faster than four side by side, and Ice Lake four a third faster than one.
    pub(crate) fn streams(self) -> usize {
        if self.is_amd() && self.name() == "avx512" { 1 } else { 4 }
    }

    pub fn name(self) -> &'static str {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            Self::Avx512Bw(_) => "avx512bw",
            #[cfg(target_arch = "x86_64")]
            Self::Avx2(_) => "avx2",
            #[cfg(target_arch = "aarch64")]
            Self::Neon(_) => "neon",
            Self::Portable(_) => "portable",
        }
    }
}

/// Defines methods of [`Simd`] whose bodies are intrinsics that take no pointer to read or write through.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! intrinsics {
    ($(fn $name:ident($($argument:ident: $type:ty),*) -> $result:ty = $body:expr;)*) => {$(
        #[inline(always)]
        fn $name(self, $($argument: $type),*) -> $result {
            // SAFETY: `self` exists only if the CPU has the instructions.
            unsafe { $body }
        }
    )*};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
use intrinsics;

/// Evaluates `$body` with `$simd` bound to the vectors of `$isa`, in a function compiled for them.
/// What the body calls must be `#[inline(always)]`, or its vector operations become calls.
macro_rules! with_simd {
    ($isa:expr, |$simd:ident| $body:expr) => {
        match $isa {
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512($simd) => $crate::simd::Simd::enable(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx512Bw($simd) => $crate::simd::Simd::enable(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::simd::Isa::Avx2($simd) => $crate::simd::Simd::enable(
                $simd,
                #[inline(always)]
                || $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::simd::Isa::Neon($simd) => $crate::simd::Simd::enable(
                $simd,
                #[inline(always)]
                || $body,
            ),
            $crate::simd::Isa::Portable($simd) => $body,
        }
    };
}
pub(crate) use with_simd;

/// A value of the type proves that the CPU has the instructions.
pub(crate) trait Simd: Copy {
    /// Sixteen `f32`.
    type Floats: Copy;
    /// Sixteen `i32`, which some operations read as 32 `i16` or 64 bytes.
    type Ints: Copy;

    /// How many vectors the registers hold. It decides the shape of a tile, and never a result.
    const REGISTERS: usize;
    /// Whether [`Self::dot_quads`] keeps two wrapping `i16` in a lane, each for half of its bytes.
    const SPLITS_QUADS: bool;

    /// Runs `body` in a function of its own, compiled for these instructions.
    fn enable<T>(self, body: impl FnOnce() -> T) -> T;
    /// Asks for the cache line at `address`, which need not be valid.
    fn prefetch(self, address: *const u8);

    fn splat(self, value: f32) -> Self::Floats;
    fn load(self, values: &[f32; LANES]) -> Self::Floats;
    fn unload(self, values: Self::Floats) -> [f32; LANES];
    fn widen_f16(self, bits: &[u16; LANES]) -> Self::Floats;
    fn narrow_f16(self, values: Self::Floats) -> [u16; LANES];
    /// The `bf16` in the low halves of the words, and then those in the high halves.
    fn widen_bf16(self, words: &[u32; LANES / 2]) -> Self::Floats;
    /// The low or the `high` byte of each word as E4M3, divided by 256.
    fn widen_fp8(self, words: &[u16; LANES], high: bool) -> Self::Floats;
    fn widen_steps(self, values: &[i8; LANES]) -> Self::Floats;

    fn add(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn sub(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn mul(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    fn div(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// The sum of each vector's lanes. Every instruction set adds them in the same order.
    fn totals(self, vectors: [Self::Floats; 4]) -> [f32; 4];
    /// `a * b + c`.
    fn mul_add(self, a: Self::Floats, b: Self::Floats, c: Self::Floats) -> Self::Floats;
    /// The same value. Operations stay in the order written around it, where the compiler's own order would
    /// need more registers than there are.
    #[inline(always)]
    fn in_order(self, values: Self::Floats) -> Self::Floats {
        values
    }
    /// `b` if either is NaN.
    fn max(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `b` if either is NaN.
    fn min(self, a: Self::Floats, b: Self::Floats) -> Self::Floats;
    /// `then` where `a < b`, and `otherwise` elsewhere.
    fn if_less(
        self,
        a: Self::Floats,
        b: Self::Floats,
        then: Self::Floats,
        otherwise: Self::Floats,
    ) -> Self::Floats;
    /// Bit `i` says whether lane `i` of `a` is at least that of `b`.
    fn at_least(self, a: Self::Floats, b: Self::Floats) -> u32;

    fn splat_int(self, value: i32) -> Self::Ints;
    fn load_ints(self, values: &[i32; LANES]) -> Self::Ints;
    fn unload_ints(self, values: Self::Ints) -> [i32; LANES];
    /// To the nearest integer, ties to even.
    fn round(self, values: Self::Floats) -> Self::Ints;
    fn to_floats(self, values: Self::Ints) -> Self::Floats;
    /// Two to each power, for powers from -126 to 127.
    fn power_of_two(self, powers: Self::Ints) -> Self::Floats;
    fn widen_i16(self, values: &[i16; LANES]) -> Self::Ints;
    /// 32 `i8` as `i16`.
    fn widen_i8(self, values: &[i8; 2 * LANES]) -> Self::Ints;
    /// As `i16`, the `mask` of each word from bit `shift`, and then of each from `width` bits higher.
    fn fields(self, words: &[u16; LANES], shift: i32, width: i32, mask: i16) -> Self::Ints;
    /// `low + 16 * high`, for bytes below 16.
    fn join_nibbles(self, low: Self::Ints, high: Self::Ints) -> Self::Ints;
    /// The entries that bytes below 16 choose.
    fn look_up(self, table: &[i8; 16], indices: Self::Ints) -> Self::Ints;
    /// The low or the `high` byte of each `i16`, with its sign.
    fn widen_bytes(self, values: Self::Ints, high: bool) -> Self::Ints;
    /// Adds to each lane of `sums` the two products of that lane's `i16`.
    fn dot_pairs(self, a: Self::Ints, b: Self::Ints, sums: Self::Ints) -> Self::Ints;
    /// Adds to each lane of `sums` the four products of that lane's bytes. `levels` are from 0 to 63, and `x` signed.
    fn dot_quads(self, levels: Self::Ints, x: Self::Ints, sums: Self::Ints) -> Self::Ints;
    /// Such sums as `i32`.
    #[inline(always)]
    fn join_quads(self, sums: Self::Ints) -> Self::Ints {
        sums
    }
}
