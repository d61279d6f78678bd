//! What a rank does for each RPC. It stays on the thread that owns the device, and knows no transport.

mod forward;
mod validate;

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use candle_core::DType;
use tengen_kernels::Element;
use tengen_model::ModelFolder;
use tengen_proto::step_request::Work;
use tengen_proto::step_response::Done;
use tengen_proto::{
    BLOCK_TOKENS, Encode, Encoded, InfoResponse, SlotId, StepRequest, StepResponse, WarmupRequest,
    WarmupResponse,
};

use self::validate::Limits;
use crate::collective::Collective;
use crate::config::{Config, supported};
use crate::device::Precision;
use crate::memory::{Bytes, Memory};
use crate::model::{Batch, Compute, Decoder};
use crate::ops::portable::Portable;
use crate::ops::tuned::Tuned;
use crate::ops::{Capabilities, KvCache, KvShape, Ops, Quantization, Sequence};
use crate::options::{Quantize, ShardArgs, ShardOptions};
use crate::sampling::Sampler;
use crate::sizing::{self, KvMemory};
use crate::split::Split;
use crate::vision::{Vision, VisionConfig};
use crate::weights::{Checkpoint, Loader};

/// The router calls `Warmup` once all ranks have loaded, so they join within moments.
const JOIN_TIMEOUT: Duration = Duration::from_secs(30);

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
    compute: Compute,
    capabilities: Capabilities,
    decoder: Decoder,
    vision: Option<Vision>,
    parameters: u64,
    session: Option<Session>,
}

/// What `Warmup` sets up.
struct Session {
    limits: Limits,
    cache: Box<dyn KvCache>,
    samplers: Samplers,
}

/// Each is locked only by the one task that samples its row.
type Samplers = HashMap<SlotId, Mutex<Sampler>>;

impl Worker {
    pub fn load(
        args: &ShardArgs,
        config: Config,
        vision: Option<VisionConfig>,
        split: Split,
    ) -> Result<Self> {
        let (started, options) = (Instant::now(), &args.options);
        let threads = options.threads_of(split.rank, split.world_size);
        let checkpoint = Checkpoint::open(ModelFolder(&args.model_path).weights(&supported())?)?;
        let (device, dtype) =
            options.device.open(split.rank, config.stored.map_or(DType::BF16, DType::from))?;
        if let Some(free) = options.device.free_memory(&device)? {
            let needed = sizing::weight_bytes(&config, dtype.size_in_bytes(), None) / split.world_size as u64;
            ensure!(
                needed <= free,
                "each shard's weights take {} and its GPU has {} for them: free some, or raise \
                 --cuda-memory-fraction or --num-shard",
                Bytes(needed),
                Bytes(free)
            );
        }
        let collective = Collective::new(split.rank, split.world_size, &device)?;
        let tuned = device.is_cpu() && !options.disable_custom_kernels;
        let ops: Box<dyn Ops> =
            if tuned { Box::new(Tuned::new(threads)) } else { Box::new(Portable { device, dtype, threads }) };

        let element =
            options.device.dtype.filter(|_| ops.device().is_cpu()).map(|precision| match precision {
                Precision::Bfloat16 => Element::Bf16,
                Precision::Float16 => Element::F16,
                Precision::Float32 => Element::F32,
            });
        let quantization = match options.quantize {
            None => Quantization::None,
            Some(Quantize::Q8) => Quantization::Q8,
            Some(Quantize::Q4) => Quantization::Q4,
        };
        let loader =
            Loader { checkpoint: &checkpoint, ops: &*ops, element, quantization: Quantization::None };
        let vision =
            vision.map(|vision| Vision::load(&loader, vision, config.hidden_size, split)).transpose()?;
        let decoder = Decoder::load(&Loader { quantization, ..loader }, config, split)?;
        let worker = Self {
            options: options.clone(),
            split,
            capabilities: ops.capabilities(),
            compute: Compute { ops, collective },
            decoder,
            vision,
            parameters: checkpoint.parameters(),
            session: None,
        };
        tracing::info!(
            "Rank {} loaded {} weights as {} in {:.2?}, for the {} operations on {threads} thread{}",
            split.rank,
            worker.decoder.config.model_type,
            worker.weight_type(),
            started.elapsed(),
            worker.capabilities.name,
            if threads == 1 { "" } else { "s" },
        );
        Ok(worker)
    }

