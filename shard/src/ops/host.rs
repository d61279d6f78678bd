//! Lends the values of f32 tensors on the CPU as slices, without copying them.

use anyhow::{Result, bail};
use candle_core::{Storage, Tensor};

pub fn read<const N: usize, T>(tensors: [&Tensor; N], with: impl FnOnce([&[f32]; N]) -> T) -> Result<T> {
    read_all(&tensors, |slices| with(std::array::from_fn(|index| slices[index])))
}

pub fn read_all<T>(tensors: &[&Tensor], with: impl FnOnce(&[&[f32]]) -> T) -> Result<T> {
    let tensors = tensors.iter().map(|tensor| tensor.contiguous()).collect::<Result<Vec<_>, _>>()?;
    let held: Vec<_> = tensors.iter().map(Tensor::storage_and_layout).collect();
    let mut slices = Vec::with_capacity(held.len());
    for (storage, layout) in &held {
        let Storage::Cpu(storage) = &**storage else { bail!("the tensor is not on the CPU") };
        slices.push(&storage.as_slice()?[layout.start_offset()..][..layout.shape().elem_count()]);
    }
    Ok(with(&slices))
}
