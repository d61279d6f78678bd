//! MXFP4's numbers, which GGUF and safetensors store in different orders.

use tengen_kernels::{Codes, Element, Format, Offsets};

/// The levels are twice E2M1's values, which makes them integers.
pub const FORMAT: Format = Format {
    codes: Codes::Table([0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12]),
    offsets: Offsets::Symmetric,
    group: 32,
    scales: Element::Bf16,
    stepped: false,
};

/// The scale of those levels, from an E8M0 exponent.
pub fn scale(exponent: u8) -> f32 {
    match exponent {
        0 => f32::MIN_POSITIVE / 4.0,
        // This one is infinite, and so is noticed as damage.
        _ => f32::from_bits(u32::from(exponent) << 23) / 2.0,
    }
}
