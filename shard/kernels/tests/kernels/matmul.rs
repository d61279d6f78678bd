//! Products in every weight format against the triple loop, and against themselves row by row.

use half::{bf16, f16};
use proptest::prelude::*;
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use tengen_kernels::{
    Coded, CodedRow, Codes, Element, Format, Layout, Offsets, PADDING, PackedMatrix, Quantization, Rows,
    Weights,
};

use super::*;

/// The values as a checkpoint would hold them after one odd byte, and what they then are.
fn stored(values: &[f32], element: Element) -> (Vec<u8>, Vec<f32>) {
    let (bytes, values): (Vec<_>, _) = (values.iter())
        .map(|&value| match element {
            Element::Bf16 => (bf16::from_f32(value).to_le_bytes().to_vec(), bf16::from_f32(value).to_f32()),
            Element::F16 => (f16::from_f32(value).to_le_bytes().to_vec(), f16::from_f32(value).to_f32()),
            Element::F32 => (value.to_le_bytes().to_vec(), value),
        })
        .unzip();
    ([vec![0], bytes.concat()].concat(), values)
}

fn unpacked(matrix: &PackedMatrix) -> Vec<f32> {
    let mut weights = vec![0.0; matrix.rows() * matrix.columns()];
    weights.chunks_mut(matrix.columns()).enumerate().for_each(|(row, out)| matrix.read_row(row, out));
    weights
}

fn triple_loop(x: &[f32], weights: &[f32], depth: usize, bias: Option<&[f32]>) -> Vec<f64> {
    let dot = |x: &[f32], w: &[f32]| x.iter().zip(w).map(|(&x, &w)| f64::from(x) * f64::from(w)).sum::<f64>();
    let outputs = |x| {
        weights.chunks(depth).enumerate().map(move |(i, w)| dot(x, w) + bias.map_or(0.0, |b| b[i].into()))
    };
    x.chunks(depth).flat_map(outputs).collect()
}

pub struct Random(Layout, Vec<CodedRow>);

impl Coded for Random {
    fn layout(&self) -> &Layout {
        &self.0
    }

    fn rows(&self) -> usize {
        self.1.len()
    }

    fn read(&self, first: usize, rows: &mut [CodedRow]) {
        rows.clone_from_slice(&self.1[first..][..rows.len()]);
    }
}

/// Weights of up to about 2 in any format, with spans of any lengths, and perhaps with inputs out of order.
pub fn coded(rng: &mut StdRng, rows: usize, columns: usize) -> Random {
    let table = Codes::Table(std::array::from_fn(|_| rng.random_range(-8..8)));
    let codes =
        [Codes::Int4, Codes::Int5, Codes::Int6, Codes::Int8, table, Codes::Fp8][rng.random_range(0..6)];
    let offsets = [Offsets::Symmetric, Offsets::ZeroPoints, Offsets::Stored]
        [rng.random_range(0..if codes == Codes::Fp8 { 1 } else { 3 })];
    let format = Format {
        codes,
        offsets,
        group: if matches!(codes, Codes::Int4 | Codes::Int6) && rng.random() { 16 } else { 32 },
        scales: [Element::Bf16, Element::F16, Element::F32][rng.random_range(0..3)],
        stepped: codes != Codes::Fp8 && offsets != Offsets::ZeroPoints && rng.random(),
    };
    let shuffled = rng.random();
    let mut layout =
        Layout { columns, ..Layout::regular(format, columns + if shuffled { 40 } else { 0 }, 1) };
    let (mut span, chance) = (0, rng.random_range(0.0..1.0));
    layout
        .spans
        .iter_mut()
        .skip(1)
        .for_each(|own| (span, *own) = [span + u32::from(rng.random_bool(chance)); 2].into());
    let mut inputs = Vec::from_iter((0..columns as u32).chain([PADDING; 80]).take(layout.depth()));
    inputs.shuffle(rng);
    layout.inputs = shuffled.then_some(inputs);

    // Every type holds these exactly.
    let (bits, most_step) = (codes.bits(), if format.stepped { 127 } else { 1 });
    let unit = 1.0 / (8 << bits) as f32 / if format.stepped { 128.0 } else { 1.0 };
    let mut rows = vec![layout.blank_row(); rows];
    for CodedRow { codes, steps, scales } in &mut rows {
        codes.fill_with(|| rng.random::<u8>() >> (8 - bits));
        steps.fill_with(|| {
            [(); 2].map(|()| if format.stepped { rng.random_range(-most_step..=most_step) } else { 1 })
        });
        let second = if offsets == Offsets::ZeroPoints { 1.0 } else { unit };
        scales.fill_with(|| [unit, second].map(|unit| unit * rng.random_range(-8..8) as f32));
    }
    Random(layout, rows)
}

