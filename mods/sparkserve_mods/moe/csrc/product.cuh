// Each slot's activations times its expert's matrix, from the packed weights: what all paths share, and decode.
//
// A reader takes one warp through the halves of a strip's steps, and has the next words on their way meanwhile.
// `operands` decodes one chunk of one half. A format hands its reader to a function that is compiled for each
// rate: through `open` for decode, where `advance` turns to the next half and is told how many come after it;
// and through `read` for prefill, where `unpack` turns to the next step and `fetch` loads the one after that.
#pragma once
#include "layout.cuh"

struct Product {
    Matrices matrices;
    Schedule schedule;
    const uint4* activations;
    void* results;
    int slots;
    int cuts[MAX_SPLITS + 1];  // decode only: the half step at which each part of the inputs starts; always even
};

// The product before the activation, or the one after it. An expert has MATRICES matrices in it, each with
// activations of its own. Where BY_ROW, a row's slots share their activations.
template <bool IS_FIRST, int MATRIX_COUNT, int OUTPUTS, int INPUTS, bool BY_ROW>
struct Projection {
    static constexpr bool FIRST = IS_FIRST;
    static constexpr unsigned MATRICES = MATRIX_COUNT, STRIPS = OUTPUTS / STRIP, STEPS = INPUTS / STEP;
    static constexpr unsigned PAIRS = MATRICES * OUTPUTS / 2;

    static DEVICE Start start(const Tile& tile, unsigned matrix, unsigned strip, unsigned step) {
        const unsigned place = !FIRST ? tile.down_place : matrix + 1 < MATRICES ? tile.gate_place : tile.up_place;
        return {place, STRIPS * STEPS, strip * STEPS + step};
    }

    static DEVICE unsigned input_row(unsigned slot, unsigned matrix) {
        return BY_ROW ? slot / TOP_K : slot * MATRICES + matrix;
    }

    // A product fetches its tile and its first weights while its activations are still being made. Only the
    // first product may have to wait for the schedule, which comes from the kernel just before it.
    static DEVICE void await_schedule(const Schedule& schedule) {
        if (FIRST && !schedule.unsorted) await_previous_kernel();
    }

    static DEVICE void await_activations() {
        await_previous_kernel();
        admit_next_kernel();
    }

    // This lane's first pair of results in the row of slot 0. Its second is four pairs on.
    template <class Pair>
    static DEVICE Pair* lane_results(void* results, unsigned matrix, unsigned strip) {
        const int g = lane_id() / 4;
        return static_cast<Pair*>(results) + ((matrix * STRIPS + strip) * (STRIP / 2) + 8 * (g / 4) + g % 4);
    }
};

// Decode: a tile has one group. Each warp works alone on one strip and one part of the inputs, and reads its
// operands straight from global memory. Results are float32 [parts, slots, outputs].
template <class Format, class Shape>
DEVICE void decode_product(const Product& product) {
    constexpr int HALF = Format::HALF_CHUNKS, BLOCK_WARPS = DECODE_THREADS / WARP;
    constexpr int BLOCKS = Shape::STRIPS / BLOCK_WARPS;
    const Schedule& schedule = product.schedule;
    Shape::await_schedule(schedule);
    Tile tile;
    unsigned slot = blockIdx.y;
    if (schedule.unsorted) {
        const int expert = schedule.expert_of(slot);
        tile = schedule.empty_tile(max(expert, 0));
        tile.count = expert >= 0;
    } else {
        tile = schedule.tiles[blockIdx.y];
        slot = schedule.order[blockIdx.y * GROUP + lane_id() / 4];
    }
    if (tile.count == 0) return Shape::await_activations();
    const bool has_row = lane_id() / 4 < tile.count;
    const unsigned strip = blockIdx.x % BLOCKS * BLOCK_WARPS + threadIdx.x / WARP;
    const unsigned matrix = blockIdx.x / BLOCKS % Shape::MATRICES, part = blockIdx.x / BLOCKS / Shape::MATRICES;
    int from = 0, to = 0;
#pragma unroll
    for (int i = 0; i < MAX_SPLITS; ++i)
        if (i == part) from = product.cuts[i], to = product.cuts[i + 1];
    const unsigned first = from / 2;

    Sums sums = {};
    Format::open(product.matrices, Shape::start(tile, matrix, strip, first), [&](auto reader) {
        // Each half of a step's activations is loaded while the other half is multiplied, if the format has
        // registers to spare. Those loads run one step past the end, for which the scratch memory has room.
        const unsigned input_step = Shape::input_row(slot, matrix) * Shape::STEPS + first;
        const uint4* source = product.activations + (8 * HALF * input_step + lane_id() % 4);
        uint4 chunks[2][HALF] = {};
        const auto load_half = [&](int half) {
#pragma unroll
            for (int i = 0; i < HALF; ++i)
                if (has_row) chunks[half][i] = source[4 * i];
            source += 4 * HALF;
        };
        Format::fill_table();
        Shape::await_activations();
        if (Format::LOADS_AHEAD) load_half(0);

        // Left alone, the assembler moves the loads behind the work that should hide their latency. A warp barrier
        // discourages that. Weights that come only half a step ahead need more: the way out, which nothing passes.
        int halves_left = to - from;
        const auto take = [&](int half) {
            reader.advance(half, --halves_left);
            if (Format::LOADS_AHEAD) load_half(1 - half);
            if (!Format::FETCHES_HALVES) __syncwarp();
            else if (halves_left < 0) return false;
            if (!Format::LOADS_AHEAD) load_half(0);
#pragma unroll
            for (int i = 0; i < HALF; ++i)
                reader.operands(half, i).multiply(sums, chunks[Format::LOADS_AHEAD ? half : 0][i]);
            return Format::FETCHES_HALVES || half == 0 || halves_left > 0;
        };
#pragma unroll 1
        while (take(0) && take(1)) {
        }
    });

    float2* results = Shape::template lane_results<float2>(product.results, matrix, strip);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
        const int row = 2 * (lane_id() % 4) + i;
        const unsigned row_slot = __shfl_sync(ALL_LANES, slot, 4 * row);
        if (row >= tile.count) continue;
        float2* target = results + (part * product.slots + row_slot) * Shape::PAIRS;
        target[0] = {sums[0][i], sums[1][i]};
        target[4] = {sums[0][2 + i], sums[1][2 + i]};
    }
}
