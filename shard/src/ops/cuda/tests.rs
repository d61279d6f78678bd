//! The kernels against the portable operations, at the head sizes and expert counts of real models.

use std::fmt::Debug;

use anyhow::Context;

use super::cases::Case;
use super::check::compare;
use super::*;
use crate::device::test_gpu;
use crate::ops::{Groups, KvKind, Routing, ScanShape};

const TYPES: [DType; 3] = [DType::BF16, DType::F16, DType::F32];

fn cuda(gpu: Rc<Gpu>, dtype: DType) -> Cuda {
    Cuda { portable: Portable::new(gpu.device().clone(), dtype, 1), gpu }
}

fn pool(heads: usize, kv_heads: usize, head_dim: usize) -> KvShape {
    KvShape { layers: 1, blocks: 1, heads, kv_heads, head_dim, window: None, kind: KvKind::Plain }
}

fn routing(experts: usize, chosen: usize, normalized: bool, groups: Option<(usize, usize)>) -> Routing {
    let groups = groups.map(|(size, chosen)| Groups { size, chosen, scale: 2.5 });
    Routing { experts, chosen, width: 0, normalized, groups }
}

fn states(key_heads: usize, value_heads: usize, key_dim: usize, value_dim: usize, taps: usize) -> StateShape {
    let scan = ScanShape { key_heads, value_heads, key_dim, value_dim };
    StateShape { layers: 1, channels: scan.channels(), taps, scan: Some(scan) }
}

fn compare_in_every_type<S: Copy + Debug>(shapes: &[S], run: impl Fn(&mut Case, S) -> Result<Vec<Tensor>>) {
    for dtype in TYPES {
        for &shape in shapes {
            let cuda = cuda(test_gpu(), dtype);
            let compared = compare(&cuda.gpu, &cuda, &|case| run(case, shape));
            compared.with_context(|| format!("{dtype:?} {shape:?}")).unwrap();
        }
    }
}

#[test]
fn gpu_norms_products_and_pointwise_operations_match() {
    for dtype in TYPES {
        check_kernels(&cuda(test_gpu(), dtype), &Shapes { quantized: true, ..Shapes::default() }).unwrap();
    }
}

#[test]
fn gpu_attention_matches_for_any_head_size_and_group() {
    let latent = KvShape { kind: KvKind::Latent, ..pool(3, 1, 576) };
    let windowed = KvShape { window: Some(128), ..pool(8, 2, 64) };
    let shapes =
        [pool(3, 1, 12), windowed, pool(2, 2, 96), pool(7, 1, 128), pool(2, 1, 256), pool(20, 1, 16), latent];
    compare_in_every_type(&shapes, |case, shape| case.attention(shape, 259));
}

#[test]
fn gpu_attention_matches_in_a_tower() {
    compare_in_every_type(
        &[pool(4, 2, 12), pool(1, 1, 64), pool(1, 1, 72), pool(1, 1, 80)],
        |case, shape| case.tower(shape),
    );
}

#[test]
fn gpu_attention_matches_over_a_cache_of_bytes() {
    let latent = KvShape { kind: KvKind::Latent, ..pool(3, 1, 80) };
    for (dtype, shape) in TYPES.into_iter().zip([pool(4, 2, 128), pool(3, 1, 12), latent]) {
        let mut cuda = cuda(test_gpu(), dtype);
        cuda.portable.byte_cache = true;
        compare(&cuda.gpu, &cuda, &|case| case.attention(shape, 259)).unwrap();
    }
}

#[test]
fn gpu_attention_matches_where_a_split_has_several_stretches() {
    let mut cuda = cuda(test_gpu(), DType::F16);
    cuda.portable.flash = true;
    compare(&cuda.gpu, &cuda, &|case| case.attention(pool(2, 1, 64), 4500)).unwrap();
}

#[test]
fn gpu_experts_match_under_each_kind_of_routing() {
    let routings = [
        routing(8, 2, true, None),
        routing(128, 8, false, None),
        routing(256, 8, true, Some((32, 4))),
        routing(6, 3, false, Some((1, 4))),
    ];
    compare_in_every_type(&routings, |case, routing| case.experts(routing));
}

#[test]
fn gpu_recurrences_match_for_any_state_size() {
    let convolution = StateShape { layers: 1, channels: 300, taps: 40, scan: None };
    let shapes = [states(2, 6, 22, 37, 1), states(1, 2, 128, 128, 4), states(1, 3, 256, 5, 4), convolution];
    compare_in_every_type(&shapes, |case, shape| case.recurrence(shape));
}