proptest! {
    #![proptest_config(cases(150))]

    #[test]
    fn products_match_the_triple_loop_and_ignore_the_batch(
        (rows, outputs, depth) in prop_oneof![
            4 => (0..20usize, 1..150usize, 1..100usize),
            1 => (45..110usize, 1..70usize, 1300..1500usize),
        ],
        element in prop::sample::select(vec![Element::Bf16, Element::F16, Element::F32]),
        quantization in prop::sample::select(vec![Quantization::None, Quantization::Q8, Quantization::Q4]),
        (margin, has_bias, seed) in (0..3usize, any::<bool>(), any::<u64>()),
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let stride = depth + margin;
        let (bytes, weights) = stored(&random(rng, outputs * stride, 1.0), element);
        let weights: Vec<f64> = weights.chunks(stride).flat_map(|row| &row[..depth]).map(|&w| w.into()).collect();
        let part = |first: usize, rows| {
            Rows { bytes: &bytes[1 + first * stride * element.size()..], element, rows, columns: depth, stride }
        };
        let parts = [part(0, outputs / 3), part(outputs / 3, outputs - outputs / 3)];
        let (x, bias) = (random(rng, rows * depth, 1.0), random(rng, outputs, 1.0));
        let bias = has_bias.then_some(&bias[..]);
        // Half a level of a range of 2, with room for q4's fit to clip the ends.
        let (weight_error, input_error) = match quantization {
            Quantization::None => (0.0, 2e-6),
            Quantization::Q8 => (0.004, 5e-5),
            Quantization::Q4 => (0.14, 5e-5),
        };

        on_each_set(|alone, threaded| {
            let matrix = threaded.pack(&parts, quantization).unwrap();
            let held = unpacked(&matrix);
            assert_close(&held, &weights, weight_error);
            let expected = triple_loop(&x, &held, depth, bias);
            let together = threaded.linear(&x, &matrix, bias);
            assert_close(&together, &expected, input_error * (depth as f64).sqrt().max(2.0));
            let apart: Vec<f32> = x.chunks(depth).flat_map(|x| alone.linear(x, &matrix, bias)).collect();
            assert_same_bits(&together, &apart);
            together
        });
    }

    #[test]
    fn quantized_weights_keep_their_values_in_a_matrix_of_several_formats(
        (rows, depth, seed) in (1..15usize, 1..700usize, any::<u64>()),
        heights in [1..70usize, 1..20usize],
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let parts = heights.map(|height| coded(rng, height, depth));
        let (bytes, floats) = stored(&random(rng, 3 * depth, 1.0), Element::F16);
        let mut weights = Vec::new();
        for Random(layout, rows) in [&parts[0], &parts[0], &parts[1]] {
            for row in rows {
                weights.resize(weights.len() + depth, 0.0);
                layout.dequantize(row, weights.rchunks_mut(depth).next().unwrap());
            }
        }
        weights.extend(floats);
        let floats = Rows { bytes: &bytes[1..], element: Element::F16, rows: 3, columns: depth, stride: depth };
        let parts = [Weights::Coded(&parts[0]), Weights::Coded(&parts[0]), Weights::Coded(&parts[1]), Weights::Floats(floats)];
        let (x, bias) = (random(rng, rows * depth, 1.0), random(rng, weights.len() / depth, 1.0));
        let expected = triple_loop(&x, &weights, depth, Some(&bias));

        on_each_set(|alone, threaded| {
            let matrix = threaded.pack_weights(&parts).unwrap();
            assert_same_bits(&unpacked(&matrix), &weights);
            let together = threaded.linear(&x, &matrix, Some(&bias));
            assert_close(&together, &expected, 5e-5 * (depth as f64).sqrt().max(2.0));
            let apart: Vec<f32> = x.chunks(depth).flat_map(|x| alone.linear(x, &matrix, Some(&bias))).collect();
            assert_same_bits(&together, &apart);
            together
        });
    }

    /// Whole numbers are exact in 8 bits, so long as each group has one of the largest size.
    #[test]
    fn activations_of_8_bits_are_multiplied_exactly(
        (rows, outputs, depth) in prop_oneof![9 => (1..15usize, 1..90usize, 1..700usize), 1 => (130..150usize, 1..40usize, 1..70usize)],
        (at_limits, seed) in any::<(bool, u64)>(),
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let mut weights = coded(rng, outputs, depth);
        let Random(layout, coded_rows) = &mut weights;
        prop_assume!(matches!((layout.format.codes, layout.format.group), (Codes::Int4 | Codes::Int5, _) | (Codes::Int6, 16)));
        let mut x = Vec::from_iter((0..rows * depth).map(|_| rng.random_range(-127..=127) as f32 / 128.0));
        for x in x.chunks_mut(depth) {
            let inputs = layout.inputs.clone().unwrap_or_else(|| (0..depth as u32).collect());
            let firsts = inputs.chunks(layout.format.group).filter_map(|group| group.iter().find(|input| **input != PADDING));
            firsts.for_each(|first| x[*first as usize] = -127.0 / 128.0);
        }
        if at_limits {
            // The dot products are as large as they can be, in both directions.
            x[..depth].fill(-127.0 / 128.0);
            let top = (1 << layout.format.codes.bits()) - 1;
            coded_rows.iter_mut().zip([0, top]).for_each(|(row, code)| row.codes.fill(code));
        }
        on_each_set(|alone, threaded| {
            let matrix = threaded.pack_weights(&[Weights::Coded(&weights)]).unwrap();
            let together = threaded.linear_in(ActivationBits::Eight, &x, &matrix, None);
            assert_close(&together, &triple_loop(&x, &unpacked(&matrix), depth, None), 5e-6 * (depth as f64).sqrt().max(2.0));
            assert_same_bits(&together, &Vec::from_iter(x.chunks(depth).flat_map(|x| alone.linear_in(ActivationBits::Eight, x, &matrix, None))));
            assert!(alone.linear_in(ActivationBits::Eight, &vec![f32::NAN; depth], &matrix, None).iter().all(|y| y.is_nan()));
            together
        });
    }
}

#[test]
fn constant_weights_and_zero_inputs_survive_quantization() {
    let (bytes, _) = stored(&[[0.0; 32], [0.5; 32]].concat(), Element::F32);
    let rows = Rows { bytes: &bytes[1..], element: Element::F32, rows: 2, columns: 32, stride: 32 };
    for quantization in [Quantization::Q8, Quantization::Q4] {
        for [kernels, _] in &*KERNELS {
            let matrix = kernels.pack(&[rows], quantization).unwrap();
            assert_close(
                &kernels.linear(&[[0.0; 32], [1.0; 32]].concat(), &matrix, None),
                &[0.0, 0.0, 0.0, 16.0],
                0.01,
            );
            assert!(kernels.linear(&[f32::NAN; 32], &matrix, None)[1].is_nan());
        }
    }
}
