// Reads quantized weights. The panels are those of the CPU kernels: shard/kernels/src/matmul/panel.rs.
#pragma once

#include "memory.cuh"

enum Codes : u32 { INTEGERS, TABLE, FP8 };
enum Offsets : u32 { SYMMETRIC, ZERO_POINTS, STORED };
enum Scales : u32 { BF16_SCALES, F16_SCALES, F32_SCALES };

// Places in a chunk.
constexpr u32 PANEL_CHUNK = 256;

// What a thread reads for 8 places of outputs g and g + 8 of a panel. Reading comes in stages, so that the
// loads of several are in flight together.
struct PanelPart {
    u32 slot, words[8];
    // For each of the two outputs: its span's two numbers, and their steps.
    u32 numbers[2][2];
    int steps[2][2];
};

template <typename T>
struct Panels {
    Buffer<u32> words;
    // For each group, the place of its span in its chunk. For each place, its input, unless they are in
    // order.
    Buffer<u32> slots, inputs;
    Buffer<T> bias;
    u64 low_levels, high_levels;
    // See `PanelMap`.
    u32 stride, numbers, codes, last_numbers, last_codes, panel_bytes;
    u32 depth, bits, centre;
    // A group has 2 ** group_bits places.
    u32 group_bits, stepped;
    Codes kind;
    Offsets offsets;
    Scales scales;

    DEVICE Buffer<u32> panel(u32 index) const { return words.from(u64(index) * (panel_bytes / 4)); }

    DEVICE bool in_last_chunk(u32 place) const { return place / PANEL_CHUNK == (depth - 1) / PANEL_CHUNK; }

    DEVICE void load_codes(PanelPart& part, Buffer<u32> panel, u32 g, u32 place) const {
        u32 first = place / PANEL_CHUNK * stride + (in_last_chunk(place) ? last_codes : codes);
        u32 strip = first / 4 + place % PANEL_CHUNK / 16 * bits * 8, half = place / 8 % 2;
        part.slot = slots[place >> group_bits];
        if (bits == 8) {
#pragma unroll
            for (int i = 0; i < 8; i++)
                part.words[i] = panel[strip + (4 * half + i % 4) * 8 + i / 4 * 4 + g / 2];
        } else {
            part.words[0] = panel[strip + 16 * half + g];
            part.words[1] = panel[strip + 16 * half + 8 + g];
            part.words[2] = bits == 4 ? 0 : panel[strip + 32 + (bits == 6 ? 8 * half : 0) + g];
        }
    }

    DEVICE void load_scales(PanelPart& part, Buffer<u32> panel, u32 g, u32 place) const {
        u32 lines = offsets == SYMMETRIC ? 1 : 2, chunk = place / PANEL_CHUNK * stride;
        Buffer<u32> spans = panel.from((chunk + (in_last_chunk(place) ? last_numbers : numbers)) / 4);
#pragma unroll
        for (u32 i = 0; i < 4; i++) {
            u32 row = i / 2, line = i % 2, output = g + 8 * row;
            if (line >= lines) continue;
            u32 at = (part.slot * lines + line) * 16 + (scales == BF16_SCALES ? 2 * g + row : output);
            part.numbers[row][line] = scales == F32_SCALES ? spans[at] : spans.as<unsigned short>()[at];
            u32 step = chunk + ((place % PANEL_CHUNK >> group_bits) * lines + line) * 16 + output;
            part.steps[row][line] = stepped ? panel.as<signed char>()[step] : 1;
        }
    }

    DEVICE float number(u32 bits) const {
        return scales == F16_SCALES ? f16::value(bits)
                                    : f32::value(scales == BF16_SCALES ? bits << 16 : bits);
    }

    // The weights of output g + 8 * ROW.
    template <int ROW>
    DEVICE Pack<T> weights(const PanelPart& part, u32 g, u32 place) const {
        float scale = number(part.numbers[ROW][0]) * part.steps[ROW][0];
        float second = offsets == SYMMETRIC ? centre : number(part.numbers[ROW][1]);
        float offset = offsets == STORED ? second * part.steps[ROW][1] : -second * scale;
        if (bits == 8) {
            auto code = [&](int i) { return part.words[4 * ROW + i / 2] >> (g % 2 * 16 + i % 2 * 8); };
            if (kind == FP8) {
                // As f16, an E4M3 number is 256 times too small.
                auto level = [&](int i) { return f16::value((code(i) & 0x80) << 8 | (code(i) & 0x7f) << 7); };
                return pack_of<T>([&](int i) { return level(i) * (256 * scale); });
            }
            return pack_of<T>([&](int i) { return static_cast<signed char>(code(i)) * scale + offset; });
        }
        auto shift = [](int i) { return i % 2 * 16 + i / 2 % 2 * 8; };
        auto low = [&](int i) { return part.words[i / 4] >> (shift(i) + 4 * ROW) & 15; };
        if (kind == TABLE) {
            auto level = [&](u32 code) { return (code < 8 ? low_levels : high_levels) >> code % 8 * 8; };
            return pack_of<T>(
                [&](int i) { return static_cast<signed char>(level(low(i))) * scale + offset; });
        }
        if (bits == 4) return pack_of<T>([&](int i) { return low(i) * scale + offset; });
        u32 width = bits - 4, highs = part.words[2] >> (bits == 5 ? place / 8 % 2 * 4 : 0);
        auto high = [&](int i) {
            return highs >> (shift(i) + (i / 4 * 2 + ROW) * width) & ((1 << width) - 1);
        };
        return pack_of<T>([&](int i) { return (low(i) | high(i) << 4) * scale + offset; });
    }
};
