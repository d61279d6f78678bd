//! Reads the settings of the mixers that keep a state of fixed size.

use anyhow::{Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::family::Recurrent;
use super::fields::{Fields, Size};
use crate::ops::{Rule, ScanShape};

/// Far above any published model, and low enough that a state's size cannot overflow.
const MAX_SIZE: usize = 4096;

/// A short convolution, alone or before a scan.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct RecurrentConfig {
    pub channels: usize,
    pub taps: usize,
    pub convolution_bias: bool,
    pub projection_bias: bool,
    pub scan: Option<ScanConfig>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ScanConfig {
    pub rule: Rule,
    pub shape: ScanShape,
}

#[derive(Deserialize)]
struct DeltaNet {
    linear_num_key_heads: Size,
    linear_num_value_heads: Size,
    linear_key_head_dim: Size,
    linear_value_head_dim: Size,
    linear_conv_kernel_dim: Size,
}

#[derive(Deserialize)]
struct Mamba {
    mamba_n_heads: Size,
    mamba_n_groups: Size,
    mamba_d_state: Size,
    mamba_d_conv: Size,
    mamba_expand: f64,
    mamba_conv_bias: bool,
    mamba_proj_bias: bool,
    /// JSON has no infinity, so writers spell the upper bound in several ways. None is a number.
    time_step_limit: (f32, Value),
}

#[derive(Deserialize)]
struct Convolution {
    #[serde(rename = "conv_L_cache")]
    taps: Size,
    conv_bias: bool,
}

impl RecurrentConfig {
    pub(super) fn read(fields: &Fields, kind: Recurrent) -> Result<Self> {
        let hidden_size = fields.hidden_size.get();
        let (taps, convolution_bias, projection_bias, scan) = match kind {
            Recurrent::DeltaNet => {
                let own: DeltaNet = fields.group()?;
                (own.linear_conv_kernel_dim, false, false, Some(own.scan()?))
            }
            Recurrent::Mamba => {
                let own: Mamba = fields.group()?;
                (own.mamba_d_conv, own.mamba_conv_bias, own.mamba_proj_bias, Some(own.scan(hidden_size)?))
            }
            Recurrent::Convolution => {
                let own: Convolution = fields.group()?;
                (own.taps, own.conv_bias, own.conv_bias, None)
            }
        };
        let sizes = scan
            .iter()
            .flat_map(|ScanConfig { shape, .. }| [shape.value_heads, shape.key_dim, shape.value_dim]);
        let small = sizes.chain([taps.get()]).all(|size| size <= MAX_SIZE);
        ensure!(
            small,
            "a recurrent layer's heads, their sizes and its kernel may each be at most {MAX_SIZE}"
        );
        let channels = scan.map_or(hidden_size, |scan| scan.shape.channels());
        Ok(Self { channels, taps: taps.get(), convolution_bias, projection_bias, scan })
    }
}

impl DeltaNet {
    fn scan(&self) -> Result<ScanConfig> {
        let (key_heads, value_heads) = (self.linear_num_key_heads.get(), self.linear_num_value_heads.get());
        ensure!(
            value_heads.is_multiple_of(key_heads),
            "`linear_num_value_heads` ({value_heads}) is not a multiple of `linear_num_key_heads` ({key_heads})"
        );
        let (key_dim, value_dim) = (self.linear_key_head_dim.get(), self.linear_value_head_dim.get());
        Ok(ScanConfig { rule: Rule::Delta, shape: ScanShape { key_heads, value_heads, key_dim, value_dim } })
    }
}

impl Mamba {
    fn scan(&self, hidden_size: usize) -> Result<ScanConfig> {
        let (key_heads, value_heads) = (self.mamba_n_groups.get(), self.mamba_n_heads.get());
        let width = (self.mamba_expand * hidden_size as f64) as usize;
        ensure!(
            value_heads.is_multiple_of(key_heads),
            "`mamba_n_heads` ({value_heads}) is not a multiple of `mamba_n_groups` ({key_heads})"
        );
        ensure!(
            width > 0 && width.is_multiple_of(value_heads),
            "`mamba_n_heads` ({value_heads}) does not divide `mamba_expand` times `hidden_size` ({width})"
        );
        let (min_step, ref most) = self.time_step_limit;
        let max_step = most.as_f64().map_or(f32::INFINITY, |most| most as f32);
        ensure!(min_step <= max_step, "`time_step_limit` must have the lower bound first");
        let (key_dim, value_dim) = (self.mamba_d_state.get(), width / value_heads);
        let shape = ScanShape { key_heads, value_heads, key_dim, value_dim };
        Ok(ScanConfig { rule: Rule::Mamba { min_step, max_step }, shape })
    }
}
