//! The lanes for a request's CPU work. Requests wait only for those of about their own cost.

use tengen_lanes::{Lane, Priority};

/// What a JSON value counts for beside the body's bytes. Some templates take quadratic time in the messages.
const VALUE_WEIGHT: usize = 64;
const SIZES: [(usize, Priority); 3] =
    [(32 << 10, Priority::Normal), (512 << 10, Priority::Normal), (usize::MAX, Priority::Background)];

pub struct Workers {
    by_size: [Lane; SIZES.len()],
    pub quick_grammars: Lane,
    /// One at a time, since each may take a few hundred megabytes.
    pub slow_grammars: Lane,
}

impl Workers {
    pub fn new(count: usize) -> Self {
        Self {
            by_size: SIZES.map(|(_, priority)| Lane::new(count, priority)),
            quick_grammars: Lane::new(count, Priority::Normal),
            slow_grammars: Lane::new(1, Priority::Background),
        }
    }

    pub fn for_body(&self, bytes: usize, values: usize) -> &Lane {
        &self.by_size[SIZES.partition_point(|&(most, _)| most < bytes + values * VALUE_WEIGHT)]
    }
}
