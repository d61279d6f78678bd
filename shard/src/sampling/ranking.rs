//! Finds the largest of a vocabulary's values without sorting them all.

use tengen_kernels::logits::scan_at_least;
use tengen_proto::Candidate;

/// The lowest id whose value is `max`.
pub fn first_at(values: &[f32], max: f32) -> u32 {
    let mut first = 0;
    scan_at_least(values, max, |id, _| {
        first = id as u32;
        f32::INFINITY
    });
    first
}

/// Up to `count` ids with their values, none below `floor`: largest first, and lowest id first in a tie.
pub fn largest(values: &[f32], count: usize, mut floor: f32) -> Vec<(u32, f32)> {
    let order = |a: &(u32, f32), b: &(u32, f32)| b.1.total_cmp(&a.1).then(a.0.cmp(&b.0));
    let mut kept = Vec::new();
    if count > 0 {
        scan_at_least(values, floor, |id, value| {
            kept.push((id as u32, value));
            if kept.len() == count.saturating_mul(2) {
                floor = kept.select_nth_unstable_by(count - 1, order).1.1;
                kept.truncate(count);
            }
            floor
        });
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}

pub fn candidates(values: &[f32], count: usize, floor: f32, logprob: impl Fn(f32) -> f32) -> Vec<Candidate> {
    let candidate = |(id, value)| Candidate { id, logprob: logprob(value) };
    largest(values, count, floor).into_iter().map(candidate).collect()
}
