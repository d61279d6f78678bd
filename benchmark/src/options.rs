//! The command line.

use std::collections::HashSet;
use std::fmt;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::str::FromStr;

use anyhow::{Result, ensure};
use clap::{ArgAction, Args, Parser, ValueEnum, value_parser};
use reqwest::Url;
use serde::Serialize;

use crate::scenario::{Scenario, Workload};

const LARGEST_PICTURE_SIDE: u32 = 8192;

/// Loads an OpenAI-compatible server, or races several in alternating rounds.
#[derive(Parser, Serialize)]
#[command(name = "tengen-bench", version)]
pub struct Options {
    /// Such as http://127.0.0.1:3000 or ollama=http://127.0.0.1:11434,smol
    #[arg(required = true, value_name = "[NAME=]URL[,MODEL]")]
    #[serde(skip)]
    pub servers: Vec<Target>,

    /// What to run [default: the first five, unless a sweep is asked for]
    #[arg(long, visible_alias = "only", value_name = "NAME,...", value_delimiter = ',')]
    pub workloads: Vec<Workload>,

    /// Rounds of each workload; the figure is their median
    #[arg(long, value_name = "N", default_value = "3")]
    pub rounds: NonZeroUsize,

    /// Which passes to report: prompts that are new to the server, and the same prompts again
    #[arg(long, value_name = "PASS,...", value_delimiter = ',', default_value = "cold,warm")]
    pub cache: Vec<Cache>,

    /// Makes the prompts repeatable, so restart the servers between runs [default: random]
    #[arg(long, value_name = "N")]
    #[serde(skip)]
    pub seed: Option<u64>,

    /// Write the results as JSON
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub json: Option<PathBuf>,

    /// Write a plot
    #[arg(long, value_name = "FILE")]
    #[serde(skip)]
    pub svg: Option<PathBuf>,

    /// Sweep over numbers of clients, each of which waits for its reply [default: 1,4,16]
    #[arg(long, value_name = "N,...", value_delimiter = ',', help_heading = "Sweeps")]
    pub concurrency: Vec<NonZeroUsize>,

    /// Sweep over Poisson arrivals, in conversations a second [default: 0.5,1,2]
    #[arg(long, value_name = "RATE,...", value_delimiter = ',', value_parser = rate, help_heading = "Sweeps")]
    pub rate: Vec<f64>,

    /// Sweep one stream's speed over prompt lengths [default: 100,4000]
    #[arg(long, value_name = "TOKENS,...", value_delimiter = ',', help_heading = "Sweeps")]
    pub context: Vec<NonZeroUsize>,

    #[command(flatten)]
    #[serde(rename = "shape")]
    pub sizes: SweepSizes,

    #[command(flatten)]
    pub requests: Requests,
}

/// What the conversations of a sweep look like.
#[derive(Args, Serialize)]
#[command(next_help_heading = "Sweeps")]
pub struct SweepSizes {
    /// Length of each user turn, before the chat template
    #[arg(long, value_name = "TOKENS", default_value_t = 100)]
    pub prompt_tokens: usize,

    /// Length of each reply
    #[arg(long, value_name = "TOKENS", default_value = "128")]
    pub output_tokens: NonZeroUsize,

    /// Requests in each conversation; each carries all the turns before it
    #[arg(long, value_name = "N", default_value = "1")]
    pub turns: NonZeroUsize,

    /// Conversations in each round [default: two for each client, or 32 for a rate]
    #[arg(long, value_name = "N")]
    pub conversations: Option<NonZeroUsize>,

    /// New pictures in the first turn of each conversation; in `stall`, they replace the long prompt
    #[arg(long, value_name = "N", default_value_t = 0)]
    pub images: usize,

    /// Size of the pictures, also in the `picture` workload
    #[arg(long, value_name = "WxH", default_value = "640x480", value_parser = size)]
    pub image_size: (u32, u32),
}

/// What goes with every request.
#[derive(Args, Clone, Serialize)]
#[command(next_help_heading = "Requests")]
pub struct Requests {
    /// Sampling temperature
    #[arg(long, value_name = "T", default_value_t = 0.0)]
    pub temperature: f64,

    /// Nucleus sampling
    #[arg(long, value_name = "P")]
    pub top_p: Option<f64>,

    /// Send `ignore_eos` where a workload needs replies of a set length
    #[arg(long, value_name = "BOOL", default_value_t = true, action = ArgAction::Set)]
    pub ignore_eos: bool,

    /// Sent to every server as a bearer token
    #[arg(long, value_name = "KEY", env = "TENGEN_BENCH_API_KEY", hide_env_values = true)]
    #[serde(skip)]
    pub api_key: Option<String>,

