//! Reads a rotary embedding's settings, and works out its frequencies as transformers does.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::family::{Family, MultimodalRope};
use super::fields::{Fields, LayerType, Size, typed};
use crate::ops::Axis;
use crate::options::{RopeType, ShardOptions};

pub const ROPE_TYPES: &str = "default, linear, llama3, yarn, longrope, proportional";

/// Settings that only some families have, and that would be wrong to ignore in the others.
const SPECIAL: [&str; 1] = ["llama_4_scaling_beta"];

#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians for each position, for each pair of a head's rotated part.
    frequencies: Vec<f32>,
    /// longrope's frequencies for sequences longer than the length given.
    long: Option<(usize, Vec<f32>)>,
    /// With M-RoPE, what each pair follows within a picture. Otherwise it is empty.
    pub axes: Vec<Axis>,
    /// Multiplies the cosines and sines.
    pub attention_factor: f32,
    /// The longest sequence that this rope is made for.
    pub max_length: usize,
    /// Multiplies the scores of latent attention, to make up for yarn's stretch.
    pub(super) latent_gain: f64,
    /// Queries grow by this weight times the logarithm of how many such lengths a position has begun.
    query_growth: Option<(f32, usize)>,
}

/// Scaling from the flags, which overrides the model's own.
#[derive(Clone, Copy)]
pub struct RopeScaling {
    kind: &'static str,
    factor: f64,
}

#[derive(Default, Deserialize)]
struct Settings {
    rope_type: Option<String>,
    #[serde(rename = "type")]
    legacy_type: Option<String>,
    rope_theta: Option<f64>,
    partial_rotary_factor: Option<f64>,
    factor: Option<f64>,
    original_max_position_embeddings: Option<Size>,
    attention_factor: Option<f64>,
    low_freq_factor: Option<f64>,
    high_freq_factor: Option<f64>,
    beta_fast: Option<f64>,
    beta_slow: Option<f64>,
    mscale: Option<f64>,
    mscale_all_dim: Option<f64>,
    #[serde(default = "on")]
    truncate: Option<bool>,
    short_factor: Option<Vec<f64>>,
    long_factor: Option<Vec<f64>>,
    llama_4_scaling_beta: Option<f32>,
    mrope_section: Option<Vec<u16>>,
    /// GGUF holds these in place of the settings that they came from.
    frequency_divisors: Option<Vec<f64>>,
}

/// The default of a switch that null turns off.
fn on() -> Option<bool> {
    Some(true)
}

impl Rope {
    pub fn frequencies(&self, long: bool) -> &[f32] {
        self.long.as_ref().filter(|_| long).map_or(&self.frequencies, |(_, frequencies)| frequencies)
    }

    pub(super) fn long_after(&self) -> Option<usize> {
        self.long.as_ref().map(|(length, _)| *length)
    }

    /// What the queries at `position` are multiplied by.
    pub fn query_scale(&self, position: usize) -> f32 {
        self.query_growth.map_or(1.0, |(weight, length)| 1.0 + weight * ((position / length) as f32).ln_1p())
    }

