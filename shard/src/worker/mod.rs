//! What a rank does for each RPC. It stays on the thread that owns the device, and knows no transport.

mod forward;
mod graphs;
mod sample;
mod states;
mod validate;
mod warmup;

use std::cell::Cell;
use std::collections::HashMap;
use std::fmt::Display;
use std::rc::Rc;
use std::sync::Mutex;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use candle_core::DType;
use tengen_cuda::Gpu;
use tengen_kernels::Element;
use tengen_model::ModelFolder;
use tengen_proto::step_request::Work;
use tengen_proto::step_response::Done;
use tengen_proto::{Encode, Encoded, InfoResponse, SlotId, StepRequest, StepResponse};

use self::graphs::Graphs;
use self::validate::Limits;
use crate::backend::WeightKind;
use crate::budget::Budget;
use crate::collective::Collective;
use crate::config::{Config, ImageAttention};
use crate::device::Precision;
use crate::memory::Bytes;
use crate::model::{Caches, Compute, Decoder};
use crate::ops::Capabilities;
use crate::options::{Quantize, ShardArgs, ShardOptions};
use crate::sampling::Sampler;
use crate::split::Split;
use crate::vision::{TOWER_FAULT, Vision, VisionConfig};
use crate::weights::{self, Loader};
use crate::{backend, sizing};

const TEXT_ONLY: &str = "this model takes no images";

/// Why an RPC ends without its answer.
pub enum Fault {
    /// The request was refused, and none of it was run.
    Malformed(String),
    /// There has been no `Warmup`.
    NotWarmedUp,
    Stream(tonic::Status),
    Failed(anyhow::Error),
}

impl<E: Into<anyhow::Error>> From<E> for Fault {
    fn from(error: E) -> Self {
        Self::Failed(error.into())
    }
}

fn malformed(reason: impl Display) -> Fault {
    Fault::Malformed(format!("{reason:#}"))
}

/// Waits for the stream's next request.
pub type Next<'a> = &'a mut dyn FnMut() -> Result<Option<StepRequest>, Fault>;

pub struct Worker {
    options: ShardOptions,
    split: Split,
    gpu: Option<Rc<Gpu>>,
    compute: Compute,
    capabilities: Capabilities,
    decoder: Decoder,
    /// How the weights are held, for the log and for clients.
    weight_type: String,
    vision: Option<Vision>,
    parameters: u64,
    session: Option<Session>,
}

/// What `Warmup` sets up.
struct Session {
    limits: Limits,
    caches: Caches,
    samplers: Samplers,
    /// The last token of each slot that sampled in the latest `Forward`. Only rank 0 knows the ids.
    sampled: HashMap<SlotId, u32>,
    samples_on_gpu: bool,
    graphs: Graphs,
}

/// Each is locked only by the one task that samples its row.
type Samplers = HashMap<SlotId, Mutex<Sampler>>;

fn float_name(dtype: DType) -> &'static str {
    match dtype {
        DType::BF16 => "bfloat16",
        DType::F16 => "float16",
        _ => "float32",
    }
}

