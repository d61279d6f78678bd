// Products of a few rows with a matrix, which read each weight once, straight into the tensor cores.
//
// A warp takes 16 outputs and up to TILES * 8 rows. `splits` warps share out the inputs of those outputs.

#pragma once

#include "activation.cuh"
#include "collective.cuh"
#include "panels.cuh"

constexpr u32 MATMUL_WARPS = 8;
constexpr u32 MATMUL_THREADS = MATMUL_WARPS * WARP;

template <typename T>
struct Matrix {
    Buffer<T> weights, bias;
};

// Rows that one expert takes: `count` entries of the order, from `first`.
struct ExpertTile {
    u32 expert, first, count;
};

// M is Matrix<T>, or Panels<T> for quantized weights.
template <typename T, typename M = Matrix<T>>
struct MatmulParams {
    Rows<T> x, out;
    // Either one matrix serves all rows, or each row takes one from the stack. Without tiles, row r takes
    // matrix r % group. With them, row r reads row r / group of x.
    M matrix;
    Buffer<M> stack;
    Buffer<ExpertTile> tiles;
    Buffer<u32> order;
    u32 rows, group, inputs, outputs, splits;
    // If set, the matrix has `outputs` gates and then as many values that they multiply. Not for panels.
    u32 gated;
    // If set, `out` holds floats, whatever T is.
    u32 unrounded;
    Activation activation;
};

template <typename T>
using PanelMatmulParams = MatmulParams<T, Panels<T>>;

// A lane's two outputs and its rows of x, and which of the `splits` warps that share them it is in.
template <typename T, int TILES>
struct Work {
    u32 top, bottom, inputs, split, splits;
    Buffer<T> sources[TILES];
};

template <typename T, int TILES, bool ALIGNED>
DEVICE void accumulate(const Matrix<T>& matrix, const Work<T, TILES>& work, float (&sums)[TILES][4]) {
    // Steps of 32 inputs whose loads are in flight together.
    constexpr int STEPS = !ALIGNED || sizeof(T) == 4 ? 1 : TILES == 1 ? 8 : 2;
    u32 t = lane_index() % 4;
    Buffer<T> tops = matrix.weights.from(u64(work.top) * work.inputs);
    Buffer<T> bottoms = matrix.weights.from(u64(work.bottom) * work.inputs);
    struct Step {
        Pack<T> top, bottom, columns[TILES];
    };
    auto load = [&](u32 input, int valid) {
        Step step{tops.template load<ALIGNED>(input, valid), bottoms.template load<ALIGNED>(input, valid)};
#pragma unroll
        for (int n = 0; n < TILES; n++)
            step.columns[n] = work.sources[n].template load<ALIGNED>(input, valid);
        return step;
    };
    auto add = [&](const Step& step) {
#pragma unroll
        for (int n = 0; n < TILES; n++) multiply_add(sums[n], step.top, step.bottom, step.columns[n]);
    };
    u32 whole_rounds = work.inputs / (STEPS * 32) * STEPS * 32;
#pragma unroll 1
    for (u32 first = work.split * STEPS * 32; first < whole_rounds; first += work.splits * STEPS * 32) {
        Step steps[STEPS];
#pragma unroll
        for (int i = 0; i < STEPS; i++) steps[i] = load(first + 32 * i + PACK * t, PACK);
#pragma unroll
        for (int i = 0; i < STEPS; i++) add(steps[i]);
    }
#pragma unroll 1
    for (u32 first = whole_rounds + work.split * 32; first < work.inputs; first += work.splits * 32) {
        add(load(first + PACK * t, work.inputs - (first + PACK * t)));
    }
}

// Weights are widened in registers.
template <typename T, int TILES, bool>
DEVICE void accumulate(const Panels<T>& matrix, const Work<T, TILES>& work, float (&sums)[TILES][4]) {
    constexpr int STEPS = sizeof(T) == 4 ? 1 : TILES == 1 ? 4 : 2;
    Buffer<u32> panel = matrix.panel(work.top / 16);
    u32 g = lane_index() / 4, t = lane_index() % 4;
#pragma unroll 1
    for (u32 first = work.split * STEPS * 32; first < matrix.depth; first += work.splits * STEPS * 32) {
        // Places past the end read the last ones, and multiply them by zeros.
        auto place = [&](int i) { return first + 32 * i + PACK * t; };
        auto held = [&](int i) { return min(place(i), matrix.depth - PACK); };
        PanelPart parts[STEPS] = {};
#pragma unroll
        for (int i = 0; i < STEPS; i++) matrix.load_codes(parts[i], panel, g, held(i));
#pragma unroll
        for (int i = 0; i < STEPS; i++) matrix.load_scales(parts[i], panel, g, held(i));
#pragma unroll
        for (int i = 0; i < STEPS; i++) {
            if (first + 32 * i >= matrix.depth) break;
            Pack<T> top = matrix.template weights<0>(parts[i], g, held(i));
            Pack<T> bottom = matrix.template weights<1>(parts[i], g, held(i));
#pragma unroll
            for (int n = 0; n < TILES; n++) {
                Pack<T> x;
                if (!matrix.inputs.exists()) {
                    x = work.sources[n].load(place(i), work.inputs - place(i));
                } else if (place(i) < matrix.depth) {
#pragma unroll
                    for (int k = 0; k < PACK; k++) {
                        u32 input = matrix.inputs[place(i) + k];
                        x.fill_bits(k, input == NONE ? 0 : work.sources[n][input].bits);
                    }
                }
                multiply_add(sums[n], top, bottom, x);
            }
        }
    }
}

