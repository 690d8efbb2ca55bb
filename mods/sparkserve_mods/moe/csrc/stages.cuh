// What happens around the two products: sorting and input, the activation, and the weighted sum.
// A thread holds eight neighbouring values, so half a warp holds one block of EXL3's rotation.
#pragma once
#include "layout.cuh"

struct Stage {
    Schedule schedule;
    const uint4* x;
    const int* ids;
    const float* weights;
    uint4* activations;
    const void* results;
    unsigned* out;
    const uint4 *w13_suh, *w13_svh, *w2_suh, *w2_svh;  // EXL3 only
    int rows;
    int id_words;   // 2 for int64 ids
    int tile_rows;
    int splits;     // of the product whose results this stage reads
    float limit;
};

// The slot's expert, or -1 for padding.
DEVICE int expert_of(const Stage& stage, int slot) {
    const unsigned id = __ldg(stage.ids + slot * stage.id_words);
    return id < EXPERTS ? int(id) : -1;
}

struct Octet {
    float values[8];

    static DEVICE Octet from_halves(const uint4& words) {
        Octet result;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float2 pair = from_half2(word(words, i));
            result.values[2 * i] = pair.x;
            result.values[2 * i + 1] = pair.y;
        }
        return result;
    }

    static DEVICE Octet from_bfloats(const uint4& words) {
        Octet result;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            result.values[2 * i] = __uint_as_float(word(words, i) << 16);
            result.values[2 * i + 1] = __uint_as_float(word(words, i) & 0xFFFF0000u);
        }
        return result;
    }

    // Octet `index` of a product's results, which have `octets` in each split.
    template <bool DECODE>
    static DEVICE Octet from_results(const Stage& stage, size_t index, size_t octets) {
        if (!DECODE) return from_halves(__ldg(static_cast<const uint4*>(stage.results) + index));
        Octet result = {};
#pragma unroll
        for (int split = 0; split < MAX_SPLITS; ++split) {
            const float4* source = static_cast<const float4*>(stage.results) + 2 * (split * octets + index);
#pragma unroll
            for (int i = 0; i < 2; ++i) {
                const float4 part = split < stage.splits ? __ldg(source + i) : float4{};
                result.values[4 * i] += part.x;
                result.values[4 * i + 1] += part.y;
                result.values[4 * i + 2] += part.z;
                result.values[4 * i + 3] += part.w;
            }
        }
        return result;
    }

    DEVICE void scale(const uint4& halves) {
        const Octet factors = from_halves(halves);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] *= factors.values[i];
    }

    // The orthonormal Hadamard transform of the half warp's 128 values.
    DEVICE void rotate() {
#pragma unroll
        for (int distance = 1; distance < 8; distance *= 2)
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                if (i & distance) continue;
                const float low = values[i], high = values[i + distance];
                values[i] = low + high;
                values[i + distance] = low - high;
            }
#pragma unroll
        for (int distance = 1; distance < 16; distance *= 2) {
            const float sign = lane_id() & distance ? -1.0f : 1.0f;
#pragma unroll
            for (int i = 0; i < 8; ++i) values[i] = sign * values[i] + __shfl_xor_sync(ALL_LANES, values[i], distance);
        }
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] *= 0.08838834764831845f;
    }

    // Store as octet `index` of the activations, in the order of layout.cuh.
    template <bool DOUBLED>
    DEVICE void store(uint4* activations, size_t index) const {
        const int t = index / 4 % 4, chunk = index % 4;
        const float* v = values;
        if (DOUBLED) {
#pragma unroll
            for (int i = 0; i < 2; ++i, v += 4)
                activations[index / 16 * 32 + 4 * (2 * chunk + i) + t] = {
                    to_half2(v[0], v[0]), to_half2(v[1], v[1]), to_half2(v[2], v[2]), to_half2(v[3], v[3])};
        } else {
            activations[index / 16 * 16 + 4 * chunk + t] = {
                to_half2(v[0], v[1]), to_half2(v[2], v[3]), to_half2(v[4], v[5]), to_half2(v[6], v[7])};
        }
    }
};

constexpr int HIDDEN_OCTETS = HIDDEN / 8, WIDTH_OCTETS = WIDTH / 8;

// One block sorts the slots by expert and cuts them into tiles. The order within an expert varies from
// run to run, but no result depends on it.
DEVICE void schedule_slots(const Stage& stage) {
    __shared__ int counts[EXPERTS], cursors[EXPERTS], slots_placed, tiles_placed;
    const int slots = stage.rows * TOP_K;
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) counts[expert] = 0;
    if (threadIdx.x == 0) slots_placed = tiles_placed = 0;
    __syncthreads();
#pragma unroll 4
    for (int slot = threadIdx.x; slot < slots; slot += THREADS) {
        const int expert = expert_of(stage, slot);
        if (expert >= 0) atomicAdd(&counts[expert], 1);
    }
    __syncthreads();
    for (int expert = threadIdx.x; expert < EXPERTS; expert += THREADS) {
        const int count = counts[expert];
        if (count == 0) continue;
        const int first = cursors[expert] = atomicAdd(&slots_placed, count);
        Tile* tile = stage.schedule.tiles + atomicAdd(&tiles_placed, (count - 1) / stage.tile_rows + 1);
        for (int done = 0; done < count; done += stage.tile_rows)
            *tile++ = {expert, first + done, min(stage.tile_rows, count - done)};
    }
    __syncthreads();
    if (threadIdx.x == 0) *stage.schedule.tile_count = tiles_placed;
