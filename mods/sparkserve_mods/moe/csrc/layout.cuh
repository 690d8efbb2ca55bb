// The data layout that all kernels share. packing.py puts the weights into it.
//
// A matrix is cut into strips of 32 outputs, and a strip into steps of 128 inputs. One warp multiplies one
// step at a time, with the weights as the tensor cores' A operand and eight rows of activations as B.
// Lane 4g + t holds inputs 32t to 32t + 31 of four outputs, in two 16-byte words that are 512 bytes apart.
// Its output r (0 to 3) is column 16(g / 4) + 8(r / 2) + 2(g % 4) + r % 2 of the strip: EXL3's own order.
//
// Activations are float16. A chunk is 16 bytes of them, and chunk c of lane t is number 4c + t of its step.
#pragma once
#include "ptx.cuh"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFu;
constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int STRIP = 32;
constexpr int STEP = 128;
constexpr int STEP_WORDS = 2 * WARP;

// A slot is one of a row's TOP_K choices, numbered row * TOP_K + choice. A tile is a run of slots in
// `Schedule::order` that chose the same expert.
struct alignas(16) Tile {
    int expert, first, count;
};

struct Schedule {
    int* tile_count;
    Tile* tiles;
    int* order;
};

// All experts' matrices of one projection. A format uses only the fields that it needs.
struct Matrices {
    const uint4* codes;
    const uint2* d;
    const uint2* dmin;
    const uint2* scales;
};

DEVICE int lane_id() { return threadIdx.x % WARP; }

DEVICE unsigned word(const uint4& words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

DEVICE unsigned word(const uint2& words, int index) { return index == 0 ? words.x : words.y; }

DEVICE uint4 load_codes(const Matrices& matrices, unsigned step, int which) {
    return load_streaming(matrices.codes + size_t(step) * STEP_WORDS + lane_id() + which * WARP);
}
