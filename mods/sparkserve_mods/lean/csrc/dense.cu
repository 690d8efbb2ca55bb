// A few rows of activations times a matrix of BITS-bit weights. rounding.py defines the weights' values.
//
// The matrix is cut into strips of 32 outputs, and a strip into steps of 128 inputs. One warp multiplies one
// step at a time, with the weights as the tensor cores' A operand and eight rows of activations as B.
// Lane 4g + t holds inputs 32t to 32t + 31, as 16 pairs, of the outputs g, 8 + g, 16 + g and 24 + g.
// It reads BITS vectors of 16 bytes, with one word for each output: four of the codes' high four bits, then
// those of the remaining bits. A pair's fields are at the same place in a word's two halves.
//
// Activations are float16, rotated like the weights. A chunk is eight of them, and a tile's chunks are in
// the order: part of a grouped product, step, chunk of a lane, row, t.
#include "ptx.cuh"

constexpr int WARP = 32, THREADS = WARPS * WARP;
constexpr int STRIP = 32, STEP = 128, CHUNKS = 4;
constexpr int GROUP = 8;  // rows in one tensor-core instruction
constexpr int LOW_BITS = BITS - 4;
constexpr int STEP_GRIDS = 8 * STEP / GRID_WEIGHTS;

struct Arguments {
    const uint4* codes;
    const uint2* grids;
    const float* row_scales;
    const unsigned short* x;
    uint4* activations;
    void* out;
    long long row_stride, part_stride;  // of x
    int rows, parts, steps, strips;
    int split_bits;  // a strip's steps are shared among 2 ** split_bits warps
    int float32_out;
};

// A launch's second dimension is the tile: TILE_ROWS rows, or what remains.
DEVICE int tile_rows(const Arguments& a) { return min(TILE_ROWS, a.rows - TILE_ROWS * int(blockIdx.y)); }

DEVICE uint4* tile_activations(const Arguments& a) {
    return a.activations + size_t(blockIdx.y) * TILE_ROWS * a.parts * a.steps * (STEP / 8);
}

// One warp rotates one step of one row.
extern "C" __global__ void __launch_bounds__(THREADS) dense_rotate(const Arguments a) {
    admit_next_kernel();  // which fetches its first weights meanwhile
    const int lane = threadIdx.x % WARP, rows = tile_rows(a);
    const int item = blockIdx.x * WARPS + threadIdx.x / WARP, row = item % rows, step = item / rows;
    if (step >= a.parts * a.steps) return;
    const unsigned short* source = a.x + (TILE_ROWS * blockIdx.y + row) * a.row_stride +
                                   step / a.steps * a.part_stride + step % a.steps * STEP;
    const uint2 pairs = reinterpret_cast<const uint2*>(source)[lane];
    const unsigned signs = (lane < 16 ? SIGNS_LOW : SIGNS_HIGH) >> 4 * (lane % 16);
    const unsigned bits[4] = {pairs.x << 16, pairs.x & 0xFFFF0000u, pairs.y << 16, pairs.y & 0xFFFF0000u};
    float x[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) x[i] = __uint_as_float(bits[i] ^ (signs >> i) << 31) * 0.08838834764831845f;

    float v[4] = {x[0] + x[1] + (x[2] + x[3]), x[0] - x[1] + (x[2] - x[3]),
                  x[0] + x[1] - (x[2] + x[3]), x[0] - x[1] - (x[2] - x[3])};
#pragma unroll
    for (int distance = 1; distance < WARP; distance *= 2)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float other = __shfl_xor_sync(0xFFFFFFFFu, v[i], distance);
            v[i] = lane & distance ? other - v[i] : other + v[i];
        }
    uint4* chunk = tile_activations(a) + ((step * CHUNKS + lane / 2 % CHUNKS) * rows + row) * 4 + lane / 8;
    reinterpret_cast<uint2*>(chunk)[lane % 2] = {to_half2(v[0], v[1]), to_half2(v[2], v[3])};
}

