// Every line of inline PTX. It compiles from sm_80 on, and none of it needs a toolkit header.
#pragma once

#define DEVICE __device__ __forceinline__

// Two float16 values; the first is in the low half.
using Half2 = unsigned;

// Asynchronous copies are much slower unless their target is aligned like their source.
DEVICE uint4* dynamic_shared() {
    extern __shared__ __align__(128) uint4 memory[];
    return memory;
}

DEVICE unsigned shared_address(const uint4* pointer) { return __cvta_generic_to_shared(pointer); }

DEVICE uint4 load_shared(unsigned address) {
    uint4 result;
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w) : "r"(address) : "memory");
    return result;
}

// (value & mask) ^ flip in one instruction. With two constants the compiler would use two.
DEVICE unsigned and_xor(unsigned value, unsigned mask, unsigned flip) {
    unsigned result;
    asm("lop3.b32 %0, %1, %2, %3, 0x6A;" : "=r"(result) : "r"(value), "r"(mask), "r"(flip));
    return result;
}

DEVICE Half2 half2_sub(Half2 a, Half2 b) {
    Half2 result;
    asm("sub.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE Half2 half2_mul(Half2 a, Half2 b) {
    Half2 result;
    asm("mul.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

DEVICE Half2 half2_fma(Half2 a, Half2 b, Half2 c) {
    Half2 result;
    asm("fma.rn.f16x2 %0, %1, %2, %3;" : "=r"(result) : "r"(a), "r"(b), "r"(c));
    return result;
}

// One half of `pair` in both halves. The assembler folds this into the instruction that uses it.
DEVICE Half2 half2_broadcast(Half2 pair, int half) {
    Half2 result;
    if (half == 0) asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {l, l};}" : "=r"(result) : "r"(pair));
    else asm("{.reg .b16 l, h; mov.b32 {l, h}, %1; mov.b32 %0, {h, h};}" : "=r"(result) : "r"(pair));
    return result;
}

// Values beyond float16's range become its largest finite value.
DEVICE Half2 to_half2(float first, float second) {
    Half2 result;
    asm("cvt.rn.satfinite.f16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(first), "f"(second));
    return result;
}

DEVICE float2 from_half2(Half2 pair) {
    float2 result;
    asm("{.reg .b16 l, h; mov.b32 {l, h}, %2; cvt.f32.f16 %0, l; cvt.f32.f16 %1, h;}"
        : "=f"(result.x), "=f"(result.y) : "r"(pair));
    return result;
}

DEVICE unsigned to_bfloat2(float first, float second) {
    unsigned result;
    asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(result) : "f"(first), "f"(second));
    return result;
}

// sums[16 x 8] += a[16 x 16] . b[16 x 8]
DEVICE void mma(float (&sums)[4], Half2 a0, Half2 a1, Half2 a2, Half2 a3, Half2 b0, Half2 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"
        " {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
        : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

// For data that is read once and should not displace the activations from L1.
DEVICE uint4 load_streaming(const uint4* address) {
    uint4 result;
    asm volatile("ld.global.L1::no_allocate.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(result.x), "=r"(result.y), "=r"(result.z), "=r"(result.w) : "l"(address) : "memory");
    return result;
}

DEVICE uint2 load_streaming(const uint2* address) {
    uint2 result;
    asm volatile("ld.global.L1::no_allocate.v2.u32 {%0, %1}, [%2];"
                 : "=r"(result.x), "=r"(result.y) : "l"(address) : "memory");
    return result;
}

// For a kernel that is launched `early`: returns once the previous kernel has ended and its writes can be seen.
// What that kernel wrote must not be read with __ldg, which the compiler may move ahead of this.
DEVICE void await_previous_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Once every block has called this or ended, a next kernel that is launched `early` may start.
DEVICE void admit_next_kernel() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Ends a batch of copies. Waiting for a batch does not wait for loads issued after it.
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

template <int LATEST>
DEVICE void await_batches_but() { asm volatile("cp.async.wait_group %0;" ::"n"(LATEST) : "memory"); }

DEVICE Half2 half2_add(Half2 a, Half2 b) {
    Half2 result;
    asm("add.f16x2 %0, %1, %2;" : "=r"(result) : "r"(a), "r"(b));
    return result;
}

// Copies global[index]. With the condition and the address in here, that takes no branch and few registers.
DEVICE void copy_async_if(bool wanted, unsigned shared, const uint4* global, unsigned index) {
    asm volatile("{.reg .pred p; .reg .u64 a; setp.ne.b32 p, %3, 0; mad.wide.u32 a, %2, 16, %1;"
                 " @p cp.async.cg.shared.global [%0], [a], 16;}"
                 ::"r"(shared), "l"(global), "r"(index), "r"(int(wanted)) : "memory");
}

DEVICE unsigned load_streaming(const unsigned* address) {
    unsigned result;
    asm volatile("ld.global.L1::no_allocate.u32 %0, [%1];" : "=r"(result) : "l"(address) : "memory");
    return result;
}

// Stores words 0 and 4 of row `row` of a table with rows of `row_bytes`, without a branch.
DEVICE void store_two_if(bool wanted, unsigned* table, unsigned row, unsigned row_bytes, unsigned first,
                         unsigned second) {
    asm volatile("{.reg .pred p; .reg .u64 a; setp.ne.b32 p, %5, 0; mad.wide.u32 a, %1, %2, %0;"
                 " @p st.global.u32 [a], %3; @p st.global.u32 [a + 16], %4;}"
                 ::"l"(table), "r"(row), "r"(row_bytes), "r"(first), "r"(second), "r"(int(wanted)) : "memory");
}

// Unlike fminf and fmaxf, these two let a NaN through.
DEVICE float at_most(float value, float bound) {
    asm("min.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
    return value;
}

DEVICE float at_least(float value, float bound) {
    asm("max.NaN.f32 %0, %0, %1;" : "+f"(value) : "f"(bound));
    return value;
}

DEVICE float sigmoid(float x) {
    float result;
    asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(-1.4426950409f * x));
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0f + result));
    return result;
}