    /// A request fails after this long
    #[arg(long, value_name = "SECONDS", default_value_t = 900, value_parser = value_parser!(u32).range(1..))]
    pub timeout: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Cache {
    Cold,
    Warm,
}

impl fmt::Display for Cache {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(if *self == Self::Cold { "cold" } else { "warm" })
    }
}

impl Options {
    pub fn check(&self) -> Result<()> {
        let mut names = HashSet::new();
        for Target { name, .. } in &self.servers {
            ensure!(names.insert(name), "two servers are called {name}; name them with NAME=URL");
        }
        Ok(())
    }

    pub fn scenarios(&self) -> Vec<Scenario> {
        let numbers = |counts: &[NonZeroUsize]| counts.iter().map(|count| count.get() as f64).collect();
        let sweeps: [(_, Vec<f64>, &[f64]); 3] = [
            (Workload::Concurrency, numbers(&self.concurrency), &[1.0, 4.0, 16.0]),
            (Workload::Rate, self.rate.clone(), &[0.5, 1.0, 2.0]),
            (Workload::Context, numbers(&self.context), &[100.0, 4000.0]),
        ];
        let asked = sweeps.iter().filter(|(_, levels, _)| !levels.is_empty()).map(|(workload, ..)| *workload);
        let mut workloads: Vec<_> = self.workloads.iter().copied().chain(asked).collect();
        if workloads.is_empty() {
            workloads.extend(Workload::RACE);
        }
        let mut scenarios = Vec::new();
        for workload in workloads {
            let levels = match sweeps.iter().find(|(sweep, ..)| *sweep == workload) {
                Some((_, given, default)) if given.is_empty() => default.iter().copied().map(Some).collect(),
                Some((_, given, _)) => given.iter().copied().map(Some).collect(),
                None => vec![None],
            };
            for scenario in levels.into_iter().map(|level| Scenario { workload, level }) {
                // A second run of a scenario would not be cold.
                if !scenarios.contains(&scenario) {
                    scenarios.push(scenario);
                }
            }
        }
        scenarios
    }
}

/// A server, as named on the command line.
#[derive(Clone, Debug, PartialEq)]
pub struct Target {
    pub name: String,
    /// Where `/models` and `/chat/completions` are.
    pub base: String,
    pub model: Option<String>,
}

impl FromStr for Target {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (name, rest) = match text.split_once('=') {
            Some((name, rest)) if !name.contains('/') => (name.trim(), rest),
            _ => ("", text),
        };
        let (address, model) = rest.split_once(',').unwrap_or((rest, ""));
        let scheme = if address.contains("://") { "" } else { "http://" };
        let url = Url::parse(&format!("{scheme}{}", address.trim())).map_err(|error| error.to_string())?;
        if !["http", "https"].contains(&url.scheme()) || url.query().is_some() || !url.username().is_empty() {
            return Err("expected an http or https URL with no user or query".into());
        }
        let base = url.as_str().trim_end_matches('/').trim_end_matches("/chat/completions");
        let versioned = url.path().split('/').any(|segment| segment.starts_with("v1"));
        Ok(Self {
            name: if name.is_empty() { url.authority() } else { name }.into(),
            base: format!("{base}{}", if versioned { "" } else { "/v1" }),
            model: Some(model.trim()).filter(|model| !model.is_empty()).map(String::from),
        })
    }
}

fn rate(text: &str) -> Result<f64, &'static str> {
    let rate = text.trim().parse().ok().filter(|rate| (1e-3..=1e6).contains(rate));
    rate.ok_or("expected a number from 0.001 to 1000000")
}

fn size(text: &str) -> Result<(u32, u32), String> {
    let side = |side: &str| side.trim().parse().ok().filter(|side| (1..=LARGEST_PICTURE_SIDE).contains(side));
    let size = text.split_once(['x', 'X', '×']).and_then(|(width, height)| side(width).zip(side(height)));
    size.ok_or(format!("expected a size such as 640x480, with no side over {LARGEST_PICTURE_SIDE}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn check(text: &str, name: &str, base: &str, model: Option<&str>) {
        assert_eq!(
            text.parse(),
            Ok(Target { name: name.into(), base: base.into(), model: model.map(Into::into) })
        );
    }

    #[test]
    fn a_server_may_be_written_in_any_usual_way() {
        check("http://127.0.0.1:3000", "127.0.0.1:3000", "http://127.0.0.1:3000/v1", None);
        check("localhost:3000/", "localhost:3000", "http://localhost:3000/v1", None);
        check("a=http://[::1]:80/v1/,smol:q8", "a", "http://[::1]/v1", Some("smol:q8"));
        check("a=https://localhost/x/v1/chat/completions,o/m", "a", "https://localhost/x/v1", Some("o/m"));
        assert!("a=ftp://localhost".parse::<Target>().is_err());
    }
}
