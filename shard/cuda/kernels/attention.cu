// Attention over paged keys and values.
//
// The query heads of a group, token after token, are the rows of one matrix. A block takes 16 of those rows,
// so it reads their keys and values once. Its warps each take one page of a stretch of 256 positions. For
// decoding, stretches are dealt out to several blocks, and the last of them to finish merges their results.

#include "collective.cuh"

constexpr u32 PAGE = 32;
constexpr u32 ATTENTION_WARPS = 8;
constexpr u32 ATTENTION_THREADS = ATTENTION_WARPS * WARP;
constexpr u32 STRETCH = PAGE * ATTENTION_WARPS;
constexpr u32 QUERY_ROWS = 16;
// The values of a head that one round of products covers.
constexpr u32 CHUNK = 64;
// Stands for the largest of no scores. It is finite, so that differences are never NaN.
constexpr float NO_SCORE = -1e30f;

// One split of one tile of rows. Each KV head, and each slice of its values, is done apart.
struct Task {
    // The sequence's first token in the step, and that token's position.
    u32 token, position;
    // Each token sees all positions below this, later ones too.
    u32 reach;
    u32 first_row, rows;
    u32 split, splits;
    // The tile's first row among the partial results.
    u32 partials;
    // Where the heap has the sequence's blocks, and the tile's counts of finished splits.
    u32 blocks, counters;
};

struct TaskList {
    u32 first, count;
};

template <typename T>
struct AttentionParams {
    Rows<T> queries, out;
    Buffer<T> keys, values;
    // For a cache of bytes.
    Buffer<float> key_steps, value_steps;
    Buffer<T> sinks;
    // For each head, a score for each distance from -bias_reach to bias_reach. Farther keys take the ends.
    Buffer<float> bias;
    Buffer<float> partials;
    Buffer<TaskList> tasks;
    Buffer<u32> heap;
    // A window of 0 is none, and so is a cap of 0.
    u32 heads, kv_heads, head_dim, window, bias_reach;
    float scale, soft_cap;
};

// A softmax over some of the keys: the largest score, and sums weighted relative to it.
struct Partial {
    float top = NO_SCORE, total = 0, value = 0;

    DEVICE void merge(Partial other) {
        float both = fmaxf(top, other.top), ours = __expf(top - both), theirs = __expf(other.top - both);
        *this = {both, total * ours + other.total * theirs, value * ours + other.value * theirs};
    }
};

// What a warp has gathered for its rows g and g + 8, of which each of four lanes holds a part.
template <int CHUNKS>
struct Gathered {
    float top[2] = {NO_SCORE, NO_SCORE}, total[2] = {};
    // `[chunk][j]` has values 16t + j and 16t + 8 + j of the chunk, for the two rows.
    float values[CHUNKS][PACK][4] = {};
};

// The first `valid` values from `index` in a cache of bytes, then zeros.
template <typename T>
DEVICE Pack<T> load_bytes(Buffer<unsigned char> bytes, u64 index, int valid, float step) {
    u64 all = 0;
    if (valid >= PACK && index % PACK == 0) {
        all = bytes.as<u64>()[index / PACK];
    } else {
        for (int i = 0; i < valid && i < PACK; i++) all |= u64(bytes[index + i]) << 8 * i;
    }
    return pack_of<T>([&](int i) { return i < valid ? (int(all >> 8 * i & 0xff) - ZERO_BYTE) * step : 0; });
}

template <typename T, int CHUNKS, bool ALIGNED, bool BYTES>
struct Tile {
    static constexpr u32 SLICE = CHUNKS * CHUNK;

    const AttentionParams<T>& p;
    Task task;
    u32 kv_head, slice;

    DEVICE u32 group() const { return p.heads / p.kv_heads; }
    DEVICE u32 token_of(u32 row) const { return (task.first_row + row) / group(); }
    DEVICE u32 head_of(u32 row) const { return kv_head * group() + (task.first_row + row) % group(); }
    DEVICE float bias_of(u32 row, u32 position, u32 key) const {
        u32 index = min(max(key + p.bias_reach, position) - position, 2 * p.bias_reach);
        return p.bias[head_of(row) * (2 * p.bias_reach + 1) + index];
    }
    DEVICE u32 first_key(u32 position) const {
        return p.window && position >= p.window ? position + 1 - p.window : 0;
    }

