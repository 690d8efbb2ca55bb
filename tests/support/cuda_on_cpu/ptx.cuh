// Stands in for csrc/ptx.cuh and CUDA's built-ins, so that g++ can run the kernels' own source.
// Each thread of a block is a coroutine, which gives way at barriers, shuffles and matrix instructions.
#pragma once
#include <ucontext.h>

#include <algorithm>
#include <bit>
#include <cmath>
#include <csetjmp>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <vector>

#define DEVICE inline
#define __device__
#define __global__
#define __launch_bounds__(...)
#define __shared__ static

using std::max;
using std::min;
using Half2 = unsigned;
struct alignas(8) uint2 { unsigned x, y; };
struct alignas(16) uint4 { unsigned x, y, z, w; };
struct alignas(8) float2 { float x, y; };
struct alignas(16) float4 { float x, y, z, w; };

static uint2 threadIdx, blockIdx, blockDim, gridDim;

namespace emulator {

struct Copy { uint4* target; const uint4* source; int later_commits = 0; };
struct Thread {
    std::jmp_buf context;
    bool started, finished;
    unsigned exchanges;
    std::vector<Copy> copies;
    char stack[1 << 16];
};
struct Barrier { unsigned waiting, generation; };
struct Operands { float a[16][16], b[16][8]; };

static Thread threads[1024];
static Barrier block_barrier, warp_barriers[32];
static unsigned shuffled[32][2][32];
static Operands operands[32][2];
static std::jmp_buf scheduler;
static std::vector<uint4> shared;

// swapcontext would make a system call at every switch, so ucontext only gives a thread its stack.
[[gnu::noinline]] inline void give_way() {
    if (!_setjmp(threads[threadIdx.x].context)) _longjmp(scheduler, 1);
}

[[gnu::noinline]] inline void resume(Thread& thread, void (*body)()) {
    if (_setjmp(scheduler)) return;
    if (thread.started) _longjmp(thread.context, 1);
    thread.started = true;
    static ucontext_t start;
    getcontext(&start);
    start.uc_stack = {thread.stack, 0, sizeof thread.stack};
    makecontext(&start, body, 0);
    setcontext(&start);
}

inline void wait(Barrier& barrier, unsigned parties) {
    const unsigned generation = barrier.generation;
    if (++barrier.waiting == parties) barrier = {0, generation + 1};
    while (barrier.generation == generation) give_way();
}

inline float half(unsigned pair, int which) { return std::bit_cast<_Float16>(uint16_t(pair >> 16 * which)); }

inline Half2 halves(float first, float second) {
    return std::bit_cast<uint16_t>(_Float16(first)) | unsigned(std::bit_cast<uint16_t>(_Float16(second))) << 16;
}

// Returns 0, or 1 if a block wrote past the shared memory that was asked for.
// A kernel's argument is a structure too large for registers, so it can be passed as any larger one.
struct Argument { char bytes[256]; };
extern "C" int launch(void (*kernel)(Argument), unsigned width, unsigned height, unsigned block_size,
                      unsigned shared_bytes, const void* argument, unsigned argument_bytes) {
    static Argument copy;
    static void (*entry)(Argument);
    std::memcpy(&copy, argument, argument_bytes);
    entry = kernel;
    gridDim = {width, height};
    blockDim = {block_size, 1};
    for (unsigned block = 0; block < width * height; ++block) {
        blockIdx = {block % width, block / width};
        shared.assign(8192, {~0u, ~0u, ~0u, ~0u});  // NaN
        for (unsigned i = 0; i < block_size; ++i) threads[i].exchanges = threads[i].started = threads[i].finished = 0;
        for (unsigned running = block_size; running;) {
            running = 0;
            for (unsigned i = 0; i < block_size; ++i) {
                if (threads[i].finished) continue;
                threadIdx.x = i;
                resume(threads[i], +[] { entry(copy); threads[threadIdx.x].finished = true; give_way(); });
                ++running;
            }
        }
        for (size_t i = shared_bytes / sizeof(uint4); i < shared.size(); ++i)
            if (shared[i].x != ~0u) return 1;
    }
    return 0;
}

}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::block_barrier, blockDim.x); }

template <class T>
T __shfl_sync(unsigned, T value, int lane) {
    unsigned* values = emulator::shuffled[threadIdx.x / 32][emulator::threads[threadIdx.x].exchanges++ % 2];
    values[threadIdx.x % 32] = std::bit_cast<unsigned>(value);
    emulator::wait(emulator::warp_barriers[threadIdx.x / 32], 32);
    return std::bit_cast<T>(values[lane]);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int distance) { return __shfl_sync(mask, value, threadIdx.x % 32 ^ distance); }

