//! Reduces rounds to the figures that the table, the JSON and the plot all show.

use std::time::Duration;

use serde::Serialize;

use crate::client::{Exchange, Server};
use crate::options::{Cache, Options};
use crate::scenario::Scenario;
use crate::workload::Round;

#[derive(Serialize)]
pub struct Report<'a> {
    pub seed: u64,
    pub settings: &'a Options,
    pub servers: &'a [Server],
    pub results: Vec<Row>,
}

impl<'a> Report<'a> {
    /// `results` come in groups, with a row for each server.
    pub fn new(seed: u64, settings: &'a Options, servers: &'a [Server], mut results: Vec<Row>) -> Self {
        for group in results.chunks_mut(servers.len()) {
            let Some((last, others)) = group.split_last_mut() else { continue };
            for row in others {
                let ratio = row.figure.zip(last.figure).map(|(own, last)| own.median / last.median);
                let less_is_better = row.scenario.workload.less_is_better();
                row.lead = ratio.map(|ratio| if less_is_better { ratio.recip() } else { ratio });
            }
        }
        Self { seed, settings, servers, results }
    }
}

/// All rounds of one scenario on one server, cold or warm.
#[derive(Serialize)]
pub struct Row {
    #[serde(flatten)]
    pub scenario: Scenario,
    pub cache: Cache,
    pub server: String,
    pub unit: &'static str,
    pub figure: Option<Spread>,
    /// How many times better the figure is than the last server's.
    pub lead: Option<f64>,
    pub output_tokens_per_second: Option<f64>,
    pub first_token_ms: Option<Percentiles>,
    pub gap_ms: Option<Percentiles>,
    pub mean_prompt_tokens: Option<f64>,
    pub mean_cached_tokens: Option<f64>,
    pub mean_output_tokens: Option<f64>,
    pub requests: usize,
    pub failed: usize,
    pub first_error: Option<String>,
}

impl Row {
    pub fn new(scenario: Scenario, cache: Cache, server: &str, rounds: &[Round]) -> Self {
        let exchanges = || rounds.iter().flat_map(|round| &round.exchanges);
        let errors = || rounds.iter().flat_map(|round| &round.errors);
        let mean = |count: fn(&Exchange) -> Option<u64>| {
            let counts: Vec<_> = exchanges().filter_map(count).collect();
            (!counts.is_empty()).then(|| counts.iter().sum::<u64>() as f64 / counts.len() as f64)
        };
        Self {
            scenario,
            cache,
            server: server.into(),
            unit: scenario.workload.unit(),
            figure: Spread::of(rounds.iter().filter_map(|round| round.figure)),
            lead: None,
            output_tokens_per_second: Spread::of(rounds.iter().map(Round::throughput)).map(|s| s.median),
            first_token_ms: Percentiles::of(exchanges().map(Exchange::first_token)),
            gap_ms: Percentiles::of(exchanges().flat_map(Exchange::gaps)),
            mean_prompt_tokens: mean(Exchange::prompt_tokens),
            mean_cached_tokens: mean(Exchange::cached_tokens),
            mean_output_tokens: mean(|exchange| Some(exchange.output_tokens)),
            requests: exchanges().count() + errors().count(),
            failed: errors().count(),
            first_error: errors().next().cloned(),
        }
    }
}

/// How a figure varies from round to round.
#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub median: f64,
    pub min: f64,
    pub max: f64,
}

impl Spread {
    fn of(values: impl Iterator<Item = f64>) -> Option<Self> {
        let [min, median, max] = quantiles(values, [0.0, 0.5, 1.0])?;
        Some(Self { median, min, max })
    }
}

/// Of a latency, over the requests of all rounds.
#[derive(Clone, Copy, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p99: f64,
}

impl Percentiles {
    fn of(times: impl Iterator<Item = Duration>) -> Option<Self> {
        let [p50, p99] = quantiles(times.map(|time| time.as_secs_f64() * 1000.0), [0.5, 0.99])?;
        Some(Self { p50, p99 })
    }
}

/// Interpolates between the two nearest values.
fn quantiles<const N: usize>(values: impl Iterator<Item = f64>, shares: [f64; N]) -> Option<[f64; N]> {
    let mut values: Vec<_> = values.collect();
    values.sort_by(f64::total_cmp);
    let last = values.len().checked_sub(1)? as f64;
    Some(shares.map(|share| {
        let rank = share * last;
        let (below, above) = (values[rank.floor() as usize], values[rank.ceil() as usize]);
        below + (above - below) * rank.fract()
    }))
}

/// About three significant digits.
pub fn short(value: f64) -> String {
    let decimals = [99.95, 9.995, 0.0995].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantiles_interpolate() {
        assert_eq!(quantiles([4.0, 1.0, 2.0, 3.0].into_iter(), [0.0, 0.5, 1.0]), Some([1.0, 2.5, 4.0]));
        assert_eq!(quantiles((0..=100).map(f64::from), [0.99]), Some([99.0]));
        assert_eq!(quantiles([].into_iter(), [0.5]), None);
    }
}