    /// The rope of one type of layer.
    pub(super) fn read(
        fields: &Fields,
        family: &Family,
        layer: LayerType,
        head_dim: usize,
        scaling: Option<RopeScaling>,
    ) -> Result<Self> {
        let local_theta = fields.rope_local_base_freq.filter(|_| layer == LayerType::SlidingAttention);
        let local = local_theta.is_some();
        let mut settings = Settings::find(fields, family, layer, local)?;
        let named = settings.rope_type.take().or(settings.legacy_type.take()).unwrap_or("default".into());
        // It pairs up the whole head, and leaves the slower pairs still.
        let proportional = named == "proportional";
        let theta = positive("rope_theta", settings.rope_theta.or(local_theta).or(Some(fields.rope_theta)))?;
        let share = settings.partial_rotary_factor.or(fields.partial_rotary_factor).unwrap_or(1.0);
        let (known, name) = (share == 1.0 || proportional || family.partial_rotary, family.model_type);
        ensure!(known, "`partial_rotary_factor` is not implemented for `{name}`");
        let turning = (head_dim as f64 * share) as usize;
        let width = if proportional { head_dim } else { turning };
        let pairs = (2..=head_dim).contains(&width) && width.is_multiple_of(2);
        ensure!(pairs, "cannot rotate {width} of a head's {head_dim} values in pairs");

        let trained = fields.max_position_embeddings.get();
        let original = fields.original_max_position_embeddings.or(settings.original_max_position_embeddings);
        let original = original.map_or(trained, Size::get);
        let query_growth = settings.llama_4_scaling_beta.map(|weight| (weight, original));
        let axes =
            family.multimodal_rope.map(|rope| axes(rope, settings.mrope_section.as_deref(), width / 2));
        let alias = family.rope_aliases.iter().find(|(old, _)| *old == named);
        let mut kind = alias.map_or(named.as_str(), |(_, meaning)| meaning);
        let mut max_length = trained;
        if let Some(RopeScaling { kind: forced, factor }) = scaling {
            max_length = (original as f64 * factor) as usize;
            if !local {
                (kind, settings) =
                    (forced, Settings { factor: Some(factor), truncate: on(), ..Settings::default() });
            }
        }

        // In single precision, as transformers computes them: far positions magnify the last bit.
        let frequency = |i: usize| 1.0 / (theta as f32).powf(i as f32 / width as f32);
        let plain =
            (0..width).step_by(2).map(|i| if i + 2 <= turning { frequency(i) } else { 0.0 }).collect();
        let factor = || positive("factor", settings.factor.or(Some(trained as f64 / original as f64)));
        let mut rope = Self {
            frequencies: plain,
            long: None,
            axes: axes.transpose()?.unwrap_or_default(),
            attention_factor: 1.0,
            max_length,
            latent_gain: 1.0,
            query_growth,
        };
        if settings.frequency_divisors.is_some() {
            rope.frequencies = rope.divided("frequency_divisors", &settings.frequency_divisors)?;
        }
        match kind {
            "default" => {}
            "proportional" => {
                rope.interpolate(positive("factor", settings.factor.or(Some(1.0)))?, |_, _| 1.0)
            }
            "linear" => rope.interpolate(positive("factor", settings.factor)?, |_, _| 1.0),
            "llama3" => rope.llama3(&settings, original)?,
            "yarn" => rope.yarn(&settings, factor()?, original, theta),
            "longrope" => rope.longrope(&settings, factor()?, original)?,
            other => bail!("rope type `{other}` is not implemented"),
        }
        if let Some(weight) = settings.mscale_all_dim.filter(|_| kind != "default") {
            rope.latent_gain = stretch_gain(factor()?, weight).powi(2);
        }
        Ok(rope)
    }

    /// Divides each frequency by `factor`, to the extent from 0 to 1 that `extent(index, frequency)` gives.
    fn interpolate(&mut self, factor: f64, extent: impl Fn(f64, f64) -> f64) {
        for (index, frequency) in self.frequencies.iter_mut().enumerate() {
            let plain = f64::from(*frequency);
            let extent = extent(index as f64, plain).clamp(0.0, 1.0);
            *frequency = (plain / factor * extent + plain * (1.0 - extent)) as f32;
        }
    }

    fn llama3(&mut self, settings: &Settings, original: usize) -> Result<()> {
        let low = positive("low_freq_factor", settings.low_freq_factor)?;
        let high = positive("high_freq_factor", settings.high_freq_factor)?;
        self.interpolate(positive("factor", settings.factor)?, |_, frequency| {
            let turns = original as f64 * frequency / TAU;
            (high - turns) / (high - low).max(f64::MIN_POSITIVE)
        });
        Ok(())
    }

    fn yarn(&mut self, settings: &Settings, factor: f64, original: usize, theta: f64) {
        let set = |value: Option<f64>| value.filter(|value| *value != 0.0);
        let width = 2.0 * self.frequencies.len() as f64;
        let index_of = |turns: f64| width * (original as f64 / (turns * TAU)).ln() / (2.0 * theta.ln());
        let mut low = index_of(set(settings.beta_fast).unwrap_or(32.0));
        let mut high = index_of(set(settings.beta_slow).unwrap_or(1.0));
        if settings.truncate == Some(true) {
            (low, high) = (low.floor(), high.ceil());
        }
        let (low, high) = (low.max(0.0), high.min(width - 1.0));
        let span = if low == high { 0.001 } else { high - low };
        self.interpolate(factor, |index, _| (index - low) / span);

        let gain = |weight: f64| stretch_gain(factor, weight);
        let inferred = match (set(settings.mscale), set(settings.mscale_all_dim)) {
            (Some(own), Some(all)) => gain(own) / gain(all),
            _ => gain(1.0),
        };
        self.attention_factor = settings.attention_factor.unwrap_or(inferred) as f32;

        // Model cards tell users to add yarn and leave `max_position_embeddings` as it is.
        self.max_length = self.max_length.max((original as f64 * factor) as usize);
    }

