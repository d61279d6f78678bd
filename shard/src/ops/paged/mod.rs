//! The KV cache of the portable operations, and attention over it, on any device.
//!
//! Pages are laid out as flash attention wants them. Both it and the plain form read one set of
//! [`Varlen`] arguments, so running the plain form on a CPU checks what a GPU is given.

#[cfg(feature = "flash-attn")]
mod flash;
mod plain;
#[cfg(test)]
mod tests;
mod varlen;
mod write;

use std::collections::HashMap;
use std::collections::hash_map::Entry;

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use tengen_kernels::Sequence;
use tengen_proto::BLOCK_TOKENS;

use self::plain::{MAX_TILE_VALUES, Plain};
use self::varlen::Varlen;
use self::write::Writes;
use super::{KvKind, KvShape};

/// Every layer's keys and values.
pub struct Pages {
    layers: Vec<LayerPages>,
    pub shape: KvShape,
    device: Device,
}

/// Each `(blocks, BLOCK_TOKENS, kv_heads, head_dim)`.
struct LayerPages {
    keys: Tensor,
    values: Tensor,
}

impl Pages {
    /// The most blocks that a cache can have, because candle's CUDA kernels index in 32 bits.
    pub fn max_blocks(kv_heads: usize, head_dim: usize) -> usize {
        i32::MAX as usize / (BLOCK_TOKENS * kv_heads * head_dim)
    }

    /// `dtype` is that of the activations. In f32 on a CPU, memory is taken only as blocks fill.
    pub fn new(shape: KvShape, dtype: DType, device: &Device) -> Result<Self> {
        let KvShape { layers, blocks, kv_heads, head_dim, kind } = shape;
        let most = Self::max_blocks(kv_heads, head_dim);
        ensure!(blocks <= most, "the KV cache can hold at most {} tokens", most * BLOCK_TOKENS);
        let zeros = || Tensor::zeros((blocks, BLOCK_TOKENS, kv_heads, head_dim), dtype, device);
        let layer = |_| {
            let keys = zeros()?;
            // A clone shares its storage.
            Ok(LayerPages { values: if kind == KvKind::Latent { keys.clone() } else { zeros()? }, keys })
        };
        let layers = (0..layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { layers, shape, device: device.clone() })
    }

    pub fn copy(&self, source: u32, target: u32) -> Result<()> {
        let source = Tensor::new(&[source], &self.device)?;
        for pages in self.layers.iter().flat_map(|layer| [&layer.keys, &layer.values]) {
            pages.slice_set(&pages.index_select(&source, 0)?, 0, target as usize)?;
        }
        Ok(())
    }

    /// Works out, once, what all layers of a step share.
    pub fn step(&self, sequences: &[Sequence]) -> Result<PagedStep<'_>> {
        let varlen = Varlen::new(sequences);
        Ok(PagedStep {
            pages: self,
            writes: Writes::new(sequences, self.shape.kv_heads * self.shape.head_dim, &self.device)?,
            #[cfg(feature = "flash-attn")]
            flash: flash::Flash::new(&varlen, &self.layers[0].keys)?,
            plain: HashMap::new(),
            varlen,
        })
    }
}

/// One step's use of the [`Pages`].
pub struct PagedStep<'a> {
    pub pages: &'a Pages,
    varlen: Varlen,
    writes: Writes,
    #[cfg(feature = "flash-attn")]
    flash: Option<flash::Flash>,
    /// By window, of which a model has one or two.
    plain: HashMap<Option<usize>, Plain>,
}

impl PagedStep<'_> {
    /// Stores the step's `keys` and `values`, each `(tokens, kv_heads, head_dim)`.
    pub fn write(&self, layer: usize, keys: &Tensor, values: Option<&Tensor>) -> Result<()> {
        let pages = &self.pages.layers[layer];
        self.writes.apply(&pages.keys, keys)?;
        values.map_or(Ok(()), |values| self.writes.apply(&pages.values, values))
    }

    /// Causal attention of `(tokens, heads, head_dim)` over what is stored, in the same shape.
    /// `heads` is a multiple of `kv_heads`. `window` counts a token's own position.
    pub fn attend_stored(
        &mut self,
        layer: usize,
        queries: &Tensor,
        scale: f32,
        window: Option<usize>,
        sinks: Option<&Tensor>,
    ) -> Result<Tensor> {
        let pages = &self.pages.layers[layer];
        let window_left = varlen::window_left(window);
        #[cfg(feature = "flash-attn")]
        if let (Some(flash), None) = (&self.flash, sinks) {
            return flash.attend(queries, pages, scale, window_left);
        }
        let plain = match self.plain.entry(window_left) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let heads = queries.dim(1)?;
                entry.insert(Plain::new(&self.varlen, window_left, heads, &pages.keys, MAX_TILE_VALUES)?)
            }
        };
        plain.attend(queries, pages, scale, sinks)
    }
}
