//! Lends the values of f32 tensors on the CPU as slices, without copying them.

use anyhow::{Result, bail};
use candle_core::{CpuStorage, InplaceOp1, Layout, Storage, Tensor};

pub fn read<const N: usize, T>(tensors: [&Tensor; N], with: impl FnOnce([&[f32]; N]) -> T) -> Result<T> {
    read_optional(tensors.map(Some), with)
}

/// A missing tensor gives an empty slice. Every operation comes through here, so it avoids allocating.
pub fn read_optional<const N: usize, T>(
    tensors: [Option<&Tensor>; N],
    with: impl FnOnce([&[f32]; N]) -> T,
) -> Result<T> {
    let mut contiguous = [const { None }; N];
    for (own, tensor) in contiguous.iter_mut().zip(tensors) {
        *own = tensor.map(Tensor::contiguous).transpose()?;
    }
    let held = contiguous.each_ref().map(|tensor| tensor.as_ref().map(Tensor::storage_and_layout));
    let mut slices: [&[f32]; N] = [&[]; N];
    for (slice, held) in slices.iter_mut().zip(&held) {
        if let Some((storage, layout)) = held {
            *slice = values(storage, layout)?;
        }
    }
    Ok(with(slices))
}

pub fn read_all<T>(tensors: &[Tensor], with: impl FnOnce(&[&[f32]]) -> T) -> Result<T> {
    let tensors = tensors.iter().map(Tensor::contiguous).collect::<Result<Vec<_>, _>>()?;
    let held: Vec<_> = tensors.iter().map(Tensor::storage_and_layout).collect();
    Ok(with(&held.iter().map(|(storage, layout)| values(storage, layout)).collect::<Result<Vec<_>>>()?))
}

/// Changes a contiguous tensor in place.
pub fn write(tensor: &Tensor, change: impl Fn(&mut [f32])) -> Result<()> {
    struct Change<F>(F);
    impl<F: Fn(&mut [f32])> InplaceOp1 for Change<F> {
        fn name(&self) -> &'static str {
            "write"
        }

        fn cpu_fwd(&self, storage: &mut CpuStorage, layout: &Layout) -> candle_core::Result<()> {
            let (CpuStorage::F32(values), Some((start, end))) = (storage, layout.contiguous_offsets()) else {
                candle_core::bail!("the tensor is not contiguous f32");
            };
            self.0(&mut values[start..end]);
            Ok(())
        }
    }
    Ok(tensor.inplace_op1(&Change(change))?)
}

fn values<'a>(storage: &'a Storage, layout: &Layout) -> Result<&'a [f32]> {
    let Storage::Cpu(storage) = storage else { bail!("the tensor is not on the CPU") };
    Ok(&storage.as_slice()?[layout.start_offset()..][..layout.shape().elem_count()])
}