#pragma unroll 4
    for (int slot = threadIdx.x; slot < slots; slot += THREADS) {
        const int expert = expert_of(stage, slot);
        if (expert >= 0) stage.schedule.order[atomicAdd(&cursors[expert], 1)] = slot;
    }
}

// Block 0 sorts; the others convert x. EXL3 scales and rotates it for each slot's gate and up.
template <bool ROTATED, bool DECODE>
DEVICE void begin(const Stage& stage) {
    if (blockIdx.x == 0) return schedule_slots(stage);
    const int index = (blockIdx.x - 1) * THREADS + threadIdx.x;
    if (index >= stage.rows * (ROTATED ? TOP_K : 1) * HIDDEN_OCTETS) return;
    if (!ROTATED) return Octet::from_bfloats(__ldg(stage.x + index)).store<false>(stage.activations, index);

    const int slot = index / HIDDEN_OCTETS, column = index % HIDDEN_OCTETS, expert = expert_of(stage, slot);
    const Octet x = Octet::from_bfloats(__ldg(stage.x + slot / TOP_K * HIDDEN_OCTETS + column));
    if (expert < 0) return;
    const uint4* suh = stage.w13_suh + 2 * expert * HIDDEN_OCTETS + column;
    const uint4 scales[2] = {__ldg(suh), __ldg(suh + HIDDEN_OCTETS)};
#pragma unroll
    for (int projection = 0; projection < 2; ++projection) {
        Octet input = x;
        input.scale(scales[projection]);
        input.rotate();
        input.store<DECODE>(stage.activations, size_t(2 * slot + projection) * HIDDEN_OCTETS + column);
    }
}

// The clamped SwiGLU. The comparisons let a NaN through, as the reference does.
template <bool ROTATED, bool DECODE>
DEVICE void activate(const Stage& stage) {
    const int index = blockIdx.x * blockDim.x + threadIdx.x, octets = stage.rows * TOP_K * WIDTH_OCTETS;
    if (index >= octets) return;
    const int slot = index / WIDTH_OCTETS, column = index % WIDTH_OCTETS, expert = expert_of(stage, slot);
    const size_t source = size_t(2 * slot) * WIDTH_OCTETS + column;
    Octet gate = Octet::from_results<DECODE>(stage, source, 2 * octets);
    Octet up = Octet::from_results<DECODE>(stage, source + WIDTH_OCTETS, 2 * octets);
    if (expert < 0) return;
    uint4 suh;
    if (ROTATED) {
        const uint4* svh = stage.w13_svh + 2 * expert * WIDTH_OCTETS + column;
        const uint4 gate_svh = __ldg(svh), up_svh = __ldg(svh + WIDTH_OCTETS);
        suh = __ldg(stage.w2_suh + expert * WIDTH_OCTETS + column);
        gate.rotate();
        up.rotate();
        gate.scale(gate_svh);
        up.scale(up_svh);
    }
    const float limit = stage.limit;
    Octet hidden;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
        const float g = gate.values[i] > limit ? limit : gate.values[i];
        const float u = up.values[i] > limit ? limit : up.values[i] < -limit ? -limit : up.values[i];
        hidden.values[i] = __fdividef(g, 1.0f + __expf(-g)) * u;
    }
    if (ROTATED) {
        hidden.scale(suh);
        hidden.rotate();
    }
    hidden.store<ROTATED && DECODE>(stage.activations, index);
}

// A block sums 256 columns of one row, with a warp for each slot.
template <bool ROTATED, bool DECODE>
DEVICE void finish(const Stage& stage) {
    __shared__ float2 terms[TOP_K][4 * WARP];
    const int row = blockIdx.x / (HIDDEN_OCTETS / WARP), choice = threadIdx.x / WARP, slot = row * TOP_K + choice;
    const int column = blockIdx.x % (HIDDEN_OCTETS / WARP) * WARP + lane_id(), expert = expert_of(stage, slot);
    const float weight = __ldg(stage.weights + slot);
    Octet term = Octet::from_results<DECODE>(stage, size_t(slot) * HIDDEN_OCTETS + column,
                                             stage.rows * TOP_K * HIDDEN_OCTETS);
    if (ROTATED && expert >= 0) {
        const uint4 svh = __ldg(stage.w2_svh + expert * HIDDEN_OCTETS + column);
        term.rotate();
        term.scale(svh);
    }
    // A padding slot's results are whatever the scratch held before, so a zero weight is not enough.
#pragma unroll
    for (int i = 0; i < 4; ++i)
        terms[choice][4 * lane_id() + i] =
            expert < 0 ? float2{} : float2{weight * term.values[2 * i], weight * term.values[2 * i + 1]};
    __syncthreads();
    for (int pair = threadIdx.x; pair < 4 * WARP; pair += TOP_K * WARP) {
        float2 sum = {};
#pragma unroll
        for (int i = 0; i < TOP_K; ++i) sum = {sum.x + terms[i][pair].x, sum.y + terms[i][pair].y};
        stage.out[size_t(blockIdx.x) * 4 * WARP + pair] = to_bfloat2(sum.x, sum.y);
    }
}
