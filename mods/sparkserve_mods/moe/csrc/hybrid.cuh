// ggml's IQ2_XXS and Q2_K, decoded straight into tensor-core operands.
#pragma once
#include "blockwise.cuh"

// The field of `width` bits at `shift` in each half, as float16. The field goes into the mantissa of the
// power of two whose last place there is worth 1, and that power is then subtracted.
DEVICE Half2 field_to_half2(unsigned value, int shift, int width) {
    const Half2 power = ((25 - shift) << 10) * BOTH_HALVES;
    return half2_sub(and_xor(value, (((1 << width) - 1) << shift) * BOTH_HALVES, power), power);
}

// The float16 factors of this lane's four outputs. They change every second step.
DEVICE uint2 load_factors(const uint2* factors, unsigned step) {
    return factors[size_t(step / 2) * 8 + lane_id() / 4];
}

// Each entry holds eight 2-bit indices into the magnitudes 8, 25 and 43.
__device__ const unsigned short GRID[256] = {IQ2_XXS_GRID};

struct Iq2Xxs {
    // A quarter warp reads shared memory at a time. With a copy of the grid for each lane, no banks clash.
    static constexpr int COPIES = 8;
    static constexpr int TABLE_WORDS = 256 * COPIES;

    // For each output, four grid entries and 32 signs. Sign j of chunk c is bit 16(j % 2) + 12 - 4(j / 2) + c.
    // A chunk has an even number of negative signs, so the eight nibbles XOR to zero, which leaves room
    // for the 4-bit scale: it is XORed onto the lowest nibble.
    struct Packed {
        uint4 entries, signs;
        uint2 d;
    };

    unsigned table;
    uint4 entries;
    unsigned signs[4];
    Half2 scales[4];

    static DEVICE void fill_table(uint4* table) {
        static_assert(THREADS == 256 && DECODE_THREADS == 256, "one thread expands one entry");
        const unsigned entry = GRID[threadIdx.x];
        Half2 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const unsigned selector = (entry >> 4 * i & 3) * 0x22 + (entry >> (4 * i + 2) & 3) * 0x2200 + 0x1010;
            pairs[i] = __byte_perm(0x42403C00u, 0x4560u, selector);  // 8/8, 25/8 and 43/8 in float16
        }
#pragma unroll
        for (int copy = 0; copy < COPIES; ++copy)
            table[threadIdx.x * COPIES + (threadIdx.x + copy) % COPIES] = {pairs[0], pairs[1], pairs[2], pairs[3]};
        __syncthreads();
    }

    static DEVICE Packed load(const Matrices& matrices, unsigned step) {
        return {load_codes(matrices, step, 0), load_codes(matrices, step, 1), load_factors(matrices.d, step)};
    }

    Iq2Xxs() = default;
    DEVICE Iq2Xxs(const Packed& packed, const uint4* grid)
        : table(shared_address(grid + lane_id() % COPIES)), entries(packed.entries) {
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
            const unsigned first = word(packed.signs, 2 * pair), second = word(packed.signs, 2 * pair + 1);
            unsigned folded = __byte_perm(first, second, 0x5410) ^ __byte_perm(first, second, 0x7632);
            folded ^= folded >> 8;
            folded = (folded ^ folded >> 4) & 15 * BOTH_HALVES;
            signs[2 * pair] = and_xor(folded, 15, first);
            signs[2 * pair + 1] = second ^ folded >> 16;
            const Half2 odd = half2_sub(2 * folded + 0x6401 * BOTH_HALVES, 0x6400 * BOTH_HALVES);  // 2s + 1
            const Half2 both = half2_mul(odd, word(packed.d, pair));
            scales[2 * pair] = half2_broadcast(both, 0);
            scales[2 * pair + 1] = half2_broadcast(both, 1);
        }
    }

    DEVICE void decode(int output, int chunk, Half2 (&pairs)[4]) const {
        // One dot product picks the entry's byte, scales it and adds the table's address.
        const uint4 magnitudes = load_shared(__dp4a(word(entries, output), 16u * COPIES << 8 * chunk, table));
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const Half2 scale = and_xor(signs[output] << (3 + 4 * i - chunk), 0x8000 * BOTH_HALVES, scales[output]);
            pairs[i] = half2_mul(word(magnitudes, i), scale);
        }
    }
};

struct Q2K {
    static constexpr int TABLE_WORDS = 0;

    // Two groups of 16 inputs. For each output a group has one word, with level j at bit 16(j % 2) + 2(j / 2),
    // and one byte of scales.
    struct Packed {
        uint4 levels[2];
        uint2 scales, d, dmin;
    };

    uint4 levels[2];
    Half2 steps[2][2], offsets[2][2];  // [group][pair of outputs]

    static DEVICE void fill_table(uint4*) {}

    static DEVICE Packed load(const Matrices& matrices, unsigned step) {
        return {{load_codes(matrices, step, 0), load_codes(matrices, step, 1)},
                matrices.scales[size_t(step) * WARP + lane_id()],
                load_factors(matrices.d, step),
                load_factors(matrices.dmin, step)};
    }

    Q2K() = default;
    DEVICE Q2K(const Packed& packed, const uint4*) : levels{packed.levels[0], packed.levels[1]} {
#pragma unroll
        for (int group = 0; group < 2; ++group)
#pragma unroll
            for (int pair = 0; pair < 2; ++pair) {
                const unsigned bytes = __byte_perm(word(packed.scales, group), 0, pair == 0 ? 0x4140 : 0x4342);
                steps[group][pair] = half2_mul(field_to_half2(bytes, 0, 4), word(packed.d, pair));
                offsets[group][pair] =
                    half2_mul(field_to_half2(bytes, 4, 4), word(packed.dmin, pair) ^ 0x8000 * BOTH_HALVES);
            }
    }

    DEVICE void decode(int output, int chunk, Half2 (&pairs)[4]) const {
        const int group = chunk / 2;
        const unsigned fields = word(levels[group], output) >> 8 * (chunk % 2);
        const Half2 step = half2_broadcast(steps[group][output / 2], output % 2);
        const Half2 offset = half2_broadcast(offsets[group][output / 2], output % 2);
#pragma unroll
        for (int i = 0; i < 4; ++i) pairs[i] = half2_fma(field_to_half2(fields, 2 * i, 2), step, offset);
    }
};
