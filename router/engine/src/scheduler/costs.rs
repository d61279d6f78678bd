//! Learns from measured steps how much work fits in one.
//!
//! Work is counted in units: one is a token at position 0, and later tokens cost more as they have
//! more to attend to.

use std::time::Duration;

/// How long a step should take, and the prompt tokens that it gets even on a model too slow for that.
#[derive(Clone, Copy)]
pub struct Target {
    seconds: f64,
    /// On a fast machine, a step may stop here once it holds `SATURATING_UNITS`.
    min_seconds: f64,
    min_tokens: usize,
}

impl Target {
    /// For a step that yields a token to a client.
    pub const INTERACTIVE: Self = Self { seconds: 0.13, min_seconds: 0.09, min_tokens: 32 };
    /// For a step that only reads prompts. Its length delays just new requests and cancellations.
    pub const THROUGHPUT: Self = Self { seconds: 0.6, min_seconds: 0.6, min_tokens: 64 };
}

/// Enough work to use the matmul well, so that a longer step would gain little.
const SATURATING_UNITS: f64 = 96.0;

/// Beside a stream, a step takes no more tokens that are scored or recomputed: costs that others have not caused.
const RATIONED_TOKENS: usize = 128;

/// In a smaller step, reading the weights hides the cost of the tokens.
const MIN_MEASURED_TOKENS: usize = 24;

/// Seconds for one unit of work. It rises at once after a slow step, and falls gradually.
#[derive(Default)]
struct Rate(Option<f64>);

impl Rate {
    fn observe(&mut self, units: f64, elapsed: Duration) {
        let seen = elapsed.as_secs_f64().max(1e-6) / units;
        self.0 = Some(match self.0 {
            None => seen,
            Some(known) if seen < known => (known * seen).sqrt(),
            // A short step can look slow only because of its fixed costs.
            Some(known) if elapsed.as_secs_f64() < Target::INTERACTIVE.seconds / 2.0 => known,
            Some(known) => seen.min(4.0 * known),
        });
    }

    fn units_in(&self, seconds: f64) -> f64 {
        self.0.map_or(0.0, |rate| seconds / rate)
    }
}

pub struct StepCosts {
    cost: Cost,
    tokens: Rate,
    pieces: Rate,
    max_pieces: u32,
}

impl StepCosts {
    pub fn new(parameters: u64) -> Self {
        // Attention costs as much as the weights at about 4 times the hidden size, and the hidden
        // size of a transformer is close to a twentieth of the root of its parameters.
        let cost = Cost { doubles_at: (0.2 * (parameters as f64).sqrt()).max(256.0) };
        Self { cost, tokens: Rate::default(), pieces: Rate::default(), max_pieces: 1 }
    }

    pub fn units(&self, start: usize, tokens: usize) -> f64 {
        self.cost.units(start, tokens)
    }

    /// For a token at position 0, or 0 before any has been measured.
    pub fn token_seconds(&self) -> f64 {
        self.tokens.0.unwrap_or(0.0)
    }

    /// What is left for prompts in a step that spends `decode_units` on decoding, and never less than that.
    pub fn budget(&self, target: Target, decode_units: f64, max_tokens: usize) -> Budget {
        let [least, most] = [target.min_seconds, target.seconds].map(|seconds| self.tokens.units_in(seconds));
        let units = (SATURATING_UNITS.max(least).min(most) - decode_units).max(decode_units);
        let rationed_tokens = if decode_units > 0.0 { RATIONED_TOKENS } else { max_tokens };
        Budget { cost: self.cost, units, min_tokens: target.min_tokens, max_tokens, rationed_tokens }
    }

    pub fn pieces(&self, target: Target) -> u32 {
        (self.pieces.units_in(target.seconds) as u32).clamp(1, self.max_pieces)
    }

    pub fn observe_forward(&mut self, tokens: usize, units: f64, elapsed: Duration) {
        if tokens >= MIN_MEASURED_TOKENS {
            self.tokens.observe(units, elapsed);
        }
    }

    pub fn observe_encode(&mut self, pieces: u32, elapsed: Duration) {
        self.pieces.observe(pieces.into(), elapsed);
        // Pieces differ in size, so a few cheap ones must not lead to a long step.
        self.max_pieces = pieces.saturating_mul(2);
    }
}

#[derive(Clone, Copy)]
struct Cost {
    /// The position at which a token costs two units.
    doubles_at: f64,
}

impl Cost {
    fn units(self, start: usize, tokens: usize) -> f64 {
        tokens as f64 * (1.0 + (start as f64 + tokens as f64 / 2.0) / self.doubles_at)
    }

    /// The inverse of `units`.
    fn tokens(self, start: usize, units: f64) -> usize {
        let offset = self.doubles_at + start as f64;
        ((offset * offset + 2.0 * self.doubles_at * units.max(0.0)).sqrt() - offset) as usize
    }
}

/// The work that one step may still spend.
#[derive(Clone, Copy)]
pub struct Budget {
    cost: Cost,
    units: f64,
    min_tokens: usize,
    max_tokens: usize,
    rationed_tokens: usize,
}

impl Budget {
    /// How many tokens fit from position `start` on.
    pub fn tokens(&self, start: usize) -> usize {
        self.cost.tokens(start, self.units).max(self.min_tokens).min(self.max_tokens)
    }

    pub fn prompt_tokens(&self, start: usize, rationed: bool) -> usize {
        self.tokens(start).min(if rationed { self.rationed_tokens } else { usize::MAX })
    }

    pub fn spend(&mut self, start: usize, tokens: usize, rationed: bool) {
        self.units -= self.cost.units(start, tokens);
        self.min_tokens = self.min_tokens.saturating_sub(tokens);
        self.max_tokens -= tokens;
        self.rationed_tokens -= if rationed { tokens } else { 0 };
    }

    /// Lends one of `parts` equal parts to `user`, and takes back what it leaves.
    pub fn lend(&mut self, parts: usize, user: impl FnOnce(&mut Self)) {
        let [min_tokens, max_tokens, rationed_tokens] =
            [self.min_tokens, self.max_tokens, self.rationed_tokens].map(|tokens| tokens.div_ceil(parts));
        let lent =
            Self { units: self.units / parts as f64, min_tokens, max_tokens, rationed_tokens, ..*self };
        let mut left = lent;
        user(&mut left);
        let tokens = lent.max_tokens - left.max_tokens;
        self.units -= lent.units - left.units;
        self.min_tokens = self.min_tokens.saturating_sub(tokens);
        self.max_tokens -= tokens;
        self.rationed_tokens -= lent.rationed_tokens - left.rationed_tokens;
    }
}
