// Each slot's activations times its expert's matrix, computed from the packed weights.
//
// A format supplies `load` for one step, a constructor that unpacks it, and `decode(output, chunk, pairs)`:
// the weights of one output that meet that chunk of activations.
#pragma once
#include "layout.cuh"

struct Product {
    Matrices matrices;
    Schedule schedule;
    const uint4* activations;
    void* results;
    int slots;
    int split_bits;  // decode only: the inputs are cut into 2 ** split_bits parts
};

// Whose activations a product reads.
enum class Source { ROW, SLOT, SLOT_AND_HALF };

template <int OUTPUTS, int INPUTS, Source SOURCE>
struct Projection {
    static constexpr unsigned STRIPS = OUTPUTS / STRIP, STEPS = INPUTS / STEP, PAIRS = OUTPUTS / 2;

    // Steps are numbered through all experts and strips, in the order in which they are stored.
    static DEVICE unsigned first_step(unsigned expert, unsigned strip) { return (expert * STRIPS + strip) * STEPS; }

    static DEVICE unsigned input_row(unsigned slot, unsigned strip) {
        if (SOURCE == Source::SLOT_AND_HALF) return 2 * slot + (2 * strip >= STRIPS);
        return SOURCE == Source::SLOT ? slot : slot / TOP_K;
    }
};

constexpr int GROUP = 8;  // rows of activations in one tensor-core instruction

// Sums of one strip for one group. [r % 2][2(r / 2) + i] is output r for row 2t + i.
using Sums = float[2][4];

struct Operands {
    Half2 pairs[4][4];  // [output][pair of inputs]

    template <class Format>
    DEVICE Operands(const Format& weights, int chunk) {
#pragma unroll
        for (int output = 0; output < 4; ++output) weights.decode(output, chunk, pairs[output]);
    }

    DEVICE void multiply(Sums& sums, const uint4& chunk) const {
#pragma unroll
        for (int i = 0; i < 4; i += 2)
#pragma unroll
            for (int r = 0; r < 2; ++r)
                mma(sums[r], pairs[r][i], pairs[r + 2][i], pairs[r][i + 1], pairs[r + 2][i + 1], word(chunk, i),
                    word(chunk, i + 1));
    }
};

DEVICE void store_pair(float2* target, float first, float second) { *target = {first, second}; }
DEVICE void store_pair(Half2* target, float first, float second) { *target = to_half2(first, second); }

// Store this lane's sums for row 2t + i of its group, which belongs to `slot`.
template <class Shape, class Pair>
DEVICE void store_row(Pair* results, unsigned slot, unsigned strip, const Sums& sums, int i) {
    const int g = lane_id() / 4;
    Pair* target = results + (slot * Shape::PAIRS + strip * (STRIP / 2) + 8 * (g / 4) + g % 4);
    store_pair(target, sums[0][i], sums[1][i]);
    store_pair(target + 4, sums[0][2 + i], sums[1][2 + i]);
}

// Decode: a tile has one group. Each warp works alone on one strip and one part of the inputs, and reads its
// operands straight from global memory. Results are float32 [parts, slots, outputs].
template <class Format, class Shape>
DEVICE void decode_product(const Product& product) {
    constexpr int HALF = Format::CHUNKS / 2, STRIP_BLOCKS = Shape::STRIPS / WARPS;
    const Tile tile = product.schedule.tiles[blockIdx.y];
    if (blockIdx.y >= __ldg(product.schedule.tile_count)) return;
    const unsigned strip = blockIdx.x % STRIP_BLOCKS * WARPS + threadIdx.x / WARP, part = blockIdx.x / STRIP_BLOCKS;
    const unsigned steps = Shape::STEPS >> product.split_bits;
    const unsigned base = Shape::first_step(tile.expert, strip) + part * steps;
    typename Format::Packed next = Format::load(product.matrices, base);

    // Each half of a step's activations is loaded while the other half is multiplied.
    const bool has_row = lane_id() / 4 < tile.count;
    const unsigned slot = has_row ? __ldg(product.schedule.order + tile.first + lane_id() / 4) : 0;
    const unsigned input_step = Shape::input_row(slot, strip) * Shape::STEPS + part * steps;
    const uint4* source = product.activations + (4 * Format::CHUNKS * input_step + lane_id() % 4);
    uint4 chunks[2][HALF] = {};
    const auto load_half = [&](int half, bool wanted) {
#pragma unroll
        for (int i = 0; i < HALF; ++i)
            if (wanted) chunks[half][i] = source[4 * i];
        source += 4 * HALF;
    };
    load_half(0, has_row);
    Format::fill_table(dynamic_shared());

    // The warp barriers order nothing that matters. They discourage the assembler from moving the loads to
    // the end of the loop, where no work hides their latency.
    Sums sums = {};
#pragma unroll 1
    for (unsigned step = 0; step < steps; ++step) {
        const Format weights(next, dynamic_shared());
        const bool more = step + 1 < steps;
        load_half(1, has_row);
        if (more) next = Format::load(product.matrices, base + step + 1);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < HALF; ++i) Operands(weights, i).multiply(sums, chunks[0][i]);
        load_half(0, has_row && more);
        __syncwarp();
#pragma unroll
        for (int i = 0; i < HALF; ++i) Operands(weights, HALF + i).multiply(sums, chunks[1][i]);
    }

    float2* results = static_cast<float2*>(product.results) + part * product.slots * Shape::PAIRS;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const int row = 2 * (lane_id() % 4) + i;
        const unsigned row_slot = __shfl_sync(ALL_LANES, slot, 4 * row);
        if (row < tile.count) store_row<Shape>(results, row_slot, strip, sums, i);
    }
}

