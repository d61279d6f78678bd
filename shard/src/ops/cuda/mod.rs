//! The operations on our own CUDA kernels, with cuBLAS for large products. A decode step asks nothing of candle.

mod attention;
mod cases;
mod check;
mod experts;
mod low_rank;
mod matmul;
mod panels;
mod rowwise;
mod states;
mod tasks;
#[cfg(all(test, any(feature = "cuda", feature = "cuda-emulation")))]
mod tests;

use std::rc::Rc;

use anyhow::Result;
use candle_core::{DType, Device, Tensor};
use tengen_cuda::Gpu;

use self::attention::Cache;
pub use self::cases::{SPLIT_CONTEXT, Shapes};
pub use self::check::{check_flash, check_kernels};
use self::experts::RoutedOnGpu;
use self::low_rank::Updates;
use self::matmul::{Matrix, Stack};
pub use self::rowwise::spread;
use self::rowwise::{Function, Pointwise};
use self::states::CudaStates;
pub use self::tasks::most_heap_words;
use super::lora::Factors;
use super::portable::Portable;
use super::{
    Activation, Adapted, AddNorm, Bias, ByHead, CHEAP_TOKENS_ON_GPU, Capabilities, Experts, Gate, KvCache,
    KvShape, Linear, LowRank, Mlp, NormPart, Ops, Residual, Router, StateShape, States, Tokens, Update,
    Weights,
};

pub struct Cuda {
    pub gpu: Rc<Gpu>,
    /// On the same device. It loads the weights, and runs what only the vision tower needs.
    pub portable: Portable,
}

impl Ops for Cuda {
    fn capabilities(&self) -> Capabilities {
        Capabilities {
            name: "CUDA".into(),
            cuda_kernels: true,
            cheap_step_tokens: CHEAP_TOKENS_ON_GPU,
            default_draft_tokens: 0,
            ..self.portable.capabilities()
        }
    }

    fn device(&self) -> &Device {
        self.portable.device()
    }

    fn dtype(&self) -> DType {
        self.portable.dtype()
    }

    fn linear(&self, parts: &[Weights], bias: Bias) -> Result<Box<dyn Linear>> {
        Ok(Box::new(Matrix::new(self, parts, bias)?))
    }

    fn low_rank(&self, updates: &[Vec<Update>], outputs: usize) -> Result<Box<dyn LowRank>> {
        Ok(Box::new(Updates::new(&self.gpu, Factors::new(self, updates, outputs)?)?))
    }

    fn by_head(&self, linears: Vec<Box<dyn Linear>>) -> Result<Box<dyn ByHead>> {
        Ok(Box::new(Stack::new(&self.gpu, linears)?))
    }

    fn experts(&self, router: Router, mlps: Vec<Mlp>) -> Result<Box<dyn Experts>> {
        Ok(Box::new(RoutedOnGpu::new(&self.gpu, router, mlps)?))
    }

    fn kv_cache(&self, shape: KvShape) -> Result<Box<dyn KvCache>> {
        let pages = self.portable.pages(shape)?;
        Ok(Box::new(Cache { gpu: self.gpu.clone(), pages }))
    }

    fn scratch_cache(&self, shape: KvShape) -> Result<Box<dyn KvCache>> {
        let portable = Portable { byte_cache: false, ..self.portable.clone() };
        Self { gpu: self.gpu.clone(), portable }.kv_cache(shape)
    }

    fn states(&self, shape: StateShape, count: usize) -> Result<Box<dyn States>> {
        Ok(Box::new(CudaStates::new(self.gpu.clone(), shape, count)?))
    }

    fn tokens<'a>(&self, ids: &'a [u32]) -> Tokens<'a> {
        Tokens { ids, staged: Some(self.gpu.stage_rows(ids.iter().map(|id| [*id]), [0])) }
    }

    fn begin_piece(&self) {
        self.gpu.begin_step(None);
    }

    fn begin_layer(&self) {
        self.gpu.begin_layer();
    }

    fn add(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        self.add_scaled(x, y, 1.0)
    }

    fn add_scaled(&self, x: &Tensor, y: &Tensor, scale: f32) -> Result<Tensor> {
        Pointwise { adds: true, scale, ..Pointwise::of(x, Some(y)) }.run(&self.gpu)
    }

    fn multiply(&self, x: &Tensor, y: &Tensor) -> Result<Tensor> {
        Pointwise::of(x, Some(y)).run(&self.gpu)
    }

    fn scale(&self, x: &Tensor, factor: f64) -> Result<Tensor> {
        Pointwise { scale: factor as f32, ..Pointwise::of(x, None) }.run(&self.gpu)
    }

    fn soft_cap(&self, x: &Tensor, cap: f64) -> Result<Tensor> {
        Pointwise { function: Function::SoftCap(cap as f32), ..Pointwise::of(x, None) }.run(&self.gpu)
    }

    fn sigmoid_gated(&self, x: &Tensor, gate: &Tensor) -> Result<Tensor> {
        Pointwise { function: Function::Sigmoid, ..Pointwise::of(gate, Some(x)) }.run(&self.gpu)
    }

    fn concatenate(&self, parts: &[Tensor]) -> Result<Tensor> {
        rowwise::concatenate(&self.gpu, parts)
    }

    fn rms_norm(&self, x: &Tensor, weight: &Tensor, eps: f32) -> Result<Tensor> {
        let how = AddNorm { y_weight: None, scale: None, gain: None, weight, eps };
        Ok(rowwise::add_norm(&self.gpu, x, None, &how)?.normed)
    }

    fn add_norm(&self, x: &Tensor, y: &Tensor, how: &AddNorm) -> Result<Residual> {
        rowwise::add_norm(&self.gpu, x, Some(y), how)
    }

    fn sum_squares(&self, x: &Tensor, part: NormPart) -> Result<Tensor> {
        rowwise::sum_squares(&self.gpu, x, part)
    }

    fn norm_by_squares(&self, x: &Tensor, squares: &Tensor, part: NormPart, eps: f32) -> Result<Tensor> {
        rowwise::norm_by_squares(&self.gpu, x, squares, part, eps)
    }

    fn layer_norm(&self, x: &Tensor, weight: &Tensor, bias: &Tensor, eps: f32) -> Result<Tensor> {
        self.portable.layer_norm(x, weight, bias, eps)
    }

    fn activate(&self, x: &Tensor, activation: Activation) -> Result<Tensor> {
        Pointwise { function: Gate::Plain(activation).into(), ..Pointwise::of(x, None) }.run(&self.gpu)
    }

    fn activate_times(&self, gate: &Tensor, activation: Activation, y: &Tensor) -> Result<Tensor> {
        Pointwise { function: Gate::Plain(activation).into(), ..Pointwise::of(gate, Some(y)) }.run(&self.gpu)
    }

    fn gated(&self, gate_up: &dyn Linear, x: &Tensor, gate: Gate) -> Result<Tensor> {
        let matrix = Matrix::of(gate_up)?;
        match Adapted::of(gate_up) {
            Some(adapted) => matrix.gated(adapted.apply(x)?, Some(gate)),
            None => matrix.multiply(x, Some(gate)),
        }
    }

    fn weighted_sums(&self, parts: &[Tensor], terms: &[(f32, u32)], each: usize) -> Result<Tensor> {
        self.portable.weighted_sums(parts, terms, each)
    }

    fn each(&self, count: usize, task: &(dyn Fn(usize) + Sync)) {
        self.portable.each(count, task);
    }
}
