// The function between an expert's two products. activation.py describes each.
// A NaN goes through, as the reference does.
#pragma once
#include "octet.cuh"

enum Curve { SWISH, CAPPED_SWISH, GELU, GELU_TANH, RELU2, SITU };

struct Formula {
    int curve;
    float limit, alpha, beta;

    // Experts without a gate pass their one product as `gate`.
    template <bool HAS_UP>
    DEVICE Octet apply(const Octet& gate, const Octet& up) const {
        Octet result;
        with_constant<SWISH, SITU>(curve, [&](auto constant) {
            constexpr int CURVE = decltype(constant)::VALUE;
#pragma unroll
            for (int i = 0; i < 8; ++i)
                result.values[i] = of_gate<CURVE>(gate.values[i]) * (HAS_UP ? of_up<CURVE>(up.values[i]) : 1.0f);
        });
        return result;
    }

  private:
    static DEVICE float softly_bounded(float x, float bound) { return bound * tanhf(__fdividef(x, bound)); }

    template <int CURVE>
    DEVICE float of_gate(float x) const {
        if (CURVE == SWISH) return at_most(x, limit) * sigmoid(alpha * at_most(x, limit));
        if (CURVE == CAPPED_SWISH) return at_most(x * sigmoid(x), limit);
        if (CURVE == GELU) return 0.5f * x * (1.0f + erff(0.7071067812f * x));
        if (CURVE == GELU_TANH) return x * sigmoid(1.5957691216f * (x + 0.044715f * x * x * x));
        if (CURVE == RELU2) return x < 0.0f ? 0.0f : x * x;
        return softly_bounded(x, alpha) * sigmoid(x);
    }

    template <int CURVE>
    DEVICE float of_up(float x) const {
        if (CURVE == SITU) return beta > 0.0f ? softly_bounded(x, beta) : x;
        return at_least(at_most(x, limit), -limit) + beta;
    }
};