[[gnu::noinline]] inline void mma(float (&sums)[4], Half2 a0, Half2 a1, Half2 a2, Half2 a3, Half2 b0, Half2 b1) {
    using namespace emulator;
    auto& [a, b] = operands[threadIdx.x / 32][threads[threadIdx.x].exchanges++ % 2];
    const int g = threadIdx.x % 32 / 4, t = threadIdx.x % 4;
    for (int i = 0, k = 2 * t; i < 2; ++i, ++k) {
        a[g][k] = half(a0, i), a[g + 8][k] = half(a1, i), a[g][k + 8] = half(a2, i), a[g + 8][k + 8] = half(a3, i);
        b[k][g] = half(b0, i), b[k + 8][g] = half(b1, i);
    }
    wait(warp_barriers[threadIdx.x / 32], 32);
    for (int i = 0; i < 4; ++i)
        for (int k = 0; k < 16; ++k) sums[i] += a[g + i / 2 * 8][k] * b[k][2 * t + i % 2];
}

template <class T>
T __ldg(const T* address) { return *address; }
template <class T>
T __ldcg(const T* address) { return *address; }
inline void __threadfence() {}
inline int __popc(unsigned bits) { return std::popcount(bits); }
inline int atomicAdd(int* address, int value) { return (*address += value) - value; }
inline float __uint_as_float(unsigned bits) { return std::bit_cast<float>(bits); }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf std::exp
inline unsigned __funnelshift_r(unsigned low, unsigned high, int shift) { return (uint64_t(high) << 32 | low) >> shift; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    unsigned result = 0;
    for (int i = 0; i < 4; ++i) result |= ((uint64_t(high) << 32 | low) >> 8 * (selector >> 4 * i & 7) & 255) << 8 * i;
    return result;
}

inline unsigned __dp2a_lo(unsigned a, unsigned b, unsigned sum) {
    return sum + (a & 0xFFFF) * (b & 255) + (a >> 16) * (b >> 8 & 255);
}

inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b >> shift & 255);
    return sum;
}

inline uint4* dynamic_shared() { return emulator::shared.data(); }
inline unsigned shared_address(const uint4* pointer) { return (pointer - dynamic_shared()) * sizeof(uint4); }
inline uint4 load_shared(unsigned address) { return dynamic_shared()[address / sizeof(uint4)]; }
inline void __syncwarp() {}
inline unsigned and_xor(unsigned value, unsigned mask, unsigned flip) { return (value & mask) ^ flip; }
inline Half2 half2_broadcast(Half2 pair, int which) { return (pair >> 16 * which & 0xFFFF) * 0x10001; }
inline float2 from_half2(Half2 pair) { return {emulator::half(pair, 0), emulator::half(pair, 1)}; }

[[gnu::noinline]] inline Half2 half2_fma(Half2 a, Half2 b, Half2 c) {
    using namespace emulator;
    return halves(half(a, 0) * half(b, 0) + half(c, 0), half(a, 1) * half(b, 1) + half(c, 1));
}

inline Half2 half2_mul(Half2 a, Half2 b) { return half2_fma(a, b, 0); }
inline Half2 half2_sub(Half2 a, Half2 b) { return half2_fma(b, 0xBC00BC00u, a); }

inline Half2 to_half2(float first, float second) {
    return emulator::halves(std::clamp(first, -65504.f, 65504.f), std::clamp(second, -65504.f, 65504.f));
}

inline unsigned to_bfloat2(float first, float second) {
    const auto nearest = [](unsigned bits) { return bits << 1 > 0xFF000000u ? 0x7FFF : (bits + 0x7FFF + (bits >> 16 & 1)) >> 16; };
    return nearest(std::bit_cast<unsigned>(first)) | nearest(std::bit_cast<unsigned>(second)) << 16;
}

inline uint4 load_streaming(const uint4* address) { return *address; }

// A copy spoils its target at once and lands as late as it may, so a missing wait or barrier shows.
inline void copy_async(uint4* shared, const uint4* global) {
    *shared = {~0u, ~0u, ~0u, ~0u};
    emulator::threads[threadIdx.x].copies.push_back({shared, global});
}

inline uint2 load_streaming(const uint2* address) { return *address; }
inline void await_previous_kernel() {}
inline void admit_next_kernel() {}

inline void copy_async_if(bool wanted, unsigned shared, const uint4* global, unsigned index) {
    if (wanted) copy_async(dynamic_shared() + shared / sizeof(uint4), global + index);
}

inline void store_two_if(bool wanted, unsigned* table, unsigned row, unsigned row_bytes, unsigned first, unsigned second) {
    if (wanted) table[size_t(row) * row_bytes / 4] = first, table[size_t(row) * row_bytes / 4 + 4] = second;
}

inline unsigned load_streaming(const unsigned* address) { return *address; }

inline void commit_copies() {
    for (auto& copy : emulator::threads[threadIdx.x].copies) ++copy.later_commits;
}

template <int LATEST>
void await_batches_but() {
    std::erase_if(emulator::threads[threadIdx.x].copies, [](const emulator::Copy& copy) {
        if (copy.later_commits > LATEST) *copy.target = *copy.source;
        return copy.later_commits > LATEST;
    });
}

inline Half2 half2_add(Half2 a, Half2 b) { return half2_fma(a, 0x3C003C00u, b); }
inline float at_most(float value, float bound) { return value > bound ? bound : value; }
inline float at_least(float value, float bound) { return value < bound ? bound : value; }
inline float sigmoid(float x) { return 1.0f / (1.0f + std::exp(-x)); }
