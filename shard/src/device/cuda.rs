//! Opens a GPU and measures its memory.

use anyhow::{Context, Result, ensure};
use candle_core::{CudaDevice, DType, Device};
use cudarc::driver::{CudaContext, result, sys};

/// The first generation that computes in bfloat16, and that flash attention runs on.
const AMPERE: i32 = 8;

/// The visible GPUs, of which there is at least one.
pub fn count() -> Result<usize> {
    const NONE: &str = "CUDA sees no GPU: check nvidia-smi and CUDA_VISIBLE_DEVICES, or pass --device cpu";
    let gpus = CudaContext::device_count().context(NONE)?;
    ensure!(gpus > 0, NONE);
    Ok(gpus as usize)
}

pub fn open(rank: usize, gpus: usize, asked: Option<DType>, stored: DType) -> Result<(Device, DType)> {
    // A shard started by hand may be shown only its own GPU.
    let ordinal = if gpus == 1 { 0 } else { rank };
    ensure!(ordinal < gpus, "rank {rank} has no GPU: only {gpus} can be seen");
    let device = Device::new_cuda(ordinal).with_context(|| format!("cannot open GPU {ordinal}"))?;
    let cuda = device.as_cuda_device()?;
    let context = cuda.cuda_stream().context().clone();
    // SAFETY: all work goes through one stream, which orders it without events.
    unsafe { cuda.disable_event_tracking() };
    keep_freed_memory(&context)?;

    let (name, has_bf16) = (context.name()?, context.compute_capability()?.0 >= AMPERE);
    let dtype = asked.unwrap_or(if has_bf16 && stored != DType::F16 { DType::BF16 } else { DType::F16 });
    ensure!(has_bf16 || dtype != DType::BF16, "{name} cannot compute in bfloat16: pass --dtype float16");
    let runs = has_bf16 || !cfg!(feature = "flash-attn");
    ensure!(runs, "{name} is too old for flash-attn: build with `cuda` alone");
    tracing::info!("Rank {rank} runs on GPU {ordinal}, {name}, in {}", dtype.as_str());
    Ok((device, dtype))
}

/// What is free now, less the share of the whole GPU that `fraction` leaves to others.
pub fn free_memory(device: &CudaDevice, fraction: f64) -> Result<u64> {
    let stream = device.cuda_stream();
    stream.synchronize()?;
    if let Some(pool) = pool(stream.context())? {
        // SAFETY: the pool is the device's own, and trimming frees only what nothing uses.
        unsafe { sys::cuMemPoolTrimTo(pool, 0) }.result()?;
    }
    let (free, total) = result::mem_get_info()?;
    Ok((free as f64 - total as f64 * (1.0 - fraction)) as u64)
}

/// By default the driver takes back freed memory at every synchronisation, so each step would pay
/// to map its activations again.
fn keep_freed_memory(context: &CudaContext) -> Result<()> {
    if let Some(pool) = pool(context)? {
        let attribute = sys::CUmemPool_attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD;
        let mut threshold = u64::MAX;
        // SAFETY: this attribute is a u64, read during the call.
        unsafe { sys::cuMemPoolSetAttribute(pool, attribute, (&raw mut threshold).cast()) }.result()?;
    }
    Ok(())
}

/// The pool that candle's tensors come from, on GPUs that have one.
fn pool(context: &CudaContext) -> Result<Option<sys::CUmemoryPool>> {
    if context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? == 0 {
        return Ok(None);
    }
    let mut pool = std::ptr::null_mut();
    // SAFETY: the device is open, and the call writes one handle.
    unsafe { sys::cuDeviceGetMemPool(&raw mut pool, context.cu_device()) }.result()?;
    Ok(Some(pool))
}
