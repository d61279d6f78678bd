// As much of CUDA as the kernels use, for the host's compiler. kernels/hardware.cuh is the GPU's form.
//
// It is stricter than a GPU: each access is checked against its buffer, and shared memory notices races.
#pragma once

#include <cmath>
#include <cstring>

#define DEVICE inline
// Blocks run one at a time, so they can take turns with one copy.
#define __shared__ static
#define __syncthreads() emulator::barrier(__FILE__, __LINE__)

#define ENTRY(name, threads, Params, ...) \
    static emulator::Kernel name(#name, threads, sizeof(Params), [](const void* params) { \
        __VA_ARGS__(*static_cast<const Params*>(params)); \
    });

struct Index {
    u32 x, y;
};

inline Index threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Kernel {
    Kernel(const char* name, u32 max_threads, u64 params_bytes, void (*body)(const void*));
    u32 max_threads;
    u64 params_bytes;
    void (*body)(const void*);
};

// Goes up at each barrier and each block. Accesses within one phase have no order between threads.
inline u64 phase, first_phase_of_block;

// Ends the launch with an error.
[[noreturn]] void fail(const char* format, ...) __attribute__((format(printf, 1, 2)));
void barrier(const char* file, int line);
u64 shuffle(u64 value, u32 source);
void multiply(bool bfloat16, float (&c)[4], const u32 (&a)[4], const u32 (&b)[2]);

// The threads that have used a place in one way, in its latest such phase.
struct Users {
    u64 phase;
    u32 thread;
    bool several;

    bool has_other() const { return phase == emulator::phase && (several || thread != threadIdx.x); }
    void join() { *this = {emulator::phase, threadIdx.x, has_other()}; }
};

template <typename To, typename From>
To bits_as(From from) {
    To to{};
    std::memcpy(&to, &from, sizeof(To) < sizeof(From) ? sizeof(To) : sizeof(From));
    return to;
}

}  // namespace emulator

template <typename T, int N>
class Shared {
    struct Place {
        T value;
        emulator::Users readers, writers, adders;
    } places[N];

    Place& at(u32 index, bool reads) {
        if (index >= N) emulator::fail("index %u is outside a shared array of %d", index, N);
        if (reads && places[index].writers.phase < emulator::first_phase_of_block) {
            emulator::fail("shared memory is read before it is written, so a __syncthreads may be missing");
        }
        return places[index];
    }

    static void refuse(bool races) {
        if (races) emulator::fail("threads race on shared memory, so a __syncthreads is missing");
    }

  public:
    T get(u32 index) {
        Place& place = at(index, true);
        refuse(place.writers.has_other() || place.adders.has_other());
        place.readers.join();
        return place.value;
    }

    void set(u32 index, T value) {
        Place& place = at(index, false);
        refuse(place.writers.has_other() || place.adders.has_other() || place.readers.has_other());
        place.writers.join();
        place.value = value;
    }

    T add(u32 index, T value) {
        Place& place = at(index, true);
        refuse(place.writers.has_other() || place.readers.has_other());
        place.adders.join();
        return (place.value += value) - value;
    }
};

inline void check_access(const void* data, u64 bytes, u64 size, u64 index, u64 count, u64 alignment) {
    u64 length = bytes / size;
    if (index > length || count > length - index) {
        emulator::fail("out of bounds: %llu values at index %llu of a buffer of %llu", count, index, length);
    }
    if ((reinterpret_cast<u64>(data) + index * size) % alignment != 0) {
        emulator::fail("index %llu is not aligned to %llu bytes", index, alignment);
    }
}

inline void load_words(const void* source, u32* words) { std::memcpy(words, source, 16); }
inline void store_words(void* target, const u32* words) { std::memcpy(target, words, 16); }

inline float __uint_as_float(u32 bits) { return emulator::bits_as<float>(bits); }
inline u32 __float_as_uint(float value) { return emulator::bits_as<u32>(value); }

inline u32 bf16_bits(float value) {
    u32 bits = __float_as_uint(value);
    return value != value ? 0x7fff : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline u32 f16_bits(float value) { return emulator::bits_as<unsigned short>(_Float16(value)); }

// Products read far more halves than they write, and the compiler's own conversion is a slow call.
inline float f16_value(u32 bits) {
    u32 sign = (bits & 0x8000) << 16, rest = (bits & 0x7fff) << 13;
    return rest >= 0x7c00 << 13 ? __uint_as_float(sign | rest | 0x7f800000)
                                : __uint_as_float(sign | rest) * 0x1p112f;
}

template <bool BF16>
void mma(float (&c)[4], u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    emulator::multiply(BF16, c, {a0, a1, a2, a3}, {b0, b1});
}

template <typename T>
T __shfl_sync(u32, T value, u32 source) {
    return emulator::bits_as<T>(emulator::shuffle(emulator::bits_as<u64>(value), source % 32));
}

template <typename T>
T __shfl_xor_sync(u32 lanes, T value, u32 distance) {
    return __shfl_sync(lanes, value, threadIdx.x ^ distance);
}

inline u32 atomicInc(u32* counter, u32 last) {
    u32 before = *counter;
    *counter = before >= last ? 0 : before + 1;
    return before;
}

inline void __threadfence() {}
inline float __ldcg(const float* source) { return *source; }
inline u32 min(u32 a, u32 b) { return a < b ? a : b; }
inline u32 max(u32 a, u32 b) { return a > b ? a : b; }
inline u64 __umul64hi(u64 a, u64 b) { return static_cast<unsigned __int128>(a) * b >> 64; }
inline float rsqrtf(float x) { return 1.0f / std::sqrt(x); }
inline void sincospif(float x, float* sine, float* cosine) {
    *sine = std::sin(x * M_PI), *cosine = std::cos(x * M_PI);
}
#define __expf expf
