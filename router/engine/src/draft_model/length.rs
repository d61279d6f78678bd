//! Chooses a draft's length from how often the model is right, and from what the two models' passes cost.

/// What a new stream is taken to have shown: 2 hits in 3 tries.
const PRIOR: (f64, f64) = (2.0, 3.0);
/// How much of the evidence is left after a step. It fades without drafts too, so they are tried again.
const MEMORY: f64 = 0.97;
/// Reading the weights hides part of the arithmetic, so a draft token costs this share of a prompt's.
const UNHIDDEN_SHARE: f64 = 0.6;

/// How often a draft token is right, when those before it are.
#[derive(Clone, Copy, Default)]
pub struct HitRate {
    hits: f64,
    tries: f64,
}

impl HitRate {
    /// Holds a draft, which may be empty, against the tokens that came.
    pub fn observe(&mut self, draft: &[u32], came: &[u32]) {
        let hits = draft.iter().zip(came).take_while(|(drafted, came)| drafted == came).count();
        let tries = (hits + 1).min(draft.len()).min(came.len());
        (self.hits, self.tries) = (self.hits * MEMORY + hits as f64, self.tries * MEMORY + tries as f64);
    }

    pub fn get(self) -> f64 {
        (self.hits + PRIOR.0) / (self.tries + PRIOR.1)
    }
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

    /// The length that gives most tokens a second, if all `streams` do alike. `token_seconds` is what a prompt's
    /// token costs the served model.
    pub fn best_length(&self, hit_rate: f64, most: usize, streams: usize, token_seconds: f64) -> usize {
        let Some((pass, drafted)) = self.pass.zip(self.drafted) else { return 0 };
        let verifying = UNHIDDEN_SHARE * token_seconds;
        let plain = (pass - drafted * verifying).max(pass / (1.0 + drafted));
        let each = self.draft_pass.unwrap_or(0.0) + streams as f64 * verifying;
        // A further token pays while its chance is worth more than its time.
        let (mut tokens, mut chance) = (1.0, hit_rate);
        for length in 0..most {
            if chance * (plain + length as f64 * each) <= tokens * each {
                return length;
            }
            (tokens, chance) = (tokens + chance, chance * hit_rate);
        }
        most
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_length_follows_the_hit_rate_and_the_load() {
        let mut costs = Costs::default();
        assert_eq!(costs.best_length(0.9, 7, 1, 0.02), 0);
        costs.observe_pass(0.1, 0);
        costs.observe_draft(0.01);
        assert_eq!([0.1, 0.4, 0.7, 0.99].map(|rate| costs.best_length(rate, 7, 1, 0.02)), [0, 1, 3, 7]);
        assert_eq!([2, 4, 8].map(|streams| costs.best_length(0.7, 7, streams, 0.02)), [2, 1, 0]);
    }

    #[test]
    fn misses_lower_the_hit_rate_until_they_are_forgotten() {
        let mut rate = HitRate::default();
        (0..20).for_each(|_| rate.observe(&[1, 2], &[3]));
        assert!(rate.get() < 0.15);
        (0..200).for_each(|_| rate.observe(&[], &[3]));
        assert!(rate.get() > 0.6);
    }
}