constexpr int ROW_CHUNKS = STEP / 8;        // chunks in one step of one row
constexpr int PASS = THREADS / ROW_CHUNKS;  // rows that a block copies at once

// Prefill: a block multiplies one tile with eight strips. Each weight is decoded once for all the tile's
// rows, which pass through two buffers in shared memory. Results are float16 [slots, outputs].
// The loop is unrolled for every multiple of 16 rows up to ROWS, and the tile takes the smallest that fits.
template <class Format, class Shape, int ROWS>
DEVICE void grouped_tile(const Product& product, const Tile& tile) {
    if constexpr (ROWS > PASS) {
        if (tile.count <= ROWS - PASS) return grouped_tile<Format, Shape, ROWS - PASS>(product, tile);
    }
    const Matrices& matrices = product.matrices;
    const int* slots = product.schedule.order + tile.first;
    const unsigned strip = blockIdx.x * WARPS + threadIdx.x / WARP, base = Shape::first_step(tile.expert, strip);
    typename Format::Packed next = Format::load(matrices, base);

    // Odd rows swap neighbouring 64-byte runs, so that the two rows of a quarter warp use different banks.
    uint4* buffers = dynamic_shared() + Format::TABLE_WORDS;
    const int copied_row = threadIdx.x / ROW_CHUNKS, read_row = lane_id() / 4;
    unsigned sources[ROWS / PASS];
#pragma unroll
    for (int pass = 0; pass < ROWS / PASS; ++pass) {
        const unsigned slot = __ldg(slots + min(PASS * pass + copied_row, tile.count - 1));
        sources[pass] = Shape::input_row(slot, strip) * Shape::STEPS * ROW_CHUNKS + threadIdx.x % ROW_CHUNKS;
    }
    const auto stage = [&](unsigned step) {
        uint4* target = buffers + step % 2 * ROWS * ROW_CHUNKS + (threadIdx.x ^ copied_row % 2 * 4);
#pragma unroll
        for (int pass = 0; pass < ROWS / PASS; ++pass)
            copy_async(target + pass * THREADS, product.activations + step * ROW_CHUNKS + sources[pass]);
    };
    stage(0);
    Format::fill_table(dynamic_shared());

    Sums sums[ROWS / GROUP] = {};
#pragma unroll 1
    for (unsigned step = 0; step < Shape::STEPS; ++step) {
        const Format weights(next, dynamic_shared());
        await_copies();
        __syncthreads();
        if (step + 1 < Shape::STEPS) {
            next = Format::load(matrices, base + step + 1);
            stage(step + 1);
        }
        const unsigned row = shared_address(buffers + (step % 2 * ROWS + read_row) * ROW_CHUNKS + lane_id() % 4);
        const unsigned runs[2] = {row + 64 * (read_row % 2), row + 64 * (1 - read_row % 2)};
#pragma unroll
        for (int chunk = 0; chunk < Format::CHUNKS; ++chunk) {
            const Operands operands(weights, chunk);
#pragma unroll
            for (int group = 0; group < ROWS / GROUP; ++group)
                operands.multiply(sums[group],
                                  load_shared(runs[chunk % 2] + chunk / 2 * 128 + group * GROUP * ROW_CHUNKS * 16));
        }
    }
#pragma unroll
    for (int group = 0; group < ROWS / GROUP; ++group)
#pragma unroll
        for (int i = 0; i < 2; ++i) {
            const int row = GROUP * group + 2 * (lane_id() % 4) + i;
            if (GROUP * group < ROWS - PASS || row < tile.count)
                store_row<Shape>(static_cast<Half2*>(product.results), __ldg(slots + row), strip, sums[group], i);
        }
}

template <class Format, class Shape, int ROWS>
DEVICE void grouped_product(const Product& product) {
    if (blockIdx.y >= __ldg(product.schedule.tile_count)) return;
    const Tile tile = product.schedule.tiles[blockIdx.y];
    grouped_tile<Format, Shape, ROWS>(product, tile);
}
