//! Keeps account of the draft model's cache, and plans its passes. Does no I/O.
//!
//! A *seat* is a slot with the blocks of one sequence. It counts only tokens that the served model has
//! confirmed, so a draft leaves nothing to take back. A recurrent state drafts on a copy.

use tengen_proto::{BLOCK_TOKENS, BlockCopy, Forward, Logprobs, Row, RowOutput, first_window_block};

use super::length::{Guess, HitRate, Thresholds};
use crate::scheduler::{SequenceId, Wish};

/// Reading this many tokens costs about what drafts save on one token of the answer.
const READ_FOR_EACH_TOKEN_LEFT: usize = 8;

#[derive(Clone, Copy)]
pub struct Shape {
    pub seats: u32,
    /// A block has the same id in the window group.
    pub blocks: u32,
    pub longest: usize,
    pub vocab_size: u32,
    pub window: Option<usize>,
    pub is_recurrent: bool,
    /// Whether a sequence may go on from another's seat.
    pub reuses_prefixes: bool,
}

#[derive(Clone, Default)]
struct Seat {
    owner: Option<SequenceId>,
    salt: [u8; 32],
    /// Those that are in the cache.
    tokens: Vec<u32>,
    blocks: Vec<u32>,
    /// The latest draft, and how long its sequence was then.
    draft: Vec<Guess>,
    drafted_at: usize,
    /// What ends that draft.
    most: usize,
    thresholds: Thresholds,
    hit_rate: HitRate,
    last_round: u64,
}

impl Seat {
    /// Whether one more draft token would pay.
    fn goes_on(&self) -> bool {
        let chance = self.hit_rate.chances(&self.draft).last().unwrap_or(1.0) * self.hit_rate.get();
        self.draft.len() < self.most && chance >= self.thresholds.to_draft
    }
}

pub struct Seats {
    shape: Shape,
    seats: Vec<Seat>,
    free_blocks: Vec<u32>,
    round: u64,
}

impl Seats {
    pub fn new(shape: Shape) -> Self {
        let (seats, free_blocks) =
            (vec![Seat::default(); shape.seats as usize], (0..shape.blocks).rev().collect());
        Self { shape, seats, free_blocks, round: 0 }
    }

    /// The pass that reads up to `budget` confirmed tokens, and gives each draft's first. `thresholds` takes a hit
    /// rate, and the longest that a draft may be.
    pub fn first_pass(
        &mut self,
        wishes: &[Wish],
        mut budget: usize,
        thresholds: impl Fn(f64, usize) -> Thresholds,
    ) -> Forward {
        self.round += 1;
        for seat in self.seats.iter_mut().filter(|seat| wishes.iter().any(|wish| seat.owner == Some(wish.id)))
        {
            seat.last_round = self.round;
        }
        let mut pass = Forward::default();
        for wish in wishes {
            let Some(slot) = self.seat(wish) else { continue };
            let (seat, total) = (&mut self.seats[slot], wish.tokens.len());
            seat.hit_rate.observe(&seat.draft, &wish.tokens[seat.drafted_at..]);
            (seat.draft, seat.drafted_at) = (Vec::new(), total);
            seat.most = wish.most.min(self.shape.longest.saturating_sub(total));
            seat.thresholds = thresholds(seat.hit_rate.get(), seat.most);
            let (start, end) = (seat.tokens.len(), total.min(seat.tokens.len() + budget));
            let unread = &wish.tokens[start..end];
            let (pays, most) =
                (seat.goes_on() && total - start <= READ_FOR_EACH_TOKEN_LEFT * wish.tokens_left, seat.most);
            let is_readable = !unread.is_empty() && unread.iter().all(|&id| id < self.shape.vocab_size);
            if !(pays && is_readable && self.reserve(slot, total + most - 1)) {
                continue;
            }
            budget -= unread.len();
            self.seats[slot].tokens.extend(unread);
            let admission = (end == total).then(|| self.admission(wish));
            pass.rows.push(Row {
                samples: u32::from(end == total),
                admission,
                ..self.row(slot, start, unread.to_vec())
            });
        }
        pass
    }

