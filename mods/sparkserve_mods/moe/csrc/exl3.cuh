// EXL3 with 2 bits a weight and the MCG codebook, decoded straight into tensor-core operands.
#pragma once
#include "layout.cuh"

// A codebook value is the sum of two float16 numbers. With DOUBLED, both go to the tensor cores, against
// activations that are stored twice. That doubles the matrix work and saves a third of all instructions,
// which pays while a tile has few rows.
template <bool DOUBLED>
struct Exl3 {
    static constexpr int CHUNKS = DOUBLED ? 8 : 4;
    static constexpr int TABLE_WORDS = 0;

    // A quarter of each of two 16 x 16 tiles.
    struct Packed {
        uint4 quarters[2];
    };

    // Each quarter as a 160-bit number, lowest word first. The top word ends the previous quarter.
    unsigned bits[2][5];

    static DEVICE void fill_table(uint4*) {}

    static DEVICE Packed load(const Matrices& matrices, unsigned step) {
        return {{load_codes(matrices, step, 0), load_codes(matrices, step, 1)}};
    }

    DEVICE Exl3(const Packed& packed, const uint4*) {
        const int previous = (lane_id() & 0b10011) | ((lane_id() - 4) & 0b01100);
#pragma unroll
        for (int tile = 0; tile < 2; ++tile) {
#pragma unroll
            for (int i = 0; i < 4; ++i) bits[tile][i] = word(packed.quarters[tile], 3 - i);
            bits[tile][4] = __shfl_sync(ALL_LANES, packed.quarters[tile].w, previous);
        }
    }

    DEVICE void decode(int output, int chunk, Half2 (&pairs)[4]) const {
#pragma unroll
        for (int i = 0; i < 4; ++i)
            pairs[i] = DOUBLED ? addends(output, 4 * chunk + i)
                               : half2_sums(addends(output, 8 * chunk + 2 * i), addends(output, 8 * chunk + 2 * i + 1));
    }

  private:
    DEVICE Half2 addends(int output, int input) const {
        const int row = input % 16;
        const int position = 32 * (output % 2) + 8 * (row % 8 / 2) + 4 * (output / 2) + 2 * (row / 8) + row % 2;
        return and_xor(state(input / 16, 126 - 2 * position) * 0xCBAC1FEDu, 0x8FFF8FFFu, 0x3B603B60u);
    }

    // The 16 bits at `offset`. Three states a byte apart share one shifted window. The outer two are cut
    // out by dot products, which run on the multiplier: the logic unit is the busier of the two.
    DEVICE unsigned state(int tile, int offset) const {
        const int byte = offset / 8 % 3, start = offset - 8 * byte;
        const unsigned window = __funnelshift_r(bits[tile][start / 32], bits[tile][start / 32 + 1], start % 32);
        if (byte == 1) return __byte_perm(window, 0, 0x4421);
        return __dp2a_lo(window, byte == 0 ? 0x0001u : 0x0100u, 0u);
    }
};
