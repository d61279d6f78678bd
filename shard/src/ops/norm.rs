//! A norm with its weights.

use anyhow::Result;
use candle_core::Tensor;

use super::Ops;

pub struct Norm {
    pub weight: Tensor,
    /// Without one it is an RMS norm.
    pub bias: Option<Tensor>,
    pub eps: f32,
}

impl Norm {
    pub fn apply(&self, ops: &dyn Ops, x: &Tensor) -> Result<Tensor> {
        match &self.bias {
            Some(bias) => ops.layer_norm(x, &self.weight, bias, self.eps),
            None => ops.rms_norm(x, &self.weight, self.eps),
        }
    }
}

/// Applies a norm, if there is one.
pub fn normed(ops: &dyn Ops, norm: Option<&Norm>, x: Tensor) -> Result<Tensor> {
    norm.map(|norm| norm.apply(ops, &x)).unwrap_or(Ok(x))
}
