// One 16 x 16 tile of an EXL3 matrix, at any rate, decoded into a tensor-core operand.
#pragma once
#include "trellis.cuh"

// A lane's view of tiles of LENGTH 16-bit words, which is 16 times the bits a weight.
// A tile is a ring of bits. Lane n has states 8n to 8n + 7, and state t ends at bit (t + 1) * LENGTH / 16.
template <int LENGTH>
struct Ring {
    static constexpr int WORDS = LENGTH / 2, LANE_BITS = LENGTH / 2;
    static constexpr int GRAIN = LANE_BITS % 32 ? LANE_BITS & -LANE_BITS : 32;
    // From the start of a lane's first state to the end of the word in which its last state ends.
    static constexpr int LOADS = (16 + LANE_BITS - LENGTH / 16 + 32 - GRAIN + 31) / 32;

    // The lane's words, the last one first.
    struct Packed {
        unsigned words[LOADS];
    };

    int places[LOADS], shift;

    DEVICE explicit Ring(int lane) {
        const int end = (lane + 1) * LANE_BITS;
        shift = GRAIN == 32 ? 0 : -end & 31;
#pragma unroll
        for (int i = 0; i < LOADS; ++i) places[i] = ((end - 1) / 32 - i + WORDS) % WORDS;
    }

    DEVICE Packed load(const unsigned* tile) const {
        Packed packed;
#pragma unroll
        for (int i = 0; i < LOADS; ++i) packed.words[i] = __ldg(tile + places[i]);
        return packed;
    }

    // The tile as the A operand of `mma`: its rows are the outputs.
    DEVICE void decode(const Packed& packed, Half2 (&operand)[4]) const {
        unsigned bits[LOADS + 1] = {}, states[8];
#pragma unroll
        for (int i = 0; i < LOADS; ++i)
            bits[i] = __funnelshift_r(packed.words[i], i + 1 < LOADS ? packed.words[(i + 1) % LOADS] : 0, shift);
#pragma unroll
        for (int i = 0; i < 8; ++i) {
            const int offset = LANE_BITS - (i + 1) * LENGTH / 16;
            states[i] = __funnelshift_r(bits[offset / 32], bits[offset / 32 + 1], offset % 32) & 0xFFFF;
        }
        operand[0] = trellis_values<Codebook(CODEBOOK)>(states[0], states[1]);
        operand[1] = trellis_values<Codebook(CODEBOOK)>(states[4], states[5]);
        operand[2] = trellis_values<Codebook(CODEBOOK)>(states[2], states[3]);
        operand[3] = trellis_values<Codebook(CODEBOOK)>(states[6], states[7]);
    }
};