template <typename T, int TILES, bool ALIGNED, typename M>
DEVICE void matmul(const MatmulParams<T, M>& p) {
    __shared__ Shared<float, MATMUL_WARPS * TILES * 4 * WARP> parts;

    bool routed = p.tiles.exists();
    ExpertTile tile;
    if (routed) {
        tile = p.tiles[blockIdx.x];
    } else {
        u32 first = blockIdx.x / p.group * TILES * 8;
        tile = {blockIdx.x % p.group, first, min(p.rows / p.group - first, TILES * 8u)};
    }
    if (tile.count == 0) return;
    M matrix = p.stack.exists() ? p.stack[tile.expert] : p.matrix;
    auto row_of = [&](u32 n) {
        return routed ? p.order[tile.first + n] : (tile.first + n) * p.group + tile.expert;
    };

    u32 g = lane_index() / 4, t = lane_index() % 4, split = warp_index() % p.splits;
    u32 strip = (blockIdx.y * (blockDim.x / WARP) + warp_index()) / p.splits;
    // A gate and its value end in one lane.
    u32 top = strip * (p.gated ? 8 : 16) + g, bottom = top + (p.gated ? p.outputs : 8);
    bool has_top = top < p.outputs, has_bottom = p.gated ? has_top : bottom < p.outputs;
    // Rows and outputs past the last read the first in their place, which keeps branches out of the loop.
    Work<T, TILES> work{has_top ? top : 0, has_bottom ? bottom : 0, p.inputs, split, p.splits};
#pragma unroll
    for (u32 n = 0; n < TILES; n++) {
        work.sources[n] = p.x[row_of(8 * n + g < tile.count ? 8 * n + g : 0) / (routed ? p.group : 1)];
    }

    float sums[TILES][4] = {};
    accumulate<T, TILES, ALIGNED>(matrix, work, sums);

    if (p.splits > 1) {
        auto place = [&](u32 warp, int i) { return (warp * TILES * 4 + i) * WARP + lane_index(); };
#pragma unroll
        for (int i = 0; i < TILES * 4; i++) parts.set(place(warp_index(), i), sums[i / 4][i % 4]);
        __syncthreads();
        if (split > 0) return;
        for (u32 other = 1; other < p.splits; other++) {
#pragma unroll
            for (int i = 0; i < TILES * 4; i++) {
                sums[i / 4][i % 4] += parts.get(place(warp_index() + other, i));
            }
        }
    }

    if (!has_top) return;
    float top_bias = matrix.bias.exists() ? matrix.bias.get(top) : 0.0f;
    float bottom_bias = matrix.bias.exists() && has_bottom ? matrix.bias.get(bottom) : 0.0f;
#pragma unroll
    for (int i = 0; i < TILES * 2; i++) {
        u32 n = i / 2 * 8 + 2 * t + i % 2;
        if (n >= tile.count) continue;
        u64 first = row_of(n) * p.out.stride;
        auto set = [&](u32 output, float value) {
            if (p.unrounded) return p.out.values.template as<f32>().set(first + output, value);
            p.out.values.set(first + output, value);
        };
        float upper = sums[i / 2][i % 2] + top_bias, lower = sums[i / 2][2 + i % 2] + bottom_bias;
        set(top, p.gated ? p.activation.gated(upper, lower) : upper);
        if (!p.gated && has_bottom) set(bottom, lower);
    }
}

KERNEL(matmul_8, MATMUL_THREADS, MatmulParams, matmul, 1, true)
KERNEL(matmul_32, MATMUL_THREADS, MatmulParams, matmul, 4, true)
KERNEL(matmul_8_unaligned, MATMUL_THREADS, MatmulParams, matmul, 1, false)
KERNEL(matmul_32_unaligned, MATMUL_THREADS, MatmulParams, matmul, 4, false)
KERNEL(matmul_8_panels, MATMUL_THREADS, PanelMatmulParams, matmul, 1, false)
KERNEL(matmul_32_panels, MATMUL_THREADS, PanelMatmulParams, matmul, 4, false)
