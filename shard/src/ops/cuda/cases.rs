//! Small computations that between them launch every kernel a model needs. Any back end can run them.

use std::ops::Range;
use std::rc::Rc;

use anyhow::Result;
use candle_core::{DType, Tensor};
use tengen_kernels::{Coded, CodedRow, Codes, Element, Format, Layout, Offsets, PADDING};
use tengen_proto::{BLOCK_TOKENS, BlockId};

use crate::elements;
use crate::ops::{
    Activation, Adapted, AddNorm, Attention, Axis, Clamp, Convolution, Gate, KvKind, KvShape, Linear, Mlp,
    NormPart, Ops, Position, Rotary, Router, Routing, Rule, Scan, Selection, Sequence, Span, StateShape,
    Update, Weights,
};

/// The sizes of a model that decide which kernels it launches.
#[derive(Default)]
pub struct Shapes {
    pub pools: Vec<KvShape>,
    /// The heads of a vision tower or of a text encoder.
    pub tower: Option<KvShape>,
    pub states: Option<StateShape>,
    pub routings: Vec<Routing>,
    pub quantized: bool,
    pub adapters: bool,
}

pub type Run = Box<dyn Fn(&mut Case) -> Result<Vec<Tensor>>>;

const GATES: [Gate; 2] = [Gate::Plain(Activation::Silu), Gate::Clamped(Clamp { slope: 1.7, limit: 0.5 })];
/// Long enough for attention to split it.
pub const SPLIT_CONTEXT: usize = 270;

impl Shapes {
    pub(super) fn cases(&self) -> Vec<(&'static str, Run)> {
        let mut cases: Vec<(_, Run)> = vec![
            ("pointwise", Box::new(|case| Ok([case.pointwise(40)?, case.pointwise(27)?].concat()))),
            ("norm", Box::new(|case| Ok([case.norms(520)?, case.norms(27)?].concat()))),
            ("matmul", Box::new(|case| case.products())),
        ];
        if self.quantized {
            cases.push(("quantized matmul", Box::new(|case| case.quantized_products())));
        }
        if self.adapters {
            cases.push(("LoRA", Box::new(|case| case.adapters())));
        }
        cases.extend(self.pools.iter().map(|&shape| {
            ("attention", Box::new(move |case: &mut Case| case.attention(shape, SPLIT_CONTEXT)) as Run)
        }));
        cases.extend(
            self.tower.map(|shape| ("tower", Box::new(move |case: &mut Case| case.tower(shape)) as Run)),
        );
        cases.extend(
            self.states
                .map(|shape| ("recurrent", Box::new(move |case: &mut Case| case.recurrence(shape)) as Run)),
        );
        cases.extend(
            self.routings
                .iter()
                .map(|&routing| ("expert", Box::new(move |case: &mut Case| case.experts(routing)) as Run)),
        );
        cases
    }
}

/// Quantized weights with any codes and scales.
struct Random {
    layout: Layout,
    rows: Vec<CodedRow>,
}

impl Coded for Random {
    fn layout(&self) -> &Layout {
        &self.layout
    }

    fn rows(&self) -> usize {
        self.rows.len()
    }

    fn read(&self, first: usize, rows: &mut [CodedRow]) {
        rows.clone_from_slice(&self.rows[first..first + rows.len()]);
    }
}

/// A back end, and the same inputs for each.
pub struct Case<'a> {
    ops: &'a dyn Ops,
    state: u32,
    pub used_cache: bool,
}

impl<'a> Case<'a> {
    pub fn new(ops: &'a dyn Ops) -> Self {
        Self { ops, state: 1, used_cache: false }
    }

    /// Multiples of 1/64 from -1 to 1, which every type holds exactly.
    fn values(&mut self, count: usize) -> Vec<f32> {
        let next = |_| {
            self.state = self.state.wrapping_mul(1_664_525).wrapping_add(1_013_904_223);
            (self.state >> 25) as f32 / 64.0 - 1.0
        };
        (0..count).map(next).collect()
    }

    fn tensor(&mut self, shape: &[usize]) -> Result<Tensor> {
        self.ops.tensor(self.values(shape.iter().product()), shape)
    }