impl Worker {
    pub fn load(args: &ShardArgs, config: Config, split: Split) -> Result<Self> {
        let (started, options) = (Instant::now(), &args.options);
        let threads = options.threads_of(split.rank, split.world_size);
        let folder = ModelFolder(&args.model_path);
        let checkpoint = weights::open(folder, &config)?;
        let vision =
            if options.text_only { None } else { VisionConfig::of_model(folder, &checkpoint, split)? };
        // A GGUF's tower has a file of its own, and may be quantized beside a decoder that is not.
        let has_codes = checkpoint.is_quantized();
        let is_quantized = has_codes && (config.prequantized.is_some() || !folder.is_gguf());
        let budget = options.quantize.map(|flag| flag.budget(is_quantized)).transpose()?.flatten();
        let opened = options.device.open(split.rank, config.stored, config.overflows_f16)?;
        let kind = match has_codes || budget.is_some() {
            false => WeightKind::Floats,
            true if folder.is_gguf() || budget.is_some() => WeightKind::QuantizedForBytes,
            true => WeightKind::Quantized,
        };
        let ops = backend::choose(&opened, options, (&config, vision.as_ref()), split, kind)?;
        let (capabilities, gpu) = (ops.capabilities(), opened.gpu);
        if let Some(gpu) = &gpu {
            gpu.trim()?;
            let free = options.device.free_memory(gpu)?;
            let all = sizing::weight_bytes(
                &config,
                ops.dtype().size_in_bytes(),
                budget,
                !capabilities.cuda_kernels,
            );
            let needed = all / split.world_size as u64;
            ensure!(
                needed <= free,
                "each shard's weights take {} and its GPU has {} for them: free some, or raise \
                 --cuda-memory-fraction or --num-shard",
                Bytes(needed),
                Bytes(free)
            );
        }
        let collective = Collective::new(split.rank, split.world_size, gpu.clone())?;

        let element = options.device.dtype.filter(|_| gpu.is_none()).map(|precision| match precision {
            Precision::Bfloat16 => Element::Bf16,
            Precision::Float16 => Element::F16,
            Precision::Float32 => Element::F32,
        });
        let held = Cell::new(0);
        let loader = Loader { checkpoint: &checkpoint, ops: &*ops, element, budget: None, held: &held };
        let load_tower = |vision| Vision::load(&loader, vision, config.hidden_size, split, gpu.is_some());
        let vision = vision.as_ref().map(load_tower).transpose().context(TOWER_FAULT)?;
        let decoder = Decoder::load(&Loader { budget, ..loader }, config, split)?;
        let weight_type = match (budget, &decoder.config.prequantized) {
            (Some(Budget::Q8), _) => "q8".into(),
            (Some(Budget::Q4), _) => "q4".into(),
            (None, stored) if is_quantized => {
                stored.as_ref().map_or("quantized".into(), |stored| stored.name.clone())
            }
            (None, _) => {
                let kept = options
                    .device
                    .dtype
                    .map(DType::from)
                    .or(decoder.stored)
                    .filter(|_| capabilities.keeps_weight_type);
                float_name(kept.unwrap_or(ops.dtype())).into()
            }
        };
        if let Some(flag) =
            options.quantize.map(Quantize::name).filter(|flag| *flag != weight_type && split.rank == 0)
        {
            match budget {
                Some(_) => {
                    tracing::info!("--quantize {flag} is served as q8, our nearest form with 8 bits a weight")
                }
                None => tracing::info!(
                    "--quantize {flag} has no effect: the checkpoint is served as it is, in {weight_type}"
                ),
            }
        }
        let worker = Self {
            options: options.clone(),
            split,
            gpu,
            capabilities,
            weight_type,
            compute: Compute { ops, collective },
            decoder,
            vision,
            parameters: checkpoint.parameters(),
            session: None,
        };
        tracing::info!(
            "Rank {} loaded {} weights as {} ({:.2} MiB) in {:.2?}, for the {} operations on {threads} thread{}",
            split.rank,
            worker.decoder.config.model_type,
            worker.weight_type,
            held.get() as f64 / f64::from(1 << 20),
            started.elapsed(),
            worker.capabilities.name,
            if threads == 1 { "" } else { "s" },
        );
        Ok(worker)
    }

    pub fn info(&self) -> InfoResponse {
        let (config, ops) = (&self.decoder.config, &self.compute.ops);
        let token_bytes =
            self.vision.as_ref().map_or(0, Vision::levels) * config.hidden_size * ops.dtype().size_in_bytes();
        let both_ways = self.vision.as_ref().filter(|_| config.image_attention != ImageAttention::Causal);
        InfoResponse {
            rank: self.split.rank as u32,
            world_size: self.split.world_size as u32,
            model_type: config.model_type.clone(),
            device: self
                .gpu
                .as_ref()
                .map_or("cpu", |gpu| if gpu.is_emulated() { "cuda-emulated" } else { "cuda" })
                .into(),
            dtype: self.weight_type.clone(),
            vocab_size: config.vocab_size as u32,
            context_length: config.context_length as u32,
            collective_id: self.compute.collective.id().to_vec().into(),
            image_token_bytes: token_bytes as u32,
            parameters: self.parameters,
            cheap_step_tokens: self.capabilities.cheap_step_tokens,
            default_draft_tokens: self.capabilities.default_draft_tokens,
            weights_on_gpu: self.gpu.is_some(),
            cache_groups: self.decoder.layout.groups(self.capabilities.kv_dtype.size_in_bytes()),
            long_rope_after: config.long_rope_after().unwrap_or(0) as u32,
            plan_ahead: self.gpu.is_some(),
            multimodal_rope: config.ropes.iter().any(|rope| !rope.axes.is_empty()),
            whole_span_tokens: both_ways.map_or(0, Vision::longest_span) as u32,
        }
    }

    pub fn step(&mut self, request: StepRequest, next: Next) -> Result<StepResponse, Fault> {
        let mut session = self.session.take().ok_or(Fault::NotWarmedUp)?;
        let done = match request.work {
            Some(Work::Forward(forward)) => self.forward(&mut session, forward, next).map(Done::Sampled),
            Some(Work::Encode(encode)) => self.encode(encode).map(Done::Encoded),
            Some(Work::Sample(_)) => Err(malformed("a Sample must follow a Forward with a masked row")),
            None => Err(malformed("the request has no work that this shard knows")),
        };
        self.session = Some(session);
        Ok(StepResponse { done: Some(done?) })
    }

    fn encode(&mut self, request: Encode) -> Result<Encoded, Fault> {
        let vision = self.vision.as_mut().ok_or_else(|| malformed(TEXT_ONLY))?;
        vision.check(&request).map_err(malformed)?;
        let encoded = vision.encode(&self.compute, request)?;
        // The router plans by the time that this takes.
        self.gpu.iter().try_for_each(|gpu| gpu.synchronize())?;
        Ok(encoded)
    }
}