    fn divided(&self, name: &str, factors: &Option<Vec<f64>>) -> Result<Vec<f32>> {
        let pairs = self.frequencies.len();
        let factors = factors.as_ref().filter(|list| list.len() == pairs && list.iter().all(|f| *f > 0.0));
        let factors =
            factors.with_context(|| format!("rope's `{name}` must list {pairs} positive numbers"))?;
        Ok(self.frequencies.iter().zip(factors).map(|(plain, factor)| plain / *factor as f32).collect())
    }

    fn longrope(&mut self, settings: &Settings, factor: f64, original: usize) -> Result<()> {
        let short = self.divided("short_factor", &settings.short_factor)?;
        self.long = Some((original, self.divided("long_factor", &settings.long_factor)?));
        self.frequencies = short;
        let inferred = (1.0 + factor.max(1.0).ln() / (original as f64).ln()).sqrt();
        self.attention_factor = settings.attention_factor.unwrap_or(inferred) as f32;
        Ok(())
    }
}

impl Settings {
    /// Older configs have `rope_scaling`; newer ones `rope_parameters`, perhaps one for each type of layer.
    fn find(fields: &Fields, family: &Family, layer: LayerType, local: bool) -> Result<Self> {
        let key = if layer == LayerType::SlidingAttention { "sliding_attention" } else { "full_attention" };
        let of_layer = |given: &Option<Map<String, Value>>| {
            let given = given.as_ref()?;
            if given.contains_key("full_attention") || given.contains_key("sliding_attention") {
                given.get(key)?.as_object().cloned()
            } else {
                (!local && !given.is_empty()).then(|| given.clone())
            }
        };
        let mut found = of_layer(&fields.rope_parameters).unwrap_or_default();
        if let Some(scaling) = of_layer(&fields.rope_scaling) {
            found.retain(|name, _| name == "rope_theta" || name == "partial_rotary_factor");
            found.extend(scaling);
        }
        if family.multimodal_rope.is_none() && found.get("mrope_section").is_some_and(|list| !list.is_null())
        {
            bail!("rope's `mrope_section` is not implemented for `{}`", family.model_type);
        }
        let mut foreign = SPECIAL.iter().filter(|name| !family.rope_settings.contains(name));
        if let Some(name) = foreign.find(|name| found.get(**name).is_some_and(|v| !v.is_null())) {
            bail!("rope's `{name}` is not implemented");
        }
        typed(found).context("in rope's settings")
    }
}

impl RopeScaling {
    pub fn from_flags(options: &ShardOptions) -> Result<Option<Self>> {
        let kind = match (options.rope_scaling, options.rope_factor) {
            (None, None) => return Ok(None),
            (None | Some(RopeType::Linear), _) => "linear",
            (Some(RopeType::Yarn), _) => "yarn",
            (Some(RopeType::Dynamic), _) => bail!(
                "--rope-scaling dynamic changes the rotation as a sequence grows, which cached keys cannot \
                 follow; use linear or yarn"
            ),
        };
        let factor = options.rope_factor.unwrap_or(1.0);
        ensure!((1.0..=1024.0).contains(&factor), "--rope-factor must be from 1 to 1024, not {factor}");
        Ok(Some(Self { kind, factor }))
    }
}

fn axes(rope: MultimodalRope, given: Option<&[u16]>, pairs: usize) -> Result<Vec<Axis>> {
    const AXES: [Axis; 3] = [Axis::Time, Axis::Row, Axis::Column];
    let sections =
        given.map_or(rope.sections.into(), |given| Vec::from_iter(given.iter().map(|&n| usize::from(n))));
    if rope.interleaved {
        let has_turn = |pair: usize| sections.get(pair % 3).is_some_and(|count| pair / 3 < *count);
        return Ok((0..pairs).map(|pair| if has_turn(pair) { AXES[pair % 3] } else { Axis::Time }).collect());
    }
    ensure!(sections.iter().sum::<usize>() == pairs, "rope's `mrope_section` must add up to {pairs} pairs");
    Ok(sections.iter().zip(AXES.iter().cycle()).flat_map(|(count, axis)| vec![*axis; *count]).collect())
}

/// yarn's correction for the flatter attention of a context stretched by `factor`.
fn stretch_gain(factor: f64, weight: f64) -> f64 {
    0.1 * weight * factor.max(1.0).ln() + 1.0
}

fn positive(name: &str, value: Option<f64>) -> Result<f64> {
    value.filter(|value| *value > 0.0).with_context(|| format!("rope needs a positive `{name}`"))
}