    fn floats(&mut self, shape: &[usize]) -> Result<Tensor> {
        Ok(self.tensor(shape)?.to_dtype(DType::F32)?)
    }

    fn linear(&mut self, rows: usize, columns: usize) -> Result<Box<dyn Linear>> {
        let weights = Vec::from_iter(self.values(rows * columns).into_iter().map(|weight| weight / 8.0));
        self.ops.linear(&[Weights::Floats(elements::view_of(&weights, columns))], Some(self.values(rows)))
    }

    /// If it is `reversed`, its inputs come last to first, after some padding.
    fn coded(&mut self, format: Format, rows: usize, columns: usize, reversed: bool) -> Random {
        let mut layout = Layout::regular(format, columns + 3, 2);
        let input = |place: usize| {
            (columns + 2).checked_sub(place).filter(|_| place >= 3).map_or(PADDING, |at| at as u32)
        };
        (layout.columns, layout.inputs) =
            (columns, reversed.then(|| (0..layout.depth()).map(input).collect()));
        let bits = format.codes.bits();
        let (unit, step) =
            (1.0 / (8 << bits) as f32, |value: f32| if format.stepped { (2.9 * value) as i8 } else { 1 });
        let mut rows = vec![layout.blank_row(); rows];
        for CodedRow { codes, steps, scales } in &mut rows {
            *codes = self
                .values(codes.len())
                .iter()
                .map(|value| (value * 127.0 + self.values(1)[0]) as i8 as u8 >> (8 - bits))
                .collect();
            *steps = self.values(2 * steps.len()).as_chunks().0.iter().map(|pair| pair.map(step)).collect();
            let second = if format.offsets == Offsets::ZeroPoints { 64.0 / 8.0 } else { 0.125 };
            *scales = self
                .values(2 * scales.len())
                .as_chunks()
                .0
                .iter()
                .map(|[a, b]| [a * unit, b * second])
                .collect();
        }
        Random { layout, rows }
    }

    fn quantized_products(&mut self) -> Result<Vec<Tensor>> {
        use {Codes::*, Element::*, Offsets::*};
        let format =
            |codes, offsets, group, scales, stepped| Format { codes, offsets, group, scales, stepped };
        let formats = [
            (format(Int4, Stored, 32, F16, true), 600),
            (format(Int5, ZeroPoints, 32, Bf16, false), 61),
            (format(Int6, Symmetric, 16, F16, true), 44),
            (format(Int8, ZeroPoints, 32, F32, false), 72),
            (format(Table(std::array::from_fn(|code| 9 - code as i8 * 2)), Symmetric, 32, Bf16, false), 64),
            (format(Fp8, Symmetric, 32, F32, false), 40),
        ];
        let (tokens, mut results) = (self.ops.tokens(&[7, 0, 15, 27, 28]), Vec::new());
        for (index, (format, inputs)) in formats.into_iter().enumerate() {
            let parts = [self.coded(format, 21, inputs, false), self.coded(format, 9, inputs, true)];
            let floats = self.values(2 * inputs);
            let parts = [
                Weights::Coded(&parts[0]),
                Weights::Coded(&parts[1]),
                Weights::Floats(elements::view_of(&floats, inputs)),
            ];
            let (bias, used) = (self.values(32), if index == 0 { 3 } else { 2 });
            let linear =
                || self.ops.linear(&parts[..used], Some(bias[..if index == 0 { 32 } else { 30 }].into()));
            let (linear, heads) = (linear()?, self.ops.by_head(vec![linear()?, linear()?])?);
            for rows in [3, 19, 70] {
                results.push(self.ops.gated(&*linear, &self.tensor(&[rows, inputs])?, GATES[0])?);
            }
            results.push(heads.apply(&self.tensor(&[4, inputs])?)?);
            let table = self.ops.linear(&parts[index % 2..][..1], None)?;
            results.push(table.lookup(&tokens, 7)?);
        }
        Ok(results)
    }

