//! GGUF's types of tensor, and the names of its recipes.

use anyhow::{Result, bail};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(non_camel_case_types, reason = "these are the names that users know")]
pub enum TensorType {
    F32,
    F16,
    BF16,
    Q8_0,
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q2_K,
    Q3_K,
    Q4_K,
    Q5_K,
    Q6_K,
    IQ4_NL,
    IQ4_XS,
    MXFP4,
}

use TensorType::*;

const READ: [(u32, TensorType); 16] = [
    (0, F32),
    (1, F16),
    (30, BF16),
    (8, Q8_0),
    (2, Q4_0),
    (3, Q4_1),
    (6, Q5_0),
    (7, Q5_1),
    (10, Q2_K),
    (11, Q3_K),
    (12, Q4_K),
    (13, Q5_K),
    (14, Q6_K),
    (20, IQ4_NL),
    (23, IQ4_XS),
    (39, MXFP4),
];

/// The other types, as `id=name`.
const REFUSED: &str = "9=Q8_1 15=Q8_K 16=IQ2_XXS 17=IQ2_XS 18=IQ3_XXS 19=IQ1_S 21=IQ3_S 22=IQ2_S 24=I8 25=I16 26=I32 \
    27=I64 28=F64 29=IQ1_M 31=Q4_0_4_4 32=Q4_0_4_8 33=Q4_0_8_8 34=TQ1_0 35=TQ2_0 40=NVFP4 41=Q1_0 42=Q2_0 43=F8_E4M3";

/// The values of `general.file_type` that say more than a file's commonest type does.
const RECIPES: &str =
    "10=Q2_K 11=Q3_K_S 12=Q3_K_M 13=Q3_K_L 14=Q4_K_S 15=Q4_K_M 16=Q5_K_S 17=Q5_K_M 21=Q2_K_S 38=MXFP4";

fn name_in(list: &'static str, id: u64) -> Option<&'static str> {
    list.split(' ').find_map(|entry| entry.strip_prefix(&format!("{id}=")))
}

pub(super) fn recipe(file_type: u64) -> Option<&'static str> {
    name_in(RECIPES, file_type)
}

impl TensorType {
    pub(super) fn from_id(id: u32) -> Result<Self> {
        if let Some((_, known)) = READ.iter().find(|(other, _)| *other == id) {
            return Ok(*known);
        }
        let name = name_in(REFUSED, id.into()).map_or(format!("number {id}"), String::from);
        let read = READ.map(|(_, known)| format!("{known:?}")).join(", ");
        bail!("the type {name} is not supported, only {read}")
    }

    /// How many weights a block has, and its bytes.
    pub fn block(self) -> (usize, usize) {
        match self {
            F32 => (1, 4),
            F16 | BF16 => (1, 2),
            Q8_0 => (32, 34),
            Q4_0 | IQ4_NL => (32, 18),
            Q4_1 => (32, 20),
            Q5_0 => (32, 22),
            Q5_1 => (32, 24),
            MXFP4 => (32, 17),
            Q2_K => (256, 84),
            Q3_K => (256, 110),
            Q4_K => (256, 144),
            Q5_K => (256, 176),
            Q6_K => (256, 210),
            IQ4_XS => (256, 136),
        }
    }
}
