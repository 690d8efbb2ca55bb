// EXL3's decoding, at any rate and with any codebook: from a tile's bits to states, and from states to values.
#pragma once
#include "ptx.cuh"

// In the order of supported.CODEBOOKS.
enum class Codebook { THREE_INST, MCG, MUL1 };

// Two float16 numbers whose sum is the state's value. MUL1's values have no such form.
template <Codebook BOOK>
DEVICE Half2 trellis_addends(unsigned state) {
    static_assert(BOOK != Codebook::MUL1);
    const unsigned mixed = BOOK == Codebook::MCG ? state * 0xCBAC1FEDu : state * 89226354u + 64248484u;
    return and_xor(mixed, 0x8FFF8FFFu, 0x3B603B60u);
}

// The values of two states.
template <Codebook BOOK>
DEVICE Half2 trellis_values(unsigned first, unsigned second) {
    if constexpr (BOOK == Codebook::MUL1) {
        // In float16, 0x6400 + n is 1024 + n.
        const unsigned low = __dp4a(first * 0x83DCD12Du, 0x01010101u, 0x6400u);
        const unsigned high = __dp4a(second * 0x83DCD12Du, 0x01010101u, 0x6400u);
        return half2_fma(__byte_perm(low, high, 0x5410), 0x1EEE1EEEu, 0xC931C931u);
    } else {
        const Half2 a = trellis_addends<BOOK>(first), b = trellis_addends<BOOK>(second);
        return half2_add(__byte_perm(a, b, 0x5410), __byte_perm(a, b, 0x7632));
    }
}

// Quarter j of a 16 x 16 tile: positions 64j to 64j + 63, which are all 16 inputs of four outputs.
// Output r (0 to 3) is column 2j + r % 2 + 8(r / 2) of the tile. Every index must be known when compiling.
// It has twice as many words as the rate, so an odd number at the rates 1.5, 2.5 and 3.5.
template <int WORD_COUNT>
struct QuarterOfWords {
    static constexpr int WORDS = WORD_COUNT;

    unsigned bits[WORDS + 1];  // one long number, lowest word first

    QuarterOfWords() = default;

    // `words` are words WORDS * j onwards of the tile. `previous` is the word before them, on the tile's ring.
    DEVICE QuarterOfWords(const unsigned* words, unsigned previous) {
#pragma unroll
        for (int i = 0; i < WORDS; ++i) bits[i] = words[WORDS - 1 - i];
        bits[WORDS] = previous;
    }

    // At some rates, up to three states a byte apart share one shifted window. The outer two are cut
    // out by dot products, which run on the multiplier: the logic unit is the busier of the two.
    DEVICE unsigned state(int output, int input) const {
        const int position = 32 * (output % 2) + 8 * (input % 8 / 2) + 4 * (output / 2) + 2 * (input / 8) + input % 2;
        const int offset = 32 * WORDS - (position + 1) * WORDS / 2;
        constexpr bool SHARED = 16 % WORDS == 0 || WORDS % 2 == 1;
        const int byte = SHARED ? offset / 8 % 3 : offset % 8 == 0 ? offset / 8 % 4 % 3 : 0;
        const int start = offset - 8 * byte;
        const unsigned window = __funnelshift_r(bits[start / 32], bits[start / 32 + 1], start % 32);
        if (byte == 1) return __byte_perm(window, 0, 0x4421);
        return __dp2a_lo(window, byte == 0 ? 0x0001u : 0x0100u, 0u);
    }
};

template <int RATE>
using TrellisQuarter = QuarterOfWords<2 * RATE>;
