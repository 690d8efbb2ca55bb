// The entry points of one format and layer shape. program.py defines the upper-case names used here.
#include "product.cuh"
#include "stages.cuh"

#if EXL3
#include "exl3.cuh"
using DecodeGateUp = Exl3<true>;
using DecodeDown = Exl3<true>;
using GroupedGateUp = Exl3<false>;
using GroupedDown = Exl3<false>;
#else
#include "hybrid.cuh"
using DecodeGateUp = Iq2Xxs;
using DecodeDown = Q2K;
using GroupedGateUp = Iq2Xxs;
using GroupedDown = Q2K;
#endif

using GateUp = Projection<2 * WIDTH, HIDDEN, EXL3 ? Source::SLOT_AND_HALF : Source::ROW>;
using Down = Projection<HIDDEN, WIDTH, Source::SLOT>;

#define STAGE(name, ...) \
    extern "C" __global__ void name(const Stage stage) { __VA_ARGS__(stage); }

// `blocks_per_sm` is a budget of registers: 80, 128 or 255 a thread.
#define PRODUCT(name, blocks_per_sm, ...)                                                            \
    extern "C" __global__ void __launch_bounds__(THREADS, blocks_per_sm) name(const Product product) { \
        __VA_ARGS__(product);                                                                        \
    }

STAGE(decode_begin, begin<EXL3, true>)
STAGE(decode_activate, activate<EXL3, true>)
STAGE(decode_finish, finish<EXL3, true>)
STAGE(grouped_begin, begin<EXL3, false>)
STAGE(grouped_activate, activate<EXL3, false>)
STAGE(grouped_finish, finish<EXL3, false>)

PRODUCT(decode_gate_up, 3, decode_product<DecodeGateUp, GateUp>)
PRODUCT(decode_down, 3, decode_product<DecodeDown, Down>)
PRODUCT(small_gate_up, 2, grouped_product<GroupedGateUp, GateUp, SMALL_TILE>)
PRODUCT(small_down, 2, grouped_product<GroupedDown, Down, SMALL_TILE>)
PRODUCT(large_gate_up, 1, grouped_product<GroupedGateUp, GateUp, LARGE_TILE>)
PRODUCT(large_down, 1, grouped_product<GroupedDown, Down, LARGE_TILE>)
