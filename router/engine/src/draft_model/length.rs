//! Decides how far a draft goes, from how often the model is right and from what the two models' passes cost.

/// A new stream is taken to have shown 2 hits in 3 tries, as the model itself expected.
const PRIOR_HITS: f64 = 2.0;
const PRIOR_TRIES: f64 = 3.0;
/// How much of the evidence is left after a step. It fades without drafts too, so they are tried again.
const MEMORY: f64 = 0.97;
/// Reading the weights hides part of the arithmetic, so a draft token costs this share of a prompt's.
const UNHIDDEN_SHARE: f64 = 0.6;

/// A draft token, and the probability that the draft model gave it.
#[derive(Clone, Copy)]
pub struct Guess {
    pub id: u32,
    pub confidence: f64,
}

/// How often a draft token is right, when those before it are.
#[derive(Clone, Copy, Default)]
pub struct HitRate {
    hits: f64,
    tries: f64,
    /// The sum of the tries' confidences.
    expected: f64,
}

impl HitRate {
    /// Holds a draft, which may be empty, against the tokens that came.
    pub fn observe(&mut self, draft: &[Guess], came: &[u32]) {
        let Self { hits, tries, expected } = self;
        (*hits, *tries, *expected) = (*hits * MEMORY, *tries * MEMORY, *expected * MEMORY);
        for (guess, &id) in draft.iter().zip(came) {
            (*tries, *expected) = (*tries + 1.0, *expected + guess.confidence);
            if guess.id != id {
                break;
            }
            *hits += 1.0;
        }
    }

    /// For a token that is yet to be drafted.
    pub fn get(self) -> f64 {
        (self.hits + PRIOR_HITS) / (self.tries + PRIOR_TRIES)
    }

    /// For each token of a draft, the chance that it and all before it are right.
    pub fn chances(self, draft: &[Guess]) -> impl Iterator<Item = f64> {
        let trust = (self.hits + PRIOR_HITS) / (self.expected + PRIOR_HITS);
        draft.iter().scan(1.0, move |chance, guess| {
            *chance *= (guess.confidence * trust).min(1.0);
            Some(*chance)
        })
    }
}

/// The least chance of being accepted at which a token pays for its time.
#[derive(Clone, Copy, Default)]
pub struct Thresholds {
    pub to_draft: f64,
    /// Once it is drafted.
    pub to_verify: f64,
}

/// Running means, of seconds and of tokens.
#[derive(Default)]
pub struct Costs {
    pass: Option<f64>,
    /// The draft tokens that such a pass has verified.
    drafted: Option<f64>,
    draft_pass: Option<f64>,
}

fn blend(mean: &mut Option<f64>, seen: f64) {
    *mean = Some(mean.map_or(seen, |mean| mean + (seen - mean) / 4.0));
}

impl Costs {
    pub fn observe_pass(&mut self, seconds: f64, drafted: usize) {
        blend(&mut self.pass, seconds);
        blend(&mut self.drafted, drafted as f64);
    }

    pub fn observe_draft(&mut self, seconds: f64) {
        // One stall must not put an end to drafting.
        let seconds = self.draft_pass.map_or(seconds, |known| seconds.min(2.0 * known));
        blend(&mut self.draft_pass, seconds);
    }

    /// A model that seemed too slow is in time measured again.
    pub fn observe_rest(&mut self) {
        self.draft_pass = self.draft_pass.map(|seconds| seconds * 0.99);
    }

    /// Values time at the tokens that it gives with drafts of the best fixed length, if all `streams` do alike.
    /// `token_seconds` is what a prompt's token costs the served model.
    pub fn thresholds(&self, hit_rate: f64, most: usize, streams: usize, token_seconds: f64) -> Thresholds {
        let Some((pass, drafted)) = self.pass.zip(self.drafted) else {
            return Thresholds { to_draft: 1.0, to_verify: 1.0 };
        };
        let plain = (pass - drafted * UNHIDDEN_SHARE * token_seconds).max(pass / (1.0 + drafted));
        let verifying = streams as f64 * UNHIDDEN_SHARE * token_seconds;
        let each = self.draft_pass.unwrap_or(0.0) + verifying;
        let tokens = |length: i32| (0..=length).map(|nth| hit_rate.powi(nth)).sum::<f64>();
        let rates = (0..=most as i32).map(|length| tokens(length) / (plain + f64::from(length) * each));
        let best = rates.fold(0.0, f64::max);
        Thresholds { to_draft: best * each, to_verify: best * verifying }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_length_follows_the_hit_rate_and_the_load() {
        let length = |costs: &Costs, rate: f64, streams| {
            let least = costs.thresholds(rate, 7, streams, 0.02).to_draft;
            (1..=7).take_while(|&nth| rate.powi(nth) > least).count()
        };
        let mut costs = Costs::default();
        assert_eq!(length(&costs, 0.9, 1), 0);
        costs.observe_pass(0.1, 0);
        costs.observe_draft(0.01);
        assert_eq!([0.1, 0.4, 0.7, 0.99].map(|rate| length(&costs, rate, 1)), [0, 1, 3, 7]);
        assert_eq!([2, 4, 8].map(|streams| length(&costs, 0.7, streams)), [2, 1, 0]);
    }

    #[test]
    fn misses_lower_the_hit_rate_until_they_are_forgotten() {
        let (mut rate, draft) = (HitRate::default(), [Guess { id: 1, confidence: 0.9 }]);
        (0..20).for_each(|_| rate.observe(&draft, &[3]));
        assert!(rate.get() < 0.15 && rate.chances(&draft).sum::<f64>() < 0.15);
        (0..200).for_each(|_| rate.observe(&[], &[3]));
        assert!(rate.get() > 0.6);
    }
}