    pub fn info(&self) -> InfoResponse {
        let (config, ops) = (&self.decoder.config, &self.compute.ops);
        let token_bytes = config.hidden_size * ops.dtype().size_in_bytes();
        InfoResponse {
            rank: self.split.rank as u32,
            world_size: self.split.world_size as u32,
            model_type: config.model_type.clone(),
            device: if ops.device().is_cpu() { "cpu" } else { "cuda" }.into(),
            dtype: self.weight_type().into(),
            vocab_size: config.vocab_size as u32,
            context_length: config.context_length as u32,
            collective_id: self.compute.collective.id().to_vec().into(),
            image_token_bytes: if self.vision.is_some() { token_bytes as u32 } else { 0 },
            parameters: self.parameters,
            cheap_step_tokens: self.capabilities.cheap_step_tokens,
            default_draft_tokens: self.capabilities.default_draft_tokens,
            weights_on_gpu: !ops.device().is_cpu(),
        }
    }

    fn weight_type(&self) -> &'static str {
        let packed = self.options.device.dtype.map_or(self.decoder.stored, DType::from);
        let dtype = if self.capabilities.keeps_weight_type { packed } else { self.compute.ops.dtype() };
        match (self.options.quantize, dtype) {
            (Some(Quantize::Q8), _) => "q8",
            (Some(Quantize::Q4), _) => "q4",
            (None, DType::BF16) => "bfloat16",
            (None, DType::F16) => "float16",
            (None, _) => "float32",
        }
    }

    /// Starts afresh: what an earlier router left in the cache and the slots is dropped.
    pub fn warm_up(&mut self, request: &WarmupRequest) -> Result<WarmupResponse, Fault> {
        if request.slots == 0 || request.max_step_tokens == 0 {
            return Err(malformed("slots and max_step_tokens must be above 0"));
        }
        self.session = None;
        if let Some(vision) = &mut self.vision {
            vision.clear();
        }
        self.compute.collective.join(&request.collective_id, JOIN_TIMEOUT)?;
        let (config, memory) = (&self.decoder.config, self.kv_memory()?);
        let blocks = memory.blocks(config, request)?;
        let cache = self.compute.ops.kv_cache(self.decoder.kv_shape(blocks))?;
        let (tokens, size) = (blocks * BLOCK_TOKENS, Bytes(blocks as u64 * memory.block_bytes));
        tracing::info!("Rank {} has a KV cache of {tokens} tokens, {size} when full", self.split.rank);
        let mut session =
            Session { limits: Limits::new(config, request, blocks), cache, samplers: HashMap::new() };
        if memory.on_gpu {
            self.warm_up_kernels(&mut session)?;
        }
        self.session = Some(session);
        Ok(WarmupResponse { blocks: blocks as u32 })
    }

    fn kv_memory(&self) -> Result<KvMemory> {
        let ops = &self.compute.ops;
        let KvShape { layers, kv_heads, head_dim, .. } = self.decoder.kv_shape(1);
        let element_bytes = self.capabilities.kv_dtype.size_in_bytes();
        let on_gpu = self.options.device.free_memory(ops.device())?;
        // Ranks on a CPU divide the host's free memory in proportion to the KV heads that they hold.
        let config = &self.decoder.config;
        let held = config.kv_heads.max(self.split.world_size) as u64;
        let on_host = || Memory::of_host().map_or(u64::MAX, |memory| memory.free / held * kv_heads as u64);
        Ok(KvMemory {
            free: on_gpu.unwrap_or_else(on_host),
            on_gpu: on_gpu.is_some(),
            block_bytes: (2 * layers * kv_heads * head_dim * BLOCK_TOKENS * element_bytes) as u64,
            max_blocks: (self.capabilities.max_blocks)(kv_heads, head_dim),
        })
    }

    /// A GPU compiles its kernels at their first use, so this runs them before any request does.
    fn warm_up_kernels(&self, session: &mut Session) -> Result<()> {
        let batch = Batch {
            tokens: vec![0],
            sequences: vec![Sequence { start: 0, len: 1, blocks: &[0] }],
            images: Vec::new(),
            wanted: vec![0],
            longest: session.limits.longest,
        };
        if let Some(states) = self.decoder.forward(&self.compute, &mut *session.cache, &batch)? {
            self.compute.collective.gather(&self.decoder.logits(&states)?)?;
        }
        Ok(())
    }

    pub fn step(&mut self, request: StepRequest, next: Next) -> Result<StepResponse, Fault> {
        let mut session = self.session.take().ok_or(Fault::NotWarmedUp)?;
        let done = match request.work {
            Some(Work::Forward(forward)) => self.forward(&mut session, &forward, next).map(Done::Sampled),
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
        Ok(vision.encode(&self.compute, request)?)
    }
}
