//! Sums tensors across GPUs with NCCL, on candle's own stream.

use std::cell::OnceCell;
use std::ffi::c_char;

use anyhow::{Context, Result, anyhow, bail};
use candle_core::cuda_backend::CudaDType;
use candle_core::op::BackpropOp;
use candle_core::{CudaDevice, CudaStorage, DType, Storage, Tensor};
use cudarc::driver::DeviceRepr;
use cudarc::nccl::result::NcclError;
use cudarc::nccl::{Comm, Id, NcclType, ReduceOp};
use half::{bf16, f16};

const ID_BYTES: usize = 128;

/// Starts rank 0's listener, and says how to reach it.
pub fn unique_id() -> Result<[u8; ID_BYTES]> {
    Ok(bytemuck::cast(*Id::new().map_err(failed("make an id"))?.internal()))
}

pub struct Nccl {
    device: CudaDevice,
    comm: OnceCell<Comm>,
}

impl Nccl {
    pub fn new(device: &CudaDevice) -> Self {
        Self { device: device.clone(), comm: OnceCell::new() }
    }

    /// Blocks until every rank has called it, with no deadline of its own.
    pub fn join(&self, id: &[u8], rank: usize, world_size: usize) -> Result<()> {
        let id: [u8; ID_BYTES] = id.try_into().context("collective_id holds no NCCL id")?;
        let id = Id::uninit(bytemuck::cast::<_, [c_char; ID_BYTES]>(id));
        let stream = self.device.cuda_stream();
        // NCCL takes the GPU from the calling thread's context.
        stream.context().bind_to_thread()?;
        let comm = Comm::from_rank(stream, rank, world_size, id).map_err(failed("join the ranks"))?;
        self.comm.get_or_init(|| comm);
        // NCCL allocates its buffers at the first sum, which must come before the cache is sized.
        let device = candle_core::Device::Cuda(self.device.clone());
        self.all_reduce(&Tensor::zeros(1 << 20, DType::F32, &device)?)?;
        Ok(())
    }

    pub fn all_reduce(&self, part: &Tensor) -> Result<Tensor> {
        let part = part.contiguous()?;
        let sum = match part.dtype() {
            DType::BF16 => self.sum::<bf16>(&part),
            DType::F16 => self.sum::<f16>(&part),
            DType::F32 => self.sum::<f32>(&part),
            other => bail!("cannot sum {other:?} across GPUs"),
        }?;
        Ok(Tensor::from_storage(Storage::Cuda(sum), part.shape(), BackpropOp::none(), false))
    }

    fn sum<T: CudaDType + DeviceRepr + NcclType>(&self, part: &Tensor) -> Result<CudaStorage> {
        let comm = self.comm.get().context("the ranks have not joined: call Warmup")?;
        let (storage, layout) = part.storage_and_layout();
        let Storage::Cuda(storage) = &*storage else { bail!("cannot sum a host tensor across GPUs") };
        let (start, count) = (layout.start_offset(), part.elem_count());
        let values = storage.as_cuda_slice::<T>()?.slice(start..start + count);
        // SAFETY: NCCL writes all of it before anything later on the stream reads it.
        let mut sum = unsafe { self.device.alloc::<T>(count) }?;
        comm.all_reduce(&values, &mut sum, &ReduceOp::Sum).map_err(failed("sum"))?;
        Ok(CudaStorage::wrap_cuda_slice(sum, self.device.clone()))
    }
}

fn failed(action: &'static str) -> impl Fn(NcclError) -> anyhow::Error {
    move |error| anyhow!("NCCL could not {action}: {:?} (NCCL_DEBUG=WARN makes it say why)", error.0)
}
