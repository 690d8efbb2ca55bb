// The products of prefill. A job is one tile times eight strips, one for each warp. Each weight is decoded
// once for all the tile's rows, which pass through a ring of buffers in shared memory.
// Results are float16 [slots, outputs].
#pragma once
#include "product.cuh"

constexpr int ROW_CHUNKS = STEP / 8;  // chunks in one step of one row
constexpr int ROW_BYTES = 16 * ROW_CHUNKS;
constexpr int PASS = THREADS / ROW_CHUNKS;  // rows that a block copies at once

// What a warp does in one job. Where the outputs are an odd multiple of 128, some warps only help to copy.
template <class Shape, int ROWS>
struct Job {
    static constexpr unsigned PER_MATRIX = (Shape::STRIPS + WARPS - 1) / WARPS, PER_TILE = Shape::MATRICES * PER_MATRIX;

    unsigned tile, matrix, strip;

    DEVICE Job(unsigned number, unsigned warp)
        : tile(number / PER_TILE), matrix(number / PER_MATRIX % Shape::MATRICES),
          strip(number % PER_MATRIX * WARPS + warp) {}

    DEVICE bool has_strip() const { return Shape::STRIPS % WARPS == 0 || strip < Shape::STRIPS; }

    DEVICE const unsigned* slots(const Product& product) const { return product.schedule.order + tile * ROWS; }
};

// Where a warp's sums belong.
template <class Shape, int ROWS>
struct Destination {
    uint2 slots[ROWS / GROUP];
    Half2* results;
    int count;

    DEVICE Destination(const Product& product, const Job<Shape, ROWS>& job, int rows)
        : results(Shape::template lane_results<Half2>(product.results, job.matrix, job.strip)),
          count(job.has_strip() ? rows : 0) {
#pragma unroll
        for (int group = 0; group < ROWS / GROUP; ++group)
            slots[group] = reinterpret_cast<const uint2*>(job.slots(product) + GROUP * group)[lane_id() % 4];
    }

    DEVICE void store(const Sums (&sums)[ROWS / GROUP]) const {
        if (count == 0) return;
#pragma unroll
        for (int group = 0; group < ROWS / GROUP; ++group)
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const bool wanted = GROUP * group + i < count - 2 * (lane_id() % 4);
                const Sums& own = sums[group];
                store_two_if(wanted, results, word(slots[group], i), 4 * Shape::PAIRS,
                             to_half2(own[0][i], own[1][i]), to_half2(own[0][2 + i], own[1][2 + i]));
            }
    }
};

// The activations' way through shared memory, BUFFERS - 1 steps ahead of the warps.
// Odd rows swap neighbouring 64-byte runs, so that the two rows of a quarter warp use different banks.
// Rows past the tile's end keep whatever was there, which reaches only sums that are not stored.
template <class Shape, int ROWS>
struct Ring {
    static constexpr unsigned BUFFER_BYTES = ROWS * ROW_BYTES;

    const uint4* activations;
    unsigned written, runs[2];      // this thread's addresses in the first buffer
    unsigned buffer = 0;            // the offset of the one that holds this step
    unsigned sources[ROWS / PASS];  // the first chunk that this thread copies of each of its rows
    int rows_left;                  // from this thread's first row to the tile's end

    DEVICE Ring(const Product& product, unsigned start) : activations(product.activations) {
        const int read_row = lane_id() / 4;
        const unsigned read = start + read_row * ROW_BYTES + 16 * (lane_id() % 4);
        written = start + 16 * (threadIdx.x ^ copied_row() % 2 * 4);
        runs[0] = read + 64 * (read_row % 2);
        runs[1] = read + 64 * (1 - read_row % 2);
    }

    static DEVICE int copied_row() { return threadIdx.x / ROW_CHUNKS; }

    DEVICE void turn_to(const unsigned* slots, unsigned matrix, int count) {
        rows_left = count - copied_row();
#pragma unroll
        for (int pass = 0; pass < ROWS / PASS; ++pass)
            sources[pass] = Shape::input_row(slots[PASS * pass + copied_row()], matrix) * (Shape::STEPS * ROW_CHUNKS) +
                            threadIdx.x % ROW_CHUNKS;
    }

    DEVICE unsigned later_buffer(unsigned steps) const {
        const unsigned offset = buffer + steps * BUFFER_BYTES;
        return offset < BUFFERS * BUFFER_BYTES ? offset : offset - BUFFERS * BUFFER_BYTES;
    }

    // Start copying some passes of the step that is `ahead` after `step`, if there is one.
    DEVICE void copy(unsigned step, unsigned ahead, int from, int to) const {
        const int rows = step + ahead < Shape::STEPS ? rows_left : 0;
        const unsigned target = written + later_buffer(ahead);
#pragma unroll
        for (int pass = from; pass < to; ++pass)
            copy_async_if(PASS * pass < rows, target + pass * PASS * ROW_BYTES,
                          activations + (step + ahead) * ROW_CHUNKS, sources[pass]);
    }

