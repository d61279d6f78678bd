//! Names the workloads, and the levels of those that are sweeps.

use std::fmt;

use clap::ValueEnum;
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Workload {
    /// Output speed of one stream
    Solo,
    /// Input speed on a 1,000-word prompt
    Prefill,
    /// Output speed of 16 clients together
    Crowd,
    /// A stream's longest silence while a 1,500-word prompt arrives
    Stall,
    /// Time to answer 8 clients with one 500-word system prompt
    Shared,
    /// Output speed when the reply repeats the prompt
    Copy,
    /// Time to the first token about a new picture
    Picture,
    /// Output speed of one stream, at each --context
    Context,
    /// Output speed of all clients, at each --concurrency
    Concurrency,
    /// Output speed of all clients, at each --rate
    Rate,
}

impl Workload {
    pub const RACE: [Self; 5] = [Self::Solo, Self::Prefill, Self::Crowd, Self::Stall, Self::Shared];

    pub fn unit(self) -> &'static str {
        match self {
            Self::Stall => "ms",
            Self::Shared | Self::Picture => "s",
            _ => "tokens/s",
        }
    }

    pub fn less_is_better(self) -> bool {
        self.unit() != "tokens/s"
    }
}

impl fmt::Display for Workload {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&format!("{self:?}").to_lowercase())
    }
}

/// A workload, at one level if it is a sweep.
#[derive(Clone, Copy, PartialEq, Serialize)]
pub struct Scenario {
    pub workload: Workload,
    pub level: Option<f64>,
}

impl fmt::Display for Scenario {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{}", self.workload)?;
        self.level.map_or(Ok(()), |level| write!(formatter, " {level}"))
    }
}