    DEVICE Gathered<CHUNKS> gather() const {
        u32 g = lane_index() / 4, t = lane_index() % 4;
        u32 begin = first_key(task.position + token_of(0));
        u32 end = max(task.position + token_of(task.rows - 1) + 1, task.reach);
        Buffer<T> queries = p.queries[task.token + token_of(0)];
        u32 positions[2], offsets[2];
#pragma unroll
        for (int h = 0; h < 2; h++) {
            // Rows past the last repeat it, and are never written.
            u32 row = min(g + 8 * h, task.rows - 1);
            positions[h] = task.position + token_of(row);
            offsets[h] = (token_of(row) - token_of(0)) * u32(p.queries.stride) + head_of(row) * p.head_dim;
        }

        Gathered<CHUNKS> sums;
        for (u32 stretch = begin / STRETCH + task.split; stretch <= (end - 1) / STRETCH;
             stretch += task.splits) {
            u32 first = stretch * STRETCH + warp_index() * PAGE, stride = p.kv_heads * p.head_dim;
            if (first >= end || first + PAGE <= begin) continue;
            u64 head = u64(p.heap[task.blocks + first / PAGE]) * PAGE * p.kv_heads + kv_head;
            u64 page = head * p.head_dim;
            // The rest of a page may hold another sequence's NaN, which would survive a weight of 0.
            auto load = [&](Buffer<T> pages, Buffer<float> steps, u32 key, u32 column) {
                bool is_own = first + key >= begin && first + key < end;
                u64 index = page + (key * stride + column);
                int valid = is_own ? int(p.head_dim - column) : 0;
                if constexpr (BYTES) {
                    float step = steps[head + key * p.kv_heads];
                    return load_bytes<T>(pages.template as<unsigned char>(), index, valid, step);
                } else {
                    return pages.template load<ALIGNED>(index, valid);
                }
            };
            // The eight keys whose scores end in this lane.
            auto own_key = [&](int i) { return i / 2 * 8 + 2 * t + i % 2; };
            Pack<T> values[PACK];
            auto load_values = [&](int chunk) {
#pragma unroll
                for (int i = 0; i < PACK; i++) {
                    values[i] =
                        load(p.values, p.value_steps, own_key(i), slice * SLICE + chunk * CHUNK + PACK * g);
                }
            };
            // Asked for now, they arrive while the scores are worked out, if there are registers to spare.
            constexpr bool EARLY = sizeof(T) == 2 && CHUNKS == 1;
            if (EARLY) load_values(0);

            float scores[4][4] = {};
            for (u32 depth = 0; depth < p.head_dim; depth += SLICE) {
                Pack<T> keys[2 * CHUNKS][4];
#pragma unroll
                for (int i = 0; i < 8 * CHUNKS; i++) {
                    keys[i / 4][i % 4] =
                        load(p.keys, p.key_steps, i % 4 * 8 + g, depth + i / 4 * 32 + PACK * t);
                }
#pragma unroll
                for (int step = 0; step < 2 * CHUNKS; step++) {
                    if (depth + 32 * step >= p.head_dim) break;
                    u32 column = depth + 32 * step + PACK * t;
                    Pack<T> top = queries.template load<ALIGNED>(offsets[0] + column, p.head_dim - column);
                    Pack<T> bottom = queries.template load<ALIGNED>(offsets[1] + column, p.head_dim - column);
#pragma unroll
                    for (int n = 0; n < 4; n++) multiply_add(scores[n], top, bottom, keys[step][n]);
                }
            }

            Pack<T> weights[2];
#pragma unroll
            for (int h = 0; h < 2; h++) {
                float own[PACK], top = sums.top[h];
#pragma unroll
                for (int i = 0; i < PACK; i++) {
                    float score = scores[i / 2][2 * h + i % 2] * p.scale;
                    if (p.soft_cap > 0) score = p.soft_cap * tanhf(score / p.soft_cap);
                    u32 key = first + own_key(i);
                    if (p.bias.exists()) score += bias_of(min(g + 8 * h, task.rows - 1), positions[h], key);
                    bool is_reached = key <= positions[h] || key < task.reach;
                    own[i] = is_reached && key >= first_key(positions[h]) ? score : -INFINITY;
                    top = fmaxf(top, own[i]);
                }
                top = warp_reduce<Max, 4>(top);
                float fade = __expf(sums.top[h] - top);
                weights[h] = pack_of<T>([&](int i) { return __expf(own[i] - top); });
                sums.top[h] = top;
                sums.total[h] *= fade;
#pragma unroll
                for (int i = 0; i < PACK; i++) sums.total[h] += weights[h].get(i);
#pragma unroll
                for (int i = 0; i < CHUNKS * PACK * 2; i++) {
                    sums.values[i / 16][i / 2 % PACK][2 * h + i % 2] *= fade;
                }
            }

#pragma unroll
            for (int chunk = 0; chunk < CHUNKS; chunk++) {
                if (chunk > 0 || !EARLY) load_values(chunk);
#pragma unroll
                for (int j = 0; j < PACK; j++) {
                    // The product wants one value of eight keys, and memory has eight values of one key.
                    Pack<T> column;
#pragma unroll
                    for (int i = 0; i < PACK; i++) column.fill_bits(i, values[i].bits(j));
                    multiply_add(sums.values[chunk][j], weights[0], weights[1], column);
                }
            }
        }
#pragma unroll
        for (int h = 0; h < 2; h++) sums.total[h] = warp_reduce<Sum, 4>(sums.total[h]);
        return sums;
    }

    DEVICE u32 slices() const { return (p.head_dim + SLICE - 1) / SLICE; }
    DEVICE u32 slice_width() const { return min(p.head_dim - slice * SLICE, SLICE); }

