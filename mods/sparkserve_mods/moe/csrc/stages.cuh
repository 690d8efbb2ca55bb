// What happens around the two products: sorting and input, the activation, and the weighted sum.
// A rotation takes the whole warp, whose halves may belong to different slots. So a thread that has padding,
// or is past the end, goes through the motions with valid addresses and only leaves out its store.
#pragma once
#include "activation.cuh"
#include "layout.cuh"

struct Stage {
    Schedule schedule;
    const uint4* x;
    const float* weights;
    uint4* activations;
    const void* results;
    uint4* out;
    const uint4 *w13_suh, *w13_svh, *w2_suh, *w2_svh;  // EXL3 only
    const uint4 *w13_bias, *w2_bias;                    // EXL3 only, and null if the experts have none
    int rows;
    int float16;  // of x and out, which are otherwise bfloat16
    int tile_rows;
    int splits;  // of the product whose results this stage reads
    float gain;  // by which that product's results are too small; not for EXL3
    Formula formula;
};

constexpr int HIDDEN_OCTETS = HIDDEN / 8, WIDTH_OCTETS = WIDTH / 8;
constexpr int INNER = GATED ? 2 : 1;  // an expert's projections before the activation

DEVICE Octet load_input(const Stage& stage, int index) {
    const uint4 words = stage.x[index];
    return stage.float16 ? Octet::from_halves(words) : Octet::from_bfloats(words);
}

DEVICE void store_output(const Stage& stage, int index, const Octet& sum) {
    stage.out[index] = stage.float16 ? sum.halves() : sum.bfloats();
}

// Octet `index` of a product's results, which have `octets` in each split.
template <bool DECODE>
DEVICE Octet load_results(const Stage& stage, size_t index, size_t octets) {
    if (!DECODE) {
        const uint4 words = static_cast<const uint4*>(stage.results)[index];
        return Octet::from_halves(words);
    }
    Octet result = {};
#pragma unroll
    for (int split = 0; split < MAX_SPLITS; ++split) {
        const float4* source = static_cast<const float4*>(stage.results) + 2 * (split * octets + index);
        const float4 a = split < stage.splits ? source[0] : float4{}, b = split < stage.splits ? source[1] : float4{};
        result.add({{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w}});
    }
    return result;
}

// Store as octet `index` of the activations, in the order of layout.cuh.
template <bool TWICE>
DEVICE void store_activations(const Stage& stage, size_t index, const Octet& octet) {
    const int t = index / 4 % 4, chunk = index % 4;
    if (TWICE) {
        const float* v = octet.values;
#pragma unroll
        for (int i = 0; i < 2; ++i, v += 4)
            stage.activations[index / 16 * 32 + 4 * (2 * chunk + i) + t] = {
                to_half2(v[0], v[0]), to_half2(v[1], v[1]), to_half2(v[2], v[2]), to_half2(v[3], v[3])};
    } else {
        stage.activations[index / 16 * 16 + 4 * chunk + t] = octet.halves();
    }
}

// What turns an octet of a product's results into the projection's output. It does not depend on that product,
// so it can be fetched before the product has ended.
struct OutputSide {
    uint4 svh = {}, bias = {};

    DEVICE OutputSide(const uint4* scales, const uint4* biases, int index) {
        if (EXL3) svh = scales[index];
        if (EXL3 && biases) bias = biases[index];
    }

    DEVICE Octet complete(const Stage& stage, Octet results) const {
        if (!EXL3) return results.scale(stage.gain), results;
        results.rotate();
        results.scale(svh);
        if (stage.w2_bias) results.add(Octet::from_halves(bias));
        return results;
    }
};

