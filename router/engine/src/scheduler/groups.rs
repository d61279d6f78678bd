//! What a model keeps besides blocks for every position, and how much room the shards have for it.

use tengen_proto::{BLOCK_TOKENS, CacheKind, InfoResponse, WarmupResponse};

/// A row of a model with a window may be this long, or as long as the window.
const MIN_WINDOW_ROW: usize = 512;

/// The default describes a model whose layers all have full attention.
#[derive(Clone, Copy, Debug, Default)]
pub struct Groups {
    /// How many positions a token sees in the window layers; 0 if there are none.
    pub window: usize,
    pub window_blocks: usize,
    /// Recurrent states for running sequences; 0 if no layer is recurrent.
    pub states: usize,
    /// Further states.
    pub snapshots: usize,
    /// The bytes of a full block, a window block and a state.
    pub unit_bytes: [usize; 3],
}

/// A pool of blocks that sequences compete for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Pool {
    Full,
    Window,
}

impl Groups {
    /// `room` is what every rank has.
    pub fn new(info: &InfoResponse, room: &WarmupResponse) -> Result<Self, String> {
        let mut groups = Self::default();
        for group in &info.cache_groups {
            let kind = CacheKind::try_from(group.kind)
                .map_err(|_| "the shards keep a kind of state that this router does not know")?;
            groups.unit_bytes[kind as usize] = group.unit_bytes as usize;
            let fits = match kind {
                CacheKind::Full => true,
                CacheKind::Window => {
                    groups.window = group.window.max(1) as usize;
                    groups.window_blocks = room.window_blocks as usize;
                    groups.window_blocks >= groups.window_blocks_for(1).min(room.blocks as usize)
                }
                CacheKind::Recurrent => {
                    (groups.states, groups.snapshots) = (room.states as usize, room.snapshots as usize);
                    groups.states > 0
                }
            };
            if !fits {
                return Err("the shards have no room for the state of one sequence".into());
            }
        }
        Ok(groups)
    }

    pub fn has_window(&self) -> bool {
        self.window > 0
    }

    pub fn is_recurrent(&self) -> bool {
        self.states > 0
    }

    /// A row holds window blocks for all its tokens, so a long one would undo what the window saves.
    pub fn longest_row(&self) -> usize {
        if self.has_window() { self.window.max(MIN_WINDOW_ROW) } else { usize::MAX }
    }

    /// The most window blocks that a sequence holds during a row of this length.
    pub fn window_blocks_for(&self, row: usize) -> usize {
        self.window.saturating_sub(1).div_ceil(BLOCK_TOKENS) + (row + BLOCK_TOKENS - 1).div_ceil(BLOCK_TOKENS)
    }
}
