// Turns rows of a quantized matrix into plain numbers: a tile for cuBLAS, or the embeddings of tokens.

#pragma once

#include "collective.cuh"
#include "panels.cuh"

template <typename T>
struct WidenParams {
    Rows<T> out;
    Panels<T> matrix;
    // With these, the matrix has `count` rows for the ids from `first`, and other ids give zeros. Without,
    // `out` takes the matrix's rows from `first`.
    Buffer<u32> ids;
    u32 rows, width, first, count;
};

// A warp takes 32 places of 8 rows, which lie together in a panel.
template <typename T>
DEVICE void widen(const WidenParams<T>& p) {
    const Panels<T>& matrix = p.matrix;
    u32 target = blockIdx.x * 8 + lane_index() / 4;
    u32 place = (blockIdx.y * (blockDim.x / WARP) + warp_index()) * 32 + lane_index() % 4 * PACK;
    if (target >= p.rows || place >= matrix.depth) return;
    u32 row = p.ids.exists() ? p.ids[target] - p.first : p.first + target, g = row % 8;
    Pack<T> pack;
    if (row < p.count) {
        PanelPart part = {};
        matrix.load_codes(part, matrix.panel(row / 16), g, place);
        matrix.load_scales(part, matrix.panel(row / 16), g, place);
        pack = row % 16 < 8 ? matrix.template weights<0>(part, g, place)
                            : matrix.template weights<1>(part, g, place);
    }
    if (!matrix.inputs.exists()) return p.out[target].store(place, p.width - place, pack);
#pragma unroll
    for (int i = 0; i < PACK; i++) {
        u32 input = matrix.inputs[place + i];
        if (input != NONE) p.out[target][input].bits = pack.bits(i);
    }
}

KERNEL(widen, 256, WidenParams, widen)
