//! The call to flash attention's paged kernel.

use anyhow::Result;
use candle_core::{DType, Tensor};
use tengen_proto::BLOCK_TOKENS;

use super::LayerPages;
use super::varlen::{Varlen, lengths};

/// A step's [`Varlen`], on the GPU.
pub struct Flash {
    seqlens_q: Tensor,
    seqlens_k: Tensor,
    block_table: Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
}

impl Flash {
    /// `None` for pages that the kernel does not take.
    pub fn new(varlen: &Varlen, pages: &Tensor) -> Result<Option<Self>> {
        let (device, head_dim) = (pages.device(), pages.dim(3)?);
        let sixteen_bits = matches!(pages.dtype(), DType::BF16 | DType::F16);
        if !(device.is_cuda() && sixteen_bits && head_dim.is_multiple_of(8) && head_dim <= 512) {
            return Ok(None);
        }
        Ok(Some(Self {
            seqlens_q: Tensor::new(&varlen.seqlens_q[..], device)?,
            seqlens_k: Tensor::new(&varlen.seqlens_k[..], device)?,
            block_table: Tensor::new(&varlen.block_table[..], device)?.reshape(((), varlen.table_width))?,
            max_seqlen_q: lengths(&varlen.seqlens_q).max().unwrap_or(0),
            max_seqlen_k: lengths(&varlen.seqlens_k).max().unwrap_or(0),
        }))
    }

    pub fn attend(
        &self,
        queries: &Tensor,
        pages: &LayerPages,
        scale: f32,
        window_left: Option<usize>,
    ) -> Result<Tensor> {
        // A right window of 0 makes the call causal.
        let (window_right, bidirectional_ranges, softcap) = (Some(0), None, None);
        Ok(candle_flash_attn::flash_attn_varlen_paged_windowed(
            &queries.contiguous()?,
            &pages.keys,
            &pages.values,
            &self.seqlens_q,
            &self.seqlens_k,
            &self.block_table,
            bidirectional_ranges,
            self.max_seqlen_q,
            self.max_seqlen_k,
            scale,
            window_left,
            window_right,
            BLOCK_TOKENS,
            softcap,
        )?)
    }
}
