use proptest::prelude::*;
use rand::SeedableRng;

use super::*;

proptest! {
    #![proptest_config(cases(24))]

    #[test]
    fn updates_match_the_plain_sums_and_a_row_alone(
        rank in 1..40_usize, inputs in 1..90_usize, outputs in 2..70_usize, rows in 1..60_usize, seed: u64,
    ) {
        let rng = &mut StdRng::seed_from_u64(seed);
        let (x, base) = (random(rng, rows * inputs, 1.0), random(rng, rows * outputs, 1.0));
        // The first adapter has two updates, the second has one, and every third row takes neither.
        let ranges = [0..outputs / 2, outputs / 2..outputs, 1..outputs];
        let factors = ranges.each_ref().map(|range| [random(rng, rank * inputs, 40.0), random(rng, range.len() * rank, 1e-3)]);
        let members = [0, 1].map(|first| Vec::from_iter((first..rows).step_by(3)));
        let mut expected = Vec::from_iter(base.iter().map(|value| f64::from(*value)));
        for ((range, [down, up]), rows) in ranges.iter().zip(&factors).zip([&members[0], &members[0], &members[1]]) {
            for row in rows {
                let dot = |weights: &[f32]| weights.iter().zip(&x[row * inputs..]).map(|(a, b)| f64::from(a * b)).sum::<f64>();
                let hidden = Vec::from_iter(down.chunks(inputs).map(dot));
                for (output, up) in range.clone().zip(up.chunks(rank)) {
                    expected[row * outputs + output] += up.iter().zip(&hidden).map(|(a, b)| f64::from(*a) * b).sum::<f64>();
                }
            }
        }
        on_each_set(|alone, threaded| {
            let pack = |(range, [down, up]): (&std::ops::Range<usize>, &[Vec<f32>; 2])| alone.pack_low_rank(down, up, range.clone()).unwrap();
            let updates = Vec::from_iter(ranges.iter().zip(&factors).map(pack));
            let (mut all, mut first) = (base.clone(), base[..outputs].to_vec());
            threaded.add_low_rank(&x, &mut all, outputs, &[(&updates[..2], &members[0]), (&updates[2..], &members[1])]);
            alone.add_low_rank(&x[..inputs], &mut first, outputs, &[(&updates[..2], &[0])]);
            assert_close(&all, &expected, 1e-4);
            assert_same_bits(&first, &all[..outputs]);
            all
        });
    }
}