DEVICE unsigned word(const uint4& words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

struct Step {
    uint4 codes[BITS];
    uint2 grids;

    static DEVICE Step load(const Arguments& a, unsigned step, int lane) {
        Step loaded;
#pragma unroll
        for (int i = 0; i < BITS; ++i) loaded.codes[i] = load_streaming(a.codes + (size_t(step) * BITS + i) * WARP + lane);
        loaded.grids = __ldg(a.grids + size_t(step) * STEP_GRIDS + lane / (WARP / STEP_GRIDS));
        return loaded;
    }

    // Put a pair's fields of WIDTH bits into both halves of `others`, at bit PLACE.
    template <int WIDTH, int PLACE, int FIRST_VECTOR>
    DEVICE Half2 insert(int output, int pair, Half2 others) const {
        constexpr int FIELDS = 16 / WIDTH;
        const unsigned fields = word(codes[FIRST_VECTOR + pair / FIELDS], output);
        const int shift = PLACE - WIDTH * (pair % FIELDS);
        return and_xor(shift >= 0 ? fields << shift : fields >> -shift, ((1 << WIDTH) - 1 << PLACE) * 0x10001, others);
    }

    // A code becomes the top of a mantissa, 1 + code / 2 ** BITS, so that taking the zero off is exact.
    DEVICE Half2 decode(int output, int pair) const {
        Half2 place = insert<4, 6, 0>(output, pair, 0x3C003C00u);
        if constexpr (LOW_BITS > 0) place = insert<LOW_BITS, 6 - LOW_BITS, 4>(output, pair, place);
        const unsigned two = output < 2 ? grids.x : grids.y;
        const Half2 scales = half2_sub(and_xor(two, 0x00FF00FFu, 0x64006400u), 0x64006400u);
        const Half2 zeros = (two >> 7 & 0x01FE01FEu) + 0x3D003D00u;
        return half2_mul(half2_sub(place, half2_broadcast(zeros, output % 2)), half2_broadcast(scales, output % 2));
    }
};

constexpr int PADDED_STRIP = STRIP + 4;  // so that a warp's sums fall into different banks

template <int GROUPS>
DEVICE void product(const Arguments& a) {
    const int lane = threadIdx.x % WARP, warp = threadIdx.x / WARP, g = lane / 4, t = lane % 4;
    const int rows = tile_rows(a), block_strips = WARPS >> a.split_bits, splits = 1 << a.split_bits;
    const int first_strip = blockIdx.x * block_strips, strip = min(first_strip + (warp >> a.split_bits), a.strips - 1);
    const int steps = a.steps >> a.split_bits, first_step = warp % splits * steps;
    const unsigned base = strip * a.steps + first_step;
    Step next = Step::load(a, base, lane);
    const int part = strip / (a.strips / a.parts);
    const uint4* source = tile_activations(a) + (part * a.steps + first_step) * CHUNKS * rows * 4 + lane;

    await_previous_kernel();
    float sums[GROUPS][2][4] = {};
#pragma unroll 1
    for (int step = 0; step < steps; ++step) {
        const Step weights = next;
        if (step + 1 < steps) next = Step::load(a, base + step + 1, lane);
        uint4 chunks[CHUNKS][GROUPS] = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; ++chunk, source += 4 * rows)
#pragma unroll
            for (int group = 0; group < GROUPS; ++group)
                if (GROUP * group + g < rows) chunks[chunk][group] = source[WARP * group];
        __syncwarp();  // keeps the loads here, where the decoding hides them
#pragma unroll
        for (int pair = 0; pair < 4 * CHUNKS; pair += 2)
#pragma unroll
            for (int half = 0; half < 2; ++half) {
                const Half2 a0 = weights.decode(2 * half, pair), a1 = weights.decode(2 * half + 1, pair);
                const Half2 a2 = weights.decode(2 * half, pair + 1), a3 = weights.decode(2 * half + 1, pair + 1);
#pragma unroll
                for (int group = 0; group < GROUPS; ++group) {
                    const uint4& x = chunks[pair / 4][group];
                    mma(sums[group][half], a0, a1, a2, a3, word(x, pair % 4), word(x, pair % 4 + 1));
                }
            }
    }

    __shared__ float partial[WARPS][GROUP][PADDED_STRIP];
#pragma unroll
    for (int group = 0; group < GROUPS; ++group) {
        if (group) __syncthreads();
#pragma unroll
        for (int i = 0; i < 8; ++i) partial[warp][2 * t + i % 2][8 * (i / 2) + g] = sums[group][i / 4][i % 4];
        __syncthreads();
        for (int item = warp; item < GROUP * block_strips; item += WARPS) {
            const int own = item / GROUP, row = GROUP * group + item % GROUP, column = (first_strip + own) * STRIP + lane;
            if (row >= rows || first_strip + own >= a.strips) continue;
            float sum = 0;
            for (int split = 0; split < splits; ++split) sum += partial[own * splits + split][item % GROUP][lane];
            sum *= __ldg(a.row_scales + column);
            const size_t place = size_t(TILE_ROWS * blockIdx.y + row) * a.strips * STRIP + column;
            if (a.float32_out) static_cast<float*>(a.out)[place] = sum;
            else static_cast<unsigned short*>(a.out)[place] = to_bfloat2(sum, 0);
        }
    }
}

#define PRODUCT(ROWS)                                                         \
    extern "C" __global__ void __launch_bounds__(THREADS, ROWS <= 16 ? 2 : 1) \
        dense_product_##ROWS(const Arguments a) { product<ROWS / GROUP>(a); }

PRODUCT(8)
PRODUCT(16)
PRODUCT(32)
PRODUCT(48)
