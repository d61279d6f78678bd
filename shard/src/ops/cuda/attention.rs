//! The KV cache on a GPU: `rotary.cu` writes it, and `attention.cu` or, for prompts, flash attention reads it.

use std::rc::Rc;

use anyhow::Result;
use candle_core::{DType, Tensor};
use tengen_cuda::{Gpu, Heap, Input, Kernel, NONE, Strided};
use tengen_proto::BlockId;

use super::rowwise::{self, PACK, WARP};
use super::tasks::{TaskList, Tasks, is_prompt};
use crate::ops::paged::{LayerPages, Pages, Reads, slot};
use crate::ops::{Attention, KvCache, KvKind, KvShape, Pass, Rotary, Sequence};

pub struct Cache {
    pub gpu: Rc<Gpu>,
    pub pages: Pages,
}

impl Cache {
    /// The attention kernel, and how many of a head's values one of its blocks takes.
    fn kernel(&self) -> (&'static str, usize) {
        match self.pages.shape.head_dim {
            _ if self.pages.layers[0].steps.is_some() => ("attend_64_bytes", 64),
            size if !size.is_multiple_of(PACK) => ("attend_64_unaligned", 64),
            65.. if self.pages.layers[0].keys.dtype() != DType::F32 => ("attend_128", 128),
            _ => ("attend_64", 64),
        }
    }

    fn parts(&self) -> usize {
        self.pages.shape.kv_heads * self.pages.shape.head_dim.div_ceil(self.kernel().1)
    }

    fn prompts(
        &self,
        sequences: &[Sequence],
        for_flash: impl Fn(&Sequence) -> bool,
    ) -> Result<Option<Prompts<'_>>> {
        let prompts = Vec::from_iter(sequences.iter().copied().filter(&for_flash));
        if prompts.is_empty() {
            return Ok(None);
        }
        let kinds =
            sequences.iter().flat_map(|sequence| std::iter::repeat_n(for_flash(sequence), sequence.len));
        let tokens =
            Vec::from_iter((0..).zip(kinds).filter_map(|(token, is_prompt)| is_prompt.then_some(token)));
        let tokens = (prompts.len() < sequences.len()).then(|| self.gpu.stage(&tokens));
        Ok(Some(Prompts { reads: self.pages.reads(&prompts)?, tokens }))
    }
}

impl KvCache for Cache {
    fn copy_block(&mut self, source: BlockId, target: BlockId) -> Result<()> {
        self.pages.copy(source.0, target.0)
    }

    fn begin<'a>(&'a mut self, sequences: &'a [Sequence], ropes: &'a [Rotary]) -> Result<Box<dyn Pass + 'a>> {
        let gpu = &*self.gpu;
        let slots = sequences.iter().flat_map(|sequence| {
            (sequence.start..sequence.start + sequence.len)
                .map(|position| [slot(sequence.blocks, position) as u32])
        });
        let takes_all = self.pages.flash_takes(sequences);
        let for_flash = |sequence: &Sequence| {
            self.pages.flash && is_prompt(sequence) && (takes_all || sequence.reach == 0)
        };
        Ok(Box::new(Step {
            cache: self,
            slots: gpu.stage_rows(slots, [NONE]),
            ropes: ropes.iter().map(|rotary| Rope::stage(gpu, rotary)).collect(),
            tasks: Tasks::stage(gpu, self.pages.shape, self.parts(), sequences, for_flash),
            prompts: self.prompts(sequences, for_flash)?,
        }))
    }
}

struct Rope {
    positions: Input,
    frequencies: Input,
    axes: Option<Input>,
    pairs: usize,
    factor: f32,
}

impl Rope {
    fn stage(gpu: &Gpu, Rotary { frequencies, axes, factor, positions, .. }: &Rotary) -> Self {
        let pairs = frequencies[0].len();
        let positions = positions.iter().map(|at| {
            let ([row, column], first) =
                (at.offsets.map(|offset| offset as u32), if at.long { pairs as u32 } else { 0 });
            [at.position as u32, row, column, first, at.query_scale.to_bits()]
        });
        let axes =
            (!axes.is_empty()).then(|| gpu.stage(&Vec::from_iter(axes.iter().map(|axis| *axis as u32))));
        let frequencies = gpu.stage(bytemuck::cast_slice(&frequencies.concat()));
        Self { positions: gpu.stage_rows(positions, [0; 5]), frequencies, axes, pairs, factor: *factor }
    }
}

/// The runs that flash attention takes.
struct Prompts<'a> {
    reads: Reads<'a>,
    /// Their tokens, unless they have all of the step's.
    tokens: Option<Input>,
}

struct Step<'a> {
    cache: &'a Cache,
    slots: Input,
    ropes: Vec<Rope>,
    tasks: Tasks,
    prompts: Option<Prompts<'a>>,
}

