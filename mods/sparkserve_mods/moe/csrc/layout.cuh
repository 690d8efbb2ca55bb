// The data layout that all kernels share. packing.py puts the weights into it.
//
// A matrix is cut into strips of 32 outputs, and a strip into steps of 128 inputs. One warp multiplies half a
// step at a time, with the weights as the tensor cores' A operand and eight rows of activations as B.
// Lane 4g + t holds inputs 32t to 32t + 31 of four outputs, in words that the warp loads side by side.
// Its output r (0 to 3) is column 16(g / 4) + 8(r / 2) + 2(g % 4) + r % 2 of the strip: EXL3's own order.
//
// Activations are float16. A chunk is 16 bytes of them, and chunk c of lane t is number 4c + t of its step.
#pragma once
#include "warp.cuh"

constexpr int THREADS = 256;
constexpr int WARPS = THREADS / WARP;
constexpr int STRIP = 32;
constexpr int STEP = 128;
constexpr int GROUP = 8;  // rows of activations in one tensor-core instruction

// A slot is one of a row's TOP_K choices, numbered row * TOP_K + choice. A tile is a run of slots that chose
// the same expert. A place tells a format where a matrix is.
struct alignas(16) Tile {
    unsigned gate_place, up_place, down_place;
    int count;
};

// Tile n lists its slots at order[n * the path's tile rows]. Tiles that are not needed have a count of 0.
struct Schedule {
    Tile* tiles;
    unsigned* order;
    int* jobs_claimed;  // for each of the two products of prefill
    const int* ids;
    const Tile* places;  // EXL3 only: each expert's tile, without a count
    int id_words;        // 2 for int64 ids
    int tile_room;       // how many tiles the worst routing needs
    int unsorted;        // a single row's slots are not sorted: tile n is slot n, and only `ids` tells its expert

    // The slot's expert, or -1 for padding.
    DEVICE int expert_of(int slot) const {
        const unsigned id = ids[slot * id_words];
        return id < EXPERTS ? int(id) : -1;
    }

    DEVICE Tile empty_tile(unsigned expert) const { return EXL3 ? places[expert] : Tile{expert, expert, expert, 0}; }
};

// All experts' matrices of one projection. A format uses only the fields that it needs.
struct Matrices {
    const uint4* codes;
    const uint2* d;
    const uint2* dmin;
    const uint2* scales;
};

// Where a warp starts to read.
struct Start {
    unsigned place;
    unsigned matrix_steps;  // in all the strips of one matrix
    unsigned step;          // counted through the strips of this matrix
};

// Sums of one strip for one group. [r % 2][2(r / 2) + i] is output r for row 2t + i.
using Sums = float[2][4];

// The weights that meet one chunk of activations.
struct Operands {
    Half2 pairs[4][4];  // [output][pair of inputs]

    DEVICE void multiply(Sums& sums, const uint4& chunk) const {
#pragma unroll
        for (int i = 0; i < 4; i += 2)
#pragma unroll
            for (int r = 0; r < 2; ++r)
                mma(sums[r], pairs[r][i], pairs[r + 2][i], pairs[r][i + 1], pairs[r + 2][i + 1], word(chunk, i),
                    word(chunk, i + 1));
    }
};
