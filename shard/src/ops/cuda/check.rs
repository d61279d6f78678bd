//! Holds the fast operations against the portable ones in float32, on the GPU that will serve.

use anyhow::{Context, Result, ensure};
use candle_core::{DType, Device, Tensor};
use tengen_cuda::Gpu;

use super::cases::{Case, SPLIT_CONTEXT, Shapes};
use super::{Cuda, spread};
use crate::ops::Ops;
use crate::ops::portable::Portable;

/// Names the first kernel that fails or gives a wrong result.
pub fn check_kernels(cuda: &Cuda, shapes: &Shapes) -> Result<()> {
    let check =
        |(name, run): (_, _)| compare(&cuda.gpu, cuda, &run).with_context(|| format!("the {name} kernels"));
    shapes.cases().into_iter().try_for_each(check)?;
    check_spread(cuda).context("the kernel that joins logits")
}

/// The portable operations join logits on the host, so there is no case for this.
fn check_spread(cuda: &Cuda) -> Result<()> {
    let x = cuda.tensor((1..=42).map(|value| value as f32).collect(), &[2, 21])?;
    let on_host = |x: &Tensor| x.to_dtype(DType::F32)?.to_device(&Device::Cpu);
    let (result, expected) =
        (on_host(&spread(&cuda.gpu, &x, 13, 40)?)?, on_host(&x)?.pad_with_zeros(1, 13, 6)?);
    ensure!(result.to_vec2::<f32>()? == expected.to_vec2::<f32>()?, "it misplaces values");
    Ok(())
}

/// `ops` call flash attention. A build of it for another GPU gives no error, only memory that it never wrote.
pub fn check_flash(gpu: &Gpu, ops: &dyn Ops, shapes: &Shapes) -> Result<()> {
    shapes.tower.iter().try_for_each(|shape| compare(gpu, ops, &|case| case.tower(*shape)))?;
    shapes.pools.iter().try_for_each(|shape| compare(gpu, ops, &|case| case.attention(*shape, SPLIT_CONTEXT)))
}

pub(super) fn compare(
    gpu: &Gpu,
    ops: &dyn Ops,
    run: &dyn Fn(&mut Case) -> Result<Vec<Tensor>>,
) -> Result<()> {
    // As a share of the largest value in a result: a few of the type's last places.
    let tolerance = match ops.dtype() {
        DType::BF16 => 0.03,
        DType::F16 => 0.004,
        _ => 0.0005,
    };
    let byte_cache = ops.capabilities().kv_dtype == DType::U8;
    let on_host = |ops: &dyn Ops| -> Result<(Vec<Vec<f32>>, bool)> {
        let values = |result: Tensor| Ok(result.to_dtype(DType::F32)?.flatten_all()?.to_vec1()?);
        let mut case = Case::new(ops);
        Ok((run(&mut case)?.into_iter().map(values).collect::<Result<_>>()?, case.used_cache))
    };
    gpu.begin_step(None);
    // The fast form goes first, so that it cannot come upon the right results in freed memory.
    let (results, used_cache) = on_host(ops)?;
    let (expected, _) =
        on_host(&Portable { byte_cache, ..Portable::new(ops.device().clone(), DType::F32, 1) })?;
    // A value that lies between two bytes may round either way, and then the forms are a step apart.
    let tolerance = tolerance + if byte_cache && used_cache { 1.0 / 127.0 } else { 0.0 };
    for (index, (result, expected)) in results.iter().zip(&expected).enumerate() {
        ensure!(result.len() == expected.len(), "result {index} has the wrong size");
        let limit = tolerance * expected.iter().fold(0.0, |largest, value| value.abs().max(largest));
        for (value, expected) in result.iter().zip(expected) {
            ensure!((value - expected).abs() <= limit, "result {index} has {value} in place of {expected}");
        }
    }
    Ok(())
}
