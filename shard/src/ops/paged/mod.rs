//! The KV cache as candle tensors, and the portable attention over it, on any device.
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

use anyhow::{Result, ensure};
use candle_core::{DType, Device, Tensor};
use tengen_proto::BLOCK_TOKENS;

use self::plain::{MAX_TILE_VALUES, Plain};
use self::varlen::Varlen;
pub use self::varlen::slot;
use self::write::Scatters;
use super::{Attention, KvKind, KvShape, Sequence};

/// Every layer's keys and values.
pub struct Pages {
    pub layers: Vec<LayerPages>,
    pub shape: KvShape,
    /// Whether flash attention may be called, and takes pages of this type and size.
    pub flash: bool,
    device: Device,
}

/// Each `(blocks, BLOCK_TOKENS, kv_heads, head_dim)`.
pub struct LayerPages {
    pub keys: Tensor,
    pub values: Tensor,
    /// Where those are bytes, the steps of the keys and of the values: `f32`, one for each head of a token.
    /// A byte stands for `(byte - 128) * step`.
    pub steps: Option<[Tensor; 2]>,
}

/// The byte that stands for zero.
const ZERO_BYTE: f64 = 128.0;

impl Pages {
    /// The most blocks that a cache can have, because candle's CUDA kernels index in 32 bits.
    pub fn max_blocks(kv_heads: usize, head_dim: usize) -> usize {
        i32::MAX as usize / (BLOCK_TOKENS * kv_heads * head_dim)
    }

    /// `dtype` is that of the activations, or `U8`. In f32 on a CPU, memory is taken only as blocks fill.
    pub fn new(shape: KvShape, dtype: DType, device: &Device, flash: bool) -> Result<Self> {
        let KvShape { layers, blocks, kv_heads, head_dim, kind, .. } = shape;
        let most = Self::max_blocks(kv_heads, head_dim);
        ensure!(blocks <= most, "the KV cache can hold at most {} tokens", most * BLOCK_TOKENS);
        let pair = |width, dtype| -> Result<[Tensor; 2]> {
            let zeros = || Tensor::zeros((blocks, BLOCK_TOKENS, kv_heads, width), dtype, device);
            let keys = zeros()?;
            // A clone shares its storage.
            Ok([keys.clone(), if kind == KvKind::Latent { keys } else { zeros()? }])
        };
        let layer = |_| {
            let [keys, values] = pair(head_dim, dtype)?;
            Ok(LayerPages {
                keys,
                values,
                steps: (dtype == DType::U8).then(|| pair(1, DType::F32)).transpose()?,
            })
        };
        let layers = (0..layers).map(layer).collect::<Result<_>>()?;
        let flash = flash && dtype.size_in_bytes() == 2 && head_dim.is_multiple_of(8) && head_dim <= 512;
        Ok(Self { layers, shape, flash, device: device.clone() })
    }

    pub fn copy(&self, source: u32, target: u32) -> Result<()> {
        let source = Tensor::new(&[source], &self.device)?;
        for pages in self
            .layers
            .iter()
            .flat_map(|layer| [&layer.keys, &layer.values].into_iter().chain(layer.steps.iter().flatten()))
        {
            pages.slice_set(&pages.index_select(&source, 0)?, 0, target as usize)?;
        }
        Ok(())
    }

    pub fn writes(&self, sequences: &[Sequence]) -> Result<Writes<'_>> {
        let KvShape { kv_heads, head_dim, .. } = self.shape;
        let scatters = |width| Scatters::new(sequences, width, &self.device);
        let steps = self.layers[0].steps.as_ref().map(|_| scatters(kv_heads)).transpose()?;
        Ok(Writes { pages: self, scatters: scatters(kv_heads * head_dim)?, steps })
    }

    /// Whether flash attention takes these sequences in one call. It has one kind of mask for all of them, and
    /// places a window by the end of the keys.
    pub fn flash_takes(&self, sequences: &[Sequence]) -> bool {
        let causal = sequences.iter().filter(|sequence| sequence.reach == 0).count();
        self.flash && (causal == sequences.len() || causal == 0 && self.shape.window.is_none())
    }

    pub fn reads(&self, sequences: &[Sequence]) -> Result<Reads<'_>> {
        let varlen = Varlen::new(sequences);
        Ok(Reads {
            pages: self,
            #[cfg(feature = "flash-attn")]
            flash: (self.device.is_cuda() && self.flash_takes(sequences))
                .then(|| flash::Flash::new(&varlen, &self.device))
                .transpose()?,
            plain: None,
            varlen,
        })
    }
}

/// Where one step's tokens go in the [`Pages`].
pub struct Writes<'a> {
    pages: &'a Pages,
    scatters: Scatters,
    steps: Option<Scatters>,
}

impl Writes<'_> {
    /// Stores the step's `keys` and `values`, each `(tokens, kv_heads, head_dim)`.
    pub fn write(&self, layer: usize, keys: &Tensor, values: Option<&Tensor>) -> Result<()> {
        let pages = &self.pages.layers[layer];
        let parts = [(&pages.keys, keys)].into_iter().chain(values.map(|values| (&pages.values, values)));
        for (nth, (target, x)) in parts.enumerate() {
            let Some((scatters, steps)) = self.steps.as_ref().zip(pages.steps.as_ref()) else {
                self.scatters.apply(target, x)?;
                continue;
            };
            let x = x.to_dtype(DType::F32)?;
            let step = (x.abs()?.max_keepdim(2)? / f64::from(i8::MAX))?.maximum(f32::MIN_POSITIVE)?;
            self.scatters
                .apply(target, &(x.broadcast_div(&step)?.round()? + ZERO_BYTE)?.to_dtype(DType::U8)?)?;
            scatters.apply(&steps[nth], &step)?;
        }
        Ok(())
    }
}

/// What one step's tokens see of the [`Pages`].
pub struct Reads<'a> {
    pages: &'a Pages,
    varlen: Varlen,
    #[cfg(feature = "flash-attn")]
    flash: Option<flash::Flash>,
    plain: Option<Plain>,
}

impl Reads<'_> {
    /// Attention of `(tokens, heads, head_dim)` over what is stored, in the same shape.
    pub fn attend(&mut self, layer: usize, queries: &Tensor, attention: &Attention) -> Result<Tensor> {
        let (pages, KvShape { heads, window, .. }) = (&self.pages.layers[layer], self.pages.shape);
        let window_left = varlen::window_left(window);
        #[cfg(feature = "flash-attn")]
        if let (Some(flash), true) = (&self.flash, attention.suits_flash()) {
            return flash.attend(queries, pages, attention, window_left);
        }
        let plain = match &mut self.plain {
            Some(plain) => plain,
            none => none.insert(Plain::new(&self.varlen, window_left, heads, &pages.keys, MAX_TILE_VALUES)?),
        };
        plain.attend(queries, pages, attention)
    }
}