    fn pointwise(&mut self, width: usize) -> Result<Vec<Tensor>> {
        use Activation::{Gelu, GeluTanh, QuickGelu, Relu, Silu};
        let (ops, x) = (self.ops, (self.tensor(&[9, width])? * 4.0)?);
        let y = self.tensor(&[9, 2 * width])?.narrow(1, width, width)?;
        let mut results = vec![
            ops.add_scaled(&x, &y, 0.25)?,
            ops.multiply(&x, &y)?,
            ops.scale(&x, 3.0)?,
            ops.soft_cap(&x, 2.0)?,
            ops.sigmoid_gated(&y, &x)?,
            ops.sigmoid_gated(&y, &x.narrow(1, 0, 1)?)?,
            ops.concatenate(&[x.clone(), y.clone()])?,
            self.linear(20, width)?.lookup(&ops.tokens(&[7, 0, 26, 27, 8]), 7)?,
        ];
        for activation in [Silu, Gelu, GeluTanh, QuickGelu, Relu] {
            results.push(ops.activate_times(&x, activation, &y)?);
        }
        Ok(results)
    }

    fn norms(&mut self, width: usize) -> Result<Vec<Tensor>> {
        let (ops, x, y) = (self.ops, self.tensor(&[3, width])?, self.tensor(&[3, width])?);
        let (weight, y_weight) = (&self.tensor(&[width])?, &self.tensor(&[width])?);
        let plain = AddNorm { y_weight: None, scale: None, gain: None, weight, eps: 0.01 };
        let full = AddNorm { y_weight: Some(y_weight), scale: Some(0.5), gain: Some(1.5), ..plain };
        let (plain, full) = (ops.add_norm(&x, &y, &plain)?, ops.add_norm(&x, &y, &full)?);
        let part = NormPart { group: 1, groups: 3, width: 2 * width };
        let squares = ops.sum_squares(&x, part)?;
        let split = ops.norm_by_squares(&x, &squares, part, 0.01)?;
        Ok(vec![
            ops.rms_norm(&x, weight, 0.01)?,
            plain.sum,
            plain.normed,
            full.sum,
            full.normed,
            squares,
            split,
        ])
    }

    fn products(&mut self) -> Result<Vec<Tensor>> {
        let mut results = Vec::new();
        for (rows, inputs, outputs) in
            [(1, 2120, 44), (5, 27, 18), (13, 600, 48), (16, 27, 150), (70, 96, 48)]
        {
            let (x, linear) = (self.tensor(&[rows, inputs])?, self.linear(outputs, inputs)?);
            results.extend([linear.apply(&x)?, linear.apply_unrounded(&x)?]);
            for gate in GATES {
                results.push(self.ops.gated(&*linear, &x, gate)?);
            }
            let heads = self.ops.by_head(vec![linear, self.linear(outputs, inputs)?])?;
            results.push(heads.apply(&self.tensor(&[2 * rows, inputs + 8])?.narrow(1, 8, inputs)?)?);
        }
        Ok(results)
    }

    pub fn experts(&mut self, routing: Routing) -> Result<Vec<Tensor>> {
        let (Routing { experts, chosen, .. }, hidden, width) = (routing, 40, 24);
        let mlp = |_| {
            Ok(Mlp {
                gate_up: self.linear(2 * width, hidden)?,
                gate: GATES[0],
                down: self.linear(hidden, width)?,
            })
        };
        let mlps = (0..experts).map(mlp).collect::<Result<_>>()?;
        let router = Router { routing, bias: self.values(experts), scales: Some(self.values(experts)) };
        let layer = self.ops.experts(router, mlps)?;
        // One token, and enough to fill the larger tiles.
        let run = |tokens| {
            layer.apply(self.ops, &self.floats(&[tokens, experts])?, &self.tensor(&[tokens, hidden])?)
        };
        [1, (17 * experts).div_ceil(chosen)].into_iter().map(run).collect()
    }

    /// A layer that the first of three adapters changes in two places, and the last in one.
    fn adapted(
        &mut self,
        outputs: usize,
        inputs: usize,
        selection: &Rc<Selection>,
    ) -> Result<Box<dyn Linear>> {
        let mut update = |rank: usize, outputs: Range<usize>| {
            let down = self.values(rank * inputs).into_iter().map(|weight| weight / 8.0).collect();
            Update { down, up: self.values(outputs.len() * rank), outputs }
        };
        let updates =
            [vec![update(3, 0..5), update(8, 7..outputs)], Vec::new(), vec![update(16, 0..outputs)]];
        let updates = self.ops.low_rank(&updates, outputs)?;
        Ok(Box::new(Adapted { base: self.linear(outputs, inputs)?, updates, selection: selection.clone() }))
    }

