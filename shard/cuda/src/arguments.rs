//! Lays out a kernel's arguments as the fields of its C++ struct.

use anyhow::{Result, bail, ensure};
use candle_core::{CpuStorage, Storage, Tensor};

/// Tells a kernel that an index is absent.
pub const NONE: u32 = u32::MAX;

/// Values that lie together on the device: the kernels' `Buffer`. By default it is absent.
#[derive(Clone, Default)]
pub struct Buffer {
    pub(crate) address: u64,
    pub(crate) bytes: usize,
    /// Keeps the memory alive for as long as a graph may use it.
    owner: Option<Tensor>,
}

/// A matrix whose rows may have gaps between them: the kernels' `Rows`. By default it is absent.
#[derive(Clone, Default)]
pub struct Strided {
    pub(crate) buffer: Buffer,
    pub(crate) stride: usize,
}

impl Buffer {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        ensure!(tensor.is_contiguous(), "a kernel needs a contiguous tensor");
        Self::spanning(tensor, tensor.elem_count())
    }

    fn spanning(tensor: &Tensor, count: usize) -> Result<Self> {
        let ((storage, layout), size) = (tensor.storage_and_layout(), tensor.dtype().size_in_bytes());
        let base = match &*storage {
            Storage::Cpu(CpuStorage::BF16(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::F16(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::F32(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::U8(values)) => values.as_ptr() as u64,
            Storage::Cpu(CpuStorage::U32(values)) => values.as_ptr() as u64,
            #[cfg(feature = "cuda")]
            Storage::Cuda(storage) => device_address(storage)?,
            _ => bail!("no kernel takes {:?}", tensor.dtype()),
        };
        let address = base + (layout.start_offset() * size) as u64;
        Ok(Self { address, bytes: count * size, owner: Some(tensor.clone()) })
    }

    pub(crate) fn words(&self, first: usize, count: usize) -> Self {
        Self { address: self.address + 4 * first as u64, bytes: 4 * count, owner: self.owner.clone() }
    }

    /// Its form in a table on the device. Whoever holds the table must keep the tensor alive.
    pub fn as_words(&self) -> [u32; 4] {
        bytemuck::cast([self.address, self.bytes as u64])
    }
}

#[cfg(feature = "cuda")]
fn device_address(storage: &candle_core::CudaStorage) -> Result<u64> {
    use candle_core::cuda_backend::CudaStorageSlice::{BF16, F16, F32, U8, U32};
    use cudarc::driver::DevicePtr;

    Ok(match &storage.slice {
        BF16(values) => values.device_ptr(values.stream()).0,
        F16(values) => values.device_ptr(values.stream()).0,
        F32(values) => values.device_ptr(values.stream()).0,
        U8(values) => values.device_ptr(values.stream()).0,
        U32(values) => values.device_ptr(values.stream()).0,
        _ => bail!("no kernel takes this type"),
    })
}

impl Strided {
    pub fn of(tensor: &Tensor) -> Result<Self> {
        let ((rows, width), strides) = (tensor.dims2()?, tensor.stride());
        ensure!(width == 1 || strides[1] == 1, "a kernel needs each row's values side by side");
        let count = rows.saturating_sub(1) * strides[0] + width;
        Ok(Self { buffer: Buffer::spanning(tensor, count)?, stride: strides[0] })
    }

    pub fn of_any(tensor: Option<&Tensor>) -> Result<Self> {
        tensor.map_or_else(|| Ok(Self::default()), Self::of)
    }

    /// Whether every row starts on 16 bytes, whatever its type.
    pub fn is_aligned(&self) -> bool {
        self.buffer.address.is_multiple_of(16) && self.stride.is_multiple_of(8)
    }

    #[cfg(any(feature = "cuda", feature = "cuda-emulation"))]
    pub(crate) fn tensor(&self) -> Result<&Tensor> {
        anyhow::Context::context(self.buffer.owner.as_ref(), "a product lacks a matrix")
    }
}

/// The fields written so far.
pub struct Fields<'a> {
    words: Vec<u32>,
    owners: Vec<Tensor>,
    /// Gives the step's inputs, and then its heap.
    pub(crate) staged: &'a dyn Fn() -> Result<[Buffer; 2]>,
}

impl<'a> Fields<'a> {
    pub(crate) fn new(staged: &'a dyn Fn() -> Result<[Buffer; 2]>) -> Self {
        Self { words: Vec::with_capacity(64), owners: Vec::with_capacity(8), staged }
    }

    fn align(&mut self) {
        self.words.resize(self.words.len().next_multiple_of(2), 0);
    }

    /// The struct, and the tensors that it points into.
    pub(crate) fn finish(mut self) -> (Vec<u64>, Vec<Tensor>) {
        self.align();
        (self.words.as_chunks::<2>().0.iter().map(|pair| bytemuck::cast(*pair)).collect(), self.owners)
    }
}

/// One field or more of a kernel's struct.
pub trait Argument {
    fn write(&self, fields: &mut Fields) -> Result<()>;
}

impl Argument for u32 {
    fn write(&self, fields: &mut Fields) -> Result<()> {
        fields.words.push(*self);
        Ok(())
    }
}

impl Argument for usize {
    fn write(&self, fields: &mut Fields) -> Result<()> {
        u32::try_from(*self)?.write(fields)
    }
}

impl Argument for bool {
    fn write(&self, fields: &mut Fields) -> Result<()> {
        u32::from(*self).write(fields)
    }
}

impl Argument for f32 {
    fn write(&self, fields: &mut Fields) -> Result<()> {
        self.to_bits().write(fields)
    }
}

impl<A: Argument, const N: usize> Argument for [A; N] {
    fn write(&self, fields: &mut Fields) -> Result<()> {
        self.iter().try_for_each(|argument| argument.write(fields))
    }
}

impl Argument for Buffer {
    fn write(&self, fields: &mut Fields) -> Result<()> {
        fields.align();
        fields.owners.extend(self.owner.clone());
        self.as_words().write(fields)
    }
}

impl Argument for Strided {
    fn write(&self, fields: &mut Fields) -> Result<()> {
        self.buffer.write(fields)?;
        bytemuck::cast::<_, [u32; 2]>(self.stride as u64).write(fields)
    }
}

impl Argument for Tensor {
    fn write(&self, fields: &mut Fields) -> Result<()> {
        Buffer::of(self)?.write(fields)
    }
}

impl<A: Argument> Argument for &A {
    fn write(&self, fields: &mut Fields) -> Result<()> {
        A::write(self, fields)
    }
}

/// For arguments that are buffers.
impl<A: Argument> Argument for Option<A> {
    fn write(&self, fields: &mut Fields) -> Result<()> {
        match self {
            Some(buffer) => buffer.write(fields),
            None => Buffer::default().write(fields),
        }
    }
}
