//! Sorts a rank's layers by the state that they keep, from the config alone.

use tengen_proto::{BLOCK_TOKENS, CacheGroup, CacheKind};

use crate::config::{Config, ImageAttention, MixerConfig, RecurrentConfig};
use crate::ops::{KvKind, KvShape, ScanShape, StateShape};
use crate::split::{Heads, Split};

#[derive(Default)]
pub struct Layout {
    /// A pool is the layers whose keys and values have one shape. Each is given for one block.
    pub pools: Vec<KvShape>,
    pub states: Option<StateShape>,
    /// The window of the layers that give blocks back.
    pub window: Option<usize>,
    /// One for each layer.
    pub places: Vec<Place>,
}

/// Where a layer's state is.
#[derive(Clone, Copy, Default)]
pub struct Place {
    /// Recurrent layers have no use for this.
    pub pool: usize,
    /// Counted within the pool, or among the recurrent layers.
    pub layer: usize,
}

/// The bytes of one block or state of each cache group, or 0 if the model has no such layers.
#[derive(Clone, Copy, Default)]
pub struct Units {
    pub block: u64,
    pub window_block: u64,
    pub state: u64,
}

impl Layout {
    pub fn new(config: &Config, split: Split) -> Self {
        let mut layout = Self::default();
        for layer in &config.layers {
            let place = match layer.mixer {
                MixerConfig::Attention(attention) => match attention.shared_with {
                    Some(source) => layout.places[source],
                    None => {
                        // A window that never slides is left out, unless it decides how images attend.
                        let marks_layers = config.image_attention == ImageAttention::WindowLayers;
                        let window =
                            attention.window.filter(|window| marks_layers || *window < config.context_length);
                        layout.window = layout.window.or(window);
                        let heads = split.heads(attention.heads, attention.kv_heads);
                        let kind = KvKind::for_scale(attention.scale, attention.head_dim);
                        layout.add_paged(heads, attention.head_dim, window, kind)
                    }
                },
                MixerConfig::Latent(latent) => {
                    let head_dim = latent.rotated_dim + latent.kv_rank;
                    layout.add_paged(split.heads(latent.heads, 1), head_dim, None, KvKind::Latent)
                }
                MixerConfig::Recurrent(recurrent) => {
                    let states = layout.states.get_or_insert(state_shape(recurrent, split));
                    states.layers += 1;
                    Place { pool: 0, layer: states.layers - 1 }
                }
            };
            layout.places.push(place);
        }
        layout
    }

    fn add_paged(&mut self, heads: Heads, head_dim: usize, window: Option<usize>, kind: KvKind) -> Place {
        let (heads, kv_heads) = (heads.query.len(), heads.kv.len());
        let with = |layers| KvShape { layers, blocks: 1, heads, kv_heads, head_dim, window, kind };
        let known = self.pools.iter().position(|pool| *pool == with(pool.layers));
        let pool = known.unwrap_or(self.pools.len());
        self.pools.extend(known.is_none().then(|| with(0)));
        self.pools[pool].layers += 1;
        Place { pool, layer: self.pools[pool].layers - 1 }
    }

    fn shapes(&self, windowed: bool) -> impl Iterator<Item = KvShape> {
        self.pools.iter().copied().filter(move |pool| pool.window.is_some() == windowed)
    }

    /// With keys and values of `element_bytes` each.
    pub fn units(&self, element_bytes: usize) -> Units {
        // Bytes come with a scale for each head.
        let head = |shape: KvShape| {
            shape.head_dim * element_bytes + if element_bytes == 1 { size_of::<f32>() } else { 0 }
        };
        let token = |shape: KvShape| {
            shape.layers * shape.kv_heads * head(shape) * if shape.kind == KvKind::Latent { 1 } else { 2 }
        };
        let block = |windowed| (self.shapes(windowed).map(token).sum::<usize>() * BLOCK_TOKENS) as u64;
        // A convolution of one tap has an empty state, but rows name one all the same.
        let state = self.states.map_or(0, |states| states.bytes().max(1));
        Units { block: block(false), window_block: block(true), state }
    }

    pub fn groups(&self, element_bytes: usize) -> Vec<CacheGroup> {
        let layers = |windowed| self.shapes(windowed).map(|shape| shape.layers).sum();
        let Units { block, window_block, state } = self.units(element_bytes);
        let groups = [
            (CacheKind::Full, layers(false), 0, block),
            (CacheKind::Window, layers(true), self.window.unwrap_or(0), window_block),
            (CacheKind::Recurrent, self.states.map_or(0, |states| states.layers), 0, state),
        ];
        let group = |(kind, layers, window, unit_bytes): (CacheKind, usize, usize, u64)| {
            (layers > 0).then_some(CacheGroup {
                kind: kind.into(),
                layers: layers as u32,
                window: window as u32,
                unit_bytes,
            })
        };
        groups.into_iter().filter_map(group).collect()
    }
}

/// This rank's part of a recurrent layer's state, for no layers yet.
fn state_shape(recurrent: RecurrentConfig, split: Split) -> StateShape {
    let scan = recurrent.scan.map(|scan| {
        let heads = split.heads(scan.shape.value_heads, scan.shape.key_heads);
        ScanShape { key_heads: heads.kv.len(), value_heads: heads.query.len(), ..scan.shape }
    });
    let channels = scan.map_or_else(|| split.share(recurrent.channels).len(), ScanShape::channels);
    StateShape { layers: 0, channels, taps: recurrent.taps, scan }
}
