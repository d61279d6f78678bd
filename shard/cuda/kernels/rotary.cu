// Norms and rotates queries and keys, and caches keys and values. A warp takes one head of a token.

#include "collective.cuh"

struct Position {
    u32 position;
    // In a picture.
    u32 row, column;
    // Where its frequencies start.
    u32 frequencies;
    float query_scale;
};

template <typename T>
struct RotaryParams {
    Rows<T> qkv, queries;
    // The cache. Where there are no values, the keys serve as them.
    Buffer<T> keys, values;
    // If these exist, the cache has bytes: see `ZERO_BYTE`.
    Buffer<float> key_steps, value_steps;
    Buffer<T> query_norm, key_norm, value_norm;
    Buffer<Position> positions;
    Buffer<float> frequencies;
    // For each pair, what is added to the position: 1 for the row, and 2 for the column.
    Buffer<u32> axes;
    // Each token's place in the cache, or NONE for padding.
    Buffer<u32> slots;
    // A token has `parts` heads to do: those of queries, then of any keys, then of any values.
    u32 tokens, parts, heads, kv_heads, head_dim, pairs;
    // Whether the row has no values, which are then made from its keys.
    u32 values_from_keys;
    float eps, factor;
};

template <typename T>
DEVICE void rotate_and_store(const RotaryParams<T>& p) {
    u64 warp = (u64(blockIdx.x) * blockDim.x + threadIdx.x) / WARP;
    u32 token = warp / p.parts, part = warp % p.parts;
    if (token >= p.tokens) return;
    u32 slot = p.slots[token];
    if (slot == NONE) return;
    bool is_query = part < p.heads, is_value = part >= p.heads + p.kv_heads;
    Buffer<T> in =
        p.qkv[token].from((is_value && p.values_from_keys ? part - p.kv_heads : part) * p.head_dim);
    Buffer<T> weight = is_query ? p.query_norm : is_value ? p.value_norm : p.key_norm;

    Position at = p.positions.exists() ? p.positions[token] : Position{0, 0, 0, 0, 1.0f};
    float scale = is_query ? at.query_scale : 1.0f;
    if (weight.exists()) {
        float squares = 0;
        for (u32 i = lane_index(); i < p.head_dim; i += WARP) squares += in.get(i) * in.get(i);
        scale *= rsqrtf(warp_reduce<Sum>(squares) * scale * scale / p.head_dim + p.eps);
    }
    auto normed = [&](u32 i) { return in.get(i) * scale * (weight.exists() ? weight.get(i) : 1.0f); };

    u32 pairs = is_value ? 0 : p.pairs;
    auto for_each_result = [&](auto use) {
        for (u32 i = lane_index(); i < pairs; i += WARP) {
            u32 axis = p.axes.exists() ? p.axes[i] : 0;
            u32 position = at.position + (axis == 1 ? at.row : axis == 2 ? at.column : 0);
            // The angle is rounded to float, as in transformers. Whole turns come off in double.
            double turns = double(float(position) * p.frequencies[at.frequencies + i]) * 0.15915494309189535;
            float sine, cosine, first = normed(i) * p.factor, second = normed(i + pairs) * p.factor;
            sincospif(2.0f * float(turns - rint(turns)), &sine, &cosine);
            use(i, first * cosine - second * sine);
            use(i + pairs, first * sine + second * cosine);
        }
        for (u32 i = 2 * pairs + lane_index(); i < p.head_dim; i += WARP) use(i, normed(i));
    };

    Buffer<T> cache = is_value ? p.values : p.keys;
    u64 head = u64(slot) * p.kv_heads + (part - p.heads) % p.kv_heads;
    if (is_query || !p.key_steps.exists()) {
        Buffer<T> out = is_query ? p.queries[token].from(part * p.head_dim) : cache.from(head * p.head_dim);
        for_each_result([&](u32 i, float value) { out.set(i, value); });
        return;
    }
    // Above zero, so that a head of zeros has a step.
    float largest = 1e-30f;
    for_each_result([&](u32, float value) { largest = fmaxf(largest, fabsf(value)); });
    float step = warp_reduce<Max>(largest) / 127;
    if (lane_index() == 0) (is_value ? p.value_steps : p.key_steps)[head] = step;
    Buffer<unsigned char> out = cache.template as<unsigned char>().from(head * p.head_dim);
    for_each_result([&](u32 i, float value) { out[i] = fmaxf(rintf(value / step) + ZERO_BYTE, 0); });
}

KERNEL(rotate_and_store, 128, RotaryParams, rotate_and_store)