impl Step<'_> {
    /// Gives the `heads` queries that each row begins with.
    fn rotate_and_store(
        &self,
        pages: &LayerPages,
        heads: usize,
        qkv: &Tensor,
        attention: &Attention,
    ) -> Result<Tensor> {
        const WARPS: usize = 4;
        let (gpu, KvShape { kv_heads, head_dim, kind, .. }) = (&*self.cache.gpu, self.cache.pages.shape);
        let ((tokens, width), rope) = (qkv.dims2()?, attention.rope.map(|rope| &self.ropes[rope]));
        let stored = if kind == KvKind::Latent { kv_heads } else { 2 * kv_heads };
        let parts = if attention.queries_only { heads } else { heads + stored };
        let queries =
            if heads == 0 { qkv.clone() } else { gpu.tensor((tokens, heads * head_dim), qkv.dtype())? };
        let grid = [(tokens * parts).div_ceil(WARPS), 1];
        gpu.launch(
            Kernel { name: "rotate_and_store", dtype: qkv.dtype(), grid, threads: WARPS * WARP },
            &[
                &[Strided::of(qkv)?, Strided::of(&queries)?],
                &[&pages.keys, &pages.values],
                &pages.steps.as_ref().map_or([None; 2], |steps| steps.each_ref().map(Some)),
                &attention.qk_norm.map_or([None; 2], |weights| weights.each_ref().map(Some)),
                &attention.value_norm,
                &[
                    rope.map(|rope| rope.positions),
                    rope.map(|rope| rope.frequencies),
                    rope.and_then(|rope| rope.axes),
                ],
                &self.slots,
                &[tokens, parts, heads, kv_heads, head_dim, rope.map_or(0, |rope| rope.pairs)],
                &(width < parts * head_dim),
                &[attention.eps, rope.map_or(1.0, |rope| rope.factor)],
            ],
        )?;
        Ok(queries)
    }

    /// Leaves the rows of tokens that have no task as they come.
    fn run(
        &self,
        list: TaskList,
        pages: &LayerPages,
        queries: &Tensor,
        attention: &Attention,
    ) -> Result<Tensor> {
        let (gpu, KvShape { heads, kv_heads, head_dim, window, .. }) =
            (&*self.cache.gpu, self.cache.pages.shape);
        let ((name, slice), parts, dtype) = (self.cache.kernel(), self.cache.parts(), queries.dtype());
        let partials = self.tasks.partial_rows * parts * (slice + 2);
        let partials = (partials > 0).then(|| gpu.tensor(partials, DType::F32)).transpose()?;
        let out = gpu.tensor(queries.shape(), dtype)?;
        // A graph's grid must do for any contexts, so its blocks loop. Most have no task if contexts are short.
        let blocks = (list.count * parts).min(gpu.bucket().map_or(usize::MAX, |_| 2 * gpu.multiprocessors()));
        gpu.launch(
            Kernel { name, dtype, grid: [blocks, 1], threads: 8 * WARP },
            &[
                &[Strided::of(queries)?, Strided::of(&out)?],
                &[&pages.keys, &pages.values],
                &pages.steps.as_ref().map_or([None; 2], |steps| steps.each_ref().map(Some)),
                &[attention.sinks, attention.bias],
                &partials,
                &list.input,
                &Heap,
                &[
                    heads,
                    kv_heads,
                    head_dim,
                    window.unwrap_or(0),
                    attention.bias.map_or(0, |bias| bias.dims()[1] / 2),
                ],
                &[attention.scale, attention.soft_cap.unwrap_or(0.0)],
            ],
        )?;
        Ok(out)
    }
}

impl Pass for Step<'_> {
    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: &Attention) -> Result<Tensor> {
        let Cache { gpu, pages: Pages { layers, shape, .. } } = self.cache;
        let queries = self.rotate_and_store(&layers[layer], shape.heads, qkv, attention)?;
        let Some(Prompts { reads, tokens }) = self.prompts.as_mut().filter(|_| attention.suits_flash())
        else {
            return self.run(self.tasks.all, &layers[layer], &queries, attention);
        };
        let tokens = *tokens;
        let own =
            tokens.map_or_else(|| Ok(queries.clone()), |tokens| rowwise::lookup(gpu, &queries, tokens, 0))?;
        let mixed = match gpu.skips("flash") {
            true => gpu.tensor(own.shape(), own.dtype())?,
            false => reads
                .attend(layer, &own.reshape(((), shape.heads, shape.head_dim))?, attention)?
                .reshape(own.shape())?,
        };
        if tokens.is_none() {
            return Ok(mixed);
        }
        let out = self.run(self.tasks.without_flash, &layers[layer], &queries, attention)?;
        rowwise::place(gpu, &mixed, &out, tokens, 0)?;
        Ok(out)
    }

    fn store(&mut self, layer: usize, kv: &Tensor, attention: &Attention) -> Result<()> {
        self.rotate_and_store(&self.cache.pages.layers[layer], 0, kv, attention).map(drop)
    }
}
