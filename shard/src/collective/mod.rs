//! Sums and gathers tensors across the ranks of one machine. Knows nothing of models or gRPC.
//!
//! Ranks always meet in shared memory, which is how they learn who is missing or dead. Sums go
//! through that memory on CPUs and through NCCL on GPUs. Logits are gathered through it on both,
//! since they are bound for the host anyway.

mod exchange;
#[cfg(feature = "cuda")]
mod nccl;
mod segment;
mod system;
#[cfg(test)]
mod tests;

use std::cell::OnceCell;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};

use self::exchange::Exchange;
use self::segment::Segment;

/// One rank's end of the group. Every rank must make the same calls in the same order.
///
/// It stays on the thread that owns the device.
pub struct Collective {
    rank: usize,
    world_size: usize,
    id: Vec<u8>,
    /// Rank 0 has this from the start; the others, once they have its id.
    exchange: OnceCell<Exchange>,
    joined_with: OnceCell<Vec<u8>>,
    #[cfg(feature = "cuda")]
    nccl: Option<nccl::Nccl>,
}

impl Collective {
    /// Prepares a rank without waiting for any other.
    pub fn new(rank: usize, world_size: usize, device: &Device) -> Result<Self> {
        ensure!(rank < world_size, "rank {rank} does not exist among {world_size} shards");
        let (mut id, mut exchange) = (Vec::new(), OnceCell::new());
        if rank == 0 && world_size > 1 {
            let segment = Segment::create(world_size).context("cannot create the shards' shared memory")?;
            id.extend(segment.id);
            if device.is_cuda() {
                #[cfg(feature = "cuda")]
                id.extend(nccl::unique_id()?);
            }
            exchange = Exchange::new(segment).into();
        }
        Ok(Self {
            rank,
            world_size,
            id,
            exchange,
            joined_with: OnceCell::new(),
            #[cfg(feature = "cuda")]
            nccl: device.as_cuda_device().ok().map(nccl::Nccl::new),
        })
    }

    /// `InfoResponse.collective_id`: empty, except on rank 0 of several.
    pub fn id(&self) -> &[u8] {
        &self.id
    }

    /// Waits for every rank to call this with rank 0's id. Joining the same group again does nothing.
    pub fn join(&self, id: &[u8], timeout: Duration) -> Result<()> {
        if self.world_size == 1 {
            return Ok(());
        }
        if let Some(joined) = self.joined_with.get() {
            ensure!(joined == id, "rank {} already belongs to another group: restart it", self.rank);
            return Ok(());
        }
        let (segment_id, nccl_id) =
            id.split_first_chunk().context("collective_id must be the one in rank 0's Info answer")?;
        let exchange = match self.exchange.get() {
            Some(exchange) => exchange,
            None => {
                let segment = Segment::open(segment_id, self.rank, self.world_size)?;
                self.exchange.get_or_init(|| Exchange::new(segment))
            }
        };
        ensure!(exchange.segment.id == *segment_id, "collective_id must be the one in rank 0's Info answer");
        ensure!(nccl_id.is_empty() != self.on_gpu(), "rank {} and rank 0 differ in --device", self.rank);
        exchange.rendezvous(timeout)?;
        #[cfg(feature = "cuda")]
        if let Some(nccl) = &self.nccl {
            nccl.join(nccl_id, self.rank, self.world_size)?;
        }
        self.joined_with.get_or_init(|| id.to_vec());
        Ok(())
    }

    /// The sum of every rank's `part`. On CPUs it is f32, and added in rank order on every rank.
    pub fn all_reduce(&self, part: Tensor) -> Result<Tensor> {
        if self.world_size == 1 {
            return Ok(part);
        }
        #[cfg(feature = "cuda")]
        if let Some(nccl) = &self.nccl {
            return nccl.all_reduce(&part);
        }
        let mut values = part.flatten_all()?.to_vec1()?;
        self.joined()?.all_reduce(&mut values)?;
        Ok(Tensor::from_vec(values, part.shape(), &Device::Cpu)?)
    }

    /// Puts every rank's `(rows, columns)` side by side in rank order; the widths may differ.
    /// Rank 0 gets the result, in f32 on the host.
    pub fn gather(&self, part: &Tensor) -> Result<Option<Tensor>> {
        // Copied before it is widened, so that half as much crosses the bus.
        let part = part.contiguous()?.to_device(&Device::Cpu)?.to_dtype(DType::F32)?;
        if self.world_size == 1 {
            return Ok(Some(part));
        }
        let rows = part.dims2()?.0;
        let parts = self.joined()?.gather(&part.flatten_all()?.to_vec1()?)?;
        if self.rank != 0 {
            return Ok(None);
        }
        let parts = parts.into_iter().map(|values| {
            let columns = values.len() / rows.max(1);
            Tensor::from_vec(values, (rows, columns), &Device::Cpu)
        });
        Ok(Some(Tensor::cat(&parts.collect::<Result<Vec<_>, _>>()?, 1)?))
    }

    fn joined(&self) -> Result<&Exchange> {
        self.joined_with.get().and(self.exchange.get()).context("the ranks have not joined: call Warmup")
    }

    fn on_gpu(&self) -> bool {
        cfg_select! {
            feature = "cuda" => self.nccl.is_some(),
            _ => false,
        }
    }
}
