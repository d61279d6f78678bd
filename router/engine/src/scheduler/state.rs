//! Where a sequence stands between its arrival and its end.

use tengen_proto::SlotId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Waits for an earlier sibling to compute the prompt.
    Following,
    /// Waits for a slot, since its arrival or a preemption.
    Waiting(Tail),
    /// Has a slot. Its first row will send the shards its sampling state.
    Admitted(SlotId, Tail),
    Running(SlotId),
    /// Sits out steps until its grammar's mask is ready.
    Masking(SlotId),
    /// Its reader has fallen behind, and it keeps its slot until another sequence needs it.
    Paused(SlotId),
    /// Paused, without a slot.
    Suspended(Tail),
}

/// Whether a sequence's last block is shared with a sibling, and so must be copied on write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Tail {
    Own,
    Borrowed,
}

impl State {
    pub fn slot(self) -> Option<SlotId> {
        match self {
            Self::Admitted(slot, _) | Self::Running(slot) | Self::Masking(slot) | Self::Paused(slot) => {
                Some(slot)
            }
            Self::Following | Self::Waiting(_) | Self::Suspended(_) => None,
        }
    }

    pub fn is_paused(self) -> bool {
        matches!(self, Self::Paused(_) | Self::Suspended(_))
    }

    pub fn tail(self) -> Tail {
        match self {
            Self::Waiting(tail) | Self::Admitted(_, tail) | Self::Suspended(tail) => tail,
            _ => Tail::Own,
        }
    }

    /// Makes the tail the sequence's own, and returns what it was.
    pub fn own_tail(&mut self) -> Tail {
        match self {
            Self::Waiting(tail) | Self::Admitted(_, tail) | Self::Suspended(tail) => {
                std::mem::replace(tail, Tail::Own)
            }
            _ => Tail::Own,
        }
    }
}