    /// Takes in the answer to a pass, and gives the next for the drafts that go on. A row that failed ends its draft.
    pub fn next_pass(&mut self, last: &Forward, outputs: &[RowOutput]) -> Forward {
        let mut pass = Forward::default();
        for (row, output) in last.rows.iter().zip(outputs) {
            let (seat, Some(token)) = (&mut self.seats[row.slot as usize], output.tokens.first()) else {
                continue;
            };
            seat.draft.push(Guess { id: token.id, confidence: f64::from(token.logprob).exp() });
            if !seat.goes_on() {
                continue;
            }
            let (position, spare) = (seat.drafted_at + seat.draft.len() - 1, self.shape.seats + row.slot);
            if self.shape.is_recurrent && row.state != spare {
                pass.state_copies.push(BlockCopy { source: row.state, target: spare });
            }
            pass.rows.push(Row {
                samples: 1,
                state: spare,
                ..self.row(row.slot as usize, position, vec![token.id])
            });
        }
        pass
    }

    /// As much of a sequence's draft as is worth verifying.
    pub fn draft(&self, wish: &Wish) -> Vec<u32> {
        let Some(seat) = self.seats.iter().find(|seat| seat.owner == Some(wish.id)) else {
            return Vec::new();
        };
        let chances =
            seat.hit_rate.chances(&seat.draft).take_while(|chance| *chance >= seat.thresholds.to_verify);
        seat.draft.iter().zip(chances).map(|(guess, _)| guess.id).collect()
    }

    /// The sequence's own seat, or one that it mostly continues, or the one that has been idle longest.
    fn seat(&mut self, wish: &Wish) -> Option<usize> {
        if let Some(own) = self.seats.iter().position(|seat| seat.owner == Some(wish.id)) {
            return Some(own);
        }
        let reusable = |seat: &Seat| {
            let known = seat.tokens.iter().zip(&wish.tokens[..wish.tokens.len() - 1]);
            let common = known.take_while(|(theirs, ours)| theirs == ours).count();
            let least = if self.shape.is_recurrent { seat.tokens.len() } else { seat.tokens.len() / 2 };
            if self.shape.reuses_prefixes && seat.salt == wish.salt && common >= least { common } else { 0 }
        };
        let idle = self.seats.iter().enumerate().filter(|(_, seat)| seat.last_round < self.round);
        let (kept, _, slot) =
            idle.map(|(slot, seat)| (reusable(seat), self.round - seat.last_round, slot)).max()?;
        self.shorten(slot, kept);
        let seat = &mut self.seats[slot];
        (seat.owner, seat.salt, seat.last_round) = (Some(wish.id), wish.salt, self.round);
        (seat.draft, seat.drafted_at, seat.hit_rate) = Default::default();
        Some(slot)
    }

    fn shorten(&mut self, slot: usize, tokens: usize) {
        let seat = &mut self.seats[slot];
        seat.tokens.truncate(tokens);
        self.free_blocks.extend(seat.blocks.drain(tokens.div_ceil(BLOCK_TOKENS)..).rev());
    }

    /// Finds blocks for so many tokens, if need be by emptying idle seats.
    fn reserve(&mut self, slot: usize, tokens: usize) -> bool {
        let short = tokens.div_ceil(BLOCK_TOKENS).saturating_sub(self.seats[slot].blocks.len());
        while self.free_blocks.len() < short {
            let holders = self.seats.iter().enumerate().filter(|(_, seat)| !seat.blocks.is_empty());
            match holders.min_by_key(|(_, seat)| seat.last_round) {
                Some((idle, seat)) if seat.last_round < self.round => self.shorten(idle, 0),
                _ => return false,
            }
        }
        self.seats[slot].blocks.extend(self.free_blocks.drain(self.free_blocks.len() - short..).rev());
        true
    }

    fn row(&self, slot: usize, start: usize, token_ids: Vec<u32>) -> Row {
        let blocks = &self.seats[slot].blocks[..(start + token_ids.len()).div_ceil(BLOCK_TOKENS)];
        let in_window = self.shape.window.map(|window| blocks[first_window_block(start, window)..].to_vec());
        Row {
            slot: slot as u32,
            state: slot as u32,
            start: start as u32,
            token_ids,
            blocks: blocks.to_vec(),
            window_blocks: in_window.unwrap_or_default(),
            ..Row::default()
        }
    }