    fn adapters(&mut self) -> Result<Vec<Tensor>> {
        let (selection, inputs) = (Rc::new(Selection::default()), 268);
        let (x, linear) = (self.tensor(&[5, inputs])?, self.adapted(40, inputs, &selection)?);
        let heads = self.ops.by_head(vec![self.linear(16, 24)?, self.adapted(16, 24, &selection)?])?;
        let mlp = |_| {
            let (gate_up, down) = (self.adapted(16, 24, &selection)?, self.adapted(24, 8, &selection)?);
            Ok(Mlp { gate_up, gate: GATES[0], down })
        };
        let mlps = (0..3).map(mlp).collect::<Result<_>>()?;
        let routing = Routing { experts: 3, chosen: 2, width: 8, normalized: true, groups: None };
        let experts = self.ops.experts(Router { routing, bias: Vec::new(), scales: None }, mlps)?;
        selection.set(self.ops, vec![1, 0, 3, 2, 1]);
        Ok(vec![
            linear.apply_unrounded(&x)?,
            self.ops.gated(&*linear, &x, GATES[0])?,
            heads.apply(&self.tensor(&[10, 24])?)?,
            experts.apply(self.ops, &self.floats(&[5, 3])?, &self.tensor(&[5, 24])?)?,
        ])
    }

    /// Prompts, and then decoding beside another prompt: plainly, and then with every option.
    pub fn attention(&mut self, shape: KvShape, context: usize) -> Result<Vec<Tensor>> {
        let (KvShape { head_dim, kind, .. }, kv_heads) = (shape, shape.kv_heads.min(2));
        let heads = shape.heads / shape.kv_heads * kv_heads;
        self.used_cache = true;
        let (qk_norm, value_norm) =
            ([self.tensor(&[head_dim])?, self.tensor(&[head_dim])?], self.tensor(&[head_dim])?);
        let (sinks, frequencies) =
            (self.tensor(&[heads])?, [self.values(head_dim / 2), self.values(head_dim / 2)]);
        let plain = Attention {
            scale: 4.0 / (head_dim as f32).sqrt(),
            rope: Some(0),
            eps: 0.01,
            ..Attention::default()
        };
        let value_norm = (kind != KvKind::Latent).then_some(&value_norm);
        let full =
            Attention { soft_cap: Some(2.0), rope: Some(1), qk_norm: Some(&qk_norm), value_norm, ..plain };

        let long = (context + 1).div_ceil(BLOCK_TOKENS);
        let blocks = Vec::from_iter((0..long as u32 + 4).rev());
        let run = |start, len, first| Sequence::causal(start, len, &blocks[first..]);
        // Text, and then a picture that attends both ways.
        let prompts = [run(0, context, 0), run(0, 20, long), Sequence { reach: 37, ..run(20, 17, long) }];
        let axes =
            Vec::from_iter([Axis::Time, Axis::Row, Axis::Column].into_iter().cycle().take(head_dim / 2));
        let mixed = [run(context, 1, 0), run(0, 12, long + 2), run(37, 3, long)];
        let mut results = Vec::new();
        for (attention, window) in [(plain, shape.window), (full, Some(45))] {
            let shape = KvShape { layers: 1, blocks: blocks.len(), heads, kv_heads, window, ..shape };
            let mut cache = self.ops.kv_cache(shape)?;
            let own_values = kind != KvKind::Latent && attention.value_norm.is_none();
            let width = (heads + kv_heads * (1 + usize::from(own_values))) * head_dim;
            for (sequences, is_mixed) in [(prompts, false), (mixed, true)] {
                let positions = sequences.iter().flat_map(|run| run.start..run.start + run.len);
                let ropes = [(head_dim / 2, if own_values { 1.5 } else { 1.0 }), (head_dim.div_ceil(4), 1.0)]
                    .map(|(pairs, query_scale)| {
                        let at = |position| Position {
                            position,
                            offsets: [position / 7, position % 7],
                            long: position % 2 == 1,
                            query_scale,
                        };
                        Rotary::new(
                            frequencies.each_ref().map(|all| &all[..pairs]),
                            &axes[..pairs],
                            1.125,
                            positions.clone().map(at).collect(),
                        )
                    });
                let (qkv, mut pass) =
                    (self.tensor(&[positions.count(), width])?, cache.begin(&sequences, &ropes)?);
                results.push(pass.attend(0, &qkv, &attention)?);
                if is_mixed {
                    let again = Attention {
                        queries_only: true,
                        sinks: Some(&sinks),
                        value_norm: None,
                        rope: None,
                        ..attention
                    };
                    results.push(pass.attend(0, &qkv.narrow(1, 0, heads * head_dim)?, &again)?);
                }
                drop(pass);
                cache.copy_block(BlockId(blocks[0]), BlockId(blocks[long + 3]))?;
            }
        }
        Ok(results)
    }

