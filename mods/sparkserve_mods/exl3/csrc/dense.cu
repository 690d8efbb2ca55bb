// Dense layers in EXL3: y = rotate(rotate(x * suh) . Q) * svh, for up to four matrices side by side.
//
// A block of threads owns 128 outputs, which is one block of the rotation, and each warp 16 of them.
// `multiply_8` and `multiply_32` do a whole layer in one launch, for tiles of that many rows.
// `reconstruct` writes the weights out, for batches so long that an ordinary matrix product is faster.
#include "octet.cuh"
#include "tile.cuh"

constexpr int WARPS = 8, THREADS = WARP * WARPS;
constexpr int BLOCK = 128, TILES = BLOCK / 16, OCTETS = BLOCK / 8;
constexpr float NORM = 0.08838834764831845f;  // of the rotation: 128 ^ -0.5

// Shared memory holds the rotated inputs of CHUNK blocks, and later the sums. The padding spreads the banks.
constexpr int CHUNK = 4, INPUT_PITCH = CHUNK * BLOCK / 2 + 4, SUM_PITCH = BLOCK + 4;

using Bfloat = unsigned short;

struct Piece {
    const unsigned* trellis;  // [outputs / 16][inputs / 16] tiles: the checkpoint's first two axes, swapped
    const uint4 *suh, *svh;
    int blocks;
    int length;       // of a tile, in 16-bit words
    int column;       // of the result, at which the piece's output 0 would lie
    int first, last;  // the outputs that are wanted; `last` is one past them
};

struct Job {
    Piece pieces[4];
    const Bfloat* x;
    Bfloat* out;
    float4* partial_sums;
    int* arrivals;  // zero between launches
    int rows, inputs, outputs;
    int skip;   // the matrices' inputs before the first of x, which count as zero
    int steps;  // the matrices' blocks of inputs
    int splits;
};

DEVICE Octet from_floats(const float4& low, const float4& high) {
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
}

// Values `index` onward of a row of `count`. Those outside the row are zero.
DEVICE Octet load_octet(const Bfloat* row, int index, int count) {
    if (index >= 0 && index + 8 <= count && size_t(row + index) % 16 == 0)
        return Octet::from_bfloats(__ldg(reinterpret_cast<const uint4*>(row + index)));
    Octet result;
#pragma unroll
    for (int i = 0; i < 8; ++i)
        result.values[i] = unsigned(index + i) < unsigned(count) ? __uint_as_float(unsigned(row[index + i]) << 16) : 0.0f;
    return result;
}

// Store as values `index` onward of a row, but only those from `first` to before `last`.
DEVICE void store_octet(const Octet& octet, Bfloat* row, int index, int first, int last) {
    const uint4 words = octet.bfloats();
    if (index >= first && index + 8 <= last && size_t(row + index) % 16 == 0) {
        *reinterpret_cast<uint4*>(row + index) = words;
    } else {
#pragma unroll
        for (int i = 0; i < 8; ++i)
            if (index + i >= first && index + i < last) row[index + i] = word(words, i / 2) >> 16 * (i % 2);
    }
}

// What a block of threads works on: one block of outputs of one piece.
struct Task {
    Piece piece;
    int block;

    DEVICE explicit Task(const Job& job) : piece(job.pieces[0]), block(blockIdx.y) {
#pragma unroll
        for (int i = 1; i < 4; ++i)
            if (block >= piece.blocks) block -= piece.blocks, piece = job.pieces[i];
    }

    template <int LENGTH>
    DEVICE void load_step(const Job& job, const Ring<LENGTH>& ring, int step,
                          typename Ring<LENGTH>::Packed (&tiles)[TILES]) const {
        const size_t first = (size_t(block * WARPS + threadIdx.x / WARP) * job.steps + step) * TILES;
        const unsigned* words = piece.trellis + first * ring.WORDS;
#pragma unroll
        for (int i = 0; i < TILES; ++i) tiles[i] = ring.load(words + i * ring.WORDS);
    }

    // Rotate and scale one row's sums, and store them if the row is `wanted`.
    DEVICE void finish(const Job& job, Octet sums, int row, bool wanted) const {
        const int octet = block * OCTETS + threadIdx.x % OCTETS;
        sums.rotate();
        sums.scale(__ldg(piece.svh + octet));
        if (wanted)
            store_octet(sums, job.out + size_t(row) * job.outputs, piece.column + 8 * octet,
                        piece.column + piece.first, piece.column + piece.last);
    }
};

