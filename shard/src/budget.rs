//! Decides how many bits each matrix gets when weights are quantized while they load.

use tengen_kernels::{Codes, Format, Offsets};

/// What a matrix does, as far as that changes how much its errors matter.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    Head,
    Values,
    /// Writes an MLP's result to the residual stream.
    Down,
    Other,
}

impl Role {
    pub fn of(name: &str) -> Self {
        match name.trim_end_matches(".weight").rsplit('.').next().unwrap_or_default() {
            "lm_head" | "embed_tokens_per_layer" => Self::Head,
            "v_proj" => Self::Values,
            "down_proj" | "w2" | "output_linear" => Self::Down,
            _ => Self::Other,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Budget {
    Q8,
    /// About the memory of llama.cpp's Q4_K_M.
    Q4,
}

impl Budget {
    /// Q4_K_M spends a bit more on each weight unless rows are a multiple of 256, and people compare with it.
    pub fn is_roomy(inputs: usize) -> bool {
        !inputs.is_multiple_of(256)
    }

    pub fn format(self, role: Role, inputs: usize) -> Format {
        // A bit more gains more than offsets do, so the wider codes go without.
        let (bits, offsets) = match role {
            _ if self == Self::Q8 => return Format::Q8,
            Role::Head | Role::Values => (6, Offsets::Symmetric),
            Role::Down => (5, Offsets::Symmetric),
            Role::Other => (4, Offsets::Stored),
        };
        match bits + usize::from(Self::is_roomy(inputs)) {
            4 => Format::searched(Codes::Int4, offsets),
            5 => Format::searched(Codes::Int5, offsets),
            6 => Format::searched(Codes::Int6, offsets),
            _ => Format::Q8,
        }
    }
}
