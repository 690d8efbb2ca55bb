// Small helpers for any kernel.
#pragma once
#include "ptx.cuh"

constexpr int WARP = 32;
constexpr unsigned ALL_LANES = 0xFFFFFFFFu;

DEVICE int lane_id() { return threadIdx.x % WARP; }

DEVICE unsigned word(const uint4& words, int index) {
    return index == 0 ? words.x : index == 1 ? words.y : index == 2 ? words.z : words.w;
}

DEVICE unsigned word(const uint2& words, int index) { return index == 0 ? words.x : words.y; }

template <int N>
struct Constant {
    static constexpr int VALUE = N;
};

// Calls use(Constant<number>()), for a number from LOW to HIGH that is known only when the kernel runs.
template <int LOW, int HIGH, class Use>
DEVICE void with_constant(int number, const Use& use) {
    constexpr int MIDDLE = (LOW + HIGH) / 2;
    if constexpr (LOW == HIGH) use(Constant<LOW>());
    else if (number <= MIDDLE) with_constant<LOW, MIDDLE>(number, use);
    else with_constant<MIDDLE + 1, HIGH>(number, use);
}

// Calls use(Constant<n>()) for the first n of a rising list that is not below `number`.
template <int FIRST, int... OTHERS, class Use>
DEVICE void with_listed(int number, const Use& use) {
    if constexpr (sizeof...(OTHERS) == 0) use(Constant<FIRST>());
    else if (number <= FIRST) use(Constant<FIRST>());
    else with_listed<OTHERS...>(number, use);
}