// One block sorts the slots by expert and cuts them into tiles. The order within an expert varies from
// run to run, but no result depends on it.
DEVICE void schedule_slots(const Stage& stage) {
    if (stage.schedule.unsorted) return;
    constexpr int TURNS = (EXPERTS + THREADS - 1) / THREADS;
    __shared__ int counts[TURNS * THREADS], tiles_placed;
    const int slots = stage.rows * TOP_K;
    Tile own[TURNS];
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        const int expert = turn * THREADS + threadIdx.x;
        own[turn] = stage.schedule.empty_tile(min(expert, EXPERTS - 1));
        counts[expert] = 0;
    }
    if (threadIdx.x == 0) tiles_placed = stage.schedule.jobs_claimed[0] = stage.schedule.jobs_claimed[1] = 0;
    __syncthreads();
#pragma unroll 8
    for (int slot = threadIdx.x; slot < slots; slot += THREADS) {
        const int expert = stage.schedule.expert_of(slot);
        if (expert >= 0) atomicAdd(&counts[expert], 1);
    }
    __syncthreads();
    int* cursors = counts;
#pragma unroll
    for (int turn = 0; turn < TURNS; ++turn) {
        const int expert = turn * THREADS + threadIdx.x, count = counts[expert];
        if (count == 0) continue;
        int tile = atomicAdd(&tiles_placed, (count - 1) / stage.tile_rows + 1);
        cursors[expert] = tile * stage.tile_rows;
#pragma unroll 1
        for (int left = count; left > 0; left -= stage.tile_rows) {
            own[turn].count = min(stage.tile_rows, left);
            stage.schedule.tiles[tile++] = own[turn];
        }
    }
    __syncthreads();
#pragma unroll 1
    for (int tile = tiles_placed + threadIdx.x; tile < stage.schedule.tile_room; tile += THREADS)
        stage.schedule.tiles[tile] = {};
#pragma unroll 8
    for (int slot = threadIdx.x; slot < slots; slot += THREADS) {
        const int expert = stage.schedule.expert_of(slot);
        if (expert >= 0) stage.schedule.order[atomicAdd(&cursors[expert], 1)] = slot;
    }
}

// Block 0 sorts; the others convert x. EXL3 scales and rotates it for each slot's gate and up.
template <bool DECODE>
DEVICE void begin(const Stage& stage) {
    await_previous_kernel();
    admit_next_kernel();
    if (blockIdx.x == 0) return schedule_slots(stage);
    const int thread = (blockIdx.x - 1) * THREADS + threadIdx.x;
    const int index = min(thread, stage.rows * (EXL3 ? TOP_K : 1) * HIDDEN_OCTETS - 1);
    if (!EXL3) {
        if (index == thread) store_activations<false>(stage, index, load_input(stage, index));
        return;
    }
    const int slot = index / HIDDEN_OCTETS, column = index % HIDDEN_OCTETS, expert = stage.schedule.expert_of(slot);
    const Octet x = load_input(stage, slot / TOP_K * HIDDEN_OCTETS + column);
    uint4 suh[INNER];
#pragma unroll
    for (int i = 0; i < INNER; ++i) suh[i] = stage.w13_suh[(INNER * max(expert, 0) + i) * HIDDEN_OCTETS + column];
#pragma unroll
    for (int i = 0; i < INNER; ++i) {
        Octet input = x;
        input.scale(suh[i]);
        input.rotate();
        if (index == thread && expert >= 0)
            store_activations<DECODE && DOUBLES>(stage, size_t(INNER * slot + i) * HIDDEN_OCTETS + column, input);
    }
}

