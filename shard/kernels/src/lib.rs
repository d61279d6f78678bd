//! tengen's threaded CPU kernels. They work on slices, and know nothing of models or tensors.
//!
//! Every sum runs in an order that depends neither on the other rows of a batch nor on the thread
//! count, so a row gives the same bits alone and in a batch. Kernels assert their shapes.

mod attention;
mod elementwise;
pub mod logits;
mod matmul;
mod memory;
mod output;
mod pool;
mod recurrent;
mod simd;

use std::sync::{Mutex, OnceLock};

pub use attention::{
    Attention, BLOCK_TOKENS, KvCache, KvElement, KvLayout, QkNorm, Rotary, Sequence, Variant,
};
pub use elementwise::Activation;
pub use matmul::{
    ActivationBits, Coded, CodedRow, Codes, Element, Format, Layout, LowRank, Offsets, PADDING, PANEL,
    PackedMatrix, PanelMap, Quantization, Quantizer, Rows, SectionParts, Weights, pack_panel,
};
pub use memory::OutOfMemory;
pub use recurrent::{Convolution, ConvolutionStates, Rule, Scan, ScanShape, ScanStates, Span};
pub use simd::Isa;

/// The threads, the instruction set and the weight memory that the kernels share.
pub struct Kernels {
    pool: pool::Pool,
    isa: Isa,
    arena: Mutex<memory::Arena>,
}

impl Kernels {
    /// Kernels on `threads` threads, the caller's included, with the best instructions of this CPU.
    pub fn new(threads: usize) -> Self {
        Self::with_isa(threads, Isa::detect())
    }

    pub fn with_isa(threads: usize, isa: Isa) -> Self {
        memory::keep_freed_buffers();
        Self { pool: pool::Pool::new(threads), isa, arena: Mutex::default() }
    }

    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    pub fn isa(&self) -> Isa {
        self.isa
    }

    /// Runs `task` for each index below `count` on the kernels' threads, and keeps the order.
    pub fn map<T: Send>(&self, count: usize, task: impl Fn(usize) -> T + Sync) -> Vec<T> {
        let results: Vec<OnceLock<Mutex<T>>> = (0..count).map(|_| OnceLock::new()).collect();
        self.pool.run(count, &|index| {
            results[index].get_or_init(|| Mutex::new(task(index)));
        });
        results.into_iter().filter_map(|result| result.into_inner()?.into_inner().ok()).collect()
    }
}
