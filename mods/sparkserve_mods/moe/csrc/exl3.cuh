// Reads EXL3. product.cuh says what a reader does.
//
// In half a step a lane holds a quarter of one 16 x 16 tile. A rate is given here as the number of words in a
// quarter, and QUARTER_WORDS lists the program's. A place is the matrix's own number, plus 32 times the sum of
// those of the matrices before it.
#pragma once
#include "layout.cuh"
#include "trellis.cuh"

// A warp's position in one strip.
struct TrellisCursor {
    const unsigned* source;

    // How many words a lane loads at a time.
    static DEVICE constexpr int piece(int words) { return words % 4 == 0 ? 4 : 2 - words % 2; }

    DEVICE TrellisCursor(const Matrices& matrices, const Start& start) {
        const unsigned words = start.place % 32;
        const size_t before = size_t(start.place / 32) * start.matrix_steps + start.step * words;
        source = reinterpret_cast<const unsigned*>(matrices.codes) + before * 2 * WARP + lane_id() * piece(words);
    }

    template <int WORDS>
    DEVICE void load(unsigned* words, int halves_on = 0) const {
        constexpr int PIECE = piece(WORDS);
#pragma unroll
        for (int i = 0; i < WORDS; i += PIECE) {
            const unsigned* address = source + (halves_on * WORDS + i) * WARP;
            if constexpr (PIECE == 4) {
                const uint4 four = load_streaming(reinterpret_cast<const uint4*>(address));
                words[i] = four.x, words[i + 1] = four.y, words[i + 2] = four.z, words[i + 3] = four.w;
            } else if constexpr (PIECE == 2) {
                const uint2 two = load_streaming(reinterpret_cast<const uint2*>(address));
                words[i] = two.x, words[i + 1] = two.y;
            } else {
                words[i] = load_streaming(address);
            }
        }
    }
};

template <int WORDS>
DEVICE QuarterOfWords<WORDS> join_quarter(const unsigned* words) {
    const int previous_lane = (lane_id() & 0b10011) | ((lane_id() - 4) & 0b01100);
    return {words, __shfl_sync(ALL_LANES, words[WORDS - 1], previous_lane)};
}

// A value of 3INST or MCG is the sum of two float16 numbers. With DOUBLED, both go to the tensor cores, against
// activations that are stored twice. That doubles the matrix work and saves a third of all instructions,
// which pays while a tile has few rows.
template <bool DOUBLED, int WORDS>
DEVICE Operands trellis_operands(const QuarterOfWords<WORDS>& quarter, int chunk) {
    constexpr Codebook BOOK = Codebook(CODEBOOK);
    Operands result;
#pragma unroll
    for (int output = 0; output < 4; ++output)
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            Half2& pair = result.pairs[output][i];
            const int input = DOUBLED ? 4 * chunk + i : 8 * chunk + 2 * i;
            if constexpr (DOUBLED) pair = trellis_addends<BOOK>(quarter.state(output, input));
            else pair = trellis_values<BOOK>(quarter.state(output, input), quarter.state(output, input + 1));
        }
    return result;
}

template <bool DOUBLED>
struct DecodeExl3 {
    static constexpr int HALF_CHUNKS = DOUBLED ? 4 : 2;
    static constexpr bool FETCHES_HALVES = true;
    static constexpr bool LOADS_AHEAD = !DOUBLED || MAX_QUARTER_WORDS <= 6;  // else the registers run out

    template <int WORDS>
    struct Reader {
        TrellisCursor cursor;
        unsigned next[WORDS];
        QuarterOfWords<WORDS> quarter;

        DEVICE Reader(const Matrices& matrices, const Start& start) : cursor(matrices, start) {
            cursor.load<WORDS>(next);
        }

        DEVICE void advance(int, int halves_left) {
            quarter = join_quarter<WORDS>(next);
            cursor.source += WORDS * WARP;
            if (halves_left > 0) cursor.load<WORDS>(next);
        }

        DEVICE Operands operands(int, int chunk) const { return trellis_operands<DOUBLED>(quarter, chunk); }
    };

    template <class Use>
    static DEVICE void open(const Matrices& matrices, const Start& start, const Use& use) {
        with_listed<QUARTER_WORDS>(start.place % 32,
                                   [&](auto rate) { use(Reader<decltype(rate)::VALUE>(matrices, start)); });
    }

    static DEVICE void fill_table() {}
};

// For prefill. A job's first words are loaded before it has come to the loop for its rate.
struct GroupedExl3 {
    static constexpr int TABLE_WORDS = 0;

    TrellisCursor cursor;
    int rate;
    unsigned first[2][MAX_QUARTER_WORDS];

    template <int WORDS>
    struct Reader {
        TrellisCursor cursor;
        unsigned next[2][WORDS];
        QuarterOfWords<WORDS> quarters[2];

        DEVICE Reader(const GroupedExl3& opened) : cursor(opened.cursor) {
#pragma unroll
            for (int i = 0; i < 2 * WORDS; ++i) next[i / WORDS][i % WORDS] = opened.first[i / WORDS][i % WORDS];
        }

        DEVICE void unpack() {
            quarters[0] = join_quarter<WORDS>(next[0]);
            quarters[1] = join_quarter<WORDS>(next[1]);
        }

        DEVICE void fetch() {
            cursor.source += 2 * WORDS * WARP;
            cursor.load<WORDS>(next[0]);
            cursor.load<WORDS>(next[1], 1);
        }

        DEVICE void stop() {}

        DEVICE Operands operands(int half, int chunk) const { return trellis_operands<false>(quarters[half], chunk); }
    };

    DEVICE GroupedExl3(const Matrices& matrices, const Start& start) : cursor(matrices, start), rate(start.place % 32) {
        with_listed<QUARTER_WORDS>(rate, [&](auto rate) {
            cursor.load<decltype(rate)::VALUE>(first[0]);
            cursor.load<decltype(rate)::VALUE>(first[1], 1);
        });
    }

    template <class Use>
    DEVICE void read(const Use& use) const {
        with_listed<QUARTER_WORDS>(rate, [&](auto rate) { use(Reader<decltype(rate)::VALUE>(*this)); });
    }

    static DEVICE void fill_table() {}
};
