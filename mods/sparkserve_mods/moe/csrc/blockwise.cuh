// Reads a format whose scales span a lane's whole step. product.cuh says what a reader does.
//
// A format supplies `load` for one step, a constructor that unpacks it, and `decode(output, chunk, pairs)`:
// the weights of one output that meet that chunk of activations. A place is the expert's number.
#pragma once
#include "layout.cuh"

constexpr Half2 BOTH_HALVES = 0x00010001u;

// One of this lane's WORDS 16-byte words of a step.
template <int WORDS = 2>
DEVICE uint4 load_codes(const Matrices& matrices, unsigned step, int which) {
    return load_streaming(matrices.codes + size_t(step) * (WORDS * WARP) + lane_id() + which * WARP);
}

template <class Format>
struct Blockwise {
    static constexpr int HALF_CHUNKS = 2;
    static constexpr bool FETCHES_HALVES = false;
    static constexpr bool LOADS_AHEAD = true;
    static constexpr int TABLE_WORDS = Format::TABLE_WORDS;

    const Matrices& matrices;
    unsigned step;
    typename Format::Packed next;
    Format weights;

    DEVICE Blockwise(const Matrices& matrices, const Start& start)
        : matrices(matrices), step(start.place * start.matrix_steps + start.step), next(Format::load(matrices, step)) {}

    template <class Use>
    static DEVICE void open(const Matrices& matrices, const Start& start, const Use& use) {
        use(Blockwise(matrices, start));
    }

    template <class Use>
    DEVICE void read(const Use& use) const { use(*this); }

    static DEVICE void fill_table() { Format::fill_table(dynamic_shared()); }

    DEVICE void unpack() { weights = Format(next, dynamic_shared()); }

    DEVICE void fetch() { next = Format::load(matrices, ++step); }

    // In place of the last `fetch`. This changes no result. It keeps the assembler from giving one of IQ2_XXS's
    // loads a scoreboard that the table's loads use too. test_compiler.py looks for such early waits.
    DEVICE void stop() {
        if (TABLE_WORDS) next = {};
    }

    DEVICE void advance(int half, int halves_left) {
        if (half == 1) return;
        unpack();
        if (halves_left > 1) fetch();
    }

    DEVICE Operands operands(int half, int chunk) const {
        Operands result;
#pragma unroll
        for (int output = 0; output < 4; ++output) weights.decode(output, 2 * half + chunk, result.pairs[output]);
        return result;
    }
};