// Call `body(item, exists)` for each of `count` items, half a warp for each. A warp's halves stay together.
template <class Body>
DEVICE void by_half_warps(int count, Body body) {
    for (int pair = threadIdx.x / WARP * 2; pair < count; pair += 2 * WARPS) {
        const int item = pair + threadIdx.x / OCTETS % 2;
        body(min(item, count - 1), item < count);
    }
}

// Pass the warps' sums to shared memory, as rows of 128.
template <int GROUPS>
DEVICE void share_sums(const float (&sums)[GROUPS][4]) {
    const int lane = lane_id();
    float* place = reinterpret_cast<float*>(dynamic_shared()) + lane % 4 * 2 * SUM_PITCH + threadIdx.x / WARP * 16 + lane / 4;
    __syncthreads();
#pragma unroll
    for (int group = 0; group < GROUPS; ++group)
#pragma unroll
        for (int i = 0; i < 4; ++i) place[(8 * group + i % 2) * SUM_PITCH + i / 2 * 8] = sums[group][i];
    __syncthreads();
}

DEVICE Octet shared_sums(int row) {
    const float4* place = reinterpret_cast<const float4*>(dynamic_shared()) + row * (SUM_PITCH / 4) + threadIdx.x % OCTETS * 2;
    return from_floats(place[0], place[1]);
}

// Scale and rotate `steps` blocks of inputs into shared memory.
DEVICE void share_inputs(const Job& job, const Piece& piece, int first_row, int rows, int first_step, int steps) {
    __syncthreads();
    by_half_warps(rows * CHUNK, [&](int item, bool) {
        const int row = item / CHUNK, step = min(item % CHUNK, steps - 1);
        const int octet = (first_step + step) * OCTETS + threadIdx.x % OCTETS;
        Octet x = load_octet(job.x + size_t(first_row + row) * job.inputs, 8 * octet - job.skip, job.inputs);
        x.scale(__ldg(piece.suh + octet));
        x.rotate();
        dynamic_shared()[row * (INPUT_PITCH / 4) + item % CHUNK * OCTETS + threadIdx.x % OCTETS] = x.halves();
    });
    __syncthreads();
}

// The weights of the next step are always on their way. A tile's spare rows sum whatever shared memory holds.
template <int LENGTH, int GROUPS>
DEVICE void accumulate(const Job& job, const Task& task, int first_row, int rows, int begin, int end, float (&sums)[GROUPS][4]) {
    const int lane = lane_id();
    const Ring<LENGTH> ring(lane);
    typename Ring<LENGTH>::Packed tiles[TILES], next[TILES];
    task.load_step(job, ring, begin, next);
#pragma unroll 1
    for (int step = begin; step < end; ++step) {
        const int slot = (step - begin) % CHUNK;
        if (slot == 0) share_inputs(job, task.piece, first_row, rows, step, end - step);
#pragma unroll
        for (int i = 0; i < TILES; ++i) tiles[i] = next[i];
        if (step + 1 < end) task.load_step(job, ring, step + 1, next);
        const Half2* inputs = reinterpret_cast<const Half2*>(dynamic_shared()) + lane / 4 * INPUT_PITCH + slot * BLOCK / 2 + lane % 4;
#pragma unroll
        for (int i = 0; i < TILES; ++i) {
            Half2 a[4];
            ring.decode(tiles[i], a);
#pragma unroll
            for (int group = 0; group < GROUPS; ++group) {
                const Half2* b = inputs + 8 * group * INPUT_PITCH + 8 * i;
                mma(sums[group], a[0], a[1], a[2], a[3], b[0], b[4]);
            }
        }
    }
}

// Whether this block is the last of those that split a sum between them.
DEVICE bool arrives_last(int* arrivals, int splits) {
    __shared__ bool last;
    __threadfence();
    __syncthreads();
    if (threadIdx.x == 0) {
        last = atomicAdd(arrivals, 1) == splits - 1;
        if (last) *arrivals = 0;
        __threadfence();
    }
    __syncthreads();
    return last;
}