// This kernel cannot start before the first product has seen `begin` end, so the ids can be read at once.
template <bool DECODE>
DEVICE void activate(const Stage& stage) {
    admit_next_kernel();
    const int thread = blockIdx.x * blockDim.x + threadIdx.x, octets = stage.rows * TOP_K * WIDTH_OCTETS;
    const int index = min(thread, octets - 1), slot = index / WIDTH_OCTETS, column = index % WIDTH_OCTETS;
    const size_t source = size_t(INNER * slot) * WIDTH_OCTETS + column;
    Octet results[INNER];
    const auto load = [&] {
        await_previous_kernel();
#pragma unroll
        for (int i = 0; i < INNER; ++i)
            results[i] = load_results<DECODE>(stage, source + i * WIDTH_OCTETS, INNER * octets);
    };
    // Few blocks are early enough to gain from fetching the scales first. Many gain from fetching all at once.
    if (!DECODE) load();
    const int expert = stage.schedule.expert_of(slot), scales = INNER * max(expert, 0) * WIDTH_OCTETS + column;
    const OutputSide gate(stage.w13_svh, stage.w13_bias, scales);
    const OutputSide up(stage.w13_svh, stage.w13_bias, scales + (INNER - 1) * WIDTH_OCTETS);
    const uint4 suh = EXL3 ? stage.w2_suh[max(expert, 0) * WIDTH_OCTETS + column] : uint4{};
    if (DECODE) load();

    results[0] = gate.complete(stage, results[0]);
    if (GATED) results[INNER - 1] = up.complete(stage, results[INNER - 1]);
    Octet hidden = stage.formula.apply<GATED>(results[0], results[INNER - 1]);
    if (EXL3) {
        hidden.scale(suh);
        hidden.rotate();
    }
    if (index == thread && expert >= 0) store_activations<DECODE && DOUBLES>(stage, index, hidden);
}

// One octet of one slot's share of its row's output.
template <bool DECODE>
struct Term {
    int index, expert;
    float weight;
    OutputSide side;

    DEVICE Term(const Stage& stage, int slot, int column)
        : index(slot * HIDDEN_OCTETS + column), expert(stage.schedule.expert_of(slot)), weight(stage.weights[slot]),
          side(stage.w2_svh, stage.w2_bias, max(expert, 0) * HIDDEN_OCTETS + column) {}

    // A padding slot's results are whatever the scratch held before, so a zero weight is not enough.
    DEVICE void add_to(const Stage& stage, Octet& sum) const {
        const Octet term = side.complete(stage, load_results<DECODE>(stage, index, stage.rows * TOP_K * HIDDEN_OCTETS));
        if (expert >= 0) sum.add(term, weight);
    }
};

// A block sums 128 columns of one row, with half a warp for each slot.
DEVICE void decode_sum(const Stage& stage) {
    constexpr int LANES = WARP / 2;
    __shared__ float terms[TOP_K + 1][8][LANES];
    const int lane = threadIdx.x % LANES, choice = threadIdx.x / LANES, index = blockIdx.x * LANES + lane;
    const Term<true> term(stage, index / HIDDEN_OCTETS * TOP_K + min(choice, TOP_K - 1), index % HIDDEN_OCTETS);
    await_previous_kernel();
    admit_next_kernel();
    Octet sum = {};
    term.add_to(stage, sum);
#pragma unroll
    for (int i = 0; i < 8; ++i) terms[choice][i][lane] = sum.values[i];
    __syncthreads();
    if (choice > 0) return;
#pragma unroll
    for (int other = 1; other < TOP_K; ++other)
#pragma unroll
        for (int i = 0; i < 8; ++i) sum.values[i] += terms[other][i][lane];
    store_output(stage, index, sum);
}

// A thread sums one octet over its row's slots.
DEVICE void grouped_sum(const Stage& stage) {
    await_previous_kernel();
    admit_next_kernel();
    const int thread = blockIdx.x * THREADS + threadIdx.x, index = min(thread, stage.rows * HIDDEN_OCTETS - 1);
    Octet sum = {};
#pragma unroll(TOP_K <= 8 ? TOP_K : 2)
    for (int choice = 0; choice < TOP_K; ++choice)
        Term<false>(stage, index / HIDDEN_OCTETS * TOP_K + choice, index % HIDDEN_OCTETS).add_to(stage, sum);
    if (index == thread) store_output(stage, index, sum);
}
