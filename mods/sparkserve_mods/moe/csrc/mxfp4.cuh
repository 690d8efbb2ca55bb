// MXFP4, decoded straight into tensor-core operands.
#pragma once
#include "blockwise.cuh"

// An E2M1 number's bits, put at float16's sign and at the end of its exponent, are worth 2 ** -14 of its value.
// packing.py has turned each scale into the high byte of a float16 that makes up for this.
struct Mxfp4 {
    static constexpr int TABLE_WORDS = 0;

    // For each output, a word for each chunk and a byte of scale.
    struct Packed {
        uint4 codes[4];
        unsigned scales;
    };

    Packed packed;

    static DEVICE void fill_table(uint4*) {}

    static DEVICE Packed load(const Matrices& matrices, unsigned step) {
        Packed result;
#pragma unroll
        for (int output = 0; output < 4; ++output) result.codes[output] = load_codes<4>(matrices, step, output);
        result.scales = reinterpret_cast<const unsigned*>(matrices.scales)[size_t(step) * WARP + lane_id()];
        return result;
    }

    Mxfp4() = default;
    DEVICE Mxfp4(const Packed& packed, const uint4*) : packed(packed) {}

    DEVICE void decode(int output, int chunk, Half2 (&pairs)[4]) const {
        constexpr unsigned SIGNS = 0x80808080u;
        const unsigned codes = word(packed.codes[output], chunk);
        const unsigned even = (codes << 4 & SIGNS) | (codes << 1 & ~SIGNS);
        const unsigned odd = (codes & SIGNS) | (codes >> 3 & ~SIGNS);
        const Half2 scale = __byte_perm(packed.scales, 0, 0x0404 + 0x1010 * output);
#pragma unroll
        for (int i = 0; i < 4; ++i)
            pairs[i] = half2_mul(__byte_perm(even, odd, 0x4000 + 0x1010 * i) & 0x8E00 * BOTH_HALVES, scale);
    }
};
