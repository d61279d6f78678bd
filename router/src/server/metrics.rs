//! Collects what the router and the engine measure, in TGI's buckets, for `/metrics`.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::anyhow;
use metrics::{Counter, Gauge, Histogram, Key, KeyName, Metadata, Recorder, SharedString, Unit};
use metrics_exporter_prometheus::{Matcher, PrometheusBuilder, PrometheusRecorder};

const INPUT_LENGTH: &str = "tgi_request_input_length";
const OUTPUT_LENGTHS: [&str; 2] = ["tgi_request_generated_tokens", "tgi_request_max_new_tokens"];
const UPKEEP_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone)]
pub struct Metrics(Arc<Recorders>);

struct Recorders {
    general: PrometheusRecorder,
    /// For lengths in tokens, whose buckets depend on limits that are known only after warm-up.
    lengths: OnceLock<PrometheusRecorder>,
}

impl Metrics {
    /// Becomes the process's recorder.
    pub fn install() -> anyhow::Result<Self> {
        let durations: Vec<_> = (1..=35).map(|step| 0.0001 * 1.5_f64.powi(step)).collect();
        let batch_sizes: Vec<_> = (1..=1024).map(f64::from).collect();
        let general = PrometheusBuilder::new()
            .set_buckets_for_metric(Matcher::Suffix("duration".into()), &durations)?
            .set_buckets_for_metric(Matcher::Full("tgi_batch_next_size".into()), &batch_sizes)?
            .build_recorder();
        let this = Self(Arc::new(Recorders { general, lengths: OnceLock::new() }));
        metrics::set_global_recorder(this.clone())
            .map_err(|_| anyhow!("metrics are already being recorded"))?;
        tokio::spawn(this.clone().run_upkeep());
        Ok(this)
    }

    pub fn set_limits(&self, max_input_tokens: usize, max_total_tokens: usize) -> anyhow::Result<()> {
        let steps = |limit: usize| (1..=100).map(|step| (limit * step) as f64 / 100.0).collect::<Vec<_>>();
        let builder = PrometheusBuilder::new()
            .set_buckets(&steps(max_total_tokens))?
            .set_buckets_for_metric(Matcher::Full(INPUT_LENGTH.into()), &steps(max_input_tokens))?;
        self.0.lengths.get_or_init(|| builder.build_recorder());
        Ok(())
    }

    pub fn render(&self) -> String {
        self.recorders().map(|recorder| recorder.handle().render()).collect()
    }

    /// Samples pile up until they are put in buckets, and there may be no scraper to cause that.
    async fn run_upkeep(self) {
        loop {
            tokio::time::sleep(UPKEEP_INTERVAL).await;
            self.recorders().for_each(|recorder| recorder.handle().run_upkeep());
        }
    }

    fn recorders(&self) -> impl Iterator<Item = &PrometheusRecorder> {
        [Some(&self.0.general), self.0.lengths.get()].into_iter().flatten()
    }

    fn recorder_for(&self, histogram: &str) -> &PrometheusRecorder {
        let is_length = histogram == INPUT_LENGTH || OUTPUT_LENGTHS.contains(&histogram);
        self.0.lengths.get().filter(|_| is_length).unwrap_or(&self.0.general)
    }
}

impl Recorder for Metrics {
    fn describe_counter(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.0.general.describe_counter(name, unit, description);
    }

    fn describe_gauge(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.0.general.describe_gauge(name, unit, description);
    }

    fn describe_histogram(&self, name: KeyName, unit: Option<Unit>, description: SharedString) {
        self.recorder_for(name.as_str()).describe_histogram(name, unit, description);
    }

    fn register_counter(&self, key: &Key, metadata: &Metadata<'_>) -> Counter {
        self.0.general.register_counter(key, metadata)
    }

    fn register_gauge(&self, key: &Key, metadata: &Metadata<'_>) -> Gauge {
        self.0.general.register_gauge(key, metadata)
    }

    fn register_histogram(&self, key: &Key, metadata: &Metadata<'_>) -> Histogram {
        self.recorder_for(key.name()).register_histogram(key, metadata)
    }
}
