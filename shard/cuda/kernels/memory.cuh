// The types that kernels compute in, and their views of global memory.
#pragma once

typedef unsigned int u32;
typedef unsigned long long u64;

#ifdef EMULATED
#include "../emulator/cuda.h"
#else
#include "hardware.cuh"
#endif

// Stands for an index that is absent.
constexpr u32 NONE = 0xffffffff;
// Values in a pack.
constexpr int PACK = 8;
// In a KV cache of 8 bits, a byte stands for `(byte - ZERO_BYTE) * step`. Each head of a token has a step.
constexpr int ZERO_BYTE = 128;

// A stored number. All arithmetic is in float.
struct bf16 {
    unsigned short bits;
    static DEVICE float value(u32 bits) { return __uint_as_float(bits << 16); }
    static DEVICE u32 round(float value) { return bf16_bits(value); }
};

struct f16 {
    unsigned short bits;
    static DEVICE float value(u32 bits) { return f16_value(bits); }
    static DEVICE u32 round(float value) { return f16_bits(value); }
};

struct f32 {
    u32 bits;
    static DEVICE float value(u32 bits) { return __uint_as_float(bits); }
    static DEVICE u32 round(float value) { return __float_as_uint(value); }
};

// Defines `name_bf16`, `name_f16` and `name_f32`, each of which calls `body<type, ...>`.
#define KERNEL(name, threads, Params, body, ...) \
    ENTRY(name##_bf16, threads, Params<bf16>, body<bf16, ##__VA_ARGS__>) \
    ENTRY(name##_f16, threads, Params<f16>, body<f16, ##__VA_ARGS__>) \
    ENTRY(name##_f32, threads, Params<f32>, body<f32, ##__VA_ARGS__>)

// Neighbouring values in registers. An index must be known at compile time, or they go to local memory.
template <typename T>
struct Pack {
    static constexpr int WORDS = PACK * sizeof(T) / 4;
    u32 words[WORDS] = {};

    DEVICE u32 bits(int i) const {
        return sizeof(T) == 4 ? words[i % WORDS] : words[i / 2] >> i % 2 * 16 & 0xffff;
    }
    DEVICE float get(int i) const { return T::value(bits(i)); }

    // Each place may be filled once.
    DEVICE void fill_bits(int i, u32 bits) {
        words[i * sizeof(T) / 4] |= sizeof(T) == 4 ? bits : bits << i % 2 * 16;
    }
    DEVICE void fill(int i, float value) { fill_bits(i, T::round(value)); }
};

// The emulator checks each access against `bytes`. A GPU never reads it.
template <typename T>
struct Buffer {
    T* data;
    u64 bytes;

    DEVICE bool exists() const { return data != nullptr; }

    DEVICE T* at(u64 index, u64 count, u64 alignment) const {
        check_access(data, bytes, sizeof(T), index, count, alignment);
        return data + index;
    }

    DEVICE T& operator[](u64 index) const { return *at(index, 1, alignof(T)); }
    DEVICE Buffer from(u64 index) const { return {at(index, 0, 1), bytes - index * sizeof(T)}; }

    template <typename Other>
    DEVICE Buffer<Other> as() const {
        return {reinterpret_cast<Other*>(data), bytes};
    }

    DEVICE float get(u64 index) const { return T::value((*this)[index].bits); }
    DEVICE void set(u64 index, float value) const { (*this)[index].bits = T::round(value); }

    DEVICE bool is_whole_pack(u64 index, int valid) const {
        return valid >= PACK && reinterpret_cast<u64>(data + index) % 16 == 0;
    }

    // The first `valid` values from `index`, then zeros.
    // If ALIGNED, a pack is whole or empty, and starts on 16 bytes.
    template <bool ALIGNED = false>
    DEVICE Pack<T> load(u64 index, int valid) const {
        Pack<T> pack;
        if (ALIGNED ? valid > 0 : is_whole_pack(index, valid)) {
            const u32* words = reinterpret_cast<const u32*>(at(index, PACK, 16));
#pragma unroll
            for (int word = 0; word < Pack<T>::WORDS; word += 4) load_words(words + word, pack.words + word);
        } else if (!ALIGNED) {
#pragma unroll
            for (int i = 0; i < PACK; i++) pack.fill_bits(i, i < valid ? (*this)[index + i].bits : 0);
        }
        return pack;
    }

    DEVICE void store(u64 index, int valid, const Pack<T>& pack) const {
        if (is_whole_pack(index, valid)) {
            u32* words = reinterpret_cast<u32*>(at(index, PACK, 16));
#pragma unroll
            for (int word = 0; word < Pack<T>::WORDS; word += 4) store_words(words + word, pack.words + word);
        } else {
#pragma unroll
            for (int i = 0; i < PACK; i++) {
                if (i < valid) (*this)[index + i].bits = pack.bits(i);
            }
        }
    }
};

// A matrix whose rows start `stride` values apart.
template <typename T>
struct Rows {
    Buffer<T> values;
    u64 stride;

    DEVICE bool exists() const { return values.exists(); }
    DEVICE Buffer<T> operator[](u64 row) const { return values.from(row * stride); }
};

// A pack whose value `i` is `value(i)`.
template <typename T, typename F>
DEVICE Pack<T> pack_of(F value) {
    Pack<T> pack;
#pragma unroll
    for (int i = 0; i < PACK; i++) pack.fill(i, value(i));
    return pack;
}
