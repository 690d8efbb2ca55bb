// The entry points of one format and layer shape. program.py defines the upper-case names used here.
#include "grouped.cuh"
#include "stages.cuh"

#if EXL3
#include "exl3.cuh"
using DecodeGateUp = DecodeExl3<DOUBLES>;
using DecodeDown = DecodeGateUp;
using GroupedGateUp = GroupedExl3;
using GroupedDown = GroupedExl3;
using GateUp = Projection<true, INNER, WIDTH, HIDDEN, false>;
#else
#if MXFP4
#include "mxfp4.cuh"
using DecodeGateUp = Blockwise<Mxfp4>;
using DecodeDown = DecodeGateUp;
#else
#include "hybrid.cuh"
using DecodeGateUp = Blockwise<Iq2Xxs>;
using DecodeDown = Blockwise<Q2K>;
#endif
using GroupedGateUp = DecodeGateUp;
using GroupedDown = DecodeDown;
using GateUp = Projection<true, 1, 2 * WIDTH, HIDDEN, true>;
#endif
using Down = Projection<false, 1, HIDDEN, WIDTH, false>;

// `blocks_per_sm` is a budget of registers. A stage of decode gets enough to issue all its loads at once.
#define KERNEL(name, Argument, threads, blocks_per_sm, ...)                                              \
    extern "C" __global__ void __launch_bounds__(threads, blocks_per_sm) name(const Argument argument) { \
        __VA_ARGS__(argument);                                                                           \
    }
#define STAGE(name, ...) KERNEL(name, Stage, __VA_ARGS__)
#define PRODUCT(name, ...) KERNEL(name, Product, __VA_ARGS__)

STAGE(decode_begin, THREADS, 2, begin<true>)
STAGE(decode_activate, 2 * WARP, 1, activate<true>)
STAGE(decode_finish, (TOP_K + 1) / 2 * WARP, 1, decode_sum)
STAGE(grouped_begin, THREADS, EXPERTS <= 512 ? 8 : 2, begin<false>)
STAGE(grouped_activate, THREADS, 5, activate<false>)
STAGE(grouped_finish, THREADS, 4, grouped_sum)

constexpr int DECODE_BLOCKS = (MAX_QUARTER_WORDS > 8 ? 512 : 768) / DECODE_THREADS;
PRODUCT(decode_gate_up, DECODE_THREADS, DECODE_BLOCKS, decode_product<DecodeGateUp, GateUp>)
PRODUCT(decode_down, DECODE_THREADS, DECODE_BLOCKS, decode_product<DecodeDown, Down>)
PRODUCT(small_gate_up, THREADS, 2, grouped_product<GroupedGateUp, GateUp, SMALL_SIZES>)
PRODUCT(small_down, THREADS, 2, grouped_product<GroupedDown, Down, SMALL_SIZES>)
PRODUCT(large_gate_up, THREADS, 1, grouped_product<GroupedGateUp, GateUp, LARGE_SIZES>)
PRODUCT(large_down, THREADS, 1, grouped_product<GroupedDown, Down, LARGE_SIZES>)
