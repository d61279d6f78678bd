//! The call to flash attention's paged kernel.

use anyhow::Result;
use candle_core::{Device, Tensor};
use tengen_proto::BLOCK_TOKENS;

use super::LayerPages;
use super::varlen::{Varlen, lengths};
use crate::ops::Attention;

/// A step's [`Varlen`], on the GPU.
pub struct Flash {
    seqlens_q: Tensor,
    seqlens_k: Tensor,
    block_table: Tensor,
    max_seqlen_q: usize,
    max_seqlen_k: usize,
    causal: bool,
}

impl Flash {
    pub fn new(varlen: &Varlen, device: &Device) -> Result<Self> {
        Ok(Self {
            seqlens_q: Tensor::new(&varlen.seqlens_q[..], device)?,
            seqlens_k: Tensor::new(&varlen.seqlens_k[..], device)?,
            block_table: Tensor::new(&varlen.block_table[..], device)?.reshape(((), varlen.table_width))?,
            max_seqlen_q: lengths(&varlen.seqlens_q).max().unwrap_or(0),
            max_seqlen_k: lengths(&varlen.seqlens_k).max().unwrap_or(0),
            causal: varlen.both_ways.iter().all(Option::is_none),
        })
    }

    pub fn attend(
        &self,
        queries: &Tensor,
        pages: &LayerPages,
        attention: &Attention,
        window_left: Option<usize>,
    ) -> Result<Tensor> {
        // A right window of 0 makes the call causal.
        let (window_right, bidirectional_ranges) = (self.causal.then_some(0), None);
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
            attention.scale,
            window_left,
            window_right,
            BLOCK_TOKENS,
            attention.soft_cap,
        )?)
    }
}
