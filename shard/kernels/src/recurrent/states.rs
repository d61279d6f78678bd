//! The memory of one layer's states, and the tokens that pass through them.

use bytemuck::cast_slice_mut;

use crate::OutOfMemory;
use crate::memory::Region;
use crate::output::SharedMut;

/// Consecutive tokens of one sequence.
#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub state: usize,
    /// Whether the sequence begins here, so that the state is cleared first.
    pub fresh: bool,
    pub len: usize,
    /// The state is left as it was after this many of the tokens.
    pub committed: usize,
}

/// States of `parts` parts each. Memory is taken as they are first written.
pub(super) struct States {
    region: Region,
    parts: usize,
    part_len: usize,
}

impl States {
    pub fn new(count: usize, parts: usize, part_len: usize) -> Result<Self, OutOfMemory> {
        let region = Region::staggered(count.saturating_mul(parts * part_len * size_of::<f32>()))?;
        Ok(Self { region, parts, part_len })
    }

    pub fn copy(&mut self, from: usize, to: usize) {
        let bytes = self.parts * self.part_len * size_of::<f32>();
        self.region.bytes_mut().copy_within(from * bytes..(from + 1) * bytes, to * bytes);
    }

    /// Runs `task(span, its first token, part, that part of its state)` for each part of each span.
    pub fn for_parts(
        &mut self,
        pool: &crate::pool::Pool,
        spans: &[Span],
        task: impl Fn(&Span, usize, usize, &mut [f32]) + Sync,
    ) {
        let mut used: Vec<_> = spans.iter().map(|span| span.state).collect();
        used.sort_unstable();
        assert!(used.windows(2).all(|pair| pair[0] != pair[1]), "two spans have one state");
        assert!(spans.iter().all(|span| span.committed <= span.len), "a span commits more than it has");
        let ends = spans.iter().scan(0, |end, span| Some(std::mem::replace(end, *end + span.len)));
        let firsts: Vec<_> = ends.collect();
        let (parts, len) = (self.parts, self.part_len);
        let values = SharedMut::new(cast_slice_mut::<_, f32>(self.region.bytes_mut()));
        pool.run(spans.len() * parts, &|index| {
            // Each thread's share of the tasks then has some of every span, long or short.
            let (nth, part) = (index % spans.len(), index / spans.len());
            let at = (spans[nth].state * parts + part) * len;
            // SAFETY: no two spans have one state, and each of its parts is one task.
            let state = unsafe { values.part(at..at + len) };
            if spans[nth].fresh {
                state.fill(0.0);
            }
            task(&spans[nth], firsts[nth], part, state);
        });
    }
}
