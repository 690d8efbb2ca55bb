// Eight neighbouring values of a row in one thread, so that half a warp holds one block of EXL3's rotation.
#pragma once
#include "warp.cuh"

struct Octet {
    float values[8];

    static DEVICE Octet from_halves(const uint4& words) {
        Octet result;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            const float2 pair = from_half2(word(words, i));
            result.values[2 * i] = pair.x;
            result.values[2 * i + 1] = pair.y;
        }
        return result;
    }

    static DEVICE Octet from_bfloats(const uint4& words) {
        Octet result;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
            result.values[2 * i] = __uint_as_float(word(words, i) << 16);
            result.values[2 * i + 1] = __uint_as_float(word(words, i) & 0xFFFF0000u);
        }
        return result;
    }

    DEVICE uint4 halves() const {
        const float* v = values;
        return {to_half2(v[0], v[1]), to_half2(v[2], v[3]), to_half2(v[4], v[5]), to_half2(v[6], v[7])};
    }

    DEVICE uint4 bfloats() const {
        const float* v = values;
        return {to_bfloat2(v[0], v[1]), to_bfloat2(v[2], v[3]), to_bfloat2(v[4], v[5]), to_bfloat2(v[6], v[7])};
    }

    DEVICE void scale(const uint4& halves) {
        const Octet factors = from_halves(halves);
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] *= factors.values[i];
    }

    DEVICE void scale(float factor) {
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] *= factor;
    }

    DEVICE void add(const Octet& other, float factor = 1.0f) {
#pragma unroll
        for (int i = 0; i < 8; ++i) values[i] += factor * other.values[i];
    }

    // The orthonormal Hadamard transform of the half warp's 128 values. The whole warp must call this.
    DEVICE void rotate() {
#pragma unroll
        for (int distance = 1; distance < 8; distance *= 2)
#pragma unroll
            for (int i = 0; i < 8; ++i) {
                if (i & distance) continue;
                const float low = values[i], high = values[i + distance];
                values[i] = low + high;
                values[i + distance] = low - high;
            }
#pragma unroll
        for (int distance = 1; distance < 16; distance *= 2) {
            const float sign = lane_id() & distance ? -1.0f : 1.0f;
#pragma unroll
            for (int i = 0; i < 8; ++i) values[i] = sign * values[i] + __shfl_xor_sync(ALL_LANES, values[i], distance);
        }
        scale(0.08838834764831845f);
    }
};