    /// Stores the patches of two windows, and then lets some of each attend to all of theirs.
    pub fn tower(&mut self, shape: KvShape) -> Result<Vec<Tensor>> {
        let shape = KvShape { blocks: 3, heads: shape.heads / shape.kv_heads, kv_heads: 1, ..shape };
        let (mut cache, KvShape { heads, head_dim, .. }) = (self.ops.scratch_cache(shape)?, shape);
        let attention = Attention { scale: 4.0 / (head_dim as f32).sqrt(), ..Attention::default() };
        let whole = [(44, &[2, 0][..]), (12, &[1])].map(|(len, blocks)| Sequence {
            start: 0,
            len,
            reach: len,
            blocks,
        });
        cache.begin(&whole, &[])?.store(0, &self.tensor(&[56, 2 * head_dim])?, &attention)?;
        let some = [Sequence { start: 25, len: 19, ..whole[0] }, Sequence { len: 10, ..whole[1] }];
        let (queries, attention) =
            (self.tensor(&[29, heads * head_dim])?, Attention { queries_only: true, ..attention });
        let (bias, mut pass) = (self.floats(&[heads, 9])?, cache.begin(&some, &[])?);
        [attention, Attention { bias: Some(&bias), ..attention }]
            .iter()
            .map(|attention| pass.attend(0, &queries, attention))
            .collect()
    }

    /// Through copies of states, and tokens that are not committed.
    pub fn recurrence(&mut self, shape: StateShape) -> Result<Vec<Tensor>> {
        let span = |state, fresh, len, committed| Span { state, fresh, len, committed };
        let steps = [
            vec![span(0, true, 35, 33), span(1, true, 1, 0)],
            vec![span(1, false, 2, 1), span(2, false, 3, 3), span(0, false, 1, 1)],
            vec![span(0, true, 1, 1), span(1, false, 1, 1)],
        ];
        let (StateShape { channels, taps, .. }, heads) =
            (shape, shape.scan.map_or(1, |scan| scan.value_heads));
        let (weights, bias) = (self.floats(&[taps, channels])?, self.floats(&[channels])?);
        let convolution = Convolution { weights, bias, activation: Some(Activation::Silu) };
        let mut results = Vec::new();
        for rule in [Rule::Delta, Rule::Mamba { min_step: 0.4, max_step: 1.0 }] {
            let log_decay = self.floats(&[heads])?.abs()?.neg()?;
            let scan =
                Scan { rule, log_decay, step_bias: self.floats(&[heads])?, skip: self.floats(&[heads])? };
            let mut states = self.ops.states(StateShape { layers: 2, ..shape }, 3)?;
            for spans in &steps {
                let tokens = spans.iter().map(|span| span.len).sum();
                let (x, gates) =
                    (self.tensor(&[tokens, channels])?, self.tensor(&[tokens, heads * rule.gates()])?);
                states.begin(spans);
                results.push(states.convolve(1, &x, &convolution, spans)?);
                results.extend(shape.scan.map(|_| states.scan(1, &x, &gates, &scan, spans)).transpose()?);
                states.copy(0, 2)?;
            }
        }
        Ok(results)
    }
}