    DEVICE uint4 load(int group, int chunk) const {
        return load_shared(runs[chunk % 2] + buffer + chunk / 2 * (ROW_BYTES / 2) + group * GROUP * ROW_BYTES);
    }
};

// All steps of a tile that has at most SIZE rows. Copies are issued a few at a time, over SPREAD of the
// step's chunks, because the loads from shared memory queue behind them.
template <int SIZE, class Reader, class Shape, int ROWS>
DEVICE void multiply_tile(Reader reader, Ring<Shape, ROWS>& ring, bool has_strip, Sums (&sums)[ROWS / GROUP]) {
    constexpr int PASSES = (SIZE + PASS - 1) / PASS, SPREAD = BUFFERS > 2 ? 4 : 1;
    const auto bound = [](int part) { return (part * PASSES + SPREAD - 1) / SPREAD; };
#pragma unroll 1
    for (unsigned step = 0; step < Shape::STEPS; ++step, ring.buffer = ring.later_buffer(1)) {
        reader.unpack();
        await_batches_but<BUFFERS - 2>();
        __syncthreads();
        // Only behind a branch do the weights get a scoreboard of their own, so that nothing waits for them early.
        if (step + 1 < Shape::STEPS) {
            reader.fetch();
            ring.copy(step, BUFFERS - 1, 0, bound(1));
        } else {
            reader.stop();
        }
        if (!has_strip) {
            ring.copy(step, BUFFERS - 1, bound(1), PASSES);
            commit_copies();
            continue;
        }
#pragma unroll
        for (int chunk = 0; chunk < 4; ++chunk) {
            if (chunk > 0 && chunk < SPREAD) ring.copy(step, BUFFERS - 1, bound(chunk), bound(chunk + 1));
            if (chunk == SPREAD - 1) commit_copies();
            const Operands operands = reader.operands(chunk / 2, chunk % 2);
#pragma unroll
            for (int group = 0; group < SIZE / GROUP; ++group) operands.multiply(sums[group], ring.load(group, chunk));
        }
    }
}

// A block claims one job after another, and stores a job's results while the next one's first data arrive.
// The loop over steps is unrolled for each of SIZES, and a tile takes the smallest that fits.
template <class Format, class Shape, int... SIZES>
DEVICE void grouped_product(const Product& product) {
    constexpr int LISTED[] = {SIZES...}, ROWS = LISTED[sizeof...(SIZES) - 1];
    using Work = Job<Shape, ROWS>;
    __shared__ unsigned claimed[2];
    const Schedule& schedule = product.schedule;
    const unsigned jobs = schedule.tile_room * Work::PER_TILE;
    // The shuffles tell the compiler that a warp's lanes agree.
    const unsigned warp = __shfl_sync(ALL_LANES, threadIdx.x / WARP, 0);
    Ring<Shape, ROWS> ring(product, shared_address(dynamic_shared() + Format::TABLE_WORDS));
    Format::fill_table();
    Shape::await_activations();

    Sums sums[ROWS / GROUP];
    unsigned number = blockIdx.x, last_number = 0;
    int count = 0;
#pragma unroll 1
    for (int turn = 0;; turn ^= 1) {
        const Destination<Shape, ROWS> last(product, Work(last_number, warp), count);
        const Work job(min(number, jobs - 1), warp);
        const Tile tile = schedule.tiles[job.tile];
        ring.turn_to(job.slots(product), job.matrix, tile.count);
        if (tile.count == 0 || number >= jobs) return last.store(sums);

        int claim = 0;
        if (threadIdx.x == 0) claim = atomicAdd(schedule.jobs_claimed + Shape::FIRST, 1);
        const Format weights(product.matrices, Shape::start(tile, job.matrix, job.has_strip() ? job.strip : 0, 0));
#pragma unroll
        for (int ahead = 0; ahead < BUFFERS - 1; ++ahead) {
            ring.copy(0, ahead, 0, ROWS / PASS);
            commit_copies();
        }
        last.store(sums);
        if (threadIdx.x == 0) claimed[turn] = gridDim.x + claim;

        count = __shfl_sync(ALL_LANES, tile.count, 0);
#pragma unroll
        for (int group = 0; group < ROWS / GROUP; ++group)
#pragma unroll
            for (int i = 0; i < 8; ++i) sums[group][i / 4][i % 4] = 0.0f;
        weights.read([&](const auto& reader) {
            with_listed<SIZES...>(
                count, [&](auto size) { multiply_tile<decltype(size)::VALUE>(reader, ring, job.has_strip(), sums); });
        });
        last_number = number;
        number = __shfl_sync(ALL_LANES, claimed[turn], 0);
    }
}