// The grid's x counts row tiles within splits of the inputs. Split sums are added in a fixed order.
template <int GROUPS>
DEVICE void multiply(const Job& job) {
    const Task task(job);
    const int row_tiles = gridDim.x / job.splits, tile = blockIdx.x % row_tiles, split = blockIdx.x / row_tiles;
    const int first_row = tile * 8 * GROUPS, rows = min(8 * GROUPS, job.rows - first_row);
    const int begin = split * job.steps / job.splits, end = (split + 1) * job.steps / job.splits;
    float sums[GROUPS][4] = {};
    switch (task.piece.length) {
#define CASE(LENGTH) case LENGTH: accumulate<LENGTH>(job, task, first_row, rows, begin, end, sums); break;
        FOR_EACH_LENGTH(CASE)
#undef CASE
    }
    share_sums(sums);

    const auto partial = [&](int part, int row) {
        return job.partial_sums + 2 * (((part * job.rows + first_row + row) * gridDim.y + blockIdx.y) * OCTETS + threadIdx.x % OCTETS);
    };
    if (job.splits > 1) {
        by_half_warps(rows, [&](int row, bool exists) {
            const Octet own = shared_sums(row);
            const float* v = own.values;
            if (exists) partial(split, row)[0] = {v[0], v[1], v[2], v[3]}, partial(split, row)[1] = {v[4], v[5], v[6], v[7]};
        });
        if (!arrives_last(job.arrivals + blockIdx.y * row_tiles + tile, job.splits)) return;
    }
    by_half_warps(rows, [&](int row, bool exists) {
        Octet total = job.splits > 1 ? Octet{} : shared_sums(row);
#pragma unroll 4
        for (int part = 0; part < (job.splits > 1 ? job.splits : 0); ++part)
            total.add(from_floats(__ldcg(partial(part, row)), __ldcg(partial(part, row) + 1)));
        task.finish(job, total, first_row + row, exists);
    });
}

extern "C" __global__ void __launch_bounds__(THREADS, 3) multiply_8(const Job job) { multiply<1>(job); }
extern "C" __global__ void __launch_bounds__(THREADS, 2) multiply_32(const Job job) { multiply<4>(job); }

template <int LENGTH>
DEVICE void decode_step(const Job& job, const Task& task, int step, Half2 (&operands)[TILES][4]) {
    const Ring<LENGTH> ring(lane_id());
    typename Ring<LENGTH>::Packed tiles[TILES];
    task.load_step(job, ring, step, tiles);
#pragma unroll
    for (int i = 0; i < TILES; ++i) ring.decode(tiles[i], operands[i]);
}

// Writes 128 x 128 weights of `out`, which is [inputs][outputs]. The grid's x counts the blocks of inputs.
// It is the product above with the rotation's own rows as x, 32 at a time.
extern "C" __global__ void __launch_bounds__(THREADS, 2) reconstruct(const Job job) {
    const Task task(job);
    const int step = blockIdx.x, lane = lane_id();
    Half2 a[TILES][4];
    switch (task.piece.length) {
#define CASE(LENGTH) case LENGTH: decode_step<LENGTH>(job, task, step, a); break;
        FOR_EACH_LENGTH(CASE)
#undef CASE
    }
#pragma unroll 1
    for (int first = 0; first < BLOCK; first += 32) {
        float sums[4][4] = {};
#pragma unroll
        for (int group = 0; group < 4; ++group) {
            const int row = first + 8 * group + lane / 4;
            const auto signs = [&](int column) {
                return (row % 2 ? 0xBC003C00u : 0x3C003C00u) ^ __popc(row & column) % 2 * 0x80008000u;
            };
#pragma unroll
            for (int i = 0; i < TILES; ++i) {
                const int column = 16 * i + lane % 4 * 2;
                mma(sums[group], a[i][0], a[i][1], a[i][2], a[i][3], signs(column), signs(column + 8));
            }
        }
        share_sums(sums);
        by_half_warps(32, [&](int row, bool) {
            const int input = step * BLOCK + first + row;
            const float2 scales = from_half2(__ldg(reinterpret_cast<const Half2*>(task.piece.suh) + input / 2));
            Octet weights = shared_sums(row);
            weights.scale((input % 2 ? scales.y : scales.x) * NORM);
            task.finish(job, weights, input - job.skip, unsigned(input - job.skip) < unsigned(job.inputs));
        });
    }
}