    /// With the same seed and settings, the two models draw alike as far as their distributions agree. Each
    /// draft is an admission, since the shard counts the last one's tokens in its penalties.
    fn admission(&self, wish: &Wish) -> tengen_proto::Admission {
        let mut admission = wish.admission.clone();
        if let Some(sampling) = &mut admission.sampling {
            (sampling.logprobs, sampling.top_logprobs) = (Logprobs::Model.into(), 0);
            sampling.logit_bias.retain(|bias| bias.token_id < self.shape.vocab_size);
        }
        admission
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHAPE: Shape = Shape {
        seats: 2,
        blocks: 8,
        longest: 256,
        vocab_size: 1000,
        window: None,
        is_recurrent: false,
        reuses_prefixes: true,
    };

    fn wish(id: u64, tokens: impl Iterator<Item = u32>) -> Wish {
        let (tokens, admission) = (Vec::from_iter(tokens).into(), Default::default());
        Wish { id: SequenceId(id), tokens, admission, salt: [0; 32], most: 3, tokens_left: 100 }
    }

    /// The start, length and samples of each row of the first pass, and the number of passes.
    fn plan(seats: &mut Seats, wishes: &[Wish]) -> (Vec<[usize; 3]>, usize) {
        let mut pass = seats.first_pass(wishes, 64, |_, _| Thresholds::default());
        let rows =
            pass.rows.iter().map(|row| [row.start as usize, row.token_ids.len(), row.samples as usize]);
        let (rows, mut passes) = (rows.collect(), 0);
        while !pass.rows.is_empty() {
            (pass, passes) = (seats.next_pass(&pass, &answer(&pass, 0.0)), passes + 1);
        }
        (rows, passes)
    }

    fn answer(pass: &Forward, logprob: f32) -> Vec<RowOutput> {
        let token = tengen_proto::Token { logprob, ..Default::default() };
        let output =
            |row: &Row| RowOutput { tokens: vec![token.clone(); row.samples as usize], ..Default::default() };
        pass.rows.iter().map(output).collect()
    }

    #[test]
    fn a_draft_ends_where_the_model_is_unsure() {
        for (confidence, rows, length) in [(0.9_f32, 1, 1), (0.3, 0, 1), (0.1, 0, 0)] {
            let (mut seats, wishes) = (Seats::new(SHAPE), [wish(0, 0..10)]);
            let pass = seats.first_pass(&wishes, 64, |_, _| Thresholds { to_draft: 0.4, to_verify: 0.2 });
            assert_eq!(seats.next_pass(&pass, &answer(&pass, confidence.ln())).rows.len(), rows);
            assert_eq!(seats.draft(&wishes[0]).len(), length);
        }
    }

    #[test]
    fn a_long_sequence_is_read_in_pieces_before_its_first_draft() {
        let seats = &mut Seats::new(SHAPE);
        assert_eq!(plan(seats, &[wish(0, 0..100)]), (vec![[0, 64, 0]], 1));
        assert_eq!(plan(seats, &[wish(0, 0..101)]), (vec![[64, 37, 1]], 3));
        assert_eq!(plan(seats, &[wish(0, 0..104)]), (vec![[101, 3, 1]], 3));
    }

    #[test]
    fn a_later_turn_goes_on_from_a_seat_with_its_salt() {
        let start = |shape, tokens: [u32; 2], salt| {
            let seats = &mut Seats::new(shape);
            plan(seats, &[wish(0, 0..50)]);
            plan(seats, &[Wish { salt: [salt; 32], ..wish(1, (0..tokens[0]).chain(900..tokens[1])) }]).0[0][0]
        };
        let recurrent = Shape { is_recurrent: true, ..SHAPE };
        assert_eq!(
            [start(SHAPE, [40, 910], 0), start(SHAPE, [40, 910], 1), start(SHAPE, [5, 910], 0)],
            [40, 0, 0]
        );
        assert_eq!([start(recurrent, [40, 910], 0), start(recurrent, [50, 910], 0)], [0, 50]);
    }

    #[test]
    fn only_idle_seats_give_up_their_blocks() {
        let seats = &mut Seats::new(SHAPE);
        plan(seats, &[wish(0, 0..200)]);
        assert_eq!(plan(seats, &[wish(1, 300..360), wish(0, 0..201)]).0, [[64, 64, 0]]);
        assert_eq!(plan(seats, &[wish(1, 300..361)]).0, [[0, 61, 1]]);
    }

    #[test]
    fn a_sequence_that_it_cannot_or_need_not_read_gets_no_pass() {
        for wish in [wish(0, 0..256), wish(0, 990..1010), Wish { tokens_left: 4, ..wish(0, 0..40) }] {
            assert_eq!(plan(&mut Seats::new(SHAPE), &[wish]).1, 0);
        }
    }
}