#[test]
fn gpu_kernels_name_the_sizes_that_they_cannot_take() {
    let refusal =
        |shapes| format!("{:#}", check_kernels(&cuda(test_gpu(), DType::BF16), &shapes).unwrap_err());
    let experts = Shapes { routings: vec![routing(40, 33, true, None)], ..Shapes::default() };
    assert!(refusal(experts).contains("32 for each token"));
    assert!(
        refusal(Shapes { states: Some(states(1, 1, 257, 2, 2)), ..Shapes::default() })
            .contains("at most 256")
    );
}

#[cfg(feature = "cuda-emulation")]
mod emulator {
    use std::fs;

    use tengen_cuda::Strided;

    use super::*;
    use crate::sampling;

    /// Each line of the kernels, with its place as `file:line`.
    fn source_lines() -> Vec<(String, String)> {
        let mut lines = Vec::new();
        for file in fs::read_dir(concat!(env!("CARGO_MANIFEST_DIR"), "/cuda/kernels")).unwrap() {
            let (file, name) = file.map(|file| (file.path(), file.file_name())).unwrap();
            let place = |(number, line): (usize, &str)| (format!("{}:{number}", name.display()), line.into());
            lines.extend((1..).zip(fs::read_to_string(file).unwrap().lines()).map(place));
        }
        lines
    }

    /// Those of `skips` that the start-up check passes without, for all of the shapes.
    fn unnoticed(mut skips: Vec<String>, all_shapes: &[Shapes]) -> Vec<String> {
        let passes = |skip: &str| {
            let mut cuda = cuda(Rc::new(Gpu::emulated(skip).unwrap()), DType::BF16);
            sampling::check_device(&cuda.gpu, DType::BF16, 1000).is_ok()
                && [false, true].into_iter().all(|byte_cache| {
                    cuda.portable.byte_cache = byte_cache;
                    all_shapes.iter().all(|shapes| check_kernels(&cuda, shapes).is_ok())
                })
        };
        assert!(passes("") && skips.len() > 10, "{skips:?}");
        skips.retain(|skip| passes(skip));
        skips
    }

    #[test]
    fn removing_any_barrier_is_caught() {
        let barriers = source_lines().into_iter().filter(|(_, line)| line.contains("__syncthreads()"));
        let shapes = Shapes {
            pools: vec![pool(2, 1, 72)],
            routings: vec![routing(40, 2, true, None)],
            ..Shapes::default()
        };
        assert_eq!(unnoticed(barriers.map(|(place, _)| place).collect(), &[shapes]), [""; 0]);
    }

    #[test]
    fn leaving_out_any_kernel_is_caught() {
        let name = |(_, line): (_, String)| {
            let name = line.strip_prefix("KERNEL(").or(line.strip_prefix("ENTRY("))?.split(',').next()?;
            Some(name.trim_end_matches("_bf16").trim_end_matches("_f16").trim_end_matches("_f32").into())
        };
        let shapes = [(12, 8), (16, 72), (72, 136)].map(|(head_dim, key_dim)| Shapes {
            pools: vec![pool(1, 1, head_dim)],
            tower: None,
            states: Some(states(1, 1, key_dim, 4, 2)),
            routings: vec![routing(4, 2, true, None)],
            quantized: head_dim == 12,
            adapters: head_dim == 16,
        });
        assert_eq!(unnoticed(source_lines().into_iter().filter_map(name).collect(), &shapes), [""; 0]);
    }

    #[test]
    fn a_write_past_a_buffer_is_caught_and_does_not_happen() {
        let gpu = Gpu::emulated("").unwrap();
        let [x, out] = [1.0, 0.0].map(|value| Tensor::full(value as f32, (3, 8), &Device::Cpu).unwrap());
        let matrices = [Strided::of(&x).unwrap(), Strided::of(&out.narrow(0, 0, 2).unwrap()).unwrap()];
        let kernel = rowwise::by_packs("place", DType::F32, 3, 8);
        let error = gpu.launch(kernel, &[&matrices, &None::<Tensor>, &[3_u32, 8, 0, 8]]).unwrap_err();
        assert!(
            format!("{error:#}").contains("kernel place_f32: in thread 2 of block (0, 0): out of bounds"),
            "{error:#}"
        );
        assert_eq!(out.to_vec2::<f32>().unwrap()[2], [0.0; 8]);

        let error = gpu.launch(kernel, &[&matrices]).unwrap_err();
        assert!(format!("{error:#}").contains("it takes 80 bytes of arguments, not 48"), "{error:#}");
        // A failure leaves the emulator usable.
        rowwise::place(&gpu, &x, &out, None, 0).unwrap();
        assert_eq!(out.to_vec2::<f32>().unwrap(), [[1.0; 8]; 3]);
    }
}
