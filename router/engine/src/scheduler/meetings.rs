//! Lets prompts with a common beginning compute it once on a recurrent model: the one ahead leaves a
//! snapshot for the others. Who waits for whom is decided anew in each step, so no wait outlives its reason.

use std::cmp::Reverse;
use std::collections::HashMap;

use tengen_proto::BLOCK_TOKENS;

use super::Scheduler;
use super::recurrent::snapshot_border;

impl Scheduler {
    /// Returns, for each sequence that waits, the one that it waits for.
    pub(super) fn arrange_meetings(&mut self) -> HashMap<usize, usize> {
        let (mut leaders, mut waits_for) = (Vec::new(), HashMap::new());
        if !self.takes_snapshots() {
            return waits_for;
        }
        self.sequences.iter_mut().for_each(|sequence| sequence.awaited_at = None);
        let mut prompts = self.select(|s| s.is_active() && !s.is_decoding());
        prompts.sort_by_key(|&index| Reverse(self.sequences[index].computed));
        for index in prompts {
            match leaders.iter().find_map(|&leader| Some((leader, self.meeting(leader, index)?))) {
                Some((leader, border)) => {
                    let awaited_at = &mut self.sequences[leader].awaited_at;
                    *awaited_at = Some(awaited_at.map_or(border, |other| other.min(border)));
                    waits_for.insert(index, leader);
                }
                None => leaders.push(index),
            }
        }
        waits_for
    }

    /// A border that `leader` has yet to reach, and at which `follower` could resume.
    fn meeting(&mut self, leader: usize, follower: usize) -> Option<usize> {
        let [leader, follower] = self.sequences.get_disjoint_mut([leader, follower]).ok()?;
        let end = follower.reusable_blocks().end.min(leader.goal() / BLOCK_TOKENS);
        let mut blocks = leader.computed / BLOCK_TOKENS..end;
        let common = blocks.find(|&block| leader.hash(block) != follower.hash(block)).unwrap_or(end);
        Some(snapshot_border(common * BLOCK_TOKENS)).filter(|&border| border > leader.computed)
    }
}
