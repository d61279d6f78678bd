// LoRA: `out += x * down^T * up^T`, where each row finds its own pair of factors through a table.

#pragma once

#include "collective.cuh"

// `down` is [rank, inputs] and `up` is [outputs, rank]. A rank of 0 is no update.
template <typename T>
struct Factors {
    Buffer<T> down, up;
    u32 rank, padding;
};

template <typename T>
struct LowRankParams {
    Rows<T> x, out;
    Rows<f32> hidden;
    // By matrix, and then by adapter from 0, which is the base model.
    Buffer<Factors<T>> table;
    // One for each token.
    Buffer<u32> adapters;
    // The matrix of each row. Without them, the rows of a token take the matrices in order.
    Buffer<u32> choices;
    // A token has `per_token` rows of `out`, and a row of x has `per_input`.
    u32 per_token, per_input, table_width, inputs, outputs;
    // If set, `out` holds floats, whatever T is.
    u32 unrounded;

    DEVICE Factors<T> of_row(u32 row) const {
        u32 matrix = choices.exists() ? choices[row] : row % per_token;
        return table[matrix * table_width + adapters[row / per_token]];
    }
};

// A warp takes one row of `down`.
template <typename T>
DEVICE void low_rank_down(const LowRankParams<T>& p) {
    u32 row = blockIdx.x, index = blockIdx.y * (blockDim.x / WARP) + warp_index();
    Factors<T> factors = p.of_row(row);
    if (index >= factors.rank) return;
    Buffer<T> x = p.x[row / p.per_input], weights = factors.down.from(u64(index) * p.inputs);
    float sum = 0;
    for (u32 column = lane_index() * PACK; column < p.inputs; column += WARP * PACK) {
        int valid = p.inputs - column;
        Pack<T> xs = x.load(column, valid), ws = weights.load(column, valid);
#pragma unroll
        for (int i = 0; i < PACK; i++) sum += xs.get(i) * ws.get(i);
    }
    sum = warp_reduce<Sum>(sum);
    if (lane_index() == 0) p.hidden[row].set(index, sum);
}

// A thread takes one output.
template <typename T>
DEVICE void low_rank_up(const LowRankParams<T>& p) {
    u32 row = blockIdx.x, output = blockIdx.y * blockDim.x + threadIdx.x;
    Factors<T> factors = p.of_row(row);
    if (factors.rank == 0 || output >= p.outputs) return;
    float sum = 0;
    for (u32 index = 0; index < factors.rank; index += PACK) {
        int valid = factors.rank - index;
        Pack<f32> hidden = p.hidden[row].load(index, valid);
        Pack<T> weights = factors.up.load(u64(output) * factors.rank + index, valid);
#pragma unroll
        for (int i = 0; i < PACK; i++) sum += hidden.get(i) * weights.get(i);
    }
    u64 at = row * p.out.stride + output;
    auto add = [&](auto out) { out.set(at, out.get(at) + sum); };
    p.unrounded ? add(p.out.values.template as<f32>()) : add(p.out.values);
}

KERNEL(low_rank_down, 128, LowRankParams, low_rank_down)
KERNEL(low_rank_up, 256, LowRankParams, low_rank_up)