    // A row's values from one split, and then its largest score and its total.
    DEVICE Buffer<float> partial(u32 split, u32 row) const {
        u64 index = (u64(task.partials + split * task.rows + row) * p.kv_heads + kv_head) * slices() + slice;
        return p.partials.from(index * (SLICE + 2));
    }

    DEVICE void finish(u32 row, u32 column, Partial sum) const {
        if (p.sinks.exists()) sum.merge({p.sinks.get(head_of(row)), 1, 0});
        p.out[task.token + token_of(row)].set(head_of(row) * p.head_dim + slice * SLICE + column,
                                              sum.value / sum.total);
    }

    DEVICE void merge_warps(const Gathered<CHUNKS>& sums) const {
        // The two extra columns hold the largest score and the total. The third spreads rows over the banks.
        constexpr u32 STRIDE = CHUNK + 3;
        __shared__ Shared<float, ATTENTION_WARPS * QUERY_ROWS * STRIDE> of_warps;
        u32 g = lane_index() / 4, t = lane_index() % 4;
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
#pragma unroll
            for (int h = 0; h < 2; h++) {
                if (g + 8 * h >= task.rows) continue;
                u32 row = (warp_index() * QUERY_ROWS + g + 8 * h) * STRIDE;
#pragma unroll
                for (int i = 0; i < 16; i++) {
                    of_warps.set(row + 16 * t + i, sums.values[chunk][i % PACK][2 * h + i / PACK]);
                }
                if (t == 0) {
                    of_warps.set(row + CHUNK, sums.top[h]), of_warps.set(row + CHUNK + 1, sums.total[h]);
                }
            }
            __syncthreads();
            for (u32 index = threadIdx.x; index < task.rows * CHUNK; index += blockDim.x) {
                u32 row = index / CHUNK, column = chunk * CHUNK + index % CHUNK;
                if (column >= slice_width()) continue;
                Partial sum;
                for (u32 warp = 0; warp < ATTENTION_WARPS; warp++) {
                    u32 at = (warp * QUERY_ROWS + row) * STRIDE;
                    sum.merge({of_warps.get(at + CHUNK), of_warps.get(at + CHUNK + 1),
                               of_warps.get(at + index % CHUNK)});
                }
                if (task.splits == 1) {
                    finish(row, column, sum);
                    continue;
                }
                Buffer<float> own = partial(task.split, row);
                own[column] = sum.value;
                if (column == 0) own[SLICE] = sum.top, own[SLICE + 1] = sum.total;
            }
            // The partial results must be visible to other blocks before this one counts as finished.
            if (task.splits > 1) __threadfence();
            __syncthreads();
        }
    }

    DEVICE void merge_splits() const {
        __shared__ Shared<u32, 1> finished;
        if (threadIdx.x == 0) {
            // It wraps to 0, ready for the next layer.
            finished.set(0, atomicInc(&p.heap[task.counters + kv_head * slices() + slice], task.splits - 1));
            __threadfence();
        }
        __syncthreads();
        if (finished.get(0) < task.splits - 1) return;
        for (u32 index = threadIdx.x; index < task.rows * slice_width(); index += blockDim.x) {
            u32 row = index / slice_width(), column = index % slice_width();
            Partial sum;
#pragma unroll 4
            for (u32 split = 0; split < task.splits; split++) {
                Buffer<float> theirs = partial(split, row);
                // These loads pass by the first-level cache, which other blocks' writes do not reach.
                sum.merge({__ldcg(&theirs[SLICE]), __ldcg(&theirs[SLICE + 1]), __ldcg(&theirs[column])});
            }
            finish(row, column, sum);
        }
    }
};

// The grid has any size, so that one graph serves contexts of all lengths.
template <typename T, int CHUNKS, bool ALIGNED, bool BYTES = false>
DEVICE void attend(const AttentionParams<T>& p) {
    TaskList list = p.tasks[0];
    Buffer<Task> tasks = p.heap.from(list.first).template as<Task>();
    u32 slices = (p.head_dim + CHUNKS * CHUNK - 1) / (CHUNKS * CHUNK), parts = p.kv_heads * slices;
    for (u32 work = blockIdx.x; work < list.count * parts; work += gridDim.x) {
        Tile<T, CHUNKS, ALIGNED, BYTES> tile{p, tasks[work / parts], work % parts / slices, work % slices};
        tile.merge_warps(tile.gather());
        if (tile.task.splits > 1) tile.merge_splits();
    }
}

KERNEL(attend_64, ATTENTION_THREADS, AttentionParams, attend, 1, true)
KERNEL(attend_64_unaligned, ATTENTION_THREADS, AttentionParams, attend, 1, false)
KERNEL(attend_64_bytes, ATTENTION_THREADS, AttentionParams, attend, 1, false, true)
// Floats would not fit in the registers.
ENTRY(attend_128_bf16, ATTENTION_THREADS, AttentionParams<bf16>, attend<bf16, 2, true>)
ENTRY(attend_128_f16, ATTENTION_THREADS, AttentionParams<f16>, attend<f16, 2, true>)
