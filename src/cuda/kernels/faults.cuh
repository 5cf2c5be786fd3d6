// How a kernel tells the host of bad data. The record is in host memory, and is touched only then.
#pragma once

// As kiln_fault_record. A pointer to one is null while kernels are only timed.
struct alignas(16) Fault {
    i64 value;
    i32 bound;
    u32 mark;
};

DEVICE void report(Fault *fault, i64 value, i32 bound) {
    if (fault) *fault = {value, bound, 1};
}

// The rules of kiln_validity.
DEVICE i64 valid_index(i64 x, i64 bound, Fault *fault) {
    if ((u64)x + bound >= 2 * (u64)bound) report(fault, x, bound);
    return x;
}
DEVICE i64 valid_position(i64 x, i64 bound, Fault *fault) {
    if ((u64)x >= (u64)bound) report(fault, x, bound);
    return x;
}
DEVICE i64 valid_divisor(i64 x, i64 bound, Fault *fault) {
    if (x == bound) report(fault, x, bound);
    return x;
}

// The largest of the values that are about to be rounded to FP16, at one instruction for each.
// An infinity or a NaN is no overflow, since it came in as one. Only AMID_INFINITIES, at a second
// instruction, is an overflow beside an infinity found; in a product's sums that one has spoilt the
// row already.
enum { ABOVE = 1, BELOW = 2, AMID_INFINITIES = 4 };
struct Peak {
    float size = 0;

    template <int HOW> DEVICE void see(float x) {
        if constexpr (HOW & AMID_INFINITIES) x = fmaf(x, 0, x);
        if constexpr (HOW != 0)
            size = fmaxf(size, !(HOW & BELOW) ? x : !(HOW & ABOVE) ? -x : fabsf(x));
    }
    template <int HOW, int COUNT> DEVICE void see(const float (&x)[COUNT]) {
        UNROLL
        for (int i = 0; i < COUNT; i++) see<HOW>(x[i]);
    }
    DEVICE void merge(Peak other) { see<ABOVE | AMID_INFINITIES>(other.size); }
    DEVICE bool is_large() const { return size >= 65520; }
    DEVICE void check(Fault *fault) const {
        if (__builtin_expect(is_large(), 0) && size < INFINITY && fault)
            fault->mark = __float_as_uint(size);
    }
};

// Whether pairs of 16-bit numbers are all finite, at a quarter of the cost of a Peak: anything else
// times zero is NaN.
struct AllFinite {
    u32 zeros = 0;

    template <class T = f16> DEVICE void see(u32 pair) {
        if constexpr (is_same<T, f16>)
            asm("fma.rn.f16x2 %0, %1, %2, %0;" : "+r"(zeros) : "r"(pair), "r"(0));
        else
            asm("fma.rn.bf16x2 %0, %1, %2, %0;" : "+r"(zeros) : "r"(pair), "r"(0));
    }
    DEVICE bool holds() const { return (zeros & 0x7FFF7FFF) == 0; }
};
