//! Quantized weights on the device: `panels.cuh`.

use anyhow::Result;
use candle_core::Tensor;
use tengen_cuda::{Buffer, Gpu, Input, Kernel, Strided};
use tengen_kernels::{Coded, Codes, Element, Layout, Offsets, PANEL, PanelMap, pack_panel};

use super::rowwise::WARP;
use crate::ops::Ops;

/// Panels in a task of packing.
const TASK_PANELS: usize = 8;

pub struct Panels {
    /// The kernels' `Panels`. It points into the tensors below.
    pub fields: [u32; 34],
    pub words: Tensor,
    _tables: [Option<Tensor>; 3],
    depth: usize,
    rows: usize,
}

impl Panels {
    /// `parts` share a layout.
    pub fn upload(ops: &dyn Ops, parts: &[&dyn Coded], bias: Option<Tensor>) -> Result<Self> {
        let (layout, rows) = (parts[0].layout(), parts.iter().map(|part| part.rows()).sum::<usize>());
        let (Layout { format, inputs, .. }, map, panels) =
            (layout, PanelMap::of(layout), rows.div_ceil(PANEL));
        let packed = ops.map(panels.div_ceil(TASK_PANELS), |task| {
            let own = task * TASK_PANELS..panels.min((task + 1) * TASK_PANELS);
            let mut words = vec![0_u32; own.len() * map.bytes / 4];
            let targets = bytemuck::cast_slice_mut(&mut words).chunks_mut(map.bytes);
            own.zip(targets).for_each(|(index, panel)| pack_panel(parts, &map, index, panel));
            words
        });
        let upload = |words: &Vec<u32>| Tensor::new(words.as_slice(), ops.device());
        let words = Tensor::new(packed.concat(), ops.device())?;
        let tables = [Some(upload(&map.slots)?), inputs.as_ref().map(upload).transpose()?, bias];

        let mut fields = Vec::from(Buffer::of(&words)?.as_words());
        for table in &tables {
            fields.extend(table.as_ref().map(Buffer::of).transpose()?.unwrap_or_default().as_words());
        }
        let (kind, levels) = match format.codes {
            Codes::Table(levels) => (1, levels),
            Codes::Fp8 => (2, [0; 16]),
            _ => (0, [0; 16]),
        };
        fields.extend(bytemuck::cast::<_, [u32; 4]>(levels));
        for size in
            [&[map.stride][..], &map.whole, &map.last, &[map.bytes, layout.depth(), format.codes.bits()]]
                .concat()
        {
            fields.push(size.try_into()?);
        }
        let offsets = match format.offsets {
            Offsets::Symmetric => 0,
            Offsets::ZeroPoints => 1,
            Offsets::Stored => 2,
        };
        let scales = match format.scales {
            Element::Bf16 => 0,
            Element::F16 => 1,
            Element::F32 => 2,
        };
        fields.extend([
            format.codes.centre().into(),
            format.group.ilog2(),
            format.stepped.into(),
            kind,
            offsets,
            scales,
        ]);
        Ok(Self { fields: fields[..].try_into()?, words, _tables: tables, depth: layout.depth(), rows })
    }

    /// Fills `out` with the rows from `first`, or with those of `ids`, which count from there.
    pub fn widen(&self, gpu: &Gpu, out: &Tensor, ids: Option<Input>, first: usize) -> Result<()> {
        let ((rows, width), warps) = (out.dims2()?, self.depth.div_ceil(32));
        let (dtype, in_block) = (out.dtype(), warps.min(8));
        gpu.launch(
            Kernel {
                name: "widen",
                dtype,
                grid: [rows.div_ceil(8), warps.div_ceil(in_block)],
                threads: in_block * WARP,
            },
            &[&Strided::of(out)?, &self.fields, &ids, &[rows, width, first, self.rows]],
        )
    }
}
